//! The metadata, and what each command does to it. No I/O and no clock.
//!
//! `commands` applies each command, through `topics`, `resizing`, `membership` and `users`. `keys` lays the state out
//! for the store.

mod commands;
mod keys;
mod membership;
mod resizing;
#[cfg(test)]
mod tests;
mod topics;
mod users;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

pub use keys::COUNTERS_KEY;
use millrace_record::{NodeId, TopicId};
use millrace_replication::{GroupId, GroupPlan, Member};
use millrace_store::ReplicaId;

use crate::placement::ReplicaCounts;
use crate::rules::Rules;
use crate::wire::{Contact, Counters, DeletedTopics, Founding, Grant, NodeRecord, Roster};
use crate::{Feature, Topic};

/// The Raft group of the metadata.
pub const GROUP: GroupId = GroupId(0);
/// The highest cluster level that this release supports.
pub const LEVEL: u32 = 4;
/// How far each counter jumps when nodes are abandoned, to be above any value that only they knew of.
pub const JUMP: u32 = u32::MAX;
/// How many replicas the coordinator's shards have at the founding.
pub const SHARD_REPLICAS: usize = 3;
/// Any further nodes are Raft learners.
const MAX_METADATA_VOTERS: usize = 5;

#[derive(Debug, Default, PartialEq)]
pub struct State {
    pub counters: Counters,
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    pub topics: BTreeMap<String, Arc<Topic>>,
    pub metadata: GroupPlan,
    /// The coordinator's Raft groups.
    pub shards: Vec<GroupPlan>,
    /// Replicas that were moved or deleted, until their nodes confirm that they are gone.
    pub doomed: BTreeMap<ReplicaId, NodeId>,
    deleted: DeletedTopics,
    pub rules: Rules,
    // The rest is derived from the above.
    names: HashMap<TopicId, String>,
    /// The topic and partition of each Raft group that has one.
    pub groups: BTreeMap<GroupId, (TopicId, u32)>,
    pub moving: BTreeSet<GroupId>,
    pub loads: BTreeMap<NodeId, ReplicaCounts>,
    changed: BTreeSet<Key>,
}

/// A part of the state that is stored under a key of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Counters,
    Deleted,
    Metadata,
    Shard(u32),
    Node(NodeId),
    Partition(TopicId, u32),
    Doomed(ReplicaId),
    Topic(TopicId),
    User(String),
    Grant(Grant),
}

impl State {
    /// The state before the first command, the same on every founding node.
    pub fn founded(founding: &Founding) -> Self {
        // Below 2^53, which JSON's numbers can hold.
        let cluster = founding.cluster.bytes();
        let spread = cluster.fold(0, |sum, byte| (sum * 31 + i64::from(byte)) % 4093);
        let first_producer_id = (spread + 1) << 40;
        let founders = (1..).zip(founding.incarnations.keys());
        let members = founders.map(|(id, &node)| Member {
            replica: ReplicaId(id),
            node: NodeId(node),
        });
        let mut state = Self {
            counters: Counters {
                level: 1,
                next_id: founding.incarnations.len() as u64 + 1,
                next_producer_id: first_producer_id,
                first_producer_id,
                ..Counters::default()
            },
            metadata: plan(GROUP, members.collect()),
            ..Self::default()
        };
        for (&id, incarnation) in &founding.incarnations {
            let record = NodeRecord {
                id,
                incarnation: incarnation.clone(),
                ..NodeRecord::default()
            };
            state.nodes.insert(NodeId(id), record);
            state.loads.insert(NodeId(id), ReplicaCounts::default());
        }
        let nodes = || founding.incarnations.keys().copied();
        for shard in 0..founding.coordinator_shards as usize {
            let replicas = SHARD_REPLICAS.min(nodes().len());
            let (id, members) = state.new_group(nodes().cycle().skip(shard).take(replicas));
            state.shards.push(plan(id, members));
        }
        state.changed = state.keys().collect();
        state
    }

    /// The producer ids that nodes have reserved.
    pub fn producer_ids(&self) -> Range<i64> {
        self.counters.first_producer_id..self.counters.next_producer_id
    }

    /// Whether a producer id says by itself if it belongs to a transactional id. Ids from before level 4 do not.
    pub fn is_typed_producer_id(&self, id: i64) -> bool {
        let first = self.counters.first_typed_producer_id;
        first.is_some_and(|first| id >= first)
    }

    /// The id that the next Raft group or replica will get.
    pub fn next_serial(&self) -> u64 {
        self.counters.next_id
    }

    pub fn roster(&self) -> Roster {
        let contact = |node: &NodeRecord| Contact {
            incarnation: node.incarnation.clone(),
            peer_address: node.peer_address.clone(),
        };
        let nodes = self.nodes.values().map(|node| (node.id, contact(node)));
        Roster {
            version: self.counters.roster_version,
            nodes: nodes.collect(),
        }
    }

    /// A number that rises when a node leaves, moves or gets a new folder, and not when one joins.
    pub fn turnover(&self) -> u64 {
        let version = self.counters.roster_version;
        version.saturating_sub(self.nodes.len() as u64)
    }

    pub fn takes_replicas(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|node| !node.draining)
    }

    /// How many nodes are not leaving.
    pub fn staying_nodes(&self) -> usize {
        self.nodes.values().filter(|node| !node.draining).count()
    }

    /// The plans of the coordinator's shards, and then those of the partitions.
    pub fn plans(&self) -> impl Iterator<Item = &GroupPlan> {
        let partitions = self.topics.values().flat_map(|topic| topic.plans());
        self.shards.iter().chain(partitions)
    }

    pub fn plan(&self, id: GroupId) -> Option<&GroupPlan> {
        if let Some(&(topic, partition)) = self.groups.get(&id) {
            return self.topic(topic)?.plan(partition);
        }
        let mut others = self.shards.iter().chain([&self.metadata]);
        others.find(|plan| plan.id == id)
    }

    /// Words for what a partition's or a shard's Raft group belongs to.
    pub fn name_of(&self, id: GroupId) -> String {
        let topic = self.groups.get(&id).and_then(|&(it, _)| self.topic(it));
        topic.map_or("the coordinator".into(), |it| {
            format!("topic {:?}", it.name)
        })
    }

    /// Whether the keys that have changed include a user or a grant.
    pub fn have_rules_changed(&self) -> bool {
        let mut changed = self.changed.iter();
        changed.any(|key| matches!(key, Key::User(_) | Key::Grant(_)))
    }

    /// The topics whose keys have changed, with repeats.
    pub fn changed_topics(&self) -> impl Iterator<Item = TopicId> {
        self.changed.iter().filter_map(|key| match *key {
            Key::Topic(topic) | Key::Partition(topic, _) => Some(topic),
            _ => None,
        })
    }

    /// Whether every node has a feature.
    pub fn supports(&self, feature: Feature) -> bool {
        self.counters.level >= feature.level()
    }

    fn new_group(&mut self, nodes: impl IntoIterator<Item = u32>) -> (GroupId, Vec<Member>) {
        let id = GroupId(self.next_id());
        let members = nodes.into_iter().map(|node| Member {
            replica: ReplicaId(self.next_id()),
            node: NodeId(node),
        });
        (id, members.collect())
    }

    fn add_group(&mut self, plan: &GroupPlan, topic: TopicId, partition: u32) {
        self.count(plan, 1);
        self.groups.insert(plan.id, (topic, partition));
    }

    fn count(&mut self, plan: &GroupPlan, change: i32) {
        for (rank, member) in plan.members.iter().enumerate() {
            let Some(load) = self.loads.get_mut(&member.node) else {
                continue;
            };
            load.replicas = load.replicas.saturating_add_signed(change);
            let led = if rank == 0 { change } else { 0 };
            load.leaders = load.leaders.saturating_add_signed(led);
        }
    }

    fn next_id(&mut self) -> u64 {
        self.counters.next_id += 1;
        self.counters.next_id - 1
    }

    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(self.names.get(&id)?)
    }

    fn insert(&mut self, topic: Topic) {
        self.names.insert(topic.id, topic.name.clone());
        self.topics.insert(topic.name.clone(), Arc::new(topic));
    }
}

fn plan(id: GroupId, members: Vec<Member>) -> GroupPlan {
    GroupPlan {
        id,
        voters: voters(id, &members),
        members,
        epoch: 0,
        base_term: 0,
        moving: None,
    }
}

fn voters(id: GroupId, members: &[Member]) -> usize {
    match id {
        GROUP => MAX_METADATA_VOTERS.min(members.len()),
        _ => members.len(),
    }
}
