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
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use election::Election;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use hibernation::Hibernation;
use leading::Leading;
use look::{Look, TICK, hibernating_tick};
use openraft::ServerState;
use openraft::alias::WatchReceiverOf;
use openraft::async_runtime::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use tokio::sync::watch;
use tokio::time::sleep_until;
use trimming::Trimming;

use crate::raft::{Metrics, Types};
use crate::replica::Replica;

/// Runs until the replica is stopped or fails.
pub async fn drive(replica: Arc<Replica>) {
    let leaders = &replica.peers.leaders;
    let group = replica.group;
    leaders.set_driver(group, Some(replica.engine.bell().clone()));
    replica.peers.replica_count.fetch_add(1, Relaxed);
    let looking = look_again_and_again(&replica);
    let ended = replica.stopped.run_until_cancelled(looking).await;
    Box::pin(replica.engine.stop()).await;
    if let Some(Err(failure)) = ended
        && !replica.stopped.is_cancelled()
    {
        tracing::error!("replica {} has stopped: {failure}", replica.id);
        drop(replica.failure.set(failure.to_string()));
        replica.peers.has_had_failure.store(true, Relaxed);
        replica.peers.replica_failed.notify_one();
    }
    leaders.set(group, replica.peers.node, None);
    leaders.set_driver(group, None);
    replica.peers.replica_count.fetch_sub(1, Relaxed);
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
    async fn next(&mut self, of_anything: bool) -> io::Result<()> {
        let Self { anything, role } = self;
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

/// What a driver remembers between its looks.
struct Driver<'a> {
    replica: &'a Replica,
    reports: Option<Reports>,
    liveness: watch::Receiver<()>,
    hibernation: Hibernation<'a>,
    election: Election,
    leading: Leading,
    trimming: Trimming,
    last_index: Option<u64>,
}

/// What a driver waits for after a look.
struct Wait {
    until: Option<Instant>,
    has_chores: bool,
    awaits_turn: bool,
    /// Any report of the instance brings the next look, and not only a change of its role.
    heeds_reports: bool,
}

impl Driver<'_> {
    /// `None` if the next look is due at once.
    async fn look(&mut self) -> io::Result<Option<Wait>> {
        let replica = self.replica;
        replica.engine.bell().set_awake(self.reports.is_some());
        if self.liveness.has_changed().is_ok_and(|it| it) {
            self.liveness.mark_unchanged();
            if let Some(raft) = replica.engine.running() {
                drop(raft.trigger().reset_backoff([]).await);
            }
        }
        // This look will see whatever has been written so far.
        replica.engine.until_written().now_or_never();
        let metrics = match &mut self.reports {
            Some(reports) => reports.anything.borrow_and_update().clone(),
            None => replica.engine.metrics(),
        };
        metrics.running_state.clone().map_err(io::Error::other)?;
        let last_index = metrics.last_log_index;
        let busy = std::mem::replace(&mut self.last_index, last_index) != last_index;
        let plan = replica.plan.lock().clone();
        let look = Look {
            replica,
            plan: &plan,
            raft: replica.engine.running(),
            needs_raft: false.into(),
            has_turn: self.hibernation.has_turn(),
            metrics,
            now: Instant::now(),
            busy,
        };
        let wakes = [
            self.leading.look(&look).await,
            self.election.look(&look).await,
            self.trimming.look(&look).await,
            (busy && look.raft.is_some()).then(|| look.now + TICK),
        ];
        replica.note_whether_in_sync(&plan);
        let hibernate_at = self.hibernation.look(&look);
        let has_chores = look.has_needed_raft();
        // A replica that waits for its turn to wake would lose its place.
        let awaits_turn = look.raft.is_none() && (has_chores || replica.engine.is_needed());
        let is_leader = look.metrics.state == ServerState::Leader;
        let starting_term = is_leader && !self.leading.is_settled_in();
        drop(look.raft);
        if hibernate_at == Some(look.now) {
            Box::pin(self.hibernation.begin(replica)).await?;
            self.reports = Reports::of(replica);
            return Ok(None);
        }
        let until = wakes.into_iter().flatten().chain(hibernate_at).min();
        Ok(Some(Wait {
            until: until.filter(|_| !awaits_turn),
            has_chores,
            awaits_turn,
            heeds_reports: !busy || starting_term || self.hibernation.is_waking(),
        }))
    }
}

/// Returns why openraft has stopped.
async fn look_again_and_again(replica: &Replica) -> io::Result<Infallible> {
    let reports = Reports::of(replica);
    // A replica that opens without an instance has not been written to.
    let last_index = replica.engine.metrics().last_log_index;
    let mut driver = Driver {
        replica,
        last_index: last_index.filter(|_| reports.is_none()),
        reports,
        liveness: replica.peers.liveness.subscribe(),
        hibernation: Hibernation::new(replica),
        election: Election::default(),
        leading: Leading::default(),
        trimming: Trimming::default(),
    };
    loop {
        // Boxed here and below, so that an idle replica's task does not hold the memory for these futures.
        let Some(wait) = Box::pin(driver.look()).await? else {
            continue;
        };
        let Driver {
            reports,
            hibernation,
            ..
        } = &mut driver;
        let written = async {
            replica.engine.until_written().await;
            tokio::time::sleep(hibernating_tick(replica)).await;
        };
        let reported = reports
            .as_mut()
            .map(|it| Box::pin(it.next(wait.heeds_reports)));
        let due = wait.until.map(|until| Box::pin(sleep_until(until.into())));
        let turn = tokio::select! {
            () = written, if !wait.awaits_turn => continue,
            Some(next) = OptionFuture::from(reported) => {
                next?;
                continue;
            }
            turn = hibernation.until_needed(replica, wait.has_chores) => turn,
            () = replica.engine.bell().until_rung() => continue,
            Some(()) = OptionFuture::from(due) => continue,
        };
        Box::pin(hibernation.end(replica, turn)).await?;
        (driver.reports, driver.last_index) = (Reports::of(replica), None);
    }
}
