//! The cluster's health: what this node sees, together with what each node that it reaches says of itself.

mod groups;
mod nodes;
mod problems;
mod readiness;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_replication::{Replication, Severity};

use self::groups::Groups;
pub use self::nodes::NodeStatus;
use self::problems::{Problem, rank};
pub use self::readiness::Census;
use crate::MetadataClient;
use crate::balancer::Balancer;
use crate::discovery::Discovery;
use crate::state::{GROUP, State};

/// How long the metadata's leader has to confirm this node's copy. A leader that is frozen never does.
const CONFIRM_WAIT: Duration = Duration::from_secs(1);

/// The cluster's health.
#[derive(Clone, Debug)]
pub struct Status {
    /// The cluster's id, once it is founded.
    pub id: Option<String>,
    /// What is wrong and what to do, worst first. Empty when it is healthy.
    pub problems: Vec<String>,
    /// What an operator should know of, though it keeps no client from its work.
    pub warnings: Vec<String>,
    /// The nodes, in order.
    pub nodes: Vec<NodeStatus>,
    /// About how many Raft groups are moving or have yet to. Missing if this node's copy of the metadata may be behind.
    pub moves: Option<u32>,
    /// Replicas and leaders are being spread.
    pub balancing: bool,
}

/// Says how the cluster and this node are doing.
pub struct ClusterHealth {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) replication: Arc<Replication>,
    pub(crate) discovery: Arc<Discovery>,
    pub(crate) balancer: Arc<Balancer>,
    /// This node has been ready since it started.
    pub(crate) was_ready: AtomicBool,
}

impl ClusterHealth {
    /// Reports health, even without a majority.
    pub async fn status(&self) -> Status {
        if self.metadata.node.founding().is_some() {
            self.metadata.joined().await;
        }
        let Some(catalog) = self.metadata.replica.get() else {
            let node = |&id| NodeStatus {
                id,
                up: id == self.replication.node(),
                ..NodeStatus::default()
            };
            return Status {
                id: None,
                problems: vec![self.metadata.node.why_unjoined().into()],
                warnings: Vec::new(),
                moves: None,
                balancing: false,
                nodes: self.metadata.node.settings.peers.keys().map(node).collect(),
            };
        };
        let confirmed = tokio::time::timeout(CONFIRM_WAIT, self.replication.catch_up(GROUP));
        let is_current = confirmed.await.is_ok_and(|it| it.is_ok());
        let replication = &*self.replication;
        let mut reports = self.replication.health_reports();
        let state = catalog.state.read();
        reports.retain(|node, _| state.nodes.contains_key(node));
        let groups = Groups {
            replication,
            reports: &reports,
        };
        let survey = groups.survey(&state);
        let nodes = self.node_statuses(&state, &survey.leaders);
        let moves = self.balancer.moves_left(&state);

        let mut all = Vec::from_iter(nodes.iter().filter_map(|node| self.node_problem(node)));
        all.extend(nodes::reported(&reports));
        all.extend(settings::declared(&reports));
        all.extend(settings::kafka_listeners(&state, &reports));
        all.extend(nodes::cut_links(replication, &reports));
        all.extend(nodes::wrong_clocks(replication));
        let unstamped = replication.clock().why_unstamped();
        all.extend(unstamped.map(|why| Problem::new(Severity::Outage, why)));
        if !is_current && replication.leader(GROUP).is_some() {
            let text = "the metadata: its leader has not confirmed this node's copy; wait for an election, or for this node to catch up";
            all.push(Problem::new(Severity::Outage, text));
        }
        all.extend(survey.problems);
        if state.counters.is_recovering {
            let text = "`millrace cluster recover` has not finished, so transactions that lost records may still commit; if it has stopped, run it again";
            all.push(Problem::new(Severity::Outage, text));
        }
        if moves > 0 {
            let text = format!("replicas are being moved, with about {moves} to go; wait for them");
            all.push(Problem::new(Severity::Pending, text));
        }
        let (problems, warnings) = rank(all);
        let founding = self.metadata.node.founding();
        Status {
            id: founding.map(|it| it.cluster.clone()),
            problems,
            warnings,
            nodes,
            moves: is_current.then_some(moves as u32),
            balancing: state.counters.balancing,
        }
    }

    /// Where gRPC clients reach each node that is up.
    pub fn addresses(&self) -> BTreeMap<NodeId, String> {
        let catalog = self.metadata.replica.get();
        let nodes = catalog.map(|it| it.state.read().nodes.clone());
        let nodes = nodes.into_iter().flatten();
        let nodes = nodes.filter(|(id, it)| self.replication.is_up(*id) && !it.address.is_empty());
        nodes.map(|(id, node)| (id, node.address)).collect()
    }

    fn node_statuses(&self, state: &State, leaders: &BTreeMap<NodeId, u32>) -> Vec<NodeStatus> {
        let statuses = state.nodes.iter().map(|(&id, node)| {
            let up = self.replication.is_up(id);
            NodeStatus {
                id,
                address: node.address.clone(),
                version: node.version.clone(),
                up,
                leaders: leaders.get(&id).copied().unwrap_or(0),
                replicas: state.loads.get(&id).map_or(0, |load| load.replicas),
                rack: node.rack.clone(),
                full: up && self.replication.is_full(id),
                leaving: node.draining,
            }
        });
        statuses.collect()
    }

    fn node_problem(&self, node: &NodeStatus) -> Option<Problem> {
        let roster = self.discovery.roster.lock();
        let listed = roster.nodes.get(&node.id.0);
        let peer_address = listed.map_or("its address", |it| &it.peer_address);
        nodes::seen(&self.replication, node, peer_address)
    }
}
