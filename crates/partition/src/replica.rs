//! One replica of a partition: its state and index, driven by its Raft group. `reads` answers questions to the replica.

mod gaps;
mod reads;
mod repair;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use millrace_record::{Batch, Offset};
use millrace_replication::{Committed, Source, StateKeys, StateMachine, Unreadable};
use millrace_store::{Changes, OldFolder, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;
use prost::Message;

pub use self::repair::Repair;
use crate::index::Row;
use crate::state::State;
use crate::wire::{self, Aborted, command, outcome, question};
use crate::{Damage, LocalLog, Transfers};

/// A reader is expected back for this long.
const RETURN: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Applying {
    state: State,
    /// The batches stored in this run of applies.
    rows: Vec<Row>,
    /// The transactions aborted in this run of applies.
    aborted: Vec<Aborted>,
}

/// The state machine that a partition's Raft group runs on one node.
pub struct PartitionReplica {
    /// The batches that the replica holds.
    pub log: LocalLog,
    transfers: Arc<Transfers>,
    applying: Mutex<Applying>,
    /// When a reader last asked for batches.
    read_at: Mutex<Option<Instant>>,
    /// A damaged batch that no other replica could supply, when last asked.
    lost: Mutex<Option<Range<Offset>>>,
}

impl PartitionReplica {
    /// Loads the index. The Raft group restores the state.
    pub async fn open(
        store: Arc<Store>,
        id: ReplicaId,
        transfers: Arc<Transfers>,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            log: LocalLog::open(store, id).await?,
            transfers,
            applying: Mutex::default(),
            read_at: Mutex::default(),
            lost: Mutex::default(),
        })
    }

    /// The term in which the record at `offset` was stored, unless that is beyond the last.
    pub fn term_at(&self, offset: Offset) -> Option<u64> {
        self.with_state(|state| state.term_at(offset))
    }

    pub(crate) fn with_state<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.applying.lock().state)
    }
}

impl StateMachine for PartitionReplica {
    fn apply(&self, committed: Committed, _: &mut Changes) -> Result<Bytes, Unreadable> {
        let applying = &mut *self.applying.lock();
        let state = &mut applying.state;
        let rows = &mut applying.rows;
        let wire::Command { kind, token } = wire::Command::decode(committed.command.head)?;
        let end = state.summary.end_offset;
        let batch = || {
            Batch::from_trusted(committed.command.payload)
                .map_err(|error| Unreadable(error.to_string()))
        };
        let mut keep = |state: &State, batch, time_ms| {
            if state.summary.end_offset > end {
                rows.push(Row::new(end, &batch, time_ms, committed.location));
            }
        };
        let outcome = match kind {
            Some(command::Kind::Append(append)) => {
                let batch = batch()?;
                let outcome = state.append(&append, &batch, committed.term, token);
                keep(state, batch, append.time_ms);
                Some(outcome)
            }
            Some(command::Kind::Mark(mark)) => {
                let marker = batch()?;
                let aborted = state.mark(&mark, &marker, committed.term);
                applying.aborted.extend(aborted);
                keep(state, marker, mark.append.unwrap_or_default().time_ms);
                Some(outcome::Kind::Summary(state.summary))
            }
            Some(command::Kind::Seal(seal)) => {
                state.seal(seal);
                Some(outcome::Kind::Summary(state.summary))
            }
            Some(command::Kind::Trim(before)) => Some(state.trim(before)),
            Some(command::Kind::DeleteHorizon(delete_horizon)) => {
                state.raise_delete_horizon(delete_horizon);
                None
            }
            Some(command::Kind::Skip(at_least)) => {
                state.skip(at_least);
                None
            }
            Some(command::Kind::Resume(resume)) => {
                state.resume(resume);
                None
            }
            None => return Err(Unreadable("a partition got an unknown command".into())),
        };
        Ok(wire::Outcome { kind: outcome }.encode_to_vec().into())
    }

    fn finish(&self, changes: &mut Changes) {
        let applying = &mut *self.applying.lock();
        let state = &mut applying.state;
        let rows = &mut applying.rows;
        self.log.aborts.note(&std::mem::take(&mut applying.aborted));
        for (key, value) in state.take_changes() {
            changes.set(Space::State, &key, value);
        }
        if !rows.is_empty() {
            self.log.expect_uncompacted();
        }
        // Before the state's keys, so that no checkpoint has an offset without its row.
        self.log.index.extend(std::mem::take(rows));
        let publish = |shown: &mut _| std::mem::replace(shown, state.summary) != state.summary;
        self.log.summary.send_if_modified(publish);
    }

    fn export(&self) -> StateKeys {
        self.applying.lock().state.export()
    }

    fn restore(&self, keys: &StateKeys) -> Result<(), Unreadable> {
        let state = State::restore(keys)?;
        self.log.summary.send_replace(state.summary);
        self.applying.lock().state = state;
        Ok(())
    }

    /// A marker needs none, or the records behind its transaction could not be read, nor be removed to free space.
    fn needs_free_space(&self, payload: &Bytes) -> bool {
        Batch::from_trusted(payload.clone()).is_ok_and(|batch| !batch.is_marker())
    }

    fn may_hibernate(&self) -> bool {
        true
    }

    fn has_readers(&self) -> bool {
        self.log.summary.receiver_count() > 0
            || self.read_at.lock().is_some_and(|at| at.elapsed() < RETURN)
    }

    fn prepare<'a>(
        &'a self,
        keys: &'a StateKeys,
        source: Source,
    ) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async move {
            let end = State::restore(keys).map(|state| state.summary.end_offset);
            let end = end.map_err(|error| error.to_string())?;
            let fetched = self.transfers.fetch(&self.log, source, end).await;
            fetched.map_err(|error| error.to_string())
        })
    }

    fn rewind(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(self.log.drop_unapplied())
    }

    fn salvage(
        &self,
        old: Arc<OldFolder>,
        lost: ReplicaId,
    ) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(self.log.copy_from(old, lost))
    }

    fn has_holes(&self) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(async { Ok(!self.log.passed_over().await?.is_empty()) })
    }

    fn fill_holes(
        &self,
        old: Arc<OldFolder>,
        lost: ReplicaId,
    ) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(self.log.fill_from(old, lost))
    }

    fn written_at_ms(&self) -> Option<i64> {
        self.log.index.last_time_ms()
    }

    fn discard(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async {
            self.log.compaction.discard();
            self.log.index.trim(Offset::MAX).await
        })
    }

    fn query(&self, question: Bytes) -> BoxFuture<'_, Bytes> {
        Box::pin(async move {
            let question = wire::Question::decode(question).unwrap_or_default();
            let reply = match question.kind {
                Some(question::Kind::Discard(offset)) if question.alone => {
                    self.confirm_loss(offset).await
                }
                Some(question::Kind::Discard(offset)) => self.discard_lost(offset).await,
                kind if question.alone => self.answer_alone(kind).await,
                kind => self.answer(kind).await,
            };
            reply.encode_to_vec().into()
        })
    }

    fn loss(&self) -> Option<String> {
        let lost = self.lost.lock().clone();
        let lost = lost.filter(|lost| {
            lost.end > self.log.index.local_start() && self.log.store.disk().is_damaged()
        })?;
        Some(format!(
            "{}, and no replica that is up has them; start the nodes that are down. If none is, give them up with `millrace topic discard TOPIC --partition P --offset {}`. Any later damage is named after that",
            Damage::Offsets(lost.clone()),
            lost.start
        ))
    }

    fn unapplied(&self) -> String {
        let end = self.log.summary.borrow().end_offset;
        format!("the records from offset {end} on")
    }
}
