//! One peer as this node knows it: the connection, if there is one, and what the peer last said of itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use bytes::Bytes;
use millrace_record::NodeId;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::channel::{Channel, ChannelKind};
use crate::{GroupError, HealthReport, Peer, wire};

/// Appends in flight to one peer, for all Raft groups together. Appends are answered once synced, so this window is
/// also the backpressure that bounds what the peer holds for this node.
pub const WINDOW_BYTES: usize = 16 << 20;

/// How a node reaches a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The node is connected to the peer's own address.
    Direct,
    /// The link between the two is cut, and this third node relays.
    Through(NodeId),
    /// The node is not connected.
    Unreached,
}

impl Route {
    pub(crate) fn encode(self, peer: NodeId) -> wire::PeerRoute {
        let first_hop = match self {
            Self::Direct => Some(peer.0),
            Self::Through(relay) => Some(relay.0),
            Self::Unreached => None,
        };
        let peer = peer.0;
        wire::PeerRoute { peer, first_hop }
    }

    pub(crate) fn decode(wire::PeerRoute { peer, first_hop }: wire::PeerRoute) -> (NodeId, Self) {
        let route = match first_hop {
            Some(hop) if hop == peer => Self::Direct,
            Some(relay) => Self::Through(NodeId(relay)),
            None => Self::Unreached,
        };
        (NodeId(peer), route)
    }
}

pub struct Connection {
    pub since: Instant,
    pub route: Route,
    /// The latest version of the peer protocol that the peer speaks.
    pub version: u32,
    pub(super) channels: [Arc<Channel>; 3],
    pub(super) window: Arc<Semaphore>,
}

impl Connection {
    pub fn channel(&self, kind: ChannelKind) -> &Arc<Channel> {
        &self.channels[kind as usize]
    }

    /// Waits until the window of appends in flight can take `bytes` more.
    pub async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, GroupError> {
        let permits = bytes.min(WINDOW_BYTES) as u32;
        let reserving = self.window.clone().acquire_many_owned(permits);
        reserving.await.map_err(|_| GroupError::Unavailable)
    }
}

pub struct Link {
    pub peer: Peer,
    pub connection: watch::Sender<Option<Arc<Connection>>>,
    /// Why the peer turned this node away, if it did.
    pub objection: Mutex<Option<String>>,
    /// Ends the pause between attempts, when the peer is heard from.
    pub heard_from: Notify,
    pub is_full: AtomicBool,
    pub is_retiring: AtomicBool,
    pub is_damaged: AtomicBool,
    pub is_opening: AtomicBool,
    pub report: Mutex<Bytes>,
    pub health: Mutex<Arc<HealthReport>>,
    /// How the peer reaches each of its own peers.
    pub routes: Mutex<BTreeMap<NodeId, Route>>,
    /// Cancelled when the peer leaves the cluster, or another takes its place.
    pub dropped: CancellationToken,
}

impl Link {
    pub fn new(peer: Peer, dropped: CancellationToken) -> Self {
        Self {
            peer,
            connection: watch::Sender::new(None),
            objection: Mutex::default(),
            heard_from: Notify::new(),
            is_full: false.into(),
            is_retiring: false.into(),
            is_damaged: false.into(),
            is_opening: false.into(),
            report: Mutex::default(),
            health: Mutex::default(),
            routes: Mutex::default(),
            dropped,
        }
    }

    /// How this node reaches the peer.
    pub fn route(&self) -> Route {
        let connection = self.connection.borrow();
        connection.as_ref().map_or(Route::Unreached, |it| it.route)
    }
}
