//! Commits, reads and removes a group's offsets from outside a member's stream.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use millrace_cluster::{Feature, MetadataClient};
use millrace_coordinator::unpack;
use millrace_coordinator::wire::{self, Claim, Partition, Refusal, command};
use millrace_error::{Error, ErrorKind};
use millrace_partition::Isolation;
use millrace_topics::{Partitions, Target, TopicName, plan};

use crate::{Failure, GroupOffset, Shards, TopicPartition, fact};

/// A group's offsets, each list in order of topic and partition.
#[derive(Debug, Default)]
pub struct GroupOffsets {
    /// The offsets in effect.
    pub committed: Vec<GroupOffset>,
    /// The offsets that take effect if their transactions commit.
    pub pending: Vec<GroupOffset>,
    /// Negative offsets, which only Kafka's clients see.
    pub negative: Vec<GroupOffset>,
}

/// Groups' committed offsets.
#[allow(missing_docs, reason = "the types say it")]
pub struct OffsetStore {
    pub metadata: Arc<MetadataClient>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
}

impl OffsetStore {
    /// Stores offsets for a group that has no members, all or none.
    pub async fn commit_offsets(
        &self,
        group: &str,
        offsets: Vec<GroupOffset>,
    ) -> Result<(), Error> {
        let route = self.shards.route(group).await?;
        if offsets.is_empty() {
            let message = "there is no offset to commit; give at least one";
            return Err(Error::invalid(message));
        }
        let commit = self.prepare_commit(&offsets).await?;
        self.check_ends(&Vec::from_iter(&offsets)).await?;
        route.propose(command::Kind::Commit(commit)).await
    }

    /// Stores offsets for a member without a stream, or from outside. As in Kafka, any offset will do.
    ///
    /// Returns each offset's outcome. An offset in another member's partition is refused as if the epoch were stale.
    pub async fn commit_as(
        &self,
        group: &str,
        claim: Option<Claim>,
        offsets: &[GroupOffset],
    ) -> Result<Vec<Result<(), Refusal>>, Failure> {
        let route = self.shards.route(group).await?;
        let mut commit = wire::Commit {
            claim,
            from_kafka: self.metadata.supports(Feature::Level4),
            ..self.prepare_commit(offsets).await?
        };
        let submitted = route.submit(command::Kind::Commit(commit.clone())).await;
        let (Err(Failure::Refused(Refusal::NotOwner)), Some(claim)) = (&submitted, &commit.claim)
        else {
            return submitted.map(|_| vec![Ok(()); offsets.len()]);
        };
        let members = self.shards.group(group).await?.unwrap_or_default().members;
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
    pub async fn forget_offsets(
        &self,
        group: &str,
        topic: &str,
        indexes: Vec<u32>,
    ) -> Result<(), Failure> {
        let route = self.shards.route(group).await?;
        let topic = topic.into();
        let forget = command::Kind::Forget(wire::Forget { topic, indexes });
        route.submit(forget).await.map(drop)
    }

    /// The command that stores these offsets, once their partitions are known to exist.
    pub async fn prepare_commit(&self, offsets: &[GroupOffset]) -> Result<wire::Commit, Error> {
        let mut topics = BTreeMap::new();
        let mut stored = Vec::new();
        for offset in offsets {
            if offset.negative.is_some() && !self.metadata.supports(Feature::Level4) {
                let message = "an offset cannot be negative until every node has been upgraded";
                return Err(Error::new(ErrorKind::OffsetOutOfRange, message));
            }
            let name = &offset.partition.topic;
            let index = offset.partition.partition;
            let topic = self.partitions.topic(name, index, 0).await?;
            plan(&topic, index).map_err(|error| error.about(&topic.name, index))?;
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

    /// A group's offsets, in order.
    pub async fn group_offsets(&self, group: &str) -> Result<GroupOffsets, Error> {
        let group = self.shards.group(group).await?.unwrap_or_default();
        let topics: HashMap<_, _> = group.topics.iter().map(|it| (it.serial, it)).collect();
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
        let sorted = |offsets: Vec<wire::Offset>| {
            let mut named = Vec::from_iter(offsets.into_iter().filter_map(name));
            let key = |it: &TopicPartition| (it.topic.name.clone(), it.partition);
            named.sort_by_cached_key(|offset| key(&offset.partition));
            named
        };
        Ok(GroupOffsets {
            committed: sorted(group.offsets),
            pending: sorted(group.pending),
            negative: sorted(group.negative_offsets),
        })
    }

    /// Refuses an offset beyond its partition's end: the group would skip the records written up to that offset later.
    ///
    /// A partition that did not answer is reported only if all other partitions pass.
    pub async fn check_ends(&self, offsets: &[&GroupOffset]) -> Result<(), Error> {
        let mut by_topic = BTreeMap::<_, Vec<&GroupOffset>>::new();
        for offset in offsets {
            let TopicName { name, id } = &offset.partition.topic;
            by_topic.entry((name, id)).or_default().push(offset);
        }
        let mut answered = Ok(());
        for offsets in by_topic.into_values() {
            let topic = &offsets[0].partition.topic;
            let indexes = offsets.iter().map(|it| it.partition.partition).collect();
            let partitions = &self.partitions;
            let isolation = Isolation::Uncommitted;
            let ends = partitions.find_offsets(topic, indexes, Target::End, isolation);
            let ends = ends.await?;
            for (GroupOffset { offset, .. }, (partition, end)) in offsets.into_iter().zip(ends) {
                let end = match end {
                    Ok(end) => end.offset,
                    Err(silence) if silence.is_retriable() => {
                        answered = Err(silence);
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                if *offset > end {
                    let message = format!(
                        "offset {offset} is out of range: partition {partition} of topic {:?} ends at {end}; commit at most that",
                        topic.name
                    );
                    return Err(Error::new(ErrorKind::OffsetOutOfRange, message));
                }
            }
        }
        answered
    }
}
