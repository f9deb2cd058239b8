//! Lists, describes and aborts transactions from outside.

use std::fmt;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{self, Verdict, question};
use millrace_record::Offset;
use millrace_replication::GroupPlan;

use super::{Holder, MARKER_WAIT, Share};
use crate::broker::CONCURRENT_PARTITIONS;
use crate::groups::Route;
use crate::{Broker, Error, ErrorKind, Topic};

/// Where a transactional id's latest transaction stands. It prints in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the API documents them")]
pub enum Phase {
    Empty,
    Open,
    Committing,
    Aborting,
    Committed,
    Aborted,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A transactional id, and its transaction if that is unfinished.
#[derive(Clone, Debug)]
pub struct Transaction {
    /// The id and its present producer.
    pub holder: Holder,
    /// Where it stands.
    pub phase: Phase,
    /// How long one may stay open.
    pub timeout: Duration,
    /// When it was opened.
    pub started_ms: Option<i64>,
    /// The same, also once it has finished, if its producer is a Kafka client.
    pub last_started_ms: Option<i64>,
    /// Its partitions.
    pub shares: Vec<Share>,
    /// The groups that it has offsets for.
    pub groups: Vec<String>,
    /// Its producer's id, which a successor does not share, and its serial.
    key: (i64, u64),
}

/// What a transaction keeps from the readers of one partition.
#[derive(Clone, Debug)]
pub struct Holdup {
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// Its first record there, unless it has none or has had its marker.
    pub first_offset: Option<Offset>,
    /// The next offset to be written, if the partition has a leader.
    pub end: Option<Offset>,
}

impl Transaction {
    fn of((name, id): (String, wire::TransactionalId)) -> Self {
        let phase = match (id.transaction.as_ref().map(|it| it.verdict()), id.verdict()) {
            (Some(Verdict::None), _) => Phase::Open,
            (Some(Verdict::Committed), _) => Phase::Committing,
            (Some(Verdict::Aborted), _) => Phase::Aborting,
            (None, Verdict::None) => Phase::Empty,
            (None, Verdict::Committed) => Phase::Committed,
            (None, Verdict::Aborted) => Phase::Aborted,
        };
        let started_ms = id.transaction.as_ref().map(|it| it.started_ms);
        let unfinished = id.transaction.unwrap_or_default();
        Self {
            holder: Holder::of(&name, id.producer),
            phase,
            timeout: Duration::from_millis(id.timeout_ms.into()),
            started_ms,
            last_started_ms: id.started_ms.or(started_ms),
            shares: unfinished.shares,
            groups: unfinished.groups,
            key: (
                unfinished.producer.unwrap_or_default().id,
                unfinished.serial,
            ),
        }
    }

    /// How many partitions it has.
    pub fn partition_count(&self) -> usize {
        self.shares.iter().map(|share| share.indexes.len()).sum()
    }
}

impl Broker {
    pub(crate) async fn transaction(&self, id: &str) -> Result<Transaction, Error> {
        let mut reply = self
            .route_of_id(id)
            .await?
            .ask(question::Kind::DescribeTransaction(wire::Describe {}))
            .await?;
        reply
            .transactional_ids
            .pop_first()
            .map(Transaction::of)
            .ok_or_else(|| {
                let message = format!(
                    "transactional id {id:?} does not exist; see `millrace transaction list --all`"
                );
                Error::new(ErrorKind::TransactionNotFound, message)
            })
    }

    pub(crate) async fn transactions(
        &self,
        shards: &[GroupPlan],
        after: &str,
        limit: usize,
        only_unfinished: bool,
    ) -> Result<Vec<Transaction>, Error> {
        let list = wire::ListTransactions {
            limit: limit as u32,
            only_unfinished,
        };
        let pages = shards.iter().map(|plan| async move {
            let route = Route {
                broker: self,
                group: after,
                plan: plan.clone(),
            };
            route.ask(question::Kind::ListTransactions(list)).await
        });
        let pages = try_join_all(Vec::from_iter(pages)).await?.into_iter();
        let mut ids = Vec::from_iter(pages.flat_map(|page| page.transactional_ids));
        ids.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(ids.into_iter().take(limit).map(Transaction::of).collect())
    }

    pub(crate) async fn holdups(&self, transaction: &Transaction) -> Result<Vec<Holdup>, Error> {
        let (catalog, (producer_id, serial), mut asked) =
            (self.cluster.catalog().await?, transaction.key, Vec::new());
        for share in &transaction.shares {
            let topic = catalog
                .topic(&share.name)
                .filter(|it| it.serial() == share.topic);
            for &partition in &share.indexes {
                let Some(way) = topic
                    .as_ref()
                    .and_then(|it| it.partitions.get(partition as usize))
                    .map(|plan| self.partition(plan))
                else {
                    continue;
                };
                asked.push(async move {
                    let (end, producers) = way.producers(Some(producer_id)).await.ok().unzip();
                    let open = producers
                        .into_iter()
                        .flatten()
                        .find_map(|it| it.open.filter(|it| it.serial == serial));
                    Holdup {
                        topic: share.name.clone(),
                        partition,
                        first_offset: open.map(|it| it.first_offset),
                        end,
                    }
                });
            }
        }
        Ok(stream::iter(asked)
            .buffered(CONCURRENT_PARTITIONS)
            .collect()
            .await)
    }

    pub(crate) async fn abort_transaction(&self, id: &str) -> Result<bool, Error> {
        self.abort(&self.transaction(id).await?).await
    }

    /// Aborts the whole of the transaction that a producer has open in a partition, if it has one.
    ///
    /// One that its coordinator does not know is left to `orphans`.
    pub(crate) async fn abort_in_partition(
        &self,
        topic: &Topic,
        partition: u32,
        (producer_id, epoch): (i64, i16),
    ) -> Result<(), Error> {
        let asked = self.ask(topic, partition, None, |it| async move {
            it.producers(Some(producer_id)).await
        });
        let producers = asked.await?.1;
        let Some(producer) = producers.into_iter().find(|it| it.id == producer_id) else {
            return Ok(());
        };
        if epoch < producer.epoch {
            let message = format!(
                "the producer has moved on to epoch {}; give that",
                producer.epoch
            );
            return Err(Error::new(ErrorKind::ProducerFenced, message));
        }
        let Some(open) = producer.open else {
            return Ok(());
        };
        let transaction = self.transaction(&open.transactional_id).await?;
        if transaction.key != (producer_id, open.serial) {
            return Ok(());
        }
        if self.abort(&transaction).await? || transaction.phase == Phase::Aborting {
            return Ok(());
        }
        let message = "the transaction has its verdict; see `millrace transaction describe`";
        Err(Error::new(ErrorKind::TransactionState, message))
    }

    /// Returns whether it was still open.
    async fn abort(&self, transaction: &Transaction) -> Result<bool, Error> {
        let route = self
            .route_of_id(&transaction.holder.transactional_id)
            .await?;
        if transaction.phase != Phase::Open {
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
