//! A piece of news that holds only while it keeps coming.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Nodes repeat their calls several times in this span.
const LIFE: Duration = Duration::from_secs(5);

pub struct Recent<T>(Mutex<Option<(Instant, T)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Recent<T> {
    pub fn set(&self, news: T) {
        *self.0.lock() = Some((Instant::now(), news));
    }

    pub fn get(&self) -> Option<T> {
        let (heard_at, news) = self.0.lock().clone()?;
        (heard_at.elapsed() < LIFE).then_some(news)
    }
}
