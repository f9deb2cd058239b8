//! Lists, describes and deletes groups without joining them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use millrace_cluster::Freshness::Local;
use millrace_cluster::MetadataClient;
use millrace_coordinator::unpack;
use millrace_coordinator::wire::{self, Description, Partition, command, question};
use millrace_error::{Error, ErrorKind};
use millrace_partition::Isolation;
use millrace_record::{NodeId, Offset};
use millrace_topics::{CONCURRENT_PARTITIONS, Fetcher, Partitions, TopicName};

use crate::barriers::{Commits, Lookout, commits};
use crate::{Lag, Listing, Shards, TopicPartition, topics_of};

/// How many names are searched for a likely misspelling of a missing group's name.
const NAMES_SEARCHED: usize = 1000;

/// A group in detail.
#[derive(Debug)]
pub struct GroupDescription {
    /// Its name, phase and assignor.
    pub summary: Description,
    /// The node that leads its shard.
    pub coordinator: NodeId,
    /// In the order in which they joined.
    pub members: Vec<GroupMember>,
    /// Every partition of its topics, in order.
    pub progress: Vec<GroupProgress>,
}

/// One member of a group.
#[derive(Debug)]
pub struct GroupMember {
    /// Its id.
    pub id: String,
    /// Its label.
    pub client_id: String,
    /// The topics that it subscribes to.
    pub topics: Vec<String>,
    /// What it owns.
    pub partitions: Vec<TopicPartition>,
    /// Rises whenever the member's partitions change.
    pub epoch: u64,
}

/// How far a group has got in one partition.
#[derive(Debug)]
pub struct GroupProgress {
    /// The partition.
    pub partition: TopicPartition,
    /// The next offset to read.
    pub committed: Option<Offset>,
    /// The next to be written, if the partition has a leader.
    pub end: Option<Offset>,
    /// How far behind the group is, if the partition has a leader.
    pub lag: Option<Lag>,
    /// The partition of the same topic whose barrier holds this partition's owner back, after a resize.
    pub waiting_for: Option<u32>,
}

/// Lists, describes and deletes groups.
#[allow(missing_docs, reason = "the types say it")]
pub struct GroupAdmin {
    pub metadata: Arc<MetadataClient>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
    pub fetcher: Arc<Fetcher>,
}

impl GroupAdmin {
    /// A page of the groups whose names pass `is_seen`, in order.
    pub async fn list(
        &self,
        listing: Listing<'_>,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<Vec<Description>, Error> {
        let question = |limit| question::Kind::List(wire::List { limit });
        let named = |reply: wire::Reply| reply.groups.into_iter().map(|it| (it.name.clone(), it));
        let groups = self.shards.list(listing, question, named, is_seen).await?;
        Ok(groups.into_iter().map(|(_, group)| group).collect())
    }

    /// A group's members and progress. Waits for no partition's election.
    pub async fn describe_group(
        &self,
        group: &str,
        confirmed: bool,
    ) -> Result<GroupDescription, Error> {
        let Some(mut summary) = self.shards.group(group).await? else {
            return Err(self.no_group(group).await);
        };
        let coordinator = self.shards.coordinator(group).await?;
        let topics = topics_of(&summary, self.metadata.catalog(Local).await?);
        let by_serial: HashMap<_, _> = topics.iter().map(|it| (it.serial, it)).collect();
        let mut members = Vec::from_iter(std::mem::take(&mut summary.members));
        members.sort_by_key(|(_, member)| member.joined);
        let streamed = members.iter().filter(|(_, it)| it.polling.is_none());
        let fed = streamed.flat_map(|(_, it)| unpack(&it.owned)).collect();
        let members = members.into_iter().map(|(id, member)| {
            let profile = member.profile.unwrap_or_default();
            let owned = unpack(&member.owned);
            let named =
                |it: Partition| Some(TopicPartition::of(by_serial.get(&it.topic)?, it.index));
            GroupMember {
                id,
                client_id: profile.client_id,
                topics: profile.topics,
                partitions: owned.into_iter().filter_map(named).collect(),
                epoch: member.epoch,
            }
        });
        let offsets = commits(&std::mem::take(&mut summary.offsets));
        Ok(GroupDescription {
            members: members.chain(classic_members(&summary)).collect(),
            progress: self.progress(&topics, &offsets, &fed, confirmed).await?,
            coordinator,
            summary,
        })
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let route = self.shards.route(group).await?;
        let delete = command::Kind::Delete(wire::Delete::default());
        match route.propose(delete).await {
            Err(error) if error.kind == ErrorKind::GroupNotFound => Err(self.no_group(group).await),
            done => done,
        }
    }

    /// Only the partitions that are `fed` to a member's stream wait at barriers.
    async fn progress(
        &self,
        topics: &[wire::Topic],
        offsets: &Commits,
        fed: &HashSet<Partition>,
        confirmed: bool,
    ) -> Result<Vec<GroupProgress>, Error> {
        let lookout = &Lookout::new(self.fetcher.clone(), Isolation::Committed);
        let catalog = self.metadata.catalog(Local).await?;
        let mut asked = Vec::new();
        for topic in topics {
            let current = catalog.resolve(&topic.name, topic.serial).found();
            for partition in topic.all() {
                let plans = current.as_ref().map(|topic| &topic.partitions);
                let plan = plans.and_then(|plans| plans.get(partition.index as usize));
                let way = plan.map(|plan| self.partitions.partition(plan));
                let committed = offsets.get(&partition).copied();
                let index = partition.index;
                let initial_offset = current.as_ref().map_or(0, |it| it.initial_offset(index));
                let held_back = current.clone().filter(|_| fed.contains(&partition));
                let partition = TopicPartition::of(topic, index);
                asked.push(async move {
                    let range = async { way.as_ref()?.look(confirmed).await.ok() }.await;
                    let lag = async {
                        Lag::measure(way.as_ref()?, range.clone()?, initial_offset, committed).await
                    };
                    let lag = lag.await;
                    let waiting_for = async {
                        let topic = held_back?;
                        let range = range.as_ref()?;
                        let next = Some(committed.unwrap_or(0).max(range.start))
                            .filter(|&it| it < range.end)?;
                        let barriers = topic.predecessors(topic.epoch_at(index, next), index);
                        Some(lookout.first_unread(&topic, offsets, barriers).await?.1)
                    };
                    let waiting_for = waiting_for.await;
                    GroupProgress {
                        partition,
                        committed,
                        end: range.map(|it| it.end),
                        lag,
                        waiting_for,
                    }
                });
            }
        }
        let progress = stream::iter(asked).buffered(CONCURRENT_PARTITIONS);
        Ok(progress.collect().await)
    }

    async fn no_group(&self, group: &str) -> Error {
        let listing = Listing::after("", NAMES_SEARCHED);
        let others = self.list(listing, |_| true).await.unwrap_or_default();
        let names = others.iter().map(|other| other.name.as_str());
        let advice = match self.metadata.suggest(group, names) {
            Some(other) => format!("did you mean {other:?}?"),
            None => "see `millrace group list`".into(),
        };
        let message = format!("group {group:?} does not exist; {advice}");
        Error::new(ErrorKind::GroupNotFound, message)
    }
}

/// A classic group's members, with their leader's assignments as far as those can be decoded.
fn classic_members(group: &Description) -> Vec<GroupMember> {
    let Some(rebalance) = &group.rebalance else {
        return Vec::new();
    };
    let mut members = Vec::from_iter(&group.classic_members);
    members.sort_by_key(|(_, member)| member.joined);
    let members = members.into_iter().map(|(id, member)| {
        let consumer = rebalance.is_of_consumers().then_some(member);
        let synced = consumer.filter(|_| rebalance.is_synced);
        let mut partitions = Vec::new();
        for (name, indexes) in synced.into_iter().flat_map(|it| it.partitions()) {
            for partition in indexes {
                let name = name.clone();
                let id = None;
                let topic = TopicName { name, id };
                partitions.push(TopicPartition { topic, partition });
            }
        }
        GroupMember {
            id: id.clone(),
            client_id: member.client_id.clone(),
            topics: consumer.map(|it| it.topics()).unwrap_or_default(),
            partitions,
            epoch: rebalance.generation as u64,
        }
    });
    members.collect()
}
