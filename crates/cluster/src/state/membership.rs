//! The commands by which nodes come and go, and replicas move between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_replication::{GroupId, GroupPlan, LostReplica, Member, Moving};
use millrace_store::ReplicaId;

use super::{JUMP, Key, State, voters};
use crate::machine::GROUP;
use crate::wire::{Contact, MemberKey, Move, NodeRecord, Refusal, Roster};

/// A plan remembers the first few. Any later one never got as far as being refilled.
const MAX_LOST_REPLICAS: usize = 8;

impl State {
    pub fn roster(&self) -> Roster {
        let contact = |node: &NodeRecord| Contact {
            incarnation: node.incarnation.clone(),
            peer_address: node.peer_address.clone(),
        };
        Roster {
            version: self.counters.roster_version,
            nodes: self
                .nodes
                .values()
                .map(|node| (node.id, contact(node)))
                .collect(),
        }
    }

    /// A number that rises when a node leaves, moves or gets a new folder, and not when one joins.
    pub fn turnover(&self) -> u64 {
        self.counters
            .roster_version
            .saturating_sub(self.nodes.len() as u64)
    }

    pub fn member_key(&self) -> Option<&MemberKey> {
        self.counters.member_key.as_ref()
    }

    pub fn is_recovering(&self) -> bool {
        self.counters.is_recovering
    }

    pub fn is_balancing(&self) -> bool {
        self.counters.balancing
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
        match self.groups.get(&id) {
            Some(&(topic, partition)) => self.topic(topic)?.plan(partition),
            None => self
                .shards
                .iter()
                .chain([&self.metadata])
                .find(|plan| plan.id == id),
        }
    }

    /// Words for what a partition's or a shard's Raft group belongs to.
    pub fn name_of(&self, id: GroupId) -> String {
        let topic = self.groups.get(&id).and_then(|&(it, _)| self.topic(it));
        topic.map_or("the coordinator".into(), |it| {
            format!("topic {:?}", it.name)
        })
    }

    pub(super) fn register(&mut self, node: NodeRecord) -> Result<(), Refusal> {
        let id = NodeId(node.id);
        let known = self
            .nodes
            .get_mut(&id)
            .filter(|known| known.incarnation == node.incarnation);
        let known = known.ok_or(Refusal::NotFound)?;
        self.counters.roster_version += u64::from(known.peer_address != node.peer_address);
        *known = NodeRecord {
            draining: known.draining,
            ..node
        };
        self.changed.insert(Key::Node(id));
        let shared = self.nodes.values().map(|node| node.max_level).min();
        self.counters.level = self.counters.level.max(shared.unwrap_or_default());
        Ok(())
    }

    /// With `seen`, the plans remember the replicas of an earlier incarnation.
    pub(super) fn admit(&mut self, record: NodeRecord, seen: Option<&[u8]>) -> Result<(), Refusal> {
        let node = NodeId(record.id);
        match self.nodes.get(&node) {
            Some(known) if known.draining => return Err(Refusal::Overtaken),
            Some(known) if known.incarnation == record.incarnation => return Ok(()),
            _ if record.max_level < self.counters.level => return Err(Refusal::NotFound),
            // Its replicas went with its folder, and their successors have made none of their promises.
            Some(_) => self.lose(node, seen, |state| Some(ReplicaId(state.next_id()))),
            None => {
                let replica = ReplicaId(self.next_id());
                self.replan(GROUP, |_, members, _| {
                    members.push(Member { replica, node })
                });
            }
        }
        self.loads.entry(node).or_default();
        self.nodes.insert(
            node,
            NodeRecord {
                draining: false,
                ..record
            },
        );
        self.changed.insert(Key::Node(node));
        self.counters.roster_version += 1;
        Ok(())
    }

    pub(super) fn drain(&mut self, node: NodeId) -> Result<(), Refusal> {
        if self.takes_replicas(node) && self.staying_nodes() == 1 {
            return Err(Refusal::Overtaken);
        }
        self.nodes.get_mut(&node).ok_or(Refusal::NotFound)?.draining = true;
        self.changed.insert(Key::Node(node));
        Ok(())
    }

    pub(super) fn abandon(&mut self, incarnations: &BTreeMap<u32, String>) {
        self.counters.next_id += u64::from(JUMP);
        self.counters.next_producer_id += i64::from(JUMP);
        self.counters.roster_version += u64::from(JUMP);
        let gone = self
            .nodes
            .values()
            .filter(|it| incarnations.get(&it.id) == Some(&it.incarnation));
        for node in Vec::from_iter(gone.map(|it| NodeId(it.id))) {
            self.lose(node, None, |_| None);
            self.remove_node(node);
        }
        // Those that were to take the replicas of a node that was leaving may be gone.
        let survivors = Vec::from_iter(self.nodes.keys().copied());
        for node in survivors {
            self.nodes.entry(node).and_modify(|it| it.draining = false);
            self.changed.insert(Key::Node(node));
        }
        // A revived replica is alone in its Raft group, so the other survivors must be added again.
        self.replan(GROUP, |_, members, leaving| members.append(leaving));
    }

    pub(super) fn start_move(
        &mut self,
        Move {
            group,
            epoch,
            nodes,
        }: &Move,
    ) {
        let nodes = || nodes.iter().copied().map(NodeId);
        let is_valid = |plan: &GroupPlan| {
            let is_member = |node| plan.members.iter().any(|it| it.node == node);
            plan.epoch == *epoch && nodes().all(|node| is_member(node) || self.takes_replicas(node))
        };
        if self.plan(GroupId(*group)).is_some_and(is_valid) {
            self.replan(GroupId(*group), |state, members, leaving| {
                leaving.append(members);
                members.extend(nodes().map(|node| {
                    match leaving.iter().position(|it| it.node == node) {
                        Some(index) => leaving.remove(index),
                        None => Member {
                            replica: ReplicaId(state.next_id()),
                            node,
                        },
                    }
                }));
            });
        }
    }

    pub(super) fn settle(&mut self, Move { group, epoch, .. }: &Move) {
        let id = GroupId(*group);
        let Some(mut plan) = self.plan(id).filter(|plan| plan.epoch == *epoch).cloned() else {
            return;
        };
        let leaving = plan.moving.take().unwrap_or_default().leaving;
        self.put(plan);
        for Member { replica, node } in leaving {
            if id == GROUP {
                self.remove_node(node);
            } else {
                self.doomed.insert(replica, node);
                self.changed.insert(Key::Doomed(replica));
            }
        }
    }

    /// Has a node remove one of its replicas, and open an empty one in its place.
    pub(super) fn replace(&mut self, id: GroupId, replica: ReplicaId) -> Result<(), Refusal> {
        let plan = self.plan(id).filter(|_| id != GROUP);
        let member = plan.and_then(|plan| plan.holders().find(|it| it.replica == replica));
        let member = member.ok_or(Refusal::NotFound)?;
        self.lose_replica(id, member, Some(&[]), |state| {
            Some(ReplicaId(state.next_id()))
        });
        self.doomed.insert(replica, member.node);
        self.changed.insert(Key::Doomed(replica));
        Ok(())
    }

    /// Takes a node's replicas out of every plan, each in favour of its `successor` on that node.
    fn lose(
        &mut self,
        node: NodeId,
        seen: Option<&[u8]>,
        successor: impl Fn(&mut Self) -> Option<ReplicaId>,
    ) {
        let plans = self.plans().chain([&self.metadata]);
        let held: Vec<_> = plans
            .filter_map(|plan| Some((plan.id, plan.replica_on(node)?)))
            .collect();
        for (id, replica) in held {
            self.lose_replica(id, Member { replica, node }, seen, &successor);
        }
        self.forget_doomed(node);
    }

    fn lose_replica(
        &mut self,
        id: GroupId,
        member: Member,
        seen: Option<&[u8]>,
        successor: impl Fn(&mut Self) -> Option<ReplicaId>,
    ) {
        self.replan(id, |state, members, leaving| {
            leaving.retain(|it| *it != member);
            members.retain_mut(|it| {
                *it != member || successor(state).map(|new| it.replica = new).is_some()
            });
        });
        if let Some(seen) = seen.map(Bytes::copy_from_slice)
            && let Some(mut plan) = self.plan(id).cloned()
            && let Some(moving) = &mut plan.moving
            && moving.lost.len() < MAX_LOST_REPLICAS
        {
            moving.lost.push(LostReplica { member, seen });
            self.put(plan);
        }
    }

    fn remove_node(&mut self, node: NodeId) {
        self.nodes.remove(&node);
        self.loads.remove(&node);
        self.forget_doomed(node);
        self.changed.insert(Key::Node(node));
        self.counters.roster_version += 1;
    }

    fn forget_doomed(&mut self, node: NodeId) {
        let gone = self.doomed.extract_if(.., |_, holder| *holder == node);
        self.changed
            .extend(gone.map(|(replica, _)| Key::Doomed(replica)));
    }

    /// Changes a Raft group's members and those that are leaving it.
    fn replan(
        &mut self,
        id: GroupId,
        change: impl FnOnce(&mut Self, &mut Vec<Member>, &mut Vec<Member>),
    ) {
        let Some(mut plan) = self.plan(id).cloned() else {
            return;
        };
        let may_be_unborn = plan.epoch == 0 && id != GROUP;
        let moving = plan.moving.get_or_insert_with(|| Moving {
            leaving: Vec::new(),
            lost: Vec::new(),
            founders: if may_be_unborn {
                plan.members.clone()
            } else {
                Vec::new()
            },
        });
        change(self, &mut plan.members, &mut moving.leaving);
        (plan.epoch, plan.voters) = (plan.epoch + 1, voters(id, &plan.members));
        self.put(plan);
    }

    fn put(&mut self, plan: GroupPlan) {
        self.moving.remove(&plan.id);
        self.moving.extend(plan.moving.as_ref().and(Some(plan.id)));
        if let Some(&(id, partition)) = self.groups.get(&plan.id) {
            self.count(&plan, 1);
            let topic = self
                .names
                .get(&id)
                .and_then(|name| self.topics.get_mut(name));
            let topic = Arc::make_mut(topic.expect("`groups` is derived from the topics"));
            let place = topic
                .partitions
                .iter_mut()
                .chain(&mut topic.coming)
                .nth(partition as usize);
            let earlier =
                std::mem::replace(place.expect("`groups` is derived from the topics"), plan);
            self.count(&earlier, -1);
            self.changed.insert(Key::Partition(id, partition));
        } else if let Some(index) = self.shards.iter().position(|it| it.id == plan.id) {
            self.shards[index] = plan;
            self.changed.insert(Key::Shard(index as u32));
        } else {
            self.metadata = plan;
            self.changed.insert(Key::Metadata);
        }
    }
}
