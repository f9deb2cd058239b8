//! The state that the producers and consumers of a run have in common.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::FutureExt;
use millrace_client::Offset;
use tokio::sync::SetOnce;
use tokio_util::task::AbortOnDropHandle;

use super::check::Faults;
use super::payload::Payloads;
use super::report::{Latencies, Report};
use super::shape::Shape;

pub struct Run {
    pub shape: Shape,
    pub payloads: Payloads,
    pub started: Instant,
    /// How long a consumer waits for a record that is known to be stored.
    pub timeout: Duration,
    pub acknowledged: Latencies,
    pub consumed: Latencies,
    /// Set once every record is acknowledged, with an entry for each partition.
    pub totals: SetOnce<Vec<Total>>,
}

/// What a partition holds in the end.
pub struct Total {
    /// As the partition's leader reports it. Reading up to here finds any repeat, even of the last record.
    pub end_offset: Offset,
    /// How many records each producer had acknowledged.
    pub acknowledged: Vec<u64>,
}

impl Run {
    pub fn report(&self, faults: Faults) -> Report {
        let records = self.acknowledged.count();
        let finished = self.acknowledged.last_arrival();
        let finished = finished.max(self.consumed.last_arrival());
        let seconds = finished.max(self.shape.duration).as_secs_f64();
        let records_per_second = records as f64 / seconds;
        if let Some(rate) = self.shape.rate
            && records_per_second < 0.9 * rate.get() as f64
        {
            eprintln!(
                "warning: the run reached {records_per_second:.0} of {rate} records a second, so its latencies are mostly waiting; lower --rate"
            );
        }
        Report {
            records,
            seconds,
            records_per_second,
            megabytes_per_second: records_per_second * self.shape.record_size as f64 / 1e6,
            faults,
            ack_latency_ms: self.acknowledged.percentiles(),
            end_to_end_latency_ms: self.consumed.percentiles(),
            node_peak_memory_bytes: Vec::new(),
        }
    }
}

/// Runs `task` in parallel with its caller, for as long as the result is wanted.
pub fn spawn<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    AbortOnDropHandle::new(tokio::spawn(task)).map(|joined| joined?)
}
