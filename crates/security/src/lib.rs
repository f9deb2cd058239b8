//! What proves who is at the other end: certificates, passwords and the cluster's secret.
//!
//! It knows nothing of users' rights, nor of any protocol that runs on top. Start with [`Tls`] and [`Gate`].

mod connect;
mod gate;
mod scram;
mod secret;
mod tls;

use tokio::io::{AsyncRead, AsyncWrite};

pub use gate::{Gate, Reader, Writer};
pub use scram::{Challenge, Hash, Opening, Verifier};
pub use secret::{Secret, Signer, Tag};
pub use tls::{Purpose, Tls, TlsFiles, check_issued};

/// A connection, with TLS or without. What is written may wait in it until it is flushed.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}
