//! OpenAI's Responses API, without its stored state.

mod input;
mod reply;
mod request;

use axum::extract::{Request, State};
use axum::response::Response;

pub use self::request::parse;
use super::fields::Fields;
use super::{ApiError, App, read_json};

pub async fn create(State(app): State<App>, request: Request) -> Result<Response, ApiError> {
    parse(Fields::new(read_json(request).await?)?)?
        .answer(&app)
        .await
}

/// What the model calls a tool in a namespace, since templates know only a flat list.
fn flat_name(namespace: &str, name: &str) -> String {
    format!("{}__{name}", namespace.trim_end_matches('_'))
}
