//! Brings a hibernating leader's entries to its followers, and commits them. The task ends when nothing is left to do.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use futures_util::stream::{BoxStream, SelectAll};
use futures_util::{StreamExt, stream};
use millrace_store::ReplicaId;
use openraft::LogIdOptionExt;
use openraft::raft::{AppendEntriesRequest, StreamAppendError};

use super::{State, Steady};
use crate::Member;
use crate::raft::{LogId, Types};

/// What a follower's stream yields. Anything but a match is its last.
#[derive(Clone, Copy, PartialEq)]
enum Reply {
    /// The follower has synced the log through this entry.
    Matched(LogId),
    /// The follower has seen a later term.
    Deposed,
    /// The follower is down, or refuses.
    Refused,
    /// The follower needs entries other than the next.
    Failed,
}

pub struct Replicator {
    steady: Arc<Steady>,
    /// The followers whose streams go on. The driver has any other whose node is up called again.
    /// Each has the time at which its connection was made.
    followers: Vec<(Member, Option<Instant>)>,
    replies: SelectAll<BoxStream<'static, (Member, Reply)>>,
    /// The index after the last entry that the journal has been asked to sync.
    flushed_end: u64,
}

impl Replicator {
    /// Has a replicator see to the whole log.
    pub fn ensure(steady: &Arc<Steady>, state: &mut State) {
        if std::mem::replace(&mut state.has_replicator, true) {
            return steady.signals.progressed.notify_waiters();
        }
        let mut replicator = Self {
            steady: steady.clone(),
            followers: Vec::new(),
            replies: SelectAll::new(),
            flushed_end: steady.synced_end.load(Acquire),
        };
        replicator.add_followers(state);
        steady.work.spawn(replicator.run());
    }

    /// Begins a stream to each follower that is up and has none. A new leader first tries from its own first entry.
    fn add_followers(&mut self, state: &mut State) {
        let probes = std::mem::take(&mut state.wants_probe);
        let mut is_at_a_loss = false;
        for (&replica, &node) in state.metrics.membership_config.nodes() {
            let follower = Member { replica, node };
            if replica == self.steady.log.replica
                || self.followers.iter().any(|(it, _)| *it == follower)
                || !self.steady.network.peers.is_up(node)
            {
                continue;
            }
            match state.matched(replica).or(state.inherited) {
                Some(sent) => self.add(follower, sent),
                None if probes => is_at_a_loss = true,
                None => {}
            }
        }
        if is_at_a_loss {
            self.steady.ask_for_instance(state);
        }
    }

    fn add(&mut self, follower: Member, sent: LogId) {
        let network = &self.steady.network;
        let feed = Feed {
            steady: self.steady.clone(),
            sent,
            commit_end: network.commit_end_of(follower),
        };
        let appends = stream::unfold(feed, Feed::next).boxed();
        let replies = network.replicate(follower, appends);
        let replies = replies.map(|reply| match reply {
            Ok(Ok(Some(last))) => Reply::Matched(last),
            Ok(Err(StreamAppendError::HigherVote(_))) => Reply::Deposed,
            Ok(_) => Reply::Failed,
            Err(_) => Reply::Refused,
        });
        let replies = Box::pin(replies);
        let until_failure = stream::unfold(Some(replies), move |replies| async move {
            let mut replies = replies?;
            let reply = replies.next().await.unwrap_or(Reply::Failed);
            let rest = matches!(reply, Reply::Matched(_)).then_some(replies);
            Some(((follower, reply), rest))
        });
        self.replies.push(until_failure.boxed());
        self.followers
            .push((follower, network.peers.up_since(follower.node)));
    }

    async fn run(mut self) {
        let steady = self.steady.clone();
        loop {
            let progressed = steady.signals.progressed.notified();
            self.flush_and_commit();
            steady.apply_committed();
            if self.finish() {
                return;
            }
            tokio::select! {
                biased;
                Some((follower, reply)) = self.replies.next() => self.hear(follower, reply),
                () = progressed => {}
            }
        }
    }

    fn flush_and_commit(&mut self) {
        let steady = &self.steady.clone();
        let state = &mut *steady.state.lock();
        let Some(last) = state.last.filter(|_| state.machine.is_some()) else {
            return;
        };
        if state.wants_probe {
            self.add_followers(state);
        }
        if self.flushed_end <= last.index {
            self.flushed_end = last.index + 1;
            let signals = steady.signals.clone();
            steady.flush(self.flushed_end, move || {
                signals.progressed.notify_waiters()
            });
        }
        // A majority's copies commit an entry only if it is of this leader's term.
        let own = |index| LogId::new(last.leader_id, index);
        let synced = steady.synced_end.load(Acquire).checked_sub(1);
        let synced = synced
            .filter(|&it| Some(it) > state.inherited.index())
            .map(own);
        if state.raise_match(steady.log.replica, synced) {
            steady.signals.progressed.notify_waiters();
        }
        let voter_sets = state.metrics.membership_config.membership();
        let committed = on_majority(voter_sets.get_joint_config(), |voter| state.matched(voter));
        state.commit(committed.filter(|it| it.leader_id == last.leader_id));
    }

    /// One follower's failure holds up no write, which the others may commit until the leader has woken.
    fn hear(&mut self, follower: Member, reply: Reply) {
        let steady = &self.steady;
        let state = &mut *steady.state.lock();
        if let Reply::Matched(last) = reply {
            if state.matched(follower.replica).is_none() {
                steady.signals.bell.ring_now();
            }
            if Some(last) <= state.last && state.raise_match(follower.replica, Some(last)) {
                steady.signals.progressed.notify_waiters();
            }
            return;
        }
        self.followers.retain(|(it, _)| *it != follower);
        state.is_closed |= reply == Reply::Deposed;
        // The driver calls such a follower again. Its node may still be opening its replicas.
        let is_unheard = state.matched(follower.replica).is_none()
            || steady.network.commit_end_of(follower) == 0;
        let is_left_to_probes = reply == Reply::Refused && is_unheard;
        if state.is_closed || steady.network.peers.is_up(follower.node) && !is_left_to_probes {
            steady.ask_for_instance(state);
        }
    }

    /// Whether the task is to end, because the hibernation has, or each replica has all that it can be given.
    fn finish(&self) -> bool {
        let steady = &self.steady;
        let state = &mut *steady.state.lock();
        let applied = state.metrics.last_applied;
        // A stream with nothing in flight does not notice that its connection has gone.
        let is_level = |&(follower, since): &(Member, _)| {
            state.matched(follower.replica) == state.last
                && steady.network.commit_end_of(follower) >= applied.next_index()
                || steady.network.peers.up_since(follower.node) != since
        };
        let is_done = state.machine.is_none()
            || state.matched(steady.log.replica) == state.last
                && applied == state.metrics.local_committed
                && !state.wants_probe
                && self.followers.iter().all(is_level);
        state.has_replicator = !is_done;
        if is_done && state.has_errand {
            steady.signals.progressed.notify_waiters();
        }
        is_done
    }
}

impl State {
    pub(super) fn matched(&self, replica: ReplicaId) -> Option<LogId> {
        *self.metrics.replication.as_ref()?.get(&replica)?
    }

    /// Returns whether the match index has risen.
    fn raise_match(&mut self, replica: ReplicaId, last: Option<LogId>) -> bool {
        let matches = self.metrics.replication.as_mut();
        let known = matches.and_then(|it| it.get_mut(&replica));
        let behind = known.filter(|known| **known < last);
        behind.map(|known| *known = last).is_some()
    }
}

/// The last entry that a majority of each set of voters has.
fn on_majority<T: Ord + Copy>(
    voter_sets: &[BTreeSet<ReplicaId>],
    matched: impl Fn(ReplicaId) -> Option<T>,
) -> Option<T> {
    let on_majority_of = |voters: &BTreeSet<ReplicaId>| {
        let matches = voters.iter().map(|&voter| matched(voter));
        let copies = |last: &Option<T>| matches.clone().filter(|it| it >= last).count();
        let enough = matches.clone().filter(|it| copies(it) * 2 > voters.len());
        enough.max().flatten()
    };
    voter_sets.iter().map(on_majority_of).min().flatten()
}

/// The appends for one follower.
struct Feed {
    steady: Arc<Steady>,
    sent: LogId,
    /// The index after the last that the follower has been told is committed.
    commit_end: u64,
}

impl Feed {
    /// Waits for entries or a commit. Ends with the hibernation, or if the follower needs entries that are purged.
    ///
    /// The follower is told only of commits that are applied here. Otherwise:
    ///
    /// 1. The leader commits entry 10 and says so, while its own apply waits for the disk.
    /// 2. A follower applies entry 10, and a client reads the record there.
    /// 3. The client asks the leader for the end offset, which is confirmed and lies before that record.
    async fn next(mut self) -> Option<(AppendEntriesRequest<Types>, Self)> {
        let steady = &*self.steady;
        let first = self.sent.index + 1;
        let end = loop {
            let progressed = steady.signals.progressed.notified();
            let (end, commit_end) = steady.with_metrics(|it| {
                (
                    it.last_log_index.map_or(0, |last| last + 1),
                    it.last_applied.next_index(),
                )
            });
            if first < end || self.commit_end < commit_end {
                break end;
            }
            progressed.await;
        };
        let entries = match first < end {
            true => steady.log.read_to_replicate(first..end).await,
            false => io::Result::Ok(Vec::new()),
        };
        let mut state = steady.state.lock();
        // The next instance may have followed another leader, and put that leader's entries where these were.
        state.machine.as_ref()?;
        let entries = entries.map_err(|it| steady.fail(&mut state, it)).ok()?;
        if first < end && entries.first()?.log_id.index != first {
            return None;
        }
        let request = AppendEntriesRequest::<Types> {
            vote: state.metrics.vote,
            prev_log_id: Some(self.sent),
            leader_commit: state.metrics.last_applied,
            entries,
        };
        drop(state);
        self.sent = request.entries.last().map_or(self.sent, |it| it.log_id);
        self.commit_end = request.leader_commit.next_index().min(self.sent.index + 1);
        Some((request, self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_commits_once_a_majority_of_each_set_of_voters_has_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let matched = [(); 7].map(|()| random.u64(0..6).checked_sub(1));
            let voters = |_| {
                let count = random.usize(1..6);
                BTreeSet::from_iter(random.choose_multiple((0..7).map(ReplicaId), count))
            };
            let sets = Vec::from_iter((0..2).map(voters));
            let has = |voter: ReplicaId| matched[voter.0 as usize];
            for sets in [&sets[..1], &sets] {
                let is_committed = |index: &u64| {
                    sets.iter().all(|voters| {
                        let holders = voters.iter().filter(|&&it| has(it) >= Some(*index));
                        holders.count() > voters.len() / 2
                    })
                };
                let expected = (0..5).rfind(is_committed);
                assert_eq!(on_majority(sets, has), expected, "{matched:?} {sets:?}");
            }
        }
    }
}
