//! Brings each batch of a write to its partition, under one layout epoch.
//!
//! A write that the node has no memory budget to queue is refused whole, before any batch is appended. Otherwise:
//!
//! 1. A Kafka client pipelines write A and then write B, both with a batch for partition 1.
//! 2. A's batch grows in the topic's codec, finds the budget used up, and is refused alone.
//! 3. Write A itself has not failed, so the connection goes on. Budget comes free, and B is appended to partition 1.
//! 4. The client retries the refused batch. The batch lands behind B, and a key's records are out of order.
//!
//! When a whole write is refused, the Kafka front closes the connection instead, and B is not appended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use millrace_cluster::{Deadline, Repeat, Topic};
use millrace_error::{Error, ErrorKind};
use millrace_partition::{AppendError, Appended, Checks, Chooser, Numbering, Routing};
use millrace_record::{Batch, Offset};
use millrace_replication::GroupPlan;
use millrace_topics::plan;
use tokio::sync::OwnedSemaphorePermit;

use super::ordering::QueuePlace;
use super::packing::PartitionBatch;
use super::{Appender, BATCH_OVERHEAD_BYTES, BatchResult, Pipelining, WriteOptions};

/// No seal lets this routing through, but the partition still recognises a repeat.
const ONLY_IF_REPEAT: Routing = Routing {
    layout_epoch: 0,
    chooser: Chooser::Layout,
};

/// Which part of the memory budget a batch takes while in flight.
enum Space {
    /// The write's permit from the main budget.
    Prompt,
    /// The permit that the write awaits from the budget set aside for slow partitions.
    Behind,
    /// A permit of the batch's own, from the budget set aside for slow partitions.
    Aside(OwnedSemaphorePermit),
}

/// What became of one attempt at a write.
#[derive(Default)]
pub struct Attempt {
    pub results: Vec<BatchResult>,
    pub refused: Vec<SealedBatch>,
}

/// A batch that a seal has refused.
pub struct SealedBatch {
    /// The batch's index among its attempt's results.
    pub place: usize,
    pub batch: Bytes,
    /// The seal's layout epoch.
    pub seal: u32,
}

impl FromIterator<(BatchResult, Option<(Bytes, u32)>)> for Attempt {
    fn from_iter<I: IntoIterator<Item = (BatchResult, Option<(Bytes, u32)>)>>(outcomes: I) -> Self {
        let mut attempt = Self::default();
        for (place, (result, refusal)) in outcomes.into_iter().enumerate() {
            let sealed = refusal.map(|(batch, seal)| SealedBatch { place, batch, seal });
            attempt.refused.extend(sealed);
            attempt.results.push(result);
        }
        attempt
    }
}

impl Appender {
    /// Resolves once each batch has its place in its partition's order, to a future of their outcomes.
    pub(super) async fn place(
        self: &Arc<Self>,
        topic: &Arc<Topic>,
        layout_epoch: u32,
        parts: Vec<PartitionBatch>,
        options: &WriteOptions,
        turn: Option<&QueuePlace>,
    ) -> Result<impl Future<Output = Attempt> + use<>, Error> {
        if let Some(turn) = turn {
            turn.wait(layout_epoch).await;
        }
        let plain = options.is_plain();
        let is_alone = options.pipelining == Pipelining::Alone;
        let waits_since = (plain || is_alone).then(Instant::now);
        // Of several batches for one partition, a retried batch would be overtaken by the next batch.
        let repeat = match is_alone && (plain || parts.len() == 1) {
            true => Repeat::IfUnled,
            false => Repeat::Never,
        };
        let numbering = match options.chooser {
            Chooser::Layout if plain => Numbering::ByRequest(topic.era(layout_epoch).0 - 1),
            _ => options.numbering,
        };
        let mut checked = Vec::with_capacity(parts.len());
        let mut budget_bytes = 0;
        let mut aside_bytes = 0;
        // A batch may grow in its topic's codec, beyond what the write has been counted for so far.
        let mut growth = Vec::new();
        let min_copies = |partition| {
            let plan = plan(topic, partition).ok();
            topic.min_copies(plan.filter(|_| options.wants_copies)?)
        };
        for part in parts {
            let partition = part.partition;
            let sent_bytes = part.batch.len();
            let check = async {
                let checking = self.check(topic, layout_epoch, partition, part.batch, options);
                let (batch, routing, checks) = checking.await?;
                let cost = batch.bytes().len() + BATCH_OVERHEAD_BYTES;
                let plan = plan(topic, partition)?;
                let min_copies = min_copies(partition);
                let space = if self.is_prompt(plan, waits_since, min_copies).await? {
                    budget_bytes += cost;
                    Space::Prompt
                } else if options.chooser == Chooser::KafkaClient {
                    aside_bytes += cost;
                    Space::Behind
                } else {
                    Space::Aside(self.budget.take_aside(cost)?)
                };
                Ok::<_, Error>((batch, routing, checks, space))
            };
            let verdict = check.await;
            if let Ok((batch, ..)) = &verdict
                && batch.bytes().len() > sent_bytes
            {
                // A failure refuses the whole write, so that no later write overtakes a part. See the scenario above.
                growth.push(self.budget.queue(batch.bytes().len() - sent_bytes)?);
            }
            checked.push((partition, part.record_indexes, verdict));
        }

        let admitted = checked.iter();
        let admitted = admitted.filter_map(|(index, _, it)| Some((*index, &it.as_ref().ok()?.0)));
        let token = match &options.transaction {
            Some(id) => self.token_for(id, topic, admitted.collect()).await?,
            None => None,
        };

        let aside = match aside_bytes {
            0 => None,
            bytes => Some(Arc::new(self.budget.await_aside(bytes).await?)),
        };
        let budget = Arc::new(self.budget.take(budget_bytes).await?);
        let since = Some(Instant::now());
        let timeout = options.timeout;
        let checked = checked.into_iter();
        let outcomes = checked.map(|(partition, record_indexes, checked)| {
            let sent = checked.and_then(|(batch, routing, checks, space)| {
                let way = self.partitions.partition(plan(topic, partition)?);
                let kept = batch.clone();
                let token = token.clone();
                let append = move || {
                    let batch = kept.clone();
                    let token = token.clone();
                    way.append(batch, numbering, routing, checks, token, timeout)
                };
                let budget = match space {
                    Space::Prompt => Some(budget.clone()),
                    Space::Behind => aside.clone(),
                    Space::Aside(own) => Some(Arc::new(own)),
                };
                // The first append starts here and now, which gives the batch its place in the partition's order.
                Ok((Some(append()), append, batch, routing, budget))
            });
            let appender = self.clone();
            let topic = topic.clone();
            let min_copies = min_copies(partition);
            async move {
                let mut refusal = None;
                let stored = async {
                    let (mut first, append, batch, routing, _budget) = sent?;
                    let attempt = |_| {
                        let appending = first.take().unwrap_or_else(&append);
                        appending.map(|outcome| match outcome {
                            Err(AppendError::Sealed(epoch)) => Ok(Err(epoch)),
                            outcome => outcome.map(Ok),
                        })
                    };
                    let router = &appender.router;
                    let plan = plan(&topic, partition)?;
                    let deadline = Deadline::Election(since);
                    match router.call(plan, repeat, deadline, attempt).await? {
                        Ok(appended) if appended.overlap.is_some() => Ok(appended),
                        Ok(appended) => {
                            let records = batch.record_count().into();
                            let bytes = batch.bytes().len() as u64;
                            appender.traffic.count_write(&topic.name, records, bytes);
                            Ok(appended)
                        }
                        Err(_) if routing.layout_epoch == ONLY_IF_REPEAT.layout_epoch => {
                            Err(takes_no_writes(&topic, layout_epoch))
                        }
                        Err(seal) => {
                            refusal = Some((batch.into_bytes(), seal));
                            Err(AppendError::Sealed(seal).into())
                        }
                    }
                };
                let stored = stored.await;
                let first_timestamp = stored.as_ref().ok().and_then(|it| it.first_timestamp);
                let overlap = stored.as_ref().ok().and_then(|it| it.overlap);
                let result = match (stored, min_copies) {
                    // By now the batch has left the budget, so a slow replica holds up no other partition.
                    (Ok(stored), Some(count)) => {
                        Box::pin(appender.await_copies(&topic, partition, stored, count, timeout))
                            .await
                    }
                    (stored, _) => stored.map(|it| it.offset),
                };
                let result = BatchResult {
                    partition,
                    record_indexes,
                    result,
                    first_timestamp,
                    overlap,
                };
                (result, refusal)
            }
        });
        let outcomes = join_all(outcomes);
        turn.inspect(|it| it.note_placed(layout_epoch));
        Ok(outcomes.map(Attempt::from_iter))
    }

    async fn check(
        &self,
        topic: &Topic,
        layout_epoch: u32,
        partition: u32,
        bytes: Bytes,
        options: &WriteOptions,
    ) -> Result<(Batch, Routing, Checks), Error> {
        if topic.is_freed_since(layout_epoch, partition) {
            let message = format!(
                "it has been freed since layout epoch {layout_epoch}; go on in epoch {}",
                topic.layout_epoch()
            );
            return Err(Error::new(ErrorKind::PartitionNotFound, message));
        }
        plan(topic, partition)?;
        let (batch, checks) = self.admit(topic, bytes, options).await?;
        let stamped = options.append_time_ms.map(|it| batch.appended_at(it));
        let batch = stamped.unwrap_or(batch);
        if Some(partition) < topic.partitions_in(layout_epoch) || may_enter_draining(options) {
            let chooser = options.chooser;
            let routing = Routing {
                layout_epoch,
                chooser,
            };
            Ok((batch, routing, checks))
        } else if partition >= topic.partition_count() && batch.producer().is_some() {
            Ok((batch, ONLY_IF_REPEAT, checks))
        } else {
            Err(takes_no_writes(topic, layout_epoch))
        }
    }

    /// Whether a majority of a partition keeps up. With `since`, waits for an election.
    ///
    /// Fails if fewer than `min_copies` replicas are in sync.
    async fn is_prompt(
        &self,
        plan: &GroupPlan,
        since: Option<Instant>,
        min_copies: Option<u32>,
    ) -> Result<bool, Error> {
        let leader = match since {
            Some(since) => self.router.leader(plan, since).await?,
            None => {
                let leader = self.replication.leader(plan.id);
                leader.ok_or_else(|| Error::unavailable(self.router.why_unled(plan)))?
            }
        };
        let in_sync = leader.in_sync.len();
        if let Some(count) = min_copies.filter(|&it| it as usize > in_sync) {
            let message = format!(
                "only {in_sync} of its replicas are in sync, and the topic's min.insync.replicas asks for {count}; see `millrace cluster status`, or lower that setting"
            );
            return Err(Error::new(ErrorKind::TooFewInSync, message));
        }
        Ok(leader.is_prompt)
    }

    /// Returns the offset of a committed batch once `count` replicas have fsynced the batch's Raft entry.
    async fn await_copies(
        &self,
        topic: &Topic,
        partition: u32,
        Appended { offset, index, .. }: Appended,
        count: u32,
        timeout: Option<Duration>,
    ) -> Result<Offset, Error> {
        let replication = &self.replication;
        let group = plan(topic, partition)?.id;
        if replication.await_copies(group, index, count, timeout).await {
            return Ok(offset);
        }
        let message = format!(
            "the batch is stored, but not yet on the {count} replicas that the topic's min.insync.replicas asks for; see `millrace cluster status`"
        );
        Err(Error::new(ErrorKind::TooFewCopies, message))
    }
}

/// Kafka's protocol cannot mark a partition as read-only, so Kafka's producers write to every partition listed.
pub(super) fn may_enter_draining(options: &WriteOptions) -> bool {
    options.chooser == Chooser::KafkaClient && options.is_checked
}

pub fn takes_no_writes(topic: &Topic, layout_epoch: u32) -> Error {
    let last = topic.partitions_in(layout_epoch).unwrap_or(1) - 1;
    let message =
        format!("it is draining, and takes no more writes; use a partition from 0 to {last}");
    Error::new(ErrorKind::Draining, message)
}
