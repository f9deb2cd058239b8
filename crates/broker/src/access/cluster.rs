//! The rights that looking at the cluster, and changing its nodes, users and grants need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_cluster::User;
use millrace_metrics::METRICS;
use millrace_record::NodeId;
use millrace_security::{Hash, Secret, Verifier};

use super::Access;
use crate::logins::MIN_PASSWORD_CHARACTERS;
use crate::{Catalog, Error, Grant, History, Load, Resource, Right, Status};

/// How a Kafka client reaches a node.
pub struct Contact {
    /// Missing if it has no listener of the name that was asked for.
    pub address: Option<String>,
    /// Its rack.
    pub rack: Option<String>,
}

impl Access {
    fn on_cluster(&self, right: Right) -> Result<(), Error> {
        self.require(right, Resource::Cluster, "")
    }

    /// This node.
    pub fn node(&self) -> NodeId {
        self.broker.node()
    }

    /// Whether a node is connected and its journal is not stuck.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.broker.cluster.replication().is_up(node)
    }

    /// The cluster's id. Empty until it is founded.
    pub fn cluster_id(&self) -> &str {
        self.broker.cluster.id()
    }

    /// Where gRPC clients reach each node that is up.
    pub fn addresses(&self) -> Result<BTreeMap<NodeId, String>, Error> {
        self.require_login()
            .map(|()| self.broker.cluster.addresses())
    }

    /// Every node, as the clients of the Kafka listener of this name reach it.
    pub async fn contacts(&self, listener: &str) -> Result<BTreeMap<NodeId, Contact>, Error> {
        self.require_login()?;
        let is_listed = |catalog: Catalog| {
            catalog
                .kafka_addresses(listener)
                .get(&self.node())
                .is_some_and(Option::is_some)
        };
        let catalog = self.broker.cluster.catalog_that(is_listed).await?;
        let addresses = catalog.kafka_addresses(listener).into_iter();
        Ok(addresses
            .map(|(node, address)| {
                (
                    node,
                    Contact {
                        address,
                        rack: catalog.rack(node),
                    },
                )
            })
            .collect())
    }

    /// The cluster's health. It needs no majority.
    pub async fn status(&self) -> Result<Status, Error> {
        self.on_cluster(Right::Describe)?;
        Ok(self.broker.cluster.status().await)
    }

    /// This node's metrics, in Prometheus's text format.
    pub async fn metrics(&self) -> Result<String, Error> {
        self.on_cluster(Right::Describe)?;
        Ok(self.broker.metrics().await)
    }

    /// What a node that is up is doing.
    pub fn load(&self, node: NodeId) -> Result<Option<Load>, Error> {
        self.on_cluster(Right::Describe)?;
        Ok(self.broker.load(node))
    }

    /// The size of this node's disk, and how much of that is free.
    pub fn disk_bytes(&self) -> Result<(i64, i64), Error> {
        self.on_cluster(Right::Describe)?;
        Ok((METRICS.disk_size_bytes.get(), METRICS.disk_free_bytes.get()))
    }

    /// How many nodes keep each group's offsets and each transaction.
    pub async fn coordinator_replicas(&self) -> Result<usize, Error> {
        self.on_cluster(Right::Describe)?;
        let shards = self.broker.cluster.catalog().await?.shards();
        Ok(shards.iter().map(|it| it.members.len()).min().unwrap_or(0))
    }

    /// What all nodes together did in the last minutes.
    pub fn load_history(&self) -> Result<History<Load>, Error> {
        self.on_cluster(Right::Describe)?;
        Ok(self.broker.monitor.load_history())
    }

    /// How far a group was behind in the last minutes, in the topics that the caller has a right on.
    pub fn lag_history(&self, group: &str) -> Result<History<u64>, Error> {
        self.require(Right::Describe, Resource::Group, group)?;
        // A name that ends in `*` stands for several topics, and a denial may hide one of them.
        let hides_some = |prefix: &str| {
            !self.passes(|rules, who| !rules.denies_under(who, prefix, Right::Describe))
        };
        let is_shown = |topic: &str| {
            self.sees_topic(topic) && !topic.strip_suffix('*').is_some_and(hides_some)
        };
        Ok(self.broker.monitor.lag_history(group, is_shown))
    }

    /// Starts to spread replicas and leaders evenly.
    pub async fn balance(&self) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        Ok(self.broker.cluster.balance().await?)
    }

    /// Starts to empty and remove a node.
    pub async fn decommission(&self, node: NodeId) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        Ok(self.broker.cluster.decommission(node).await?)
    }

    /// Goes on without nodes that are gone for good. Returns how many Raft groups had lost their majority.
    pub async fn recover(&self, gone: &BTreeSet<NodeId>) -> Result<u32, Error> {
        self.on_cluster(Right::Alter)?;
        self.broker.recover(gone).await
    }

    /// Creates a user, or with `replaces` also gives one that exists this password.
    pub async fn put_user(
        &self,
        name: String,
        password: &str,
        replaces: bool,
    ) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        let password = password
            .parse()
            .and_then(|it: Secret| it.at_least(MIN_PASSWORD_CHARACTERS));
        let password = password
            .map_err(|fault| Error::invalid(format!("that password will not do: {fault}")))?;
        let user = self
            .broker
            .heavy(move || User::new(name, password.expose()))
            .await?;
        Ok(self.broker.cluster.put_user(user, replaces).await?)
    }

    /// Sets a user's credential for one mechanism, or without one removes it. The user exists for as long as it has any.
    pub async fn set_credential(
        &self,
        name: &str,
        hash: Hash,
        credential: Option<&Verifier>,
    ) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        Ok(self
            .broker
            .cluster
            .set_credential(name, hash, credential)
            .await?)
    }

    /// Deletes a user and its grants.
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        Ok(self.broker.cluster.delete_user(name).await?)
    }

    /// Every user, in order of name.
    pub async fn users(&self) -> Result<Vec<Arc<User>>, Error> {
        self.on_cluster(Right::Describe)?;
        Ok(self.broker.cluster.users().await?)
    }

    /// Adds all of these grants or none.
    pub async fn add_grants(&self, grants: Vec<Grant>) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        Ok(self.broker.cluster.add_grants(grants).await?)
    }

    /// Removes all of these grants, or none if one does not exist.
    pub async fn remove_grants(&self, grants: Vec<Grant>) -> Result<(), Error> {
        self.on_cluster(Right::Alter)?;
        Ok(self.broker.cluster.remove_grants(grants).await?)
    }

    /// Every grant, in order of user and name.
    pub async fn grants(&self) -> Result<Vec<Grant>, Error> {
        self.on_cluster(Right::Describe)?;
        Ok(self.broker.cluster.grants().await?)
    }
}
