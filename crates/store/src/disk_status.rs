//! How the disk keeps up with the journal, and how full the disk is. Writers get their backpressure from here.

use std::time::Duration;

use tokio::sync::watch;

use crate::DiskSpace;
use crate::shared::Shared;

/// A bulk copy gives way to fresh writes while the journal has this much to sync.
const COPYING_BACKLOG_BYTES: usize = 8 << 20;

/// The state of a store's disk.
pub struct DiskStatus<'a> {
    pub(crate) shared: &'a Shared,
}

impl DiskStatus<'_> {
    /// How much is appended and not yet fsynced. Callers bound it by backpressure.
    pub fn backlog_bytes(&self) -> usize {
        self.shared.journal.backlog_bytes()
    }

    /// Resolves once the backlog is below `bytes`.
    pub async fn backlog_below(&self, bytes: usize) {
        self.shared.journal.backlog_below(bytes).await;
    }

    /// Resolves when a bulk copy may append some more: once the backlog is small, and at the latest once everything
    /// queued before this call is synced, so that a disk which is never idle cannot starve the copy.
    pub async fn await_turn(&self) {
        tokio::select! {
            biased;
            () = self.backlog_below(COPYING_BACKLOG_BYTES) => {}
            // A failure stops the next append too.
            _ = self.shared.sync() => {}
        }
    }

    /// A number that rises whenever frames have been synced, and that no crash takes back.
    pub fn synced(&self) -> u64 {
        self.shared.journal.synced()
    }

    /// How much of the disk is left.
    pub fn space(&self) -> DiskSpace {
        self.shared.space()
    }

    /// Tells of each change of [`space`](Self::space).
    pub fn watch_space(&self) -> watch::Receiver<DiskSpace> {
        self.shared.free_space().space.subscribe()
    }

    /// How long the journal has been waiting for the disk.
    pub fn stalled_for(&self) -> Duration {
        self.shared.journal.stalled_for()
    }

    /// Whether any file that is known to be damaged is still needed.
    pub fn is_damaged(&self) -> bool {
        !self.shared.state.lock().usage.damaged.is_empty()
    }

    /// Whether the free space is below the reserve, so that the node takes no new records.
    pub fn is_full(&self) -> bool {
        self.space() > DiskSpace::Ok
    }
}
