//! Refills a Raft group's only replica from the folder that its predecessor on this node was set aside with.
//!
//! The new replica gets the old one's state and entries, and then starts the Raft group again as after a recovery. Until
//! then its vote is for the old replica, by which a salvage that was cut short is known and done again.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use millrace_store::{
    Changes, EntryId, Frame, OldFolder, ReplicaId, Space, Store, StoreError, Vote,
};
use prost::Message;

use super::{GroupRecovery, Loss, term_of_revival};
use crate::wire::entry_head::Kind;
use crate::wire::{self, Applied, EntryHead, Revival};
use crate::{GroupId, GroupPlan, LostReplica, StateKeys, witness};

/// A lost replica as a folder that has been set aside holds it.
pub struct Salvage {
    /// The folder.
    pub old: Arc<OldFolder>,
    lost: LostReplica,
    applied: Option<EntryId>,
    last: EntryId,
}

impl Salvage {
    /// The best copy of any of the `lost` replicas of one Raft group.
    pub fn best(folders: &[Arc<OldFolder>], lost: &[LostReplica]) -> Option<Self> {
        let copies = folders.iter().flat_map(|old| {
            let copies = lost.iter();
            copies.filter_map(|lost| Self::of(old.clone(), lost.clone()))
        });
        copies.max_by_key(|it| (it.last.term, it.last.index))
    }

    fn of(old: Arc<OldFolder>, lost: LostReplica) -> Option<Self> {
        let id = lost.member.replica;
        let stored = old.keys(id, Space::Applied).next();
        let stored = stored.filter(|(key, _)| key.is_empty());
        let applied = stored.and_then(|(_, value)| Applied::decode(value).ok()?.last);
        let applied = applied.map(EntryId::from);
        let last = old.entries(id, after(applied)).next_back();
        Some(Self {
            last: last.map(|(id, _)| id).or(applied)?,
            old,
            lost,
            applied,
        })
    }

    /// The commands that follow the stored state, up to the first entry that is lost. Blocks.
    pub fn commands_before_loss(&self) -> Result<Vec<Bytes>, StoreError> {
        let first = after(self.applied);
        let mut commands = Vec::new();
        let entries = self.old.entries(self.lost.member.replica, first);
        for (index, (id, location)) in (first..).zip(entries) {
            let frame = self.old.read(location)?.filter(|_| id.index == index);
            let Some(head) = frame.and_then(|it| EntryHead::decode(it.head).ok()) else {
                break;
            };
            if let Some(Kind::Command(command)) = head.kind {
                commands.push(command);
            }
        }
        Ok(commands)
    }

    /// Copies the state and the entries that follow it. Each entry that is lost becomes the command `hole`, and the
    /// result says whether there was none. Blocks.
    fn copy_log(&self, store: &Store, to: ReplicaId, hole: Option<Bytes>) -> io::Result<bool> {
        let from = self.lost.member.replica;
        let old = &self.old;
        let wait = tokio::runtime::Handle::current();
        let vote = Vote {
            term: self.last.term,
            candidate: from.0,
            won: true,
        };
        store.append(Frame::vote(to, vote))?;
        store.append(Frame::truncation(to, after(self.applied)))?;
        if let Some(applied) = self.applied {
            let mut changes = Changes::new(to);
            for space in [Space::Applied, Space::State] {
                let keys = old.keys(from, space);
                keys.for_each(|(key, value)| changes.set(space, &key, Some(value)));
            }
            store.commit_and_purge(changes, applied);
        }
        // Or replay could find the entries without the state that they follow.
        wait.block_on(store.checkpoint())?;
        let kind = hole.map(Kind::Command);
        let hole = Bytes::from(EntryHead { kind }.encode_to_vec());
        let mut next = after(self.applied);
        let mut is_whole = true;
        for (id, location) in old.entries(from, next) {
            let Some(frame) = old.read(location)? else {
                continue;
            };
            for index in next..id.index {
                let id = EntryId { index, ..id };
                store.append(Frame::entry(to, id, hole.clone(), Bytes::new()))?;
            }
            is_whole &= next == id.index;
            next = id.index + 1;
            store.append(Frame::entry(to, id, frame.head, frame.payload))?;
            wait.block_on(store.disk().await_turn());
        }
        Ok(is_whole && next == self.last.index + 1)
    }
}

fn after(id: Option<EntryId>) -> u64 {
    id.map_or(0, |it| it.index + 1)
}

impl GroupRecovery<'_> {
    /// Says whether this node has folders to salvage from. Meanwhile no stranded replica is revived empty.
    pub fn expect_salvage(&self, is_expected: bool) {
        self.0.peers.expects_salvage.store(is_expected, Relaxed);
    }

    /// Whether this node's replica of a Raft group waits for the contents of a lost one. `None` until it is open.
    pub fn is_stranded(&self, group: GroupId) -> Option<bool> {
        Some(self.0.replicas.local(group)?.is_stranded())
    }

    /// Stores, durably, a replica that has `state` and is its Raft group's only voter, in place of a lost one.
    pub async fn store_alone(
        &self,
        plan: &GroupPlan,
        id: ReplicaId,
        lost: &Salvage,
        state: StateKeys,
    ) -> Result<(), StoreError> {
        let term = term_of_revival(lost.last.term, plan);
        let index = lost.last.index + 1;
        let last = Some(wire::EntryId { term, index });
        let applied = Applied {
            last,
            membership_entry: last,
            membership: Some(self.begin_term_alone(id, term)?),
        };
        let mut changes = Changes::new(id);
        changes.set(Space::Applied, &[], Some(applied.encode_to_vec().into()));
        for (key, value) in state {
            changes.set(Space::State, &key, Some(value));
        }
        let store = &self.0.peers.store;
        store.commit_and_purge(changes, EntryId { term, index });
        store.sync().await?;
        store.checkpoint().await
    }

    /// Copies a lost replica into this node's stranded one, and makes that the only voter.
    ///
    /// `resume` makes the command that takes the place of what is lost. Returns whether nothing is.
    pub async fn salvage(
        &self,
        group: GroupId,
        salvage: Salvage,
        resume: impl Fn(Loss) -> Option<Bytes>,
    ) -> io::Result<bool> {
        let gone = || io::Error::other("the replica has been closed");
        let replica = self.0.replicas.local(group).ok_or_else(gone)?;
        let from = salvage.lost.member.replica;
        let old = salvage.old.clone();
        let copying = replica.machine.salvage(old.clone(), from);
        let copying = replica.stopped.run_until_cancelled(copying);
        let has_all = replica
            .work
            .track_future(copying)
            .await
            .ok_or_else(gone)??;
        let was_whole = witness::is_whole(&old, &salvage.lost.seen);
        let term = term_of_revival(salvage.last.term, &replica.plan.lock());
        let store = self.0.peers.store.clone();
        let id = replica.id;
        let hole = resume(Loss::Entry);
        let copy = move || salvage.copy_log(&store, id, hole);
        let is_whole = replica.work.spawn_blocking(copy).await?? && was_whole;
        let complete_at_ms = replica.machine.written_at_ms();
        let since = complete_at_ms.max(witness::checkpointed_at_ms(&old));
        let command = resume(Loss::Tail(since)).filter(|_| !is_whole);
        let restart = self.restart_alone(replica, Revival { term, command });
        restart.await.map_err(io::Error::other)?;
        Ok(is_whole && has_all)
    }
}
