//! What this node knows of itself: its settings, its data folder, and how it became a member.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use millrace_record::NodeId;
use millrace_store::{ReplicaId, Space, Store};
use prost::Message;

use crate::node_keys::{self, ADMISSION};
use crate::state::{COUNTERS_KEY, LEVEL, State};
use crate::wire::{Admission, Contact, Counters, Founding, NodeRecord};
use crate::{JoinError, Logins};

/// What a node is told about its cluster.
#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// The peer address of each founding node, this one included. With `join`, this one's alone.
    pub peers: BTreeMap<NodeId, String>,
    /// The peer address of a member, if this node is to join a running cluster.
    pub join: Option<String>,
    /// Where other nodes reach this one.
    pub peer_address: String,
    /// Empty if the node names no rack.
    pub rack: String,
    /// Where gRPC clients reach this node.
    pub address: String,
    /// Where Kafka clients reach this node, by the name of their listener.
    pub kafka_addresses: BTreeMap<String, String>,
    /// The most partitions in one topic.
    pub max_topic_partitions: u32,
    /// The most partitions in all topics together.
    pub max_cluster_partitions: u32,
    /// The most Raft groups that are moved at once.
    pub max_moves: usize,
    /// How long every node must have been up before leaders are spread unasked.
    pub return_after: Duration,
    /// How long this node goes on serving records while it reaches no majority.
    pub max_stale_reads: Duration,
    /// Whether this node's clients have to log in.
    pub logins: Logins,
}

pub struct LocalNode {
    pub store: Arc<Store>,
    pub settings: ClusterSettings,
    pub started: Instant,
    /// The node has set aside the folder of an earlier incarnation.
    pub was_member: bool,
    pub admission: OnceLock<Admission>,
    /// The metadata's counters as the folder had them. A node meets its peers before it opens the metadata.
    pub stored_counters: Option<Counters>,
}

impl LocalNode {
    pub async fn load(store: Arc<Store>, settings: ClusterSettings) -> Result<Self, JoinError> {
        settings.logins.check_folder(&store).await?;
        let admission: Option<Admission> = node_keys::load(&store, ADMISSION).await?;
        let counters = match admission.as_ref().map(|it| ReplicaId(it.replica)) {
            Some(replica) => store.get(replica, Space::State, COUNTERS_KEY).await?,
            None if store.identity().cluster.is_none() => None,
            None => {
                let fault = "the folder names a cluster but has no record of its founding";
                return Err(JoinError::Metadata(fault.into()));
            }
        };
        Ok(Self {
            was_member: !store.set_aside().folders()?.is_empty(),
            admission: admission.map_or_else(OnceLock::new, OnceLock::from),
            stored_counters: counters.and_then(|it| Counters::decode(it).ok()),
            started: Instant::now(),
            store,
            settings,
        })
    }

    /// Empty until the cluster is founded.
    pub fn cluster_id(&self) -> &str {
        self.founding().map_or("", |founding| &founding.cluster)
    }

    pub fn founding(&self) -> Option<&Founding> {
        self.admission.get()?.founding.as_ref()
    }

    pub async fn keep_admission(&self, admission: Admission) -> Result<&Admission, JoinError> {
        node_keys::save(&self.store, ADMISSION, &admission).await?;
        Ok(self.admission.get_or_init(|| admission))
    }

    /// A copy that is catching up may still list the replicas of this node's earlier folder, which it must never pose
    /// as.
    pub fn is_member_in(&self, state: &State) -> bool {
        let identity = self.store.identity();
        let known = state.nodes.get(&identity.node);
        known.is_some_and(|it| it.incarnation == identity.incarnation.to_string())
    }

    pub fn own_record(&self) -> NodeRecord {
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

    pub fn own_contact(&self) -> Contact {
        Contact {
            incarnation: self.store.identity().incarnation.to_string(),
            peer_address: self.settings.peer_address.clone(),
        }
    }

    /// Random bytes that every node has and that no client is told: the founders' incarnations.
    pub fn common_key(&self) -> Vec<u8> {
        let founding = self.founding().into_iter();
        let incarnations = founding.flat_map(|it| it.incarnations.values());
        incarnations.flat_map(|it| it.bytes()).collect()
    }

    pub fn why_unjoined(&self) -> &'static str {
        match self.settings.join {
            Some(_) => "this node has not joined the cluster yet; see its log",
            None => {
                "the cluster is not founded yet, or this node has yet to join it; to found it, start every node in --peers with the same line, and if it exists already, start this node with --join"
            }
        }
    }
}
