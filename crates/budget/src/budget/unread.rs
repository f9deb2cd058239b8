//! Counts the bytes that have come off a connection's socket and that no call has read. They lie in HTTP/2's windows.
//!
//! A window that has been granted cannot be taken back. So past the node's limit a connection's socket is left unread
//! until its calls have caught up, and TCP holds the client back. Only a connection whose calls read nothing, and do not
//! wait for the node, is closed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::window::{ASSURED_BYTES, MAX_UNREAD_BYTES};
use super::{Account, Budget};

/// Calls that have read nothing for this long have stalled, unless one of them waits for the node.
pub(super) const STALLED_AFTER: Duration = Duration::from_secs(5);

/// One connection's unread bytes.
#[derive(Clone)]
pub struct Unread(pub(super) Arc<Account>);

impl Unread {
    /// Ready if the socket may be read.
    pub fn poll_budget(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut window = self.0.window.lock();
        if window.may_grow(&self.0.budget.unread) {
            return Poll::Ready(());
        }
        window.paused = Some(context.waker().clone());
        Poll::Pending
    }

    /// Counts bytes that have arrived for a call.
    pub fn add(&self, bytes: usize) {
        if bytes > 0 {
            let mut window = self.0.window.lock();
            window.bytes += bytes;
            window.moved_at = Instant::now();
            self.0.budget.unread.fetch_add(bytes, Relaxed);
        }
    }

    /// Notes that a call has read bytes.
    pub fn take(&self, bytes: usize) {
        let mut window = self.0.window.lock();
        window.moved_at = Instant::now();
        window.release(bytes, &self.0.budget.unread);
    }

    /// Notes that a call may have something to read, until the result is dropped.
    pub fn behind(&self) -> Behind {
        self.0.window.lock().behind += 1;
        Behind(self.0.clone())
    }

    /// Waits for the node's own work on a request. The connection does not count as stalled meanwhile.
    pub async fn excusing<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.window.lock().excuses += 1;
        let _excuse = Excuse(&self.0);
        work.await
    }
}

struct Excuse<'a>(&'a Account);

impl Drop for Excuse<'_> {
    fn drop(&mut self) {
        self.0.window.lock().excuses -= 1;
    }
}

/// A call that may have something to read.
pub struct Behind(Arc<Account>);

impl Drop for Behind {
    fn drop(&mut self) {
        self.0.window.lock().behind -= 1;
    }
}

impl Budget {
    /// Resumes the connections that are within budget again. While any stays paused, closes stalled connections.
    pub(super) fn review_unread(&self, accounts: &[Arc<Account>]) {
        let mut unread = 0;
        let mut is_any_paused = false;
        let mut stalled = Vec::new();
        for account in accounts {
            let mut window = account.window.lock();
            if window.excuses > 0 {
                window.moved_at = Instant::now();
            }
            let still_for = window.moved_at.elapsed();
            // HTTP/2 drops the bytes of a call that has ended, and tells nobody.
            let is_empty = window.behind == 0;
            window.release(if is_empty { usize::MAX } else { 0 }, &self.unread);
            unread += window.bytes;
            is_any_paused |= window.paused.is_some();
            if window.bytes >= ASSURED_BYTES && still_for > STALLED_AFTER {
                stalled.push((window.bytes, account));
            }
        }
        if is_any_paused {
            let reason = "go on sending to calls that have stalled are being closed, because other clients need the memory; read each stream's responses";
            self.shed_greediest(stalled, unread, MAX_UNREAD_BYTES / 2, reason);
        }
    }
}
