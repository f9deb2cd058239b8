//! Removes the oldest rows, and replaces or removes others.
//!
//! Each step commits the rows along with the holds that they stand for, so a crash between any two leaves both right.

use bytes::{Buf, Bytes};
use millrace_record::Offset;
use millrace_store::{Changes, Space, StoreError};

use super::run::{Extent, decode, encode, previous};
use super::{Index, OPEN_RUN, Row, Tail, pick};

/// A row, and what is to stand in its place.
type Edit = (Row, Option<Row>);

/// Keys that are looked at in one step.
const PAGE: usize = 256;

impl Index {
    /// Releases the batches that end at or before `local_start`. An offset beyond the index's end becomes the new end.
    pub async fn trim(&self, local_start: Offset) -> Result<(), StoreError> {
        let _alone = self.upkeep.lock().await;
        if self.local_start() >= local_start {
            return Ok(());
        }
        while let from = self.local_start()
            && from < local_start
        {
            let end = self.end();
            let stored = self.rows(from, local_start, usize::MAX).await?;
            let tail = &mut *self.tail.lock();
            let mut changes = Changes::new(self.replica);
            // Rows may have been added to the tail meanwhile.
            let (rows, step) = match stored.last() {
                Some(last) if !tail.covers(from) => (stored.clone(), last.end().min(local_start)),
                None if !tail.covers(from) && tail.end() != end => continue,
                _ => {
                    let rows = tail.rows.iter().copied();
                    (pick(rows, from, local_start, usize::MAX), local_start)
                }
            };
            for row in rows.iter().filter(|row| row.end() <= step) {
                changes.release(row.location);
                tail.extent.bytes = tail.extent.bytes.saturating_sub(row.bytes());
            }
            tail.extent.local_start = step;
            tail.save_open_run(&mut changes);
            self.store.commit(changes);
        }
        self.drop_keys(Space::Offsets, local_start).await?;
        self.drop_keys(Space::Times, local_start).await
    }

    /// The live rows from `offset` on that lie in `file` one after another: up to `max_bytes`, unless the first is
    /// larger.
    pub async fn rows_in(
        &self,
        file: u32,
        offset: Offset,
        max_bytes: usize,
    ) -> Result<Vec<Row>, StoreError> {
        let _alone = self.upkeep.lock().await;
        let offset = offset.max(self.local_start());
        let rows = self.rows(offset, Offset::MAX, max_bytes).await?.into_iter();
        Ok(rows.take_while(|row| row.location.file() == file).collect())
    }

    /// Replaces or removes rows, given in order. Returns false if it stopped at one that has changed meanwhile.
    pub async fn replace(&self, edits: &[Edit]) -> Result<bool, StoreError> {
        let _alone = self.upkeep.lock().await;
        let local_start = self.local_start();
        let mut edits = &edits[edits.partition_point(|(row, _)| row.end() <= local_start)..];
        while let Some(&(first, _)) = edits.first() {
            let is_open = self.tail.lock().forget_full_run().covers(first.base_offset);
            let stored = match is_open {
                true => Vec::new(),
                false => self.runs(first.base_offset, 2).await?,
            };
            let mut tail = self.tail.lock();
            let mut changes = Changes::new(self.replica);
            let tail = tail.forget_full_run();
            let made = match &stored[..] {
                // The open run has been filled meanwhile, so another run follows the scanned run now.
                [_, (key, next)] if *key == OPEN_RUN[..] && previous(next) != tail.previous => {
                    continue;
                }
                [(key, run), (next_key, next)] => {
                    let mut rows: Vec<_> = decode(run.clone()).1.collect();
                    let made = edit(&mut rows, edits, &mut tail.extent, &mut changes);
                    let left =
                        (!rows.is_empty()).then(|| encode(tail.extent, &rows, previous(run)));
                    if left.is_none() {
                        tail.relink(next_key, next.clone(), previous(run), &mut changes);
                    }
                    changes.set(Space::Offsets, key, left);
                    made
                }
                _ if !is_open => 0,
                _ if tail.covers(first.base_offset) => {
                    edit(&mut tail.rows, edits, &mut tail.extent, &mut changes)
                }
                // The run has been filled meanwhile.
                _ => continue,
            };
            if made == 0 {
                return Ok(false);
            }
            tail.save_open_run(&mut changes);
            self.store.commit(changes);
            edits = &edits[made..];
        }
        Ok(true)
    }

    /// Deletes each time key that leads to the same run as the next, because its own has been emptied.
    pub async fn thin_times(&self) -> Result<(), StoreError> {
        let _alone = self.upkeep.lock().await;
        let store = &self.store;
        let replica = self.replica;
        let mut from = Vec::new();
        loop {
            let page = store.scan(replica, Space::Times, &from, PAGE).await?;
            let mut changes = Changes::new(self.replica);
            for ((key, run), (_, next_run)) in page.iter().zip(page.iter().skip(1)) {
                let found = store.scan(replica, Space::Offsets, run, 1).await?.pop();
                if found.is_some_and(|(found, _)| found >= *next_run) {
                    changes.set(Space::Times, key, None);
                }
            }
            self.store.commit(changes);
            match page.get(PAGE - 1) {
                Some((last, _)) => from = last.to_vec(),
                None => return Ok(()),
            }
        }
    }

    /// Deletes the keys of dead runs. The last dead run to raise the latest timestamp keeps that key, which says that
    /// later runs may reach a lower one without a key of their own.
    async fn drop_keys(&self, space: Space, local_start: Offset) -> Result<(), StoreError> {
        let mut from = Vec::new();
        loop {
            let page = self.store.scan(self.replica, space, &from, PAGE).await?;
            let dead = page.iter().take_while(|(key, value)| {
                let mut end: &[u8] = if space == Space::Times { value } else { key };
                end.try_get_u64()
                    .is_ok_and(|end| end <= local_start && end != Offset::MAX)
            });
            let dead = &page[..dead.count()];
            let mut changes = Changes::new(self.replica);
            let spared = usize::from(space == Space::Times);
            for (key, _) in &dead[..dead.len().saturating_sub(spared)] {
                changes.set(space, key, None);
            }
            self.store.commit(changes);
            match dead.get(PAGE - 1) {
                Some((last, _)) => from = last.to_vec(),
                None => return Ok(()),
            }
        }
    }
}

impl Tail {
    /// Has a run name another as the one before it. The caller saves the open run.
    fn relink(&mut self, key: &[u8], run: Bytes, previous: Option<Offset>, changes: &mut Changes) {
        if key == OPEN_RUN {
            self.previous = previous;
        } else {
            let rows: Vec<_> = decode(run).1.collect();
            let run = encode(self.extent, &rows, previous);
            changes.set(Space::Offsets, key, Some(run));
        }
    }

    /// Drops the last full run from the tail. The store has that run too, and its copy is the one to change.
    fn forget_full_run(&mut self) -> &mut Self {
        self.rows.drain(..std::mem::take(&mut self.open));
        self
    }
}

/// Makes as many of `edits` as are among `rows`, from the first on, and returns how many.
fn edit(rows: &mut Vec<Row>, edits: &[Edit], extent: &mut Extent, changes: &mut Changes) -> usize {
    let mut made = 0;
    let mut previous = None::<Edit>;
    // The rows after one that has left a file can no longer be reached from that file's mark.
    let lead_past = |edit: Option<Edit>, changes: &mut Changes| {
        if let Some((old, _)) = edit {
            changes.mark(old.location.file(), old.end());
        }
    };
    rows.retain_mut(|row| {
        let Some(&(old, new)) = edits.get(made).filter(|(old, _)| old == row) else {
            lead_past(previous.take(), changes);
            return true;
        };
        changes.release(old.location);
        extent.bytes = extent.bytes.saturating_sub(old.bytes());
        if let Some(new) = new {
            changes.hold(new.location);
            extent.bytes += new.bytes();
            let previous_copy = previous.and_then(|(_, new)| new);
            if previous_copy.is_none_or(|it| it.location.file() != new.location.file()) {
                changes.mark(new.location.file(), new.base_offset);
            }
            *row = new;
        }
        (made, previous) = (made + 1, Some((old, new)));
        new.is_some()
    });
    lead_past(previous, changes);
    made
}
