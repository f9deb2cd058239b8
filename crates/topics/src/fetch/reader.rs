//! Reads one partition, as batches or as plain records.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use millrace_budget::{SendBudget, Unsent};
use millrace_cluster::Topic;
use millrace_error::Error;
use millrace_partition::{Isolation, Partition, PartitionStatus, ReadError};
use millrace_record::{Batch, BatchError, Compression, Cursor, MAX_BATCH_BYTES, Offset, Record};

use super::leftovers::Leftover;
use super::{Fetcher, Read};
use crate::TopicName;

/// A waiting reader looks this often whether its topic still exists and its node is still in sync.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// Records that make up less than one part in this many of their batches are copied, so the batches can be freed.
const MAX_PINNED_FACTOR: usize = 4;

/// How much one read returns, and in which form. The first batch or record is always returned.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    /// Batches as they are stored, rather than plain records.
    pub batches: bool,
    /// Roughly the most bytes.
    pub max_bytes: u32,
    /// The most plain records.
    pub max_records: usize,
}

/// What one read returned. It counts against its connection until it is dropped.
pub struct Fetched {
    /// The batches, if those were asked for.
    pub batches: Vec<Batch>,
    /// Otherwise the plain records.
    pub records: Vec<(Offset, Record)>,
    /// The offset to read next.
    pub next_offset: Offset,
    /// Metadata of this layout epoch or a later one has every barrier before these records.
    pub layout_epoch: u32,
    /// The read's part of the connection's send budget.
    pub unsent: Unsent,
}

/// Says whether a topic, given by name, may still be read. A reader asks before each read.
pub type ReadCheck = Arc<dyn Fn(&str) -> Result<(), Error> + Send + Sync>;

/// A place in one partition.
pub struct Reader {
    fetcher: Arc<Fetcher>,
    check: ReadCheck,
    topic: TopicName,
    partition: u32,
    offset: Offset,
    isolation: Isolation,
    /// What did not fit the last answer. If the cache does not keep the leftover, the records are read again.
    leftover: Option<Leftover<Cursor>>,
    /// The topic's `max.message.bytes`, by which a read's size is foreseen.
    max_batch_bytes: usize,
    /// See [`Fetched::layout_epoch`]. Set by the last read from the partition, which any leftover came from.
    layout_epoch: u32,
    /// The reader returns no record of a later layout epoch than this.
    pub last_epoch: Option<u32>,
}

/// One answer's plain records.
#[derive(Default)]
struct Taken {
    records: Vec<(Offset, Record)>,
    bytes: usize,
    /// The size of their batches, each of which stays in memory for as long as any of its records.
    pinned_bytes: usize,
}

impl Taken {
    /// The records, and the memory that they keep.
    fn finish(mut self) -> (Vec<(Offset, Record)>, usize) {
        if self.pinned_bytes > MAX_PINNED_FACTOR * self.bytes {
            let mut copy = BytesMut::with_capacity(self.bytes);
            for (_, record) in &mut self.records {
                let headers = record.headers.iter_mut().map(|header| &mut header.value);
                let fields = headers.chain([&mut record.key, &mut record.value]);
                for field in fields.flatten() {
                    copy.extend_from_slice(field);
                    *field = copy.split().freeze();
                }
            }
            self.pinned_bytes = 0;
        }
        let bytes = self.bytes.max(self.pinned_bytes) + size_of_val(&self.records[..]);
        (self.records, bytes)
    }
}

impl Reader {
    /// A reader from `offset` on.
    pub fn new(
        fetcher: Arc<Fetcher>,
        check: ReadCheck,
        topic: &Topic,
        partition: u32,
        offset: Offset,
        isolation: Isolation,
    ) -> Self {
        Self {
            fetcher,
            check,
            topic: topic.into(),
            max_batch_bytes: topic.config.max_message_bytes(),
            partition,
            offset,
            isolation,
            leftover: None,
            layout_epoch: 0,
            last_epoch: None,
        }
    }

    /// The next offset to read.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// Waits up to `wait` for something to read, and returns whether there is anything. Takes no memory budget.
    pub async fn ready(&self, wait: Duration) -> Result<bool, Error> {
        let offset = self.offset;
        let started = Instant::now();
        let left = || wait.saturating_sub(started.elapsed());
        let has = |partition: Partition| async move {
            let partition = partition.isolated(self.isolation);
            partition.has(offset, left().min(LOOK_AGAIN)).await
        };
        loop {
            let partitions = &self.fetcher.partitions;
            let topic = partitions.topic(&self.topic, self.partition, 0).await?;
            let ready = match self.is_freed(&topic)? {
                _ if self.leftover.is_some() => true,
                true => {
                    tokio::time::sleep(left().min(LOOK_AGAIN)).await;
                    false
                }
                false => partitions.ask(&topic, self.partition, None, has).await?,
            };
            if ready || left().is_zero() {
                return Ok(ready);
            }
        }
    }

    /// Reads what there is, once the send budget allows. Ask one reader for batches or for records, never for both.
    pub async fn read(
        &mut self,
        mut portion: Portion,
        send_budget: &SendBudget,
    ) -> Result<Fetched, Error> {
        let wanted = portion.max_bytes as usize;
        let turn = send_budget.turn(wanted, self.max_batch_bytes).await;
        portion.max_bytes = turn.bytes as u32;
        // Boxed, so that a reader that waits for its turn is small.
        Box::pin(self.read_now(portion, send_budget)).await
    }

    async fn read_now(
        &mut self,
        portion: Portion,
        send_budget: &SendBudget,
    ) -> Result<Fetched, Error> {
        let max_bytes = portion.max_bytes;
        (self.check)(&self.topic.name)?;
        let partitions = &self.fetcher.partitions;
        let topic = partitions.topic(&self.topic, self.partition, 0).await?;
        if !self.is_freed(&topic)? {
            self.fetcher.check_reads(&topic, self.partition)?;
        }
        let mut batches = Vec::new();
        let mut plain = Taken::default();
        if portion.batches {
            batches = self.fetch(&topic, max_bytes).await?;
            self.offset = batches.last().map_or(self.offset, Batch::end_offset);
        } else {
            plain = self.records(&topic, max_bytes, portion.max_records).await?;
        }
        let (records, record_bytes) = plain.finish();
        let batch_bytes: usize = batches.iter().map(|batch| batch.bytes().len()).sum();
        Ok(Fetched {
            unsent: send_budget.hold(batch_bytes + record_bytes),
            next_offset: self.offset,
            layout_epoch: self.layout_epoch,
            batches,
            records,
        })
    }

    async fn records(
        &mut self,
        topic: &Topic,
        max_bytes: u32,
        max_records: usize,
    ) -> Result<Taken, Error> {
        let mut cursor = match self.leftover.take().and_then(Leftover::take) {
            Some(cursor) => cursor,
            None => Cursor::new(self.fetch(topic, max_bytes).await?, self.offset),
        };
        let mut taken = Taken::default();
        let mut last_batch_end = None;
        loop {
            while let Some((offset, record)) = cursor.peek().map_err(Error::damaged)? {
                let offset = *offset;
                let size = record_size(record);
                let is_full =
                    taken.bytes + size > max_bytes as usize || taken.records.len() >= max_records;
                if is_full && !taken.records.is_empty() {
                    let kept_bytes = cursor.bytes();
                    self.leftover = self.fetcher.leftovers.keep(cursor, kept_bytes);
                    self.offset = offset;
                    return Ok(taken);
                }
                if last_batch_end.replace(cursor.open_end()) != last_batch_end {
                    taken.pinned_bytes += cursor.open_bytes();
                }
                taken.bytes += size;
                taken.records.extend(cursor.take().map_err(Error::damaged)?);
            }
            let Some(batch) = cursor.next_batch().cloned() else {
                self.offset = cursor.open_end();
                return Ok(taken);
            };
            let is_compressed = batch.compression() != Compression::None;
            let bytes = batch.bytes().len();
            let decode = move |cap| match batch.records(cap) {
                Err(error @ BatchError::ExpandsTooFar { .. }) => Err(error.into()),
                records => records.map_err(Error::damaged),
            };
            let cpu = &self.fetcher.cpu;
            cursor.open(match is_compressed {
                true => cpu.decompress(bytes, MAX_BATCH_BYTES, decode).await?,
                false => decode(MAX_BATCH_BYTES)?,
            });
        }
    }

    async fn fetch(&mut self, topic: &Topic, max_bytes: u32) -> Result<Vec<Batch>, Error> {
        let offset = self.offset;
        let isolation = self.isolation;
        if self.is_freed(topic)? {
            return Ok(Vec::new());
        }
        let read = Read {
            topic,
            partition: self.partition,
            offset,
            max_bytes,
            isolation,
            must_fit: false,
            waits_for_leader: true,
        };
        let started = Instant::now();
        let (mut batches, status) = self.fetcher.read(read).await?;
        if let Some(end) = self.end_of_epoch(topic, &status)
            && let Some(first_beyond) = batches.iter().position(|batch| batch.end_offset() > end)
        {
            batches.truncate(first_beyond);
            let reached = batches.last().map_or(offset, Batch::end_offset);
            batches.extend((reached < end).then(|| Batch::empty(0).stamped(end - 1, -1)));
            if batches.is_empty() {
                let layouts = &self.fetcher.layouts;
                layouts.await_layout(topic, status.layout_epoch).await?;
            }
        }
        let last_end = batches.last().map(Batch::end_offset);
        let is_before_seal = last_end.is_none_or(|end| end <= status.barrier);
        self.layout_epoch = status.layout_epoch.saturating_sub(is_before_seal.into());
        // Markers are left out, so that no client need know of them.
        let last = batches.pop().map(|last| match last.is_marker() {
            true => Batch::empty(0).stamped(last.base_offset(), last.leader_epoch()),
            false => last,
        });
        batches.retain(|batch| !batch.is_marker());
        batches.extend(last);
        self.fetcher
            .count_served(topic, &batches, started.elapsed());
        Ok(batches)
    }

    /// A freed partition reads as an empty partition, which goes on if the topic grows again.
    fn is_freed(&self, topic: &Topic) -> Result<bool, Error> {
        match topic.freed_at(self.partition) {
            Some(end) if end != self.offset => {
                let error = ReadError::OutOfRange {
                    offset: self.offset,
                    offsets: end..end,
                };
                Err(Error::from(error).about(&topic.name, self.partition))
            }
            end => Ok(end.is_some()),
        }
    }

    /// Where the records of `last_epoch` end. The replica may know of a resize that this node's metadata does not.
    fn end_of_epoch(&self, topic: &Topic, status: &PartitionStatus) -> Option<Offset> {
        let published = topic.barrier_after(self.last_epoch?, self.partition);
        let epochs_ahead = status.layout_epoch.saturating_sub(topic.layout_epoch());
        published.or(match epochs_ahead {
            0 => None,
            1 => Some(status.barrier),
            _ => Some(self.offset),
        })
    }
}

/// No less than a record takes in a batch or in a gRPC message.
pub fn record_size(record: &Record) -> usize {
    let length = |field: &Option<Bytes>| field.as_ref().map_or(0, Bytes::len);
    let headers = record.headers.iter();
    let headers = headers.map(|header| 18 + header.key.len() + length(&header.value));
    40 + length(&record.key) + length(&record.value) + headers.sum::<usize>()
}
