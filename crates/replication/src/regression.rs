//! Log regressions: replicas whose logs have turned out shorter than they had told their leaders.
//!
//! Such a replica may have forgotten a vote too, so it takes no part in its Raft group until another replaces it. It
//! keeps what it has meanwhile, in case that turns out to be the best copy left.

use std::collections::BTreeMap;

use bytes::Bytes;
use millrace_store::{ReplicaId, Store};
use parking_lot::Mutex;

use crate::GroupId;
use crate::witness::{numbered, set_numbered};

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

    pub fn add(&self, store: &Store, replica: ReplicaId, group: GroupId) {
        self.0.lock().insert(replica.0, group.0);
        set_numbered(store, KEY, replica.0, Some(&group.0));
    }

    pub fn remove(&self, store: &Store, replica: ReplicaId) {
        if self.0.lock().remove(&replica.0).is_some() {
            set_numbered(store, KEY, replica.0, None::<&u64>);
        }
    }

    pub fn all(&self) -> Vec<(GroupId, ReplicaId)> {
        let typed = |(&id, &group)| (GroupId(group), ReplicaId(id));
        self.0.lock().iter().map(typed).collect()
    }
}
