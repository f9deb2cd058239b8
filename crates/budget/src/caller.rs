//! What a node knows of the connection that a call came on.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_security::Tag;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::budget::{Budget, ReceiveBudget, SendBudget};

/// One connection.
#[derive(Clone)]
pub struct Caller {
    /// What has been read for the connection and not yet sent.
    pub send_budget: SendBudget,
    /// The connection's open calls and unfinished requests.
    pub receive_budget: ReceiveBudget,
    /// Cancelled when the connection must close, to free memory budget for other clients.
    pub shed: CancellationToken,
    /// When bytes last arrived.
    pub pulse: Pulse,
    /// Where the connection comes from.
    pub address: Option<IpAddr>,
    /// A keyed hash of the password that the connection last logged in with.
    pub proof: Arc<Mutex<Option<Tag>>>,
    /// Set by its first login with a password.
    pub has_logged_in: Arc<AtomicBool>,
    /// Each excuse from logging in is a receiver.
    excuses: tokio::sync::watch::Sender<()>,
}

impl Default for Caller {
    /// A connection that no budget bounds.
    fn default() -> Self {
        let (send_budget, receive_budget, shed) =
            Budget::new(usize::MAX, usize::MAX).open(tokio::time::Instant::now());
        Self {
            send_budget,
            receive_budget,
            shed,
            pulse: Pulse::default(),
            address: None,
            proof: Arc::default(),
            has_logged_in: Arc::default(),
            excuses: Default::default(),
        }
    }
}

impl Caller {
    /// Counts what the connection holds from now on against `budget`.
    pub fn charge_to(&mut self, budget: &Arc<Budget>, accepted_at: tokio::time::Instant) {
        (self.send_budget, self.receive_budget, self.shed) = budget.open(accepted_at);
    }

    /// Whether the connection has ever logged in with a password.
    pub fn has_logged_in(&self) -> bool {
        self.has_logged_in.load(Relaxed)
    }

    /// Lets the connection stay open without a login, until the result is dropped.
    pub fn excuse_login(&self) -> impl Send + use<> {
        self.excuses.subscribe()
    }

    /// Whether the connection may stay open without a login for now.
    pub fn is_excused(&self) -> bool {
        self.excuses.receiver_count() > 0
    }

    /// A new connection from `address`.
    pub fn at(address: IpAddr) -> Self {
        Self {
            address: Some(address.to_canonical()),
            ..Self::default()
        }
    }
}

impl Budget {
    /// Opens an account. The token is cancelled if its connection must close.
    pub(crate) fn open(
        self: &Arc<Self>,
        accepted_at: tokio::time::Instant,
    ) -> (SendBudget, ReceiveBudget, CancellationToken) {
        let account = self.open_account(accepted_at);
        let shed = account.shed.clone();
        (SendBudget(account.clone()), ReceiveBudget(account), shed)
    }
}

/// The time of the last sign of life. Clones share it.
#[derive(Clone)]
pub struct Pulse(Arc<Mutex<Instant>>);

impl Default for Pulse {
    fn default() -> Self {
        Self(Arc::new(Instant::now().into()))
    }
}

impl Pulse {
    /// Notes a sign of life.
    pub fn note(&self) {
        *self.0.lock() = Instant::now();
    }

    /// When the last sign of life came.
    pub fn last(&self) -> Instant {
        *self.0.lock()
    }

    /// The time since the last sign of life.
    pub fn silence(&self) -> Duration {
        self.last().elapsed()
    }
}
