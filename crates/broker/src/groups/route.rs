//! Puts commands and questions to a group or a transactional id, and says in words why it refuses.

use std::time::Instant;

use millrace_cluster::{Cluster, ClusterError, Feature};
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{Command, Outcome, Refusal, Reply, command, question};
use millrace_metrics::METRICS;
use millrace_record::NodeId;
use millrace_replication::{GroupError, GroupPlan};

use crate::{Broker, Error, ErrorKind};

/// Why a group did not do something, for a front whose protocol tells refusals apart.
#[derive(Debug)]
pub enum Failure {
    /// Nothing was changed.
    Refused(Refusal),
    /// The request was bad, or the coordinator did not answer.
    Failed(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<ClusterError> for Failure {
    fn from(error: ClusterError) -> Self {
        Self::Failed(error.into())
    }
}

/// The time that a command for a shard carries. It is 0 until every node would make the same of it.
pub fn command_time_ms(cluster: &Cluster) -> i64 {
    match cluster.supports(Feature::Level4) {
        true => cluster.replication().clock().now_ms(),
        false => 0,
    }
}

/// The way to one group or transactional id, through changes of its shard's leader.
pub struct Route<'a> {
    pub broker: &'a Broker,
    pub group: &'a str,
    pub plan: GroupPlan,
}

impl Route<'_> {
    /// The node that leads its shard.
    pub async fn leader(&self) -> Result<NodeId, Error> {
        let leader = self.broker.cluster.leader(&self.plan, Instant::now()).await;
        Ok(leader.map_err(Error::unavailable)?.member.node)
    }

    pub async fn ask(&self, kind: question::Kind) -> Result<Reply, Error> {
        let (shard, mut failing) = (self.broker.shard(&self.plan), None);
        loop {
            match shard.ask(self.group, kind.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(_) => self.await_leader(&mut failing).await?,
            }
        }
    }

    pub async fn propose(&self, kind: command::Kind) -> Result<(), Error> {
        let submitted = self.submit(kind).await;
        submitted
            .map(drop)
            .map_err(|failure| failure.explain(self.group))
    }

    /// Commits a command. A member's is repeated even if its outcome is unknown, because that does no harm.
    ///
    /// A commit counts as refused only if no attempt is in doubt.
    pub async fn submit(&self, kind: command::Kind) -> Result<Outcome, Failure> {
        let side = self.broker.cluster.contact().check_side_for_writes();
        side.map_err(Error::unavailable)?;
        let is_repeatable = match &kind {
            command::Kind::Commit(commit) => {
                commit.sender.is_some() || commit.claim.is_some() || commit.part.is_some()
            }
            other => !matches!(other, command::Kind::Delete(_) | command::Kind::Forget(_)),
        };
        let (is_commit, noun) = match &kind {
            command::Kind::Transact(it) => (
                matches!(it.step, Some(Step::End(_) | Step::Abort(_))),
                "transactional id",
            ),
            other => (matches!(other, command::Kind::Commit(_)), "group"),
        };
        let command = Command {
            time_ms: command_time_ms(&self.broker.cluster),
            ..Command::about(self.group, kind)
        };
        let (shard, mut failing, mut in_doubt) = (self.broker.shard(&self.plan), None, false);
        let failure = loop {
            match shard.propose(&command).await {
                Ok(outcome) => match outcome.refusal() {
                    Refusal::None => {
                        if let Some(evicted) = &outcome.evicted {
                            METRICS.evictions.inc();
                            tracing::warn!(
                                "{noun} {evicted:?}, the longest idle in its full shard of the coordinator, is deleted to make room for {:?}; have programs use the same id at each start",
                                self.group
                            );
                        }
                        return Ok(outcome);
                    }
                    refusal if is_commit && in_doubt => {
                        break Failure::Refused(refusal).explain(self.group);
                    }
                    refusal => return Err(Failure::Refused(refusal)),
                },
                Err(GroupError::Overloaded | GroupError::Full) => {
                    let message = "the coordinator has too much waiting; try again";
                    break Error::new(ErrorKind::Overloaded, message);
                }
                Err(error) => in_doubt |= error == GroupError::Unknown,
            }
            if in_doubt && !is_repeatable {
                break Error::unavailable("see `millrace cluster status`");
            }
            if let Err(unled) = self.await_leader(&mut failing).await {
                break unled;
            }
        };
        if !in_doubt {
            return Err(failure.into());
        }
        let message = format!(
            "no majority confirmed a change to {noun} {:?}, which may have taken effect; {failure}",
            self.group
        );
        Err(Error::new(ErrorKind::NotConfirmed, message).into())
    }

    async fn await_leader(&self, failing: &mut Option<Instant>) -> Result<(), Error> {
        let since = *failing.get_or_insert_with(Instant::now);
        let led = self.broker.cluster.leader_again(&self.plan, since).await;
        let unled = |why| format!("the coordinator is unavailable: {why}");
        led.map(drop).map_err(|why| Error::unavailable(unled(why)))
    }
}

impl Failure {
    /// The same in words.
    pub fn explain(self, group: &str) -> Error {
        let refusal = match self {
            Self::Refused(refusal) => refusal,
            Self::Failed(error) => return error,
        };
        let about_id =
            |kind, cause| Error::new(kind, format!("transactional id {group:?} {cause}"));
        let (kind, cause) = match refusal {
            Refusal::NoTransactionalId => {
                return about_id(
                    ErrorKind::TransactionNotFound,
                    "is unknown, or was removed for being unused; start a new producer",
                );
            }
            Refusal::TooManyTransactionalIds => {
                return about_id(
                    ErrorKind::InvalidRequest,
                    "cannot be created, because its shard of the coordinator has as many ids as it may, all with open transactions; end some first",
                );
            }
            Refusal::Fenced => {
                return about_id(
                    ErrorKind::ProducerFenced,
                    "has a later producer or epoch; stop this one, and give each process an id of its own",
                );
            }
            Refusal::Ended => {
                return about_id(
                    ErrorKind::TransactionAborted,
                    "has ended that transaction, at its timeout or on request; abort it, and go on with the next",
                );
            }
            Refusal::Committed => {
                return about_id(
                    ErrorKind::TransactionState,
                    "has committed that transaction, which cannot be undone",
                );
            }
            Refusal::Ending => {
                return about_id(
                    ErrorKind::Unavailable,
                    "is still ending its last transaction; see `millrace transaction describe`",
                );
            }
            Refusal::NotEnlisted => {
                return about_id(
                    ErrorKind::TransactionState,
                    "has no open transaction with that partition or group; add it first",
                );
            }
            Refusal::TransactionTooWide => {
                return about_id(
                    ErrorKind::InvalidRequest,
                    "has as many partitions or groups in its transaction as it may; commit sooner",
                );
            }
            Refusal::None => (
                ErrorKind::NotConfirmed,
                "gave an answer that this release does not know",
            ),
            Refusal::OtherProtocol => (
                ErrorKind::InvalidRequest,
                "has members that use another protocol; stop them first, or use another group",
            ),
            Refusal::WrongEpoch | Refusal::WrongGeneration => (
                ErrorKind::MemberFenced,
                "has moved on from this member's epoch; join again",
            ),
            Refusal::Rebalancing => (ErrorKind::Unavailable, "is rebalancing; try again"),
            Refusal::InstanceTaken => (
                ErrorKind::MemberFenced,
                "has another member with this instance id; give each process its own",
            ),
            Refusal::Subscribed => (
                ErrorKind::GroupNotEmpty,
                "has members that read the topic; stop them first",
            ),
            Refusal::NoGroup => (
                ErrorKind::GroupNotFound,
                "does not exist; see `millrace group list`",
            ),
            Refusal::HasMembers => (
                ErrorKind::GroupNotEmpty,
                "has members; stop its consumers first",
            ),
            Refusal::NoMember => (
                ErrorKind::MemberFenced,
                "no longer has this member, which left, or was silent or held on for too long; join as a new member",
            ),
            Refusal::Superseded => (
                ErrorKind::MemberFenced,
                "has a later stream of this member; use that, or a member id of your own",
            ),
            Refusal::NotOwner => (
                ErrorKind::NotOwner,
                "has taken a partition from this member; commit only those that it still owns",
            ),
            Refusal::SkipsAborted => (
                ErrorKind::NotOwner,
                "has revoked the partition, because a transaction with its earlier records was aborted and this offset would skip them; abort, release it, and they come again",
            ),
            Refusal::SkipsPending => (
                ErrorKind::Unavailable,
                "has an earlier offset of the partition in another transaction, whose records this one would skip if that is aborted; end it first",
            ),
            Refusal::TopicDeleted => (
                ErrorKind::TopicNotFound,
                "knows a later topic of that name; the one that was meant has been deleted",
            ),
            Refusal::TooManyGroups => (
                ErrorKind::InvalidRequest,
                "cannot be created, because its shard of the coordinator has as many groups as it may, and none is idle; stop the consumers of groups that are no longer needed",
            ),
            Refusal::TooManyMembers => (
                ErrorKind::InvalidRequest,
                "has as many members as it may; run fewer consumers",
            ),
        };
        Error::new(kind, format!("group {group:?} {cause}"))
    }
}
