//! Compacts this node's replicas, one at a time.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_cluster::read_settings;
use millrace_partition::{CompactionRules, Damage, Partition};
use millrace_record::Offset;
use millrace_replication::GroupPlan;
use millrace_store::StoreError;

use crate::broker::CONCURRENT_PARTITIONS;
use crate::{Broker, Error, Topic};

fn rules(topic: &Topic) -> Option<CompactionRules> {
    let time = |name| topic.number(name).map(Duration::from_millis);
    topic.is_compacted().then_some(())?;
    Some(CompactionRules {
        tombstone_life: time("delete.retention.ms")?,
        min_lag: time("min.compaction.lag.ms")?,
        head_age: time("segment.ms")?,
        head_bytes: topic.number("segment.bytes")?,
        max_lag: time("max.compaction.lag.ms")?,
        dirty_ratio: topic.number("min.cleanable.dirty.ratio")?,
    })
}

/// Whether a partition still has offsets from before a resize, whose keys may now go to other partitions.
///
/// Unless `confirmed`, it wakes nothing, and may say so for a moment longer.
async fn has_moved_keys(broker: &Broker, topic: &Topic, confirmed: bool) -> Result<bool, Error> {
    let last_barriers = (0..topic.partitions.len()).filter_map(|partition| {
        let barriers = topic.barriers().filter_map(|it| it.get(partition).copied());
        let last = barriers.max().filter(|&it| it > 0)?;
        Some((partition as u32, Some(last)))
    });
    has_offsets_before(broker, topic, last_barriers.collect(), confirmed).await
}

/// Whether any partition holds an offset.
pub(crate) async fn has_records(broker: &Broker, topic: &Topic) -> Result<bool, Error> {
    let limits = (0..topic.partition_count()).map(|partition| (partition, None));
    has_offsets_before(broker, topic, limits.collect(), true).await
}

/// Whether one of these partitions starts before the offset that is given with it, or else before its end.
async fn has_offsets_before(
    broker: &Broker,
    topic: &Topic,
    limits: Vec<(u32, Option<Offset>)>,
    confirmed: bool,
) -> Result<bool, Error> {
    let looks = limits.into_iter().map(|(partition, limit)| async move {
        let look = |it: Partition| async move { it.look(confirmed).await };
        let offsets = broker.ask(topic, partition, None, look).await?;
        Ok::<_, Error>(offsets.start < limit.unwrap_or(offsets.end))
    });
    stream::iter(Vec::from_iter(looks))
        .buffer_unordered(CONCURRENT_PARTITIONS)
        .try_any(std::future::ready)
        .await
}

/// Refuses settings that make a topic compacted while a tombstone would miss its key's earlier records.
pub(crate) async fn check_policy(
    broker: &Broker,
    name: &str,
    settings: &BTreeMap<String, String>,
) -> Result<(), Error> {
    let policy = read_settings(settings)?.remove("cleanup.policy");
    if !policy.is_some_and(|it| it.contains("compact")) {
        return Ok(());
    }
    let topic = broker.cluster.current_topic(name).await?;
    // The metadata refuses a topic that has shrunk, and says why.
    let is_draining = topic.partitions.len() > topic.partition_count() as usize;
    if topic.is_compacted() || is_draining || !has_moved_keys(broker, &topic, true).await? {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "topic {name:?} has records from before it was resized. Their keys now go to other partitions, so compaction would neither replace nor delete them; copy it to a new compacted topic, or wait until retention has removed them"
    )))
}

impl Broker {
    /// Runs for as long as the node does.
    pub async fn compact_topics(&self) -> Result<Infallible, Error> {
        self.cluster.joined().await;
        let catalog = self.cluster.catalog().await?;
        loop {
            tokio::time::sleep(self.settings.compaction_interval).await;
            for topic in catalog.topics() {
                let Some(rules) = rules(&topic) else {
                    continue;
                };
                for (partition, plan) in topic.partitions.iter().enumerate() {
                    match self.compact(&topic, plan, &rules).await {
                        // Damage has been reported, and is being mended.
                        Ok(()) | Err(Damage::Store(StoreError::Full) | Damage::Offsets(_)) => {}
                        Err(error) => tracing::warn!(
                            "partition {partition} of topic {:?} cannot be compacted: {error}",
                            topic.name
                        ),
                    }
                }
            }
        }
    }

    async fn compact(
        &self,
        topic: &Topic,
        plan: &GroupPlan,
        known: &CompactionRules,
    ) -> Result<(), Damage> {
        let Some(replica) = self.replica(plan) else {
            return Ok(());
        };
        // This node's copy of the settings may be from before they were changed.
        let is_current = async || {
            let current = self.cluster.current_topic(&topic.name).await;
            current.is_ok_and(|it| it.id == topic.id && rules(&it).as_ref() == Some(known))
        };
        // A topic that was grown by force keeps its tombstones, or the values in the keys' old partitions would come back.
        let clock = self.cluster.replication().clock();
        if let Some(horizon) = replica.ripen(known, clock).filter(|_| self.decides(plan))
            && has_moved_keys(self, topic, false).await == Ok(false)
            && is_current().await
        {
            // If it fails, it is proposed again.
            _ = self.partition(plan).raise_horizon(horizon).await;
        }
        if replica.is_dirty(known, clock).await? && is_current().await {
            replica
                .compact(known, self.settings.compaction, clock)
                .await?;
        }
        Ok(())
    }
}
