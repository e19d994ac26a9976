//! Errors as clients see them: in OpenAI's envelope, unless a route rewraps them.

use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use berth_api::Rejection;
use berth_api::control::{ErrorBody, ErrorDetail};
use berth_protocol::RequestError;

const TOO_LONG: &str = "context_length_exceeded";

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    pub param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
            param: None,
            code: None,
        }
    }

    /// A fault in one of the request's fields. `problem` follows its name.
    pub fn field(name: &str, problem: &str) -> Self {
        // An unknown field's name is any client's text.
        let name = &name[..name.floor_char_boundary(1024)];
        Self {
            param: Some(name.into()),
            ..Self::new(StatusCode::BAD_REQUEST, format!("`{name}` {problem}"))
        }
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn is_too_long(&self) -> bool {
        self.code == Some(TOO_LONG)
    }

    pub fn body(self) -> ErrorBody {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let (message, param, code) = (self.message, self.param, self.code.map(str::to_owned));
        ErrorBody {
            error: ErrorDetail {
                message,
                kind: kind.into(),
                param,
                code,
            },
        }
    }
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        let (status, code) = match rejection {
            Rejection::Unknown { .. } => (StatusCode::NOT_FOUND, "model_not_found"),
            Rejection::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Rejection::Unavailable(_) | Rejection::Stopping => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
            }
            Rejection::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, "load_failed"),
        };
        Self {
            code: Some(code),
            ..Self::new(status, rejection)
        }
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let code = match error {
            RequestError::TooLong { .. } | RequestError::InputTooLong { .. } => Some(TOO_LONG),
            RequestError::Invalid(_) => None,
            RequestError::Failed(cause) => return Self::failed(cause),
        };
        Self {
            code,
            ..Self::new(StatusCode::BAD_REQUEST, error)
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let seconds = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some("1"),
            StatusCode::SERVICE_UNAVAILABLE => Some("5"),
            _ => None,
        };
        let retry = seconds.map(|seconds| [(RETRY_AFTER, seconds)]);
        // The extension is for a route that puts it into Anthropic's envelope.
        (
            self.status,
            retry,
            Extension(self.clone()),
            Json(self.body()),
        )
            .into_response()
    }
}
