//! The cluster's health, and changes to its nodes.

use millrace_proto::v1;

use super::types::{ClusterStatus, NodeStatus};
use super::{Admin, Subject};
use crate::{Error, ErrorCode};

impl Admin {
    /// The cluster's health, from the first node to answer. That node needs no majority.
    pub async fn cluster_status(&self) -> Result<ClusterStatus, Error> {
        let status = self
            .pool
            .ask(|node| async move { node.cluster_status().await });
        let status = status.await?;
        let nodes = status.nodes.into_iter().map(NodeStatus::from_node);
        Ok(ClusterStatus {
            id: status.id,
            healthy: status.healthy,
            problems: status.problems,
            warnings: status.warnings,
            nodes: nodes.collect(),
            moves: status.moves,
            balancing: status.balancing,
        })
    }

    /// Starts to spread replicas and leaders evenly. That is done when [`ClusterStatus::balancing`] is false.
    pub async fn balance(&self) -> Result<(), Error> {
        let change = self.change(Subject::Cluster, |node, _| async move {
            node.answer(node.cluster().balance(v1::BalanceRequest {}).await)
        });
        change.await.map(drop)
    }

    /// Starts to empty and remove a node, whether it is up or not. That is done when the status no longer lists it.
    pub async fn decommission(&self, id: u32) -> Result<(), Error> {
        let change = self.change(Subject::Cluster, |node, in_doubt| async move {
            let request = v1::DecommissionRequest { node: Some(id) };
            match node.answer(node.cluster().decommission(request).await) {
                Err(error) if in_doubt && error.code() == ErrorCode::InvalidRequest => {
                    let status = node.cluster_status().await?;
                    let is_gone = status.nodes.iter().all(|it| it.id != id);
                    is_gone.then_some(()).ok_or(error)
                }
                answer => answer.map(drop),
            }
        });
        change.await
    }

    /// Gives up `lost_nodes` for good, which must be the very nodes that are down. **Records that only they had are lost.**
    ///
    /// Returns how many partitions and other Raft groups it restarted from a minority. It is safe to repeat.
    pub async fn recover(&self, lost_nodes: &[u32]) -> Result<u32, Error> {
        let change = self.change(Subject::Cluster, |node, _| async move {
            let request = v1::RecoverRequest {
                lost_nodes: lost_nodes.into(),
            };
            node.answer(node.cluster().recover(request).await)
        });
        Ok(change.await?.restarted)
    }
}
