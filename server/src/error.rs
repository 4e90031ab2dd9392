//! Errors as OpenAI's API gives them.

use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shardwright_runtime::Error;

use crate::http::json_response;

/// A message may quote the request, which can be long.
const MAX_MESSAGE_CHARS: usize = 600;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl AsRef<str>) -> Self {
        Self {
            status,
            message: shortened(message.as_ref()),
            param: None,
            code: None,
        }
    }

    pub fn bad(message: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// The complaint goes on from the field's name, as in "must be positive".
    pub fn at(field: &str, complaint: impl AsRef<str>) -> Self {
        Self::bad(format!("`{field}` {}", complaint.as_ref())).param(field)
    }

    /// Clients look for the first words, to tell when to shorten a conversation.
    pub fn too_long(field: &str, max_length: usize, asked: &str) -> Self {
        let message =
            format!("This model's maximum context length is {max_length} tokens, but {asked}");
        Self::bad(message)
            .param(field)
            .code("context_length_exceeded")
    }

    pub fn internal(message: &str) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn param(self, field: &str) -> Self {
        Self {
            param: Some(shortened(field)),
            ..self
        }
    }

    pub fn code(self, code: &'static str) -> Self {
        Self {
            code: Some(code),
            ..self
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).collect()
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            // A template or a tokenizer has refused the request. Where its file lies is no client's business.
            Error::File { cause, .. } | Error::Request(cause) => Self::bad(cause),
            other => Self::internal(&other.to_string()),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(&self.body())).into_response();
        let header = match self.status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((RETRY_AFTER, "1"))
            }
            _ => None,
        };
        response
            .headers_mut()
            .extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
