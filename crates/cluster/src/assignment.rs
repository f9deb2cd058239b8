//! Replicas whose nodes are given by hand.

use std::collections::BTreeSet;

use millrace_error::Error;
use millrace_record::NodeId;

use crate::Feature;
use crate::state::State;
use crate::wire::Placement;

/// The nodes of each new partition, preferred leader first. Empty if the cluster is to choose them.
#[derive(Clone, Debug, Default)]
pub struct Assignment(pub Vec<Vec<NodeId>>);

impl Assignment {
    /// Whether the assignment names any partition.
    pub fn is_given(&self) -> bool {
        !self.0.is_empty()
    }

    /// How many nodes the assignment gives each partition.
    pub fn replica_count(&self) -> Option<u32> {
        self.0.first().map(|nodes| nodes.len() as u32)
    }

    /// Checks the assignment, and gives each partition further nodes until it has `replicas`. The further nodes take
    /// turns, but nodes that are up and have free space come first, and then nodes in other racks.
    pub(crate) fn placements(
        &self,
        state: &State,
        replicas: usize,
        is_fit: impl Fn(NodeId) -> bool,
    ) -> Result<Vec<Placement>, Error> {
        let place = |(turn, given): (usize, &Vec<NodeId>)| {
            if let Some(fault) = self.fault_of(given, state, &is_fit) {
                return Err(Error::invalid(fault));
            }
            let others = state.nodes.keys().copied();
            let others = others.filter(|it| state.takes_replicas(*it) && !given.contains(it));
            let mut others = Vec::from_iter(others);
            let first = turn % others.len().max(1);
            others.rotate_left(first);
            let rack = |node: NodeId| Some(&state.nodes[&node].rack).filter(|it| !it.is_empty());
            let shares_rack =
                |node| rack(node).is_some() && given.iter().any(|&it| rack(it) == rack(node));
            others.sort_by_key(|&node| (!is_fit(node), shares_rack(node)));
            let nodes = given.iter().chain(&others).take(replicas.max(given.len()));
            Ok(Placement {
                nodes: nodes.map(|node| node.0).collect(),
            })
        };
        self.0.iter().enumerate().map(place).collect()
    }

    fn fault_of(
        &self,
        nodes: &[NodeId],
        state: &State,
        is_fit: impl Fn(NodeId) -> bool,
    ) -> Option<String> {
        if let Some(node) = nodes.iter().find(|&&node| !state.takes_replicas(node)) {
            return Some(format!(
                "node {node} is not in the cluster, or is leaving it; see `millrace cluster status`"
            ));
        }
        let fault = if !state.supports(Feature::Level4) {
            "some nodes run a release that would move these replicas; upgrade them first"
        } else if Some(nodes.len() as u32) != self.replica_count() {
            "the partitions have different numbers of replicas; give each the same"
        } else if BTreeSet::from_iter(nodes).len() < nodes.len() {
            "a partition names a node twice; give each replica a node of its own"
        } else if !nodes.iter().any(|&node| is_fit(node)) {
            "a partition names no node that is up and has free disk space; see `millrace cluster status`"
        } else {
            return None;
        };
        Some(fault.into())
    }
}
