//! The calling end of one stream to a peer, shared by every Raft group.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use millrace_store::ReplicaId;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};

use super::framing::detach;
use crate::GroupError;
use crate::wire::{PeerRefusal, Request, reply, request};

/// Requests that may await their replies on one channel.
pub const MAX_PENDING: usize = 65_536;

/// Each channel has a connection of its own, so that one kind of traffic never queues behind another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChannelKind {
    /// Votes, hand-overs and Raft's own heartbeats.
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
    /// Kept apart from the queue, so that a request whose caller has given up takes no memory and is never sent.
    unsent: HashMap<u64, Request>,
    closed: bool,
}

pub struct Channel {
    outbox: mpsc::Sender<u64>,
    pending: Mutex<Pending>,
}

impl Channel {
    /// A channel, and the requests that are to go out on it.
    pub fn new() -> (Arc<Self>, impl Stream<Item = Request>) {
        let (outbox, ids) = mpsc::channel(MAX_PENDING);
        let channel = Arc::new(Self {
            outbox,
            pending: Mutex::default(),
        });
        let weak = Arc::downgrade(&channel);
        let take = move |id| weak.upgrade()?.pending.lock().unsent.remove(&id);
        (channel, ReceiverStream::new(ids).filter_map(take))
    }

    /// Queues a request. After an error the request was not sent.
    pub fn send(
        self: &Arc<Self>,
        replica: ReplicaId,
        body: request::Body,
    ) -> Result<PendingReply, GroupError> {
        let mut pending = self.pending.lock();
        if pending.closed {
            return Err(GroupError::Unavailable);
        }
        let permit = self.outbox.try_reserve().ok();
        let permit = permit.filter(|_| pending.replies.len() < MAX_PENDING);
        let permit = permit.ok_or(GroupError::Overloaded)?;
        pending.last_id += 1;
        let id = pending.last_id;
        let (sender, reply) = oneshot::channel();
        pending.replies.insert(id, sender);
        let request = Request {
            id,
            replica: replica.0,
            body: Some(body),
        };
        pending.unsent.insert(id, request);
        permit.send(id);
        Ok(PendingReply {
            channel: self.clone(),
            id,
            reply,
        })
    }

    pub fn deliver(&self, id: u64, body: reply::Body) {
        let waiter = self.pending.lock().replies.remove(&id);
        waiter.map(|waiter| waiter.send(body).ok());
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
    channel: Arc<Channel>,
    id: u64,
    reply: oneshot::Receiver<reply::Body>,
}

impl PendingReply {
    /// If the request is still queued, has it let go of the buffers that its parts lie in.
    pub fn copy_unsent(&self) {
        if let Some(request) = self.channel.pending.lock().unsent.get_mut(&self.id) {
            detach(request);
        }
    }
}

impl Future for PendingReply {
    type Output = Result<reply::Body, GroupError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match ready!(Pin::new(&mut self.reply).poll(context)) {
            Ok(reply::Body::Refusal(refusal)) => Err(match PeerRefusal::try_from(refusal) {
                Ok(PeerRefusal::Unavailable) => GroupError::Unavailable,
                Ok(PeerRefusal::Overloaded) => GroupError::Overloaded,
                Ok(PeerRefusal::Full) => GroupError::Full,
                Ok(PeerRefusal::Unknown) | Err(_) => GroupError::Unknown,
            }),
            Ok(body) => Ok(body),
            Err(_) => Err(GroupError::Unknown),
        })
    }
}

impl Drop for PendingReply {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            let mut pending = self.channel.pending.lock();
            pending.replies.remove(&self.id);
            pending.unsent.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[tokio::test]
    async fn a_request_whose_caller_has_given_up_is_not_sent() {
        let (channel, requests) = Channel::new();
        let send = |replica| channel.send(ReplicaId(replica), request::Body::AwaitIndex(0));
        let (_first, second, _third) = (send(1), send(2), send(3));
        drop(second);
        let sent: Vec<_> = requests.take(2).map(|sent| sent.replica).collect().await;
        assert_eq!(sent, [1, 3]);
    }

    #[tokio::test]
    async fn a_copied_request_is_the_same_and_shares_no_buffer() {
        let (channel, mut requests) = Channel::new();
        let buffer = Bytes::from(vec![1, 2, 3, 4]);
        let proposal = |payload: Bytes| {
            request::Body::Proposal(crate::wire::Proposal {
                command: payload.clone(),
                payload,
            })
        };
        let reply = channel.send(ReplicaId(1), proposal(buffer.slice(1..3)));
        assert!(!buffer.is_unique());
        reply.as_ref().unwrap().copy_unsent();
        assert!(buffer.is_unique());
        let sent = requests.next().await.unwrap().body;
        assert_eq!(sent, Some(proposal(vec![2, 3].into())));
    }
}
