//! The idempotent, batching producer.
//!
//! Callers put records into the `buffer`. One task, the `sender`, takes batches from it, orders them with a
//! `sequencer` for each partition, and sends them over `links`.

mod buffer;
mod delivery;
mod links;
mod options;
mod sender;
mod sequencer;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use millrace_proto::v1;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::buffer::{Buffer, size_alone};
use self::delivery::Fate;
pub use self::delivery::{Delivery, Stored};
pub use self::options::{Partitioner, ProducerOptions};
use self::sender::{Sender, Shared, create_id};
use crate::pool::NodePool;
use crate::routes::{RouteWatch, Routes};
use crate::{Error, ErrorCode, Record};

/// The most headers that a node accepts on a record.
const MAX_HEADERS: usize = 65_536;

/// Writes records to one topic. Share it between tasks by reference, or in an `Arc`.
///
/// Records for one partition are stored in the order of the calls that sent them, and each only once, however often
/// the producer has to retry. It retries a batch until the client's timeout has passed since the batch's first record.
///
/// When the topic is resized, it settles what it has in flight and routes the rest again, so each key keeps its order.
///
/// When a batch fails for good, so does every record that is queued behind it for that partition. The producer stays
/// usable, and a failed record is never stored after one that was sent later.
///
/// Dropping the producer abandons what is not yet acknowledged, so call [`close`](Self::close).
#[derive(Debug)]
pub struct Producer {
    pool: NodePool,
    shared: Arc<Shared>,
    watch: RouteWatch,
    _sender: AbortOnDropHandle<()>,
}

impl Producer {
    pub(crate) async fn start(
        pool: &NodePool,
        topic: &str,
        options: ProducerOptions,
        transaction: Option<(&str, v1::Producer)>,
    ) -> Result<Self, Error> {
        let watch = RouteWatch::start(pool, topic).await?;
        let (transactional_id, id) = match transaction {
            Some((transactional_id, producer)) => (transactional_id, producer.id),
            None => ("", create_id(pool).await?),
        };
        let seed = RandomState::new().hash_one(id) as u32;
        let shared = Arc::new(Shared {
            buffer: Mutex::new(Buffer::new(options.clone(), seed)),
            news: Notify::new(),
            space_freed: Notify::new(),
        });
        shared.buffer.lock().transaction = transaction.map(|(_, producer)| producer);
        let sender = Sender::new(
            pool.clone(),
            shared.clone(),
            options,
            watch.clone(),
            id,
            transactional_id,
        );
        Ok(Self {
            pool: pool.clone(),
            shared,
            watch,
            _sender: AbortOnDropHandle::new(tokio::spawn(sender.run())),
        })
    }

    /// Queues a record for the partition that its key or the [`Partitioner`] picks. Await the [`Delivery`] for its offset.
    ///
    /// It waits only while the buffer is full. If it fails or is cancelled, the record was not queued and no other is
    /// affected. It fails for a record that is over the topic's `max.message.bytes` before compression.
    pub async fn send(&self, record: Record) -> Result<Delivery, Error> {
        self.queue(None, record).await
    }

    /// Like [`send`](Self::send), to this partition whatever the key. It also fails if no such partition takes writes.
    pub async fn send_to(&self, partition: u32, record: Record) -> Result<Delivery, Error> {
        self.queue(Some(partition), record).await
    }

    /// How many partitions are known to take writes. A resize is noticed within about a second.
    pub fn partition_count(&self) -> u32 {
        self.shared.buffer.lock().partition_count()
    }

    /// Sends what is queued without lingering, and waits until every record sent before this call is settled.
    ///
    /// It fails if any record has failed since the last flush, with the first such error.
    pub async fn flush(&self) -> Result<(), Error> {
        let mut failure = None;
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            let last_receipts = self.shared.buffer.lock().flush();
            self.shared.news.notify_one();
            for receipt in last_receipts {
                match Fate::of(receipt.await) {
                    Ok(fate) => has_moved |= matches!(fate, Fate::Moved(_)),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
        }
        let first_failure = self.shared.buffer.lock().take_failure();
        first_failure.or(failure).map_or(Ok(()), Err)
    }

    /// [Flushes](Self::flush), then stops the producer.
    pub async fn close(self) -> Result<(), Error> {
        self.flush().await
    }

    /// Has later records written as the next transaction's producer. Flush first.
    pub(crate) fn go_on_as(&self, producer: v1::Producer) {
        self.shared.buffer.lock().transaction = Some(producer);
    }

    pub(crate) async fn queue(
        &self,
        partition: Option<u32>,
        record: Record,
    ) -> Result<Delivery, Error> {
        let record = record.timestamped();
        if record.headers.len() > MAX_HEADERS {
            let message = format!(
                "a record has {} headers, over the limit of {MAX_HEADERS}; send fewer",
                record.headers.len()
            );
            return Err(Error::refused(ErrorCode::TooLarge, message));
        }
        let size = size_alone(&record);
        match self.try_queue(partition, &record, size) {
            Ok(Some(delivery)) => return Ok(delivery),
            Ok(None) => {}
            // The topic may have grown, or had its limit raised, a moment ago.
            Err(_) => Box::pin(self.refresh()).await?,
        }
        loop {
            let space_freed = self.shared.space_freed.notified();
            if let Some(delivery) = self.try_queue(partition, &record, size)? {
                return Ok(delivery);
            }
            space_freed.await;
        }
    }

    fn try_queue(
        &self,
        partition: Option<u32>,
        record: &millrace_record::Record,
        size: usize,
    ) -> Result<Option<Delivery>, Error> {
        let mut buffer = self.shared.buffer.lock();
        let count = buffer.partition_count();
        if let Some(partition) = partition.filter(|&partition| partition >= count) {
            let topic = &self.watch.latest().topic.name;
            return Err(Error::unwritable(topic, partition, count));
        }
        if size > buffer.max_batch_bytes {
            let message = format!(
                "a record that takes {size} bytes is over the limit of {} for topic {:?}; split it, or raise the topic's max.message.bytes",
                buffer.max_batch_bytes,
                self.watch.latest().topic.name
            );
            return Err(Error::refused(ErrorCode::TooLarge, message));
        }
        let delivery = buffer.push(partition, record, size, Instant::now);
        if buffer.has_news() {
            self.shared.news.notify_one();
        }
        Ok(delivery)
    }

    async fn refresh(&self) -> Result<(), Error> {
        let known = self.watch.latest();
        let fresh = Routes::fetch(&self.pool, &known.topic.name).await?;
        if fresh.follow(&known) {
            self.shared.adopt(&fresh);
            self.watch.hurry();
        }
        Ok(())
    }
}
