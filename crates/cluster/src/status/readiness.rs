//! Whether this node has caught up, and counts of how its partitions stand.

use std::sync::atomic::Ordering::Relaxed;

use millrace_replication::GroupPlan;

use super::ClusterHealth;
use crate::state::GROUP;

/// Counts, as this node sees things.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    /// The nodes that are up, this one included.
    pub nodes_up: u32,
    /// The nodes that are down.
    pub nodes_down: u32,
    /// The partitions that have a replica on this node.
    pub replicas: u32,
    /// The partitions that this node leads.
    pub led: u32,
    /// The replicas of the partitions led here that do not keep up.
    pub out_of_sync: u32,
    /// The partitions of the whole cluster that have no leader.
    pub unled: u32,
    /// The coordinator's shards that have no leader, and whose consumer groups cannot commit.
    pub unled_shards: u32,
}

impl ClusterHealth {
    /// Says why, unless this node has the latest metadata and each of its replicas is in sync.
    pub async fn readiness(&self) -> Result<(), String> {
        let replication = &self.replication;
        let node = self.replication.node();
        let catalog = self.metadata.replica.get();
        let catalog = catalog.ok_or(self.metadata.node.why_unjoined())?;
        if replication.peers().is_retiring(node) {
            return Err("this node is stopping".into());
        }
        if !replication.is_up(node) {
            return Err("this node is waiting for its disk".into());
        }
        self.metadata.check_writes().map_err(|it| it.message)?;
        if replication.catch_up(GROUP).await.is_err() {
            let why = self.metadata.router.why_unled(&catalog.plan());
            return Err(format!("this node's metadata may be behind: {why}"));
        }
        if let Some(why) = replication.clock().why_unstamped() {
            return Err(why);
        }
        // Elections and moves touch many nodes at once, and would leave none ready. So they count only after a start.
        let is_starting = !self.was_ready.load(Relaxed);
        let is_behind =
            |plan: &&GroupPlan| match (replication.leader(plan.id), plan.moving.is_some()) {
                _ if plan.members.iter().all(|it| it.node != node) => false,
                (Some(leader), is_moving) => {
                    !leader.in_sync.contains(&node) && (is_starting || !is_moving)
                }
                // Without a majority there is nothing to catch up with, and the node should go on serving the rest.
                (None, is_moving) => {
                    is_starting && !is_moving && self.replication.has_majority(plan)
                }
            };
        let state = catalog.state.read();
        let partitions = state.topics.values().flat_map(|topic| &topic.partitions);
        let mut plans = partitions.chain(&state.shards);
        match plans.clone().filter(is_behind).count() {
            0 => {
                // A replica that is being filled cannot be judged while it has no leader.
                let is_unknown = |plan: &GroupPlan| {
                    plan.moving.is_some()
                        && plan.replica_on(node).is_some()
                        && replication.leader(plan.id).is_none()
                };
                if is_starting && !plans.any(is_unknown) {
                    self.was_ready.store(true, Relaxed);
                }
                Ok(())
            }
            count => Err(format!(
                "{count} of this node's replicas have yet to catch up"
            )),
        }
    }

    /// Counts the nodes and the partitions.
    pub fn census(&self) -> Census {
        let mut census = Census::default();
        let node = self.replication.node();
        let Some(state) = self.metadata.replica.get().map(|it| it.state.read()) else {
            return census;
        };
        let up = state.nodes.keys().filter(|&&it| self.replication.is_up(it));
        census.nodes_up = up.count() as u32;
        let shards = state.shards.iter();
        let unled_shards = shards.filter(|plan| self.replication.leader(plan.id).is_none());
        census.unled_shards = unled_shards.count() as u32;
        census.nodes_down = state.nodes.len() as u32 - census.nodes_up;
        for plan in state.topics.values().flat_map(|topic| &topic.partitions) {
            census.replicas += u32::from(plan.replica_on(node).is_some());
            match self.replication.leader(plan.id) {
                Some(leader) if leader.member.node == node => {
                    census.led += 1;
                    let members = plan.members.iter();
                    let behind = members.filter(|it| !leader.in_sync.contains(&it.node));
                    census.out_of_sync += behind.count() as u32;
                }
                Some(_) => {}
                None => census.unled += 1,
            }
        }
        census
    }
}
