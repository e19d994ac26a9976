//! Which routes each socket and the port have, and the layers around them.

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
use axum::{Json, Router};
use berth_api::Rejection;
use berth_translations::ApiError;
use serde_json::{Value, json};

use super::{App, access, body, control, inference, pull};

/// Inference only.
pub fn api_routes(app: App) -> Router {
    outermost(finish(inference_routes(), app))
}

/// Inference and control.
pub fn control_routes(app: App) -> Router {
    outermost(finish(
        inference_routes()
            .merge(control::routes())
            .merge(pull::routes()),
        app,
    ))
}

/// Inference only, for those who have a key.
pub fn port_routes(app: App) -> Router {
    let key = from_fn_with_state(app.clone(), access::require_key);
    outermost(finish(inference_routes(), app).layer(key)).layer(from_fn(access::admit_browsers))
}

fn outermost(routes: Router) -> Router {
    routes
        .layer(from_fn(access::refuse_over_limit))
        .layer(from_fn(inference::rewrap_errors))
}

fn inference_routes() -> Router<App> {
    inference::routes()
        .route("/health", get(health))
        .route("/metrics", get(control::metrics))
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
        .layer(from_fn_with_state(app.clone(), body::receive))
        .with_state(app)
}

async fn health(State(app): State<App>) -> Result<Json<Value>, ApiError> {
    if app.supervisor.look(|core| core.is_stopping()).await? {
        return Err(Rejection::Stopping.into());
    }
    Ok(Json(json!({ "status": "ok" })))
}
