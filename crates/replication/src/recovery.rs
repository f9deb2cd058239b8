//! Restarts a Raft group that has lost its majority for good, from the best copy left.
//!
//! If every majority of its voters includes a survivor, the best of those has all that was committed, and the group goes
//! on unasked. Otherwise only an operator can ask for it.

mod salvage;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use millrace_store::{EntryId, Frame, ReplicaId, StoreError, Vote};

pub use self::salvage::Salvage;
use crate::outcome::READ_TIMEOUT;
use crate::peers::{self, ChannelKind};
use crate::repair::ANSWER_TIMEOUT;
use crate::replica::Replica;
use crate::wire::entry_head::Kind;
use crate::wire::{self, LogReport, Revival, reply, request};
use crate::{Answer, GroupError, GroupId, GroupPlan, Member, Replication};

/// How far the term jumps, to be above any that the lost majority reached unseen.
const TERM_JUMP: u64 = 10_000;

/// The term in which a Raft group starts again, from a copy that has reached `term`. An empty copy has reached none,
/// and yet the lost ones began at the plan's base term.
fn term_of_revival(term: u64, plan: &GroupPlan) -> u64 {
    term.max(plan.base_term) + TERM_JUMP
}

/// What the copy that a Raft group goes on from may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// One entry, which others follow.
    Entry,
    /// Whatever was committed after this time, in milliseconds since 1970, or at any time.
    Tail(Option<i64>),
}

/// What a revived state machine applies before anything new.
pub enum Resumption<'a> {
    /// This command, whether or not anything is lost.
    Always(Bytes),
    /// The command that this makes, if anything may be lost.
    AfterLoss(&'a (dyn Fn(Loss) -> Option<Bytes> + Sync)),
}

/// What the surviving replicas of one Raft group have.
struct Survivors(Vec<(Member, LogReport)>);

impl Survivors {
    fn best(&self) -> Option<&(Member, LogReport)> {
        let rank = |it: &LogReport| it.last.map(|last| (last.term, last.index));
        let ranked = self.0.iter();
        ranked.max_by_key(|(member, log_report)| (rank(log_report), member.replica))
    }

    /// For each set of voters in the best log: its size, and the voters that can no longer vouch for anything.
    fn missing(&self) -> Vec<(usize, Vec<u64>)> {
        let counts = |voter: u64| {
            let mut all = self.0.iter();
            all.any(|(member, log_report)| member.replica.0 == voter && !log_report.has_regressed)
        };
        let membership = self.best().and_then(|(_, it)| it.membership.as_ref());
        let sets = membership.iter().flat_map(|it| &it.voters);
        let missing = |set: &wire::Voters| {
            let missing = set.replicas.iter().copied().filter(|&it| !counts(it));
            (set.replicas.len(), missing.collect())
        };
        sets.map(missing).collect()
    }

    fn have_majority(&self) -> bool {
        let sets = self.missing();
        !sets.is_empty() && sets.iter().all(|(all, missing)| missing.len() * 2 < *all)
    }

    /// Whether the missing voters could commit nothing, and elect nobody, without a survivor.
    fn have_every_commit(&self) -> bool {
        let sets = self.missing();
        !sets.is_empty() && sets.iter().all(|(all, missing)| missing.len() * 2 <= *all)
    }

    fn next_term(&self, plan: &GroupPlan) -> u64 {
        let last = self.0.iter().map(|(_, it)| it.term).max();
        term_of_revival(last.unwrap_or(0), plan)
    }
}

/// Restarts Raft groups that cannot elect a leader by themselves.
#[derive(Clone, Copy)]
pub struct GroupRecovery<'a>(pub &'a Arc<Replication>);

impl GroupRecovery<'_> {
    /// Makes the best of `survivors` the Raft group's only voter, unless they hold a majority. Returns whether it did.
    ///
    /// Every other replica must be gone for good. `rewinds` says that every survivor's release can be asked to rewind.
    pub async fn revive(
        &self,
        plan: &GroupPlan,
        members: &[Member],
        resumption: Resumption<'_>,
        rewinds: bool,
    ) -> Result<bool, GroupError> {
        if self.0.is_led(plan.id).await {
            return Ok(false);
        }
        let mut survivors = self.survey(members, false).await?;
        if survivors.have_majority() {
            return Ok(false);
        }
        let command = match resumption {
            Resumption::Always(command) => Some(command),
            Resumption::AfterLoss(_) if survivors.have_every_commit() => None,
            Resumption::AfterLoss(resume) => {
                survivors = self.survey(members, rewinds).await?;
                let times = survivors.0.iter().map(|(_, it)| it.complete_at_ms);
                resume(Loss::Tail(times.max().flatten()))
            }
        };
        let &(best, _) = survivors.best().ok_or(GroupError::Unavailable)?;
        let revival = Revival {
            term: survivors.next_term(plan),
            command,
        };
        match self.0.replicas.replica(best.replica) {
            Some(replica) => self.restart_alone(replica, revival).await?,
            None => {
                let peers = &self.0.peers;
                let request = request::Body::Revival(revival);
                let reply = peers.send(best, ChannelKind::Calls, request)?;
                peers::answer(reply, peers.settings.write_timeout).await?
            }
        };
        Ok(true)
    }

    /// Makes this node's replica the Raft group's only voter, if the `lost` voters have left it without a majority and
    /// it is the best of `members`, which have every commit between them. Returns whether it did.
    pub async fn outlive(
        &self,
        members: &[Member],
        lost: &[Member],
        command: Option<Bytes>,
    ) -> Result<bool, GroupError> {
        let survivors = self.survey(members, false).await?;
        let is_lost = |voter: &u64| lost.iter().any(|it| it.replica.0 == *voter);
        let sets = survivors.missing();
        let is_due = !survivors.have_majority()
            && survivors.have_every_commit()
            && sets.iter().all(|(_, missing)| missing.iter().all(is_lost));
        let best = survivors.best();
        let own = best.and_then(|(member, _)| self.0.replicas.replica(member.replica));
        let Some(replica) = own.filter(|_| is_due) else {
            return Ok(false);
        };
        let term = survivors.next_term(&replica.plan.lock());
        self.restart_alone(replica, Revival { term, command })
            .await?;
        Ok(true)
    }

    async fn survey(&self, members: &[Member], rewinds: bool) -> Result<Survivors, GroupError> {
        let each = members.iter().map(|&member| async move {
            let log_report = self.log_report(member, rewinds).await;
            log_report.map(|log_report| (member, log_report))
        });
        try_join_all(each).await.map(Survivors)
    }

    async fn log_report(&self, member: Member, rewinds: bool) -> Result<LogReport, GroupError> {
        let inquiry = match (self.0.replicas.replica(member.replica), rewinds) {
            (Some(replica), true) => return replica.rewind().await,
            (Some(replica), false) => return replica.log_report(),
            (None, true) => request::Body::Rewind(true),
            (None, false) => request::Body::Inquire(true),
        };
        match self.0.peers.inquire(member, inquiry, READ_TIMEOUT).await {
            Some(reply::Body::LogReport(log_report)) => Ok(log_report),
            _ => Err(GroupError::Unavailable),
        }
    }

    /// The restart goes on if the result is dropped, which would otherwise leave the replica stopped.
    pub(crate) fn restart_alone(
        &self,
        replica: Arc<Replica>,
        revival: Revival,
    ) -> impl Future<Output = Result<Answer, GroupError>> + use<> {
        let replication = self.0.clone();
        let task = self.0.replicas.tasks.spawn(async move {
            let recovery = GroupRecovery(&replication);
            recovery.rewrite_and_restart(replica, revival).await
        });
        async { task.await.unwrap_or(Err(GroupError::Unknown)) }
    }

    /// Has a stopped replica win a term by its own vote, and returns the membership in which that is enough.
    fn begin_term_alone(&self, id: ReplicaId, term: u64) -> Result<wire::Membership, StoreError> {
        let vote = Vote {
            term,
            candidate: id.0,
            won: true,
        };
        self.0.peers.store.append(Frame::vote(id, vote))?;
        let replicas = vec![id.0];
        Ok(wire::Membership {
            voters: vec![wire::Voters { replicas }],
            nodes: [(id.0, self.0.peers.node.0)].into(),
        })
    }

    async fn rewrite_and_restart(
        &self,
        replica: Arc<Replica>,
        Revival { term, command }: Revival,
    ) -> Result<Answer, GroupError> {
        let store = &self.0.peers.store;
        let id = replica.id;
        let _alone = self.0.reviving.lock().await;
        if replica.stopped.is_cancelled()
            || store.log(id).vote.is_some_and(|vote| vote.term >= term)
        {
            return Err(GroupError::Unavailable);
        }
        replica.stop().await;
        let restart = async {
            let alone = self.begin_term_alone(id, term)?;
            let next = store.log(id).last.map_or(0, |last| last.index + 1);
            // The membership comes last, so that a crash cannot leave it without the command.
            let command = command.map(Kind::Command);
            let kinds = command.into_iter().chain([Kind::Membership(alone)]);
            for (index, kind) in (next..).zip(kinds) {
                let entry = EntryId { term, index };
                store.append(Frame::entry(id, entry, kind.into_head(), Bytes::new()))?;
            }
            store.sync().await?;
            self.forget_regression(id);
            let (plan, machine) = (replica.plan.lock().clone(), replica.machine.clone());
            self.0.replicas.open(plan, id, machine).await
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

    /// Has the only replica of a Raft group put `command` in the place of each damaged entry that it waits for. Returns
    /// whether it was waiting.
    pub async fn fill(&self, only: Member, command: Bytes) -> bool {
        let fill = request::Body::Fill(command);
        let reply = match self.0.replicas.repair(only.replica) {
            Some(repair) => repair.lend(fill).await.ok(),
            None => self.0.peers.inquire(only, fill, ANSWER_TIMEOUT).await,
        };
        matches!(reply, Some(reply::Body::Answer(_)))
    }

    /// This node's replicas that must be replaced, because their logs have regressed.
    pub fn regressions(&self) -> Vec<(GroupId, ReplicaId)> {
        self.0.peers.regressions.all()
    }

    /// Takes a replica off [`regressions`](Self::regressions), once its plan no longer has it or has restarted from it.
    pub fn forget_regression(&self, id: ReplicaId) {
        self.0.peers.regressions.remove(&self.0.peers.store, id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revival_passes_the_base_term_even_from_an_empty_copy() {
        let plan = GroupPlan {
            base_term: 100_000,
            ..GroupPlan::default()
        };
        assert_eq!(term_of_revival(0, &plan), 110_000);
        assert_eq!(term_of_revival(100_007, &plan), 110_007);
    }
}
