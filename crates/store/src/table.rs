//! sled, and the rule for when its files can be believed.
//!
//! sled does not make its writes durable and can lose keys in silence when its file is damaged. So its files are kept
//! only after a clean stop and only if they hash as they did then, and its keys are checked against a running digest
//! before they are copied anywhere.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use crate::disk::Checkpoint;
use crate::error::At;
use crate::room::Room;
use crate::{ReplicaId, StoreError, checksum};

const CACHE_BYTES: u64 = 4 << 20;

/// Reads keys. Any thread may hold one.
#[derive(Clone)]
pub struct TableReader {
    db: sled::Db,
    dir: PathBuf,
}

/// The keys as of the last checkpoint.
pub struct Table {
    pub reader: TableReader,
    /// The sum of every key's and value's checksum.
    digest: u64,
    /// Their size.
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
                .at(&self.dir)
        })
    }
}

impl Table {
    /// Opens sled's files if they are exactly what a clean stop at checkpoint `sequence` left.
    pub fn reopen(data_dir: &Path, sequence: u64, room: &Room) -> Option<Self> {
        let (dir, seal_path) = paths(data_dir);
        let seal = fs::read_to_string(&seal_path).ok()?;
        fs::remove_file(&seal_path).ok()?;
        let mut numbers = seal.split(' ').map(str::parse);
        let (digest, bytes) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        (seal == seal_text(&dir, sequence, digest, bytes).ok()?)
            .then(|| Self::open(dir, digest, bytes, room).ok())?
    }

    /// Throws sled's files away and opens it empty.
    pub fn recreate(data_dir: &Path, room: &Room) -> Result<Self, StoreError> {
        let (dir, _) = paths(data_dir);
        if dir.exists() {
            fs::remove_dir_all(&dir).at(&dir)?;
        }
        Self::open(dir, 0, 0, room)
    }

    fn open(dir: PathBuf, digest: u64, bytes: u64, room: &Room) -> Result<Self, StoreError> {
        room.await_sled(0)?;
        let db = sled::Config::new()
            .path(&dir)
            .cache_capacity(CACHE_BYTES)
            .flush_every_ms(None)
            .open()
            .at(&dir)?;
        Ok(Self {
            reader: TableReader { db, dir },
            digest,
            bytes,
        })
    }

    pub fn apply(&mut self, checkpoint: &Checkpoint) -> Result<(), StoreError> {
        for change in &checkpoint.changes {
            self.set(&change.key, change.value.as_deref())?;
        }
        let reader = self.reader.clone();
        for &replica in &checkpoint.removed_replicas {
            let prefix = ReplicaId(replica).prefix();
            reader
                .scan(&prefix, &prefix)
                .try_for_each(|pair| self.set(&pair?.0, None))?;
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), StoreError> {
        let TableReader { db, dir } = &self.reader;
        let old = match value {
            Some(value) => db.insert(key, value),
            None => db.remove(key),
        };
        let old = old.at(dir)?;
        let size = |value: Option<&[u8]>| value.map_or(0, |value| (key.len() + value.len()) as u64);
        self.bytes = (self.bytes + size(value)).saturating_sub(size(old.as_deref()));
        let weigh = |value: Option<&[u8]>| value.map_or(0, |value| weight(key, value));
        self.digest = self
            .digest
            .wrapping_add(weigh(value))
            .wrapping_sub(weigh(old.as_deref()));
        Ok(())
    }

    /// Shows every key to `visit`, and then fails unless they were the keys that were put in.
    pub fn copy(
        &self,
        mut visit: impl FnMut(Bytes, Bytes) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let mut digest = 0u64;
        for pair in self.reader.scan(&[], &[]) {
            let (key, value) = pair?;
            digest = digest.wrapping_add(weight(&key, &value));
            visit(key, value)?;
        }
        if digest != self.digest {
            return Err(StoreError::damaged(
                &self.reader.dir,
                "it has lost or changed keys, which a restart rebuilds",
            ));
        }
        Ok(())
    }

    /// Records that sled's files hold checkpoint `sequence`. Nothing is synced: if it is lost, sled is rebuilt.
    pub fn seal(self, data_dir: &Path, sequence: u64) -> Result<(), StoreError> {
        let (dir, seal_path) = paths(data_dir);
        self.reader.db.flush().at(&dir)?;
        fs::write(
            &seal_path,
            seal_text(&dir, sequence, self.digest, self.bytes).at(&dir)?,
        )
        .at(&seal_path)
    }
}

fn paths(data_dir: &Path) -> (PathBuf, PathBuf) {
    (data_dir.join("sled"), data_dir.join("sled.seal"))
}

fn weight(key: &[u8], value: &[u8]) -> u64 {
    u64::from(checksum(&[key, value])) + 1
}

fn seal_text(dir: &Path, sequence: u64, digest: u64, bytes: u64) -> io::Result<String> {
    let mut hash = Digest::new(CrcAlgorithm::Crc64Nvme);
    hash.update(&digest.to_le_bytes());
    hash.update(&bytes.to_le_bytes());
    hash_folder(dir, &mut hash)?;
    Ok(format!(
        "{digest} {bytes} {sequence} {:016x}\n",
        hash.finalize()
    ))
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
