//! Slows guessing: the attempts at one user from one address take turns, and each failure lengthens the wait.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_error::{Error, ErrorKind};
use millrace_pacing::{Backoff, LogEvery};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

const DELAYS: Backoff = Backoff::millis(250, 4000);
/// How long an attempt waits for its turn.
const PATIENCE: Duration = Duration::from_secs(8);
/// Attempts from one address that are being checked, or whose failure has yet to be answered.
const ATTEMPTS_AT_ONCE: usize = 32;
/// Past about this many addresses or pairs, the entries with no waiting attempt are forgotten.
const MAX_REMEMBERED: usize = 50_000;

struct Strikes {
    /// Missing until an attempt has failed.
    delays: Option<Backoff>,
    until: Instant,
}

type Shared<T> = parking_lot::Mutex<HashMap<u64, Arc<T>>>;

#[derive(Default)]
pub struct LoginThrottle {
    /// By a hash of the address and the name, which may be a password typed in the wrong place.
    pairs: Shared<Mutex<Strikes>>,
    addresses: Shared<Semaphore>,
    hasher: RandomState,
    warning: LogEvery<1>,
}

impl LoginThrottle {
    /// Runs `check` in its turn. `None` from `check` counts as a failed login.
    pub async fn attempt<T>(
        &self,
        address: Option<IpAddr>,
        name: &str,
        check: impl Future<Output = Option<T>>,
    ) -> Result<Option<T>, Error> {
        // One host often has a whole /64.
        let network = address.map(|address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits() >> 64 << 64,
        });
        let unblemished = || {
            Mutex::new(Strikes {
                delays: None,
                until: Instant::now(),
            })
        };
        let hasher = &self.hasher;
        let strikes = shared(&self.pairs, hasher.hash_one((network, name)), unblemished);
        let all_turns = || Semaphore::new(ATTEMPTS_AT_ONCE);
        let turns = shared(&self.addresses, hasher.hash_one(network), all_turns);
        let turn = timeout(PATIENCE, async {
            (strikes.lock().await, turns.acquire_owned().await)
        });
        let message =
            "too many logins from this address have failed; correct the password, and wait";
        let overloaded = |_| Error::new(ErrorKind::Overloaded, message);
        let (mut strikes, turn) = turn.await.map_err(overloaded)?;
        if strikes.delays.is_some() {
            sleep_until(strikes.until).await;
        }
        // The failure is counted in advance, or a caller could hang up on any attempt that is not answered at once.
        strikes.until = Instant::now() + strikes.delays.get_or_insert(DELAYS).exact_pause();
        let until = strikes.until;
        let turn = Arc::new(turn);
        let kept = turn.clone();
        let keeping = tokio::spawn(async move {
            sleep_until(until).await;
            drop(kept);
        });
        let outcome = check.await;
        if outcome.is_some() {
            keeping.abort();
            strikes.delays = None;
        } else {
            if let Some(address) = address.filter(|_| self.warning.is_due()) {
                tracing::warn!("a login from {address} has failed");
            }
            sleep_until(strikes.until).await;
        }
        Ok(outcome)
    }
}

fn shared<T>(all: &Shared<T>, key: u64, new: impl FnOnce() -> T) -> Arc<T> {
    let mut all = all.lock();
    if all.len() >= MAX_REMEMBERED && all.len() == all.capacity() {
        all.retain(|_, it| Arc::strong_count(it) > 1);
    }
    all.entry(key).or_insert_with(|| new().into()).clone()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    /// How many milliseconds an attempt took, or `None` if it was turned away.
    async fn attempt(
        throttle: &LoginThrottle,
        address: &str,
        name: &str,
        is_right: bool,
    ) -> Option<u128> {
        let started = Instant::now();
        let outcome =
            throttle.attempt(address.parse().ok(), name, async { is_right.then_some(()) });
        assert_eq!(outcome.await.ok()?.is_some(), is_right);
        Some(started.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn failures_take_longer_and_longer_until_a_success() {
        let (throttle, mut times) = (LoginThrottle::default(), Vec::new());
        for is_right in [false, false, false, false, false, false, true, false] {
            times.extend(attempt(&throttle, "10.0.0.1", "ann", is_right).await);
        }
        assert_eq!(times, [250, 500, 1000, 2000, 4000, 4000, 0, 250]);
    }

    #[tokio::test(start_paused = true)]
    async fn trying_many_names_is_slowed_too() {
        let throttle = LoginThrottle::default();
        let names = Vec::from_iter((0..4 * ATTEMPTS_AT_ONCE).map(|it| it.to_string()));
        let guesses = names.iter();
        let times = join_all(guesses.map(|it| attempt(&throttle, "10.0.0.1", it, false))).await;
        assert_eq!(times.into_iter().max(), Some(Some(1000)));

        for name in &names[..ATTEMPTS_AT_ONCE] {
            let abandoned = attempt(&throttle, "10.0.0.2", name, false).now_or_never();
            assert_eq!(abandoned, None);
        }
        assert_eq!(attempt(&throttle, "10.0.0.2", "ann", true).await, Some(250));
    }

    #[tokio::test(start_paused = true)]
    async fn guessing_in_parallel_or_hanging_up_gains_nothing_and_holds_up_nobody_else() {
        let throttle = LoginThrottle::default();
        let guesses =
            join_all((0..100).map(|_| attempt(&throttle, "10.0.0.1", "ann", false))).await;
        assert_eq!(guesses.into_iter().flatten().count(), 6);

        let abandoned = attempt(&throttle, "2001:db8::1", "ann", false).now_or_never();
        assert_eq!(abandoned, None);
        let log_in = |address, name| attempt(&throttle, address, name, true);
        assert_eq!(log_in("2001:db8::1", "bob").await, Some(0));
        assert_eq!(log_in("10.0.0.2", "ann").await, Some(0));
        assert_eq!(log_in("2001:db8::2", "ann").await, Some(250));
    }
}
