//! The rights needed to look at topics and to change them.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_auth::Principal;
use millrace_cluster::Freshness::{Latest, Local, Trusted};
use millrace_cluster::Right::{Alter, AlterConfigs, Create, Delete, Describe, DescribeConfigs};
use millrace_cluster::{Assignment, Catalog, MetadataClient, Placer, Resource, Topic, TopicAdmin};
use millrace_error::{Error, ErrorKind};
use millrace_record::{NodeId, Offset, TopicId};
use millrace_replication::Replication;
use millrace_topics::{Partitions, ResizeController, TopicName, check_policy, has_records, plan};

use crate::{Leader, NewTopic, Override, PartitionState};

/// Where a partition is, as far as this node has heard.
pub struct Placement {
    /// The partition's nodes, in order of preference for leading.
    pub replicas: Vec<NodeId>,
    /// The partition's leader.
    pub leader: Option<Leader>,
}

/// A topic's name or id. If the id is given, the name is ignored.
type NameOrId<'a> = (&'a str, Option<TopicId>);

fn find(catalog: &Catalog, (name, id): NameOrId) -> Option<Arc<Topic>> {
    id.map_or_else(|| catalog.topic(name), |id| catalog.topic_by_id(id))
}

/// What one caller can do with topics.
#[derive(Clone, Copy)]
pub struct TopicsApi<'a> {
    pub(super) who: &'a Principal,
    pub(super) metadata: &'a MetadataClient,
    pub(super) replication: &'a Replication,
    pub(super) admin: &'a TopicAdmin,
    pub(super) placer: &'a Placer,
    pub(super) partitions: &'a Partitions,
    pub(super) resizes: &'a ResizeController,
}

impl TopicsApi<'_> {
    /// A topic's settings, or if the caller is denied them, only the limit by which producers size their batches.
    pub fn settings_of(self, topic: &Topic) -> BTreeMap<String, String> {
        let who = self.who;
        let settings = topic.config.shown();
        let is_shown = !who.is_denied(DescribeConfigs, Resource::Topic, &topic.name);
        let shown = settings.filter(|&(name, _)| is_shown || name == "max.message.bytes");
        BTreeMap::from_iter(shown.map(|(name, value)| (name.into(), value.into())))
    }

    /// Looks topics up. A topic counts as missing only if the latest metadata that this node can get lacks the topic.
    ///
    /// A name that the caller has no right on is refused whether it exists or not.
    pub async fn find_topics(
        self,
        named: &[NameOrId<'_>],
    ) -> Result<Vec<Result<Option<Arc<Topic>>, Error>>, Error> {
        self.who.require_login()?;
        let has_all = |catalog: &Catalog| named.iter().all(|&it| find(catalog, it).is_some());
        let catalog = self.metadata.catalog_that(has_all).await?;
        Ok(named.iter().map(|&it| self.reveal(catalog, it)).collect())
    }

    /// Brings this node's copy of the metadata up to the latest that it can get.
    pub async fn catch_up(self) -> Result<(), Error> {
        self.who.require_login()?;
        self.metadata.catalog(Latest).await.map(drop)
    }

    /// Looks one topic up in this node's copy as it stands. Rights are checked as in [`find_topics`](Self::find_topics).
    pub async fn find_local_topic(self, named: NameOrId<'_>) -> Result<Option<Arc<Topic>>, Error> {
        self.who.require_login()?;
        self.reveal(self.metadata.catalog(Local).await?, named)
    }

    fn reveal(self, catalog: &Catalog, (name, id): NameOrId) -> Result<Option<Arc<Topic>>, Error> {
        let found = find(catalog, (name, id));
        match (&found, id) {
            (Some(topic), Some(id)) if !self.who.sees(Resource::Topic, &topic.name) => {
                let lack = format!("a right on the topic with the id {id}");
                return Err(self.who.denial(Resource::Topic, &lack));
            }
            (_, Some(_)) => {}
            (_, None) => self.who.require(Describe, Resource::Topic, name)?,
        }
        Ok(found)
    }

    /// A topic from this node's copy of the metadata.
    pub async fn topic(self, name: &str) -> Result<Arc<Topic>, Error> {
        self.who.require(Describe, Resource::Topic, name)?;
        self.metadata.topic(name, Trusted).await
    }

    /// Up to `limit` of the topics that the caller has a right on, whose names come after `after`, in order.
    pub async fn list(self, after: &str, limit: usize) -> Result<Vec<Arc<Topic>>, Error> {
        self.who.require_login()?;
        let topics = self.admin.topics(after).await?.into_iter();
        let seen = topics.filter(|it| self.who.sees(Resource::Topic, &it.name));
        Ok(seen.take(limit).collect())
    }

    /// A topic with its latest changes, and how each partition is doing. Unless `confirmed` the offsets may be a moment
    /// old, and no hibernating partition is woken.
    pub async fn describe(
        self,
        name: &str,
        confirmed: bool,
    ) -> Result<(Arc<Topic>, Vec<PartitionState>), Error> {
        self.who.require(Describe, Resource::Topic, name)?;
        let topic = self.metadata.topic(name, Latest).await?;
        let states = self.partitions.describe(&topic, confirmed).await;
        Ok((topic, states))
    }

    /// One partition's leader, as far as this node has heard. A caller who could look the topic up may know.
    pub fn leader(self, topic: &Topic, partition: u32) -> Option<Leader> {
        let plan = plan(topic, partition).ok()?;
        self.replication.leader(plan.id)
    }

    /// The node to send a write to while a partition's election waits behind many others.
    pub fn next_leader(self, topic: &Topic, partition: u32) -> Option<NodeId> {
        self.replication.next_leader(plan(topic, partition).ok()?)
    }

    /// Puts a partition's election, if it needs one, before those that no writer waits for.
    pub fn hurry_election(self, topic: &Topic, partition: u32) {
        if let Ok(plan) = plan(topic, partition) {
            self.replication.hurry_election(plan.id);
        }
    }

    /// Rises after every change of a topic, a right or a leader.
    pub async fn version(self) -> Result<u64, Error> {
        let catalog = self.metadata.catalog(Local).await?;
        Ok(catalog.version() + self.replication.leaders_version())
    }

    /// Gives the partitions that have just been created a few seconds to elect their first leaders.
    pub async fn await_first_leaders(self, topics: &[&Topic]) {
        self.partitions.await_first_leaders(topics).await;
    }

    /// Every partition's nodes and leader, as far as this node has heard.
    pub fn placements(self, topic: &Topic) -> Vec<Placement> {
        let placements = topic.partitions.iter().map(|plan| Placement {
            replicas: plan.holders().map(|it| it.node).collect(),
            leader: self.replication.leader(plan.id),
        });
        placements.collect()
    }

    /// The size of the batches in this node's replica of a partition, if it has one.
    pub fn replica_bytes(self, topic: &Topic, partition: u32) -> Option<u64> {
        let replica = self.partitions.replica(plan(topic, partition).ok()?)?;
        Some(replica.log.bytes())
    }

    /// The first offset that this node's replica of a partition has, or 0 if it has no replica.
    pub fn known_start(self, topic: &Topic, partition: u32) -> Offset {
        self.partitions.known_start(topic, partition)
    }

    /// Creates a topic and waits for its leaders. Returns the topic, and whether the topic is new.
    pub async fn create_topic(self, new: NewTopic) -> Result<(Arc<Topic>, bool), Error> {
        self.who.require(Create, Resource::Topic, &new.name)?;
        let (topic, is_new) = self.admin.create_topic(new).await?;
        if is_new || self.who.sees(Resource::Topic, &topic.name) {
            return Ok((topic, is_new));
        }
        let message = format!(
            "topic {:?} exists already, and this user has no right on it; choose another name",
            topic.name
        );
        Err(Error::new(ErrorKind::TopicExists, message))
    }

    /// The replication factor of a new topic that asks for `asked` replicas, or why that number is refused.
    pub async fn replica_count(self, asked: Option<u32>) -> Result<u32, Error> {
        self.who.require_login()?;
        self.placer.replica_count(asked).await
    }

    /// Checks that a topic with `present` partitions, or a new one with none, may come to have `count`.
    pub async fn check_growth(self, present: usize, count: u32) -> Result<(), Error> {
        self.who.require_login()?;
        self.placer.check_growth(present, count).await
    }

    /// Checks that new partitions could be on these nodes.
    pub async fn check_assignment(self, assignment: &Assignment) -> Result<(), Error> {
        self.who.require_login()?;
        self.placer.check_assignment(assignment).await
    }

    /// Whether a topic that the caller may create would differ from another only in `.` and `_`.
    pub async fn has_look_alike(self, name: &str) -> Result<bool, Error> {
        self.who.require(Create, Resource::Topic, name)?;
        Ok(self.metadata.catalog(Local).await?.has_look_alike(name))
    }

    /// Whether a topic is compacted and has records. After growth, later records of their keys could not replace them.
    pub async fn has_compacted_records(self, topic: &Topic) -> Result<bool, Error> {
        self.who.require(Describe, Resource::Topic, &topic.name)?;
        Ok(topic.config.is_compacted() && has_records(self.partitions, topic).await?)
    }

    /// Sets some of a topic's settings, resets others and changes its number of replicas, all or none.
    pub async fn alter_topic(
        self,
        name: &str,
        set: &BTreeMap<String, String>,
        reset: &[String],
        replicas: Option<u32>,
    ) -> Result<Arc<Topic>, Error> {
        if replicas.is_none() || !set.is_empty() || !reset.is_empty() {
            self.who.require(AlterConfigs, Resource::Topic, name)?;
        }
        replicas.map_or(Ok(()), |_| self.who.require(Alter, Resource::Topic, name))?;
        check_policy(self.partitions, name, set).await?;
        self.admin.alter_topic(name, set, reset, replicas).await
    }

    /// Has `count` partitions take a topic's writes.
    pub async fn resize_topic(
        self,
        name: &str,
        count: u32,
        overrides: Override,
        assignment: &Assignment,
    ) -> Result<Arc<Topic>, Error> {
        self.who.require(Alter, Resource::Topic, name)?;
        let resizing = self.resizes.resize(name, count, overrides, assignment);
        resizing.await
    }

    /// Removes a partition's records before an offset, and returns the first offset left.
    pub async fn trim(
        self,
        topic: &TopicName,
        partition: u32,
        before: Offset,
    ) -> Result<Offset, Error> {
        self.who.require(Delete, Resource::Topic, &topic.name)?;
        self.partitions.trim(topic, partition, before).await
    }

    /// Gives up damaged batches that no replica has intact, and returns their offsets.
    pub async fn discard_lost(
        self,
        topic: &TopicName,
        partition: u32,
        offset: Offset,
    ) -> Result<std::ops::Range<Offset>, Error> {
        self.who.require(Delete, Resource::Topic, &topic.name)?;
        self.partitions.discard_lost(topic, partition, offset).await
    }

    /// Deletes a topic.
    pub async fn delete_topic(self, topic: &TopicName) -> Result<(), Error> {
        self.who.require(Delete, Resource::Topic, &topic.name)?;
        self.admin.delete_topic(&topic.name, topic.id).await
    }
}
