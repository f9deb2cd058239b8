//! Looks in a replica's own Raft log for a batch that the source of a snapshot cannot read.
//!
//! 1. All nodes crash. Node 1 has applied a batch and its copy has rotted. Node 3 has the batch as an entry still to apply.
//! 2. Node 3 needs a snapshot for the sake of another entry, and node 1 says that no replica serves the batch.
//! 3. If node 3 passed over the batch, installing the snapshot would purge its entry, and the records would be gone. If it
//!    waited for another copy, it would wait for ever.

use millrace_record::Batch;
use millrace_store::{ReplicaId, Store};

use crate::Damage;
use crate::wire::DamagedBatch;

const STEP_BYTES: u64 = 1 << 20;

/// What a replica's log has of a damaged batch.
pub enum OwnCopy {
    /// The batch, stamped.
    Intact(Batch),
    /// The source does not know which entry brought the batch, and one that is yet to be applied looks like it.
    Possible,
    None,
}

impl OwnCopy {
    /// The replica has applied its entries before the index `unapplied`.
    pub async fn find(
        store: &Store,
        replica: ReplicaId,
        unapplied: u64,
        damaged: DamagedBatch,
    ) -> Result<Self, Damage> {
        let _pin = store.pin();
        if let (Some(index), term) = (damaged.entry_index, damaged.entry_term) {
            let locations = store.entries(replica, index..index.saturating_add(1), u64::MAX);
            let mut frames = store.frames().read_intact(&locations).await?;
            let frame = frames.pop().flatten();
            let Some(frame) = frame.filter(|it| (it.index, it.term) == (index, term)) else {
                return Ok(Self::None);
            };
            let batch = Batch::from_trusted(frame.payload)?;
            let batch = batch.stamped(damaged.base_offset, term as i32);
            return Ok(Self::Intact(batch));
        }
        let purged = store.log(replica).purged;
        let mut next = unapplied.max(purged.map_or(0, |it| it.index + 1));
        loop {
            let locations = store.entries(replica, next..u64::MAX, STEP_BYTES);
            if locations.is_empty() {
                return Ok(Self::None);
            }
            next += locations.len() as u64;
            let frames = store.frames().read_intact(&locations).await?;
            let frames = frames.into_iter().flatten();
            let mut batches = frames.filter_map(|it| Batch::from_trusted(it.payload).ok());
            let shape = (damaged.last_offset_delta, damaged.max_timestamp);
            if batches.any(|it| (it.last_offset_delta(), it.max_timestamp()) == shape) {
                return Ok(Self::Possible);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use millrace_record::{BatchBuilder, Compression, NodeId, Record};
    use millrace_store::{EntryId, Frame, OsFileSystem};

    use super::*;

    const REPLICA: ReplicaId = ReplicaId(1);

    /// What a log with the entries 0 to 2 of term 5, of which 0 is applied, has of the batch with this timestamp. Each
    /// entry's batch has its index as its timestamp.
    async fn find(entry: Option<(u64, u64)>, max_timestamp: i64) -> OwnCopy {
        let (dir, fs) = (tempfile::tempdir().unwrap(), Arc::new(OsFileSystem));
        let store = Store::open(fs, dir.path(), NodeId(1), Default::default()).unwrap();
        for index in 0..3 {
            let mut builder = BatchBuilder::default();
            builder.push(&Record {
                timestamp: index as i64,
                ..Record::default()
            });
            let batch = builder.finish(Compression::None, None).into_bytes();
            let frame = Frame::entry(REPLICA, EntryId { term: 5, index }, "head".into(), batch);
            store.append(frame).unwrap();
        }
        let damaged = DamagedBatch {
            base_offset: 70,
            max_timestamp,
            entry_index: entry.map(|(_, index)| index),
            entry_term: entry.map_or(0, |(term, _)| term),
            ..DamagedBatch::default()
        };
        OwnCopy::find(&store, REPLICA, 1, damaged).await.unwrap()
    }

    #[tokio::test]
    async fn the_entry_that_brought_a_batch_supplies_it_at_the_sources_offset() {
        let OwnCopy::Intact(batch) = find(Some((5, 2)), 2).await else {
            panic!("the replica would wait for another copy");
        };
        assert_eq!((batch.base_offset(), batch.leader_epoch()), (70, 5));
        assert_eq!(batch.max_timestamp(), 2);
    }

    #[tokio::test]
    async fn a_batch_is_not_given_up_while_an_unapplied_entry_looks_like_it() {
        assert!(matches!(find(None, 2).await, OwnCopy::Possible));
    }

    #[tokio::test]
    async fn other_entries_do_not_keep_a_replica_from_passing_a_lost_batch() {
        for (entry, timestamp) in [(Some((4, 2)), 2), (Some((5, 3)), 3), (None, 0), (None, 9)] {
            let found = find(entry, timestamp).await;
            assert!(matches!(found, OwnCopy::None), "{entry:?}");
        }
    }
}
