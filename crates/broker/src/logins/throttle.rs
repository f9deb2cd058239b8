//! Slows guessing: the attempts at one user from one address take turns, and each failure lengthens the wait.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{Error, ErrorKind};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(4);
/// How long an attempt waits for its turn.
const PATIENCE: Duration = Duration::from_secs(8);
/// Past this many, the pairs that nobody is waiting at are forgotten.
const MAX_PAIRS: usize = 50_000;

struct Strikes {
    delay: Duration,
    until: Instant,
}

#[derive(Default)]
pub struct Throttle {
    /// By a hash of the address and the name, which may be a password typed in the wrong place.
    pairs: parking_lot::Mutex<HashMap<u64, Arc<Mutex<Strikes>>>>,
    hasher: RandomState,
}

impl Throttle {
    /// Runs `check` in its turn. It has failed if it gives `None`.
    pub async fn attempt<T>(
        &self,
        address: Option<IpAddr>,
        name: &str,
        check: impl Future<Output = Option<T>>,
    ) -> Result<Option<T>, Error> {
        let message = "too many logins as this user have failed from this address; correct the password, and wait";
        let strikes = self.strikes(address, name);
        let mut strikes = timeout(PATIENCE, strikes.lock())
            .await
            .map_err(|_| Error::new(ErrorKind::Overloaded, message))?;
        if !strikes.delay.is_zero() {
            sleep_until(strikes.until).await;
        }
        // Counted first, or a caller could hang up on whatever was not answered at once.
        let is_first = strikes.delay.is_zero();
        strikes.delay = (strikes.delay * 2).clamp(FIRST_DELAY, LONGEST_DELAY);
        strikes.until = Instant::now() + strikes.delay;
        let outcome = check.await;
        match (&outcome, address) {
            (Some(_), _) => strikes.delay = Duration::ZERO,
            (None, Some(address)) if is_first => {
                tracing::warn!("a login from {address} has failed")
            }
            (None, _) => {}
        }
        if outcome.is_none() {
            sleep_until(strikes.until).await;
        }
        Ok(outcome)
    }

    fn strikes(&self, address: Option<IpAddr>, name: &str) -> Arc<Mutex<Strikes>> {
        // One host often has a whole /64.
        let network = address.map(|address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits() >> 64 << 64,
        });
        let mut pairs = self.pairs.lock();
        if pairs.len() >= MAX_PAIRS && pairs.len() == pairs.capacity() {
            pairs.retain(|_, strikes| Arc::strong_count(strikes) > 1);
        }
        let unblemished = || {
            Arc::new(
                Strikes {
                    delay: Duration::ZERO,
                    until: Instant::now(),
                }
                .into(),
            )
        };
        pairs
            .entry(self.hasher.hash_one((network, name)))
            .or_insert_with(unblemished)
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    /// How many milliseconds an attempt took, or `None` if it was turned away.
    async fn attempt(
        throttle: &Throttle,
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
        let (throttle, mut times) = (Throttle::default(), Vec::new());
        for is_right in [false, false, false, false, false, false, true, false] {
            times.extend(attempt(&throttle, "10.0.0.1", "ann", is_right).await);
        }
        assert_eq!(times, [250, 500, 1000, 2000, 4000, 4000, 0, 250]);
    }

    #[tokio::test(start_paused = true)]
    async fn guessing_in_parallel_or_hanging_up_gains_nothing_and_holds_up_nobody_else() {
        let throttle = Throttle::default();
        let guesses =
            join_all((0..100).map(|_| attempt(&throttle, "10.0.0.1", "ann", false))).await;
        assert_eq!(guesses.into_iter().flatten().count(), 6);

        assert_eq!(
            attempt(&throttle, "2001:db8::1", "ann", false).now_or_never(),
            None
        );
        assert_eq!(
            attempt(&throttle, "2001:db8::1", "bob", true).await,
            Some(0)
        );
        assert_eq!(attempt(&throttle, "10.0.0.2", "ann", true).await, Some(0));
        assert_eq!(
            attempt(&throttle, "2001:db8::2", "ann", true).await,
            Some(250)
        );
    }
}
