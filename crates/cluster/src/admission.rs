//! Lets a node into a running cluster: a new one, or one that has come back with an empty folder.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_error::Error;
use millrace_record::NodeId;
use millrace_replication::{GroupError, GroupPlan, GroupRecovery, Replication};
use prost::Message;
use tonic::{Request, Response, Status};

use crate::Freshness::{Current, Local};
use crate::discovery::Discovery;
use crate::member_key::membership;
use crate::recovery::admission_of;
use crate::refill::{has_survivor, is_alone_on};
use crate::router::{Deadline, Repeat};
use crate::state::State;
use crate::wire::founding_service_server::FoundingService;
use crate::wire::{
    Admission, AwaitedReplicas, Command, IntroduceRequest, Introduction, MetadataRefusal,
    NodeRecord,
};
use crate::{Catalog, Feature, MetadataClient};

const MAX_NODES: usize = 256;
/// How many Raft groups are asked at a time whether they have a majority.
const CHECKS_AT_ONCE: usize = 256;

/// Answers the nodes that ask to join.
pub struct Admissions {
    pub metadata: Arc<MetadataClient>,
    pub replication: Arc<Replication>,
    pub discovery: Arc<Discovery>,
}

impl Admissions {
    async fn admit_node(&self, record: NodeRecord) -> Result<Admission, Status> {
        let later = |error: Error| Status::unavailable(error.to_string());
        let node = NodeId(record.id);
        let address = &record.peer_address;
        let own_address = self.metadata.node.settings.peer_address.parse();
        if own_address.is_ok_and(|it: SocketAddr| it.ip().is_unspecified()) {
            return Err(Status::failed_precondition(
                "that node has no address for peers; restart it with --peer-advertise",
            ));
        }
        let answer = self.discovery.dialer.probe(address).await;
        if answer.is_none_or(|it| (it.node, &it.incarnation) != (record.id, &record.incarnation)) {
            return Err(Status::unavailable(format!(
                "the cluster cannot reach this node at {address}; check --peer-listen and --peer-advertise"
            )));
        }
        let catalog = self.metadata.catalog(Local).await.map_err(later)?;
        self.admit_partner(catalog, &record).await?;
        self.metadata.catalog(Current).await.map_err(later)?;
        self.check_dispensable(catalog, &record).await?;
        let command = admission_of(&self.metadata, record.clone());
        match self.metadata.change(command).await.map_err(later)? {
            MetadataRefusal::None => {}
            MetadataRefusal::NotFound => {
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
        let is_guarded = !membership(&self.metadata).has_earlier_release;
        let catalog = self.metadata.catalog(Current).await.map_err(later)?;
        let state = catalog.state.read();
        let known = state.nodes.get(&node);
        let is_admitted = known.is_some_and(|it| it.incarnation == record.incarnation);
        let replica = state.metadata.replica_on(node).filter(|_| is_admitted);
        Ok(Admission {
            is_guarded,
            founding: self.metadata.node.founding().cloned(),
            roster: Some(self.discovery.adopt(state.roster())),
            replica: replica
                .ok_or_else(|| Status::unavailable("another node has just joined under this id"))?
                .0,
        })
    }

    /// Fails unless every Raft group can do without the node's earlier folder, which may only be unmounted.
    async fn check_dispensable(
        &self,
        catalog: &Catalog,
        record: &NodeRecord,
    ) -> Result<(), Status> {
        let node = NodeId(record.id);
        let held = self.check_vacancy(&catalog.state.read(), record)?;
        let checks = stream::iter(held).map(|(plan, name)| async move {
            match self.can_do_without(&plan, node).await {
                true => Ok(()),
                false => Err(Status::unavailable(format!(
                    "{name} has no majority without node {node}'s earlier data folder; start the nodes that are down, or this one with that --data-dir. If it is damaged or gone for good, run `millrace cluster recover`"
                ))),
            }
        });
        checks.buffered(CHECKS_AT_ONCE).try_collect().await
    }

    /// Waits out an election, because one failure makes the node ask about all its Raft groups again.
    async fn can_do_without(&self, plan: &GroupPlan, node: NodeId) -> bool {
        let can_be_refilled = self.metadata.supports(Feature::Level4)
            && (is_alone_on(plan, node) || has_survivor(&self.replication, plan, node));
        let confirm = |_| async {
            let is_led = self.replication.is_led(plan.id).await;
            is_led.then_some(()).ok_or(GroupError::Unavailable)
        };
        let router = &self.metadata.router;
        let confirming = router.call(plan, Repeat::Always, Deadline::Election(None), confirm);
        can_be_refilled || confirming.await.is_ok()
    }

    /// In a cluster of two the metadata has no majority without the earlier folder, but this node has every commit.
    async fn admit_partner(&self, catalog: &Catalog, record: &NodeRecord) -> Result<(), Status> {
        let plan = catalog.plan();
        let node = NodeId(record.id);
        let is_partner = plan.members.len() == 2 && plan.replica_on(node).is_some();
        let is_known = catalog.state.read().roster().lists(&record.incarnation);
        if is_partner && !is_known && self.metadata.supports(Feature::Level4) {
            self.check_dispensable(catalog, record).await?;
            let (lost, own): (Vec<_>, Vec<_>) = plan.holders().partition(|it| it.node == node);
            let kind = Some(admission_of(&self.metadata, record.clone()));
            let command = Command { kind }.encode_to_vec().into();
            // If this fails, the caller's next read finds that the metadata has no leader.
            let recovery = GroupRecovery(&self.replication);
            _ = recovery.outlive(&own, &lost, Some(command)).await;
        }
        Ok(())
    }

    /// The lost replicas of a node that nothing but its earlier folder can make up for.
    async fn awaited_from(&self, node: NodeId) -> Result<AwaitedReplicas, Status> {
        let catalog = self.metadata.catalog(Current).await;
        let catalog = catalog.map_err(|error| Status::unavailable(error.to_string()))?;
        let state = catalog.state.read();
        let plans = state.moving.iter().filter_map(|&id| state.plan(id));
        let stranded = plans.filter(|it| it.is_stranded());
        let lost = stranded.flat_map(GroupPlan::lost);
        let own = lost.filter(|it| it.member.node == node);
        Ok(AwaitedReplicas {
            replicas: own.map(|it| it.member.replica.0).collect(),
        })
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
                let named = held.map(|plan| (plan.clone(), state.name_of(plan.id)));
                Ok(named.collect())
            }
            _ => Ok(Vec::new()),
        }
    }
}

#[tonic::async_trait]
impl FoundingService for Admissions {
    async fn introduce(
        &self,
        call: Request<IntroduceRequest>,
    ) -> Result<Response<Introduction>, Status> {
        self.discovery.hear_call(call.into_inner());
        Ok(Response::new(self.discovery.introduction()))
    }

    async fn admit(&self, call: Request<NodeRecord>) -> Result<Response<Admission>, Status> {
        let admitted = self.admit_node(call.into_inner()).await;
        admitted.map(Response::new)
    }

    async fn list_awaited(
        &self,
        call: Request<NodeRecord>,
    ) -> Result<Response<AwaitedReplicas>, Status> {
        let awaited = self.awaited_from(NodeId(call.into_inner().id)).await;
        awaited.map(Response::new)
    }
}
