//! Keeps only the newest record of each key. Each replica compacts by itself, in offset order.
//!
//! A pass notes the newest offset of each key in what is new, for as many keys as memory allows, and then takes what
//! those supersede out of everything before. A tombstone goes in a later pass, once it has outlived what it deletes for
//! long enough on this replica, and the leader has said the same through Raft. `transfer` deals with a replica that
//! missed one.
//!
//! A pass stops at the head, which is the newest batches, or at the last stable offset. A pass removes aborted records,
//! which supersede nothing. A transaction's marker counts as a tombstone, and what is known of an aborted transaction
//! goes with its marker. The last record or marker always stays, because some of Kafka's clients find a partition's end
//! only by reading a record there.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_pacing::Pacer;
use millrace_record::{Batch, BatchError, Keyed, Offset};
use millrace_replication::AgreedClock;
use millrace_store::{Pin, StoreError};
use tokio::task::spawn_blocking;

use crate::aborts::AbortedSet;
use crate::index::Row;
use crate::log::needs_copy;
use crate::wire::Summary;
use crate::{Damage, LocalLog};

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
    /// How fast a pass reads.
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

/// What a pass has found. Keys are known by 128 bits of a hash whose seed no producer can know.
#[derive(Default)]
struct Sieve {
    seeds: [RandomState; 2],
    newest: HashMap<[u64; 2], Offset>,
    /// The keys are noted up to here.
    end: Offset,
    is_full: bool,
    applied_horizon: Offset,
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
        if aborted.covers(batch) || batch.is_marker() && offset < self.applied_horizon {
            let empty = Batch::empty(batch.last_offset_delta());
            return Ok(Some(empty.stamped(offset, batch.leader_epoch())));
        }
        if batch.is_marker() {
            self.first_tombstone.get_or_insert(offset);
            return Ok(None);
        }
        batch.retain(|record| self.keeps(record))
    }

    fn keeps(&mut self, record: Keyed) -> bool {
        let offset = record.offset;
        let is_tombstone = record.is_tombstone;
        // A record without a key is from before the topic was compacted.
        let Some(key) = record.key.filter(|_| offset < self.end) else {
            return true;
        };
        let newest = self.newest.get(&self.hash(key));
        let is_superseded = newest.is_some_and(|&newest| newest > offset);
        let stays = !(is_superseded || is_tombstone && offset < self.applied_horizon);
        if stays && is_tombstone {
            self.first_tombstone.get_or_insert(offset);
        }
        stays
    }
}

/// Compacts one replica.
pub struct Compactor<'a> {
    /// The replica's batches.
    pub log: &'a LocalLog,
    /// Limits how fast a pass reads.
    pub pacer: &'a Pacer,
    /// The most keys that one pass notes.
    pub max_keys: usize,
}

impl Compactor<'_> {
    /// Lets the replica's tombstones age. Returns the replica's own delete horizon, if that is above the partition's.
    pub fn due_delete_horizon(
        &self,
        rules: &CompactionRules,
        clock: &AgreedClock,
    ) -> Option<Offset> {
        let summary = *self.log.summary.borrow();
        let own = self.log.compaction.update(|own| {
            if own.pending_since_ms <= clock.ago(rules.tombstone_life) {
                own.due_horizon = own.pending_horizon;
            }
            let clean = own.clean.min(summary.end_offset);
            if own.pending_horizon == own.due_horizon
                && clean > own.due_horizon
                && own.first_tombstone.is_some()
                && let Ok(now_ms) = clock.stamp()
            {
                (own.pending_horizon, own.pending_since_ms) = (clean, now_ms);
            }
        });
        (own.due_horizon > summary.delete_horizon).then_some(own.due_horizon)
    }

    /// Whether a pass is worth the cost.
    pub async fn is_dirty(
        &self,
        rules: &CompactionRules,
        clock: &AgreedClock,
    ) -> Result<bool, StoreError> {
        let summary = *self.log.summary.borrow();
        let own = self.log.compaction.get();
        let bytes = self.log.bytes();
        if self.sweepable().is_some() {
            return Ok(true);
        }
        let first = self.log.index.find(own.clean, |_| true).await?;
        let first = first.filter(|row| {
            let may_have_left_head = row.time_ms <= clock.ago(rules.head_age.min(rules.max_lag))
                || bytes > rules.head_bytes;
            row.base_offset < summary.stable()
                && row.time_ms <= clock.ago(rules.min_lag)
                && may_have_left_head
        });
        let idle = self.log.compaction.notes.lock().passed_at.elapsed();
        Ok(first.is_some_and(|row| {
            summary.appended_bytes.saturating_sub(own.appended_bytes) as f64
                >= bytes as f64 * rules.dirty_ratio
                || row.time_ms <= clock.ago(rules.max_lag)
                || idle.as_secs() >= bytes / IDLE_BYTES_PER_SECOND
        }))
    }

    /// The offset before which tombstones may go, if the replica holds any there.
    fn sweepable(&self) -> Option<Offset> {
        let (summary, notes) = (*self.log.summary.borrow(), self.log.compaction.notes.lock());
        let own = notes.stored;
        let agreed = summary
            .delete_horizon
            .min(summary.stable().saturating_sub(1));
        let limit = agreed.min(own.due_horizon).min(own.clean);
        let is_lent = notes.lent_at.is_some_and(|at| at.elapsed() < LOAN);
        (own.first_tombstone? < limit && !is_lent).then_some(limit)
    }

    /// Where the head begins, for a replica that is compacted up to `clean`.
    async fn head_start(
        &self,
        clean: Offset,
        rules: &CompactionRules,
        clock: &AgreedClock,
    ) -> Result<Offset, StoreError> {
        let first_new = self.log.index.find(clean, |_| true).await?;
        if first_new.is_some_and(|row| row.time_ms <= clock.ago(rules.max_lag)) {
            return Ok(Offset::MAX);
        }
        let oldest = clock.ago(rules.head_age);
        let mut later_bytes = self.log.bytes();
        let is_in_head = |row: &Row| {
            later_bytes = later_bytes.saturating_sub(row.bytes());
            row.time_ms > oldest && later_bytes < rules.head_bytes
        };
        let first = self.log.index.find(0, is_in_head).await?;
        Ok(first.map_or(Offset::MAX, |row| row.base_offset))
    }

    /// Makes one pass, unless the replica is catching up. The pass may be cancelled at any point.
    pub async fn compact(
        &self,
        rules: &CompactionRules,
        clock: &AgreedClock,
    ) -> Result<(), Damage> {
        let log = self.log;
        let compaction = &self.log.compaction;
        let is_wanted = || compaction.is_wanted.load(Relaxed);
        compaction.is_wanted.store(false, Relaxed);
        let Ok(_turn) = compaction.turn.try_lock() else {
            return Ok(());
        };
        log.expect_uncompacted();
        let (summary, sweepable) = (*log.summary.borrow(), self.sweepable());
        let applied_horizon = sweepable.unwrap_or(0);
        let own =
            compaction.update(|own| own.applied_horizon = own.applied_horizon.max(applied_horizon));
        let mut sieve = Sieve {
            end: own.clean,
            applied_horizon,
            ..Sieve::default()
        };
        let head_start = self.head_start(own.clean, rules, clock).await?;
        let youngest = clock.ago(rules.min_lag);
        let end = head_start.min(summary.stable());
        while !sieve.is_full && !is_wanted() {
            let (_, rows, mut batches) = self.step(sieve.end, end).await?;
            let aborted = self.aborted_among(&rows, &summary).await?;
            let old_enough = rows.iter().take_while(|row| row.time_ms <= youngest);
            batches.truncate(old_enough.count());
            if batches.is_empty() {
                break;
            }
            let max_keys = self.max_keys;
            let noting = spawn_blocking(move || {
                let note = |batch| sieve.note(batch, &aborted, max_keys);
                batches.iter().try_for_each(note).map(|()| sieve)
            });
            sieve = noting.await.map_err(|_| StoreError::Stopped)??;
        }
        if sieve.end == own.clean && sweepable.is_none() {
            // All that is new is in the head, so a sifting would change nothing.
            compaction.notes.lock().passed_at = Instant::now();
            compaction.update(|now| now.appended_bytes = summary.appended_bytes);
            return Ok(());
        }
        let mut offset = 0;
        let mut is_whole = true;
        loop {
            if is_wanted() {
                return Ok(());
            }
            let (_pin, rows, batches) = self.step(offset, sieve.end).await?;
            let Some(next) = rows.last().map(Row::end) else {
                break;
            };
            let aborted = self.aborted_among(&rows, &summary).await?;
            let sifting = spawn_blocking(move || {
                let mut changed = Vec::new();
                for (row, batch) in rows.into_iter().zip(batches) {
                    let left = sieve.sift(&batch, &aborted)?;
                    let left = left.or((batch.record_count() == 0).then_some(batch));
                    changed.extend(left.map(|left| (row, left)));
                }
                Ok::<_, BatchError>((sieve, changed))
            });
            let mut changed;
            (sieve, changed) = sifting.await.map_err(|_| StoreError::Stopped)??;
            // The reserve is for copies that are sure to free a file.
            if log.store.disk().is_full() {
                let end = log.index.end();
                let needing_copies = changed.extract_if(.., |it| needs_copy(it, end));
                is_whole &= needing_copies.count() == 0;
            }
            if log.rewrite(changed).await? {
                offset = next;
            }
        }
        log.index.thin_times().await?;
        compaction.notes.lock().passed_at = Instant::now();
        if !is_whole {
            return Err(StoreError::Full.into());
        }
        log.aborts.forget_before(applied_horizon, &summary).await?;
        compaction.update(|now| {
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
        let Some((first, last)) = rows.first().zip(rows.last()) else {
            return Ok(AbortedSet::default());
        };
        let offsets = first.base_offset..last.end();
        self.log.aborts.overlapping(offsets, summary).await
    }

    /// The next few batches, read no faster than the limit.
    async fn step(
        &self,
        offset: Offset,
        end: Offset,
    ) -> Result<(Pin, Vec<Row>, Vec<Batch>), Damage> {
        let pin = self.log.store.pin();
        let offset = offset.max(self.log.index.local_start());
        let mut rows = if offset < end {
            self.log.index.rows(offset, end, STEP_BYTES).await?
        } else {
            Vec::new()
        };
        let bytes: u64 = rows.iter().map(Row::bytes).sum();
        let pace = self.pacer.pay(tokio::time::Instant::now(), bytes);
        let batches = tokio::join!(self.log.load(&rows), pace).0?;
        rows.truncate(batches.len());
        Ok((pin, rows, batches))
    }
}
