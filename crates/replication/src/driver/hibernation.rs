//! When a replica hibernates, and when it wakes.
//!
//! A replica hibernates once nothing has needed its instance for a while, however much is written to it. Waking costs
//! about a millisecond over the cluster, so a replica that is woken again and again grows more patient.

use std::io;
use std::time::{Duration, Instant};

use openraft::ServerState;
use tokio::sync::SemaphorePermit;

use super::look::{Look, TICK};
use crate::outcome::READ_TIMEOUT;
use crate::raft::{has_applied, is_reported};
use crate::replica::Replica;

/// Patience doubles up to this many times its setting, and a hibernation of that length resets it.
const MAX_PATIENCE: u32 = 32;
/// A turn that leads to nothing ends after this long.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub struct Hibernation<'a> {
    patience: Duration,
    /// When the replica last needed its instance, or began to hibernate.
    since: Instant,
    wakefulness: Wakefulness<'a>,
}

enum Wakefulness<'a> {
    /// Writes wait. The replica keeps its turn until its Raft group has a leader that others answer, so that a busy
    /// cluster wakes no more replicas than it can serve.
    Waking(Instant, Option<SemaphorePermit<'a>>),
    Awake,
    Hibernating,
}

impl<'a> Hibernation<'a> {
    pub fn new(replica: &Replica) -> Self {
        Self {
            patience: replica.peers.settings.hibernate_after,
            since: Instant::now(),
            wakefulness: match replica.engine.running() {
                Some(_) => Wakefulness::Awake,
                None => Wakefulness::Hibernating,
            },
        }
    }

    pub fn is_waking(&self) -> bool {
        matches!(self.wakefulness, Wakefulness::Waking(..))
    }

    pub fn has_turn(&self) -> bool {
        matches!(self.wakefulness, Wakefulness::Waking(_, Some(_)))
    }

    /// Returns when to look again. If that is now, the replica is due to hibernate.
    pub fn look(&mut self, look: &Look<'_>) -> Option<Instant> {
        let replica = look.replica;
        let metrics = &look.metrics;
        let now = look.now;
        look.raft.as_ref()?;
        if replica.engine.take_was_needed() || look.has_needed_raft() {
            self.since = now;
        }
        if let Wakefulness::Waking(woken, turn) = &mut self.wakefulness {
            let is_confirmed = metrics.last_quorum_acked.is_some();
            let is_in_vain = metrics.state != ServerState::Leader
                || !look.has_live_majority()
                || now >= *woken + READ_TIMEOUT;
            if is_confirmed || is_in_vain {
                replica.engine.admit_writes();
            }
            let is_led_elsewhere = metrics.state != ServerState::Leader
                && replica.peers.leaders.claim(replica.group).is_some();
            let is_done = is_confirmed || is_led_elsewhere || !look.has_live_majority();
            turn.take_if(|_| is_done || now >= *woken + LONGEST_TURN);
            if turn.is_some() || !(is_confirmed || is_in_vain) {
                return Some(now + TICK);
            }
            self.wakefulness = Wakefulness::Awake;
        }
        let is_campaigning = matches!(metrics.state, ServerState::Candidate);
        let can_drain = has_applied(metrics) || look.busy && !is_campaigning;
        (replica.machine.may_hibernate() && is_reported(metrics) && can_drain)
            .then(|| (self.since + self.patience).max(now))
    }

    /// Hibernates, unless a call keeps the replica awake.
    pub async fn begin(&mut self, replica: &Replica) -> io::Result<()> {
        if replica.hibernate().await? {
            tracing::debug!("replica {} hibernates", replica.id);
            self.wakefulness = Wakefulness::Hibernating;
        } else {
            let least = replica.peers.settings.hibernate_after;
            self.patience = next_patience(self.patience, Duration::ZERO, least);
        }
        self.since = Instant::now();
        Ok(())
    }

    /// Resolves when a hibernating replica is to wake.
    ///
    /// Thousands may have a reason to at one moment, so they take turns. A follower that is called does not, because its
    /// leader holds a turn until it answers. A replica that is in use does not queue behind the chores of idle ones.
    pub async fn until_needed(
        &self,
        replica: &'a Replica,
        has_chores: bool,
    ) -> Option<SemaphorePermit<'a>> {
        let peers = &replica.peers;
        let engine = &replica.engine;
        if !matches!(self.wakefulness, Wakefulness::Hibernating) {
            return std::future::pending().await;
        }
        let turns = match engine.bell().is_in_use() {
            true => &peers.turns_for_calls,
            false => &peers.turns_for_chores,
        };
        tokio::select! {
            biased;
            () = engine.until_needed() => {}
            turn = turns.acquire(), if has_chores => return turn.ok(),
        }
        match engine.metrics().state {
            ServerState::Leader => peers.turns_for_calls.acquire().await.ok(),
            _ => None,
        }
    }

    pub async fn end(
        &mut self,
        replica: &Replica,
        turn: Option<SemaphorePermit<'a>>,
    ) -> io::Result<()> {
        let least = replica.peers.settings.hibernate_after;
        let now = Instant::now();
        self.patience = next_patience(self.patience, now - self.since, least);
        self.since = now;
        self.wakefulness = Wakefulness::Waking(now, turn);
        tracing::debug!("replica {} wakes", replica.id);
        replica.engine.wake().await
    }
}

fn next_patience(patience: Duration, hibernated: Duration, least: Duration) -> Duration {
    match least.saturating_mul(MAX_PATIENCE) {
        most if hibernated < most => most.min(patience.saturating_mul(2)),
        _ => least,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_grows_with_short_hibernations_up_to_a_limit_and_a_long_one_ends_it() {
        let least = Duration::from_secs(1);
        let mut patience = least;
        let seconds = [0, 31, 5, 5, 5, 5, 32, 1].map(|hibernated| {
            patience = next_patience(patience, Duration::from_secs(hibernated), least);
            patience.as_secs()
        });
        assert_eq!(seconds, [2, 4, 8, 16, 32, 32, 1, 2]);
    }
}
