//! The write path: check each batch once, wait for memory budget, and hand the batch to its partition.
//!
//! Those steps make one `attempt`. `rerouting` makes further attempts if a resize gets in the way. `publish` and
//! `outputs` do the batching, retrying and transacting for clients that leave those to the node.

mod admission;
mod attempt;
mod budget;
mod ordering;
mod outputs;
mod packing;
mod publish;
mod record_rules;
mod rerouting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_cluster::Freshness::Latest;
use millrace_cluster::{Feature, Layouts, LeaderRouter, MetadataClient, ProducerIds, Topic};
use millrace_error::Error;
use millrace_metrics::METRICS;
use millrace_partition::{Chooser, Numbering, StreamRange};
use millrace_record::{Fingerprint, Offset, ProducerStamp};
use millrace_replication::Replication;
use millrace_topics::{CpuPool, Partitions, TopicName, Traffic};
use millrace_transactions::Transactions;

pub use self::budget::WriteBudget;
pub use self::ordering::OrderingQueue;
pub use self::outputs::{NodeTransactor, TransactionalIds};
pub use self::packing::Records;
use self::packing::{PartitionBatch, Rotation};
pub use self::publish::{Interruption, Publication};
use crate::transactions::TransactionProtocol;

/// What a batch in flight costs beyond its bytes, so that their number is bounded too.
const BATCH_OVERHEAD_BYTES: usize = 2 << 10;

/// Records or batches for one topic.
#[derive(Debug)]
pub struct Write {
    /// The topic.
    pub topic: TopicName,
    /// The layout that keys are routed by, if not the current layout.
    pub layout_epoch: Option<u32>,
    /// Set only for a Kafka client's write.
    pub kafka: Option<KafkaWrite>,
    /// The stream's ordering queue, if these plain records must keep their order among the stream's writes.
    pub ordering: Option<OrderingQueue>,
    /// The transactional id, if the write is part of a transaction.
    pub transaction: Option<(String, TransactionProtocol)>,
    /// What to store.
    pub payload: Payload,
}

/// What a Kafka client asks of a write.
///
/// Such a write must have had its [turn](crate::Broker::turn_to_write), and waits for memory budget until the caller
/// gives up. The producer's sequences belong to the topic's name, and continue if the topic is deleted and recreated.
#[derive(Clone, Copy, Debug)]
pub struct KafkaWrite {
    /// How long the batches wait for their replicas.
    pub timeout: Duration,
    /// Whether the topic's `min.insync.replicas` holds for the write.
    pub acks_all: bool,
}

/// What a write stores.
#[derive(Debug)]
pub enum Payload {
    /// Plain records, which the node packs.
    Records(Records),
    /// Batches in Kafka's format, each with its partition.
    Batches(Vec<(u32, Bytes)>),
}

/// Whether a caller has further writes that must keep their order behind this write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipelining {
    /// No writes follow, so the node may wait out an election and try again.
    Alone,
    /// Writes follow. Nothing is tried twice, and a batch for a leaderless partition is refused, to hold up no other.
    InStream,
}

/// What became of a write.
#[derive(Debug)]
pub struct Written {
    /// The topic's current layout epoch.
    pub layout_epoch: u32,
    /// The time that the records were given in place of their own, if the topic does that.
    pub append_time_ms: Option<i64>,
    /// One for each batch.
    pub results: Vec<BatchResult>,
}

/// What became of one batch.
#[derive(Debug)]
pub struct BatchResult {
    /// The batch's partition.
    pub partition: u32,
    /// Which plain records the batch was packed from.
    pub record_indexes: Vec<u32>,
    /// The batch's first offset, once a majority has fsynced the batch.
    pub result: Result<Offset, Error>,
    /// For a repeated batch, the latest timestamp that the original was stored with.
    pub first_timestamp: Option<i64>,
    /// What a published stream had stored before, if that kept the batch from being stored.
    overlap: Option<StreamRange>,
}

impl BatchResult {
    /// Counts the batch in the metrics, and names its partition in any error. The node took the batch at `taken`.
    fn conclude(&mut self, topic: &Topic, taken: Instant) {
        match &mut self.result {
            Ok(_) => METRICS.write_seconds.observe(taken.elapsed().as_secs_f64()),
            Err(error) => {
                match error.outcome_unknown() {
                    true => METRICS.unconfirmed_writes.inc(),
                    false => METRICS.refused_writes.inc(),
                }
                *error = error.clone().about(&topic.name, self.partition);
            }
        }
    }
}

/// What holds for every attempt of one write.
struct WriteOptions {
    numbering: Numbering,
    chooser: Chooser,
    transaction: Option<(String, TransactionProtocol)>,
    pipelining: Pipelining,
    append_time_ms: Option<i64>,
    /// In place of `write.timeout.ms`.
    timeout: Option<Duration>,
    /// Whether the topic's `min.insync.replicas` holds for the write.
    wants_copies: bool,
    /// The plain records' producer.
    producer: Option<ProducerStamp>,
    /// Every node can make the partition's [`Checks`](millrace_partition::Checks).
    is_checked: bool,
    /// The seed of each numbered batch's fingerprint. As in Kafka, a Kafka client's batches get no fingerprint.
    fingerprint: Option<Fingerprint>,
}

/// Appends records for every front.
pub struct Appender {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) router: Arc<LeaderRouter>,
    pub(crate) replication: Arc<Replication>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) layouts: Arc<Layouts>,
    pub(crate) producer_ids: Arc<ProducerIds>,
    pub(crate) transactions: Arc<Transactions>,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) cpu: CpuPool,
    pub(crate) budget: WriteBudget,
    pub(crate) rotation: Rotation,
    pub(crate) max_decompressed_bytes: usize,
    /// No partition is freed this soon after a write.
    pub(crate) resize_grace: Duration,
}

impl Appender {
    /// Resolves once the write has its place in each partition's order, to a future of its outcome.
    ///
    /// Waits while the node's memory budget is used up. After an error nothing was stored.
    pub(crate) async fn produce(
        self: &Arc<Self>,
        write: Write,
        pipelining: Pipelining,
    ) -> Result<impl Future<Output = Written> + use<>, Error> {
        let taken = Instant::now();
        let (count, bytes, last_partition) = match &write.payload {
            Payload::Records(plain) => (plain.records.len().min(1), plain.size(), plain.partition),
            Payload::Batches(batches) => {
                let bytes = batches.iter().map(|(_, batch)| batch.len()).sum();
                let last = batches.iter().map(|(partition, _)| *partition).max();
                (batches.len(), bytes, last)
            }
        };
        if count == 0 {
            let message = "the request is empty; give it records or batches";
            return Err(Error::invalid(message));
        }
        self.metadata.check_writes()?;
        if let Some(ordering) = &write.ordering {
            ordering.wait_until_moving().await;
        }
        let _waiting = match write.kafka {
            Some(_) => None,
            None => Some(self.budget.queue(bytes + count * BATCH_OVERHEAD_BYTES)?),
        };
        let last_partition = last_partition.unwrap_or(0);
        let name = &write.topic;
        let given_epoch = write.layout_epoch.unwrap_or(0);
        let partitions = &self.partitions;
        let mut topic = partitions.topic(name, last_partition, given_epoch).await?;
        if given_epoch == 0 && last_partition >= topic.partition_count() && write.kafka.is_none() {
            // The topic may have grown again a moment ago.
            let latest = self.metadata.catalog(Latest).await?.topic_by_id(topic.id);
            topic = latest.unwrap_or(topic);
        }
        let (options, layout_epoch) = self.options(&topic, &write, pipelining)?;
        let (parts, turn) = match write.payload {
            Payload::Records(plain) => {
                let ordering = write.ordering.filter(|_| plain.partition.is_none());
                let turn = ordering.map(|it| it.join(topic.id));
                let parts = self.pack(&topic, layout_epoch, plain, &options).await?;
                (parts, turn)
            }
            Payload::Batches(batches) => {
                let part = |(partition, batch)| PartitionBatch {
                    partition,
                    record_indexes: Vec::new(),
                    batch,
                };
                (batches.into_iter().map(part).collect(), None)
            }
        };
        let placing = self.place(&topic, layout_epoch, parts, &options, turn.as_ref());
        let attempt = placing.await?;
        let appender = self.clone();
        Ok(async move {
            let attempt = attempt.await;
            let mut results = match attempt.refused.is_empty() {
                true => attempt.results,
                false => {
                    let topic = &mut topic;
                    let turn = turn.as_ref();
                    Box::pin(appender.reroute(topic, layout_epoch, attempt, &options, turn)).await
                }
            };
            drop(turn);
            for batch in &mut results {
                batch.conclude(&topic, taken);
            }
            Written {
                layout_epoch: topic.layout_epoch(),
                append_time_ms: options.append_time_ms,
                results,
            }
        })
    }

    /// Also returns the layout epoch of the first attempt.
    fn options(
        &self,
        topic: &Topic,
        write: &Write,
        pipelining: Pipelining,
    ) -> Result<(WriteOptions, u32), Error> {
        let current = topic.layout_epoch();
        let given = write.layout_epoch;
        if let Some(unknown) = given.filter(|&it| it > current) {
            let name = &topic.name;
            return Err(Error::invalid(format!(
                "topic {name:?} has had no layout epoch {unknown}; its present one is {current}"
            )));
        }
        let plain = match &write.payload {
            Payload::Records(plain) => Some(plain),
            Payload::Batches(_) => None,
        };
        let by_request = Numbering::ByRequest(0);
        let (numbering, chooser, layout_epoch) = match plain {
            Some(plain) if plain.partition.is_some() => (by_request, Chooser::Client, current),
            Some(plain) if plain.producer.is_some() => {
                // A repeat must go the way of its first attempt.
                let epoch = given.unwrap_or_else(|| topic.epoch_of_repeats());
                (by_request, Chooser::Layout, epoch)
            }
            Some(_) => (by_request, Chooser::Layout, current),
            None if write.kafka.is_some() => {
                let numbering = Numbering::ByRecordOfName(topic.former_producers);
                (numbering, Chooser::KafkaClient, current)
            }
            None => {
                let chooser = given.map_or(Chooser::Client, |_| Chooser::Layout);
                (Numbering::ByRecord, chooser, given.unwrap_or(current))
            }
        };
        let now_ms = || self.replication.clock().now_ms();
        let append_time_ms = topic.config.stamps_append_time().then(now_ms);
        let has_own_timestamps = plain.is_some_and(|it| it.has_own_timestamps);
        let is_checked = self.metadata.supports(Feature::Level4);
        let has_fingerprint = is_checked && write.kafka.is_none();
        let options = WriteOptions {
            timeout: write.kafka.map(|it| it.timeout),
            wants_copies: is_checked && write.kafka.is_none_or(|it| it.acks_all),
            is_checked,
            fingerprint: has_fingerprint.then(|| Fingerprint::new(has_own_timestamps)),
            numbering,
            chooser,
            transaction: write.transaction.clone(),
            pipelining,
            append_time_ms,
            producer: plain.and_then(|it| it.producer),
        };
        Ok((options, topic.era(layout_epoch).1))
    }
}

impl WriteOptions {
    fn is_plain(&self) -> bool {
        matches!(self.numbering, Numbering::ByRequest(_))
    }
}
