//! A run's result, for a person or as JSON.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use serde::Serialize;

use super::check::Faults;

/// Latencies above an hour are counted as an hour.
const MAX_LATENCY_MICROS: u64 = 3_600_000_000;

#[derive(Debug, Serialize)]
pub struct Report {
    /// How many were acknowledged.
    pub records: u64,
    /// From the first send until every record was both acknowledged and consumed, and at least `--duration`.
    pub seconds: f64,
    pub records_per_second: f64,
    pub megabytes_per_second: f64,
    #[serde(flatten)]
    pub faults: Faults,
    pub ack_latency_ms: Percentiles,
    pub end_to_end_latency_ms: Percentiles,
    /// One for each node of a `--local` cluster, on systems that tell.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub node_peak_memory_bytes: Vec<u64>,
}

#[derive(Debug, Serialize)]
pub struct Percentiles {
    p50: f64,
    p99: f64,
    p999: f64,
}

/// Every record's latency, to three digits, in a fixed amount of memory. Times count from the start of the run.
pub struct Latencies(Mutex<Arrivals>);

struct Arrivals {
    latency_micros: Histogram<u64>,
    last: Duration,
}

impl Default for Latencies {
    fn default() -> Self {
        Self(Mutex::new(Arrivals {
            latency_micros: Histogram::new_with_max(MAX_LATENCY_MICROS, 3)
                .expect("the bounds are valid constants"),
            last: Duration::ZERO,
        }))
    }
}

impl Latencies {
    pub fn record(&self, due: Duration, arrived: Duration) {
        let mut arrivals = self.0.lock();
        arrivals
            .latency_micros
            .saturating_record(arrived.saturating_sub(due).as_micros() as u64);
        arrivals.last = arrivals.last.max(arrived);
    }

    pub fn count(&self) -> u64 {
        self.0.lock().latency_micros.len()
    }

    pub fn last_arrival(&self) -> Duration {
        self.0.lock().last
    }

    pub fn percentiles(&self) -> Percentiles {
        let arrivals = self.0.lock();
        let at = |quantile| arrivals.latency_micros.value_at_quantile(quantile) as f64 / 1e3;
        Percentiles {
            p50: at(0.5),
            p99: at(0.99),
            p999: at(0.999),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "records       {} in {:.2} s", self.records, self.seconds)?;
        writeln!(
            f,
            "rate          {:.1} MB/s, {:.0} records/s",
            self.megabytes_per_second, self.records_per_second
        )?;
        writeln!(f, "acknowledged  {}", self.ack_latency_ms)?;
        writeln!(f, "end to end    {}", self.end_to_end_latency_ms)?;
        if let Some(&peak) = self.node_peak_memory_bytes.iter().max() {
            writeln!(f, "node memory   {} at most", ByteSize(peak))?;
        }
        write!(f, "check         {}", self.faults)
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p99, p999 } = self;
        write!(f, "p50 {p50:.2} ms, p99 {p99:.2} ms, p99.9 {p999:.2} ms")
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            lost,
            duplicated,
            reordered,
            damaged,
        } = self;
        write!(
            f,
            "{lost} lost, {duplicated} duplicated, {reordered} reordered, {damaged} damaged"
        )
    }
}
