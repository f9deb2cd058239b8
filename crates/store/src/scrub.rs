//! Finds damage that nobody reads. A damaged journal file is marked corrupt: its live frames are copied out or fetched
//! again, as for a file that is mostly dead, and then the file is removed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use millrace_pacing::Pacer;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::journal::{JournalFile, Position};
use crate::{Store, StoreError};

const STEP_BYTES: u32 = 1 << 20;
/// After each pass the scrubber pauses for this many times as long as the pass took, and for at least `MIN_PAUSE`.
const PAUSE_FACTOR: u32 = 9;
const MIN_PAUSE: Duration = Duration::from_secs(5);
/// How often the scrubber looks for missing files.
const MISSING_FILES_INTERVAL: Duration = Duration::from_secs(2);

/// Reads a store's files in the background, and checks every checksum.
pub struct Scrubber {
    store: Arc<Store>,
    pacer: Pacer,
}

impl Scrubber {
    /// A scrubber that reads no more than `bytes_per_second`.
    pub fn new(store: Arc<Store>, bytes_per_second: u64) -> Self {
        let pacer = Pacer::new(bytes_per_second);
        Self { store, pacer }
    }

    /// Reads every file again and again, for as long as the node runs.
    pub async fn run(self) -> Infallible {
        let report = |result: Result<(), StoreError>| match result {
            Ok(()) | Err(StoreError::Stopped) => {}
            Err(error) => tracing::warn!("the data folder cannot be scrubbed: {error}"),
        };
        let passes = async {
            loop {
                let started = Instant::now();
                report(self.scrub_once().await);
                sleep(MIN_PAUSE.max(started.elapsed() * PAUSE_FACTOR)).await;
            }
        };
        let listings = async {
            loop {
                sleep(MISSING_FILES_INTERVAL).await;
                report(self.find_missing_files().await);
            }
        };
        tokio::select! {
            never = passes => never,
            never = listings => never,
        }
    }

    pub(crate) async fn scrub_once(&self) -> Result<(), StoreError> {
        self.blocking(repair_identity).await?;
        let state = &self.store.shared.state;
        let both_copies_bytes = {
            let mut state = state.lock();
            state.doubts_checkpoints = true;
            2 * state.checkpoint_log_bytes
        };
        self.pacer.pay(Instant::now(), both_copies_bytes).await;
        let mut ends = self.synced_ends().await?;
        // Or a node that is often restarted would never reach its later files.
        let first = fastrand::usize(..=ends.len());
        ends.rotate_left(first);
        for end in ends {
            match self.scrub_file(end).await {
                Err(fault) if fault.is_damage() => state.lock().mark_corrupt(end.file, &fault),
                scrubbed => scrubbed?,
            }
        }
        Ok(())
    }

    async fn scrub_file(&self, end: Position) -> Result<(), StoreError> {
        let mut next = Position::start_of(end.file);
        while next < end {
            let from = next;
            let until = end.offset.min(next.offset + STEP_BYTES);
            let step = move |store: &Store| {
                let mut file = JournalFile::open(&store.shared.journal.files, end.file)?;
                let verified = file.verify(from, until);
                if until == end.offset {
                    file.file.uncache();
                }
                verified
            };
            next = self.blocking(step).await?;
            let bytes = next.offset - from.offset;
            self.pacer.pay(Instant::now(), bytes.into()).await;
        }
        Ok(())
    }

    /// A file that is removed while it is being written would otherwise go on taking writes.
    async fn find_missing_files(&self) -> Result<(), StoreError> {
        let ends = self.synced_ends().await?;
        self.blocking(move |store| {
            let files = &store.shared.journal.files;
            let present = [files.numbers()?, files.kept_numbers()?].concat();
            let written = ends.iter().filter(|end| end.offset > 0);
            for end in written.filter(|end| present.binary_search(&end.file).is_err()) {
                let fault = StoreError::damaged(&end.path(&files.dir), "it is missing");
                store.shared.state.lock().mark_corrupt(end.file, &fault);
            }
            Ok(())
        })
        .await
    }

    async fn synced_ends(&self) -> Result<Vec<Position>, StoreError> {
        let ends = self.store.shared.state.lock().usage.ends().collect();
        self.store.sync().await.and(Ok(ends))
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.store.clone();
        let done = spawn_blocking(move || work(&store)).await;
        done.unwrap_or(Err(StoreError::Stopped))
    }
}

fn repair_identity(store: &Store) -> Result<(), StoreError> {
    let fs = &*store.shared.fs;
    let dir = &store.shared.dir;
    let faults = store.identity().faults(fs, dir);
    if let Some(fault) = faults.iter().find(|fault| fault.is_damage()) {
        tracing::warn!("{fault}; it is being written again");
        store.identity.lock().save(fs, dir)?;
    }
    Ok(())
}
