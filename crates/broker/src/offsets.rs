//! Finds offsets, and puts questions to a partition through changes of its leader.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use millrace_cluster::Topic;
use millrace_partition::{Found, Partition, ReadError};
use millrace_record::Offset;

use crate::broker::{CONCURRENT_PARTITIONS, plan};
use crate::{Broker, Error, ErrorKind, Isolation, TopicName};

/// An offset to look for.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The first that can be read.
    Start,
    /// The one after the last that can be read.
    End,
    /// That of the first record with at least this timestamp.
    Time(i64),
    /// That of the first record with the latest timestamp.
    Latest,
}

impl Broker {
    /// Finds one offset in each of `partitions`, or in all if none is named. Confirmed leaders answer.
    pub(crate) async fn find_offsets(
        &self,
        wanted: &TopicName,
        mut partitions: Vec<u32>,
        target: Target,
        isolation: Isolation,
    ) -> Result<Vec<(u32, Result<Found, Error>)>, Error> {
        let topic = self
            .topic(wanted, partitions.iter().copied().max().unwrap_or(0), 0)
            .await?;
        if partitions.is_empty() {
            partitions.extend(0..topic.partitions.len() as u32);
        }
        let find = |partition: Partition| async move {
            let partition = partition.isolated(isolation);
            let at = |offset| Found {
                offset,
                timestamp: None,
            };
            match target {
                Target::Start => Ok(at(partition.offsets().await?.start)),
                Target::End => Ok(at(partition.offsets().await?.end)),
                Target::Time(timestamp) => partition.search(timestamp).await,
                Target::Latest => partition.latest().await,
            }
        };
        let (topic, since) = (&topic, Some(Instant::now()));
        let each = stream::iter(partitions).map(|partition| async move {
            let found = match topic.freed_at(partition) {
                Some(offset) => Ok(Found {
                    offset,
                    timestamp: None,
                }),
                None => self.ask(topic, partition, since, find).await,
            };
            (partition, found)
        });
        Ok(each.buffered(CONCURRENT_PARTITIONS).collect().await)
    }

    /// The last term up to `term` in which a partition stored anything, and the offset after its records.
    pub(crate) async fn term_end(
        &self,
        topic: &Topic,
        partition: u32,
        term: u64,
    ) -> Result<(u64, Offset), Error> {
        let find = |partition: Partition| async move { partition.term_end(term).await };
        self.ask(topic, partition, None, find).await
    }

    /// Refuses to serve a partition's records once this node has been without a majority for too long.
    pub(crate) fn check_reads(&self, topic: &Topic, partition: u32) -> Result<(), Error> {
        let checked = plan(topic, partition).and_then(|plan| {
            let contact = self.cluster.contact();
            let checked = contact
                .check_side_for_reads()
                .and(contact.check_reads(plan));
            checked.map_err(Error::unavailable)
        });
        checked.map_err(|error| error.about(topic, partition))
    }

    /// Asks a partition, and again if its leader changes. The wait for that counts from `since` or the first failure.
    pub(crate) async fn ask<T, F>(
        &self,
        topic: &Topic,
        partition: u32,
        mut since: Option<Instant>,
        call: impl Fn(Partition) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, ReadError>>,
    {
        let answer = async {
            let plan = plan(topic, partition)?;
            loop {
                match call(self.partition(plan)).await {
                    Ok(answer) => return Ok(answer),
                    Err(ReadError::Group(_)) => {
                        let since = *since.get_or_insert_with(Instant::now);
                        let led = self.cluster.leader_again(plan, since).await;
                        led.map_err(Error::unavailable)?;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        };
        let error: Error = match answer.await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        // A partition that is being deleted fails in other ways first.
        match self
            .topic(
                &TopicName {
                    name: topic.name.clone(),
                    id: Some(topic.id),
                },
                0,
                0,
            )
            .await
        {
            Err(deleted) if deleted.kind == ErrorKind::TopicNotFound => Err(deleted),
            _ => Err(error.about(topic, partition)),
        }
    }
}
