//! One replica of a partition: its state and index, driven by its Raft group, and the reads that it can answer alone.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use millrace_record::{Batch, BatchError, MAX_BATCH_BYTES, Offset, Record, now_ms};
use millrace_replication::{Committed, Source, StateKeys, StateMachine, Unreadable};
use millrace_store::{Changes, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::Transfers;
use crate::compaction::Compaction;
use crate::index::{Index, Row, pick};
use crate::state::State;
use crate::wire::{self, Reply, Summary, command, question};

/// The most that one read returns or waits, whatever it asks for.
const MAX_READ_BYTES: usize = 16 << 20;
const MAX_WAIT: Duration = Duration::from_secs(60);
/// A reader is expected back for this long.
const RETURN: Duration = Duration::from_secs(5);

/// Why a replica could not read or rewrite its batches.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    /// The disk failed, or is full.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// This replica's copy of a batch fails its checksum, or is gone.
    #[error("offsets {} to {} are damaged", .0.start, .0.end - 1)]
    Offsets(Range<Offset>),
    /// A stored batch cannot be decoded.
    #[error(transparent)]
    Batch(#[from] BatchError),
}

#[derive(Default)]
struct Applying {
    state: State,
    /// The batches stored in this run of applies.
    rows: Vec<Row>,
}

/// The state machine that a partition's Raft group runs on one node.
pub struct PartitionReplica {
    pub(crate) id: ReplicaId,
    pub(crate) store: Arc<Store>,
    pub(crate) index: Index,
    pub(crate) compaction: Compaction,
    pub(crate) transfers: Arc<Transfers>,
    applying: Mutex<Applying>,
    /// What readers may see.
    pub(crate) summary: watch::Sender<Summary>,
    /// When a reader last asked it for batches.
    read_at: Mutex<Option<Instant>>,
    /// When the batch at this floor was stored, so that retention need not read the index to find nothing due.
    pub(crate) oldest: Mutex<Option<(Offset, i64)>>,
    /// A damaged batch that no other replica could supply, when last asked.
    pub(crate) lost: Mutex<Option<Range<Offset>>>,
}

impl PartitionReplica {
    /// Loads the index. Its Raft group restores the state.
    pub async fn open(
        store: Arc<Store>,
        id: ReplicaId,
        transfers: Arc<Transfers>,
    ) -> Result<Self, StoreError> {
        let index = Index::open(store.clone(), id).await?;
        Ok(Self {
            id,
            compaction: Compaction::open(&store, id).await?,
            store,
            index,
            transfers,
            applying: Mutex::default(),
            summary: watch::Sender::default(),
            read_at: Mutex::default(),
            oldest: Mutex::default(),
            lost: Mutex::default(),
        })
    }

    /// Answers from what this replica has applied, or if that is damaged, from another.
    pub(crate) async fn answer(&self, question: Option<question::Kind>) -> Reply {
        let own = self.answer_alone(question).await;
        match own.damage {
            Some(_) => self.borrow_answer(question, own).await,
            None => own,
        }
    }

    async fn answer_alone(&self, question: Option<question::Kind>) -> Reply {
        if let Some(question::Kind::Read(read)) = question
            && read.wait_ms > 0
        {
            let mut summary = self.summary.subscribe();
            let more = summary.wait_for(|summary| summary.end_offset != read.offset);
            drop(
                tokio::time::timeout(
                    MAX_WAIT.min(Duration::from_millis(read.wait_ms.into())),
                    more,
                )
                .await,
            );
        }
        let (_pin, mut summary, mut reply) =
            (self.store.pin(), *self.summary.borrow(), Reply::default());
        let is_copy = matches!(question, Some(question::Kind::Read(read)) if read.for_copy);
        let compacted = || match is_copy {
            true => self.compaction.lend(),
            false => self.compaction.get(),
        };
        if matches!(question, Some(question::Kind::Read(_))) && !is_copy {
            *self.read_at.lock() = Some(Instant::now());
        }
        reply.clean = compacted().clean;
        let answered = match question {
            Some(question::Kind::Read(read)) => self
                .read(read, summary)
                .await
                .map(|read| (reply.batches, reply.times_ms) = read),
            Some(question::Kind::Timestamp(timestamp)) => self
                .search(timestamp, summary)
                .await
                .map(|found| reply.found = found),
            Some(question::Kind::Latest(_)) => match self.index.latest().await {
                Ok(latest) => self
                    .search(latest, summary)
                    .await
                    .map(|found| reply.found = found),
                Err(error) => Err(error.into()),
            },
            Some(question::Kind::Term(term)) => {
                reply.term_end = Some(self.applying.lock().state.term_end(term));
                Ok(())
            }
            None => Ok(()),
        };
        // The index may have been trimmed during the read, or by a transfer ahead of the state.
        summary.start_offset = summary
            .start_offset
            .max(self.index.floor().min(summary.end_offset));
        if matches!(question, Some(question::Kind::Read(read)) if read.offset < summary.start_offset)
        {
            return Reply {
                summary: Some(summary),
                ..Reply::default()
            };
        }
        reply.swept = compacted().swept;
        reply.summary = Some(summary);
        reply.damage = answered
            .err()
            .map(|damage| format!("{damage} on node {}", self.store.identity().node));
        reply
    }

    async fn read(
        &self,
        read: wire::Read,
        summary: Summary,
    ) -> Result<(Vec<Bytes>, Vec<i64>), Damage> {
        let offsets = summary.start_offset..summary.end_offset;
        if read.max_bytes == 0 || !offsets.contains(&read.offset) {
            return Ok(Default::default());
        }
        let max_bytes = MAX_READ_BYTES.min(read.max_bytes as usize);
        // A reader who is behind will ask for as much again, and the disk can fetch that meanwhile.
        let ahead = self
            .index
            .rows(read.offset, summary.end_offset, 2 * max_bytes)
            .await?;
        self.store
            .anticipate(ahead.iter().map(|row| row.location).collect());
        let rows = pick(
            ahead.into_iter(),
            read.offset,
            summary.end_offset,
            max_bytes,
        );
        if rows.is_empty() {
            // No record is left from there on, and this takes the reader to the end.
            let nothing = Batch::empty(0).stamped(summary.end_offset - 1, -1);
            return Ok((vec![nothing.into_bytes()], vec![now_ms()]));
        }
        let batches = self.load(&rows).await?.into_iter().map(Batch::into_bytes);
        Ok(batches.zip(rows.iter().map(|row| row.time_ms)).unzip())
    }

    /// The rows' batches, up to any that is damaged. It fails if the first is.
    pub(crate) async fn load(&self, rows: &[Row]) -> Result<Vec<Batch>, Damage> {
        let locations: Vec<_> = rows.iter().map(|row| row.location).collect();
        let frames = self.store.read_intact(&locations).await?;
        if let Some(None) = frames.first() {
            return Err(Damage::Offsets(rows[0].base_offset..rows[0].end()));
        }
        let intact = frames.into_iter().map_while(|frame| frame).zip(rows);
        intact
            .map(|(frame, row)| {
                Ok(Batch::from_trusted(frame.payload)?.stamped(row.base_offset, frame.term as i32))
            })
            .collect()
    }

    async fn search(
        &self,
        timestamp: i64,
        summary: Summary,
    ) -> Result<Option<wire::Found>, Damage> {
        let mut offset = summary.start_offset;
        // The first batch may reach the time only with records that have been removed.
        while let Some(row) = self.index.first_reaching(timestamp, offset).await?
            && row.base_offset < summary.end_offset
            && let Some(batch) = self.load(&[row]).await?.pop()
        {
            let search = tokio::task::spawn_blocking(move || {
                let mut records = batch.records(MAX_BATCH_BYTES)?;
                let is_it = |found: &Result<(Offset, Record), _>| {
                    found
                        .as_ref()
                        .map_or(true, |(at, it)| *at >= offset && it.timestamp >= timestamp)
                };
                records.find(is_it).transpose()
            });
            if let Some((offset, record)) = search.await.map_err(|_| StoreError::Stopped)?? {
                let timestamp = record.timestamp;
                return Ok(Some(wire::Found { offset, timestamp }));
            }
            offset = row.end();
        }
        Ok(None)
    }
}

impl StateMachine for PartitionReplica {
    fn apply(&self, committed: Committed, _: &mut Changes) -> Result<Bytes, Unreadable> {
        let Applying { state, rows } = &mut *self.applying.lock();
        let outcome = match wire::Command::decode(committed.command.head)?.kind {
            Some(command::Kind::Append(append)) => {
                let batch = Batch::from_trusted(committed.command.payload);
                let batch = batch.map_err(|error| Unreadable(error.to_string()))?;
                let end = state.summary.end_offset;
                let outcome = state.append(&append, &batch, committed.term);
                if state.summary.end_offset > end {
                    rows.push(Row::new(end, &batch, append.time_ms, committed.location));
                }
                Some(outcome)
            }
            Some(command::Kind::Trim(before)) => Some(state.trim(before)),
            Some(command::Kind::Horizon(horizon)) => {
                state.raise_horizon(horizon);
                None
            }
            Some(command::Kind::Skip(at_least)) => {
                state.skip(at_least);
                None
            }
            None => return Err(Unreadable("a partition got an unknown command".into())),
        };
        Ok(wire::Outcome { kind: outcome }.encode_to_vec().into())
    }

    fn finish(&self, changes: &mut Changes) {
        let Applying { state, rows } = &mut *self.applying.lock();
        state
            .take_changes()
            .for_each(|(key, value)| changes.set(Space::State, &key, value));
        if !rows.is_empty() {
            self.expect_uncompacted();
        }
        // Before the state's keys, so that no checkpoint has an offset without its row.
        self.index.extend(std::mem::take(rows));
        self.summary
            .send_if_modified(|shown| std::mem::replace(shown, state.summary) != state.summary);
    }

    fn export(&self) -> StateKeys {
        self.applying.lock().state.export()
    }

    fn restore(&self, keys: &StateKeys) -> Result<(), Unreadable> {
        let state = State::restore(keys)?;
        self.summary.send_replace(state.summary);
        self.applying.lock().state = state;
        Ok(())
    }

    fn may_rest(&self) -> bool {
        true
    }

    fn has_readers(&self) -> bool {
        self.summary.receiver_count() > 0
            || self.read_at.lock().is_some_and(|at| at.elapsed() < RETURN)
    }

    fn prepare<'a>(
        &'a self,
        keys: &'a StateKeys,
        source: Source,
    ) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async move {
            let end = State::restore(keys)
                .map_err(|error| error.to_string())?
                .summary
                .end_offset;
            self.transfers
                .fetch(self, source, end)
                .await
                .map_err(|error| error.to_string())
        })
    }

    fn discard(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async {
            self.compaction.discard();
            self.index.trim(Offset::MAX).await
        })
    }

    fn query(&self, question: Bytes) -> BoxFuture<'_, Bytes> {
        Box::pin(async move {
            let question = wire::Question::decode(question).unwrap_or_default();
            let reply = match question.alone {
                true => self.answer_alone(question.kind).await,
                false => self.answer(question.kind).await,
            };
            reply.encode_to_vec().into()
        })
    }

    fn loss(&self) -> Option<String> {
        let lost = self.lost.lock().clone();
        let lost = lost.filter(|lost| lost.end > self.index.floor() && self.store.is_damaged())?;
        Some(format!(
            "{}, and no replica that is up has them; start the nodes that are down, or give them up with `millrace topic trim --before {}`",
            Damage::Offsets(lost.clone()),
            lost.end
        ))
    }

    fn unapplied(&self) -> String {
        format!(
            "the records from offset {} on",
            self.summary.borrow().end_offset
        )
    }
}
