//! Finishes the transactions that have a verdict, on whichever node leads their shard.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::{OptionFuture, join, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use millrace_cluster::Feature;
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{Command, Mark, Refusal, Share, Transaction, Verdict, command};
use millrace_coordinator::{ShardReplica, TICK};
use millrace_metrics::METRICS;
use millrace_record::is_planted;
use millrace_replication::{GroupPlan, next_tick};

use crate::{Broker, Catalog, Error};

/// How often a node looks whether it has a replica of a shard.
const IDLE_TICK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The most producers whose last marker a shard remembers.
const MAX_MARKED: u32 = 10_000;

impl Broker {
    /// Runs for as long as the node does.
    pub async fn keep_transactions(&self) -> Result<Infallible, Error> {
        self.cluster.joined().await;
        let catalog = self.cluster.catalog().await?;
        let shards = catalog.shards();
        join(
            join_all(shards.iter().map(|plan| self.finish_all(plan, catalog))),
            self.sweep(catalog),
        )
        .await
        .1
    }

    async fn finish_all(&self, plan: &GroupPlan, catalog: Catalog<'_>) {
        let (mut running, mut jobs) = (HashSet::new(), FuturesUnordered::new());
        loop {
            let (replica, leads) = (
                self.cluster.replication().machine::<ShardReplica>(plan.id),
                self.leads(plan),
            );
            let mut pace = IDLE_TICK;
            let is_new = |id: &str, serial| {
                // A follower has to notice soon that it has taken over.
                pace = TICK;
                leads && running.insert((id.to_owned(), serial))
            };
            for (id, ending) in replica
                .as_ref()
                .map(|it| it.endings(is_new))
                .unwrap_or_default()
            {
                jobs.push(async move {
                    self.finish(plan, catalog, &id, &ending)
                        .map(|()| (id.clone(), ending.serial))
                        .await
                });
            }
            tokio::select! {
                Some(job) = jobs.next() => drop(running.remove(&job)),
                Some(()) = OptionFuture::from(replica.as_ref().map(|it| it.verdict())) => {}
                () = next_tick(pace) => {}
            }
        }
    }

    /// Gives up only if this node stops leading. Every step may be repeated, by any node and however late.
    async fn finish(&self, plan: &GroupPlan, catalog: Catalog<'_>, id: &str, ending: &Transaction) {
        let nowhere = Transaction {
            serial: ending.serial,
            ..Transaction::default()
        };
        let ending = if is_planted("lost-markers") {
            &nowhere
        } else {
            ending
        };
        let (producer, commits) = (
            ending.producer.unwrap_or_default(),
            ending.verdict() == Verdict::Committed,
        );
        let partitions = ending
            .shares
            .iter()
            .flat_map(|share| share.indexes.iter().map(move |&index| (share, index)));
        let partitions = partitions.map(|(share, index)| {
            self.insist(plan, move || {
                self.mark_partition(catalog, share, index, ending)
            })
        });
        let groups = ending.groups.iter().map(|group| {
            self.insist(plan, move || {
                self.mark_group(catalog, group, (producer.id, ending.serial), commits)
            })
        });
        let (partitions, groups) = join(
            all_at_once(partitions.collect()),
            all_at_once(groups.collect()),
        )
        .await;
        let step = match self.cluster.supports(Feature::Level4) {
            true => Step::Conclude(ending.serial),
            false => Step::Finish(ending.serial),
        };
        let (shard, finish) = (
            self.shard(plan),
            Command::about(id, command::Kind::upkeep(step)),
        );
        let propose = || {
            shard.propose(&finish).map(|outcome| {
                let counter = if commits {
                    &METRICS.committed_transactions
                } else {
                    &METRICS.aborted_transactions
                };
                outcome
                    .inspect(|it| counter.inc_by((it.refusal() == Refusal::None).into()))
                    .is_ok()
            })
        };
        if partitions && groups {
            self.insist(plan, propose).await;
        }
    }

    /// Repeats `attempt` until it succeeds, or this node no longer leads the shard. Returns which.
    async fn insist<F: Future<Output = bool>>(
        &self,
        shard: &GroupPlan,
        attempt: impl Fn() -> F,
    ) -> bool {
        while self.leads(shard) {
            if attempt().await {
                return true;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        false
    }

    /// A partition that has been deleted or freed counts as marked.
    async fn mark_partition(
        &self,
        catalog: Catalog<'_>,
        share: &Share,
        index: u32,
        ending: &Transaction,
    ) -> bool {
        // First, so that a topic cannot appear between the two.
        let is_known = share.topic < catalog.next_serial();
        let Some(topic) = catalog
            .topic(&share.name)
            .filter(|it| it.serial() == share.topic)
        else {
            return is_known;
        };
        let (producer, commits) = (
            ending.producer.unwrap_or_default(),
            ending.verdict() == Verdict::Committed,
        );
        let plan = topic.partitions.get(index as usize);
        if let Some(plan) = plan {
            match self
                .partition(plan)
                .mark(
                    producer.id,
                    producer.epoch as i16,
                    ending.serial,
                    commits,
                    self.cluster.supports(Feature::Level4),
                )
                .await
            {
                Ok(standing) if standing.is_closed => {}
                marked => return marked.is_ok(),
            }
        }
        // It may have been freed, and the transaction may have written to a new one that this node has not heard of.
        let current = self.cluster.current_topic(&share.name).await;
        current.is_ok_and(|it| {
            it.partitions
                .get(index as usize)
                .is_none_or(|now| plan.is_some_and(|plan| plan.id == now.id))
        })
    }

    pub(super) async fn mark_group(
        &self,
        catalog: Catalog<'_>,
        group: &str,
        (producer_id, serial): (i64, u64),
        commits: bool,
    ) -> bool {
        let mark = Mark {
            producer_id,
            serial,
            commits,
            max_producers: MAX_MARKED,
            rewinds: self.cluster.supports(Feature::Level4),
        };
        self.shard(&catalog.shard_of(group))
            .propose(&Command::about(group, command::Kind::Mark(mark)))
            .await
            .is_ok()
    }
}

/// Whether all succeed. All run at once, so that those that cannot be reached hold up no others.
async fn all_at_once(jobs: Vec<impl Future<Output = bool>>) -> bool {
    join_all(jobs).await.into_iter().all(|succeeded| succeeded)
}
