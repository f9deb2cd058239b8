//! What the store holds in memory between checkpoints, under one lock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::keys::ChangeMap;
use crate::log::Log;
use crate::usage::Usage;
use crate::{Changes, ReplicaId, StoreError};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Lifecycle {
    #[default]
    Open,
    Closing,
    Abandoned,
}

/// What a checkpoint is cut from.
#[derive(Default)]
pub(crate) struct State {
    pub logs: HashMap<ReplicaId, Log>,
    pub changed_logs: HashSet<ReplicaId>,
    pub changes: ChangeMap,
    pub usage: Usage,
    /// The changes that are on their way to sled.
    pub in_checkpoint: Arc<ChangeMap>,
    /// sled has no key after this one.
    pub last_stored_key: Bytes,
    pub removed: Vec<ReplicaId>,
    pub checkpoint_waiters: Vec<oneshot::Sender<()>>,
    /// Asks the checkpointer to read back sled and the checkpoint log.
    pub doubts_checkpoints: bool,
    /// The size of one copy of the checkpoint log.
    pub checkpoint_log_bytes: u64,
    pub lifecycle: Lifecycle,
}

impl State {
    pub fn new(logs: HashMap<ReplicaId, Log>, usage: Usage) -> Self {
        Self {
            logs,
            usage,
            ..Self::default()
        }
    }

    pub fn commit(&mut self, changes: Changes) {
        if changes.erases_commands {
            self.usage.erase_commands(changes.replica);
        }
        self.changes.extend(changes.list);
        changes.held.into_iter().for_each(|it| self.usage.hold(it));
        for location in changes.released {
            self.usage.release(location);
        }
    }

    pub fn log_to_change(&mut self, replica: ReplicaId) -> &mut Log {
        self.changed_logs.insert(replica);
        self.logs.entry(replica).or_default()
    }

    /// Has a file emptied, unless it has gone already.
    pub fn mark_corrupt(&mut self, file: u32, fault: &StoreError) {
        if self.usage.knows(file) && self.usage.damaged.insert(file) {
            tracing::warn!("{fault}; what is needed of it will be fetched from other nodes");
        }
    }
}
