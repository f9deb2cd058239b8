//! The thread that makes changed keys durable: to the checkpoint log first, then to sled.

mod copies;

use std::sync::Arc;

pub use copies::CheckpointLog;

use crate::disk::{Change, Checkpoint};
use crate::journal::Position;
use crate::keys::{ChangeMap, full_key};
use crate::store::{Phase, Shared};
use crate::table::Table;
use crate::{ReplicaId, Space, StoreError};

pub struct Checkpointer {
    pub shared: Arc<Shared>,
    pub log: CheckpointLog,
    pub table: Table,
}

impl Checkpointer {
    /// Takes a checkpoint at each interval and on each request, until the store is closed or abandoned.
    pub fn run(mut self) -> Result<(), StoreError> {
        loop {
            let mut state = self.shared.state.lock();
            if state.checkpoint_waiters.is_empty() && state.phase == Phase::Open {
                self.shared
                    .checkpoint_wanted
                    .wait_for(&mut state, self.shared.settings.checkpoint_interval);
            }
            let (phase, waiters) = (state.phase, std::mem::take(&mut state.checkpoint_waiters));
            drop(state);
            if phase == Phase::Abandoned {
                return Ok(());
            }
            self.take()?;
            if phase == Phase::Closing {
                self.shared.journal.finish()?;
                return self.table.seal(&self.shared.dir, self.log.extent.sequence);
            }
            waiters.into_iter().for_each(|waiter| _ = waiter.send(()));
        }
    }

    /// Takes a checkpoint, if anything has changed.
    pub fn take(&mut self) -> Result<(), StoreError> {
        let Some(checkpoint) = self.cut() else {
            return Ok(());
        };
        // A key may point at any frame before the cut, and must not become durable before that frame.
        self.shared.journal.sync()?;
        self.log.append(&checkpoint)?;
        self.shared.journal.record_checkpoint(checkpoint.sequence);
        self.table.apply(&checkpoint)?;
        self.shared.state.lock().in_checkpoint = Arc::default();
        if self
            .log
            .has_outgrown(self.shared.settings.checkpoint_log_bytes)
        {
            self.log.start_over(&self.table)?;
        }
        Ok(())
    }

    /// Takes the changes and the journal's position at one instant: both move only under this lock.
    fn cut(&self) -> Option<Checkpoint> {
        let mut guard = self.shared.state.lock();
        let state = &mut *guard;
        let mut changes = std::mem::take(&mut state.changes);
        for replica in state.changed_logs.drain() {
            if let Some(log) = state.logs.get_mut(&replica) {
                log.save(replica, &mut changes);
            }
        }
        let cut = self.shared.journal.cut();
        record_file_ends(&cut.file_ends, &mut changes);
        if changes.is_empty() && state.removed.is_empty() {
            return None;
        }
        let changes = Arc::new(changes);
        state.in_checkpoint = changes.clone();
        let removed_replicas = state.removed.drain(..).map(|replica| replica.0).collect();
        drop(guard);
        Some(Checkpoint {
            sequence: self.log.extent.sequence + 1,
            replay_from: cut.end.into(),
            changes: changes
                .iter()
                .map(|(key, value)| Change {
                    key: key.clone(),
                    value: value.clone(),
                })
                .collect(),
            removed_replicas,
            partial: false,
        })
    }
}

/// Names live journal files, each with the position that it is synced up to.
pub fn record_file_ends(ends: &[Position], changes: &mut ChangeMap) {
    for &end in ends {
        let key = full_key(ReplicaId::NODE, Space::Log, &end.file.to_be_bytes());
        changes.insert(key, Some(u64::from(end).to_le_bytes().to_vec().into()));
    }
}
