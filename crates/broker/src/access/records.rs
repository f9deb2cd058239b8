//! The rights needed to write and read records.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use millrace_auth::Principal;
use millrace_budget::{ReceiveBudget, SendBudget};
use millrace_cluster::Right::{Describe, Read};
use millrace_cluster::{ProducerIds, Resource, Right, Topic};
use millrace_error::Error;
use millrace_metrics::METRICS;
use millrace_partition::{Isolation, Partition};
use millrace_record::Offset;
use millrace_topics::{Fetcher, Partitions, Reader, Target, TopicName, plan};
use tokio::sync::watch;

use crate::produce::Appender;
use crate::{
    FetchLimits, Found, Gathered, Interruption, Pipelining, ProducerState, Publication, Wanted,
    Write, Written,
};

/// What one caller can do with records.
#[derive(Clone, Copy)]
pub struct RecordsApi<'a> {
    pub(super) who: &'a Principal,
    pub(super) producer_ids: &'a ProducerIds,
    pub(super) partitions: &'a Partitions,
    pub(super) appender: &'a Arc<Appender>,
    pub(super) fetcher: &'a Arc<Fetcher>,
}

impl<'a> RecordsApi<'a> {
    /// A producer id that has never been used.
    pub async fn new_producer_id(self) -> Result<i64, Error> {
        if !self.who.passes(|rules, who| rules.allows_some_write(who)) {
            let lack = "the right to write to any topic";
            return Err(self.who.denial(Resource::Cluster, lack));
        }
        self.producer_ids.new_producer_id().await
    }

    /// Resolves once the write has its place in each partition's order, to a future of its outcome.
    ///
    /// Waits while the node's memory budget is used up. After an error nothing was stored.
    pub async fn produce(
        self,
        write: Write,
        pipelining: Pipelining,
    ) -> Result<impl Future<Output = Written> + use<>, Error> {
        let who = self.who;
        who.require(Right::Write, Resource::Topic, &write.topic.name)?;
        if let Some((id, _)) = &write.transaction {
            who.require(Right::Write, Resource::Transaction, id)?;
        }
        let placed = self.appender.produce(write, pipelining).await;
        placed.inspect_err(|_| METRICS.refused_writes.inc())
    }

    /// Stores a stream of numbered records, and keeps `acknowledged` at the number before which all are stored.
    ///
    /// Ends once `messages` has ended or failed, and all records before that are stored.
    pub async fn publish(
        self,
        mut messages: impl Stream<Item = Result<Publication, Error>> + Unpin,
        receive_budget: &ReceiveBudget,
        acknowledged: &watch::Sender<u64>,
    ) -> Result<(), Interruption> {
        let who = self.who;
        let Some(first) = messages.try_next().await? else {
            return Ok(());
        };
        let mut revocation = who.revocation();
        who.require(Right::Write, Resource::Topic, &first.topic)?;
        revocation.add(Right::Write, Resource::Topic, &first.topic);
        let rest = stream::unfold(
            (messages, revocation),
            |(mut messages, mut revocation)| async move {
                let next = tokio::select! {
                    biased;
                    lack = revocation.happens() => Err(lack),
                    message = messages.next() => message?,
                };
                Some((next, (messages, revocation)))
            },
        );
        let appender = self.appender;
        appender
            .publish(first, pin!(rest), receive_budget, acknowledged)
            .await
    }

    /// A reader of one partition, from `offset` on. The reader checks the right again before each read.
    pub async fn reader(
        self,
        topic: &TopicName,
        partition: u32,
        offset: Offset,
        isolation: Isolation,
    ) -> Result<Reader, Error> {
        self.who.require(Read, Resource::Topic, &topic.name)?;
        let topic = self.partitions.topic(topic, partition, 0).await?;
        let fetcher = self.fetcher.clone();
        let check = self.who.read_check();
        let reader = Reader::new(fetcher, check, &topic, partition, offset, isolation);
        Ok(reader)
    }

    /// Whether a partition has a committed record in `offsets`, and not only markers and aborted or removed records.
    pub async fn has_record(
        self,
        topic: &TopicName,
        partition: u32,
        offsets: Range<Offset>,
        send_budget: &SendBudget,
    ) -> Result<bool, Error> {
        self.who.require(Read, Resource::Topic, &topic.name)?;
        let topic = self.partitions.topic(topic, partition, 0).await?;
        let next = self.fetcher.next_record(
            &topic,
            partition,
            offsets,
            Isolation::Committed,
            Some(send_budget),
        );
        Ok(next.await?.exists)
    }

    /// Reads each of `wanted`, the first ones first. A failure or a partition with more than fits ends the wait.
    pub async fn gather(
        self,
        wanted: &[Wanted],
        limits: FetchLimits,
        send_budget: &SendBudget,
    ) -> Vec<Result<Gathered, Error>> {
        let allow = |topic: &Topic| self.who.require(Read, Resource::Topic, &topic.name);
        let gathering = self.fetcher.gather(wanted, limits, send_budget, allow);
        gathering.await
    }

    /// Finds one offset in each of `partitions`, or in all if none is named. The answers are linearizable.
    pub async fn find_offsets(
        self,
        topic: &TopicName,
        partitions: Vec<u32>,
        target: Target,
        isolation: Isolation,
    ) -> Result<Vec<(u32, Result<Found, Error>)>, Error> {
        self.who.require(Describe, Resource::Topic, &topic.name)?;
        self.partitions
            .find_offsets(topic, partitions, target, isolation)
            .await
    }

    /// What a partition's confirmed leader remembers of its producers.
    pub async fn producers(
        self,
        topic: &Topic,
        partition: u32,
    ) -> Result<Vec<ProducerState>, Error> {
        self.who.require(Read, Resource::Topic, &topic.name)?;
        let ask = |it: Partition| async move { it.producers(None).await };
        Ok(self.partitions.ask(topic, partition, None, ask).await?.1)
    }

    /// The term in which a record was stored, if this node's replica has the record. Whoever has the offset may know.
    pub fn term_at(self, topic: &Topic, partition: u32, offset: Offset) -> Option<u64> {
        let replica = self.partitions.replica(plan(topic, partition).ok()?)?;
        replica.term_at(offset)
    }

    /// The last term up to `term` in which a partition stored anything, and the offset after its records.
    pub async fn term_end(
        self,
        topic: &Topic,
        partition: u32,
        term: u64,
    ) -> Result<(u64, Offset), Error> {
        self.who.require(Describe, Resource::Topic, &topic.name)?;
        self.partitions.term_end(topic, partition, term).await
    }
}
