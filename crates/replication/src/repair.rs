//! Repairs a replica whose Raft log has damaged entries. The replica does not run meanwhile, and so does not vote.
//!
//! The store still knows its vote, and the index and term of every entry, so it stays the same replica:
//!
//! | A damaged entry that                       | Is                                                     |
//! | ------------------------------------------ | ------------------------------------------------------ |
//! | This replica has applied                   | Purged. Records are repaired apart from the log        |
//! | Another replica has at that index and term | Fetched from there                                     |
//! | Another replica has applied and purged     | Replaced by that replica's snapshot                    |
//! | Was never committed                        | Dropped, once a snapshot shows that it never can be    |
//! | None of these                              | Waited for, or given up by an operator's recovery      |
//!
//! None of that needs a leader, and replicas that are being repaired help each other.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_store::{Changes, EntryId, Frame, LogRepair, ReplicaId, Space, Store, StoreError};
use openraft::storage::RaftStateMachine;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::peers::framing::is_damaged_batch;
use crate::peers::{Peers, snapshots};
use crate::raft::{self, Machine, entry_id, unpack_snapshot};
use crate::wire::{self, reply, request};
use crate::{GroupError, GroupPlan, Member, Source, StateMachine};

const RECALL_BYTES: u64 = 1 << 20;
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(100);

/// A replica that is being repaired.
pub struct ReplicaRepair {
    pub id: ReplicaId,
    pub plan: Mutex<GroupPlan>,
    pub machine: Arc<dyn StateMachine>,
    /// The command that is to take the place of each damaged entry, once an operator has given those up.
    pub filler: Mutex<Option<Bytes>>,
    pub peers: Arc<Peers>,
    pub given_up: CancellationToken,
    pub work: TaskTracker,
}

/// Some of a replica's entries from `first` on, up to any that is damaged here too.
pub async fn lend_entries(
    store: Arc<Store>,
    replica: ReplicaId,
    first: u64,
) -> Result<reply::Body, GroupError> {
    let _pin = store.pin();
    let locations = store.entries(replica, first..u64::MAX, RECALL_BYTES);
    let frames = store.frames().read_intact(&locations).await;
    let frames = frames.map_err(|_| GroupError::Unavailable)?;
    let entries = frames.into_iter().zip(first..).map_while(|(frame, index)| {
        let frame = frame.filter(|frame| frame.index == index)?;
        Some(wire::Entry {
            term: frame.term,
            head: Some(Message::decode(frame.head).ok()?),
            payload: frame.payload,
        })
    });
    let entries = entries.collect();
    Ok(reply::Body::Entries(wire::Entries { entries }))
}

/// How far a replica has applied its log, as stored.
async fn applied(store: &Store, replica: ReplicaId) -> Result<Option<wire::Applied>, StoreError> {
    let stored = store.get(replica, Space::Applied, &[]).await?;
    Ok(stored.and_then(|bytes| wire::Applied::decode(bytes).ok()))
}

pub async fn last_applied(store: &Store, replica: ReplicaId) -> Result<Option<u64>, StoreError> {
    let applied = applied(store, replica).await?;
    Ok(applied.and_then(|it| Some(it.last?.index)))
}

impl ReplicaRepair {
    /// Resolves once the repair will never touch the store again. The replica may be listed as running by then.
    pub async fn give_up(&self) {
        self.given_up.cancel();
        self.work.close();
        self.work.wait().await;
    }

    pub fn complaint(&self) -> String {
        let unapplied = self.machine.unapplied();
        match self.is_alone() {
            true => format!(
                "its copy of {unapplied} is damaged, and there is no other; `millrace cluster recover` gives up the damaged batches and keeps the rest"
            ),
            false => format!(
                "its copy of {unapplied} is damaged, and it waits for another replica that has one"
            ),
        }
    }

    fn is_alone(&self) -> bool {
        self.plan.lock().holders().all(|it| it.replica == self.id)
    }

    /// Answers what a recovery, or another replica under repair, may ask.
    pub async fn lend(&self, body: request::Body) -> Result<reply::Body, GroupError> {
        match body {
            // Beside another replica, the two would apply different commands at one index.
            request::Body::Fill(command) if self.is_alone() => {
                *self.filler.lock() = Some(command);
                Some(reply::Body::Answer(wire::Answer::default()))
            }
            request::Body::Query(wire::Query {
                question: Some(question),
                confirmed: false,
            }) => {
                let answering = self.machine.query(question);
                let body = self.given_up.run_until_cancelled(answering).await;
                body.map(|body| reply::Body::Answer(wire::Answer { index: 0, body }))
            }
            _ => None,
        }
        .ok_or(GroupError::Unavailable)
    }

    /// What the replica has applied, for another replica under repair.
    pub async fn snapshot(&self) -> Option<wire::Snapshot> {
        let store = &self.peers.store;
        let before = applied(store, self.id).await.ok()??;
        let state = store.scan(self.id, Space::State, &[], usize::MAX).await;
        let pairs = state.ok()?.into_iter();
        // The repair may have installed a snapshot meanwhile.
        let after = applied(store, self.id).await.ok()?;
        Some(wire::Snapshot {
            vote: Some(store.log(self.id).vote?.into()),
            applied: Some(after.filter(|after| *after == before)?),
            state: Vec::from_iter(pairs.map(|(key, value)| wire::Pair { key, value })),
            ..wire::Snapshot::default()
        })
    }

    pub async fn run(&self) {
        let mut reported = None;
        loop {
            // First too, in case the log reads well now and fails again at once.
            tokio::time::sleep(PAUSE).await;
            match self.repair_some().await.map_err(|error| error.to_string()) {
                Ok(true) => return,
                Err(cause) if reported.as_ref() != Some(&cause) => {
                    tracing::warn!("replica {} cannot be repaired yet: {cause}", self.id);
                    reported = Some(cause);
                }
                _ => {}
            }
        }
    }

    /// Returns whether there was nothing to repair.
    async fn repair_some(&self) -> io::Result<bool> {
        let store = &self.peers.store;
        let mut damaged = LogRepair(store).damaged_entries(self.id).await?;
        if damaged.is_empty() {
            return Ok(true);
        }
        let machine = self.machine.clone();
        let working = self.work.token();
        let mut applier = Machine::open(store.clone(), self.id, machine, working).await?;
        let applied = last_applied(store, self.id).await?;
        let is_applied = |id: &mut EntryId| Some(id.index) <= applied;
        if let Some(last) = damaged.extract_if(.., is_applied).last() {
            store.commit_and_purge(Changes::new(self.id), last);
        }
        let filler = self.filler.lock().take();
        if let Some(command) = filler {
            let head = wire::entry_head::Kind::Command(command).into_head();
            let fill = |id| Frame::entry(self.id, id, head.clone(), Bytes::new());
            let frames = damaged.drain(..).map(fill).collect();
            LogRepair(store).restore_entries(frames).await?;
        }
        let plan = self.plan.lock().clone();
        // This node's plan may be from before the leader joined.
        let leader = self.peers.leaders.claim(plan.id).map(|it| it.member);
        let mut others = Vec::from_iter(leader.into_iter().chain(plan.holders()));
        others.retain(|it| it.replica != self.id);
        for &member in &others {
            while self.recall(member, &mut damaged).await? {}
        }
        let mut outcome = Ok(false);
        for &member in others.iter().filter(|_| !damaged.is_empty()) {
            outcome = self.take_snapshot(member, &mut applier, applied).await;
            if matches!(outcome, Ok(true)) {
                break;
            }
        }
        outcome.and(Ok(false))
    }

    /// Takes from `damaged` the first few, if `member` has them. Returns whether it had any.
    async fn recall(&self, member: Member, damaged: &mut Vec<EntryId>) -> Result<bool, StoreError> {
        let Some(first) = damaged.first().map(|id| id.index) else {
            return Ok(false);
        };
        let request = request::Body::Recall(first);
        let reply = self.peers.inquire(member, request, ANSWER_TIMEOUT);
        let Some(reply::Body::Entries(wire::Entries { entries })) = reply.await else {
            return Ok(false);
        };
        let mut frames = Vec::new();
        damaged.retain(|&id| {
            let entry = entries.get((id.index - first) as usize);
            let entry = entry.filter(|it| it.term == id.term && !is_damaged_batch(&it.payload));
            frames.extend(entry.cloned().map(|wire::Entry { head, payload, .. }| {
                let head = head.unwrap_or_default().encode_to_vec();
                Frame::entry(self.id, id, head.into(), payload)
            }));
            entry.is_none()
        });
        if frames.is_empty() {
            return Ok(false);
        }
        LogRepair(&self.peers.store).restore_entries(frames).await?;
        Ok(true)
    }

    /// Does by hand what openraft does with a snapshot that is sent to it, but even if the log has what it covers.
    /// Returns whether `member` had applied more.
    async fn take_snapshot(
        &self,
        member: Member,
        applier: &mut Machine,
        applied: Option<u64>,
    ) -> io::Result<bool> {
        let peers = self.peers.clone();
        let store = &self.peers.store;
        let request = snapshots::ask(&peers, member.node);
        let reply = peers.inquire(member, request, ANSWER_TIMEOUT).await;
        let Some(reply::Body::Snapshot(snapshot)) = reply else {
            return Ok(false);
        };
        let reaches = snapshot.applied.as_ref().and_then(|it| it.last);
        if reaches.map(|last| last.index) <= applied {
            return Ok(false);
        }
        let snapshot = snapshots::complete(&peers, member.node, snapshot).await;
        let Some((vote, snapshot)) = snapshot.and_then(unpack_snapshot) else {
            return Ok(false);
        };
        let Some(last) = snapshot.meta.last_log_id.map(entry_id) else {
            return Ok(false);
        };
        let meta = snapshot.meta;
        let state = snapshot.snapshot;
        let prepared = self.machine.prepare(&state, Source { peers, member });
        prepared.await.map_err(io::Error::other)?;
        let log = store.log(self.id);
        // The replica's term must not be below the term of anything that it holds.
        if log.vote.map(|own| raft::Vote::from(wire::Vote::from(own))) < Some(vote.into()) {
            store.append(Frame::vote(self.id, vote.into()))?;
        }
        // An entry that follows a committed one of a later term can never be committed.
        if log.last.is_some_and(|own| own.term < last.term) {
            store.append(Frame::truncation(self.id, last.index + 1))?;
        }
        applier.install_snapshot(&meta, state).await.and(Ok(true))
    }
}
