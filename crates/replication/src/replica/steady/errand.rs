//! What a hibernating replica does at its driver's word. Replicas take turns, and each has one errand at a time.

use std::sync::Arc;
use std::time::Duration;

use millrace_store::ReplicaId;
use tokio::time::timeout;

use super::replicator::Replicator;
use super::{State, Steady};
use crate::raft::Vote;

/// An errand that has had its turn is given up after this long.
pub const ERRAND_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an errand keeps its turn for what follows from it, so that a node begins no more than its peers can finish.
const FOLLOW_UP: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Errand {
    /// Hold a pre-vote, and then an election.
    Campaign,
    /// Hold an election at once, because the leader with this vote has asked for that.
    TakeOver(Vote),
    /// Call the followers that are up.
    Probe,
    HandOver(ReplicaId),
}

/// When a replica was sent on its errand.
#[derive(Clone, Copy, PartialEq)]
pub enum Sent {
    Now,
    /// It is still on an earlier errand, and has not been given this one.
    Earlier,
}

impl Steady {
    /// `None` if the errand takes an instance.
    pub fn send_on(self: &Arc<Self>, errand: Errand) -> Option<Sent> {
        let state = &mut *self.state.lock();
        let own = self.log.replica;
        if state.has_errand {
            return Some(Sent::Earlier);
        }
        state.has_errand = match errand {
            Errand::Campaign | Errand::TakeOver(_) => state.can_campaign(own),
            Errand::Probe => state.feeds_followers(),
            Errand::HandOver(successor) => state.can_hand_over(own, successor),
        };
        if state.has_errand {
            self.work.spawn(self.clone().run_errand(errand));
        }
        state.has_errand.then_some(Sent::Now)
    }

    async fn run_errand(self: Arc<Self>, errand: Errand) {
        tokio::select! {
            biased;
            () = self.until(|state| state.is_closed) => {}
            () = self.take_turn(errand) => {}
        }
        self.state.lock().has_errand = false;
        self.signals.bell.ring_now();
    }

    async fn take_turn(self: &Arc<Self>, errand: Errand) {
        let peers = &self.network.peers;
        let urgently = async {
            self.until(|_| self.signals.bell.is_in_use()).await;
            peers.urgent_errands.acquire().await
        };
        // The leader that hands over holds a turn until its successor has won.
        let _turn = tokio::select! {
            biased;
            () = async {}, if matches!(errand, Errand::TakeOver(_)) => None,
            turn = urgently => turn.ok(),
            turn = peers.idle_errands.acquire() => turn.ok(),
        };
        let doing = async {
            match errand {
                Errand::Campaign => self.campaign(None).await,
                Errand::TakeOver(vote) => self.campaign(Some(vote)).await,
                Errand::Probe => self.probe(),
                Errand::HandOver(successor) => self.hand_over(successor).await,
            }
        };
        if let Ok(Some(())) = Box::pin(timeout(ERRAND_TIMEOUT, doing)).await {
            let is_done = |state: &State| match errand {
                Errand::HandOver(_) => !state.feeds_followers(),
                _ => !state.has_replicator,
            };
            _ = Box::pin(timeout(FOLLOW_UP, self.until(is_done))).await;
        }
    }

    fn probe(self: &Arc<Self>) -> Option<()> {
        let state = &mut *self.state.lock();
        state.wants_probe = state.feeds_followers();
        state.wants_probe.then(|| Replicator::ensure(self, state))
    }
}
