//! Waiting for conditions, never for a length of time.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// How long anything may take. It is generous, because only a failing test waits that long.
pub const DEADLINE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls until `probe` succeeds. At the deadline it fails the test with what the probe last saw.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match within_deadline(what, probe()).await {
            Ok(found) => return found,
            Err(seen) => assert!(
                started.elapsed() < DEADLINE,
                "gave up waiting until {what}; last saw {seen}"
            ),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A probe's answer: `seen`, if it meets `condition`.
pub fn require<T: Debug>(seen: T, condition: impl FnOnce(&T) -> bool) -> Result<T, String> {
    if condition(&seen) {
        Ok(seen)
    } else {
        Err(format!("{seen:?}"))
    }
}

/// Fails the test if `future` hangs.
pub async fn within_deadline<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(DEADLINE, future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}
