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
    // Not `run_until_cancelled`, whose future holds its argument twice.
    let ended = tokio::select! {
        biased;
        () = replica.stopped.cancelled() => None,
        Err(failure) = look_again_and_again(&replica) => Some(failure),
    };
    Box::pin(replica.engine.stop()).await;
    if let Some(failure) = ended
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
    /// Missing until the replica first leads.
    leading: Option<Box<Leading>>,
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

impl<'a> Driver<'a> {
    fn new(replica: &'a Replica) -> Self {
        let reports = Reports::of(replica);
        // A replica that opens without an instance has not been written to.
        let last_index = replica.engine.metrics().last_log_index;
        Self {
            replica,
            last_index: last_index.filter(|_| reports.is_none()),
            reports,
            liveness: replica.peers.liveness.subscribe(),
            hibernation: Hibernation::new(replica),
            election: Election::default(),
            leading: None,
            trimming: Trimming::default(),
        }
    }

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
        let is_leader = look.metrics.state == ServerState::Leader;
        if is_leader {
            self.leading.get_or_insert_default();
        }
        let leading = self.leading.as_mut().map(|it| it.look(&look));
        let wakes = [
            OptionFuture::from(leading).await.flatten(),
            self.election.look(&look).await,
            self.trimming.look(&look).await,
            (busy && look.raft.is_some()).then(|| look.now + TICK),
        ];
        replica.note_whether_in_sync(&plan);
        let hibernate_at = self.hibernation.look(&look);
        let has_chores = look.has_needed_raft();
        // A replica that waits for its turn to wake would lose its place.
        let awaits_turn = look.raft.is_none() && (has_chores || replica.engine.is_needed());
        let starting_term =
            is_leader && self.leading.as_ref().is_some_and(|it| !it.is_settled_in());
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

    /// Resolves when the next look is due, after waking the replica if need be.
    async fn wait(&mut self, wait: Wait) -> io::Result<()> {
        let replica = self.replica;
        let written = async {
            replica.engine.until_written().await;
            tokio::time::sleep(hibernating_tick(replica)).await;
        };
        let reported = self.reports.as_mut().map(|it| it.next(wait.heeds_reports));
        let due = wait.until.map(|until| sleep_until(until.into()));
        let turn = tokio::select! {
            () = written, if !wait.awaits_turn => return Ok(()),
            Some(next) = OptionFuture::from(reported) => return next,
            turn = self.hibernation.until_needed(replica, wait.has_chores) => turn,
            () = replica.engine.bell().until_rung() => return Ok(()),
            Some(()) = OptionFuture::from(due) => return Ok(()),
        };
        Box::pin(self.hibernation.end(replica, turn)).await?;
        (self.reports, self.last_index) = (Reports::of(replica), None);
        Ok(())
    }
}

/// Returns why openraft has stopped.
async fn look_again_and_again(replica: &Replica) -> io::Result<Infallible> {
    let mut driver = Driver::new(replica);
    loop {
        // Boxed here and below, so that an idle replica's task does not hold the memory for these futures.
        let Some(wait) = Box::pin(driver.look()).await? else {
            continue;
        };
        if wait.until.is_none() && !wait.awaits_turn && driver.reports.is_none() {
            let engine = &replica.engine;
            tokio::select! {
                () = engine.bell().until_rung() => continue,
                () = engine.until_written_or_needed() => {}
            }
        }
        Box::pin(driver.wait(wait)).await?;
    }
}
