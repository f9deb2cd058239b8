//! The error that a command returns when it is called wrongly.

/// A mistake in the command line. It gives exit status 2, where other errors give 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);
