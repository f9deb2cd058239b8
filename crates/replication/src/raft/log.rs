//! A replica's Raft log, kept in the store.
//!
//! The committed index is not stored: a restarted replica learns it from its leader.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use millrace_record::is_planted;
use millrace_store::{Changes, EntryId, Frame, ReplicaId, Store, StoreError};
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::{LogIdOptionExt, RaftLogReader};
use prost::Message;

use super::convert::{entry_id, join, log_id, split};
use super::log_ends::LogEnds;
use super::type_config::{Entry, LogId, Types, Vote};
use crate::GroupPlan;
use crate::peers::Unreadables;
use crate::wire::entry_head::Kind;
use crate::wire::{self, EntryHead};

/// One read for an append or an apply stops at the entry that reaches this size.
const READ_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct LogStore {
    pub store: Arc<Store>,
    pub replica: ReplicaId,
    pub unreadable: Unreadables,
    pub ends: Arc<LogEnds>,
}

/// Why entries are read.
#[derive(Clone, Copy)]
enum Purpose {
    /// A batch that every replica stored damaged must still take its offsets. Readers are refused it later.
    Apply,
    /// A follower would refuse a damaged batch, so this replica has its log repaired first.
    Replicate,
}

impl LogStore {
    /// Gives an empty log its first entry. Every first replica writes an identical entry, so none needs to be chosen,
    /// and unlike `Raft::initialize` this starts no election. A later replica gets the entry from its leader.
    pub fn found(&self, plan: &GroupPlan) -> Result<(), StoreError> {
        if let Some(plan) = &plan.first_for(self.replica)
            && self.store.log(self.replica).last.is_none()
        {
            // Before the entry, without which the replica cannot campaign.
            let own_term = self.store.log(self.replica).vote.map_or(0, |it| it.term);
            if own_term < plan.base_term {
                let for_nobody = Vote::new(plan.base_term, ReplicaId::NODE);
                self.push_vote(for_nobody)?;
            }
            let id = EntryId::default();
            let head = Kind::Membership(plan.into()).into_head();
            let frame = Frame::entry(self.replica, id, head, Bytes::new());
            self.store.append(frame)?;
        }
        Ok(())
    }

    /// Queues a vote, which is durable before anything queued later is.
    pub fn push_vote(&self, vote: Vote) -> Result<(), StoreError> {
        let frame = Frame::vote(self.replica, wire::Vote::from(vote).into());
        self.store.append(frame).map(drop)
    }

    /// Queues entries, which can be read at once.
    pub fn push(&self, entries: impl IntoIterator<Item = Entry>) -> io::Result<()> {
        let mut end = 0;
        for entry in entries {
            let id = entry_id(entry.log_id);
            end = id.index + 1;
            let (head, payload) = split(entry);
            let frame = Frame::entry(self.replica, id, head.encode_to_vec().into(), payload);
            self.store.append(frame)?;
        }
        self.ends.note_append(end);
        Ok(())
    }

    /// Calls `synced`, which must not block, once the entries queued so far are fsynced or never will be.
    pub fn flush(&self, synced: impl FnOnce(io::Result<()>) + Send + 'static) {
        if is_planted("early-acknowledgement") {
            synced(Ok(()));
            return self.store.flush(drop);
        }
        self.store
            .flush(|result| synced(result.map_err(Into::into)));
    }

    /// The first of these entries, as many as one read takes.
    pub async fn read_to_apply(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        self.read(indexes, READ_BYTES, Purpose::Apply).await
    }

    /// The first of these entries, as many as one append takes.
    pub async fn read_to_replicate(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        self.read(indexes, READ_BYTES, Purpose::Replicate).await
    }

    async fn read(
        &self,
        indexes: Range<u64>,
        max_bytes: u64,
        purpose: Purpose,
    ) -> io::Result<Vec<Entry>> {
        let _pin = self.store.pin();
        let locations = self.store.entries(self.replica, indexes, max_bytes);
        let frames = match purpose {
            Purpose::Apply => self.store.frames().read_as_stored(&locations).await,
            Purpose::Replicate => self.store.frames().read(&locations).await,
        };
        let frames = frames.inspect_err(|_| _ = self.unreadable.lock().insert(self.replica))?;
        let entries = frames.into_iter().zip(locations).map(|(frame, location)| {
            let id = frame.id();
            let head = EntryHead::decode(frame.head.clone())?;
            if head.kind.is_none() && !frame.head.is_empty() {
                let index = id.index;
                let what = format!("entry {index} is of a kind that only a newer release knows");
                return Err(io::Error::other(what));
            }
            join(id, head, frame.payload, Some(location)).map_err(io::Error::other)
        });
        entries.collect()
    }
}

fn indexes(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before + 1,
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(&last) => start..last.saturating_add(1),
        Bound::Excluded(&end) => start..end,
        Bound::Unbounded => start..u64::MAX,
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.read(indexes(range), u64::MAX, Purpose::Apply).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read_to_replicate(start..end).await
    }

    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        let log = &*self;
        let chunks = stream::try_unfold(indexes(range), move |left| async move {
            let entries = log.read_to_apply(left.clone()).await?;
            let left = entries.last().map(|last| last.log_id.index + 1..left.end);
            io::Result::Ok(left.map(|left| (stream::iter(entries.into_iter().map(Ok)), left)))
        });
        chunks.try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        let vote = self.store.log(self.replica).vote;
        Ok(vote.map(|vote| wire::Vote::from(vote).into()))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let log = self.store.log(self.replica);
        Ok(LogState {
            last_purged_log_id: log.purged.map(log_id),
            last_log_id: log.last.map(log_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.push_vote(*vote)?;
        Ok(self.store.sync().await?)
    }

    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        synced: IOFlushed<Types>,
    ) -> io::Result<()> {
        self.push(entries)?;
        self.flush(|result| synced.io_completed(result));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        // The journal keeps order, so this is durable before anything appended later is.
        self.store
            .append(Frame::truncation(self.replica, last.next_index()))?;
        Ok(())
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.store
            .commit_and_purge(Changes::new(self.replica), entry_id(through));
        Ok(())
    }
}
