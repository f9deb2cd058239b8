//! Lists, describes and aborts transactions from outside.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use millrace_cluster::Freshness::Local;
use millrace_cluster::{MetadataClient, Topic};
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{self, EnlistedTopic, Verdict, question};
use millrace_error::{Error, ErrorKind};
use millrace_groups::{Listing, Shards};
use millrace_partition::Partition;
use millrace_record::Offset;
use millrace_topics::{CONCURRENT_PARTITIONS, Partitions, plan};

use crate::Holder;
use crate::steps::{IdRoute, MARKER_WAIT};

/// Where a transactional id's latest transaction stands. It prints in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the API documents them")]
pub enum TransactionPhase {
    Empty,
    Open,
    Committing,
    Aborting,
    Committed,
    Aborted,
}

impl fmt::Display for TransactionPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A transactional id, and its transaction if that is unfinished.
#[derive(Clone, Debug)]
pub struct Transaction {
    /// The id and its present producer.
    pub holder: Holder,
    /// Where the latest transaction stands.
    pub phase: TransactionPhase,
    /// How long a transaction may stay open.
    pub timeout: Duration,
    /// When the unfinished transaction was opened.
    pub started_ms: Option<i64>,
    /// Like `started_ms`, but kept after the transaction has finished if the producer is a Kafka client.
    pub last_started_ms: Option<i64>,
    /// The transaction's partitions.
    pub topics: Vec<EnlistedTopic>,
    /// The groups that the transaction has offsets for.
    pub groups: Vec<String>,
    /// The producer's id, which a successor does not share, and the transaction's serial.
    key: (i64, u64),
}

/// What a transaction keeps from the readers of one partition.
#[derive(Clone, Debug)]
pub struct Holdup {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// The transaction's first offset in the partition, unless the partition has no such record or has the marker.
    pub first_offset: Option<Offset>,
    /// The next offset to be written, if the partition has a leader.
    pub end: Option<Offset>,
}

impl Transaction {
    fn of((name, id): (String, wire::TransactionalId)) -> Self {
        let phase = match (id.transaction.as_ref().map(|it| it.verdict()), id.verdict()) {
            (Some(Verdict::None), _) => TransactionPhase::Open,
            (Some(Verdict::Committed), _) => TransactionPhase::Committing,
            (Some(Verdict::Aborted), _) => TransactionPhase::Aborting,
            (None, Verdict::None) => TransactionPhase::Empty,
            (None, Verdict::Committed) => TransactionPhase::Committed,
            (None, Verdict::Aborted) => TransactionPhase::Aborted,
        };
        let started_ms = id.transaction.as_ref().map(|it| it.started_ms);
        let unfinished = id.transaction.unwrap_or_default();
        let producer_id = unfinished.producer.unwrap_or_default().id;
        Self {
            holder: Holder::of(&name, id.producer),
            phase,
            timeout: Duration::from_millis(id.timeout_ms.into()),
            started_ms,
            last_started_ms: id.started_ms.or(started_ms),
            topics: unfinished.topics,
            groups: unfinished.groups,
            key: (producer_id, unfinished.serial),
        }
    }

    /// How many partitions the transaction has.
    pub fn partition_count(&self) -> usize {
        self.topics.iter().map(|topic| topic.indexes.len()).sum()
    }
}

/// Lists, describes and aborts transactions.
#[allow(missing_docs, reason = "the types say it")]
pub struct TransactionAdmin {
    pub metadata: Arc<MetadataClient>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
}

impl TransactionAdmin {
    /// A transactional id, and its unfinished transaction.
    pub async fn transaction(&self, id: &str) -> Result<Transaction, Error> {
        let route = IdRoute::new(&self.shards, id).await?;
        let describe = question::Kind::DescribeTransaction(wire::Describe {});
        let found = route.0.ask(describe).await?.transactional_ids.pop_first();
        found.map(Transaction::of).ok_or_else(|| {
            let message = format!(
                "transactional id {id:?} does not exist; see `millrace transaction list --all`"
            );
            Error::new(ErrorKind::TransactionNotFound, message)
        })
    }

    /// A page of the transactional ids that pass `is_seen`, in order.
    pub async fn list(
        &self,
        listing: Listing<'_>,
        only_unfinished: bool,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<Vec<Transaction>, Error> {
        let question = |limit| {
            question::Kind::ListTransactions(wire::ListTransactions {
                limit,
                only_unfinished,
            })
        };
        let named = |reply: wire::Reply| reply.transactional_ids;
        let ids = self.shards.list(listing, question, named, is_seen).await?;
        Ok(ids.into_iter().map(Transaction::of).collect())
    }

    /// What a transaction keeps from readers in each of its partitions. Waits for no election.
    pub async fn holdups(&self, transaction: &Transaction) -> Result<Vec<Holdup>, Error> {
        let catalog = self.metadata.catalog(Local).await?;
        let (producer_id, serial) = transaction.key;
        let mut asked = Vec::new();
        for enlisted in &transaction.topics {
            let topic = catalog.resolve(&enlisted.name, enlisted.topic).found();
            for &partition in &enlisted.indexes {
                let plan = topic.as_ref().and_then(|it| plan(it, partition).ok());
                let Some(way) = plan.map(|plan| self.partitions.partition(plan)) else {
                    continue;
                };
                asked.push(async move {
                    let (end, producers) = way.producers(Some(producer_id)).await.ok().unzip();
                    let mut producers = producers.into_iter().flatten();
                    let open = producers.find_map(|it| it.open.filter(|it| it.serial == serial));
                    Holdup {
                        topic: enlisted.name.clone(),
                        partition,
                        first_offset: open.map(|it| it.first_offset),
                        end,
                    }
                });
            }
        }
        let holdups = stream::iter(asked).buffered(CONCURRENT_PARTITIONS);
        Ok(holdups.collect().await)
    }

    /// Aborts an id's open transaction as its timeout would, and returns whether it had one.
    pub async fn abort_transaction(&self, id: &str) -> Result<bool, Error> {
        self.abort(&self.transaction(id).await?).await
    }

    /// Aborts the whole of the transaction that a producer has open in a partition, if it has one.
    ///
    /// A transaction that its coordinator does not know is left to the [`OrphanSweeper`](crate::OrphanSweeper).
    pub async fn abort_in_partition(
        &self,
        topic: &Topic,
        partition: u32,
        (producer_id, epoch): (i64, i16),
    ) -> Result<(), Error> {
        let ask = |it: Partition| async move { it.producers(Some(producer_id)).await };
        let (_, producers) = self.partitions.ask(topic, partition, None, ask).await?;
        let Some(producer) = producers.into_iter().find(|it| it.id == producer_id) else {
            return Ok(());
        };
        if epoch < producer.epoch {
            let present = producer.epoch;
            let message = format!("the producer has moved on to epoch {present}; give that");
            return Err(Error::new(ErrorKind::ProducerFenced, message));
        }
        let Some(open) = producer.open else {
            return Ok(());
        };
        let transaction = self.transaction(&open.transactional_id).await?;
        if transaction.key != (producer_id, open.serial) {
            return Ok(());
        }
        if self.abort(&transaction).await? || transaction.phase == TransactionPhase::Aborting {
            return Ok(());
        }
        let message = "the transaction has its verdict; see `millrace transaction describe`";
        Err(Error::new(ErrorKind::TransactionState, message))
    }

    /// Returns whether the transaction was still open.
    async fn abort(&self, transaction: &Transaction) -> Result<bool, Error> {
        let route = IdRoute::new(&self.shards, &transaction.holder.transactional_id).await?;
        if transaction.phase != TransactionPhase::Open {
            return Ok(false);
        }
        match route.step(Step::Abort(transaction.key.1), 0, false).await {
            Err(ended) if ended.kind == ErrorKind::TransactionAborted => return Ok(false),
            aborted => aborted?,
        };
        _ = route.settle(MARKER_WAIT, None).await;
        Ok(true)
    }
}
