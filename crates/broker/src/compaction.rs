//! Compacts this node's replicas, one at a time.

use std::convert::Infallible;
use std::time::Duration;

use millrace_partition::{CompactionRules, Damage};
use millrace_replication::GroupPlan;
use millrace_store::StoreError;

use crate::{Broker, Error, Topic};

fn rules(topic: &Topic) -> Option<CompactionRules> {
    let time = |name| topic.number(name).map(Duration::from_millis);
    topic.is_compacted().then_some(())?;
    Some(CompactionRules {
        tombstone_life: time("delete.retention.ms")?,
        min_lag: time("min.compaction.lag.ms")?,
        max_lag: time("max.compaction.lag.ms")?,
        dirty_ratio: topic.number("min.cleanable.dirty.ratio")?,
    })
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
        if let Some(horizon) = replica.ripen(known).filter(|_| self.decides(plan))
            && is_current().await
        {
            // If it fails, it is proposed again.
            _ = self.partition(plan).raise_horizon(horizon).await;
        }
        if replica.is_dirty(known).await? && is_current().await {
            replica.compact(known, self.settings.compaction).await?;
        }
        Ok(())
    }
}
