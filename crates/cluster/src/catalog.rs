//! Look-ups in this node's copy of the metadata, for callers that make many.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use boot_time::Instant;
use millrace_record::{NodeId, TopicId, partition_for_key};
use millrace_replication::GroupPlan;

use crate::machine::Metadata;
use crate::{Cluster, ClusterError, Topic};

/// This node's copy of the metadata. It only ever moves forward.
#[derive(Clone, Copy)]
pub struct Catalog<'a>(&'a Metadata);

impl Catalog<'_> {
    /// Rises after every change.
    pub fn version(&self) -> u64 {
        self.0.version()
    }

    /// Resolves once it is past this version.
    pub async fn passes(&self, version: u64) {
        drop(
            self.0
                .version
                .subscribe()
                .wait_for(|&now| now > version)
                .await,
        );
    }

    /// It has seen the creation of every topic whose [serial](Topic::serial) is below this.
    pub fn next_serial(&self) -> u64 {
        self.0.state.read().horizon()
    }

    /// The topic of this name.
    pub fn topic(&self, name: &str) -> Option<Arc<Topic>> {
        self.0.state.read().topics.get(name).cloned()
    }

    /// Whether another topic's name differs from this one only in `.` and `_`.
    pub fn has_look_alike(&self, name: &str) -> bool {
        let topics = &self.0.state.read().topics;
        let begins_a_name = |start: &String| {
            let mut later =
                topics.range::<str, _>((Bound::Included(start.as_str()), Bound::Unbounded));
            later
                .next()
                .is_some_and(|(name, _)| name.starts_with(start))
        };
        let mut words = name.split(['.', '_']);
        let mut starts = Vec::from_iter(words.next().map(String::from));
        for word in words {
            let longer = starts
                .iter()
                .flat_map(|start| ['.', '_'].map(|joint| format!("{start}{joint}{word}")));
            starts = longer.filter(begins_a_name).collect();
        }
        starts
            .iter()
            .any(|it| it != name && topics.contains_key(it))
    }

    /// The topic with this id.
    pub fn topic_by_id(&self, id: TopicId) -> Option<Arc<Topic>> {
        self.0.state.read().topic(id).cloned()
    }

    /// Every topic, in order of name.
    pub fn topics(&self) -> Vec<Arc<Topic>> {
        self.0.state.read().topics.values().cloned().collect()
    }

    /// Every node.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.0.state.read().nodes.keys().copied().collect()
    }

    /// Every node, with the address that it has given for the Kafka listener of this name.
    pub fn kafka_addresses(&self, listener: &str) -> BTreeMap<NodeId, Option<String>> {
        let state = self.0.state.read();
        let nodes = state.nodes.iter();
        nodes
            .map(|(&id, node)| (id, node.kafka_addresses.get(listener).cloned()))
            .collect()
    }

    /// A node's rack, if it names one.
    pub fn rack(&self, node: NodeId) -> Option<String> {
        Some(self.0.state.read().nodes.get(&node)?.rack.clone()).filter(|rack| !rack.is_empty())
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

    /// The same, brought up to date first if this node may have missed something, or if the copy fails `will_do`.
    pub async fn catalog_that(
        &self,
        will_do: impl Fn(Catalog) -> bool,
    ) -> Result<Catalog<'_>, ClusterError> {
        let catalog = self.catalog().await?;
        if self.presence.lock().is_trusted(Instant::now()) && will_do(catalog) {
            return Ok(catalog);
        }
        self.latest_catalog().await
    }

    /// The cluster's id. Empty until it is founded.
    pub fn id(&self) -> &str {
        self.founding().map_or("", |founding| &founding.cluster)
    }

    /// The copy, brought up to date first unless the metadata has no leader.
    pub async fn latest_catalog(&self) -> Result<Catalog<'_>, ClusterError> {
        self.latest().await.map(Catalog)
    }
}
