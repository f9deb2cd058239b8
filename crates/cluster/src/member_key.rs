//! The key by which members know each other when their passwords for admin differ. A node's leaving renews the key, or:
//!
//! 1. Node 4 is decommissioned, and its disk and its certificate go to someone else.
//! 2. The operator changes admin's password.
//! 3. With the key that it had as a member, node 4 would still pass for one.

use std::convert::Infallible;

use millrace_security::Membership;
use uuid::Uuid;

use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{Counters, MemberKey};
use crate::{Catalog, Feature, MetadataClient};

/// The command that renews the key, if a former member may have it.
pub fn renewal(state: &State) -> Option<Kind> {
    let turnover = state.turnover();
    let key = state.counters.member_key.as_ref();
    let is_due = turnover > key.map_or(0, |it| it.turnover);
    (is_due && state.supports(Feature::Level4)).then(|| {
        let key = [Uuid::new_v4().into_bytes(), Uuid::new_v4().into_bytes()].concat();
        Kind::RenewMemberKey(MemberKey { key, turnover })
    })
}

/// Logs each renewal that this node's copy of the metadata comes to.
pub async fn log_renewals(catalog: &Catalog) -> Infallible {
    let turnover = || {
        let state = catalog.state.read();
        state.counters.member_key.as_ref().map(|it| it.turnover)
    };
    let mut versions = catalog.version.subscribe();
    let mut logged = turnover();
    loop {
        // `catalog` holds the sender.
        _ = versions.changed().await;
        let present = turnover();
        if std::mem::replace(&mut logged, present) != present {
            tracing::info!("the nodes have a new key, which no former member has");
        }
    }
}

/// What the gate at the peer address goes by.
pub fn membership(metadata: &MetadataClient) -> Membership {
    // A cluster that this release founded is also below level 4, for its first moments.
    let admission = metadata.node.admission.get();
    let began_earlier = admission.is_some_and(|it| !it.is_guarded);
    let is_level_known = metadata.replica.get().is_some();
    Membership {
        member_key: member_key(metadata),
        peer_address: metadata.node.settings.peer_address.clone(),
        has_earlier_release: began_earlier && is_level_known && !metadata.supports(Feature::Level4),
    }
}

/// Empty while this node cannot know the present key.
fn member_key(metadata: &MetadataClient) -> Vec<u8> {
    let node = &metadata.node;
    let or_first =
        |key: Option<&MemberKey>| key.map_or_else(|| node.common_key(), |it| it.key.clone());
    let key_in = |counters: &Counters| or_first(counters.member_key.as_ref());
    let key = match metadata.replica.get().map(|it| it.state.read()) {
        Some(state) => node.is_member_in(&state).then(|| key_in(&state.counters)),
        None => node.stored_counters.as_ref().map(key_in),
    };
    key.unwrap_or_default()
}
