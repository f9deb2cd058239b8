//! Lets a node into a running cluster: a new one, or one that has come back with an empty folder.

use std::net::SocketAddr;

use millrace_record::NodeId;
use millrace_replication::GroupPlan;
use tonic::{Code, Status};

use crate::founding::{ask, connect};
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{Admission, NodeRecord, Refusal};
use crate::{Cluster, ClusterError, JoinError};

const MAX_NODES: usize = 256;

impl Cluster {
    /// Asks the node at `address` to let this one in. The inner error says why it cannot yet.
    pub(crate) async fn apply_at(
        &self,
        address: &str,
    ) -> Result<Result<Admission, String>, JoinError> {
        let Some(mut member) = connect(address).await else {
            return Ok(Err(format!(
                "nothing answers at {address}; start that node, or name another"
            )));
        };
        let refused = |why| {
            Err(JoinError::Refused {
                address: address.into(),
                why,
            })
        };
        match member.admit(self.own_record()).await {
            Ok(admission) => Ok(Ok(admission.into_inner())),
            Err(status) => match status.code() {
                Code::FailedPrecondition => refused(status.message().into()),
                Code::Unimplemented => {
                    refused("that is not a peer address; give a node's --peer-listen".into())
                }
                _ => Ok(Err(status.message().into())),
            },
        }
    }

    pub(crate) async fn admit(&self, record: NodeRecord) -> Result<Admission, Status> {
        let later = |error: ClusterError| Status::unavailable(error.to_string());
        let (node, address) = (NodeId(record.id), &record.peer_address);
        if self
            .settings
            .peer_address
            .parse()
            .is_ok_and(|it: SocketAddr| it.ip().is_unspecified())
        {
            return Err(Status::failed_precondition(
                "that node has no address for peers; restart it with --peer-advertise",
            ));
        }
        if ask(address)
            .await
            .is_none_or(|it| (it.node, &it.incarnation) != (record.id, &record.incarnation))
        {
            return Err(Status::unavailable(format!(
                "the cluster cannot reach this node at {address}; check --peer-listen and --peer-advertise"
            )));
        }
        let metadata = self.current().await.map_err(later)?;
        self.check_vacancy(&metadata.state.read(), &record)?;
        match self
            .change(Kind::AdmitNode(record.clone()))
            .await
            .map_err(later)?
        {
            Refusal::None => {}
            Refusal::NotFound => {
                return Err(Status::failed_precondition(
                    "this release is too old for the cluster; upgrade it",
                ));
            }
            _ => {
                return Err(Status::unavailable(format!(
                    "node {node} is being decommissioned; wait for that to end, or use another --node-id"
                )));
            }
        }
        let state = self.current().await.map_err(later)?.state.read();
        let is_admitted = state
            .nodes
            .get(&node)
            .is_some_and(|it| it.incarnation == record.incarnation);
        let replica = state.metadata.replica_on(node).filter(|_| is_admitted);
        Ok(Admission {
            founding: self.founding().cloned(),
            roster: Some(self.adopt(state.roster())),
            replica: replica
                .ok_or_else(|| Status::unavailable("another node has just joined under this id"))?
                .0,
        })
    }

    fn check_vacancy(&self, state: &State, record: &NodeRecord) -> Result<(), Status> {
        let node = NodeId(record.id);
        match state.nodes.get(&node) {
            None if state.nodes.len() >= MAX_NODES => Err(Status::failed_precondition(format!(
                "the cluster has {MAX_NODES} nodes; decommission one first"
            ))),
            Some(known) if known.incarnation != record.incarnation => {
                if self.replication.is_up(node) {
                    return Err(Status::unavailable(format!(
                        "node {node} is running with another data folder; stop it, or use another --node-id"
                    )));
                }
                // The old folder would be shut out, and it may only be unmounted.
                let is_only_copy = |plan: &GroupPlan| match plan.holders().count() {
                    1 => plan.replica_on(node).is_some(),
                    2 => plan.moving.is_some() && plan.replica_on(node).is_some(),
                    _ => false,
                };
                let alone = state
                    .topics
                    .values()
                    .find(|it| it.partitions.iter().any(is_only_copy));
                alone.map_or(Ok(()), |topic| Err(Status::failed_precondition(format!(
                    "node {node}'s earlier data folder may have the only copy of part of topic {:?}; start it with that --data-dir, or if that is gone for good, delete the topic or run `millrace cluster recover`",
                    topic.name
                ))))
            }
            _ => Ok(()),
        }
    }
}
