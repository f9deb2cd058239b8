//! Builds one node's services for its cluster, and runs those that work in the background.

use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use millrace_replication::{GroupRecovery, Replication};
use millrace_security::Membership;
use millrace_store::{ReplicaId, Store};
use tokio::sync::{Mutex, SetOnce};
use tonic::service::Routes;

use crate::addresses::Addresses;
use crate::admission::Admissions;
use crate::balancer::Balancer;
use crate::dialer::Dialer;
use crate::discovery::Discovery;
use crate::founding::Joiner;
use crate::local_node::LocalNode;
use crate::reconcile::Reconciler;
use crate::split::Split;
use crate::wire::founding_service_server::FoundingServiceServer;
use crate::{
    Catalog, ClusterHealth, ClusterSettings, JoinError, Layouts, LeaderRouter, MajorityContact,
    MetadataClient, NodeAdmin, OpenReplica, Placer, ProducerIds, TopicAdmin, Users, contact,
    lone_salvage, member_key,
};

/// One node's services for its cluster. Hand each user only the services that it needs.
#[allow(missing_docs, reason = "each type says what it is")]
pub struct Cluster {
    pub metadata: Arc<MetadataClient>,
    pub router: Arc<LeaderRouter>,
    pub replication: Arc<Replication>,
    pub contact: Arc<MajorityContact>,
    pub placer: Arc<Placer>,
    pub topics: TopicAdmin,
    pub layouts: Arc<Layouts>,
    pub users: Arc<Users>,
    pub producer_ids: Arc<ProducerIds>,
    pub nodes: Arc<NodeAdmin>,
    pub health: Arc<ClusterHealth>,
    discovery: Arc<Discovery>,
    balancer: Arc<Balancer>,
}

impl Cluster {
    /// Loads what the folder knows of its cluster. Serve [`peer_routes`](Self::peer_routes), then [`run`](Self::run).
    pub async fn open(
        store: Arc<Store>,
        replication: Arc<Replication>,
        settings: ClusterSettings,
    ) -> Result<Arc<Self>, JoinError> {
        let presence = contact::recall(&store, &replication).await?.into();
        replication.peers().recall().await?;
        let node = LocalNode::load(store, settings).await?;
        GroupRecovery(&replication).expect_salvage(node.was_member);
        let addresses = Addresses::new(node.settings.peers.clone());
        let replication = || replication.clone();
        let metadata = Arc::new(MetadataClient {
            router: Arc::new(LeaderRouter {
                new_groups: Default::default(),
                replication: replication(),
                presence,
            }),
            replication: replication(),
            split: Split::load(&node.store).await?,
            node,
            replica: SetOnce::new(),
        });
        let metadata = || metadata.clone();
        let discovery = Arc::new(Discovery {
            metadata: metadata(),
            replication: replication(),
            dialer: Dialer {
                replication: replication(),
                warning: Default::default(),
            },
            roster: Default::default(),
            addresses: addresses.into(),
            summons: Default::default(),
        });
        let balancer = Arc::new(Balancer {
            metadata: metadata(),
            replication: replication(),
        });
        let placer = Arc::new(Placer::new(metadata(), replication()));
        Ok(Arc::new(Self {
            metadata: metadata(),
            router: metadata().router.clone(),
            replication: replication(),
            contact: Arc::new(MajorityContact {
                metadata: metadata(),
            }),
            topics: TopicAdmin {
                metadata: metadata(),
                placer: placer.clone(),
            },
            layouts: Arc::new(Layouts {
                metadata: metadata(),
                placer: placer.clone(),
            }),
            users: Arc::new(Users {
                metadata: metadata(),
            }),
            producer_ids: Arc::new(ProducerIds {
                metadata: metadata(),
                replication: replication(),
                block: Mutex::new((0..0, Instant::now())),
            }),
            nodes: Arc::new(NodeAdmin {
                metadata: metadata(),
                replication: replication(),
                discovery: discovery.clone(),
                placer: placer.clone(),
            }),
            health: Arc::new(ClusterHealth {
                metadata: metadata(),
                replication: replication(),
                discovery: discovery.clone(),
                balancer: balancer.clone(),
                was_ready: false.into(),
            }),
            placer,
            discovery,
            balancer,
        }))
    }

    /// What to serve on the peer address, beside replication's channels.
    pub fn peer_routes(&self) -> Routes {
        Routes::new(FoundingServiceServer::new(Admissions {
            metadata: self.metadata.clone(),
            replication: self.replication.clone(),
            discovery: self.discovery.clone(),
        }))
    }

    /// What the gate at the peer address goes by.
    pub fn membership(&self) -> Membership {
        member_key::membership(&self.metadata)
    }

    /// Founds or joins the cluster, and keeps this node's replicas as the metadata says. Resolves once it has been
    /// removed.
    pub async fn run(&self, open_replica: OpenReplica) -> Result<(), JoinError> {
        let metadata = &*self.metadata;
        let discovery = &*self.discovery;
        let node = &metadata.node;
        let replication = &metadata.replication;
        let joiner = Joiner { node, discovery };
        if node.admission.get().is_none()
            && let Some(admission) = lone_salvage::admit(node, replication).await?
        {
            node.keep_admission(admission).await?;
        }
        let (founding, admission) = joiner.found().await?;
        discovery.adopt(admission.roster.clone().unwrap_or_default());
        replication.peers().await_witnesses().await;
        let catalog = Arc::new(Catalog::new(founding));
        let own = ReplicaId(admission.replica);
        let replicas = replication.replicas();
        let opened = replicas.open(catalog.plan(), own, catalog.clone()).await;
        opened.map_err(|error| JoinError::Metadata(error.to_string()))?;
        drop(metadata.replica.set(catalog.clone()));
        let id = replication.node();
        let cluster = &founding.cluster;
        tracing::info!("node {id} is a member of cluster {cluster}");
        let checked = async {
            let own_address = joiner.check_own_address().map(Ok);
            tokio::try_join!(joiner.check_company(cluster), own_address)?;
            std::future::pending().await
        };
        let reconciler = Reconciler {
            metadata,
            replication,
        };

        tokio::select! {
            removed = discovery.follow_roster(&catalog) => {
                if matches!(removed, Err(JoinError::Replaced(_))) {
                    joiner.offer_last_copies().await;
                }
                removed
            }
            failure = checked => failure,
            failure = reconciler.reconcile(&catalog, open_replica) => match failure? {},
            never = self.contact.keep(&catalog) => match never {},
            never = member_key::log_renewals(&catalog) => match never {},
            never = self.balancer.reconcile(&catalog) => match never {},
            never = self.balancer.plan_moves(&catalog) => match never {},
        }
    }
}
