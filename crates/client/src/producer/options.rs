//! A producer's settings.

use std::time::Duration;

use millrace_record::Compression;

const LONGEST_LINGER: Duration = Duration::from_secs(3600);

/// Where records without a key go. A keyed record always goes where Kafka's Java client would put it (murmur2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partitioner {
    /// A batch's worth to one partition, then on to the next, passing over those that are leaderless or full.
    #[default]
    Sticky,
    /// One to each partition in turn, from 0, passing over those that have failed for want of a leader.
    RoundRobin,
}

/// How a producer batches. Start from `ProducerOptions::default()`.
#[derive(Clone, Debug)]
pub struct ProducerOptions {
    pub(super) partitioner: Partitioner,
    pub(super) compression: Compression,
    pub(super) batch_bytes: usize,
    pub(super) linger: Duration,
    pub(super) buffer_bytes: usize,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            partitioner: Partitioner::Sticky,
            compression: Compression::None,
            batch_bytes: 256 << 10,
            linger: Duration::ZERO,
            buffer_bytes: 32 << 20,
        }
    }
}

impl ProducerOptions {
    /// Where records without a key go. [`Partitioner::Sticky`] by default.
    pub fn partitioner(mut self, partitioner: Partitioner) -> Self {
        self.partitioner = partitioner;
        self
    }

    /// How batches are compressed. Not at all by default. A batch that would not shrink is sent plain.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = compression;
        self
    }

    /// The size at which a batch is full, before compression. 256 KiB by default, and never more than the topic's
    /// `max.message.bytes`. A larger record gets a batch of its own.
    pub fn batch_bytes(mut self, batch_bytes: usize) -> Self {
        self.batch_bytes = batch_bytes;
        self
    }

    /// How long a batch that is not full waits for more records. Zero by default, and an hour at most.
    ///
    /// Even at zero, a batch goes on filling while an earlier one of its partition is in flight.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.linger = linger.min(LONGEST_LINGER);
        self
    }

    /// The most bytes of unacknowledged records, past which `send` waits. 32 MiB by default.
    ///
    /// No partition takes more than is left free, so a stuck partition leaves space for the others. A record larger
    /// than the whole buffer is taken once the buffer is empty.
    pub fn buffer_bytes(mut self, buffer_bytes: usize) -> Self {
        self.buffer_bytes = buffer_bytes;
        self
    }
}
