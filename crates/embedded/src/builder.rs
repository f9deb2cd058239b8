//! What a cluster is to be like.

use std::path::PathBuf;

use crate::{Cluster, Error};

/// Describes a [`Cluster`]. By default it has one node and a temporary folder.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) nodes: u16,
    pub(crate) dir: Option<PathBuf>,
    pub(crate) settings: Vec<(String, String)>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            nodes: 1,
            dir: None,
            settings: Vec::new(),
        }
    }
}

impl Builder {
    /// How many nodes to run, from 1 to 15. Their ids count from 1. A folder keeps the number that it was made with.
    pub fn nodes(mut self, count: u16) -> Self {
        self.nodes = count;
        self
    }

    /// Keeps the data in this folder, which is created if need be. A later cluster in the same folder has that data.
    ///
    /// Without this call, the data is removed when the cluster is stopped or dropped.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    /// Gives every node one of `millrace serve`'s settings, such as `("cache.bytes", "8MiB")`.
    ///
    /// The cluster chooses the nodes' ids, folders and addresses itself. No `MILLRACE_*` variable is read.
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Starts the nodes, and returns once they can be written to. It needs a Tokio runtime, of either kind.
    pub async fn start(self) -> Result<Cluster, Error> {
        Cluster::start(self).await.map_err(Error::of)
    }
}
