//! Runs any [`StateMachine`] as a Raft group, over one transport and one notion of liveness for the whole node.
//!
//! It knows nothing of topics, and openraft's types stay inside it. Start with [`Replication`]. `raft` fits the store
//! and the peers to openraft, and `driver` does what openraft's timers would.

mod driver;
mod leaders;
mod machine;
mod peers;
mod raft;
mod replica;
mod replication;
mod service;

mod wire {
    tonic::include_proto!("millrace.replication");
}

use std::fmt;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_store::ReplicaId;

pub use leaders::Leader;
pub use machine::{Command, Committed, Source, StateKeys, StateMachine, Unreadable};
pub use peers::{Peer, endpoint, server};
pub use replica::{Answer, GroupError};
pub use replication::Replication;

/// A Raft group's id. Ids are never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u64);

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A replica and the node that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    /// The replica.
    pub replica: ReplicaId,
    /// Its node.
    pub node: NodeId,
}

/// A Raft group as it was first recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupPlan {
    /// Its id.
    pub id: GroupId,
    /// Its replicas, in order of preference for leading.
    pub members: Vec<Member>,
    /// How many of them, from the first, vote.
    pub voters: usize,
}

/// Replication's times and sizes.
#[derive(Clone, Debug)]
pub struct ReplicationSettings {
    /// A peer that is silent for this long is down.
    pub node_timeout: Duration,
    /// A write that is not committed in this time has an unknown outcome.
    pub write_timeout: Duration,
    /// A follower that has not reached the leader's end for this long is out of sync.
    pub max_lag: Duration,
    /// How much of each Raft log is kept for followers that are behind.
    pub log_bytes: u64,
}

impl Default for ReplicationSettings {
    fn default() -> Self {
        Self {
            node_timeout: Duration::from_secs(1),
            write_timeout: Duration::from_secs(10),
            max_lag: Duration::from_secs(10),
            log_bytes: 16 << 20,
        }
    }
}
