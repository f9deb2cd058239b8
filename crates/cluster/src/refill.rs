//! Makes up for lost replicas where a Raft group's leader cannot, and without an operator.
//!
//! | What is lost                | What happens                                                                 |
//! | --------------------------- | ---------------------------------------------------------------------------- |
//! | Entries of one replica      | That replica is replaced, once the others are known to do without it         |
//! | One replica of two          | The other has every commit, so it goes on alone and refills the new one      |
//! | The only replica            | It is salvaged from a folder that has been set aside, or else it is waited for |

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millrace_pacing::next_tick;
use millrace_record::NodeId;
use millrace_replication::{GroupId, GroupPlan, GroupRecovery, Replication};
use millrace_store::ReplicaId;

use crate::Freshness::Current;
use crate::recovery::{CONCURRENT_REVIVALS, Resume};
use crate::set_aside::OldFolders;
use crate::state::GROUP;
use crate::wire::ReplaceReplica;
use crate::wire::command::Kind;
use crate::{Catalog, Feature, MetadataClient};

const TICK: Duration = Duration::from_millis(200);

/// Whether a Raft group is changing no replica but the one on `node`.
fn is_settled_apart_from(plan: &GroupPlan, node: NodeId) -> bool {
    plan.moving.as_ref().is_none_or(|moving| {
        let is_on_node = moving.lost.iter().all(|it| it.member.node == node);
        moving.leaving.is_empty() && !moving.lost.is_empty() && is_on_node
    })
}

/// Whether `node` has a Raft group's only replica.
pub fn is_alone_on(plan: &GroupPlan, node: NodeId) -> bool {
    plan.members.len() == 1 && is_settled_apart_from(plan, node)
}

/// Whether a Raft group has one other replica than that on `node`, and that is up. No commit can have missed it.
pub fn has_survivor(replication: &Replication, plan: &GroupPlan, node: NodeId) -> bool {
    let mut others = plan.members.iter().filter(|it| it.node != node);
    plan.members.len() == 2
        && is_settled_apart_from(plan, node)
        && others.all(|it| replication.is_up(it.node))
}

/// One node's part in making up for lost replicas.
pub struct Refill {
    metadata: Arc<MetadataClient>,
    resume: Resume,
}

impl Refill {
    /// `resume` is for partitions whose salvaged copy may lack records.
    pub fn new(metadata: Arc<MetadataClient>, resume: Resume) -> Self {
        Self { metadata, resume }
    }

    /// Runs for as long as the node does.
    pub async fn run(&self) -> Infallible {
        let catalog = self.metadata.joined().await;
        let set_aside = OldFolders {
            metadata: &self.metadata,
            catalog,
            resume: self.resume,
        };
        let watching = async {
            loop {
                next_tick(TICK).await;
                for (group, replica) in GroupRecovery(&self.metadata.replication).regressions() {
                    self.replace(catalog, group, replica).await;
                }
                self.outlive_lost_replicas(catalog).await;
            }
        };
        tokio::join!(set_aside.settle(), watching).1
    }

    /// Replaces a replica that has lost entries, unless its Raft group may yet need what is left of it.
    async fn replace(&self, catalog: &Catalog, group: GroupId, replica: ReplicaId) {
        let metadata = &self.metadata;
        let replication = &self.metadata.replication;
        let plan = catalog.state.read().plan(group).cloned();
        let node = replication.node();
        let Some(plan) = plan.filter(|plan| plan.replica_on(node) == Some(replica)) else {
            // This node's copy of the metadata may have yet to come to the replica.
            if group != GROUP && metadata.catalog(Current).await.is_ok() {
                let state = catalog.state.read();
                if state.plan(group).and_then(|it| it.replica_on(node)) != Some(replica) {
                    GroupRecovery(replication).forget_regression(replica);
                }
            }
            return;
        };
        if !has_survivor(replication, &plan, node) && !replication.is_led(group).await {
            return;
        }
        // A node is a member through its replica of the metadata, so the two are replaced together.
        if group == GROUP || !metadata.supports(Feature::Level4) {
            return metadata.node.store.set_aside().disown();
        }
        let replace = ReplaceReplica {
            group: group.0,
            replica: replica.0,
        };
        // The command is proposed again until the plan has changed.
        _ = metadata.propose(Kind::ReplaceReplica(replace)).await;
    }

    /// Restarts each Raft group in which this node's replica has every commit, and too few voters are left to elect it.
    async fn outlive_lost_replicas(&self, catalog: &Catalog) {
        let replication = &self.metadata.replication;
        let is_stuck = |plan: &&GroupPlan| {
            !plan.lost().is_empty()
                && !plan.is_stranded()
                && plan.replica_on(replication.node()).is_some()
                && replication.leader(plan.id).is_none()
                && plan.holders().all(|it| replication.is_up(it.node))
        };
        let attempts = {
            let state = catalog.state.read();
            let plans = state.moving.iter().filter_map(|&id| state.plan(id));
            Vec::from_iter(plans.filter(is_stuck).map(|plan| {
                let members = Vec::from_iter(plan.holders());
                let lost = Vec::from_iter(plan.lost().iter().map(|it| it.member));
                let recovery = GroupRecovery(replication);
                async move { _ = recovery.outlive(&members, &lost, None).await }
            }))
        };
        let attempts = stream::iter(attempts).buffer_unordered(CONCURRENT_REVIVALS);
        attempts.collect().await
    }
}
