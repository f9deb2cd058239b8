//! What may be used only once every node supports it.

use crate::machine::Metadata;
use crate::{Cluster, ClusterError};

/// Each has the number of the cluster level that brings it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Feature {
    Users = 2,
    Transactions = 3,
}

impl Cluster {
    /// Refuses a feature that some node may lack.
    pub async fn require(&self, feature: Feature) -> Result<(), ClusterError> {
        let has_it = |metadata: &Metadata| metadata.state.read().level() >= feature as u32;
        if has_it(self.metadata().await?) || has_it(self.current().await?) {
            return Ok(());
        }
        let name = format!("{feature:?}").to_lowercase();
        Err(ClusterError::Unavailable(format!(
            "not every node has said that it supports {name}; start them all, on this release"
        )))
    }
}
