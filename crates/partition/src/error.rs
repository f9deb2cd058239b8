//! Why a partition did not append or read.

use std::ops::Range;

use millrace_error::{Error, ErrorKind};
use millrace_record::Offset;
use millrace_replication::{CallError, GroupError};

/// Why a batch is not known to be stored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    /// The inner error says whether anything may have been stored.
    #[error(transparent)]
    Group(#[from] GroupError),
    /// Nothing was stored.
    #[error(
        "the producer's next sequence there is {0}; send its batches in order, or start a new epoch"
    )]
    OutOfOrder(i32),
    /// Nothing was stored.
    #[error(
        "the producer has stored different records with sequence {0}; give new records the next sequence, and send a repeat unchanged"
    )]
    Reused(i32),
    /// Nothing was stored.
    #[error(
        "the producer has a transaction open, and this write is not part of it; give it the transactional id, or use another producer"
    )]
    OutsideTransaction,
    /// An earlier attempt may have stored the batch.
    #[error(
        "it remembers the producer's sequences only from {0} on; repeat only the last five batches"
    )]
    Stale(i32),
    /// Nothing was stored.
    #[error("the producer id has moved on to epoch {0}; use that epoch or a new id")]
    Fenced(i32),
    /// Nothing was stored.
    #[error("the batch's transaction has ended; abort it, and go on with the next")]
    Ended,
    /// Nothing was stored.
    #[error(
        "it has too many recent producers or open transactions, or an earlier one of this producer; try again, and keep producers for longer"
    )]
    Crowded,
    /// No attempt has stored the batch, and none from before this layout epoch will.
    #[error("the topic is being resized; try again")]
    Sealed(u32),
}

/// Why a read has no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// No replica that could answer was reached.
    #[error(transparent)]
    Group(#[from] GroupError),
    /// A confirmed leader has said so.
    #[error("offset {offset} is out of range; read from {} up to {}", offsets.start, offsets.end)]
    OutOfRange {
        /// What was asked for.
        offset: Offset,
        /// What there is.
        offsets: Range<Offset>,
    },
    /// Stored bytes failed their checks.
    #[error("{0}")]
    Damaged(String),
    /// Stored bytes failed their checks, but a replica that did not answer may have them intact.
    #[error("{0}")]
    DamagedForNow(String),
}

impl From<AppendError> for Error {
    fn from(error: AppendError) -> Self {
        let kind = match error {
            AppendError::Group(error) => return error.into(),
            AppendError::OutOfOrder(0) => ErrorKind::UnknownProducer,
            AppendError::OutOfOrder(_) | AppendError::Reused(_) => ErrorKind::OutOfOrderSequence,
            AppendError::OutsideTransaction => ErrorKind::TransactionState,
            AppendError::Stale(_) => ErrorKind::StaleSequence,
            AppendError::Ended => ErrorKind::TransactionAborted,
            AppendError::Sealed(_) => ErrorKind::Unavailable,
            AppendError::Crowded => ErrorKind::Overloaded,
            AppendError::Fenced(_) => ErrorKind::ProducerFenced,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        let kind = match error {
            ReadError::Group(error @ GroupError::Overloaded) => return error.into(),
            ReadError::Group(_) | ReadError::DamagedForNow(_) => ErrorKind::Unavailable,
            ReadError::OutOfRange { .. } => ErrorKind::OffsetOutOfRange,
            ReadError::Damaged(_) => ErrorKind::Damaged,
        };
        Self::new(kind, error.to_string())
    }
}

impl CallError for AppendError {
    fn group_error(&self) -> Option<GroupError> {
        match self {
            Self::Group(error) => Some(*error),
            _ => None,
        }
    }
}

impl CallError for ReadError {
    fn group_error(&self) -> Option<GroupError> {
        match self {
            Self::Group(error) => Some(*error),
            _ => None,
        }
    }
}
