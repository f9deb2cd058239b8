//! What several services translate alike.

use millrace_broker::{Error, ErrorKind, Topic, TopicName};
use millrace_proto::v1::{self, ErrorCode, Outcome};
use tonic::Status;

pub fn error(error: Error) -> v1::Error {
    let code = match error.kind {
        ErrorKind::InvalidRequest => ErrorCode::InvalidRequest,
        ErrorKind::TopicNotFound => ErrorCode::TopicNotFound,
        ErrorKind::TopicExists => ErrorCode::TopicExists,
        ErrorKind::PartitionNotFound => ErrorCode::PartitionNotFound,
        ErrorKind::OffsetOutOfRange => ErrorCode::OffsetOutOfRange,
        ErrorKind::InvalidBatch => ErrorCode::InvalidBatch,
        ErrorKind::TooLarge => ErrorCode::TooLarge,
        ErrorKind::OutOfOrderSequence => ErrorCode::OutOfOrderSequence,
        ErrorKind::StaleSequence => ErrorCode::StaleSequence,
        ErrorKind::ProducerFenced => ErrorCode::ProducerFenced,
        ErrorKind::Unavailable => ErrorCode::Unavailable,
        ErrorKind::Overloaded => ErrorCode::Overloaded,
        ErrorKind::NotConfirmed => ErrorCode::NotConfirmed,
        ErrorKind::Damaged => ErrorCode::Damaged,
    };
    let outcome = if error.outcome_unknown() {
        Outcome::Unknown
    } else {
        Outcome::NothingStored
    };
    v1::Error {
        code: code.into(),
        outcome: outcome.into(),
        retriable: error.is_retriable(),
        message: error.message,
    }
}

pub fn status(failure: impl Into<Error>) -> Status {
    error(failure.into()).into()
}

pub fn topic_name(name: String, id: &str) -> Result<TopicName, Error> {
    let id = (!id.is_empty()).then(|| id.parse()).transpose();
    let id = id.map_err(|_| {
        Error::invalid("topic_id is not a UUID; copy it from DescribeTopic, or leave it empty")
    })?;
    Ok(TopicName { name, id })
}

pub fn topic(topic: &Topic) -> v1::Topic {
    v1::Topic {
        name: topic.name.clone(),
        id: topic.id.to_string(),
        partition_count: topic.partitions.len() as u32,
        replica_count: topic.replica_count(),
        config: topic
            .settings()
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        layout_epoch: topic.layout_epoch(),
    }
}

/// A number for which 0 means "not given".
pub fn given(number: u32) -> Option<u32> {
    (number != 0).then_some(number)
}
