//! Takes the last rows out of an index that has run ahead of its replica's state.

use bytes::Bytes;
use millrace_record::Offset;
use millrace_store::{Changes, Space, StoreError};

use super::run::{decode, previous};
use super::{Index, RUNS_PER_READ};

impl Index {
    /// Removes the rows that end after `end`. Nothing may add rows meanwhile.
    pub async fn truncate(&self, end: Offset) -> Result<(), StoreError> {
        let _alone = self.upkeep.lock().await;
        let local_start = self.local_start();
        if self.end() <= end.max(local_start) {
            return Ok(());
        }
        let store = &self.store;
        let replica = self.replica;
        let mut changes = Changes::new(replica);
        let mut freed = 0;
        // The last run that keeps a row becomes the open one.
        let mut from = Vec::new();
        let mut last_kept = None::<(Bytes, Bytes)>;
        loop {
            let runs = store.scan(replica, Space::Offsets, &from, RUNS_PER_READ);
            let runs = runs.await?;
            let Some((last, _)) = runs.last() else {
                break;
            };
            from = [&last[..], &[0]].concat();
            for (key, run) in runs {
                let rows = Vec::from_iter(decode(run.clone()).1);
                for row in rows.iter().filter(|row| row.end() > end.max(local_start)) {
                    changes.release(row.location);
                    freed += row.bytes();
                }
                match rows.first() {
                    Some(first) if first.end() <= end => last_kept = Some((key, run)),
                    _ => changes.set(Space::Offsets, &key, None),
                }
            }
        }
        let tail = &mut *self.tail.lock();
        (tail.rows, tail.open, tail.previous) = (Vec::new(), 0, Some(0));
        if let Some((key, run)) = last_kept {
            changes.set(Space::Offsets, &key, None);
            tail.previous = previous(&run);
            tail.rows
                .extend(decode(run).1.filter(|row| row.end() <= end));
        }
        tail.extent.bytes = tail.extent.bytes.saturating_sub(freed);
        tail.save_open_run(&mut changes);
        self.store.commit(changes);
        Ok(())
    }
}
