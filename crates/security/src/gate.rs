//! How nodes prove themselves to each other, before anything else is said on a connection to the peer address.
//!
//! | Step | From         | Bytes                                                  |
//! | ---- | ------------ | ------------------------------------------------------ |
//! | 1    | Both         | The TLS handshake, if they use TLS                     |
//! | 2    | The caller   | `GREETING` and a nonce                                 |
//! | 3    | The answerer | A nonce                                                |
//! | 4    | The caller   | Its signature of the nonces and of a key from step 1   |
//! | 5    | The answerer | Its own, so that a stranger gets nothing to guess from |
//!
//! Without a secret the signatures have an empty key, and only show the caller that its certificate was taken. With
//! neither a secret nor TLS, all of this is left out.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsStream;

use crate::connect::connect;
use crate::secret::random;
use crate::tls::Encrypted;
use crate::{Purpose, Secret, Signer, Socket, Tag, Tls};

const GREETING: &[u8; 8] = b"PROVE/1\n";
const EXPORTER_LABEL: &[u8] = b"EXPORTER-millrace-peer";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

type Nonce = [u8; 32];
/// The receiving half of a connection.
pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
/// The sending half. What is written may wait in it until it is flushed.
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// What stands before both ends of every connection between nodes. By default it asks for nothing.
#[derive(Clone, Default)]
pub struct Gate {
    tls: Option<Arc<Tls>>,
    secret: Option<Secret>,
}

impl Gate {
    /// Every node must have the same kind.
    pub fn new(tls: Option<Arc<Tls>>, secret: Option<Secret>) -> Self {
        Self { tls, secret }
    }

    /// Connects to a node. Each step has a time limit. An error of the kind `PermissionDenied` says what to check.
    pub async fn dial(&self, address: &str) -> io::Result<(Reader, Writer)> {
        let socket = connect(address).await?;
        timeout(HANDSHAKE_TIMEOUT, self.enter(address, socket)).await?
    }

    /// Connects to a node's listener for clients, with no proof. TLS is possible only if nodes use it among themselves.
    pub async fn dial_as_client(&self, address: &str, tls: bool) -> io::Result<Box<dyn Socket>> {
        if !tls {
            return Ok(Box::new(connect(address).await?));
        }
        let tls = self.tls.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let handshake = tls.connect(address, connect(address).await?);
        Ok(Box::new(timeout(HANDSHAKE_TIMEOUT, handshake).await??))
    }

    async fn enter(&self, address: &str, mut socket: TcpStream) -> io::Result<(Reader, Writer)> {
        let Some(tls) = &self.tls else {
            if self.secret.is_some() {
                self.call(&mut socket, &[]).await.map_err(refusal)?;
            }
            let (input, output) = socket.into_split();
            return Ok((Box::new(input), Box::new(output)));
        };
        let mut socket = tls.connect(address, socket).await.map_err(refusal)?;
        let binding = binding(&socket)?;
        self.call(&mut socket, &binding).await.map_err(refusal)?;
        let (input, output) = tokio::io::split(socket);
        Ok((Box::new(input), Box::new(output)))
    }

    /// Lets a node in. The caller bounds the time.
    pub async fn admit(&self, mut socket: TcpStream) -> io::Result<Box<dyn Socket>> {
        let Some(tls) = &self.tls else {
            if self.secret.is_some() {
                self.answer(&mut socket, &[]).await?;
            }
            return Ok(Box::new(socket));
        };
        let mut socket = tls.accept(Purpose::Peer, socket).await?;
        let binding = binding(&socket)?;
        self.answer(&mut socket, &binding).await?;
        Ok(Box::new(socket))
    }

    async fn call(&self, socket: &mut impl Socket, binding: &[u8]) -> io::Result<()> {
        let own: Nonce = random();
        say(socket, &[&GREETING[..], &own].concat()).await?;
        let [caller, answerer] = self.signatures(own, hear(socket).await?, binding);
        say(socket, &caller.0).await?;
        expect(
            Tag(hear(socket).await?) == answerer,
            "it has another cluster secret",
        )
    }

    async fn answer(&self, socket: &mut impl Socket, binding: &[u8]) -> io::Result<()> {
        expect(
            hear(socket).await? == *GREETING,
            "it offered no proof that it is a node",
        )?;
        let (theirs, own) = (hear(socket).await?, random());
        say(socket, &own).await?;
        let [caller, answerer] = self.signatures(theirs, own, binding);
        expect(
            Tag(hear(socket).await?) == caller,
            "it has another cluster secret",
        )?;
        say(socket, &answerer.0).await
    }

    fn signatures(&self, caller: Nonce, answerer: Nonce, binding: &[u8]) -> [Tag; 2] {
        let signer = Signer::new(self.secret.as_ref().map_or("", Secret::expose).as_bytes());
        ["caller", "answerer"]
            .map(|role| signer.sign(&[role.as_bytes(), &caller, &answerer, binding]))
    }
}

/// A key that only the two ends of this TLS connection have, so that a proof cannot be relayed into another.
fn binding(socket: &Encrypted) -> io::Result<[u8; 32]> {
    let exported = match socket {
        TlsStream::Client(it) => {
            it.get_ref()
                .1
                .export_keying_material([0; 32], EXPORTER_LABEL, None)
        }
        TlsStream::Server(it) => {
            it.get_ref()
                .1
                .export_keying_material([0; 32], EXPORTER_LABEL, None)
        }
    };
    exported.map_err(io::Error::other)
}

async fn say(socket: &mut impl Socket, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(bytes).await?;
    socket.flush().await
}

async fn hear<const N: usize>(socket: &mut impl Socket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).await.map(|_| bytes)
}

fn expect(holds: bool, fault: &str) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| io::Error::other(fault))
}

fn refusal(cause: io::Error) -> io::Error {
    let cause = match cause.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::Other => cause.to_string(),
        _ => "it hung up".into(),
    };
    let message = format!(
        "the handshake failed ({cause}); check that both nodes have the same cluster.secret.file, tls.ca.file and tls.listeners, and that its certificate names that host"
    );
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}
