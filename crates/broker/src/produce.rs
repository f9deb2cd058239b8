//! The way of a write: check each batch once, wait for room, and hand it to its partition.
//!
//! That is one `attempt`. `rerouting` has those that follow if a resize gets in the way.

mod admission;
mod attempt;
mod budget;
mod ordering;
mod packing;
mod record_rules;
mod rerouting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_cluster::Freshness::Latest;
use millrace_cluster::{Feature, Layouts, MetadataClient, ProducerIds, Topic};
use millrace_error::Error;
use millrace_metrics::METRICS;
use millrace_partition::{Chooser, Numbering};
use millrace_record::{Fingerprint, Offset, ProducerStamp};
use millrace_topics::{CpuPool, Partitions, TopicName, Traffic};
use millrace_transactions::Transactions;

pub use self::budget::WriteBudget;
pub use self::ordering::OrderingQueue;
pub use self::packing::Records;
use self::packing::{PartitionBatch, Rotation};
use crate::transactions::Protocol;

/// What a batch in flight costs beyond its bytes, so that their number is bounded too.
const BATCH_OVERHEAD_BYTES: usize = 2 << 10;

/// Records or batches for one topic.
#[derive(Debug)]
pub struct Write {
    /// The topic.
    pub topic: TopicName,
    /// The layout that keys are routed by, if not the current one.
    pub layout_epoch: Option<u32>,
    /// Missing unless it is a Kafka client's.
    pub kafka: Option<KafkaWrite>,
    /// That of its stream, if its plain records are to keep their order with the stream's others.
    pub ordering: Option<OrderingQueue>,
    /// The transactional id, if it is part of that one's transaction.
    pub transaction: Option<(String, Protocol)>,
    /// What to store.
    pub payload: Payload,
}

/// What a Kafka client asks of a write.
///
/// Such a write must have had its [turn](crate::Broker::turn_to_write), and waits for room until its caller gives up. Its
/// producer's sequences belong to the topic's name, and go on when that is deleted and created again.
#[derive(Clone, Copy, Debug)]
pub struct KafkaWrite {
    /// How long its batches wait for their replicas.
    pub timeout: Duration,
    /// Whether the topic's `min.insync.replicas` holds for it.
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

/// Whether a caller has further writes that must keep their order behind this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipelining {
    /// None, so the node may wait out an election and try again.
    Alone,
    /// Some. Nothing is tried twice, and a batch whose partition has no leader is refused so as to hold up no other.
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
    /// Its partition.
    pub partition: u32,
    /// Which plain records it was packed from.
    pub record_indexes: Vec<u32>,
    /// Its first offset, once a majority has synced it.
    pub result: Result<Offset, Error>,
    /// If it is a repeat, the latest timestamp that its first attempt was stored with.
    pub first_timestamp: Option<i64>,
}

/// What holds for every round of one write.
struct WriteOptions {
    numbering: Numbering,
    chooser: Chooser,
    transaction: Option<(String, Protocol)>,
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
    /// What each numbered batch's fingerprint starts from. Kafka's clients have none taken, as in Kafka.
    fingerprint: Option<Fingerprint>,
}

/// Appends records for every front.
pub struct Appender {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) layouts: Arc<Layouts>,
    pub(crate) producer_ids: Arc<ProducerIds>,
    pub(crate) transactions: Arc<Transactions>,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) cpu: CpuPool,
    pub(crate) budget: WriteBudget,
    pub(crate) rotation: Rotation,
    pub(crate) max_decompressed_bytes: usize,
}

impl Appender {
    /// Resolves once the write has its place in each partition's order, to a future of its outcome.
    ///
    /// It waits while the node has no room. After an error nothing was stored.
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
            return Err(Error::invalid(
                "the request is empty; give it records or batches",
            ));
        }
        self.metadata.check_writes()?;
        if let Some(ordering) = &write.ordering {
            ordering.is_moving().await;
        }
        let _waiting = match write.kafka {
            Some(_) => None,
            None => Some(self.budget.queue(bytes + count * BATCH_OVERHEAD_BYTES)?),
        };
        let (last_partition, given_epoch) =
            (last_partition.unwrap_or(0), write.layout_epoch.unwrap_or(0));
        let mut topic = self
            .partitions
            .topic(&write.topic, last_partition, given_epoch)
            .await?;
        if given_epoch == 0 && last_partition >= topic.partition_count() && write.kafka.is_none() {
            // It may have grown again a moment ago.
            let latest = self.metadata.catalog(Latest).await?.topic_by_id(topic.id);
            topic = latest.unwrap_or(topic);
        }
        let (options, layout_epoch) = self.options(&topic, &write, pipelining)?;
        let (parts, turn) = match write.payload {
            Payload::Records(plain) => {
                let turn = write
                    .ordering
                    .filter(|_| plain.partition.is_none())
                    .map(|it| it.join(topic.id));
                (
                    self.pack(&topic, layout_epoch, plain, &options).await?,
                    turn,
                )
            }
            Payload::Batches(batches) => {
                let share = |(partition, batch)| PartitionBatch {
                    partition,
                    record_indexes: Vec::new(),
                    batch,
                };
                (batches.into_iter().map(share).collect(), None)
            }
        };
        let attempt = self
            .place(&topic, layout_epoch, parts, &options, turn.as_ref())
            .await?;
        let appender = self.clone();
        Ok(async move {
            let attempt = attempt.await;
            let mut results = match attempt.refused.is_empty() {
                true => attempt.results,
                false => {
                    Box::pin(appender.reroute(
                        &mut topic,
                        layout_epoch,
                        attempt,
                        &options,
                        turn.as_ref(),
                    ))
                    .await
                }
            };
            drop(turn);
            for BatchResult {
                partition, result, ..
            } in &mut results
            {
                match result {
                    Ok(_) => METRICS.write_seconds.observe(taken.elapsed().as_secs_f64()),
                    Err(error) => {
                        match error.outcome_unknown() {
                            true => METRICS.unconfirmed_writes.inc(),
                            false => METRICS.refused_writes.inc(),
                        }
                        *error = error.clone().about(&topic.name, *partition);
                    }
                }
            }
            Written {
                layout_epoch: topic.layout_epoch(),
                append_time_ms: options.append_time_ms,
                results,
            }
        })
    }

    /// Also returns the layout epoch of the first round.
    fn options(
        &self,
        topic: &Topic,
        write: &Write,
        pipelining: Pipelining,
    ) -> Result<(WriteOptions, u32), Error> {
        let (current, given) = (topic.layout_epoch(), write.layout_epoch);
        if let Some(unknown) = given.filter(|&it| it > current) {
            let name = &topic.name;
            return Err(Error::invalid(format!(
                "topic {name:?} has had no layout epoch {unknown}; its present one is {current}"
            )));
        }
        let (numbering, chooser, layout_epoch, producer) = match &write.payload {
            Payload::Records(plain) if plain.partition.is_some() => (
                Numbering::ByRequest(0),
                Chooser::Client,
                current,
                plain.producer,
            ),
            // A repeat must go the way of its first attempt.
            Payload::Records(Records {
                producer: Some(stamp),
                ..
            }) => (
                Numbering::ByRequest(0),
                Chooser::Layout,
                given.unwrap_or_else(|| topic.epoch_of_repeats()),
                Some(*stamp),
            ),
            Payload::Records(_) => (Numbering::ByRequest(0), Chooser::Layout, current, None),
            Payload::Batches(_) if write.kafka.is_some() => (
                Numbering::ByRecordOfName(topic.former_producers),
                Chooser::KafkaClient,
                current,
                None,
            ),
            Payload::Batches(_) => (
                Numbering::ByRecord,
                given.map_or(Chooser::Client, |_| Chooser::Layout),
                given.unwrap_or(current),
                None,
            ),
        };
        let transaction = write.transaction.clone();
        let append_time_ms = topic
            .config
            .stamps_append_time()
            .then(|| self.metadata.replication.clock().now_ms());
        let has_own_timestamps =
            matches!(&write.payload, Payload::Records(it) if it.has_own_timestamps);
        let is_checked = self.metadata.supports(Feature::Level4);
        let fingerprint =
            (is_checked && write.kafka.is_none()).then(|| Fingerprint::new(has_own_timestamps));
        let wants_copies = is_checked && write.kafka.is_none_or(|it| it.acks_all);
        let options = WriteOptions {
            timeout: write.kafka.map(|it| it.timeout),
            wants_copies,
            is_checked,
            fingerprint,
            numbering,
            chooser,
            transaction,
            pipelining,
            append_time_ms,
            producer,
        };
        Ok((options, topic.era(layout_epoch).1))
    }
}

impl WriteOptions {
    fn is_plain(&self) -> bool {
        matches!(self.numbering, Numbering::ByRequest(_))
    }
}
