//! A leader's stream of appends to one follower: many in flight, bounded in bytes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use openraft::LogIdOptionExt;
use openraft::errors::RPCError;
use openraft::raft::{AppendEntriesRequest, StreamAppendResult};
use prost::Message;
use tokio::time::{Instant, sleep_until, timeout};

use super::Network;
use super::log_ends::Ends;
use super::match_index::{Acknowledged, MatchIndex};
use super::pacing::{NextAppend, Pacing};
use super::type_config::Types;
use crate::peers::framing::detach;
use crate::peers::{ChannelKind, Connection};
use crate::wire::{self, reply, request};
use crate::{GroupError, Member};

/// What one Raft group may have in flight to one follower, so that the other groups get some of the window.
const MAX_BYTES: usize = 4 << 20;
const MAX_APPENDS: usize = 256;
/// An append that is unanswered for this long, and a second more for each MiB of it, ends the stream.
const SILENCE: Duration = Duration::from_secs(10);
/// An append that has waited this long to go out is copied, or its entries would keep whole slabs of the journal's cache.
const BORROWING: Duration = Duration::from_millis(100);

/// An append that has been sent.
type InFlight = BoxFuture<'static, Result<Answered, GroupError>>;

struct Answered {
    bytes: usize,
    /// When the connection that carried the append was made.
    connected_at: std::time::Instant,
    /// The index after the last that the append called committed.
    commit_end: u64,
    reply: reply::Body,
}

pub struct Pipeline<S> {
    network: Network,
    target: Member,
    match_index: Arc<MatchIndex>,
    /// The match index as it stood before the first append.
    acknowledged: Option<Acknowledged>,
    input: stream::Fuse<S>,
    connection: Option<Arc<Connection>>,
    /// The next append, while it waits for the connection's window.
    sending: Fuse<BoxFuture<'static, Result<InFlight, GroupError>>>,
    in_flight: FuturesOrdered<InFlight>,
    bytes: usize,
    pacing: Pacing,
    /// The first index that the follower is not known to have.
    needs_from: Option<u64>,
    /// How many purges this stream has heard of.
    purges: u64,
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin> Pipeline<S> {
    /// Sends `input` and yields the replies in order. openraft drops the stream at the first error.
    pub fn replies(
        network: Network,
        target: Member,
        match_index: Arc<MatchIndex>,
        input: S,
    ) -> impl Stream<Item = Result<StreamAppendResult<Types>, RPCError<Types>>> {
        let purges = network.ends.get().purges;
        let input = input.fuse();
        let sending = Fuse::terminated();
        let in_flight = FuturesOrdered::new();
        let pipeline = Self {
            network,
            target,
            match_index,
            acknowledged: None,
            input,
            connection: None,
            sending,
            in_flight,
            bytes: 0,
            pacing: Pacing::default(),
            needs_from: None,
            purges,
        };
        stream::unfold(pipeline, |mut pipeline| async {
            let reply = pipeline.next_reply().await.transpose()?;
            let acknowledged = pipeline.acknowledged.unwrap_or_default();
            let peers = &pipeline.network.peers;
            let match_index = &pipeline.match_index;
            let check = |reply| match_index.check(peers, pipeline.target, acknowledged, reply);
            Some((reply.map_err(Into::into).and_then(check), pipeline))
        })
    }

    async fn next_reply(&mut self) -> Result<Option<reply::Body>, GroupError> {
        let connection = self.connection().await?;
        while !(self.input.is_done() && self.sending.is_terminated() && self.in_flight.is_empty()) {
            let has_space = self.sending.is_terminated()
                && self.bytes < MAX_BYTES
                && self.in_flight.len() < MAX_APPENDS;
            let log_end = self.network.ends.get().appended;
            let turn = self.pacing.turn(log_end, Instant::now());
            let purges = self.purges;
            let has_news =
                |it: Ends| it.purges != purges || turn != NextAppend::Now && it.appended != log_end;
            let patience = async {
                match turn {
                    NextAppend::At(at) => sleep_until(at).await,
                    NextAppend::Now | NextAppend::AfterReplies => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                sent = &mut self.sending, if !self.sending.is_terminated() => self.in_flight.push_back(sent?),
                request = self.input.next(), if has_space && turn == NextAppend::Now && !self.input.is_done() => {
                    if let Some(request) = request {
                        self.start(connection.clone(), request);
                    }
                }
                Some(answered) = self.in_flight.next() => {
                    let Answered { bytes, connected_at, commit_end, reply } = answered?;
                    self.bytes -= bytes;
                    if let reply::Body::Matched(wire::Matched { last, is_unread, .. }) = reply {
                        let end = last.map(|it| it.index.saturating_add(1));
                        self.needs_from = end.or(self.needs_from);
                        self.match_index.tell_commit(connected_at, commit_end.min(end.unwrap_or(0)));
                        if !self.pacing.matched(is_unread) {
                            continue;
                        }
                    }
                    return Ok(Some(reply));
                }
                () = patience => {}
                ends = self.network.ends.until(has_news) => {
                    self.purges = ends.purges;
                    // openraft purges nothing that a stream still has to send.
                    if ends.purges != purges && self.needs_from.is_some_and(|index| index <= ends.purging) {
                        return Err(GroupError::Overloaded);
                    }
                }
            }
        }
        Ok(None)
    }

    /// Waits for the follower's node, so that nothing is tried again and again while it is down.
    async fn connection(&mut self) -> Result<Arc<Connection>, GroupError> {
        if self.connection.is_none() {
            self.connection = tokio::select! {
                biased;
                connection = self.network.peers.connected(self.target.node) => Some(connection),
                _ = self.network.ends.until(|it| it.purges != self.purges) => None,
            };
        }
        self.connection.clone().ok_or(GroupError::Unavailable)
    }

    fn start(&mut self, connection: Arc<Connection>, request: AppendEntriesRequest<Types>) {
        self.acknowledged
            .get_or_insert_with(|| self.match_index.of(request.vote));
        let first = request.prev_log_id.next_index();
        let count = request.entries.len() as u64;
        self.needs_from.get_or_insert(first);
        self.pacing.send(first + count, count == 0, Instant::now());
        let commit_end = request.leader_commit.next_index();
        let mut append = wire::Append::from(request);
        let replica = self.target.replica;
        let bytes = append.encoded_len();
        self.bytes += bytes;
        let connected_at = connection.since;
        let send = async move {
            let mut reserving = pin!(connection.reserve(bytes));
            let permit = match timeout(BORROWING, &mut reserving).await {
                Ok(permit) => permit?,
                Err(_) => {
                    detach(&mut append);
                    reserving.await?
                }
            };
            let channel = connection.channel(ChannelKind::Appends);
            let mut reply = channel.send(replica, request::Body::Append(append))?;
            let answered = async move {
                let reply = match timeout(BORROWING, &mut reply).await {
                    Ok(reply) => reply?,
                    Err(_) => {
                        reply.copy_unsent();
                        let patience = SILENCE + Duration::from_secs(bytes as u64 >> 20);
                        let reply = timeout(patience, reply).await;
                        reply.map_err(|_| GroupError::Unknown)??
                    }
                };
                drop(permit);
                Ok(Answered {
                    bytes,
                    connected_at,
                    commit_end,
                    reply,
                })
            };
            Ok(answered.boxed())
        };
        self.sending = send.boxed().fuse();
    }
}
