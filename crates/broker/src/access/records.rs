//! The rights that writing and reading need.

use millrace_metrics::METRICS;
use millrace_record::Offset;

use super::Access;
use crate::broker::plan;
use crate::{
    Error, Found, Gathered, Isolation, Outflow, Pipelining, ProducerState, Quota, Reader, Resource,
    Right, Target, Topic, TopicName, Wanted, Write, Written,
};

impl Access {
    /// A producer id that has never been used.
    pub async fn new_producer_id(&self) -> Result<i64, Error> {
        if !self.passes(|rules, who| rules.allows_some_write(who)) {
            return Err(self.denial(Resource::Cluster, "the right to write to any topic"));
        }
        Ok(self.broker.cluster.new_producer_id().await?)
    }

    /// Resolves once the write has its place in each partition's order, to a future of its outcome.
    ///
    /// It waits while the node has no room. After an error nothing was stored.
    pub async fn produce(
        &self,
        write: Write,
        pipelining: Pipelining,
    ) -> Result<impl Future<Output = Written> + use<>, Error> {
        self.on_topic(Right::Write, &write.topic.name)?;
        if let Some((id, _)) = &write.transaction {
            self.on_transaction(Right::Write, id)?;
        }
        let placed = self.broker.produce(write, pipelining).await;
        placed.inspect_err(|_| METRICS.refused_writes.inc())
    }

    /// A reader of one partition, from `offset` on. It checks the right again at each read.
    pub async fn reader(
        &self,
        topic: &TopicName,
        partition: u32,
        offset: Offset,
        isolation: Isolation,
    ) -> Result<Reader, Error> {
        self.on_topic(Right::Read, &topic.name)?;
        let topic = self.broker.topic(topic, partition, 0).await?;
        Ok(Reader::new(
            self.clone(),
            &topic,
            partition,
            offset,
            isolation,
        ))
    }

    /// Reads each of `wanted`, the first ones first. A failure or a partition with more than fits ends the wait.
    pub async fn gather(
        &self,
        wanted: &[Wanted],
        quota: Quota,
        outflow: &Outflow,
    ) -> Vec<Result<Gathered, Error>> {
        self.broker
            .gather(wanted, quota, outflow, |topic| {
                self.on_topic(Right::Read, &topic.name)
            })
            .await
    }

    /// Finds one offset in each of `partitions`, or in all if none is named. Confirmed leaders answer.
    pub async fn find_offsets(
        &self,
        topic: &TopicName,
        partitions: Vec<u32>,
        target: Target,
        isolation: Isolation,
    ) -> Result<Vec<(u32, Result<Found, Error>)>, Error> {
        self.on_topic(Right::Describe, &topic.name)?;
        self.broker
            .find_offsets(topic, partitions, target, isolation)
            .await
    }

    /// What a partition's confirmed leader remembers of its producers.
    pub async fn producers(
        &self,
        topic: &Topic,
        partition: u32,
    ) -> Result<Vec<ProducerState>, Error> {
        self.on_topic(Right::Read, &topic.name)?;
        let asked = self.broker.ask(topic, partition, None, |it| async move {
            it.producers(None).await
        });
        Ok(asked.await?.1)
    }

    /// The term in which a record was stored, if this node's replica has it. Whoever has found its offset may know.
    pub fn term_at(&self, topic: &Topic, partition: u32, offset: Offset) -> Option<u64> {
        let replica = self.broker.replica(plan(topic, partition).ok()?)?;
        replica.term_at(offset)
    }

    /// The last term up to `term` in which a partition stored anything, and the offset after its records.
    pub async fn term_end(
        &self,
        topic: &Topic,
        partition: u32,
        term: u64,
    ) -> Result<(u64, Offset), Error> {
        self.on_topic(Right::Describe, &topic.name)?;
        self.broker.term_end(topic, partition, term).await
    }
}
