//! A leader's chores: claiming the group, judging who is in sync, settling followers before going quiet, and handing over.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_metrics::METRICS;
use millrace_pacing::Backoff;
use millrace_store::ReplicaId;
use openraft::{LogIdOptionExt, ServerState};

use super::look::Look;
use super::succession::{Succession, Verdict};
use crate::raft::Raft;
use crate::replica::{ERRAND_TIMEOUT, Errand, Sent};
use crate::{Leader, Member};

/// The pauses between calls to a follower that is up and refuses, as while its node opens its replicas.
const PROBES: Backoff = Backoff::millis(20, 2000);
/// The pauses between heartbeats to followers that are yet to settle, as while one waits for its turn to catch up.
const HEARTBEATS: Backoff = Backoff::millis(100, 2000);

#[derive(Default)]
pub struct Leading {
    term: u64,
    claim: Option<Leader>,
    followers: BTreeMap<ReplicaId, Box<Follower>>,
    /// Since when everything in the log has been committed.
    committed_since: Option<Instant>,
    /// When the next heartbeat is due, and the pauses after that.
    heartbeats: Option<(Instant, Backoff)>,
    /// When a hibernating leader next calls the followers that have not answered, and the pauses after that.
    probing: Option<(Instant, Backoff)>,
    succession: Succession,
    has_led: bool,
    handed_over: bool,
}

/// Judges whether a follower keeps up with an end that keeps moving.
struct Follower {
    /// The follower had the leader's whole log at the last look.
    level: bool,
    /// An end of the leader's log that the follower has yet to reach, and when that was the end.
    target: (u64, Instant),
    /// The latest time whose end the follower has reached.
    reached: Option<Instant>,
    /// The follower's highest match index, and when it was last asked and answered. A woken instance knows neither.
    heard: (u64, Option<Instant>),
}

impl Follower {
    fn new(end: u64, now: Instant) -> Self {
        Self {
            level: false,
            target: (end, now),
            reached: None,
            heard: (0, None),
        }
    }

    fn keeps_up(&mut self, has: u64, end: u64, now: Instant, max_lag: Duration) -> bool {
        // A leader looks as soon as it is written to, so a follower that was level has only just fallen behind.
        let was_level = std::mem::replace(&mut self.level, has >= end);
        if was_level || has >= self.target.0 {
            let is_current = was_level || self.level;
            self.reached = Some(if is_current { now } else { self.target.1 });
            self.target = (end, now);
        }
        self.reached.is_some_and(|reached| now - reached <= max_lag)
    }
}

impl Leading {
    /// Whether the leader has told its peers that it takes writes.
    pub fn is_settled_in(&self) -> bool {
        self.claim.as_ref().is_some_and(|it| !it.in_sync.is_empty())
    }

    /// Returns when to look again.
    pub async fn look(&mut self, look: &Look<'_>) -> Option<Instant> {
        let replica = look.replica;
        let metrics = &look.metrics;
        let now = look.now;
        let busy = look.busy;
        let peers = &replica.peers;
        if self.term != metrics.current_term {
            *self = Self {
                term: metrics.current_term,
                claim: self.claim.take(),
                ..Self::default()
            };
        }
        let (Some(matched), Some(answered), ServerState::Leader) =
            (&metrics.replication, &metrics.heartbeat, metrics.state)
        else {
            self.publish(look, None);
            return None;
        };
        if !std::mem::replace(&mut self.has_led, true) {
            METRICS.leader_changes.inc();
        }
        let end = metrics.last_log_index.map_or(0, |last| last + 1);
        let all_committed = metrics.cluster_committed.next_index() == end;
        self.committed_since =
            all_committed.then(|| self.committed_since.filter(|_| !busy).unwrap_or(now));

        let mut in_sync = vec![peers.node];
        let mut settled = true;
        // Every follower that is up needs only the next entries, which a hibernating leader sends too.
        let mut is_routine = look.is_voter(replica.id);
        let mut has_unheard = false;
        self.followers.retain(|id, _| matched.contains_key(id));
        let members = metrics.membership_config.nodes();
        for (&id, &node) in members.filter(|(id, _)| **id != replica.id) {
            let up_since = peers.up_since(node).filter(|_| !look.is_lost(id, node));
            let asked_at = answered.get(&id).copied().flatten();
            let asked_at = asked_at.map(|at| now - openraft::Instant::elapsed(&*at));
            let has = matched.get(&id).copied().flatten().next_index();
            let before = self.followers.get(&id).map_or((0, None), |it| it.heard);
            let heard = (has.max(before.0), asked_at.max(before.1));
            // What a node said on an earlier connection shows nothing, for it may have restarted.
            let commit_end = replica.engine.commit_end_of(Member { replica: id, node });
            let has_answered = heard.1 >= up_since || commit_end > 0 && heard.0 > 0;
            if up_since.is_none() || !has_answered {
                self.followers.remove(&id);
                // An idle leader waits until the node has opened all of its replicas, which brings another look.
                let can_wait = look.is_idle() && peers.is_opening(node);
                has_unheard |= up_since.is_some() && !can_wait;
                continue;
            }
            let entry = self.followers.entry(id);
            let follower = entry.or_insert_with(|| Follower::new(end, now).into());
            follower.heard = heard;
            let keeps_up = follower.keeps_up(heard.0, end, now, peers.settings.max_lag);
            in_sync.extend(keeps_up.then_some(node));
            is_routine &= keeps_up && has > 0;
            let knows_last_commit = commit_end >= end || asked_at >= self.committed_since;
            settled &= has >= end && all_committed && knows_last_commit;
        }

        if !look.has_live_majority() {
            replica.cut_off.notify_waiters();
            self.publish(look, None);
            return look.while_stuck();
        }
        let applied_term = metrics.last_applied.map(|applied| applied.leader_id.term);
        if applied_term != Some(self.term) {
            in_sync.clear();
        }
        let mut review_at = None;
        self.handed_over |= replica.engine.has_handed_over();
        match self.succession.look(look, &in_sync) {
            Verdict::Stay(until) => review_at = until,
            Verdict::HandOver(_) if self.handed_over => {}
            Verdict::HandOver(successor) => {
                if replica
                    .engine
                    .send_on(Errand::HandOver(successor))
                    .is_none()
                    && let Some(raft) = look.need_raft()
                {
                    drop(raft.trigger().transfer_leader(successor).await);
                    self.handed_over = true;
                }
            }
        }
        let has_space = look.has_majority(|node| peers.is_up(node) && !peers.is_full(node));
        replica.has_space.store(has_space, Relaxed);
        let is_alone = look.is_refilling_alone();
        replica.is_refilling_alone.store(is_alone, Relaxed);
        let member = Member {
            replica: replica.id,
            node: peers.node,
        };
        let claim = Leader {
            member,
            term: self.term,
            is_prompt: !is_alone && look.has_majority(|node| in_sync.contains(&node)),
            has_space,
            in_sync,
        };
        self.publish(look, (!self.handed_over).then_some(claim));

        let probe_at = self.probe(look, has_unheard);
        if has_unheard && probe_at.is_none() {
            (settled, is_routine) = (false, false);
        }
        let raft = match is_routine {
            true => look.raft.as_deref(),
            false => look.need_raft(),
        };
        // Where no append has shown that a follower is there and knows the last commit, an answered heartbeat does.
        let next_tick = match raft.filter(|_| !settled && !busy) {
            Some(raft) => Some(self.send_heartbeat_if_due(raft, now).await),
            None => {
                self.heartbeats = None;
                (!settled).then(|| look.next_tick())
            }
        };
        [next_tick, probe_at, review_at].into_iter().flatten().min()
    }

    /// Returns when the next is due.
    async fn send_heartbeat_if_due(&mut self, raft: &Raft, now: Instant) -> Instant {
        let (due, pauses) = self.heartbeats.get_or_insert((now, HEARTBEATS));
        if *due <= now {
            drop(raft.trigger().heartbeat().await);
            *due = now + pauses.pause();
        }
        *due
    }

    /// Has a hibernating leader call the followers that are up and have not answered. Returns when to look again, or
    /// `None` if there are none or an instance must call them.
    fn probe(&mut self, look: &Look<'_>, has_unheard: bool) -> Option<Instant> {
        if !has_unheard || look.raft.is_some() {
            self.probing = None;
            return None;
        }
        let (due, pauses) = self.probing.get_or_insert((look.now, PROBES));
        if *due <= look.now {
            match look.replica.engine.send_on(Errand::Probe)? {
                Sent::Now => *due = look.now + pauses.pause(),
                // The errand rings when it ends.
                Sent::Earlier => return Some(look.now + ERRAND_TIMEOUT),
            }
        }
        Some(*due)
    }

    fn publish(&mut self, look: &Look<'_>, claim: Option<Leader>) {
        if self.claim != claim {
            self.claim.clone_from(&claim);
            let peers = &look.replica.peers;
            peers.leaders.set(look.replica.group, peers.node, claim);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is the second, the follower's end and the leader's.
    fn judge(looks: &[(u64, u64, u64)]) -> Vec<bool> {
        let start = Instant::now();
        let mut follower = Follower::new(looks[0].2, start);
        let at = |second| start + Duration::from_secs(second);
        let max_lag = Duration::from_secs(10);
        let keeps_up = |&(second, has, end)| follower.keeps_up(has, end, at(second), max_lag);
        looks.iter().map(keeps_up).collect()
    }

    #[test]
    fn a_follower_that_is_always_a_little_behind_is_in_sync() {
        let looks = [(0, 5, 10), (4, 15, 20), (8, 25, 30), (12, 35, 40)];
        assert_eq!(judge(&looks), [false, true, true, true]);
    }

    #[test]
    fn a_follower_leaves_after_the_lag_and_returns_when_it_has_caught_up() {
        let looks = [
            (0, 10, 10),
            (1, 10, 20),
            (11, 12, 30),
            (12, 12, 40),
            (20, 25, 50),
            (21, 50, 60),
        ];
        assert_eq!(judge(&looks), [true, true, true, false, false, true]);
    }

    #[test]
    fn a_write_after_a_long_quiet_puts_nobody_out_of_sync() {
        assert_eq!(judge(&[(0, 10, 10), (600, 10, 11)]), [true, true]);
    }
}
