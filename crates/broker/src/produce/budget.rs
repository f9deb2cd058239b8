//! Bounds the writes that a node holds. A producer waits for room. Past a second limit it is refused, or if it is a
//! Kafka client, its request is left unread.

use std::sync::Arc;

use millrace_error::{Error, ErrorKind};
use millrace_store::Store;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Writes that wait for room may add up to this many times the room itself.
const WAITING_FACTOR: usize = 4;
/// No write is let in while the journal has this much to sync.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

/// A write that is larger than the whole room counts as filling it.
pub struct WriteBudget {
    store: Arc<Store>,
    bytes: usize,
    in_flight: Arc<Semaphore>,
    /// As much again for partitions whose majority is behind, so that their writes keep no others waiting.
    aside: Arc<Semaphore>,
    waiting: Semaphore,
    /// The same for Kafka's clients, who wait for a place too.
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

    /// A place among the writes that wait, whether for metadata, a leader or room.
    pub fn queue(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Error> {
        self.waiting.try_acquire_many(self.share(bytes)).map_err(|_| {
            let message = "this node has too many writes waiting; send fewer at once, or raise append.buffer.bytes";
            Error::new(ErrorKind::Overloaded, message)
        })
    }

    /// Waits, in turn, until a write of `bytes` fits.
    pub async fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let budget = self.in_flight.clone().acquire_many_owned(self.share(bytes));
        let budget = budget.await.map_err(|_| Error::stopping())?;
        // A write is acknowledged without this node's disk if the others are faster, which frees its room too soon.
        self.store.disk().backlog_below(MAX_BACKLOG_BYTES).await;
        Ok(budget)
    }

    /// Room for a write that may take long. It does not wait.
    pub fn take_aside(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let budget = self.aside.clone().try_acquire_many_owned(self.share(bytes));
        budget.map_err(|_| too_many_behind())
    }

    /// The same, but it waits unless such writes would then keep others from their turns.
    pub async fn await_aside(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let place = self.waiting_aside.try_acquire_many(self.share(bytes));
        let _place = place.map_err(|_| too_many_behind())?;
        let budget = self.aside.clone().acquire_many_owned(self.share(bytes));
        budget.await.map_err(|_| Error::stopping())
    }

    /// Lets the writes in flight finish, and refuses all later ones.
    pub async fn close(&self) {
        let _all = self.in_flight.acquire_many(self.bytes as u32).await;
        self.in_flight.close();
    }

    fn share(&self, bytes: usize) -> u32 {
        bytes.min(self.bytes) as u32
    }

    /// Waits until a Kafka request with writes may be read. Keep the result until they have their places.
    pub async fn turn_to_write(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        // A length is only a claim so far, so no request counts for so much that a few could hold up all others.
        let share = bytes.min(self.bytes / WAITING_FACTOR);
        self.turns.acquire_many(share as u32).await.ok()
    }
}

fn too_many_behind() -> Error {
    let message = "most of its replicas are behind, and too many writes wait for them; see `millrace cluster status`";
    Error::new(ErrorKind::Overloaded, message)
}
