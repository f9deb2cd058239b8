//! openraft's view of a replica: its types, its settings, its storage and its network.

mod convert;
mod log;
mod log_ends;
mod machine;
mod match_index;
mod network;
mod pacing;
mod pipeline;
#[cfg(test)]
pub mod storage_suite;
pub mod term_ends;
mod type_config;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use convert::{entry_id, log_id, pack_snapshot, unpack_snapshot};
pub use log::LogStore;
pub use machine::Machine;
use millrace_store::ReplicaId;
use openraft::{Config, LogIdOptionExt, ServerState, SnapshotPolicy};
use parking_lot::Mutex;
pub use type_config::{Data, Entry, LogId, Membership, Metrics, SnapshotMeta, Types, Vote};

use self::log_ends::LogEnds;
use self::match_index::MatchIndex;
use crate::peers::Peers;

pub type Raft = openraft::Raft<Types, Machine>;

/// Requests that may wait for one replica's core.
pub const QUEUED_REQUESTS: u64 = 16_384;

/// Whether these come from a running core that has a log. The first that an instance shows are blank.
pub fn is_reported(metrics: &Metrics) -> bool {
    metrics.last_log_index.is_some()
}

/// Whether a replica has applied all that it can without more from its peers. A leader has then applied its whole log.
pub fn has_applied(metrics: &Metrics) -> bool {
    match metrics.state {
        ServerState::Leader => metrics.last_applied.index() == metrics.last_log_index,
        ServerState::Candidate | ServerState::Shutdown => false,
        _ => metrics.last_applied >= metrics.local_committed,
    }
}

/// openraft runs with its timers off and a lease that never ends. Node liveness replaces both: see `driver`.
///
/// Only a leader that wakes from hibernation may `resume` its term. A leader sends entries before its own fsync, so if
/// a restarted leader resumed:
///
/// 1. Leader A sends entry 10 of term 5 to follower B, and crashes before A has synced that entry.
/// 2. A restarts with a log that ends at 9, goes on in term 5, and appends another entry 10.
/// 3. B takes the two entries for one, because their terms and indexes match. The replicas have diverged.
pub fn config(resume: bool) -> Arc<Config> {
    const CENTURY_MS: u64 = 100 * 365 * 24 * 3600 * 1000;
    let config = Config {
        enable_tick: false,
        // With ticks off, these two are only how long a heartbeat and a vote may take.
        heartbeat_interval: 2_000,
        election_timeout_min: 5_000,
        election_timeout_max: CENTURY_MS,
        enable_pre_vote: Some(true),
        enable_leader_restore: Some(resume),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        max_payload_entries: 1024,
        api_channel_size: Some(QUEUED_REQUESTS),
        backoff: "10ms 20ms ...500ms".into(),
        ..Config::default()
    };
    let config = config.validate();
    Arc::new(config.expect("the constants above agree with each other"))
}

#[derive(Clone)]
pub struct Network {
    pub peers: Arc<Peers>,
    pub ends: Arc<LogEnds>,
    pub match_indexes: Arc<Mutex<BTreeMap<ReplicaId, Arc<MatchIndex>>>>,
}
