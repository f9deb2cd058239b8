//! A socket that has been let in, and counts against its listener's limit.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use millrace_broker::{Budget, Caller, LOGIN_TIMEOUT, Unread};
use millrace_grpc::DataFrames;
use millrace_kafka::Ends;
use millrace_metrics::METRICS;
use millrace_security::Socket;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::time::{Sleep, sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::transport::server::Connected;

use crate::slots::Slot;

pub struct Connection {
    /// Its buffer is for one byte that has been looked at. Every other read goes past it.
    socket: BufReader<Box<dyn Socket>>,
    pub ends: Ends,
    pub caller: Caller,
    login_deadline: Option<Pin<Box<Sleep>>>,
    /// Missing for a peer, which is never shed.
    shed: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    /// Missing unless it speaks HTTP/2.
    windows: Option<(DataFrames, Unread)>,
    slot: Slot,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>, ends: Ends, slot: Slot) -> Self {
        METRICS.connections.inc();
        Self {
            socket: BufReader::with_capacity(1, socket),
            caller: Caller::at(ends.remote.ip()),
            ends,
            login_deadline: None,
            shed: None,
            windows: None,
            slot,
        }
    }

    /// Has its reads fail after this time, unless it has logged in by then or is excused.
    pub fn expecting_login(mut self, within: Option<Duration>) -> Self {
        self.login_deadline = within.map(|it| Box::pin(sleep(it)));
        self
    }

    /// Counts what it holds against `budget`, and has it fail once the budget sheds it.
    pub fn within(mut self, budget: &Arc<Budget>) -> Self {
        self.caller.charge_to(budget, self.slot.taken_at);
        self.shed = Some(Box::pin(self.caller.shed.clone().cancelled_owned()));
        self
    }

    /// Like [`within`](Self::within), and counts what the client sends ahead in HTTP/2. Reads wait while the budget is spent.
    pub fn with_http2_within(self, budget: &Arc<Budget>) -> Self {
        let mut connection = self.within(budget);
        connection.windows = Some((
            DataFrames::default(),
            connection.caller.receive_budget.unread(),
        ));
        connection
    }

    /// Fails if the connection has been shed, and otherwise has the task woken when it is.
    fn check_shed(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        match self.shed.as_mut().map(|shed| shed.as_mut().poll(context)) {
            Some(Poll::Ready(())) => Err(io::ErrorKind::ConnectionAborted.into()),
            _ => Ok(()),
        }
    }

    fn count_sent(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let (Poll::Ready(Ok(bytes)), Some(_)) = (&written, &self.shed) {
            self.caller.send_budget.sent(*bytes);
        }
        written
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
        self.check_shed(context)?;
        let deadline = self
            .login_deadline
            .take_if(|it| it.as_mut().poll(context).is_ready());
        if deadline.is_some() && !self.caller.has_logged_in() {
            if !self.caller.is_excused() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.login_deadline = Some(Box::pin(sleep(LOGIN_TIMEOUT)));
        }
        if let Some((_, unread)) = &self.windows {
            ready!(unread.poll_budget(context));
        }
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.caller.pulse.note();
        }
        if let Some((frames, unread)) = &mut self.windows {
            unread.add(frames.count(&buffer.filled()[before..]));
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
        self.check_shed(context)?;
        let written = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.count_sent(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check_shed(context)?;
        let written = Pin::new(&mut self.socket).poll_write_vectored(context, parts);
        self.count_sent(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_shed(context)?;
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_shed(context)?;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::super::slots::Slots;
    use super::*;

    /// A connection that has a millisecond to log in.
    fn stranger(socket: DuplexStream) -> Connection {
        let local = ([127, 0, 0, 1], 1).into();
        let (ends, slot) = (
            Ends {
                local,
                remote: local,
            },
            Slots::new(1).take(local.ip()).unwrap(),
        );
        Connection::new(Box::new(socket), ends, slot)
            .expecting_login(Some(Duration::from_millis(1)))
    }

    #[tokio::test]
    async fn a_stranger_who_watches_the_health_outlasts_the_deadline() {
        let (socket, mut other_end) = tokio::io::duplex(1);
        let mut connection = stranger(socket);
        let _watch = connection.caller.excuse_login();
        connection.login_deadline.as_mut().unwrap().await;
        other_end.write_u8(7).await.unwrap();
        assert_eq!(connection.read_u8().await.unwrap(), 7);
        assert!(connection.login_deadline.is_some());
    }

    #[tokio::test]
    async fn a_silent_stranger_is_dropped_at_the_deadline() {
        let (socket, _other_end) = tokio::io::duplex(1);
        let mut connection = stranger(socket);
        assert_eq!(
            connection.read_u8().await.unwrap_err().kind(),
            io::ErrorKind::TimedOut
        );
    }
}
