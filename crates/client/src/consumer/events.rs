//! What a consumer tells the application: its events, and why it did not close cleanly.

use std::fmt;

use crate::{Error, Offset, StoredRecord, TopicPartition};

/// What a consumer has for the application.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The next record of one of its partitions.
    Record(StoredRecord),
    /// The consumer owns these partitions now.
    Assigned(Vec<TopicPartition>),
    /// These partitions move when the next event is asked for. Until then they can be committed.
    Revoked(Vec<TopicPartition>),
    /// These partitions have been taken away, and cannot be committed. Another member may be reading them already.
    Lost(Vec<TopicPartition>),
}

/// Why a consumer did not close cleanly.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct CloseError {
    /// What went wrong.
    pub cause: Error,
    /// The offsets that are not known to be committed. If there are none, it has only failed to say that it left.
    pub uncommitted: Vec<(TopicPartition, Offset)>,
}

impl fmt::Display for CloseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offsets = self.uncommitted.iter();
        let offsets =
            offsets.map(|(partition, offset)| format!("{partition} up to offset {offset}"));
        match offsets.collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => write!(f, "cannot leave the group: {}", self.cause),
            offsets => write!(f, "cannot commit {offsets}: {}", self.cause),
        }
    }
}
