//! The names that a request may give as its model, for OpenAI's clients and for Anthropic's.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::{ApiError, App, anthropic};
use crate::core::Denial;

pub async fn list(State(app): State<App>, headers: HeaderMap) -> Result<Json<Value>, ApiError> {
    let names = names(&app).await?;
    let data: Vec<_> = names.iter().map(|name| describe(name, &headers)).collect();
    Ok(Json(if anthropic::is_client(&headers) {
        json!({ "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last() })
    } else {
        json!({ "object": "list", "data": data })
    }))
}

pub async fn one(
    State(app): State<App>,
    headers: HeaderMap,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    if !names(&app).await?.contains(&name) {
        let hint = "/v1/models lists them all".into();
        return Err(Denial::Unknown { name, hint }.into());
    }
    Ok(Json(describe(&name, &headers)))
}

async fn names(app: &App) -> Result<Vec<String>, ApiError> {
    let names = app.supervisor.look(|core| {
        let models = core.list().into_iter().map(|model| model.name);
        let aliases = core.aliases().map(|(alias, _)| alias.clone());
        models.chain(aliases).collect()
    });
    Ok(names.await?)
}

fn describe(name: &str, headers: &HeaderMap) -> Value {
    if anthropic::is_client(headers) {
        json!({
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
        })
    } else {
        json!({ "id": name, "object": "model", "created": 0, "owned_by": "berth" })
    }
}
