//! The journal: one write-ahead log for all replicas. One thread writes it, with one fsync for each group commit.

mod file;
mod flips;
mod format;
mod leftover;
mod queue;
mod reader;
mod reads_under_way;
mod replay;
mod scavenge;
mod slabs;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use file::JournalFile;
pub use flips::correct_headers;
pub use format::{FIRST_KEPT_FILE, FRAME_HEADER_BYTES, Frame, Kind, Location, Position, Salt};
pub use leftover::Leftover;
use parking_lot::{Condvar, Mutex};
use queue::Queue;
pub use queue::{Cut, Waiter};
pub use reader::Verify;
use reads_under_way::ReadsUnderWay;
pub use replay::{Replayed, replay};
pub use scavenge::{frame_at, scavenge};
pub use slabs::direct_buffer;
use tokio::sync::{Notify, Semaphore};

use crate::error::At;
use crate::free_space::FreeSpace;
use crate::{File, FileSystem, StoreError, StoreSettings};

/// Reads that may be at the disk at once.
const CONCURRENT_READS: usize = 8;

/// The journal's folder.
#[derive(Clone)]
pub struct Files {
    pub fs: Arc<dyn FileSystem>,
    pub dir: PathBuf,
    pub salt: Salt,
    pub free_space: Arc<FreeSpace>,
}

impl Files {
    /// The numbers of the files of fresh writes that exist, in order.
    pub fn numbers(&self) -> Result<Vec<u32>, StoreError> {
        self.numbers_of(".journal")
    }

    /// The numbers of the files of frames that were copied forward, in order.
    pub fn kept_numbers(&self) -> Result<Vec<u32>, StoreError> {
        let numbers = self.numbers_of(".kept")?.into_iter();
        let numbers = numbers.filter_map(|number| number.checked_add(FIRST_KEPT_FILE));
        Ok(numbers.collect())
    }

    /// A removal that a crash undoes is made again at the next opening. The space is free once the result is dropped.
    pub fn remove(&self, number: u32) -> Result<Option<Box<dyn File>>, StoreError> {
        let path = Position::start_of(number).path(&self.dir);
        let file = self.fs.open(&path).ok().flatten();
        match self.fs.remove(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            removed => removed.at(&path).map(|()| file),
        }
    }

    fn numbers_of(&self, extension: &str) -> Result<Vec<u32>, StoreError> {
        let names = match self.fs.list(&self.dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            listed => listed.at(&self.dir)?,
        };
        let number = |name: &String| name.strip_suffix(extension)?.parse().ok();
        let mut numbers = Vec::from_iter(names.iter().filter_map(number));
        numbers.sort_unstable();
        Ok(numbers)
    }
}

pub struct Journal {
    pub files: Files,
    queue: Mutex<Queue>,
    /// Wakes the writer.
    work: Condvar,
    /// Wakes those who wait for the backlog to shrink.
    drained: Notify,
    disk_reads: Arc<Semaphore>,
    reads_under_way: Arc<ReadsUnderWay>,
    written_bytes: AtomicU64,
    /// The end of the last synced write that has frames.
    synced: AtomicU64,
}

impl Journal {
    /// A journal that is synced up to `synced`, and goes on in the new file `file`.
    pub fn new(
        files: Files,
        settings: &StoreSettings,
        synced: Position,
        file: u32,
        checkpoint: u64,
    ) -> Self {
        Self {
            files,
            queue: Mutex::new(Queue::new(settings, synced, file, checkpoint)),
            work: Condvar::new(),
            drained: Notify::new(),
            disk_reads: Arc::new(Semaphore::new(CONCURRENT_READS)),
            reads_under_way: Arc::default(),
            written_bytes: AtomicU64::new(0),
            synced: AtomicU64::new(synced.into()),
        }
    }

    /// Queues a frame, which can be read from then on.
    pub fn append(&self, frame: Frame) -> Location {
        self.queue.lock().push(frame)
    }

    /// Has the frames queued so far written, and calls `waiter` once they are synced.
    pub fn flush(&self, waiter: Waiter) {
        let ready = self.queue.lock().wait(waiter);
        match ready {
            Some((waiter, result)) => waiter(result),
            None => drop(self.work.notify_one()),
        }
    }

    /// Blocks until the frames queued so far are synced.
    pub fn sync(&self) -> Result<(), StoreError> {
        let (done, result) = std::sync::mpsc::sync_channel(1);
        self.flush(Box::new(move |result| drop(done.send(result))));
        result.recv().unwrap_or(Err(StoreError::Stopped))
    }

    /// Ends the write that is being gathered, so that replay can start after it.
    pub fn cut(&self) -> Cut {
        self.queue.lock().cut()
    }

    /// Rolls the open file early if its end passes `test`, so that the file can be reclaimed.
    pub fn roll_if(&self, test: impl FnOnce(Position) -> bool) {
        self.queue.lock().roll_if(test);
        self.work.notify_one();
    }

    /// Has later writes say that this checkpoint is synced.
    pub fn record_checkpoint(&self, sequence: u64) {
        self.queue.lock().record_checkpoint(sequence);
        self.work.notify_one();
    }

    /// Ends with a write that vouches for all the others, syncs it, and cuts off the file's spare length.
    pub fn finish(&self) -> Result<(), StoreError> {
        let end = {
            let mut queue = self.queue.lock();
            queue.push_empty();
            queue.cut().end
        };
        self.sync()?;
        let path = end.path(&self.files.dir);
        let file = self.files.fs.open(&path).at(&path)?;
        file.map_or(Ok(()), |file| file.resize(end.offset.into()))
            .at(&path)
    }

    /// Fails everything that waits, now and later, and ends the writer.
    pub fn stop(&self, reason: StoreError) {
        let waiters = self.queue.lock().stop(reason.clone());
        for waiter in waiters {
            waiter(Err(reason.clone()));
        }
        self.work.notify_one();
        self.drained.notify_waiters();
    }

    /// How much has been written since the journal was opened.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    pub fn synced(&self) -> u64 {
        self.synced.load(Relaxed)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.queue.lock().backlog_bytes
    }

    pub async fn backlog_below(&self, bytes: usize) {
        loop {
            let drained = self.drained.notified();
            if self.backlog_bytes() < bytes {
                return;
            }
            drained.await;
        }
    }

    /// How long the oldest write or read that is at the disk has been there.
    pub fn stalled_for(&self) -> Duration {
        let writing = self.queue.lock().writing.as_ref().map(|(_, since)| *since);
        let reading = self.reads_under_way.oldest();
        let oldest = writing.into_iter().chain(reading).min();
        oldest.map_or(Duration::ZERO, |since| since.elapsed())
    }
}
