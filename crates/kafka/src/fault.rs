//! Why a connection is closed.

use std::io;

/// Why a connection is closed. The protocol has no way to tell the client.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has been idle for connections.max.idle.ms")]
    Idle,
    #[error(
        "a message of {0} bytes is over max.request.bytes; if the client uses TLS or gRPC, it is on the wrong port or has the wrong security.protocol"
    )]
    TooLarge(usize),
    #[error("it asked for API {0} at version {1}, which this release does not have")]
    Unsupported(i16, i16),
    #[error("it has not logged in; set its security.protocol to SASL_SSL or SASL_PLAINTEXT")]
    Stranger,
    #[error("its login has failed")]
    Unwelcome,
    #[error("a request ends before its last field")]
    CutShort,
    #[error("a request names too many things; split it")]
    TooManyFields,
    #[error("a request is malformed: {0}")]
    Malformed(String),
    #[error("a response cannot be written: {0}")]
    Unwritable(String),
    #[error(transparent)]
    Failed(#[from] millrace_broker::Error),
}
