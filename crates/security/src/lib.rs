//! What proves who is at the other end: certificates, passwords and the cluster's secret.
//!
//! This crate must not know users' rights, nor any protocol that runs on top. Start with [`Tls`] and [`Gate`].

mod certificate;
mod connect;
mod decoy;
mod gate;
mod proof;
mod random;
mod scram;
mod secret;
mod tls;

use std::fs::File;
use std::io;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use tokio::io::{AsyncRead, AsyncWrite};

pub use certificate::Expiry;
pub use decoy::Decoys;
pub use gate::{Admitted, Gate, Membership, Reader, Writer};
pub use scram::{Challenge, Hash, Opening, Verifier};
pub use secret::{Secret, Signer, Tag};
pub use tls::{Purpose, Tls, TlsFiles, TlsState, check_issued};

/// A connection, with TLS or without. What is written may wait in it until it is flushed.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

/// A file of settings, certificates or a secret: in UTF-8, or in the encoding that its byte order mark names.
pub fn read_text(path: &Path) -> io::Result<String> {
    io::read_to_string(DecodeReaderBytes::new(File::open(path)?))
}
