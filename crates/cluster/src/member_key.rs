//! The key by which members know each other when their passwords for admin differ. It is renewed once a node has left:
//!
//! 1. Node 4 is decommissioned, and its disk and its certificate go to someone else.
//! 2. The operator changes admin's password.
//! 3. With the key that it had as a member, node 4 would still pass for one.

use std::convert::Infallible;

use millrace_store::{ReplicaId, Space, Store};
use prost::Message;
use uuid::Uuid;

use crate::machine::Metadata;
use crate::node_keys::{self, ADMISSION};
use crate::state::{COUNTERS_KEY, State};
use crate::wire::command::Kind;
use crate::wire::{Admission, Counters, MemberKey};
use crate::{Cluster, Feature, JoinError};

/// The counters as the folder has them. A node meets its peers before it opens the metadata.
pub async fn recall(store: &Store) -> Result<Option<Counters>, JoinError> {
    let Some(Admission { replica, .. }) = node_keys::load(store, ADMISSION).await? else {
        return Ok(None);
    };
    let stored = store
        .get(ReplicaId(replica), Space::State, COUNTERS_KEY)
        .await?;
    Ok(stored.and_then(|it| Counters::decode(it).ok()))
}

/// The command that renews the key, if a former member may have it.
pub fn renewal(state: &State) -> Option<Kind> {
    let turnover = state.turnover();
    let is_due = turnover > state.member_key().map_or(0, |it| it.turnover);
    (is_due && Feature::Level4.is_in(state)).then(|| {
        let key = [Uuid::new_v4(), Uuid::new_v4()]
            .map(Uuid::into_bytes)
            .concat();
        Kind::RenewMemberKey(MemberKey { key, turnover })
    })
}

/// Logs each renewal that this node's copy of the metadata comes to.
pub async fn log_renewals(metadata: &Metadata) -> Infallible {
    let turnover = || metadata.state.read().member_key().map(|it| it.turnover);
    let (mut versions, mut logged) = (metadata.version.subscribe(), turnover());
    loop {
        // `metadata` holds the sender.
        _ = versions.changed().await;
        let present = turnover();
        if std::mem::replace(&mut logged, present) != present {
            tracing::info!("the nodes have a new key, which no former member has");
        }
    }
}

impl Cluster {
    /// Empty while this node cannot know the present key.
    pub(crate) fn member_key(&self) -> Vec<u8> {
        let or_first =
            |key: Option<&MemberKey>| key.map_or_else(|| self.common_key(), |it| it.key.clone());
        let key = match self.metadata.get().map(|it| it.state.read()) {
            Some(state) => self
                .is_member_in(&state)
                .then(|| or_first(state.member_key())),
            None => self
                .stored_counters
                .as_ref()
                .map(|it| or_first(it.member_key.as_ref())),
        };
        key.unwrap_or_default()
    }
}
