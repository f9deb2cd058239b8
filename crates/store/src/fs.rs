//! The files under the store, behind a trait so that tests can cut the power.

#[cfg(test)]
pub(crate) mod simulated;

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rustix::io::Errno;

/// The pause before a call that has failed for a passing reason is made again.
const PAUSE: Duration = Duration::from_millis(50);
/// How often a read must fail with EIO before the bytes count as unreadable.
const READ_ATTEMPTS: u32 = 3;

/// Files and folders. A change to a folder's entries is durable only after [`sync_dir`](Self::sync_dir).
pub trait FileSystem: Send + Sync {
    /// Creates a folder and any missing parents, durably.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    /// The names in a folder.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Creates or empties a file.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Creates a file that will only be given whole, aligned sectors, and so can bypass the page cache.
    fn create_direct(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.create(path)
    }
    /// Opens a file, or returns `None` if there is none.
    fn open(&self, path: &Path) -> io::Result<Option<Box<dyn File>>>;
    /// Renames a file, replacing any at `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes a folder's entries durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Claims a folder until the result is dropped, or returns `None` if another process has.
    fn lock(&self, dir: &Path) -> io::Result<Option<Box<dyn Send + Sync>>>;
    /// Measures the file system that a folder is on.
    fn capacity(&self, dir: &Path) -> io::Result<Capacity>;
    /// Makes a file take up at least `bytes` of the disk, without writing them.
    fn occupy(&self, path: &Path, bytes: u64) -> io::Result<()>;
}

/// A file system's size, and what is left of it for this process.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The file system's size.
    pub total_bytes: u64,
    /// What is left.
    pub free_bytes: u64,
}

/// An open file.
pub trait File: Send + Sync {
    /// The file's size in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Reads `length` bytes, or returns `None` if the file ends before they do.
    fn read_at(&self, offset: u64, length: usize) -> io::Result<Option<Vec<u8>>>;
    /// Writes all of `bytes`.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Truncates the file, or lengthens it with zeros that take no space.
    fn resize(&self, bytes: u64) -> io::Result<()>;
    /// Makes the file's contents and size durable, with an fsync (`fdatasync`).
    fn sync(&self) -> io::Result<()>;
    /// Whether a folder may still lead to the file.
    fn has_name(&self) -> io::Result<bool> {
        Ok(true)
    }
    /// Drops the file from the page cache, so that the next read reaches the disk.
    fn uncache(&self) {}
    /// Has the operating system start on bytes that will soon be read.
    fn anticipate(&self, _offset: u64, _length: u64) {}
}

/// The operating system's files.
pub struct OsFileSystem;

/// Repeats a call for as long as the process or the system is out of descriptors or memory, which says nothing of the
/// file. Never a write or a sync, whose failure may have dropped pages.
fn outlast_shortage<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_shortage = |errno| matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM);
    let mut has_warned = false;
    loop {
        match call() {
            Err(error) if Errno::from_io_error(&error).is_some_and(is_shortage) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "the data folder waits for the system: {error}; see `ulimit -a`"
                    );
                }
                sleep(PAUSE);
            }
            done => return done,
        }
    }
}

/// Repeats a read that fails with EIO, as a sound sector does while its disk or the way to it is being reset.
fn outlast_bad_reads(mut read: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    for _ in 1..READ_ATTEMPTS {
        match read() {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => sleep(PAUSE),
            done => return done,
        }
    }
    read()
}

impl FileSystem for OsFileSystem {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let dir = std::path::absolute(dir)?;
        let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(&dir)?;
        let mut parents = dir.ancestors().skip(1).take(missing);
        parents.try_for_each(|parent| self.sync_dir(parent))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        outlast_shortage(|| fs::read_dir(dir))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(outlast_shortage(|| fs::File::create(path))?))
    }

    #[cfg(target_os = "linux")]
    fn create_direct(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let file = outlast_shortage(|| fs::File::create(path))?;
        match rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT) {
            // A file system without direct I/O is slower, and no less durable.
            Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(Box::new(file)),
            Err(error) => Err(error.into()),
        }
    }

    fn open(&self, path: &Path) -> io::Result<Option<Box<dyn File>>> {
        match outlast_shortage(|| OpenOptions::new().read(true).write(true).open(path)) {
            Ok(file) => Ok(Some(Box::new(file))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        outlast_shortage(|| fs::File::open(dir))?.sync_all()
    }

    fn lock(&self, dir: &Path) -> io::Result<Option<Box<dyn Send + Sync>>> {
        let folder = fs::File::open(dir)?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Box::new(folder))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn capacity(&self, dir: &Path) -> io::Result<Capacity> {
        let found = rustix::fs::statvfs(dir)?;
        Ok(Capacity {
            total_bytes: found.f_blocks.saturating_mul(found.f_frsize),
            free_bytes: found.f_bavail.saturating_mul(found.f_frsize),
        })
    }

    fn occupy(&self, path: &Path, bytes: u64) -> io::Result<()> {
        let file = outlast_shortage(|| OpenOptions::new().create(true).append(true).open(path))?;
        let flags = rustix::fs::FallocateFlags::empty();
        Ok(rustix::fs::fallocate(file, flags, 0, bytes)?)
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, offset: u64, length: usize) -> io::Result<Option<Vec<u8>>> {
        // The length may come from damaged bytes, so a large one is checked before anything is allocated.
        if length > 1 << 20 && offset + length as u64 > self.size()? {
            return Ok(None);
        }
        let mut bytes = vec![0; length];
        match outlast_bad_reads(|| outlast_shortage(|| self.read_exact_at(&mut bytes, offset))) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            read => read.map(|()| Some(bytes)),
        }
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.set_len(bytes)
    }

    fn has_name(&self) -> io::Result<bool> {
        Ok(self.metadata()?.nlink() > 0)
    }

    #[cfg(target_os = "linux")]
    fn uncache(&self) {
        _ = rustix::fs::fadvise(self, 0, None, rustix::fs::Advice::DontNeed);
    }

    #[cfg(target_os = "linux")]
    fn anticipate(&self, offset: u64, length: u64) {
        if let Some(length) = std::num::NonZero::new(length) {
            _ = rustix::fs::fadvise(self, offset, Some(length), rustix::fs::Advice::WillNeed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails so many times, and then works.
    fn failing(mut times: u32, errno: Errno) -> impl FnMut() -> io::Result<()> {
        move || match times.checked_sub(1) {
            Some(left) => {
                times = left;
                Err(errno.into())
            }
            None => Ok(()),
        }
    }

    #[test]
    fn a_passing_error_is_outlasted_and_a_lasting_one_is_returned() {
        assert!(outlast_shortage(failing(4, Errno::NFILE)).is_ok());
        assert!(outlast_shortage(failing(1, Errno::ACCESS)).is_err());
        assert!(outlast_bad_reads(failing(READ_ATTEMPTS - 1, Errno::IO)).is_ok());
        assert!(outlast_bad_reads(failing(READ_ATTEMPTS, Errno::IO)).is_err());
    }
}
