//! Accepts connections, but never so many that the journal could not open a file.

use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::{Stream, StreamExt, stream};
use millrace_kafka::Ends;
use millrace_metrics::METRICS;
use millrace_pacing::LogEvery;
use millrace_replication::PREFACE;
use millrace_security::{Admitted, Gate, Purpose, Socket, Tls};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::BadSetting;
use crate::client_socket::ClientSocket;
use crate::connection::Connection;
use crate::slots::{Slot, Slots};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after the system refuses a connection.
const PAUSE: Duration = Duration::from_millis(50);

/// What a connection passes before it is served.
#[derive(Clone)]
pub enum Entrance {
    Plain,
    Tls(Arc<Tls>, Purpose),
    Gate(Gate),
}

impl Entrance {
    async fn pass(&self, socket: TcpStream) -> io::Result<Box<dyn Socket>> {
        socket.set_nodelay(true)?;
        match self {
            Self::Plain => Ok(Box::new(ClientSocket::new(socket)?)),
            Self::Tls(tls, purpose) => Ok(Box::new(
                tls.accept(*purpose, ClientSocket::new(socket)?).await?,
            )),
            Self::Gate(gate) => admit_peer(gate, socket)
                .await
                .inspect_err(|_| METRICS.refused_peers.inc()),
        }
    }
}

/// A caller without a full proof may open a link, whose hello only a member can get right. It may not make the calls that
/// tell of the cluster or join it.
async fn admit_peer(gate: &Gate, socket: TcpStream) -> io::Result<Box<dyn Socket>> {
    let Admitted { socket, is_proven } = gate.admit(socket).await?;
    if is_proven {
        return Ok(socket);
    }
    let mut socket = BufReader::new(socket);
    match socket.fill_buf().await?.first() == PREFACE.first() {
        true => Ok(Box::new(socket)),
        // This kind is not logged, because members that run the earlier release try those calls too.
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    entrance: Entrance,
}

impl Listener {
    /// `flag` is the one that gave the address. Beyond loopback, `may_expose` has its say first.
    pub async fn bind(
        address: &str,
        flag: &str,
        entrance: Entrance,
        may_expose: Result<(), BadSetting>,
    ) -> anyhow::Result<Self> {
        let failure = |cause: io::Error| {
            let advice = if cause.kind() == io::ErrorKind::AddrInUse {
                "stop the process that has the port, or "
            } else {
                ""
            };
            anyhow!("cannot listen on {address}: {cause}; {advice}choose another {flag}")
        };
        let resolved = Vec::from_iter(lookup_host(address).await.map_err(failure)?);
        if !resolved
            .iter()
            .all(|it| it.ip().to_canonical().is_loopback())
        {
            may_expose?;
        }
        let socket = TcpListener::bind(&resolved[..]).await.map_err(failure)?;
        Ok(Self {
            address: socket.local_addr()?,
            socket,
            entrance,
        })
    }

    /// Those that have passed the entrance, each in a task of its own. While all of `slots` are taken, further
    /// connections are closed at once.
    pub fn connections(self, slots: Slots) -> impl Stream<Item = io::Result<Connection>> {
        let entrance = self.entrance.clone();
        let address = self.address;
        let warning = <LogEvery>::default();
        let entering = self.sockets(slots).map(move |(socket, remote, slot)| {
            let entrance = entrance.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                let passing = async {
                    let ends = Ends {
                        local: socket.local_addr()?,
                        remote,
                    };
                    let socket = timeout(HANDSHAKE_TIMEOUT, entrance.pass(socket)).await??;
                    io::Result::Ok(Connection::new(socket, ends, slot))
                };
                passing.await.map_err(|cause| (remote, cause))
            }))
        });
        entering.buffer_unordered(usize::MAX).filter_map(move |entered| {
            // A probe of the port just hangs up.
            if let Ok(Err((remote, cause))) = &entered
                && matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other)
                && warning.is_due()
            {
                                tracing::warn!("the handshake of {remote} on {address} has failed: {cause}; check that it has the security that this listener needs");
            }
            ready(entered.ok().and_then(Result::ok).map(Ok))
        })
    }

    fn sockets(self, slots: Slots) -> impl Stream<Item = (TcpStream, SocketAddr, Slot)> {
        stream::unfold((self, slots), move |(listener, mut slots)| async move {
            let mut warned = false;
            loop {
                let Ok((socket, remote)) = listener.socket.accept().await else {
                    tokio::time::sleep(PAUSE).await;
                    continue;
                };
                match slots.take(remote.ip()) {
                    Ok(slot) => return Some(((socket, remote, slot), (listener, slots))),
                    Err(limit) if !std::mem::replace(&mut warned, true) => {
                        tracing::warn!("{} has {limit}", listener.address)
                    }
                    Err(_) => {}
                }
            }
        })
    }
}
