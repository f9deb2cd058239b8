//! How the streams to followers learn that a log has grown, or is to be purged.
//!
//! Two watch channels would do, and would be a tenth of an idle replica's memory.

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Copy, Default)]
pub struct Ends {
    /// The index after the last that was appended. In a leader that is the end of the log.
    pub appended: u64,
    /// The last index that the driver wants purged, and how often it has asked for a purge.
    pub purging: u64,
    pub purges: u64,
}

#[derive(Default)]
pub struct LogEnds {
    ends: Mutex<Ends>,
    changed: Notify,
}

impl LogEnds {
    pub fn get(&self) -> Ends {
        *self.ends.lock()
    }

    pub fn note_append(&self, end: u64) {
        self.ends.lock().appended = end;
        self.changed.notify_waiters();
    }

    pub fn note_purge(&self, through: u64) {
        let mut ends = self.ends.lock();
        (ends.purging, ends.purges) = (through, ends.purges + 1);
        self.changed.notify_waiters();
    }

    /// Resolves once the ends pass `test`.
    pub async fn until(&self, test: impl Fn(Ends) -> bool) -> Ends {
        loop {
            let changed = self.changed.notified();
            match self.get() {
                ends if test(ends) => return ends,
                _ => changed.await,
            }
        }
    }
}
