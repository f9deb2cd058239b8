//! The metadata as keys and values: one for each node, topic, partition, user and grant, so that each stays small.

use std::collections::HashMap;

use bytes::Bytes;
use millrace_record::{NodeId, TopicId};
use millrace_replication::{
    GroupId, GroupPlan, LostReplica, Member, Moving, StateKeys, Unreadable,
};
use millrace_store::ReplicaId;
use prost::Message;
use uuid::Uuid;

use super::{Key, LEVEL, State, plan};
use crate::settings::TopicConfig;
use crate::wire::{Counters, LostRecord, NodeRecord, PartitionRecord, ReplicaRecord, TopicRecord};
use crate::{Topic, User};

/// No other state machine has this key.
pub const COUNTERS_KEY: &[u8] = b"c";

impl Key {
    fn encode(&self) -> Bytes {
        let key = match self {
            Self::Counters => COUNTERS_KEY.to_vec(),
            Self::Deleted => b"d".to_vec(),
            Self::Metadata => b"m".to_vec(),
            Self::Shard(index) => [&b"g"[..], &index.to_be_bytes()].concat(),
            Self::Node(node) => [&b"n"[..], &node.0.to_be_bytes()].concat(),
            Self::Partition(topic, partition) => {
                [&b"p"[..], topic.0.as_bytes(), &partition.to_be_bytes()].concat()
            }
            Self::Doomed(replica) => [&b"r"[..], &replica.0.to_be_bytes()].concat(),
            Self::Topic(topic) => [&b"t"[..], topic.0.as_bytes()].concat(),
            Self::User(name) => [b"u", name.as_bytes()].concat(),
            Self::Grant(grant) => [b"a".to_vec(), grant.encode_to_vec()].concat(),
        };
        key.into()
    }
}

fn record(replica: ReplicaId, node: NodeId) -> ReplicaRecord {
    ReplicaRecord {
        id: replica.0,
        node: node.0,
    }
}

fn encode_group(plan: &GroupPlan) -> Vec<u8> {
    let records =
        |members: &[Member]| Vec::from_iter(members.iter().map(|it| record(it.replica, it.node)));
    let moving = plan.moving.clone().unwrap_or_default();
    let group = PartitionRecord {
        group: plan.id.0,
        replicas: records(&plan.members),
        epoch: plan.epoch,
        base_term: plan.base_term,
        moving: plan.moving.is_some(),
        leaving: records(&moving.leaving),
        founders: records(&moving.founders),
        lost: Vec::from_iter(moving.lost.iter().map(|it| LostRecord {
            replica: Some(record(it.member.replica, it.member.node)),
            seen: it.seen.to_vec(),
        })),
    };
    group.encode_to_vec()
}

fn topic_record(topic: &Topic) -> TopicRecord {
    TopicRecord {
        name: topic.name.clone(),
        config: topic.config.given().clone(),
        defaults: topic.config.defaults().clone(),
        layouts: topic.layouts.clone(),
        base_term: topic.base_term,
        former_producers: topic.former_producers,
        replicas: topic.replicas,
        replica_origin: topic.replica_origin.into(),
        is_assigned: topic.is_assigned,
        resizes: Some(topic.resizes.clone()).filter(|it| *it != Default::default()),
    }
}

impl State {
    fn decode_group(&mut self, value: &[u8]) -> Result<GroupPlan, Unreadable> {
        let member = |it: ReplicaRecord| Member {
            replica: ReplicaId(it.id),
            node: NodeId(it.node),
        };
        let members = |records: Vec<ReplicaRecord>| records.into_iter().map(member).collect();
        let stored = PartitionRecord::decode(value)?;
        let id = GroupId(stored.group);
        self.moving.extend(stored.moving.then_some(id));
        Ok(GroupPlan {
            epoch: stored.epoch,
            base_term: stored.base_term,
            moving: stored.moving.then(|| Moving {
                leaving: members(stored.leaving),
                founders: members(stored.founders),
                lost: Vec::from_iter(stored.lost.into_iter().map(|it| LostReplica {
                    member: member(it.replica.unwrap_or_default()),
                    seen: it.seen.to_vec().into(),
                })),
            }),
            ..plan(id, members(stored.replicas))
        })
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = Key> {
        let topics = self.topics.values().flat_map(|topic| {
            let partitions = (0..topic.plans().count() as u32)
                .map(|partition| Key::Partition(topic.id, partition));
            partitions.chain([Key::Topic(topic.id)])
        });
        let nodes = self.nodes.keys().copied().map(Key::Node);
        let doomed = self.doomed.keys().copied().map(Key::Doomed);
        let shards = (0..self.shards.len() as u32).map(Key::Shard);
        let single = [Key::Counters, Key::Deleted, Key::Metadata];
        let others = nodes.chain(doomed).chain(shards).chain(single);
        let users = self.rules.users.keys().cloned().map(Key::User);
        let grants = self.rules.grants().cloned().map(Key::Grant);
        topics.chain(others).chain(users).chain(grants)
    }

    fn value(&self, key: Key) -> Option<Bytes> {
        let value = match key {
            Key::Counters => self.counters.encode_to_vec(),
            Key::Deleted => self.deleted.encode_to_vec(),
            Key::Metadata => encode_group(&self.metadata),
            Key::Shard(index) => encode_group(self.shards.get(index as usize)?),
            Key::Node(node) => self.nodes.get(&node)?.encode_to_vec(),
            Key::Partition(topic, partition) => encode_group(self.topic(topic)?.plan(partition)?),
            Key::Doomed(replica) => record(replica, *self.doomed.get(&replica)?).encode_to_vec(),
            Key::User(name) => self.rules.users.get(&name)?.record().encode_to_vec(),
            Key::Grant(grant) => self.rules.has(&grant).then(|| grant.encode_to_vec())?,
            Key::Topic(topic) => topic_record(self.topic(topic)?).encode_to_vec(),
        };
        Some(value.into())
    }

    /// The keys that have changed since the last call, with `None` for those that are gone.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|key| (key.encode(), self.value(key)))
    }

    pub fn export(&self) -> StateKeys {
        let entry = |key: Key| Some((key.encode(), self.value(key)?));
        self.keys().filter_map(entry).collect()
    }

    pub fn restore(keys: &StateKeys) -> Result<Self, Unreadable> {
        let (mut state, mut partitions) = (Self::default(), HashMap::<_, Vec<_>>::new());
        // A topic's partitions sort in order, after the nodes and before the topic.
        for (key, value) in keys {
            let topic = key.get(1..17).and_then(|id| Uuid::from_slice(id).ok());
            match (key.first(), topic.map(TopicId)) {
                (Some(b'a'), _) => state.rules.add(Message::decode(&value[..])?),
                (Some(b'u'), _) => {
                    let name = String::from_utf8_lossy(&key[1..]).into_owned();
                    let user = User::from_record(name.clone(), Message::decode(&value[..])?);
                    state.rules.users.insert(name, user.into());
                }
                (Some(b'c'), None) => state.counters = Counters::decode(&value[..])?,
                (Some(b'd'), None) => state.deleted = Message::decode(&value[..])?,
                (Some(b'g'), None) => {
                    let plan = state.decode_group(value)?;
                    state.shards.push(plan);
                }
                (Some(b'm'), None) => state.metadata = state.decode_group(value)?,
                (Some(b'n'), None) => {
                    let node = NodeRecord::decode(&value[..])?;
                    state.loads.entry(NodeId(node.id)).or_default();
                    state.nodes.insert(NodeId(node.id), node);
                }
                (Some(b'p'), Some(topic)) => {
                    let plan = state.decode_group(value)?;
                    let siblings = partitions.entry(topic).or_default();
                    state.add_group(&plan, topic, siblings.len() as u32);
                    siblings.push(plan);
                }
                (Some(b'r'), None) => {
                    let ReplicaRecord { id, node } = Message::decode(&value[..])?;
                    state.doomed.insert(ReplicaId(id), NodeId(node));
                }
                (Some(b't'), Some(id)) => {
                    let stored = TopicRecord::decode(&value[..])?;
                    let resizes = stored.resizes.unwrap_or_default();
                    let mut partitions = partitions.remove(&id).unwrap_or_default();
                    let first_new = resizes.underway.map(|it| it.first_new as usize);
                    let listed = first_new.unwrap_or(usize::MAX).min(partitions.len());
                    state.insert(Topic {
                        id,
                        name: stored.name,
                        coming: partitions.split_off(listed),
                        partitions,
                        resizes,
                        config: TopicConfig::new(stored.config, stored.defaults),
                        layouts: stored.layouts,
                        base_term: stored.base_term,
                        former_producers: stored.former_producers,
                        replicas: stored.replicas,
                        replica_origin: stored.replica_origin.try_into().unwrap_or_default(),
                        is_assigned: stored.is_assigned,
                    });
                }
                _ => {
                    return Err(Unreadable(format!(
                        "the metadata has the unknown key {key:?}"
                    )));
                }
            }
        }
        if state.counters.level > LEVEL {
            return Err(Unreadable(format!(
                "the cluster is at level {}, and this release supports {LEVEL}",
                state.counters.level
            )));
        }
        Ok(state)
    }
}
