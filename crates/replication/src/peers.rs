//! This node's connections to the others, and which of them are up.

mod channel;
mod dialing;
pub mod framing;
mod handshake;
mod link;
mod opening;
pub mod pieces;
pub mod relay;
mod runtimes;
pub mod snapshots;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use channel::{ChannelKind, MAX_PENDING, PendingReply};
pub use framing::PREFACE;
pub use handshake::VERSIONS;
pub use link::{Connection, Link, Route};
use millrace_record::NodeId;
use millrace_security::Gate;
use millrace_store::{ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::pieces::Loans;
use self::runtimes::Runtimes;
use crate::leaders::Leaders;
use crate::regression::Regressions;
use crate::wire::{self, reply, request};
use crate::witness::Witness;
use crate::{AgreedClock, Answer, GroupError, Health, Member, ReplicationSettings};

/// A node whose journal has waited this long for a write or a read counts as down.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// Why a node that has yet to join its cluster turns a peer away.
pub const STARTING: &str = "it is starting";
/// How long a question may take, beyond a reader's longest wait.
const QUERY_TIMEOUT: Duration = Duration::from_secs(75);
const WAKING_AT_ONCE: usize = 32;
/// How many hibernating replicas in use, and how many idle ones, may campaign, probe or hand over at once.
const ERRANDS_AT_ONCE: usize = 256;
/// About how long a node takes for its share of the elections after another's death, for each of its replicas.
const ELECTIONS_PER_REPLICA: Duration = Duration::from_micros(100);

/// The replicas whose logs have failed a read, which stops them.
pub type Unreadables = Arc<Mutex<HashSet<ReplicaId>>>;

/// The cluster that this node has joined.
pub struct Joined {
    pub cluster: Uuid,
    pub since: Instant,
}

/// This node and the others: their connections, and what each has said of itself in its heartbeats.
pub struct Peers {
    pub(crate) node: NodeId,
    pub(crate) store: Arc<Store>,
    pub(crate) settings: ReplicationSettings,
    pub(crate) gate: Gate,
    pub(crate) runtimes: Runtimes,
    pub(crate) leaders: Leaders,
    /// What this node says of itself for display.
    pub(crate) report: Mutex<Bytes>,
    pub(crate) health: Health,
    pub(crate) clock: Arc<AgreedClock>,
    pub(crate) witness: Witness,
    pub(crate) regressions: Regressions,
    /// This node has folders that its stranded replicas may yet be refilled from.
    pub(crate) expects_salvage: AtomicBool,
    pub(crate) joined: OnceLock<Joined>,
    pub(crate) links: watch::Sender<BTreeMap<NodeId, Arc<Link>>>,
    /// Cancelled when this node is about to stop.
    pub(crate) retiring: CancellationToken,
    /// Changes whenever a node comes up or goes down, or its disk fills up or gets free space.
    pub(crate) liveness: watch::Sender<()>,
    /// Told when a replica stops by itself.
    pub(crate) replica_failed: Notify,
    /// Whether any replica has, in this run.
    pub(crate) has_had_failure: AtomicBool,
    pub(crate) unreadable: Unreadables,
    pub(crate) loans: Loans,
    /// Limit the hibernating leaders that wake for a call, and the replicas that wake by themselves.
    pub(crate) turns_for_calls: Semaphore,
    pub(crate) turns_for_chores: Semaphore,
    /// Limit the errands of hibernating replicas that are in use, and of idle ones.
    pub(crate) urgent_errands: Semaphore,
    pub(crate) idle_errands: Semaphore,
    /// This node has yet to open all the replicas that it started with.
    pub(crate) is_opening: AtomicBool,
    pub(crate) replica_count: AtomicU32,
}

impl Peers {
    pub(crate) fn new(
        store: Arc<Store>,
        settings: ReplicationSettings,
        gate: Gate,
    ) -> io::Result<Self> {
        let node = store.identity().node;
        Ok(Self {
            node,
            witness: Witness::new(store.clone()),
            regressions: Regressions::default(),
            expects_salvage: false.into(),
            store,
            settings,
            gate,
            runtimes: Runtimes::start()?,
            leaders: Leaders::new(node),
            report: Mutex::default(),
            health: Health::default(),
            clock: Arc::new(AgreedClock::new(node)),
            joined: OnceLock::new(),
            links: watch::Sender::default(),
            retiring: CancellationToken::new(),
            liveness: watch::Sender::new(()),
            replica_failed: Notify::new(),
            has_had_failure: false.into(),
            unreadable: Unreadables::default(),
            loans: Loans::default(),
            turns_for_calls: Semaphore::new(WAKING_AT_ONCE),
            turns_for_chores: Semaphore::new(WAKING_AT_ONCE),
            urgent_errands: Semaphore::new(ERRANDS_AT_ONCE),
            idle_errands: Semaphore::new(ERRANDS_AT_ONCE),
            is_opening: true.into(),
            replica_count: 0.into(),
        })
    }

    /// How long an idle replica's election may have to wait for those of the others on its node.
    pub(crate) fn idle_patience(&self) -> Duration {
        ELECTIONS_PER_REPLICA * self.replica_count.load(Relaxed)
    }

    /// Whether a node is still opening the replicas that it started with.
    pub(crate) fn is_opening(&self, node: NodeId) -> bool {
        match node == self.node {
            true => self.is_opening.load(Relaxed),
            false => self
                .link(node)
                .is_some_and(|it| it.is_opening.load(Relaxed)),
        }
    }

    pub(crate) fn link(&self, node: NodeId) -> Option<Arc<Link>> {
        self.links.borrow().get(&node).cloned()
    }

    fn connection(&self, node: NodeId) -> Option<Arc<Connection>> {
        self.link(node)?.connection.borrow().clone()
    }

    /// When the present connection to a peer was made.
    pub(crate) fn up_since(&self, node: NodeId) -> Option<Instant> {
        Some(self.link(node)?.connection.borrow().as_ref()?.since)
    }

    /// Whether a node is connected and its journal is not stuck.
    pub fn is_up(&self, node: NodeId) -> bool {
        if node == self.node {
            self.store.disk().stalled_for() < STUCK_AFTER
        } else {
            self.up_since(node).is_some()
        }
    }

    /// Whether a node is up, and is reached without a relay.
    pub fn is_reached_directly(&self, node: NodeId) -> bool {
        match self.link(node) {
            Some(link) => link.route() == Route::Direct,
            None => self.is_up(node),
        }
    }

    /// Whether a node's disk has no free space for records, as far as this node has heard.
    pub fn is_full(&self, node: NodeId) -> bool {
        if node == self.node {
            self.store.disk().is_full()
        } else {
            self.link(node).is_some_and(|it| it.is_full.load(Relaxed))
        }
    }

    /// Whether a node has damaged files that it has yet to repair, as far as this node has heard.
    pub fn is_damaged(&self, node: NodeId) -> bool {
        if node == self.node {
            self.store.disk().is_damaged()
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
    pub(crate) async fn connected(&self, node: NodeId) -> Arc<Connection> {
        let mut liveness = self.liveness.subscribe();
        loop {
            if let Some(connection) = self.connection(node) {
                return connection;
            }
            let changed = liveness.changed().await;
            changed.expect("the sender is a field of `self`");
        }
    }

    /// Queues a request. Those for one channel arrive in the order of these calls.
    pub(crate) fn send(
        &self,
        to: Member,
        channel: ChannelKind,
        body: request::Body,
    ) -> Result<PendingReply, GroupError> {
        let connection = self.connection(to.node).ok_or(GroupError::Unavailable)?;
        connection.channel(channel).send(to.replica, body)
    }

    /// Makes a call that changes nothing, so that a lost answer is as good as a refusal.
    pub(crate) async fn inquire(
        &self,
        to: Member,
        body: request::Body,
        timeout: Duration,
    ) -> Option<reply::Body> {
        let reply = self.send(to, ChannelKind::Calls, body).ok()?;
        tokio::time::timeout(timeout, reply).await.ok()?.ok()
    }

    /// Asks a replica on another node.
    pub(crate) async fn query(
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

    /// What stands before every connection between nodes.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// Has the other nodes told something small about this one, in place of what they were told before.
    pub fn publish(&self, report: Bytes) {
        *self.report.lock() = report;
    }

    /// What a node that is up has last published.
    pub fn report(&self, node: NodeId) -> Option<Bytes> {
        match self.link(node) {
            _ if !self.is_up(node) => None,
            Some(link) => Some(link.report.lock().clone()),
            None => Some(self.report.lock().clone()),
        }
    }

    /// Why a peer turns this node away, if it does.
    pub fn objection_of(&self, node: NodeId) -> Option<String> {
        self.link(node)?.objection.lock().clone()
    }

    /// Where any part of this node reports a problem.
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// How a node reaches each of its peers: now if it is this node, and otherwise as of its last heartbeat.
    pub fn routes_of(&self, node: NodeId) -> BTreeMap<NodeId, Route> {
        if node == self.node {
            let links = self.links.borrow();
            return links.iter().map(|(&id, link)| (id, link.route())).collect();
        }
        let link = self.link(node).filter(|_| self.is_up(node));
        link.map_or_else(BTreeMap::new, |link| link.routes.lock().clone())
    }

    /// Loads what the folder knows of its own history and its peers'. Call it before anything else.
    pub async fn recall(&self) -> Result<(), StoreError> {
        let store = &self.store;
        let keys = store.scan(ReplicaId::NODE, Space::State, &[], usize::MAX);
        let keys = keys.await?;
        self.regressions.load(&keys);
        self.witness.begin_run(&keys).await
    }

    /// Resolves once each peer that is up has been able to say that this folder has gone back. Open no replica before.
    pub async fn await_witnesses(&self) {
        let peers = Vec::from_iter(self.links.borrow().keys().copied());
        self.witness.await_all(&peers).await;
    }

    /// Where a peer's folder was last seen, for [`LostReplica::seen`](crate::LostReplica::seen).
    pub fn last_seen(&self, node: NodeId) -> Bytes {
        let link = self.link(node);
        let point = link.and_then(|link| self.witness.point_of(&link.peer));
        point.unwrap_or_default().encode_to_vec().into()
    }
}

/// Waits for the reply to a request that may change something.
pub async fn answer(reply: PendingReply, timeout: Duration) -> Result<Answer, GroupError> {
    let reply = tokio::time::timeout(timeout, reply).await;
    match reply.map_err(|_| GroupError::Unknown)?? {
        reply::Body::Answer(wire::Answer { index, body }) => Ok(Answer { index, body }),
        _ => Err(GroupError::Unknown),
    }
}
