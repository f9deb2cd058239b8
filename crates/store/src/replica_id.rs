//! The id under which the store keeps a Raft log and its keys.

use std::fmt;

/// One copy of one Raft group, on one incarnation of one node. Ids are never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId(pub u64);

impl ReplicaId {
    /// Owns the keys that belong to the node itself.
    pub const NODE: Self = Self(0);

    pub(crate) fn prefix(self) -> [u8; 8] {
        self.0.to_be_bytes()
    }
}

impl From<u64> for ReplicaId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
