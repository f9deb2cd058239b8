//! Puts commands and questions to the coordinator's shards, through changes of their leaders.

use std::future::ready;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::try_join_all;
use millrace_cluster::Freshness::Local;
use millrace_cluster::{
    Cluster, Deadline, Feature, LeaderRouter, MetadataClient, Repeat, Resolved,
};
use millrace_coordinator::Shard;
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{
    self, Call, Claim, Command, Description, Outcome, Refusal, Reply, Until, command, question,
};
use millrace_error::{Error, ErrorKind};
use millrace_metrics::METRICS;
use millrace_record::NodeId;
use millrace_replication::{GroupError, GroupPlan, Replication};

use crate::{Failure, check_label};

/// How long one question waits. The wait must leave time for another question within the shortest session timeout.
const CALL_WAIT_MS: u32 = 300;

/// The way to the coordinator's shards.
#[allow(missing_docs, reason = "the types say it")]
pub struct Shards {
    pub metadata: Arc<MetadataClient>,
    router: Arc<LeaderRouter>,
    replication: Arc<Replication>,
}

impl Shards {
    /// The shards of a node's cluster.
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            metadata: cluster.metadata.clone(),
            router: cluster.router.clone(),
            replication: cluster.replication.clone(),
        }
    }

    /// The way to one group, whose name is checked.
    pub async fn route<'a>(&'a self, group: &'a str) -> Result<Route<'a>, Error> {
        check_label("group's name", group)?;
        let plan = self.metadata.catalog(Local).await?.shard_of(group);
        Ok(self.route_in(plan, group))
    }

    /// The way to a key in a given shard.
    pub fn route_in<'a>(&'a self, plan: GroupPlan, group: &'a str) -> Route<'a> {
        Route {
            shards: self,
            group,
            plan,
        }
    }

    /// A shard, for a single attempt at a call.
    pub fn shard(&self, plan: &GroupPlan) -> Shard {
        Shard::new(self.replication.clone(), plan.id)
    }

    /// The node that leads a key's shard. Even an invalid group name has a shard, which then refuses the name.
    pub async fn coordinator(&self, key: &str) -> Result<NodeId, Error> {
        let plan = self.metadata.catalog(Local).await?.shard_of(key);
        let leader = self.router.leader(&plan, Instant::now()).await?;
        Ok(leader.member.node)
    }

    /// The coordinator's record of a group, without any deleted topics that the coordinator has yet to hear of.
    pub async fn group(&self, group: &str) -> Result<Option<Description>, Error> {
        let route = self.route(group).await?;
        let describe = wire::Describe {};
        let mut found = route.ask(question::Kind::Describe(describe)).await?.groups;
        let catalog = self.metadata.catalog(Local).await?;
        let is_deleted =
            |it: &wire::Topic| matches!(catalog.resolve(&it.name, it.serial), Resolved::Deleted);
        let mut group = found.pop();
        if let Some(group) = &mut group {
            group.topics.retain(|it| !is_deleted(it));
        }
        Ok(group)
    }

    /// Returns up to `listing.limit` items that pass `is_seen`, in order of name. `question` asks a shard for so many.
    pub async fn list<T, I: IntoIterator<Item = (String, T)>>(
        &self,
        listing: Listing<'_>,
        question: impl Fn(u32) -> question::Kind,
        items: impl Fn(Reply) -> I,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, T)>, Error> {
        let mut shards = Vec::new();
        let since = Instant::now();
        let limit = listing.limit;
        for plan in self.metadata.catalog(Local).await?.shards() {
            // A shard without a leader fails the call, or no node would list what that shard has.
            let leader = self.router.leader(&plan, since).await?;
            if !listing.is_only_led_here || leader.member.node == self.replication.node() {
                shards.push(plan);
            }
        }
        // Names are hashed to shards, so a little more than an even share from each nearly always fills the page.
        let share = limit.min(limit / shards.len().max(1) * 5 / 4 + 8);
        let question = question(share as u32);
        let mut seen = Vec::new();
        let mut after = Some(listing.after.to_owned());
        while let Some(start) = after.filter(|_| seen.len() < limit) {
            let routes = Vec::from_iter(shards.iter().map(|it| self.route_in(it.clone(), &start)));
            let replies = try_join_all(routes.iter().map(|it| it.ask(question.clone()))).await?;
            let shares = Vec::from_iter(replies.into_iter().map(|it| Vec::from_iter(items(it))));
            // A shard that has given its whole share may have more names before the later ones of other shards.
            let lasts = shares.iter().filter_map(|it| it.get(share - 1));
            after = lasts.map(|(name, _)| name).min().cloned();
            let mut found = Vec::from_iter(shares.into_iter().flatten());
            found.retain(|(name, _)| after.as_ref().is_none_or(|last| name <= last));
            found.sort_by(|a, b| a.0.cmp(&b.0));
            seen.extend(found.into_iter().filter(|(name, _)| is_seen(name)));
        }
        seen.truncate(limit);
        Ok(seen)
    }

    /// The time that a command for a shard carries. The time is 0 until every node's release would apply it alike.
    pub(crate) fn command_time_ms(&self, stamp: i64) -> i64 {
        match self.metadata.supports(Feature::Level4) {
            true => stamp,
            false => 0,
        }
    }
}

/// Which groups or transactional ids to list.
#[derive(Clone, Copy)]
pub struct Listing<'a> {
    /// The listing starts after this name.
    pub after: &'a str,
    /// The most items, which is at least 1.
    pub limit: usize,
    /// Only the shards that this node leads are asked.
    pub is_only_led_here: bool,
}

impl<'a> Listing<'a> {
    /// Everything in the shards that this node leads, as Kafka's clients ask for it.
    pub const LED_HERE: Self = Self {
        after: "",
        limit: u32::MAX as usize,
        is_only_led_here: true,
    };

    /// A page of the whole cluster's items.
    pub fn after(after: &'a str, limit: usize) -> Self {
        Self {
            after,
            limit,
            is_only_led_here: false,
        }
    }
}

/// The way to one group or transactional id.
pub struct Route<'a> {
    /// The way to every shard.
    pub shards: &'a Shards,
    /// The group's name, or the transactional id.
    pub group: &'a str,
    plan: GroupPlan,
}

impl Route<'_> {
    /// Asks the shard's leader.
    pub async fn ask(&self, kind: question::Kind) -> Result<Reply, Error> {
        let shard = self.shards.shard(&self.plan);
        let attempt = |_| shard.ask(self.group, kind.clone());
        self.call_leader("group", Repeat::Always, attempt).await
    }

    /// The time for a command. A node that has just started waits for its peers' clocks as it would for a leader.
    pub async fn stamp(&self) -> Result<i64, Error> {
        let attempt = |_| ready(self.shards.replication.clock().stamp());
        self.call_leader("group", Repeat::IfUnled, attempt).await
    }

    /// Like [`submit`](Self::submit), with a refusal put into words.
    pub async fn propose(&self, kind: command::Kind) -> Result<(), Error> {
        let submitted = self.submit(kind).await.map(drop);
        submitted.map_err(|failure| failure.explain(self.group))
    }

    /// Commits a command. A member's command is idempotent, and so is retried even if its outcome is unknown.
    ///
    /// A commit counts as refused only if no attempt is in doubt.
    pub async fn submit(&self, kind: command::Kind) -> Result<Outcome, Failure> {
        self.shards.metadata.check_writes()?;
        let repeat = match &kind {
            command::Kind::Commit(it)
                if it.sender.is_none() && it.claim.is_none() && it.part.is_none() =>
            {
                Repeat::IfUnled
            }
            command::Kind::Delete(_) | command::Kind::Forget(_) => Repeat::IfUnled,
            _ => Repeat::IfUnknown,
        };
        let (is_commit, noun) = match &kind {
            command::Kind::Transact(it) => (
                matches!(it.step, Some(Step::End(_) | Step::Abort(_))),
                "transactional id",
            ),
            other => (matches!(other, command::Kind::Commit(_)), "group"),
        };
        let command = &Command {
            time_ms: self.shards.command_time_ms(self.stamp().await?),
            ..Command::about(self.group, kind)
        };
        let shard = &self.shards.shard(&self.plan);
        let attempt = |is_in_doubt| async move { Ok((shard.propose(command).await?, is_in_doubt)) };
        let (outcome, is_in_doubt) = self.call_leader(noun, repeat, attempt).await?;
        if let Some(evicted) = &outcome.evicted {
            METRICS.evictions.inc();
            tracing::warn!(
                "{noun} {evicted:?}, the longest idle in its full shard of the coordinator, is deleted to make room for {:?}; have programs use the same id at each start",
                self.group
            );
        }
        match outcome.refusal() {
            Refusal::None => Ok(outcome),
            refusal if is_commit && is_in_doubt => {
                let refusal = Failure::Refused(refusal).explain(self.group);
                Err(Error::unconfirmed(&refusal.message).into())
            }
            refusal => Err(Failure::Refused(refusal)),
        }
    }

    /// Keeps a member alive until `until` has happened. The group's timers bound the wait.
    pub(crate) async fn call(&self, claim: &Claim, until: Until) -> Result<Description, Failure> {
        loop {
            let call = Call {
                claim: Some(claim.clone()),
                until: until.into(),
                wait_ms: CALL_WAIT_MS,
            };
            let mut reply = self.ask(question::Kind::Call(call)).await?;
            match (reply.groups.pop(), reply.refusal()) {
                (Some(answer), _) => return Ok(answer),
                (None, Refusal::None) => {}
                (None, refusal) => return Err(Failure::Refused(refusal)),
            }
        }
    }

    async fn call_leader<T, F: Future<Output = Result<T, GroupError>>>(
        &self,
        noun: &str,
        repeat: Repeat,
        attempt: impl FnMut(bool) -> F,
    ) -> Result<T, Error> {
        let router = &self.shards.router;
        let deadline = Deadline::Election(None);
        let called = router.call(&self.plan, repeat, deadline, attempt).await;
        called.map_err(|error| match error.kind {
            ErrorKind::NotConfirmed => error.context(&format!("{noun} {:?}", self.group)),
            _ => error.context("the coordinator is unavailable"),
        })
    }
}
