//! Which records a replica no longer needs.

use millrace_record::Offset;
use millrace_store::StoreError;

use crate::LocalLog;
use crate::index::Row;

impl LocalLog {
    /// The size of the replica's batches in the journal.
    pub fn bytes(&self) -> u64 {
        self.index.bytes()
    }

    /// Lets go of the batches before the partition's start, so that their space can be reclaimed.
    pub async fn shed(&self) -> Result<(), StoreError> {
        let start = self.summary.borrow().start_offset;
        self.shed_before(start).await
    }

    /// Like `shed`, for a start that the leader has committed, and that a full disk may keep from this replica.
    pub async fn shed_before(&self, start: Offset) -> Result<(), StoreError> {
        self.index.trim(start).await?;
        self.erase_trimmed().await?;
        let summary = *self.summary.borrow();
        self.aborts.forget_before(start, &summary).await
    }

    /// Where the partition should start, if that is later than now.
    ///
    /// A batch goes if it was stored before `oldest_kept`, or once those after it come to `max_bytes` without it. None
    /// goes before every reader could see it.
    pub async fn due(
        &self,
        oldest_kept: i64,
        max_bytes: Option<u64>,
    ) -> Result<Option<Offset>, StoreError> {
        self.shed().await?;
        let local_start = self.index.local_start();
        let end = self.summary.borrow().stable();
        let mut bytes = self.bytes();
        let is_young = matches!(*self.oldest.lock(), Some((at, time_ms)) if at == local_start && time_ms >= oldest_kept);
        if local_start >= end || is_young && max_bytes.is_none_or(|max| bytes <= max) {
            return Ok(None);
        }
        let mut start = local_start;
        let stays = |row: &Row| {
            bytes = bytes.saturating_sub(row.bytes());
            let is_due = row.time_ms < oldest_kept || max_bytes.is_some_and(|max| bytes >= max);
            let goes = is_due && row.end() <= end;
            start = if goes { row.end() } else { start };
            !goes
        };
        let first = self.index.find(local_start, stays).await?;
        // No later batch will take a draining partition's start past the offsets that a recovery has left out.
        if first.is_none() && self.summary.borrow().is_closed {
            start = start.max(end);
        }
        *self.oldest.lock() = first.map(|row| (start, row.time_ms));
        Ok((start > local_start).then_some(start))
    }
}
