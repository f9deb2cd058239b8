//! This node's replica of the metadata.

use bytes::Bytes;
use millrace_replication::{Committed, GroupId, GroupPlan, StateKeys, StateMachine, Unreadable};
use millrace_store::{Changes, Space};
use parking_lot::RwLock;
use prost::Message;
use tokio::sync::{Notify, watch};

use crate::state::State;
use crate::wire::{Command, Founding};

pub const GROUP: GroupId = GroupId(0);

pub struct Metadata {
    pub state: RwLock<State>,
    /// Wakes the reconciler.
    pub changed: Notify,
    /// Changes when a user or a grant does.
    pub rules_changed: watch::Sender<()>,
    /// Rises after every change.
    pub version: watch::Sender<u64>,
}

impl Metadata {
    pub fn new(founding: &Founding) -> Self {
        Self {
            state: RwLock::new(State::founded(founding)),
            changed: Notify::new(),
            rules_changed: watch::Sender::new(()),
            version: watch::Sender::new(0),
        }
    }

    pub fn plan(&self) -> GroupPlan {
        self.state.read().metadata.clone()
    }

    pub fn version(&self) -> u64 {
        *self.version.borrow()
    }

    fn announce(&self) {
        self.version.send_modify(|version| *version += 1);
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
        if self.state.read().have_rules_changed() {
            self.rules_changed.send_replace(());
            // An earlier command may hold the keys of a password that has been replaced.
            changes.erase_commands();
        }
        for (key, value) in self.state.write().take_changes() {
            if value.is_none() {
                changes.erase_commands();
            }
            changes.set(Space::State, &key, value);
        }
        self.announce();
    }

    fn export(&self) -> StateKeys {
        self.state.read().export()
    }

    fn restore(&self, keys: &StateKeys) -> Result<(), Unreadable> {
        *self.state.write() = State::restore(keys)?;
        self.rules_changed.send_replace(());
        self.announce();
        Ok(())
    }
}
