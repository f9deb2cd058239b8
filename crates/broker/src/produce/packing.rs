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
    /// Takes all of them, whatever their keys.
    pub partition: Option<u32>,
    /// Its sequence counts requests.
    pub producer: Option<ProducerStamp>,
    /// The client has given each record its timestamp, so a repeat has the same ones.
    pub has_own_timestamps: bool,
}

/// One partition's share of a write.
pub struct PartitionBatch {
    pub partition: u32,
    pub record_indexes: Vec<u32>,
    pub batch: Bytes,
}

impl Records {
    /// About what they take once packed.
    pub(crate) fn size(&self) -> usize {
        self.records.iter().map(record_size).sum()
    }

    /// Those without a key go to the partition `keyless`.
    pub(crate) fn pack(
        self,
        partitions: u32,
        keyless: u32,
        is_transactional: bool,
    ) -> Vec<PartitionBatch> {
        let mut parts = BTreeMap::<u32, (Vec<u32>, BatchBuilder)>::new();
        for (index, record) in (0..).zip(&self.records) {
            let by_key = || {
                record
                    .key
                    .as_ref()
                    .map_or(keyless, |key| partition_for_key(key, partitions))
            };
            let (indexes, batch) = parts
                .entry(self.partition.unwrap_or_else(by_key))
                .or_default();
            indexes.push(index);
            batch.push(record);
        }
        let parts = parts
            .into_iter()
            .map(|(partition, (record_indexes, batch))| PartitionBatch {
                partition,
                record_indexes,
                batch: match self.producer.filter(|_| is_transactional) {
                    Some(stamp) => batch.finish_transactional(Compression::None, stamp),
                    None => batch.finish(Compression::None, self.producer),
                }
                .into_bytes(),
            });
        parts.collect()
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
