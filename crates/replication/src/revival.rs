//! Restarts a Raft group that has lost its majority for good, from the best copy left. Only an operator asks for this.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use millrace_store::{EntryId, Frame, Vote};
use prost::Message;

use crate::peers::{self, LaneKind};
use crate::replica::{READ_TIMEOUT, Replica};
use crate::wire::entry_head::Kind;
use crate::wire::{self, EntryHead, Revival, Standing, reply, request};
use crate::{Answer, GroupError, GroupPlan, Member, Replication};

/// How far the term jumps, to be above any that the lost majority reached unseen.
const TERM_JUMP: u64 = 10_000;

impl Replica {
    pub fn standing(&self) -> Result<Standing, GroupError> {
        let (metrics, log) = (self.engine.metrics(), self.peers.store.log(self.id));
        // Until openraft has reported, the membership would look empty.
        if metrics.running_state.is_err() || metrics.last_log_index.is_none() && log.last.is_some()
        {
            return Err(GroupError::Unavailable);
        }
        Ok(Standing {
            term: metrics.current_term.max(log.vote.map_or(0, |it| it.term)),
            last: log
                .last
                .map(|EntryId { term, index }| wire::EntryId { term, index }),
            membership: Some(metrics.membership_config.membership().into()),
        })
    }
}

impl Replication {
    /// Makes the best of `survivors` the Raft group's only voter, unless they hold a majority. Returns whether it did.
    ///
    /// Every other replica must be gone for good. The state machine applies `command` before anything new.
    pub async fn revive(
        self: &Arc<Self>,
        plan: &GroupPlan,
        survivors: &[Member],
        command: Option<Bytes>,
    ) -> Result<bool, GroupError> {
        if self.is_led(plan.id).await {
            return Ok(false);
        }
        let standings = join_all(survivors.iter().map(|&member| self.standing(member))).await;
        let standings = standings.into_iter().collect::<Result<Vec<_>, _>>()?;
        let ranked = survivors.iter().zip(&standings);
        let (&best, standing) = ranked
            .max_by_key(|(_, standing)| standing.last.map(|last| (last.term, last.index)))
            .ok_or(GroupError::Unavailable)?;
        let has_majority = |voters: &wire::Voters| {
            let left = survivors
                .iter()
                .filter(|it| voters.replicas.contains(&it.replica.0));
            left.count() * 2 > voters.replicas.len()
        };
        let sets = standing
            .membership
            .as_ref()
            .map_or(&[][..], |it| &it.voters);
        if !sets.is_empty() && sets.iter().all(has_majority) {
            return Ok(false);
        }
        let term = standings.iter().map(|it| it.term).max().unwrap_or(0) + TERM_JUMP;
        let revival = Revival { term, command };
        match self.replica(best.replica) {
            Some(replica) => self.restart_alone(replica, revival).await?,
            None => {
                let reply =
                    self.peers
                        .send(best, LaneKind::Calls, request::Body::Revival(revival))?;
                peers::answer(reply, self.peers.settings.write_timeout).await?
            }
        };
        Ok(true)
    }

    async fn standing(&self, member: Member) -> Result<Standing, GroupError> {
        if let Some(replica) = self.replica(member.replica) {
            return replica.standing();
        }
        let inquiry = request::Body::Inquire(true);
        match self.peers.inquire(member, inquiry, READ_TIMEOUT).await {
            Some(reply::Body::Standing(standing)) => Ok(standing),
            _ => Err(GroupError::Unavailable),
        }
    }

    /// It goes on if the result is dropped, which would otherwise leave the replica stopped.
    pub(crate) fn restart_alone(
        self: &Arc<Self>,
        replica: Arc<Replica>,
        revival: Revival,
    ) -> impl Future<Output = Result<Answer, GroupError>> + use<> {
        let replication = self.clone();
        let task = self
            .tasks
            .spawn(async move { replication.rewrite_and_restart(replica, revival).await });
        async { task.await.unwrap_or(Err(GroupError::Unknown)) }
    }

    async fn rewrite_and_restart(
        self: &Arc<Self>,
        replica: Arc<Replica>,
        Revival { term, command }: Revival,
    ) -> Result<Answer, GroupError> {
        let (store, id) = (&self.peers.store, replica.id);
        let _alone = self.reviving.lock().await;
        if replica.stopped.is_cancelled()
            || store.log(id).vote.is_some_and(|vote| vote.term >= term)
        {
            return Err(GroupError::Unavailable);
        }
        replica.stop().await;
        let alone = wire::Membership {
            voters: vec![wire::Voters {
                replicas: vec![id.0],
            }],
            nodes: [(id.0, self.peers.node.0)].into(),
        };
        let restart = async {
            store.append(Frame::vote(
                id,
                Vote {
                    term,
                    candidate: id.0,
                    won: true,
                },
            ))?;
            let next = store.log(id).last.map_or(0, |last| last.index + 1);
            // The membership comes last, so that a crash cannot leave it without the command.
            let kinds = command
                .map(Kind::Command)
                .into_iter()
                .chain([Kind::Membership(alone)]);
            for (index, kind) in (next..).zip(kinds) {
                let head = EntryHead { kind: Some(kind) }.encode_to_vec().into();
                store.append(Frame::entry(
                    id,
                    EntryId { term, index },
                    head,
                    Bytes::new(),
                ))?;
            }
            store.sync().await?;
            let plan = replica.plan.borrow().clone();
            self.open(plan, id, replica.machine.clone()).await
        };
        restart.await.map_err(|error| {
            tracing::error!("replica {id} cannot be restarted: {error}");
            GroupError::Unknown
        })?;
        tracing::warn!(
            "replica {id} has been made the only voter of its Raft group, in term {term}"
        );
        Ok(Answer::default())
    }
}
