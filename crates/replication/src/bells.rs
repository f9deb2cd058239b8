//! Tells replicas' drivers to look again: those of replicas in use at once, and the idle ones a few at a time.
//!
//! A node that comes or goes concerns every replica. If all their drivers were woken together, each request would wait
//! behind all of them in the runtime's queue.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::yield_now;

use crate::GroupId;

/// A replica that was written to or waited for this recently is likely to have writers waiting for it.
const IN_USE: Duration = Duration::from_secs(3);
/// How many idle replicas' drivers are woken before other tasks get their turn.
const RUNG_AT_ONCE: usize = 64;

/// The way to wake one replica's driver.
pub struct Bell {
    pub group: GroupId,
    rung: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_awake: bool,
    used_at: Option<Instant>,
    is_queued: bool,
}

impl State {
    fn is_in_use(&self) -> bool {
        self.used_at.is_some_and(|at| at.elapsed() < IN_USE)
    }
}

impl Bell {
    pub fn new(group: GroupId) -> Arc<Self> {
        Arc::new(Self {
            group,
            rung: Notify::new(),
            state: Mutex::default(),
        })
    }

    pub fn ring_now(&self) {
        self.rung.notify_one();
    }

    /// Resolves once the bell has been rung, since this last resolved.
    pub async fn until_rung(&self) {
        self.rung.notified().await;
    }

    /// Notes whether the replica has an instance.
    pub fn set_awake(&self, is_awake: bool) {
        self.state.lock().is_awake = is_awake;
    }

    /// Notes that the replica has been written to or waited for, and returns whether it was in use already.
    pub fn note_use(&self) -> bool {
        let mut state = self.state.lock();
        let was_in_use = state.is_in_use();
        state.used_at = Some(Instant::now());
        was_in_use
    }

    pub fn is_in_use(&self) -> bool {
        self.state.lock().is_in_use()
    }
}

/// The bells of idle replicas that are yet to be rung. Each waits here at most once.
#[derive(Default)]
pub struct Bells {
    queue: Mutex<Vec<Arc<Bell>>>,
    queued: Notify,
}

impl Bells {
    pub fn ring(&self, bell: &Arc<Bell>) {
        let mut state = bell.state.lock();
        if state.is_awake || state.is_in_use() {
            bell.ring_now();
        } else if !std::mem::replace(&mut state.is_queued, true) {
            self.queue.lock().push(bell.clone());
            self.queued.notify_one();
        }
    }

    pub async fn ring_queued(&self) -> Infallible {
        loop {
            self.queued.notified().await;
            let mut bells = std::mem::take(&mut *self.queue.lock());
            // Every node takes the Raft groups in this order, so their replicas keep their turns to campaign.
            bells.sort_unstable_by_key(|bell| bell.group);
            for some in bells.chunks(RUNG_AT_ONCE) {
                for bell in some {
                    bell.state.lock().is_queued = false;
                    bell.ring_now();
                }
                yield_now().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_replica_in_use_is_told_at_once_and_idle_ones_a_few_at_a_time() {
        let bells = Bells::default();
        let all = Vec::from_iter((0..=2 * RUNG_AT_ONCE as u64).map(|it| Bell::new(GroupId(it))));
        all.last().unwrap().note_use();
        let rung = || {
            all.iter()
                .filter(|it| it.until_rung().now_or_never().is_some())
                .count()
        };
        all.iter().chain(&all).for_each(|bell| bells.ring(bell));
        assert_eq!(rung(), 1);
        let mut ringing = Box::pin(bells.ring_queued());
        for expected in [RUNG_AT_ONCE, RUNG_AT_ONCE, 0] {
            (&mut ringing).now_or_never();
            assert_eq!(rung(), expected);
        }
    }
}
