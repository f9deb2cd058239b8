//! Why an operation failed, in terms that each front maps to its own codes.
//!
//! This crate knows no protocol's status codes. Start with [`Error`] and [`ErrorKind`].

use millrace_record::BatchError;

/// The most records of one batch that an error names.
pub const MAX_NAMED_RECORDS: usize = 1000;

/// The kinds of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum ErrorKind {
    InvalidRequest,
    TopicNotFound,
    TopicExists,
    PartitionNotFound,
    /// The partition takes no more writes.
    Draining,
    /// A batch was routed by a layout that the topic no longer has. No attempt has stored it.
    LayoutChanged,
    ResizeUndone,
    OffsetOutOfRange,
    /// Records were removed before a member read them, and the member goes on without them.
    Skipped,
    InvalidBatch,
    CorruptBatch,
    InvalidTimestamp,
    TooLarge,
    OutOfOrderSequence,
    /// A sequence is out of order, in a partition that expects the producer's first.
    UnknownProducer,
    StaleSequence,
    ProducerFenced,
    Unavailable,
    Overloaded,
    DiskFull,
    /// Fewer replicas are in sync than the topic asks for.
    TooFewInSync,
    /// The batch is committed, but on fewer replicas than the topic asks for.
    TooFewCopies,
    /// The request may be from an earlier transaction of its producer. A repeat on its connection shows otherwise.
    MayBeLate,
    NotConfirmed,
    Damaged,
    GroupNotFound,
    GroupNotEmpty,
    MemberFenced,
    NotOwner,
    TransactionNotFound,
    /// The transaction has timed out, or has ended otherwise.
    TransactionAborted,
    /// The step does not fit where the transaction stands.
    TransactionState,
    Unauthenticated,
    TopicDenied,
    GroupDenied,
    TransactionDenied,
    ClusterDenied,
    UserNotFound,
    UserExists,
    GrantNotFound,
}

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The kind of failure.
    pub kind: ErrorKind,
    /// The thing, the cause and the next step.
    pub message: String,
    /// The indexes of the records that a batch was refused for, if the others were fine.
    pub records: Box<[u32]>,
}

impl Error {
    /// A request that could never succeed.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    /// A failure that names no records.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            records: Box::default(),
        }
    }

    /// Names the records at fault by their indexes in their batch.
    pub fn in_records(self, indexes: impl IntoIterator<Item = u32>) -> Self {
        let records = indexes.into_iter().take(MAX_NAMED_RECORDS).collect();
        Self { records, ..self }
    }

    /// Nothing was stored, and the same request may succeed later.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// The outcome of a write is unknown.
    pub fn unconfirmed(advice: &str) -> Self {
        let doubt = "no majority confirmed the write, which may yet take effect";
        Self::new(ErrorKind::NotConfirmed, format!("{doubt}; {advice}"))
    }

    /// Stored records cannot be read.
    pub fn damaged(cause: impl ToString) -> Self {
        Self::new(ErrorKind::Damaged, cause.to_string())
    }

    /// The node is shutting down.
    pub fn stopping() -> Self {
        Self::unavailable("this node is stopping; use another")
    }

    /// Names the partition that the error is about.
    pub fn about(self, topic: &str, partition: u32) -> Self {
        self.context(&format!("partition {partition} of topic {topic:?}"))
    }

    /// Puts words before the message.
    pub fn context(self, words: &str) -> Self {
        let message = format!("{words}: {}", self.message);
        Self { message, ..self }
    }

    /// Whether the write may have been stored. Otherwise it was not, and never will be.
    pub fn outcome_unknown(&self) -> bool {
        use ErrorKind::{NotConfirmed, StaleSequence, TooFewCopies};
        matches!(self.kind, NotConfirmed | TooFewCopies | StaleSequence)
    }

    /// Whether the same request may succeed later.
    pub fn is_retriable(&self) -> bool {
        matches!(
            self.kind,
            ErrorKind::Unavailable
                | ErrorKind::Overloaded
                | ErrorKind::DiskFull
                | ErrorKind::TooFewInSync
                | ErrorKind::TooFewCopies
                | ErrorKind::MayBeLate
                | ErrorKind::NotConfirmed
                | ErrorKind::Skipped
        )
    }

    /// Whether the caller lacks a right.
    pub fn is_denial(&self) -> bool {
        use ErrorKind::{ClusterDenied, GroupDenied, TopicDenied, TransactionDenied};
        [TopicDenied, GroupDenied, TransactionDenied, ClusterDenied].contains(&self.kind)
    }
}

impl From<BatchError> for Error {
    fn from(error: BatchError) -> Self {
        match error {
            BatchError::ExpandsTooFar { .. } => Self::new(
                ErrorKind::TooLarge,
                format!("{error}, or raise max.decompressed.bytes"),
            ),
            BatchError::RecordTooLarge { .. } => Self::new(
                ErrorKind::TooLarge,
                format!("{error}, or raise the topic's max.message.bytes above that limit"),
            ),
            BatchError::Checksum { .. } => Self::new(ErrorKind::CorruptBatch, error.to_string()),
            _ => Self::new(ErrorKind::InvalidBatch, error.to_string()),
        }
    }
}
