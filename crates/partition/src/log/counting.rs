//! Counts the records that a reader would get from a range of offsets.
//!
//! The index has the count of most batches. A batch is read only if it may be a marker, may have been thinned by
//! compaction, or lies within a transaction that has not committed. Long stretches are remembered, so a backlog is
//! walked once, and so are whole counts, so that a group which stands still in an idle partition costs no walk at all.

use std::collections::BTreeMap;
use std::ops::Range;

use millrace_record::{Batch, Keyed, Offset};
use millrace_store::StoreError;
use tokio::task::spawn_blocking;

use super::tally::Stretch;
use super::{Damage, LocalLog};
use crate::index::Row;
use crate::wire::{self, Summary};

/// A stretch ends once it has cost this much. A row costs 1, and a batch that is read costs more by its size.
const STRETCH_COST: u64 = 8192;
const READ_COST: u64 = 32;
const BYTES_PER_COST: u64 = 256;
/// How many stretches one count walks. What is left counts by its offsets, until later counts have got that far.
const STRETCHES_PER_COUNT: usize = 8;

impl LocalLog {
    /// `open` gives the first offset of each producer's open transaction.
    pub(crate) async fn count(
        &self,
        span: wire::Span,
        summary: &Summary,
        open: impl Fn() -> BTreeMap<i64, Offset>,
    ) -> Result<u64, Damage> {
        let compacted = self.compaction.get();
        let end = span.end.min(summary.end_offset);
        let mut at = span.start.max(summary.start_offset);
        let mut records = 0;
        let span = (at, end);
        let version = (summary.end_offset, compacted);
        let tally = self.tally.get_or_init(Box::default);
        if let Some(records) = tally.recall_count(span, version) {
            return Ok(records);
        }
        let mut walks_left = STRETCHES_PER_COUNT;
        let mut is_exact = true;
        while at < end {
            let known = tally.first_in(at..end, compacted);
            let unknown = at..known.map_or(end, |(start, _)| start);
            let stretch = match known {
                Some((_, stretch)) if unknown.is_empty() => stretch,
                _ if walks_left == 0 => {
                    is_exact = false;
                    Stretch {
                        end: unknown.end,
                        records: unknown.end - at,
                    }
                }
                _ => {
                    walks_left -= 1;
                    let walking = self.walk(unknown.clone(), compacted.clean, summary, &open);
                    let stretch = walking.await?;
                    let is_long = stretch.end < unknown.end;
                    if is_long && stretch.end <= summary.stable() {
                        tally.remember(at, stretch, compacted);
                    }
                    stretch
                }
            };
            (at, records) = (stretch.end, records + stretch.records);
        }
        if is_exact {
            tally.remember_count(span, records, version);
        }
        Ok(records)
    }

    /// Counts from the start of `offsets`, up to their end or as far as a stretch goes.
    async fn walk(
        &self,
        offsets: Range<Offset>,
        clean: Offset,
        summary: &Summary,
        open: impl Fn() -> BTreeMap<i64, Offset>,
    ) -> Result<Stretch, Damage> {
        let open = open();
        let is_open = |batch: &Batch| {
            let first = batch.producer().and_then(|it| open.get(&it.id));
            batch.is_transactional() && first.is_some_and(|&first| first <= batch.base_offset())
        };
        let mut at = offsets.start;
        let mut records = 0;
        let mut cost = 0;
        while at < offsets.end && cost < STRETCH_COST {
            at = at.max(self.index.local_start());
            let rows = self.index.rows(at, offsets.end, usize::MAX).await?;
            let Some(last) = rows.last() else {
                at = offsets.end;
                break;
            };
            let aborted = self.aborts.overlapping(at..last.end(), summary).await?;
            let mut in_aborted = aborted.spans().peekable();
            for row in rows {
                if cost >= STRETCH_COST {
                    break;
                }
                while in_aborted.next_if(|it| it.end <= row.base_offset).is_some() {}
                let may_be_uncommitted = row.end() > summary.stable()
                    || in_aborted.peek().is_some_and(|it| it.start < row.end());
                let part = at.max(row.base_offset)..offsets.end.min(row.end());
                (at, cost) = (part.end, cost + 1);
                if !may_be_uncommitted && is_plain(&row, clean) {
                    records += part.end - part.start;
                    continue;
                }
                cost += READ_COST + row.bytes() / BYTES_PER_COST;
                for batch in self.load(&[row]).await? {
                    if !batch.is_marker() && !aborted.covers(&batch) && !is_open(&batch) {
                        records += records_in(batch, part.clone()).await?;
                    }
                }
            }
        }
        let end = at.min(offsets.end);
        Ok(Stretch { end, records })
    }
}

/// Whether a row's batch is sure to have a record at each of its offsets. Markers and empty batches have no timestamp.
fn is_plain(row: &Row, clean: Offset) -> bool {
    let may_be_thinned =
        row.base_offset < clean && (row.last_offset_delta > 0 || row.end() >= clean);
    row.max_timestamp >= 0 && !may_be_thinned
}

/// How many of a batch's records lie in `part` of its offsets.
async fn records_in(batch: Batch, part: Range<Offset>) -> Result<u64, Damage> {
    if part == (batch.base_offset()..batch.end_offset()) {
        return Ok(batch.record_count().into());
    }
    if batch.record_count() > batch.last_offset_delta() {
        return Ok(part.end - part.start);
    }
    let counting = spawn_blocking(move || {
        let mut records = 0;
        let counted =
            batch.each_key(|Keyed { offset, .. }| records += u64::from(part.contains(&offset)));
        counted.map(|()| records)
    });
    Ok(counting.await.map_err(|_| StoreError::Stopped)??)
}
