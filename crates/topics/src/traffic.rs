//! Counts what this node's clients write and read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millrace_metrics::METRICS;

/// Records written, bytes written and bytes read, since the counts were last taken.
#[derive(Default)]
pub struct Traffic([AtomicU64; 3]);

impl Traffic {
    /// Takes the counts, and starts them again at 0.
    pub fn take(&self) -> [u64; 3] {
        self.0.each_ref().map(|count| count.swap(0, Relaxed))
    }

    /// Counts a batch that has been stored.
    pub fn count_write(&self, topic: &str, records: u64, bytes: u64) {
        self.0[0].fetch_add(records, Relaxed);
        self.0[1].fetch_add(bytes, Relaxed);
        METRICS.topics.count(topic, |it| {
            it.produced_records.inc_by(records);
            it.produced_bytes.inc_by(bytes);
        });
    }

    pub(crate) fn count_read(&self, topic: &str, bytes: u64, took: Duration) {
        self.0[2].fetch_add(bytes, Relaxed);
        let topics = &METRICS.topics;
        topics.count(topic, |it| it.fetched_bytes.inc_by(bytes));
        METRICS.read_seconds.observe(took.as_secs_f64());
    }
}
