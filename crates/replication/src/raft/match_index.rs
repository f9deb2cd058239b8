//! Tracks each follower's match index, to notice a log regression: a follower that has lost entries which it had
//! acknowledged. The follower is told, and openraft is not shown the reply, at which it would panic.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use openraft::LogIdOptionExt;
use openraft::errors::RPCError;
use openraft::raft::{StreamAppendError, StreamAppendResult};
use parking_lot::Mutex;

use super::type_config::{LogId, Types, Vote};
use crate::peers::{ChannelKind, Peers};
use crate::wire::{reply, request};
use crate::{GroupError, Member};

/// How much of the log one follower has told this leader that it holds.
#[derive(Default)]
pub struct MatchIndex {
    latest: Mutex<Acknowledged>,
    reported: AtomicBool,
    /// When a connection was made, and the index after the last that the follower accepted as committed over it.
    told_commit: Mutex<Option<(Instant, u64)>>,
}

/// A match index at one moment. Each term starts without one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acknowledged {
    term: u64,
    end: u64,
}

impl Acknowledged {
    pub fn covers(self, entry: Option<LogId>) -> bool {
        entry.is_some_and(|entry| entry.index < self.end)
    }
}

impl MatchIndex {
    /// What holds for a message that is about to be sent under `vote`.
    pub fn of(&self, vote: Vote) -> Acknowledged {
        let term = vote.leader_id.term;
        let latest = *self.latest.lock();
        let end = if latest.term == term { latest.end } else { 0 };
        Acknowledged { term, end }
    }

    pub fn extend(&self, Acknowledged { term, .. }: Acknowledged, last: Option<LogId>) {
        let mut latest = self.latest.lock();
        let end = last.next_index();
        *latest = Acknowledged { term, end }.max(*latest);
    }

    /// Notes that the follower has heard that the log is committed below `end`, over the connection made at `since`.
    pub fn tell_commit(&self, since: Instant, end: u64) {
        let mut told = self.told_commit.lock();
        *told = Some((since, end)).max(*told);
    }

    /// How far the follower has heard that the log is committed, over the connection made at `since`.
    ///
    /// An earlier connection does not count, because a follower does not store its commit index and may have restarted.
    pub fn commit_end(&self, since: Instant) -> u64 {
        let told = self.told_commit.lock().filter(|told| told.0 == since);
        told.map_or(0, |(_, end)| end)
    }

    /// Reads the reply to an append.
    pub fn check(
        &self,
        peers: &Peers,
        follower: Member,
        acknowledged: Acknowledged,
        reply: reply::Body,
    ) -> Result<StreamAppendResult<Types>, RPCError<Types>> {
        match reply {
            reply::Body::Matched(matched) => {
                let last = matched.last.map(Into::into);
                self.extend(acknowledged, last);
                peers.witness.see_reply(follower.node, matched.synced);
                Ok(Ok(last))
            }
            reply::Body::Conflict(missing) if missing.index < acknowledged.end => {
                if !self.reported.swap(true, Ordering::Relaxed) {
                    tracing::error!(
                        "replica {} has lost entries that it had synced, so node {} is told to replace it; its disk may ignore syncs",
                        follower.replica,
                        follower.node
                    );
                }
                // The request is sent only while its reply is awaited, which ends with the connection at the latest.
                let regressed = request::Body::Regressed(true);
                let told = peers.send(follower, ChannelKind::Control, regressed);
                drop(told.map(tokio::spawn));
                Err(GroupError::Unavailable.into())
            }
            reply::Body::Conflict(id) => Ok(Err(StreamAppendError::Conflict(id.into()))),
            reply::Body::Vote(vote) => Ok(Err(StreamAppendError::HigherVote(vote.into()))),
            _ => Err(GroupError::Unknown.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_follower_that_reconnects_is_not_taken_to_know_any_commit() {
        let first = Instant::now();
        let second = first + Duration::from_secs(1);
        let follower = MatchIndex::default();
        follower.tell_commit(first, 9);
        follower.tell_commit(first, 7);
        assert_eq!([first, second].map(|it| follower.commit_end(it)), [9, 0]);
        follower.tell_commit(second, 3);
        follower.tell_commit(first, 10);
        assert_eq!(follower.commit_end(second), 3);
    }
}
