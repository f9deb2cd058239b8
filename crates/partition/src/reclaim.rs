//! Empties the journal files that are mostly dead, damaged or overdue, so that the store can remove them.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_pacing::{Pacer, next_tick};
use millrace_replication::Replication;
use millrace_store::{Frame, SparseFile, SparseFiles, Store, StoreError};

use crate::PartitionReplica;
use crate::index::Row;
use crate::replica::Repair;

const TICK: Duration = Duration::from_millis(200);
/// A file that is still losing batches may soon have none left, so it is emptied only after it has lost none for this
/// long, or once no more than one part in `NEARLY_DEAD` is live.
const SETTLING: Duration = Duration::from_secs(5);
const NEARLY_DEAD: u64 = 32;
/// How often a damaged file is tried again.
const REPAIR_INTERVAL: Duration = Duration::from_secs(2);
/// How long a file that could not be emptied is left alone.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// How long a pass may spend on overdue files, of which there may be hours' worth, before it looks for urgent files.
const PASS_TIME: Duration = Duration::from_secs(1);
/// What is copied with one fsync.
const STEP_BYTES: usize = 4 << 20;

/// Batches on their way out of a file.
#[derive(Default)]
struct Relocation {
    rows: Vec<(Arc<PartitionReplica>, Vec<Row>)>,
    frames: Vec<Frame>,
    bytes: usize,
}

struct Reclaimer {
    store: Arc<Store>,
    replication: Arc<Replication>,
    pacer: Pacer,
}

/// Runs for as long as the node does, and copies no more than `bytes_per_second`.
pub async fn reclaim(
    store: Arc<Store>,
    replication: Arc<Replication>,
    bytes_per_second: u64,
) -> Infallible {
    let reclaimer = Reclaimer {
        store,
        replication,
        pacer: Pacer::new(bytes_per_second),
    };
    // Each file as it was last seen, and when it is to be emptied if it stays so.
    let mut seen = HashMap::<u32, (SparseFile, Instant)>::new();
    loop {
        next_tick(TICK).await;
        let earlier = std::mem::take(&mut seen);
        let mut files = SparseFiles(&reclaimer.store).list();
        // The cheapest files come first, because on a full disk they free the space for the other files' copies.
        files.sort_by_key(|file| file.held_bytes);
        let started = Instant::now();
        for file in files {
            let must_go = file.is_damaged || file.is_overdue;
            let patience = if file.held_bytes * NEARLY_DEAD > file.bytes && !must_go {
                SETTLING
            } else {
                Duration::ZERO
            };
            let unchanged = earlier.get(&file.number).filter(|(was, _)| *was == file);
            let mut due = unchanged.map_or_else(|| Instant::now() + patience, |&(_, due)| due);
            let must_wait = file.is_overdue && !file.is_damaged && started.elapsed() > PASS_TIME;
            if due <= Instant::now() && !must_wait {
                let emptied = reclaimer.empty(file).await;
                let pause = match emptied {
                    Ok(()) if file.is_damaged => REPAIR_INTERVAL,
                    Ok(()) | Err(StoreError::Full) => SETTLING,
                    Err(_) => PAUSE_AFTER_FAILURE,
                };
                due = Instant::now() + pause;
                if let Err(error) = emptied
                    && !matches!(error, StoreError::Full)
                {
                    tracing::warn!("a journal file cannot be reclaimed: {error}");
                }
            }
            seen.insert(file.number, (file, due));
        }
    }
}

impl Reclaimer {
    async fn empty(&self, file: SparseFile) -> Result<(), StoreError> {
        let replicas = self.replication.replicas();
        let logs = SparseFiles(&self.store).entries_in(file.number);
        if file.is_damaged {
            tracing::debug!("{file:?} is being emptied, and has entries of {logs:?}");
        }
        for (replica, last) in logs {
            replicas.shorten(replica, last);
        }
        if file.held_bytes == 0 {
            return Ok(());
        }
        if self.store.disk().is_full() && !SparseFiles(&self.store).can_copy(file.held_bytes)? {
            return Err(StoreError::Full);
        }
        let mut load = Relocation::default();
        // The replicas that cannot be repaired in this pass.
        let mut waiting = HashSet::new();
        for (id, mut offset) in SparseFiles(&self.store).marks(file.number).await? {
            let Some(replica) = replicas.machine_of::<PartitionReplica>(id) else {
                continue;
            };
            // Several marks can lead to the same rows, once those before them have been removed.
            let taken = load.rows.last().filter(|(last, _)| last.log.id == id);
            offset = offset.max(taken.and_then(|(_, rows)| rows.last()).map_or(0, Row::end));
            while !waiting.contains(&id) {
                let pin = self.store.pin();
                let index = &replica.log.index;
                let mut rows = index.rows_in(file.number, offset, STEP_BYTES).await?;
                if rows.is_empty() {
                    break;
                }
                let locations: Vec<_> = rows.iter().map(|row| row.location).collect();
                let frames = self.store.frames().read_intact(&locations).await?;
                drop(pin);
                let intact = frames.iter().take_while(|frame| frame.is_some()).count();
                if intact == 0 {
                    // A repair may move the rows after its own too, and leaves a mark for the next pass.
                    let damaged = rows.iter().zip(&frames).take_while(|(_, it)| it.is_none());
                    for (&row, _) in damaged {
                        offset = row.end();
                        let must_go = file.is_damaged && file.is_overdue;
                        let repair = replica.repair(row, must_go).await?;
                        waiting.extend((repair == Repair::Later).then_some(id));
                        if repair != Repair::Lost {
                            break;
                        }
                    }
                    continue;
                }
                rows.truncate(intact);
                load.frames
                    .extend(frames.into_iter().flatten().take(intact));
                offset = rows[intact - 1].end();
                load.bytes += rows.iter().map(Row::bytes).sum::<u64>() as usize;
                load.rows.push((replica.clone(), rows));
                if load.bytes >= STEP_BYTES {
                    self.carry(std::mem::take(&mut load)).await?;
                }
            }
        }
        self.carry(load).await
    }

    async fn carry(&self, load: Relocation) -> Result<(), StoreError> {
        if load.frames.is_empty() {
            return Ok(());
        }
        let started = tokio::time::Instant::now();
        let pin = self.store.pin();
        let mut copies = self.store.copy_forward(load.frames).await?.into_iter();
        for (replica, rows) in load.rows {
            let pairs = rows.into_iter().zip(&mut copies);
            let moves = Vec::from_iter(pairs.map(|(row, copy)| row.moved_to(copy)));
            replica.log.index.replace(&moves).await?;
        }
        drop(pin);
        self.pacer.pay(started, load.bytes as u64).await;
        Ok(())
    }
}
