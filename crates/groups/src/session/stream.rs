//! Starts a session for a member's stream, and reads the member's requests until the stream ends.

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
use millrace_coordinator::wire::question;
use millrace_error::Error;
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use super::actor::Actor;
use super::messages::{Event, Join, Request, Transactor};
use super::{QUEUED_EVENTS, Session, StreamProtocol};
use crate::barriers::Lookout;

const QUEUED_RECORDS: usize = 16;
/// Requests that wait for the actor. With more, the node stops reading.
const QUEUED_REQUESTS: usize = 16;
/// A connection that ends after this much silence was dropped by this node, so its member may still be running.
const DROPPED_AFTER: Duration = Duration::from_secs(15);

impl StreamProtocol {
    /// Serves a member whose first message and rights have been checked.
    pub async fn attend(
        self: Arc<Self>,
        principal: Principal,
        join: Box<Join>,
        caller: Caller,
        (mut revocation, transactor): (Revocation, Box<dyn Transactor>),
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
        let queued = ReceiverStream::new(queued).peekable();
        let ended = tokio::select! {
            ended = Actor::run(&session, &route, queued, transactor) => ended,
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
    fn credit_must_wait(&self) -> bool {
        self.moves.load(Relaxed) > 0 || self.credits_transactions.load(Relaxed)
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
