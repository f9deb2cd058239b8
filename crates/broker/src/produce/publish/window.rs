//! A published stream's unacknowledged records: where each goes, and which are stored already. No I/O and no clock.
//!
//! A record's partition depends only on the record, its number and the count of partitions. Each partition has one batch
//! in flight, so it stores its share of the stream in order and without gaps, and its last number says what it has. That
//! holds however many calls send the same records, so a call that its client has left needs no fencing.
//!
//! A record may have been stored before a resize, so it is routed only once each partition that it would then have gone
//! to has been asked. Those answers are final, because a resize seals every partition before it is published.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use millrace_error::Error;
use millrace_partition::StreamRange;
use millrace_record::{
    Batch, BatchBuilder, Compression, Fingerprint, ProducerStamp, Record, partition_for_key,
};
use millrace_topics::record_size;

use super::resumption::reused;

/// So many records in a row share a partition if they have no key. Stored streams rely on it, so it must never change.
const KEYLESS_RUN: u64 = 256;
/// The room for records that an idle call keeps.
const SPARE_RECORDS: usize = 64;

/// How many partitions take a topic's writes.
#[derive(Clone, Debug)]
pub struct Counts {
    pub present: u32,
    /// Each count that the topic had before its last resize.
    pub earlier: BTreeSet<u32>,
}

/// One partition's next batch.
pub struct Parcel {
    pub partition: u32,
    pub range: StreamRange,
    pub batch: Batch,
}

/// The records that wait for one partition.
#[derive(Default)]
struct Queue {
    numbers: VecDeque<u64>,
    /// How many of the first are in flight.
    in_flight: usize,
}

pub struct Window {
    producer_id: i64,
    /// The number of the first of `records`. All before it are stored.
    acknowledged: u64,
    /// `None` for a record that is stored.
    records: VecDeque<Option<Record>>,
    /// The records before this number are stored or queued.
    routed: u64,
    counts: Counts,
    /// What the partitions have said since the last resize.
    told: HashMap<u32, Vec<StreamRange>>,
    queues: BTreeMap<u32, Queue>,
    /// The partitions that have records queued, and none in flight.
    ready: BTreeSet<u32>,
}

impl Window {
    pub fn new(producer_id: i64, start: u64, counts: Counts) -> Self {
        Self {
            producer_id,
            acknowledged: start,
            records: VecDeque::new(),
            routed: start,
            counts,
            told: HashMap::new(),
            queues: BTreeMap::new(),
            ready: BTreeSet::new(),
        }
    }

    /// Every record before this number is stored.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// The number of the next record to be pushed.
    pub fn end(&self) -> u64 {
        self.acknowledged + self.records.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn push(&mut self, records: Vec<Record>) {
        self.records.extend(records.into_iter().map(Some));
    }

    /// Starts over in a later layout epoch. The outcomes of the batches in flight must not be reported any more.
    pub fn resize(&mut self, counts: Counts) {
        self.counts = counts;
        self.routed = self.acknowledged;
        self.told.clear();
        self.queues.clear();
        self.ready.clear();
    }

    /// The partitions to ask before the next [`route`](Self::route).
    pub fn unasked(&self) -> BTreeSet<u32> {
        let mut unasked = BTreeSet::new();
        for &count in &self.counts.earlier {
            let numbers = self.routed..self.end();
            let partitions = numbers.filter_map(|number| self.partition_of(number, count));
            unasked.extend(partitions.filter(|it| !self.told.contains_key(it)));
        }
        unasked
    }

    pub fn hear(&mut self, partition: u32, stored: Vec<StreamRange>) {
        self.told.insert(partition, stored);
    }

    /// Queues each new record for its partition, unless it was stored before a resize.
    pub fn route(&mut self) -> Result<(), Error> {
        for number in self.routed..self.end() {
            let Some(partition) = self.partition_of(number, self.counts.present) else {
                continue;
            };
            let earlier = self.counts.earlier.iter().find_map(|&count| {
                let mut ranges = self.told[&self.partition_of(number, count)?].iter();
                ranges.find(|it| {
                    it.partition_count == count && (it.first..=it.last).contains(&number)
                })
            });
            if let Some(&stored) = earlier {
                self.recognise(number, stored)?;
                continue;
            }
            let queue = self.queues.entry(partition).or_default();
            if queue.numbers.is_empty() {
                self.ready.insert(partition);
            }
            queue.numbers.push_back(number);
        }
        self.routed = self.end();
        self.advance();
        Ok(())
    }

    /// The next batch to send: one record, or as many as fit in `max_bytes`.
    pub fn next_parcel(&mut self, max_bytes: usize) -> Option<Parcel> {
        let partition = self.ready.pop_first()?;
        let numbers = &self.queues[&partition].numbers;
        let records = numbers.iter().map_while(|&number| self.record(number));
        let mut expected_bytes = 0;
        for record in records.clone() {
            expected_bytes += record_size(record);
            if expected_bytes >= max_bytes {
                break;
            }
        }
        let mut builder = BatchBuilder::with_capacity(expected_bytes + 64);
        for record in records {
            if builder.record_count() > 0 && builder.size_with(record) > max_bytes {
                break;
            }
            builder.push(record);
        }
        let in_flight = builder.record_count() as usize;
        let (first, last) = (numbers[0], numbers[in_flight - 1]);
        let range = StreamRange {
            partition_count: self.counts.present,
            first,
            first_fingerprint: self.fingerprint(first)?,
            last,
            last_fingerprint: self.fingerprint(last)?,
        };
        self.queues.get_mut(&partition)?.in_flight = in_flight;
        let stamp = ProducerStamp {
            id: self.producer_id,
            epoch: 0,
            sequence: first as i32 & i32::MAX,
        };
        Some(Parcel {
            partition,
            range,
            batch: builder.finish(Compression::None, Some(stamp)),
        })
    }

    /// A partition has stored its batch.
    pub fn note_stored(&mut self, partition: u32) {
        let queue = self.queues.entry(partition).or_default();
        for number in queue.numbers.drain(..queue.in_flight) {
            self.records[(number - self.acknowledged) as usize] = None;
        }
        self.release(partition);
    }

    /// A partition has refused its batch, because it has `stored` already.
    pub fn note_overlap(&mut self, partition: u32, stored: StreamRange) -> Result<(), Error> {
        while let Some(number) = self
            .queues
            .get_mut(&partition)
            .and_then(|queue| queue.numbers.pop_front_if(|&mut it| it <= stored.last))
        {
            self.recognise(number, stored)?;
        }
        self.release(partition);
        Ok(())
    }

    /// A partition's batch is in flight no more. Whatever of it is not known to be stored is sent again.
    pub fn release(&mut self, partition: u32) {
        match self.queues.get_mut(&partition) {
            Some(queue) if !queue.numbers.is_empty() => {
                queue.in_flight = 0;
                self.ready.insert(partition);
            }
            _ => drop(self.queues.remove(&partition)),
        }
        self.advance();
    }

    /// Takes a record for stored, because a partition that it would go to has got as far as its number.
    ///
    /// The fingerprints are compared here too, for a partition that could not be asked when the call began.
    fn recognise(&mut self, number: u64, range: StreamRange) -> Result<(), Error> {
        let differs = |at, stored| number == at && self.fingerprint(number) != Some(stored);
        if number < range.first
            || differs(range.first, range.first_fingerprint)
            || differs(range.last, range.last_fingerprint)
        {
            return Err(reused(number));
        }
        self.records[(number - self.acknowledged) as usize] = None;
        Ok(())
    }

    fn advance(&mut self) {
        while self.records.pop_front_if(|it| it.is_none()).is_some() {
            self.acknowledged += 1;
        }
        self.routed = self.routed.max(self.acknowledged);
        // No budget counts the spare room.
        if self.records.capacity() > SPARE_RECORDS + 4 * self.records.len() {
            self.records.shrink_to(2 * self.records.len());
        }
    }

    /// Missing once the record is stored.
    fn record(&self, number: u64) -> Option<&Record> {
        self.records[(number - self.acknowledged) as usize].as_ref()
    }

    fn fingerprint(&self, number: u64) -> Option<u64> {
        self.record(number).map(Fingerprint::of)
    }

    fn partition_of(&self, number: u64, count: u32) -> Option<u32> {
        Some(match &self.record(number)?.key {
            Some(key) => partition_for_key(key, count),
            // Ids go up in twos.
            None => {
                ((self.producer_id as u64 / 2 + number / KEYLESS_RUN) % u64::from(count)) as u32
            }
        })
    }
}
