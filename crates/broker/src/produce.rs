//! The way of a write: check each batch once, wait for room, and hand it to its partition.
//!
//! That is one round. `rerouting` has those that follow if a resize gets in the way.

mod lineup;
mod rerouting;

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use millrace_cluster::{Feature, Topic};
use millrace_metrics::METRICS;
use millrace_partition::{AppendError, Chooser, Numbering, Routing, Ticket};
use millrace_record::{Batch, Compression, Offset, ProducerStamp, now_ms};
use millrace_replication::{GroupError, GroupPlan};

pub use self::lineup::Lineup;

use self::lineup::Turn;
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
    /// Then the producer's sequences belong to the topic's name, and go on when it is deleted and created again.
    pub is_from_kafka: bool,
    /// That of its stream, if its plain records are to keep their order with the stream's others.
    pub lineup: Option<Lineup>,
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

/// What holds for every round of one write.
struct Terms {
    numbering: Numbering,
    chooser: Chooser,
    transaction: Option<(String, Epochs)>,
    pipelining: Pipelining,
    append_time_ms: Option<i64>,
    /// The plain records' producer.
    producer: Option<ProducerStamp>,
}

/// What became of one round of a write.
#[derive(Default)]
struct Round {
    results: Vec<BatchResult>,
    refused: Vec<Refusal>,
}

/// A batch that a seal has refused.
struct Refusal {
    /// Among its round's results.
    place: usize,
    batch: Bytes,
    /// The seal's layout epoch.
    seal: u32,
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
        let (count, bytes, last_partition) = match &write.payload {
            Payload::Records(plain) => (plain.records.len().min(1), plain.size(), plain.partition),
            Payload::Batches(batches) => {
                let (bytes, last) = (
                    batches.iter().map(|(_, batch)| batch.len()).sum(),
                    batches.iter().map(|(partition, _)| *partition).max(),
                );
                (batches.len(), bytes, last)
            }
        };
        if count == 0 {
            return Err(Error::invalid(
                "the request is empty; give it records or batches",
            ));
        }
        if let Some(lineup) = &write.lineup {
            lineup.is_moving().await;
        }
        let _waiting = self.room.queue(bytes + count * BATCH_OVERHEAD_BYTES)?;
        let (last_partition, given_epoch) =
            (last_partition.unwrap_or(0), write.layout_epoch.unwrap_or(0));
        let mut topic = self
            .topic(&write.topic, last_partition, given_epoch)
            .await?;
        if given_epoch == 0 && last_partition >= topic.partition_count() {
            // It may have grown again a moment ago.
            let latest = self.cluster.latest_catalog().await?.topic_by_id(topic.id);
            topic = latest.unwrap_or(topic);
        }
        let (terms, layout_epoch) = self.terms(&topic, &write, pipelining)?;
        let (shares, turn) = match write.payload {
            Payload::Records(plain) => {
                let turn = write
                    .lineup
                    .filter(|_| plain.partition.is_none())
                    .map(|it| it.join(topic.id));
                (self.pack(&topic, layout_epoch, plain, &terms).await?, turn)
            }
            Payload::Batches(batches) => {
                let share = |(partition, batch)| Share {
                    partition,
                    record_indexes: Vec::new(),
                    batch,
                };
                (batches.into_iter().map(share).collect(), None)
            }
        };
        let round = self
            .place(&topic, layout_epoch, shares, &terms, turn.as_ref())
            .await?;
        let broker = self.clone();
        Ok(async move {
            let round = round.await;
            let mut results = match round.refused.is_empty() {
                true => round.results,
                false => {
                    Box::pin(broker.reroute(&mut topic, layout_epoch, round, &terms, turn.as_ref()))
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
                        let counter = if error.outcome_unknown() {
                            &METRICS.unconfirmed_writes
                        } else {
                            &METRICS.refused_writes
                        };
                        counter.inc();
                        *error = error.clone().about(&topic, *partition);
                    }
                }
            }
            Written {
                layout_epoch: topic.layout_epoch(),
                append_time_ms: terms.append_time_ms,
                results,
            }
        })
    }

    /// Also returns the layout epoch of the first round.
    fn terms(
        &self,
        topic: &Topic,
        write: &Write,
        pipelining: Pipelining,
    ) -> Result<(Terms, u32), Error> {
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
                given.unwrap_or_else(|| self.grace.epoch_of_repeats(topic)),
                Some(*stamp),
            ),
            Payload::Records(_) => (Numbering::ByRequest(0), Chooser::Layout, current, None),
            Payload::Batches(_) if write.is_from_kafka => {
                let chooser = if self.cluster.supports(Feature::Resizing) {
                    Chooser::KafkaClient
                } else {
                    Chooser::Client
                };
                (
                    Numbering::ByRecordOfName(topic.former_producers),
                    chooser,
                    current,
                    None,
                )
            }
            Payload::Batches(_) => (
                Numbering::ByRecord,
                given.map_or(Chooser::Client, |_| Chooser::Layout),
                given.unwrap_or(current),
                None,
            ),
        };
        let (transaction, append_time_ms) = (
            write.transaction.clone(),
            topic.stamps_append_time().then(now_ms),
        );
        Ok((
            Terms {
                numbering,
                chooser,
                transaction,
                pipelining,
                append_time_ms,
                producer,
            },
            topic.era(layout_epoch).1,
        ))
    }

    /// Resolves once each share has its place in its partition's order, to a future of their outcomes.
    async fn place(
        self: &Arc<Self>,
        topic: &Arc<Topic>,
        layout_epoch: u32,
        shares: Vec<Share>,
        terms: &Terms,
        turn: Option<&Turn>,
    ) -> Result<impl Future<Output = Round> + use<>, Error> {
        if let Some(turn) = turn {
            turn.wait(layout_epoch).await;
        }
        let (since, plain, is_alone) = (
            Instant::now(),
            terms.is_plain(),
            terms.pipelining == Pipelining::Alone,
        );
        // Of several batches for one partition, one that was tried again would be overtaken by the next.
        let (may_wait, may_repeat) = (plain || is_alone, is_alone && (plain || shares.len() == 1));
        let numbering = match terms.chooser {
            Chooser::Layout if plain => Numbering::ByRequest(topic.era(layout_epoch).0 - 1),
            _ => terms.numbering,
        };
        let (mut checked, mut room_bytes) = (Vec::with_capacity(shares.len()), 0);
        for share in shares {
            let check = async {
                if topic.is_freed_since(layout_epoch, share.partition) {
                    let message = format!(
                        "it has been freed since layout epoch {layout_epoch}; go on in epoch {}",
                        topic.layout_epoch()
                    );
                    return Err(Error::new(ErrorKind::PartitionNotFound, message));
                }
                let plan = plan(topic, share.partition)?;
                let batch = self
                    .admit(topic, share.batch, terms.transaction.is_some())
                    .await?;
                let batch = terms
                    .append_time_ms
                    .map(|it| batch.appended_at(it))
                    .unwrap_or(batch);
                let routing = match Some(share.partition) < topic.partitions_in(layout_epoch) {
                    true => Routing {
                        layout_epoch,
                        chooser: terms.chooser,
                    },
                    // No seal lets this through, but a repeat is still recognised.
                    false
                        if share.partition >= topic.partition_count()
                            && batch.producer().is_some() =>
                    {
                        Routing {
                            layout_epoch: 0,
                            chooser: Chooser::Layout,
                        }
                    }
                    false => return Err(takes_no_writes(topic, layout_epoch)),
                };
                let cost = batch.bytes().len() + BATCH_OVERHEAD_BYTES;
                if self.is_prompt(plan, may_wait.then_some(since)).await? {
                    room_bytes += cost;
                    return Ok((batch, routing, None));
                }
                Ok((batch, routing, Some(self.room.take_aside(cost)?)))
            };
            checked.push((share.partition, share.record_indexes, check.await));
        }

        let admitted = checked
            .iter()
            .filter_map(|(partition, _, it)| Some((*partition, &it.as_ref().ok()?.0)));
        let ticket = match &terms.transaction {
            Some(transaction) => {
                self.ticket_for(transaction, topic, admitted.collect())
                    .await?
            }
            None => None,
        };

        let room = Arc::new(self.room.take(room_bytes).await?);
        let since = Instant::now();
        let send = |(partition, record_indexes, checked): (
            u32,
            _,
            Result<(Batch, _, Option<_>), Error>,
        )| {
            let sent = checked.and_then(|(batch, routing, aside)| {
                let first = self.partition(plan(topic, partition)?).append(
                    batch.clone(),
                    numbering,
                    routing,
                    ticket.clone(),
                );
                Ok((
                    first,
                    batch,
                    routing,
                    may_repeat.then(|| ticket.clone()),
                    aside.map_or_else(|| room.clone(), Arc::new),
                ))
            });
            let (broker, topic) = (self.clone(), topic.clone());
            async move {
                let mut refusal = None;
                let stored = async {
                    let (first, batch, routing, spare, _room) = sent?;
                    let (plan, mut outcome) = (plan(&topic, partition)?, first.await);
                    while let (Err(AppendError::Group(GroupError::Unavailable)), Some(ticket)) =
                        (&outcome, &spare)
                    {
                        let led = broker.cluster.leader_again(plan, since).await;
                        led.map_err(Error::unavailable)?;
                        outcome = broker
                            .partition(plan)
                            .append(batch.clone(), numbering, routing, ticket.clone())
                            .await;
                    }
                    match outcome {
                        Ok(_) => broker.monitor.count_write(
                            &topic.name,
                            batch.record_count().into(),
                            batch.bytes().len() as u64,
                        ),
                        Err(AppendError::Sealed(_)) if routing.layout_epoch == 0 => {
                            return Err(takes_no_writes(&topic, layout_epoch));
                        }
                        Err(AppendError::Sealed(epoch)) => {
                            refusal = Some((batch.into_bytes(), epoch))
                        }
                        Err(_) => {}
                    }
                    outcome.map_err(|error| broker.explain(plan, error))
                };
                let result = stored.await;
                (
                    BatchResult {
                        partition,
                        record_indexes,
                        result,
                    },
                    refusal,
                )
            }
        };
        let outcomes = join_all(checked.into_iter().map(send));
        turn.inspect(|it| it.note_placed(layout_epoch));
        Ok(outcomes.map(|outcomes| {
            let mut round = Round::default();
            for (result, refusal) in outcomes {
                round.refused.extend(refusal.map(|(batch, seal)| Refusal {
                    place: round.results.len(),
                    batch,
                    seal,
                }));
                round.results.push(result);
            }
            round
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
        layout_epoch: u32,
        plain: Records,
        terms: &Terms,
    ) -> Result<Vec<Share>, Error> {
        let (partitions, is_transactional) = (
            topic.partitions_in(layout_epoch).unwrap_or(1),
            terms.transaction.is_some(),
        );
        let keyless = match plain.producer {
            // A repeat must reach the same partition, through whichever node.
            Some(stamp) => (stamp.id as u32).wrapping_add_signed(stamp.sequence) % partitions,
            None => {
                let first = self.rotation.next(topic.id) % partitions;
                let is_led = |&partition: &u32| {
                    plan(topic, partition)
                        .is_ok_and(|it| self.cluster.replication().leader(it.id).is_some())
                };
                (first..partitions)
                    .chain(0..first)
                    .find(is_led)
                    .unwrap_or(first)
            }
        };
        if plain.size() < HEAVY_BYTES {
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
            AppendError::Sealed(_) => (ErrorKind::Unavailable, error.to_string()),
            AppendError::Crowded => (ErrorKind::Overloaded, error.to_string()),
            AppendError::Fenced(_) => (ErrorKind::ProducerFenced, error.to_string()),
        };
        Error::new(kind, message)
    }
}

impl Terms {
    fn is_plain(&self) -> bool {
        matches!(self.numbering, Numbering::ByRequest(_))
    }
}

fn takes_no_writes(topic: &Topic, layout_epoch: u32) -> Error {
    let last = topic.partitions_in(layout_epoch).unwrap_or(1) - 1;
    Error::new(
        ErrorKind::Draining,
        format!("it is draining, and takes no more writes; use a partition from 0 to {last}"),
    )
}
