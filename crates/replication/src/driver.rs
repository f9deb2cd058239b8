//! Does for one replica what openraft's timers would, and sleeps when there is nothing to do.
//!
//! The driver looks at the replica when a node comes or goes, when a claim or the replica's role changes, and at
//! intervals during writes. A quiet Raft group has no timer and sends nothing.

mod election;
mod hibernation;
mod leading;
mod look;
mod succession;
mod trimming;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use election::Election;
use futures_util::FutureExt;
use hibernation::Hibernation;
use leading::Leading;
use look::{Look, TICK, hibernating_tick};
use openraft::ServerState;
use openraft::alias::WatchReceiverOf;
use openraft::async_runtime::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use tokio::sync::Notify;
use trimming::Trimming;

use crate::raft::{Metrics, Types};
use crate::replica::Replica;

/// Runs until the replica is stopped or fails.
pub async fn drive(replica: Arc<Replica>) {
    let leaders = &replica.peers.leaders;
    let group = replica.group;
    let claims_changed = Arc::new(Notify::new());
    leaders.set_driver(group, Some(claims_changed.clone()));
    let looking = look_again_and_again(&replica, &claims_changed);
    let ended = replica.stopped.run_until_cancelled(looking).await;
    replica.engine.stop().await;
    if let Some(Err(failure)) = ended
        && !replica.stopped.is_cancelled()
    {
        tracing::error!("replica {} has stopped: {failure}", replica.id);
        drop(replica.failure.set(failure.to_string()));
        replica.peers.replica_failed.notify_one();
    }
    leaders.set(group, replica.peers.node, None);
    leaders.set_driver(group, None);
}

/// What an instance reports.
struct Reports {
    anything: WatchReceiverOf<Types, Metrics>,
    role: WatchReceiverOf<Types, RaftServerMetrics<Types>>,
}

impl Reports {
    fn of(replica: &Replica) -> Option<Self> {
        replica.engine.running().map(|raft| Self {
            anything: raft.metrics(),
            role: raft.server_metrics(),
        })
    }

    /// Resolves at a change of role, or with `of_anything` at any report.
    async fn next(reports: &mut Option<Self>, of_anything: bool) -> io::Result<()> {
        let Some(Self { anything, role }) = reports else {
            return std::future::pending().await;
        };
        tokio::select! {
            Ok(()) = anything.changed(), if of_anything => {}
            changed = role.changed() => {
                // A core that panics reports nothing.
                if changed.is_err() && anything.borrow_watched().running_state.is_ok() {
                    return Err(io::Error::other("its Raft core ended without a reason"));
                }
            }
        }
        Ok(())
    }
}

/// Returns why openraft has stopped.
async fn look_again_and_again(
    replica: &Replica,
    claims_changed: &Notify,
) -> io::Result<Infallible> {
    let mut reports = Reports::of(replica);
    let mut hibernation = Hibernation::new(replica);
    let mut liveness = replica.peers.liveness.subscribe();
    let mut election = Election::default();
    let mut leading = Leading::default();
    let mut trimming = Trimming::default();
    let mut last_index = None;
    let mut unwanted = replica.unwanted.subscribe();
    let mut plans = replica.plan.subscribe();
    let mut plan = replica.plan.borrow().clone();
    loop {
        // Read first, so that a retirement during this look brings another.
        let retiring = replica.peers.retiring.is_cancelled();
        // This look will see whatever has been written so far.
        replica.engine.until_written().now_or_never();
        let metrics = match &mut reports {
            Some(reports) => reports.anything.borrow_and_update().clone(),
            None => replica.engine.metrics(),
        };
        metrics.running_state.clone().map_err(io::Error::other)?;
        let busy =
            std::mem::replace(&mut last_index, metrics.last_log_index) != metrics.last_log_index;
        let look = Look {
            replica,
            plan: &plan,
            raft: replica.engine.running(),
            needs_raft: false.into(),
            has_turn: hibernation.has_turn(),
            metrics,
            now: Instant::now(),
            busy,
        };
        let wakes = [
            leading.look(&look).await,
            election.look(&look).await,
            trimming.look(&look).await,
            (busy && look.raft.is_some()).then(|| look.now + TICK),
        ];
        replica.note_whether_in_sync(&plan);
        let hibernate_at = hibernation.look(&look);
        let has_chores = look.has_needed_raft();
        let now = look.now;
        let wake = wakes.into_iter().flatten().chain(hibernate_at).min();
        // A replica that waits for its turn to wake would lose its place.
        let awaits_turn = look.raft.is_none() && (has_chores || replica.engine.is_needed());
        let wake = wake.filter(|_| !awaits_turn);
        let starting_term = look.metrics.state == ServerState::Leader && !leading.is_settled_in();
        drop(look.raft);
        if hibernate_at == Some(now) {
            Box::pin(hibernation.begin(replica)).await?;
            reports = Reports::of(replica);
            continue;
        }
        let written = async {
            replica.engine.until_written().await;
            tokio::time::sleep(hibernating_tick(replica)).await;
        };
        tokio::select! {
            () = written, if !awaits_turn => {}
            next = Reports::next(&mut reports, !busy || starting_term || hibernation.is_waking()) => next?,
            turn = hibernation.until_needed(replica, has_chores) => {
                // Boxed, so that a hibernating replica's task does not hold the memory for this future.
                Box::pin(hibernation.end(replica, turn)).await?;
                (reports, last_index) = (Reports::of(replica), None);
            }
            () = claims_changed.notified() => {}
            _ = unwanted.changed() => {}
            _ = plans.changed() => plan = plans.borrow().clone(),
            _ = liveness.changed() => {
                if let Some(raft) = replica.engine.running() {
                    drop(raft.trigger().reset_backoff([]).await);
                }
            }
            () = replica.peers.retiring.cancelled(), if !retiring => {}
            () = tokio::time::sleep_until(wake.unwrap_or(now).into()), if wake.is_some() => {}
        }
    }
}
