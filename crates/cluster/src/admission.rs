//! Lets a node into a running cluster: a new one, or one that has come back with an empty folder.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_replication::GroupId;
use tokio::task::spawn_blocking;
use tonic::{Code, Status};

use crate::machine::Metadata;
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{Admission, IntroduceRequest, NodeRecord, Refusal};
use crate::{Cluster, ClusterError, JoinError};

const MAX_NODES: usize = 256;
const PAUSE: Duration = Duration::from_millis(500);

impl Cluster {
    /// Asks the node at `address` to let this one in. The inner error says why it cannot yet.
    pub(crate) async fn apply_at(
        &self,
        address: &str,
    ) -> Result<Result<Admission, String>, JoinError> {
        let Some(mut member) = self.connect(address).await else {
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
        if self
            .ask(address, IntroduceRequest::default())
            .await
            .is_none_or(|it| (it.node, &it.incarnation) != (record.id, &record.incarnation))
        {
            return Err(Status::unavailable(format!(
                "the cluster cannot reach this node at {address}; check --peer-listen and --peer-advertise"
            )));
        }
        let metadata = self.current().await.map_err(later)?;
        let held = self.check_vacancy(&metadata.state.read(), &record)?;
        // The old folder would be shut out, and it may only be unmounted.
        for (group, name) in held {
            if !self.replication.is_led(group).await {
                return Err(Status::unavailable(format!(
                    "{name} has no majority without node {node}'s earlier data folder; start the nodes that are down, or this one with that --data-dir. If it is damaged or gone for good, run `millrace cluster recover`"
                )));
            }
        }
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
        let is_guarded = !self.membership().has_earlier_release;
        let state = self.current().await.map_err(later)?.state.read();
        let is_admitted = state
            .nodes
            .get(&node)
            .is_some_and(|it| it.incarnation == record.incarnation);
        let replica = state.metadata.replica_on(node).filter(|_| is_admitted);
        Ok(Admission {
            is_guarded,
            founding: self.founding().cloned(),
            roster: Some(self.adopt(state.roster())),
            replica: replica
                .ok_or_else(|| Status::unavailable("another node has just joined under this id"))?
                .0,
        })
    }

    /// Deletes what this node's earlier incarnation had, once every replica that replaces one of those votes.
    pub(crate) async fn discard_set_aside(&self, metadata: &Metadata) -> Infallible {
        let is_whole = || {
            let state = metadata.state.read();
            let mut moving = state.moving.iter().filter_map(|&id| state.plan(id));
            self.is_member_in(&state)
                && moving.all(|it| it.replica_on(self.replication.node()).is_none())
        };
        if self.was_member {
            while !is_whole() {
                tokio::time::sleep(PAUSE).await;
            }
            let store = self.store.clone();
            if let Ok(Err(error)) = spawn_blocking(move || store.discard_set_aside()).await {
                tracing::warn!("{error}");
            }
        }
        std::future::pending().await
    }

    /// Returns the Raft groups that would lose a replica, each with words for it.
    fn check_vacancy(
        &self,
        state: &State,
        record: &NodeRecord,
    ) -> Result<Vec<(GroupId, String)>, Status> {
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
                let name = |group| {
                    let topic = state
                        .groups
                        .get(&group)
                        .and_then(|&(topic, _)| state.topic(topic));
                    topic.map_or("the coordinator".into(), |it| {
                        format!("topic {:?}", it.name)
                    })
                };
                let held = state.plans().filter(|plan| plan.replica_on(node).is_some());
                Ok(held.map(|plan| (plan.id, name(plan.id))).collect())
            }
            _ => Ok(Vec::new()),
        }
    }
}
