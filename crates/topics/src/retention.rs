//! Removes records when a topic's retention says so. The new log start offset goes through the partition's Raft log.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use millrace_cluster::Freshness::Current;
use millrace_cluster::{MetadataClient, Topic};
use millrace_pacing::{next_tick, scan_interval};
use millrace_replication::Replication;

use crate::{CONCURRENT_PARTITIONS, Partitions};

/// How often a topic is looked at if it has a size limit or keeps records for less than `BRIEF`.
const TICK: Duration = Duration::from_millis(500);
const BRIEF: Duration = Duration::from_secs(60);
/// How often the other topics are looked at, unless they have very many partitions.
const SLOW_TICK: Duration = Duration::from_secs(10);

/// Applies every topic's retention.
#[allow(missing_docs, reason = "the types say it")]
pub struct RetentionController {
    pub metadata: Arc<MetadataClient>,
    pub replication: Arc<Replication>,
    pub partitions: Arc<Partitions>,
}

impl RetentionController {
    /// Runs for as long as the node does.
    pub async fn run(self) -> Infallible {
        let catalog = self.metadata.joined().await;
        let mut last_slow = Instant::now();
        let mut version = None;
        let mut topics: Vec<(bool, Arc<Topic>)> = Vec::new();
        let mut slow_tick = SLOW_TICK;
        loop {
            next_tick(TICK).await;
            let is_slow = last_slow.elapsed() >= slow_tick;
            if is_slow {
                last_slow = Instant::now();
            }
            if version.replace(catalog.version()) != version {
                let with_pace = catalog.topics().into_iter().map(|topic| {
                    let (age, bytes) = topic.config.retention();
                    (bytes.is_some() || age.is_some_and(|age| age < BRIEF), topic)
                });
                topics = with_pace.collect();
                let partitions = topics.iter().map(|(_, it)| it.partitions.len());
                slow_tick = scan_interval(SLOW_TICK, partitions.sum());
            }
            let due = topics.iter().filter(|(is_fast, _)| *is_fast || is_slow);
            let due: Vec<_> = due.map(|(_, topic)| self.retain(topic)).collect();
            let retaining = stream::iter(due).buffer_unordered(CONCURRENT_PARTITIONS);
            retaining.count().await;
        }
    }

    /// What fails is done at a later tick.
    async fn retain(&self, topic: &Topic) {
        let (age, bytes) = topic.config.retention();
        let mut trims = Vec::new();
        let replication = &self.replication;
        let oldest_kept = age.map_or(i64::MIN, |age| replication.clock().ago(age));
        for plan in &topic.partitions {
            let Some(replica) = self.partitions.replica(plan) else {
                continue;
            };
            let log = &replica.log;
            let due = if self.partitions.decides(plan) {
                log.due(oldest_kept, bytes).await
            } else if replication.is_full(replication.node()) {
                // On a full disk, this replica's Raft log may have stopped short of the trim.
                let partition = self.partitions.partition(plan);
                let start = partition.offsets().await.map_or(0, |it| it.start);
                let shed = log.shed().await;
                shed.and(log.shed_before(start).await).map(|()| None)
            } else {
                log.shed().await.map(|()| None)
            };
            if let Err(error) = &due {
                let name = &topic.name;
                tracing::warn!("the retention of topic {name:?} is held up: {error}");
            }
            if let Ok(Some(start)) = due {
                let partition = self.partitions.partition(plan);
                trims.push(async move { drop(partition.trim(start).await) });
            }
        }
        // This node's copy of the settings may be from before they were raised.
        let is_current = async {
            let current = self.metadata.topic(&topic.name, Current).await;
            current.is_ok_and(|it| it.config.retention() == (age, bytes))
        };
        if !trims.is_empty() && is_current.await {
            let trimming = stream::iter(trims).buffer_unordered(CONCURRENT_PARTITIONS);
            trimming.count().await;
        }
    }
}
