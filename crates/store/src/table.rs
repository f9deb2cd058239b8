//! sled, and the rule for when its files can be believed.
//!
//! sled does not make its writes durable, and can lose keys in silence when its file is damaged. So its files are kept
//! only if they match the hash in the clean-shutdown marker, and its keys are checked against a running digest at
//! opening and before any copy. If sled fails while running, the store stops, and the next opening rebuilds sled.

use std::io::Read;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{fs, io};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use parking_lot::RwLock;
use uuid::Uuid;

use crate::disk::Checkpoint;
use crate::error::At;
use crate::free_space::FreeSpace;
use crate::{ReplicaId, StoreError, checksum};

const CACHE_BYTES: u64 = 4 << 20;
/// Starts the name of the folder inside `sled/` that has the keys once they have been rewritten.
const REWRITTEN: &str = "rewritten-";

/// Catches a panic while its value is dropped. sled syncs its file then, and panics if that fails. The failure costs
/// nothing, since sled's files are never believed without their hash.
#[derive(Clone)]
struct Guarded<T>(Option<T>);

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes the value")
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        _ = catch_unwind(AssertUnwindSafe(|| drop(self.0.take())));
    }
}

/// Reads keys. Any thread may hold one.
#[derive(Clone)]
pub struct TableReader {
    db: Guarded<sled::Db>,
    dir: PathBuf,
}

/// The keys as of the last checkpoint.
pub struct Table {
    pub reader: TableReader,
    /// The sum of every key's and value's checksum.
    digest: u64,
    /// The size of the keys and values.
    pub bytes: u64,
}

impl TableReader {
    /// The keys that start with `prefix`, from `from` on.
    pub fn scan<'a>(
        &'a self,
        prefix: &'a [u8],
        from: &[u8],
    ) -> impl Iterator<Item = Result<(Bytes, Bytes), StoreError>> + use<'a> {
        let pairs = self.db.range(from..);
        let pairs = pairs.take_while(|pair| {
            pair.as_ref()
                .map_or(true, |(key, _)| key.starts_with(prefix))
        });
        pairs.map(|pair| {
            pair.map(|(key, value)| (Bytes::from_owner(key), Bytes::from_owner(value)))
                .map_err(|error| self.failure(error))
        })
    }

    /// The last key, or an empty one.
    pub fn last_key(&self) -> Result<Bytes, StoreError> {
        let last = self.db.last().map_err(|error| self.failure(error))?;
        Ok(last.map_or_else(Bytes::new, |(key, _)| Bytes::copy_from_slice(&key)))
    }

    /// Has sled write out what it holds, without a sync.
    pub fn flush(&self) -> io::Result<()> {
        Ok(self.db.flush().map(drop)?)
    }

    /// Removes a key behind the digest's back.
    #[cfg(test)]
    pub fn lose(&self, key: &[u8]) {
        self.db.remove(key).unwrap().unwrap();
    }

    pub fn failure(&self, what: impl ToString) -> StoreError {
        let dir = self.dir.clone();
        let what = what.to_string();
        StoreError::Index { dir, what }
    }

    /// Runs work on sled, which panics at some damage.
    pub fn guard<T>(&self, work: impl FnOnce() -> Result<T, StoreError>) -> Result<T, StoreError> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(self.failure("it panicked")))
    }
}

impl Table {
    /// Opens sled's files if they are exactly what a clean stop at checkpoint `sequence` left.
    pub fn reopen(data_dir: &Path, sequence: u64, free_space: &FreeSpace) -> Option<Self> {
        let (dir, marker_path) = paths(data_dir);
        let marked = read_marker(data_dir, sequence);
        fs::remove_file(&marker_path).ok()?;
        let (digest, bytes) = marked?;
        // The files may have rotted before they were hashed.
        let open = || {
            let rewritten = (fs::read_dir(&dir).ok()?.flatten())
                .find(|it| it.file_name().to_string_lossy().starts_with(REWRITTEN));
            let dir = rewritten.map_or(dir, |it| it.path());
            let table = Self::open(dir, digest, bytes, free_space).ok()?;
            table.verify().ok().and(Some(table))
        };
        catch_unwind(AssertUnwindSafe(open)).ok()?
    }

    /// What is wrong with sled's files, if a clean stop at checkpoint `sequence` has left any.
    pub fn fault(data_dir: &Path, sequence: u64) -> Option<StoreError> {
        let (dir, marker_path) = paths(data_dir);
        let is_sound = !marker_path.exists() || read_marker(data_dir, sequence).is_some();
        (!is_sound).then(|| StoreError::damaged(&dir, "it does not match sled.seal"))
    }

    /// Throws sled's files away and opens it empty.
    pub fn recreate(data_dir: &Path, free_space: &FreeSpace) -> Result<Self, StoreError> {
        let (dir, _) = paths(data_dir);
        if dir.exists() {
            fs::remove_dir_all(&dir).at(&dir)?;
        }
        Self::open(dir, 0, 0, free_space)
    }

    /// Copies the keys into new files, moves `readers` there, and removes the old files with whatever else they held.
    pub fn rewrite(
        &mut self,
        data_dir: &Path,
        free_space: &FreeSpace,
        readers: &RwLock<TableReader>,
    ) -> Result<(), StoreError> {
        let (dir, _) = paths(data_dir);
        // A name of its own, because sled finds its large pages by path, and lets go of its files late.
        let new_dir = dir.join(format!("{REWRITTEN}{}", Uuid::new_v4()));
        let mut new = Self::open(new_dir.clone(), 0, 0, free_space)?;
        free_space.await_sled(self.bytes)?;
        (self.reader).guard(|| self.copy(|key, value| new.set(&key, Some(&value))))?;
        *readers.write() = new.reader.clone();
        *self = new;
        let remove_old = || {
            for entry in fs::read_dir(&dir)? {
                match entry?.path() {
                    path if path == new_dir => {}
                    path if path.is_dir() => fs::remove_dir_all(path)?,
                    path => fs::remove_file(path)?,
                }
            }
            io::Result::Ok(())
        };
        remove_old().map_err(|error| self.reader.failure(error))
    }

    fn open(
        dir: PathBuf,
        digest: u64,
        bytes: u64,
        free_space: &FreeSpace,
    ) -> Result<Self, StoreError> {
        free_space.await_sled(0)?;
        let config = sled::Config::new().path(&dir).cache_capacity(CACHE_BYTES);
        let db = Guarded(Some(config.flush_every_ms(None).open().at(&dir)?));
        Ok(Self {
            reader: TableReader { db, dir },
            digest,
            bytes,
        })
    }

    pub fn apply(&mut self, checkpoint: &Checkpoint) -> Result<(), StoreError> {
        self.reader.clone().guard(|| self.change(checkpoint))
    }

    fn change(&mut self, checkpoint: &Checkpoint) -> Result<(), StoreError> {
        for change in &checkpoint.changes {
            self.set(&change.key, change.value.as_deref())?;
        }
        let reader = self.reader.clone();
        for &replica in &checkpoint.removed_replicas {
            let prefix = ReplicaId(replica).prefix();
            let mut pairs = reader.scan(&prefix, &prefix);
            pairs.try_for_each(|pair| self.set(&pair?.0, None))?;
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), StoreError> {
        let db = &self.reader.db;
        let old = match value {
            Some(value) => db.insert(key, value),
            None => db.remove(key),
        };
        let old = old.map_err(|error| self.reader.failure(error))?;
        let size = |value: Option<&[u8]>| value.map_or(0, |value| (key.len() + value.len()) as u64);
        self.bytes = (self.bytes + size(value)).saturating_sub(size(old.as_deref()));
        let weigh = |value: Option<&[u8]>| value.map_or(0, |value| weight(key, value));
        let added = weigh(value);
        let removed = weigh(old.as_deref());
        self.digest = self.digest.wrapping_add(added).wrapping_sub(removed);
        Ok(())
    }

    /// Fails unless sled has the keys that were put in.
    pub fn verify(&self) -> Result<(), StoreError> {
        self.copy(|_, _| Ok(()))
    }

    /// Shows every key to `visit`, and then fails unless they were the keys that were put in.
    pub fn copy(
        &self,
        mut visit: impl FnMut(Bytes, Bytes) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let mut digest = 0u64;
        let mut pairs = self.reader.scan(&[], &[]);
        while let Some(pair) = self.reader.guard(|| Ok(pairs.next()))? {
            let (key, value) = pair?;
            digest = digest.wrapping_add(weight(&key, &value));
            visit(key, value)?;
        }
        if digest != self.digest {
            return Err(self.reader.failure("it has lost or changed keys"));
        }
        Ok(())
    }

    /// Records that sled's files hold checkpoint `sequence`. Nothing is synced: if the marker is lost, sled is rebuilt.
    pub fn mark_clean_shutdown(self, data_dir: &Path, sequence: u64) {
        let (dir, marker_path) = paths(data_dir);
        let marked = self.reader.flush().and_then(|()| {
            let text = marker_text(&dir, sequence, self.digest, self.bytes)?;
            fs::write(&marker_path, text)
        });
        if let Err(error) = marked {
            let dir = dir.display();
            tracing::warn!("{dir} will be rebuilt at the next start: {error}");
        }
    }
}

/// sled's folder, and its clean-shutdown marker.
fn paths(data_dir: &Path) -> (PathBuf, PathBuf) {
    (data_dir.join("sled"), data_dir.join("sled.seal"))
}

/// The digest and size of the keys, if sled's files are exactly what a clean stop at checkpoint `sequence` left.
fn read_marker(data_dir: &Path, sequence: u64) -> Option<(u64, u64)> {
    let (dir, marker_path) = paths(data_dir);
    let marker = fs::read_to_string(marker_path).ok()?;
    let mut numbers = marker.split(' ').map(str::parse);
    let digest = numbers.next()?.ok()?;
    let bytes = numbers.next()?.ok()?;
    (marker == marker_text(&dir, sequence, digest, bytes).ok()?).then_some((digest, bytes))
}

fn weight(key: &[u8], value: &[u8]) -> u64 {
    u64::from(checksum(&[key, value])) + 1
}

fn marker_text(dir: &Path, sequence: u64, digest: u64, bytes: u64) -> io::Result<String> {
    let mut hash = Digest::new(CrcAlgorithm::Crc64Nvme);
    hash.update(&digest.to_le_bytes());
    hash.update(&bytes.to_le_bytes());
    hash_folder(dir, &mut hash)?;
    let hash = hash.finalize();
    Ok(format!("{digest} {bytes} {sequence} {hash:016x}\n"))
}

fn hash_folder(dir: &Path, hash: &mut Digest) -> io::Result<()> {
    let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        hash.update(entry.file_name().as_encoded_bytes());
        if entry.file_type()?.is_dir() {
            hash_folder(&entry.path(), hash)?;
        } else {
            io::copy(fs::File::open(entry.path())?.by_ref(), hash)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_drop_goes_no_further() {
        struct Panics<'a>(&'a mut u32);
        impl Drop for Panics<'_> {
            fn drop(&mut self) {
                *self.0 += 1;
                panic!("the sync has failed");
            }
        }
        let mut drops = 0;
        drop(Guarded(Some(Panics(&mut drops))));
        assert_eq!(drops, 1);
    }
}
