//! Commits, reads, lists, describes and deletes groups without joining them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use millrace_cluster::Feature;
use millrace_coordinator::unpack;
use millrace_coordinator::wire::{self, Claim, Description, Partition, Refusal, command, question};
use millrace_record::{NodeId, Offset};
use millrace_replication::GroupPlan;

use super::barriers::{Commits, Lookout, commits};
use super::{Failure, GroupOffset, Lag, Route, TopicPartition, fact, topics_of};
use crate::broker::{CONCURRENT_PARTITIONS, plan};
use crate::{Broker, Error, ErrorKind, Isolation, Topic, TopicName};

/// How many names are searched for one like that of a missing group.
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
    pub progress: Vec<Progress>,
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
    /// Rises whenever that changes.
    pub epoch: u64,
}

/// How far a group has got in one partition.
#[derive(Debug)]
pub struct Progress {
    /// The partition.
    pub partition: TopicPartition,
    /// The next offset to read.
    pub committed: Option<Offset>,
    /// The next to be written, if the partition has a leader.
    pub end: Option<Offset>,
    /// How far behind the group is, if the partition has a leader.
    pub lag: Option<Lag>,
    /// The partition of the same topic that its owner is held back for, since a resize.
    pub waiting_for: Option<u32>,
}

/// A group's offsets, each list in order of topic and partition.
#[derive(Debug, Default)]
pub struct GroupOffsets {
    /// Those that count.
    pub committed: Vec<GroupOffset>,
    /// Those that will, if their transactions commit.
    pub pending: Vec<GroupOffset>,
    /// Those that count only for Kafka's clients.
    pub negative: Vec<GroupOffset>,
}

impl Broker {
    /// Stores offsets for a group that has no members, all or none.
    pub(crate) async fn commit_offsets(
        &self,
        group: &str,
        offsets: Vec<GroupOffset>,
    ) -> Result<(), Error> {
        let route = self.route(group).await?;
        if offsets.is_empty() {
            return Err(Error::invalid(
                "there is no offset to commit; give at least one",
            ));
        }
        let commit = self.prepare_commit(&offsets).await?;
        self.check_ends(&Vec::from_iter(&offsets)).await?;
        route.propose(command::Kind::Commit(commit)).await
    }

    /// Stores offsets for a member without a stream, or from outside. As in Kafka, any offset will do.
    ///
    /// It returns the outcome of each. An offset of another member's partition is refused as if its epoch were stale.
    pub(crate) async fn commit_as(
        &self,
        group: &str,
        claim: Option<Claim>,
        offsets: &[GroupOffset],
    ) -> Result<Vec<Result<(), Refusal>>, Failure> {
        let route = self.route(group).await?;
        let mut commit = wire::Commit {
            claim,
            from_kafka: self.cluster.supports(Feature::Level4),
            ..self.prepare_commit(offsets).await?
        };
        let submitted = route.submit(command::Kind::Commit(commit.clone())).await;
        let (Err(Failure::Refused(Refusal::NotOwner)), Some(claim)) = (&submitted, &commit.claim)
        else {
            return submitted.map(|_| vec![Ok(()); offsets.len()]);
        };
        let members = route.describe().await?.unwrap_or_default().members;
        let member = members.get(&claim.member);
        let found = member.and_then(|it| Some((it, it.polling.as_ref()?.stale_refusal())));
        let (member, stale) = found.ok_or(Failure::Refused(Refusal::NoMember))?;
        let owned: HashSet<_> = members.values().flat_map(|it| unpack(&it.owned)).collect();
        let judge = |offset: &wire::Offset| match offset.partition {
            Some(it) if member.is_barred_from(&it, owned.contains(&it)) => Err(stale),
            _ => Ok(()),
        };
        let outcomes = commit.offsets.iter().map(judge).collect();
        commit.offsets.retain(|offset| judge(offset).is_ok());
        match route.submit(command::Kind::Commit(commit)).await {
            Err(Failure::Refused(Refusal::NotOwner)) => Err(Failure::Refused(stale)),
            submitted => submitted.map(|_| outcomes),
        }
    }

    /// Removes a group's offsets in some partitions of a topic that none of its members reads.
    pub(crate) async fn forget_offsets(
        &self,
        group: &str,
        topic: &str,
        indexes: Vec<u32>,
    ) -> Result<(), Failure> {
        let (route, topic) = (self.route(group).await?, topic.into());
        let forget = command::Kind::Forget(wire::Forget { topic, indexes });
        route.submit(forget).await.map(drop)
    }

    /// The node that leads a group's shard. Even a name that no group may have has one, which then refuses it.
    pub(crate) async fn coordinator(&self, group: &str) -> Result<NodeId, Error> {
        let (broker, plan) = (self, self.cluster.catalog().await?.shard_of(group));
        let route = Route {
            broker,
            group,
            plan,
        };
        route.leader().await
    }

    /// All that the coordinator has of a group, if it exists.
    pub(crate) async fn group(&self, group: &str) -> Result<Option<Description>, Error> {
        self.route(group).await?.describe().await
    }

    pub(crate) async fn prepare_commit(
        &self,
        offsets: &[GroupOffset],
    ) -> Result<wire::Commit, Error> {
        let (mut topics, mut stored) = (BTreeMap::new(), Vec::new());
        for offset in offsets {
            if offset.negative.is_some() && !self.cluster.supports(Feature::Level4) {
                let message = "an offset cannot be negative until every node has been upgraded";
                return Err(Error::new(ErrorKind::OffsetOutOfRange, message));
            }
            let index = offset.partition.partition;
            let topic = self.topic(&offset.partition.topic, index, 0).await?;
            plan(&topic, index).map_err(|error| error.about(&topic, index))?;
            let partition = Partition {
                topic: topic.serial(),
                index,
            };
            stored.push(offset.clone().into_stored(partition)?);
            topics.insert(topic.serial(), topic);
        }
        Ok(wire::Commit {
            topics: topics.values().map(|topic| fact(topic)).collect(),
            offsets: stored,
            ..wire::Commit::default()
        })
    }

    pub(crate) async fn group_offsets(&self, group: &str) -> Result<GroupOffsets, Error> {
        let described = self.group(group).await?;
        let Description {
            topics,
            offsets,
            pending,
            negative_offsets,
            ..
        } = described.unwrap_or_default();
        let topics: HashMap<_, _> = topics.iter().map(|it| (it.serial, it)).collect();
        let name = |offset: wire::Offset| {
            let Partition { topic, index } = offset.partition?;
            Some(GroupOffset {
                partition: TopicPartition::of(topics.get(&topic)?, index),
                offset: offset.offset,
                metadata: offset.metadata,
                leader_epoch: offset.leader_epoch,
                negative: offset.negative,
            })
        };
        let [committed, pending, negative] = [offsets, pending, negative_offsets].map(|offsets| {
            let mut named = Vec::from_iter(offsets.into_iter().filter_map(name));
            named.sort_by(
                |GroupOffset { partition: a, .. }, GroupOffset { partition: b, .. }| {
                    (&a.topic.name, a.partition).cmp(&(&b.topic.name, b.partition))
                },
            );
            named
        });
        Ok(GroupOffsets {
            committed,
            pending,
            negative,
        })
    }

    /// Up to `limit` groups whose names come after `after`, in order.
    pub(crate) async fn groups(
        &self,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Description>, Error> {
        self.list(self.cluster.catalog().await?.shards(), after, limit)
            .await
    }

    pub(crate) async fn groups_led_here(&self) -> Result<Vec<Description>, Error> {
        self.list(self.shards_led_here().await?, "", u32::MAX as usize)
            .await
    }

    /// It fails while any shard has no leader, or no node would list what that has.
    pub(crate) async fn shards_led_here(&self) -> Result<Vec<GroupPlan>, Error> {
        let (mut own, since) = (Vec::new(), Instant::now());
        for plan in self.cluster.catalog().await?.shards() {
            let leader = self.cluster.leader(&plan, since).await;
            own.extend(
                (leader.map_err(Error::unavailable)?.member.node == self.node()).then_some(plan),
            );
        }
        Ok(own)
    }

    async fn list(
        &self,
        shards: Vec<GroupPlan>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Description>, Error> {
        let pages = shards.into_iter().map(|plan| async move {
            let route = Route {
                broker: self,
                group: after,
                plan,
            };
            let limit = limit as u32;
            route.ask(question::Kind::List(wire::List { limit })).await
        });
        let pages = try_join_all(pages).await?.into_iter();
        let mut groups: Vec<_> = pages.flat_map(|page| page.groups).collect();
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        groups.truncate(limit);
        Ok(groups)
    }

    /// A group's members and progress. It waits for no partition's election.
    pub(crate) async fn describe_group(
        &self,
        group: &str,
        confirmed: bool,
    ) -> Result<GroupDescription, Error> {
        let Some(mut summary) = self.group(group).await? else {
            return Err(self.no_group(group).await);
        };
        let coordinator = self.coordinator(group).await?;
        let topics = topics_of(&summary, self.cluster.catalog().await?);
        let by_serial: HashMap<_, _> = topics.iter().map(|it| (it.serial, it)).collect();
        let mut members = Vec::from_iter(std::mem::take(&mut summary.members));
        members.sort_by_key(|(_, member)| member.joined);
        let fed = members
            .iter()
            .filter(|(_, it)| it.polling.is_none())
            .flat_map(|(_, it)| unpack(&it.owned))
            .collect();
        let members = members.into_iter().map(|(id, member)| {
            let profile = member.profile.unwrap_or_default();
            let named = |Partition { topic, index }| {
                Some(TopicPartition::of(by_serial.get(&topic)?, index))
            };
            GroupMember {
                id,
                client_id: profile.client_id,
                topics: profile.topics,
                partitions: unpack(&member.owned)
                    .into_iter()
                    .filter_map(named)
                    .collect(),
                epoch: member.epoch,
            }
        });
        let offsets = std::mem::take(&mut summary.offsets);
        Ok(GroupDescription {
            members: members.chain(classic_members(&summary)).collect(),
            progress: self
                .progress(&topics, &commits(&offsets), &fed, confirmed)
                .await?,
            coordinator,
            summary,
        })
    }

    /// Deletes a group that has no members, and its offsets.
    pub(crate) async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let route = self.route(group).await?;
        match route
            .propose(command::Kind::Delete(wire::Delete::default()))
            .await
        {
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
    ) -> Result<Vec<Progress>, Error> {
        let lookout = Lookout::new(Isolation::Committed);
        let (catalog, mut asked) = (self.cluster.catalog().await?, Vec::new());
        let lookout = &lookout;
        for topic in topics {
            let current = catalog.topic(&topic.name);
            let current = current.filter(|current| current.serial() == topic.serial);
            for partition in topic.all() {
                let plans = current.as_ref().map(|topic| &topic.partitions);
                let plan = plans.and_then(|plans| plans.get(partition.index as usize));
                let way = plan.map(|plan| self.partition(plan));
                let (committed, index) = (offsets.get(&partition).copied(), partition.index);
                let floor = current.as_ref().map_or(0, |topic| topic.floor(index));
                let held_back = current.clone().filter(|_| fed.contains(&partition));
                let partition = TopicPartition::of(topic, index);
                asked.push(async move {
                    let range = async { way.as_ref()?.look(confirmed).await.ok() }.await;
                    let lag = async {
                        Lag::measure(way.as_ref()?, range.clone()?, floor, committed).await
                    };
                    let lag = lag.await;
                    let waiting_for = async {
                        let (topic, range) = (held_back?, range.as_ref()?);
                        let next = Some(committed.unwrap_or(0).max(range.start))
                            .filter(|&it| it < range.end)?;
                        let barriers = topic.predecessors(topic.epoch_at(index, next), index);
                        Some(
                            lookout
                                .first_unread(self, &topic, offsets, barriers)
                                .await?
                                .1,
                        )
                    };
                    let waiting_for = waiting_for.await;
                    Progress {
                        partition,
                        committed,
                        end: range.map(|it| it.end),
                        lag,
                        waiting_for,
                    }
                });
            }
        }
        Ok(stream::iter(asked)
            .buffered(CONCURRENT_PARTITIONS)
            .collect()
            .await)
    }

    async fn no_group(&self, group: &str) -> Error {
        let others = self.groups("", NAMES_SEARCHED).await.unwrap_or_default();
        let advice = self
            .cluster
            .suggest(group, others.iter().map(|other| other.name.as_str()))
            .map_or_else(
                || "see `millrace group list`".into(),
                |other| format!("did you mean {other:?}?"),
            );
        let message = format!("group {group:?} does not exist; {advice}");
        Error::new(ErrorKind::GroupNotFound, message)
    }
}

/// What a classic group's leader has dealt, as far as that can be read.
fn classic_members(group: &Description) -> Vec<GroupMember> {
    let Some(round) = &group.round else {
        return Vec::new();
    };
    let mut members = Vec::from_iter(&group.classic_members);
    members.sort_by_key(|(_, member)| member.joined);
    let members = members.into_iter().map(|(id, member)| {
        let consumer = round.is_of_consumers().then_some(member);
        let dealt = consumer.filter(|_| round.dealt).map(|it| it.partitions());
        let partitions = dealt.into_iter().flatten().flat_map(|(name, indexes)| {
            indexes.into_iter().map(move |partition| {
                let (name, id) = (name.clone(), None);
                TopicPartition {
                    topic: TopicName { name, id },
                    partition,
                }
            })
        });
        GroupMember {
            id: id.clone(),
            client_id: member.client_id.clone(),
            topics: consumer.map(|it| it.topics()).unwrap_or_default(),
            partitions: partitions.collect(),
            epoch: round.generation as u64,
        }
    });
    members.collect()
}

impl Route<'_> {
    /// The group, without the topics that have been deleted and that its keeper has yet to tell it of.
    async fn describe(&self) -> Result<Option<Description>, Error> {
        let reply = self.ask(question::Kind::Describe(wire::Describe {})).await;
        let (mut group, catalog) = (reply?.groups.pop(), self.broker.cluster.catalog().await?);
        let next_serial = catalog.next_serial();
        if let Some(group) = &mut group {
            group.topics.retain(|known| {
                let exists = |topic: Arc<Topic>| topic.serial() == known.serial;
                known.serial >= next_serial || catalog.topic(&known.name).is_some_and(exists)
            });
        }
        Ok(group)
    }
}
