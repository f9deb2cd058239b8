//! Records on their way into batches: the choice of partition, and the bound on memory. It reads no clock.

mod rerouting;

use std::collections::VecDeque;
use std::ops::Range;

use futures_util::FutureExt;
use millrace_proto::v1;
use millrace_record::{BATCH_HEADER_BYTES, BatchBuilder, Record, partition_for_key};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::delivery::{Delivery, Fate, Receipt};
use super::options::{Partitioner, ProducerOptions};
use crate::{Error, Offset};

/// What the sender of a batch needs to settle it.
#[derive(Debug)]
pub(super) struct Completion {
    pub opened: Instant,
    bytes: usize,
    /// The runs of its records whose partition the caller chose.
    pinned: Vec<Range<u32>>,
    resolve: oneshot::Sender<Result<Fate, Error>>,
}

/// How many partitions take writes in one of a topic's layout epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Layout {
    pub epoch: u32,
    pub count: u32,
}

#[derive(Debug)]
pub(super) struct Unsent {
    pub builder: BatchBuilder,
    pub completion: Completion,
    /// The batch takes no more records.
    pub full: bool,
}

#[derive(Debug, Default)]
struct Queue {
    unsent: VecDeque<Unsent>,
    /// The newest batch's receipt, until that batch is settled.
    receipt: Option<Receipt>,
    /// The size of the unsent batches and of those in flight.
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
    /// The transactional producer that the records are written as, if any.
    pub transaction: Option<v1::Producer>,
    /// The layout by which every unsettled record was routed.
    layout: Layout,
    /// The topic's latest layout. If it differs from `layout`, the records must be [rerouted](Self::reroute).
    latest: Layout,
    queues: Vec<Queue>,
    bytes: usize,
    /// The partition for the next record without a key, and how much sticky partitioning has given it.
    turn: u32,
    turn_bytes: usize,
    /// Partitions with a new or newly full batch that the sender has not yet seen.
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
        let is_sticky = options.partitioner == Partitioner::Sticky;
        Self {
            turn: if is_sticky { seed } else { 0 },
            options,
            max_batch_bytes: 0,
            transaction: None,
            layout: Layout::default(),
            latest: Layout::default(),
            queues: Vec::new(),
            bytes: 0,
            turn_bytes: 0,
            news: Vec::new(),
            failure: None,
        }
    }

    /// Takes note of the topic's layout and size limit, and of whether each partition has a leader.
    pub fn set_layout(
        &mut self,
        layout: Layout,
        max_batch_bytes: usize,
        led: impl Iterator<Item = bool>,
    ) {
        if layout.epoch < self.latest.epoch {
            return;
        }
        (self.latest, self.max_batch_bytes) = (layout, max_batch_bytes);
        self.queues
            .resize_with(self.queues.len().max(layout.count as usize), Queue::default);
        for (queue, led) in self.queues.iter_mut().zip(led) {
            queue.leaderless = !led;
        }
        // A resize that was undone has moved no key.
        let undone = Layout {
            epoch: self.layout.epoch + 1,
            ..self.layout
        };
        if self.layout.count == 0 || layout == undone {
            self.take_up_latest();
        }
    }

    fn take_up_latest(&mut self) {
        self.layout = self.latest;
        self.turn %= self.layout.count;
    }

    /// The layout epoch by which the buffered batches were routed.
    pub fn layout_epoch(&self) -> u32 {
        self.layout.epoch
    }

    pub fn is_outdated(&self) -> bool {
        self.layout != self.latest
    }

    pub fn partition_count(&self) -> u32 {
        self.latest.count
    }

    /// Adds a record of `size` [alone](size_alone) to a batch, or returns `None` if there is no free space for it yet.
    pub fn push(
        &mut self,
        partition: Option<u32>,
        record: &Record,
        size: usize,
        now: impl FnOnce() -> Instant,
    ) -> Option<Delivery> {
        if partition >= Some(self.layout.count) {
            return None;
        }
        let is_pinned = partition.is_some();
        let fixed = partition.or_else(|| self.keyed_partition(record));
        let partition = fixed.unwrap_or_else(|| self.keyless_partition(size));
        if !self.has_space(partition, size) {
            // A lingering batch frees no space, so send every batch now.
            self.close_all();
            return None;
        }
        let delivery = self.append(partition, is_pinned, record, size, now);
        if fixed.is_none() {
            self.take_turn(partition, size);
        }
        Some(delivery)
    }

    fn batch_bytes(&self) -> usize {
        self.options.batch_bytes.min(self.max_batch_bytes)
    }

    fn has_space(&self, partition: u32, size: usize) -> bool {
        let free = self.options.buffer_bytes.saturating_sub(self.bytes);
        self.bytes == 0 || self.queues[partition as usize].bytes + size <= free
    }

    fn keyed_partition(&self, record: &Record) -> Option<u32> {
        Some(partition_for_key(record.key.as_ref()?, self.layout.count))
    }

    fn keyless_partition(&self, size: usize) -> u32 {
        let usable = |&partition: &u32| {
            let queue = &self.queues[partition as usize];
            match self.options.partitioner {
                Partitioner::Sticky => !queue.leaderless && self.has_space(partition, size),
                Partitioner::RoundRobin => !(queue.leaderless && queue.failing),
            }
        };
        let in_turn = || (self.turn..self.layout.count).chain(0..self.turn);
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
        (self.turn, self.turn_bytes) = ((partition + 1) % self.layout.count, 0);
    }

    fn append(
        &mut self,
        partition: u32,
        is_pinned: bool,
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
                completion: Completion {
                    opened: now(),
                    bytes: 0,
                    pinned: Vec::new(),
                    resolve,
                },
                full: size >= limit,
            });
            self.news.push(partition);
        }
        let open = queue.unsent.back_mut().expect("a batch is open");
        let index = open.builder.record_count();
        open.builder.push(record);
        match open.completion.pinned.last_mut() {
            _ if !is_pinned => {}
            Some(run) if run.end == index => run.end += 1,
            _ => open.completion.pinned.push(index..index + 1),
        }
        let added = open.builder.size() - open.completion.bytes;
        open.completion.bytes += added;
        queue.last_batch_bytes = open.completion.bytes;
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
        (0..self.layout.count).for_each(|partition| self.close(partition));
    }

    /// Makes every batch ready to send, and returns the receipt of each partition's last.
    pub fn flush(&mut self) -> Vec<Receipt> {
        self.close_all();
        let queues = self.queues.iter();
        queues.filter_map(|queue| queue.receipt.clone()).collect()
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

    /// Frees a batch's space, and resolves its deliveries.
    pub fn settle(
        &mut self,
        partition: u32,
        completion: Completion,
        result: Result<Offset, Error>,
    ) {
        let queue = &mut self.queues[partition as usize];
        queue.bytes -= completion.bytes;
        self.bytes -= completion.bytes;
        queue.failing = result.is_err();
        if queue.bytes == 0 {
            queue.receipt = None;
        }
        if let Err(error) = &result {
            self.failure.get_or_insert_with(|| error.clone());
        }
        // Nobody need be listening.
        _ = completion.resolve.send(result.map(Fate::Stored));
    }
}

#[cfg(test)]
mod tests;
