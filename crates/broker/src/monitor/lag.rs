//! Measures the lag of the groups that this node coordinates, without waking any hibernating Raft group.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millrace_cluster::Catalog;
use millrace_coordinator::wire::{self, Description, question};
use millrace_groups::{Lag, commits, topics_of};
use millrace_pacing::next_tick;
use millrace_partition::Partition;
use millrace_record::Offset;
use millrace_replication::GroupId;
use millrace_topics::CONCURRENT_PARTITIONS;
use parking_lot::Mutex;

use super::{Monitor, TopicLags};

const INTERVAL: Duration = Duration::from_secs(5);
/// The pause after a pass, for each partition of each group measured, up to `LONGEST_PAUSE`.
const PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A node that coordinates more groups than this reports only the groups that are furthest behind.
const MAX_GROUPS: usize = 500;

/// Each partition's first and next offsets, if it has a leader or a replica here.
type KnownOffsets = Mutex<HashMap<GroupId, Option<Range<Offset>>>>;

/// A group's lag in each partition, after the name of its topic. `None` if it is unknown.
type Lags = HashMap<GroupId, Option<(String, Lag)>>;

impl Monitor {
    pub(super) async fn measure_lags(&self, catalog: &Catalog) -> Infallible {
        let mut latest = HashMap::<String, Lags>::new();
        loop {
            next_tick(INTERVAL).await;
            let mut partitions = 0;
            let mut lags = Vec::new();
            let mut unmeasured = BTreeMap::new();
            let known = KnownOffsets::default();
            let mut earlier = std::mem::take(&mut latest);
            let shards = catalog.shards();
            let router = &self.router;
            for plan in shards.iter().filter(|plan| router.leads(plan)) {
                let shard = self.shards.shard(plan);
                let all = question::Kind::List(wire::List { limit: u32::MAX });
                let listed = shard.glance("", all).await.unwrap_or_default();
                for Description { name, .. } in listed.groups {
                    let describe = question::Kind::Describe(wire::Describe {});
                    let described = shard.glance(&name, describe).await;
                    if let Some(group) = described.unwrap_or_default().groups.pop() {
                        let mut measured = self.lags(catalog, &group, &known).await;
                        partitions += measured.len();
                        let missing = fill_in(&mut measured, earlier.remove(&name));
                        if missing > 0 && unmeasured.len() < MAX_GROUPS {
                            unmeasured.insert(name.clone(), missing as u64);
                        }
                        lags.extend(
                            sum(&measured).map(|(lag, removed)| (name.clone(), lag, removed)),
                        );
                        latest.insert(name, measured);
                    }
                    tokio::task::consume_budget().await;
                }
            }
            lags.sort_by_key(|(_, lag, removed)| Reverse(lag.total().saturating_add(*removed)));
            lags.truncate(MAX_GROUPS);
            let removed = lags.iter().filter(|(.., removed)| *removed > 0);
            let removed = removed.map(|(name, _, removed)| (name.clone(), *removed));
            *self.samples.own_removed_unread.lock() = removed.collect();
            *self.samples.own_unmeasured.lock() = unmeasured;
            let lags = lags.into_iter().map(|(name, lag, _)| (name, lag));
            *self.samples.own_lags.lock() = lags.collect();
            tokio::time::sleep(LONGEST_PAUSE.min(PAUSE.mul_f64(partitions as f64))).await;
        }
    }

    async fn lags(&self, catalog: &Catalog, group: &Description, known: &KnownOffsets) -> Lags {
        let commits = commits(&group.offsets);
        let mut measuring = Vec::new();
        for read in topics_of(group, catalog) {
            let Some(topic) = catalog.resolve(&read.name, read.serial).found() else {
                continue;
            };
            for (index, plan) in (0..).zip(&topic.partitions) {
                let id = plan.id;
                let partition = self.partitions.partition(plan);
                let name = topic.name.clone();
                let committed = commits.get(&wire::Partition {
                    topic: read.serial,
                    index,
                });
                let committed = committed.copied();
                let initial_offset = topic.initial_offset(index);
                let lag = async move {
                    let offsets = offsets_of(&partition, id, known).await?;
                    let lag = Lag::measure(&partition, offsets, initial_offset, committed).await?;
                    Some((name, lag))
                };
                measuring.push(async move { (id, lag.await) });
            }
        }
        let measured = stream::iter(measuring).buffer_unordered(CONCURRENT_PARTITIONS);
        measured.collect().await
    }
}

/// Asks a partition only once in a pass.
async fn offsets_of(
    partition: &Partition,
    id: GroupId,
    known: &KnownOffsets,
) -> Option<Range<Offset>> {
    let earlier = known.lock().get(&id).cloned();
    if let Some(offsets) = earlier {
        return offsets;
    }
    let own = || Some(partition.progress()?.offsets());
    let offsets = partition.look(false).await.ok().or_else(own);
    known.lock().insert(id, offsets.clone());
    offsets
}

/// A partition that has no leader is neither written nor read, so its earlier lag holds. Returns how many have none.
fn fill_in(lags: &mut Lags, earlier: Option<Lags>) -> usize {
    let mut earlier = earlier.unwrap_or_default();
    for (id, lag) in lags.iter_mut().filter(|(_, lag)| lag.is_none()) {
        *lag = earlier.remove(id).flatten();
    }
    lags.values().filter(|lag| lag.is_none()).count()
}

/// A group's lag by topic and the offsets that were removed unread, unless no partition could be measured.
fn sum(partitions: &Lags) -> Option<(TopicLags, u64)> {
    let (mut by_topic, mut removed_unread) = (BTreeMap::<String, u64>::new(), 0u64);
    for (topic, lag) in partitions.values().flatten() {
        let records = by_topic.entry(topic.clone()).or_default();
        *records = records.saturating_add(lag.records);
        removed_unread = removed_unread.saturating_add(lag.removed_unread);
    }
    (!by_topic.is_empty()).then(|| (TopicLags::new(by_topic), removed_unread))
}
