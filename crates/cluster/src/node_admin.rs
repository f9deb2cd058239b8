//! What an operator asks of the cluster as a whole: to balance it, to remove a node, and to go on without some.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_error::Error;
use millrace_record::NodeId;
use millrace_replication::{GroupPlan, Replication};

use crate::Freshness::{Current, Local};
use crate::discovery::Discovery;
use crate::recovery::{Recovered, Recovery, Resume, set_recovering};
use crate::wire::command::Kind;
use crate::wire::{Contact, MetadataRefusal};
use crate::{MetadataClient, Placer, absence};

/// Carries out an operator's commands about nodes.
pub struct NodeAdmin {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) replication: Arc<Replication>,
    pub(crate) discovery: Arc<Discovery>,
    pub(crate) placer: Arc<Placer>,
}

impl NodeAdmin {
    /// Has replicas and leaders spread evenly, from now until they are.
    pub async fn balance(&self) -> Result<(), Error> {
        let down = {
            let state = self.metadata.catalog(Current).await?.state.read();
            let mut nodes = state.nodes.keys().copied();
            nodes.find(|&node| state.takes_replicas(node) && !self.replication.is_up(node))
        };
        if let Some(node) = down {
            return Err(Error::invalid(format!(
                "node {node} is down; start it or decommission it before balancing"
            )));
        }
        self.metadata.change(Kind::Balance(true)).await.map(drop)
    }

    /// Has a node emptied and then removed, whether it is up or not.
    pub async fn decommission(&self, node: NodeId) -> Result<(), Error> {
        let catalog = self.metadata.catalog(Current).await?;
        let refuse = |why: String| {
            Err(Error::invalid(format!(
                "node {node} cannot be decommissioned: {why}"
            )))
        };
        {
            let state = catalog.state.read();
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
                let name = &topic.name;
                let replicas = topic.replicas;
                let is_held = |plan: &&GroupPlan| plan.replica_on(node).is_some();
                let mut held = topic.partitions.iter().filter(is_held).peekable();
                if held.peek().is_some() && replicas as usize > left {
                    return refuse(format!(
                        "topic {name:?} has {replicas} replicas, which would outnumber the nodes; add a node, or run `millrace topic alter {name} --replicas {left}`"
                    ));
                }
                if held.any(|plan| plan.moving.is_none() && !self.replication.has_majority(plan)) {
                    return refuse(format!(
                        "topic {name:?} has no majority up; start its nodes, or if they are gone for good run `millrace cluster recover`"
                    ));
                }
            }
        }
        match self.metadata.change(Kind::DrainNode(node.0)).await? {
            MetadataRefusal::None => Ok(()),
            _ => refuse("the cluster's nodes have just changed; look, and try again".into()),
        }
    }

    /// Gives up the nodes that are down, which must all be in `gone`, and restarts each Raft group that is left without
    /// a majority. The call is idempotent.
    pub async fn recover(
        &self,
        gone: &BTreeSet<NodeId>,
        resume: Resume,
    ) -> Result<Recovered, Error> {
        let catalog = self.metadata.catalog(Local).await?;
        let _alone = self.placer.placing.write().await;
        let roster = self.discovery.roster.lock().nodes.clone();
        let known = Vec::from_iter(roster.keys().copied().map(NodeId));
        let is_misjudged = |node: &&NodeId| self.replication.is_up(**node) == gone.contains(*node);
        if let Some(node) = known.iter().find(is_misjudged) {
            let state = if gone.contains(node) { "up" } else { "down" };
            return Err(Error::invalid(format!(
                "node {node} is {state}, which the request did not reckon with; see `millrace cluster status`, and ask again"
            )));
        }
        let is_unknown = |(id, contact): (&u32, &Contact)| {
            let state = catalog.state.read();
            let recorded = state.nodes.get(&NodeId(*id)).map(|it| &it.incarnation);
            (recorded != Some(&contact.incarnation) && !gone.contains(&NodeId(*id))).then_some(*id)
        };
        if let Some(node) = roster.iter().find_map(is_unknown) {
            return Err(Error::invalid(format!(
                "this node's copy of the metadata is from before node {node} joined; name that node in --servers"
            )));
        }
        absence::confirm(&self.discovery, catalog, gone).await?;
        let mut lost = roster;
        lost.retain(|id, _| gone.contains(&NodeId(*id)));
        let recovery = Recovery {
            metadata: &self.metadata,
            dialer: &self.discovery.dialer,
            catalog,
            resume,
        };
        recovery.run(lost).await
    }

    /// Records that a repeat of `cluster recover` has nothing to make up for.
    pub async fn finish_recovery(&self) -> Result<(), Error> {
        set_recovering(&self.metadata, false).await
    }

    /// Whether `cluster recover` has ever given up a node.
    pub async fn has_been_recovered(&self) -> Result<bool, Error> {
        let state = self.metadata.catalog(Current).await?.state.read();
        Ok(state.roster().recoveries() > 0)
    }
}
