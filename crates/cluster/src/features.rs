//! What may be used only once every node supports it.
//!
//! Every release supports level 3, so only what came later has a gate.

use crate::state::State;
use crate::{Cluster, ClusterError};

/// Something that a cluster level brings.
#[derive(Clone, Copy, Debug)]
pub enum Feature {
    /// The commands and fields that came with level 4.
    Level4,
}

impl Feature {
    pub(crate) fn is_in(self, state: &State) -> bool {
        let level = match self {
            Self::Level4 => 4,
        };
        state.level() >= level
    }
}

impl Cluster {
    /// Whether this node knows that every node has a feature.
    pub fn supports(&self, feature: Feature) -> bool {
        self.metadata
            .get()
            .is_some_and(|it| feature.is_in(&it.state.read()))
    }

    /// Refuses a feature that some node may lack.
    pub async fn require(&self, feature: Feature) -> Result<(), ClusterError> {
        if self.supports(feature) || feature.is_in(&self.current().await?.state.read()) {
            return Ok(());
        }
        Err(ClusterError::Unavailable(
            "not every node has said that it runs this release; upgrade and start them all".into(),
        ))
    }
}
