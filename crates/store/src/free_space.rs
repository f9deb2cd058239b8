//! Keeps a full disk from being fatal: says when to take no more records, and makes writes wait instead of failing.
//!
//! The reserve is for what must go on regardless: votes, commits, checkpoints and reclaiming. Other programs can take
//! the reserve too, so a little more is held in a ballast file, which is deleted when nothing else is left.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use millrace_metrics::METRICS;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::At;
use crate::{File, FileSystem, StoreError};

const BALLAST: &str = "ballast";
/// The default reserve, unless that is over a quarter of the disk.
const RESERVE_BYTES: u64 = 256 << 20;
/// What sled may write at once beyond the keys that it is given.
const SLED_BYTES: u64 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(100);

/// How much of its disk a node has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiskSpace {
    /// More than the reserve.
    #[default]
    Ok,
    /// Less than the reserve. Only records that are under way already may be stored.
    Low,
    /// Only what reclaiming and the keys need. No record may be stored.
    Critical,
}

pub struct FreeSpace {
    fs: Arc<dyn FileSystem>,
    dir: PathBuf,
    /// The reserve, besides what the keys need.
    pub reserve_bytes: u64,
    /// The size of the keys and their values.
    pub key_bytes: AtomicU64,
    /// The size of the ballast, as far as this process has made sure of it.
    ballast_bytes: Mutex<u64>,
    pub space: watch::Sender<DiskSpace>,
    /// Ends every wait.
    pub closing: AtomicBool,
}

impl FreeSpace {
    pub fn new(
        fs: Arc<dyn FileSystem>,
        dir: &Path,
        reserve_bytes: Option<u64>,
    ) -> Result<Arc<Self>, StoreError> {
        let total_bytes = fs.capacity(dir).at(dir)?.total_bytes;
        Ok(Arc::new(Self {
            fs,
            dir: dir.into(),
            reserve_bytes: reserve_bytes.unwrap_or(RESERVE_BYTES.min(total_bytes / 4)),
            key_bytes: AtomicU64::new(0),
            ballast_bytes: Mutex::new(0),
            space: watch::Sender::default(),
            closing: AtomicBool::new(false),
        }))
    }

    /// Looks at the disk, on which `pending_bytes` have yet to be written.
    pub fn measure(&self, pending_bytes: u64) -> Result<(), StoreError> {
        let base = self.reserve_bytes;
        let keys = self.key_bytes();
        // The critical threshold leaves space to rewrite one journal file. Deleting the ballast file lifts a completely
        // full disk above that threshold.
        let critical = self.least() + base * 3 / 16;
        let reserve = base + 4 * keys;
        let wanted = critical + base / 8;
        let left = self.left(pending_bytes, critical)?;
        let mut ballast_bytes = self.ballast_bytes.lock();
        let was = *self.space.borrow();
        // The margin keeps a disk at the line from passing its leaderships to and fro.
        let margin = if was == DiskSpace::Ok { 0 } else { reserve / 8 };
        let now = match left {
            left if left < critical => DiskSpace::Critical,
            left if left < reserve + margin => DiskSpace::Low,
            _ => DiskSpace::Ok,
        };
        if now != was {
            self.space.send_replace(now);
            METRICS.disk_full.set((now > DiskSpace::Ok).into());
        }
        match (was, now) {
            (DiskSpace::Ok, DiskSpace::Low | DiskSpace::Critical) => tracing::warn!(
                "the disk of {} is full, with {left} bytes left and a reserve of {reserve}, so this node takes no new records; free some space, or delete or trim topics",
                self.dir.display()
            ),
            (DiskSpace::Low | DiskSpace::Critical, DiskSpace::Ok) => {
                tracing::info!("the disk has free space again")
            }
            _ => {}
        }
        if *ballast_bytes < wanted && left > reserve + reserve / 8 + wanted {
            *ballast_bytes = wanted;
            if let Err(error) = self.fs.occupy(&self.dir.join(BALLAST), wanted) {
                let dir = self.dir.display();
                tracing::warn!("no space can be set aside in {dir}: {error}");
            }
        }
        Ok(())
    }

    /// Whether `bytes` may be copied to reclaim space. Such copies may use more of the reserve than new records.
    pub fn can_copy(&self, bytes: u64) -> Result<bool, StoreError> {
        Ok(self.left(bytes, self.least())? >= self.least())
    }

    /// What is kept for votes, commits, and starting the checkpoint log over, which writes the keys twice.
    fn least(&self) -> u64 {
        self.reserve_bytes / 16 + 2 * self.key_bytes()
    }

    fn key_bytes(&self) -> u64 {
        self.key_bytes.load(Relaxed).next_multiple_of(SLED_BYTES)
    }

    /// What would be free after `bytes` more. The ballast is deleted first if less than `least` would be.
    fn left(&self, bytes: u64, least: u64) -> Result<u64, StoreError> {
        loop {
            let capacity = self.fs.capacity(&self.dir).at(&self.dir)?;
            METRICS.disk_free_bytes.set(capacity.free_bytes as i64);
            METRICS.disk_size_bytes.set(capacity.total_bytes as i64);
            let left = capacity.free_bytes.saturating_sub(bytes);
            if left >= least || !self.drop_ballast() {
                return Ok(left);
            }
        }
    }

    /// Blocks until the disk can take `bytes` of keys, because sled does not survive a write that fails.
    pub fn await_sled(&self, bytes: u64) -> Result<(), StoreError> {
        let has_space = || match self.fs.capacity(&self.dir)?.free_bytes >= SLED_BYTES + 2 * bytes {
            true => Ok(()),
            false => Err(io::ErrorKind::StorageFull.into()),
        };
        self.insist(has_space).at(&self.dir)
    }

    /// Repeats a step while it fails for lack of space. Never use it for an fsync, whose failure may drop pages.
    pub fn insist<T>(&self, mut step: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match step() {
                Err(error) if is_lack_of_space(&error) => {
                    if !self.drop_ballast() {
                        if self.closing.load(Relaxed) {
                            return Err(error);
                        }
                        std::thread::sleep(PAUSE);
                    }
                    drop(self.measure(0));
                }
                done => return done,
            }
        }
    }

    /// Returns whether there was a ballast file.
    fn drop_ballast(&self) -> bool {
        let mut ballast_bytes = self.ballast_bytes.lock();
        *ballast_bytes = 0;
        self.fs.remove(&self.dir.join(BALLAST)).is_ok()
    }

    /// Creates a file whose writes wait for space.
    pub fn create(
        self: &Arc<Self>,
        create: impl FnMut() -> io::Result<Box<dyn File>>,
    ) -> io::Result<Box<dyn File>> {
        Ok(self.waiting(self.insist(create)?))
    }

    pub fn waiting(self: &Arc<Self>, file: Box<dyn File>) -> Box<dyn File> {
        Box::new(WaitingFile(self.clone(), file))
    }
}

pub fn is_lack_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded)
}

struct WaitingFile(Arc<FreeSpace>, Box<dyn File>);

impl File for WaitingFile {
    fn size(&self) -> io::Result<u64> {
        self.1.size()
    }

    fn read_at(&self, offset: u64, length: usize) -> io::Result<Option<Vec<u8>>> {
        self.1.read_at(offset, length)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.insist(|| self.1.write_at(offset, bytes))
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.0.insist(|| self.1.resize(bytes))
    }

    fn sync(&self) -> io::Result<()> {
        self.1.sync()
    }

    fn uncache(&self) {
        self.1.uncache();
    }
}
