//! Lets a node into a running cluster: a new one, or one that has come back with an empty folder.

use std::net::SocketAddr;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_replication::GroupPlan;
use millrace_store::ReplicaId;
use prost::Message;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::machine::Metadata;
use crate::refill::{has_survivor, is_alone_on};
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{
    Admission, AwaitedReplicas, Command, Contact, IntroduceRequest, NodeRecord, Refusal,
    ReplaceNode,
};
use crate::{Cluster, ClusterError, Feature, JoinError};

const MAX_NODES: usize = 256;
/// Enough for a peer to wait out an election.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

impl Cluster {
    /// Asks the node at `address` to let this one in. The inner error says why it cannot yet.
    pub(crate) async fn apply_at(
        &self,
        address: &str,
    ) -> Result<Result<Admission, String>, JoinError> {
        let Some(mut member) = self.connect(address).await else {
            return Ok(Err(format!(
                "nothing answers at {address}; give --join the peer address of a member that is running"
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
        let metadata = self.metadata().await.map_err(later)?;
        self.admit_partner(metadata, &record).await?;
        self.current().await.map_err(later)?;
        self.check_dispensable(metadata, &record).await?;
        match self
            .change(self.admission_of(record.clone()))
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

    /// The command that lets a node in.
    pub(crate) fn admission_of(&self, record: NodeRecord) -> Kind {
        match self.supports(Feature::Level4) {
            true => Kind::ReplaceNode(ReplaceNode {
                seen: self.replication.last_seen(NodeId(record.id)).to_vec(),
                node: Some(record),
            }),
            false => Kind::AdmitNode(record),
        }
    }

    /// Fails unless every Raft group can do without the node's earlier folder, which may only be unmounted.
    async fn check_dispensable(
        &self,
        metadata: &Metadata,
        record: &NodeRecord,
    ) -> Result<(), Status> {
        let (node, held) = (
            NodeId(record.id),
            self.check_vacancy(&metadata.state.read(), record)?,
        );
        for (plan, name) in held {
            let can_be_refilled = self.supports(Feature::Level4)
                && (is_alone_on(&plan, node) || has_survivor(&self.replication, &plan, node));
            if !can_be_refilled && !self.replication.is_led(plan.id).await {
                return Err(Status::unavailable(format!(
                    "{name} has no majority without node {node}'s earlier data folder; start the nodes that are down, or this one with that --data-dir. If it is damaged or gone for good, run `millrace cluster recover`"
                )));
            }
        }
        Ok(())
    }

    /// In a cluster of two the metadata has no majority without the earlier folder, but this node has every commit.
    async fn admit_partner(&self, metadata: &Metadata, record: &NodeRecord) -> Result<(), Status> {
        let (plan, node) = (metadata.plan(), NodeId(record.id));
        let is_partner = plan.members.len() == 2 && plan.replica_on(node).is_some();
        let is_known = metadata.state.read().roster().lists(&record.incarnation);
        if is_partner && !is_known && self.supports(Feature::Level4) {
            self.check_dispensable(metadata, record).await?;
            let (lost, own): (Vec<_>, Vec<_>) = plan.holders().partition(|it| it.node == node);
            let kind = Some(self.admission_of(record.clone()));
            let command = Command { kind }.encode_to_vec().into();
            // If it fails, the metadata is found to have no leader.
            _ = self.replication.outlive(&own, &lost, Some(command)).await;
        }
        Ok(())
    }

    /// The lost replicas of a node that nothing but its earlier folder can make up for.
    pub(crate) async fn awaited_from(&self, node: NodeId) -> Result<AwaitedReplicas, Status> {
        let metadata = self.current().await;
        let metadata = metadata.map_err(|error| Status::unavailable(error.to_string()))?;
        let state = metadata.state.read();
        let plans = state.moving.iter().filter_map(|&id| state.plan(id));
        let lost = plans
            .filter(|it| it.is_stranded())
            .flat_map(GroupPlan::lost);
        let own = lost.filter(|it| it.member.node == node);
        Ok(AwaitedReplicas {
            replicas: own.map(|it| it.member.replica.0).collect(),
        })
    }

    /// Has a folder that another has replaced set aside, if the cluster waits for any of its replicas. The node then
    /// starts again, and salvages those. Otherwise this resolves.
    pub(crate) async fn offer_last_copies(&self) {
        let answer = async |contact: &Contact| {
            let mut peer = self.connect(&contact.peer_address).await?;
            let call = timeout(LISTING_TIMEOUT, peer.list_awaited(self.own_record()));
            Some(call.await.ok()?.ok()?.into_inner().replicas)
        };
        let mut others = self.roster.lock().nodes.clone();
        others.remove(&self.replication.node().0);
        for contact in others.values() {
            let mut awaited = answer(contact).await.into_iter().flatten();
            if awaited.any(|id| self.store.log(ReplicaId(id)).last.is_some()) {
                self.store.supersede();
                return std::future::pending().await;
            }
        }
    }

    /// Returns the Raft groups that would lose a replica, each with words for it.
    fn check_vacancy(
        &self,
        state: &State,
        record: &NodeRecord,
    ) -> Result<Vec<(GroupPlan, String)>, Status> {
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
                let held = state.plans().filter(|plan| plan.replica_on(node).is_some());
                Ok(held
                    .map(|plan| (plan.clone(), state.name_of(plan.id)))
                    .collect())
            }
            _ => Ok(Vec::new()),
        }
    }
}
