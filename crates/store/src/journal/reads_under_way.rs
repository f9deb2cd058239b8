//! Times the reads that are at the disk, to notice a disk that hangs.

use std::time::Instant;

use parking_lot::Mutex;

/// When each read that is at the disk began. A replica applies what it reads back, so a read that hangs stops it.
#[derive(Default)]
pub struct ReadsUnderWay(Mutex<Vec<Instant>>);

impl ReadsUnderWay {
    pub fn oldest(&self) -> Option<Instant> {
        self.0.lock().iter().copied().min()
    }

    pub fn time<T>(&self, read: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.0.lock().push(began);
        let result = read();
        let mut all = self.0.lock();
        let own = all.iter().position(|&it| it == began);
        own.map(|own| all.swap_remove(own));
        result
    }
}
