//! This node's replica of the metadata, and look-ups in it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use millrace_record::{NodeId, TopicId, partition_for_key};
use millrace_replication::{Committed, GroupPlan, StateKeys, StateMachine, Unreadable};
use millrace_store::{Changes, Space};
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::sync::{Notify, watch};

use crate::Topic;
use crate::state::State;
use crate::wire::{Command, Founding};

/// This node's copy of the metadata, which only ever moves forward.
pub struct Catalog {
    pub(crate) state: RwLock<State>,
    /// Wakes the reconciler.
    pub(crate) changed: Notify,
    /// The topics that have changed since the reconciler last looked, or `None` if it is to look at all.
    pub(crate) changed_topics: Mutex<Option<HashSet<TopicId>>>,
    /// Changes when a user or a grant does.
    pub(crate) rules_changed: watch::Sender<()>,
    pub(crate) version: watch::Sender<u64>,
}

/// What has become of a topic that another Raft group knows by its name and [serial](Topic::serial).
pub enum Resolved {
    /// The topic exists.
    Found(Arc<Topic>),
    /// The topic has been deleted, though another may have its name.
    Deleted,
    /// This copy of the metadata is from before the topic was created.
    NotYetSeen,
}

impl Resolved {
    /// The topic, if it exists.
    pub fn found(self) -> Option<Arc<Topic>> {
        match self {
            Self::Found(topic) => Some(topic),
            Self::Deleted | Self::NotYetSeen => None,
        }
    }
}

impl Catalog {
    pub(crate) fn new(founding: &Founding) -> Self {
        Self {
            state: RwLock::new(State::founded(founding)),
            changed: Notify::new(),
            changed_topics: Mutex::new(None),
            rules_changed: watch::Sender::new(()),
            version: watch::Sender::new(0),
        }
    }

    pub(crate) fn plan(&self) -> GroupPlan {
        self.state.read().metadata.clone()
    }

    fn announce(&self) {
        self.version.send_modify(|version| *version += 1);
        self.changed.notify_one();
    }

    /// Rises after every change.
    pub fn version(&self) -> u64 {
        *self.version.borrow()
    }

    /// Resolves once the copy is past this version.
    pub async fn passes(&self, version: u64) {
        let mut versions = self.version.subscribe();
        drop(versions.wait_for(|&now| now > version).await);
    }

    /// The topic of this name.
    pub fn topic(&self, name: &str) -> Option<Arc<Topic>> {
        self.state.read().topics.get(name).cloned()
    }

    /// Finds the topic that has this name and serial.
    pub fn resolve(&self, name: &str, serial: u64) -> Resolved {
        let state = self.state.read();
        match state.topics.get(name) {
            Some(topic) if topic.serial() == serial => Resolved::Found(topic.clone()),
            _ if serial < state.next_serial() => Resolved::Deleted,
            _ => Resolved::NotYetSeen,
        }
    }

    /// Whether another topic's name differs from this one only in `.` and `_`.
    pub fn has_look_alike(&self, name: &str) -> bool {
        let topics = &self.state.read().topics;
        let begins_a_name = |start: &String| {
            let later = (Bound::Included(start.as_str()), Bound::Unbounded);
            let next = topics.range::<str, _>(later).next();
            next.is_some_and(|(name, _)| name.starts_with(start))
        };
        let mut words = name.split(['.', '_']);
        let mut starts = Vec::from_iter(words.next().map(String::from));
        for word in words {
            let extend = |start| ['.', '_'].map(|joint| format!("{start}{joint}{word}"));
            let longer = starts.iter().flat_map(extend);
            starts = longer.filter(begins_a_name).collect();
        }
        let mut others = starts.iter().filter(|it| *it != name);
        others.any(|it| topics.contains_key(it))
    }

    /// The topic with this id.
    pub fn topic_by_id(&self, id: TopicId) -> Option<Arc<Topic>> {
        self.state.read().topic(id).cloned()
    }

    /// Every topic, in order of name.
    pub fn topics(&self) -> Vec<Arc<Topic>> {
        self.state.read().topics.values().cloned().collect()
    }

    /// Every node.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.state.read().nodes.keys().copied().collect()
    }

    /// Every node, with the address that it has given for the Kafka listener of this name.
    pub fn kafka_addresses(&self, listener: &str) -> BTreeMap<NodeId, Option<String>> {
        let state = self.state.read();
        let nodes = state.nodes.iter();
        nodes
            .map(|(&id, node)| (id, node.kafka_addresses.get(listener).cloned()))
            .collect()
    }

    /// A node's rack, if it names one.
    pub fn rack(&self, node: NodeId) -> Option<String> {
        Some(self.state.read().nodes.get(&node)?.rack.clone()).filter(|rack| !rack.is_empty())
    }

    /// The coordinator's Raft groups.
    pub fn shards(&self) -> Vec<GroupPlan> {
        self.state.read().shards.clone()
    }

    /// The coordinator's shard that has the consumer group of this name.
    pub fn shard_of(&self, group: &str) -> GroupPlan {
        let shards = &self.state.read().shards;
        shards[partition_for_key(group.as_bytes(), shards.len() as u32) as usize].clone()
    }
}

impl StateMachine for Catalog {
    fn apply(&self, committed: Committed, _: &mut Changes) -> Result<Bytes, Unreadable> {
        let command = Command::decode(committed.command.head)?.kind;
        let command =
            command.ok_or_else(|| Unreadable("the metadata got an unknown command".into()))?;
        Ok(self.state.write().apply(command)?.encode_to_vec().into())
    }

    fn finish(&self, changes: &mut Changes) {
        if self.state.read().have_rules_changed() {
            self.rules_changed.send_replace(());
            // An earlier command may hold the keys of a password that has been replaced.
            changes.erase_commands();
        }
        let topics = Vec::from_iter(self.state.read().changed_topics());
        if let Some(changed) = &mut *self.changed_topics.lock() {
            changed.extend(topics);
        }
        for (key, value) in self.state.write().take_changes() {
            if value.is_none() {
                changes.erase_commands();
            }
            changes.set(Space::State, &key, value);
        }
        self.announce();
    }

    fn export(&self) -> StateKeys {
        self.state.read().export()
    }

    fn restore(&self, keys: &StateKeys) -> Result<(), Unreadable> {
        *self.state.write() = State::restore(keys)?;
        *self.changed_topics.lock() = None;
        self.rules_changed.send_replace(());
        self.announce();
        Ok(())
    }
}
