//! Which proof a node asks of another, before anything else is said on a connection to the peer address.
//!
//! | A node with       | Asks for                                    | And also takes                         |
//! | ----------------- | ------------------------------------------- | -------------------------------------- |
//! | A cluster secret  | The secret                                  |                                        |
//! | Logins            | admin's password, or with TLS a member's key | What an earlier release gives, for now |
//! | Neither, with TLS | A certificate                               | A member's key                         |
//! | Nothing           | Nothing                                     |                                        |
//!
//! With a member's key, nodes stay linked while admin's password is changed or first set, one node at a time. It counts
//! only over TLS, because a peer address without TLS may once have told it to any local user.
//!
//! An earlier release with logins proves no more than a certificate. A rolling upgrade opens no way around the password:
//!
//! 1. Node 1 is upgraded. Its folder is from the earlier release and the cluster's level has not risen, so it takes the
//!    weaker proof, and marks the connection as [unproven](Admitted::is_proven).
//! 2. A stranger gives that proof. An unproven connection is served only as a link of a member, whose hello must name
//!    both data folders' random incarnations. The stranger can neither ask for them nor join.
//! 3. The last node is upgraded, and the level rises for good. From then on the weaker proof is neither taken nor tried.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsStream;

use crate::connect::connect;
use crate::proof::{Greeting, Proof, hear};
use crate::tls::Encrypted;
use crate::{Purpose, Secret, Signer, Socket, Tls};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-millrace-peer";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// The receiving half of a connection.
pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
/// The sending half. What is written may wait in it until it is flushed.
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// What a node knows of its cluster.
#[derive(Default)]
pub struct Membership {
    /// Random bytes that every member has, and no former one. Empty until the node is a member.
    pub member_key: Vec<u8>,
    /// Whether a member may still run a release that does not prove admin's password.
    pub has_earlier_release: bool,
    /// Where other nodes are told to reach this one.
    pub peer_address: String,
}

/// A connection that has passed the gate.
pub struct Admitted {
    /// The connection.
    pub socket: Box<dyn Socket>,
    /// If not, the caller may be a member that runs an earlier release, and must be served as nothing else.
    pub is_proven: bool,
}

/// What a node asks for, and what else it takes. A proof of `None` is no exchange at all.
struct Terms {
    asked: Option<Proof>,
    taken: Option<Alternative>,
    peer_address: String,
}

struct Alternative {
    proof: Option<Proof>,
    is_weaker: bool,
}

type MembershipSource = Box<dyn Fn() -> Membership + Send + Sync>;

/// What stands before both ends of every connection between nodes. By default it asks for nothing.
#[derive(Clone, Default)]
pub struct Gate {
    tls: Option<Arc<Tls>>,
    secret: Option<Secret>,
    password_key: Option<[u8; 32]>,
    membership: Arc<OnceLock<MembershipSource>>,
}

impl Gate {
    /// Every node must have the same kind. admin's password is used only if there is no secret.
    pub fn new(tls: Option<Arc<Tls>>, secret: Option<Secret>, password: Option<&Secret>) -> Self {
        Self {
            tls,
            password_key: password.filter(|_| secret.is_none()).map(Secret::peer_key),
            secret,
            membership: Arc::default(),
        }
    }

    /// Has the gate and its clones ask `source` at each connection. Only the first call counts.
    pub fn consult(&self, source: impl Fn() -> Membership + Send + Sync + 'static) {
        self.membership.get_or_init(|| Box::new(source));
    }

    fn terms(&self) -> Terms {
        let membership = self
            .membership
            .get()
            .map_or_else(Membership::default, |ask| ask());
        let has_member_key = self.tls.is_some() && !membership.member_key.is_empty();
        let member_key = Signer::new(&membership.member_key).sign(&[b"peer"]).0;
        let by_password = Proof::by_password_or_membership(
            self.password_key.as_ref().map(|key| &key[..]),
            has_member_key.then_some(&member_key[..]),
        );
        let is_guarded = self.tls.is_some() || self.secret.is_some();
        let by_secret = is_guarded.then(|| Proof::by_secret(self.secret.as_ref()));
        match self.password_key {
            Some(_) => Terms {
                asked: Some(by_password),
                taken: membership.has_earlier_release.then_some(Alternative {
                    proof: by_secret,
                    is_weaker: true,
                }),
                peer_address: membership.peer_address,
            },
            None => Terms {
                asked: by_secret,
                taken: (has_member_key && self.secret.is_none()).then_some(Alternative {
                    proof: Some(by_password),
                    is_weaker: false,
                }),
                peer_address: membership.peer_address,
            },
        }
    }

    /// Connects to a node. Each step has a time limit. An error of the kind `PermissionDenied` says what to check.
    pub async fn dial(&self, address: &str) -> io::Result<(Reader, Writer)> {
        let Terms { asked, taken, .. } = self.terms();
        match (self.dial_with(address, asked).await, taken) {
            (Err(refusal), Some(other)) if refusal.kind() == io::ErrorKind::PermissionDenied => {
                self.dial_with(address, other.proof).await
            }
            (dialed, _) => dialed,
        }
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

    async fn dial_with(&self, address: &str, proof: Option<Proof>) -> io::Result<(Reader, Writer)> {
        let socket = connect(address).await?;
        let handshake = self.handshake(address, socket, proof);
        let finished = timeout(HANDSHAKE_TIMEOUT, handshake).await?;
        finished.map_err(handshake_failure)
    }

    async fn handshake(
        &self,
        address: &str,
        mut socket: TcpStream,
        proof: Option<Proof>,
    ) -> io::Result<(Reader, Writer)> {
        let Some(tls) = &self.tls else {
            if let Some(proof) = proof {
                let is_bound = proof.binds_address && is_loopback(address);
                let binding = if is_bound { address } else { "" };
                proof.call(&mut socket, binding.as_bytes()).await?;
            }
            let (input, output) = socket.into_split();
            return Ok((Box::new(input), Box::new(output)));
        };
        let mut socket = tls.connect(address, socket).await?;
        if let Some(proof) = proof {
            let binding = binding(&socket)?;
            proof.call(&mut socket, &binding).await?;
        }
        let (input, output) = tokio::io::split(socket);
        Ok((Box::new(input), Box::new(output)))
    }

    /// Lets a node in. The caller bounds the time.
    pub async fn admit(&self, socket: TcpStream) -> io::Result<Admitted> {
        if let Some(tls) = &self.tls {
            let socket = tls.accept(Purpose::Peer, socket).await?;
            let binding = binding(&socket)?;
            return self.terms().answer(socket, &[binding.into()]).await;
        }
        let mut first = [0];
        socket.peek(&mut first).await?;
        let terms = self.terms();
        let is_proven = match (&terms.asked, &terms.taken) {
            (None, _) => true,
            (Some(asked), Some(Alternative { proof: None, .. }))
                if first[0] != asked.greeting[0] =>
            {
                false
            }
            _ => {
                let bindings = plain_bindings(socket.local_addr()?, &terms.peer_address);
                return terms.answer(socket, &bindings).await;
            }
        };
        let socket = Box::new(socket);
        Ok(Admitted { socket, is_proven })
    }
}

impl Terms {
    /// Goes through the proof that the caller's greeting names.
    async fn answer(
        self,
        mut socket: impl Socket + 'static,
        bindings: &[Vec<u8>],
    ) -> io::Result<Admitted> {
        let greeting: Greeting = hear(&mut socket).await?;
        let taken = self.taken.map(|other| (other.proof, !other.is_weaker));
        let offers = [(self.asked, true)].into_iter().chain(taken);
        let mut offers = offers.filter_map(|(proof, is_proven)| Some((proof?, is_proven)));
        let (proof, is_proven) = offers
            .find(|(proof, _)| *proof.greeting == greeting)
            .ok_or_else(|| io::Error::other("it offered no proof that it is a node"))?;
        proof.answer(&mut socket, bindings).await?;
        let socket = Box::new(socket);
        Ok(Admitted { socket, is_proven })
    }
}

fn is_loopback(address: &str) -> bool {
    let parsed = address.parse::<SocketAddr>();
    address.starts_with("localhost:") || parsed.is_ok_and(|it| it.ip().is_loopback())
}

/// What a caller without TLS may have bound its proof to: nothing, or on loopback, a name for this listener.
///
/// 1. Node 3 is stopped, and another user of the machine listens on its port.
/// 2. Node 1 calls that port. The user relays the proof to node 2, and would then have a proven connection to both.
/// 3. Node 1 has signed node 3's address, so node 2 refuses the proof.
fn plain_bindings(local: SocketAddr, advertised: &str) -> [Vec<u8>; 4] {
    let by_name = format!("localhost:{}", local.port());
    let by_number = SocketAddr::new(local.ip().to_canonical(), local.port()).to_string();
    [String::new(), advertised.into(), by_name, by_number].map(String::into_bytes)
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

fn handshake_failure(cause: io::Error) -> io::Error {
    let cause = match cause.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::Other => cause.to_string(),
        _ => "it hung up".into(),
    };
    let message = format!(
        "the handshake failed ({cause}); check that both nodes have the same cluster.secret.file or else auth.admin.password.file, the same tls.ca.file and tls.listeners, and that its certificate names that host"
    );
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}
