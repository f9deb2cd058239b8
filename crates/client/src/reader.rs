//! Reading one partition, or all of a topic's.

mod feed;

use std::fmt;

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, SelectAll};

use self::feed::Feed;
use crate::chunk::Chunk;
use crate::routes::RouteWatch;
use crate::{Client, Error, Offset, StartAt, StoredRecord, offsets};

/// How far a node may send ahead of the application: for a whole topic, and the range for each partition.
const TOPIC_CREDIT_BYTES: u64 = 32 << 20;
const LEAST_CREDIT_BYTES: u64 = 16 << 10;
const MOST_CREDIT_BYTES: u64 = 4 << 20;

/// What a reader has come to. Offsets may lack records, for example in a compacted topic.
#[derive(Clone, Debug)]
pub enum Step {
    /// The next record.
    Record(StoredRecord),
    /// It has returned every record of this partition before this offset.
    Reached(u32, Offset),
}

fn step(chunk: &mut Chunk, is_spent: &mut bool) -> Result<Step, Error> {
    let record = chunk.take()?;
    *is_spent = record.is_none();
    Ok(record.map_or(
        Step::Reached(chunk.partition.partition, chunk.position()),
        Step::Record,
    ))
}

/// Reads one partition's committed records in order, each once, and follows it as it grows.
///
/// If records are removed before it reads them, one that began at [`StartAt::Start`] logs a warning and goes on from the
/// new start, and any other fails.
///
/// When a node fails it goes on from the same offset on another. It is pinned to the topic's id, so it never reads
/// a later topic of the same name. It holds up to 4 MiB of unread records, and one response more.
pub struct Reader {
    chunks: BoxStream<'static, Result<Chunk, Error>>,
    chunk: Chunk,
    is_spent: bool,
    position: Offset,
}

impl Reader {
    pub(crate) async fn open(
        client: &Client,
        topic: &str,
        partition: u32,
        start: StartAt,
    ) -> Result<Self, Error> {
        let watch = RouteWatch::start(client, topic).await?;
        let routes = watch.latest();
        routes.check_partition(partition)?;
        let position =
            offsets::find(client, &routes.topic, vec![partition], start).await?[0].offset;
        let start = (StartAt::Offset(position), start == StartAt::Start);
        Ok(Self {
            chunks: Feed::chunks(client, &watch, partition, start, MOST_CREDIT_BYTES),
            chunk: Chunk::default(),
            is_spent: true,
            position,
        })
    }

    /// The next record. It waits for as long as the partition has none. Cancel-safe.
    ///
    /// It fails if the offset is out of range, the topic is deleted, or no node could serve the partition for the
    /// client's timeout. Calling it again tries again from the same offset.
    pub async fn next(&mut self) -> Result<StoredRecord, Error> {
        loop {
            if let Step::Record(record) = self.step().await? {
                return Ok(record);
            }
        }
    }

    /// The same, but it also says how far it has got where there are no records. Use it to stop at an offset.
    pub async fn step(&mut self) -> Result<Step, Error> {
        if self.is_spent {
            (self.chunk, self.is_spent) =
                (self.chunks.next().await.expect("a feed never ends")?, false);
        }
        let step = step(&mut self.chunk, &mut self.is_spent)?;
        self.position = self.chunk.position();
        Ok(step)
    }

    /// The offset from which it looks for the next record.
    pub fn position(&self) -> Offset {
        self.position
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}

/// Reads every partition of a topic, each as a [`Reader`] does. There is no order between partitions, so only a
/// [`Consumer`](crate::Consumer) keeps a key's order through a resize.
///
/// Partitions that are added to the topic are noticed within about a second, and read from their start. The
/// partitions share 32 MiB for unread records, with at least 16 KiB and one response more for each.
pub struct TopicReader {
    client: Client,
    watch: RouteWatch,
    partition_count: u32,
    chunks: SelectAll<BoxStream<'static, Result<Chunk, Error>>>,
    chunk: Chunk,
    is_spent: bool,
}

impl TopicReader {
    pub(crate) async fn open(client: &Client, topic: &str, start: StartAt) -> Result<Self, Error> {
        let watch = RouteWatch::start(client, topic).await?;
        let routes = watch.latest();
        let partitions = 0..routes.partition_count();
        // The end moves, so it is fixed now. Other places are found by each feed, so that none waits for another.
        let starts = if start == StartAt::End {
            let ends = offsets::find(client, &routes.topic, partitions.collect(), start).await?;
            ends.iter().map(|end| StartAt::Offset(end.offset)).collect()
        } else {
            vec![start; partitions.len()]
        };
        let mut reader = Self {
            client: client.clone(),
            watch,
            partition_count: 0,
            chunks: SelectAll::new(),
            chunk: Chunk::default(),
            is_spent: true,
        };
        reader.add_partitions(starts);
        Ok(reader)
    }

    /// The next record of any partition. It waits for as long as there is none. Cancel-safe.
    ///
    /// It fails as [`Reader::next`] does, for one partition. Calling it again goes on with all of them.
    pub async fn next(&mut self) -> Result<StoredRecord, Error> {
        loop {
            if let Step::Record(record) = self.step().await? {
                return Ok(record);
            }
        }
    }

    /// The same, but it also says how far it has got where there are no records. Use it to stop at given offsets.
    pub async fn step(&mut self) -> Result<Step, Error> {
        while self.is_spent {
            let known = self.partition_count;
            tokio::select! {
                biased;
                routes = self.watch.until(|routes| routes.partition_count() > known) => {
                    let added = routes.partition_count() - known;
                    self.add_partitions(vec![StartAt::Start; added as usize]);
                }
                chunk = self.chunks.next() => (self.chunk, self.is_spent) = (chunk.expect("a feed never ends")?, false),
            }
        }
        step(&mut self.chunk, &mut self.is_spent)
    }

    fn add_partitions(&mut self, starts: Vec<StartAt>) {
        let first = self.partition_count;
        self.partition_count += starts.len() as u32;
        let share = TOPIC_CREDIT_BYTES / u64::from(self.partition_count);
        let credit_bytes = share.clamp(LEAST_CREDIT_BYTES, MOST_CREDIT_BYTES);
        for (partition, start) in (first..).zip(starts) {
            let chunks = Feed::chunks(
                &self.client,
                &self.watch,
                partition,
                (start, start == StartAt::Start),
                credit_bytes,
            );
            self.chunks.push(chunks);
        }
    }
}

impl fmt::Debug for TopicReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicReader")
            .field("partition_count", &self.partition_count)
            .finish_non_exhaustive()
    }
}
