//! The thread that writes and fsyncs the journal.
//!
//! This is group commit: the frames that all replicas queue while one write is at the disk go out together as the next
//! write, and share one fsync.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use millrace_metrics::METRICS;

use super::format::WriteHeader;
use super::queue::GroupCommit;
use super::slabs::Slabs;
use super::{Journal, Position};
use crate::error::At;
use crate::{File, SECTOR_BYTES, StoreError};

/// After this long without a write, an empty write follows, so that later damage to the last cannot pass for a torn write.
const PAUSE: Duration = Duration::from_millis(100);
/// The disk's free space is looked at after this much has been written.
const MEASURE_BYTES: usize = 256 << 10;

/// The file that is being written.
///
/// The file is durably longer than any write that has begun. So a crash leaves zeros after the last write, and a file
/// that ends in or just after a write has been cut short.
struct Growing {
    file: Box<dyn File>,
    bytes: u64,
    /// How far the file is lengthened beyond a write.
    spare: u64,
}

impl Growing {
    fn append(&mut self, write: &GroupCommit, bytes: &[u8]) -> io::Result<()> {
        let start = u64::from(write.start.offset);
        let end = start + bytes.len() as u64;
        let fits = end + SECTOR_BYTES as u64 <= self.bytes;
        // Ahead of need, so that the new length shares this write's sync.
        if end + self.spare / 2 > self.bytes {
            self.bytes = end + self.spare;
            self.file.resize(self.bytes)?;
        }
        if !fits {
            self.file.sync()?;
        }
        self.file.write_at(start, bytes)?;
        // This fsync is where a write becomes durable. No waiter of the group commit is told before it. Otherwise:
        //
        // 1. The leader and one follower report an entry as stored, while the entry is only in their disks' caches.
        // 2. The entry commits, and its producer gets an acknowledgement.
        // 3. Both nodes lose power, and restart without the entry.
        // 4. Any of the three replicas can win the next election, and the acknowledged record is gone.
        self.file.sync()?;
        if write.rolls {
            self.file.resize(end)?;
        }
        Ok(())
    }
}

impl Journal {
    /// Writes whatever waits, starting in the new file `first_file`, until the journal is stopped.
    ///
    /// A write waits for space. After any other failure the write is never tried again, because the kernel may have
    /// dropped the pages that it failed on.
    pub fn write_until_stopped(
        &self,
        first_file: u32,
        cache_bytes: usize,
    ) -> Result<(), StoreError> {
        let mut file = self.create_file(first_file)?;
        let mut unmeasured = 0;
        let mut slabs = Slabs::new(cache_bytes);
        while let Some((write, checkpoint)) = self.next_write() {
            // A write that rolls the journal says that the next file exists.
            let create_next = || self.create_file(write.start.file + 1);
            let next_file = write.rolls.then(create_next).transpose()?;
            let (buffer, used) = slabs.take(write.length.next_multiple_of(SECTOR_BYTES));
            let bytes = self.encode(&write, checkpoint, buffer);
            let append = || file.append(&write, &bytes);
            if let Err(cause) = METRICS.sync_seconds.observe_closure_duration(append) {
                return Err(cause).at(&write.start.path(&self.files.dir));
            }
            METRICS.journal_written_bytes.inc_by(bytes.len() as u64);
            self.written_bytes.fetch_add(bytes.len() as u64, Relaxed);
            if !write.frames.is_empty() {
                let end = write.start.after_write(write.length);
                self.synced.store(end.into(), Relaxed);
            }
            let waiters = self.queue.lock().finish_write(&write, bytes, used);
            waiters.into_iter().for_each(|waiter| waiter(Ok(())));
            self.drained.notify_waiters();
            unmeasured += write.length.max(SECTOR_BYTES);
            if unmeasured >= MEASURE_BYTES {
                unmeasured = 0;
                self.files.free_space.measure(self.backlog_bytes() as u64)?;
            }
            file = next_file.unwrap_or(file);
        }
        Ok(())
    }

    fn next_write(&self) -> Option<(Arc<GroupCommit>, u64)> {
        let mut queue = self.queue.lock();
        while queue.stopped.is_none() {
            if let Some(write) = queue.start_write() {
                return Some((write, queue.checkpoint));
            }
            if !queue.unvouched {
                self.work.wait(&mut queue);
            } else if self.work.wait_for(&mut queue, PAUSE).timed_out() {
                queue.push_empty();
            }
        }
        None
    }

    fn create_file(&self, number: u32) -> Result<Growing, StoreError> {
        let fs = &self.files.fs;
        let dir = &self.files.dir;
        let path = Position::start_of(number).path(dir);
        let create = || {
            // In case the whole folder has been removed.
            fs.create_dir(dir)?;
            fs.create_direct(&path)
        };
        let file = self.files.free_space.create(create).at(&path)?;
        let spare = 2 * (self.queue.lock().write_bytes() + SECTOR_BYTES) as u64;
        file.resize(spare).and_then(|()| file.sync()).at(&path)?;
        // The new file's name must be durable before anything in it is acknowledged.
        fs.sync_dir(dir).at(dir)?;
        Ok(Growing {
            file,
            bytes: spare,
            spare,
        })
    }

    /// Lays a write out in whole sectors.
    fn encode(&self, write: &GroupCommit, checkpoint: u64, mut buffer: BytesMut) -> Bytes {
        let header = WriteHeader {
            length: write.length,
            rolls: write.rolls,
            synced: write.previous_end,
            checkpoint,
        };
        let salt = self.files.salt;
        salt.put_write_header(write.start, header, &mut buffer);
        for (position, frame) in &write.frames {
            salt.put_frame(*position, frame, &mut buffer);
        }
        buffer.resize(write.length.next_multiple_of(SECTOR_BYTES), 0);
        buffer.freeze()
    }
}
