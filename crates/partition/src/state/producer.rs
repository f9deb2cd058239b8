//! The rules by which a partition tells a producer's next batch from a repeat, and from one that is out of turn.

use millrace_record::{Batch, Offset, ProducerStamp, next_sequence};

use crate::wire::outcome::Kind as Outcome;
use crate::wire::{Append, Producer, StoredBatch, StreamRange};

/// As in Kafka, whose producers have at most this many in flight.
const REMEMBERED_BATCHES: usize = 5;

/// Whether `a` comes before `b`, on a circle of 2^31.
fn precedes(a: i32, b: i32) -> bool {
    (1..1 << 30).contains(&(b.wrapping_sub(a) & i32::MAX))
}

/// The answer to a batch that must not be stored, or `None` if it is the producer's next.
pub fn judge(
    known: Option<&Producer>,
    may_be_forgotten: bool,
    stamp: ProducerStamp,
    records: u32,
    command: &Append,
) -> Option<Outcome> {
    if let Some(sent) = command.stream {
        let stored = known?.stream_range(sent.partition_count)?;
        return (sent.first <= stored.last).then_some(Outcome::Overlap(*stored));
    }
    let may_skip = command.numbered_by_request;
    let era = command.era;
    // Otherwise a second batch could overtake a first that was refused.
    let must_start = (stamp.sequence != 0 && !may_skip).then_some(Outcome::OutOfOrder(0));
    let Some(producer) = known else {
        return must_start.filter(|_| !may_be_forgotten);
    };
    if i32::from(stamp.epoch) < producer.epoch {
        return Some(Outcome::Fenced(producer.epoch));
    }
    if i32::from(stamp.epoch) > producer.epoch {
        return must_start;
    }
    let mut batches = producer.batches.iter();
    if let Some(first) = batches.find(|it| (it.sequence, it.era) == (stamp.sequence, era)) {
        let fingerprints = first.fingerprint.zip(command.fingerprint);
        if fingerprints.is_some_and(|(first, this)| first != this) {
            return Some(Outcome::Reused(stamp.sequence));
        } else if first.records == records {
            return Some(match first.max_timestamp {
                Some(_) => Outcome::Repeat(*first),
                None => Outcome::BaseOffset(first.base_offset),
            });
        }
    }
    let Some((oldest, last)) = producer.batches.first().zip(producer.batches.last()) else {
        // Only a marker has come in this epoch.
        return must_start.filter(|_| !(producer.had_more && may_be_forgotten));
    };
    let next = next_sequence(last.sequence, if may_skip { 1 } else { last.records });
    let is_later =
        precedes(next, stamp.sequence) || stamp.sequence == last.sequence && era > last.era;
    if stamp.sequence == next || may_skip && is_later {
        None
    } else if producer.had_more
        && (precedes(stamp.sequence, oldest.sequence)
            || stamp.sequence == oldest.sequence && era < oldest.era)
    {
        Some(Outcome::Stale(oldest.sequence))
    } else {
        Some(Outcome::OutOfOrder(next))
    }
}

impl Producer {
    /// Where the partition stood when it last heard of this producer.
    pub fn last_offset(&self) -> Offset {
        let written_at = self.batches.last().map_or(0, |last| last.base_offset);
        written_at.max(self.marked_at)
    }

    /// The latest timestamp in the producer's last batch, or the time of a marker that has followed that batch.
    pub fn last_timestamp(&self) -> i64 {
        let last = self.batches.last();
        let unmarked = last.filter(|it| it.base_offset >= self.marked_at);
        let timestamp = unmarked.and_then(|it| it.max_timestamp);
        timestamp.unwrap_or(self.last_write_ms)
    }

    /// Whether a later request was stored in this request's era, so that routing this one again would reorder them.
    pub fn has_overtaken(&self, stamp: ProducerStamp, command: &Append) -> bool {
        let is_later =
            |it: &StoredBatch| it.era == command.era && precedes(stamp.sequence, it.sequence);
        command.numbered_by_request
            && self.epoch == stamp.epoch.into()
            && self.batches.iter().any(is_later)
    }

    fn stream_range(&self, partition_count: u32) -> Option<&StreamRange> {
        let mut ranges = self.stream.iter();
        ranges.find(|it| it.partition_count == partition_count)
    }

    fn extend_stream(&mut self, sent: StreamRange) {
        let mut ranges = self.stream.iter_mut();
        match ranges.find(|it| it.partition_count == sent.partition_count) {
            Some(stored) => {
                stored.last = sent.last;
                stored.last_fingerprint = sent.last_fingerprint;
            }
            None => self.stream.push(sent),
        }
    }

    pub fn reach_epoch(&mut self, epoch: i16) {
        if self.epoch < epoch.into() {
            (self.epoch, self.had_more) = (epoch.into(), false);
            self.batches.clear();
        }
    }

    pub fn remember(
        &mut self,
        stamp: ProducerStamp,
        batch: &Batch,
        command: &Append,
        base_offset: Offset,
    ) {
        if self.batches.len() >= REMEMBERED_BATCHES {
            self.batches.remove(0);
            self.had_more = true;
        }
        if let Some(sent) = command.stream {
            self.extend_stream(sent);
        }
        self.batches.reserve_exact(1);
        self.batches.push(StoredBatch {
            sequence: stamp.sequence,
            records: batch.last_offset_delta() + 1,
            base_offset,
            era: command.era,
            fingerprint: command.fingerprint,
            max_timestamp: command.keeps_timestamp.then(|| batch.max_timestamp()),
        });
    }
}
