//! The batches that one replica holds on this node. The local log knows nothing of Raft or of peers.

mod compacted;
mod counting;
mod erasure;
mod own_copy;
mod retention;
mod salvage;
mod tally;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use millrace_record::{Batch, BatchError, Offset};
use millrace_store::{Frame, ReplicaId, Store, StoreError};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::compacted::Compaction;
pub use self::own_copy::OwnCopy;
use self::tally::Tally;
use crate::aborts::Aborts;
use crate::index::{Index, Row};
use crate::wire::Summary;

/// Why a replica could not read or rewrite its batches.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    /// The disk failed, or is full.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// This replica's copy of a batch fails its checksum, or is gone.
    #[error("offsets {} to {} are damaged", .0.start, .0.end - 1)]
    Offsets(Range<Offset>),
    /// A stored batch cannot be decoded.
    #[error(transparent)]
    Batch(#[from] BatchError),
}

/// Where one replica's batches lie, and which of its transactions were aborted.
pub struct LocalLog {
    pub(crate) id: ReplicaId,
    pub(crate) store: Arc<Store>,
    pub(crate) index: Index,
    pub(crate) aborts: Aborts,
    pub(crate) compaction: Compaction,
    /// What readers may see: the log start offset, the last stable offset and the high watermark.
    pub(crate) summary: watch::Sender<Summary>,
    /// Missing until something is counted.
    tally: OnceLock<Box<Tally>>,
    /// When the batch at this local start offset was stored, so that retention need not read the index to find nothing
    /// due.
    oldest: Mutex<Option<(Offset, i64)>>,
}

impl LocalLog {
    pub(crate) async fn open(store: Arc<Store>, id: ReplicaId) -> Result<Self, StoreError> {
        Ok(Self {
            id,
            index: Index::open(store.clone(), id).await?,
            compaction: Compaction::open(&store, id).await?,
            aborts: Aborts::new(store.clone(), id),
            store,
            summary: watch::Sender::default(),
            tally: OnceLock::new(),
            oldest: Mutex::default(),
        })
    }

    /// The rows' batches, up to the first that is damaged. Fails if the very first is damaged.
    pub(crate) async fn load(&self, rows: &[Row]) -> Result<Vec<Batch>, Damage> {
        let locations: Vec<_> = rows.iter().map(|row| row.location).collect();
        let frames = self.store.frames().read_intact(&locations).await?;
        if let Some(None) = frames.first() {
            return Err(Damage::Offsets(rows[0].base_offset..rows[0].end()));
        }
        let intact = frames.into_iter().map_while(|frame| frame).zip(rows);
        intact
            .map(|(frame, row)| {
                Ok(Batch::from_trusted(frame.payload)?.stamped(row.base_offset, frame.term as i32))
            })
            .collect()
    }

    /// Puts each batch in place of its row's. Returns false if a row has changed meanwhile, and some are left undone.
    pub(crate) async fn rewrite(&self, changed: Vec<(Row, Batch)>) -> Result<bool, StoreError> {
        let _pin = self.store.pin();
        let end = self.index.end();
        let copied = changed.iter().filter(|it| needs_copy(it, end));
        let frames = Vec::from_iter(copied.map(|(row, batch)| self.frame(row.base_offset, batch)));
        let copies = if frames.is_empty() {
            Vec::new()
        } else {
            self.store.copy_forward(frames).await?
        };
        let mut copies = copies.into_iter();
        let edits = changed.iter().map(|pair @ (row, batch)| {
            let copy = needs_copy(pair, end).then(|| copies.next()).flatten();
            let new = copy.map(|copy| Row::new(row.base_offset, batch, row.time_ms, copy));
            (*row, new)
        });
        let replaced = self.index.replace(&edits.collect::<Vec<_>>()).await;
        self.tally.get().inspect(|it| it.forget());
        replaced
    }

    /// The frame for a stamped batch that does not come from the Raft log.
    pub(crate) fn frame(&self, base_offset: Offset, batch: &Batch) -> Frame {
        let term = batch.leader_epoch().cast_unsigned().into();
        Frame::copy(self.id, base_offset, term, batch.bytes().clone())
    }

    /// A copy may be clean beyond its end, but what the Raft log adds there is not.
    pub(crate) fn expect_uncompacted(&self) {
        let end = self.index.end();
        self.compaction.update(|own| own.clean = own.clean.min(end));
    }

    /// A frame that reads as damaged, for a row whose batch is lost.
    pub(crate) fn stand_in(&self, row: Row) -> Frame {
        let lost = Batch::lost(row.last_offset_delta, row.max_timestamp);
        Frame::copy(self.id, row.base_offset, 0, lost.into_bytes())
    }
}

/// Whether what is left of a row's batch must be written again. The row that reaches `end` stays even if it is empty.
pub fn needs_copy((row, left): &(Row, Batch), end: Offset) -> bool {
    left.record_count() > 0 || row.end() >= end
}
