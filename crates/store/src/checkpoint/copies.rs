//! The checkpoint log: two identical files, each a full copy of the keys followed by the checkpoints since.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

use crate::disk::{Change, Checkpoint, Tail};
use crate::error::At;
use crate::free_space::FreeSpace;
use crate::journal::{Files, Salt};
use crate::table::Table;
use crate::{File, FileSystem, SECTOR_BYTES, StoreError};

const NAMES: [&str; 2] = ["a", "b"];
const HEADER_BYTES: usize = 16;
/// A full copy is written in parts of about this size.
const PART_BYTES: usize = 1 << 20;
/// The log starts over when it is this many times its full copy.
const MAX_GROWTH: u64 = 4;

/// How far a log goes.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    /// Rises each time the log starts over.
    generation: u64,
    pub sequence: u64,
    pub replay_from: u64,
    pub tail: Tail,
    full_copy_bytes: u64,
    pub bytes: u64,
    /// The last checkpoint up to which all padding is zeros.
    spotless_through: Option<u64>,
    /// Both files hold every record and nothing else.
    pub in_step: bool,
}

impl Extent {
    fn reach(&mut self, checkpoint: &Checkpoint) {
        (self.sequence, self.replay_from) = (checkpoint.sequence, checkpoint.replay_from);
        self.tail = checkpoint.tail();
    }
}

pub struct CheckpointLog {
    fs: Arc<dyn FileSystem>,
    free_space: Arc<FreeSpace>,
    dir: PathBuf,
    salt: Salt,
    files: Vec<Box<dyn File>>,
    pub extent: Extent,
}

impl CheckpointLog {
    /// A log with no files yet. [`start_over`](Self::start_over) makes them.
    pub fn new(journal: &Files, dir: &Path) -> Self {
        Self {
            fs: journal.fs.clone(),
            free_space: journal.free_space.clone(),
            dir: dir.into(),
            salt: journal.salt,
            files: Vec::new(),
            extent: Extent::default(),
        }
    }

    /// Finds the latest checkpoint that the two files hold between them.
    pub fn open(journal: &Files, dir: &Path) -> Result<Self, StoreError> {
        Self::open_copies(journal, dir, &NAMES)
    }

    /// What is wrong with each file that, by itself, falls short of checkpoint `sequence` or has stray bytes before it.
    pub fn faults(journal: &Files, dir: &Path, sequence: u64) -> Vec<StoreError> {
        let uncache = |log: &Self| log.files.iter().for_each(|file| file.uncache());
        let fault = |name| match Self::open_copies(journal, dir, &[name]).inspect(uncache) {
            Ok(log) if log.extent.spotless_through >= Some(sequence) => None,
            Err(error) if !error.is_damage() => Some(error),
            _ => {
                let what = format!("it is missing, or not intact up to checkpoint {sequence}");
                Some(StoreError::damaged(&dir.join(name), what))
            }
        };
        NAMES.into_iter().filter_map(fault).collect()
    }

    fn open_copies(journal: &Files, dir: &Path, names: &[&str]) -> Result<Self, StoreError> {
        let mut log = Self::new(journal, dir);
        for name in names {
            let file = log.fs.open(&dir.join(name)).at(dir)?;
            log.files
                .extend(file.map(|file| log.free_space.waiting(file)));
        }
        // A crash while starting over leaves the files in different generations.
        let first_records = log.files.iter().filter_map(|file| log.record(&**file, 0));
        let mut generations = Vec::from_iter(first_records.map(|(generation, ..)| generation));
        generations.dedup();
        let mut extents = Vec::new();
        for generation in generations {
            extents.push(log.scan(generation, |_| Ok(()))?);
        }
        let whole = extents.into_iter().filter(|it| it.full_copy_bytes > 0);
        let latest = whole.max_by_key(|extent| (extent.sequence, extent.generation));
        let what = "neither of its files holds a whole copy of the keys";
        log.extent = latest.ok_or_else(|| StoreError::damaged(dir, what))?;
        Ok(log)
    }

    /// Shows `visit` the full copy, and then each checkpoint since.
    pub fn play(
        &self,
        visit: impl FnMut(&Checkpoint) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let played = self.scan(self.extent.generation, visit)?;
        if played.bytes != self.extent.bytes {
            let what = "it reads differently from one time to the next";
            return Err(StoreError::damaged(&self.dir, what));
        }
        Ok(())
    }

    /// Reads one generation, taking each record from whichever file has it intact.
    fn scan(
        &self,
        generation: u64,
        mut visit: impl FnMut(&Checkpoint) -> Result<(), StoreError>,
    ) -> Result<Extent, StoreError> {
        let mut extent = Extent {
            generation,
            in_step: self.files.len() == NAMES.len(),
            ..Extent::default()
        };
        let mut is_spotless = true;
        loop {
            let files = self.files.iter();
            let copies = files.filter_map(|file| self.record(&**file, extent.bytes));
            let mut copies: Vec<_> = copies.filter(|(found, ..)| *found == generation).collect();
            let everywhere = copies.len() == NAMES.len();
            is_spotless &= copies.iter().all(|&(.., is_spotless)| is_spotless);
            let Some((_, body, _)) = copies.pop() else {
                break;
            };
            extent.in_step &= everywhere && is_spotless;
            extent.bytes += (HEADER_BYTES + body.len()).next_multiple_of(SECTOR_BYTES) as u64;
            let checkpoint = Checkpoint::decode(body).at(&self.dir)?;
            if extent.full_copy_bytes == 0 && !checkpoint.partial {
                extent.full_copy_bytes = extent.bytes;
            }
            if is_spotless && !checkpoint.partial {
                extent.spotless_through = Some(checkpoint.sequence);
            }
            extent.reach(&checkpoint);
            visit(&checkpoint)?;
        }
        let mut sizes = self.files.iter().map(|file| file.size());
        extent.in_step &= sizes.all(|size| size.is_ok_and(|size| size == extent.bytes));
        Ok(extent)
    }

    /// The generation and body of the record at `offset`, and whether its padding is intact. An unreadable record
    /// counts as damaged.
    fn record(&self, file: &dyn File, offset: u64) -> Option<(u64, Bytes, bool)> {
        let header = file.read_at(offset, HEADER_BYTES).ok()??;
        let mut fields = &header[4..];
        let length = fields.get_u32_le() as usize;
        let generation = fields.get_u64_le();
        let record = Bytes::from(file.read_at(offset, HEADER_BYTES + length).ok()??);
        let padding = record.len().wrapping_neg() % SECTOR_BYTES;
        let padding_at = offset + record.len() as u64;
        let padding = file.read_at(padding_at, padding).ok().flatten();
        let is_spotless = padding.is_some_and(|bytes| bytes.iter().all(|&byte| byte == 0));
        (record[..4] == self.salt.checksum(offset, &record[4..]))
            .then(|| (generation, record.slice(HEADER_BYTES..), is_spotless))
    }

    /// Writes a checkpoint to both files, and fsyncs them.
    pub fn append(&mut self, checkpoint: &Checkpoint) -> Result<(), StoreError> {
        self.write(checkpoint)?;
        let mut files = self.files.iter();
        files.try_for_each(|file| file.sync()).at(&self.dir)
    }

    pub fn has_outgrown(&self, min_bytes: u64) -> bool {
        self.extent.bytes > min_bytes.max(self.extent.full_copy_bytes * MAX_GROWTH)
    }

    /// Replaces both files with a full copy of `table`, which must hold the last checkpoint.
    pub fn start_over(&mut self, table: &Table) -> Result<(), StoreError> {
        self.fs.create_dir(&self.dir).at(&self.dir)?;
        let drafts = NAMES.map(|name| self.dir.join(name).with_extension("new"));
        self.files = drafts
            .iter()
            .map(|draft| self.free_space.create(|| self.fs.create(draft)).at(draft))
            .collect::<Result<_, _>>()?;
        let before = self.extent;
        self.extent = Extent {
            generation: before.generation + 1,
            in_step: true,
            ..Extent::default()
        };
        let mut part = Checkpoint {
            sequence: before.sequence,
            replay_from: before.replay_from,
            tail: before.tail.into(),
            partial: true,
            ..Checkpoint::default()
        };
        let mut part_bytes = 0;
        table.copy(|key, value| {
            part_bytes += key.len() + value.len();
            let value = Some(value);
            part.changes.push(Change { key, value });
            if part_bytes >= PART_BYTES {
                self.write(&part)?;
                part.changes.clear();
                part_bytes = 0;
            }
            Ok(())
        })?;
        part.partial = false;
        self.append(&part)?;
        self.extent.full_copy_bytes = self.extent.bytes;
        for (draft, name) in drafts.iter().zip(NAMES) {
            self.fs.rename(draft, &self.dir.join(name)).at(draft)?;
        }
        self.fs.sync_dir(&self.dir).at(&self.dir)
    }

    fn write(&mut self, checkpoint: &Checkpoint) -> Result<(), StoreError> {
        let mut record = vec![0; 4];
        record.put_u32_le(checkpoint.encoded_len() as u32);
        record.put_u64_le(self.extent.generation);
        checkpoint.encode(&mut record).at(&self.dir)?;
        let checksum = self.salt.checksum(self.extent.bytes, &record[4..]);
        record[..4].copy_from_slice(&checksum);
        record.resize(record.len().next_multiple_of(SECTOR_BYTES), 0);
        for file in &self.files {
            file.write_at(self.extent.bytes, &record).at(&self.dir)?;
        }
        self.extent.bytes += record.len() as u64;
        self.extent.reach(checkpoint);
        Ok(())
    }
}
