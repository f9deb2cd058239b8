//! What the console's calls are answered with.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use millrace_broker::{Error, ErrorKind};
use serde_json::Value;

pub type Reply = Result<Json<Value>, ErrorReply>;

/// A status, and a line of plain text for a person.
pub struct ErrorReply(pub StatusCode, pub String);

impl From<Error> for ErrorReply {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            _ if error.is_denial() => StatusCode::FORBIDDEN,
            ErrorKind::TopicNotFound
            | ErrorKind::PartitionNotFound
            | ErrorKind::GroupNotFound
            | ErrorKind::TransactionNotFound => StatusCode::NOT_FOUND,
            ErrorKind::TopicExists => StatusCode::CONFLICT,
            ErrorKind::Damaged => StatusCode::INTERNAL_SERVER_ERROR,
            _ if error.outcome_unknown() => StatusCode::GATEWAY_TIMEOUT,
            _ if error.is_retriable() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self(status, error.message)
    }
}

impl IntoResponse for ErrorReply {
    /// A 401 offers `Bearer`, because `Basic` would have a browser ask for the password itself and then keep it.
    fn into_response(self) -> Response {
        let challenge =
            (self.0 == StatusCode::UNAUTHORIZED).then_some([("www-authenticate", "Bearer")]);
        (self.0, challenge, self.1 + "\n").into_response()
    }
}
