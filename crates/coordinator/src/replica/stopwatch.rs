//! Times an open transaction on one replica.

use std::time::{Duration, Instant};

use crate::wire::Transaction;

/// How long one transaction has been open, at the least. No wall clock is used.
///
/// Followers keep the time too, or leaders that kept changing would never end a transaction. A replica that restarts
/// goes on from the age that the leader last stored.
pub(super) struct Stopwatch {
    pub serial: u64,
    /// The transaction had this age at `at`.
    age: Duration,
    at: Instant,
}

impl Stopwatch {
    pub fn of(transaction: &Transaction) -> Self {
        Self {
            serial: transaction.serial,
            age: Duration::from_millis(transaction.age_ms.into()),
            at: Instant::now(),
        }
    }

    pub fn age_ms(&self) -> u32 {
        let age = self.age + self.at.elapsed();
        age.as_millis().try_into().unwrap_or(u32::MAX)
    }
}
