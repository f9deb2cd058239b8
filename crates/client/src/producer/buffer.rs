//! Records on their way into batches: the choice of partition, and the bound on memory. It reads no clock.

use std::collections::VecDeque;

use futures_util::FutureExt;
use millrace_proto::v1;
use millrace_record::{BATCH_HEADER_BYTES, BatchBuilder, Record, partition_for_key};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::delivery::{Delivery, Receipt};
use super::{Partitioner, ProducerOptions};
use crate::{Error, Offset};

/// What the sender of a batch needs to settle it.
#[derive(Debug)]
pub(super) struct Promise {
    pub opened: Instant,
    bytes: usize,
    resolve: oneshot::Sender<Result<Offset, Error>>,
}

#[derive(Debug)]
pub(super) struct Unsent {
    pub builder: BatchBuilder,
    pub promise: Promise,
    /// It takes no more records.
    pub full: bool,
}

#[derive(Debug, Default)]
struct Queue {
    unsent: VecDeque<Unsent>,
    /// That of the newest batch, until it is settled.
    receipt: Option<Receipt>,
    /// Of unsent batches and those in flight.
    bytes: usize,
    /// The size of the last batch, as a guess at the next one's.
    last_batch_bytes: usize,
    leaderless: bool,
    failing: bool,
}

#[derive(Debug)]
pub(super) struct Buffer {
    options: ProducerOptions,
    /// The topic's `max.message.bytes`.
    pub max_batch_bytes: usize,
    /// Whose transaction its records are part of, if any.
    pub transaction: Option<v1::Producer>,
    queues: Vec<Queue>,
    bytes: usize,
    /// The partition for the next record without a key, and how much sticky partitioning has given it.
    turn: u32,
    turn_bytes: usize,
    /// Partitions that the sender has yet to hear of a new or newly full batch in.
    news: Vec<u32>,
    /// The first failure since the last flush.
    failure: Option<Error>,
}

/// The size of a batch that holds only `record`.
pub(super) fn size_alone(record: &Record) -> usize {
    thread_local!(static EMPTY: BatchBuilder = BatchBuilder::default());
    EMPTY.with(|empty| empty.size_with(record))
}

impl Buffer {
    /// `seed` spreads sticky producers over the partitions. Call [`set_layout`](Self::set_layout) before pushing.
    pub fn new(options: ProducerOptions, seed: u32) -> Self {
        Self {
            turn: if options.partitioner == Partitioner::Sticky {
                seed
            } else {
                0
            },
            options,
            max_batch_bytes: 0,
            transaction: None,
            queues: Vec::new(),
            bytes: 0,
            turn_bytes: 0,
            news: Vec::new(),
            failure: None,
        }
    }

    /// Takes note of the topic's size limit, and of whether each partition has a leader. Partitions are only added.
    pub fn set_layout(&mut self, max_batch_bytes: usize, led: impl ExactSizeIterator<Item = bool>) {
        self.max_batch_bytes = max_batch_bytes;
        self.queues
            .resize_with(led.len().max(self.queues.len()), Queue::default);
        for (queue, led) in self.queues.iter_mut().zip(led) {
            queue.leaderless = !led;
        }
        self.turn %= self.partition_count();
    }

    pub fn partition_count(&self) -> u32 {
        self.queues.len() as u32
    }

    /// Adds a record of `size` [alone](size_alone) to a batch, or returns `None` if there is no room for it yet.
    pub fn push(
        &mut self,
        partition: Option<u32>,
        record: &Record,
        size: usize,
        now: impl FnOnce() -> Instant,
    ) -> Option<Delivery> {
        let by_key = || {
            Some(partition_for_key(
                record.key.as_ref()?,
                self.partition_count(),
            ))
        };
        let fixed = partition.or_else(by_key);
        let partition = fixed.unwrap_or_else(|| self.keyless_partition(size));
        if !self.has_room(partition, size) {
            // No room will come from a batch that is lingering.
            self.close_all();
            return None;
        }
        let delivery = self.append(partition, record, size, now);
        if fixed.is_none() {
            self.take_turn(partition, size);
        }
        Some(delivery)
    }

    fn batch_bytes(&self) -> usize {
        self.options.batch_bytes.min(self.max_batch_bytes)
    }

    fn has_room(&self, partition: u32, size: usize) -> bool {
        let free = self.options.buffer_bytes.saturating_sub(self.bytes);
        self.bytes == 0 || self.queues[partition as usize].bytes + size <= free
    }

    fn keyless_partition(&self, size: usize) -> u32 {
        let usable = |&partition: &u32| {
            let queue = &self.queues[partition as usize];
            match self.options.partitioner {
                Partitioner::Sticky => !queue.leaderless && self.has_room(partition, size),
                Partitioner::RoundRobin => !(queue.leaderless && queue.failing),
            }
        };
        let in_turn = || (self.turn..self.partition_count()).chain(0..self.turn);
        let led = |&partition: &u32| !self.queues[partition as usize].leaderless;
        in_turn()
            .find(usable)
            .or_else(|| in_turn().find(led))
            .unwrap_or(self.turn)
    }

    fn take_turn(&mut self, partition: u32, size: usize) {
        if partition != self.turn {
            (self.turn, self.turn_bytes) = (partition, 0);
        }
        if self.options.partitioner == Partitioner::Sticky {
            // Allows for deltas that are longer than those of a record alone, so that a turn fits one batch.
            let record_bytes = size - BATCH_HEADER_BYTES + 4;
            self.turn_bytes += record_bytes;
            if BATCH_HEADER_BYTES + self.turn_bytes + record_bytes <= self.batch_bytes() {
                return;
            }
            self.close(partition);
        }
        (self.turn, self.turn_bytes) = ((partition + 1) % self.partition_count(), 0);
    }

    fn append(
        &mut self,
        partition: u32,
        record: &Record,
        size: usize,
        now: impl FnOnce() -> Instant,
    ) -> Delivery {
        let limit = self.batch_bytes();
        let queue = &mut self.queues[partition as usize];
        let fits = |open: &Unsent| !open.full && open.builder.size_with(record) <= limit;
        if !queue.unsent.back().is_some_and(fits) {
            if let Some(last) = queue.unsent.back_mut() {
                last.full = true;
            }
            let (resolve, receipt) = oneshot::channel();
            let guess = limit.min(queue.last_batch_bytes + queue.last_batch_bytes / 4);
            queue.receipt = Some(receipt.shared());
            queue.unsent.push_back(Unsent {
                builder: BatchBuilder::with_capacity(guess.max(size)),
                promise: Promise {
                    opened: now(),
                    bytes: 0,
                    resolve,
                },
                full: size >= limit,
            });
            self.news.push(partition);
        }
        let open = queue.unsent.back_mut().expect("a batch is open");
        let index = open.builder.record_count();
        open.builder.push(record);
        let added = open.builder.size() - open.promise.bytes;
        open.promise.bytes += added;
        queue.last_batch_bytes = open.promise.bytes;
        queue.bytes += added;
        self.bytes += added;
        let receipt = queue.receipt.clone().expect("an open batch has a receipt");
        Delivery {
            receipt,
            partition,
            index,
        }
    }

    fn close(&mut self, partition: u32) {
        let open = self.queues[partition as usize].unsent.back_mut();
        if let Some(open) = open.filter(|open| !open.full) {
            open.full = true;
            self.news.push(partition);
        }
    }

    fn close_all(&mut self) {
        (0..self.partition_count()).for_each(|partition| self.close(partition));
    }

    /// Makes every batch ready to send, and returns a delivery for the last of each partition.
    pub fn flush(&mut self) -> Vec<Delivery> {
        self.close_all();
        let last = |(partition, queue): (u32, &Queue)| {
            Some(Delivery {
                receipt: queue.receipt.clone()?,
                partition,
                index: 0,
            })
        };
        (0..).zip(&self.queues).filter_map(last).collect()
    }

    /// A transaction's failure stays, so that a flush that is cancelled cannot hide it from the commit.
    pub fn take_failure(&mut self) -> Option<Error> {
        match self.transaction {
            Some(_) => self.failure.clone(),
            None => self.failure.take(),
        }
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn take_news(&mut self) -> impl Iterator<Item = u32> {
        self.news.drain(..)
    }

    /// The partition's oldest unsent batch.
    pub fn peek(&self, partition: u32) -> Option<&Unsent> {
        self.queues[partition as usize].unsent.front()
    }

    pub fn pop(&mut self, partition: u32) -> Option<Unsent> {
        self.queues[partition as usize].unsent.pop_front()
    }

    pub fn note_failed_attempt(&mut self, partition: u32) {
        self.queues[partition as usize].failing = true;
    }

    /// Frees a batch's room, and resolves its deliveries.
    pub fn settle(&mut self, partition: u32, promise: Promise, result: Result<Offset, Error>) {
        let queue = &mut self.queues[partition as usize];
        queue.bytes -= promise.bytes;
        self.bytes -= promise.bytes;
        queue.failing = result.is_err();
        if queue.bytes == 0 {
            queue.receipt = None;
        }
        if let Err(error) = &result {
            self.failure.get_or_insert_with(|| error.clone());
        }
        // Nobody need be listening.
        _ = promise.resolve.send(result);
    }
}

#[cfg(test)]
mod tests;
