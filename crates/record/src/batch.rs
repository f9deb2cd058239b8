//! A finished batch: its header, its checks and its stamps.

use bytes::Bytes;

use crate::BatchError::Malformed;
use crate::record::RawRecord;
use crate::{BatchError, Compression, Fingerprint, Offset, Records};

/// The size of a batch's header.
pub const BATCH_HEADER_BYTES: usize = 61;

/// How many of a batch's first bytes its own checksum leaves out: base offset, length, leader epoch, magic and checksum.
pub const BATCH_PREFIX_BYTES: usize = at::ATTRIBUTES;

/// No setting lets a batch be larger than this, as stored or decompressed.
pub const MAX_BATCH_BYTES: usize = 1 << 30;

/// Where each field of the header starts. All are big-endian.
pub(crate) mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CHECKSUM: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

pub(crate) const MAGIC: u8 = 2;
pub(crate) const CODEC_BITS: u16 = 0b111;
const APPEND_TIME_BIT: u16 = 0b1000;
pub(crate) const TRANSACTIONAL_BIT: u16 = 0b1_0000;
pub(crate) const CONTROL_BIT: u16 = 0b10_0000;

/// Who sent a batch and its place in their sequence, by which a partition recognises a repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStamp {
    /// The producer's id, never negative.
    pub id: i64,
    /// A higher epoch starts the sequence again.
    pub epoch: i16,
    /// The first record's sequence.
    pub sequence: i32,
}

/// The sequence `count` records after `sequence`. Sequences wrap at 2^31.
pub fn next_sequence(sequence: i32, count: u32) -> i32 {
    sequence.wrapping_add_unsigned(count) & i32::MAX
}

/// One batch in Kafka's v2 format. Cloning shares its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch(pub(crate) Bytes);

impl Batch {
    /// Checks only the shape of the header, for bytes that another checksum has vouched for.
    pub fn from_trusted(bytes: Bytes) -> Result<Self, BatchError> {
        let batch = Self(bytes);
        let fault = if batch.0.len() < BATCH_HEADER_BYTES {
            "it is shorter than the 61 bytes of a header"
        } else if batch.0[at::MAGIC] != MAGIC {
            "it is not in Kafka's v2 record batch format"
        } else if u32::from_be_bytes(batch.field(at::LENGTH)) as usize
            != batch.0.len() - at::LEADER_EPOCH
        {
            "its length field does not match its size"
        } else if usize::from(batch.attributes() & CODEC_BITS) >= Compression::ALL.len() {
            "its compression codec is unknown"
        } else if batch.last_offset_delta() >= i32::MAX as u32 {
            "its last offset delta is out of range"
        } else {
            return Ok(batch);
        };
        Err(Malformed(fault))
    }

    /// Checks the header and the checksum.
    pub fn parse(bytes: Bytes) -> Result<Self, BatchError> {
        let batch = Self::from_trusted(bytes)?;
        let stated = u32::from_be_bytes(batch.field(at::CHECKSUM));
        let found = checksum(&batch.0);
        if stated != found {
            return Err(BatchError::Checksum { stated, found });
        }
        Ok(batch)
    }

    /// Checks everything that a producer could get wrong, so that every reader can decode what is stored.
    ///
    /// A wrong maximum timestamp is corrected, as Kafka does, because searches by time rely on it.
    pub fn admit(self, max_decompressed_bytes: usize) -> Result<Self, BatchError> {
        self.admit_with(max_decompressed_bytes, usize::MAX, &mut None)
    }

    /// [`admit`](Self::admit), which also limits each record, and adds it to a fingerprint.
    pub fn admit_with(
        self,
        max_decompressed_bytes: usize,
        max_record_bytes: usize,
        fingerprint: &mut Option<Fingerprint>,
    ) -> Result<Self, BatchError> {
        if self.attributes() & !(CODEC_BITS | TRANSACTIONAL_BIT) != 0 {
            return Err(Malformed(
                "its attributes may name a codec and a transaction, and nothing else",
            ));
        }
        let producer = self.producer();
        if producer.is_some_and(|stamp| stamp.epoch < 0 || stamp.sequence < 0) {
            return Err(Malformed("it has a producer id but no epoch or sequence"));
        }
        let records = self.records(max_decompressed_bytes)?;
        let mut input = &records.rest[..];
        let mut count = 0;
        let mut max_timestamp = i64::MIN;
        while !input.is_empty() {
            let record = RawRecord::take(&mut input, |_, _| {})?;
            if record.content.len() > max_record_bytes {
                return Err(BatchError::RecordTooLarge {
                    bytes: record.content.len(),
                    limit: max_record_bytes,
                });
            }
            if record.offset_delta != count {
                return Err(Malformed("its offset deltas do not count up from 0"));
            }
            let timestamp = records.base_timestamp.wrapping_add(record.timestamp_delta);
            if let Some(fingerprint) = fingerprint {
                fingerprint.add(timestamp, record.content);
            }
            max_timestamp = max_timestamp.max(timestamp);
            count += 1;
        }
        if count != i64::from(self.record_count())
            || count != i64::from(self.last_offset_delta()) + 1
        {
            return Err(Malformed(
                "it holds no records, or not as many as its header says",
            ));
        }
        if max_timestamp == self.max_timestamp() {
            return Ok(self);
        }
        let mut bytes = self.0.to_vec();
        put(&mut bytes, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        Ok(finalize(bytes))
    }

    /// A copy with the two fields that the checksum leaves out filled in.
    pub fn stamped(&self, base_offset: Offset, leader_epoch: i32) -> Self {
        let mut bytes = self.0.to_vec();
        put(&mut bytes, at::BASE_OFFSET, base_offset.to_be_bytes());
        put(&mut bytes, at::LEADER_EPOCH, leader_epoch.to_be_bytes());
        Self(bytes.into())
    }

    /// The same records under another producer stamp. It copies them only if they are shared.
    pub fn with_producer(self, producer: Option<ProducerStamp>) -> Self {
        let mut bytes = Vec::from(self.0);
        put_producer(&mut bytes, producer);
        finalize(bytes)
    }

    /// A copy whose records all count as written at `time_ms`. Only the header changes.
    pub fn appended_at(&self, time_ms: i64) -> Self {
        let mut bytes = self.0.to_vec();
        let attributes = self.attributes() | APPEND_TIME_BIT;
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        put(&mut bytes, at::MAX_TIMESTAMP, time_ms.to_be_bytes());
        finalize(bytes)
    }

    /// The time that [`appended_at`](Self::appended_at) gave the batch, if any.
    pub fn append_time(&self) -> Option<i64> {
        (self.attributes() & APPEND_TIME_BIT != 0).then(|| self.max_timestamp())
    }

    /// Decompresses the records, unless they are over the limit.
    pub fn records(&self, max_decompressed_bytes: usize) -> Result<Records, BatchError> {
        let packed = self.0.slice(BATCH_HEADER_BYTES..);
        let codec = self.compression();
        Ok(Records {
            rest: codec.decompress(packed, max_decompressed_bytes)?,
            base_offset: self.base_offset(),
            base_timestamp: i64::from_be_bytes(self.field(at::BASE_TIMESTAMP)),
            append_time: self.append_time(),
        })
    }

    /// The first record's offset, once stamped.
    pub fn base_offset(&self) -> Offset {
        u64::from_be_bytes(self.field(at::BASE_OFFSET))
    }

    /// The offset after the last record's, once stamped.
    pub fn end_offset(&self) -> Offset {
        self.base_offset()
            .saturating_add(u64::from(self.last_offset_delta()) + 1)
    }

    /// How far the last record's offset is from the first's.
    pub fn last_offset_delta(&self) -> u32 {
        u32::from_be_bytes(self.field(at::LAST_OFFSET_DELTA))
    }

    /// The Raft term in which the batch was appended, once stamped.
    pub fn leader_epoch(&self) -> i32 {
        i32::from_be_bytes(self.field(at::LEADER_EPOCH))
    }

    /// How many records it holds.
    pub fn record_count(&self) -> u32 {
        u32::from_be_bytes(self.field(at::RECORD_COUNT))
    }

    /// The latest of its records' timestamps.
    pub fn max_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.field(at::MAX_TIMESTAMP))
    }

    /// Its codec.
    pub fn compression(&self) -> Compression {
        Compression::ALL[usize::from(self.attributes() & CODEC_BITS)]
    }

    /// The producer's stamp, if the producer is idempotent.
    pub fn producer(&self) -> Option<ProducerStamp> {
        let stamp = ProducerStamp {
            id: i64::from_be_bytes(self.field(at::PRODUCER_ID)),
            epoch: i16::from_be_bytes(self.field(at::PRODUCER_EPOCH)),
            sequence: i32::from_be_bytes(self.field(at::BASE_SEQUENCE)),
        };
        (stamp.id >= 0).then_some(stamp)
    }

    /// The encoded batch.
    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// The encoded batch.
    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    pub(crate) fn attributes(&self) -> u16 {
        u16::from_be_bytes(self.field(at::ATTRIBUTES))
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..]
            .first_chunk()
            .expect("a batch is at least as long as its header")
    }
}

pub(crate) fn put<const N: usize>(batch: &mut [u8], at: usize, field: [u8; N]) {
    batch[at..at + N].copy_from_slice(&field);
}

pub(crate) fn put_producer(batch: &mut [u8], producer: Option<ProducerStamp>) {
    let stamp = producer.unwrap_or(ProducerStamp {
        id: -1,
        epoch: -1,
        sequence: -1,
    });
    put(batch, at::PRODUCER_ID, stamp.id.to_be_bytes());
    put(batch, at::PRODUCER_EPOCH, stamp.epoch.to_be_bytes());
    put(batch, at::BASE_SEQUENCE, stamp.sequence.to_be_bytes());
}

/// Fills in the length and the checksum, which depend on all the other bytes.
pub(crate) fn finalize(mut batch: Vec<u8>) -> Batch {
    let length = (batch.len() - at::LEADER_EPOCH) as u32;
    put(&mut batch, at::LENGTH, length.to_be_bytes());
    let checksum = checksum(&batch);
    put(&mut batch, at::CHECKSUM, checksum.to_be_bytes());
    Batch(batch.into())
}

fn checksum(batch: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(&batch[at::ATTRIBUTES..])
}

#[cfg(test)]
mod tests;
