//! The way of a write: check each batch once, wait for room, and hand it to its partition.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use millrace_cluster::Topic;
use millrace_metrics::METRICS;
use millrace_partition::{AppendError, Numbering, Ticket};
use millrace_record::{Batch, Compression, Offset, now_ms};
use millrace_replication::{GroupError, GroupPlan};

use crate::broker::plan;
use crate::packing::Share;
use crate::transactions::Epochs;
use crate::{Broker, Error, ErrorKind, Records, TopicName};

/// What a batch in flight costs beyond its bytes, so that their number is bounded too.
const BATCH_OVERHEAD_BYTES: usize = 2 << 10;
/// Records are packed off the runtime's threads from this size on.
const HEAVY_BYTES: usize = 1 << 20;

/// Records or batches for one topic.
#[derive(Debug)]
pub struct Write {
    /// The topic.
    pub topic: TopicName,
    /// The layout that keys are routed by, if not the current one.
    pub layout_epoch: Option<u32>,
    /// The producer's sequences belong to the topic's name, and go on when it is deleted and created again.
    pub counts_by_name: bool,
    /// The transactional id, if it is part of that one's transaction.
    pub transaction: Option<(String, Epochs)>,
    /// What to store.
    pub payload: Payload,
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
}

impl Broker {
    /// Resolves once the write has its place in each partition's order, to a future of its outcome.
    ///
    /// It waits while the node has no room. After an error nothing was stored.
    pub(crate) async fn produce(
        self: &Arc<Self>,
        write: Write,
        pipelining: Pipelining,
    ) -> Result<impl Future<Output = Written> + use<>, Error> {
        let taken = Instant::now();
        let (count, bytes, last_partition, numbering) = match &write.payload {
            Payload::Records(plain) => (
                plain.records.len().min(1),
                plain.size(),
                plain.partition,
                Numbering::ByRequest,
            ),
            Payload::Batches(batches) => {
                let (bytes, last) = (
                    batches.iter().map(|(_, batch)| batch.len()).sum(),
                    batches.iter().map(|(partition, _)| *partition).max(),
                );
                (batches.len(), bytes, last, Numbering::ByRecord)
            }
        };
        if count == 0 {
            return Err(Error::invalid(
                "the request is empty; give it records or batches",
            ));
        }
        let _waiting = self.room.queue(bytes + count * BATCH_OVERHEAD_BYTES)?;
        let topic = self
            .topic(
                &write.topic,
                last_partition.unwrap_or(0),
                write.layout_epoch.unwrap_or(0),
            )
            .await?;
        let numbering = match numbering {
            Numbering::ByRecord if write.counts_by_name => {
                Numbering::ByRecordOfName(topic.former_producers)
            }
            other => other,
        };
        let layout_epoch = write.layout_epoch.unwrap_or(topic.layout_epoch());
        let partitions = topic.partitions_in(layout_epoch).ok_or_else(|| {
            let (name, current) = (&topic.name, topic.layout_epoch());
            Error::invalid(format!("topic {name:?} has had no layout epoch {layout_epoch}; its present one is {current}"))
        })?;
        let is_transactional = write.transaction.is_some();
        let shares = match write.payload {
            Payload::Records(plain) => {
                self.pack(&topic, partitions, plain, bytes, is_transactional)
                    .await?
            }
            Payload::Batches(batches) => batches
                .into_iter()
                .map(|(partition, batch)| Share {
                    partition,
                    record_indexes: Vec::new(),
                    batch,
                })
                .collect(),
        };

        let (since, plain) = (Instant::now(), numbering == Numbering::ByRequest);
        let may_wait = plain || pipelining == Pipelining::Alone;
        // Of several batches for one partition, one that was tried again would be overtaken by the next.
        let may_repeat = pipelining == Pipelining::Alone && (plain || count == 1);
        let append_time_ms = topic.stamps_append_time().then(now_ms);
        let (mut checked, mut room_bytes) = (Vec::with_capacity(shares.len()), 0);
        for share in shares {
            let check = async {
                let plan = plan(&topic, share.partition)?;
                let batch = self.admit(&topic, share.batch, is_transactional).await?;
                let batch = append_time_ms
                    .map(|it| batch.appended_at(it))
                    .unwrap_or(batch);
                let cost = batch.bytes().len() + BATCH_OVERHEAD_BYTES;
                if self.is_prompt(plan, may_wait.then_some(since)).await? {
                    room_bytes += cost;
                    return Ok((batch, None));
                }
                Ok::<_, Error>((batch, Some(self.room.take_aside(cost)?)))
            };
            checked.push((share.partition, share.record_indexes, check.await));
        }

        let admitted = checked
            .iter()
            .filter_map(|(partition, _, it)| Some((*partition, &it.as_ref().ok()?.0)));
        let ticket = match &write.transaction {
            Some(transaction) => {
                self.ticket_for(transaction, &topic, admitted.collect())
                    .await?
            }
            None => None,
        };

        let room = Arc::new(self.room.take(room_bytes).await?);
        let since = Instant::now();
        let send = |(partition, record_indexes, checked): (u32, _, Result<(Batch, _), Error>)| {
            let sent = checked.and_then(|(batch, aside): (_, Option<_>)| {
                let spare = may_repeat.then(|| (batch.clone(), ticket.clone()));
                let size = (batch.record_count() as u64, batch.bytes().len() as u64);
                let partition = self.partition(plan(&topic, partition)?);
                let first = partition.append(batch, numbering, layout_epoch, ticket.clone());
                Ok((
                    first,
                    spare,
                    size,
                    aside.map_or_else(|| room.clone(), Arc::new),
                ))
            });
            let (broker, topic) = (self.clone(), topic.clone());
            async move {
                let stored = async {
                    let (first, spare, (records, bytes), _room) = sent?;
                    let (plan, mut outcome) = (plan(&topic, partition)?, first.await);
                    while let (
                        Err(AppendError::Group(GroupError::Unavailable)),
                        Some((batch, ticket)),
                    ) = (&outcome, &spare)
                    {
                        let led = broker.cluster.leader_again(plan, since).await;
                        led.map_err(Error::unavailable)?;
                        let partition = broker.partition(plan);
                        outcome = partition
                            .append(batch.clone(), numbering, layout_epoch, ticket.clone())
                            .await;
                    }
                    let offset = outcome.map_err(|error| broker.explain(plan, error))?;
                    broker.monitor.count_write(&topic.name, records, bytes);
                    Ok::<_, Error>(offset)
                };
                let result = stored.await;
                match &result {
                    Ok(_) => METRICS.write_seconds.observe(taken.elapsed().as_secs_f64()),
                    Err(error) if error.outcome_unknown() => METRICS.unconfirmed_writes.inc(),
                    Err(_) => METRICS.refused_writes.inc(),
                }
                BatchResult {
                    partition,
                    record_indexes,
                    result: result.map_err(|error: Error| error.about(&topic, partition)),
                }
            }
        };
        let outcomes = join_all(checked.into_iter().map(send));
        let layout_epoch = topic.layout_epoch();
        Ok(outcomes.map(move |results| Written {
            layout_epoch,
            append_time_ms,
            results,
        }))
    }

    /// Missing if there are no batches.
    async fn ticket_for(
        &self,
        transaction: &(String, Epochs),
        topic: &Topic,
        batches: Vec<(u32, &Batch)>,
    ) -> Result<Option<Ticket>, Error> {
        let mut stamps = batches.iter().filter_map(|(_, batch)| batch.producer());
        let Some(stamp) = stamps.next() else {
            return Ok(None);
        };
        if stamps.any(|it| (it.id, it.epoch) != (stamp.id, stamp.epoch)) {
            let message = "the batches of one transactional write name several producers or epochs; send them apart";
            return Err(Error::new(ErrorKind::InvalidBatch, message));
        }
        let partitions = batches.iter().map(|&(partition, _)| partition).collect();
        self.ticket(transaction, stamp, topic, partitions)
            .await
            .map(Some)
    }

    /// Whether a majority of a partition keeps up. With `since` it waits for an election.
    async fn is_prompt(&self, plan: &GroupPlan, since: Option<Instant>) -> Result<bool, Error> {
        let leader = match since {
            Some(since) => self.cluster.leader(plan, since).await,
            None => {
                let leader = self.cluster.replication().leader(plan.id);
                leader.ok_or_else(|| self.cluster.why_unled(plan))
            }
        };
        Ok(leader.map_err(Error::unavailable)?.is_prompt)
    }

    async fn pack(
        &self,
        topic: &Topic,
        partitions: u32,
        plain: Records,
        bytes: usize,
        is_transactional: bool,
    ) -> Result<Vec<Share>, Error> {
        let keyless = match plain.producer {
            // A repeat must reach the same partition, through whichever node.
            Some(stamp) => (stamp.id as u32).wrapping_add_signed(stamp.sequence) % partitions,
            None => {
                let first = self.rotation.next(topic.id) % partitions;
                let is_led = |&partition: &u32| {
                    self.cluster
                        .replication()
                        .leader(topic.partitions[partition as usize].id)
                        .is_some()
                };
                (first..partitions)
                    .chain(0..first)
                    .find(is_led)
                    .unwrap_or(first)
            }
        };
        if bytes < HEAVY_BYTES {
            return Ok(plain.pack(partitions, keyless, is_transactional));
        }
        self.heavy(move || plain.pack(partitions, keyless, is_transactional))
            .await
    }

    async fn admit(
        &self,
        topic: &Topic,
        bytes: Bytes,
        is_transactional: bool,
    ) -> Result<Batch, Error> {
        let (size, limit) = (bytes.len(), topic.max_message_bytes());
        if size > limit {
            let message = format!(
                "a batch of {size} bytes is over the limit of {limit}; send less at once, or raise the topic's max.message.bytes"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let (batch, limit) = (Batch::parse(bytes)?, self.settings.max_decompressed_bytes);
        if batch.is_transactional() != is_transactional
            || is_transactional && batch.producer().is_none()
        {
            let message = "a write in a transaction needs a transactional id, a producer and batches whose attributes say so; give all or none";
            return Err(Error::new(ErrorKind::InvalidBatch, message));
        }
        if let Some(producer) = batch.producer() {
            self.cluster.check_producer_id(producer.id).await?;
        }
        let (is_plain, needs_keys) = (
            batch.compression() == Compression::None,
            topic.is_compacted(),
        );
        let check = move || {
            let (batch, mut lacks_key) = (batch.admit(limit)?, false);
            if needs_keys {
                batch.each_key(|record| lacks_key |= record.key.is_none())?;
            }
            let message = "the topic is compacted, and a record has no key; give each record one";
            (!lacks_key)
                .then_some(batch)
                .ok_or_else(|| Error::new(ErrorKind::InvalidBatch, message))
        };
        if is_plain {
            check()
        } else {
            self.heavy(check).await?
        }
    }

    fn explain(&self, plan: &GroupPlan, error: AppendError) -> Error {
        let (kind, message) = match error {
            AppendError::Group(GroupError::Unavailable) => (ErrorKind::Unavailable, self.cluster.why_unled(plan)),
            AppendError::Group(GroupError::Overloaded) => (ErrorKind::Overloaded, format!("{error}; try again")),
            AppendError::Group(GroupError::Full) => {
                (ErrorKind::DiskFull, format!("{error}; free some space, or delete or trim topics, and try again"))
            }
            AppendError::Group(GroupError::Unknown) => {
                (ErrorKind::NotConfirmed, "no majority confirmed the batch, which may yet be stored; see `millrace cluster status`".into())
            }
            AppendError::OutOfOrder(0) => (ErrorKind::UnknownProducer, error.to_string()),
            AppendError::OutOfOrder(_) => (ErrorKind::OutOfOrderSequence, error.to_string()),
            AppendError::Stale(_) => (ErrorKind::StaleSequence, error.to_string()),
            AppendError::Ended => (ErrorKind::TransactionAborted, error.to_string()),
            AppendError::Crowded => (ErrorKind::Overloaded, error.to_string()),
            AppendError::Fenced(_) => (ErrorKind::ProducerFenced, error.to_string()),
        };
        Error::new(kind, message)
    }
}
