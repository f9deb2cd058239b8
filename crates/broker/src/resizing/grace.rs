//! For a while after a resize, a request may be the repeat of one from before it.
//!
//! A node's own timer says which resizes are that recent, since a wall clock can jump. The times in the metadata stand in
//! for it after a restart.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_record::{TopicId, now_ms};
use parking_lot::Mutex;

use crate::Topic;

/// The epochs that a topic has lately been seen in, oldest first, each with when it was first seen.
type Sightings = VecDeque<(u32, Instant)>;

pub struct Grace {
    time: Duration,
    topics: Mutex<HashMap<TopicId, Sightings>>,
}

impl Grace {
    pub fn new(time: Duration) -> Self {
        Self {
            time,
            topics: Mutex::default(),
        }
    }

    /// Takes note of every topic's present epoch.
    pub fn note(&self, topics: &[Arc<Topic>]) {
        let mut known = self.topics.lock();
        let sighted = topics.iter().map(|topic| {
            let mut sightings = known.remove(&topic.id).unwrap_or_default();
            if sightings
                .back()
                .is_none_or(|last| last.0 < topic.layout_epoch())
            {
                sightings.push_back((topic.layout_epoch(), Instant::now()));
            }
            self.expire(&mut sightings);
            (topic.id, sightings)
        });
        *known = sighted.collect();
    }

    fn expire(&self, sightings: &mut Sightings) {
        while sightings
            .get(1)
            .is_some_and(|next| next.1.elapsed() > self.time)
        {
            sightings.pop_front();
        }
    }

    /// The earliest epoch in which a request that comes now may have had its first attempt.
    pub fn epoch_of_repeats(&self, topic: &Topic) -> u32 {
        let by_timer = self.topics.lock().get_mut(&topic.id).and_then(|sightings| {
            self.expire(sightings);
            Some(sightings.front()?.0)
        });
        let by_clock = topic.epoch_before(self.time, now_ms());
        // A node that has heard of a resize sooner may have freed partitions already.
        topic.first_whole_epoch(by_timer.map_or(by_clock, |it| it.min(by_clock)))
    }
}
