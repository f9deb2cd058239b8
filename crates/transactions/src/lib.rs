//! Transactions, for every front. This crate knows neither the write path nor users. Start with [`Transactions`].
//!
//! A partition or group stores nothing for a transaction until the coordinator has enlisted it for a marker. `markers`
//! writes the markers, `orphans` ends what a coordinator has lost, `origin` keeps late requests out of later
//! transactions, and `admin` is for operators.

mod admin;
mod markers;
mod origin;
mod orphans;
mod producer;
mod steps;

use millrace_coordinator::wire;

pub use self::admin::{Holdup, Transaction, TransactionAdmin, TransactionPhase};
pub use self::markers::MarkerWriter;
pub use self::origin::Origin;
pub use self::orphans::OrphanSweeper;
pub use self::producer::{Committer, Opener, TIMEOUTS, TransactionProtocol, Transactions};

/// A transactional id, and the producer that holds or claims the id.
#[derive(Clone, Debug)]
pub struct Holder {
    /// The name that outlasts the producer's process.
    pub transactional_id: String,
    /// The producer's id.
    pub producer_id: i64,
    /// Its epoch.
    pub epoch: i16,
}

impl Holder {
    fn of(transactional_id: &str, producer: Option<wire::Producer>) -> Self {
        let wire::Producer { id, epoch } = producer.unwrap_or_default();
        Self {
            transactional_id: transactional_id.into(),
            producer_id: id,
            epoch: epoch as i16,
        }
    }

    fn producer(&self) -> Option<wire::Producer> {
        Some(wire::Producer {
            id: self.producer_id,
            epoch: self.epoch.into(),
        })
    }
}

/// An open transaction, as its coordinator has it.
struct Open {
    serial: u64,
    history: wire::History,
}
