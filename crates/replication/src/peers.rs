//! This node's connections to the others, and which of them are up.

pub mod framing;
mod handshake;
mod lane;
mod link;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_security::Gate;
use millrace_store::{Fullness, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use framing::PREFACE;
pub use handshake::VERSIONS;
pub use lane::{LaneKind, MAX_PENDING, PendingReply};
pub use link::{Connection, Link};

use crate::leaders::Leaders;
use crate::pieces::Loans;
use crate::raft::Unreadables;
use crate::regression::Regressions;
use crate::wire::{self, reply, request};
use crate::witness::Witness;
use crate::{AgreedClock, Answer, GroupError, Health, Member, ReplicationSettings};

/// The largest message between nodes. It is above the largest batch that any setting allows.
pub const MAX_MESSAGE_BYTES: usize = (1 << 30) + (4 << 20);
/// A node whose journal has waited this long for a write or a read counts as down.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// Why a node that has yet to join its cluster turns a peer away.
pub const STARTING: &str = "it is starting";
/// How long a question may take, beyond a reader's longest wait.
const QUERY_TIMEOUT: Duration = Duration::from_secs(75);
const WAKING_AT_ONCE: usize = 32;

/// Another node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its id.
    pub node: NodeId,
    /// The data folder that it must have.
    pub incarnation: Uuid,
    /// HOST:PORT.
    pub address: String,
}

/// The cluster that this node has joined.
pub struct Joined {
    pub cluster: Uuid,
    pub since: Instant,
}

pub struct Peers {
    pub node: NodeId,
    pub store: Arc<Store>,
    pub settings: ReplicationSettings,
    pub gate: Gate,
    pub leaders: Leaders,
    /// What this node says of itself for display.
    pub report: Mutex<Bytes>,
    pub health: Health,
    pub clock: Arc<AgreedClock>,
    pub witness: Witness,
    pub regressions: Regressions,
    /// This node has folders that its stranded replicas may yet be refilled from.
    pub expects_salvage: AtomicBool,
    pub joined: OnceLock<Joined>,
    pub links: watch::Sender<BTreeMap<NodeId, Arc<Link>>>,
    /// Cancelled when this node is about to stop.
    pub retiring: CancellationToken,
    /// Changes whenever a node comes up, goes down, fills up or gets room.
    pub liveness: watch::Sender<()>,
    /// Told when a replica stops by itself.
    pub replica_failed: Notify,
    pub unreadable: Unreadables,
    pub loans: Loans,
    /// For resting leaders that are called, and for replicas that wake by themselves.
    pub turns_for_calls: Semaphore,
    pub turns_for_chores: Semaphore,
}

impl Peers {
    pub fn new(store: Arc<Store>, settings: ReplicationSettings, gate: Gate) -> Self {
        let node = store.identity().node;
        Self {
            node,
            witness: Witness::new(store.clone()),
            regressions: Regressions::default(),
            expects_salvage: false.into(),
            store,
            settings,
            gate,
            leaders: Leaders::new(node),
            report: Mutex::default(),
            health: Health::default(),
            clock: Arc::new(AgreedClock::new(node)),
            joined: OnceLock::new(),
            links: watch::Sender::default(),
            retiring: CancellationToken::new(),
            liveness: watch::Sender::new(()),
            replica_failed: Notify::new(),
            unreadable: Unreadables::default(),
            loans: Loans::default(),
            turns_for_calls: Semaphore::new(WAKING_AT_ONCE),
            turns_for_chores: Semaphore::new(WAKING_AT_ONCE),
        }
    }

    pub fn link(&self, node: NodeId) -> Option<Arc<Link>> {
        self.links.borrow().get(&node).cloned()
    }

    /// When the present connection to a peer was made.
    pub fn up_since(&self, node: NodeId) -> Option<Instant> {
        self.link(node)?
            .connection
            .borrow()
            .as_ref()
            .map(|connection| connection.since)
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        if node == self.node {
            self.store.stalled_for() < STUCK_AFTER
        } else {
            self.up_since(node).is_some()
        }
    }

    /// The peers that are not connected.
    pub fn unreached(&self) -> Vec<NodeId> {
        let links = self.links.borrow();
        let down = links.values().filter(|it| it.connection.borrow().is_none());
        down.map(|link| link.peer.node).collect()
    }

    /// Whether a node's disk has no room for records, as far as this one has heard.
    pub fn is_full(&self, node: NodeId) -> bool {
        if node == self.node {
            self.store.fullness() > Fullness::Roomy
        } else {
            self.link(node)
                .is_some_and(|link| link.is_full.load(Relaxed))
        }
    }

    /// Whether a node has damaged files that it has yet to mend, as far as this one has heard.
    pub fn is_damaged(&self, node: NodeId) -> bool {
        if node == self.node {
            self.store.is_damaged()
        } else {
            self.link(node)
                .is_some_and(|link| link.is_damaged.load(Relaxed))
        }
    }

    /// Whether a node has said that it is about to stop.
    pub fn is_retiring(&self, node: NodeId) -> bool {
        if node == self.node {
            self.retiring.is_cancelled()
        } else {
            self.link(node)
                .is_some_and(|link| link.is_retiring.load(Relaxed))
        }
    }

    /// Resolves once a peer is up.
    pub async fn connected(&self, node: NodeId) -> Arc<Connection> {
        let mut liveness = self.liveness.subscribe();
        loop {
            if let Some(connection) = self
                .link(node)
                .and_then(|link| link.connection.borrow().clone())
            {
                return connection;
            }
            liveness
                .changed()
                .await
                .expect("the sender is a field of `self`");
        }
    }

    /// Queues a request. Those for one lane arrive in the order of these calls.
    pub fn send(
        &self,
        to: Member,
        lane: LaneKind,
        body: request::Body,
    ) -> Result<PendingReply, GroupError> {
        let connection = self
            .link(to.node)
            .and_then(|link| link.connection.borrow().clone());
        connection
            .ok_or(GroupError::Unavailable)?
            .lane(lane)
            .send(to.replica, body)
    }

    /// Makes a call that changes nothing, so that a lost answer is as good as a refusal.
    pub async fn inquire(
        &self,
        to: Member,
        body: request::Body,
        timeout: Duration,
    ) -> Option<reply::Body> {
        let reply = self.send(to, LaneKind::Calls, body).ok()?;
        tokio::time::timeout(timeout, reply).await.ok()?.ok()
    }

    /// Asks a replica on another node.
    pub async fn query(
        &self,
        to: Member,
        question: Option<Bytes>,
        confirmed: bool,
    ) -> Result<Answer, GroupError> {
        let query = request::Body::Query(wire::Query {
            question,
            confirmed,
        });
        match self.inquire(to, query, QUERY_TIMEOUT).await {
            Some(reply::Body::Answer(wire::Answer { index, body })) => Ok(Answer { index, body }),
            _ => Err(GroupError::Unavailable),
        }
    }
}

/// Waits for the reply to a request that may change something.
pub async fn answer(reply: PendingReply, timeout: Duration) -> Result<Answer, GroupError> {
    match tokio::time::timeout(timeout, reply)
        .await
        .map_err(|_| GroupError::Unknown)??
    {
        reply::Body::Answer(wire::Answer { index, body }) => Ok(Answer { index, body }),
        _ => Err(GroupError::Unknown),
    }
}
