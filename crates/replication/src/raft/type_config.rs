//! openraft's type config: what an entry, a log id, a vote and a snapshot are made of in Millrace.

use std::fmt;

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_store::{Location, ReplicaId};

use crate::Command;

openraft::declare_raft_types!(
    pub Types:
        D = Data,
        R = Bytes,
        NodeId = ReplicaId,
        Node = NodeId,
        // The default allows two leaders in a term, and the term is Kafka's leader epoch.
        LeaderId = openraft::impls::leader_id_std::LeaderId<u64, ReplicaId>,
);

pub type Metrics = openraft::RaftMetrics<Types>;
pub type Entry = openraft::alias::EntryOf<Types>;
pub type LogId = openraft::alias::LogIdOf<Types>;
pub type Vote = openraft::alias::VoteOf<Types>;
pub type Membership = openraft::Membership<ReplicaId, NodeId>;
pub type SnapshotMeta = openraft::alias::SnapshotMetaOf<Types>;
pub type Snapshot = openraft::alias::SnapshotOf<Types, crate::StateKeys>;

/// A command, and its place in the journal once it has been read back from there.
#[derive(Clone, Debug)]
pub struct Data {
    pub command: Command,
    pub location: Option<Location>,
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.command.head.len() + self.command.payload.len();
        write!(f, "{bytes} bytes")
    }
}
