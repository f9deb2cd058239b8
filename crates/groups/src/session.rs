//! One attachment of one member, on the node that holds its stream.
//!
//! Four things run side by side. `listen` reads requests, and at once answers credit and heartbeats. `actor` takes the
//! other requests in order, along with the coordinator's changes. `liveness` sends the member's heartbeats to the
//! coordinator and keeps the lease. A `feeder` for each partition sends that partition's records.

mod actor;
mod assignment;
mod feeder;
mod liveness;
mod messages;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use boot_time::Instant;
use futures_util::{Stream, StreamExt};
use millrace_auth::{Principal, Revocation};
use millrace_budget::{Caller, Pulse};
use millrace_cluster::{ClusterHealth, MajorityContact, MetadataClient};
use millrace_coordinator::wire::{Sender, question};
use millrace_error::Error;
use millrace_topics::{Fetcher, Partitions, ReadCheck};
use tokio::sync::{Notify, Semaphore, mpsc, watch};

use self::actor::Actor;
pub use self::messages::{Event, Join, Request, SeekTarget};
use crate::barriers::Lookout;
use crate::{OffsetStore, Shards};

const MAX_CREDIT: usize = 1 << 16;
/// The size to give the queue of events. Records and leases each take only a part, so answers find free space.
pub const QUEUED_EVENTS: usize = 1024;
const QUEUED_RECORDS: usize = 16;
/// Requests that wait for the actor. With more, the node stops reading.
const QUEUED_REQUESTS: usize = 16;
/// A connection that ends after this much silence was dropped by this node, so its member may still be running.
const DROPPED_AFTER: Duration = Duration::from_secs(15);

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

impl StreamProtocol {
    /// Serves a member whose first message and rights have been checked.
    pub async fn attend(
        self: Arc<Self>,
        principal: Principal,
        join: Box<Join>,
        caller: Caller,
        mut revocation: Revocation,
        requests: impl Stream<Item = Result<Request, Error>>,
        events: mpsc::Sender<Box<Event>>,
    ) -> Result<(), Error> {
        let session = Arc::new(Session {
            services: self.clone(),
            read_check: principal.read_check(),
            principal,
            caller,
            requested: Pulse::default(),
            credit: Semaphore::new(join.credit as usize),
            places: Arc::new(Semaphore::new(QUEUED_RECORDS)),
            moves: AtomicUsize::new(0),
            sent: AtomicU64::new(0),
            credited: AtomicU64::new(0),
            credits_transactions: AtomicBool::new(false),
            has_joined: AtomicBool::new(false),
            is_deaf: AtomicBool::new(false),
            lease: watch::Sender::new(Instant::now()),
            changed: Notify::new(),
            lookout: Lookout::new(self.fetcher.clone(), join.isolation),
            events,
            join,
        });
        let route = Box::pin(self.shards.route(&session.join.group)).await?;
        let (queue, queued) = mpsc::channel(QUEUED_REQUESTS);
        let ended = tokio::select! {
            ended = Actor::run(&session, &route, queued) => ended,
            lack = revocation.happens() => Err(lack),
            never = session.listen(requests, queue) => match never {},
        };
        // A member that this node has failed is given its whole session timeout to find another node.
        let is_own_doing =
            session.has_joined.load(Relaxed) && !ended.as_ref().is_err_and(Error::is_retriable);
        if is_own_doing && session.caller.pulse.silence() < DROPPED_AFTER {
            // If this notice is lost, the session timeout removes the member.
            _ = Box::pin(route.ask(question::Kind::Broken(session.sender()))).await;
        }
        ended
    }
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

    fn credit_must_wait(&self) -> bool {
        self.moves.load(Relaxed) > 0 || self.credits_transactions.load(Relaxed)
    }

    fn add_credit(&self, more: u32) {
        self.credited.fetch_add(more.into(), Relaxed);
        let headroom = MAX_CREDIT.saturating_sub(self.credit.available_permits());
        self.credit.add_permits(headroom.min(more as usize));
    }

    async fn listen(
        &self,
        requests: impl Stream<Item = Result<Request, Error>>,
        queue: mpsc::Sender<Box<Result<Request, Error>>>,
    ) -> Infallible {
        let mut requests = pin!(requests);
        while let Some(request) = requests.next().await {
            self.requested.note();
            match request {
                Ok(Request::Credit(more)) if !self.credit_must_wait() => self.add_credit(more),
                // A member that is this far behind in reading has no use for another lease.
                Ok(Request::Heartbeat(_)) if self.events.capacity() < QUEUED_EVENTS / 2 => {}
                Ok(Request::Heartbeat(heartbeat)) => {
                    let remaining = self.lease.borrow().duration_since(Instant::now());
                    let lease = Event::Lease(heartbeat, remaining);
                    _ = self.events.try_send(lease.into());
                }
                other => {
                    let is_move = other.as_ref().is_ok_and(Request::is_move);
                    self.moves.fetch_add(is_move.into(), Relaxed);
                    _ = queue.send(other.into()).await;
                }
            }
        }
        drop(queue);
        std::future::pending().await
    }
}
