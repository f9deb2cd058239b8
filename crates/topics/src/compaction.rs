//! Compacts this node's replicas, one at a time.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_cluster::Freshness::Current;
use millrace_cluster::{MetadataClient, Topic, read_settings};
use millrace_error::Error;
use millrace_pacing::Pacer;
use millrace_partition::{CompactionRules, Compactor, Damage, Partition};
use millrace_record::Offset;
use millrace_replication::{GroupPlan, Replication};
use millrace_store::StoreError;

use crate::{CONCURRENT_PARTITIONS, Partitions};

fn rules(topic: &Topic) -> Option<CompactionRules> {
    let time = |name| topic.config.number(name).map(Duration::from_millis);
    topic.config.is_compacted().then_some(())?;
    Some(CompactionRules {
        tombstone_life: time("delete.retention.ms")?,
        min_lag: time("min.compaction.lag.ms")?,
        head_age: time("segment.ms")?,
        head_bytes: topic.config.number("segment.bytes")?,
        max_lag: time("max.compaction.lag.ms")?,
        dirty_ratio: topic.config.number("min.cleanable.dirty.ratio")?,
    })
}

/// Whether a partition still has offsets from before a resize, whose keys may now go to other partitions.
///
/// Unless `confirmed`, no hibernating partition is woken, and the answer may stay true a moment too long.
async fn has_moved_keys(
    partitions: &Partitions,
    topic: &Topic,
    confirmed: bool,
) -> Result<bool, Error> {
    let last_barriers = (0..topic.partitions.len()).filter_map(|partition| {
        let barriers = topic.barriers().filter_map(|it| it.get(partition).copied());
        let last = barriers.max().filter(|&it| it > 0)?;
        Some((partition as u32, Some(last)))
    });
    has_offsets_before(partitions, topic, last_barriers.collect(), confirmed).await
}

/// Whether any partition holds an offset.
pub async fn has_records(partitions: &Partitions, topic: &Topic) -> Result<bool, Error> {
    let limits = (0..topic.partition_count()).map(|partition| (partition, None));
    has_offsets_before(partitions, topic, limits.collect(), true).await
}

/// Whether one of these partitions starts before the offset that is given with it, or else before its end.
async fn has_offsets_before(
    partitions: &Partitions,
    topic: &Topic,
    limits: Vec<(u32, Option<Offset>)>,
    confirmed: bool,
) -> Result<bool, Error> {
    let looks = limits.into_iter().map(|(partition, limit)| async move {
        let look = |it: Partition| async move { it.look(confirmed).await };
        let offsets = partitions.ask(topic, partition, None, look).await?;
        Ok::<_, Error>(offsets.start < limit.unwrap_or(offsets.end))
    });
    let looks = stream::iter(Vec::from_iter(looks)).buffer_unordered(CONCURRENT_PARTITIONS);
    looks.try_any(std::future::ready).await
}

/// Refuses settings that make a topic compacted while a tombstone would miss its key's earlier records.
pub async fn check_policy(
    partitions: &Partitions,
    name: &str,
    settings: &BTreeMap<String, String>,
) -> Result<(), Error> {
    let policy = read_settings(settings)?.remove("cleanup.policy");
    if !policy.is_some_and(|it| it.contains("compact")) {
        return Ok(());
    }
    let topic = partitions.metadata.topic(name, Current).await?;
    // The metadata refuses a topic that has shrunk, and says why.
    let is_draining = topic.partitions.len() > topic.partition_count() as usize;
    if topic.config.is_compacted()
        || is_draining
        || !has_moved_keys(partitions, &topic, true).await?
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "topic {name:?} has records from before it was resized. Their keys now go to other partitions, so compaction would neither replace nor delete them; copy it to a new compacted topic, or wait until retention has removed them"
    )))
}

/// Compacts this node's replicas.
#[allow(missing_docs, reason = "the types say it")]
pub struct CompactionController {
    pub metadata: Arc<MetadataClient>,
    pub replication: Arc<Replication>,
    pub partitions: Arc<Partitions>,
    pub interval: Duration,
    pub max_keys: usize,
    pub pacer: Pacer,
}

impl CompactionController {
    /// Runs for as long as the node does.
    pub async fn run(self) -> Infallible {
        let catalog = self.metadata.joined().await;
        loop {
            tokio::time::sleep(self.interval).await;
            for topic in catalog.topics() {
                let Some(rules) = rules(&topic) else {
                    continue;
                };
                for (partition, plan) in topic.partitions.iter().enumerate() {
                    match self.compact(&topic, plan, &rules).await {
                        // The damage has been reported, and is being repaired.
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
        let Some(replica) = self.partitions.replica(plan) else {
            return Ok(());
        };
        let compactor = Compactor {
            log: &replica.log,
            pacer: &self.pacer,
            max_keys: self.max_keys,
        };
        // This node's copy of the settings may be from before they were changed.
        let is_current = async || {
            let current = self.metadata.topic(&topic.name, Current).await;
            current.is_ok_and(|it| it.id == topic.id && rules(&it).as_ref() == Some(known))
        };
        let clock = self.replication.clock();
        // A topic grown by force keeps its tombstones, or the values in the keys' old partitions would come back.
        if let Some(delete_horizon) = compactor.due_delete_horizon(known, clock)
            && self.partitions.decides(plan)
            && has_moved_keys(&self.partitions, topic, false).await == Ok(false)
            && is_current().await
        {
            // A proposal that fails is made again in a later pass.
            let partition = self.partitions.partition(plan);
            _ = partition.raise_delete_horizon(delete_horizon).await;
        }
        if compactor.is_dirty(known, clock).await? && is_current().await {
            compactor.compact(known, clock).await?;
        }
        Ok(())
    }
}
