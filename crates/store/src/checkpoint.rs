//! The thread that makes changed keys durable: to the checkpoint log first, then to sled.

mod copies;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

pub use copies::CheckpointLog;
use millrace_metrics::METRICS;
use millrace_record::now_ms;
use prost::Message;

use crate::disk::{Change, Checkpoint, Tail};
use crate::erasure::{KeysWritten, patience_ms};
use crate::journal::Position;
use crate::keys::full_key;
use crate::log::Log;
use crate::shared::Shared;
use crate::shrink::{Removed, has_time};
use crate::state::Lifecycle;
use crate::table::Table;
use crate::{CHECKPOINTS, DiskSpace, ReplicaId, Space, StoreError};

/// A smaller file is not worth rolling early for the sake of space.
const MIN_FILE_BYTES: u32 = 1 << 20;
/// A checkpoint is put off by an interval for each of so many changed keys. Most of them will change again meanwhile, and
/// writing a key to sled costs about as much as the write that changed it.
const KEYS_PER_INTERVAL: usize = 500;
/// The limits on putting a checkpoint off, which bound the journal that a restart has to replay.
const MAX_INTERVALS: usize = 5;
const MAX_REPLAY_BYTES: u64 = 256 << 20;
/// sled is slow to read back, so a check of it that takes longer than this is followed by so many times the excess without one.
const SMALL_CHECK: Duration = Duration::from_millis(250);
const CHECK_PAUSE_FACTOR: u32 = 500;

pub struct Checkpointer {
    pub shared: Arc<Shared>,
    pub log: CheckpointLog,
    pub table: Table,
    pub keys_written: KeysWritten,
    pub to_shrink: SyncSender<Removed>,
}

impl Checkpointer {
    /// Takes a checkpoint at each interval and on each request, until the store is closed or abandoned.
    pub fn run(mut self) -> Result<(), StoreError> {
        let mut intervals = 0;
        let mut written_before = 0;
        let mut sled_due = Instant::now();
        loop {
            let mut state = self.shared.state.lock();
            if state.checkpoint_waiters.is_empty() && state.lifecycle == Lifecycle::Open {
                let interval = self.shared.settings.checkpoint_interval;
                self.shared.checkpoint_wanted.wait_for(&mut state, interval);
            }
            let lifecycle = state.lifecycle;
            let waiters = std::mem::take(&mut state.checkpoint_waiters);
            let is_doubted = std::mem::take(&mut state.doubts_checkpoints);
            state.checkpoint_log_bytes = self.log.extent.bytes;
            let due_after = (state.changes.len() / KEYS_PER_INTERVAL).min(MAX_INTERVALS);
            drop(state);
            if lifecycle == Lifecycle::Abandoned {
                return Ok(());
            }
            self.measure()?;
            if lifecycle == Lifecycle::Closing {
                self.take(Tail::Closed)?;
                self.shared.journal.finish()?;
                let sequence = self.log.extent.sequence;
                self.table.mark_clean_shutdown(&self.shared.dir, sequence);
                return Ok(());
            }
            intervals += 1;
            let written = self.shared.journal.written_bytes();
            let can_wait = waiters.is_empty()
                && !is_doubted
                && written - written_before < MAX_REPLAY_BYTES
                && self.shared.space() == DiskSpace::Ok;
            if can_wait && intervals < due_after {
                continue;
            }
            (intervals, written_before) = (0, written);
            self.take(Tail::Spared)?;
            if is_doubted {
                self.repair(&mut sled_due)?;
            }
            self.erase_old_values()?;
            waiters.into_iter().for_each(|waiter| _ = waiter.send(()));
        }
    }

    /// Measures the disk, which other programs may have filled or freed, and rolls the files that are due.
    pub fn measure(&self) -> Result<(), StoreError> {
        let journal = &self.shared.journal;
        let free_space = self.shared.free_space();
        free_space.key_bytes.store(self.table.bytes, Relaxed);
        free_space.measure(journal.backlog_bytes() as u64)?;
        let is_full = self.shared.space() > DiskSpace::Ok;
        let patience_ms = patience_ms(self.shared.settings.erase_within);
        self.shared.state.lock().usage.age(now_ms(), patience_ms);
        if let Some(mut kept_file) = self.shared.kept_file.try_lock() {
            kept_file.close_if_due(&mut self.shared.state.lock().usage, is_full);
        }
        // The journal moves only under this lock.
        let state = self.shared.state.lock();
        let journal_bytes = state.usage.ends().map(|end| i64::from(end.offset)).sum();
        METRICS.journal_bytes.set(journal_bytes);
        METRICS.damaged_files.set(state.usage.damaged.len() as i64);
        journal.roll_if(|end| {
            is_full && end.offset >= MIN_FILE_BYTES || state.usage.must_go(end.file)
        });
        Ok(())
    }

    /// Fails if sled has lost or changed a key, and writes both copies of the log afresh if either is damaged.
    fn repair(&mut self, sled_due: &mut Instant) -> Result<(), StoreError> {
        let started = Instant::now();
        if started >= *sled_due {
            self.table.verify()?;
            *sled_due =
                started + started.elapsed().saturating_sub(SMALL_CHECK) * CHECK_PAUSE_FACTOR;
        }
        let files = &self.shared.journal.files;
        let dir = self.shared.dir.join(CHECKPOINTS);
        let faults = CheckpointLog::faults(files, &dir, self.log.extent.sequence);
        if let Some(fault) = faults.into_iter().find(StoreError::is_damage) {
            tracing::warn!("{fault}; it is being written again");
            self.log.start_over(&self.table)?;
        }
        Ok(())
    }

    /// Rewrites the log and sled, which both keep deleted values, if erasure is due and the disk has free space.
    fn erase_old_values(&mut self) -> Result<(), StoreError> {
        let shared = &self.shared;
        let now_ms = now_ms();
        let patience_ms = patience_ms(shared.settings.erase_within);
        let is_due =
            (self.keys_written).is_overdue(now_ms, patience_ms, &mut shared.state.lock().changes);
        if is_due && shared.space() == DiskSpace::Ok {
            self.log.start_over(&self.table)?;
            let free_space = shared.free_space();
            self.table.rewrite(&shared.dir, free_space, &shared.table)?;
            self.keys_written
                .set(now_ms, &mut shared.state.lock().changes);
        }
        Ok(())
    }

    /// Takes a checkpoint, if anything has changed.
    pub fn take(&mut self, tail: Tail) -> Result<(), StoreError> {
        let Some((mut checkpoint, dead_files)) = self.cut(tail) else {
            return Ok(());
        };
        for file in &dead_files {
            let marks = full_key(ReplicaId::NODE, Space::Offsets, &file.to_be_bytes());
            let changes = &mut checkpoint.changes;
            changes.retain(|change| !change.key.starts_with(&marks));
            for pair in self.table.reader.scan(&marks, &marks) {
                let key = pair?.0;
                let value = None;
                changes.push(Change { key, value });
            }
        }
        // The journal's fsync comes first, because a key may point at any frame before the cut. In the other order:
        //
        // 1. A batch is queued in the journal, and a key is set to point at the batch.
        // 2. The checkpoint becomes durable with that key, and with `replay_from` past the batch.
        // 3. The power fails before the journal's fsync.
        // 4. After the restart the key points at bytes that were never written, and replay starts past the gap.
        self.shared.journal.sync()?;
        self.log.append(&checkpoint)?;
        self.shared.journal.record_checkpoint(checkpoint.sequence);
        // Dead files go before sled is written, because sled may need their space.
        for file in dead_files {
            if let Some(removed) = self.shared.journal.files.remove(file)?
                && has_time(&self.shared)
            {
                _ = self.to_shrink.try_send(removed);
            }
        }
        let checkpoint_bytes = checkpoint.encoded_len() as u64;
        self.shared.free_space().await_sled(checkpoint_bytes)?;
        self.table.apply(&checkpoint)?;
        {
            let mut state = self.shared.state.lock();
            state.in_checkpoint = Arc::default();
            state.usage.replay_file = Position::from(checkpoint.replay_from).file;
        }
        let least = match self.shared.space() {
            DiskSpace::Ok => self.shared.settings.checkpoint_log_bytes,
            // The log's growth must not use up the reserve.
            DiskSpace::Low | DiskSpace::Critical => self.shared.settings.checkpoint_log_bytes / 16,
        };
        if self.log.has_outgrown(least) {
            self.log.start_over(&self.table)?;
        }
        Ok(())
    }

    /// Takes the changes and the journal's position at one instant: both move only under this lock.
    ///
    /// Also returns the files that the checkpoint lets go of.
    fn cut(&self, tail: Tail) -> Option<(Checkpoint, BTreeSet<u32>)> {
        let mut guard = self.shared.state.lock();
        let state = &mut *guard;
        let mut changes = std::mem::take(&mut state.changes);
        for replica in state.changed_logs.drain() {
            if let Some(log) = state.logs.get_mut(&replica) {
                log.save(replica, &mut changes);
            }
        }
        let cut = self.shared.journal.cut();
        state.usage.reach(&cut.file_ends);
        let logged = || state.logs.values().flat_map(Log::files).collect();
        let dead_files = state.usage.save(logged, &mut changes);
        if changes.is_empty() && state.removed.is_empty() && tail == self.log.extent.tail {
            return None;
        }
        if let Some((last, _)) = changes.last_key_value() {
            state.last_stored_key = last.max(&state.last_stored_key).clone();
        }
        let changes = Arc::new(changes);
        state.in_checkpoint = changes.clone();
        let removed_replicas = state.removed.drain(..).map(|replica| replica.0).collect();
        drop(guard);
        let pairs = changes.iter().map(|(k, v)| (k.clone(), v.clone()));
        let checkpoint = Checkpoint {
            sequence: self.log.extent.sequence + 1,
            replay_from: cut.end.into(),
            changes: pairs.map(|(key, value)| Change { key, value }).collect(),
            removed_replicas,
            partial: false,
            tail: tail.into(),
        };
        Some((checkpoint, dead_files))
    }
}
