//! What a write goes through before reaching any partition: packing, checks, and getting a transaction token.

use bytes::Bytes;
use millrace_cluster::Topic;
use millrace_error::{Error, ErrorKind};
use millrace_partition::{Checks, Chooser, TransactionToken};
use millrace_record::{Batch, Compression, Fingerprint};
use millrace_topics::plan;

use super::packing::PartitionBatch;
use super::record_rules::RecordRules;
use super::{Appender, WriteOptions};
use crate::Records;
use crate::transactions::TransactionProtocol;

/// Records are packed off the runtime's threads from this size on.
const HEAVY_BYTES: usize = 1 << 20;

impl Appender {
    pub(super) async fn pack(
        &self,
        topic: &Topic,
        layout_epoch: u32,
        plain: Records,
        options: &WriteOptions,
    ) -> Result<Vec<PartitionBatch>, Error> {
        let partitions = topic.partitions_in(layout_epoch).unwrap_or(1);
        let is_transactional = options.transaction.is_some();
        let keyless = match plain.producer {
            // A repeat must reach the same partition, through whichever node.
            Some(stamp) => (stamp.id as u32).wrapping_add_signed(stamp.sequence) % partitions,
            None => {
                let first = self.rotation.next(topic.id) % partitions;
                let replication = &self.replication;
                let is_led = |&partition: &u32| {
                    plan(topic, partition).is_ok_and(|it| replication.leader(it.id).is_some())
                };
                let mut candidates = (first..partitions).chain(0..first);
                candidates.find(is_led).unwrap_or(first)
            }
        };
        if plain.size() < HEAVY_BYTES {
            return Ok(plain.pack(partitions, keyless, is_transactional));
        }
        let pack = move || plain.pack(partitions, keyless, is_transactional);
        self.cpu.run(pack).await
    }

    pub(super) async fn admit(
        &self,
        topic: &Topic,
        bytes: Bytes,
        options: &WriteOptions,
    ) -> Result<(Batch, Checks), Error> {
        let is_transactional = options.transaction.is_some();
        let size = bytes.len();
        let limit = topic.config.max_message_bytes();
        if size > limit {
            let message = format!(
                "a batch of {size} bytes is over the limit of {limit}; send less at once, or raise the topic's max.message.bytes"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let batch = Batch::parse(bytes)?;
        let limit = self.max_decompressed_bytes;
        if batch.is_transactional() != is_transactional
            || is_transactional && batch.producer().is_none()
        {
            let message = "a write in a transaction needs a transactional id, a producer and batches whose attributes say so; give all or none";
            return Err(Error::new(ErrorKind::InvalidBatch, message));
        }
        let mut stray_producer = None;
        if options.chooser == Chooser::KafkaClient {
            if batch.base_offset() != 0 {
                let message = "the batch has a base offset; leave that 0";
                return Err(Error::new(ErrorKind::InvalidBatch, message));
            }
            // The producer id is not checked. A running producer may have its id from the cluster that it used
            // before, and KafkaJS writes outside transactions with a transactional producer's id.
        } else if let Some(producer) = batch.producer() {
            let must_be_transactional = self.producer_ids.check_producer_id(producer.id).await?;
            if must_be_transactional && !is_transactional {
                stray_producer = Some(producer.id);
            }
        }
        let rules = self.rules(topic, batch.compression());
        let is_compressed = rules.is_compressed;
        let changes_codec = rules.new_codec.is_some();
        let is_checked = options.is_checked;
        let seed = batch.producer().and(options.fingerprint);
        let check = move |cap| {
            let mut fingerprint = seed;
            let batch = rules.apply(batch.clone(), cap, &mut fingerprint)?;
            if let Some(id) = stray_producer {
                let message = format!(
                    "producer {id} belongs to a transactional id, and this write names none, so no abort would take it back; set `transactional_id`, or use a producer from CreateProducer"
                );
                return Err(Error::new(ErrorKind::TransactionState, message));
            }
            let checks = Checks {
                fingerprint: fingerprint.map(Fingerprint::hash),
                keeps_to_transaction: is_checked,
                keeps_recent_producers: is_checked,
            };
            Ok((batch, checks))
        };
        if changes_codec {
            // Compressing takes many times as long as decompressing.
            self.cpu.decompress_in_turn(size, limit, check).await
        } else if is_compressed {
            self.cpu.decompress(size, limit, check).await
        } else {
            check(limit)
        }
    }

    /// What a topic asks, at this moment, of records that come in `codec`.
    pub(super) fn rules(&self, topic: &Topic, codec: Compression) -> RecordRules {
        let timestamps = topic.config.timestamp_limits();
        let timestamps = timestamps.map(|it| it.around(self.replication.clock().now_ms()));
        RecordRules::new(topic, codec, timestamps)
    }

    /// Missing if there are no batches.
    pub(super) async fn token_for(
        &self,
        transaction: &(String, TransactionProtocol),
        topic: &Topic,
        batches: Vec<(u32, &Batch)>,
    ) -> Result<Option<TransactionToken>, Error> {
        let mut stamps = batches.iter().filter_map(|(_, batch)| batch.producer());
        let Some(stamp) = stamps.next() else {
            return Ok(None);
        };
        if stamps.any(|it| (it.id, it.epoch) != (stamp.id, stamp.epoch)) {
            let message = "the batches of one transactional write name several producers or epochs; send them apart";
            return Err(Error::new(ErrorKind::InvalidBatch, message));
        }
        let token = self.transactions.token(transaction, topic, stamp, &batches);
        token.await.map(Some)
    }
}
