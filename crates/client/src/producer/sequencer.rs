//! The order of one partition's batches: which may be sent, which are sent again, and what a failure means.
//!
//! It does no I/O and reads no clock. A partition stores a batch only if its sequence follows the last one's, and
//! recognises a repeat of its last five, so any batch in the window can be sent any number of times.

use std::collections::VecDeque;

use millrace_record::{ProducerStamp, next_sequence};

use crate::{Error, ErrorCode, Offset};

/// As many batches as a partition remembers.
const WINDOW: usize = 5;

/// Names one sending of one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Attempt {
    number: u64,
    /// Every earlier batch was acknowledged, so a refusal is about this batch and not about them.
    was_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SendState {
    Waiting,
    Sent(Attempt),
    Stored(Offset),
}

#[derive(Debug)]
struct Slot<T> {
    batch: T,
    stamp: ProducerStamp,
    state: SendState,
    /// Some attempt may have stored the batch.
    in_doubt: bool,
    /// The partition has been closed by a resize, and will store neither this batch nor any behind it.
    is_shut_out: bool,
}

#[derive(Debug)]
pub(super) struct Sequencer<T> {
    /// The next batch's stamp, or `None` once the id's epochs are used up.
    stamp: Option<ProducerStamp>,
    window: VecDeque<Slot<T>>,
    attempts: u64,
    /// Only the first batch is sent until it gets through. That holds after a failure, and while the partition may have
    /// forgotten the producer, because the partition would then accept a later batch first.
    cautious: bool,
}

fn first_stamp(id: i64, epoch: i16) -> ProducerStamp {
    ProducerStamp {
        id,
        epoch,
        sequence: 0,
    }
}

impl<T> Sequencer<T> {
    pub fn new(producer_id: i64) -> Self {
        Self {
            stamp: Some(first_stamp(producer_id, 0)),
            window: VecDeque::new(),
            attempts: 0,
            cautious: true,
        }
    }

    pub fn needs_id(&self) -> bool {
        self.stamp.is_none()
    }

    pub fn set_id(&mut self, id: i64) {
        self.stamp = Some(first_stamp(id, 0));
    }

    /// Has later batches use a transaction's id and epoch, even after a failure: the next epoch is another transaction.
    pub fn keep_to(&mut self, id: i64, epoch: i16) {
        if self.stamp.map(|stamp| (stamp.id, stamp.epoch)) != Some((id, epoch)) {
            self.stamp = Some(first_stamp(id, epoch));
        }
    }

    /// The oldest batch that is not settled.
    pub fn first(&self) -> Option<&T> {
        self.window.front().map(|slot| &slot.batch)
    }

    pub fn has_capacity(&self) -> bool {
        self.stamp.is_some() && self.window.len() < WINDOW
    }

    pub fn is_cautious(&self) -> bool {
        self.cautious
    }

    pub fn be_cautious(&mut self) {
        self.cautious = true;
    }

    pub fn awaits_answer(&self) -> bool {
        self.window
            .iter()
            .any(|slot| matches!(slot.state, SendState::Sent(_)))
    }

    /// Adds the batch that `build` makes with the next stamp. The window must have capacity.
    pub fn admit(&mut self, record_count: u32, build: impl FnOnce(ProducerStamp) -> T) {
        let stamp = self
            .stamp
            .as_mut()
            .expect("a window has capacity only with an id");
        self.window.push_back(Slot {
            batch: build(*stamp),
            stamp: *stamp,
            state: SendState::Waiting,
            in_doubt: false,
            is_shut_out: false,
        });
        stamp.sequence = next_sequence(stamp.sequence, record_count);
    }

    /// The next batch to send, if any may be sent now.
    pub fn send(&mut self) -> Option<(Attempt, &T)> {
        if self.cautious && self.awaits_answer() {
            return None;
        }
        let is_waiting = |slot: &Slot<T>| slot.state == SendState::Waiting;
        let place = self.window.iter().position(is_waiting)?;
        self.attempts += 1;
        let attempt = Attempt {
            number: self.attempts,
            was_first: place == 0,
        };
        let slot = &mut self.window[place];
        slot.state = SendState::Sent(attempt);
        Some((attempt, &slot.batch))
    }

    /// Whether the answer to `attempt` is still wanted.
    pub fn awaits(&self, attempt: Attempt) -> bool {
        self.window
            .iter()
            .any(|slot| slot.state == SendState::Sent(attempt))
    }

    /// Takes an attempt's answer, and returns whether it is a failure for good, which calls for [`fail`](Self::fail).
    pub fn answer(&mut self, attempt: Attempt, answer: &Result<Offset, Error>) -> bool {
        let mut slots = self.window.iter_mut();
        let Some(slot) = slots.find(|slot| slot.state == SendState::Sent(attempt)) else {
            return false;
        };
        match answer {
            Ok(offset) => {
                slot.state = SendState::Stored(*offset);
                self.cautious &= !attempt.was_first;
                false
            }
            Err(error) => {
                slot.state = SendState::Waiting;
                slot.in_doubt |= error.outcome_unknown();
                // `LayoutChanged` means that no attempt has stored the batch, and that every late attempt will be refused too.
                slot.in_doubt &= error.code() != ErrorCode::LayoutChanged;
                self.cautious = true;
                let was_resized = matches!(
                    error.code(),
                    ErrorCode::LayoutChanged | ErrorCode::PartitionNotFound
                );
                slot.is_shut_out = was_resized && !slot.in_doubt;
                attempt.was_first && !error.is_retriable() && !slot.is_shut_out
            }
        }
    }

    /// Stops waiting for the answers that are due. Those attempts may still arrive, at any time.
    pub fn abandon(&mut self) {
        for slot in &mut self.window {
            if matches!(slot.state, SendState::Sent(_)) {
                (slot.state, slot.in_doubt, self.cautious) = (SendState::Waiting, true, true);
            }
        }
    }

    /// The oldest batch and its offset, if it is stored.
    pub fn take_stored(&mut self) -> Option<(T, Offset)> {
        let SendState::Stored(offset) = self.window.front()?.state else {
            return None;
        };
        self.window.pop_front().map(|slot| (slot.batch, offset))
    }

    /// Whether no batch has been stored, and no attempt that is on its way will store one.
    pub fn has_stored_none(&self) -> bool {
        let is_absent = |slot: &Slot<T>| slot.state == SendState::Waiting && !slot.in_doubt;
        let is_shut_out = |first: &Slot<T>| first.is_shut_out && is_absent(first);
        self.window.front().is_some_and(is_shut_out) || self.window.iter().all(is_absent)
    }

    /// Returns every batch, so that new batches reuse the sequences. Call it only if [none is stored](Self::has_stored_none).
    pub fn take_back(&mut self) -> impl Iterator<Item = T> {
        self.stamp = self.window.front().map(|slot| slot.stamp).or(self.stamp);
        self.window.drain(..).map(|slot| slot.batch)
    }

    /// Gives up on every batch, and returns each with its offset or with whether it may have been stored.
    ///
    /// Later batches get a new epoch. Once one of them is stored, the partition refuses late attempts of the old epoch.
    pub fn fail(&mut self) -> Vec<(T, Result<Offset, bool>)> {
        self.abandon();
        if !self.window.is_empty() {
            let next_epoch =
                |old: ProducerStamp| Some(first_stamp(old.id, old.epoch.checked_add(1)?));
            self.stamp = self.stamp.and_then(next_epoch);
        }
        let outcome = |slot: Slot<T>| match slot.state {
            SendState::Stored(offset) => (slot.batch, Ok(offset)),
            _ => (slot.batch, Err(slot.in_doubt)),
        };
        self.window.drain(..).map(outcome).collect()
    }
}

#[cfg(test)]
mod tests;
