//! Does for a thin client what a producer library would: picks partitions, and packs a batch for each.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use millrace_record::{
    BatchBuilder, Compression, ProducerStamp, Record, TopicId, partition_for_key,
};
use millrace_topics::record_size;

/// Plain records for one topic.
#[derive(Debug)]
pub struct Records {
    /// The records.
    pub records: Vec<Record>,
    /// The partition for all the records, whatever their keys.
    pub partition: Option<u32>,
    /// The idempotent producer, whose sequence counts requests.
    pub producer: Option<ProducerStamp>,
    /// The client has given each record its timestamp, so a repeat has the same timestamps.
    pub has_own_timestamps: bool,
}

/// One partition's part of a write.
pub struct PartitionBatch {
    pub partition: u32,
    pub record_indexes: Vec<u32>,
    pub batch: Bytes,
}

impl Records {
    /// Roughly the size of the records once packed.
    pub(crate) fn size(&self) -> usize {
        self.records.iter().map(record_size).sum()
    }

    /// Records without a key go to the partition `keyless`.
    pub(crate) fn pack(
        self,
        partitions: u32,
        keyless: u32,
        is_transactional: bool,
    ) -> Vec<PartitionBatch> {
        let mut parts = BTreeMap::<u32, (Vec<u32>, BatchBuilder)>::new();
        for (index, record) in (0..).zip(&self.records) {
            let key = record.key.as_ref();
            let by_key = || key.map_or(keyless, |key| partition_for_key(key, partitions));
            let partition = self.partition.unwrap_or_else(by_key);
            let (indexes, batch) = parts.entry(partition).or_default();
            indexes.push(index);
            batch.push(record);
        }
        let finish = |batch: BatchBuilder| match self.producer.filter(|_| is_transactional) {
            Some(stamp) => batch.finish_transactional(Compression::None, stamp),
            None => batch.finish(Compression::None, self.producer),
        };
        let part = |(partition, (record_indexes, batch))| PartitionBatch {
            partition,
            record_indexes,
            batch: finish(batch).into_bytes(),
        };
        parts.into_iter().map(part).collect()
    }
}

/// Counts requests without keys, for each topic or the few that share a counter.
pub struct Rotation([AtomicU32; 256]);

impl Default for Rotation {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU32::new(0)))
    }
}

impl Rotation {
    pub fn next(&self, topic: TopicId) -> u32 {
        self.0[usize::from(topic.0.as_bytes()[0])].fetch_add(1, Ordering::Relaxed)
    }
}
