//! The rights that looking at topics and changing them need.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_record::{NodeId, Offset, TopicId};

use super::Access;
use crate::broker::plan;
use crate::compaction::{check_policy, has_records};
use crate::{
    Assignment, Catalog, Error, ErrorKind, Leader, NewTopic, Override, PartitionState, Resource,
    Right, Topic, TopicName,
};

/// Where a partition is, as far as this node has heard.
pub struct Placement {
    /// Its nodes, in order of preference for leading.
    pub replicas: Vec<NodeId>,
    /// Its leader.
    pub leader: Option<Leader>,
}

/// A topic's name, or its id, which then counts.
type Named<'a> = (&'a str, Option<TopicId>);

fn find(catalog: Catalog, (name, id): Named) -> Option<Arc<Topic>> {
    id.map_or_else(|| catalog.topic(name), |id| catalog.topic_by_id(id))
}

impl Access {
    pub(super) fn on_topic(&self, right: Right, name: &str) -> Result<(), Error> {
        self.require(right, Resource::Topic, name)
    }

    pub(super) fn sees_topic(&self, name: &str) -> bool {
        self.may(Right::Describe, Resource::Topic, name)
    }

    /// A topic's settings, or if the caller is denied them, only the limit by which producers size their batches.
    pub fn settings_of(&self, topic: &Topic) -> BTreeMap<String, String> {
        let is_shown = !self.is_denied(Right::DescribeConfigs, Resource::Topic, &topic.name);
        let settings = topic
            .settings()
            .filter(|&(name, _)| is_shown || name == "max.message.bytes");
        settings
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// Looks topics up. One counts as missing only if the latest metadata that this node can get lacks it.
    ///
    /// A name that the caller has no right on is refused whether it exists or not.
    pub async fn find_topics(
        &self,
        named: &[Named<'_>],
    ) -> Result<Vec<Result<Option<Arc<Topic>>, Error>>, Error> {
        self.require_login()?;
        let has_all = |catalog: Catalog| named.iter().all(|&it| find(catalog, it).is_some());
        let catalog = self.broker.cluster.catalog_that(has_all).await?;
        Ok(named.iter().map(|&it| self.reveal(catalog, it)).collect())
    }

    /// The same for one topic, with its latest changes.
    pub async fn find_latest_topic(&self, named: Named<'_>) -> Result<Option<Arc<Topic>>, Error> {
        self.require_login()?;
        self.reveal(self.broker.cluster.latest_catalog().await?, named)
    }

    fn reveal(
        &self,
        catalog: Catalog,
        named @ (name, id): Named,
    ) -> Result<Option<Arc<Topic>>, Error> {
        match (find(catalog, named), id) {
            (Some(topic), Some(id)) if !self.sees_topic(&topic.name) => Err(self.denial(
                Resource::Topic,
                &format!("a right on the topic with the id {id}"),
            )),
            (found, Some(_)) => Ok(found),
            (found, None) => self.on_topic(Right::Describe, name).map(|()| found),
        }
    }

    /// A topic from this node's copy of the metadata.
    pub async fn topic(&self, name: &str) -> Result<Arc<Topic>, Error> {
        self.on_topic(Right::Describe, name)?;
        Ok(self.broker.cluster.topic(name, |_| true).await?)
    }

    /// Up to `limit` of the topics that the caller has a right on, whose names come after `after`, in order.
    pub async fn topics(&self, after: &str, limit: usize) -> Result<Vec<Arc<Topic>>, Error> {
        self.require_login()?;
        let topics = self.broker.cluster.topics(after).await?.into_iter();
        Ok(topics
            .filter(|it| self.sees_topic(&it.name))
            .take(limit)
            .collect())
    }

    /// A topic with its latest changes, and how each partition is doing. Unless `confirmed` the offsets may be a moment
    /// old, and no resting partition is woken.
    pub async fn describe(
        &self,
        name: &str,
        confirmed: bool,
    ) -> Result<(Arc<Topic>, Vec<PartitionState>), Error> {
        self.on_topic(Right::Describe, name)?;
        let topic = self.broker.cluster.latest_topic(name).await?;
        Ok((topic.clone(), self.broker.describe(&topic, confirmed).await))
    }

    /// One partition's leader, as far as this node has heard. Whoever has the topic may know.
    pub fn leader(&self, topic: &Topic, partition: u32) -> Option<Leader> {
        self.broker
            .cluster
            .replication()
            .leader(plan(topic, partition).ok()?.id)
    }

    /// The same for every partition, with its nodes.
    pub fn placements(&self, topic: &Topic) -> Vec<Placement> {
        let placements = topic.partitions.iter().map(|plan| Placement {
            replicas: plan.holders().map(|it| it.node).collect(),
            leader: self.broker.cluster.replication().leader(plan.id),
        });
        placements.collect()
    }

    /// The size of the batches in this node's replica of a partition, if it has one.
    pub fn replica_bytes(&self, topic: &Topic, partition: u32) -> Option<u64> {
        Some(self.broker.replica(plan(topic, partition).ok()?)?.bytes())
    }

    /// The first offset that this node's replica of a partition has, or 0 if it has no replica.
    pub fn known_start(&self, topic: &Topic, partition: u32) -> Offset {
        self.broker.known_start(topic, partition)
    }

    /// Creates a topic and waits for its leaders. Returns it, and whether it is new.
    pub async fn create_topic(&self, new: NewTopic) -> Result<(Arc<Topic>, bool), Error> {
        self.on_topic(Right::Create, &new.name)?;
        let (topic, is_new) = self.broker.cluster.create_topic(new).await?;
        if is_new || self.sees_topic(&topic.name) {
            return Ok((topic, is_new));
        }
        let message = format!(
            "topic {:?} exists already, and this user has no right on it; choose another name",
            topic.name
        );
        Err(Error::new(ErrorKind::TopicExists, message))
    }

    /// How many replicas a new topic gets that asks for this many, if it may.
    pub async fn replica_count(&self, asked: Option<u32>) -> Result<u32, Error> {
        self.require_login()?;
        Ok(self.broker.cluster.replica_count(asked).await?)
    }

    /// Checks that a topic with `present` partitions, or a new one with none, may come to have `count`.
    pub async fn check_growth(&self, present: usize, count: u32) -> Result<(), Error> {
        self.require_login()?;
        Ok(self.broker.cluster.check_growth(present, count).await?)
    }

    /// Checks that new partitions could be on these nodes.
    pub async fn check_assignment(&self, assignment: &Assignment) -> Result<(), Error> {
        self.require_login()?;
        Ok(self.broker.cluster.check_assignment(assignment).await?)
    }

    /// Whether a topic that the caller may create would differ from another only in `.` and `_`.
    pub async fn has_look_alike(&self, name: &str) -> Result<bool, Error> {
        self.on_topic(Right::Create, name)?;
        Ok(self.broker.cluster.catalog().await?.has_look_alike(name))
    }

    /// Whether a topic is compacted and has records, which growth would put out of the reach of their keys' later ones.
    pub async fn has_compacted_records(&self, topic: &Topic) -> Result<bool, Error> {
        self.on_topic(Right::Describe, &topic.name)?;
        Ok(topic.is_compacted() && has_records(&self.broker, topic).await?)
    }

    /// Sets some of a topic's settings, resets others and changes its number of replicas, all or none.
    pub async fn alter_topic(
        &self,
        name: &str,
        set: &BTreeMap<String, String>,
        reset: &[String],
        replicas: Option<u32>,
    ) -> Result<Arc<Topic>, Error> {
        if replicas.is_none() || !set.is_empty() || !reset.is_empty() {
            self.on_topic(Right::AlterConfigs, name)?;
        }
        replicas.map_or(Ok(()), |_| self.on_topic(Right::Alter, name))?;
        check_policy(&self.broker, name, set).await?;
        Ok(self
            .broker
            .cluster
            .alter_topic(name, set, reset, replicas)
            .await?)
    }

    /// Has `count` partitions take a topic's writes.
    pub async fn resize_topic(
        &self,
        name: &str,
        count: u32,
        overrides: Override,
        assignment: &Assignment,
    ) -> Result<Arc<Topic>, Error> {
        self.on_topic(Right::Alter, name)?;
        self.broker.resize(name, count, overrides, assignment).await
    }

    /// Removes a partition's records before an offset, and returns the first offset left.
    pub async fn trim(
        &self,
        topic: &TopicName,
        partition: u32,
        before: Offset,
    ) -> Result<Offset, Error> {
        self.on_topic(Right::Delete, &topic.name)?;
        self.broker.trim(topic, partition, before).await
    }

    /// Deletes a topic.
    pub async fn delete_topic(&self, topic: &TopicName) -> Result<(), Error> {
        self.on_topic(Right::Delete, &topic.name)?;
        Ok(self
            .broker
            .cluster
            .delete_topic(&topic.name, topic.id)
            .await?)
    }
}
