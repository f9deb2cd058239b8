//! What the coordinator needs of the metadata: where its shards are, and which topics exist.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use millrace_record::partition_for_key;
use millrace_replication::GroupPlan;

use crate::machine::Metadata;
use crate::{Cluster, ClusterError, Topic};

/// This node's copy of the metadata. It only ever moves forward.
#[derive(Clone, Copy)]
pub struct Catalog<'a>(&'a Metadata);

impl Catalog<'_> {
    /// Rises after every change.
    pub fn version(&self) -> u64 {
        self.0.version.load(Acquire)
    }

    /// It has seen the creation of every topic whose [serial](Topic::serial) is below this.
    pub fn next_serial(&self) -> u64 {
        self.0.state.read().horizon()
    }

    /// The topic of this name.
    pub fn topic(&self, name: &str) -> Option<Arc<Topic>> {
        self.0.state.read().topics.get(name).cloned()
    }

    /// The coordinator's Raft groups.
    pub fn shards(&self) -> Vec<GroupPlan> {
        self.0.state.read().shards.clone()
    }

    /// The one of them that has the consumer group of this name.
    pub fn shard_of(&self, group: &str) -> GroupPlan {
        let shards = &self.0.state.read().shards;
        shards[partition_for_key(group.as_bytes(), shards.len() as u32) as usize].clone()
    }
}

impl Cluster {
    /// This node's copy of the metadata, as it stands.
    pub async fn catalog(&self) -> Result<Catalog<'_>, ClusterError> {
        self.metadata().await.map(Catalog)
    }

    /// The same, brought up to date first unless the metadata has no leader.
    pub async fn latest_catalog(&self) -> Result<Catalog<'_>, ClusterError> {
        self.latest().await.map(Catalog)
    }
}
