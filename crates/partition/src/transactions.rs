//! What the coordinator and an operator ask of a partition's transactions.

use millrace_record::{Batch, Offset, ProducerStamp, RecentCommits, next_sequence};
use millrace_replication::{Command, GroupError};

use crate::partition::{head, limits};
pub use crate::wire::Open as OpenTransaction;
use crate::wire::{Mark, Producer, StreamRange, command, question};
use crate::{Partition, PartitionReplica, PartitionStatus, ReadError};

/// What a partition remembers of a producer.
#[derive(Clone, Debug)]
pub struct ProducerState {
    /// The producer's id.
    pub id: i64,
    /// The producer's epoch, which fences its earlier incarnations.
    pub epoch: i16,
    /// The sequence of the producer's last record in this epoch.
    pub last_sequence: Option<i32>,
    /// The latest timestamp in the producer's last batch, or the time of a marker that has followed that batch.
    pub last_timestamp: i64,
    /// When the producer last wrote here, by the cluster's clock.
    pub last_write_ms: i64,
    /// Whether any of the producer's transactions has ended here.
    pub has_had_marker: bool,
    /// The producer's transaction, if that has written here and has had no marker.
    pub open: Option<OpenTransaction>,
    /// The producer's transactions that have had a commit marker here.
    pub commits: RecentCommits,
    /// What the producer's published stream has stored here.
    pub stream: Vec<StreamRange>,
}

impl ProducerState {
    fn of((id, producer): (i64, Producer)) -> Self {
        let last = producer.batches.last();
        Self {
            id,
            epoch: producer.epoch as i16,
            last_sequence: last.map(|it| next_sequence(it.sequence, it.records.saturating_sub(1))),
            last_timestamp: producer.last_timestamp(),
            last_write_ms: producer.last_write_ms,
            commits: producer.commits(),
            has_had_marker: producer.marked > 0,
            open: producer.open,
            stream: producer.stream,
        }
    }
}

impl Partition {
    /// Ends a producer's transaction, fencing its late writes. A repeat is safe, however late.
    ///
    /// From level 4 on, a commit shows in [`ProducerState::commits`], and a marker is stored even where nothing was
    /// written.
    pub async fn mark(
        &self,
        producer_id: i64,
        epoch: i16,
        serial: u64,
        commits: bool,
        is_at_level_4: bool,
    ) -> Result<PartitionStatus, GroupError> {
        let mark = Mark {
            append: Some(limits(self.replication.clock(), is_at_level_4)?),
            serial,
            commits,
            is_noted: is_at_level_4,
            marks_empty: is_at_level_4,
        };
        let command = Command {
            head: head(command::Kind::Mark(mark), None),
            payload: Batch::marker(producer_id, epoch, commits).into_bytes(),
        };
        PartitionStatus::after(self.replication.propose(self.group, command).await?)
    }

    /// The serial of the transaction that this node's replica has open for a producer, in that epoch.
    pub fn open_serial(&self, transactional_id: &str, stamp: ProducerStamp) -> Option<u64> {
        self.local()?.with_state(|state| {
            let producer = state.producer(stamp.id);
            let producer = producer.filter(|it| it.epoch == i32::from(stamp.epoch))?;
            let open = producer.open.as_ref()?;
            (open.transactional_id == transactional_id).then_some(open.serial)
        })
    }

    /// The end offset, and one producer or all, from a confirmed leader.
    pub async fn producers(
        &self,
        id: Option<i64>,
    ) -> Result<(Offset, Vec<ProducerState>), ReadError> {
        let question = Some(question::Kind::Producer(id.unwrap_or(0)));
        let reply = self.ask_leader(question, true).await?;
        let end = reply.offsets().end;
        let producers = reply.producers.into_iter().map(ProducerState::of);
        Ok((end, producers.collect()))
    }
}

impl PartitionReplica {
    /// The producers that have a transaction open.
    pub fn open_transactions(&self) -> Vec<ProducerState> {
        self.with_state(|state| state.with_open().map(ProducerState::of).collect())
    }
}
