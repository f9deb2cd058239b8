//! Each connection's account, and the shedding of connections.
//!
//! `send_budget` counts the responses that a connection has not taken, and `receive_budget` its unfinished requests.
//! `unread` counts the bytes sent ahead, and `feeds` its members' partitions. `admission` decides whose read is next.
//! `sending` and `window` hold one account's state for `send_budget` and `unread`.

mod admission;
mod feeds;
mod receive_budget;
mod send_budget;
mod sending;
mod unread;
mod window;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use millrace_metrics::METRICS;
use millrace_pacing::LogEvery;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::admission::Admission;
pub use self::admission::PROVEN_BYTES;
pub use self::feeds::Feeds;
pub use self::receive_budget::{Arriving, OpenCall, ReceiveBudget};
pub use self::send_budget::{ReadPermit, SendBudget, Unsent};
use self::sending::Sending;
pub use self::unread::{Behind, Unread};
use self::window::Window;

/// How often a node looks for stalled readers, and lets one more newcomer read while it is crowded.
const TICK: Duration = Duration::from_millis(100);
/// Closing a connection that holds less than this would gain nothing.
const NEGLIGIBLE_BYTES: usize = 16 << 10;
/// A writer that has added nothing to its request for this long is closed before any active writer.
const SILENT_WRITER: Duration = Duration::from_millis(250);
/// What is left of every reader's patience once responses that wait for no turn have overdrawn the budget by half.
const OVERDRAWN_PATIENCE: Duration = Duration::from_millis(500);
/// Roughly what a connection, a call and a member's partition take in buffers and tasks of their own.
const CONNECTION_BYTES: usize = 128 << 10;
const CALL_BYTES: usize = 16 << 10;
const FEED_BYTES: usize = 2 << 10;

/// One node's memory for its clients.
pub struct Budget {
    admission: Arc<Admission>,
    arriving: AtomicUsize,
    max_arriving: usize,
    unread: AtomicUsize,
    calls: AtomicUsize,
    feeds: AtomicUsize,
    accounts: Mutex<HashMap<u64, Weak<Account>>>,
    last_id: AtomicU64,
    warning: LogEvery,
}

/// One connection's part of the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    id: u64,
    accepted_at: Instant,
    sending: Mutex<Sending>,
    /// Notified whenever `sending` falls.
    freed: Notify,
    /// Held by the one read of the connection that is asking for a turn.
    asking: tokio::sync::Mutex<()>,
    arriving: AtomicUsize,
    last_arrival: Mutex<Instant>,
    window: Mutex<Window>,
    calls: AtomicUsize,
    feeds: AtomicUsize,
    pub shed: CancellationToken,
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.accounts.lock().remove(&self.id);
        let unread = self.window.get_mut().bytes;
        self.budget.unread.fetch_sub(unread, Relaxed);
    }
}

impl Budget {
    /// A budget for so many bytes of unsent responses, and so many of unfinished requests.
    pub fn new(max_unsent: usize, max_arriving: usize) -> Arc<Self> {
        Arc::new(Self {
            admission: Admission::new(max_unsent),
            arriving: 0.into(),
            max_arriving,
            unread: 0.into(),
            calls: 0.into(),
            feeds: 0.into(),
            accounts: Mutex::default(),
            last_id: 0.into(),
            warning: LogEvery::default(),
        })
    }

    pub(crate) fn open_account(self: &Arc<Self>, accepted_at: Instant) -> Arc<Account> {
        let account = Arc::new(Account {
            budget: self.clone(),
            id: self.last_id.fetch_add(1, Relaxed),
            accepted_at,
            sending: Sending::new().into(),
            freed: Notify::new(),
            asking: ().into(),
            arriving: 0.into(),
            last_arrival: Instant::now().into(),
            window: Window::new().into(),
            calls: 0.into(),
            feeds: 0.into(),
            shed: CancellationToken::new(),
        });
        let weak = Arc::downgrade(&account);
        self.accounts.lock().insert(account.id, weak);
        account
    }

    /// Sheds stalled clients and lets newcomers in, for ever. Each tick reports roughly how much memory clients take.
    pub async fn keep(&self, mut report: impl FnMut(usize)) -> Infallible {
        loop {
            sleep(TICK).await;
            if self.admission.is_contended() {
                let accounts = self.accounts();
                self.shed_readers(&accounts);
                let lingering = accounts.iter().map(|it| it.sending.lock().lingering());
                self.admission.promote(lingering.sum());
            }
            if self.unread.load(Relaxed) > 0 {
                self.review_unread(&self.accounts());
            }
            let arriving = self.arriving.load(Relaxed) + self.unread.load(Relaxed);
            let unsent = self.admission.unsent();
            METRICS.unsent_bytes.set(unsent as i64);
            METRICS.arriving_bytes.set(arriving as i64);
            let connections = self.accounts.lock().len() * CONNECTION_BYTES;
            let tasks =
                self.calls.load(Relaxed) * CALL_BYTES + self.feeds.load(Relaxed) * FEED_BYTES;
            report(unsent + arriving + connections + tasks);
        }
    }

    /// The accounts of the connections that have not been shed.
    fn accounts(&self) -> Vec<Arc<Account>> {
        let mut all = Vec::from_iter(self.accounts.lock().values().filter_map(Weak::upgrade));
        // The lock must be released first, because dropping an account takes the lock.
        all.retain(|account| !account.shed.is_cancelled());
        all
    }

    /// Closes stalled readers, the greediest first, until the node is no longer crowded.
    fn shed_readers(&self, accounts: &[Arc<Account>]) {
        let limit = self.admission.limit;
        let mut unsent = 0;
        let mut stalled = Vec::new();
        let is_overdrawn = self.admission.unsent() > limit + limit / 2;
        for account in accounts {
            let sending = account.sending.lock();
            unsent += sending.unsent;
            let patience = match is_overdrawn {
                true => OVERDRAWN_PATIENCE,
                false => sending.patience(),
            };
            if sending.unsent >= NEGLIGIBLE_BYTES && sending.pause() > patience {
                stalled.push((sending.unsent, account));
            }
        }
        let reason = "have stopped reading are being closed, because their responses fill half of fetch.buffer.bytes";
        self.shed_greediest(stalled, unsent, self.admission.crowded_from(), reason);
    }

    /// Closes some of the `stalled`, each of which holds a part of `held`, until less than `enough` is held.
    fn shed_greediest(
        &self,
        mut stalled: Vec<(usize, &Arc<Account>)>,
        mut held: usize,
        enough: usize,
        reason: &str,
    ) {
        stalled.sort_by_key(|&(bytes, _)| Reverse(bytes));
        for (bytes, account) in stalled {
            if held < enough {
                break;
            }
            held -= bytes;
            self.shed(account, reason);
        }
    }

    /// Closes writers until an eighth of the budget for requests is free: silent writers first, then the greediest.
    fn shed_writers(&self) {
        let mut writers = Vec::from_iter(self.accounts().into_iter().map(|account| {
            let bytes = account.arriving.load(Relaxed);
            let is_silent = account.last_arrival.lock().elapsed() > SILENT_WRITER;
            (is_silent && bytes >= NEGLIGIBLE_BYTES, bytes, account)
        }));
        let mut arriving: usize = writers.iter().map(|&(_, bytes, _)| bytes).sum();
        if arriving <= self.max_arriving {
            // The excess belongs to connections that are closing already.
            return;
        }
        writers.sort_by_key(|&(is_silent, bytes, _)| Reverse((is_silent, bytes)));
        for (_, bytes, account) in writers {
            if arriving <= self.max_arriving - self.max_arriving / 8 {
                break;
            }
            arriving -= bytes;
            self.shed(&account, "hold large unfinished requests are being closed, because those fill the memory budget for requests; send smaller requests, or raise max.request.bytes");
        }
    }

    fn shed(&self, account: &Account, reason: &str) {
        account.shed.cancel();
        METRICS.shed_connections.inc();
        if self.warning.is_due() {
            tracing::warn!("clients that {reason}");
        }
    }
}

#[cfg(test)]
mod tests;
