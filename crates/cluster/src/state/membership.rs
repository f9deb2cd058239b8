//! The commands by which nodes come and go, and replicas move between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_replication::{GroupId, GroupPlan, LostReplica, Member, Moving};
use millrace_store::ReplicaId;

use super::{GROUP, JUMP, Key, State, topics, voters};
use crate::wire::{MetadataRefusal, Move, NodeRecord};

/// A plan remembers its first few lost replicas. Any later replica never got as far as being refilled.
const MAX_LOST_REPLICAS: usize = 8;

pub fn register(state: &mut State, node: NodeRecord) -> Result<(), MetadataRefusal> {
    let id = NodeId(node.id);
    let known = state.nodes.get_mut(&id);
    let known = known.filter(|known| known.incarnation == node.incarnation);
    let known = known.ok_or(MetadataRefusal::NotFound)?;
    state.counters.roster_version += u64::from(known.peer_address != node.peer_address);
    *known = NodeRecord {
        draining: known.draining,
        ..node
    };
    state.changed.insert(Key::Node(id));
    let shared = state.nodes.values().map(|node| node.max_level).min();
    state.counters.level = state.counters.level.max(shared.unwrap_or_default());
    topics::erase_deleted_names(state);
    Ok(())
}

/// With `seen`, the plans remember the replicas of an earlier incarnation.
pub fn admit(
    state: &mut State,
    record: NodeRecord,
    seen: Option<&[u8]>,
) -> Result<(), MetadataRefusal> {
    let node = NodeId(record.id);
    match state.nodes.get(&node) {
        Some(known) if known.draining => return Err(MetadataRefusal::Overtaken),
        Some(known) if known.incarnation == record.incarnation => return Ok(()),
        _ if record.max_level < state.counters.level => return Err(MetadataRefusal::NotFound),
        // The node's replicas went with its folder, and their successors have none of their votes or entries.
        Some(_) => lose(state, node, seen, |state| Some(ReplicaId(state.next_id()))),
        None => {
            let replica = ReplicaId(state.next_id());
            replan(state, GROUP, |_, members, _| {
                members.push(Member { replica, node })
            });
        }
    }
    state.loads.entry(node).or_default();
    let draining = false;
    state.nodes.insert(node, NodeRecord { draining, ..record });
    state.changed.insert(Key::Node(node));
    state.counters.roster_version += 1;
    Ok(())
}

pub fn drain(state: &mut State, node: NodeId) -> Result<(), MetadataRefusal> {
    if state.takes_replicas(node) && state.staying_nodes() == 1 {
        return Err(MetadataRefusal::Overtaken);
    }
    let record = state.nodes.get_mut(&node);
    record.ok_or(MetadataRefusal::NotFound)?.draining = true;
    state.changed.insert(Key::Node(node));
    Ok(())
}

pub fn abandon(state: &mut State, incarnations: &BTreeMap<u32, String>) {
    state.counters.next_id += u64::from(JUMP);
    state.counters.next_producer_id += i64::from(JUMP);
    state.counters.roster_version += u64::from(JUMP);
    let nodes = state.nodes.values();
    let gone = nodes.filter(|it| incarnations.get(&it.id) == Some(&it.incarnation));
    for node in Vec::from_iter(gone.map(|it| NodeId(it.id))) {
        lose(state, node, None, |_| None);
        remove_node(state, node);
    }
    // The nodes that were to take the replicas of a leaving node may be gone.
    let survivors = Vec::from_iter(state.nodes.keys().copied());
    for node in survivors {
        state.nodes.entry(node).and_modify(|it| it.draining = false);
        state.changed.insert(Key::Node(node));
    }
    // A revived replica is alone in its Raft group, so the other survivors must be added again.
    replan(state, GROUP, |_, members, leaving| members.append(leaving));
}

pub fn start_move(state: &mut State, wanted: &Move) {
    let id = GroupId(wanted.group);
    let epoch = wanted.epoch;
    let nodes = || wanted.nodes.iter().copied().map(NodeId);
    let is_valid = |plan: &GroupPlan| {
        let is_member = |node| plan.members.iter().any(|it| it.node == node);
        plan.epoch == epoch && nodes().all(|node| is_member(node) || state.takes_replicas(node))
    };
    if state.plan(id).is_some_and(is_valid) {
        replan(state, id, |state, members, leaving| {
            leaving.append(members);
            for node in nodes() {
                let kept = leaving.iter().position(|it| it.node == node);
                let kept = kept.map(|index| leaving.remove(index).replica);
                let replica = kept.unwrap_or_else(|| ReplicaId(state.next_id()));
                members.push(Member { replica, node });
            }
        });
    }
}

pub fn settle(state: &mut State, Move { group, epoch, .. }: &Move) {
    let id = GroupId(*group);
    let Some(mut plan) = state.plan(id).filter(|plan| plan.epoch == *epoch).cloned() else {
        return;
    };
    let leaving = plan.moving.take().unwrap_or_default().leaving;
    put(state, plan);
    for Member { replica, node } in leaving {
        if id == GROUP {
            remove_node(state, node);
        } else {
            state.doomed.insert(replica, node);
            state.changed.insert(Key::Doomed(replica));
        }
    }
}

/// Has a node remove one of its replicas, and open an empty one in its place.
pub fn replace(state: &mut State, id: GroupId, replica: ReplicaId) -> Result<(), MetadataRefusal> {
    let plan = state.plan(id).filter(|_| id != GROUP);
    let member = plan.and_then(|plan| plan.holders().find(|it| it.replica == replica));
    let member = member.ok_or(MetadataRefusal::NotFound)?;
    lose_replica(state, id, member, Some(&[]), |state| {
        Some(ReplicaId(state.next_id()))
    });
    state.doomed.insert(replica, member.node);
    state.changed.insert(Key::Doomed(replica));
    Ok(())
}

/// Takes a node's replicas out of every plan, each in favour of its `successor` on that node.
fn lose(
    state: &mut State,
    node: NodeId,
    seen: Option<&[u8]>,
    successor: impl Fn(&mut State) -> Option<ReplicaId>,
) {
    let plans = state.plans().chain([&state.metadata]);
    let held = plans.filter_map(|plan| Some((plan.id, plan.replica_on(node)?)));
    for (id, replica) in Vec::from_iter(held) {
        lose_replica(state, id, Member { replica, node }, seen, &successor);
    }
    forget_doomed(state, node);
}

fn lose_replica(
    state: &mut State,
    id: GroupId,
    member: Member,
    seen: Option<&[u8]>,
    successor: impl Fn(&mut State) -> Option<ReplicaId>,
) {
    replan(state, id, |state, members, leaving| {
        leaving.retain(|it| *it != member);
        members.retain_mut(|it| {
            *it != member || successor(state).map(|new| it.replica = new).is_some()
        });
    });
    if let Some(seen) = seen.map(Bytes::copy_from_slice)
        && let Some(mut plan) = state.plan(id).cloned()
        && let Some(moving) = &mut plan.moving
        && moving.lost.len() < MAX_LOST_REPLICAS
    {
        moving.lost.push(LostReplica { member, seen });
        put(state, plan);
    }
}

fn remove_node(state: &mut State, node: NodeId) {
    state.nodes.remove(&node);
    state.loads.remove(&node);
    forget_doomed(state, node);
    state.changed.insert(Key::Node(node));
    state.counters.roster_version += 1;
}

fn forget_doomed(state: &mut State, node: NodeId) {
    let gone = state.doomed.extract_if(.., |_, holder| *holder == node);
    let keys = gone.map(|(replica, _)| Key::Doomed(replica));
    state.changed.extend(keys);
}

/// Changes a Raft group's members and those that are leaving it.
fn replan(
    state: &mut State,
    id: GroupId,
    change: impl FnOnce(&mut State, &mut Vec<Member>, &mut Vec<Member>),
) {
    let Some(mut plan) = state.plan(id).cloned() else {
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
    change(state, &mut plan.members, &mut moving.leaving);
    (plan.epoch, plan.voters) = (plan.epoch + 1, voters(id, &plan.members));
    put(state, plan);
}

fn put(state: &mut State, plan: GroupPlan) {
    state.moving.remove(&plan.id);
    state.moving.extend(plan.moving.as_ref().and(Some(plan.id)));
    if let Some(&(id, partition)) = state.groups.get(&plan.id) {
        state.count(&plan, 1);
        let name = state.names.get(&id);
        let topic = name.and_then(|name| state.topics.get_mut(name));
        let topic = Arc::make_mut(topic.expect("`groups` is derived from the topics"));
        let mut plans = topic.partitions.iter_mut().chain(&mut topic.coming);
        let place = plans.nth(partition as usize);
        let earlier = std::mem::replace(place.expect("`groups` is derived from the topics"), plan);
        state.count(&earlier, -1);
        state.changed.insert(Key::Partition(id, partition));
    } else if let Some(index) = state.shards.iter().position(|it| it.id == plan.id) {
        state.shards[index] = plan;
        state.changed.insert(Key::Shard(index as u32));
    } else {
        state.metadata = plan;
        state.changed.insert(Key::Metadata);
    }
}
