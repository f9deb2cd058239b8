//! Fetches the committed batches that a replica lacks from another, by offset. It resumes wherever it was stopped.

use std::time::Duration;

use millrace_record::{Batch, BatchError, Offset};
use millrace_replication::{GroupError, Source};
use millrace_store::{Frame, StoreError};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::PartitionReplica;
use crate::index::Row;
use crate::wire::{Question, Read, Reply, question};

/// These two bound the memory that catching up takes on a node, however large the gap.
const FETCH_BYTES: u32 = 2 << 20;
const CONCURRENT_FETCHES: usize = 4;
/// A fetch waits while the journal has this much to sync, so that fresh writes come first.
const MAX_BACKLOG_BYTES: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("the source did not answer")]
    Source(#[from] GroupError),
    #[error("the source's answer is malformed: {0}")]
    Reply(#[from] prost::DecodeError),
    #[error("{0}")]
    Damaged(String),
    #[error("the source lacks offset {0} too")]
    Lacking(Offset),
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// The pace and the memory that all of a node's transfers share.
pub struct Transfers {
    bytes_per_second: u64,
    /// When everything fetched so far will have been paid for.
    paid_until: Mutex<Instant>,
    turns: Semaphore,
}

impl Transfers {
    /// Transfers that fetch up to `bytes_per_second` more than their partitions grow by.
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second,
            paid_until: Mutex::new(Instant::now()),
            turns: Semaphore::new(CONCURRENT_FETCHES),
        }
    }

    /// Fills `replica`'s index up to `end`. The batches are durable with the next checkpoint.
    pub(crate) async fn fetch(
        &self,
        replica: &PartitionReplica,
        source: Source,
        end: Offset,
    ) -> Result<(), TransferError> {
        // The source's size when this began, plus what has been fetched free of charge because it grew.
        let mut free_until = None;
        let start = replica.index.end();
        while replica.index.end() < end {
            let started = Instant::now();
            let (fetched, source_bytes) = self.fetch_some(replica, &source, end).await?;
            let free_until = free_until.get_or_insert(source_bytes);
            let free = source_bytes.saturating_sub(*free_until).min(fetched);
            *free_until += free;
            let cost = Duration::from_secs_f64(
                (fetched - free) as f64 / self.bytes_per_second.max(1) as f64,
            );
            let paid_until = {
                let mut paid_until = self.paid_until.lock();
                *paid_until = started.max(*paid_until) + cost;
                *paid_until
            };
            tokio::time::sleep_until(paid_until).await;
        }
        if start < end {
            tracing::info!(
                "replica {} fetched offsets {start} to {} from its leader",
                replica.id,
                end - 1
            );
        }
        Ok(())
    }

    /// Returns the bytes fetched, and those that the source has ever stored.
    async fn fetch_some(
        &self,
        replica: &PartitionReplica,
        source: &Source,
        end: Offset,
    ) -> Result<(u64, u64), TransferError> {
        let _turn = self.turns.acquire().await;
        replica.store.backlog_below(MAX_BACKLOG_BYTES).await;
        let mut offset = replica.index.end();
        let question = Question {
            kind: Some(question::Kind::Read(Read {
                offset,
                max_bytes: FETCH_BYTES,
                wait_ms: 0,
            })),
        };
        let reply = Reply::decode(source.query(question.encode_to_vec().into()).await?)?;
        if let Some(damage) = reply.damage {
            return Err(TransferError::Damaged(damage));
        }
        let source_summary = reply.summary.unwrap_or_default();
        if source_summary.start_offset > offset {
            // Removed there, and so to be removed here.
            replica.index.trim(source_summary.start_offset).await?;
            return Ok((0, source_summary.appended_bytes));
        }
        let _pin = replica.store.pin();
        if reply.batches.is_empty() && offset < end {
            return Err(TransferError::Lacking(offset));
        }
        let (mut rows, mut fetched) = (Vec::new(), 0);
        for (batch, time_ms) in reply.batches.into_iter().zip(reply.times_ms) {
            if offset >= end {
                break;
            }
            let batch = Batch::parse(batch)?;
            // The start may lie within a batch.
            if !(batch.base_offset()..batch.end_offset()).contains(&offset) {
                return Err(TransferError::Lacking(offset));
            }
            offset = batch.base_offset();
            let term = batch.leader_epoch().cast_unsigned().into();
            let location = replica.store.append(Frame::copy(
                replica.id,
                offset,
                term,
                batch.bytes().clone(),
            ))?;
            rows.push(Row::new(offset, &batch, time_ms, location));
            fetched += batch.bytes().len() as u64;
            offset = batch.end_offset();
        }
        replica.index.extend(rows);
        replica.store.flush(drop);
        Ok((fetched, source_summary.appended_bytes))
    }
}
