//! Keeps only the newest record of each key. Each replica compacts by itself, in offset order.
//!
//! A pass notes the newest offset of each key in what is new, for as many keys as memory allows, and then takes what those
//! supersede out of everything before. A tombstone goes in a later pass, once it has outlived what it deletes for long
//! enough on this replica, and the leader has said the same through Raft. `transfer` deals with a replica that missed one.
//!
//! A pass stops at the head, which is the newest batches, or at the last stable offset. It removes aborted records,
//! which supersede nothing. A transaction's marker counts as a tombstone, and what is known of an aborted transaction
//! goes with its marker. The last record or marker always stays, because some of Kafka's clients find a partition's end
//! only by reading a record there.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_record::{Batch, BatchError, Keyed, Offset};
use millrace_replication::AgreedClock;
use millrace_store::{Changes, Frame, Fullness, Pin, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::MutexGuard;
use tokio::task::spawn_blocking;

use crate::aborts::AbortedSet;
use crate::index::Row;
use crate::wire::{Compacted, Summary};
use crate::{Damage, PartitionReplica};

const STEP_BYTES: usize = 2 << 20;
/// No tombstone goes for this long after another replica has fetched, or a long transfer might start over for ever.
const LOAN: Duration = Duration::from_secs(10);
/// However little is new, a partition is compacted as often as it could be read at this rate.
const IDLE_BYTES_PER_SECOND: u64 = 64 << 10;

/// What a node spends on compacting.
#[derive(Clone, Copy, Debug)]
pub struct CompactionLimits {
    /// The most keys that one pass notes.
    pub max_keys: usize,
    /// How fast it reads.
    pub bytes_per_second: u64,
}

/// When a topic's records may go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompactionRules {
    /// How long a tombstone stays after the records that it deletes have gone.
    pub tombstone_life: Duration,
    /// A batch is left alone until it is this old.
    pub min_lag: Duration,
    /// A batch is in the head while it is younger than this, and the batches after it are smaller than `head_bytes`.
    pub head_age: Duration,
    /// The size of the head.
    pub head_bytes: u64,
    /// A pass is due once a batch has waited this long, and then takes in the head too.
    pub max_lag: Duration,
    /// Or once this share of the partition is new.
    pub dirty_ratio: f64,
}

/// How far one replica is compacted.
pub struct Compaction {
    store: Arc<Store>,
    replica: ReplicaId,
    notes: Mutex<Notes>,
    /// Held by a pass, and by a transfer.
    turn: tokio::sync::Mutex<()>,
    /// A transfer has asked for the turn since the pass began.
    is_wanted: AtomicBool,
}

struct Notes {
    stored: Compacted,
    passed_at: Instant,
    lent_at: Option<Instant>,
    is_discarded: bool,
}

impl Compaction {
    pub async fn open(store: &Arc<Store>, replica: ReplicaId) -> Result<Self, StoreError> {
        let value = store.scan(replica, Space::Compaction, &[], 1).await?.pop();
        let stored = Compacted::decode(value.unwrap_or_default().1).unwrap_or_default();
        let notes = Notes {
            stored,
            passed_at: Instant::now(),
            lent_at: None,
            is_discarded: false,
        };
        Ok(Self {
            store: store.clone(),
            replica,
            notes: notes.into(),
            turn: Default::default(),
            is_wanted: false.into(),
        })
    }

    /// Ends any pass at its next step, and lets none begin until the result is dropped.
    pub async fn suspend(&self) -> MutexGuard<'_, ()> {
        self.is_wanted.store(true, Relaxed);
        self.turn.lock().await
    }

    pub fn get(&self) -> Compacted {
        self.notes.lock().stored
    }

    /// The same, for another replica that is copying this one.
    pub fn lend(&self) -> Compacted {
        let mut notes = self.notes.lock();
        notes.lent_at = Some(Instant::now());
        notes.stored
    }

    pub fn update(&self, change: impl FnOnce(&mut Compacted)) -> Compacted {
        let notes = &mut *self.notes.lock();
        let before = notes.stored;
        change(&mut notes.stored);
        if notes.stored != before && !notes.is_discarded {
            let mut changes = Changes::new(self.replica);
            changes.set(
                Space::Compaction,
                &[],
                Some(notes.stored.encode_to_vec().into()),
            );
            self.store.commit(changes);
        }
        notes.stored
    }

    pub fn discard(&self) {
        self.notes.lock().is_discarded = true;
    }
}

/// What a pass has found. Keys are known by 128 bits of a hash whose seed no producer can know.
#[derive(Default)]
struct Sieve {
    seeds: [RandomState; 2],
    newest: HashMap<[u64; 2], Offset>,
    /// The keys are noted up to here.
    end: Offset,
    is_full: bool,
    swept: Offset,
    first_tombstone: Option<Offset>,
}

impl Sieve {
    fn hash(&self, key: &[u8]) -> [u64; 2] {
        self.seeds.each_ref().map(|seed| seed.hash_one(key))
    }

    fn note(
        &mut self,
        batch: &Batch,
        aborted: &AbortedSet,
        max_keys: usize,
    ) -> Result<(), BatchError> {
        if !batch.is_marker() && !aborted.covers(batch) {
            batch.each_key(|Keyed { offset, key, .. }| {
                self.is_full |= self.newest.len() >= max_keys;
                if offset >= self.end && !self.is_full {
                    self.end = offset + 1;
                    self.newest.extend(key.map(|key| (self.hash(key), offset)));
                }
            })?;
        }
        if !self.is_full {
            self.end = batch.end_offset();
        }
        Ok(())
    }

    /// What is left of a batch, or `None` if all of it is.
    fn sift(&mut self, batch: &Batch, aborted: &AbortedSet) -> Result<Option<Batch>, BatchError> {
        let offset = batch.base_offset();
        if aborted.covers(batch) || batch.is_marker() && offset < self.swept {
            return Ok(Some(
                Batch::empty(batch.last_offset_delta()).stamped(offset, batch.leader_epoch()),
            ));
        }
        if batch.is_marker() {
            self.first_tombstone.get_or_insert(offset);
            return Ok(None);
        }
        batch.retain(|record| self.keeps(record))
    }

    fn keeps(
        &mut self,
        Keyed {
            offset,
            key,
            is_tombstone,
        }: Keyed,
    ) -> bool {
        // One without a key is from before the topic was compacted.
        let Some(key) = key.filter(|_| offset < self.end) else {
            return true;
        };
        let is_superseded = self
            .newest
            .get(&self.hash(key))
            .is_some_and(|&newest| newest > offset);
        let stays = !(is_superseded || is_tombstone && offset < self.swept);
        if stays && is_tombstone {
            self.first_tombstone.get_or_insert(offset);
        }
        stays
    }
}

/// Whether what is left of a row's batch must be written again. The row that reaches `end` stays even if it is empty.
fn needs_copy((row, left): &(Row, Batch), end: Offset) -> bool {
    left.record_count() > 0 || row.end() >= end
}

impl PartitionReplica {
    /// Lets its tombstones age. Returns the horizon that it would have, if that is above the partition's.
    pub fn ripen(&self, rules: &CompactionRules, clock: &AgreedClock) -> Option<Offset> {
        let summary = *self.summary.borrow();
        let own = self.compaction.update(|own| {
            if own.ripening_since_ms <= clock.ago(rules.tombstone_life) {
                own.ripe = own.ripening;
            }
            let clean = own.clean.min(summary.end_offset);
            if own.ripening == own.ripe && clean > own.ripe && own.first_tombstone.is_some() {
                (own.ripening, own.ripening_since_ms) = (clean, clock.now_ms());
            }
        });
        (own.ripe > summary.horizon).then_some(own.ripe)
    }

    /// Whether a pass is worth its cost.
    pub async fn is_dirty(
        &self,
        rules: &CompactionRules,
        clock: &AgreedClock,
    ) -> Result<bool, StoreError> {
        let (summary, own, bytes) = (*self.summary.borrow(), self.compaction.get(), self.bytes());
        if self.sweepable().is_some() {
            return Ok(true);
        }
        let first = self.index.find(own.clean, |_| true).await?;
        let first = first.filter(|row| {
            let may_have_left_head = row.time_ms <= clock.ago(rules.head_age.min(rules.max_lag))
                || bytes > rules.head_bytes;
            row.base_offset < summary.stable()
                && row.time_ms <= clock.ago(rules.min_lag)
                && may_have_left_head
        });
        let idle = self.compaction.notes.lock().passed_at.elapsed();
        Ok(first.is_some_and(|row| {
            summary.appended_bytes.saturating_sub(own.appended_bytes) as f64
                >= bytes as f64 * rules.dirty_ratio
                || row.time_ms <= clock.ago(rules.max_lag)
                || idle.as_secs() >= bytes / IDLE_BYTES_PER_SECOND
        }))
    }

    /// The offset before which tombstones may go, if it holds any there.
    fn sweepable(&self) -> Option<Offset> {
        let (summary, notes) = (*self.summary.borrow(), self.compaction.notes.lock());
        let horizon = summary.horizon.min(summary.stable().saturating_sub(1));
        let limit = horizon.min(notes.stored.ripe).min(notes.stored.clean);
        let is_lent = notes.lent_at.is_some_and(|at| at.elapsed() < LOAN);
        (notes.stored.first_tombstone? < limit && !is_lent).then_some(limit)
    }

    /// Where the head begins, for a replica that is compacted up to `clean`.
    async fn head_start(
        &self,
        clean: Offset,
        rules: &CompactionRules,
        clock: &AgreedClock,
    ) -> Result<Offset, StoreError> {
        let first_new = self.index.find(clean, |_| true).await?;
        if first_new.is_some_and(|row| row.time_ms <= clock.ago(rules.max_lag)) {
            return Ok(Offset::MAX);
        }
        let (oldest, mut later_bytes) = (clock.ago(rules.head_age), self.bytes());
        let is_in_head = |row: &Row| {
            later_bytes = later_bytes.saturating_sub(row.bytes());
            row.time_ms > oldest && later_bytes < rules.head_bytes
        };
        let first = self.index.find(0, is_in_head).await?;
        Ok(first.map_or(Offset::MAX, |row| row.base_offset))
    }

    /// Makes one pass, unless the replica is catching up. It may be cancelled at any point.
    pub async fn compact(
        &self,
        rules: &CompactionRules,
        limits: CompactionLimits,
        clock: &AgreedClock,
    ) -> Result<(), Damage> {
        let is_wanted = || self.compaction.is_wanted.load(Relaxed);
        self.compaction.is_wanted.store(false, Relaxed);
        let Ok(_turn) = self.compaction.turn.try_lock() else {
            return Ok(());
        };
        self.expect_uncompacted();
        let (summary, sweepable) = (*self.summary.borrow(), self.sweepable());
        let own = self
            .compaction
            .update(|own| own.swept = own.swept.max(sweepable.unwrap_or(0)));
        let mut sieve = Sieve {
            end: own.clean,
            swept: sweepable.unwrap_or(0),
            ..Sieve::default()
        };
        let head_start = self.head_start(own.clean, rules, clock).await?;
        let (youngest, end) = (clock.ago(rules.min_lag), head_start.min(summary.stable()));
        while !sieve.is_full && !is_wanted() {
            let (_, rows, mut batches) = self.step(sieve.end, end, limits).await?;
            let aborted = self.aborted_among(&rows, &summary).await?;
            batches.truncate(
                rows.iter()
                    .take_while(|row| row.time_ms <= youngest)
                    .count(),
            );
            if batches.is_empty() {
                break;
            }
            let noting = move || {
                batches
                    .iter()
                    .try_for_each(|it| sieve.note(it, &aborted, limits.max_keys))
                    .map(|()| sieve)
            };
            sieve = spawn_blocking(noting)
                .await
                .map_err(|_| StoreError::Stopped)??;
        }
        if sieve.end == own.clean && sweepable.is_none() {
            // All that is new is in the head, so a sifting would change nothing.
            self.compaction.notes.lock().passed_at = Instant::now();
            self.compaction
                .update(|now| now.appended_bytes = summary.appended_bytes);
            return Ok(());
        }
        let (mut offset, mut is_whole) = (0, true);
        loop {
            if is_wanted() {
                return Ok(());
            }
            let (_pin, rows, batches) = self.step(offset, sieve.end, limits).await?;
            let Some(next) = rows.last().map(Row::end) else {
                break;
            };
            let aborted = self.aborted_among(&rows, &summary).await?;
            let sifting = move || {
                let mut changed = Vec::new();
                for (row, batch) in rows.into_iter().zip(batches) {
                    let left = sieve.sift(&batch, &aborted)?;
                    changed.extend(
                        left.or((batch.record_count() == 0).then_some(batch))
                            .map(|left| (row, left)),
                    );
                }
                Ok::<_, BatchError>((sieve, changed))
            };
            let mut changed;
            (sieve, changed) = spawn_blocking(sifting)
                .await
                .map_err(|_| StoreError::Stopped)??;
            // The reserve is for copies that are sure to free a file.
            if self.store.fullness() > Fullness::Roomy {
                let end = self.index.end();
                let needing_copies = changed.extract_if(.., |it| needs_copy(it, end));
                is_whole &= needing_copies.count() == 0;
            }
            if self.rewrite(changed).await? {
                offset = next;
            }
        }
        self.index.thin_times().await?;
        self.compaction.notes.lock().passed_at = Instant::now();
        if !is_whole {
            return Err(StoreError::Full.into());
        }
        self.aborts.forget_before(sieve.swept, &summary).await?;
        self.compaction.update(|now| {
            (now.clean, now.first_tombstone) = (sieve.end, sieve.first_tombstone);
            if !sieve.is_full {
                now.appended_bytes = summary.appended_bytes;
            }
        });
        Ok(())
    }

    async fn aborted_among(
        &self,
        rows: &[Row],
        summary: &Summary,
    ) -> Result<AbortedSet, StoreError> {
        match rows.first().zip(rows.last()) {
            Some((first, last)) => {
                self.aborts
                    .overlapping(first.base_offset..last.end(), summary)
                    .await
            }
            None => Ok(AbortedSet::default()),
        }
    }

    /// The next few batches, read no faster than the limit.
    async fn step(
        &self,
        offset: Offset,
        end: Offset,
        limits: CompactionLimits,
    ) -> Result<(Pin, Vec<Row>, Vec<Batch>), Damage> {
        let (pin, offset) = (self.store.pin(), offset.max(self.index.floor()));
        let mut rows = if offset < end {
            self.index.rows(offset, end, STEP_BYTES).await?
        } else {
            Vec::new()
        };
        let bytes: u64 = rows.iter().map(Row::bytes).sum();
        let pace = tokio::time::sleep(Duration::from_secs_f64(
            bytes as f64 / limits.bytes_per_second as f64,
        ));
        let batches = tokio::join!(self.load(&rows), pace).0?;
        rows.truncate(batches.len());
        Ok((pin, rows, batches))
    }

    /// Puts each batch in place of its row's. Returns false if a row has changed meanwhile, and some are left undone.
    pub(crate) async fn rewrite(&self, changed: Vec<(Row, Batch)>) -> Result<bool, StoreError> {
        let (_pin, end) = (self.store.pin(), self.index.end());
        let frames = changed
            .iter()
            .filter(|it| needs_copy(it, end))
            .map(|(row, batch)| self.frame(row.base_offset, batch));
        let frames: Vec<_> = frames.collect();
        let copies = if frames.is_empty() {
            Vec::new()
        } else {
            self.store.copy_forward(frames).await?
        };
        let mut copies = copies.into_iter();
        let edits = changed.iter().map(|pair @ (row, batch)| {
            let copy = needs_copy(pair, end).then(|| copies.next()).flatten();
            (
                *row,
                copy.map(|copy| Row::new(row.base_offset, batch, row.time_ms, copy)),
            )
        });
        self.index.replace(&edits.collect::<Vec<_>>()).await
    }

    /// The frame for a stamped batch that does not come from the Raft log.
    pub(crate) fn frame(&self, base_offset: Offset, batch: &Batch) -> Frame {
        Frame::copy(
            self.id,
            base_offset,
            batch.leader_epoch().cast_unsigned().into(),
            batch.bytes().clone(),
        )
    }

    /// A copy may be clean beyond its end, but what the Raft log adds there is not.
    pub(crate) fn expect_uncompacted(&self) {
        let end = self.index.end();
        self.compaction.update(|own| own.clean = own.clean.min(end));
    }
}
