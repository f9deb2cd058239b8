//! The one way to read a partition's batches. `reader` follows one partition, and `gather` reads many for one response.

mod gather;
mod leftovers;
mod reader;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use millrace_budget::SendBudget;
use millrace_cluster::{Layouts, MajorityContact, Topic};
use millrace_error::{Error, ErrorKind};
use millrace_partition::{Isolation, Partition, PartitionStatus};
use millrace_record::{Batch, Cursor, Offset};

pub use self::gather::{FetchLimits, Gathered, Wanted};
use self::leftovers::Leftovers;
pub use self::reader::{Fetched, Portion, ReadCheck, Reader, record_size};
use crate::{CpuPool, Partitions, Traffic, plan};

/// What all readers together may keep of batches that did not fit their last responses.
const LEFTOVER_BYTES: usize = 64 << 20;
const LOOK_BYTES: u32 = 64 << 10;

/// One read of one partition.
#[derive(Clone, Copy)]
struct Read<'a> {
    topic: &'a Topic,
    partition: u32,
    offset: Offset,
    max_bytes: u32,
    isolation: Isolation,
    /// A first batch that is larger than `max_bytes` is left unread.
    must_fit: bool,
    /// The read waits out an election, rather than fail at once.
    waits_for_leader: bool,
}

/// How far a reader gets without a record.
#[derive(Clone, Copy, Debug)]
pub struct NextRecord {
    /// The offset of the next record, or where the search ended.
    pub offset: Offset,
    /// The search found a record.
    pub exists: bool,
}

/// Reads partitions for every front and for the members of groups.
pub struct Fetcher {
    partitions: Arc<Partitions>,
    contact: Arc<MajorityContact>,
    layouts: Arc<Layouts>,
    traffic: Arc<Traffic>,
    cpu: CpuPool,
    leftovers: Arc<Leftovers<Cursor>>,
}

impl Fetcher {
    /// A fetcher that counts its reads in `traffic`.
    pub fn new(
        partitions: Arc<Partitions>,
        contact: Arc<MajorityContact>,
        layouts: Arc<Layouts>,
        traffic: Arc<Traffic>,
        cpu: CpuPool,
    ) -> Self {
        let leftovers = Leftovers::new(LEFTOVER_BYTES);
        Self {
            partitions,
            contact,
            layouts,
            traffic,
            cpu,
            leftovers,
        }
    }

    /// Counts what a client is sent of a read. Every byte that a node serves is counted here.
    fn count_served(&self, topic: &Topic, batches: &[Batch], took: Duration) -> usize {
        let bytes = batches.iter().map(|batch| batch.bytes().len()).sum();
        self.traffic.count_read(&topic.name, bytes as u64, took);
        bytes
    }

    async fn read(&self, read: Read<'_>) -> Result<(Vec<Batch>, PartitionStatus), Error> {
        let attempt = |partition: Partition| async move {
            let partition = partition.isolated(read.isolation);
            let reading = partition.read(read.offset, read.max_bytes, read.must_fit);
            reading.await
        };
        let partitions = &self.partitions;
        let topic = read.topic;
        let partition = read.partition;
        match read.waits_for_leader {
            true => partitions.ask(topic, partition, None, attempt).await,
            false => Ok(attempt(partitions.partition(plan(topic, partition)?)).await?),
        }
    }

    /// Refuses to serve a partition's records once this node has been without a majority for too long.
    fn check_reads(&self, topic: &Topic, partition: u32) -> Result<(), Error> {
        let checked = plan(topic, partition).and_then(|plan| self.contact.check_reads(plan));
        checked.map_err(|error| error.about(&topic.name, partition))
    }

    /// Finds the first record in `offsets`, past markers and aborted or removed records.
    ///
    /// A search for a client reads within the client's `send_budget`, and waits out an election. Any other does neither.
    pub async fn next_record(
        &self,
        topic: &Topic,
        partition: u32,
        offsets: Range<Offset>,
        isolation: Isolation,
        send_budget: Option<&SendBudget>,
    ) -> Result<NextRecord, Error> {
        let mut read = Read {
            topic,
            partition,
            offset: offsets.start,
            max_bytes: LOOK_BYTES,
            isolation,
            must_fit: false,
            waits_for_leader: send_budget.is_some(),
        };
        while read.offset < offsets.end {
            let largest = topic.config.max_message_bytes();
            let _permit =
                OptionFuture::from(send_budget.map(|it| it.turn(LOOK_BYTES as usize, largest)))
                    .await;
            let (batches, offset) = match self.read(read).await {
                Ok((batches, _)) => (batches, read.offset),
                Err(error) if error.kind == ErrorKind::OffsetOutOfRange => {
                    let way = self.partitions.partition(plan(topic, partition)?);
                    let start = way.offsets().await?.start;
                    read.offset = (read.offset < start).then_some(start).ok_or(error)?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            for batch in batches {
                read.offset = batch.end_offset();
                if let Some(offset) = self.first_record(batch, offset).await? {
                    let exists = offset < offsets.end;
                    return Ok(NextRecord { offset, exists });
                }
            }
            if read.offset == offset {
                break;
            }
        }
        Ok(NextRecord {
            offset: read.offset,
            exists: false,
        })
    }

    async fn first_record(&self, batch: Batch, from: Offset) -> Result<Option<Offset>, Error> {
        if batch.is_marker() || !batch.is_thinned() {
            return Ok((!batch.is_marker()).then(|| from.max(batch.base_offset())));
        }
        let search = move || {
            let mut first = None;
            batch.each_key(|it| first = first.or((it.offset >= from).then_some(it.offset)))?;
            Ok::<_, Error>(first)
        };
        self.cpu.run(search).await?
    }
}
