//! Runs any [`StateMachine`] as a Raft group, over one transport and one notion of liveness for the whole node.
//!
//! This crate knows nothing of topics, and openraft's types stay inside. Start with [`Replication`]. `raft` fits the
//! store and the peers to openraft, and `driver` does what openraft's timers would. `replica/read_index` makes reads
//! linearizable: it keeps a deposed leader from serving a stale read.

mod bells;
mod clock;
mod driver;
mod health;
mod leaders;
mod machine;
mod outcome;
mod peers;
mod raft;
mod recovery;
mod regression;
mod repair;
mod replica;
mod replicas;
mod replication;
mod service;
mod witness;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/millrace.replication.rs"));
}

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
pub use clock::AgreedClock;
pub use health::{Health, HealthReport, Severity};
pub use leaders::Leader;
pub use machine::{Command, Committed, Source, StateKeys, StateMachine, Unreadable};
use millrace_record::NodeId;
use millrace_store::ReplicaId;
pub use outcome::{Answer, CallError, GroupError};
pub use peers::{PREFACE, Peers, Route};
pub use recovery::{GroupRecovery, Loss, Resumption, Salvage};
pub use replica::MembershipView;
pub use replicas::Replicas;
pub use replication::Replication;
pub use service::serve_peer;

/// A Raft group's id. Ids are never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u64);

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A replica and the node that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    /// The replica.
    pub replica: ReplicaId,
    /// Its node.
    pub node: NodeId,
}

/// Who is meant to be in a Raft group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupPlan {
    /// The Raft group's id.
    pub id: GroupId,
    /// Its replicas, in order of preference for leading.
    pub members: Vec<Member>,
    /// How many of the members, from the first, vote.
    pub voters: usize,
    /// How often the plan has been changed.
    pub epoch: u64,
    /// The Raft group's first leader has a later term than this.
    pub base_term: u64,
    /// What is left of earlier plans, until the Raft group is known to match this one.
    pub moving: Option<Moving>,
}

/// What a Raft group still needs while it changes its members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moving {
    /// Replicas that go on running until the change is complete.
    pub leaving: Vec<Member>,
    /// The Raft group's first replicas, if the group may never have started.
    pub founders: Vec<Member>,
    /// Replicas that have been replaced by empty ones on the same nodes, and will never run again.
    pub lost: Vec<LostReplica>,
}

/// A replica that went with its node's folder, or lost entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LostReplica {
    /// The replica.
    pub member: Member,
    /// Where that folder was [last seen](Peers::last_seen).
    pub seen: Bytes,
}

impl GroupPlan {
    /// The replicas that are to be running: its members, then those that are leaving.
    pub fn holders(&self) -> impl Iterator<Item = Member> {
        let leaving = self.moving.iter().flat_map(|moving| &moving.leaving);
        self.members.iter().chain(leaving).copied()
    }

    /// The lost replicas that the Raft group has yet to make up for.
    pub fn lost(&self) -> &[LostReplica] {
        self.moving.as_ref().map_or(&[], |moving| &moving.lost)
    }

    /// Whether the only replica has been lost, so that no other replica can refill its successor.
    pub fn is_stranded(&self) -> bool {
        let mut nodes = self.holders().map(|it| it.node);
        let only = nodes.next().filter(|_| nodes.next().is_none());
        let lost = self.lost();
        !lost.is_empty() && lost.iter().all(|it| Some(it.member.node) == only)
    }

    /// The replica that the plan puts on a node.
    pub fn replica_on(&self, node: NodeId) -> Option<ReplicaId> {
        Some(self.holders().find(|member| member.node == node)?.replica)
    }

    /// Becomes `other` if that is later, and returns whether it was.
    pub(crate) fn advance_to(&mut self, other: &Self) -> bool {
        let age = |plan: &Self| (plan.epoch, plan.moving.is_none());
        let is_later = age(other) > age(self);
        if is_later {
            self.clone_from(other);
        }
        is_later
    }

    /// The plan that the Raft group's first entry is made from, if `replica` is one of those that write it.
    pub(crate) fn first_for(&self, replica: ReplicaId) -> Option<Self> {
        let includes = |members: &[Member]| members.iter().any(|it| it.replica == replica);
        if self.epoch == 0 {
            return includes(&self.members).then(|| self.clone());
        }
        let founders = &self.moving.as_ref()?.founders;
        includes(founders).then(|| Self {
            members: founders.clone(),
            voters: founders.len(),
            ..self.clone()
        })
    }
}

/// Replication's times and sizes.
#[derive(Clone, Debug)]
pub struct ReplicationSettings {
    /// A peer that is silent for this long is down.
    pub node_timeout: Duration,
    /// A write that is not committed in this time has an unknown outcome.
    pub write_timeout: Duration,
    /// A follower that has not reached the leader's end for this long is out of sync.
    pub max_lag: Duration,
    /// How much of each Raft log is kept for followers that are behind.
    pub log_bytes: u64,
    /// A leader hands over to a preferred replica once that replica has been in sync for this long.
    pub return_after: Duration,
    /// A replica that may hibernate does so once nothing has needed its instance for this long, or longer if it is woken often.
    pub hibernate_after: Duration,
}

impl Default for ReplicationSettings {
    fn default() -> Self {
        Self {
            node_timeout: Duration::from_secs(1),
            write_timeout: Duration::from_secs(10),
            max_lag: Duration::from_secs(10),
            log_bytes: 16 << 20,
            return_after: Duration::from_secs(10),
            hibernate_after: Duration::from_millis(250),
        }
    }
}

/// Another node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The peer's id.
    pub node: NodeId,
    /// The data folder that the peer must have.
    pub incarnation: uuid::Uuid,
    /// HOST:PORT.
    pub address: String,
}
