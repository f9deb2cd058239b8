//! What is wrong with the nodes: as this one sees them, as they report, and between them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_replication::{HealthReport, Replication, Route, Severity};

use super::problems::{Problem, name_nodes};

/// A clock that is further from the agreed time than this is a problem.
const MAX_SKEW: Duration = Duration::from_secs(5);

/// What each node that is up says of itself.
pub type Reports = BTreeMap<NodeId, Arc<HealthReport>>;

/// One node.
#[derive(Clone, Debug, Default)]
pub struct NodeStatus {
    /// The node's id.
    pub id: NodeId,
    /// Where gRPC clients reach the node. Empty until the node has said.
    pub address: String,
    /// The node's release. Empty until the node has said.
    pub version: String,
    /// The node is connected, and its journal is not stuck.
    pub up: bool,
    /// How many partitions the node leads.
    pub leaders: u32,
    /// How many partitions the node holds.
    pub replicas: u32,
    /// Empty if the node names no rack.
    pub rack: String,
    /// The node's disk has no free space for records.
    pub full: bool,
    /// The node is being decommissioned.
    pub leaving: bool,
}

/// What this node sees of another, whose peers reach it at `peer_address`.
pub fn seen(replication: &Replication, node: &NodeStatus, peer_address: &str) -> Option<Problem> {
    let id = node.id;
    let (severity, text) = if let Some(objection) = replication.peers().objection_of(id) {
        (Severity::Degraded, format!("cannot be joined: {objection}"))
    } else if !node.up && id == replication.node() {
        let text = "is waiting for its disk; check the disk";
        (Severity::Outage, text.into())
    } else if node.leaving {
        let text = "is being decommissioned; wait for it";
        (Severity::Pending, text.into())
    } else if !node.up {
        let effect = match node.replicas {
            0 => String::new(),
            1 => ", so its replica of 1 partition is out of sync".into(),
            count => format!(", so its replicas of {count} partitions are out of sync"),
        };
        let text =
            format!("is down{effect}; start it, or check that its peers can reach {peer_address}");
        (Severity::Degraded, text)
    } else if node.full {
        let text =
            "has a full disk, and takes no new records; free some space, or delete or trim topics";
        (Severity::Degraded, text.into())
    } else if replication.peers().is_damaged(id) {
        let text = "has damaged files, and is repairing them; if this lasts, see its log";
        (Severity::Degraded, text.into())
    } else if node.address.is_empty() {
        (Severity::Pending, "is starting; wait for it".into())
    } else {
        return None;
    };
    Some(Problem::new(severity, format!("node {id} {text}")))
}

/// What the nodes say of themselves.
pub fn reported(reports: &Reports) -> impl Iterator<Item = Problem> {
    reports.iter().flat_map(|(node, report)| {
        let problems = report.problems.values();
        problems.map(move |it| Problem::new(it.severity(), format!("node {node} {}", it.text)))
    })
}

/// Links that are cut between nodes that are up.
pub fn cut_links(replication: &Replication, reports: &Reports) -> Vec<Problem> {
    let mut problems = Vec::new();
    for &node in reports.keys() {
        let mut unreached = Vec::new();
        for (peer, route) in replication.peers().routes_of(node) {
            match route {
                Route::Through(relay) => {
                    let text = format!(
                        "node {node} cannot reach node {peer}, and goes through node {relay}; check the network between nodes {node} and {peer}"
                    );
                    problems.push(Problem::new(Severity::Degraded, text));
                }
                Route::Unreached if reports.contains_key(&peer) => unreached.push(peer),
                Route::Unreached | Route::Direct => {}
            }
        }
        if !unreached.is_empty() {
            let text = format!(
                "node {node} cannot reach {}, so its clients cannot use what is led there; check the network between them",
                name_nodes(unreached)
            );
            problems.push(Problem::new(Severity::Outage, text));
        }
    }
    problems
}

pub fn wrong_clocks(replication: &Replication) -> impl Iterator<Item = Problem> {
    let skews = replication.clock().skews().into_iter();
    skews.filter_map(|(node, ahead_ms)| {
        let skew = Duration::from_secs(ahead_ms.unsigned_abs().saturating_add(500) / 1000);
        let side = if ahead_ms > 0 { "ahead of" } else { "behind" };
        let text = format!(
            "node {node} has a clock that is {} {side} the cluster's time; synchronize the nodes' clocks",
            humantime::format_duration(skew)
        );
        (skew > MAX_SKEW).then(|| Problem::new(Severity::Degraded, text))
    })
}
