//! What a Raft group replicates.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use millrace_store::{Changes, Location, OldFolder, ReplicaId, StoreError};

use crate::peers::Peers;
use crate::{GroupError, Member};

/// A state machine's whole state, as the keys that it keeps in [`Space::State`](millrace_store::Space::State).
pub type StateKeys = BTreeMap<Bytes, Bytes>;

/// A change to a state machine.
#[derive(Clone, Debug, Default)]
pub struct Command {
    /// What to do.
    pub head: Bytes,
    /// Bulk data, which is written once and never re-encoded. Keeping any of it keeps megabytes of the journal's cache.
    pub payload: Bytes,
}

/// A command that a majority has synced.
#[derive(Debug)]
pub struct Committed {
    /// The command.
    pub command: Command,
    /// The term in which the command was appended.
    pub term: u64,
    /// Where this replica's journal has the command. The frame outlasts the Raft log.
    pub location: Location,
}

/// A command or state that this release does not understand. It stops the replica, and is never skipped.
#[derive(Debug, thiserror::Error)]
#[error("{0}; it may come from a newer release")]
pub struct Unreadable(pub String);

impl From<prost::DecodeError> for Unreadable {
    fn from(error: prost::DecodeError) -> Self {
        Self(error.to_string())
    }
}

/// One replica of a deterministic state machine. The methods that change it are never called at the same time.
pub trait StateMachine: Any + Send + Sync {
    /// Applies a command, adds the keys that changed, and returns the outcome for whoever proposed it.
    fn apply(&self, committed: Committed, changes: &mut Changes) -> Result<Bytes, Unreadable>;

    /// Ends a run of applies: adds any last keys and wakes readers. No checkpoint is cut inside a run.
    fn finish(&self, changes: &mut Changes);

    /// The whole state.
    fn export(&self) -> StateKeys;

    /// Replaces the whole state, on opening and when a snapshot is installed.
    fn restore(&self, state: &StateKeys) -> Result<(), Unreadable>;

    /// Whether a command with this payload is refused while disks are full.
    fn needs_free_space(&self, payload: &Bytes) -> bool {
        !payload.is_empty()
    }

    /// Whether the replica hibernates, giving up its Raft instance, while nothing needs that. Each waking exports the state.
    fn may_hibernate(&self) -> bool {
        false
    }

    /// Whether anybody may be waiting for more to be applied. If not, a follower hears of commits a little later.
    fn has_readers(&self) -> bool {
        true
    }

    /// Fetches whatever `state` refers to, before it is installed. It may be cancelled and repeated.
    fn prepare<'a>(
        &'a self,
        _state: &'a StateKeys,
        _source: Source,
    ) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async { Ok(()) })
    }

    /// Drops whatever `prepare` has fetched for a state that was never installed.
    fn rewind(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async { Ok(()) })
    }

    /// Copies whatever the state of the `lost` replica refers to, and returns whether all of that was intact. It may be
    /// cancelled and repeated.
    fn salvage(
        &self,
        _old: Arc<OldFolder>,
        _lost: ReplicaId,
    ) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(async { Ok(true) })
    }

    /// Whether `prepare` has passed over data that no other replica could supply.
    fn has_holes(&self) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(async { Ok(false) })
    }

    /// Takes the data that `prepare` passed over from the `lost` replica. Returns whether `lost` has no more to give.
    fn fill_holes(
        &self,
        _old: Arc<OldFolder>,
        _lost: ReplicaId,
    ) -> BoxFuture<'_, Result<bool, StoreError>> {
        Box::pin(async { Ok(true) })
    }

    /// When the last data that it holds was stored, in milliseconds since 1970.
    fn written_at_ms(&self) -> Option<i64> {
        None
    }

    /// Releases the frames that it holds, before its replica is removed. It may be repeated.
    fn discard(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async { Ok(()) })
    }

    /// Says which of the data that it refers to is damaged and cannot be fetched again, if any is.
    fn loss(&self) -> Option<String> {
        None
    }

    /// Words for whatever it has yet to apply.
    fn unapplied(&self) -> String {
        "its latest changes".into()
    }

    /// Answers a question from another node, from what this replica has applied.
    fn query(&self, _question: Bytes) -> BoxFuture<'_, Bytes> {
        Box::pin(async { Bytes::new() })
    }
}

/// A replica on another node, to fetch from.
pub struct Source {
    pub(crate) peers: Arc<Peers>,
    pub(crate) member: Member,
}

impl Source {
    /// Asks its state machine a question.
    pub async fn query(&self, question: Bytes) -> Result<Bytes, GroupError> {
        let answer = self.peers.query(self.member, Some(question), false).await?;
        Ok(answer.body)
    }
}
