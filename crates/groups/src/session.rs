//! One attachment of one member, on the node that holds its stream.
//!
//! Four things run side by side. `stream` reads requests, and at once answers credit and heartbeats. `actor` takes the
//! other requests in order, along with the coordinator's changes. `liveness` sends the member's heartbeats to the
//! coordinator and keeps the lease. A `feeder` for each partition sends that partition's records. `transacting`
//! is the actor's part in a `transact`.

mod actor;
mod assignment;
mod feeder;
mod liveness;
mod messages;
mod stream;
mod transacting;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use boot_time::Instant;
use millrace_auth::Principal;
use millrace_budget::{Caller, Pulse};
use millrace_cluster::{ClusterHealth, MajorityContact, MetadataClient};
use millrace_coordinator::wire::Sender;
use millrace_topics::{Fetcher, Partitions, ReadCheck};
use tokio::sync::{Notify, Semaphore, mpsc, watch};

use self::messages::MAX_CREDIT;
pub use self::messages::{Event, Join, Output, Request, SeekTarget, Transact, Transactor};
use crate::barriers::Lookout;
use crate::{OffsetStore, Shards};

/// The size to give the queue of events. Records and leases each take only a part, so answers find free space.
pub const QUEUED_EVENTS: usize = 1024;

/// Serves the members that have a gRPC stream.
#[allow(missing_docs, reason = "the types say it")]
pub struct StreamProtocol {
    pub metadata: Arc<MetadataClient>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
    pub offsets: Arc<OffsetStore>,
    pub fetcher: Arc<Fetcher>,
    pub contact: Arc<MajorityContact>,
    pub health: Arc<ClusterHealth>,
}

/// What the parts of a session share.
struct Session {
    services: Arc<StreamProtocol>,
    principal: Principal,
    read_check: ReadCheck,
    join: Box<Join>,
    caller: Caller,
    /// When the member last sent a request.
    requested: Pulse,
    /// A permit for each `Records` that may be sent.
    credit: Semaphore,
    /// A permit for each `Records` that may wait among the events.
    places: Arc<Semaphore>,
    /// Seeks and pauses that wait for the actor. Credit must not overtake them.
    moves: AtomicUsize,
    /// How many `Records` have been sent, and how much credit has come back.
    sent: AtomicU64,
    credited: AtomicU64,
    /// The member sends offsets in transactions, and its credit says what it has processed. The actor handles credit.
    credits_transactions: AtomicBool,
    has_joined: AtomicBool,
    /// The member has taken no event for its processing timeout.
    is_deaf: AtomicBool,
    /// The session timeout cannot end the membership before this, on a clock that counts suspended time.
    lease: watch::Sender<Instant>,
    /// The member's partitions have changed at the coordinator.
    changed: Notify,
    lookout: Lookout,
    /// A queue allocates 32 slots at once, so events and requests are boxed to keep a member small.
    events: mpsc::Sender<Box<Event>>,
}

impl Session {
    fn sender(&self) -> Sender {
        Sender::attachment(&self.join.member_id, self.join.attachment)
    }

    /// A member that has gone hears nothing, but the member's earlier requests are still carried out.
    async fn tell(&self, event: Event) {
        if !self.is_deaf.load(Relaxed) {
            let sent =
                tokio::time::timeout(self.join.processing_timeout, self.events.send(event.into()));
            self.is_deaf.fetch_or(sent.await.is_err(), Relaxed);
        }
    }

    fn add_credit(&self, more: u32) {
        self.credited.fetch_add(more.into(), Relaxed);
        let headroom = MAX_CREDIT.saturating_sub(self.credit.available_permits());
        self.credit.add_permits(headroom.min(more as usize));
    }
}
