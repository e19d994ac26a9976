//! Anthropic's Messages API.

mod blocks;
mod reply;
mod request;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use berth_engine::protocol::Task;
use serde_json::{Value, json};

pub use self::request::parse;
use super::fields::Fields;
use super::inference::{Inference, Progress};
use super::{ApiError, App, read_json};

/// Begins the signature of every thinking block. Thinking that is not shown follows, in base64.
const SIGNATURE: &str = "berth:";

pub async fn create(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    parse(Fields::new(read_json(request).await?)?)?
        .answer(&app)
        .await
}

pub async fn count_tokens(
    State(app): State<App>,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let (model, chat) = request::parse_count(Fields::new(read_json(request).await?)?)?;
    let task = Task::Count(chat);
    let mut answering = Inference { model, task }.start(&app.supervisor).await?;
    loop {
        if let Progress::Done(usage) = answering.next().await? {
            return Ok(Json(json!({ "input_tokens": usage.prompt })));
        }
    }
}

/// Anthropic's clients say so in every request.
pub fn is_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

/// Puts any error on Anthropic's routes into its envelope. It lies outside every layer that refuses.
pub async fn rewrap_errors(request: Request, next: Next) -> Response {
    let applies = request.uri().path().starts_with("/v1/messages") || is_client(request.headers());
    let mut response = next.run(request).await;
    if applies && let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = envelope(&error).to_string().into();
    }
    response
}

fn envelope(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 => "timeout_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        400..500 => "invalid_request_error",
        _ => "api_error",
    };
    // The envelope has no code, so clients that shorten a conversation look for these words.
    let opening = if error.is_too_long() {
        "prompt is too long: "
    } else {
        ""
    };
    json!({ "type": "error", "error": { "type": kind, "message": format!("{opening}{error}") } })
}
