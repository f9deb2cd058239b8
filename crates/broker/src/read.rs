//! Reads records, and finds offsets.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use millrace_cluster::Topic;
use millrace_partition::{Found, Partition, ReadError};
use millrace_record::{Batch, Compression, MAX_BATCH_BYTES, Offset, Record, Records};

use crate::broker::{CONCURRENT_PARTITIONS, plan};
use crate::packing::record_size;
use crate::{Broker, Error, ErrorKind, TopicName};

/// A waiting reader looks this often whether its topic still exists and its node is still in sync.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// An offset to look for.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The first that can be read.
    Start,
    /// The next to be written.
    End,
    /// That of the first record with at least this timestamp.
    Time(i64),
}

impl Broker {
    /// A reader of one partition, from `offset` on.
    pub async fn reader(
        self: &Arc<Self>,
        topic: &TopicName,
        partition: u32,
        offset: Offset,
    ) -> Result<Reader, Error> {
        let id = Some(self.topic(topic, partition, 0).await?.id);
        let topic = TopicName {
            name: topic.name.clone(),
            id,
        };
        Ok(Reader {
            broker: self.clone(),
            topic,
            partition,
            offset,
            fetched: VecDeque::new(),
            unpacking: None,
        })
    }

    /// Finds one offset in each of `partitions`, or in all if none is named. Confirmed leaders answer.
    pub async fn find_offsets(
        &self,
        wanted: &TopicName,
        mut partitions: Vec<u32>,
        target: Target,
    ) -> Result<Vec<(u32, Result<Found, Error>)>, Error> {
        let topic = self
            .topic(wanted, partitions.iter().copied().max().unwrap_or(0), 0)
            .await?;
        if partitions.is_empty() {
            partitions.extend(0..topic.partitions.len() as u32);
        }
        let find = |partition: Partition| async move {
            let at = |offset| Found {
                offset,
                timestamp: None,
            };
            match target {
                Target::Start => Ok(at(partition.offsets().await?.start)),
                Target::End => Ok(at(partition.offsets().await?.end)),
                Target::Time(timestamp) => partition.search(timestamp).await,
            }
        };
        let (topic, since) = (&topic, Some(Instant::now()));
        let each = stream::iter(partitions).map(|partition| async move {
            (partition, self.ask(topic, partition, since, find).await)
        });
        Ok(each.buffered(CONCURRENT_PARTITIONS).collect().await)
    }

    /// Asks a partition, and again if its leader changes. The wait for that counts from `since` or the first failure.
    async fn ask<T, F>(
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
            let mut term = self
                .cluster
                .replication()
                .leader(plan.id)
                .map_or(0, |leader| leader.term);
            loop {
                match call(self.partition(plan)).await {
                    Ok(answer) => return Ok(answer),
                    Err(error @ ReadError::OutOfRange { .. }) => {
                        return Err(Error::new(ErrorKind::OffsetOutOfRange, error.to_string()));
                    }
                    Err(ReadError::Damaged(damage)) => {
                        return Err(Error::new(ErrorKind::Damaged, damage));
                    }
                    Err(ReadError::Group(_)) => {
                        term = self
                            .leader_term(plan, term, *since.get_or_insert_with(Instant::now))
                            .await?
                    }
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

/// A place in one partition. It holds at most one read's batches and one batch's records.
pub struct Reader {
    broker: Arc<Broker>,
    topic: TopicName,
    partition: u32,
    offset: Offset,
    fetched: VecDeque<Batch>,
    unpacking: Option<Peekable<Records>>,
}

impl Reader {
    /// The offset that it reads next.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// The next batches, up to `max_bytes` unless the first is larger. None, if there were none for `wait`.
    pub async fn batches(&mut self, max_bytes: u32, wait: Duration) -> Result<Vec<Batch>, Error> {
        let batches = self.fetch(max_bytes, wait).await?;
        self.offset = batches.last().map_or(self.offset, Batch::end_offset);
        Ok(batches)
    }

    /// The same for plain records. Use a reader for one or the other.
    pub async fn records(
        &mut self,
        max_bytes: u32,
        wait: Duration,
    ) -> Result<Vec<(Offset, Record)>, Error> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        loop {
            while let Some(unpacking) = &mut self.unpacking
                && let Some(next) = unpacking.peek()
            {
                let (offset, record) = next
                    .as_ref()
                    .map_err(|error| Error::new(ErrorKind::Damaged, error.to_string()))?;
                if *offset >= self.offset {
                    bytes += record_size(record);
                    if bytes > max_bytes as usize && !records.is_empty() {
                        return Ok(records);
                    }
                    self.offset = offset + 1;
                    records.extend(unpacking.next().and_then(Result::ok));
                } else {
                    unpacking.next();
                }
            }
            self.unpacking = None;
            if self.fetched.is_empty() && records.is_empty() {
                self.fetched = self.fetch(max_bytes, wait).await?.into();
            }
            let Some(batch) = self.fetched.pop_front() else {
                return Ok(records);
            };
            let unpacked = match batch.compression() {
                Compression::None => batch.records(MAX_BATCH_BYTES),
                _ => {
                    self.broker
                        .heavy(move || batch.records(MAX_BATCH_BYTES))
                        .await?
                }
            };
            self.unpacking = Some(
                unpacked
                    .map_err(|error| Error::new(ErrorKind::Damaged, error.to_string()))?
                    .peekable(),
            );
        }
    }

    async fn fetch(&self, max_bytes: u32, wait: Duration) -> Result<Vec<Batch>, Error> {
        let (offset, started) = (self.offset, Instant::now());
        let left = || wait.saturating_sub(started.elapsed());
        loop {
            let topic = self.broker.topic(&self.topic, self.partition, 0).await?;
            let read = |partition: Partition| async move {
                partition
                    .read(offset, max_bytes, left().min(LOOK_AGAIN))
                    .await
            };
            let batches = self.broker.ask(&topic, self.partition, None, read).await?;
            if !batches.is_empty() || left().is_zero() {
                return Ok(batches);
            }
        }
    }
}
