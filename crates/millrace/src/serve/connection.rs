//! A socket that has been let in, and counts against its listener's limit.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use millrace_broker::Caller;
use millrace_kafka::Ends;
use millrace_metrics::METRICS;
use millrace_security::Socket;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;
use tonic::transport::server::Connected;

pub struct Connection {
    /// Its buffer is for one byte that has been looked at. Every other read goes past it.
    socket: BufReader<Box<dyn Socket>>,
    pub ends: Ends,
    pub caller: Caller,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>, ends: Ends, _place: OwnedSemaphorePermit) -> Self {
        METRICS.connections.inc();
        Self {
            socket: BufReader::with_capacity(1, socket),
            caller: Caller::at(ends.remote.ip()),
            ends,
            _place,
        }
    }

    /// Waits for the first byte, and leaves it unread.
    pub async fn begins_with(&mut self, byte: u8) -> io::Result<bool> {
        Ok(self.socket.fill_buf().await? == [byte])
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        METRICS.connections.dec();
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
