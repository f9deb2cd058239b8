//! The store as its users see it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;

use bytes::Bytes;
use millrace_record::NodeId;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use crate::checkpoint::Checkpointer;
use crate::disk::Tail;
use crate::erasure::KeysWritten;
use crate::error::At;
use crate::free_space::FreeSpace;
use crate::journal::Journal;
use crate::kept::KeptFile;
use crate::keys::{ChangeMap, PREFIX_BYTES, full_key};
use crate::log::Log;
use crate::recovery::recover;
use crate::shared::Shared;
use crate::state::Lifecycle;
use crate::table::TableReader;
use crate::{
    Changes, DiskStatus, EntryId, FileSystem, Frame, FrameReader, Identity, Location, LogSummary,
    Pin, ReplicaId, SetAside, Space, StoreError, StoreSettings, aside, shrink,
};

/// An open data folder. Dropping it without [`close`](Self::close) is as safe as a crash.
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    pub(crate) identity: Mutex<Identity>,
    /// The checkpointer's thread is the last.
    threads: Mutex<Vec<JoinHandle<()>>>,
    _lock: Box<dyn Send + Sync>,
}

impl Store {
    /// Opens or creates `node`'s folder, and recovers whatever was acknowledged. Blocks.
    pub fn open(
        fs: Arc<dyn FileSystem>,
        dir: &Path,
        node: NodeId,
        mut settings: StoreSettings,
    ) -> Result<Arc<Self>, StoreError> {
        fs.create_dir(dir).at(dir)?;
        let lock = fs.lock(dir).at(dir)?;
        let lock = lock.ok_or_else(|| StoreError::InUse { dir: dir.into() })?;
        let free_space = FreeSpace::new(fs.clone(), dir, settings.reserve_bytes)?;
        // What is live in a file must fit the reserve, or a full disk could not empty the file.
        let max_file_bytes = free_space.reserve_bytes as usize / 4;
        settings.journal_file_bytes = settings.journal_file_bytes.min(max_file_bytes);
        aside::finish(&*fs, dir)?;
        let may_salvage = aside::has_label(&*fs, dir, aside::Label::Alone)?;
        let is_set_aside = |fault: &StoreError| {
            fault.is_damage() && settings.can_be_refilled
                || fault.is_journal_damage() && may_salvage
        };
        let found = match recover(&fs, dir, node, free_space.clone(), &settings) {
            Err(fault) if is_set_aside(&fault) => {
                tracing::error!("{fault}");
                aside::begin(&*fs, dir).and_then(|()| aside::finish(&*fs, dir))?;
                recover(&fs, dir, node, free_space, &settings)?
            }
            recovered => recovered?,
        };
        let table = &found.table.reader;
        let keys_written = table.guard(|| KeysWritten::load(table))?;
        let next_file = found.next_file;
        let sequence = found.log.extent.sequence;
        let shared = Arc::new(Shared {
            dir: dir.into(),
            fs,
            journal: Journal::new(found.files, &settings, found.synced, next_file, sequence),
            state: Mutex::new(found.state),
            kept_file: Mutex::new(KeptFile {
                max_bytes: settings.journal_file_bytes,
                next_file: found.next_kept_file,
                open: None,
            }),
            settings,
            checkpoint_wanted: Condvar::new(),
            table: Arc::new(RwLock::new(found.table.reader.clone())),
            failure: watch::Sender::new(None),
        });
        let store = Self {
            shared: shared.clone(),
            identity: found.identity.into(),
            threads: Mutex::default(),
            _lock: lock,
        };
        let (to_shrink, removed) = sync_channel(shared.settings.max_shrinking_files);
        let for_shrinking = shared.clone();
        let cache_bytes = shared.settings.cache_bytes;
        // After `store`, so that on an error its sender goes before `store` waits for the threads.
        let mut checkpointer = Checkpointer {
            shared: shared.clone(),
            keys_written,
            log: found.log,
            table: found.table,
            to_shrink,
        };
        store.spawn("shrink", move || {
            shrink::shrink_each(&for_shrinking, removed);
            Ok(())
        })?;
        let write = move || shared.journal.write_until_stopped(next_file, cache_bytes);
        store.spawn("journal", write)?;
        checkpointer.take(Tail::Spared)?;
        for number in found.stray_files {
            store.shared.journal.files.remove(number)?;
        }
        checkpointer.measure()?;
        store.spawn("checkpoint", move || checkpointer.run())?;
        Ok(Arc::new(store))
    }

    fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() -> Result<(), StoreError> + Send + 'static,
    ) -> Result<(), StoreError> {
        let shared = self.shared.clone();
        let builder = std::thread::Builder::new().name(name.into());
        let thread = builder.spawn(move || {
            let ended = catch_unwind(AssertUnwindSafe(work));
            if let Err(error) = ended.unwrap_or(Err(StoreError::Stopped)) {
                shared.fail(error);
            }
        });
        self.threads.lock().push(thread.at(&self.shared.dir)?);
        Ok(())
    }

    /// Whose folder this is.
    pub fn identity(&self) -> Identity {
        *self.identity.lock()
    }

    /// Records, durably, the cluster that the folder belongs to. Blocks.
    pub fn set_cluster(&self, cluster: Uuid) -> Result<(), StoreError> {
        let mut identity = self.identity.lock();
        identity.cluster = Some(cluster);
        identity.save(&*self.shared.fs, &self.shared.dir)
    }

    /// Queues a frame and changes its replica's log to match. The frame can be read at once, and is written with the
    /// next [`flush`](Self::flush) or checkpoint.
    pub fn append(&self, frame: Frame) -> Result<Location, StoreError> {
        let mut state = self.shared.state.lock();
        // The last checkpoint says that no frame follows it.
        if state.lifecycle == Lifecycle::Closing {
            return Err(StoreError::Stopped);
        }
        let log = state.log_to_change(frame.replica);
        log.check(&frame)?;
        let location = self.shared.journal.append(frame.clone());
        log.record(&frame, location);
        state.usage.record(&frame, location);
        Ok(location)
    }

    /// Calls `done`, which must not block, once every frame appended so far is fsynced or never will be.
    pub fn flush(&self, done: impl FnOnce(Result<(), StoreError>) + Send + 'static) {
        self.shared.journal.flush(Box::new(done));
    }

    /// Resolves once every frame appended so far is fsynced.
    pub async fn sync(&self) -> Result<(), StoreError> {
        self.shared.sync().await
    }

    /// The reader of frames.
    pub fn frames(&self) -> FrameReader<'_> {
        let shared = &self.shared;
        FrameReader { shared }
    }

    /// The disk's backlog and free space.
    pub fn disk(&self) -> DiskStatus<'_> {
        let shared = &self.shared;
        DiskStatus { shared }
    }

    /// The folders that earlier incarnations of the node have left.
    pub fn set_aside(&self) -> SetAside<'_> {
        let shared = &self.shared;
        SetAside { shared }
    }

    /// Take a pin before looking up a location, or appending a frame that a key is to hold, and keep it until done.
    pub fn pin(&self) -> Pin {
        self.shared.state.lock().usage.pin()
    }

    /// Writes and syncs copies of `frames`. Keep a [pin](Self::pin) until keys hold them.
    pub async fn copy_forward(&self, frames: Vec<Frame>) -> Result<Vec<Location>, StoreError> {
        let shared = self.shared.clone();
        let copying = tokio::task::spawn_blocking(move || {
            let mut kept_file = shared.kept_file.lock();
            kept_file.copy(&frames, &shared.journal.files, &shared.state)
        });
        copying.await.unwrap_or(Err(StoreError::Stopped))
    }

    /// A replica's log at a glance. A log that was never written to is empty.
    pub fn log(&self, replica: ReplicaId) -> LogSummary {
        self.with_log(replica, Log::summary)
    }

    /// Where a replica's entries in `indexes` lie, up to the one that reaches `max_bytes`.
    pub fn entries(
        &self,
        replica: ReplicaId,
        indexes: Range<u64>,
        max_bytes: u64,
    ) -> Vec<Location> {
        self.with_log(replica, |log| log.locations(indexes, max_bytes))
    }

    /// The last index to purge so that no more than `entries` entries and `bytes` bytes are left, if any.
    pub fn purge_point(&self, replica: ReplicaId, entries: u64, bytes: u64) -> Option<u64> {
        self.with_log(replica, |log| log.purge_point(entries, bytes))
    }

    pub(crate) fn with_log<T: Default>(
        &self,
        replica: ReplicaId,
        look: impl FnOnce(&Log) -> T,
    ) -> T {
        let state = self.shared.state.lock();
        state.logs.get(&replica).map(look).unwrap_or_default()
    }

    /// Changes keys. They can be read at once, and are durable after the next checkpoint.
    pub fn commit(&self, changes: Changes) {
        self.shared.state.lock().commit(changes);
    }

    /// Commits `changes`, and in the same checkpoint drops their replica's entries up to and including `through`.
    /// The frames stay where they are.
    pub fn commit_and_purge(&self, changes: Changes, through: EntryId) {
        let mut state = self.shared.state.lock();
        state.log_to_change(changes.replica).purge(through);
        state.commit(changes);
    }

    /// Drops a replica's entries up to and including `through`, if the log has that entry, at the next checkpoint.
    pub fn purge(&self, replica: ReplicaId, through: u64) {
        if let Some(id) = self.with_log(replica, |log| log.id_at(through)) {
            self.commit_and_purge(Changes::new(replica), id);
        }
    }

    /// Forgets a stopped replica's log and keys, durably after the next checkpoint. Release its frames first.
    pub fn remove(&self, replica: ReplicaId) {
        let mut state = self.shared.state.lock();
        state.logs.remove(&replica);
        state.usage.erase_commands(replica);
        state.removed.push(replica);
    }

    /// One key's value.
    pub async fn get(
        &self,
        replica: ReplicaId,
        space: Space,
        key: &[u8],
    ) -> Result<Option<Bytes>, StoreError> {
        let first = self.scan(replica, space, key, 1).await?.pop();
        Ok(first.and_then(|(found, value)| (found == key).then_some(value)))
    }

    /// Up to `limit` keys of one space with their values, in order, from `from` on.
    pub async fn scan(
        &self,
        replica: ReplicaId,
        space: Space,
        from: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let from = full_key(replica, space, from);
        let prefix = from.slice(..PREFIX_BYTES);
        let mut found = ChangeMap::new();
        let may_be_stored = {
            let state = self.shared.state.lock();
            for layer in [&*state.in_checkpoint, &state.changes] {
                let changes = layer.range(from.clone()..);
                let changes = changes.take_while(|(key, _)| key.starts_with(&prefix));
                found.extend(changes.map(|(key, value)| (key.clone(), value.clone())));
            }
            from <= state.last_stored_key
        };
        let live = move |found: ChangeMap| {
            let pairs = found.into_iter();
            let live = pairs.filter_map(|(key, value)| Some((key.slice(PREFIX_BYTES..), value?)));
            live.take(limit).collect()
        };
        // So a new replica, whose id is above all before it, opens without waiting for another thread.
        if !may_be_stored {
            return Ok(live(found));
        }
        let table = self.shared.table.clone();
        let merge = move |table: &TableReader| {
            let deletions = found.values().filter(|value| value.is_none()).count();
            let stored = table.scan(&prefix, &from);
            for pair in stored.take(limit.saturating_add(deletions)) {
                let (key, value) = pair?;
                found.entry(key).or_insert(Some(value));
            }
            Ok(live(found))
        };
        let scan = tokio::task::spawn_blocking(move || {
            let table = table.read();
            table.guard(|| merge(&table))
        });
        let scanned = scan.await.map_err(|_| StoreError::Stopped)?;
        scanned.inspect_err(|error| self.shared.fail(error.clone()))
    }

    /// Resolves once everything appended and committed so far is durable.
    pub async fn checkpoint(&self) -> Result<(), StoreError> {
        let (done, result) = oneshot::channel();
        {
            let mut state = self.shared.state.lock();
            if state.lifecycle != Lifecycle::Open {
                return Err(StoreError::Stopped);
            }
            state.checkpoint_waiters.push(done);
        }
        self.shared.checkpoint_wanted.notify_one();
        result.await.map_err(|_| StoreError::Stopped)
    }

    /// Reads back every key. If sled has lost or changed one, the store stops, and opening it again rebuilds sled.
    pub async fn verify_keys(&self) -> Result<(), StoreError> {
        self.shared.state.lock().doubts_checkpoints = true;
        self.checkpoint().await
    }

    /// Resolves if a write or a sync fails. Nothing is acknowledged after that, and the node must stop.
    pub async fn failed(&self) -> StoreError {
        let mut failure = self.shared.failure.subscribe();
        let failure = failure.wait_for(Option::is_some).await;
        let failure = failure.ok().and_then(|failure| failure.clone());
        failure.unwrap_or(StoreError::Stopped)
    }

    /// Takes a last checkpoint and stops, so that the next opening need not rebuild anything. Blocks.
    pub fn close(&self) -> Result<(), StoreError> {
        self.shared.free_space().closing.store(true, Relaxed);
        {
            let mut state = self.shared.state.lock();
            if state.lifecycle == Lifecycle::Open {
                state.lifecycle = Lifecycle::Closing;
            }
        }
        self.shared.checkpoint_wanted.notify_one();
        let checkpointer = self.threads.lock().pop();
        checkpointer.map(JoinHandle::join);
        self.shared.abandon(StoreError::Stopped);
        self.shared.failure.borrow().clone().map_or(Ok(()), Err)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.shared.abandon(StoreError::Stopped);
        for thread in self.threads.get_mut().drain(..) {
            drop(thread.join());
        }
    }
}
