//! Builds a node's services, and hands each only what it uses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use millrace_auth::Authenticator;
use millrace_cluster::Cluster;
use millrace_groups::{
    ClassicProtocol, ConsumerProtocol, GroupAdmin, GroupController, OffsetStore, Shards,
    StreamProtocol,
};
use millrace_pacing::Pacer;
use millrace_partition::CompactionLimits;
use millrace_security::Secret;
use millrace_store::Store;
use millrace_topics::{
    CompactionController, CpuPool, Fetcher, Partitions, ResizeController, RetentionController,
    Traffic,
};
use millrace_transactions::{MarkerWriter, OrphanSweeper, TransactionAdmin, Transactions};
use tokio::sync::SemaphorePermit;

use crate::monitor::Monitor;
use crate::produce::{Appender, TransactionalIds, WriteBudget};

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
    /// The password of the user `admin`. If missing, nobody has to log in, and everybody may do everything.
    pub admin_password: Option<Secret>,
}

/// One node's services. A front logs a caller in here, and reaches every operation through [`Access`](crate::Access).
pub struct Broker {
    /// Logs callers in.
    pub authenticator: Authenticator,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) cpu: CpuPool,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) appender: Arc<Appender>,
    pub(crate) fetcher: Arc<Fetcher>,
    pub(crate) resizes: Arc<ResizeController>,
    pub(crate) shards: Arc<Shards>,
    pub(crate) offsets: Arc<OffsetStore>,
    pub(crate) group_admin: GroupAdmin,
    pub(crate) streams: Arc<StreamProtocol>,
    pub(crate) consumers: ConsumerProtocol,
    pub(crate) classic: ClassicProtocol,
    pub(crate) transactions: Arc<Transactions>,
    pub(crate) transaction_admin: TransactionAdmin,
    pub(crate) transactional_ids: Arc<TransactionalIds>,
    pub(crate) monitor: Arc<Monitor>,
    settings: BrokerSettings,
}

impl Broker {
    fn new(cluster: Arc<Cluster>, store: Arc<Store>, settings: BrokerSettings) -> Arc<Self> {
        let cpu = CpuPool::default();
        let traffic = Arc::<Traffic>::default();
        let metadata = || cluster.metadata.clone();
        let partitions = Arc::new(Partitions::new(&cluster));
        let shards = Arc::new(Shards::new(&cluster));
        let partitions = || partitions.clone();
        let shards = || shards.clone();
        let contact = || cluster.contact.clone();
        let layouts = || cluster.layouts.clone();
        let fetcher = Arc::new(Fetcher::new(
            partitions(),
            contact(),
            layouts(),
            traffic.clone(),
            cpu.clone(),
        ));
        let offsets = Arc::new(OffsetStore {
            metadata: metadata(),
            partitions: partitions(),
            shards: shards(),
        });
        let transactions = Arc::new(Transactions {
            metadata: metadata(),
            partitions: partitions(),
            shards: shards(),
            offsets: offsets.clone(),
            producer_ids: cluster.producer_ids.clone(),
        });
        let password = settings.admin_password.as_ref();
        Arc::new(Self {
            authenticator: Authenticator::new(metadata(), cluster.users.clone(), password),
            appender: Arc::new(Appender {
                metadata: metadata(),
                router: cluster.router.clone(),
                replication: cluster.replication.clone(),
                partitions: partitions(),
                layouts: layouts(),
                producer_ids: cluster.producer_ids.clone(),
                transactions: transactions.clone(),
                traffic: traffic.clone(),
                cpu: cpu.clone(),
                budget: WriteBudget::new(store, settings.append_buffer_bytes),
                rotation: Default::default(),
                max_decompressed_bytes: settings.max_decompressed_bytes,
                resize_grace: settings.resize_grace,
            }),
            resizes: Arc::new(ResizeController {
                metadata: metadata(),
                router: cluster.router.clone(),
                replication: cluster.replication.clone(),
                partitions: partitions(),
                placer: cluster.placer.clone(),
                layouts: layouts(),
                grace: settings.resize_grace,
            }),
            group_admin: GroupAdmin {
                metadata: metadata(),
                partitions: partitions(),
                shards: shards(),
                fetcher: fetcher.clone(),
            },
            streams: Arc::new(StreamProtocol {
                metadata: metadata(),
                partitions: partitions(),
                shards: shards(),
                offsets: offsets.clone(),
                fetcher: fetcher.clone(),
                contact: contact(),
                health: cluster.health.clone(),
            }),
            consumers: ConsumerProtocol {
                metadata: metadata(),
                shards: shards(),
            },
            classic: ClassicProtocol {
                metadata: metadata(),
                shards: shards(),
            },
            transaction_admin: TransactionAdmin {
                metadata: metadata(),
                partitions: partitions(),
                shards: shards(),
            },
            transactional_ids: Arc::new(TransactionalIds::new(cluster.replication.node())),
            monitor: Arc::new(Monitor {
                metadata: metadata(),
                router: cluster.router.clone(),
                replication: cluster.replication.clone(),
                partitions: partitions(),
                shards: shards(),
                health: cluster.health.clone(),
                traffic,
                samples: Default::default(),
            }),
            partitions: partitions(),
            shards: shards(),
            cluster,
            cpu,
            fetcher,
            offsets,
            transactions,
            settings,
        })
    }

    /// Resolves once the node is a member of a cluster.
    pub async fn joined(&self) {
        self.cluster.metadata.joined().await;
    }

    /// The name under which a peer that cannot reach the peer address asks gRPC's health check whether this node runs.
    pub fn health_name(&self) -> String {
        millrace_cluster::health_name(
            self.cluster.metadata.cluster_id(),
            self.cluster.replication.node(),
        )
    }

    /// Succeeds once this node has caught up, and otherwise says why the node is not ready.
    pub async fn readiness(&self) -> Result<(), String> {
        self.cluster.health.readiness().await
    }

    /// Waits until a Kafka request with writes may be read. Keep the result until the writes have their places.
    pub async fn turn_to_write(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.appender.budget.turn_to_write(bytes).await
    }
}

/// Starts and stops a [`Broker`]. The binary keeps this, and hands the fronts only the broker.
pub struct Supervisor(Arc<Broker>);

impl Supervisor {
    /// Builds the services of the node that has this view of the cluster and this store.
    pub fn new(cluster: Arc<Cluster>, store: Arc<Store>, settings: BrokerSettings) -> Self {
        Self(Broker::new(cluster, store, settings))
    }

    /// What the fronts serve.
    pub fn broker(&self) -> Arc<Broker> {
        self.0.clone()
    }

    /// The background controllers. Run each in a task of its own for as long as the node runs.
    pub fn controllers(&self) -> [BoxFuture<'static, Infallible>; 7] {
        let broker = &self.0;
        let cluster = &broker.cluster;
        let metadata = || cluster.metadata.clone();
        let settings = &broker.settings;
        let partitions = || broker.partitions.clone();
        let shards = || broker.shards.clone();
        let retention = RetentionController {
            metadata: metadata(),
            replication: cluster.replication.clone(),
            partitions: partitions(),
        };
        let compaction = CompactionController {
            metadata: metadata(),
            replication: cluster.replication.clone(),
            partitions: partitions(),
            interval: settings.compaction_interval,
            max_keys: settings.compaction.max_keys,
            pacer: Pacer::new(settings.compaction.bytes_per_second),
        };
        let groups = GroupController {
            metadata: metadata(),
            router: cluster.router.clone(),
            replication: cluster.replication.clone(),
            partitions: partitions(),
            shards: shards(),
            group_retention: settings.group_retention,
        };
        let markers = Arc::new(MarkerWriter {
            metadata: metadata(),
            router: cluster.router.clone(),
            replication: cluster.replication.clone(),
            partitions: partitions(),
            shards: shards(),
        });
        let orphans = OrphanSweeper {
            metadata: metadata(),
            router: cluster.router.clone(),
            replication: cluster.replication.clone(),
            partitions: partitions(),
            shards: shards(),
            markers: markers.clone(),
            nodes: cluster.nodes.clone(),
        };
        [
            Box::pin(retention.run()),
            Box::pin(compaction.run()),
            Box::pin(broker.resizes.clone().run()),
            Box::pin(groups.run()),
            Box::pin(markers.run()),
            Box::pin(orphans.run()),
            Box::pin(broker.monitor.clone().run()),
        ]
    }

    /// Lets the writes in flight finish, and refuses all later ones.
    pub async fn stop_writes(&self) {
        self.0.appender.budget.close().await;
    }
}
