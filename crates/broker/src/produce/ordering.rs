//! Keeps a stream's pipelined requests in order while some of them are routed again.
//!
//! Within one layout epoch a key has one partition, which keeps the order of placing. So it is enough that no request is
//! placed in an epoch before all earlier ones for its topic have been, or have ended.

use std::collections::BTreeMap;

use millrace_record::TopicId;
use tokio::sync::watch;

#[derive(Debug, Default)]
struct Line {
    /// The unfinished requests by topic and number, each with the epoch that it was last placed in. Within a topic those
    /// never rise from one to the next.
    placed: BTreeMap<(TopicId, u64), u32>,
    next_number: u64,
    /// How many wait for a resize to end.
    stalled: usize,
}

/// One stream's requests.
#[derive(Clone, Debug, Default)]
pub struct OrderingQueue(watch::Sender<Line>);

/// One request's place. Dropping it ends the request.
pub struct QueuePlace(OrderingQueue, (TopicId, u64));

/// Keeps the stream from taking further requests, which would only fill the node's queue.
pub struct Stall<'a>(&'a OrderingQueue);

impl OrderingQueue {
    /// Resolves once none of its requests is stalled.
    pub(super) async fn is_moving(&self) {
        drop(self.0.subscribe().wait_for(|line| line.stalled == 0).await);
    }

    pub(super) fn join(self, topic: TopicId) -> QueuePlace {
        let mut place = (topic, 0);
        self.0.send_modify(|line| {
            line.next_number += 1;
            place.1 = line.next_number;
            line.placed.insert(place, 0);
        });
        QueuePlace(self, place)
    }
}

impl QueuePlace {
    /// Resolves once it may be placed in this epoch.
    pub async fn wait(&self, layout_epoch: u32) {
        let is_next = |line: &Line| {
            let ahead = line.placed.range((self.1.0, 0)..self.1).next_back();
            ahead.is_none_or(|(_, &epoch)| epoch >= layout_epoch)
        };
        drop(self.0.0.subscribe().wait_for(is_next).await);
    }

    pub fn note_placed(&self, layout_epoch: u32) {
        self.0
            .0
            .send_modify(|line| _ = line.placed.insert(self.1, layout_epoch));
    }

    pub fn stall(&self) -> Stall<'_> {
        self.0.0.send_modify(|line| line.stalled += 1);
        Stall(&self.0)
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        self.0.0.send_modify(|line| _ = line.placed.remove(&self.1));
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|line| line.stalled -= 1);
    }
}
