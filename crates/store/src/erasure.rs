//! Says when deleted bytes have been on the disk for too long. Nothing is written in place, so they go with their file.
//!
//! | Deleted bytes                                     | Are found by                                  | And go when                          |
//! | ------------------------------------------------- | --------------------------------------------- | ------------------------------------ |
//! | A batch that was released, or that no key took up | More being written to a file than keys hold   | The file is emptied, as if sparse    |
//! | Commands that made a deleted user, group or topic | The replicas that have commands in each file  | The file is emptied, as if sparse    |
//! | Old values in the checkpoint log and in sled      | Nothing: there nearly always are some         | Both are written afresh, on schedule |
//!
//! Times are by the wall clock, so that they outlast a restart. A wrong clock only has files rewritten early, or late by
//! one more period.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use crate::keys::{ChangeMap, full_key};
use crate::table::TableReader;
use crate::{Frame, ReplicaId, Space, StoreError};

/// How long deleted bytes are left alone, since their neighbours may die too. The other half is for copying those.
pub fn patience_ms(erase_within: Duration) -> i64 {
    (erase_within.as_millis() / 2) as i64
}

/// What one journal file may hold besides its live frames.
#[derive(Clone, Copy, Default)]
pub struct Remains {
    /// The size of all the frames with a payload that were written to the file.
    batch_bytes: u64,
    /// A bit for each replica with commands in the file. Replicas that share a bit cost a needless rewrite at worst.
    replicas: u64,
    has_erased_commands: bool,
    /// Since when the file has held deleted bytes.
    since_ms: Option<i64>,
    pub is_overdue: bool,
}

fn bit(replica: ReplicaId) -> u64 {
    1 << (replica.0 % 64)
}

impl Remains {
    /// Reads what [`put`](Self::put) wrote. An earlier release wrote nothing, so its files may hold anything.
    pub fn take(value: &mut Bytes) -> Self {
        Self {
            batch_bytes: value.try_get_u64_le().unwrap_or(0),
            replicas: value.try_get_u64_le().unwrap_or(0),
            has_erased_commands: value.try_get_u8().unwrap_or(1) != 0,
            since_ms: value.try_get_i64_le().ok(),
            is_overdue: false,
        }
    }

    pub fn put(&self, value: &mut Vec<u8>) {
        value.put_u64_le(self.batch_bytes);
        value.put_u64_le(self.replicas);
        value.put_u8(self.has_erased_commands.into());
        value.extend(self.since_ms.iter().flat_map(|it| it.to_le_bytes()));
    }

    pub fn record(&mut self, frame: &Frame) {
        if !frame.payload.is_empty() {
            self.batch_bytes += frame.size() as u64;
        } else if !frame.head.is_empty() {
            self.replicas |= bit(frame.replica);
        }
    }

    /// Counts a replica's commands as deleted, and returns whether the stored value has changed.
    pub fn erase_commands(&mut self, replica: ReplicaId) -> bool {
        self.replicas & bit(replica) != 0 && !std::mem::replace(&mut self.has_erased_commands, true)
    }

    /// Returns whether the stored time has changed. A batch that has yet to be applied counts as deleted until it is.
    pub fn age(&mut self, held_bytes: u64, now_ms: i64, patience_ms: i64) -> bool {
        let has_deleted_bytes = self.has_erased_commands || self.batch_bytes > held_bytes;
        let since_ms = has_deleted_bytes.then(|| self.since_ms.unwrap_or(now_ms).min(now_ms));
        self.is_overdue = since_ms.is_some_and(|since_ms| now_ms - since_ms >= patience_ms);
        std::mem::replace(&mut self.since_ms, since_ms) != since_ms
    }
}

/// When the checkpoint log and sled were last written afresh.
pub struct KeysWritten(Option<i64>);

impl KeysWritten {
    fn key() -> Bytes {
        full_key(ReplicaId::NODE, Space::Applied, &[])
    }

    pub fn load(table: &TableReader) -> Result<Self, StoreError> {
        let key = Self::key();
        let pair = table.scan(&key, &key).next().transpose()?;
        Ok(Self(pair.and_then(|(_, mut it)| it.try_get_i64_le().ok())))
    }

    /// Starts the count if there is none, or if the clock has gone back.
    pub fn is_overdue(&mut self, now_ms: i64, patience_ms: i64, changes: &mut ChangeMap) -> bool {
        match self.0.filter(|&at_ms| at_ms <= now_ms) {
            Some(at_ms) => now_ms - at_ms >= patience_ms,
            None => {
                self.set(now_ms, changes);
                false
            }
        }
    }

    pub fn set(&mut self, now_ms: i64, changes: &mut ChangeMap) {
        self.0 = Some(now_ms);
        changes.insert(Self::key(), Some(now_ms.to_le_bytes().to_vec().into()));
    }
}
