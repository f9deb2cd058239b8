//! One attachment of one member, on the node that holds its stream.
//!
//! Four things run side by side. `listen` reads requests, and answers at once those that must never wait. `actor` takes
//! the others in order, along with the coordinator's changes. `liveness` speaks for the member to the coordinator. A
//! `feeder` for each partition sends its records.

mod actor;
mod assignment;
mod feeder;
mod liveness;
mod messages;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use millrace_coordinator::wire::{Sender, question};
use tokio::sync::{Notify, Semaphore, mpsc, watch};

pub use self::messages::{Event, Join, Place, Request};

use self::actor::Actor;
use crate::{Broker, Caller, Error, Pulse};

const MAX_CREDIT: usize = 1 << 16;
/// Requests that wait for the actor. With more, the node stops reading.
const QUEUED_REQUESTS: usize = 16;
/// A connection that ends after this much silence was dropped by this node, so its member may still be running.
const DROPPED_AFTER: Duration = Duration::from_secs(15);

/// What the parts of a session share.
struct Session {
    broker: Arc<Broker>,
    join: Join,
    caller: Caller,
    /// Beats at each request.
    requested: Pulse,
    /// A permit for each `Records` that may be sent.
    credit: Semaphore,
    /// The session timeout cannot end the membership before this.
    lease: watch::Sender<Instant>,
    /// The member's partitions have changed at the coordinator.
    changed: Notify,
    events: mpsc::Sender<Event>,
}

impl Broker {
    /// Serves a member until it leaves, is fenced, or its requests end. Let it run to its end.
    pub async fn consume(
        self: Arc<Self>,
        join: Join,
        caller: Caller,
        requests: impl Stream<Item = Result<Request, Error>>,
        events: mpsc::Sender<Event>,
    ) -> Result<(), Error> {
        let join = join.checked()?;
        let session = Arc::new(Session {
            broker: self.clone(),
            caller,
            requested: Pulse::default(),
            credit: Semaphore::new(join.credit as usize),
            lease: watch::Sender::new(Instant::now()),
            changed: Notify::new(),
            events,
            join,
        });
        let route = self.route(&session.join.group).await?;
        let (queue, queued) = mpsc::channel(QUEUED_REQUESTS);
        let ended = tokio::select! {
            ended = Actor::run(&session, &route, queued) => ended,
            never = session.listen(requests, queue) => match never {},
        };
        // A member that this node has failed is given its whole session timeout to find another.
        let is_own_doing = !ended.as_ref().is_err_and(Error::is_retriable);
        if is_own_doing && session.caller.pulse.silence() < DROPPED_AFTER {
            // If this is lost, the session timeout does the same.
            _ = route.ask(question::Kind::Broken(session.sender())).await;
        }
        ended
    }
}

impl Session {
    fn sender(&self) -> Sender {
        Sender::attachment(&self.join.member_id, self.join.attachment)
    }

    /// A member that has gone hears nothing, but what it sent before is still carried out.
    async fn tell(&self, event: Event) {
        _ = self.events.send(event).await;
    }

    async fn listen(
        &self,
        requests: impl Stream<Item = Result<Request, Error>>,
        queue: mpsc::Sender<Result<Request, Error>>,
    ) -> Infallible {
        let mut requests = pin!(requests);
        while let Some(request) = requests.next().await {
            self.requested.beat();
            match request {
                Ok(Request::Credit(more)) => {
                    let room = MAX_CREDIT.saturating_sub(self.credit.available_permits());
                    self.credit.add_permits(room.min(more as usize));
                }
                Ok(Request::Heartbeat(heartbeat)) => {
                    let remaining = self.lease.borrow().duration_since(Instant::now());
                    self.tell(Event::Lease(heartbeat, remaining)).await;
                }
                other => drop(queue.send(other).await),
            }
        }
        drop(queue);
        std::future::pending().await
    }
}
