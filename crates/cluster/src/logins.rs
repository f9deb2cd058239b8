//! Stops a node that has lost its password setting, before it opens a locked cluster's records to its own clients.

use millrace_record::NodeId;
use millrace_store::Store;

use crate::JoinError;
use crate::node_keys::{self, LOGINS};
use crate::wire::Introduction;

/// Whether a node's clients have to log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logins {
    /// They have to.
    On,
    /// The node has been given no password.
    Unset,
    /// The operator wants this node open, even if it or its cluster has had logins.
    Off,
}

impl Logins {
    /// Refuses a folder that was last used with logins, and notes how it is used now.
    pub(crate) async fn check_folder(self, store: &Store) -> Result<(), JoinError> {
        let had_logins = node_keys::load(store, LOGINS).await?;
        let has_logins = self == Self::On;
        match (had_logins, self) {
            (Some(true), Self::Unset) => Err(JoinError::HadLogins),
            // That is left to `check_members`.
            (None, Self::Unset) => Ok(()),
            _ if had_logins == Some(has_logins) => Ok(()),
            _ => node_keys::save(store, LOGINS, &has_logins).await,
        }
    }

    /// Goes by the other members if the folder does not say whether it had logins, as one of an earlier release does not.
    pub(crate) async fn check_members(
        self,
        store: &Store,
        members: impl Future<Output = Vec<Option<Introduction>>>,
    ) -> Result<(), JoinError> {
        if node_keys::load::<bool>(store, LOGINS).await?.is_some() {
            return Ok(());
        }
        for member in members.await.iter().flatten() {
            self.check_peer(member)?;
        }
        node_keys::save(store, LOGINS, &false).await
    }

    /// Refuses to found a cluster with a node that has logins, or to join through one.
    pub(crate) fn check_peer(self, peer: &Introduction) -> Result<(), JoinError> {
        match peer.has_logins && self == Self::Unset {
            true => Err(JoinError::PeerHasLogins(NodeId(peer.node))),
            false => Ok(()),
        }
    }
}
