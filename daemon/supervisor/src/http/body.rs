//! Reads a request's body, within limits on its size, its time and all bodies together.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use axum::middleware::Next;
use axum::response::Response;
use berth_api::size_text;
use berth_translations::ApiError;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::App;
use crate::memory::{BODIES, MOST_SCRATCH, with_scratch};

/// Room for a prompt of over a million tokens.
const LARGEST: usize = 8 << 20;

const DISCARD_WAIT: Duration = Duration::from_secs(2);

/// Passes a request on once all of its body is there.
pub async fn receive(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let length = request
        .headers()
        .get(CONTENT_LENGTH)
        .and_then(|it| it.to_str().ok()?.parse().ok());
    if length.is_some_and(|length: u64| length > LARGEST as u64) {
        return Err(turn_away(request, too_large()).await);
    }
    let (head, mut body) = request.into_parts();
    let patience = app.clients.borrow().limits.slow_request;
    let bytes = match timeout(patience, collect(&mut body)).await {
        Ok(Ok(received)) => received,
        Ok(Err(error)) => return Err(turn_away(Request::new(body), error).await),
        Err(_) => {
            let patience = humantime::format_duration(patience);
            let message =
                format!("the body did not arrive within {patience} (`limits.slow_request`)");
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        }
    };
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}

/// Many clients read no answer until they have sent all, and would see only a broken connection.
pub async fn turn_away(request: Request, error: ApiError) -> ApiError {
    // One that asks before it sends is told at once.
    if !request.headers().contains_key(EXPECT) {
        let mut rest = request.into_body().into_data_stream();
        let discard = async { while let Some(Ok(_)) = rest.next().await {} };
        let _ = timeout(DISCARD_WAIT, discard).await;
    }
    error
}

async fn collect(body: &mut Body) -> Result<Bytes, ApiError> {
    let (mut bytes, mut charge) = (Vec::new(), BODIES.empty());
    while let Some(frame) = http_body_util::BodyExt::frame(body).await {
        let frame =
            frame.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body was cut off"))?;
        let chunk = frame.into_data().unwrap_or_default();
        if bytes.len() + chunk.len() > LARGEST {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
        charge.resize(bytes.len())?;
    }
    charge.hold(bytes)
}

fn too_large() -> ApiError {
    let message = format!(
        "the body is larger than {}. Send less at a time",
        size_text(LARGEST as u64)
    );
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

pub async fn read_json<T: DeserializeOwned + Send + 'static>(
    request: Request,
) -> Result<T, ApiError> {
    read_json_with(request, Ok).await
}

/// `digest` makes something of about the body's own size of the parsed body, which is far larger.
pub async fn read_json_with<T: DeserializeOwned, U: Send + 'static>(
    request: Request,
    digest: impl FnOnce(T) -> Result<U, ApiError> + Send + 'static,
) -> Result<U, ApiError> {
    let body = axum::body::to_bytes(request.into_body(), LARGEST)
        .await
        .map_err(|_| too_large())?;
    let (size, body) = with_scratch(body.len(), || {
        (berth_translations::parsed_size(&body), body)
    })
    .await;
    if size > MOST_SCRATCH {
        let message = format!(
            "the body has so many JSON values that reading it would take {}, and the limit is {}. Send less at a time",
            size_text(size as u64),
            size_text(MOST_SCRATCH as u64)
        );
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let read = move || {
        let parsed = berth_translations::read_json(&body);
        drop(body);
        digest(parsed?)
    };
    with_scratch(size, read).await
}
