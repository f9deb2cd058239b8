//! Replicas whose logs have turned out shorter than they had told their leaders.
//!
//! Such a replica may have forgotten a vote too, so it takes no part in its Raft group until another replaces it. It
//! keeps what it has meanwhile, in case that turns out to be the best copy left.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use millrace_store::ReplicaId;
use parking_lot::Mutex;

use crate::replica::Replica;
use crate::witness::{numbered, set_numbered};
use crate::{GroupId, Replication};

const KEY: &[u8] = b"regressed";

/// The Raft group of each such replica on this node.
#[derive(Default)]
pub struct Regressions(Mutex<BTreeMap<u64, u64>>);

impl Regressions {
    pub fn load(&self, keys: &[(Bytes, Bytes)]) {
        *self.0.lock() = numbered(keys, KEY);
    }

    pub fn contains(&self, replica: ReplicaId) -> bool {
        self.0.lock().contains_key(&replica.0)
    }
}

impl Replica {
    /// Whether it has lost entries.
    pub fn has_regressed(&self) -> bool {
        self.regressed.load(Relaxed)
    }

    /// Takes it out of its Raft group's elections and majorities, in this run and in later ones.
    pub fn note_regression(&self) {
        let (store, id) = (&self.peers.store, self.id);
        if !self.regressed.swap(true, Relaxed) {
            tracing::error!(
                "replica {id} has lost writes that it had synced, and takes no part until it has been replaced"
            );
            self.peers.regressions.0.lock().insert(id.0, self.group.0);
            set_numbered(store, KEY, id.0, Some(&self.group.0));
            self.peers.witness.hurry();
        }
    }
}

impl Replication {
    /// This node's replicas that must be replaced, because they have lost entries.
    pub fn regressions(&self) -> Vec<(GroupId, ReplicaId)> {
        let all = self.peers.regressions.0.lock();
        let all = all
            .iter()
            .map(|(&id, &group)| (GroupId(group), ReplicaId(id)));
        all.collect()
    }

    /// Takes a replica off that list, once its Raft group's plan no longer has it or has started again from it.
    pub fn forget_regression(&self, id: ReplicaId) {
        if self.peers.regressions.0.lock().remove(&id.0).is_some() {
            set_numbered(&self.peers.store, KEY, id.0, None::<&u64>);
        }
    }
}
