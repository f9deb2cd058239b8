//! Authorization: the one place where rights are checked. A front has no other way to the broker's operations.
//!
//! The node that receives a call checks the rights, before anything is forwarded to a leader. Each API here knows its
//! caller, so a per-user limit or quota belongs here too. Writes pass [`RecordsApi::produce`],
//! [`RecordsApi::publish`] or [`GroupsApi::consume`]. Reads pass [`RecordsApi::gather`] or a `Reader`, which would be handed the quota as it is handed the caller's `ReadCheck`.

mod cluster;
mod groups;
mod records;
mod topics;
mod transactions;
mod users;

use std::ops::Deref;
use std::sync::Arc;

use millrace_auth::{Authenticator, Principal};

pub use self::cluster::{ClusterApi, KafkaEndpoint};
pub use self::groups::GroupsApi;
pub use self::records::RecordsApi;
pub use self::topics::{Placement, TopicsApi};
pub use self::transactions::TransactionsApi;
pub use self::users::UsersApi;
use crate::Broker;

/// One caller's way to a node's operations.
#[derive(Clone)]
pub struct Access {
    broker: Arc<Broker>,
    principal: Principal,
}

impl Deref for Access {
    type Target = Principal;

    fn deref(&self) -> &Principal {
        &self.principal
    }
}

impl Access {
    /// The access of a caller whom the broker's authenticator has identified.
    pub fn new(broker: &Arc<Broker>, principal: Principal) -> Self {
        let broker = broker.clone();
        Self { broker, principal }
    }

    /// The operations on topics.
    pub fn topics(&self) -> TopicsApi<'_> {
        TopicsApi {
            who: &self.principal,
            metadata: &self.broker.cluster.metadata,
            replication: &self.broker.cluster.replication,
            admin: &self.broker.cluster.topics,
            placer: &self.broker.cluster.placer,
            partitions: &self.broker.partitions,
            resizes: &self.broker.resizes,
        }
    }

    /// The operations on records.
    pub fn records(&self) -> RecordsApi<'_> {
        RecordsApi {
            who: &self.principal,
            producer_ids: &self.broker.cluster.producer_ids,
            partitions: &self.broker.partitions,
            appender: &self.broker.appender,
            fetcher: &self.broker.fetcher,
        }
    }

    /// The operations on consumer groups.
    pub fn groups(&self) -> GroupsApi<'_> {
        GroupsApi {
            who: &self.principal,
            shards: &self.broker.shards,
            offsets: &self.broker.offsets,
            admin: &self.broker.group_admin,
            streams: &self.broker.streams,
            consumers: &self.broker.consumers,
            classic: &self.broker.classic,
            appender: &self.broker.appender,
            ids: &self.broker.transactional_ids,
        }
    }

    /// The operations on transactions.
    pub fn transactions(&self) -> TransactionsApi<'_> {
        TransactionsApi {
            who: &self.principal,
            metadata: &self.broker.cluster.metadata,
            shards: &self.broker.shards,
            producers: &self.broker.transactions,
            admin: &self.broker.transaction_admin,
        }
    }

    /// The operations on the cluster and its nodes.
    pub fn cluster(&self) -> ClusterApi<'_> {
        ClusterApi {
            who: &self.principal,
            metadata: &self.broker.cluster.metadata,
            replication: &self.broker.cluster.replication,
            health: &self.broker.cluster.health,
            nodes: &self.broker.cluster.nodes,
            shards: &self.broker.shards,
            monitor: &self.broker.monitor,
        }
    }

    /// The operations on users and grants.
    pub fn users(&self) -> UsersApi<'_> {
        UsersApi {
            who: &self.principal,
            users: &self.broker.cluster.users,
            cpu: &self.broker.cpu,
        }
    }

    /// Begins and ends the caller's sessions.
    pub fn authenticator(&self) -> &Authenticator {
        &self.broker.authenticator
    }
}
