//! The metadata as keys and values: one for each node, topic and partition, so that each stays small.

use std::collections::HashMap;

use bytes::Bytes;
use millrace_record::{NodeId, TopicId};
use millrace_replication::{GroupId, Member, StateKeys, Unreadable};
use millrace_store::ReplicaId;
use prost::Message;
use uuid::Uuid;

use super::{LEVEL, State};
use crate::Topic;
use crate::wire::{Counters, NodeRecord, PartitionRecord, ReplicaRecord, TopicRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Counters,
    Node(NodeId),
    Partition(TopicId, u32),
    Doomed(ReplicaId),
    Topic(TopicId),
}

impl Key {
    fn encode(self) -> Bytes {
        let key = match self {
            Self::Counters => b"c".to_vec(),
            Self::Node(node) => [&b"n"[..], &node.0.to_be_bytes()].concat(),
            Self::Partition(topic, partition) => {
                [&b"p"[..], topic.0.as_bytes(), &partition.to_be_bytes()].concat()
            }
            Self::Doomed(replica) => [&b"r"[..], &replica.0.to_be_bytes()].concat(),
            Self::Topic(topic) => [&b"t"[..], topic.0.as_bytes()].concat(),
        };
        key.into()
    }
}

impl State {
    pub(super) fn keys(&self) -> impl Iterator<Item = Key> {
        let topics = self.topics.values().flat_map(|topic| {
            let partitions = (0..topic.partitions.len() as u32)
                .map(|partition| Key::Partition(topic.id, partition));
            partitions.chain([Key::Topic(topic.id)])
        });
        let (nodes, doomed) = (
            self.nodes.keys().copied().map(Key::Node),
            self.doomed.keys().copied().map(Key::Doomed),
        );
        topics.chain(nodes).chain(doomed).chain([Key::Counters])
    }

    fn value(&self, key: Key) -> Option<Bytes> {
        let record = |replica: ReplicaId, node: NodeId| ReplicaRecord {
            id: replica.0,
            node: node.0,
        };
        let value = match key {
            Key::Counters => self.counters.encode_to_vec(),
            Key::Node(node) => self.nodes.get(&node)?.encode_to_vec(),
            Key::Partition(topic, partition) => {
                let plan = self.topic(topic)?.partitions.get(partition as usize)?;
                let replicas = plan
                    .members
                    .iter()
                    .map(|member| record(member.replica, member.node))
                    .collect();
                PartitionRecord {
                    group: plan.id.0,
                    replicas,
                }
                .encode_to_vec()
            }
            Key::Doomed(replica) => record(replica, *self.doomed.get(&replica)?).encode_to_vec(),
            Key::Topic(topic) => {
                let Topic {
                    name,
                    config,
                    layouts,
                    ..
                } = self.topic(topic)?;
                TopicRecord {
                    name: name.clone(),
                    config: config.clone(),
                    layouts: layouts.clone(),
                }
                .encode_to_vec()
            }
        };
        Some(value.into())
    }

    /// The keys that have changed since the last call, with `None` for those that are gone.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        std::mem::take(&mut self.changed)
            .into_iter()
            .map(|key| (key.encode(), self.value(key)))
    }

    pub fn export(&self) -> StateKeys {
        self.keys()
            .filter_map(|key| Some((key.encode(), self.value(key)?)))
            .collect()
    }

    pub fn restore(keys: &StateKeys) -> Result<Self, Unreadable> {
        let (mut state, mut partitions) = (Self::default(), HashMap::<_, Vec<_>>::new());
        // A topic's partitions sort in order, and before the topic.
        for (key, value) in keys {
            let topic = key
                .get(1..17)
                .and_then(|id| Uuid::from_slice(id).ok())
                .map(TopicId);
            match (key.first(), topic) {
                (Some(b'c'), None) => state.counters = Counters::decode(&value[..])?,
                (Some(b'n'), None) => {
                    let node = NodeRecord::decode(&value[..])?;
                    state.loads.entry(NodeId(node.id)).or_default();
                    state.nodes.insert(NodeId(node.id), node);
                }
                (Some(b'p'), Some(topic)) => {
                    let PartitionRecord { group, replicas } = Message::decode(&value[..])?;
                    let members = replicas.iter().map(|replica| Member {
                        replica: ReplicaId(replica.id),
                        node: NodeId(replica.node),
                    });
                    partitions
                        .entry(topic)
                        .or_default()
                        .push(state.add_group(GroupId(group), members.collect()));
                }
                (Some(b'r'), None) => {
                    let ReplicaRecord { id, node } = Message::decode(&value[..])?;
                    state.doomed.insert(ReplicaId(id), NodeId(node));
                }
                (Some(b't'), Some(id)) => {
                    let TopicRecord {
                        name,
                        config,
                        layouts,
                    } = Message::decode(&value[..])?;
                    state.insert(Topic {
                        id,
                        name,
                        partitions: partitions.remove(&id).unwrap_or_default(),
                        config,
                        layouts,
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
