//! Fetches the committed batches that a replica lacks from another, by offset. A stopped transfer resumes.
//!
//! The source may have dropped tombstones that this replica never saw. Then the replica fetches all its batches again,
//! or the keys that they deleted would come back.

use std::sync::{Arc, Weak};

use millrace_pacing::Pacer;
use millrace_record::{Batch, BatchError, Offset};
use millrace_replication::{GroupError, Replication, Source};
use millrace_store::StoreError;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::index::Row;
use crate::log::OwnCopy;
use crate::wire::{Aborted, Question, Read, Reply, Summary, question};
use crate::{Damage, LocalLog};

/// These two bound the memory that catching up takes on a node, however large the gap.
const FETCH_BYTES: u32 = 2 << 20;
const CONCURRENT_FETCHES: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("the source did not answer")]
    Source(#[from] GroupError),
    #[error("the source's answer is malformed: {0}")]
    Reply(#[from] prost::DecodeError),
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Unread(String),
    #[error("the source lacks offset {0} too")]
    Lacking(Offset),
    #[error("the source is not compacted far enough")]
    Uncompacted,
    #[error(transparent)]
    Batch(#[from] BatchError),

    #[error(transparent)]
    Store(#[from] StoreError),
}

/// The pace and the memory that all of a node's transfers share.
pub struct Transfers {
    pub(crate) replication: Weak<Replication>,
    pacer: Pacer,
    turns: Semaphore,
}

impl Transfers {
    /// Transfers that fetch up to `bytes_per_second` more than their partitions grow by.
    pub fn new(replication: &Arc<Replication>, bytes_per_second: u64) -> Self {
        Self {
            replication: Arc::downgrade(replication),
            pacer: Pacer::new(bytes_per_second),
            turns: Semaphore::new(CONCURRENT_FETCHES),
        }
    }

    /// Fills the log's index up to `end`. The batches are durable with the next checkpoint.
    pub(crate) async fn fetch(
        &self,
        log: &LocalLog,
        source: Source,
        end: Offset,
    ) -> Result<(), TransferError> {
        // The source's size when this began, plus what has been fetched free of charge because it grew.
        let mut free_until = None;
        let _alone = log.compaction.suspend().await;
        let start = log.index.end();
        let mut refetch = None::<Refetch>;
        while log.index.end() < end {
            let started = Instant::now();
            let turn = self.turns.acquire().await;
            let offset = refetch.map_or(log.index.end(), |it| it.next.max(log.index.local_start()));
            let fetch = Fetch::from(self, log, &source, offset, false).await?;
            let fetched = fetch.bytes();
            let source_bytes = fetch.summary.appended_bytes;
            refetch = fetch.store(log, refetch, end).await?;
            drop(turn);
            let free_until = free_until.get_or_insert(source_bytes);
            let free = source_bytes.saturating_sub(*free_until).min(fetched);
            *free_until += free;
            self.pacer.pay(started, fetched - free).await;
        }
        if start < end {
            let id = log.id;
            let last = end - 1;
            tracing::info!("replica {id} fetched offsets {start} to {last} from its leader");
        }
        Ok(())
    }

    /// Puts the source's version in place of a damaged batch, and of a few that follow it. Suspend compaction first.
    pub(crate) async fn refetch(
        &self,
        log: &LocalLog,
        source: &Source,
        row: Row,
    ) -> Result<(), TransferError> {
        let next = row.base_offset;
        let clean = log.compaction.get().clean;
        let mut refetch = Some(Refetch { next, clean });
        let mut until = row.end();
        while let Some(Refetch { next, clean }) = refetch.filter(|it| it.next < until) {
            let started = Instant::now();
            let turn = self.turns.acquire().await;
            let offset = next.max(log.index.local_start());
            let fetch = Fetch::from(self, log, source, offset, true).await?;
            // A source that is being removed says so of everything. This replica's own log brings any real trim.
            if fetch.summary.start_offset > offset {
                return Err(TransferError::Lacking(offset));
            }
            // The source may hold records whose tombstones this replica has dropped.
            if offset.max(fetch.clean) < log.compaction.get().applied_horizon {
                return Err(TransferError::Uncompacted);
            }
            // Any other record that this replica had removed is removed again by its next pass.
            let source_clean = fetch.clean.max(offset);
            log.compaction
                .update(|own| own.clean = own.clean.min(source_clean));
            let fetched = fetch.bytes();
            let clean = clean.min(source_clean);
            let storing = fetch.store(log, Some(Refetch { next, clean }), until);
            refetch = storing.await?;
            if refetch == Some(Refetch::START) {
                until = Offset::MAX;
            }
            drop(turn);
            self.pacer.pay(started, fetched).await;
        }
        Ok(())
    }
}

/// A second fetch of what a replica holds.
#[derive(Clone, Copy, PartialEq)]
struct Refetch {
    next: Offset,
    /// The least that the source has been clean to, so far.
    clean: Offset,
}

impl Refetch {
    const START: Self = Self {
        next: 0,
        clean: Offset::MAX,
    };
}

/// One answer from the source.
struct Fetch {
    offset: Offset,
    summary: Summary,
    /// Each with the time at which it was stored.
    batches: Vec<(Batch, i64)>,
    /// No replica has the next batch intact, and `batches` holds only what stands for it.
    is_lost: bool,
    aborted: Vec<Aborted>,
    clean: Offset,
    applied_horizon: Offset,
}

impl Fetch {
    async fn from(
        transfers: &Transfers,
        log: &LocalLog,
        source: &Source,
        offset: Offset,
        alone: bool,
    ) -> Result<Self, TransferError> {
        if log.store.disk().is_full() {
            return Err(StoreError::Full.into());
        }
        log.store.disk().await_turn().await;
        let read = Read {
            offset,
            max_bytes: FETCH_BYTES,
            wait_ms: 0,
            for_copy: true,
            committed: false,
            must_fit: false,
        };
        let kind = Some(question::Kind::Read(read));
        let question = Question { kind, alone };
        let mut reply = Reply::verified(source.query(question.encode_to_vec().into()).await?)?;
        let (batches, is_lost) = match reply.damage.take() {
            Some(cause) => {
                let (batch, is_lost) = Self::despite(transfers, log, &reply, cause, alone).await?;
                (vec![batch], is_lost)
            }
            None => {
                let batches = reply.batches.into_iter().zip(reply.times_ms);
                let batches =
                    batches.map(|(batch, time_ms)| Ok((Batch::from_trusted(batch)?, time_ms)));
                (batches.collect::<Result<_, BatchError>>()?, false)
            }
        };
        Ok(Self {
            offset,
            summary: reply.summary.unwrap_or_default(),
            batches,
            is_lost,
            aborted: reply.aborted,
            clean: reply.clean,
            applied_horizon: reply.applied_horizon,
        })
    }

    /// What to store for a batch that the source cannot read, and whether that only stands in for a lost one.
    async fn despite(
        transfers: &Transfers,
        log: &LocalLog,
        reply: &Reply,
        cause: String,
        alone: bool,
    ) -> Result<((Batch, i64), bool), TransferError> {
        if let Some((damaged, replication)) =
            reply.damaged_batch.zip(transfers.replication.upgrade())
        {
            let unapplied = replication.replicas().first_unapplied(log.id).await?;
            match OwnCopy::find(&log.store, log.id, unapplied, damaged).await? {
                OwnCopy::Intact(batch) => return Ok(((batch, damaged.time_ms), false)),
                // Unless the source was asked alone, it has asked every other replica too.
                OwnCopy::None if !alone && !reply.may_pass => {
                    let batch = Batch::lost(damaged.last_offset_delta, damaged.max_timestamp);
                    let batch = batch.stamped(damaged.base_offset, 0);
                    return Ok(((batch, damaged.time_ms), true));
                }
                OwnCopy::None | OwnCopy::Possible => {}
            }
        }
        Err(match reply.may_pass {
            true => TransferError::Unread(cause),
            false => TransferError::Damaged(cause),
        })
    }

    fn bytes(&self) -> u64 {
        let batches = self.batches.iter();
        batches.map(|(batch, _)| batch.bytes().len() as u64).sum()
    }

    /// Returns what is to be fetched again before anything new, if anything is.
    async fn store(
        mut self,
        log: &LocalLog,
        refetch: Option<Refetch>,
        end: Offset,
    ) -> Result<Option<Refetch>, TransferError> {
        if self.summary.start_offset > self.offset {
            // Removed there, and so to be removed here.
            log.index.trim(self.summary.start_offset).await?;
            return Ok(refetch.filter(|_| log.bytes() > 0));
        }
        if refetch.is_none() {
            let ends_early = |(batch, _): &(Batch, i64)| batch.end_offset() < end;
            let needed = self.batches.partition_point(ends_early);
            self.batches.truncate(needed + 1);
        }
        let reached = self.batches.last().map_or(0, |(last, _)| last.end_offset());
        if reached <= self.offset {
            return Err(TransferError::Lacking(self.offset));
        }
        let holds_any = log.bytes() > 0;
        let clean = refetch.map_or(log.compaction.get().clean, |it| it.clean);
        let lacks_tombstones = self.applied_horizon > self.offset;
        if holds_any && lacks_tombstones && self.applied_horizon > clean {
            return Ok(Some(Refetch::START));
        }
        log.compaction.update(|own| {
            if lacks_tombstones {
                own.applied_horizon = own.applied_horizon.max(self.applied_horizon.min(reached));
            }
            own.first_tombstone = (self.clean > 0).then_some(0).or(own.first_tombstone);
            if refetch.is_none() {
                let limit = if holds_any { own.clean } else { Offset::MAX };
                own.clean = self.clean.max(self.offset).min(limit);
            }
        });
        match refetch {
            Some(refetch) => self.replace_batches(log, refetch, reached).await,
            None if self.is_lost => self.append_lost(log).await.map(|()| None),
            None => self.append(log).map(|()| None),
        }
    }

    /// Gives a lost batch a row whose frame reads as damaged, so that the replica refuses readers as the others do.
    async fn append_lost(self, log: &LocalLog) -> Result<(), TransferError> {
        let _pin = log.store.pin();
        for (batch, time_ms) in self.batches {
            let offset = batch.base_offset();
            // Not into the journal, whose cache would serve it without a check.
            let copies = log.store.copy_forward(vec![log.frame(offset, &batch)]);
            let rows = copies.await?.into_iter();
            log.index
                .extend(rows.map(|copy| Row::new(offset, &batch, time_ms, copy)));
        }
        Ok(())
    }

    fn append(self, log: &LocalLog) -> Result<(), TransferError> {
        let _pin = log.store.pin();
        let mut rows = Vec::new();
        log.aborts.note(&self.aborted);
        for (batch, time_ms) in self.batches {
            let location = log.store.append(log.frame(batch.base_offset(), &batch))?;
            rows.push(Row::new(batch.base_offset(), &batch, time_ms, location));
        }
        log.index.extend(rows);
        log.store.flush(drop);
        Ok(())
    }

    /// Puts the source's version in place of each of the replica's batches before `reached`.
    async fn replace_batches(
        self,
        log: &LocalLog,
        refetch: Refetch,
        reached: Offset,
    ) -> Result<Option<Refetch>, TransferError> {
        let rows = log.index.rows(self.offset, reached, usize::MAX).await?;
        let next = rows.last().map_or(reached, Row::end);
        let clean = refetch.clean.min(self.clean);
        let span = |(batch, _): &(Batch, i64)| (batch.base_offset(), batch.end_offset());
        let version = |row: Row| {
            let wanted = (row.base_offset, row.end());
            match self.batches.binary_search_by_key(&wanted, span) {
                Ok(index) => (row, self.batches[index].0.clone()),
                Err(_) => (row, Batch::empty(row.last_offset_delta)),
            }
        };
        // What stands for a lost batch never takes the place of this replica's own copy.
        let is_replaced = |row: &Row| !(self.is_lost && row.end() == reached);
        let versions = rows.into_iter().filter(is_replaced).map(version);
        if !log.rewrite(versions.collect()).await? {
            return Ok(Some(Refetch { clean, ..refetch }));
        }
        let is_done = next >= log.index.end();
        log.compaction
            .update(|own| own.clean = own.clean.max(if is_done { clean } else { clean.min(next) }));
        Ok((!is_done).then_some(Refetch { next, clean }))
    }
}

impl From<Damage> for TransferError {
    fn from(damage: Damage) -> Self {
        match damage {
            Damage::Store(error) => error.into(),
            Damage::Batch(error) => error.into(),
            Damage::Offsets(_) => Self::Damaged(damage.to_string()),
        }
    }
}
