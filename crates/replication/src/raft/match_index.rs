//! Tracks each follower's match index, to notice a log regression: a follower that has lost entries which it had
//! acknowledged. The follower is told, and openraft is not shown the reply, at which it would panic.

use std::sync::atomic::{AtomicBool, Ordering};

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
