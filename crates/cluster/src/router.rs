//! The one way to call a Raft group's leader: wait out elections, retry what may be retried, and say what is in doubt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_error::Error;
use millrace_pacing::Backoff;
use millrace_replication::{CallError, GroupError, GroupPlan, Leader, Replication};
use parking_lot::Mutex;

use crate::new_groups::NewGroups;
use crate::presence::Presence;

/// How long a request waits for an election, and for a node that has just started to find its peers.
pub const LEADER_WAIT: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::millis(10, 25);
/// How long a new partition may take to be led, after the one before it.
const FIRST_ELECTION: Duration = Duration::from_secs(8);
/// How long new partitions' followers are given to show that they are in sync.
const FIRST_SYNC: Duration = Duration::from_secs(2);

/// Which failed attempts of a call are repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeat {
    /// None: a later write of the caller's would overtake the repeat.
    Never,
    /// Attempts that reached no leader, and so stored nothing.
    IfUnled,
    /// Also attempts whose outcome is unknown, because the command does no harm if it is applied twice.
    IfUnknown,
    /// All, and none leaves a doubt: the call is a read, or the caller does not act on a failure.
    Always,
}

/// When a call stops being repeated.
#[derive(Clone, Copy, Debug)]
pub enum Deadline {
    /// A few seconds, enough for an election, after this instant or else after the first failure.
    Election(Option<Instant>),
    /// When this node no longer leads the Raft group.
    Deposed,
    /// Only when the caller drops the call.
    Never,
}

/// Finds and calls the leaders of Raft groups.
pub struct LeaderRouter {
    pub(crate) replication: Arc<Replication>,
    pub(crate) presence: Mutex<Presence>,
    pub(crate) new_groups: Mutex<NewGroups>,
}

impl LeaderRouter {
    /// Makes attempts until one is answered, or `repeat` or `deadline` says to stop.
    ///
    /// Each attempt is told whether an earlier one has an unknown outcome. After such an attempt no error may say that
    /// nothing was stored, so every error becomes `ErrorKind::NotConfirmed`:
    ///
    /// 1. The leader appends a commit, and loses its majority before it can answer.
    /// 2. The next leader has the entry, and applies it.
    /// 3. The repeat is refused, and a caller who is told of that refusal would process the records again.
    pub async fn call<T, E: CallError, F: Future<Output = Result<T, E>>>(
        &self,
        plan: &GroupPlan,
        repeat: Repeat,
        deadline: Deadline,
        mut attempt: impl FnMut(bool) -> F,
    ) -> Result<T, Error> {
        let mut attempts = Attempts::new(repeat);
        let mut backoff = RETRY;
        let mut first_failure = None;
        let failure = loop {
            let error = match attempt(attempts.is_in_doubt).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let cause = error.group_error();
            let failure = || match cause {
                Some(GroupError::Overloaded | GroupError::Full) | None => error.into(),
                Some(_) => Error::unavailable(self.why_unled(plan)),
            };
            if !attempts.may_repeat(cause) {
                break failure();
            }
            let since = match deadline {
                Deadline::Election(since) => {
                    since.or(Some(*first_failure.get_or_insert_with(Instant::now)))
                }
                Deadline::Deposed if !self.leads(plan) => break failure(),
                Deadline::Deposed | Deadline::Never => None,
            };
            if since.is_some_and(|since| since.elapsed() > LEADER_WAIT) {
                break failure();
            }
            backoff.wait().await;
            if let Some(since) = since
                && let Err(unled) = self.leader(plan, since).await
            {
                break unled;
            }
        };
        Err(attempts.conclude(failure))
    }

    /// Whether this node leads a Raft group, as far as it has heard. Only a ReadIndex proves that.
    pub fn leads(&self, plan: &GroupPlan) -> bool {
        self.leadership(plan).is_some()
    }

    /// This node's leadership of a Raft group, if it has that.
    pub fn leadership(&self, plan: &GroupPlan) -> Option<Leader> {
        let leader = self.replication.leader(plan.id);
        leader.filter(|it| it.member.node == self.replication.node())
    }

    /// A Raft group's leader. A caller who has been waiting `since` then is given a few seconds in all for an election,
    /// unless none can succeed. The error says why there is no leader.
    pub async fn leader(&self, plan: &GroupPlan, since: Instant) -> Result<Leader, Error> {
        if let Some(leader) = self.replication.leader(plan.id) {
            return Ok(leader);
        }
        let since = match self.missing_majority(plan) {
            Some(_) => {
                let awake_for = self.presence.lock().awake_for(boot_time::Instant::now());
                Instant::now() - awake_for.min(LEADER_WAIT)
            }
            None => since,
        };
        let deadline = since + LEADER_WAIT;
        let led = self.replication.await_leader(plan.id, deadline, |_| true);
        led.await
            .ok_or_else(|| Error::unavailable(self.why_unled(plan)))
    }

    /// Why a Raft group's leader cannot be reached, and what to do.
    pub fn why_unled(&self, plan: &GroupPlan) -> String {
        let node = self.replication.node();
        let failure = self.replication.replicas().failure(plan.id);
        let failure = failure.map(|why| {
            format!("it has no leader, and its replica on node {node} has stopped: {why}")
        });
        let leader = self.replication.leader(plan.id);
        let refilling = leader.filter(|it| !it.is_prompt && !plan.lost().is_empty());
        let refilling = refilling.map(|_| {
            "a lost replica is being refilled, and writes wait for that; see `millrace cluster status`".into()
        });
        self.missing_majority(plan)
            .or(failure)
            .or(refilling)
            .or_else(|| Some(format!("it has no leader, because {}", why_stranded(plan)?)))
            .or_else(|| self.replication.clock().why_unstamped())
            .unwrap_or_else(|| "it has no leader at the moment; try again".into())
    }

    /// Says so, if most of a Raft group's voters are down.
    pub(crate) fn missing_majority(&self, plan: &GroupPlan) -> Option<String> {
        (!self.replication.has_majority(plan)).then(|| {
            let voters = plan.members[..plan.voters].iter().map(|member| member.node);
            let mut down = Vec::from_iter(voters.filter(|&node| !self.replication.is_up(node)));
            down.sort_unstable();
            let down: Vec<_> = down.iter().map(|node| format!("node {node}")).collect();
            format!(
                "no majority of its replicas is up, with {} down; see `millrace cluster status`",
                down.join(" and ")
            )
        })
    }

    /// Waits out the first elections of those Raft groups that this node has only just been asked about.
    pub async fn await_first_leaders(&self, plans: &[&GroupPlan]) {
        let end = plans.iter().map(|plan| plan.id.0 + 1).max().unwrap_or(0);
        let new = self.new_groups.lock().see(end, Instant::now(), LEADER_WAIT);
        for (ids, deadline) in new {
            for plan in plans {
                if ids.contains(&plan.id.0) && self.replication.has_majority(plan) {
                    self.replication
                        .await_leader(plan.id, deadline, |_| true)
                        .await;
                }
            }
        }
    }

    pub(crate) async fn await_leaders(&self, partitions: &[GroupPlan]) {
        let replication = &self.replication;
        let has_majority = |plan: &&GroupPlan| self.replication.has_majority(plan);
        for plan in partitions.iter().filter(has_majority) {
            let deadline = Instant::now() + FIRST_ELECTION;
            let led = replication.await_leader(plan.id, deadline, |_| true);
            if led.await.is_none() {
                return;
            }
        }
        let deadline = Instant::now() + FIRST_SYNC;
        for plan in partitions.iter().filter(has_majority) {
            let live = || plan.members.iter().filter(|it| replication.is_up(it.node));
            let is_synced = |leader: &Leader| leader.in_sync.len() >= live().count();
            replication.await_leader(plan.id, deadline, is_synced).await;
        }
    }
}

/// What the failed attempts of one call add up to.
struct Attempts {
    repeat: Repeat,
    is_in_doubt: bool,
    /// The last attempt is itself the one in doubt.
    ends_in_doubt: bool,
}

impl Attempts {
    fn new(repeat: Repeat) -> Self {
        Self {
            repeat,
            is_in_doubt: false,
            ends_in_doubt: false,
        }
    }

    /// Notes a failure, whose `cause` is missing if the state machine has refused the call.
    fn may_repeat(&mut self, cause: Option<GroupError>) -> bool {
        let is_unknown = cause == Some(GroupError::Unknown) && self.repeat != Repeat::Always;
        self.is_in_doubt |= is_unknown;
        self.ends_in_doubt = is_unknown && self.repeat != Repeat::IfUnknown;
        match (self.repeat, cause) {
            (Repeat::Never, _) | (_, None) => false,
            (Repeat::Always, _) | (_, Some(GroupError::Unavailable)) => true,
            (repeat, _) => is_unknown && repeat == Repeat::IfUnknown,
        }
    }

    fn conclude(self, failure: Error) -> Error {
        match (self.ends_in_doubt, self.is_in_doubt) {
            (true, _) => GroupError::Unknown.into(),
            (false, true) => Error::unconfirmed(&failure.message),
            (false, false) => failure,
        }
    }
}

/// Says so, if a Raft group's only replica has been lost.
pub fn why_stranded(plan: &GroupPlan) -> Option<String> {
    let lost = plan.lost().first().filter(|_| plan.is_stranded())?;
    let node = lost.member.node;
    Some(format!(
        "its only replica was in an earlier data folder of node {node}; start that node with that folder, and it salvages the replica. If the folder is gone for good, run `millrace cluster recover`"
    ))
}

#[cfg(test)]
mod tests {
    use GroupError::{Overloaded, Unavailable, Unknown};

    use super::*;

    #[test]
    fn an_error_says_that_nothing_was_stored_only_if_no_attempt_is_in_doubt() {
        // Every failure but the last is to be repeated. `None` is the state machine's refusal.
        for (repeat, failures, is_unknown) in [
            (Repeat::Never, &[Some(Unavailable)][..], false),
            (Repeat::Never, &[Some(Unknown)], true),
            (Repeat::IfUnled, &[Some(Unavailable), None], false),
            (Repeat::IfUnled, &[Some(Unavailable), Some(Unknown)], true),
            (Repeat::IfUnknown, &[Some(Overloaded)], false),
            (Repeat::IfUnknown, &[Some(Unknown), Some(Overloaded)], true),
            (Repeat::IfUnknown, &[Some(Unknown), None], true),
            (
                Repeat::Always,
                &[Some(Unknown), Some(Overloaded), None],
                false,
            ),
        ] {
            let mut attempts = Attempts::new(repeat);
            let repeated = failures.iter().take_while(|&&it| attempts.may_repeat(it));
            assert_eq!(repeated.count(), failures.len() - 1, "{failures:?}");
            let error = attempts.conclude(Overloaded.into());
            assert_eq!(error.outcome_unknown(), is_unknown, "{failures:?}");
        }
    }
}
