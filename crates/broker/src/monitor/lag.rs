//! Measures how far behind the groups are that this node coordinates. It wakes nothing that rests.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millrace_coordinator::wire::{self, Description, question};
use millrace_record::Offset;
use millrace_replication::{GroupId, next_tick};

use super::TopicLags;
use crate::broker::CONCURRENT_PARTITIONS;
use crate::{Broker, Catalog};

const INTERVAL: Duration = Duration::from_secs(5);
/// The rest after a round, for each offset in it, up to `LONGEST_REST`.
const REST: Duration = Duration::from_micros(500);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// Of more groups than this on one node, those furthest behind are reported.
const MAX_GROUPS: usize = 500;

/// Each partition's end, if it has a leader or a replica here.
type Ends = HashMap<GroupId, Option<Offset>>;

impl Broker {
    pub(super) async fn measure_lags(&self, catalog: Catalog<'_>) -> Infallible {
        loop {
            next_tick(INTERVAL).await;
            let (mut offsets, mut lags, mut ends) = (0, Vec::new(), Ends::new());
            for plan in catalog.shards().iter().filter(|plan| self.leads(plan)) {
                let shard = self.shard(plan);
                let all = question::Kind::List(wire::List { limit: u32::MAX });
                for Description { name, .. } in
                    shard.glance("", all).await.unwrap_or_default().groups
                {
                    let described = shard
                        .glance(&name, question::Kind::Describe(wire::Describe {}))
                        .await;
                    if let Some(group) = described.unwrap_or_default().groups.pop() {
                        offsets += group.offsets.len();
                        lags.extend(
                            self.lag(catalog, &group, &mut ends)
                                .await
                                .map(|lag| (name, lag)),
                        );
                    }
                    tokio::task::consume_budget().await;
                }
            }
            lags.sort_by_key(|(_, lag)| Reverse(lag.total()));
            *self.monitor.own_lags.lock() = lags.into_iter().take(MAX_GROUPS).collect();
            tokio::time::sleep(LONGEST_REST.min(REST.mul_f64(offsets as f64))).await;
        }
    }

    /// Each topic's sum over the partitions that have an end and a committed offset, if there are any.
    async fn lag(
        &self,
        catalog: Catalog<'_>,
        group: &Description,
        ends: &mut Ends,
    ) -> Option<TopicLags> {
        let current = group.topics.iter().filter_map(|it| catalog.topic(&it.name));
        let topics: HashMap<_, _> = current.map(|topic| (topic.serial(), topic)).collect();
        let committed = group.offsets.iter().filter_map(|it| {
            let wire::Partition { topic, index } = it.partition?;
            let topic = topics.get(&topic)?;
            Some((
                topic.partitions.get(index as usize)?,
                it.offset,
                &topic.name,
            ))
        });
        let committed = Vec::from_iter(committed);
        let unknown = committed
            .iter()
            .filter(|(plan, ..)| !ends.contains_key(&plan.id));
        let asking = Vec::from_iter(unknown.map(|(plan, ..)| {
            let (id, partition) = (plan.id, self.partition(plan));
            async move {
                let own = || Some(partition.progress()?.offsets());
                (
                    id,
                    partition
                        .look(false)
                        .await
                        .ok()
                        .or_else(own)
                        .map(|it| it.end),
                )
            }
        }));
        ends.extend(
            stream::iter(asking)
                .buffer_unordered(CONCURRENT_PARTITIONS)
                .collect::<Vec<_>>()
                .await,
        );
        let mut lags = BTreeMap::<String, u64>::new();
        for (plan, offset, topic) in committed {
            if let Some(end) = ends[&plan.id] {
                let lag = lags.entry(topic.clone()).or_default();
                *lag = lag.saturating_add(end.saturating_sub(offset));
            }
        }
        (!lags.is_empty()).then(|| TopicLags::new(lags))
    }
}
