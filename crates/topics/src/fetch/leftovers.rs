//! Keeps what readers have unpacked and not yet sent, so that they need not read it again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Leftovers that have waited this long may fill only a quarter of the budget. Younger leftovers stay, or busy readers
/// would only evict one another's.
const STALE_AFTER: Duration = Duration::from_millis(500);

/// All readers' leftovers.
pub struct Leftovers<T> {
    max_bytes: usize,
    shelf: Mutex<Shelf<T>>,
}

struct Shelf<T> {
    /// The oldest first.
    kept: BTreeMap<u64, Kept<T>>,
    bytes: usize,
    last_id: u64,
}

struct Kept<T> {
    value: T,
    bytes: usize,
    since: Instant,
}

impl<T> Shelf<T> {
    fn remove(&mut self, id: u64) -> Option<T> {
        let kept = self.kept.remove(&id)?;
        self.bytes -= kept.bytes;
        Some(kept.value)
    }
}

impl<T> Leftovers<T> {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        let shelf = Mutex::new(Shelf {
            kept: BTreeMap::new(),
            bytes: 0,
            last_id: 0,
        });
        Arc::new(Self { max_bytes, shelf })
    }

    /// Keeps `value` if the budget allows. A value that exceeds the budget by itself is kept only on an empty shelf.
    pub fn keep(self: &Arc<Self>, value: T, bytes: usize) -> Option<Leftover<T>> {
        let mut shelf = self.shelf.lock();
        while shelf.bytes + bytes > self.max_bytes / 4
            && let Some((&oldest, kept)) = shelf.kept.first_key_value()
            && kept.since.elapsed() >= STALE_AFTER
        {
            shelf.remove(oldest);
        }
        if shelf.bytes + bytes > self.max_bytes && !shelf.kept.is_empty() {
            return None;
        }
        shelf.bytes += bytes;
        shelf.last_id += 1;
        let id = shelf.last_id;
        let since = Instant::now();
        let kept = Kept {
            value,
            bytes,
            since,
        };
        shelf.kept.insert(id, kept);
        let all = self.clone();
        Some(Leftover { all, id })
    }
}

/// A handle to one reader's leftover, which may have been evicted.
pub struct Leftover<T> {
    all: Arc<Leftovers<T>>,
    id: u64,
}

impl<T> Leftover<T> {
    pub fn take(self) -> Option<T> {
        let taken = self.all.shelf.lock().remove(self.id);
        drop(self);
        taken
    }
}

impl<T> Drop for Leftover<T> {
    fn drop(&mut self) {
        self.all.shelf.lock().remove(self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_stale_leftover_gives_way() {
        let all = Leftovers::new(10);
        let stalled = all.keep("stalled", 6).unwrap();
        assert!(all.keep("live", 6).is_none());
        tokio::time::advance(STALE_AFTER).await;
        let live = all.keep("live", 6).unwrap();
        assert_eq!((stalled.take(), live.take()), (None, Some("live")));
        drop(all.keep("huge", 11).unwrap());
        assert_eq!(all.shelf.lock().bytes, 0);
    }
}
