//! Reading one partition, or all of a topic's.

mod barriers;
mod feed;
mod topic;

use std::fmt;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;

pub use self::topic::TopicReader;

use self::feed::Feed;
use crate::chunk::Chunk;
use crate::pool::NodePool;
use crate::routes::RouteWatch;
use crate::{Error, Offset, StartAt, StoredRecord};

/// How far a node may send ahead of the application in one partition.
const MOST_CREDIT_BYTES: u64 = 4 << 20;

/// What a reader has come to. Offsets may lack records, for example in a compacted topic.
#[derive(Clone, Debug)]
pub enum Step {
    /// The next record.
    Record(StoredRecord),
    /// The reader has returned every record of this partition before this offset.
    Reached(u32, Offset),
}

/// Reads one partition's committed records in order, each once, and follows it as it grows.
///
/// If records are removed unread, a reader that began at [`StartAt::Start`] logs a warning and goes on from the
/// new start, and any other reader fails.
///
/// When a node fails it goes on from the same offset on another. It is pinned to the topic's id, so it never reads
/// a later topic of the same name. It holds up to 4 MiB of unread records, and one response more.
pub struct Reader {
    chunks: BoxStream<'static, Result<Chunk, Error>>,
    /// The chunk that is being returned, until it is spent.
    chunk: Option<Chunk>,
    position: Offset,
}

impl Reader {
    pub(crate) async fn open(
        pool: &NodePool,
        topic: &str,
        partition: u32,
        start: StartAt,
    ) -> Result<Self, Error> {
        let watch = RouteWatch::start(pool, topic).await?;
        let routes = watch.latest();
        routes.check_partition(partition)?;
        let found = routes.find_offsets(pool, vec![partition], start).await?;
        let position = found[0].offset;
        let start = (StartAt::Offset(position), start == StartAt::Start);
        Ok(Self {
            chunks: Feed::chunks(pool, &watch, partition, start, MOST_CREDIT_BYTES),
            chunk: None,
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

    /// Like [`next`](Self::next), but it also reports progress over offsets without records. Use it to stop at an offset.
    pub async fn step(&mut self) -> Result<Step, Error> {
        let chunk = match &mut self.chunk {
            Some(chunk) => chunk,
            none => none.insert(self.chunks.next().await.expect("a feed never ends")?),
        };
        let record = chunk.take()?;
        self.position = chunk.position();
        let reached = Step::Reached(chunk.partition.partition, self.position);
        self.chunk.take_if(|_| record.is_none());
        Ok(record.map_or(reached, Step::Record))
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
