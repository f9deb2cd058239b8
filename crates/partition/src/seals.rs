//! What a resize asks of a partition.

use std::ops::Range;

use millrace_record::Offset;
use millrace_replication::{Answer, GroupError};
use prost::Message;

use crate::wire::{Outcome, Summary, outcome};

/// Where a partition stands with its topic's layouts.
#[derive(Clone, Debug)]
pub struct PartitionStatus {
    /// The first offset that can be read, and the next to be written.
    pub offsets: Range<Offset>,
    /// The layout epoch of the partition's latest seal, or 0.
    pub layout_epoch: u32,
    /// Where the partition ended at its latest seal.
    pub barrier: Offset,
    /// The latest seal was to end the partition's writes.
    pub is_closed: bool,
    /// The partition refuses Kafka's clients too.
    pub is_retired: bool,
    /// A transaction has yet to bring the partition a marker.
    pub awaits_marker: bool,
    /// When a Kafka client last wrote to the partition.
    pub kafka_write_ms: Option<i64>,
}

impl PartitionStatus {
    pub(crate) fn of(summary: Summary) -> Self {
        Self {
            offsets: summary.start_offset..summary.end_offset,
            layout_epoch: summary.layout_epoch,
            barrier: summary.barrier,
            is_closed: summary.is_closed,
            is_retired: summary.is_retired,
            awaits_marker: summary.first_open.is_some(),
            kafka_write_ms: summary.kafka_write_ms,
        }
    }

    pub(crate) fn after(answer: Answer) -> Result<Self, GroupError> {
        match Outcome::decode(answer.body).unwrap_or_default().kind {
            Some(outcome::Kind::Summary(summary)) => Ok(Self::of(summary)),
            _ => Err(GroupError::Unknown),
        }
    }
}
