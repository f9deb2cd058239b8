//! The calling end of one stream to a peer, shared by every Raft group.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use millrace_store::ReplicaId;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::GroupError;
use crate::wire::{Refusal, Request, reply, request};

/// Requests that may await their replies on one lane.
pub const MAX_PENDING: usize = 65_536;

/// Each lane has a connection of its own, so that one kind of traffic never queues behind another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LaneKind {
    /// Liveness, votes and heartbeats.
    Control,
    /// Raft entries.
    Appends,
    /// Forwarded calls, and catching up.
    Calls,
}

#[derive(Default)]
struct Pending {
    last_id: u64,
    replies: HashMap<u64, oneshot::Sender<reply::Body>>,
    closed: bool,
}

pub struct Lane {
    outbox: mpsc::Sender<Request>,
    pending: Mutex<Pending>,
}

impl Lane {
    /// A lane, and the requests that are to go out on it.
    pub fn new() -> (Arc<Self>, mpsc::Receiver<Request>) {
        let (outbox, requests) = mpsc::channel(MAX_PENDING);
        (
            Arc::new(Self {
                outbox,
                pending: Mutex::default(),
            }),
            requests,
        )
    }

    /// Queues a request. After an error it was not sent.
    pub fn send(
        self: &Arc<Self>,
        replica: ReplicaId,
        body: request::Body,
    ) -> Result<PendingReply, GroupError> {
        let mut pending = self.pending.lock();
        if pending.closed {
            return Err(GroupError::Unavailable);
        }
        let room = self
            .outbox
            .try_reserve()
            .ok()
            .filter(|_| pending.replies.len() < MAX_PENDING);
        let room = room.ok_or(GroupError::Overloaded)?;
        pending.last_id += 1;
        let (id, (sender, reply)) = (pending.last_id, oneshot::channel());
        pending.replies.insert(id, sender);
        room.send(Request {
            id,
            replica: replica.0,
            body: Some(body),
        });
        Ok(PendingReply {
            lane: self.clone(),
            id,
            reply,
        })
    }

    pub fn deliver(&self, id: u64, body: reply::Body) {
        let waiter = self.pending.lock().replies.remove(&id);
        waiter.map(|waiter| waiter.send(body));
    }

    /// Leaves the outcome of every pending request unknown.
    pub fn close(&self) {
        *self.pending.lock() = Pending {
            closed: true,
            ..Pending::default()
        };
    }
}

/// The reply to a request that may have been sent.
pub struct PendingReply {
    lane: Arc<Lane>,
    id: u64,
    reply: oneshot::Receiver<reply::Body>,
}

impl Future for PendingReply {
    type Output = Result<reply::Body, GroupError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match ready!(Pin::new(&mut self.reply).poll(context)) {
            Ok(reply::Body::Refusal(refusal)) => Err(match Refusal::try_from(refusal) {
                Ok(Refusal::Unavailable) => GroupError::Unavailable,
                Ok(Refusal::Overloaded) => GroupError::Overloaded,
                Ok(Refusal::Unknown) | Err(_) => GroupError::Unknown,
            }),
            Ok(body) => Ok(body),
            Err(_) => Err(GroupError::Unknown),
        })
    }
}

impl Drop for PendingReply {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.lane.pending.lock().replies.remove(&self.id);
        }
    }
}
