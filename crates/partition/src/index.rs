//! Where one replica's batches lie in its node's journal, by offset and by time.
//!
//! The index may run ahead of the replica's state, after a crash or during a transfer. Its rows are all committed, so
//! they are kept, and readers are shown only those below the state's end.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use millrace_record::{Batch, Offset};
use millrace_store::{Changes, Location, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;

const ROW_BYTES: usize = 32;
/// Rows under one key.
const RUN_ROWS: usize = 64;
/// The most runs that one read takes from the store.
const RUNS_PER_READ: usize = 16;
/// A full run's key is its end offset. The one that is being filled has this key.
const OPEN_RUN: [u8; 8] = [0xff; 8];

/// One batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub base_offset: Offset,
    last_offset_delta: u32,
    max_timestamp: i64,
    pub location: Location,
}

impl Row {
    pub fn new(base_offset: Offset, batch: &Batch, location: Location) -> Self {
        Self {
            base_offset,
            last_offset_delta: batch.last_offset_delta(),
            max_timestamp: batch.max_timestamp(),
            location,
        }
    }

    fn end(&self) -> Offset {
        self.base_offset
            .saturating_add(u64::from(self.last_offset_delta) + 1)
    }
}

/// A run's value: the latest timestamp before it, then its rows.
fn encode(latest_before: i64, rows: &[Row]) -> Bytes {
    let mut value = Vec::with_capacity(8 + rows.len() * ROW_BYTES);
    value.put_i64_le(latest_before);
    for row in rows {
        value.put_u64_le(row.base_offset);
        value.put_u32_le(row.last_offset_delta);
        value.put_i64_le(row.max_timestamp);
        row.location.put(&mut value);
    }
    value.into()
}

fn decode(mut value: Bytes) -> (i64, impl Iterator<Item = Row>) {
    let latest_before = value.try_get_i64_le().unwrap_or(i64::MIN);
    let rows = std::iter::from_fn(move || {
        Some(Row {
            base_offset: value.try_get_u64_le().ok()?,
            last_offset_delta: value.try_get_u32_le().ok()?,
            max_timestamp: value.try_get_i64_le().ok()?,
            location: Location::take(&mut value)?,
        })
    });
    (latest_before, rows)
}

/// Sorts as the timestamps do.
fn time_key(timestamp: i64) -> [u8; 8] {
    (timestamp ^ i64::MIN).to_be_bytes()
}

/// The last rows, which readers who keep up never go beyond.
struct Tail {
    /// The last full run, if one was filled since opening, then the open run.
    rows: Vec<Row>,
    /// Where the open run starts in `rows`.
    open: usize,
    /// The latest timestamp in any full run.
    latest_in_full_runs: i64,
}

pub struct Index {
    store: Arc<Store>,
    replica: ReplicaId,
    tail: Mutex<Tail>,
}

impl Index {
    pub async fn open(store: Arc<Store>, replica: ReplicaId) -> Result<Self, StoreError> {
        let open_run = store
            .scan(replica, Space::Offsets, &OPEN_RUN, 1)
            .await?
            .pop();
        let (latest_in_full_runs, rows) = decode(open_run.unwrap_or_default().1);
        let tail = Mutex::new(Tail {
            rows: rows.collect(),
            open: 0,
            latest_in_full_runs,
        });
        Ok(Self {
            store,
            replica,
            tail,
        })
    }

    /// The latest timestamp in any row.
    pub fn latest(&self) -> i64 {
        let tail = self.tail.lock();
        let timestamps = tail.rows.iter().map(|row| row.max_timestamp);
        timestamps.fold(tail.latest_in_full_runs, i64::max)
    }

    /// The offset after the last row.
    pub fn end(&self) -> Offset {
        self.tail.lock().rows.last().map_or(0, Row::end)
    }

    /// Adds those of `rows` that it does not have yet.
    pub fn extend(&self, rows: impl IntoIterator<Item = Row>) {
        let tail = &mut *self.tail.lock();
        let mut changes = Changes::new(self.replica);
        for row in rows {
            let end = tail.rows.last().map_or(0, Row::end);
            if row.base_offset < end {
                continue;
            }
            if tail.rows.len() - tail.open == RUN_ROWS {
                tail.rows.drain(..tail.open);
                tail.open = RUN_ROWS;
                changes.set(
                    Space::Offsets,
                    &end.to_be_bytes(),
                    Some(encode(tail.latest_in_full_runs, &tail.rows)),
                );
                let latest = tail
                    .rows
                    .iter()
                    .map(|row| row.max_timestamp)
                    .fold(i64::MIN, i64::max);
                if latest > tail.latest_in_full_runs {
                    tail.latest_in_full_runs = latest;
                    changes.set(
                        Space::Times,
                        &time_key(latest),
                        Some(end.to_be_bytes().to_vec().into()),
                    );
                }
            }
            tail.rows.push(row);
        }
        changes.set(
            Space::Offsets,
            &OPEN_RUN,
            Some(encode(tail.latest_in_full_runs, &tail.rows[tail.open..])),
        );
        // Under the lock, so that a run is in the store before it leaves the tail.
        self.store.commit(changes);
    }

    /// Rows in order, from the one that holds `offset`. It may stop before `max_bytes` or `end`, but gives at least one
    /// if there is one.
    pub async fn rows(
        &self,
        offset: Offset,
        end: Offset,
        max_bytes: usize,
    ) -> Result<Vec<Row>, StoreError> {
        let tail_start = {
            let tail = self.tail.lock();
            match tail.rows.first() {
                Some(first) if offset < first.base_offset => first.base_offset,
                _ => return Ok(pick(tail.rows.iter().copied(), offset, end, max_bytes)),
            }
        };
        let runs = self
            .store
            .scan(
                self.replica,
                Space::Offsets,
                &(offset + 1).to_be_bytes(),
                RUNS_PER_READ,
            )
            .await?;
        let rows = runs.into_iter().flat_map(|(_, run)| decode(run).1);
        // Runs after that point may be changing under the scan.
        Ok(pick(rows, offset, end.min(tail_start), max_bytes))
    }

    /// The first row with a record of at least `timestamp`.
    pub async fn first_reaching(&self, timestamp: i64) -> Result<Option<Row>, StoreError> {
        let reaches = |row: &Row| row.max_timestamp >= timestamp;
        {
            let tail = self.tail.lock();
            if tail.latest_in_full_runs < timestamp {
                return Ok(tail.rows.iter().copied().find(reaches));
            }
        }
        // Every row reaches the lowest timestamp, which has no key.
        let run = match timestamp {
            i64::MIN => None,
            _ => self
                .store
                .scan(self.replica, Space::Times, &time_key(timestamp), 1)
                .await?
                .pop(),
        };
        let run = self
            .store
            .scan(self.replica, Space::Offsets, &run.unwrap_or_default().1, 1)
            .await?
            .pop();
        Ok(decode(run.unwrap_or_default().1).1.find(reaches))
    }
}

fn pick(
    rows: impl Iterator<Item = Row>,
    offset: Offset,
    end: Offset,
    max_bytes: usize,
) -> Vec<Row> {
    let mut bytes = 0;
    rows.skip_while(|row| row.end() <= offset)
        .take_while(|row| {
            let first = bytes == 0;
            bytes += row.location.length as usize;
            row.base_offset < end && (first || bytes <= max_bytes)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use millrace_record::NodeId;
    use millrace_store::OsFileSystem;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    async fn check(batches: Vec<(u32, i64)>, steps: Vec<(usize, u8)>) {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(
            Arc::new(OsFileSystem),
            dir.path(),
            NodeId(1),
            Default::default(),
        )
        .unwrap();
        let mut model: Vec<Row> = Vec::new();
        for (n, (last_offset_delta, jitter)) in batches.into_iter().enumerate() {
            let (base_offset, mut location) =
                (model.last().map_or(0, Row::end), Location::default());
            location.length = 100;
            model.push(Row {
                base_offset,
                last_offset_delta,
                max_timestamp: n as i64 + jitter,
                location,
            });
        }
        let (mut index, mut count) = (
            Index::open(store.clone(), ReplicaId(1)).await.unwrap(),
            0usize,
        );
        for (more, step) in steps {
            let from = count.saturating_sub(3);
            count = model.len().min(count + more);
            index.extend(model[from..count].iter().copied());
            match step {
                0 => store.checkpoint().await.unwrap(),
                1 => index = Index::open(store.clone(), ReplicaId(1)).await.unwrap(),
                _ => {}
            }
        }
        let model = &model[..count];
        let end = model.last().map_or(0, Row::end);
        assert_eq!(index.end(), end);
        for (n, row) in model.iter().enumerate() {
            let found = index.rows(row.end() - 1, end, 350).await.unwrap();
            assert!((1..=3).contains(&found.len()) && model[n..].starts_with(&found));
            assert_eq!(
                index.rows(row.base_offset, row.end(), 350).await.unwrap(),
                [*row]
            );
        }
        for timestamp in (-250..700).step_by(7).chain([i64::MIN, i64::MAX]) {
            let expected = model
                .iter()
                .copied()
                .find(|row| row.max_timestamp >= timestamp);
            assert_eq!(index.first_reaching(timestamp).await.unwrap(), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_offset_and_time_is_found_through_repeats_checkpoints_and_reopening(
            batches in prop::collection::vec((0..4u32, -200..200i64), 0..400),
            steps in prop::collection::vec((0..100usize, 0..3u8), 0..12),
        ) {
            tokio::runtime::Runtime::new().unwrap().block_on(check(batches, steps));
        }
    }
}
