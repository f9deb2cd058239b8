//! Finishes the transactions that have a verdict, on whichever node leads their shard.

use std::convert::Infallible;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture, select_all, try_join_all};
use millrace_cluster::Freshness::Current;
use millrace_cluster::{
    Catalog, Deadline, Feature, LeaderRouter, MetadataClient, Repeat, Resolved,
};
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{
    Command, EnlistedTopic, Mark, Refusal, Transaction, Verdict, command,
};
use millrace_coordinator::{ShardReplica, TICK};
use millrace_error::Error;
use millrace_groups::Shards;
use millrace_metrics::METRICS;
use millrace_pacing::next_tick;
use millrace_record::is_planted;
use millrace_replication::{GroupError, GroupPlan, Replication};
use millrace_topics::Partitions;
use tokio_util::task::JoinMap;

/// How often a node looks whether it has a replica of a shard.
const IDLE_TICK: Duration = Duration::from_secs(1);
/// The most producers whose last marker a shard remembers.
const MAX_MARKED: u32 = 10_000;

/// Writes the markers of transactions that have a verdict.
#[allow(missing_docs, reason = "the types say it")]
pub struct MarkerWriter {
    pub metadata: Arc<MetadataClient>,
    pub router: Arc<LeaderRouter>,
    pub replication: Arc<Replication>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
}

impl MarkerWriter {
    /// Runs for as long as the node does.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let shards = self.metadata.joined().await.shards();
        let finishers = shards.iter().map(|plan| Box::pin(self.finish_all(plan)));
        select_all(finishers).await.0
    }

    async fn finish_all(self: &Arc<Self>, plan: &GroupPlan) -> Infallible {
        let mut jobs = JoinMap::new();
        let replicas = self.replication.replicas();
        loop {
            let replica = replicas.machine::<ShardReplica>(plan.id);
            let leads = self.router.leads(plan);
            let mut pace = IDLE_TICK;
            let is_new = |id: &str, serial| {
                // A follower has to notice soon that it has taken over.
                pace = TICK;
                leads && !jobs.contains_key(&(id.to_owned(), serial))
            };
            let endings = replica.as_ref().map(|it| it.endings(is_new));
            for (id, ending) in endings.unwrap_or_default() {
                let key = (id.clone(), ending.serial);
                let writer = self.clone();
                let plan = plan.clone();
                jobs.spawn(key, async move { writer.finish(&plan, &id, ending).await });
            }
            tokio::select! {
                // A job's panic stops the node, so that another node takes the job over.
                Some((_, ended)) = jobs.join_next() => drop(ended.map_err(|error| resume_unwind(error.into_panic()))),
                Some(()) = OptionFuture::from(replica.as_ref().map(|it| it.verdict())) => {}
                () = next_tick(pace) => {}
            }
        }
    }

    /// Gives up only if this node stops leading. Every step may be repeated, by any node and however late.
    async fn finish(&self, plan: &GroupPlan, id: &str, mut ending: Transaction) -> Option<()> {
        if is_planted("lost-markers") {
            ending = Transaction {
                serial: ending.serial,
                ..Transaction::default()
            };
        }
        let catalog = self.metadata.joined().await;
        let ending = &ending;
        let key = (ending.producer.unwrap_or_default().id, ending.serial);
        let commits = ending.verdict() == Verdict::Committed;
        // All markers are written at once, so that an unreachable partition or group holds up no other.
        let mut marks = Vec::<BoxFuture<_>>::new();
        for enlisted in &ending.topics {
            for &index in &enlisted.indexes {
                let attempt = move || self.mark_partition(catalog, enlisted, index, ending);
                marks.push(Box::pin(self.insist(plan, attempt)));
            }
        }
        for group in &ending.groups {
            let attempt = move || self.mark_group(catalog, group, key, commits);
            marks.push(Box::pin(self.insist(plan, attempt)));
        }
        try_join_all(marks).await.ok()?;
        let step = match self.metadata.supports(Feature::Level4) {
            true => Step::Conclude(ending.serial),
            false => Step::Finish(ending.serial),
        };
        let shard = self.shards.shard(plan);
        let finish = Command::about(id, command::Kind::upkeep(step));
        let outcome = self.insist(plan, || shard.propose(&finish)).await.ok()?;
        let counter = match commits {
            true => &METRICS.committed_transactions,
            false => &METRICS.aborted_transactions,
        };
        (outcome.refusal() == Refusal::None).then(|| counter.inc())
    }

    /// Repeats `attempt` until it succeeds, or this node no longer leads the shard.
    async fn insist<T, F>(&self, shard: &GroupPlan, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, GroupError>>,
    {
        let router = &self.router;
        let attempt = |_| attempt();
        let calling = router.call(shard, Repeat::Always, Deadline::Deposed, attempt);
        calling.await
    }

    /// A partition that has been deleted or freed counts as marked.
    async fn mark_partition(
        &self,
        catalog: &Catalog,
        enlisted: &EnlistedTopic,
        index: u32,
        ending: &Transaction,
    ) -> Result<(), GroupError> {
        let topic = match catalog.resolve(&enlisted.name, enlisted.topic) {
            Resolved::Found(topic) => topic,
            Resolved::Deleted => return Ok(()),
            Resolved::NotYetSeen => return Err(GroupError::Unavailable),
        };
        let plan = topic.partitions.get(index as usize);
        if let Some(partition) = plan.map(|plan| self.partitions.partition(plan)) {
            let producer = ending.producer.unwrap_or_default();
            let serial = ending.serial;
            let commits = ending.verdict() == Verdict::Committed;
            let is_at_level_4 = self.metadata.supports(Feature::Level4);
            let epoch = producer.epoch as i16;
            let marking = partition.mark(producer.id, epoch, serial, commits, is_at_level_4);
            if !marking.await?.is_closed {
                return Ok(());
            }
        }
        // The partition may have been freed, and the transaction may have written to a successor unknown to this node.
        let current = self.metadata.topic(&enlisted.name, Current).await;
        let current = current.or(Err(GroupError::Unavailable))?;
        match current.partitions.get(index as usize) {
            Some(now) if plan.is_none_or(|plan| plan.id != now.id) => Err(GroupError::Unavailable),
            _ => Ok(()),
        }
    }

    pub(crate) async fn mark_group(
        &self,
        catalog: &Catalog,
        group: &str,
        (producer_id, serial): (i64, u64),
        commits: bool,
    ) -> Result<(), GroupError> {
        let mark = Mark {
            producer_id,
            serial,
            commits,
            max_producers: MAX_MARKED,
            rewinds: self.metadata.supports(Feature::Level4),
        };
        let shard = self.shards.shard(&catalog.shard_of(group));
        let command = Command::about(group, command::Kind::Mark(mark));
        shard.propose(&command).await.map(drop)
    }
}
