//! Where one replica's batches lie in its node's journal, by offset and by time. `upkeep` removes and moves them.
//!
//! Offsets may lack rows, but the last row is never taken out, so that the index's end stays where it is.
//! Each run names the one before it, which tells a run that has gone missing from one that compaction has emptied.
//! The index may run ahead of the replica's state, after a crash or during a transfer. Rows are always committed, so
//! they are kept, and readers are shown only those below the state's end. Each live row holds its frame in the store.

mod run;
#[cfg(test)]
mod tests;
mod truncation;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::{Buf, Bytes};
use millrace_record::Offset;
use millrace_store::{Changes, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;

pub use self::run::Row;
use self::run::{Extent, decode, encode, previous, time_key};

/// Rows under one key.
const RUN_ROWS: usize = 64;
/// The most runs that one read takes from the store.
const RUNS_PER_READ: usize = 16;
/// A full run's key is its end offset when it was filled. The run that is being filled has this key.
const OPEN_RUN: [u8; 8] = [0xff; 8];

/// The last rows, which readers who keep up never go beyond.
struct Tail {
    /// The last full run, if one was filled since opening, then the open run.
    rows: Vec<Row>,
    /// Where the open run starts in `rows`.
    open: usize,
    /// The key of the run before the open one.
    previous: Option<Offset>,
    extent: Extent,
}

impl Tail {
    fn end(&self) -> Offset {
        let end = self.rows.last().map_or(0, Row::end);
        end.max(self.extent.local_start)
    }

    /// Whether the tail has every row from `offset` on.
    fn covers(&self, offset: Offset) -> bool {
        let first = self.rows.first();
        first.is_none_or(|first| first.base_offset <= offset)
    }

    fn save_open_run(&self, changes: &mut Changes) {
        let run = encode(self.extent, &self.rows[self.open..], self.previous);
        changes.set(Space::Offsets, &OPEN_RUN, Some(run));
    }
}

/// One replica's rows.
pub struct Index {
    store: Arc<Store>,
    replica: ReplicaId,
    tail: Mutex<Tail>,
    /// Held while rows are removed or moved.
    upkeep: tokio::sync::Mutex<()>,
    /// The last local start offset at which the first batch was found to hold no earlier record.
    pub(crate) erased_before: AtomicU64,
}

impl Index {
    /// Loads the replica's last rows.
    pub async fn open(store: Arc<Store>, replica: ReplicaId) -> Result<Self, StoreError> {
        let open_run = store.get(replica, Space::Offsets, &OPEN_RUN).await?;
        let previous = open_run.as_deref().map_or(Some(0), previous);
        let (extent, rows) = decode(open_run.unwrap_or_default());
        let tail = Mutex::new(Tail {
            rows: rows.collect(),
            open: 0,
            previous,
            extent,
        });
        Ok(Self {
            store,
            replica,
            tail,
            upkeep: Default::default(),
            erased_before: AtomicU64::new(0),
        })
    }

    /// The local start offset, before which the index has nothing.
    pub fn local_start(&self) -> Offset {
        self.tail.lock().extent.local_start
    }

    /// The next offset that the index needs.
    pub fn end(&self) -> Offset {
        self.tail.lock().end()
    }

    /// The size of the replica's batches in the journal.
    pub fn bytes(&self) -> u64 {
        self.tail.lock().extent.bytes
    }

    /// When the last batch was stored.
    pub fn last_time_ms(&self) -> Option<i64> {
        self.tail.lock().rows.last().map(|row| row.time_ms)
    }

    /// Adds each of `rows` that the index does not have yet, and has not removed.
    pub fn extend(&self, rows: impl IntoIterator<Item = Row>) {
        let tail = &mut *self.tail.lock();
        let mut changes = Changes::new(self.replica);
        let before = tail.end();
        for row in rows {
            if row.end() <= tail.end() {
                continue;
            }
            let file = row.location.file();
            if tail.rows.last().map(|last| last.location.file()) != Some(file) {
                changes.mark(file, row.base_offset);
            }
            if tail.rows.len() - tail.open == RUN_ROWS {
                tail.rows.drain(..tail.open);
                tail.open = RUN_ROWS;
                let end = tail.rows[RUN_ROWS - 1].end();
                let run = encode(tail.extent, &tail.rows, tail.previous.replace(end));
                let key = end.to_be_bytes();
                changes.set(Space::Offsets, &key, Some(run));
                let timestamps = tail.rows.iter().map(|row| row.max_timestamp);
                let latest = timestamps.fold(i64::MIN, i64::max);
                if latest > tail.extent.latest_in_full_runs {
                    tail.extent.latest_in_full_runs = latest;
                    changes.set(Space::Times, &time_key(latest), Some(key.to_vec().into()));
                }
            }
            changes.hold(row.location);
            tail.extent.bytes += row.bytes();
            tail.rows.push(row);
        }
        if tail.end() > before {
            tail.save_open_run(&mut changes);
            // Under the lock, so that a run is in the store before it leaves the tail.
            self.store.commit(changes);
        }
    }

    /// Some rows from the row that holds or follows `offset`, all before `end`: up to `max_bytes`, unless the first is
    /// larger.
    ///
    /// The caller must not use the rows if the local start offset has passed `offset` by the time that this returns.
    pub async fn rows(
        &self,
        mut offset: Offset,
        end: Offset,
        max_bytes: usize,
    ) -> Result<Vec<Row>, StoreError> {
        loop {
            let tail_start = {
                let tail = self.tail.lock();
                if tail.covers(offset) {
                    return Ok(pick(tail.rows.iter().copied(), offset, end, max_bytes));
                }
                tail.rows[0].base_offset
            };
            let runs = self.runs(offset, RUNS_PER_READ).await?;
            let rows = runs.into_iter().flat_map(|(_, run)| decode(run).1);
            // Runs after that point may be changing under the scan.
            let rows = pick(rows, offset, end.min(tail_start), max_bytes);
            if !rows.is_empty() || end <= tail_start {
                return Ok(rows);
            }
            offset = tail_start;
        }
    }

    /// Up to `limit` runs with their keys, from the run that holds or follows `offset`. Fails rather than skip a run.
    async fn runs(&self, offset: Offset, limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let after = (offset + 1).to_be_bytes();
        let scan = || self.store.scan(self.replica, Space::Offsets, &after, limit);
        let runs = scan().await?;
        if is_unbroken(&runs, offset.max(self.local_start()), limit) {
            return Ok(runs);
        }
        // If sled has lost a key, the node now rebuilds it. Otherwise the scan has crossed a change to the runs.
        self.store.verify_keys().await?;
        let runs = scan().await?;
        match is_unbroken(&runs, offset.max(self.local_start()), limit) {
            true => Ok(runs),
            false => Err(StoreError::MissingRows { offset }),
        }
    }

    /// The first live row from `offset` on that passes `test`, which sees them in order.
    pub async fn find(
        &self,
        mut offset: Offset,
        mut test: impl FnMut(&Row) -> bool,
    ) -> Result<Option<Row>, StoreError> {
        loop {
            offset = offset.max(self.local_start());
            let rows = self.rows(offset, Offset::MAX, usize::MAX).await?;
            if self.local_start() > offset {
                continue;
            }
            match (rows.iter().find(|row| test(row)), rows.last()) {
                (None, Some(last)) => offset = last.end(),
                (found, _) => return Ok(found.copied()),
            }
        }
    }

    /// The first row from `offset` on that has a record with at least this timestamp.
    ///
    /// The search starts at the first run that ever reached the timestamp or, if that run has gone, at the next.
    pub async fn first_reaching(
        &self,
        timestamp: i64,
        offset: Offset,
    ) -> Result<Option<Row>, StoreError> {
        let open_run = {
            let tail = self.tail.lock();
            let first = tail.rows.get(tail.open).map_or(0, |row| row.base_offset);
            (tail.extent.latest_in_full_runs < timestamp).then_some(first)
        };
        let first = match open_run {
            Some(first) => first,
            // Every row reaches the lowest timestamp, which has no key.
            None if timestamp == i64::MIN => 0,
            None => {
                let from = time_key(timestamp);
                let found = self.store.scan(self.replica, Space::Times, &from, 1);
                let (_, key) = found.await?.pop().unwrap_or_default();
                let end = (&key[..]).try_get_u64().unwrap_or(0);
                let run = self.runs(end.saturating_sub(1), 1).await?.pop();
                let run = run.unwrap_or_default();
                decode(run.1).1.next().map_or(0, |row| row.base_offset)
            }
        };
        self.find(first.max(offset), |row| row.max_timestamp >= timestamp)
            .await
    }

    /// The latest timestamp in any live row.
    pub async fn latest(&self) -> Result<i64, StoreError> {
        let ever = {
            let tail = self.tail.lock();
            let timestamps = tail.rows.iter().map(|row| row.max_timestamp);
            timestamps.fold(tail.extent.latest_in_full_runs, i64::max)
        };
        if self.first_reaching(ever, 0).await?.is_some() {
            return Ok(ever);
        }
        let mut latest = i64::MIN;
        let note = |row: &Row| {
            latest = latest.max(row.max_timestamp);
            false
        };
        self.find(0, note).await?;
        Ok(latest)
    }
}

/// Whether a scan for `limit` runs has found every run whose key is above `reached`, as far as it went.
fn is_unbroken(runs: &[(Bytes, Bytes)], mut reached: Offset, limit: usize) -> bool {
    for (key, run) in runs {
        if previous(run).is_some_and(|previous| previous > reached) {
            return false;
        }
        reached = reached.max((&key[..]).try_get_u64().unwrap_or(0));
    }
    runs.len() == limit || reached == Offset::MAX
}

/// The local start offset of an index whose values are `runs`, and the rows above that offset.
pub fn live_rows(runs: Vec<Bytes>) -> (Offset, impl Iterator<Item = Row>) {
    let (Extent { local_start, .. }, _) = decode(runs.last().cloned().unwrap_or_default());
    let rows = runs.into_iter().flat_map(|run| decode(run).1);
    (local_start, rows.filter(move |row| row.end() > local_start))
}

/// The part of `rows` that [`Index::rows`] would give.
pub fn pick(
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
