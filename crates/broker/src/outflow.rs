//! Bounds what a node has read for one connection and not yet sent, however many calls the connection carries.

use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit, watch};

/// No read starts while this much is unsent.
const MAX_UNSENT_BYTES: usize = 32 << 20;
/// Reads in progress, whose sizes are not known yet.
const MAX_READS: usize = 4;

/// One connection's account.
#[derive(Clone)]
pub struct Outflow {
    unsent: watch::Sender<usize>,
    reads: Arc<Semaphore>,
}

impl Default for Outflow {
    fn default() -> Self {
        Self {
            unsent: watch::Sender::new(0),
            reads: Arc::new(Semaphore::new(MAX_READS)),
        }
    }
}

impl Outflow {
    /// Waits until a read may start. Keep the turn until its result is [held](Self::hold).
    pub async fn turn(&self) -> SemaphorePermit<'_> {
        let turn = self.reads.acquire().await;
        let mut unsent = self.unsent.subscribe();
        drop(unsent.wait_for(|&bytes| bytes < MAX_UNSENT_BYTES).await);
        turn.expect("the semaphore is never closed")
    }

    /// Counts `bytes` as unsent until the result is dropped.
    pub fn hold(&self, bytes: usize) -> Unsent {
        self.unsent.send_modify(|unsent| *unsent += bytes);
        Unsent {
            account: self.unsent.clone(),
            bytes,
        }
    }
}

/// Bytes on their way to a client.
pub struct Unsent {
    account: watch::Sender<usize>,
    bytes: usize,
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.account.send_modify(|unsent| *unsent -= self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn reads_wait_for_one_another_and_for_the_client() {
        let outflow = Outflow::default();
        let turn = || outflow.turn().now_or_never();
        let turns: Vec<_> = std::iter::from_fn(turn).take(100).collect();
        assert_eq!(turns.len(), MAX_READS);
        let unsent = outflow.hold(MAX_UNSENT_BYTES);
        drop(turns);
        assert!(turn().is_none());
        drop(unsent);
        assert!(turn().is_some());
    }
}
