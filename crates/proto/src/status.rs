//! Carries an [`Error`] in a gRPC status.

use prost::Message;
use tonic::{Code, Status};

use crate::v1::{Error, ErrorCode};

const TYPE_URL: &str = "type.googleapis.com/millrace.v1.Error";

impl Error {
    /// The error in a status's details, or `None` if the status came from the transport.
    pub fn from_status(status: &Status) -> Option<Self> {
        let details = tonic_types::Status::decode(status.details()).ok()?.details;
        let ours = details.iter().find(|any| any.type_url == TYPE_URL)?;
        Self::decode(ours.value.as_slice()).ok()
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.code() {
            ErrorCode::Unspecified => Code::Unknown,
            ErrorCode::InvalidRequest | ErrorCode::InvalidBatch | ErrorCode::TooLarge => {
                Code::InvalidArgument
            }
            ErrorCode::TopicNotFound
            | ErrorCode::PartitionNotFound
            | ErrorCode::GroupNotFound
            | ErrorCode::UserNotFound
            | ErrorCode::GrantNotFound
            | ErrorCode::TransactionNotFound => Code::NotFound,
            ErrorCode::TopicExists | ErrorCode::UserExists => Code::AlreadyExists,
            ErrorCode::Unauthenticated => Code::Unauthenticated,
            ErrorCode::Denied => Code::PermissionDenied,
            ErrorCode::OffsetOutOfRange => Code::OutOfRange,
            ErrorCode::OutOfOrderSequence
            | ErrorCode::StaleSequence
            | ErrorCode::ProducerFenced
            | ErrorCode::GroupNotEmpty
            | ErrorCode::MemberFenced
            | ErrorCode::LayoutChanged
            | ErrorCode::NotOwner => Code::FailedPrecondition,
            ErrorCode::TransactionAborted | ErrorCode::ResizeUndone => Code::Aborted,
            ErrorCode::Unavailable => Code::Unavailable,
            ErrorCode::Overloaded | ErrorCode::DiskFull => Code::ResourceExhausted,
            // Not `Unavailable`, which gRPC's retry policies repeat blindly.
            ErrorCode::NotConfirmed => Code::DeadlineExceeded,
            ErrorCode::Damaged => Code::DataLoss,
        };
        let details = tonic_types::Status {
            code: code as i32,
            message: error.message.clone(),
            details: vec![prost_types::Any {
                type_url: TYPE_URL.into(),
                value: error.encode_to_vec(),
            }],
        };
        Status::with_details(code, error.message, details.encode_to_vec().into())
    }
}
