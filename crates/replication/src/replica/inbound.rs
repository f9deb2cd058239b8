//! How a replica answers the other replicas of its Raft group.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use millrace_record::NodeId;
use millrace_store::{DiskSpace, ReplicaId};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest,
};
use tokio::task::unconstrained;

use super::{Purpose, Replica, Steady};
use crate::raft::{LogId, Raft, Types, Vote, pack_snapshot, term_ends, unpack_snapshot};
use crate::wire;
use crate::wire::reply::Body;
use crate::{GroupError, Member, Source};

type Replied = Result<Body, GroupError>;

impl Replica {
    /// Queues an append, and resolves once it is fsynced. A refusal makes the leader start this one stream again.
    pub fn append(self: Arc<Self>, append: wire::Append) -> BoxFuture<'static, Replied> {
        let mut reply = async move {
            let permit = self.appends.clone().try_acquire_owned();
            let _permit = permit.map_err(|_| GroupError::Overloaded)?;
            if !append.entries.is_empty() {
                self.check_backlog()?;
            }
            let needs_space = |entry: &wire::Entry| self.machine.needs_free_space(&entry.payload);
            if append.entries.iter().any(needs_space) && !self.takes_records() {
                return Err(GroupError::Full);
            }
            let request = AppendEntriesRequest::<Types>::try_from(append)
                .map_err(|_| GroupError::Unavailable)?;
            let previous = request.prev_log_id;
            let last = request.entries.last().map(|entry| entry.log_id);
            let matched = |last: Option<_>| {
                Body::Matched(wire::Matched {
                    last: last.map(wire::EntryId::from),
                    is_unread: !self.machine.has_readers(),
                    synced: self.peers.store.disk().synced(),
                })
            };
            let awake = |raft: Arc<Raft>, request| async move {
                let response = raft.append_entries(request).await;
                response.map_err(|_| GroupError::Unavailable)
            };
            let engine = &self.engine;
            let appending = engine.call_either(Purpose::Routine, request, awake, Steady::append);
            Ok(match appending.await?? {
                AppendEntriesResponse::Success => matched(last.or(previous)),
                AppendEntriesResponse::PartialSuccess(last) => matched(last),
                AppendEntriesResponse::Conflict => {
                    Body::Conflict(previous.ok_or(GroupError::Unknown)?.into())
                }
                AppendEntriesResponse::HigherVote(vote) => Body::Vote(vote.into()),
            })
        }
        .boxed();
        // The first poll puts the append in the core's queue.
        let refused = unconstrained(&mut reply).now_or_never();
        refused.map_or(reply, |refused| ready(refused).boxed())
    }

    /// A full follower takes records only where its leader has stopped taking any, and needs this follower for those
    /// under way. Otherwise those records would never commit, nor would a trim behind them.
    fn takes_records(&self) -> bool {
        match self.peers.store.disk().space() {
            DiskSpace::Ok => true,
            DiskSpace::Low => self.peers.leaders.claim(self.group).is_none_or(|claim| {
                claim.in_sync.is_empty()
                    || !claim.has_space
                        && (claim.in_sync.contains(&self.peers.node) || !claim.is_prompt)
            }),
            DiskSpace::Critical => false,
        }
    }

    /// Says whether this replica would vote for the candidate. It would not while a live node leads.
    pub async fn pre_vote(&self, from: NodeId, candidacy: wire::Candidacy) -> Replied {
        let claim = self.peers.leaders.claim(self.group);
        let claim = claim.filter(|claim| claim.member.node != from);
        if claim.as_ref().map(|claim| claim.member.replica) == Some(self.id) {
            // Either the candidate learns of this leader, or this leader of a higher term.
            let heartbeat = self.call(|raft| async move { raft.trigger().heartbeat().await });
            _ = heartbeat.await;
        }
        let metrics = self.engine.metrics();
        metrics.running_state.map_err(|_| GroupError::Unavailable)?;
        let vote = metrics.vote;
        let term = metrics.current_term;
        let last = self.peers.store.log(self.id).last.map(wire::EntryId::from);
        let rank = |id: Option<wire::EntryId>| id.map(|id| (id.term, id.index));
        if claim.is_none() && rank(candidacy.last) < rank(last) {
            // This replica would leave the election to that candidate for a while, and in vain.
            self.engine.hurry();
        }
        let granted = claim.is_none_or(|claim| claim.term < term)
            && candidacy.vote.is_some_and(|vote| vote.term > term)
            && rank(candidacy.last) >= rank(last);
        Ok(Body::Ballot(wire::Ballot {
            vote: Some(vote.into()),
            last,
            granted,
        }))
    }

    pub async fn vote(&self, candidacy: wire::Candidacy) -> Replied {
        let vote = candidacy.vote.filter(|vote| !vote.won);
        let request = VoteRequest {
            vote: vote.ok_or(GroupError::Unavailable)?.into(),
            last_log_id: candidacy.last.map(Into::into),
            // Skips openraft's lease. The candidate has won a pre-vote or been handed the group, and nothing reads by lease.
            leadership_transfer: true,
        };
        let awake = |raft: Arc<Raft>, request| async move {
            let ballot = raft.vote(request).await;
            ballot.map_err(|_| GroupError::Unavailable)
        };
        let engine = &self.engine;
        let ballot = engine.call_either(Purpose::Routine, request, awake, Steady::vote);
        Ok(Body::Ballot(ballot.await??.into()))
    }

    pub async fn take_over(&self, hand_over: wire::HandOver) -> Replied {
        if self.peers.retiring.is_cancelled() {
            return Err(GroupError::Unavailable);
        }
        let vote = hand_over.vote.unwrap_or_default().into();
        let successor = ReplicaId(hand_over.successor);
        let last = hand_over.last;
        let request = TransferLeaderRequest::new(vote, successor, last.map(Into::into));
        let awake = |raft: Arc<Raft>, request| async move {
            matches!(raft.handle_transfer_leader(request).await, Ok(Ok(())))
        };
        let engine = &self.engine;
        let taken = engine.call_either(Purpose::Instance, request, awake, Steady::take_over);
        taken.await?.then_some(()).ok_or(GroupError::Unavailable)?;
        Ok(Body::Answer(wire::Answer::default()))
    }

    /// This replica's state, for a replica that cannot run on its own log.
    pub async fn lend_snapshot(&self) -> Result<wire::Snapshot, GroupError> {
        let lent = self.call(|raft| async move {
            let snapshot = raft.get_snapshot().await.ok().flatten().ok_or(())?;
            // Read after the snapshot, so that the vote is at least as late as anything in the snapshot.
            let vote = raft.with_raft_state(|state| *state.vote_ref()).await;
            vote.map(|vote| pack_snapshot(vote, snapshot)).map_err(drop)
        });
        lent.await
    }

    /// Fetches what a snapshot refers to, then installs it.
    pub async fn install(&self, from: NodeId, mut snapshot: wire::Snapshot) -> Replied {
        let mut committed = std::mem::take(&mut snapshot.term_ends);
        let (leader, snapshot) = unpack_snapshot(snapshot)
            .filter(|(vote, _)| vote.won)
            .ok_or(GroupError::Unavailable)?;
        let own = self.engine.metrics().vote;
        if own > Vote::from(leader) {
            return Ok(Body::Vote(own.into()));
        }
        let replica = ReplicaId(leader.candidate);
        let node = from;
        let peers = self.peers.clone();
        let member = Member { replica, node };
        let source = Source { peers, member };
        let fetching = self.machine.prepare(&snapshot.snapshot, source);
        let fetching = self
            .work
            .track_future(self.stopped.run_until_cancelled(fetching));
        if let Err(cause) = fetching.await.ok_or(GroupError::Unavailable)? {
            // A full disk has been reported once, and the leader tries twice a second.
            if !self.peers.is_full(self.peers.node) {
                tracing::info!(
                    "replica {} stopped catching up from node {from}, and will go on: {cause}",
                    self.id
                );
            }
            committed.extend(snapshot.meta.last_log_id.map(wire::EntryId::from));
            self.learn_of_commits(leader.into(), committed).await?;
            return Err(GroupError::Unavailable);
        }
        self.prefer_log(leader.into(), snapshot.meta.last_log_id)
            .await?;
        let installed = self.call(move |raft| async move {
            raft.install_full_snapshot(leader.into(), snapshot).await
        });
        let vote = installed.await?.vote;
        let adopted = term_ends::adopt(&self.peers.store, self.id, committed);
        let adopted = self.stopped.run_until_cancelled(adopted);
        self.work.track_future(adopted).await;
        Ok(Body::Vote(vote.into()))
    }

    /// Commits a snapshot's last entry if the log holds it, so that openraft skips the snapshot. Otherwise:
    ///
    /// 1. A follower with a slow disk has entries up to 12, and has not heard that any is committed.
    /// 2. The leader has had no answer, purges its log, and sends a snapshot as of entry 10.
    /// 3. openraft installs it, and sets its cursor into the log back to 10. A debug build panics there, and a release
    ///    build applies neither 11 nor 12 until another entry comes.
    async fn prefer_log(&self, vote: Vote, last: Option<LogId>) -> Result<(), GroupError> {
        let held = self.call(move |raft| async move {
            raft.with_raft_state(move |state| state.log_ids.get(last?.index))
                .await
        });
        match held.await? {
            // The snapshot deletes all of a conflicting log that is not committed, and a heartbeat only its end.
            held @ Some(_) if held != last => Ok(()),
            _ => self.commit_if_held(vote, last).await,
        }
    }

    /// Applies the entries that `committed` vouches for.
    async fn learn_of_commits(
        &self,
        vote: Vote,
        committed: Vec<wire::EntryId>,
    ) -> Result<(), GroupError> {
        let own = self.peers.store.log(self.id).last;
        let last = own.and_then(|own| term_ends::vouched_for(own, committed));
        self.commit_if_held(vote, last).await
    }

    /// Commits the log through `last` if it holds that entry, as if the leader had sent a heartbeat that said so.
    async fn commit_if_held(&self, vote: Vote, last: Option<LogId>) -> Result<(), GroupError> {
        if last > self.engine.metrics().local_committed {
            let heartbeat = AppendEntriesRequest {
                vote,
                prev_log_id: last,
                leader_commit: last,
                entries: Vec::new(),
            };
            self.call(|raft| async move { raft.append_entries(heartbeat).await })
                .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_store::{OsFileSystem, Store};

    use super::*;
    use crate::GroupPlan;
    use crate::peers::Peers;
    use crate::raft::SnapshotMeta;
    use crate::raft::storage_suite::Stateless;

    fn vote(term: u64) -> Option<wire::Vote> {
        Some(Vote::new_committed(term, ReplicaId(2)).into())
    }

    /// A follower with the entries 1 to 4 of a term, none of which it knows to be committed.
    async fn follower(dir: &tempfile::TempDir, term: u64) -> Arc<Replica> {
        let fs = Arc::new(OsFileSystem);
        let store = Store::open(fs, dir.path(), NodeId(1), Default::default()).unwrap();
        let peers = Peers::new(store, Default::default(), Default::default()).unwrap();
        let members = [1, 2].map(|id| Member {
            replica: ReplicaId(id.into()),
            node: NodeId(id),
        });
        let plan = GroupPlan {
            members: members.into(),
            voters: 2,
            ..GroupPlan::default()
        };
        let starting = Replica::start(Arc::new(peers), plan, ReplicaId(1), Arc::new(Stateless));
        let replica = starting.await.unwrap();
        let blank = wire::Entry {
            term,
            ..wire::Entry::default()
        };
        let uncommitted = wire::Append {
            vote: vote(term),
            previous: Some(wire::EntryId::default()),
            committed: None,
            entries: vec![blank; 4],
        };
        let appended = replica.clone().append(uncommitted).await.unwrap();
        assert!(matches!(appended, Body::Matched(_)));
        replica
    }

    async fn install(replica: &Replica, leader_term: u64, last: wire::EntryId) {
        let meta = SnapshotMeta {
            last_log_id: Some(last.into()),
            last_membership: (*replica.engine.metrics().membership_config).clone(),
        };
        let snapshot = wire::Snapshot {
            vote: vote(leader_term),
            applied: Some((&meta).into()),
            ..wire::Snapshot::default()
        };
        let installed = replica.install(NodeId(2), snapshot).await.unwrap();
        assert_eq!(Some(installed), vote(leader_term).map(Body::Vote));
    }

    async fn until_applied(replica: &Replica, index: u64) {
        let applied = replica.call(move |raft| async move {
            let waiting = raft.wait(Some(crate::outcome::READ_TIMEOUT));
            waiting.applied_index(Some(index), "the entries").await
        });
        applied.await.unwrap();
    }

    #[tokio::test]
    async fn a_snapshot_that_the_log_covers_leaves_the_later_entries_to_be_applied() {
        let dir = tempfile::tempdir().unwrap();
        let replica = follower(&dir, 1).await;
        install(&replica, 1, wire::EntryId { term: 1, index: 2 }).await;
        let last = Some(wire::EntryId { term: 1, index: 4 });
        let heartbeat = wire::Append {
            vote: vote(1),
            previous: last,
            committed: last,
            entries: Vec::new(),
        };
        replica.clone().append(heartbeat).await.unwrap();
        until_applied(&replica, 4).await;
    }

    #[tokio::test]
    async fn a_hibernating_follower_takes_overlapping_appends_and_leaves_all_else_to_an_instance() {
        let id = |index| Some(wire::EntryId { term: 1, index });
        let append = |previous: u64, count, committed| wire::Append {
            vote: vote(1),
            previous: id(previous),
            committed: id(committed),
            entries: vec![
                wire::Entry {
                    term: 1,
                    head: Some(wire::EntryHead {
                        kind: Some(wire::entry_head::Kind::Command("command".into())),
                    }),
                    ..wire::Entry::default()
                };
                count
            ],
        };
        let of_later_leader = wire::Append {
            vote: vote(2),
            ..append(1000, 0, 1)
        };
        for (seed, refused) in [(1, append(1000, 1, 1)), (2, of_later_leader)] {
            let dir = tempfile::tempdir().unwrap();
            let replica = follower(&dir, 1).await;
            replica.clone().append(append(4, 0, 1)).await.unwrap();
            assert!(replica.hibernate().await.unwrap());
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut last, mut applied) = (4, 1);
            for _ in 0..100 {
                let (previous, count) = (random.u64(last - 3..=last), random.u64(0..6));
                let committed = random.u64(1..last + 10);
                let request = append(previous, count as usize, committed);
                let reply = replica.clone().append(request).await.unwrap();
                assert!(matches!(reply, Body::Matched(it) if it.last == id(previous + count)));
                last = last.max(previous + count);
                applied = applied.max(committed.min(previous + count));
                replica.await_index(applied).await.unwrap();
                let metrics = replica.engine.metrics();
                let seen = (metrics.last_log_index, metrics.last_applied.map(Into::into));
                assert_eq!(seen, (Some(last), id(applied)));
            }
            let heartbeat = wire::Append {
                vote: refused.vote,
                ..append(1, 0, 1)
            };
            replica.clone().append(heartbeat).await.unwrap();
            assert_eq!(Some(replica.engine.metrics().vote.into()), refused.vote);
            assert!(!replica.engine.is_needed());
            let replying = replica.clone().append(refused);
            assert!(replica.engine.is_needed());
            replica.engine.wake().await.unwrap();
            assert!(matches!(replying.await.unwrap(), Body::Conflict(_)));
        }
    }

    #[tokio::test]
    async fn a_snapshot_replaces_a_conflicting_log_of_a_later_term() {
        let dir = tempfile::tempdir().unwrap();
        let replica = follower(&dir, 3).await;
        install(&replica, 4, wire::EntryId { term: 2, index: 3 }).await;
        until_applied(&replica, 3).await;
    }
}
