//! The records that a run sends. The key says which record it is, and from that follows what its value must be.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use millrace_client::Record;

/// How many places in the pool a value can start at. The pool is small so that it stays in the processor's cache.
const POOL_STARTS: usize = 1 << 20;
const KEY_BYTES: usize = 22;
/// About what a record takes in a batch besides its value, erring on the high side.
pub const OVERHEAD_BYTES: usize = KEY_BYTES + 14;
/// Keys are cut from blocks of this size, to spare an allocation for each.
const KEY_BLOCK_BYTES: usize = 64 << 10;

/// Which record this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub producer: u16,
    pub partition: u32,
    /// Counts this producer's records in this partition, from 0.
    pub number: u64,
    /// When it was due to be sent, since the start of the run.
    pub due: Duration,
}

/// Makes records and recognizes them. Clones share one pool of random bytes.
#[derive(Clone)]
pub struct Payloads {
    pool: Bytes,
    value_bytes: usize,
    keys: BytesMut,
}

impl Payloads {
    pub fn new(value_bytes: usize) -> Self {
        let mut pool = vec![0; POOL_STARTS + value_bytes];
        fastrand::fill(&mut pool);
        Self {
            pool: pool.into(),
            value_bytes,
            keys: BytesMut::new(),
        }
    }

    pub fn record(&mut self, label: Label) -> Record {
        if self.keys.capacity() < KEY_BYTES {
            self.keys = BytesMut::with_capacity(KEY_BLOCK_BYTES);
        }
        self.keys.put_u16(label.producer);
        self.keys.put_u32(label.partition);
        self.keys.put_u64(label.number);
        self.keys.put_u64(label.due.as_nanos() as u64);
        Record::new(self.pool.slice_ref(self.value(label))).key(self.keys.split())
    }

    /// A record's label, if its value is byte for byte the one that was sent under it.
    pub fn recognize(&self, key: Option<&[u8]>, value: Option<&[u8]>) -> Option<Label> {
        let mut key = key.filter(|key| key.len() == KEY_BYTES)?;
        let label = Label {
            producer: key.get_u16(),
            partition: key.get_u32(),
            number: key.get_u64(),
            due: Duration::from_nanos(key.get_u64()),
        };
        (value? == self.value(label)).then_some(label)
    }

    fn value(&self, label: Label) -> &[u8] {
        let stream = u64::from(label.producer) << 48 ^ u64::from(label.partition) << 32;
        let start = fastrand::Rng::with_seed(stream ^ label.number).usize(..POOL_STARTS);
        &self.pool[start..][..self.value_bytes]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LABEL: Label = Label {
        producer: 1,
        partition: 2,
        number: 3,
        due: Duration::from_millis(4),
    };

    #[test]
    fn a_record_of_any_size_is_recognized() {
        for value_bytes in [0, 1, 1024, 2 * POOL_STARTS] {
            let mut payloads = Payloads::new(value_bytes);
            let Record { key, value, .. } = payloads.record(LABEL);
            assert_eq!(value.as_ref().unwrap().len(), value_bytes);
            assert_eq!(
                payloads.recognize(key.as_deref(), value.as_deref()),
                Some(LABEL)
            );
        }
    }

    #[test]
    fn a_changed_record_is_not_recognized() {
        let mut payloads = Payloads::new(64);
        let Record { key, value, .. } = payloads.record(LABEL);
        let mut flipped = value.as_ref().unwrap().to_vec();
        flipped[63] ^= 1;
        let neighbours = payloads.record(Label { number: 4, ..LABEL }).value;
        for changed in [Some(&flipped[..]), neighbours.as_deref(), None] {
            assert_eq!(payloads.recognize(key.as_deref(), changed), None);
        }
        assert_eq!(payloads.recognize(Some(b"short"), value.as_deref()), None);
    }
}
