//! What the driver sees in one look at a replica, which each of its chores is given.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_record::NodeId;
use millrace_store::ReplicaId;

use crate::GroupPlan;
use crate::raft::{Metrics, Raft};
use crate::replica::Replica;

/// How often a busy instance is looked at.
pub const TICK: Duration = Duration::from_millis(100);

/// How often a hibernating replica is looked at while it is written to, which is in time to see a follower lag.
pub fn hibernating_tick(replica: &Replica) -> Duration {
    (replica.peers.settings.max_lag / 10).clamp(TICK, Duration::from_secs(1))
}

/// One look at a replica.
pub struct Look<'a> {
    pub replica: &'a Replica,
    pub plan: &'a GroupPlan,
    /// Missing while the replica hibernates.
    pub raft: Option<Arc<Raft>>,
    pub needs_raft: AtomicBool,
    /// The replica has just woken, and others wait for it to be done.
    pub has_turn: bool,
    pub metrics: Metrics,
    pub now: Instant,
    /// The log has grown since the last look, or the replica has woken.
    pub busy: bool,
}

impl Look<'_> {
    /// The instance. If there is none, the replica is woken and looked at again.
    pub fn need_raft(&self) -> Option<&Raft> {
        self.needs_raft.store(true, Relaxed);
        self.raft.as_deref()
    }

    /// When to look again at a replica that has something under way.
    pub fn next_tick(&self) -> Instant {
        match self.raft {
            Some(_) => self.now + TICK,
            None => self.now + hibernating_tick(self.replica),
        }
    }

    /// Whether the replica hibernates, and nobody has lately written to it or waited for it.
    pub fn is_idle(&self) -> bool {
        self.raft.is_none() && !self.replica.engine.bell().is_in_use()
    }

    pub fn has_needed_raft(&self) -> bool {
        self.needs_raft.load(Relaxed)
    }

    /// When to look again, if this node's disk is stuck. A disk that comes unstuck wakes nobody.
    pub fn while_stuck(&self) -> Option<Instant> {
        let peers = &self.replica.peers;
        (!peers.is_up(peers.node)).then(|| self.now + TICK)
    }

    pub fn has_live_majority(&self) -> bool {
        self.has_majority(|node| self.replica.peers.is_up(node))
    }

    /// Whether the voters on the nodes that pass `test` could commit.
    pub fn has_majority(&self, test: impl Fn(NodeId) -> bool) -> bool {
        let membership = self.metrics.membership_config.membership();
        membership.get_joint_config().iter().all(|voters| {
            let passing = voters.iter().filter(|&&voter| {
                let node = membership.get_node(&voter);
                node.is_some_and(|&node| test(node) && !self.is_lost(voter, node))
            });
            passing.count() * 2 > voters.len()
        })
    }

    /// A replica with a successor on its node was lost with an earlier folder.
    pub fn is_lost(&self, replica: ReplicaId, node: NodeId) -> bool {
        self.plan.replica_on(node) > Some(replica)
    }

    /// Whether one voter is left of several, because the others have been lost.
    pub fn is_refilling_alone(&self) -> bool {
        !self.plan.lost().is_empty()
            && self.plan.voters > 1
            && self.metrics.membership_config.voter_ids().count() == 1
    }

    pub fn is_voter(&self, replica: ReplicaId) -> bool {
        let mut voters = self.metrics.membership_config.voter_ids();
        voters.any(|voter| voter == replica)
    }
}
