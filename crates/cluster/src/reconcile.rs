//! Makes this node's replicas and its record match the metadata. Every step can be repeated after a crash.

use std::collections::{BTreeSet, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use millrace_replication::GroupPlan;
use millrace_store::ReplicaId;
use tokio::sync::{Mutex, Notify};

use crate::machine::Metadata;
use crate::state::{LEVEL, State};
use crate::wire::command::Kind;
use crate::wire::{ConfirmRemoved, NodeRecord};
use crate::{Cluster, JoinError, OpenReplica, Replicated};

/// The pause after a step that needed the metadata's leader and did not get it.
const PAUSE: Duration = Duration::from_millis(200);

type Unopened = Vec<(Replicated, ReplicaId, GroupPlan)>;

impl Cluster {
    pub(crate) async fn reconcile(
        &self,
        metadata: &Metadata,
        open_replica: OpenReplica,
    ) -> Result<Infallible, JoinError> {
        let removals = Notify::new();
        // Keeps a replica from being removed while it is being opened.
        let turn = Mutex::new(());
        let opening = async {
            let mut opened = HashSet::new();
            loop {
                let unopened = self.own_plans(&metadata.state.read(), &mut opened);
                for (kind, own, plan) in unopened {
                    let _alone = turn.lock().await;
                    if metadata
                        .state
                        .read()
                        .plan(plan.id)
                        .is_some_and(|it| it.replica_on(self.replication.node()) == Some(own))
                    {
                        opened.insert(own);
                        let opening = async {
                            self.replication
                                .open(plan, own, open_replica(kind, own).await?)
                                .await
                        };
                        if let Err(error) = opening.await {
                            tracing::error!(
                                "replica {own} cannot be opened, and stays out of sync: {error}"
                            );
                        }
                    }
                }
                removals.notify_one();
                metadata.changed.notified().await;
            }
        };
        let removing = async {
            while !self.register(metadata).await {
                tokio::time::sleep(PAUSE).await;
            }
            loop {
                removals.notified().await;
                while !self.remove_doomed(metadata, &turn, &open_replica).await? {
                    tokio::time::sleep(PAUSE).await;
                }
            }
        };
        tokio::select! {
            never = opening => never,
            failure = removing => failure,
        }
    }

    /// Tells the replicas in `opened` of their plans, and returns those that are not among them, the shards first.
    fn own_plans(&self, state: &State, opened: &mut HashSet<ReplicaId>) -> Unopened {
        if !self.is_member_in(state) {
            return Default::default();
        }
        let own = |plan| Some((GroupPlan::replica_on(plan, self.replication.node())?, plan));
        let (earlier, mut unopened) = (std::mem::take(opened), Unopened::new());
        own(&state.metadata).inspect(|&(own, plan)| self.replication.replan(own, plan));
        for (own, plan) in state.plans().filter_map(own) {
            if earlier.contains(&own) {
                opened.insert(own);
                self.replication.replan(own, plan);
            } else {
                let kind = match state.groups.contains_key(&plan.id) {
                    true => Replicated::Partition,
                    false => Replicated::Shard,
                };
                unopened.push((kind, own, plan.clone()));
            }
        }
        unopened
    }

    /// A copy that is catching up may still list the replicas of this node's earlier folder, which it must never pose as.
    pub(crate) fn is_member_in(&self, state: &State) -> bool {
        let identity = self.store.identity();
        state
            .nodes
            .get(&identity.node)
            .is_some_and(|it| it.incarnation == identity.incarnation.to_string())
    }

    pub(crate) fn own_record(&self) -> NodeRecord {
        let identity = self.store.identity();
        NodeRecord {
            id: identity.node.0,
            incarnation: identity.incarnation.to_string(),
            address: self.settings.address.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            max_level: LEVEL,
            kafka_addresses: self.settings.kafka_addresses.clone(),
            peer_address: self.settings.peer_address.clone(),
            rack: self.settings.rack.clone(),
            draining: false,
        }
    }

    /// Returns whether the metadata has this node's addresses and release.
    async fn register(&self, metadata: &Metadata) -> bool {
        let own = self.own_record();
        let is_known = || {
            let state = metadata.state.read();
            let known = state.nodes.get(&self.replication.node());
            known.is_some_and(|it| {
                *it == NodeRecord {
                    draining: it.draining,
                    ..own.clone()
                }
            })
        };
        // A node whose peer address has changed cannot be brought up to date until it has said so.
        if !is_known() && self.propose(Kind::RegisterNode(own.clone())).await.is_err() {
            return false;
        }
        self.current().await.is_ok() && is_known()
    }

    /// Returns whether it is done.
    async fn remove_doomed(
        &self,
        metadata: &Metadata,
        turn: &Mutex<()>,
        open_replica: &OpenReplica,
    ) -> Result<bool, JoinError> {
        let doomed: BTreeSet<ReplicaId> = {
            let state = metadata.state.read();
            state
                .doomed
                .iter()
                .filter(|(_, node)| **node == self.replication.node())
                .map(|(replica, _)| *replica)
                .collect()
        };
        if doomed.is_empty() {
            return Ok(true);
        }
        // After this the deletion is in the store, so no checkpoint has a topic whose replicas have forgotten it.
        if self.current().await.is_err() {
            return Ok(false);
        }
        for &replica in &doomed {
            let _alone = turn.lock().await;
            let stand_in = open_replica(Replicated::Partition, replica).await;
            let stand_in = stand_in.map_err(|error| JoinError::Metadata(error.to_string()))?;
            self.replication.remove(replica, stand_in).await?;
        }
        self.store.checkpoint().await?;
        let replicas = doomed.iter().map(|replica| replica.0).collect();
        Ok(self
            .propose(Kind::ConfirmRemoved(ConfirmRemoved { replicas }))
            .await
            .is_ok()
            && self.current().await.is_ok())
    }
}
