//! What the admin client takes and returns.

use std::collections::BTreeMap;

use millrace_proto::v1;
use millrace_record::Offset;

use crate::Error;

/// A topic to create.
#[derive(Clone, Debug)]
pub struct NewTopic(pub(super) v1::CreateTopicRequest);

impl NewTopic {
    /// A name is up to 249 of the characters a-z, A-Z, 0-9, '.', '_' and '-'.
    pub fn new(name: impl Into<String>) -> Self {
        Self(v1::CreateTopicRequest {
            name: name.into(),
            ..Default::default()
        })
    }

    /// How many partitions it has. The default, also chosen by 0, is 3.
    pub fn partitions(mut self, count: u32) -> Self {
        self.0.partition_count = count;
        self
    }

    /// How many nodes hold each partition. The default, also chosen by 0, is 3 or all nodes if there are fewer.
    pub fn replicas(mut self, count: u32) -> Self {
        self.0.replica_count = count;
        self
    }

    /// Sets one setting, by its Kafka name. Durations and sizes may have units: `7d`, `64MiB`.
    pub fn config(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.config.insert(key.into(), value.into());
        self
    }

    /// Whether to succeed, changing nothing, if the topic exists. Off by default.
    pub fn if_not_exists(mut self, if_not_exists: bool) -> Self {
        self.0.if_not_exists = if_not_exists;
        self
    }
}

/// Changes to a topic's settings. Those that are not named stay as they are.
#[derive(Clone, Debug, Default)]
pub struct ConfigChange(pub(super) v1::AlterTopicRequest);

impl ConfigChange {
    /// No changes yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a setting a value.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.config.insert(key.into(), value.into());
        self
    }

    /// Changes the number of replicas. Partitions reach it a few at a time, after the call has returned.
    pub fn replicas(mut self, count: u32) -> Self {
        self.0.replica_count = count;
        self
    }

    /// Puts a setting back to its default.
    pub fn reset(mut self, key: impl Into<String>) -> Self {
        self.0.reset_config.push(key.into());
        self
    }
}

/// A topic, without its partitions' details.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// A UUID. A topic that is deleted and created again has a new one.
    pub id: String,
    /// How many partitions take writes.
    pub partition_count: u32,
    /// How many further partitions can only be read. They go once retention has emptied them.
    pub draining_count: u32,
    /// The partition count that a resize under way is to give it.
    pub resizing_to: Option<u32>,
    /// Why its last resize was undone, if it was.
    pub resize_failure: Option<String>,
    /// How many replicas each partition has.
    pub replica_count: u32,
    /// Every setting, defaults included, with Kafka's names and units.
    pub config: BTreeMap<String, String>,
}

impl Topic {
    pub(super) fn from_node(topic: Option<v1::Topic>) -> Result<Self, Error> {
        let topic = topic.ok_or_else(|| Error::malformed_answer("has no topic"))?;
        Ok(Self {
            name: topic.name,
            id: topic.id,
            partition_count: topic.partition_count,
            draining_count: topic.draining_count,
            resizing_to: topic.resizing_to,
            resize_failure: topic.resize_failure,
            replica_count: topic.replica_count,
            config: topic.config,
        })
    }
}

/// The topic that exists after [`Admin::create_topic`](crate::Admin::create_topic).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CreatedTopic {
    /// The topic.
    pub topic: Topic,
    /// False if it existed already.
    pub created: bool,
}

/// A topic in full.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicDescription {
    /// The topic.
    pub topic: Topic,
    /// Its partitions, in order.
    pub partitions: Vec<PartitionDescription>,
}

/// One partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionDescription {
    /// Counted from 0.
    pub id: u32,
    /// The node that leads it, if any does.
    pub leader: Option<u32>,
    /// The nodes that hold it, in order of preference for leading.
    pub replicas: Vec<u32>,
    /// Those of `replicas` that are up and keeping up. Empty while it has no leader.
    pub in_sync: Vec<u32>,
    /// The first offset that can be read. Missing while it has no leader.
    pub start_offset: Option<Offset>,
    /// The next offset to be written. Missing while it has no leader.
    pub end_offset: Option<Offset>,
    /// The topic has shrunk, and it takes no more writes except from Kafka's clients.
    pub draining: bool,
    /// When a Kafka client last wrote to it, in milliseconds since 1970. Missing if none has, or while it has no leader.
    pub kafka_write_ms: Option<i64>,
}

impl PartitionDescription {
    pub(super) fn from_node(partition: v1::Partition) -> Self {
        Self {
            id: partition.id,
            leader: partition.leader,
            replicas: partition.replicas,
            in_sync: partition.in_sync,
            start_offset: partition.start_offset,
            end_offset: partition.end_offset,
            draining: partition.draining,
            kafka_write_ms: partition.kafka_write_ms,
        }
    }
}

/// The cluster's health, as one node sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The cluster's UUID. Empty until it is founded.
    pub id: String,
    /// There are no `problems`: every node is up, and every Raft group has a leader and all its replicas in sync.
    pub healthy: bool,
    /// What is wrong and what to do, in words, worst first. Empty when healthy.
    pub problems: Vec<String>,
    /// What an operator should know of, though it keeps no client from its work.
    pub warnings: Vec<String>,
    /// The nodes, in order of id.
    pub nodes: Vec<NodeStatus>,
    /// About how many partitions and other Raft groups are changing their replicas, or have yet to. Missing while the
    /// node cannot confirm that its view is current.
    pub moves: Option<u32>,
    /// Replicas and leaders are being spread.
    pub balancing: bool,
}

/// One node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its `--node-id`.
    pub id: u32,
    /// `HOST:PORT` for clients. Empty until the node has announced it.
    pub address: String,
    /// The release that it runs. Empty until the node has announced it.
    pub version: String,
    /// It is connected to the node that answered, and its journal is not stuck.
    pub up: bool,
    /// How many partitions it leads.
    pub leaders: u32,
    /// How many partitions it holds a replica of.
    pub replicas: u32,
    /// Its `--rack`. Empty if it names none.
    pub rack: String,
    /// The node's disk has no free space for records.
    pub full: bool,
    /// It is being decommissioned.
    pub leaving: bool,
}

impl NodeStatus {
    pub(super) fn from_node(node: v1::Node) -> Self {
        Self {
            id: node.id,
            address: node.address,
            version: node.version,
            up: node.up,
            leaders: node.leaders,
            replicas: node.replicas,
            rack: node.rack,
            full: node.full,
            leaving: node.leaving,
        }
    }
}
