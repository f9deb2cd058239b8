//! The one error type, and what a caller may assume after it.

use std::time::Duration;

use millrace_proto::v1;
use tonic::Status;

/// Why a call or a record failed. Its text names the thing, the cause and the next step, and may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    message: String,
    outcome_unknown: bool,
    retriable: bool,
}

/// The kinds of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorCode {
    /// An address, name or setting is not valid.
    InvalidRequest,
    /// No topic has that name, or the topic was deleted and another has taken its name.
    TopicNotFound,
    /// A topic has that name already.
    TopicExists,
    /// The topic has no such partition. A write also fails with this if the partition is draining.
    PartitionNotFound,
    /// The offset is before the partition's start or after its end.
    OffsetOutOfRange,
    /// A batch is malformed or fails its checksum.
    InvalidBatch,
    /// A record or batch is over a limit.
    TooLarge,
    /// The batch does not follow the producer's last one in the partition.
    OutOfOrderSequence,
    /// The batch is older than those that the partition remembers.
    StaleSequence,
    /// The partition has seen a higher epoch of this producer, or another producer has its transactional id.
    ProducerFenced,
    /// There is no leader: an election is under way, or a majority of the replicas is down.
    Unavailable,
    /// The node has too much waiting already.
    Overloaded,
    /// No majority of the partition's replicas is up and has free disk space.
    DiskFull,
    /// A write was begun, and no majority confirmed it in time.
    NotConfirmed,
    /// Stored bytes failed their checksum, and were not served.
    Damaged,
    /// No group has that name.
    GroupNotFound,
    /// The group has members, and only they may change it.
    GroupNotEmpty,
    /// The consumer lost all its partitions: it was silent, or made no progress, for too long.
    MemberFenced,
    /// The consumer does not own the partition.
    NotOwner,
    /// The nodes need a login, and the client has none or a wrong one, or its user has been deleted.
    Unauthenticated,
    /// The user lacks a right. This is the answer whether or not the resource exists.
    Denied,
    /// No user has that name.
    UserNotFound,
    /// A user has that name already.
    UserExists,
    /// There is no such grant.
    GrantNotFound,
    /// No producer has had that transactional id in the last week.
    TransactionNotFound,
    /// The transaction has not committed, for a passing reason such as its timeout. Do its work again in the next.
    TransactionAborted,
    /// The topic has been resized, and the producer could not learn its new partitions in time.
    LayoutChanged,
    /// A resize could not finish, and the topic goes on with the partitions that it had.
    ResizeUndone,
    /// No node could be reached, or none answered.
    Unreachable,
    /// The producer was dropped before the record was acknowledged.
    Closed,
    /// An answer that this release of the client does not know.
    Other,
}

impl Error {
    /// The kind of failure. After a timeout, this is the code of the most telling attempt.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// Whether the write may have been stored, or may yet be. If not, nothing was stored and nothing will be.
    ///
    /// It covers every attempt that the client made, and is always false for a read.
    pub fn outcome_unknown(&self) -> bool {
        self.outcome_unknown
    }

    /// Whether the same call may succeed later. The client has already retried it until its timeout.
    ///
    /// Sending a record again after [`outcome_unknown`](Self::outcome_unknown) may store it twice.
    pub fn is_retriable(&self) -> bool {
        self.retriable
    }

    /// A refusal that stored nothing and would be the same next time.
    pub(crate) fn refused(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            outcome_unknown: false,
            retriable: false,
        }
    }

    /// A failure that stored nothing, after which the same call may succeed.
    pub(crate) fn retriable(code: ErrorCode, message: impl Into<String>) -> Self {
        Self {
            retriable: true,
            ..Self::refused(code, message)
        }
    }

    pub(crate) fn unreachable(address: &str, cause: &str) -> Self {
        let message = format!(
            "cannot reach {address}: {cause}; check that a node is running and takes gRPC clients there, and that both or neither use TLS"
        );
        Self::retriable(ErrorCode::Unreachable, message)
    }

    pub(crate) fn unwritable(topic: &str, partition: u32, partition_count: u32) -> Self {
        let last = partition_count - 1;
        let message = format!(
            "topic {topic:?} has no partition {partition} that takes writes; choose from 0 to {last}"
        );
        Self::refused(ErrorCode::PartitionNotFound, message)
    }

    pub(crate) fn malformed_answer(fault: &str) -> Self {
        let message = format!("a node's answer {fault}; check that it is a Millrace node");
        Self::refused(ErrorCode::Other, message).with_doubt(true)
    }

    pub(crate) fn from_status(address: &str, status: &Status) -> Self {
        if let Some(error) = v1::Error::from_status(status) {
            return Self::from_node(error);
        }
        let first = std::error::Error::source(status);
        let causes = || std::iter::successors(first, |cause| cause.source());
        let never_sent = causes().any(|cause| cause.is::<tonic::ConnectError>());
        let cause = match causes().last() {
            Some(cause) => cause.to_string(),
            None if status.message().is_empty() => status.code().description().to_lowercase(),
            None => status.message().to_owned(),
        };
        Self::unreachable(address, &cause).with_doubt(!never_sent)
    }

    pub(crate) fn with_doubt(self, outcome_unknown: bool) -> Self {
        Self {
            outcome_unknown,
            ..self
        }
    }

    pub(crate) fn context(self, context: &str) -> Self {
        Self {
            message: format!("{context}: {}", self.message),
            ..self
        }
    }

    pub(crate) fn after(self, timeout: Duration) -> Self {
        self.context(&format!("gave up after {timeout:?}"))
    }

    /// The better explanation of the two: what a node said tells more than a broken connection.
    pub(crate) fn or_earlier(self, earlier: Option<Self>) -> Self {
        match earlier {
            Some(earlier) if self.code == ErrorCode::Unreachable && earlier.code != self.code => {
                earlier
            }
            _ => self,
        }
    }

    pub(crate) fn from_node(error: v1::Error) -> Self {
        let code = match error.code() {
            v1::ErrorCode::Unspecified => ErrorCode::Other,
            v1::ErrorCode::InvalidRequest => ErrorCode::InvalidRequest,
            v1::ErrorCode::TopicNotFound => ErrorCode::TopicNotFound,
            v1::ErrorCode::TopicExists => ErrorCode::TopicExists,
            v1::ErrorCode::PartitionNotFound => ErrorCode::PartitionNotFound,
            v1::ErrorCode::OffsetOutOfRange => ErrorCode::OffsetOutOfRange,
            v1::ErrorCode::InvalidBatch => ErrorCode::InvalidBatch,
            v1::ErrorCode::TooLarge => ErrorCode::TooLarge,
            v1::ErrorCode::OutOfOrderSequence => ErrorCode::OutOfOrderSequence,
            v1::ErrorCode::StaleSequence => ErrorCode::StaleSequence,
            v1::ErrorCode::ProducerFenced => ErrorCode::ProducerFenced,
            v1::ErrorCode::Unavailable => ErrorCode::Unavailable,
            v1::ErrorCode::Overloaded => ErrorCode::Overloaded,
            v1::ErrorCode::DiskFull => ErrorCode::DiskFull,
            v1::ErrorCode::NotConfirmed => ErrorCode::NotConfirmed,
            v1::ErrorCode::Damaged => ErrorCode::Damaged,
            v1::ErrorCode::GroupNotFound => ErrorCode::GroupNotFound,
            v1::ErrorCode::GroupNotEmpty => ErrorCode::GroupNotEmpty,
            v1::ErrorCode::MemberFenced => ErrorCode::MemberFenced,
            v1::ErrorCode::NotOwner => ErrorCode::NotOwner,
            v1::ErrorCode::Unauthenticated => ErrorCode::Unauthenticated,
            v1::ErrorCode::Denied => ErrorCode::Denied,
            v1::ErrorCode::UserNotFound => ErrorCode::UserNotFound,
            v1::ErrorCode::UserExists => ErrorCode::UserExists,
            v1::ErrorCode::GrantNotFound => ErrorCode::GrantNotFound,
            v1::ErrorCode::TransactionNotFound => ErrorCode::TransactionNotFound,
            v1::ErrorCode::TransactionAborted => ErrorCode::TransactionAborted,
            v1::ErrorCode::LayoutChanged => ErrorCode::LayoutChanged,
            v1::ErrorCode::ResizeUndone => ErrorCode::ResizeUndone,
        };
        Self {
            code,
            outcome_unknown: error.outcome() != v1::Outcome::NothingStored,
            retriable: error.retriable,
            message: error.message,
        }
    }
}
