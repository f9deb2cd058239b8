//! Aborts what is open in a partition or a group although its coordinator knows nothing of it, and retires unused ids.
//!
//! That takes a shard that has lost its majority, or a write so late that its marker has been forgotten. No marker would
//! ever come, and readers would wait for ever.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, StreamExt, stream};
use millrace_coordinator::ShardReplica;
use millrace_coordinator::wire::{self, question};
use millrace_partition::ProducerState;
use millrace_record::now_ms;
use millrace_replication::{GroupPlan, next_tick};

use crate::broker::CONCURRENT_PARTITIONS;
use crate::{Broker, Catalog, Error};

/// How often it looks, and how old a transaction must be to be asked about.
const INTERVAL: Duration = Duration::from_secs(10);
/// A transactional id that is unused for this long is forgotten, with so many others of its shard at a time.
const ID_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
const RETIRED_AT_ONCE: usize = 1000;

/// A time that is far ahead is from a wrong clock.
fn is_old(time_ms: i64) -> bool {
    Duration::from_millis(now_ms().abs_diff(time_ms)) > INTERVAL
}

impl Broker {
    /// What fails is done in a later round.
    pub(super) async fn sweep(&self, catalog: Catalog<'_>) -> Result<Infallible, Error> {
        loop {
            next_tick(INTERVAL).await;
            let (topics, shards) = (catalog.topics(), catalog.shards());
            let mut jobs = Vec::<BoxFuture<()>>::new();
            for plan in topics.iter().flat_map(|topic| &topic.partitions) {
                let mut open = self
                    .replica(plan)
                    .map(|it| it.open_transactions())
                    .unwrap_or_default();
                open.retain(|it| {
                    it.open.as_ref().is_some_and(|it| is_old(it.since_ms)) && self.leads(plan)
                });
                jobs.extend(
                    open.into_iter()
                        .map(|it| self.sweep_partition(catalog, plan, it).boxed()),
                );
            }
            jobs.extend(
                shards
                    .iter()
                    .filter(|plan| self.leads(plan))
                    .map(|plan| self.sweep_shard(catalog, plan).boxed()),
            );
            stream::iter(jobs)
                .buffer_unordered(CONCURRENT_PARTITIONS)
                .count()
                .await;
        }
    }

    async fn sweep_partition(
        &self,
        catalog: Catalog<'_>,
        plan: &GroupPlan,
        producer: ProducerState,
    ) {
        if let Some(open) = producer.open
            && self
                .is_orphan(catalog, &open.transactional_id, (producer.id, open.serial))
                .await
        {
            _ = self
                .partition(plan)
                .mark(producer.id, producer.epoch, open.serial, false)
                .await;
        }
    }

    async fn sweep_shard(&self, catalog: Catalog<'_>, plan: &GroupPlan) {
        let Some(replica) = self.cluster.replication().machine::<ShardReplica>(plan.id) else {
            return;
        };
        for (group, part) in replica.long_pending(is_old) {
            let transaction = (part.producer_id, part.serial);
            if self
                .is_orphan(catalog, &part.transactional_id, transaction)
                .await
            {
                self.mark_group(catalog, &group, transaction, false).await;
            }
        }
        let unused_since_ms = self.cluster.replication().clock().ago(ID_LIFE);
        let retirements = replica.retirements(unused_since_ms, RETIRED_AT_ONCE);
        let shard = self.shard(plan);
        join_all(retirements.iter().map(|command| shard.propose(command))).await;
    }

    /// Whether a confirmed leader has no such transaction. If it has just finished it, another marker changes nothing.
    async fn is_orphan(
        &self,
        catalog: Catalog<'_>,
        id: &str,
        (producer_id, serial): (i64, u64),
    ) -> bool {
        let reply = self
            .shard(&catalog.shard_of(id))
            .ask(id, question::Kind::DescribeTransaction(wire::Describe {}))
            .await;
        let is_it = |it: wire::Transaction| {
            it.serial == serial && it.producer.is_some_and(|it| it.id == producer_id)
        };
        reply.is_ok_and(|reply| {
            !reply
                .transactional_ids
                .into_values()
                .filter_map(|it| it.transaction)
                .any(is_it)
        })
    }
}
