//! Keeps each key in order through resizes: a group gets a partition's records of one layout epoch only once it has
//! committed what the same keys may have in other partitions from earlier ones.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_coordinator::wire::{self, Partition};
use millrace_partition::ReadError;
use millrace_record::{Batch, Offset};
use tokio::sync::Mutex;

use crate::broker::plan;
use crate::{Broker, Error, Isolation, Topic};

/// A member that waits looks at the group's offsets this often at first, and less often as it goes on.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// It spends at most one part in this many of its time asking for them.
const ASKING_SHARE: u32 = 10;
/// How long a record that was found is taken to be still there.
const SIGHTING_LIFE: Duration = Duration::from_secs(1);
const LOOK_BYTES: u32 = 64 << 10;

/// A group's committed offsets.
pub type Commits = HashMap<Partition, Offset>;

pub fn commits(offsets: &[wire::Offset]) -> Commits {
    offsets
        .iter()
        .filter_map(|it| Some((it.partition?, it.offset)))
        .collect()
}

/// A partition had nothing to read from one offset up to another.
#[derive(Clone, Copy)]
struct Sighting {
    from: Offset,
    until: Offset,
    at: Instant,
}

/// What one member's partitions share of their looking.
pub struct Lookout {
    isolation: Isolation,
    /// With when to ask again.
    commits: Mutex<(Arc<Commits>, Instant)>,
    sightings: parking_lot::Mutex<HashMap<Partition, Arc<Mutex<Option<Sighting>>>>>,
}

impl Lookout {
    pub fn new(isolation: Isolation) -> Self {
        Self {
            isolation,
            commits: Mutex::new((Arc::default(), Instant::now())),
            sightings: Default::default(),
        }
    }

    /// Resolves once `group` may be given a partition's records of this layout epoch.
    pub async fn wait(
        &self,
        broker: &Broker,
        group: &str,
        topic: &Topic,
        layout_epoch: u32,
        partition: u32,
    ) -> Result<(), Error> {
        let (began, mut passed) = (Instant::now(), 0);
        let catalog = broker.cluster.catalog().await?;
        // One that is deleted takes its members' partitions with it.
        while let Some(latest) = catalog.topic_by_id(topic.id) {
            let commits = self.fresh_commits(broker, group).await?;
            let left = topic.predecessors(layout_epoch, partition).skip(passed);
            let Some((more, _)) = self.first_unread(broker, &latest, &commits, left).await else {
                return Ok(());
            };
            passed += more;
            tokio::time::sleep((began.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
        std::future::pending().await
    }

    /// The first of `barriers` that may have an uncommitted record before it: its place among them, and its partition.
    pub async fn first_unread(
        &self,
        broker: &Broker,
        topic: &Topic,
        commits: &Commits,
        barriers: impl Iterator<Item = (u32, Offset)>,
    ) -> Option<(usize, u32)> {
        for (place, (index, barrier)) in barriers.enumerate() {
            let partition = Partition {
                topic: topic.serial(),
                index,
            };
            let from = commits
                .get(&partition)
                .copied()
                .unwrap_or(0)
                .max(topic.floor(index));
            if from < barrier && !self.is_clear(broker, topic, partition, from, barrier).await {
                return Some((place, index));
            }
        }
        None
    }

    async fn fresh_commits(&self, broker: &Broker, group: &str) -> Result<Arc<Commits>, Error> {
        let (mut known, asked) = (self.commits.lock().await, Instant::now());
        if asked >= known.1 {
            let offsets = broker.group(group).await?.unwrap_or_default().offsets;
            let rest = (asked.elapsed() * ASKING_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            *known = (commits(&offsets).into(), Instant::now() + rest);
        }
        Ok(known.0.clone())
    }

    /// Whether nothing lies between two offsets but markers, aborted records and those that have been removed.
    async fn is_clear(
        &self,
        broker: &Broker,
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
            let until = broker
                .next_record(topic, partition.index, from, self.isolation)
                .await;
            *sighting = Some(Sighting {
                from,
                until: until.unwrap_or(from),
                at: Instant::now(),
            });
        }
        sighting.is_some_and(|it| it.until >= barrier)
    }
}

impl Broker {
    /// How far a reader gets from an offset without a record. It waits for no election.
    async fn next_record(
        &self,
        topic: &Topic,
        partition: u32,
        mut offset: Offset,
        isolation: Isolation,
    ) -> Result<Offset, Error> {
        let way = self.partition(plan(topic, partition)?).isolated(isolation);
        loop {
            let batches = match way.read(offset, LOOK_BYTES).await {
                Err(ReadError::OutOfRange { offsets, .. }) if offset < offsets.start => {
                    offset = offsets.start;
                    continue;
                }
                batches => batches?,
            };
            if batches.is_empty() {
                return Ok(offset);
            }
            for batch in batches {
                if self.has_record_from(&batch, offset).await? {
                    return Ok(offset.max(batch.base_offset()));
                }
                offset = batch.end_offset();
            }
        }
    }

    async fn has_record_from(&self, batch: &Batch, offset: Offset) -> Result<bool, Error> {
        if batch.is_marker() || !batch.is_thinned() {
            return Ok(!batch.is_marker());
        }
        let batch = batch.clone();
        self.heavy(move || batch.has_record_from(offset)).await
    }
}
