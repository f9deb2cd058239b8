//! Counts one connection's open calls, and the bytes of its unfinished requests.
//!
//! A request that has half arrived cannot be told to wait, because all could then wait for one another. So past the
//! limit some connections are closed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use millrace_error::{Error, ErrorKind};
use tokio::time::Instant;

use super::Account;
use super::feeds::Feeds;
use super::unread::Unread;

/// Open calls on a node, past which a connection gets only a few.
pub(super) const MAX_CALLS: usize = 32_768;
pub(super) const ASSURED_CALLS: usize = 8;

/// One connection's requests.
#[derive(Clone)]
pub struct ReceiveBudget(pub(crate) Arc<Account>);

impl ReceiveBudget {
    /// Counts `bytes` of a request, and those that are added, until the result is dropped.
    pub fn hold(&self, bytes: usize) -> Arriving {
        let account = self.0.clone();
        let mut arriving = Arriving { account, bytes: 0 };
        arriving.add(bytes);
        arriving
    }

    /// Whether the node has so few unfinished requests that a call may read more before it has finished one.
    pub fn allows_reading_ahead(&self) -> bool {
        let budget = &self.0.budget;
        budget.arriving.load(Relaxed) < budget.max_arriving / 4
    }

    /// What the connection has sent ahead of its calls' reading.
    pub fn unread(&self) -> Unread {
        Unread(self.0.clone())
    }

    /// Counts a member's partitions, of which it has none yet, until the result is dropped.
    pub fn feeds(&self) -> Feeds {
        let account = self.0.clone();
        Feeds { account, count: 0 }
    }

    /// Counts a call until the result is dropped.
    pub fn open_call(&self) -> Result<OpenCall, Error> {
        let own = self.0.calls.fetch_add(1, Relaxed);
        let all = self.0.budget.calls.fetch_add(1, Relaxed);
        let call = OpenCall(self.0.clone());
        if all >= MAX_CALLS && own >= ASSURED_CALLS {
            let message = format!(
                "this node has {MAX_CALLS} open calls; end some of this connection's {own}, or use another node"
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        Ok(call)
    }
}

/// The bytes of a request that the node has not finished with.
pub struct Arriving {
    account: Arc<Account>,
    bytes: usize,
}

impl Arriving {
    /// Counts more bytes. Going over the node's limit may close this connection or another.
    pub fn add(&mut self, bytes: usize) {
        let account = &self.account;
        let budget = &self.account.budget;
        self.bytes += bytes;
        account.arriving.fetch_add(bytes, Relaxed);
        *account.last_arrival.lock() = Instant::now();
        if budget.arriving.fetch_add(bytes, Relaxed) + bytes > budget.max_arriving {
            budget.shed_writers();
        }
    }

    /// What is counted.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Counts nothing any more.
    pub fn clear(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        self.account.arriving.fetch_sub(bytes, Relaxed);
        self.account.budget.arriving.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Arriving {
    fn drop(&mut self) {
        self.clear();
    }
}

/// A call in progress.
pub struct OpenCall(Arc<Account>);

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
        self.0.budget.calls.fetch_sub(1, Relaxed);
    }
}
