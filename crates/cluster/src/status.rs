//! The cluster's health, as this node sees it.

use std::collections::{BTreeMap, BTreeSet};

use millrace_record::NodeId;
use millrace_replication::GroupPlan;

use crate::Cluster;
use crate::machine::GROUP;

/// How many problems a status lists, and how many partitions a problem names.
const MAX_PROBLEMS: usize = 50;
const MAX_NAMED: usize = 8;

/// The cluster's health.
#[derive(Clone, Debug)]
pub struct Status {
    /// The cluster's id, once it is founded.
    pub id: Option<String>,
    /// What is wrong and what to do. Empty when it is healthy.
    pub problems: Vec<String>,
    /// The nodes, in order.
    pub nodes: Vec<NodeStatus>,
    /// About how many Raft groups are moving or have yet to. Missing if this node's copy of the metadata may be behind.
    pub moves: Option<u32>,
    /// Replicas and leaders are being spread.
    pub balancing: bool,
}

/// One node.
#[derive(Clone, Debug, Default)]
pub struct NodeStatus {
    /// Its id.
    pub id: NodeId,
    /// Where gRPC clients reach it. Empty until it has said.
    pub address: String,
    /// Its release. Empty until it has said.
    pub version: String,
    /// It is connected, and its journal is not stuck.
    pub up: bool,
    /// How many partitions it leads.
    pub leaders: u32,
    /// How many it holds.
    pub replicas: u32,
    /// Empty if it names none.
    pub rack: String,
    /// Its disk has no room for records.
    pub full: bool,
    /// It is being decommissioned.
    pub leaving: bool,
}

impl Cluster {
    /// Reports health. It needs no majority.
    pub async fn status(&self) -> Status {
        if self.founding().is_some() {
            self.joined().await;
        }
        let Some(metadata) = self.metadata.get() else {
            let node = |&id| NodeStatus {
                id,
                up: id == self.replication.node(),
                ..NodeStatus::default()
            };
            return Status {
                id: None,
                problems: vec![self.why_unjoined().into()],
                moves: None,
                balancing: false,
                nodes: self.settings.peers.keys().map(node).collect(),
            };
        };
        let current = self.replication.catch_up(GROUP).await.is_ok();
        let state = metadata.state.read();
        let mut nodes: BTreeMap<_, _> = (state.nodes.iter())
            .map(|(&id, node)| {
                let (address, version, up) = (
                    node.address.clone(),
                    node.version.clone(),
                    self.replication.is_up(id),
                );
                (
                    id,
                    NodeStatus {
                        id,
                        address,
                        version,
                        up,
                        leaders: 0,
                        replicas: state.loads.get(&id).map_or(0, |load| load.replicas),
                        rack: node.rack.clone(),
                        full: up && self.replication.is_full(id),
                        leaving: node.draining,
                    },
                )
            })
            .collect();
        let mut problems: Vec<_> = nodes
            .values()
            .filter_map(|node| self.node_problem(node))
            .collect();
        let moves = self.moves_left(&state);
        problems.extend((moves > 0).then(|| {
            format!("replicas are being moved, with about {moves} moves to go; wait for them")
        }));
        let behind =
            || (!current).then(|| "this node's copy is behind; wait for it to catch up".into());
        problems.extend(
            self.group_problem(&state.metadata)
                .or_else(behind)
                .map(|problem| format!("the metadata: {problem}")),
        );
        let shards = state.shards.iter();
        let troubles = BTreeSet::from_iter(shards.filter_map(|plan| self.group_problem(plan)));
        let about_groups = |problem| format!("the coordinator of consumer groups: {problem}");
        problems.extend(troubles.into_iter().map(about_groups));
        for topic in state.topics.values() {
            let mut troubled = BTreeMap::<_, Vec<_>>::new();
            for (partition, plan) in topic.partitions.iter().enumerate() {
                if let Some(node) = self
                    .replication
                    .leader(plan.id)
                    .and_then(|leader| nodes.get_mut(&leader.member.node))
                {
                    node.leaders += 1;
                }
                if let Some(problem) = self.group_problem(plan) {
                    troubled
                        .entry(problem)
                        .or_default()
                        .push(partition.to_string());
                }
            }
            problems.extend(troubled.into_iter().map(|(problem, partitions)| {
                let noun = if partitions.len() == 1 {
                    "partition"
                } else {
                    "partitions"
                };
                format!(
                    "topic {:?}, {noun} {}: {problem}",
                    topic.name,
                    at_most(MAX_NAMED, partitions).join(", ")
                )
            }));
        }
        Status {
            id: self.founding().map(|founding| founding.cluster.clone()),
            moves: current.then_some(moves as u32),
            balancing: state.is_balancing(),
            problems: at_most(MAX_PROBLEMS, problems),
            nodes: nodes.into_values().collect(),
        }
    }

    /// Where gRPC clients reach each node that is up.
    pub fn addresses(&self) -> BTreeMap<NodeId, String> {
        let nodes = self
            .metadata
            .get()
            .map(|metadata| metadata.state.read().nodes.clone());
        let nodes = nodes
            .into_iter()
            .flatten()
            .filter(|(id, node)| self.replication.is_up(*id) && !node.address.is_empty());
        nodes.map(|(id, node)| (id, node.address)).collect()
    }

    fn node_problem(
        &self,
        &NodeStatus {
            id,
            up,
            ref address,
            full,
            leaving,
            ..
        }: &NodeStatus,
    ) -> Option<String> {
        Some(if let Some(objection) = self.replication.objection(id) {
            format!("node {id} cannot be joined: {objection}")
        } else if !up && id == self.replication.node() {
            format!("node {id} is waiting for its disk; check the disk")
        } else if leaving {
            format!("node {id} is being decommissioned; wait for it")
        } else if !up {
            let roster = self.roster.lock();
            let address = roster
                .nodes
                .get(&id.0)
                .map_or("its address", |it| &it.peer_address);
            format!("node {id} is down; start it, or check that its peers can reach {address}")
        } else if full {
            format!(
                "node {id} has a full disk, and takes no new records; free some space, or delete or trim topics"
            )
        } else if self.replication.is_damaged(id) {
            format!(
                "node {id} has damaged files, and is mending them; if this lasts, ask that node for its status"
            )
        } else if address.is_empty() {
            format!("node {id} is starting; wait for it")
        } else {
            return None;
        })
    }

    fn group_problem(&self, plan: &GroupPlan) -> Option<String> {
        if let Some(failure) = self.replication.failure(plan.id) {
            return Some(format!(
                "the replica on node {} has stopped: {failure}",
                self.replication.node()
            ));
        }
        if let Some(loss) = self.replication.loss(plan.id) {
            return Some(format!("on node {}, {loss}", self.replication.node()));
        }
        let Some(leader) = self.replication.leader(plan.id) else {
            let advice = if self.missing_majority(plan).is_some() {
                "no majority is up; start the nodes that are down"
            } else if plan.moving.is_some() {
                "an election is under way or too many copies are lost; if this lasts, see `millrace cluster recover`"
            } else {
                "an election is under way; wait for it"
            };
            return Some(format!("no leader, because {advice}"));
        };
        let mut behind: Vec<_> = plan
            .members
            .iter()
            .map(|member| member.node)
            .filter(|node| !leader.in_sync.contains(node))
            .collect();
        behind.sort_unstable();
        let behind: Vec<_> = behind.iter().map(|node| format!("node {node}")).collect();
        (!behind.is_empty()).then(|| {
            format!(
                "out of sync on {}; a node that is up catches up by itself",
                behind.join(" and ")
            )
        })
    }
}

fn at_most(limit: usize, mut items: Vec<String>) -> Vec<String> {
    if items.len() > limit {
        let more = items.len() - limit;
        items.truncate(limit);
        items.push(format!("and {more} more"));
    }
    items
}
