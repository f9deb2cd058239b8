//! The rights needed to look at the cluster and to change its nodes.

use std::collections::{BTreeMap, BTreeSet};

use millrace_auth::Principal;
use millrace_cluster::Freshness::Local;
use millrace_cluster::Right::{Alter, Describe};
use millrace_cluster::{Catalog, ClusterHealth, MetadataClient, NodeAdmin, Resource};
use millrace_error::Error;
use millrace_groups::Shards;
use millrace_metrics::METRICS;
use millrace_record::NodeId;
use millrace_replication::Replication;

use crate::monitor::Monitor;
use crate::recovery::recover;
use crate::{History, Load, Status};

/// How a Kafka client reaches a node.
pub struct KafkaEndpoint {
    /// Missing if the node has no listener of the requested name.
    pub address: Option<String>,
    /// The node's rack.
    pub rack: Option<String>,
}

/// What one caller can do with the cluster and its nodes.
#[derive(Clone, Copy)]
pub struct ClusterApi<'a> {
    pub(super) who: &'a Principal,
    pub(super) metadata: &'a MetadataClient,
    pub(super) replication: &'a Replication,
    pub(super) health: &'a ClusterHealth,
    pub(super) nodes: &'a NodeAdmin,
    pub(super) shards: &'a Shards,
    pub(super) monitor: &'a Monitor,
}

impl<'a> ClusterApi<'a> {
    /// This node.
    pub fn node(self) -> NodeId {
        self.replication.node()
    }

    /// Whether a node is connected and its journal is not stuck.
    pub fn is_up(self, node: NodeId) -> bool {
        self.replication.is_up(node)
    }

    /// The cluster's id. Empty until the cluster is founded.
    pub fn cluster_id(self) -> &'a str {
        self.metadata.cluster_id()
    }

    /// Where gRPC clients reach each node that is up.
    pub fn addresses(self) -> Result<BTreeMap<NodeId, String>, Error> {
        self.who.require_login().map(|()| self.health.addresses())
    }

    /// Every node, as the clients of the Kafka listener of this name reach it.
    pub async fn contacts(self, listener: &str) -> Result<BTreeMap<NodeId, KafkaEndpoint>, Error> {
        self.who.require_login()?;
        let is_listed = |catalog: &Catalog| {
            let addresses = catalog.kafka_addresses(listener);
            addresses.get(&self.node()).is_some_and(Option::is_some)
        };
        let catalog = self.metadata.catalog_that(is_listed).await?;
        let addresses = catalog.kafka_addresses(listener).into_iter();
        let contact = |(node, address)| {
            let rack = catalog.rack(node);
            (node, KafkaEndpoint { address, rack })
        };
        Ok(addresses.map(contact).collect())
    }

    /// The cluster's health. Works without a majority.
    pub async fn status(self) -> Result<Status, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        Ok(self.health.status().await)
    }

    /// This node's metrics, in Prometheus's text format.
    pub async fn metrics(self) -> Result<String, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        Ok(self.monitor.metrics().await)
    }

    /// What a node that is up is doing.
    pub fn load(self, node: NodeId) -> Result<Option<Load>, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        Ok(self.monitor.load(node))
    }

    /// The size and the free space of this node's disk.
    pub fn disk_bytes(self) -> Result<(i64, i64), Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        Ok((METRICS.disk_size_bytes.get(), METRICS.disk_free_bytes.get()))
    }

    /// How many nodes keep each group's offsets and each transaction.
    pub async fn coordinator_replicas(self) -> Result<usize, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        let shards = self.metadata.catalog(Local).await?.shards();
        Ok(shards.iter().map(|it| it.members.len()).min().unwrap_or(0))
    }

    /// What all nodes together did in the last minutes.
    pub fn load_history(self) -> Result<History<Load>, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        Ok(self.monitor.samples.load_history())
    }

    /// How far a group was behind in the last minutes, in the topics that the caller has a right on.
    pub fn lag_history(self, group: &str) -> Result<History<u64>, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        // A name that ends in `*` stands for several topics, and a denial may hide one of those topics.
        let who = self.who;
        let hides_some =
            |prefix: &str| !who.passes(|rules, user| !rules.denies_under(user, prefix, Describe));
        let is_shown = |topic: &str| {
            who.sees(Resource::Topic, topic) && !topic.strip_suffix('*').is_some_and(hides_some)
        };
        Ok(self.monitor.samples.lag_history(group, is_shown))
    }

    /// Starts to spread replicas and leaders evenly.
    pub async fn balance(self) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.nodes.balance().await
    }

    /// Starts to empty and remove a node.
    pub async fn decommission(self, node: NodeId) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.nodes.decommission(node).await
    }

    /// Goes on without nodes that are gone for good. Returns how many Raft groups had lost their majority.
    pub async fn recover(self, gone: &BTreeSet<NodeId>) -> Result<u32, Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        recover(self.nodes, self.shards, gone).await
    }
}
