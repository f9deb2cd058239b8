//! Finds the journal files that are mostly dead, and what is still live in them.

use bytes::Buf;

use crate::{ReplicaId, Space, SparseFile, Store, StoreError};

/// A store's files, for whoever empties them.
pub struct SparseFiles<'a>(pub &'a Store);

impl SparseFiles<'_> {
    /// The files that are worth emptying.
    pub fn list(&self) -> Vec<SparseFile> {
        self.0.shared.state.lock().usage.sparse().collect()
    }

    /// Each replica whose Raft log has entries in a file, with the index of the last.
    pub fn entries_in(&self, file: u32) -> Vec<(ReplicaId, u64)> {
        let state = self.0.shared.state.lock();
        let logs = state.logs.iter();
        logs.filter_map(|(&replica, log)| Some((replica, log.last_in(file)?)))
            .collect()
    }

    /// Every [mark](crate::Changes::mark) that has been made in a file, in order.
    pub async fn marks(&self, file: u32) -> Result<Vec<(ReplicaId, u64)>, StoreError> {
        let store = self.0;
        let mut marks = Vec::new();
        let mut from = file.to_be_bytes().to_vec();
        loop {
            let page = store.scan(ReplicaId::NODE, Space::Offsets, &from, 1024);
            let page = page.await?;
            let Some((last, _)) = page.last() else {
                return Ok(marks);
            };
            from = [&last[..], &[0]].concat();
            for (mut key, _) in page {
                match (key.try_get_u32(), key.try_get_u64(), key.try_get_u64()) {
                    (Ok(number), Ok(replica), Ok(mark)) if number == file => {
                        marks.push((ReplicaId(replica), mark))
                    }
                    _ => return Ok(marks),
                }
            }
        }
    }

    /// Whether the disk has the free space to copy `bytes` forward.
    pub fn can_copy(&self, bytes: u64) -> Result<bool, StoreError> {
        self.0.shared.free_space().can_copy(bytes)
    }
}
