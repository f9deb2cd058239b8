//! Removes records, on request and when a topic's retention says so. The new start goes through the partition's log.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use millrace_partition::TrimError;
use millrace_record::Offset;
use millrace_replication::{GroupError, next_tick};

use crate::broker::{CONCURRENT_PARTITIONS, plan};
use crate::{Broker, Error, ErrorKind, Topic, TopicName};

/// How often a topic is looked at if it has a size limit or keeps records for less than `BRIEF`.
const TICK: Duration = Duration::from_millis(500);
const BRIEF: Duration = Duration::from_secs(60);
/// How often the others are.
const SLOW_TICK: Duration = Duration::from_secs(10);

impl Broker {
    /// Removes a partition's records before an offset, and returns the first offset left.
    pub(crate) async fn trim(
        &self,
        wanted: &TopicName,
        partition: u32,
        before: Offset,
    ) -> Result<Offset, Error> {
        let (topic, since) = (self.topic(wanted, partition, 0).await?, Instant::now());
        let trimmed = async {
            let plan = plan(&topic, partition)?;
            loop {
                let (kind, message) = match self.partition(plan).trim(before).await {
                    Ok((start, index)) => {
                        // Or a follower could still serve them after the answer.
                        self.cluster.replication().spread(plan, index).await;
                        return Ok(start);
                    }
                    Err(TrimError::Group(GroupError::Unavailable)) => {
                        self.cluster
                            .leader_again(plan, since)
                            .await
                            .map_err(Error::unavailable)?;
                        continue;
                    }
                    Err(error @ TrimError::Beyond { .. }) => {
                        (ErrorKind::OffsetOutOfRange, error.to_string())
                    }
                    Err(TrimError::Group(error @ (GroupError::Overloaded | GroupError::Full))) => {
                        (ErrorKind::Overloaded, format!("{error}; try again"))
                    }
                    Err(TrimError::Group(GroupError::Unknown)) => (
                        ErrorKind::NotConfirmed,
                        "no majority confirmed the trim, which may yet take effect; try again"
                            .into(),
                    ),
                };
                return Err(Error::new(kind, message));
            }
        };
        trimmed
            .await
            .map_err(|error| error.about(&topic, partition))
    }

    /// Applies every topic's retention, for as long as the node runs.
    pub async fn keep_topics(&self) -> Result<Infallible, Error> {
        self.cluster.joined().await;
        let catalog = self.cluster.catalog().await?;
        let (mut last_slow, mut version, mut topics) = (Instant::now(), None, Vec::new());
        loop {
            next_tick(TICK).await;
            let is_slow = last_slow.elapsed() >= SLOW_TICK;
            if is_slow {
                last_slow = Instant::now();
            }
            if version.replace(catalog.version()) != version {
                let with_pace = catalog.topics().into_iter().map(|topic| {
                    let (age, bytes) = topic.retention();
                    (bytes.is_some() || age.is_some_and(|age| age < BRIEF), topic)
                });
                topics = with_pace.collect();
            }
            let due = topics.iter().filter(|(is_fast, _)| *is_fast || is_slow);
            let due: Vec<_> = due.map(|(_, topic)| self.retain(topic)).collect();
            stream::iter(due)
                .buffer_unordered(CONCURRENT_PARTITIONS)
                .count()
                .await;
        }
    }

    /// What fails is done at a later tick.
    async fn retain(&self, topic: &Topic) {
        let ((age, bytes), mut trims) = (topic.retention(), Vec::new());
        let clock = self.cluster.replication().clock();
        let oldest_kept = age.map_or(i64::MIN, |age| clock.ago(age));
        for plan in &topic.partitions {
            let Some(replica) = self.replica(plan) else {
                continue;
            };
            let due = match self.decides(plan) {
                true => replica.due(oldest_kept, bytes).await,
                // Its log may have stopped short of the trim.
                false if self.cluster.replication().is_full(self.node()) => {
                    let start = self
                        .partition(plan)
                        .offsets()
                        .await
                        .map_or(0, |it| it.start);
                    replica
                        .shed()
                        .await
                        .and(replica.shed_before(start).await)
                        .map(|()| None)
                }
                false => replica.shed().await.map(|()| None),
            };
            let due = due.inspect_err(|error| {
                tracing::warn!(
                    "the retention of topic {:?} is held up: {error}",
                    topic.name
                )
            });
            if let Ok(Some(start)) = due {
                let partition = self.partition(plan);
                trims.push(async move { drop(partition.trim(start).await) });
            }
        }
        // This node's copy of the settings may be from before they were raised.
        let is_current = async {
            self.cluster
                .current_topic(&topic.name)
                .await
                .is_ok_and(|it| it.retention() == (age, bytes))
        };
        if !trims.is_empty() && is_current.await {
            stream::iter(trims)
                .buffer_unordered(CONCURRENT_PARTITIONS)
                .count()
                .await;
        }
    }
}
