//! How keys are laid out, and changes to them that are not in sled yet.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};

use crate::{Location, ReplicaId};

/// Divides a replica's keys among their owners. The numbers are on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The store's own: a replica's Raft log, or the node's journal files.
    Log = 0,
    /// How far the state machine has got, or when the node last wrote its keys afresh.
    Applied = 1,
    /// The state machine's state, the same on every replica.
    State = 2,
    /// Where this replica keeps each offset, or the node's marks.
    Offsets = 3,
    /// Where this replica's timestamps first reach each height.
    Times = 4,
    /// How far this replica is compacted.
    Compaction = 5,
    /// The aborted transactions whose records this replica may hold.
    Aborts = 6,
}

/// The length of what comes before a key's own bytes.
pub(crate) const PREFIX_BYTES: usize = 9;

pub(crate) fn full_key(replica: ReplicaId, space: Space, key: &[u8]) -> Bytes {
    let mut full = Vec::with_capacity(PREFIX_BYTES + key.len());
    full.put_slice(&replica.prefix());
    full.put_u8(space as u8);
    full.put_slice(key);
    full.into()
}

/// New values by full key, with `None` for a deletion.
pub(crate) type ChangeMap = BTreeMap<Bytes, Option<Bytes>>;

/// Changes to one replica's keys, which no checkpoint will separate.
#[derive(Debug)]
pub struct Changes {
    pub(crate) replica: ReplicaId,
    pub(crate) list: Vec<(Bytes, Option<Bytes>)>,
    pub(crate) held: Vec<Location>,
    pub(crate) released: Vec<Location>,
    pub(crate) erases_commands: bool,
}

impl Changes {
    /// No changes yet.
    pub fn new(replica: ReplicaId) -> Self {
        Self {
            replica,
            list: Vec::new(),
            held: Vec::new(),
            released: Vec::new(),
            erases_commands: false,
        }
    }

    /// Says that a key now points to a frame, which then stays on disk.
    pub fn hold(&mut self, location: Location) {
        self.held.push(location);
    }

    /// Undoes one [`hold`](Self::hold).
    pub fn release(&mut self, location: Location) {
        self.released.push(location);
    }

    /// Says that the replica's commands so far tell of something that has been deleted, and must leave the disk.
    pub fn erase_commands(&mut self) {
        self.erases_commands = true;
    }

    /// Leaves a number by which the replica can find its frames in a file, until the file goes.
    pub fn mark(&mut self, file: u32, mark: u64) {
        let file = file.to_be_bytes();
        let mark = mark.to_be_bytes();
        let key = [&file[..], &self.replica.prefix(), &mark].concat();
        let key = full_key(ReplicaId::NODE, Space::Offsets, &key);
        self.list.push((key, Some(Bytes::new())));
    }

    /// Sets a key, or deletes it if `value` is `None`.
    pub fn set(&mut self, space: Space, key: &[u8], value: Option<Bytes>) {
        self.list.push((full_key(self.replica, space, key), value));
    }
}
