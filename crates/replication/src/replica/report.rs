//! What a replica says of its own log, when its Raft group has to go on from the best copy left.

use std::sync::atomic::Ordering::Relaxed;

use super::{InSync, Replica};
use crate::wire::{self, LogReport};
use crate::{GroupError, GroupPlan};

impl Replica {
    pub fn log_report(&self) -> Result<LogReport, GroupError> {
        let metrics = self.engine.metrics();
        let log = self.peers.store.log(self.id);
        // Until openraft has reported, the membership would look empty.
        let is_starting = metrics.last_log_index.is_none() && log.last.is_some();
        let awaits_salvage = self.peers.expects_salvage.load(Relaxed) && self.is_stranded();
        if metrics.running_state.is_err() || is_starting || awaits_salvage {
            return Err(GroupError::Unavailable);
        }
        let in_sync_until = match *self.in_sync.lock() {
            InSync::Until(time_ms) if !self.has_regressed() => time_ms,
            _ => None,
        };
        Ok(LogReport {
            term: metrics.current_term.max(log.vote.map_or(0, |it| it.term)),
            last: log.last.map(wire::EntryId::from),
            membership: Some(metrics.membership_config.membership().into()),
            has_regressed: self.has_regressed(),
            complete_at_ms: self.machine.written_at_ms().max(in_sync_until),
        })
    }

    /// Drops whatever the replica's own log does not account for, and then reports on the log.
    pub async fn rewind(&self) -> Result<LogReport, GroupError> {
        let rewinding = self.stopped.run_until_cancelled(self.machine.rewind());
        match self.work.track_future(rewinding).await {
            Some(Ok(())) => self.log_report(),
            _ => Err(GroupError::Unavailable),
        }
    }

    /// Notes when the replica stops being in sync. It was at most `max_lag` behind when it last heard from all others.
    pub fn note_whether_in_sync(&self, plan: &GroupPlan) {
        let peers = &self.peers;
        let mut in_sync = self.in_sync.lock();
        let claim = peers.leaders.claim(self.group);
        if claim.is_some_and(|claim| claim.in_sync.contains(&peers.node)) {
            *in_sync = InSync::Now;
        } else if *in_sync == InSync::Now {
            let others = plan.holders().filter(|it| it.node != peers.node);
            let heard = others.map(|it| peers.witness.last_heard_ms(it.node)).min();
            let lag_ms = peers.settings.max_lag.as_millis() as u64;
            *in_sync = InSync::Until(heard.flatten().map(|it| it.saturating_sub_unsigned(lag_ms)));
        }
    }

    /// Whether this is its Raft group's only replica, and has yet to take the place of a lost replica.
    pub fn is_stranded(&self) -> bool {
        let vote = self.peers.store.log(self.id).vote;
        self.plan.lock().is_stranded() && vote.is_none_or(|it| it.candidate != self.id.0)
    }

    /// Whether the replica has lost entries.
    pub fn has_regressed(&self) -> bool {
        self.regressed.load(Relaxed)
    }

    /// Fences the replica out of its Raft group's elections and majorities, in this run and in later runs.
    pub fn note_regression(&self) {
        let store = &self.peers.store;
        let id = self.id;
        if !self.regressed.swap(true, Relaxed) {
            tracing::error!(
                "replica {id} has lost writes that it had synced, and takes no part until it has been replaced"
            );
            self.peers.regressions.add(store, id, self.group);
            self.peers.witness.hurry();
        }
    }
}
