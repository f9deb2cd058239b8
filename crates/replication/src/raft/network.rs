//! Sends one replica's Raft messages over the node's shared channels.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use millrace_record::NodeId;
use millrace_store::ReplicaId;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::v2::RaftNetworkV2;
use openraft::network::{RPCOption, RaftNetworkFactory};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendError,
    StreamAppendResult, TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};

use super::convert::pack_snapshot;
use super::match_index::MatchIndex;
use super::pipeline::Pipeline;
use super::type_config::{Snapshot, Types, Vote};
use super::{Network, term_ends};
use crate::peers::{ChannelKind, snapshots};
use crate::wire::{self, reply, request};
use crate::{GroupError, Member, StateKeys};

impl Network {
    /// Sends `appends` to a follower, many at a time, and yields the replies in order.
    pub fn replicate<S>(
        &self,
        follower: Member,
        appends: S,
    ) -> impl Stream<Item = Result<StreamAppendResult<Types>, RPCError<Types>>> + use<S>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin,
    {
        let match_index = self.match_index(follower.replica);
        Pipeline::replies(self.clone(), follower, match_index, appends)
    }

    /// The index after the last that a follower has heard is committed, over the present connection.
    pub fn commit_end_of(&self, follower: Member) -> u64 {
        let since = self.peers.up_since(follower.node);
        since.map_or(0, |it| self.match_index(follower.replica).commit_end(it))
    }

    fn match_index(&self, follower: ReplicaId) -> Arc<MatchIndex> {
        let mut match_indexes = self.match_indexes.lock();
        match_indexes.entry(follower).or_default().clone()
    }

    fn client(&self, replica: ReplicaId, node: NodeId, pipelined: bool) -> Client {
        Client {
            network: self.clone(),
            target: Member { replica, node },
            match_index: self.match_index(replica),
            pipelined,
        }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, replica: ReplicaId, node: &NodeId) -> Client {
        self.client(replica, *node, true)
    }

    async fn new_heartbeat_client(&mut self, replica: ReplicaId, node: &NodeId) -> Client {
        self.client(replica, *node, false)
    }
}

pub struct Client {
    network: Network,
    target: Member,
    match_index: Arc<MatchIndex>,
    /// Appends carry data, and so wait for the peer and keep off the control channel.
    pipelined: bool,
}

impl Client {
    async fn call(
        &self,
        channel: ChannelKind,
        body: request::Body,
    ) -> Result<reply::Body, RPCError<Types>> {
        Ok(self.network.peers.send(self.target, channel, body)?.await?)
    }

    async fn canvass(&self, body: request::Body) -> Result<VoteResponse<Types>, RPCError<Types>> {
        match self.call(ChannelKind::Control, body).await? {
            reply::Body::Ballot(ballot) => Ok(ballot.into()),
            _ => Err(GroupError::Unknown.into()),
        }
    }

    async fn heartbeat(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<StreamAppendResult<Types>, RPCError<Types>> {
        let acknowledged = self.match_index.of(request.vote);
        let append = request.into();
        let reply = self.call(ChannelKind::Control, request::Body::Append(append));
        self.match_index
            .check(&self.network.peers, self.target, acknowledged, reply.await?)
    }
}

impl From<GroupError> for RPCError<Types> {
    fn from(error: GroupError) -> Self {
        Self::Unreachable(Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = StateKeys;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Ok(self.heartbeat(request).await?.into())
    }

    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<
        's,
        Result<BoxStream<'s, Result<StreamAppendResult<Types>, RPCError<Types>>>, RPCError<Types>>,
    >
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let client = &*self;
        let replies = if client.pipelined {
            client.network.replicate(client.target, input).boxed()
        } else {
            input.then(|request| client.heartbeat(request)).boxed()
        };
        Box::pin(async { Ok(replies) })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(request::Body::Vote(request.into())).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(request::Body::PreVote(request.into())).await
    }

    /// One attempt at catching up. If the log is purged past the snapshot meanwhile, openraft sends another.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let attempt = async {
            let peers = &self.network.peers;
            if !peers.is_up(self.target.node) {
                drop(snapshot);
                peers.connected(self.target.node).await;
                // Has openraft try again with the state as it is by then.
                return Err(GroupError::Unavailable);
            }
            let acknowledged = self.match_index.of(vote);
            let last = snapshot.meta.last_log_id;
            // A woken leader whose log is empty knows no other way to find out what a follower has.
            if acknowledged.covers(last) {
                let probe = AppendEntriesRequest {
                    vote,
                    prev_log_id: last,
                    leader_commit: last,
                    entries: Vec::new(),
                };
                return match self.heartbeat(probe).await {
                    Ok(Ok(_)) => Ok(SnapshotResponse::new(vote)),
                    Ok(Err(StreamAppendError::HigherVote(higher))) => {
                        Ok(SnapshotResponse::new(higher))
                    }
                    _ => Err(GroupError::Unavailable),
                };
            }
            let ends = term_ends::read(&peers.store, vote.leader_id.voted_for).await;
            let snapshot = wire::Snapshot {
                term_ends: ends.map_err(|_| GroupError::Unavailable)?,
                ..pack_snapshot(vote, snapshot)
            };
            let offer = snapshots::offer(peers, self.target, snapshot)?;
            match peers.send(self.target, ChannelKind::Calls, offer)?.await? {
                reply::Body::Vote(vote) => {
                    self.match_index.extend(acknowledged, last);
                    Ok(SnapshotResponse::new(vote.into()))
                }
                _ => Err(GroupError::Unknown),
            }
        };
        tokio::select! {
            result = attempt => result.map_err(|error| Unreachable::new(&error).into()),
            closed = cancelled => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let hand_over = wire::HandOver {
            vote: Some((*request.from_leader()).into()),
            successor: request.to_node_id().0,
            last: request.last_log_id().map(|&last| last.into()),
        };
        self.call(ChannelKind::Control, request::Body::HandOver(hand_over))
            .await
            .map(|_| Ok(()))
    }
}
