//! The routes of the two sockets.

mod control;
mod error;
mod fields;
mod inference;
mod openai;
mod pull;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router};
use berth_store::Store;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::error::ApiError;
use crate::core::Denial;
use crate::reload::Reloads;
use crate::supervisor::Supervisor;

/// Room for a prompt of over a million tokens.
const BODY_LIMIT: usize = 8 << 20;

#[derive(Clone)]
pub struct App {
    pub supervisor: Supervisor,
    pub reloads: Reloads,
    pub store: Store,
}

/// Inference only.
pub fn api_routes(app: App) -> Router {
    finish(inference_routes(), app)
}

/// Inference and control.
pub fn control_routes(app: App) -> Router {
    finish(inference_routes().merge(control::routes()), app)
}

fn inference_routes() -> Router<App> {
    Router::new()
        .route("/health", get(health))
        .route("/v1/models", get(openai::models))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completion))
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
        .with_state(app)
}

async fn health(State(app): State<App>) -> Result<Json<Value>, ApiError> {
    if app.supervisor.look(|core| core.is_stopping()).await? {
        return Err(Denial::Stopping.into());
    }
    Ok(Json(json!({ "status": "ok" })))
}

/// The body is JSON whatever its `Content-Type`, which `curl -d` gets wrong.
async fn read_json<T: DeserializeOwned>(request: Request) -> Result<T, ApiError> {
    let body = axum::body::to_bytes(request.into_body(), BODY_LIMIT)
        .await
        .map_err(|_| {
            let limit = berth_api::size_text(BODY_LIMIT as u64);
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is larger than {limit}, or was cut off"),
            )
        })?;
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    serde_json::from_slice(body).map_err(|error| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            format!("the body is not the JSON of a request: {error}"),
        )
    })
}
