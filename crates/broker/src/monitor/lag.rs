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

/// Each partition's first and next offsets, if they are known.
type KnownOffsets = Mutex<HashMap<GroupId, Option<Range<Offset>>>>;

/// One pass over the groups.
#[derive(Default)]
struct Pass {
    known: KnownOffsets,
    /// The offsets in the pass before. A partition that has no leader takes no writes, so they still hold.
    earlier: HashMap<GroupId, Option<Range<Offset>>>,
}

impl Pass {
    fn next(self) -> Self {
        Self {
            known: KnownOffsets::default(),
            earlier: self.known.into_inner(),
        }
    }

    /// Asks a partition only once in a pass.
    async fn offsets_of(&self, partition: &Partition, id: GroupId) -> Option<Range<Offset>> {
        let known = self.known.lock().get(&id).cloned();
        if let Some(offsets) = known {
            return offsets;
        }
        let own = || Some(partition.progress()?.offsets());
        let earlier = || self.earlier.get(&id).cloned()?;
        let offsets = partition.look(false).await.ok();
        let offsets = offsets.or_else(own).or_else(earlier);
        self.known.lock().insert(id, offsets.clone());
        offsets
    }
}

impl Monitor {
    pub(super) async fn measure_lags(&self, catalog: &Catalog) -> Infallible {
        let mut pass = Pass::default();
        loop {
            next_tick(INTERVAL).await;
            let mut partitions = 0;
            let mut lags = Vec::new();
            let mut unmeasured = BTreeMap::new();
            pass = pass.next();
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
                        let measured = self.lags(catalog, &group, &pass).await;
                        partitions += measured.len();
                        let missing = measured.iter().filter(|it| it.is_none()).count();
                        if missing > 0 && unmeasured.len() < MAX_GROUPS {
                            unmeasured.insert(name.clone(), missing as u64);
                        }
                        lags.extend(sum(measured).map(|(lag, removed)| (name, lag, removed)));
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

    /// The group's lag in each partition, after the name of its topic, or `None` if the partition's end is unknown.
    async fn lags(
        &self,
        catalog: &Catalog,
        group: &Description,
        pass: &Pass,
    ) -> Vec<Option<(String, Lag)>> {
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
                measuring.push(async move {
                    let offsets = pass.offsets_of(&partition, id).await?;
                    let bound = Lag::bound(&offsets, initial_offset, committed);
                    let lag = Lag::measure(&partition, offsets, initial_offset, committed).await;
                    Some((name, lag.unwrap_or(bound)))
                });
            }
        }
        let measured = stream::iter(measuring).buffer_unordered(CONCURRENT_PARTITIONS);
        measured.collect().await
    }
}

/// A group's lag by topic and the offsets that were removed unread, unless no partition could be measured.
fn sum(partitions: Vec<Option<(String, Lag)>>) -> Option<(TopicLags, u64)> {
    let (mut by_topic, mut removed_unread) = (BTreeMap::<String, u64>::new(), 0u64);
    for (topic, lag) in partitions.into_iter().flatten() {
        let records = by_topic.entry(topic).or_default();
        *records = records.saturating_add(lag.records);
        removed_unread = removed_unread.saturating_add(lag.removed_unread);
    }
    (!by_topic.is_empty()).then(|| (TopicLags::new(by_topic), removed_unread))
}
