//! Packs records into a batch.

use crate::batch::{MAGIC, TRANSACTIONAL_BIT, at, finalize, put, put_producer};
use crate::record::varint_bytes;
use crate::{BATCH_HEADER_BYTES, Batch, Compression, ProducerStamp, Record};

/// A batch that is being filled. Each record is copied once, when it is pushed.
#[derive(Debug)]
pub struct BatchBuilder {
    bytes: Vec<u8>,
    count: u32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl BatchBuilder {
    /// An empty batch that can grow to `capacity_bytes` without reallocating.
    pub fn with_capacity(capacity_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity_bytes.max(BATCH_HEADER_BYTES));
        bytes.resize(BATCH_HEADER_BYTES, 0);
        Self {
            bytes,
            count: 0,
            base_timestamp: 0,
            max_timestamp: i64::MIN,
        }
    }

    /// Adds a record.
    pub fn push(&mut self, record: &Record) {
        if self.count == 0 {
            self.base_timestamp = record.timestamp;
        }
        self.bytes.reserve(self.size_with(record) - self.size());
        record.encode(self.timestamp_delta(record), self.count, &mut self.bytes);
        self.max_timestamp = self.max_timestamp.max(record.timestamp);
        self.count += 1;
    }

    /// How many records it holds.
    pub fn record_count(&self) -> u32 {
        self.count
    }

    /// Its size in bytes before compression, header included.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// What [`size`](Self::size) would be after pushing `record`.
    pub fn size_with(&self, record: &Record) -> usize {
        let body = record.body_bytes(self.timestamp_delta(record), self.count);
        self.size() + varint_bytes(body as i64) + body
    }

    /// Finishes the batch, which needs at least one record. Records that compression does not shrink are left plain,
    /// so the batch is never larger than [`size`](Self::size).
    pub fn finish(self, compression: Compression, producer: Option<ProducerStamp>) -> Batch {
        self.finish_with(0, compression, producer)
    }

    /// Like [`finish`](Self::finish), for a batch that is part of its producer's transaction.
    pub fn finish_transactional(self, compression: Compression, producer: ProducerStamp) -> Batch {
        self.finish_with(TRANSACTIONAL_BIT, compression, Some(producer))
    }

    pub(crate) fn finish_with(
        self,
        flags: u16,
        mut compression: Compression,
        producer: Option<ProducerStamp>,
    ) -> Batch {
        let mut bytes = self.bytes;
        if compression != Compression::None {
            let mut packed = vec![0; BATCH_HEADER_BYTES];
            match compression.compress(&bytes[BATCH_HEADER_BYTES..], &mut packed) {
                Ok(()) if packed.len() < bytes.len() => bytes = packed,
                _ => compression = Compression::None,
            }
        }
        let header = &mut bytes[..BATCH_HEADER_BYTES];
        let first_time = self.base_timestamp;
        let max_time = self.max_timestamp;
        let attributes = flags | compression as u16;
        let last_delta = self.count.saturating_sub(1);
        put(header, at::LEADER_EPOCH, (-1i32).to_be_bytes());
        put(header, at::MAGIC, [MAGIC]);
        put(header, at::ATTRIBUTES, attributes.to_be_bytes());
        put(header, at::LAST_OFFSET_DELTA, last_delta.to_be_bytes());
        put(header, at::BASE_TIMESTAMP, first_time.to_be_bytes());
        put(header, at::MAX_TIMESTAMP, max_time.to_be_bytes());
        put(header, at::RECORD_COUNT, self.count.to_be_bytes());
        put_producer(header, producer);
        finalize(bytes)
    }

    fn timestamp_delta(&self, record: &Record) -> i64 {
        if self.count == 0 {
            0
        } else {
            record.timestamp.wrapping_sub(self.base_timestamp)
        }
    }
}
