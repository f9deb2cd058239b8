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
        let had_logins = node_keys::load(store, LOGINS).await? == Some(true);
        let has_logins = self == Self::On;
        if had_logins && self == Self::Unset {
            return Err(JoinError::HadLogins);
        }
        if had_logins != has_logins {
            node_keys::save(store, LOGINS, &has_logins).await?;
        }
        Ok(())
    }

    /// Refuses to found a cluster with a node that has logins, or to join through one.
    pub(crate) fn check_peer(self, peer: &Introduction) -> Result<(), JoinError> {
        match peer.has_logins && self == Self::Unset {
            true => Err(JoinError::PeerHasLogins(NodeId(peer.node))),
            false => Ok(()),
        }
    }
}
