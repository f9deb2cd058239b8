//! What an operator asks of the cluster as a whole: to balance it, to remove a node, and to go on without some.

use std::collections::BTreeSet;

use millrace_record::NodeId;

use crate::recovery::{Recovered, Recovery, Resume};
use crate::wire::command::Kind;
use crate::wire::{Contact, Refusal};
use crate::{Cluster, ClusterError, absence};

impl Cluster {
    /// Has replicas and leaders spread evenly, from now until they are.
    pub async fn balance(&self) -> Result<(), ClusterError> {
        let down = {
            let state = self.current().await?.state.read();
            let mut nodes = state.nodes.keys().copied();
            nodes.find(|&node| state.takes_replicas(node) && !self.replication.is_up(node))
        };
        if let Some(node) = down {
            return Err(ClusterError::Invalid(format!(
                "node {node} is down; start it or decommission it before balancing"
            )));
        }
        self.change(Kind::Balance(true)).await.map(drop)
    }

    /// Has a node emptied and then removed, whether it is up or not.
    pub async fn decommission(&self, node: NodeId) -> Result<(), ClusterError> {
        let metadata = self.current().await?;
        let refuse = |why: String| {
            Err(ClusterError::Invalid(format!(
                "node {node} cannot be decommissioned: {why}"
            )))
        };
        {
            let state = metadata.state.read();
            let left = state.staying_nodes() - usize::from(state.takes_replicas(node));
            if !state.nodes.contains_key(&node) {
                return refuse(
                    "the cluster has no such node; see `millrace cluster status`".into(),
                );
            }
            if left == 0 {
                return refuse("it is the last; add another first".into());
            }
            for topic in state.topics.values() {
                let (name, replicas) = (&topic.name, topic.replicas);
                let mut held = topic
                    .partitions
                    .iter()
                    .filter(|plan| plan.replica_on(node).is_some())
                    .peekable();
                if held.peek().is_some() && replicas as usize > left {
                    return refuse(format!(
                        "topic {name:?} has {replicas} replicas, which would outnumber the nodes; add a node, or run `millrace topic alter {name} --replicas {left}`"
                    ));
                }
                if held.any(|plan| plan.moving.is_none() && self.missing_majority(plan).is_some()) {
                    return refuse(format!(
                        "topic {name:?} has no majority up; start its nodes, or if they are gone for good run `millrace cluster recover`"
                    ));
                }
            }
        }
        match self.change(Kind::DrainNode(node.0)).await? {
            Refusal::None => Ok(()),
            _ => refuse("the cluster's nodes have just changed; look, and try again".into()),
        }
    }

    /// Gives up the nodes that are down, which must all be in `gone`, and restarts each Raft group that is left without a
    /// majority. It is safe to repeat.
    pub async fn recover(
        &self,
        gone: &BTreeSet<NodeId>,
        resume: Resume,
    ) -> Result<Recovered, ClusterError> {
        let (metadata, _alone) = (self.metadata().await?, self.placing.lock().await);
        let roster = self.roster.lock().nodes.clone();
        let known = Vec::from_iter(roster.keys().copied().map(NodeId));
        if let Some(node) = known
            .iter()
            .find(|&node| self.replication.is_up(*node) == gone.contains(node))
        {
            let state = if gone.contains(node) { "up" } else { "down" };
            return Err(ClusterError::Invalid(format!(
                "node {node} is {state}, which the request did not reckon with; see `millrace cluster status`, and ask again"
            )));
        }
        let is_unknown = |(id, contact): (&u32, &Contact)| {
            let state = metadata.state.read();
            let recorded = state.nodes.get(&NodeId(*id)).map(|it| &it.incarnation);
            (recorded != Some(&contact.incarnation) && !gone.contains(&NodeId(*id))).then_some(*id)
        };
        if let Some(node) = roster.iter().find_map(is_unknown) {
            return Err(ClusterError::Invalid(format!(
                "this node's copy of the metadata is from before node {node} joined; name that node in --servers"
            )));
        }
        absence::confirm(self, metadata, gone).await?;
        let lost = roster
            .into_iter()
            .filter(|(id, _)| gone.contains(&NodeId(*id)));
        let recovery = Recovery {
            cluster: self,
            metadata,
            resume,
        };
        recovery.run(lost.collect()).await
    }
}
