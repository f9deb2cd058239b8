//! Why a partition did not append, trim or read.

use std::ops::Range;

use millrace_record::Offset;
use millrace_replication::GroupError;

/// Why a batch is not known to be stored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    /// It says itself whether anything may have been stored.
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
    /// An earlier attempt may have stored it.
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
    /// No attempt has stored it, and none from before this layout epoch will.
    #[error("the topic is being resized; try again")]
    Sealed(u32),
}

/// Why records are not known to be removed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TrimError {
    /// It says itself whether they may have been.
    #[error(transparent)]
    Group(#[from] GroupError),
    /// None was.
    #[error("offset {offset} is out of range; trim up to at most its end, {end}")]
    Beyond {
        /// What was asked for.
        offset: Offset,
        /// The partition's end.
        end: Offset,
    },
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
    /// The same, but a replica that did not answer may have them.
    #[error("{0}")]
    DamagedForNow(String),
}
