//! What a node keeps on disk about its own place in the cluster, outside any Raft group.

use millrace_store::{Changes, ReplicaId, Space, Store};
use prost::Message;

use crate::JoinError;

/// An `Admission`.
pub const ADMISSION: &[u8] = b"admission";
/// This node's `Contact` at its last start, if it has ever moved.
pub const CONTACT: &[u8] = b"contact";
/// A `BoolValue`: whether the node had logins at its last start.
pub const LOGINS: &[u8] = b"logins";
/// The `Roster` of nodes that have split off.
pub const SPLIT: &[u8] = b"split";
/// A `TimeRecord`.
pub const TIME: &[u8] = b"time";

pub async fn load<M: Message + Default>(store: &Store, key: &[u8]) -> Result<Option<M>, JoinError> {
    let mut found = store.scan(ReplicaId::NODE, Space::State, key, 1).await?;
    let stored = found.pop().filter(|(name, _)| name == key);
    let decoded = stored.map(|(_, value)| M::decode(value)).transpose();
    decoded.map_err(|error| JoinError::Metadata(error.to_string()))
}

/// Resolves once the value is fsynced.
pub async fn save(store: &Store, key: &[u8], value: &impl Message) -> Result<(), JoinError> {
    let mut changes = Changes::new(ReplicaId::NODE);
    changes.set(Space::State, key, Some(value.encode_to_vec().into()));
    store.commit(changes);
    Ok(store.checkpoint().await?)
}
