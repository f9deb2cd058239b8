//! Finds topics and offsets, and puts questions to a partition through changes of its leader.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use millrace_cluster::Freshness::Trusted;
use millrace_cluster::{Cluster, Deadline, Feature, LeaderRouter, MetadataClient, Repeat, Topic};
use millrace_error::{Error, ErrorKind};
use millrace_partition::{Found, Isolation, Partition, PartitionReplica, ReadError};
use millrace_record::{NodeId, Offset, TopicId};
use millrace_replication::{GroupPlan, Replication};

/// Partitions that one request asks at once.
pub const CONCURRENT_PARTITIONS: usize = 128;

/// How a request names a topic.
#[derive(Clone, Debug)]
pub struct TopicName {
    /// The name.
    pub name: String,
    /// The id that the topic must have.
    pub id: Option<TopicId>,
}

impl From<&Topic> for TopicName {
    fn from(topic: &Topic) -> Self {
        let name = topic.name.clone();
        let id = Some(topic.id);
        Self { name, id }
    }
}

/// How a partition is doing.
#[derive(Clone, Debug, Default)]
pub struct PartitionState {
    /// The partition's nodes, in order of preference for leading.
    pub replicas: Vec<NodeId>,
    /// The leader, with the log start offset and the high watermark.
    pub led: Option<(NodeId, Range<Offset>)>,
    /// The in-sync replicas.
    pub in_sync: Vec<NodeId>,
    /// When a Kafka client last wrote to the partition.
    pub kafka_write_ms: Option<i64>,
}

/// An offset to look for.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The first offset that can be read.
    Start,
    /// The offset after the last record that can be read.
    End,
    /// The offset of the first record with at least this timestamp.
    Time(i64),
    /// The offset of the first record with the latest timestamp.
    Latest,
}

/// The way to every topic's partitions, on whichever nodes they are.
#[allow(missing_docs, reason = "the types say it")]
pub struct Partitions {
    pub(crate) metadata: Arc<MetadataClient>,
    router: Arc<LeaderRouter>,
    replication: Arc<Replication>,
}

impl Partitions {
    /// The partitions of a node's cluster.
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            metadata: cluster.metadata.clone(),
            router: cluster.router.clone(),
            replication: cluster.replication.clone(),
        }
    }

    /// Finds one offset in each of `partitions`, or in all if none is named. The answers are linearizable.
    pub async fn find_offsets(
        &self,
        wanted: &TopicName,
        mut partitions: Vec<u32>,
        target: Target,
        isolation: Isolation,
    ) -> Result<Vec<(u32, Result<Found, Error>)>, Error> {
        let last = partitions.iter().copied().max().unwrap_or(0);
        let topic = self.topic(wanted, last, 0).await?;
        if partitions.is_empty() {
            partitions.extend(0..topic.partitions.len() as u32);
        }
        let at = |offset| Found {
            offset,
            timestamp: None,
        };
        let find = |partition: Partition| async move {
            let partition = partition.isolated(isolation);
            match target {
                Target::Start => Ok(at(partition.offsets().await?.start)),
                Target::End => Ok(at(partition.offsets().await?.end)),
                Target::Time(timestamp) => partition.search(timestamp).await,
                Target::Latest => partition.latest().await,
            }
        };
        let topic = &topic;
        let since = Some(Instant::now());
        let each = stream::iter(partitions).map(|partition| async move {
            let found = match topic.freed_at(partition) {
                Some(offset) => Ok(at(offset)),
                None => self.ask(topic, partition, since, find).await,
            };
            (partition, found)
        });
        Ok(each.buffered(CONCURRENT_PARTITIONS).collect().await)
    }

    /// The last term up to `term` in which a partition stored anything, and the offset after its records.
    pub async fn term_end(
        &self,
        topic: &Topic,
        partition: u32,
        term: u64,
    ) -> Result<(u64, Offset), Error> {
        let find = |partition: Partition| async move { partition.term_end(term).await };
        self.ask(topic, partition, None, find).await
    }

    /// Finds a topic. This node's copy of the metadata will do if it has `partition` and `layout_epoch`.
    pub async fn topic(
        &self,
        wanted: &TopicName,
        partition: u32,
        layout_epoch: u32,
    ) -> Result<Arc<Topic>, Error> {
        let is_wanted = |topic: &Topic| wanted.id.is_none_or(|id| id == topic.id);
        let fresh = |topic: &Topic| {
            is_wanted(topic)
                && (partition as usize) < topic.partitions.len()
                && layout_epoch <= topic.layout_epoch()
        };
        let finding = self.metadata.topic_that(&wanted.name, Trusted, fresh);
        let topic = finding.await?;
        if !is_wanted(&topic) {
            let message = format!(
                "topic {:?} has the id {} now; the one that was meant has been deleted",
                topic.name, topic.id
            );
            return Err(Error::new(ErrorKind::TopicNotFound, message));
        }
        Ok(topic)
    }

    /// Gives the partitions that have just been created a few seconds to elect their first leaders.
    pub async fn await_first_leaders(&self, topics: &[&Topic]) {
        let plans = Vec::from_iter(topics.iter().flat_map(|topic| &topic.partitions));
        self.router.await_first_leaders(&plans).await;
    }

    /// The way to one partition.
    pub fn partition(&self, plan: &GroupPlan) -> Partition {
        Partition::new(self.replication.clone(), plan.id)
    }

    /// This node's replica of a partition, if it has one.
    pub fn replica(&self, plan: &GroupPlan) -> Option<Arc<PartitionReplica>> {
        self.replication.replicas().machine(plan.id)
    }

    /// Whether this node decides a partition's trims and delete horizon. A leader whose majority is behind does not,
    /// because its proposals would keep the other partitions waiting.
    pub fn decides(&self, plan: &GroupPlan) -> bool {
        let leadership = self.router.leadership(plan);
        leadership.is_some_and(|it| it.is_prompt)
    }

    /// The first offset that this node's replica of a partition has, or 0 if it has no replica.
    pub fn known_start(&self, topic: &Topic, partition: u32) -> Offset {
        let plan = plan(topic, partition).ok();
        let progress = plan.and_then(|it| self.partition(it).progress());
        progress.map_or(0, |progress| progress.offsets().start)
    }

    /// Asks the leader of each of a topic's partitions. Waits for no election.
    ///
    /// Unless `confirmed`, the offsets may be a moment old, and no hibernating partition is woken.
    pub async fn describe(&self, topic: &Topic, confirmed: bool) -> Vec<PartitionState> {
        let describe = |partition: usize| async move {
            let plan = &topic.partitions[partition];
            let replicas: Vec<_> = plan.holders().map(|member| member.node).collect();
            let status = self.partition(plan).status(confirmed).await.ok();
            let leader = self.replication.leader(plan.id);
            let Some((status, leader)) = status.zip(leader) else {
                return PartitionState {
                    replicas,
                    ..PartitionState::default()
                };
            };
            let mut in_sync = replicas.clone();
            in_sync.retain(|node| leader.in_sync.contains(node));
            PartitionState {
                replicas,
                led: Some((leader.member.node, status.offsets)),
                kafka_write_ms: status.kafka_write_ms,
                in_sync,
            }
        };
        let states = stream::iter(0..topic.partitions.len()).map(describe);
        states.buffered(CONCURRENT_PARTITIONS).collect().await
    }

    /// Asks a partition, retrying on a leader change. The wait for a leader counts from `since` or the first failure.
    pub async fn ask<T, F: Future<Output = Result<T, ReadError>>>(
        &self,
        topic: &Topic,
        partition: u32,
        since: Option<Instant>,
        call: impl Fn(Partition) -> F,
    ) -> Result<T, Error> {
        let router = &self.router;
        let deadline = Deadline::Election(since);
        let answer = async {
            let plan = plan(topic, partition)?;
            let attempt = |_| call(self.partition(plan));
            router.call(plan, Repeat::Always, deadline, attempt).await
        };
        let error = match answer.await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        // A partition that is being deleted fails in other ways first.
        match self.topic(&topic.into(), 0, 0).await {
            Err(deleted) if deleted.kind == ErrorKind::TopicNotFound => Err(deleted),
            _ => Err(error.about(&topic.name, partition)),
        }
    }

    /// Removes a partition's records before an offset, and returns the first offset left.
    pub async fn trim(
        &self,
        wanted: &TopicName,
        partition: u32,
        before: Offset,
    ) -> Result<Offset, Error> {
        let topic = self.topic(wanted, partition, 0).await?;
        let router = &self.router;
        let trimmed = async {
            let plan = plan(&topic, partition)?;
            let way = self.partition(plan);
            let deadline = Deadline::Election(None);
            let trimming = router.call(plan, Repeat::IfUnled, deadline, |_| way.trim(before));
            let (start, index) = trimming.await??;
            // Followers must learn of the trim first, or a follower could still serve the records after the answer.
            self.replication.spread(plan, index).await;
            Ok::<_, Error>(start)
        };
        trimmed.await.map_err(|it| it.about(&topic.name, partition))
    }

    /// Gives up the damaged batches from `offset` on that no replica has intact, and returns their offsets.
    pub async fn discard_lost(
        &self,
        wanted: &TopicName,
        partition: u32,
        offset: Offset,
    ) -> Result<Range<Offset>, Error> {
        self.metadata.require(Feature::Level4).await?;
        let topic = self.topic(wanted, partition, 0).await?;
        let discarded = async {
            let plan = plan(&topic, partition)?;
            let way = self.partition(plan);
            let discard = |_| way.discard_lost(offset);
            let discarding =
                self.router
                    .call(plan, Repeat::IfUnled, Deadline::Election(None), discard);
            Ok::<_, Error>(discarding.await?.unwrap_or(offset..offset))
        };
        discarded
            .await
            .map_err(|it| it.about(&topic.name, partition))
    }
}

/// The Raft group of one of a topic's partitions.
pub fn plan(topic: &Topic, partition: u32) -> Result<&GroupPlan, Error> {
    topic.partitions.get(partition as usize).ok_or_else(|| {
        let last = topic.partitions.len().saturating_sub(1);
        let message = format!("it does not exist; use a partition from 0 to {last}");
        Error::new(ErrorKind::PartitionNotFound, message)
    })
}
