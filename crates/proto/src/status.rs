//! Carries an [`Error`] in a gRPC status.

use prost::Message;
use tonic::metadata::{MetadataMap, MetadataValue};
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
        // Decoding the details takes a library that generated stubs do not bring.
        let mut trailers = MetadataMap::new();
        for (name, text) in [
            ("millrace-code", error.code().as_str_name()),
            ("millrace-outcome", error.outcome().as_str_name()),
            (
                "millrace-retriable",
                if error.retriable { "true" } else { "false" },
            ),
        ] {
            trailers.insert(name, MetadataValue::from_static(text));
        }
        let details = details.encode_to_vec().into();
        Status::with_details_and_metadata(code, error.message, details, trailers)
    }
}
