//! Ends what is open in a partition or a group although its coordinator knows nothing of it, and retires unused ids.
//!
//! Such an orphan comes from a Raft group that has lost commands, or from a write so late that its marker is forgotten.
//! No marker would come, and readers would wait for ever. An orphan is aborted only if nothing shows a commit:
//!
//! 1. A transaction commits, and readers get its records in partition 0.
//! 2. Two nodes are lost. The survivor has partition 1's records without their marker, and its shard lacks the verdict.
//! 3. If partition 1 aborted, the transaction would be left in part, though all its records are there.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, StreamExt, stream};
use millrace_cluster::{Catalog, Feature, LeaderRouter, MetadataClient, NodeAdmin};
use millrace_coordinator::ShardReplica;
use millrace_coordinator::wire::{self, question};
use millrace_groups::Shards;
use millrace_pacing::{next_tick, scan_interval};
use millrace_partition::ProducerState;
use millrace_record::now_ms;
use millrace_replication::{GroupPlan, Replication};
use millrace_topics::{CONCURRENT_PARTITIONS, Partitions};

use crate::MarkerWriter;

/// How often the sweeper looks, and how old a transaction must be to be asked about.
const INTERVAL: Duration = Duration::from_secs(10);
/// A transactional id that is unused for this long is forgotten, with so many others of its shard at a time.
const ID_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
const RETIRED_AT_ONCE: usize = 1000;

/// A time that is far ahead is from a wrong clock.
fn is_old(time_ms: i64) -> bool {
    Duration::from_millis(now_ms().abs_diff(time_ms)) > INTERVAL
}

/// Ends the transactions that no coordinator knows of.
#[allow(missing_docs, reason = "the types say it")]
pub struct OrphanSweeper {
    pub metadata: Arc<MetadataClient>,
    pub router: Arc<LeaderRouter>,
    pub replication: Arc<Replication>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
    pub markers: Arc<MarkerWriter>,
    pub nodes: Arc<NodeAdmin>,
}

impl OrphanSweeper {
    /// Runs for as long as the node does. What fails is done in a later pass.
    pub async fn run(self) -> Infallible {
        let catalog = self.metadata.joined().await;
        loop {
            let partitions = catalog.topics().into_iter().map(|it| it.partitions.len());
            next_tick(scan_interval(INTERVAL, partitions.sum())).await;
            let topics = catalog.topics();
            let shards = catalog.shards();
            let mut jobs = Vec::<BoxFuture<()>>::new();
            let router = &self.router;
            for plan in topics.iter().flat_map(|topic| &topic.partitions) {
                let replica = self.partitions.replica(plan);
                for producer in replica.map(|it| it.open_transactions()).unwrap_or_default() {
                    let open = producer.open.as_ref();
                    if open.is_some_and(|it| is_old(it.since_ms)) && router.leads(plan) {
                        jobs.push(self.sweep_partition(catalog, plan, producer).boxed());
                    }
                }
            }
            let led = shards.iter().filter(|plan| router.leads(plan));
            jobs.extend(led.map(|plan| self.sweep_shard(catalog, plan).boxed()));
            let sweeping = stream::iter(jobs).buffer_unordered(CONCURRENT_PARTITIONS);
            sweeping.count().await;
        }
    }

    async fn sweep_partition(&self, catalog: &Catalog, plan: &GroupPlan, producer: ProducerState) {
        let Some(open) = &producer.open else { return };
        let id = producer.id;
        let serial = open.serial;
        let verdict = self.orphans_verdict(catalog, &open.transactional_id, (id, serial));
        if let Some(commits) = verdict.await {
            let partition = self.partitions.partition(plan);
            let is_at_level_4 = self.metadata.supports(Feature::Level4);
            let marking = partition.mark(id, producer.epoch, serial, commits, is_at_level_4);
            _ = marking.await;
        }
    }

    async fn sweep_shard(&self, catalog: &Catalog, plan: &GroupPlan) {
        let replication = &self.replication;
        let markers = &self.markers;
        let Some(replica) = replication.replicas().machine::<ShardReplica>(plan.id) else {
            return;
        };
        for (group, part) in replica.long_pending(is_old) {
            let key = (part.producer_id, part.serial);
            let verdict = self.orphans_verdict(catalog, &part.transactional_id, key);
            if let Some(commits) = verdict.await {
                _ = markers.mark_group(catalog, &group, key, commits).await;
            }
        }
        let unused_since_ms = replication.clock().ago(ID_LIFE);
        let retirements = replica.retirements(unused_since_ms, RETIRED_AT_ONCE);
        let shard = self.shards.shard(plan);
        join_all(retirements.iter().map(|command| shard.propose(command))).await;
    }

    /// Whether an orphan is to commit. `None` if the shard's confirmed leader still has the transaction, or if the
    /// verdict cannot be told now. If the leader has just finished the transaction, another marker changes nothing.
    async fn orphans_verdict(
        &self,
        catalog: &Catalog,
        id: &str,
        (producer_id, serial): (i64, u64),
    ) -> Option<bool> {
        let shard = self.shards.shard(&catalog.shard_of(id));
        let reply = shard.ask(id, question::Kind::DescribeTransaction(wire::Describe {}));
        let mut ids = reply.await.ok()?.transactional_ids;
        let known = ids.remove(id).unwrap_or_default();
        let is_it = |it: &wire::Transaction| {
            it.serial == serial && it.producer.is_some_and(|it| it.id == producer_id)
        };
        if known.transaction.as_ref().is_some_and(is_it) {
            return None;
        }
        if known.has_committed(producer_id, serial) {
            return Some(true);
        }
        match self.nodes.has_been_recovered().await.ok()? {
            true => self.has_commit_marker(catalog, producer_id, serial).await,
            false => Some(false),
        }
    }

    /// Asks every partition and shard, because the coordinator may not know which ones the transaction used. `None` if
    /// a partition or shard that did not answer may have a commit marker.
    async fn has_commit_marker(
        &self,
        catalog: &Catalog,
        producer_id: i64,
        serial: u64,
    ) -> Option<bool> {
        let mut questions = Vec::<BoxFuture<Option<bool>>>::new();
        for plan in catalog.topics().iter().flat_map(|topic| &topic.partitions) {
            let partition = self.partitions.partition(plan);
            questions.push(Box::pin(async move {
                let (_, producers) = partition.producers(Some(producer_id)).await.ok()?;
                Some(producers.iter().any(|it| it.commits.contains(serial)))
            }));
        }
        for plan in catalog.shards() {
            let part = wire::Part {
                producer_id,
                serial,
                ..wire::Part::default()
            };
            let shard = self.shards.shard(&plan);
            questions.push(Box::pin(async move {
                let reply = shard.ask("", question::Kind::Committed(part)).await.ok()?;
                Some(reply.serial == serial)
            }));
        }
        let answers = stream::iter(questions).buffer_unordered(CONCURRENT_PARTITIONS);
        let answers: Vec<_> = answers.collect().await;
        let is_found = answers.contains(&Some(true));
        (is_found || !answers.contains(&None)).then_some(is_found)
    }
}
