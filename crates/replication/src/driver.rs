//! Does for one replica what openraft's timers would, and sleeps when there is nothing to do.
//!
//! It looks at the replica when a node comes or goes, when a claim or its role changes, and ten times a second while
//! it is being written to. A quiet Raft group has no timer and sends nothing.

mod election;
mod leading;
mod succession;
mod trimming;

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_record::NodeId;
use millrace_store::ReplicaId;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::Notify;

use crate::GroupPlan;
use crate::raft::Metrics;
use crate::replica::Replica;
use election::Election;
use leading::Leading;
use trimming::Trimming;

/// How often a busy replica is looked at.
const TICK: Duration = Duration::from_millis(100);

/// One look at a replica.
struct Look<'a> {
    replica: &'a Replica,
    plan: &'a GroupPlan,
    metrics: Metrics,
    now: Instant,
    /// Its log has grown since the last look.
    busy: bool,
}

impl Look<'_> {
    /// When to look again, if this node's disk is stuck. One that comes unstuck wakes nobody.
    fn while_stuck(&self) -> Option<Instant> {
        let peers = &self.replica.peers;
        (!peers.is_up(peers.node)).then(|| self.now + TICK)
    }

    fn has_live_majority(&self) -> bool {
        self.has_majority(|node| self.replica.peers.is_up(node))
    }

    /// Whether the voters on the nodes that pass `test` could commit.
    fn has_majority(&self, test: impl Fn(NodeId) -> bool) -> bool {
        let membership = self.metrics.membership_config.membership();
        membership.get_joint_config().iter().all(|voters| {
            let passing = voters.iter().filter(|&&voter| {
                // One with a successor on its node went with an earlier folder.
                membership
                    .get_node(&voter)
                    .is_some_and(|&node| test(node) && self.plan.replica_on(node) <= Some(voter))
            });
            passing.count() * 2 > voters.len()
        })
    }

    fn is_voter(&self, replica: ReplicaId) -> bool {
        self.metrics
            .membership_config
            .voter_ids()
            .any(|voter| voter == replica)
    }
}

/// Runs until the replica is stopped or fails.
pub async fn drive(replica: Arc<Replica>) {
    let (leaders, group) = (&replica.peers.leaders, replica.group);
    let claims_changed = Arc::new(Notify::new());
    leaders.set_driver(group, Some(claims_changed.clone()));
    let looking = look_again_and_again(&replica, &claims_changed);
    if let Some(failure) = replica.stopped.run_until_cancelled(looking).await
        && !replica.stopped.is_cancelled()
    {
        tracing::error!("replica {} has stopped: {failure}", replica.id);
        drop(replica.failure.set(failure));
        replica.peers.replica_failed.notify_one();
    }
    leaders.set(group, replica.peers.node, None);
    leaders.set_driver(group, None);
}

/// Returns why openraft has stopped.
async fn look_again_and_again(replica: &Replica, claims_changed: &Notify) -> String {
    let (mut anything, mut role) = (replica.raft.metrics(), replica.raft.server_metrics());
    let mut liveness = replica.peers.liveness.subscribe();
    let (mut election, mut leading, mut trimming) =
        (Election::default(), Leading::default(), Trimming::default());
    let (mut last_index, mut unwanted) = (None, replica.unwanted.subscribe());
    let (mut plans, mut plan) = (replica.plan.subscribe(), replica.plan.borrow().clone());
    loop {
        // Read first, so that a retirement during this look brings another.
        let retiring = replica.peers.retiring.is_cancelled();
        let metrics = anything.borrow_and_update().clone();
        if let Err(failure) = &metrics.running_state {
            return failure.to_string();
        }
        let busy =
            std::mem::replace(&mut last_index, metrics.last_log_index) != metrics.last_log_index;
        let look = Look {
            replica,
            plan: &plan,
            metrics,
            now: Instant::now(),
            busy,
        };
        let wakes = [
            leading.look(&look).await,
            election.look(&look).await,
            trimming.look(&look).await,
            busy.then(|| look.now + TICK),
        ];
        let wake = wakes.into_iter().flatten().min();
        let starting_term = look.metrics.state == ServerState::Leader && !leading.is_settled_in();
        tokio::select! {
            Ok(()) = anything.changed(), if !busy || starting_term => {}
            changed = role.changed() => {
                // A core that panics reports nothing.
                if changed.is_err() && anything.borrow_watched().running_state.is_ok() {
                    return "its Raft core ended without a reason".into();
                }
            }
            () = claims_changed.notified() => {}
            _ = unwanted.changed() => {}
            _ = plans.changed() => plan = plans.borrow().clone(),
            _ = liveness.changed() => drop(replica.raft.trigger().reset_backoff([]).await),
            () = replica.peers.retiring.cancelled(), if !retiring => {}
            () = tokio::time::sleep_until(wake.unwrap_or(look.now).into()), if wake.is_some() => {}
        }
    }
}
