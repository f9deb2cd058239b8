//! Keeps each key in order through resizes: a group gets a partition's records of one layout epoch only once the group
//! has committed whatever the same keys may have in other partitions from earlier epochs. Without that wait:
//!
//! 1. A producer writes record A with key K to partition 0. The group's member for partition 0 is far behind.
//! 2. The topic grows. The resize seals partition 0 at a barrier offset after A, and K now maps to partition 2.
//! 3. The producer writes record B with key K to partition 2, whose member has no backlog.
//! 4. The group processes B before A.
//!
//! So partition 2's feeder waits until the group's committed offset in partition 0 reaches the barrier. Markers and
//! aborted or removed records before a barrier count as read, since a member might never commit past them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_cluster::Freshness::Local;
use millrace_cluster::Topic;
use millrace_coordinator::wire::{self, Partition};
use millrace_error::Error;
use millrace_pacing::Backoff;
use millrace_partition::Isolation;
use millrace_record::Offset;
use millrace_topics::Fetcher;
use tokio::sync::Mutex;

use crate::Shards;

const LOOK_AGAIN: Backoff = Backoff::millis(20, 100);
/// The bounds on the pause between two requests for the group's offsets.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A member spends at most one part in this many of its time asking for the group's offsets.
const ASKING_SHARE: u32 = 10;
/// How long a record that was found is taken to be still there.
const SIGHTING_LIFE: Duration = Duration::from_secs(1);

/// A group's committed offsets.
pub type Commits = HashMap<Partition, Offset>;

/// Stored offsets by partition.
pub fn commits(offsets: &[wire::Offset]) -> Commits {
    let entry = |stored: &wire::Offset| Some((stored.partition?, stored.offset));
    offsets.iter().filter_map(entry).collect()
}

/// A partition had nothing to read from one offset up to another.
#[derive(Clone, Copy)]
struct Sighting {
    from: Offset,
    until: Offset,
    at: Instant,
}

/// Checks barriers for all of one member's partitions, which share the answers.
pub struct Lookout {
    fetcher: Arc<Fetcher>,
    isolation: Isolation,
    /// The group's offsets, and when to ask for them again.
    commits: Mutex<(Arc<Commits>, Instant)>,
    sightings: parking_lot::Mutex<HashMap<Partition, Arc<Mutex<Option<Sighting>>>>>,
}

impl Lookout {
    pub fn new(fetcher: Arc<Fetcher>, isolation: Isolation) -> Self {
        Self {
            fetcher,
            isolation,
            commits: Mutex::new((Arc::default(), Instant::now())),
            sightings: Default::default(),
        }
    }

    /// Resolves once `group` may be given a partition's records of this layout epoch.
    pub async fn wait(
        &self,
        shards: &Shards,
        group: &str,
        topic: &Topic,
        layout_epoch: u32,
        partition: u32,
    ) -> Result<(), Error> {
        let mut backoff = LOOK_AGAIN;
        let mut passed = 0;
        let catalog = shards.metadata.catalog(Local).await?;
        // The member loses a deleted topic's partitions, which ends the wait.
        while let Some(latest) = catalog.topic_by_id(topic.id) {
            let commits = self.fresh_commits(shards, group).await?;
            let left = topic.predecessors(layout_epoch, partition).skip(passed);
            let Some((more, _)) = self.first_unread(&latest, &commits, left).await else {
                return Ok(());
            };
            passed += more;
            backoff.wait().await;
        }
        std::future::pending().await
    }

    /// The first of `barriers` that may follow a record the group has not committed: its position, and its partition.
    pub async fn first_unread(
        &self,
        topic: &Topic,
        commits: &Commits,
        barriers: impl Iterator<Item = (u32, Offset)>,
    ) -> Option<(usize, u32)> {
        for (place, (index, barrier)) in barriers.enumerate() {
            let partition = Partition {
                topic: topic.serial(),
                index,
            };
            let committed = commits.get(&partition).copied().unwrap_or(0);
            let from = committed.max(topic.initial_offset(index));
            if from < barrier && !self.is_clear(topic, partition, from, barrier).await {
                return Some((place, index));
            }
        }
        None
    }

    async fn fresh_commits(&self, shards: &Shards, group: &str) -> Result<Arc<Commits>, Error> {
        let (mut known, asked) = (self.commits.lock().await, Instant::now());
        if asked >= known.1 {
            let offsets = shards.group(group).await?.unwrap_or_default().offsets;
            let pause = (asked.elapsed() * ASKING_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            *known = (commits(&offsets).into(), Instant::now() + pause);
        }
        Ok(known.0.clone())
    }

    /// Whether nothing lies between two offsets but markers, aborted records and removed records.
    async fn is_clear(
        &self,
        topic: &Topic,
        partition: Partition,
        from: Offset,
        barrier: Offset,
    ) -> bool {
        let slot = self.sightings.lock().entry(partition).or_default().clone();
        let mut sighting = slot.lock().await;
        let holds = |it: &Sighting| {
            it.from == from && (it.until >= barrier || it.at.elapsed() < SIGHTING_LIFE)
        };
        if !sighting.as_ref().is_some_and(holds) {
            let fetcher = &self.fetcher;
            let index = partition.index;
            let isolation = self.isolation;
            let next = fetcher
                .next_record(topic, index, from..Offset::MAX, isolation, None)
                .await;
            *sighting = Some(Sighting {
                from,
                until: next.map_or(from, |it| it.offset),
                at: Instant::now(),
            });
        }
        sighting.is_some_and(|it| it.until >= barrier)
    }
}
