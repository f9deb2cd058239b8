//! Why the store refuses a folder, or stops.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_record::NodeId;

use crate::JOURNAL;

/// Why the store refuses a folder, fails a read, or stops.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum StoreError {
    #[error("another process is using {dir}; stop it, or give this node another --data-dir")]
    InUse { dir: PathBuf },
    #[error("{dir} is not a node's data folder; name the one that --data-dir gives")]
    NoFolder { dir: PathBuf },
    #[error("{dir} belongs to node {owner}, not node {node}; check --node-id and --data-dir")]
    WrongNode {
        dir: PathBuf,
        owner: NodeId,
        node: NodeId,
    },
    #[error(
        "{dir} has format version {found} and this release reads version {known}; run a newer release"
    )]
    UnknownFormat {
        dir: PathBuf,
        found: String,
        known: u32,
    },
    #[error("{path} is damaged: {what}")]
    Damaged { path: PathBuf, what: String },
    #[error("the index in {dir} has failed: {what}")]
    Index { dir: PathBuf, what: String },
    #[error(
        "{dir} has lost writes that it had synced; it is an older copy, or its disk ignores syncs"
    )]
    Regressed { dir: PathBuf },
    #[error(
        "this node has run with another data folder since it used {dir}, which holds the only copy of some partitions"
    )]
    Superseded { dir: PathBuf },
    #[error(
        "cannot use {path}: {cause}; check the disk, its free space and the folder's permissions"
    )]
    Io {
        path: PathBuf,
        cause: Arc<io::Error>,
    },
    #[error("entry {index} does not follow a log that ends before {end}")]
    Gap { index: u64, end: u64 },
    #[error("the index lacks rows at or after offset {offset}")]
    MissingRows { offset: u64 },
    #[error("the disk is full")]
    Full,
    #[error("the store has stopped")]
    Stopped,
}

impl StoreError {
    /// Whether the store has stopped over something that opening it again puts right.
    pub fn needs_reopening(&self) -> bool {
        matches!(
            self,
            Self::Index { .. } | Self::Regressed { .. } | Self::Superseded { .. }
        )
    }

    /// Whether bytes that were synced are wrong or gone.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. })
    }

    /// Whether the journal is what is damaged. The checkpoints are then intact, so the folder can be salvaged.
    pub fn is_journal_damage(&self) -> bool {
        let is_in_journal = |path: &Path| path.ancestors().take(2).any(|it| it.ends_with(JOURNAL));
        matches!(self, Self::Damaged { path, .. } if is_in_journal(path))
    }

    pub(crate) fn damaged(path: &Path, what: impl Into<String>) -> Self {
        Self::Damaged {
            path: path.into(),
            what: what.into(),
        }
    }
}

impl From<StoreError> for io::Error {
    fn from(error: StoreError) -> Self {
        Self::other(error)
    }
}

/// Names the file that an I/O error is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, StoreError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, StoreError> {
        self.map_err(|cause| StoreError::Io {
            path: path.into(),
            cause: Arc::new(cause.into()),
        })
    }
}
