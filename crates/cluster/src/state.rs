//! The metadata, and what each command does to it. No I/O and no clock. `membership` has the commands about nodes and moves,
//! `resizing` and `users` those about resizes and users, and `keys` lays it all out for the store.

mod keys;
mod membership;
mod resizing;
#[cfg(test)]
mod tests;
mod users;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use millrace_record::{NodeId, TopicId};
use millrace_replication::{GroupId, GroupPlan, Member, Unreadable};
use millrace_store::ReplicaId;

use crate::Topic;
use crate::machine::GROUP;
use crate::placement::Load;
use crate::rules::Rules;
use crate::settings::TopicConfig;
use crate::wire::command::Kind;
use crate::wire::{
    Counters, CreateTopic, DeletedTopic, DeletedTopics, Founding, NodeRecord, Outcome, Placement,
    Refusal, ReplicaOrigin,
};
pub use keys::COUNTERS_KEY;
use keys::Key;

/// The highest cluster level that this release supports.
pub const LEVEL: u32 = 4;
/// How far each counter jumps when nodes are abandoned, to be above any value that only they knew of.
pub const JUMP: u32 = u32::MAX;
/// How many replicas the coordinator's shards have at the founding.
pub const SHARD_REPLICAS: usize = 3;
/// The other nodes learn.
const MAX_METADATA_VOTERS: usize = 5;
/// How many deleted topics are remembered, in case they are created again under running producers.
const REMEMBERED_DELETIONS: usize = 100;

#[derive(Debug, Default, PartialEq)]
pub struct State {
    counters: Counters,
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
    pub loads: BTreeMap<NodeId, Load>,
    changed: BTreeSet<Key>,
}

impl State {
    /// The state before the first command, the same on every founding node.
    pub fn founded(founding: &Founding) -> Self {
        // Below 2^53, which JSON's numbers can hold.
        let spread = founding
            .cluster
            .bytes()
            .fold(0, |sum, byte| (sum * 31 + i64::from(byte)) % 4093);
        let first_producer_id = (spread + 1) << 40;
        let mut state = Self {
            counters: Counters {
                level: 1,
                next_id: founding.incarnations.len() as u64 + 1,
                next_producer_id: first_producer_id,
                first_producer_id,
                ..Counters::default()
            },
            metadata: plan(
                GROUP,
                (1..)
                    .zip(founding.incarnations.keys())
                    .map(|(id, &node)| Member {
                        replica: ReplicaId(id),
                        node: NodeId(node),
                    })
                    .collect(),
            ),
            ..Self::default()
        };
        for (&id, incarnation) in &founding.incarnations {
            state.nodes.insert(
                NodeId(id),
                NodeRecord {
                    id,
                    incarnation: incarnation.clone(),
                    ..NodeRecord::default()
                },
            );
            state.loads.insert(NodeId(id), Load::default());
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

    /// Whether a producer id says by itself if it belongs to a transactional id. Those from before level 4 do not.
    pub fn is_typed_producer_id(&self, id: i64) -> bool {
        self.counters
            .first_typed_producer_id
            .is_some_and(|first| id >= first)
    }

    /// The highest level that every node supports.
    pub fn level(&self) -> u32 {
        self.counters.level
    }

    /// The id that the next Raft group or replica will get.
    pub fn horizon(&self) -> u64 {
        self.counters.next_id
    }

    pub fn apply(&mut self, command: Kind) -> Result<Outcome, Unreadable> {
        let mut outcome = Outcome::default();
        let done = match command {
            Kind::RegisterNode(node) => self.register(node),
            Kind::CreateTopic(create) => self.create(topic_id(&create.id)?, create),
            Kind::AlterTopic(alter) => self.change(topic_id(&alter.id)?, |_, topic| {
                topic.config.alter(alter.set, &alter.reset);
                topic.replicas = alter.replicas.unwrap_or(topic.replicas);
                if alter.chooses_replicas {
                    (topic.replica_origin, topic.is_assigned) = (ReplicaOrigin::Chosen, false);
                }
                Ok(())
            }),
            Kind::GrowTopics(growth) => {
                for id in &growth.ids {
                    // A topic may have been deleted meanwhile.
                    _ = self.change(topic_id(id)?, |_, topic| {
                        if topic.replica_origin != ReplicaOrigin::Chosen {
                            topic.replicas = topic.replicas.max(growth.replicas);
                        }
                        Ok(())
                    });
                }
                Ok(())
            }
            Kind::ResizeTopic(resize) => {
                let step = resize
                    .step
                    .ok_or_else(|| Unreadable("a resize has an unknown step".into()))?;
                self.change(topic_id(&resize.id)?, |state, topic| {
                    match topic.layout_epoch() == resize.layout_epoch {
                        true => state.resize(topic, step),
                        false => Err(Refusal::Overtaken),
                    }
                })
            }
            Kind::DeleteTopic(id) => self.delete(topic_id(&id)?, 0),
            Kind::RemoveTopic(it) => self.delete(topic_id(&it.id)?, it.last_term),
            Kind::ReserveProducerIds(count) => {
                outcome.first_producer_id = self.counters.next_producer_id;
                self.counters.next_producer_id += i64::from(count);
                Ok(())
            }
            Kind::ReserveTypedProducerIds(count) => {
                outcome.first_producer_id = self.counters.next_producer_id;
                self.counters.next_producer_id += i64::from(count);
                self.counters
                    .first_typed_producer_id
                    .get_or_insert(outcome.first_producer_id);
                Ok(())
            }
            Kind::AdmitNode(node) => self.admit(node, None),
            Kind::ReplaceNode(it) => self.admit(it.node.unwrap_or_default(), Some(&it.seen)),
            Kind::ReplaceReplica(it) => self.replace(GroupId(it.group), ReplicaId(it.replica)),
            Kind::DrainNode(node) => self.drain(NodeId(node)),
            Kind::AbandonNodes(gone) => {
                self.abandon(&gone.nodes);
                Ok(())
            }
            Kind::RenewMemberKey(key) => {
                self.counters.member_key = Some(key);
                Ok(())
            }
            Kind::SetRecovering(is_recovering) => {
                self.counters.is_recovering = is_recovering;
                Ok(())
            }
            Kind::Balance(on) => {
                self.counters.balancing = on;
                Ok(())
            }
            Kind::Moves(all) => {
                all.moves.iter().for_each(|it| self.start_move(it));
                Ok(())
            }
            Kind::Settled(all) => {
                all.moves.iter().for_each(|it| self.settle(it));
                Ok(())
            }
            Kind::PutUser(put) => self.put_user(put),
            Kind::SetCredential(set) => self.set_credential(set),
            Kind::DeleteUser(name) => self.delete_user(name),
            Kind::AddGrants(all) => self.add_grants(all),
            Kind::RemoveGrants(all) => self.remove_grants(all.grants),
            Kind::ConfirmRemoved(removed) => {
                for replica in removed.replicas.into_iter().map(ReplicaId) {
                    self.doomed.remove(&replica);
                    self.changed.insert(Key::Doomed(replica));
                }
                Ok(())
            }
        };
        self.changed.insert(Key::Counters);
        outcome.set_refusal(done.err().unwrap_or_default());
        Ok(outcome)
    }

    fn create(
        &mut self,
        id: TopicId,
        CreateTopic {
            name,
            config,
            defaults,
            partitions,
            replica_origin,
            is_assigned,
            ..
        }: CreateTopic,
    ) -> Result<(), Refusal> {
        if self.topics.contains_key(&name) || self.names.contains_key(&id) {
            return Err(Refusal::Exists);
        }
        let former = self.deleted.topics.iter().rfind(|it| it.name == name);
        let mut topic = Topic {
            former_producers: former.map_or(0, |it| it.next_producer_id),
            base_term: former.map_or(self.deleted.last_term, |it| it.last_term),
            id,
            name,
            partitions: Vec::new(),
            config: TopicConfig::new(config, defaults),
            layouts: vec![partitions.len() as u32],
            coming: Vec::new(),
            resizes: Default::default(),
            replicas: partitions.first().map_or(0, |it| it.nodes.len() as u32),
            replica_origin: replica_origin.try_into().unwrap_or_default(),
            is_assigned,
        };
        topic.partitions = self.new_partitions(&topic, partitions)?;
        self.changed.insert(Key::Topic(id));
        self.insert(topic);
        Ok(())
    }

    fn change(
        &mut self,
        id: TopicId,
        change: impl FnOnce(&mut Self, &mut Topic) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut topic = Topic::clone(self.topic(id).ok_or(Refusal::NotFound)?);
        change(self, &mut topic)?;
        self.changed.insert(Key::Topic(id));
        self.insert(topic);
        Ok(())
    }

    fn delete(&mut self, id: TopicId, last_term: u64) -> Result<(), Refusal> {
        let topic = self
            .names
            .remove(&id)
            .and_then(|name| self.topics.remove(&name))
            .ok_or(Refusal::NotFound)?;
        self.changed.insert(Key::Topic(id));
        let deleted = &mut self.deleted.topics;
        deleted.push(DeletedTopic {
            name: topic.name.clone(),
            next_producer_id: self.counters.next_producer_id,
            last_term: last_term.max(topic.base_term),
        });
        let forgotten = deleted.drain(..deleted.len().saturating_sub(REMEMBERED_DELETIONS));
        let last_terms = forgotten.map(|it| it.last_term);
        self.deleted.last_term = last_terms.fold(self.deleted.last_term, u64::max);
        self.changed.insert(Key::Deleted);
        self.drop_partitions(id, 0, topic.plans());
        Ok(())
    }

    /// Has the nodes remove the replicas of some partitions, counted from `first`.
    fn drop_partitions<'a>(
        &mut self,
        topic: TopicId,
        first: u32,
        plans: impl IntoIterator<Item = &'a GroupPlan>,
    ) {
        for (partition, plan) in (first..).zip(plans) {
            self.changed.insert(Key::Partition(topic, partition));
            self.groups.remove(&plan.id);
            self.moving.remove(&plan.id);
            self.count(plan, -1);
            for member in plan.holders() {
                self.doomed.insert(member.replica, member.node);
                self.changed.insert(Key::Doomed(member.replica));
            }
        }
    }

    /// Raft groups for the partitions that are to follow a topic's own.
    fn new_partitions(
        &mut self,
        topic: &Topic,
        placements: Vec<Placement>,
    ) -> Result<Vec<GroupPlan>, Refusal> {
        if !placements
            .iter()
            .flat_map(|it| &it.nodes)
            .all(|&node| self.takes_replicas(NodeId(node)))
        {
            return Err(Refusal::Overtaken);
        }
        let plans = (topic.partitions.len() as u32..).zip(placements).map(
            |(partition, Placement { nodes })| {
                let (group, members) = self.new_group(nodes);
                self.changed.insert(Key::Partition(topic.id, partition));
                let plan = GroupPlan {
                    base_term: topic.base_term,
                    ..plan(group, members)
                };
                self.add_group(&plan, topic.id, partition);
                plan
            },
        );
        Ok(plans.collect())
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
            load.leaders = load
                .leaders
                .saturating_add_signed(if rank == 0 { change } else { 0 });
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

fn topic_id(text: &str) -> Result<TopicId, Unreadable> {
    text.parse()
        .map_err(|_| Unreadable(format!("{text:?} is not a topic id")))
}
