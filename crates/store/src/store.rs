//! The store as its users see it.

mod settings;
mod shared;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::Bytes;
use millrace_record::NodeId;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

pub use self::settings::StoreSettings;
pub(crate) use self::shared::{Phase, Shared, State};
use crate::checkpoint::Checkpointer;
use crate::disk::Tail;
use crate::erasure::KeysWritten;
use crate::error::At;
use crate::journal::{Journal, Leftover, Verify};
use crate::kept::Keeper;
use crate::keys::{ChangeMap, PREFIX_BYTES, full_key};
use crate::log::Log;
use crate::recovery::recover;
use crate::room::Room;
use crate::shrink;
use crate::table::TableReader;
use crate::{
    Changes, EntryId, FileSystem, Frame, Fullness, Identity, Location, LogSummary, ReplicaId,
    Space, StoreError, aside,
};

/// A bulk copy gives way to fresh writes while the journal has this much to sync.
const COPYING_BACKLOG_BYTES: usize = 8 << 20;

/// An open data folder. Dropping it without [`close`](Self::close) is as safe as a crash.
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    pub(crate) fs: Arc<dyn FileSystem>,
    pub(crate) identity: Mutex<Identity>,
    /// The checkpointer's is the last.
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
        let lock = fs
            .lock(dir)
            .at(dir)?
            .ok_or_else(|| StoreError::InUse { dir: dir.into() })?;
        let room = Room::new(fs.clone(), dir, settings.reserve_bytes)?;
        // What is live in a file must fit the reserve, or a full disk could not empty it.
        settings.journal_file_bytes = settings
            .journal_file_bytes
            .min(room.reserve_bytes as usize / 4);
        aside::finish(&*fs, dir)?;
        let may_salvage = aside::has_label(&*fs, dir, aside::Label::Alone)?;
        let is_set_aside = |fault: &StoreError| {
            fault.is_damage() && settings.can_be_refilled
                || fault.is_journal_damage() && may_salvage
        };
        let found = match recover(&fs, dir, node, room.clone(), &settings) {
            Err(fault) if is_set_aside(&fault) => {
                tracing::error!("{fault}");
                aside::begin(&*fs, dir).and_then(|()| aside::finish(&*fs, dir))?;
                recover(&fs, dir, node, room, &settings)?
            }
            recovered => recovered?,
        };
        let shared = Arc::new(Shared {
            dir: dir.into(),
            journal: Journal::new(
                found.files,
                &settings,
                found.synced,
                found.next_file,
                found.log.extent.sequence,
            ),
            settings,
            state: Mutex::new(found.state),
            keeper: Mutex::new(Keeper {
                next_file: found.next_kept_file,
                open: None,
            }),
            checkpoint_wanted: Condvar::new(),
            table: Arc::new(RwLock::new(found.table.reader.clone())),
            failure: watch::Sender::new(None),
        });
        let store = Self {
            shared: shared.clone(),
            fs,
            identity: found.identity.into(),
            threads: Mutex::default(),
            _lock: lock,
        };
        let (to_shrink, removed) = sync_channel(shared.settings.max_shrinking_files);
        let its = shared.clone();
        // After `store`, so that on an error its sender goes before `store` waits for the threads.
        let mut checkpointer = Checkpointer {
            shared: shared.clone(),
            keys_written: KeysWritten::load(&found.table.reader)?,
            log: found.log,
            table: found.table,
            to_shrink,
        };
        store.spawn("shrink", move || {
            shrink::shrink_each(&its, removed);
            Ok(())
        })?;
        store.spawn("journal", move || {
            shared
                .journal
                .write_until_stopped(found.next_file, shared.settings.cache_bytes)
        })?;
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
        let thread = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || {
                if let Err(error) =
                    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(StoreError::Stopped))
                {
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
        identity.save(&*self.fs, &self.shared.dir)
    }

    /// Queues a frame and changes its replica's log to match. It can be read at once, and is written with the next
    /// [`flush`](Self::flush) or checkpoint.
    pub fn append(&self, frame: Frame) -> Result<Location, StoreError> {
        let mut state = self.shared.state.lock();
        // The last checkpoint says that no frame follows it.
        if state.phase == Phase::Closing {
            return Err(StoreError::Stopped);
        }
        let log = state.log_to_change(frame.replica);
        log.check(&frame)?;
        let location = self.shared.journal.append(frame.clone());
        log.record(&frame, location);
        state.usage.record(&frame, location);
        Ok(location)
    }

    /// Calls `done`, which must not block, once every frame appended so far is synced or never will be.
    pub fn flush(&self, done: impl FnOnce(Result<(), StoreError>) + Send + 'static) {
        self.shared.journal.flush(Box::new(done));
    }

    /// Resolves once every frame appended so far is synced.
    pub async fn sync(&self) -> Result<(), StoreError> {
        let (done, result) = oneshot::channel();
        self.flush(move |result| drop(done.send(result)));
        result.await.unwrap_or(Err(StoreError::Stopped))
    }

    /// The frames at `locations`. It fails if a frame or its batch is damaged.
    pub async fn read(&self, locations: &[Location]) -> Result<Vec<Frame>, StoreError> {
        self.read_all(locations, Verify::FrameAndBatch).await
    }

    /// The frames at `locations` as they were stored, even if a batch was damaged before that. Only for applying a log.
    pub async fn read_as_stored(&self, locations: &[Location]) -> Result<Vec<Frame>, StoreError> {
        self.read_all(locations, Verify::Frame).await
    }

    /// Which Raft entry lies at `location`, even if its body is damaged.
    pub async fn entry_at(&self, location: Location) -> Option<EntryId> {
        self.shared.journal.entry_at(location).await
    }

    /// What is left of a frame that does not read as intact.
    pub async fn leftover(&self, location: Location) -> Result<Leftover, StoreError> {
        let files = self.shared.journal.files.clone();
        let reading = tokio::task::spawn_blocking(move || Leftover::read(&files, location));
        reading.await.unwrap_or(Err(StoreError::Stopped))
    }

    async fn read_all(
        &self,
        locations: &[Location],
        verify: Verify,
    ) -> Result<Vec<Frame>, StoreError> {
        let (frames, damage) = self.read_and_condemn(locations, verify).await?;
        damage.map_or_else(|| Ok(frames.into_iter().flatten().collect()), Err)
    }

    /// The frames at `locations`, with `None` for each that is damaged or holds a damaged batch.
    pub async fn read_intact(
        &self,
        locations: &[Location],
    ) -> Result<Vec<Option<Frame>>, StoreError> {
        let read = self.read_and_condemn(locations, Verify::FrameAndBatch);
        Ok(read.await?.0)
    }

    /// Says that the frames at `locations` will soon be read.
    pub fn anticipate(&self, locations: Vec<Location>) {
        self.shared.journal.anticipate(locations);
    }

    async fn read_and_condemn(
        &self,
        locations: &[Location],
        verify: Verify,
    ) -> Result<(Vec<Option<Frame>>, Option<StoreError>), StoreError> {
        let read = self.shared.journal.read(locations, verify).await?;
        for (&file, fault) in &read.damage {
            self.shared.state.lock().condemn(file, fault);
        }
        Ok((read.frames, read.damage.into_values().next()))
    }

    /// A replica's log at a glance. One that was never written to is empty.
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
        self.shared
            .state
            .lock()
            .logs
            .get(&replica)
            .map(look)
            .unwrap_or_default()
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
        {
            let state = self.shared.state.lock();
            for layer in [&*state.in_checkpoint, &state.changes] {
                let changes = layer
                    .range(from.clone()..)
                    .take_while(|(key, _)| key.starts_with(&prefix));
                found.extend(changes.map(|(key, value)| (key.clone(), value.clone())));
            }
        }
        let table = self.shared.table.clone();
        let merge = move |table: &TableReader| {
            let deletions = found.values().filter(|value| value.is_none()).count();
            for pair in table
                .scan(&prefix, &from)
                .take(limit.saturating_add(deletions))
            {
                let (key, value) = pair?;
                found.entry(key).or_insert(Some(value));
            }
            let live = found
                .into_iter()
                .filter_map(|(key, value)| Some((key.slice(PREFIX_BYTES..), value?)));
            Ok(live.take(limit).collect())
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
            if state.phase != Phase::Open {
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

    /// How much is appended and not yet synced. Callers keep it bounded.
    pub fn backlog_bytes(&self) -> usize {
        self.shared.journal.backlog_bytes()
    }

    /// Resolves once the backlog is below `bytes`.
    pub async fn backlog_below(&self, bytes: usize) {
        self.shared.journal.backlog_below(bytes).await;
    }

    /// Resolves when a bulk copy may append some more: once fresh writes leave room, and at the latest once all that was
    /// queued before this call is synced, so that a disk which is never idle cannot starve the copy.
    pub async fn await_turn(&self) {
        tokio::select! {
            biased;
            () = self.backlog_below(COPYING_BACKLOG_BYTES) => {}
            // A failure stops the next append too.
            _ = self.sync() => {}
        }
    }

    /// A number that rises whenever frames have been synced, and that no crash takes back.
    pub fn synced(&self) -> u64 {
        self.shared.journal.synced()
    }

    /// How much of the disk is left.
    pub fn fullness(&self) -> Fullness {
        self.shared.fullness()
    }

    /// The same, as it changes.
    pub fn watch_fullness(&self) -> watch::Receiver<Fullness> {
        self.shared.journal.files.room.fullness.subscribe()
    }

    /// How long the journal has been waiting for the disk.
    pub fn stalled_for(&self) -> Duration {
        self.shared.journal.stalled_for()
    }

    /// Resolves if a write or a sync fails. Nothing is acknowledged after that, and the node must stop.
    pub async fn failed(&self) -> StoreError {
        let mut failure = self.shared.failure.subscribe();
        let failure = failure.wait_for(Option::is_some).await;
        failure
            .ok()
            .and_then(|failure| failure.clone())
            .unwrap_or(StoreError::Stopped)
    }

    /// Takes a last checkpoint and stops, so that the next opening need not rebuild anything. Blocks.
    pub fn close(&self) -> Result<(), StoreError> {
        self.shared.journal.files.room.closing.store(true, Relaxed);
        {
            let mut state = self.shared.state.lock();
            if state.phase == Phase::Open {
                state.phase = Phase::Closing;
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
        self.threads
            .get_mut()
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
