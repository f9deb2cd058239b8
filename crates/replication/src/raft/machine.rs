//! Feeds a [`StateMachine`] from openraft, and keeps its keys in the store.
//!
//! A snapshot is the machine's small state as it stands, so building one only notes how far it has got.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use millrace_store::{Changes, ReplicaId, Space, Store};
use openraft::alias::StoredMembershipOf;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use openraft::{EntryPayload, LogIdOptionExt, StoredMembership};
use prost::Message;
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::convert::entry_id;
use super::term_ends;
use super::type_config::{Entry, LogId, Snapshot, SnapshotMeta, Types};
use crate::{Answer, Committed, StateKeys, StateMachine, wire};

/// The most entries applied before their proposers and readers are told.
const RUN_ENTRIES: usize = 256;

/// A [`SnapshotMeta`] whose membership a hibernating replica's metrics can share.
struct Applied {
    last_log_id: Option<LogId>,
    last_membership: Arc<StoredMembershipOf<Types>>,
}

impl Applied {
    fn of(meta: SnapshotMeta) -> Self {
        Self {
            last_log_id: meta.last_log_id,
            last_membership: meta.last_membership.into(),
        }
    }

    fn meta(&self) -> SnapshotMeta {
        SnapshotMeta {
            last_log_id: self.last_log_id,
            last_membership: (*self.last_membership).clone(),
        }
    }
}

pub struct Machine {
    store: Arc<Store>,
    replica: ReplicaId,
    machine: Arc<dyn StateMachine>,
    applied: Applied,
    /// Those who wait for the entries that a hibernating leader has appended, which may outlast the hibernation.
    proposers: VecDeque<(LogId, oneshot::Sender<Answer>)>,
    /// What they are told at the end of this run of applies.
    answers: Vec<(oneshot::Sender<Answer>, Answer)>,
    parting: Option<oneshot::Sender<SnapshotMeta>>,
    /// openraft's worker outlives its core, and the replica's keys must not be removed under it.
    working: TaskTrackerToken,
}

impl Machine {
    /// Restores `machine` from the store.
    pub async fn open(
        store: Arc<Store>,
        replica: ReplicaId,
        machine: Arc<dyn StateMachine>,
        working: TaskTrackerToken,
    ) -> io::Result<Self> {
        let applied = match store.get(replica, Space::Applied, &[]).await? {
            Some(value) => {
                SnapshotMeta::try_from(wire::Applied::decode(value)?).map_err(io::Error::other)?
            }
            None => SnapshotMeta::default(),
        };
        if applied.last_log_id.is_some() {
            let state = store.scan(replica, Space::State, &[], usize::MAX).await?;
            let state = StateKeys::from_iter(state);
            machine.restore(&state).map_err(io::Error::other)?;
        }
        Ok(Self::resume(store, replica, machine, applied, working))
    }

    /// Goes on with a `machine` that has `applied` this much.
    pub fn resume(
        store: Arc<Store>,
        replica: ReplicaId,
        machine: Arc<dyn StateMachine>,
        applied: SnapshotMeta,
        working: TaskTrackerToken,
    ) -> Self {
        Self {
            store,
            replica,
            machine,
            applied: Applied::of(applied),
            proposers: VecDeque::new(),
            answers: Vec::new(),
            parting: None,
            working,
        }
    }

    /// Everything that may still touch the store for the replica.
    pub fn work(&self) -> &TaskTracker {
        self.working.task_tracker()
    }

    /// Resolves, once this is dropped, to how much has been applied.
    pub fn last_position(&mut self) -> oneshot::Receiver<SnapshotMeta> {
        let (parting, position) = oneshot::channel();
        self.parting = Some(parting);
        position
    }

    /// Resolves to the outcome of an entry that openraft has not proposed, and fails if another takes its place.
    ///
    /// Call this in the order of the log.
    pub fn await_outcome(&mut self, entry: LogId) -> oneshot::Receiver<Answer> {
        let (proposer, outcome) = oneshot::channel();
        self.proposers.push_back((entry, proposer));
        outcome
    }

    pub fn last_applied(&self) -> Option<LogId> {
        self.applied.last_log_id
    }

    /// The last membership that has been applied.
    pub fn membership(&self) -> &Arc<StoredMembershipOf<Types>> {
        &self.applied.last_membership
    }

    /// Applies the next committed entries.
    pub fn apply_run(&mut self, entries: Vec<Entry>) -> io::Result<()> {
        let next = self.applied.last_log_id.next_index();
        if entries.first().map(|first| first.log_id.index) != Some(next) {
            return Err(io::Error::other(format!("its log lacks entry {next}")));
        }
        let mut changes = Changes::new(self.replica);
        for entry in entries {
            self.apply_entry(entry, &mut changes)?;
        }
        self.finish_run(changes);
        Ok(())
    }

    fn apply_entry(&mut self, entry: Entry, changes: &mut Changes) -> io::Result<Bytes> {
        let id = entry.log_id;
        let outcome = match entry.payload {
            EntryPayload::Blank => Bytes::new(),
            EntryPayload::Normal(data) => {
                let mut command = data.command;
                // A state that kept a slice of the head would keep a slab of the journal's cache.
                command.head = Bytes::copy_from_slice(&command.head);
                let read_back = "entries are applied as they are read back from the log";
                let committed = Committed {
                    command,
                    term: id.leader_id.term,
                    location: data.location.expect(read_back),
                };
                let applied = self.machine.apply(committed, changes);
                applied.map_err(io::Error::other)?
            }
            EntryPayload::Membership(membership) => {
                self.applied.last_membership = StoredMembership::new(Some(id), membership).into();
                Bytes::new()
            }
        };
        if let Some(before) = self.applied.last_log_id.replace(id)
            && before.leader_id != id.leader_id
        {
            term_ends::note(changes, before.into());
        }
        // An entry of a later term sorts after every entry that it has displaced.
        while let Some((proposed, proposer)) = self.proposers.pop_front_if(|(it, _)| *it <= id) {
            let answer = || Answer {
                index: id.index,
                body: outcome.clone(),
            };
            self.answers
                .extend((proposed == id).then(|| (proposer, answer())));
        }
        Ok(outcome)
    }

    /// Writes are acknowledged at the end of this: a majority has fsynced their entries, and the leader has applied them.
    fn finish_run(&mut self, mut changes: Changes) {
        self.machine.finish(&mut changes);
        self.record_applied(&mut changes);
        self.store.commit(changes);
        for (proposer, answer) in std::mem::take(&mut self.answers) {
            _ = proposer.send(answer);
        }
        if self.proposers.is_empty() {
            self.proposers.shrink_to(4);
        }
    }

    fn record_applied(&self, changes: &mut Changes) {
        let applied =
            wire::Applied::new(self.applied.last_log_id, self.membership()).encode_to_vec();
        changes.set(Space::Applied, &[], Some(applied.into()));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let parting = self.parting.take();
        drop(parting.map(|parting| parting.send(self.applied.meta())));
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = StateKeys;
    type SnapshotBuilder = PositionOnly;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let applied = &self.applied;
        Ok((applied.last_log_id, applied.meta().last_membership))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut entries = entries.fuse();
        let mut outcomes = Vec::new();
        let mut failure = None;
        while !entries.is_done() && failure.is_none() {
            let mut changes = Changes::new(self.replica);
            let mut run = entries.by_ref().take(RUN_ENTRIES);
            // An unreadable entry ends the run in good order, because the replica goes on after its repair.
            while let Some(next) = run.next().await
                && let Ok((entry, responder)) = next.map_err(|error| failure = Some(error))
            {
                let outcome = self.apply_entry(entry, &mut changes)?;
                outcomes.extend(responder.map(|responder| (responder, outcome)));
            }
            self.finish_run(changes);
            outcomes
                .drain(..)
                .for_each(|(responder, outcome)| responder.send(outcome));
        }
        failure.map_or(Ok(()), Err)
    }

    async fn get_snapshot_builder(&mut self) -> PositionOnly {
        PositionOnly(self.applied.meta())
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, state: StateKeys) -> io::Result<()> {
        let Some(last) = meta.last_log_id else {
            return Ok(());
        };
        let mut changes = Changes::new(self.replica);
        // The commands that the snapshot stands for may have deleted anything.
        changes.erase_commands();
        for key in self.machine.export().keys() {
            changes.set(Space::State, key, None);
        }
        self.machine.restore(&state).map_err(io::Error::other)?;
        state
            .into_iter()
            .for_each(|(key, value)| changes.set(Space::State, &key, Some(value)));
        self.applied = Applied::of(meta.clone());
        self.record_applied(&mut changes);
        // In one checkpoint, or replay could find the entries that follow the snapshot after those from before it.
        self.store.commit_and_purge(changes, entry_id(last));
        // openraft counts the return as synced.
        Ok(self.store.checkpoint().await?)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.applied.last_log_id.map(|_| Snapshot {
            meta: self.applied.meta(),
            snapshot: self.machine.export(),
        }))
    }
}

/// openraft uses only the position of a snapshot that it builds, and asks for the current one when it must send it.
pub struct PositionOnly(SnapshotMeta);

impl RaftSnapshotBuilder<Types> for PositionOnly {
    type SnapshotData = StateKeys;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        Ok(Snapshot {
            meta: self.0.clone(),
            snapshot: StateKeys::new(),
        })
    }
}
