//! One phase for all of a node's periodic work. Waking up is most of what an idle node costs, and this shares it.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Sleeps until the next whole multiple of `period`.
pub async fn next_tick(period: Duration) {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (origin, now) = (*ORIGIN, Instant::now());
    let past = (now - origin).as_nanos() % period.as_nanos().max(1);
    sleep_until(now + period - Duration::from_nanos(past as u64)).await;
}
