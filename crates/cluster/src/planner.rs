//! Decides which replicas move where, and which node each Raft group prefers. No I/O and no clock.
//!
//! Every optional move lowers, in this order, the replicas that share a rack, the unevenness within a topic, or the
//! unevenness overall. So balancing comes to an end, wherever it is interrupted.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use millrace_record::NodeId;
use millrace_replication::GroupId;

/// A node that is not leaving.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// Empty if the node names no rack.
    pub rack: String,
    pub is_up: bool,
    pub is_full: bool,
}

/// Where one Raft group is meant to be.
#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub id: GroupId,
    /// In order of preference for leading.
    pub nodes: Vec<NodeId>,
    pub is_moving: bool,
}

/// A topic's partitions, or the coordinator's shards.
#[derive(Clone, Debug)]
pub struct Family {
    pub replicas: usize,
    pub groups: Vec<Placed>,
    /// The family's nodes were given by hand, so the family is repaired and never balanced.
    pub is_assigned: bool,
}

pub type Hosts = BTreeMap<NodeId, Host>;

#[derive(Default)]
struct Tally(BTreeMap<NodeId, i64>);

impl Tally {
    /// Counts the first `ranks` nodes of each Raft group.
    fn of<'a>(groups: impl IntoIterator<Item = &'a Placed>, ranks: usize) -> Self {
        let mut tally = Self::default();
        groups
            .into_iter()
            .for_each(|it| tally.add(&it.nodes[..ranks.min(it.nodes.len())], 1));
        tally
    }

    fn add(&mut self, nodes: &[NodeId], change: i64) {
        nodes
            .iter()
            .for_each(|&node| *self.0.entry(node).or_default() += change);
    }

    fn at(&self, node: NodeId) -> i64 {
        self.0.get(&node).copied().unwrap_or(0)
    }
}

/// What each node has, in one family and in all.
struct Spread {
    family: Tally,
    all: Tally,
}

impl Spread {
    fn load(&self, node: NodeId) -> (i64, i64) {
        (self.family.at(node), self.all.at(node))
    }

    fn is_evened_by(&self, from: NodeId, to: NodeId) -> bool {
        let lead = |tally: &Tally| tally.at(from) - tally.at(to);
        (lead(&self.family), lead(&self.all)) > (1, 1)
    }

    fn shift(&mut self, from: &[NodeId], to: &[NodeId]) {
        for tally in [&mut self.family, &mut self.all] {
            tally.add(from, -1);
            tally.add(to, 1);
        }
    }
}

/// How many of `nodes` are in the same rack as `node`, besides itself.
fn crowding(hosts: &Hosts, nodes: &[NodeId], node: NodeId) -> usize {
    let rack = |node| Some(&hosts.get(node)?.rack).filter(|it| !it.is_empty());
    let others = nodes.iter().filter(|&&other| other != node);
    others
        .filter(|other| rack(other).is_some_and(|it| Some(it) == rack(&node)))
        .count()
}

fn newcomers(hosts: &Hosts, nodes: &[NodeId]) -> impl Iterator<Item = NodeId> {
    let fit = hosts.iter().filter(|(_, host)| host.is_up && !host.is_full);
    fit.map(|it| *it.0).filter(|node| !nodes.contains(node))
}

/// The moves that give each Raft group its number of replicas on `hosts`, and if `balancing` spread them.
///
/// Each takes one of `slots`, unless its Raft group is moving already.
pub fn move_replicas(
    hosts: &Hosts,
    families: &[Family],
    balancing: bool,
    slots: &mut usize,
) -> Vec<Placed> {
    let mut moves = Vec::new();
    let all = Tally::of(families.iter().flat_map(|it| &it.groups), usize::MAX);
    let mut spread = Spread {
        family: Tally::default(),
        all,
    };
    for family in families {
        let groups = &family.groups;
        let replicas = hosts.len().min(family.replicas);
        spread.family = Tally::of(groups, usize::MAX);
        for group in groups {
            if *slots == 0 && !group.is_moving {
                continue;
            }
            let mut nodes = repaired(hosts, &spread, &group.nodes, replicas);
            if balancing && !family.is_assigned && !group.is_moving && nodes == group.nodes {
                improve(hosts, &spread, &mut nodes);
            }
            if nodes != group.nodes {
                spread.shift(&group.nodes, &nodes);
                *slots -= usize::from(!group.is_moving);
                moves.push(Placed {
                    id: group.id,
                    nodes,
                    is_moving: true,
                });
            }
        }
    }
    moves
}

fn repaired(hosts: &Hosts, spread: &Spread, present: &[NodeId], replicas: usize) -> Vec<NodeId> {
    let mut nodes = present.to_vec();
    nodes.retain(|node| hosts.contains_key(node));
    while nodes.len() < replicas {
        let cost = |&node: &NodeId| (crowding(hosts, &nodes, node), spread.load(node));
        match newcomers(hosts, &nodes).min_by_key(cost) {
            Some(node) => nodes.push(node),
            // A node that is leaving stays until another can take its place.
            None if nodes.len() < present.len() => return present.into(),
            None => break,
        }
    }
    while nodes.len() > replicas {
        let worst = nodes.iter().copied().max_by_key(|&node| {
            let cost = (crowding(hosts, &nodes, node), spread.load(node));
            (!hosts[&node].is_up, cost)
        });
        nodes.retain(|&node| Some(node) != worst);
    }
    nodes
}

/// Swaps one node for a better one, if there is any.
fn improve(hosts: &Hosts, spread: &Spread, nodes: &mut Vec<NodeId>) {
    let swaps = nodes.iter().flat_map(|&from| {
        let rest: Vec<_> = nodes.iter().copied().filter(|&it| it != from).collect();
        newcomers(hosts, nodes).filter_map(move |to| {
            let before = crowding(hosts, &rest, from);
            let after = crowding(hosts, &rest, to);
            let is_better = after < before || after == before && spread.is_evened_by(from, to);
            let load = || (spread.load(to), std::cmp::Reverse(spread.load(from)));
            is_better.then(|| ((after as i64 - before as i64, load()), from, to))
        })
    });
    if let Some((_, from, to)) = swaps.min() {
        nodes.retain(|&node| node != from);
        nodes.push(to);
    }
}

/// New orders of preference that spread the leaders, for about `slots` Raft groups.
pub fn move_leaders(families: &[Family], slots: usize) -> Vec<Placed> {
    let mut moves = BTreeMap::new();
    let all = Tally::of(families.iter().flat_map(|it| &it.groups), 1);
    let mut spread = Spread {
        family: Tally::default(),
        all,
    };
    for family in families.iter().filter(|it| !it.is_assigned) {
        let mut groups = family.groups.clone();
        spread.family = Tally::of(&groups, 1);
        while moves.len() < slots
            && let Some(chain) = find_chain(&groups, &spread)
        {
            for (index, rank) in chain {
                let group = &mut groups[index];
                spread.shift(&group.nodes[..1], &group.nodes[rank..=rank]);
                group.nodes[..=rank].rotate_right(1);
                moves.insert(group.id, group.clone());
            }
        }
    }
    moves.into_values().collect()
}

/// Raft groups, each with the rank of its next leader, that pass one leadership from a node with more to one with
/// fewer.
/// The two may share no Raft group, so it can go through others.
fn find_chain(groups: &[Placed], spread: &Spread) -> Option<Vec<(usize, usize)>> {
    let mut handovers = BTreeMap::<NodeId, BTreeMap<NodeId, _>>::new();
    for (index, group) in groups.iter().enumerate() {
        for (rank, &node) in group.nodes.iter().enumerate().skip(1) {
            let from_leader = handovers.entry(group.nodes[0]).or_default();
            from_leader.insert(node, (index, rank));
        }
    }
    handovers.keys().find_map(|&from| {
        let mut queue = VecDeque::from([(from, Vec::new())]);
        let mut seen = vec![from];
        while let Some((node, chain)) = queue.pop_front() {
            if spread.is_evened_by(from, node) {
                return Some(chain);
            }
            for (&next, &handover) in handovers.get(&node).into_iter().flatten() {
                if !seen.contains(&next) {
                    seen.push(next);
                    queue.push_back((next, [&chain[..], &[handover]].concat()));
                }
            }
        }
        None
    })
}
