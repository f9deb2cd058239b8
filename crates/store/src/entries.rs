//! Finds the damaged entries of a Raft log, and puts intact copies in their place.

use crate::{EntryId, Frame, ReplicaId, Store, StoreError};

const STEP_BYTES: u64 = 1 << 20;

/// Repairs the Raft log of a replica that is not running.
pub struct LogRepair<'a>(pub &'a Store);

impl LogRepair<'_> {
    /// The entries of a replica's log that cannot be read, in order.
    pub async fn damaged_entries(&self, replica: ReplicaId) -> Result<Vec<EntryId>, StoreError> {
        let log = self.0.log(replica);
        let mut damaged = Vec::new();
        let mut next = log.last.map_or(0, |last| last.index + 1) - log.entries;
        loop {
            let _pin = self.0.pin();
            let locations = self.0.entries(replica, next..u64::MAX, STEP_BYTES);
            if locations.is_empty() {
                return Ok(damaged);
            }
            for frame in self.0.frames().read_intact(&locations).await? {
                if frame.is_none() {
                    damaged.extend(self.0.with_log(replica, |log| log.id_at(next)));
                }
                next += 1;
            }
        }
    }

    /// Stores entries again, and has their logs use these copies. An entry that its log no longer has is passed over.
    pub async fn restore_entries(&self, entries: Vec<Frame>) -> Result<(), StoreError> {
        let _pin = self.0.pin();
        let copies = self.0.copy_forward(entries.clone()).await?;
        let mut state = self.0.shared.state.lock();
        for (frame, copy) in entries.into_iter().zip(copies) {
            state.usage.reprieve(copy);
            let log = state.log_to_change(frame.replica);
            log.relocate(frame.id(), copy);
        }
        Ok(())
    }
}
