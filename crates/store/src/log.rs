//! One replica's Raft log: its vote, and where each entry lies in the journal.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

use crate::disk::LogHeader;
use crate::journal::Kind;
use crate::keys::{ChangeMap, full_key};
use crate::{EntryId, Frame, Location, ReplicaId, Space, StoreError, Vote};

/// Entries under one key. The key is their indexes divided by this.
const RUN_ENTRIES: u64 = 128;

/// A replica's Raft log at a glance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogSummary {
    /// The last vote saved.
    pub vote: Option<Vote>,
    /// The last entry purged.
    pub purged: Option<EntryId>,
    /// The last entry, purged or not.
    pub last: Option<EntryId>,
    /// How many entries the log holds.
    pub entries: u64,
    /// The size of their frames.
    pub bytes: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    term: u64,
    location: Location,
}

#[derive(Default)]
pub struct Log {
    vote: Option<Vote>,
    purged: Option<EntryId>,
    first_index: u64,
    slots: VecDeque<Slot>,
    bytes: u64,
    /// How many entries lie in each file.
    files: BTreeMap<u32, u32>,
    /// The lowest index that has changed since the last checkpoint.
    changed_from: Option<u64>,
    /// The runs that have keys.
    saved_runs: Range<u64>,
}

impl Log {
    pub fn summary(&self) -> LogSummary {
        let last = self.slots.back().map(|slot| EntryId {
            term: slot.term,
            index: self.end_index() - 1,
        });
        LogSummary {
            vote: self.vote,
            purged: self.purged,
            last: last.or(self.purged),
            entries: self.slots.len() as u64,
            bytes: self.bytes,
        }
    }

    /// Where the entries in `range` lie, up to the one that reaches `max_bytes`.
    pub fn locations(&self, range: Range<u64>, max_bytes: u64) -> Vec<Location> {
        let mut bytes = 0;
        let fits = |location: &Location| {
            let is_below_limit = bytes < max_bytes;
            bytes += u64::from(location.length);
            is_below_limit
        };
        let locations = self.slots_in(range).map(|slot| slot.location);
        locations.take_while(fits).collect()
    }

    /// The last index to purge so that no more than `entries` entries and `bytes` bytes are left.
    pub fn purge_point(&self, entries: u64, bytes: u64) -> Option<u64> {
        let mut total = 0;
        let latest = self.slots.iter().rev().take(entries as usize);
        let kept = latest.take_while(|slot| {
            total += u64::from(slot.location.length);
            total <= bytes
        });
        let kept = kept.count();
        (kept < self.slots.len()).then(|| self.end_index() - kept as u64 - 1)
    }

    /// The files that have its entries, in order.
    pub fn files(&self) -> impl Iterator<Item = u32> {
        self.files.keys().copied()
    }

    /// The index of its last entry in a file.
    pub fn last_in(&self, file: u32) -> Option<u64> {
        self.files.get(&file)?;
        let mut slots = self.slots.iter();
        let last = slots.rposition(|it| it.location.file() == file)?;
        Some(self.first_index + last as u64)
    }

    /// The id of the entry at an index.
    pub fn id_at(&self, index: u64) -> Option<EntryId> {
        let term = self.slots_in(index..index.saturating_add(1)).next()?.term;
        Some(EntryId { term, index })
    }

    /// Points an entry at a copy of its frame, if the log still has it.
    pub fn relocate(&mut self, id: EntryId, location: Location) {
        if self.id_at(id.index) == Some(id) {
            let slot = &mut self.slots[(id.index - self.first_index) as usize];
            let old = std::mem::replace(&mut slot.location, location);
            self.uncount(old);
            self.count(location);
            self.changed(id.index);
        }
    }

    fn count(&mut self, location: Location) {
        self.bytes += u64::from(location.length);
        *self.files.entry(location.file()).or_default() += 1;
    }

    fn uncount(&mut self, location: Location) {
        self.bytes -= u64::from(location.length);
        let left = self.files.entry(location.file()).or_insert(1);
        *left -= 1;
        if *left == 0 {
            self.files.remove(&location.file());
        }
    }

    /// Refuses an entry that would leave a hole or overwrite another.
    pub fn check(&self, frame: &Frame) -> Result<(), StoreError> {
        let index = frame.index;
        let end = self.end_index();
        if frame.kind == Kind::Entry && !self.slots.is_empty() && index != end {
            return Err(StoreError::Gap { index, end });
        }
        Ok(())
    }

    /// Takes in a checked frame, whether it has just been appended or is being replayed.
    pub fn record(&mut self, frame: &Frame, location: Location) {
        let term = frame.term;
        match frame.kind {
            Kind::Entry => self.push(frame.index, Slot { term, location }),
            Kind::Vote | Kind::WonVote => {
                self.vote = Some(Vote {
                    term,
                    candidate: frame.index,
                    won: frame.kind == Kind::WonVote,
                });
            }
            Kind::Truncation => {
                while self.end_index() > frame.index
                    && let Some(slot) = self.slots.pop_back()
                {
                    self.uncount(slot.location);
                }
                self.changed(frame.index);
            }
            Kind::Copy => {}
        }
    }

    pub fn purge(&mut self, through: EntryId) {
        if self.purged.is_some_and(|it| it.index >= through.index) {
            return;
        }
        self.purged = Some(through);
        while self.first_index <= through.index
            && let Some(slot) = self.slots.pop_front()
        {
            self.uncount(slot.location);
            self.first_index += 1;
        }
        self.slots.shrink_to(self.slots.len() * 4);
    }

    /// Adds the keys that have changed since the last call.
    pub fn save(&mut self, replica: ReplicaId, changes: &mut ChangeMap) {
        let key = |run: u64| full_key(replica, Space::Log, &run.to_be_bytes());
        let first_index = self.first_index;
        let end_index = self.end_index();
        let runs = if self.slots.is_empty() {
            0..0
        } else {
            first_index / RUN_ENTRIES..end_index.div_ceil(RUN_ENTRIES)
        };
        let saved_runs = std::mem::replace(&mut self.saved_runs, runs.clone());
        let purged_runs = saved_runs.filter(|run| !runs.contains(run));
        changes.extend(purged_runs.map(|run| (key(run), None)));
        let changed_from = self.changed_from.take();
        let first_changed = changed_from.map_or(u64::MAX, |index| index / RUN_ENTRIES);
        for run in first_changed.max(runs.start)..runs.end {
            let start = first_index.max(run * RUN_ENTRIES);
            let mut value = start.to_le_bytes().to_vec();
            for slot in self.slots_in(start..(run + 1) * RUN_ENTRIES) {
                value.put_u64_le(slot.term);
                slot.location.put(&mut value);
            }
            changes.insert(key(run), Some(value.into()));
        }
        let header = LogHeader {
            vote: self.vote,
            purged: self.purged,
            first_index,
            end_index,
        };
        let header = header.encode_to_vec().into();
        changes.insert(full_key(replica, Space::Log, &[]), Some(header));
    }

    /// The inverse of [`save`](Self::save), from the values in key order. `None` if they do not fit together.
    pub fn load(values: impl IntoIterator<Item = Bytes>) -> Option<Self> {
        let mut values = values.into_iter();
        let header = LogHeader::decode(values.next()?).ok()?;
        let first_index = header.first_index;
        let end_index = header.end_index;
        let mut log = Self {
            vote: header.vote,
            purged: header.purged,
            first_index,
            ..Self::default()
        };
        for mut run in values {
            let mut index = run.try_get_u64_le().ok()?;
            while run.has_remaining() {
                let slot = Slot {
                    term: run.try_get_u64_le().ok()?,
                    location: Location::take(&mut run)?,
                };
                if index == log.end_index() {
                    log.push(index, slot);
                    log.saved_runs = first_index / RUN_ENTRIES..index / RUN_ENTRIES + 1;
                }
                index += 1;
            }
        }
        log.changed_from = None;
        (log.end_index() == end_index).then_some(log)
    }

    fn push(&mut self, index: u64, slot: Slot) {
        if self.slots.is_empty() {
            self.first_index = index;
        }
        self.count(slot.location);
        self.slots.push_back(slot);
        self.changed(index);
    }

    fn changed(&mut self, index: u64) {
        self.changed_from = Some(self.changed_from.map_or(index, |from| from.min(index)));
    }

    fn end_index(&self) -> u64 {
        self.first_index + self.slots.len() as u64
    }

    fn slots_in(&self, range: Range<u64>) -> impl Iterator<Item = &Slot> {
        let place = |index: u64| {
            (index.clamp(self.first_index, self.end_index()) - self.first_index) as usize
        };
        self.slots
            .range(place(range.start)..place(range.end.max(range.start)))
    }
}
