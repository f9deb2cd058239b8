//! A topic as the metadata has it. `layout` has what its resizes have left.

use millrace_record::TopicId;
use millrace_replication::GroupPlan;

use crate::settings::TopicConfig;
use crate::wire::{ReplicaOrigin, Resizes};

/// A topic at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    /// The topic's id.
    pub id: TopicId,
    /// The topic's name.
    pub name: String,
    /// Each partition's Raft group. The last may be [draining](Self::partition_count).
    pub partitions: Vec<GroupPlan>,
    /// Producers with ids below this may have written to an earlier topic of the same name.
    pub former_producers: i64,
    /// The topic's settings.
    pub config: TopicConfig,
    pub(crate) layouts: Vec<u32>,
    /// New partitions start above this term, which no earlier partition of their name and number has passed.
    pub(crate) base_term: u64,
    pub(crate) replicas: u32,
    pub(crate) replica_origin: ReplicaOrigin,
    /// The topic's nodes were given by hand.
    pub(crate) is_assigned: bool,
    /// The partitions that a resize is about to add.
    pub(crate) coming: Vec<GroupPlan>,
    pub(crate) resizes: Resizes,
}

impl Topic {
    /// A number that no other topic has had, and that is higher for a later one.
    pub fn serial(&self) -> u64 {
        self.partitions.first().map_or(0, |first| first.id.0)
    }

    /// How many replicas each partition has, or is on its way to.
    pub fn replica_count(&self) -> u32 {
        self.replicas
    }

    /// How many replicas `min.insync.replicas` asks of a partition, if that is more than a majority of its voters.
    ///
    /// A partition has fewer voters than its topic has replicas after a recovery, until it is refilled.
    pub fn min_copies(&self, plan: &GroupPlan) -> Option<u32> {
        // As in Kafka, a topic cannot ask for more copies than it has replicas.
        let copies = self.config.min_in_sync()?.min(self.replicas);
        Some(copies).filter(|&copies| copies as usize > plan.voters / 2 + 1)
    }
}
