//! Which files are still needed, and by how much.
//!
//! A file goes when no key holds a frame in it, no Raft log has an entry in it, replay starts after it, and whoever
//! might have learned of a location in it has finished. The file is removed only after a checkpoint has said so.
//!
//! A file is emptied when it is mostly dead, damaged, or has held deleted bytes for too long.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use bytes::{Buf, BufMut, Bytes};
use millrace_metrics::METRICS;

use crate::erasure::Remains;
use crate::journal::{FIRST_KEPT_FILE, Position};
use crate::keys::{ChangeMap, full_key};
use crate::{Frame, Location, ReplicaId, Space};

/// Keeps on disk every frame that is live now or is appended later, until it is dropped.
#[must_use]
pub struct Pin {
    _generation: Arc<()>,
}

/// A finished file that is less than half live, damaged or overdue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparseFile {
    /// The file's number.
    pub number: u32,
    /// The file's size.
    pub bytes: u64,
    /// The size of the frames that keys hold in it.
    pub held_bytes: u64,
    /// The file is corrupt, and is to be emptied however much is live.
    pub is_damaged: bool,
    /// The file has held deleted bytes for too long, and is to be emptied however much is live.
    pub is_overdue: bool,
}

#[derive(Clone, Copy, Default)]
struct FileUse {
    /// How far it is synced.
    end: u32,
    held_bytes: u64,
    remains: Remains,
}

#[derive(Default)]
pub struct Usage {
    files: BTreeMap<u32, FileUse>,
    changed: BTreeSet<u32>,
    /// The file in which the last synced checkpoint starts replay.
    pub replay_file: u32,
    /// The file that frames are being copied forward into.
    pub open_kept_file: Option<u32>,
    /// Files in which damage has been found since opening.
    pub damaged: BTreeSet<u32>,
    pins: Arc<()>,
    /// Files that were found dead, and the pins from before that.
    doomed: BTreeSet<u32>,
    earlier_pins: Weak<()>,
}

pub fn file_key(number: u32) -> Bytes {
    full_key(ReplicaId::NODE, Space::Log, &number.to_be_bytes())
}

impl Usage {
    /// Takes in the value of a file's key, and returns the file's end.
    pub fn load(&mut self, mut value: Bytes) -> Option<Position> {
        let end = Position::from(value.try_get_u64_le().ok()?);
        let held_bytes = value.try_get_u64_le().ok()?;
        let used = FileUse {
            end: end.offset,
            held_bytes,
            remains: Remains::take(&mut value),
        };
        self.files.insert(end.file, used);
        Some(end)
    }

    pub fn knows(&self, file: u32) -> bool {
        self.files.contains_key(&file)
    }

    /// Where each file ends.
    pub fn ends(&self) -> impl DoubleEndedIterator<Item = Position> {
        let files = self.files.iter();
        files.map(|(&file, used)| Position::start_of(file).plus(used.end as usize))
    }

    /// Notes how far files are synced, or will be before the next checkpoint is.
    pub fn reach(&mut self, ends: &[Position]) {
        ends.iter()
            .for_each(|end| self.change(end.file).end = end.offset);
    }

    /// Keeps a file that was found dead before something came to point into it.
    pub fn reprieve(&mut self, location: Location) {
        self.doomed.remove(&location.file());
    }

    /// Notes a frame that has been written, or replayed.
    pub fn record(&mut self, frame: &Frame, location: Location) {
        self.change(location.file()).remains.record(frame);
    }

    /// Counts every command that a replica has logged so far as deleted.
    pub fn erase_commands(&mut self, replica: ReplicaId) {
        for (&number, file) in &mut self.files {
            if file.remains.erase_commands(replica) {
                self.changed.insert(number);
            }
        }
    }

    /// Notes since when each file has held deleted bytes, and whether that is `patience_ms` or longer.
    pub fn age(&mut self, now_ms: i64, patience_ms: i64) {
        for (&number, file) in &mut self.files {
            if file.remains.age(file.held_bytes, now_ms, patience_ms) {
                self.changed.insert(number);
            }
        }
    }

    /// Whether a file is to be emptied however much of it is live, and so must take no more writes.
    pub fn must_go(&self, number: u32) -> bool {
        let is_overdue = |file: &FileUse| file.remains.is_overdue;
        self.damaged.contains(&number) || self.files.get(&number).is_some_and(is_overdue)
    }

    pub fn hold(&mut self, location: Location) {
        self.reprieve(location);
        self.change(location.file()).held_bytes += u64::from(location.length);
    }

    pub fn release(&mut self, location: Location) {
        let file = location.file();
        let held = &mut self.change(file).held_bytes;
        *held = held.checked_sub(location.length.into()).unwrap_or_else(|| {
            tracing::error!("file {file} was released more than it was held, and will be kept");
            u64::MAX / 4
        });
    }

    pub fn pin(&self) -> Pin {
        Pin {
            _generation: self.pins.clone(),
        }
    }

    pub fn is_sparse(&self, number: u32) -> bool {
        let is_mostly_dead = |file: &FileUse| file.held_bytes * 2 < u64::from(file.end).max(1);
        self.must_go(number) || self.files.get(&number).is_some_and(is_mostly_dead)
    }

    pub fn sparse(&self) -> impl Iterator<Item = SparseFile> {
        let is_finished = |number| match number {
            FIRST_KEPT_FILE.. => Some(number) != self.open_kept_file,
            _ => number < self.replay_file,
        };
        let files = self.files.iter().map(|(&number, file)| SparseFile {
            number,
            bytes: file.end.into(),
            held_bytes: file.held_bytes,
            is_damaged: self.damaged.contains(&number),
            is_overdue: file.remains.is_overdue,
        });
        files.filter(move |file| is_finished(file.number) && self.is_sparse(file.number))
    }

    /// Adds the keys that have changed, and returns the files that they no longer name.
    pub fn save(
        &mut self,
        logged: impl FnOnce() -> BTreeSet<u32>,
        changes: &mut ChangeMap,
    ) -> BTreeSet<u32> {
        if self.doomed.is_empty() && self.earlier_pins.strong_count() == 0 {
            let unheld = self.sparse().filter(|file| file.held_bytes == 0);
            let unheld: BTreeSet<_> = unheld.map(|file| file.number).collect();
            if !unheld.is_empty() {
                self.doomed = &unheld - &logged();
                self.earlier_pins = Arc::downgrade(&std::mem::take(&mut self.pins));
            }
        }
        let dead = match self.earlier_pins.strong_count() {
            0 => std::mem::take(&mut self.doomed),
            _ => BTreeSet::new(),
        };
        self.files.retain(|number, _| !dead.contains(number));
        for number in self.damaged.extract_if(.., |it| dead.contains(it)) {
            let name = Position::start_of(number).path("journal".as_ref());
            METRICS.repaired_files.inc();
            tracing::info!("nothing is needed from {} any more", name.display());
        }
        for &file in std::mem::take(&mut self.changed).union(&dead) {
            let value = self.files.get(&file).map(|used| {
                let end = u64::from(Position::start_of(file).plus(used.end as usize));
                let mut value = end.to_le_bytes().to_vec();
                value.put_u64_le(used.held_bytes);
                used.remains.put(&mut value);
                value.into()
            });
            changes.insert(file_key(file), value);
        }
        dead
    }

    fn change(&mut self, file: u32) -> &mut FileUse {
        self.changed.insert(file);
        self.files.entry(file).or_default()
    }
}
