//! What the operations share, and those that only look.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millrace_cluster::{Cluster, Topic};
use millrace_partition::{CompactionLimits, Partition, PartitionReplica};
use millrace_record::{NodeId, Offset, TopicId};
use millrace_replication::GroupPlan;
use millrace_security::Secret;
use millrace_store::Store;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use crate::leftovers::Leftovers;
use crate::logins::Logins;
use crate::monitor::Monitor;
use crate::packing::Rotation;
use crate::reader::Unpacking;
use crate::room::Room;
use crate::{Error, ErrorKind};

/// Batches that are being decompressed, or packed from a large request, at once.
const HEAVY_JOBS: usize = 2;
/// What all readers together may keep of batches that did not fit their last responses.
const LEFTOVER_BYTES: usize = 64 << 20;
/// Partitions that one request asks at once.
pub(crate) const CONCURRENT_PARTITIONS: usize = 128;

/// The broker's limits.
#[derive(Clone, Debug)]
pub struct BrokerSettings {
    /// Writes that may be on their way to a majority at once. Under 1 GiB.
    pub append_buffer_bytes: usize,
    /// The largest that a batch's records may be once decompressed.
    pub max_decompressed_bytes: usize,
    /// How long after a resize the repeat of a request that names no layout epoch is recognised.
    pub resize_grace: Duration,
    /// How long a group is kept without members or commits, once its topics keep none of its offsets.
    pub group_retention: Duration,
    /// How often compacted topics are looked at.
    pub compaction_interval: Duration,
    /// What compacting may take.
    pub compaction: CompactionLimits,
    /// That of the user `admin`. Without one nobody has to log in, and everybody may do everything.
    pub admin_password: Option<Secret>,
}

/// How a request names a topic.
#[derive(Clone, Debug)]
pub struct TopicName {
    /// The name.
    pub name: String,
    /// The id that the topic must have.
    pub id: Option<TopicId>,
}

/// How a partition is doing.
#[derive(Clone, Debug, Default)]
pub struct PartitionState {
    /// Its nodes, in order of preference for leading.
    pub replicas: Vec<NodeId>,
    /// Its leader, and its first and next offsets.
    pub led: Option<(NodeId, Range<Offset>)>,
    /// Those of `replicas` that keep up.
    pub in_sync: Vec<NodeId>,
    /// When a Kafka client last wrote to it.
    pub kafka_write_ms: Option<i64>,
}

/// One node's entrance to every topic.
pub struct Broker {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) settings: BrokerSettings,
    pub(crate) room: Room,
    pub(crate) rotation: Rotation,
    pub(crate) leftovers: Arc<Leftovers<Unpacking>>,
    pub(crate) logins: Option<Logins>,
    pub(crate) monitor: Monitor,
    heavy_jobs: Arc<Semaphore>,
}

impl Broker {
    /// A broker for the node that has this view of the cluster and this store.
    pub fn new(cluster: Arc<Cluster>, store: Arc<Store>, settings: BrokerSettings) -> Arc<Self> {
        let room = Room::new(store, settings.append_buffer_bytes);
        Arc::new(Self {
            logins: settings.admin_password.as_ref().map(Logins::new),
            monitor: Monitor::default(),
            cluster,
            settings,
            room,
            rotation: Rotation::default(),
            leftovers: Leftovers::new(LEFTOVER_BYTES),
            heavy_jobs: Arc::new(Semaphore::new(HEAVY_JOBS)),
        })
    }

    /// Resolves once the node is a member of a cluster.
    pub async fn joined(&self) {
        self.cluster.joined().await;
    }

    /// The name under which a peer that cannot reach the peer address asks gRPC's health check whether this node runs.
    pub fn health_name(&self) -> String {
        millrace_cluster::health_name(self.cluster.id(), self.node())
    }

    /// Says why, unless this node has caught up.
    pub async fn readiness(&self) -> Result<(), String> {
        self.cluster.readiness().await
    }

    /// Lets the writes in flight finish, and refuses all later ones.
    pub async fn stop_writes(&self) {
        self.room.close().await;
    }

    /// This node.
    pub(crate) fn node(&self) -> NodeId {
        self.cluster.replication().node()
    }

    /// The first offset that this node's replica of a partition has, or 0 if it has no replica.
    pub(crate) fn known_start(&self, topic: &Topic, partition: u32) -> Offset {
        let progress = plan(topic, partition)
            .ok()
            .and_then(|it| self.partition(it).progress());
        progress.map_or(0, |progress| progress.offsets().start)
    }

    /// Asks the leader of each of a topic's partitions. It waits for no election.
    ///
    /// Unless `confirmed`, the offsets may be a moment old, and no resting partition is woken.
    pub(crate) async fn describe(&self, topic: &Topic, confirmed: bool) -> Vec<PartitionState> {
        let describe = |partition: usize| async move {
            let plan = &topic.partitions[partition];
            let replicas: Vec<_> = plan.holders().map(|member| member.node).collect();
            let standing = self.partition(plan).look_at_standing(confirmed).await.ok();
            let Some((standing, leader)) = standing.zip(self.cluster.replication().leader(plan.id))
            else {
                return PartitionState {
                    replicas,
                    ..PartitionState::default()
                };
            };
            let in_sync = replicas
                .iter()
                .copied()
                .filter(|node| leader.in_sync.contains(node))
                .collect();
            PartitionState {
                replicas,
                led: Some((leader.member.node, standing.offsets)),
                kafka_write_ms: standing.kafka_write_ms,
                in_sync,
            }
        };
        stream::iter(0..topic.partitions.len())
            .map(describe)
            .buffered(CONCURRENT_PARTITIONS)
            .collect()
            .await
    }

    /// Finds a topic. This node's copy of the metadata will do if it has `partition` and `layout_epoch`.
    pub(crate) async fn topic(
        &self,
        wanted: &TopicName,
        partition: u32,
        layout_epoch: u32,
    ) -> Result<Arc<Topic>, Error> {
        let is_wanted = |topic: &Topic| wanted.id.is_none_or(|id| id == topic.id);
        let fresh = |topic: &Topic| {
            is_wanted(topic)
                && (partition as usize) < topic.partitions.len()
                && layout_epoch <= topic.layout_epoch()
        };
        let topic = self.cluster.topic(&wanted.name, fresh).await?;
        if !is_wanted(&topic) {
            let message = format!(
                "topic {:?} has the id {} now; the one that was meant has been deleted",
                topic.name, topic.id
            );
            return Err(Error::new(ErrorKind::TopicNotFound, message));
        }
        Ok(topic)
    }

    pub(crate) fn replica(&self, plan: &GroupPlan) -> Option<Arc<PartitionReplica>> {
        self.cluster.replication().machine(plan.id)
    }

    pub(crate) fn leads(&self, plan: &GroupPlan) -> bool {
        let leader = self.cluster.replication().leader(plan.id);
        leader.is_some_and(|it| it.member.node == self.node())
    }

    /// Whether this node decides what a partition lets go of. A leader whose majority is behind would keep the other
    /// partitions waiting.
    pub(crate) fn decides(&self, plan: &GroupPlan) -> bool {
        let leader = self.cluster.replication().leader(plan.id);
        leader.is_some_and(|it| it.member.node == self.node() && it.is_prompt)
    }

    pub(crate) fn partition(&self, plan: &GroupPlan) -> Partition {
        Partition::new(self.cluster.replication().clone(), plan.id)
    }

    /// Runs work that could take milliseconds off the runtime's threads.
    pub(crate) async fn heavy<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let turns = self.heavy_jobs.clone();
        // In a task of its own, or a caller that is no longer polled would keep its turn.
        let job = AbortOnDropHandle::new(tokio::spawn(async move {
            let turn = turns.acquire_owned().await;
            spawn_blocking(move || (job(), turn).0).await
        }));
        job.await.flatten().map_err(|_| Error::stopping())
    }
}

pub(crate) fn plan(topic: &Topic, partition: u32) -> Result<&GroupPlan, Error> {
    topic.partitions.get(partition as usize).ok_or_else(|| {
        let last = topic.partitions.len().saturating_sub(1);
        Error::new(
            ErrorKind::PartitionNotFound,
            format!("it does not exist; use a partition from 0 to {last}"),
        )
    })
}
