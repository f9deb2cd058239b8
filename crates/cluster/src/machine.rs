//! This node's replica of the metadata.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_replication::{
    Committed, GroupId, GroupPlan, Member, StateKeys, StateMachine, Unreadable,
};
use millrace_store::{Changes, ReplicaId, Space};
use parking_lot::RwLock;
use prost::Message;
use tokio::sync::Notify;

use crate::state::State;
use crate::wire::{Command, Founding};

pub const GROUP: GroupId = GroupId(0);
/// The other nodes learn.
const MAX_VOTERS: usize = 5;

pub struct Metadata {
    pub plan: GroupPlan,
    pub state: RwLock<State>,
    /// Wakes the reconciler.
    pub changed: Notify,
    /// Rises after every change.
    pub version: AtomicU64,
}

impl Metadata {
    pub fn new(founding: &Founding) -> Self {
        let members = (1..).zip(founding.incarnations.keys());
        let members: Vec<_> = members
            .map(|(replica, &node)| Member {
                replica: ReplicaId(replica),
                node: NodeId(node),
            })
            .collect();
        Self {
            plan: GroupPlan {
                id: GROUP,
                voters: MAX_VOTERS.min(members.len()),
                members,
            },
            state: RwLock::new(State::founded(founding)),
            changed: Notify::new(),
            version: AtomicU64::new(0),
        }
    }

    fn announce(&self) {
        self.version.fetch_add(1, Release);
        self.changed.notify_one();
    }
}

impl StateMachine for Metadata {
    fn apply(&self, committed: Committed, _: &mut Changes) -> Result<Bytes, Unreadable> {
        let command = Command::decode(committed.command.head)?.kind;
        let command =
            command.ok_or_else(|| Unreadable("the metadata got an unknown command".into()))?;
        Ok(self.state.write().apply(command)?.encode_to_vec().into())
    }

    fn finish(&self, changes: &mut Changes) {
        self.state
            .write()
            .take_changes()
            .for_each(|(key, value)| changes.set(Space::State, &key, value));
        self.announce();
    }

    fn export(&self) -> StateKeys {
        self.state.read().export()
    }

    fn restore(&self, keys: &StateKeys) -> Result<(), Unreadable> {
        *self.state.write() = State::restore(keys)?;
        self.announce();
        Ok(())
    }
}
