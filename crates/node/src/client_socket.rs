//! A client's socket, for which the kernel queues little until the client has shown that it reads.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use millrace_broker::PROVEN_BYTES;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// What the kernel queues beyond a new client's window. With the default of megabytes, stalled readers would fill the
/// kernel's memory, and a slow reader would show no progress for minutes.
const FIRST_QUEUE_BYTES: u32 = 128 << 10;
/// Stands for the system's default. With a short queue, a fast reader of a busy node would fall behind the writers.
const DEFAULT_QUEUE: u32 = 0;

pub struct ClientSocket {
    socket: TcpStream,
    written_bytes: u64,
}

impl ClientSocket {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        limit_queue(&socket, FIRST_QUEUE_BYTES)?;
        Ok(Self {
            socket,
            written_bytes: 0,
        })
    }
}

fn limit_queue(socket: &TcpStream, bytes: u32) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_notsent_lowat(bytes)?;
    Ok(())
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let bytes =
            std::task::ready!(Pin::new(&mut self.socket).poll_write_vectored(context, slices))?;
        let was_proven = self.written_bytes >= PROVEN_BYTES;
        self.written_bytes += bytes as u64;
        if !was_proven && self.written_bytes >= PROVEN_BYTES {
            limit_queue(&self.socket, DEFAULT_QUEUE)?;
        }
        Poll::Ready(Ok(bytes))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
