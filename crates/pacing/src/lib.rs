//! When work happens: rate limits, backoff, and the timer that periodic work shares. This crate knows nothing of the work.

use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

/// Sleeps until the next whole multiple of `period`. Waking up is most of an idle node's cost, so all tasks wake together.
pub async fn next_tick(period: Duration) {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let origin = *ORIGIN;
    let now = Instant::now();
    let past = (now - origin).as_nanos() % period.as_nanos().max(1);
    sleep_until(now + period - Duration::from_nanos(past as u64)).await;
}

/// The time between passes over `count` things: at least `least`, and long enough to keep an idle node's work small.
pub fn scan_interval(least: Duration, count: usize) -> Duration {
    least.max(Duration::from_millis(count as u64))
}

/// A rate limit in bytes. Work is charged afterwards, so a large piece goes into debt, which a token bucket cannot.
pub struct Pacer {
    bytes_per_second: u64,
    paid_until: Mutex<Instant>,
}

impl Pacer {
    /// A limit that all who share the pacer keep together.
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second: bytes_per_second.max(1),
            paid_until: Instant::now().into(),
        }
    }

    /// Waits until work on `bytes`, which began at `started`, is within the limit.
    pub async fn pay(&self, started: Instant, bytes: u64) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        let paid_until = {
            let mut paid_until = self.paid_until.lock();
            *paid_until = started.max(*paid_until) + cost;
            *paid_until
        };
        sleep_until(paid_until).await;
    }
}

/// Exponential backoff: pauses that double up to a limit. To start over, take a new copy of the first value.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Pauses from `first` to `longest` milliseconds.
    pub const fn millis(first: u64, longest: u64) -> Self {
        Self {
            next: Duration::from_millis(first),
            longest: Duration::from_millis(longest),
        }
    }

    /// The next pause, without jitter.
    pub fn exact_pause(&mut self) -> Duration {
        let doubled = self.longest.min(2 * self.next);
        std::mem::replace(&mut self.next, doubled)
    }

    /// The next pause, with up to half as much again, so that callers who failed together do not retry together.
    pub fn pause(&mut self) -> Duration {
        self.exact_pause().mul_f32(1.0 + fastrand::f32() / 2.0)
    }

    /// Sleeps for the next [`pause`](Self::pause).
    pub async fn wait(&mut self) {
        sleep(self.pause()).await;
    }
}

/// Keeps a warning that clients can cause from filling the log. The default lets one through every ten seconds.
#[derive(Default)]
pub struct LogEvery<const SECONDS: u64 = 10>(Mutex<Option<Instant>>);

impl<const SECONDS: u64> LogEvery<SECONDS> {
    /// Whether to log now. After a yes the answer is no for `SECONDS`.
    pub fn is_due(&self) -> bool {
        let mut logged_at = self.0.lock();
        logged_at.take_if(|at| at.elapsed().as_secs() >= SECONDS);
        logged_at.is_none() && logged_at.replace(Instant::now()).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_share_a_pacer_and_are_credited_the_time_that_their_work_took() {
        let (pacer, started) = (Pacer::new(1000), Instant::now());
        sleep(Duration::from_secs(1)).await;
        tokio::join!(pacer.pay(started, 2000), pacer.pay(started, 3000));
        assert_eq!(started.elapsed().as_secs(), 5);
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_the_limit_and_a_warning_waits_for_its_interval() {
        let (mut backoff, warning) = (Backoff::millis(4000, 9000), <LogEvery>::default());
        for (seconds, is_due) in [(4, true), (8, false), (9, true), (9, false)] {
            assert_eq!(warning.is_due(), is_due);
            let pause = backoff.exact_pause();
            assert_eq!(pause.as_secs(), seconds);
            sleep(pause).await;
        }
    }
}
