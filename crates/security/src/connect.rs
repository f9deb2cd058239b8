//! Opens a TCP connection to a host that may have several addresses, some of them dead.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Each address has this long to itself before the next is tried beside it, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The look-up has only the resolver's own time limits, because it needs 5 s to pass over each silent name server.
pub async fn connect(address: &str) -> io::Result<TcpStream> {
    let addresses = (0..).zip(lookup_host(address).await?);
    let mut attempts = JoinSet::from_iter(addresses.map(|(rank, to)| attempt(rank, to)));
    let mut failure = io::ErrorKind::NotFound.into();
    while let Some(ended) = attempts.join_next().await {
        match ended? {
            Ok(socket) => return socket.set_nodelay(true).map(|()| socket),
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

async fn attempt(rank: u32, to: SocketAddr) -> io::Result<TcpStream> {
    if rank > 0 {
        sleep(HEAD_START * rank).await;
    }
    timeout(CONNECT_TIMEOUT, TcpStream::connect(to)).await?
}
