//! The bytes that lie unread in one connection's HTTP/2 windows, and whether more may come.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use tokio::time::Instant;

pub(super) const MAX_UNREAD_BYTES: usize = 128 << 20;
/// A connection that has less than this is always read.
pub(super) const ASSURED_BYTES: usize = 64 << 10;

pub(super) struct Window {
    pub bytes: usize,
    /// When bytes last came or were read.
    pub moved_at: Instant,
    /// How many calls may have something to read.
    pub behind: usize,
    /// How many writes wait for the node, and so keep their calls from reading on.
    pub excuses: usize,
    /// The task that waits to read the socket.
    pub paused: Option<Waker>,
}

impl Window {
    pub fn new() -> Self {
        Self {
            bytes: 0,
            moved_at: Instant::now(),
            behind: 0,
            excuses: 0,
            paused: None,
        }
    }

    pub fn may_grow(&self, node_unread: &AtomicUsize) -> bool {
        self.bytes < ASSURED_BYTES || node_unread.load(Relaxed) < MAX_UNREAD_BYTES
    }

    pub fn release(&mut self, bytes: usize, node_unread: &AtomicUsize) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        node_unread.fetch_sub(bytes, Relaxed);
        if self.may_grow(node_unread)
            && let Some(paused) = self.paused.take()
        {
            paused.wake();
        }
    }
}
