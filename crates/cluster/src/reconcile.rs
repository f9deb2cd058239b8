//! Makes this node's replicas and its record match the metadata. Every step can be repeated after a crash.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use millrace_replication::{GroupId, GroupPlan};
use millrace_store::ReplicaId;
use tokio::sync::{Mutex, Notify};

use crate::machine::Metadata;
use crate::state::LEVEL;
use crate::wire::command::Kind;
use crate::wire::{ConfirmRemoved, NodeRecord};
use crate::{Cluster, JoinError, OpenReplica, Replicated};

/// The pause after a step that needed the metadata's leader and did not get it.
const PAUSE: Duration = Duration::from_millis(200);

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
            // Ids only rise, so everything below this one has been seen.
            let mut next = GroupId(0);
            loop {
                let plan = metadata
                    .state
                    .read()
                    .groups
                    .range(next..)
                    .next()
                    .map(|(_, plan)| plan.clone());
                match plan {
                    Some(plan) => {
                        next = GroupId(plan.id.0 + 1);
                        let _alone = turn.lock().await;
                        if metadata.state.read().groups.contains_key(&plan.id) {
                            self.open_own(Replicated::Partition, plan, &open_replica)
                                .await;
                        }
                    }
                    None => {
                        removals.notify_one();
                        metadata.changed.notified().await;
                    }
                }
            }
        };
        let removing = async {
            while !self.register().await {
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

    pub(crate) async fn open_own(
        &self,
        kind: Replicated,
        plan: GroupPlan,
        open_replica: &OpenReplica,
    ) {
        let Some(own) = plan
            .members
            .iter()
            .find(|member| member.node == self.replication.node())
            .map(|member| member.replica)
        else {
            return;
        };
        let opened = async {
            self.replication
                .open(plan, own, open_replica(kind, own).await?)
                .await
        };
        if let Err(error) = opened.await {
            tracing::error!("replica {own} cannot be opened, and stays out of sync: {error}");
        }
    }

    /// Returns whether the metadata has this node's address and release.
    async fn register(&self) -> bool {
        let identity = self.store.identity();
        let own = NodeRecord {
            id: identity.node.0,
            incarnation: identity.incarnation.to_string(),
            address: self.settings.address.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            max_level: LEVEL,
            kafka_addresses: self.settings.kafka_addresses.clone(),
        };
        let Ok(metadata) = self.current().await else {
            return false;
        };
        let known = metadata.state.read().nodes.get(&identity.node) == Some(&own);
        known || self.propose(Kind::RegisterNode(own)).await.is_ok()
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
