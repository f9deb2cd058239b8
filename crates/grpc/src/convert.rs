//! What several services translate alike.

use millrace_broker::groups::{GroupOffset, TopicPartition};
use millrace_broker::{
    Access, Error, ErrorKind, Fetched, Isolation, Portion, Target, Topic, TopicName, Unsent,
};
use millrace_proto::v1::{self, ErrorCode, Format, Outcome, Position};
use millrace_record::{Batch, Record, now_ms};
use tonic::Status;

const DEFAULT_BYTES: u32 = 1 << 20;
/// Leaves a response well under the 4 MiB that gRPC clients accept by default.
const MAX_BYTES: u32 = 3 << 20;

pub fn error(error: Error) -> v1::Error {
    let code = match error.kind {
        ErrorKind::InvalidRequest | ErrorKind::TransactionState => ErrorCode::InvalidRequest,
        ErrorKind::TopicNotFound => ErrorCode::TopicNotFound,
        ErrorKind::TopicExists => ErrorCode::TopicExists,
        ErrorKind::PartitionNotFound | ErrorKind::Draining => ErrorCode::PartitionNotFound,
        ErrorKind::LayoutChanged => ErrorCode::LayoutChanged,
        ErrorKind::ResizeUndone => ErrorCode::ResizeUndone,
        ErrorKind::OffsetOutOfRange | ErrorKind::Skipped => ErrorCode::OffsetOutOfRange,
        ErrorKind::InvalidBatch | ErrorKind::CorruptBatch | ErrorKind::InvalidTimestamp => {
            ErrorCode::InvalidBatch
        }
        ErrorKind::TooLarge => ErrorCode::TooLarge,
        ErrorKind::OutOfOrderSequence | ErrorKind::UnknownProducer => ErrorCode::OutOfOrderSequence,
        ErrorKind::StaleSequence => ErrorCode::StaleSequence,
        ErrorKind::ProducerFenced => ErrorCode::ProducerFenced,
        ErrorKind::Unavailable | ErrorKind::TooFewInSync | ErrorKind::MayBeLate => {
            ErrorCode::Unavailable
        }
        ErrorKind::Overloaded => ErrorCode::Overloaded,
        ErrorKind::DiskFull => ErrorCode::DiskFull,
        ErrorKind::NotConfirmed | ErrorKind::TooFewCopies => ErrorCode::NotConfirmed,
        ErrorKind::Damaged => ErrorCode::Damaged,
        ErrorKind::GroupNotFound => ErrorCode::GroupNotFound,
        ErrorKind::GroupNotEmpty => ErrorCode::GroupNotEmpty,
        ErrorKind::MemberFenced => ErrorCode::MemberFenced,
        ErrorKind::NotOwner => ErrorCode::NotOwner,
        ErrorKind::TransactionNotFound => ErrorCode::TransactionNotFound,
        ErrorKind::TransactionAborted => ErrorCode::TransactionAborted,
        ErrorKind::Unauthenticated => ErrorCode::Unauthenticated,
        ErrorKind::TopicDenied
        | ErrorKind::GroupDenied
        | ErrorKind::TransactionDenied
        | ErrorKind::ClusterDenied => ErrorCode::Denied,
        ErrorKind::UserNotFound => ErrorCode::UserNotFound,
        ErrorKind::UserExists => ErrorCode::UserExists,
        ErrorKind::GrantNotFound => ErrorCode::GrantNotFound,
    };
    let outcome = match error.outcome_unknown() {
        true => Outcome::Unknown,
        false => Outcome::NothingStored,
    };
    v1::Error {
        code: code.into(),
        outcome: outcome.into(),
        retriable: error.is_retriable(),
        message: error.message,
    }
}

pub fn status(failure: Error) -> Status {
    error(failure).into()
}

pub fn topic_name(name: String, id: &str) -> Result<TopicName, Error> {
    let id = (!id.is_empty()).then(|| id.parse()).transpose();
    let id = id.map_err(|_| {
        Error::invalid("topic_id is not a UUID; copy it from DescribeTopic, or leave it empty")
    })?;
    Ok(TopicName { name, id })
}

pub fn topic(access: &Access, topic: &Topic) -> v1::Topic {
    v1::Topic {
        name: topic.name.clone(),
        id: topic.id.to_string(),
        partition_count: topic.partition_count(),
        replica_count: topic.replica_count(),
        config: access.topics().settings_of(topic),
        layout_epoch: topic.layout_epoch(),
        draining_count: topic.partitions.len() as u32 - topic.partition_count(),
        resizing_to: topic.resize().map(|it| it.count),
        resize_failure: topic.undone().map(Into::into),
    }
}

pub fn position(position: i32) -> Result<Target, Error> {
    match Position::try_from(position) {
        Ok(Position::Start) => Ok(Target::Start),
        Ok(Position::End | Position::Unspecified) => Ok(Target::End),
        Err(_) => Err(Error::invalid(format!(
            "there is no position {position}; ask for the start or the end"
        ))),
    }
}

pub fn isolation(isolation: i32) -> Result<Isolation, Error> {
    match v1::Isolation::try_from(isolation) {
        Ok(v1::Isolation::Unspecified | v1::Isolation::Committed) => Ok(Isolation::Committed),
        Ok(v1::Isolation::Uncommitted) => Ok(Isolation::Uncommitted),
        Err(_) => Err(Error::invalid(format!(
            "there is no isolation {isolation}; ask for committed or uncommitted"
        ))),
    }
}

pub fn portion(format: i32, max_bytes: u32, max_records: usize) -> Result<Portion, Error> {
    let unknown = |_| format!("there is no format {format}; ask for records or batches");
    let format = Format::try_from(format).map_err(unknown);
    Ok(Portion {
        batches: format.map_err(Error::invalid)? == Format::Batches,
        max_bytes: given(max_bytes).unwrap_or(DEFAULT_BYTES).min(MAX_BYTES),
        max_records,
    })
}

pub fn fetched(fetched: Fetched) -> (v1::FetchResponse, Unsent) {
    let records = fetched.records.into_iter();
    let response = v1::FetchResponse {
        records: records
            .map(|(offset, record)| v1::Record::stored(offset, record))
            .collect(),
        batches: fetched.batches.into_iter().map(Batch::into_bytes).collect(),
        next_offset: fetched.next_offset,
        layout_epoch: fetched.layout_epoch,
    };
    (response, fetched.unsent)
}

/// Records to write. One without a timestamp gets the present time.
pub fn read_records(records: Vec<v1::Record>) -> Vec<Record> {
    let now_ms = now_ms();
    let records = records.into_iter();
    records.map(|record| record.into_record(now_ms)).collect()
}

/// What records take beyond their message's buffer.
pub fn decoded_bytes(records: &[v1::Record]) -> usize {
    let headers = records.iter().flat_map(|record| &record.headers);
    let headers = headers.map(|header| size_of_val(header) + header.key.len());
    size_of_val(records) + headers.sum::<usize>()
}

pub fn read_partition(named: v1::TopicPartition) -> Result<TopicPartition, Error> {
    Ok(TopicPartition {
        topic: topic_name(named.topic, &named.topic_id)?,
        partition: named.partition,
    })
}

pub fn read_offsets(offsets: Vec<v1::GroupOffset>) -> Result<Vec<GroupOffset>, Error> {
    let read = |offset: v1::GroupOffset| {
        Ok(GroupOffset {
            partition: read_partition(offset.partition.unwrap_or_default())?,
            offset: offset.offset,
            metadata: offset.metadata,
            leader_epoch: None,
            negative: None,
        })
    };
    offsets.into_iter().map(read).collect()
}

pub fn partition(TopicPartition { topic, partition }: TopicPartition) -> v1::TopicPartition {
    v1::TopicPartition {
        topic: topic.name,
        partition,
        topic_id: topic.id.map(|id| id.to_string()).unwrap_or_default(),
    }
}

pub fn partitions(partitions: Vec<TopicPartition>) -> Vec<v1::TopicPartition> {
    partitions.into_iter().map(partition).collect()
}

pub fn offset(offset: GroupOffset) -> v1::GroupOffset {
    v1::GroupOffset {
        previous: None,
        partition: Some(partition(offset.partition)),
        offset: offset.offset,
        metadata: offset.metadata,
    }
}

/// A number for which 0 means "not given".
pub fn given(number: u32) -> Option<u32> {
    (number != 0).then_some(number)
}
