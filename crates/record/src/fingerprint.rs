//! Tells a repeat of a batch from another batch that claims the same sequence.

use crate::Record;

/// An odd number with well mixed bits, so that the order of the records counts.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A hash of a batch's keys, values and headers. Partitions store it, so it must never change.
///
/// The batch's own checksum will not do. It covers the timestamps and the codec, which a repeat may have anew.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    hash: u64,
    has_timestamps: bool,
}

impl Fingerprint {
    /// The fingerprint of no records. Set `has_timestamps` if the producer gives each record its own timestamp.
    pub fn new(has_timestamps: bool) -> Self {
        Self {
            hash: 1,
            has_timestamps,
        }
    }

    /// The hash of one record, whatever its timestamp.
    pub fn of(record: &Record) -> u64 {
        let mut encoded = Vec::with_capacity(record.body_bytes(0, 0) + 8);
        record.encode(0, 0, &mut encoded);
        let mut fingerprint = Self::new(false);
        fingerprint.add(0, &encoded);
        fingerprint.hash
    }

    /// The hash so far.
    pub fn hash(self) -> u64 {
        self.hash
    }

    /// `content` is a record's key, value and headers, as they are encoded.
    pub(crate) fn add(&mut self, timestamp: i64, content: &[u8]) {
        if self.has_timestamps {
            self.mix(timestamp as u64);
        }
        self.mix(crc_fast::crc32_iscsi(content).into());
    }

    fn mix(&mut self, word: u64) {
        self.hash = self.hash.wrapping_mul(MULTIPLIER).wrapping_add(word);
    }
}
