//! Accepts connections, but never so many that the journal could not open a file.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::anyhow;
use futures_util::{Stream, stream};
use millrace_broker::Caller;
use millrace_kafka::Ends;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::transport::server::Connected;

/// The pause after the system refuses a connection.
const PAUSE: Duration = Duration::from_millis(50);

/// Raises the limit on open files as far as the process may, and returns it.
pub fn open_file_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let raised = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
    raised
        .map_or(limit.current, |()| limit.maximum)
        .unwrap_or(u64::MAX)
}

/// A limit on connections, which the listeners that have clones of it share.
#[derive(Clone)]
pub struct Places(u64, Arc<Semaphore>);

impl Places {
    pub fn new(limit: u64) -> Self {
        Self(limit, Arc::new(Semaphore::new(limit as usize)))
    }
}

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    /// `flag` is the one that gave the address.
    pub async fn bind(address: &str, flag: &str) -> anyhow::Result<Self> {
        let socket = TcpListener::bind(address).await.map_err(|cause| {
            let advice = if cause.kind() == io::ErrorKind::AddrInUse {
                "stop the process that has the port, or "
            } else {
                ""
            };
            anyhow!("cannot listen on {address}: {cause}; {advice}choose another {flag}")
        })?;
        Ok(Self {
            address: socket.local_addr()?,
            socket,
        })
    }

    /// While all of `places` are taken, further connections are closed at once.
    pub fn connections(
        self,
        Places(limit, places): Places,
    ) -> impl Stream<Item = io::Result<Connection>> {
        stream::unfold((self, places), move |(listener, places)| async move {
            let mut warned = false;
            loop {
                let Ok((socket, _)) = listener.socket.accept().await else {
                    tokio::time::sleep(PAUSE).await;
                    continue;
                };
                if let Ok(place) = places.clone().try_acquire_owned() {
                    let connection = socket.set_nodelay(true).map(|()| Connection {
                        socket,
                        caller: Caller::default(),
                        _place: place,
                    });
                    return Some((connection, (listener, places)));
                }
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(
                        "{} has {limit} connections and refuses more; see max.connections and `ulimit -n`",
                        listener.address
                    );
                }
            }
        })
    }
}

/// A socket that counts against its listener's limit.
pub struct Connection {
    socket: TcpStream,
    caller: Caller,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    /// Waits for the first byte, and leaves it unread.
    pub async fn begins_with(&self, byte: u8) -> io::Result<bool> {
        let mut first = [!byte];
        self.socket.peek(&mut first).await?;
        Ok(first == [byte])
    }

    pub fn with_ends(self) -> io::Result<(Self, Ends)> {
        let (local, remote) = (self.socket.local_addr()?, self.socket.peer_addr()?);
        Ok((self, Ends { local, remote }))
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.caller.pulse.beat();
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
