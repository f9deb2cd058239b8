//! A hibernating replica's part in elections: it votes, campaigns, hands over and takes over by Raft's rules.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::{Ready, join, ready};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use millrace_store::ReplicaId;
use openraft::raft::{TransferLeaderRequest, VoteRequest, VoteResponse};
use openraft::vote::leader_id_std::CommittedLeaderId;
use openraft::{EntryPayload, ServerState};

use super::replicator::Replicator;
use super::{Errand, State, Steady};
use crate::peers::ChannelKind;
use crate::raft::{Entry, LogId, Membership, Types, Vote};
use crate::wire::{self, reply, request};
use crate::{GroupError, Member};

impl Steady {
    /// Answers a candidate once the vote is fsynced. Hands the request back if it takes an instance to step down.
    pub fn vote(
        self: &Arc<Self>,
        request: VoteRequest<Types>,
    ) -> Result<
        impl Future<Output = Result<VoteResponse<Types>, GroupError>> + use<>,
        VoteRequest<Types>,
    > {
        let state = &mut *self.state.lock();
        if !state.can_yield() {
            return Err(request);
        }
        // A term has one vote, and only a log that has every committed entry may lead.
        let is_free = request.vote.leader_id.term > state.metrics.current_term;
        let is_granted =
            (is_free || request.vote == state.metrics.vote) && request.last_log_id >= state.last;
        let adopted = match is_granted && is_free {
            true => self.adopt(state, request.vote),
            false => Ok(()),
        };
        let ballot = VoteResponse::new(state.metrics.vote, state.last, is_granted);
        let store = self.log.store.clone();
        Ok(async move {
            adopted?;
            if is_granted {
                store.sync().await.map_err(|_| GroupError::Unavailable)?;
            }
            Ok(ballot)
        })
    }

    /// Takes a later vote, which is durable with the next sync. From here on no earlier leader's append is taken.
    pub(super) fn adopt(&self, state: &mut State, vote: Vote) -> Result<(), GroupError> {
        if let Err(failure) = self.log.push_vote(vote) {
            self.fail(state, failure.into());
            return Err(GroupError::Unavailable);
        }
        let metrics = &mut state.metrics;
        if metrics.state == ServerState::Leader {
            metrics.state = ServerState::Follower;
            (metrics.replication, metrics.heartbeat) = (None, None);
            self.signals.progressed.notify_waiters();
            self.signals.bell.ring_now();
        } else {
            self.network.peers.leaders.bells.ring(&self.signals.bell);
        }
        (metrics.vote, metrics.current_term) = (vote, vote.leader_id.term);
        (state.has_voted, state.has_handed_over) = (true, false);
        Ok(())
    }

    /// Makes one attempt to become the leader. It ends if the vote or the log changes meanwhile.
    ///
    /// A replica that the leader of `handed_over` has asked to take over holds no pre-vote.
    pub(super) async fn campaign(self: &Arc<Self>, handed_over: Option<Vote>) -> Option<()> {
        let own = self.log.replica;
        let (before, last, members, term) = {
            let state = self.state.lock();
            let metrics = &state.metrics;
            let term = metrics.current_term.max(state.rival_term) + 1;
            (
                metrics.vote,
                state.last?,
                metrics.membership_config.clone(),
                term,
            )
        };
        let before = handed_over.unwrap_or(before);
        let peers = &self.network.peers;
        let unchanged_since = |vote| {
            let is_barred = peers.regressions.contains(own) || peers.retiring.is_cancelled();
            let state = self.state.lock();
            let is_unchanged = (state.metrics.vote, state.last) == (vote, Some(last));
            (is_unchanged && !is_barred && state.can_campaign(own)).then_some(state)
        };
        let members = members.membership();
        let vote = Vote::new(term, own);
        let candidacy = wire::Candidacy::from(VoteRequest::new(vote, Some(last)));
        if handed_over.is_none() {
            // Another replica may have won while this campaign waited for its turn.
            let claim = peers.leaders.claim(self.signals.bell.group);
            if claim.is_some_and(|it| it.term >= before.leader_id.term) {
                return None;
            }
            self.canvass(members, request::Body::PreVote(candidacy))
                .await?;
        }
        self.adopt(&mut *unchanged_since(before)?, vote).ok()?;
        let canvassing = self.canvass(members, request::Body::Vote(candidacy));
        let (won, synced) = join(canvassing, self.log.store.sync()).await;
        won.and(synced.ok())?;
        self.begin_term(&mut *unchanged_since(vote)?, last).ok()
    }

    /// Resolves once a majority of each set of voters has granted a request, or to `None` once all have answered.
    async fn canvass(&self, members: &Membership, request: request::Body) -> Option<()> {
        let own = self.log.replica;
        let peers = &self.network.peers;
        let others = members.voter_ids().filter(|&voter| voter != own);
        let asked = others.filter_map(|replica| {
            let node = *members.get_node(&replica)?;
            let sent = peers.send(
                Member { replica, node },
                ChannelKind::Control,
                request.clone(),
            );
            Some(sent.ok()?.map(move |reply| (replica, reply)))
        });
        let mut replies = FuturesUnordered::from_iter(asked);
        let mut granted = BTreeSet::from([own]);
        for voters in members.get_joint_config() {
            while voters.intersection(&granted).count() * 2 <= voters.len() {
                match replies.next().await? {
                    (voter, Ok(reply::Body::Ballot(ballot))) if ballot.granted => {
                        _ = granted.insert(voter)
                    }
                    (_, Ok(reply::Body::Ballot(ballot))) => {
                        let mut state = self.state.lock();
                        let term = ballot.vote.unwrap_or_default().term;
                        state.rival_term = state.rival_term.max(term);
                    }
                    _ => {}
                }
            }
        }
        Some(())
    }

    /// Leads from an empty entry on, whose commit also commits the `inherited` entries.
    fn begin_term(self: &Arc<Self>, state: &mut State, inherited: LogId) -> Result<(), GroupError> {
        let vote = Vote::new_committed(state.metrics.current_term, self.log.replica);
        self.adopt(state, vote)?;
        let metrics = &mut state.metrics;
        let unmatched = metrics.membership_config.nodes().map(|(&id, _)| (id, None));
        metrics.replication = Some(unmatched.collect());
        metrics.heartbeat = Some(Default::default());
        metrics.state = ServerState::Leader;
        state.inherited = Some(inherited);
        let log_id = LogId::new(
            CommittedLeaderId::new(vote.leader_id.term),
            inherited.index + 1,
        );
        let payload = EntryPayload::Blank;
        self.store(state, vec![Entry { log_id, payload }])?;
        Replicator::ensure(self, state);
        Ok(())
    }

    /// Stops taking writes, and asks a successor that has the whole log to campaign.
    pub(super) async fn hand_over(&self, successor: ReplicaId) -> Option<()> {
        let sent = {
            let state = &mut *self.state.lock();
            let node = *state.metrics.membership_config.get_node(&successor)?;
            let peers = &self.network.peers;
            if !state.can_hand_over(self.log.replica, successor) || peers.is_retiring(node) {
                return None;
            }
            let hand_over = wire::HandOver {
                vote: Some(state.metrics.vote.into()),
                successor: successor.0,
                last: state.last.map(Into::into),
            };
            let member = Member {
                replica: successor,
                node,
            };
            let request = request::Body::HandOver(hand_over);
            let sent = peers.send(member, ChannelKind::Control, request).ok()?;
            state.has_handed_over = true;
            sent
        };
        self.signals.bell.ring_now();
        sent.await.ok().map(drop)
    }

    pub fn has_handed_over(&self) -> bool {
        self.state.lock().has_handed_over
    }

    /// Campaigns if this replica is the successor and has the leader's whole log. Hands back what takes an instance.
    pub fn take_over(
        self: &Arc<Self>,
        request: TransferLeaderRequest<Types>,
    ) -> Result<Ready<bool>, TransferLeaderRequest<Types>> {
        let is_level = {
            let state = self.state.lock();
            if *request.from_leader() < state.metrics.vote {
                // The election that the request asks for has begun.
                return Ok(ready(true));
            }
            *request.from_leader() == state.metrics.vote
                && request.last_log_id().copied() == state.last
        };
        // Any other replica only has a lease to end, and a hibernating one keeps none.
        // A successor that has seen the leader's claim go is campaigning already.
        let is_successor = *request.to_node_id() == self.log.replica;
        match !is_successor
            || is_level
                && self
                    .send_on(Errand::TakeOver(*request.from_leader()))
                    .is_some()
        {
            true => Ok(ready(true)),
            false => Err(request),
        }
    }
}

impl State {
    pub(super) fn can_campaign(&self, own: ReplicaId) -> bool {
        let metrics = &self.metrics;
        self.is_settled()
            && metrics.state != ServerState::Leader
            && metrics.membership_config.voter_ids().any(|it| it == own)
    }

    pub(super) fn can_hand_over(&self, own: ReplicaId, successor: ReplicaId) -> bool {
        self.leads(own) && self.can_yield() && self.matched(successor) == self.last
    }

    /// Whether this replica leads a term that its log ends in, even if it has yet to commit anything in that term.
    pub(super) fn feeds_followers(&self) -> bool {
        self.is_steady() && self.metrics.state == ServerState::Leader
    }
}
