//! The routes of the two sockets and the port.

mod anthropic;
mod body;
mod connections;
mod control;
mod embeddings;
mod error;
mod fields;
mod inference;
mod models;
mod openai;
mod port;
mod pull;
mod reading;
mod responses;
mod writing;

use std::net::SocketAddr;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use axum::{Json, Router};
use berth_store::Store;
use serde_json::{Value, json};
use tokio::sync::watch;

use self::body::read_json;
pub use self::connections::{Connections, raise_descriptor_limit};
use self::error::ApiError;
pub use self::port::Doors;
use crate::config::{Limits, Listen};
use crate::core::Denial;
use crate::reload::Reloads;
use crate::supervisor::Supervisor;

/// What the config in force says of clients.
#[derive(Clone)]
pub struct ClientTerms {
    limits: Limits,
    listen: Option<Listen>,
}

pub type Terms = watch::Receiver<ClientTerms>;

impl ClientTerms {
    fn address(&self) -> Option<SocketAddr> {
        self.listen.as_ref().map(|listen| listen.address)
    }
}

#[derive(Clone)]
pub struct App {
    pub supervisor: Supervisor,
    pub reloads: Reloads,
    pub store: Store,
    pub terms: Terms,
}

/// Inference only.
pub fn api_routes(app: App) -> Router {
    outermost(finish(inference_routes(), app))
}

/// Inference and control.
pub fn control_routes(app: App) -> Router {
    outermost(finish(inference_routes().merge(control::routes()), app))
}

/// Inference only, for those who have a key.
pub fn port_routes(app: App) -> Router {
    let key = from_fn_with_state(app.terms.clone(), port::require_key);
    outermost(finish(inference_routes(), app).layer(key)).layer(from_fn(port::admit_browsers))
}

fn outermost(routes: Router) -> Router {
    routes
        .layer(from_fn(connections::refuse_crowd))
        .layer(from_fn(anthropic::rewrap_errors))
}

fn inference_routes() -> Router<App> {
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(control::metrics))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completion))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
}

fn finish(routes: Router<App>, app: App) -> Router {
    let refuse = |status| {
        async move |method: Method, uri: Uri| {
            ApiError::new(
                status,
                format!("this socket has no route {method} {}", uri.path()),
            )
        }
    };
    routes
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(app.terms.clone(), body::receive))
        .with_state(app)
}

async fn health(State(app): State<App>) -> Result<Json<Value>, ApiError> {
    if app.supervisor.look(|core| core.is_stopping()).await? {
        return Err(Denial::Stopping.into());
    }
    Ok(Json(json!({ "status": "ok" })))
}
