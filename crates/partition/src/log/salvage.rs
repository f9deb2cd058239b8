//! Takes batches from a folder that has been set aside, and drops those that no applied entry accounts for.

use std::sync::Arc;

use millrace_record::Batch;
use millrace_store::{Changes, Frame, OldFolder, ReplicaId, Space, StoreError};
use prost::Message;
use tokio::task::spawn_blocking;

use super::{LocalLog, OwnCopy};
use crate::index::{Row, live_rows};

/// What a lost replica has of a row's batch. Blocks.
fn find_in(old: &OldFolder, lost: ReplicaId, row: Row) -> Result<OwnCopy, StoreError> {
    let read = |location| {
        let frame = old.read(location)?;
        let batch = |it: Frame| {
            let batch = Batch::from_trusted(it.payload).ok()?;
            Some(batch.stamped(row.base_offset, it.term as i32))
        };
        Ok::<_, StoreError>(frame.and_then(batch))
    };
    let runs = Vec::from_iter(old.keys(lost, Space::Offsets).map(|(_, run)| run));
    let is_it = |it: &Row| (it.base_offset, it.end()) == (row.base_offset, row.end());
    if let Some(Row { location, .. }) = live_rows(runs).1.find(is_it) {
        return Ok(read(location)?.map_or(OwnCopy::None, OwnCopy::Intact));
    }
    // The entries since its last checkpoint have no offsets.
    for (_, location) in old.entries(lost, 0) {
        let shape = read(location)?.map(|it| (it.last_offset_delta(), it.max_timestamp()));
        if shape == Some((row.last_offset_delta, row.max_timestamp)) {
            return Ok(OwnCopy::Possible);
        }
    }
    Ok(OwnCopy::None)
}

impl LocalLog {
    /// Drops the batches that a transfer has fetched ahead of the state, before the offsets jump past them. Otherwise:
    ///
    /// 1. A replica whose state ends at 100 fetches offsets 100 to 499, which a transaction has written and not ended.
    /// 2. The other replicas are lost, and this replica's end jumps past 500.
    /// 3. The state knows of no transaction, so readers of committed records get records that were never committed.
    pub(crate) async fn drop_unapplied(&self) -> Result<(), StoreError> {
        let _alone = self.compaction.suspend().await;
        let end = self.summary.borrow().end_offset;
        self.index.truncate(end).await
    }

    /// Copies the intact batches of a lost replica to the same offsets here, and returns whether all were intact.
    pub(crate) async fn copy_from(
        &self,
        old: Arc<OldFolder>,
        lost: ReplicaId,
    ) -> Result<bool, StoreError> {
        let _alone = self.compaction.suspend().await;
        let runs = Vec::from_iter(old.keys(lost, Space::Offsets).map(|(_, run)| run));
        let (local_start, rows) = live_rows(runs);
        self.index.trim(local_start).await?;
        let mut has_all = true;
        for row in rows {
            if self.store.disk().is_full() {
                return Err(StoreError::Full);
            }
            let old = old.clone();
            let frame = spawn_blocking(move || old.read(row.location)).await;
            let frame = frame.map_err(|_| StoreError::Stopped)??;
            has_all &= frame.is_some();
            // A copy that was cut short goes on where it ended.
            if row.end() > self.index.end() {
                self.adopt(row, frame).await?;
            }
        }
        let mut changes = Changes::new(self.id);
        for (key, aborted) in old.keys(lost, Space::Aborts) {
            changes.set(Space::Aborts, &key, Some(aborted));
        }
        self.store.commit(changes);
        if let Some((_, compacted)) = old.keys(lost, Space::Compaction).next() {
            let compacted = Message::decode(compacted).unwrap_or_default();
            self.compaction.update(|own| *own = compacted);
        }
        Ok(has_all)
    }

    /// The rows of the batches that a transfer has passed over, because no replica could supply them.
    pub(crate) async fn passed_over(&self) -> Result<Vec<Row>, StoreError> {
        let mut rows = Vec::new();
        let mut offset = 0;
        let stand_in = Frame::copy(self.id, 0, 0, Batch::lost(0, 0).into_bytes());
        let has_its_size = |row: &Row| row.bytes() == stand_in.size() as u64;
        while let Some(row) = self.index.find(offset, has_its_size).await? {
            if self.store.frames().read_intact(&[row.location]).await? == [None] {
                rows.push(row);
            }
            offset = row.end();
        }
        Ok(rows)
    }

    /// Takes the passed-over batches from a lost replica. Returns false if a batch there may be out of reach.
    pub(crate) async fn fill_from(
        &self,
        old: Arc<OldFolder>,
        lost: ReplicaId,
    ) -> Result<bool, StoreError> {
        let _alone = self.compaction.suspend().await;
        let mut is_exhausted = true;
        for row in self.passed_over().await? {
            let old = old.clone();
            let finding = spawn_blocking(move || find_in(&old, lost, row));
            match finding.await.map_err(|_| StoreError::Stopped)?? {
                // An older version may hold records whose tombstones this replica has dropped.
                OwnCopy::Intact(batch)
                    if self.compaction.get().applied_horizon <= row.base_offset =>
                {
                    self.compaction
                        .update(|own| own.clean = own.clean.min(row.base_offset));
                    is_exhausted &= self.rewrite(vec![(row, batch)]).await?;
                }
                OwnCopy::Intact(_) | OwnCopy::Possible => is_exhausted = false,
                OwnCopy::None => {}
            }
        }
        self.store.checkpoint().await.and(Ok(is_exhausted))
    }

    /// A batch without an intact frame reads as damaged here too.
    async fn adopt(&self, row: Row, frame: Option<Frame>) -> Result<(), StoreError> {
        self.store.disk().await_turn().await;
        let _pin = self.store.pin();
        let locations = match frame {
            Some(Frame { term, payload, .. }) => {
                let copy = Frame::copy(self.id, row.base_offset, term, payload);
                vec![self.store.append(copy)?]
            }
            None => self.store.copy_forward(vec![self.stand_in(row)]).await?,
        };
        let rows = locations.iter().map(|&location| Row { location, ..row });
        self.index.extend(rows);
        Ok(())
    }
}
