//! Creates, lists, alters and deletes topics.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use millrace_error::{Error, ErrorKind};
use millrace_record::TopicId;

use crate::Freshness::{Current, Latest, Trusted};
use crate::metadata::unconfirmed;
use crate::names::{check_name, gone};
use crate::placer::{await_level, replica_count};
use crate::settings::{new_defaults, read_settings, setting_name};
use crate::terms::last_term;
use crate::wire::command::Kind;
use crate::wire::{AlterTopic, CreateTopic, MetadataRefusal, RemoveTopic, ReplicaOrigin};
use crate::{Assignment, Feature, MetadataClient, Placer, Topic};

const DEFAULT_PARTITIONS: u32 = 3;

/// A topic to create.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    /// The topic's name.
    pub name: String,
    /// 3 if missing.
    pub partitions: Option<u32>,
    /// 3 if missing. A smaller cluster gives the topic one on each node, and the rest once it has three nodes.
    pub replicas: Option<u32>,
    /// The nodes of its `partitions`, if the cluster is not to choose them.
    pub assignment: Assignment,
    /// Settings, as people write them.
    pub config: BTreeMap<String, String>,
    /// Succeeds if the topic exists.
    pub if_not_exists: bool,
}

/// Creates, lists, alters and deletes topics.
pub struct TopicAdmin {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) placer: Arc<Placer>,
}

impl TopicAdmin {
    /// Creates a topic and waits for its leaders. Returns the topic, and whether it is new.
    pub async fn create_topic(&self, new: NewTopic) -> Result<(Arc<Topic>, bool), Error> {
        check_name(&new.name)?;
        let config = read_settings(&new.config)?;
        let catalog = self.metadata.catalog(Current).await?;
        await_level(catalog).await;
        let placing = self.placer.placing.read().await;
        let id = TopicId::random();
        let proposal = {
            let state = catalog.state.read();
            let replicas = replica_count(&state, new.replicas)?;
            let count = new.partitions.unwrap_or(DEFAULT_PARTITIONS);
            let placer = &self.placer;
            let is_new = !state.topics.contains_key(&new.name);
            let place =
                || placer.propose(&state, (id, &new.name), count, replicas, &new.assignment);
            is_new.then(place).transpose()?
        };
        let name = new.name.clone();
        let origin = match new.replicas {
            _ if !self.metadata.supports(Feature::Level4) => ReplicaOrigin::Unrecorded,
            Some(_) => ReplicaOrigin::Chosen,
            None => ReplicaOrigin::Default,
        };
        let defaults = self.metadata.supports(Feature::Level4).then(new_defaults);
        let created = match proposal {
            Some((partitions, _proposal)) => {
                let create = CreateTopic {
                    id: id.to_string(),
                    name,
                    config,
                    defaults: defaults.unwrap_or_default(),
                    partitions,
                    replica_origin: origin.into(),
                    is_assigned: new.assignment.is_given(),
                };
                match self.metadata.change(Kind::CreateTopic(create)).await? {
                    MetadataRefusal::Overtaken => {
                        return Err(Error::unavailable(
                            "the cluster's nodes have just changed; try again",
                        ));
                    }
                    refusal => refusal == MetadataRefusal::None,
                }
            }
            None => false,
        };
        drop(placing);
        if !created && !new.if_not_exists {
            return Err(Error::new(
                ErrorKind::TopicExists,
                format!(
                    "topic {:?} exists already; choose another name, or pass --if-not-exists",
                    new.name
                ),
            ));
        }
        let topic = self.changed_topic(&new.name).await?;
        self.metadata.router.await_leaders(&topic.partitions).await;
        Ok((topic, created))
    }

    /// The topics whose names come after `after`, in order.
    pub async fn topics(&self, after: &str) -> Result<Vec<Arc<Topic>>, Error> {
        let state = self.metadata.catalog(Latest).await?.state.read();
        let later = (Bound::Excluded(after), Bound::Unbounded);
        let topics = state.topics.range::<str, _>(later);
        Ok(topics.map(|(_, topic)| topic.clone()).collect())
    }

    /// Sets some of a topic's settings, resets others and changes its number of replicas, all or none.
    pub async fn alter_topic(
        &self,
        name: &str,
        set: &BTreeMap<String, String>,
        reset: &[String],
        replicas: Option<u32>,
    ) -> Result<Arc<Topic>, Error> {
        let set = read_settings(set)?;
        let reset = reset.iter().map(|name| setting_name(name));
        let mut reset = reset.collect::<Result<Vec<_>, _>>()?;
        reset.sort_unstable();
        reset.dedup();
        if let Some(both) = reset.iter().find(|name| set.contains_key(*name)) {
            return Err(Error::invalid(format!(
                "{both} is both set and reset; do one or the other"
            )));
        }
        let topic = self.metadata.topic(name, Current).await?;
        let is_unsettled =
            topic.resize().is_some() || topic.partitions.len() > topic.partition_count() as usize;
        let policy = set.get("cleanup.policy");
        let compacts = policy.is_some_and(|it| it.contains("compact"));
        if is_unsettled && compacts && !topic.config.is_compacted() {
            return Err(Error::invalid(format!(
                "topic {name:?} is being resized or has draining partitions, which compaction would never empty; wait until they are gone"
            )));
        }
        let id = topic.id.to_string();
        self.placer.replica_count(replicas).await?;
        let alter = AlterTopic {
            id,
            set,
            reset,
            replicas,
            chooses_replicas: replicas.is_some() && self.metadata.supports(Feature::Level4),
        };
        match self.metadata.change(Kind::AlterTopic(alter)).await? {
            MetadataRefusal::None => self.changed_topic(name).await,
            _ => Err(gone(name)),
        }
    }

    /// Deletes a topic, if it has the id `only`.
    pub async fn delete_topic(&self, name: &str, only: Option<TopicId>) -> Result<(), Error> {
        let topic = self.metadata.topic(name, Current).await?;
        let id = topic.id.to_string();
        let deletion = match last_term(&self.metadata, &topic.partitions) {
            Some(last_term) => Kind::RemoveTopic(RemoveTopic { id, last_term }),
            None => Kind::DeleteTopic(id),
        };
        if only.is_none_or(|only| only == topic.id)
            && self.metadata.change(deletion).await? == MetadataRefusal::None
        {
            return Ok(());
        }
        Err(gone(name))
    }

    /// A topic after a change to it, when no error may say that nothing was changed.
    async fn changed_topic(&self, name: &str) -> Result<Arc<Topic>, Error> {
        let topic = self.metadata.topic(name, Trusted).await;
        topic.map_err(|_| unconfirmed())
    }
}
