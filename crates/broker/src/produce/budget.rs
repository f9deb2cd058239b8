//! Backpressure on writes: a producer waits for memory budget. If too many writes wait already, a further write is
//! refused, and a Kafka client's request is left unread.

use std::sync::Arc;

use millrace_error::{Error, ErrorKind};
use millrace_store::Store;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Writes that wait for budget may add up to this many times the budget itself.
const WAITING_FACTOR: usize = 4;
/// No write is let in while the journal has this much to fsync.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// The memory budget for writes. A write that is larger than the whole budget counts as filling the budget.
pub struct WriteBudget {
    store: Arc<Store>,
    bytes: usize,
    in_flight: Arc<Semaphore>,
    /// As much again for partitions whose majority is behind, so that their writes keep no others waiting.
    aside: Arc<Semaphore>,
    waiting: Semaphore,
    /// Like `waiting`, for Kafka's clients, who wait for a place rather than be refused.
    turns: Semaphore,
    /// The part of `turns` that may wait for `aside`.
    waiting_aside: Semaphore,
}

impl WriteBudget {
    pub fn new(store: Arc<Store>, bytes: usize) -> Self {
        Self {
            store,
            bytes,
            in_flight: Arc::new(Semaphore::new(bytes)),
            aside: Arc::new(Semaphore::new(bytes)),
            waiting: Semaphore::new(bytes * WAITING_FACTOR),
            turns: Semaphore::new(bytes * WAITING_FACTOR),
            waiting_aside: Semaphore::new(bytes),
        }
    }

    /// A place among the writes that wait, whether for metadata, a leader or budget.
    pub fn queue(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Error> {
        self.waiting.try_acquire_many(self.permits(bytes)).map_err(|_| {
            let message = "this node has too many writes waiting; send fewer at once, or raise append.buffer.bytes";
            Error::new(ErrorKind::Overloaded, message)
        })
    }

    /// Waits, in turn, until a write of `bytes` fits.
    pub async fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let budget = self
            .in_flight
            .clone()
            .acquire_many_owned(self.permits(bytes));
        let budget = budget.await.map_err(|_| Error::stopping())?;
        // Faster replicas can acknowledge a write without this node's disk, which frees the write's budget too soon.
        self.store.disk().backlog_below(MAX_BACKLOG_BYTES).await;
        Ok(budget)
    }

    /// Budget for a write that may take long. Fails rather than waits.
    pub fn take_aside(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let budget = self
            .aside
            .clone()
            .try_acquire_many_owned(self.permits(bytes));
        budget.map_err(|_| too_many_behind())
    }

    /// Like `take_aside`, but waits, unless such waiting writes would keep other writes from their turns.
    pub async fn await_aside(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let place = self.waiting_aside.try_acquire_many(self.permits(bytes));
        let _place = place.map_err(|_| too_many_behind())?;
        let budget = self.aside.clone().acquire_many_owned(self.permits(bytes));
        budget.await.map_err(|_| Error::stopping())
    }

    /// Lets the writes in flight finish, and refuses all later ones.
    pub async fn close(&self) {
        let _all = self.in_flight.acquire_many(self.bytes as u32).await;
        self.in_flight.close();
    }

    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.bytes) as u32
    }

    /// Waits until a Kafka request with writes may be read. Keep the permit until the writes have their places.
    pub async fn turn_to_write(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        // A length is only a claim so far, so no request counts for so much that a few could hold up all others.
        let permits = bytes.min(self.bytes / WAITING_FACTOR);
        self.turns.acquire_many(permits as u32).await.ok()
    }
}

fn too_many_behind() -> Error {
    let message = "most of its replicas are behind, and too many writes wait for them; see `millrace cluster status`";
    Error::new(ErrorKind::Overloaded, message)
}
