//! Reading all of a topic's partitions.

use std::fmt;

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, FuturesUnordered, StreamFuture};
use tokio::time::timeout;

use super::barriers::Barriers;
use super::feed::Feed;
use super::{MOST_CREDIT_BYTES, Step};
use crate::chunk::Chunk;
use crate::pool::NodePool;
use crate::routes::{RouteWatch, Routes};
use crate::{Error, ErrorCode, Offset, StartAt, StoredRecord};

/// How far nodes may send ahead of the application: for the whole topic, and at the least for each partition.
const TOPIC_CREDIT_BYTES: u64 = 32 << 20;
const LEAST_CREDIT_BYTES: u64 = 16 << 10;

type Chunks = BoxStream<'static, Result<Chunk, Error>>;

/// Where the reader stands in one partition.
struct PartitionPosition {
    /// Every record before this has been returned. It is 0 until the partition's feed has found its start.
    position: Offset,
    follows_start: bool,
    /// The partition waits at a barrier, without a feed: responses that nobody takes would hold up the other feeds.
    is_held: bool,
}

/// Reads every partition of a topic, each as a [`Reader`](crate::Reader) does.
///
/// Each key's records come in order, also through resizes: no record from after a resize is returned before all from
/// before it. So those wait while a partition with earlier records has no leader, or an earlier transaction is open.
/// Otherwise there is no order between partitions.
///
/// Partitions that are added to the topic are noticed within about a second, and read from their start. The
/// partitions share 32 MiB for unread records, with at least 16 KiB and one response more for each.
pub struct TopicReader {
    pool: NodePool,
    watch: RouteWatch,
    /// The layout epoch and the number of partitions, as of the routes that it last followed.
    layout: (u32, u32),
    barriers: Barriers,
    places: Vec<PartitionPosition>,
    feeds: FuturesUnordered<StreamFuture<Chunks>>,
    /// The chunk that is being returned, and the feed that it came from.
    current: Option<(Chunk, Chunks)>,
}

fn layout_of(routes: &Routes) -> (u32, u32) {
    (routes.topic.layout_epoch, routes.partition_count())
}

impl TopicReader {
    pub(crate) async fn open(pool: &NodePool, topic: &str, start: StartAt) -> Result<Self, Error> {
        let watch = RouteWatch::start(pool, topic).await?;
        let routes = watch.latest();
        let partitions = 0..routes.partition_count();
        // The end moves, so it is fixed now. Other places are found by each feed, so that none waits for another.
        let starts = if start == StartAt::End {
            let partitions = partitions.collect();
            let ends = routes.find_offsets(pool, partitions, start).await?;
            ends.iter().map(|end| StartAt::Offset(end.offset)).collect()
        } else {
            vec![start; partitions.len()]
        };
        let mut reader = Self {
            pool: pool.clone(),
            watch,
            layout: layout_of(&routes),
            barriers: Barriers::new(routes.boundaries.clone()),
            places: Vec::new(),
            feeds: FuturesUnordered::new(),
            current: None,
        };
        starts.into_iter().for_each(|it| reader.add_partition(it));
        reader.pass_barriers();
        Ok(reader)
    }

    /// The next record of any partition. It waits for as long as there is none. Cancel-safe.
    ///
    /// It fails as [`Reader::next`](crate::Reader::next) does, for one partition. Calling it again goes on with all of them.
    pub async fn next(&mut self) -> Result<StoredRecord, Error> {
        loop {
            if let Step::Record(record) = self.step().await? {
                return Ok(record);
            }
        }
    }

    /// Like [`next`](Self::next), but it also reports progress over offsets without records. Use it to stop at given offsets.
    pub async fn step(&mut self) -> Result<Step, Error> {
        loop {
            let Some((chunk, _)) = &mut self.current else {
                self.await_chunk().await?;
                continue;
            };
            if chunk.layout_epoch > self.layout.0 {
                let layout_epoch = chunk.layout_epoch;
                self.await_layout(layout_epoch).await?;
                continue;
            }
            let partition = chunk.partition.partition;
            let (position, is_held) = match chunk.take()? {
                Some(record) if record.offset < self.barriers.limit(partition) => {
                    return Ok(Step::Record(record));
                }
                Some(record) => (record.offset, true),
                None => (chunk.position(), false),
            };
            let feed = self.current.take().filter(|_| !is_held);
            self.feeds.extend(feed.map(|(_, feed)| feed.into_future()));
            let place = &mut self.places[partition as usize];
            (place.position, place.is_held) = (position, is_held);
            self.pass_barriers();
            return Ok(Step::Reached(partition, position));
        }
    }

    /// The offset in each partition at which a resize fell, for each known resize that has records before it, oldest first.
    ///
    /// A resize's list stops short of the partitions that took no writes on either side of that resize.
    pub fn barriers(&self) -> impl Iterator<Item = &[Offset]> {
        self.barriers.all()
    }

    /// Waits for a chunk, or for a change of the topic's partitions.
    async fn await_chunk(&mut self) -> Result<(), Error> {
        let known = self.layout;
        tokio::select! {
            biased;
            routes = self.watch.until(|routes| layout_of(routes) != known) => self.follow(&routes),
            Some((chunk, feed)) = self.feeds.next() => match chunk.expect("a feed never ends") {
                Ok(chunk) => self.current = Some((chunk, feed)),
                Err(error) => {
                    self.feeds.push(feed.into_future());
                    return Err(error);
                }
            },
        }
        Ok(())
    }

    /// Waits for the routes that have the barriers of a resize which a partition has already passed.
    async fn await_layout(&mut self, layout_epoch: u32) -> Result<(), Error> {
        self.watch.hurry();
        let published = self.watch.until(|it| it.topic.layout_epoch >= layout_epoch);
        let Ok(routes) = timeout(self.pool.timeout, published).await else {
            let name = &self.watch.latest().topic.name;
            let message = format!("topic {name:?} is being resized; see `millrace topic describe`");
            return Err(Error::retriable(ErrorCode::Unavailable, message).after(self.pool.timeout));
        };
        self.follow(&routes);
        Ok(())
    }

    fn follow(&mut self, routes: &Routes) {
        if routes.topic.layout_epoch > self.layout.0 {
            self.barriers = Barriers::new(routes.boundaries.clone());
        }
        self.layout = layout_of(routes);
        while self.places.len() < routes.partition_count() as usize {
            self.add_partition(StartAt::Start);
        }
        self.pass_barriers();
        // The boundary that held a partition may have been dropped, with the last record before it.
        self.reopen_feeds();
    }

    fn add_partition(&mut self, start: StartAt) {
        self.places.push(PartitionPosition {
            position: match start {
                StartAt::Offset(offset) => offset,
                _ => 0,
            },
            follows_start: start == StartAt::Start,
            is_held: false,
        });
        self.open_feed(self.places.len() - 1, start);
    }

    fn pass_barriers(&mut self) {
        // A partition that has been freed has nothing left to wait for.
        let places = &self.places[..self.layout.1 as usize];
        let position = |partition| {
            let place = places.get(partition as usize);
            place.map_or(Offset::MAX, |it: &PartitionPosition| it.position)
        };
        if self.barriers.advance(position) {
            self.reopen_feeds();
        }
    }

    fn reopen_feeds(&mut self) {
        for partition in 0..self.places.len() {
            let place = &mut self.places[partition];
            if place.is_held && place.position < self.barriers.limit(partition as u32) {
                place.is_held = false;
                let start = StartAt::Offset(place.position);
                self.open_feed(partition, start);
            }
        }
    }

    fn open_feed(&mut self, partition: usize, start: StartAt) {
        let credit_bytes = TOPIC_CREDIT_BYTES / u64::from(self.layout.1);
        let feed = Feed::chunks(
            &self.pool,
            &self.watch,
            partition as u32,
            (start, self.places[partition].follows_start),
            credit_bytes.clamp(LEAST_CREDIT_BYTES, MOST_CREDIT_BYTES),
        );
        self.feeds.push(feed.into_future());
    }
}

impl fmt::Debug for TopicReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicReader")
            .field("partition_count", &self.places.len())
            .finish_non_exhaustive()
    }
}
