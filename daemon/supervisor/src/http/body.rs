//! Reads a request's body, within limits on its size, its time and all bodies together.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use axum::middleware::Next;
use axum::response::Response;
use berth_api::size_text;
use berth_translations::ApiError;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::App;

/// Room for a prompt of over a million tokens.
const LARGEST: usize = 8 << 20;

/// Bounds the memory of requests that wait: each is held until its answer begins.
const ALL_TOGETHER: usize = 256 << 20;
static ROOM: Semaphore = Semaphore::const_new(ALL_TOGETHER);

/// Such as those of `ctl`, which get through whatever clients hold. Connections bound their number.
const SMALL: usize = 16 << 10;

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
    let (bytes, _room) = match timeout(patience, collect(&mut body)).await {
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

async fn collect(body: &mut Body) -> Result<(Vec<u8>, Vec<SemaphorePermit<'static>>), ApiError> {
    let (mut bytes, mut room) = (Vec::new(), Vec::new());
    while let Some(frame) = http_body_util::BodyExt::frame(body).await {
        let frame =
            frame.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body was cut off"))?;
        let chunk = frame.into_data().unwrap_or_default();
        if bytes.len() + chunk.len() > LARGEST {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
        while bytes.len() > (room.len() + 1) * SMALL {
            room.push(ROOM.try_acquire_many(SMALL as u32).map_err(|_| {
                let all = size_text(ALL_TOGETHER as u64);
                let message = format!("requests of {all} are waiting already. Try again later");
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
            })?);
        }
    }
    Ok((bytes, room))
}

fn too_large() -> ApiError {
    let message = format!(
        "the body is larger than {}. Send less at a time",
        size_text(LARGEST as u64)
    );
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

pub async fn read_json<T: DeserializeOwned>(request: Request) -> Result<T, ApiError> {
    let body = axum::body::to_bytes(request.into_body(), LARGEST).await;
    berth_translations::read_json(&body.map_err(|_| too_large())?)
}
