//! OpenAI's chat and completion routes.

mod reply;
mod request;

use axum::extract::{Request, State};
use axum::response::Response;

pub use self::request::{parse_chat, parse_completion};
use super::fields::Fields;
use super::{ApiError, App, read_json};

/// Hints about billing, storage and speed, which OpenAI's APIs share.
pub const HINTS: [&str; 8] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

pub async fn chat(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let fields = Fields::new(read_json(request).await?)?;
    parse_chat(fields)?.answer(&app).await
}

pub async fn completion(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    let fields = Fields::new(read_json(request).await?)?;
    parse_completion(fields)?.answer(&app).await
}
