//! Removes the oldest rows, and points rows at copies of their frames.
//!
//! Each step commits the rows along with the holds that they stand for, so a crash between any two leaves both right.

use bytes::Buf;
use millrace_record::Offset;
use millrace_store::{Changes, Location, Space, StoreError};

use super::run::{decode, encode};
use super::{Index, Row, pick};

/// Keys that are looked at in one step.
const PAGE: usize = 256;

impl Index {
    /// Releases the batches that end at or before `floor`. It may be beyond the end, which it then becomes.
    pub async fn trim(&self, floor: Offset) -> Result<(), StoreError> {
        let _alone = self.upkeep.lock().await;
        if self.floor() >= floor {
            return Ok(());
        }
        while let from = self.floor()
            && from < floor
        {
            let end = self.end();
            let stored = self.rows(from, floor, usize::MAX).await?;
            let (tail, mut changes) = (&mut *self.tail.lock(), Changes::new(self.replica));
            // Rows may have been added to the tail meanwhile.
            let (rows, step) = match stored.last() {
                Some(last) if !tail.covers(from) => (stored.clone(), last.end().min(floor)),
                None if !tail.covers(from) && tail.end() != end => continue,
                _ => (
                    pick(tail.rows.iter().copied(), from, floor, usize::MAX),
                    floor,
                ),
            };
            for row in rows.iter().filter(|row| row.end() <= step) {
                changes.release(row.location);
                tail.extent.bytes = tail.extent.bytes.saturating_sub(row.bytes());
            }
            tail.extent.floor = step;
            tail.save_open_run(&mut changes);
            self.store.commit(changes);
        }
        self.drop_keys(Space::Offsets, floor).await?;
        self.drop_keys(Space::Times, floor).await
    }

    /// The live rows from `offset` on that lie in `file` one after another: up to `max_bytes`, unless the first is larger.
    pub async fn rows_in(
        &self,
        file: u32,
        offset: Offset,
        max_bytes: usize,
    ) -> Result<Vec<Row>, StoreError> {
        let _alone = self.upkeep.lock().await;
        let rows = self
            .rows(offset.max(self.floor()), Offset::MAX, max_bytes)
            .await?;
        Ok(rows
            .into_iter()
            .take_while(|row| row.location.file() == file)
            .collect())
    }

    /// Points rows that follow one another at copies of their frames, unless they have been removed meanwhile.
    pub async fn relocate(&self, moves: &[(Row, Location)]) -> Result<(), StoreError> {
        let _alone = self.upkeep.lock().await;
        let floor = self.floor();
        let mut moves = &moves[moves.partition_point(|(row, _)| row.end() <= floor)..];
        while let Some(&(first, copy)) = moves.first() {
            let after = (first.base_offset + 1).to_be_bytes();
            let is_in_tail = self.tail.lock().covers(first.base_offset);
            let stored = match is_in_tail {
                true => None,
                false => self
                    .store
                    .scan(self.replica, Space::Offsets, &after, 1)
                    .await?
                    .pop(),
            };
            let (tail, mut changes) = (&mut *self.tail.lock(), Changes::new(self.replica));
            let moved = if let Some((key, run)) = stored {
                let mut rows: Vec<_> = decode(run).1.collect();
                let moved = repoint(&mut rows, moves, &mut changes);
                changes.set(Space::Offsets, &key, Some(encode(tail.extent, &rows)));
                moved
            } else if tail.covers(first.base_offset) {
                let moved = repoint(&mut tail.rows, moves, &mut changes);
                let full = &tail.rows[..tail.open];
                if let Some(last) = full.last().filter(|last| last.end() > first.base_offset) {
                    changes.set(
                        Space::Offsets,
                        &last.end().to_be_bytes(),
                        Some(encode(tail.extent, full)),
                    );
                }
                tail.save_open_run(&mut changes);
                moved
            } else {
                continue;
            };
            let Some((last, _)) = moves[..moved].last() else {
                return Ok(());
            };
            changes.mark(copy.file(), first.base_offset);
            // What follows in the old file can no longer be reached from its mark.
            changes.mark(last.location.file(), last.end());
            self.store.commit(changes);
            moves = &moves[moved..];
        }
        Ok(())
    }

    /// Deletes the keys of dead runs. The last dead run to raise the latest timestamp keeps that key, which says that
    /// later runs may reach a lower one without a key of their own.
    async fn drop_keys(&self, space: Space, floor: Offset) -> Result<(), StoreError> {
        let mut from = Vec::new();
        loop {
            let page = self.store.scan(self.replica, space, &from, PAGE).await?;
            let dead = page.iter().take_while(|(key, value)| {
                let mut end = if space == Space::Times {
                    &value[..]
                } else {
                    &key[..]
                };
                end.try_get_u64()
                    .is_ok_and(|end| end <= floor && end != Offset::MAX)
            });
            let (dead, mut changes) = (&page[..dead.count()], Changes::new(self.replica));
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

/// Makes as many of `moves` as are among `rows`, from the first on, and returns how many.
fn repoint(rows: &mut [Row], moves: &[(Row, Location)], changes: &mut Changes) -> usize {
    let first = rows
        .iter()
        .position(|row| *row == moves[0].0)
        .unwrap_or(rows.len());
    let pairs = rows[first..].iter_mut().zip(moves);
    let made = pairs
        .take_while(|(row, (old, _))| **row == *old)
        .map(|(row, &(old, copy))| {
            changes.release(old.location);
            changes.hold(copy);
            row.location = copy;
        });
    made.count()
}
