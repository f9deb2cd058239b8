//! What the store's users and its threads share.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::{oneshot, watch};

use crate::journal::Journal;
use crate::kept::Keeper;
use crate::keys::ChangeMap;
use crate::log::Log;
use crate::table::TableReader;
use crate::usage::Usage;
use crate::{Changes, Fullness, ReplicaId, StoreError, StoreSettings};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Phase {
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
    pub removed: Vec<ReplicaId>,
    pub checkpoint_waiters: Vec<oneshot::Sender<()>>,
    /// Has sled and the checkpoint log read back.
    pub doubts_checkpoints: bool,
    /// The size of one copy of that.
    pub checkpoint_log_bytes: u64,
    pub phase: Phase,
}

impl State {
    pub fn new(logs: HashMap<ReplicaId, Log>, usage: Usage) -> Self {
        Self {
            logs,
            usage,
            ..Self::default()
        }
    }

    pub(super) fn commit(&mut self, changes: Changes) {
        if changes.erases_commands {
            self.usage.erase_commands(changes.replica);
        }
        self.changes.extend(changes.list);
        changes.held.into_iter().for_each(|it| self.usage.hold(it));
        changes
            .released
            .into_iter()
            .for_each(|it| self.usage.release(it));
    }

    pub fn log_to_change(&mut self, replica: ReplicaId) -> &mut Log {
        self.changed_logs.insert(replica);
        self.logs.entry(replica).or_default()
    }
}

pub(crate) struct Shared {
    pub dir: PathBuf,
    pub settings: StoreSettings,
    pub journal: Journal,
    pub state: Mutex<State>,
    pub keeper: Mutex<Keeper>,
    pub checkpoint_wanted: Condvar,
    /// A scan holds the lock until it ends, so that no file of sled is removed under it.
    pub table: Arc<RwLock<TableReader>>,
    pub(super) failure: watch::Sender<Option<StoreError>>,
}

impl Shared {
    pub fn fullness(&self) -> Fullness {
        *self.journal.files.room.fullness.borrow()
    }

    /// Stops the store, and tells whoever waits for that.
    pub fn fail(&self, error: StoreError) {
        self.failure
            .send_modify(|first| _ = first.get_or_insert(error.clone()));
        self.abandon(error);
    }

    pub(super) fn abandon(&self, reason: StoreError) {
        self.journal.files.room.closing.store(true, Relaxed);
        self.journal.stop(reason);
        let mut state = self.state.lock();
        state.phase = Phase::Abandoned;
        state.checkpoint_waiters.clear();
        self.checkpoint_wanted.notify_one();
    }
}
