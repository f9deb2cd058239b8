//! The options that shape a benchmark's load, and their limits.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use clap::value_parser;

/// Leaves space for the key within the topic's `max.message.bytes`.
const MAX_RECORD_SIZE: ByteSize = ByteSize::mb(8);
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

/// The load to apply.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Shape {
    /// How many partitions the topic has, up to 10000
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=10_000))]
    pub partitions: u32,
    /// The size of each record's random payload, up to 8MB
    #[arg(long, default_value = "1KiB", value_name = "SIZE", value_parser = record_size)]
    pub record_size: usize,
    /// How long to produce for, up to 7d
    #[arg(long, default_value = "10s", value_parser = duration)]
    pub duration: Duration,
    /// Send at this rate in all, and count latency from when each record was due [default: as fast as possible]
    #[arg(long, value_name = "RECORDS_PER_SECOND")]
    pub rate: Option<NonZeroU64>,
    /// How many producers, up to 64. Each writes to every partition
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub producers: u16,
    /// How many consumers, up to 64. They form one group
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub consumers: u16,
}

fn record_size(text: &str) -> Result<usize, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size <= MAX_RECORD_SIZE => Ok(size.as_u64() as usize),
        _ => Err("give a size of up to 8MB, such as 100 or 1KiB".into()),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if !duration.is_zero() && duration <= MAX_DURATION => Ok(duration),
        _ => Err("give a time above zero and up to 7d with its unit, such as 500ms or 10s".into()),
    }
}
