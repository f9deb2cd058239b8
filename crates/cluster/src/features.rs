//! What may be used only once every node supports it.

use crate::machine::Metadata;
use crate::{Cluster, ClusterError};

/// Something that a cluster level brings.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Feature {
    Users,
    Transactions,
    Resizing,
}

impl Feature {
    fn is_in(self, metadata: &Metadata) -> bool {
        let level = match self {
            Self::Users => 2,
            Self::Transactions | Self::Resizing => 3,
        };
        metadata.state.read().level() >= level
    }
}

impl Cluster {
    /// Whether this node knows that every node has a feature.
    pub fn supports(&self, feature: Feature) -> bool {
        self.metadata.get().is_some_and(|it| feature.is_in(it))
    }

    /// Refuses a feature that some node may lack.
    pub async fn require(&self, feature: Feature) -> Result<(), ClusterError> {
        if self.supports(feature) || feature.is_in(self.current().await?) {
            return Ok(());
        }
        let name = format!("{feature:?}").to_lowercase();
        Err(ClusterError::Unavailable(format!(
            "not every node has said that it supports {name}; start them all, on this release"
        )))
    }
}
