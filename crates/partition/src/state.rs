//! Decides what an append does: the offsets that it gets, or why it gets none. No I/O and no clock.

mod producer;
#[cfg(test)]
mod tests;
mod transactions;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;

use bytes::Bytes;
use millrace_record::{Batch, Offset, ProducerStamp, is_planted};
use millrace_replication::{StateKeys, Unreadable};
use prost::Message;

use crate::wire::outcome::Kind as Outcome;
use crate::wire::{Append, Chooser, Producer, Resume, Seal, Summary, TermEnd, TransactionToken};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Summary,
    Producer(i64),
    Term(u64),
}

impl Key {
    fn encode(self) -> Bytes {
        match self {
            Self::Summary => Bytes::from_static(b"s"),
            Self::Producer(id) => [&b"p"[..], &id.to_be_bytes()].concat().into(),
            Self::Term(term) => [&b"t"[..], &term.to_be_bytes()].concat().into(),
        }
    }

    fn decode(key: &[u8]) -> Option<Self> {
        match key.split_first()? {
            (b's', []) => Some(Self::Summary),
            (b'p', id) => Some(Self::Producer(i64::from_be_bytes(id.try_into().ok()?))),
            (b't', term) => Some(Self::Term(u64::from_be_bytes(term.try_into().ok()?))),
            _ => None,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct State {
    pub summary: Summary,
    /// The first offset of each term that stored anything.
    terms: BTreeMap<u64, Offset>,
    /// Boxed, because most partitions have one producer, and the smallest map has room for four.
    producers: HashMap<i64, Box<Producer>>,
    /// The producers without an open transaction. The producer that has been quiet longest comes first.
    quiet: BTreeSet<(Offset, i64)>,
    /// The producers with an open transaction, by that transaction's first offset. They are never forgotten.
    open: BTreeSet<(Offset, i64)>,
    changed: BTreeSet<Key>,
}

impl State {
    /// Gives the batch the next offsets, unless it is a repeat or out of turn.
    pub fn append(
        &mut self,
        command: &Append,
        batch: &Batch,
        term: u64,
        token: Option<TransactionToken>,
    ) -> Outcome {
        let base_offset = self.summary.end_offset;
        let records = batch.last_offset_delta() + 1;
        if is_planted("forgotten-producers") && !self.terms.contains_key(&term) && base_offset > 0 {
            for (_, id) in std::mem::take(&mut self.quiet) {
                self.producers.remove(&id);
            }
            self.summary.highest_forgotten_producer = Some(i64::MAX);
        }
        let is_outdated = command.layout_epoch < self.summary.layout_epoch
            && (self.summary.is_closed || command.chooser() == Chooser::Layout);
        let is_shut_out = is_outdated || self.summary.is_retired;
        let sealed = is_shut_out.then_some(Outcome::Sealed(self.summary.layout_epoch));
        if let Some(stamp) = batch.producer() {
            if !self.make_space_for(stamp.id, command) {
                return Outcome::Crowded(true);
            }
            let may_be_forgotten = self.may_be_forgotten(stamp.id, command)
                && !token.as_ref().is_some_and(|it| it.has_own_epoch);
            let known = self.producer(stamp.id);
            let refuse = |token| self.refuse_token(known, token, command);
            let refusal = token.as_ref().and_then(refuse);
            let judged = || producer::judge(known, may_be_forgotten, stamp, records, command);
            // The seal explains a gap in the sequence. A repeat is answered as ever, except a stream's: the overlap may be
            // with a later layout of the same count, and its records may be in other partitions.
            let outcome = match refusal.or_else(judged) {
                late @ Some(_) if known.is_some_and(|it| it.has_overtaken(stamp, command)) => late,
                gap @ (None | Some(Outcome::OutOfOrder(_) | Outcome::Overlap(_))) => sealed.or(gap),
                other => other,
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
            let is_outside = token.is_none() && known.is_some_and(|it| it.open.is_some());
            if is_outside && command.keeps_to_transaction {
                return Outcome::OutsideTransaction(true);
            }
            self.change_producer(stamp, may_be_forgotten, command, |producer| {
                producer.remember(stamp, batch, command, base_offset);
                if let (Some(token), None) = (token, &producer.open) {
                    producer.open = Some(token.opens(base_offset, command.time_ms));
                }
            });
        } else if let Some(outcome) = sealed {
            return outcome;
        }
        if command.chooser() == Chooser::KafkaClient {
            self.summary.kafka_write_ms = Some(command.time_ms);
        }
        self.forget_producers(command);
        self.extend(batch, term);
        Outcome::BaseOffset(base_offset)
    }

    fn extend(&mut self, batch: &Batch, term: u64) {
        self.terms.entry(term).or_insert_with(|| {
            self.changed.insert(Key::Term(term));
            self.summary.end_offset
        });
        self.summary.end_offset += u64::from(batch.last_offset_delta()) + 1;
        self.summary.appended_bytes += batch.bytes().len() as u64;
        self.changed.insert(Key::Summary);
    }

    pub fn producer(&self, id: i64) -> Option<&Producer> {
        self.producers.get(&id).map(Box::as_ref)
    }

    /// The producer with this id, or all if it is 0.
    pub fn producers(&self, id: i64) -> impl Iterator<Item = (i64, Producer)> {
        let all = (id == 0).then_some(&self.producers).into_iter().flatten();
        all.chain(self.producers.get_key_value(&id))
            .map(|(&id, producer)| (id, Producer::clone(producer)))
    }

    fn may_be_forgotten(&self, id: i64, command: &Append) -> bool {
        Some(id) <= self.summary.highest_forgotten_producer || id < command.former_producers
    }

    /// Changes a producer, which is first brought to the stamp's epoch if that is higher.
    fn change_producer(
        &mut self,
        stamp: ProducerStamp,
        may_be_forgotten: bool,
        command: &Append,
        change: impl FnOnce(&mut Producer),
    ) {
        let producer = self.producers.entry(stamp.id).or_insert_with(|| {
            Box::new(Producer {
                epoch: stamp.epoch.into(),
                had_more: may_be_forgotten,
                ..Producer::default()
            })
        });
        match &producer.open {
            Some(open) => self.open.remove(&(open.first_offset, stamp.id)),
            None => self.quiet.remove(&(producer.last_offset(), stamp.id)),
        };
        producer.reach_epoch(stamp.epoch);
        producer.last_write_ms = command.time_ms;
        change(producer);
        self.file_producer(stamp.id);
        self.changed.extend([Key::Producer(stamp.id), Key::Summary]);
    }

    fn file_producer(&mut self, id: i64) {
        let producer = &self.producers[&id];
        match &producer.open {
            Some(open) => self.open.insert((open.first_offset, id)),
            None => self.quiet.insert((producer.last_offset(), id)),
        };
        self.summary.first_open = self.open.first().map(|&(offset, _)| offset);
    }

    /// Moves the start forward to `before`, if that is not beyond the end.
    pub fn trim(&mut self, before: Offset) -> Outcome {
        if before > self.summary.end_offset {
            return Outcome::Beyond(self.summary.end_offset);
        }
        let start = self.summary.start_offset.max(before);
        self.summary.start_offset = start;
        self.changed.insert(Key::Summary);
        let has_ended = |next_start: &Offset| *next_start <= start;
        while self.terms.values().nth(1).is_some_and(has_ended) {
            let first = self.terms.pop_first();
            self.changed.extend(first.map(|(term, _)| Key::Term(term)));
        }
        Outcome::StartOffset(start)
    }

    /// A repeat keeps the first barrier.
    pub fn seal(&mut self, seal: Seal) {
        let summary = &mut self.summary;
        if seal.initial_offset > summary.end_offset {
            (summary.start_offset, summary.end_offset) = (seal.initial_offset, seal.initial_offset);
            summary.highest_forgotten_producer = Some(seal.former_producers);
        }
        if seal.layout_epoch > summary.layout_epoch {
            (summary.layout_epoch, summary.barrier, summary.is_closed) =
                (seal.layout_epoch, summary.end_offset, false);
            summary.is_retired = false;
        }
        let closes = seal.closes && seal.layout_epoch == summary.layout_epoch;
        let is_empty = summary.start_offset == summary.end_offset && summary.first_open.is_none();
        summary.is_closed |= closes;
        summary.is_retired |= closes && seal.retires && is_empty;
        self.changed.insert(Key::Summary);
    }

    /// Lets the tombstones before an offset go.
    pub fn raise_delete_horizon(&mut self, delete_horizon: Offset) {
        let within_log = delete_horizon.min(self.summary.end_offset);
        self.summary.delete_horizon = self.summary.delete_horizon.max(within_log);
        self.changed.insert(Key::Summary);
    }

    /// Leaves out the offsets that lost records may have had.
    pub fn resume(&mut self, resume: Resume) {
        // The seal comes first, or a new partition would seem to have passed its initial offset.
        resume.seal.into_iter().for_each(|seal| self.seal(seal));
        self.summary.end_offset = self.summary.end_offset.saturating_add(resume.gap);
        if resume.forgotten_producers.is_some() {
            let highest = &mut self.summary.highest_forgotten_producer;
            *highest = resume.forgotten_producers.max(*highest);
            for (&id, producer) in &mut self.producers {
                producer.marked_at = producer.last_offset();
                producer.batches.clear();
                producer.had_more = true;
                self.changed.insert(Key::Producer(id));
            }
        }
        self.changed.insert(Key::Summary);
    }

    /// What `resume` does, for a cluster below level 4.
    pub fn skip(&mut self, at_least: Offset) {
        self.summary.end_offset = at_least.max(self.summary.end_offset + (1 << 32));
        self.changed.insert(Key::Summary);
    }

    /// The term in which the record at `offset` was stored, unless that is beyond the last.
    pub fn term_at(&self, offset: Offset) -> Option<u64> {
        let (&term, _) = self.terms.iter().rfind(|&(_, &first)| first <= offset)?;
        (offset < self.summary.end_offset).then_some(term)
    }

    pub fn term_end(&self, term: u64) -> TermEnd {
        let last = self.terms.range(..=term).next_back();
        let mut later = self.terms.range((Bound::Excluded(term), Bound::Unbounded));
        let next = later.next();
        TermEnd {
            term: last.map_or(term, |(&term, _)| term),
            end_offset: next.map_or(self.summary.end_offset, |(_, &start)| start),
        }
    }

    /// Whether a producer is remembered or can be, without forgetting one that may still repeat a batch.
    fn make_space_for(&mut self, id: i64, command: &Append) -> bool {
        let most = command.max_recent_producers as usize;
        if most == 0 || self.producers.len() < most || self.producers.contains_key(&id) {
            return true;
        }
        self.forget_producers(command);
        self.producers.len() < most
    }

    fn forget_producers(&mut self, command: &Append) {
        let now_ms = command.time_ms;
        let is_recent = |it: &Producer| now_ms.abs_diff(it.last_write_ms) < command.min_memory_ms;
        let quiet_since = now_ms.saturating_sub_unsigned(command.producer_expiry_ms);
        while let Some(&(_, id)) = self.quiet.first()
            && (self.producers.len() > command.max_producers as usize
                && !is_recent(&self.producers[&id])
                || self.producers[&id].last_write_ms < quiet_since)
        {
            self.quiet.pop_first();
            self.producers.remove(&id);
            self.changed.insert(Key::Producer(id));
            self.summary.highest_forgotten_producer =
                self.summary.highest_forgotten_producer.max(Some(id));
        }
    }

    fn value(&self, key: Key) -> Option<Bytes> {
        let value = match key {
            Key::Summary => self.summary.encode_to_vec(),
            Key::Producer(id) => self.producers.get(&id)?.encode_to_vec(),
            Key::Term(term) => self.terms.get(&term)?.encode_to_vec(),
        };
        Some(value.into())
    }

    /// The keys that have changed since the last call, with `None` for those that are gone.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|key| (key.encode(), self.value(key)))
    }

    pub fn export(&self) -> StateKeys {
        let producers = self.producers.keys().copied().map(Key::Producer);
        let terms = self.terms.keys().copied().map(Key::Term);
        let keys = producers.chain(terms).chain([Key::Summary]);
        keys.filter_map(|key| Some((key.encode(), self.value(key)?)))
            .collect()
    }

    pub fn restore(keys: &StateKeys) -> Result<Self, Unreadable> {
        let mut state = Self::default();
        for (key, value) in keys {
            let unknown = || Unreadable(format!("a partition has the unknown key {key:?}"));
            match Key::decode(key).ok_or_else(unknown)? {
                Key::Summary => state.summary = Summary::decode(&value[..])?,
                Key::Term(term) => drop(state.terms.insert(term, u64::decode(&value[..])?)),
                Key::Producer(id) => {
                    state
                        .producers
                        .insert(id, Producer::decode(&value[..])?.into());
                    state.file_producer(id);
                }
            }
        }
        Ok(state)
    }
}
