//! Bounds the writes that a node holds. A producer waits for room, and only past a second limit is it refused.

use std::sync::Arc;

use millrace_store::Store;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, ErrorKind};

/// Writes that wait for room may add up to this many times the room itself.
const WAITING_FACTOR: usize = 4;
/// No write is let in while the journal has this much to sync.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

pub struct Room {
    store: Arc<Store>,
    bytes: usize,
    in_flight: Arc<Semaphore>,
    waiting: Semaphore,
}

impl Room {
    pub fn new(store: Arc<Store>, bytes: usize) -> Self {
        Self {
            store,
            bytes,
            in_flight: Arc::new(Semaphore::new(bytes)),
            waiting: Semaphore::new(bytes * WAITING_FACTOR),
        }
    }

    /// Waits, in turn, until a write of `bytes` fits. One that is larger than the whole room gets all of it.
    pub async fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let share = bytes.min(self.bytes) as u32;
        let _waiting = self.waiting.try_acquire_many(share).map_err(|_| {
            Error::new(ErrorKind::Overloaded, "this node has too many writes waiting; send fewer at once, or raise append.buffer.bytes")
        })?;
        let room = self
            .in_flight
            .clone()
            .acquire_many_owned(share)
            .await
            .map_err(|_| Error::stopping())?;
        // A write is acknowledged without this node's disk if the others are faster, which frees its room too soon.
        self.store.backlog_below(MAX_BACKLOG_BYTES).await;
        Ok(room)
    }

    /// Lets the writes in flight finish, and refuses all later ones.
    pub async fn close(&self) {
        let _all = self.in_flight.acquire_many(self.bytes as u32).await;
        self.in_flight.close();
    }
}
