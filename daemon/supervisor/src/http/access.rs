//! Who gets in: by the port only with a key, and anywhere only while there is room.

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_REQUEST_HEADERS,
    AUTHORIZATION, WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berth_translations::ApiError;

use super::{App, body};
use crate::listeners::{Caller, OverLimit};

pub async fn refuse_over_limit(request: Request, next: Next) -> Result<Response, ApiError> {
    let Some(OverLimit { limit }) = request.extensions().get() else {
        return Ok(next.run(request).await);
    };
    let message = format!("{limit} connections are open already. Try again later");
    let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, message);
    Err(body::turn_away(request, error).await)
}

pub async fn require_key(State(app): State<App>, mut request: Request, next: Next) -> Response {
    let listen = app.clients.borrow().listen.clone();
    let key = listen
        .and_then(|listen| offered_keys(request.headers()).find(|key| listen.keys.admit(key)));
    if let Some(caller) = key.map(Caller::with_key) {
        request.extensions_mut().insert(caller);
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong. Send one from `api_key_file` as \
                   `Authorization: Bearer KEY` or as `x-api-key`";
    let error = body::turn_away(request, ApiError::new(StatusCode::UNAUTHORIZED, message)).await;
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme
            .eq_ignore_ascii_case(b"bearer ")
            .then(|| key.trim_ascii())
    });
    bearer
        .into_iter()
        .chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}

/// For chat apps that run in a browser. Any page may request, since none gets in without the key.
pub async fn admit_browsers(request: Request, next: Next) -> Response {
    let mut response = match request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS) {
        Some(asked) if request.method() == Method::OPTIONS => (
            StatusCode::NO_CONTENT,
            [(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())],
        )
            .into_response(),
        _ => next.run(request).await,
    };
    response
        .headers_mut()
        .insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    response
}
