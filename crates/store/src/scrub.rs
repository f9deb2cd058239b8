//! Finds damage that nobody reads. A journal file with any is condemned: what is live in it is copied out or fetched
//! again, as for a file that is mostly dead, and then it is removed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::journal::{JournalFile, Position};
use crate::store::State;
use crate::{Store, StoreError};

const STEP_BYTES: u32 = 1 << 20;
/// After each pass it rests for this many times as long as the pass took, and for at least `MIN_REST`.
const REST_FACTOR: u32 = 9;
const MIN_REST: Duration = Duration::from_secs(5);
/// How often it looks for missing files.
const ROLL_CALL: Duration = Duration::from_secs(2);

impl State {
    /// Has a file emptied, unless it has gone already.
    pub fn condemn(&mut self, file: u32, fault: &StoreError) {
        if self.usage.knows(file) && self.usage.damaged.insert(file) {
            tracing::warn!("{fault}; what is needed of it will be fetched from other nodes");
        }
    }
}

async fn pay(bytes: u64, bytes_per_second: u64) {
    sleep(Duration::from_secs_f64(
        bytes as f64 / bytes_per_second as f64,
    ))
    .await;
}

impl Store {
    /// Whether any file that is known to be damaged is still needed.
    pub fn is_damaged(&self) -> bool {
        !self.shared.state.lock().usage.damaged.is_empty()
    }

    /// Reads every file again and again, at `bytes_per_second`, for as long as the node runs.
    pub async fn scrub(self: Arc<Self>, bytes_per_second: u64) -> Infallible {
        let report = |result: Result<(), StoreError>| match result {
            Ok(()) | Err(StoreError::Stopped) => {}
            Err(error) => tracing::warn!("the data folder cannot be scrubbed: {error}"),
        };
        let passes = async {
            loop {
                let started = Instant::now();
                report(self.scrub_once(bytes_per_second).await);
                sleep(MIN_REST.max(started.elapsed() * REST_FACTOR)).await;
            }
        };
        let roll_calls = async {
            loop {
                sleep(ROLL_CALL).await;
                report(self.call_roll().await);
            }
        };
        tokio::select! {
            never = passes => never,
            never = roll_calls => never,
        }
    }

    pub(crate) async fn scrub_once(
        self: &Arc<Self>,
        bytes_per_second: u64,
    ) -> Result<(), StoreError> {
        self.blocking(Self::mend_identity).await?;
        let checkpoint_log_bytes = {
            let mut state = self.shared.state.lock();
            state.doubts_checkpoints = true;
            state.checkpoint_log_bytes
        };
        pay(2 * checkpoint_log_bytes, bytes_per_second).await;
        let mut ends = self.synced_ends().await?;
        // Or a node that is often restarted would never reach its later files.
        let first = fastrand::usize(..=ends.len());
        ends.rotate_left(first);
        for end in ends {
            match self.scrub_file(end, bytes_per_second).await {
                Err(fault) if fault.is_damage() => {
                    self.shared.state.lock().condemn(end.file, &fault)
                }
                scrubbed => scrubbed?,
            }
        }
        Ok(())
    }

    async fn scrub_file(
        self: &Arc<Self>,
        end: Position,
        bytes_per_second: u64,
    ) -> Result<(), StoreError> {
        let mut next = Position::start_of(end.file);
        while next < end {
            let (from, until) = (next, end.offset.min(next.offset + STEP_BYTES));
            let step = move |store: &Self| {
                let mut file = JournalFile::open(&store.shared.journal.files, end.file)?;
                let verified = file.verify(from, until);
                if until == end.offset {
                    file.file.uncache();
                }
                verified
            };
            next = self.blocking(step).await?;
            pay((next.offset - from.offset).into(), bytes_per_second).await;
        }
        Ok(())
    }

    /// A file that is removed while it is being written would otherwise go on taking writes.
    async fn call_roll(self: &Arc<Self>) -> Result<(), StoreError> {
        let ends = self.synced_ends().await?;
        self.blocking(move |store| {
            let files = &store.shared.journal.files;
            let present = [files.numbers()?, files.kept_numbers()?].concat();
            for end in ends
                .iter()
                .filter(|end| end.offset > 0 && present.binary_search(&end.file).is_err())
            {
                let fault = StoreError::damaged(&end.path(&files.dir), "it is missing");
                store.shared.state.lock().condemn(end.file, &fault);
            }
            Ok(())
        })
        .await
    }

    async fn synced_ends(&self) -> Result<Vec<Position>, StoreError> {
        let ends = self.shared.state.lock().usage.ends().collect();
        self.sync().await.and(Ok(ends))
    }

    fn mend_identity(&self) -> Result<(), StoreError> {
        let faults = self.identity().faults(&*self.fs, &self.shared.dir);
        faults
            .iter()
            .find(|fault| fault.is_damage())
            .map_or(Ok(()), |fault| {
                tracing::warn!("{fault}; it is being written again");
                self.identity.lock().save(&*self.fs, &self.shared.dir)
            })
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        let done = spawn_blocking(move || work(&store)).await;
        done.unwrap_or(Err(StoreError::Stopped))
    }
}
