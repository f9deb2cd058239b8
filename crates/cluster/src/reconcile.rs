//! Makes this node's replicas and its record match the metadata. Every step can be repeated after a crash.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use millrace_record::TopicId;
use millrace_replication::{GroupPlan, Replication, StateMachine};
use millrace_store::ReplicaId;
use tokio::sync::{Notify, RwLock};

use crate::Freshness::Current;
use crate::wire::command::Kind;
use crate::wire::{ConfirmRemoved, NodeRecord};
use crate::{Catalog, JoinError, MetadataClient};

/// The pause after a step that needed the metadata's leader and did not get it.
const PAUSE: Duration = Duration::from_millis(200);
/// How many replicas are opened at once.
const CONCURRENT_OPENINGS: usize = 32;

/// What a Raft group replicates, besides the metadata.
#[derive(Clone, Copy, Debug)]
pub enum Replicated {
    /// A partition of a topic.
    Partition,
    /// A shard of the coordinator.
    Shard,
}

/// Makes the state machine of a replica on this node.
pub type OpenReplica = Box<
    dyn Fn(Replicated, ReplicaId) -> BoxFuture<'static, io::Result<Arc<dyn StateMachine>>>
        + Send
        + Sync,
>;

/// A topic, or `None` for the coordinator's shards.
type Owner = Option<TopicId>;
type Opened = HashMap<Owner, HashSet<ReplicaId>>;
type Unopened = (Owner, ReplicaId, GroupPlan);

/// Opens and removes this node's replicas.
pub struct Reconciler<'a> {
    pub metadata: &'a MetadataClient,
    pub replication: &'a Replication,
}

impl Reconciler<'_> {
    pub async fn reconcile(
        &self,
        catalog: &Catalog,
        open_replica: OpenReplica,
    ) -> Result<Infallible, JoinError> {
        let removals = Notify::new();
        // Keeps a replica from being removed while it is being opened.
        let turn = RwLock::new(());
        let opening = async {
            let mut opened = Opened::new();
            loop {
                let unopened = self.own_plans(catalog, &mut opened);
                let (turn, open_replica) = (&turn, &open_replica);
                let openings = stream::iter(unopened).map(|unopened| async move {
                    let _opening = turn.read().await;
                    self.open(catalog, open_replica, unopened).await
                });
                let openings = openings.buffer_unordered(CONCURRENT_OPENINGS);
                for (owner, own) in openings.collect::<Vec<_>>().await.into_iter().flatten() {
                    opened.entry(owner).or_default().insert(own);
                }
                self.replication.replicas().note_all_opened();
                removals.notify_one();
                catalog.changed.notified().await;
            }
        };
        let removing = async {
            while !self.register(catalog).await {
                tokio::time::sleep(PAUSE).await;
            }
            loop {
                removals.notified().await;
                while !self.remove_doomed(catalog, &turn, &open_replica).await? {
                    tokio::time::sleep(PAUSE).await;
                }
            }
        };
        tokio::select! {
            never = opening => never,
            failure = removing => failure,
        }
    }

    /// Returns the replica, unless the catalog has moved on from it.
    async fn open(
        &self,
        catalog: &Catalog,
        open_replica: &OpenReplica,
        (owner, own, plan): Unopened,
    ) -> Option<(Owner, ReplicaId)> {
        self.own_replica(catalog, &plan).filter(|it| *it == own)?;
        let opening = async {
            let kind = owner.map_or(Replicated::Shard, |_| Replicated::Partition);
            let machine = open_replica(kind, own).await?;
            self.replication.replicas().open(plan, own, machine).await
        };
        if let Err(error) = opening.await {
            tracing::error!("replica {own} cannot be opened, and stays out of sync: {error}");
        }
        Some((owner, own))
    }

    /// This node's replica of a Raft group by the catalog's present plan, which may be later than `plan`.
    fn own_replica(&self, catalog: &Catalog, plan: &GroupPlan) -> Option<ReplicaId> {
        let state = catalog.state.read();
        state.plan(plan.id)?.replica_on(self.replication.node())
    }

    /// Tells the replicas in `opened` of plans that may have changed, and returns those that are not among them, the
    /// shards first.
    fn own_plans(&self, catalog: &Catalog, opened: &mut Opened) -> Vec<Unopened> {
        let changed = catalog.changed_topics.lock().replace(HashSet::new());
        let state = catalog.state.read();
        if !self.metadata.node.is_member_in(&state) {
            *catalog.changed_topics.lock() = None;
            return Vec::new();
        }
        let topics = changed.unwrap_or_else(|| {
            let present = state.topics.values().map(|topic| topic.id);
            present.chain(opened.keys().flatten().copied()).collect()
        });
        let own = |plan| Some((GroupPlan::replica_on(plan, self.replication.node())?, plan));
        own(&state.metadata).inspect(|&(own, plan)| self.replication.replicas().replan(own, plan));
        let mut unopened = Vec::new();
        for owner in [None].into_iter().chain(topics.into_iter().map(Some)) {
            let earlier = opened.remove(&owner).unwrap_or_default();
            let shards = state.shards.iter().filter(|_| owner.is_none());
            let topic = owner.and_then(|id| state.topic(id));
            let plans = shards.chain(topic.into_iter().flat_map(|it| it.plans()));
            for (own, plan) in plans.filter_map(own) {
                if earlier.contains(&own) {
                    opened.entry(owner).or_default().insert(own);
                    self.replication.replicas().replan(own, plan);
                } else {
                    unopened.push((owner, own, plan.clone()));
                }
            }
        }
        // Every node opens in the same order, so that a Raft group's replicas come up together.
        unopened.sort_by_key(|(_, _, plan)| plan.id);
        unopened
    }

    /// Returns whether the metadata has this node's addresses and release.
    async fn register(&self, catalog: &Catalog) -> bool {
        let own = self.metadata.node.own_record();
        let is_known = || {
            let state = catalog.state.read();
            let known = state.nodes.get(&self.replication.node());
            known.is_some_and(|it| {
                *it == NodeRecord {
                    draining: it.draining,
                    ..own.clone()
                }
            })
        };
        // A node whose peer address has changed cannot be brought up to date until it has said so.
        let register = || self.metadata.propose(Kind::RegisterNode(own.clone()));
        if !is_known() && register().await.is_err() {
            return false;
        }
        self.metadata.catalog(Current).await.is_ok() && is_known()
    }

    /// Removes this node's doomed replicas. Returns false if the attempt must be repeated.
    async fn remove_doomed(
        &self,
        catalog: &Catalog,
        turn: &RwLock<()>,
        open_replica: &OpenReplica,
    ) -> Result<bool, JoinError> {
        let doomed: BTreeSet<ReplicaId> = {
            let state = catalog.state.read();
            let node = self.replication.node();
            let own = state.doomed.iter().filter(|(_, holder)| **holder == node);
            own.map(|(replica, _)| *replica).collect()
        };
        if doomed.is_empty() {
            return Ok(true);
        }
        // A linearizable read waits until the deletion is in the store, and not only in the catalog. Otherwise:
        //
        // 1. The catalog applies a topic's deletion in memory, and this node removes the topic's replica.
        // 2. A checkpoint stores the removal but not the deletion, and the node crashes.
        // 3. The node restarts with the topic in its metadata, and opens an empty replica under the old id. That
        //    replica has forgotten its vote and its log, and may help elect a leader that lacks committed records.
        if self.metadata.catalog(Current).await.is_err() {
            return Ok(false);
        }
        for &replica in &doomed {
            let _alone = turn.write().await;
            let stand_in = open_replica(Replicated::Partition, replica).await;
            let stand_in = stand_in.map_err(|error| JoinError::Metadata(error.to_string()))?;
            let replicas = self.replication.replicas();
            replicas.remove(replica, stand_in).await?;
        }
        self.metadata.node.store.checkpoint().await?;
        let replicas = doomed.iter().map(|replica| replica.0).collect();
        let confirm = Kind::ConfirmRemoved(ConfirmRemoved { replicas });
        let is_confirmed = self.metadata.propose(confirm).await.is_ok();
        Ok(is_confirmed && self.metadata.catalog(Current).await.is_ok())
    }
}
