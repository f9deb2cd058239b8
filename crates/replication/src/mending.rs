//! Mends a replica whose Raft log has damaged entries. It does not run meanwhile, and so does not vote.
//!
//! The store still knows its vote, and the index and term of every entry, so it stays the same replica:
//!
//! | A damaged entry that                        | Is                                                                |
//! | ------------------------------------------- | ----------------------------------------------------------------- |
//! | It has applied                              | Purged. Records are mended apart from the log                     |
//! | Another replica has at that index and term  | Fetched from there. That replica need not be running either       |
//! | The leader has purged, or never had         | Replaced by the leader's snapshot, or dropped as never committed  |
//! | None of these                               | Waited for                                                        |

use std::io;
use std::sync::Arc;
use std::time::Duration;

use millrace_store::{Changes, EntryId, Frame, ReplicaId, Store, StoreError, Vote};
use openraft::storage::RaftStateMachine;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::peers::Peers;
use crate::raft::{self, Machine, entry_id, unpack_snapshot};
use crate::replica::Replica;
use crate::wire::{self, reply, request};
use crate::{GroupError, GroupPlan, Member, Replication, Source, StateMachine};

const RECALL_BYTES: u64 = 1 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(250);

/// A replica that is being mended.
pub struct Patient {
    pub id: ReplicaId,
    pub plan: Mutex<GroupPlan>,
    pub machine: Arc<dyn StateMachine>,
    peers: Arc<Peers>,
    given_up: CancellationToken,
    work: TaskTracker,
}

/// Some of a replica's entries from `first` on, up to any that is damaged here too.
pub async fn lend_entries(
    store: Arc<Store>,
    replica: ReplicaId,
    first: u64,
) -> Result<reply::Body, GroupError> {
    let _pin = store.pin();
    let locations = store.entries(replica, first..u64::MAX, RECALL_BYTES);
    let frames = store
        .read_intact(&locations)
        .await
        .map_err(|_| GroupError::Unavailable)?;
    let entries = frames.into_iter().zip(first..).map_while(|(frame, index)| {
        let frame = frame.filter(|frame| frame.index == index)?;
        Some(wire::Entry {
            term: frame.term,
            head: Some(Message::decode(frame.head).ok()?),
            payload: frame.payload,
        })
    });
    Ok(reply::Body::Entries(wire::Entries {
        entries: entries.collect(),
    }))
}

impl Patient {
    /// Resolves once it will never touch the store again. It may have been listed as running by then.
    pub async fn give_up(&self) {
        self.given_up.cancel();
        self.work.close();
        self.work.wait().await;
    }

    pub fn complaint(&self) -> String {
        format!(
            "its copy of {} is damaged, and it waits for another replica that has one",
            self.machine.unapplied()
        )
    }

    async fn mend(&self) {
        let mut reported = None;
        loop {
            match self.mend_some().await.map_err(|error| error.to_string()) {
                Ok(true) => return,
                Err(cause) if reported.as_ref() != Some(&cause) => {
                    tracing::warn!(
                        "replica {} cannot be mended yet: {}",
                        self.id,
                        reported.insert(cause)
                    );
                }
                _ => {}
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Returns whether there was nothing to mend.
    async fn mend_some(&self) -> io::Result<bool> {
        let store = &self.peers.store;
        let mut damaged = store.damaged_entries(self.id).await?;
        if damaged.is_empty() {
            return Ok(true);
        }
        let mut applier = Machine::open(
            store.clone(),
            self.id,
            self.machine.clone(),
            self.work.token(),
        )
        .await?;
        let applied = applier.applied_state().await?.0.map(|id| id.index);
        if let Some(last) = damaged
            .extract_if(.., |id| Some(id.index) <= applied)
            .last()
        {
            store.commit_and_purge(Changes::new(self.id), last);
        }
        let plan = self.plan.lock().clone();
        for member in plan.holders().filter(|it| it.replica != self.id) {
            while self.recall(member, &mut damaged).await? {}
        }
        let leader = self
            .peers
            .leaders
            .claim(plan.id)
            .filter(|it| !it.in_sync.is_empty());
        if let Some(leader) = leader.filter(|_| !damaged.is_empty()) {
            self.take_snapshot(leader.member, &mut applier, applied)
                .await?;
        }
        Ok(false)
    }

    /// Takes from `damaged` the first few, if `member` has them. Returns whether it had any.
    async fn recall(&self, member: Member, damaged: &mut Vec<EntryId>) -> Result<bool, StoreError> {
        let Some(first) = damaged.first().map(|id| id.index) else {
            return Ok(false);
        };
        let reply = self
            .peers
            .inquire(member, request::Body::Recall(first), ANSWER_TIMEOUT);
        let Some(reply::Body::Entries(wire::Entries { entries })) = reply.await else {
            return Ok(false);
        };
        let mut frames = Vec::new();
        damaged.retain(|&id| {
            let entry = entries
                .get((id.index - first) as usize)
                .filter(|it| it.term == id.term);
            frames.extend(entry.cloned().map(|wire::Entry { head, payload, .. }| {
                Frame::entry(
                    self.id,
                    id,
                    head.unwrap_or_default().encode_to_vec().into(),
                    payload,
                )
            }));
            entry.is_none()
        });
        if frames.is_empty() {
            return Ok(false);
        }
        self.peers.store.restore_entries(frames).await.and(Ok(true))
    }

    /// Does by hand what openraft does with a snapshot that is sent to it, but even if the log has what it covers.
    async fn take_snapshot(
        &self,
        member: Member,
        applier: &mut Machine,
        applied: Option<u64>,
    ) -> io::Result<()> {
        let (peers, store) = (self.peers.clone(), &self.peers.store);
        let reply = peers
            .inquire(member, request::Body::FetchSnapshot(true), ANSWER_TIMEOUT)
            .await;
        let Some(reply::Body::Snapshot(snapshot)) = reply else {
            return Ok(());
        };
        let Some((leader, snapshot)) = unpack_snapshot(snapshot) else {
            return Ok(());
        };
        let Some(last) = snapshot
            .meta
            .last_log_id
            .map(entry_id)
            .filter(|it| Some(it.index) > applied)
        else {
            return Ok(());
        };
        let prepared = self
            .machine
            .prepare(&snapshot.snapshot, Source { peers, member });
        prepared.await.map_err(io::Error::other)?;
        let log = store.log(self.id);
        let as_raft = |Vote {
                           term,
                           candidate,
                           won,
                       }| {
            raft::Vote::from(wire::Vote {
                term,
                candidate,
                won,
            })
        };
        let vote = Vote {
            term: leader.term,
            candidate: leader.candidate,
            won: true,
        };
        if log.vote.map(as_raft) < Some(leader.into()) {
            store.append(Frame::vote(self.id, vote))?;
        }
        // An entry that follows a committed one of a later term can never be committed.
        if log.last.is_some_and(|own| own.term < last.term) {
            store.append(Frame::truncation(self.id, last.index + 1))?;
        }
        applier
            .install_snapshot(&snapshot.meta, snapshot.snapshot)
            .await
    }
}

impl Replication {
    /// Takes in each replica that stops by itself, if its log is damaged. It runs for ever.
    pub(crate) async fn tend(self: Arc<Self>) {
        loop {
            self.peers.replica_failed.notified().await;
            for replica in self.failed_replicas() {
                if self.has_damaged_log(replica.id).await {
                    let plan = replica.plan.borrow().clone();
                    self.treat(plan, replica.id, replica.machine.clone(), Some(replica));
                }
            }
        }
    }

    pub(crate) async fn has_damaged_log(&self, id: ReplicaId) -> bool {
        let damaged = self.peers.store.damaged_entries(id).await;
        damaged.is_ok_and(|entries| !entries.is_empty())
    }

    /// Mends a replica in the background, and then starts it. `failed` is the one that has stopped, if it ever started.
    pub(crate) fn treat(
        self: &Arc<Self>,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
        failed: Option<Arc<Replica>>,
    ) {
        let patient = Arc::new(Patient {
            id,
            plan: plan.into(),
            machine,
            peers: self.peers.clone(),
            given_up: self.stopped.child_token(),
            work: TaskTracker::new(),
        });
        let (replication, working) = (self.clone(), patient.work.token());
        if !self.list_patient(&patient, failed.as_ref()) {
            return;
        }
        tracing::warn!("replica {id} has damaged entries, and takes no part until they are mended");
        self.tasks.spawn(async move {
            let _working = working;
            if let Some(failed) = failed {
                failed.stop().await;
            }
            while patient
                .given_up
                .run_until_cancelled(patient.mend())
                .await
                .is_some()
            {
                let plan = patient.plan.lock().clone();
                match replication.start(plan, id, patient.machine.clone()).await {
                    Ok(()) => return tracing::info!("replica {id} has been mended"),
                    Err(_) if replication.has_damaged_log(id).await => {}
                    Err(error) => {
                        return tracing::error!(
                            "replica {id} cannot be opened, and stays out of sync: {error}"
                        );
                    }
                }
            }
        });
    }
}
