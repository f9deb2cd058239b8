//! Upkeep of a Raft log that is not running: purging it, finding its damaged entries, and putting others in their place.

use crate::{Changes, EntryId, Frame, ReplicaId, Store, StoreError};

const STEP_BYTES: u64 = 1 << 20;

impl Store {
    /// Drops a replica's entries up to and including one that it has, at the next checkpoint.
    pub fn purge(&self, replica: ReplicaId, through: u64) {
        if let Some(id) = self.with_log(replica, |log| log.id_at(through)) {
            self.commit_and_purge(Changes::new(replica), id);
        }
    }

    /// The entries of a replica's log that cannot be read, in order.
    pub async fn damaged_entries(&self, replica: ReplicaId) -> Result<Vec<EntryId>, StoreError> {
        let (log, mut damaged) = (self.log(replica), Vec::new());
        let mut next = log.last.map_or(0, |last| last.index + 1) - log.entries;
        loop {
            let _pin = self.pin();
            let locations = self.entries(replica, next..u64::MAX, STEP_BYTES);
            if locations.is_empty() {
                return Ok(damaged);
            }
            for frame in self.read_intact(&locations).await? {
                if frame.is_none() {
                    damaged.extend(self.with_log(replica, |log| log.id_at(next)));
                }
                next += 1;
            }
        }
    }

    /// Stores entries again, and has their logs use these copies. An entry that its log no longer has is passed over.
    pub async fn restore_entries(&self, entries: Vec<Frame>) -> Result<(), StoreError> {
        let _pin = self.pin();
        let copies = self.copy_forward(entries.clone()).await?;
        let mut state = self.shared.state.lock();
        for (
            Frame {
                replica,
                term,
                index,
                ..
            },
            copy,
        ) in entries.into_iter().zip(copies)
        {
            state.usage.reprieve(copy);
            state
                .log_to_change(replica)
                .relocate(EntryId { term, index }, copy);
        }
        Ok(())
    }
}
