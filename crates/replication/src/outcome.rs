//! What a call to a Raft group comes to.

use std::time::Duration;

use bytes::Bytes;
use millrace_error::{Error, ErrorKind};

/// How long a leader may take to be confirmed, or a replica to reach an index.
pub const READ_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a Raft group did not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    /// Nothing was stored.
    #[error("it has no leader that can be reached")]
    Unavailable,
    /// Nothing was stored.
    #[error("its leader has too much waiting")]
    Overloaded,
    /// Nothing was stored.
    #[error("no majority of its replicas has free disk space")]
    Full,
    /// The command may yet commit.
    #[error("no majority confirmed it")]
    Unknown,
}

impl From<GroupError> for Error {
    fn from(error: GroupError) -> Self {
        let (kind, advice) = match error {
            GroupError::Unavailable => (ErrorKind::Unavailable, "try again"),
            GroupError::Overloaded => (ErrorKind::Overloaded, "try again"),
            GroupError::Full => (
                ErrorKind::DiskFull,
                "free some space, or delete or trim topics, and try again",
            ),
            GroupError::Unknown => return Self::unconfirmed("see `millrace cluster status`"),
        };
        Self::new(kind, format!("{error}; {advice}"))
    }
}

/// The error of a call to a leader, which is either the Raft group's or its state machine's.
pub trait CallError: Into<Error> {
    /// `None` if the state machine has answered, so that another attempt would fare no better.
    fn group_error(&self) -> Option<GroupError>;
}

impl CallError for GroupError {
    fn group_error(&self) -> Option<GroupError> {
        Some(*self)
    }
}

/// What a state machine answered.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// The Raft index that the answer reflects, if it came from the leader.
    pub index: u64,
    /// The answer.
    pub body: Bytes,
}
