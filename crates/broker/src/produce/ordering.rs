//! Keeps a stream's pipelined requests in order while some of them are routed again.
//!
//! Within one layout epoch a key has one partition, which keeps the order of placing. So it suffices that no request is
//! placed in an epoch before all earlier requests for its topic have been placed there, or have ended.

use std::collections::BTreeMap;

use millrace_record::TopicId;
use tokio::sync::watch;

#[derive(Debug, Default)]
struct Queue {
    /// The unfinished requests by topic and number, each with the epoch that it was last placed in. Within a topic the
    /// epochs never rise from one request to the next.
    placed: BTreeMap<(TopicId, u64), u32>,
    next_number: u64,
    /// How many wait for a resize to end.
    stalled: usize,
}

/// One stream's requests.
#[derive(Clone, Debug, Default)]
pub struct OrderingQueue(watch::Sender<Queue>);

/// One request's place. Dropping the place ends the request.
pub struct QueuePlace {
    queue: watch::Sender<Queue>,
    key: (TopicId, u64),
}

/// Keeps the stream from taking further requests, which would only fill the node's queue.
pub struct Stall<'a>(&'a watch::Sender<Queue>);

impl OrderingQueue {
    /// Resolves once none of the stream's requests is stalled.
    pub(super) async fn wait_until_moving(&self) {
        drop(self.0.subscribe().wait_for(|it| it.stalled == 0).await);
    }

    pub(super) fn join(self, topic: TopicId) -> QueuePlace {
        let mut key = (topic, 0);
        self.0.send_modify(|queue| {
            queue.next_number += 1;
            key.1 = queue.next_number;
            queue.placed.insert(key, 0);
        });
        QueuePlace { queue: self.0, key }
    }
}

impl QueuePlace {
    /// Resolves once the request may be placed in this epoch.
    pub async fn wait(&self, layout_epoch: u32) {
        let is_next = |queue: &Queue| {
            let ahead = queue.placed.range((self.key.0, 0)..self.key).next_back();
            ahead.is_none_or(|(_, &epoch)| epoch >= layout_epoch)
        };
        drop(self.queue.subscribe().wait_for(is_next).await);
    }

    pub fn note_placed(&self, layout_epoch: u32) {
        let note = |queue: &mut Queue| _ = queue.placed.insert(self.key, layout_epoch);
        self.queue.send_modify(note);
    }

    pub fn stall(&self) -> Stall<'_> {
        self.queue.send_modify(|queue| queue.stalled += 1);
        Stall(&self.queue)
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        self.queue.send_modify(|it| _ = it.placed.remove(&self.key));
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|queue| queue.stalled -= 1);
    }
}
