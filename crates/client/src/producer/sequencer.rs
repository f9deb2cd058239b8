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
enum Progress {
    Waiting,
    Sent(Attempt),
    Stored(Offset),
}

#[derive(Debug)]
struct Slot<T> {
    batch: T,
    stamp: ProducerStamp,
    progress: Progress,
    /// Some attempt may have stored it.
    in_doubt: bool,
    /// A resize has shut it out, and all behind it.
    is_shut_out: bool,
}

#[derive(Debug)]
pub(super) struct Sequencer<T> {
    /// The next batch's stamp, or `None` once the id's epochs are used up.
    stamp: Option<ProducerStamp>,
    window: VecDeque<Slot<T>>,
    attempts: u64,
    /// Only the first batch is sent until it gets through: after a failure, and while the partition may not know the
    /// producer, when it would take a later batch first.
    cautious: bool,
}

impl<T> Sequencer<T> {
    pub fn new(producer_id: i64) -> Self {
        Self {
            stamp: Some(ProducerStamp {
                id: producer_id,
                epoch: 0,
                sequence: 0,
            }),
            window: VecDeque::new(),
            attempts: 0,
            cautious: true,
        }
    }

    pub fn needs_id(&self) -> bool {
        self.stamp.is_none()
    }

    pub fn set_id(&mut self, id: i64) {
        self.stamp = Some(ProducerStamp {
            id,
            epoch: 0,
            sequence: 0,
        });
    }

    /// Has later batches use a transaction's id and epoch, even after a failure: the next epoch is another transaction.
    pub fn keep_to(&mut self, id: i64, epoch: i16) {
        if self
            .stamp
            .is_none_or(|stamp| (stamp.id, stamp.epoch) != (id, epoch))
        {
            self.stamp = Some(ProducerStamp {
                id,
                epoch,
                sequence: 0,
            });
        }
    }

    /// The oldest batch that is not settled.
    pub fn first(&self) -> Option<&T> {
        self.window.front().map(|slot| &slot.batch)
    }

    pub fn has_room(&self) -> bool {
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
            .any(|slot| matches!(slot.progress, Progress::Sent(_)))
    }

    /// Adds the batch that `build` makes with the next stamp. There must be room.
    pub fn admit(&mut self, record_count: u32, build: impl FnOnce(ProducerStamp) -> T) {
        let stamp = self.stamp.as_mut().expect("there is room only with an id");
        self.window.push_back(Slot {
            batch: build(*stamp),
            stamp: *stamp,
            progress: Progress::Waiting,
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
        let place = self
            .window
            .iter()
            .position(|slot| slot.progress == Progress::Waiting)?;
        self.attempts += 1;
        let attempt = Attempt {
            number: self.attempts,
            was_first: place == 0,
        };
        let slot = &mut self.window[place];
        slot.progress = Progress::Sent(attempt);
        Some((attempt, &slot.batch))
    }

    /// Whether the answer to `attempt` is still wanted.
    pub fn awaits(&self, attempt: Attempt) -> bool {
        self.window
            .iter()
            .any(|slot| slot.progress == Progress::Sent(attempt))
    }

    /// Takes an attempt's answer, and returns whether it is a failure for good, which calls for [`fail`](Self::fail).
    pub fn answer(&mut self, attempt: Attempt, answer: &Result<Offset, Error>) -> bool {
        let mut slots = self.window.iter_mut();
        let Some(slot) = slots.find(|slot| slot.progress == Progress::Sent(attempt)) else {
            return false;
        };
        match answer {
            Ok(offset) => {
                slot.progress = Progress::Stored(*offset);
                self.cautious &= !attempt.was_first;
                false
            }
            Err(error) => {
                slot.progress = Progress::Waiting;
                slot.in_doubt |= error.outcome_unknown();
                // A seal refuses only what no attempt has stored, and then refuses every straggler too.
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
            if matches!(slot.progress, Progress::Sent(_)) {
                (slot.progress, slot.in_doubt, self.cautious) = (Progress::Waiting, true, true);
            }
        }
    }

    /// The oldest batch and its offset, if it is stored.
    pub fn take_stored(&mut self) -> Option<(T, Offset)> {
        let Progress::Stored(offset) = self.window.front()?.progress else {
            return None;
        };
        self.window.pop_front().map(|slot| (slot.batch, offset))
    }

    /// Whether no batch has been stored, and no attempt that is on its way will store one.
    pub fn has_stored_none(&self) -> bool {
        let is_absent = |slot: &Slot<T>| slot.progress == Progress::Waiting && !slot.in_doubt;
        let is_shut_out = self
            .window
            .front()
            .is_some_and(|first| first.is_shut_out && is_absent(first));
        is_shut_out || self.window.iter().all(is_absent)
    }

    /// Returns every batch, for others to take their sequences. It must [have stored none](Self::has_stored_none).
    pub fn take_back(&mut self) -> impl Iterator<Item = T> {
        self.stamp = self.window.front().map(|slot| slot.stamp).or(self.stamp);
        self.window.drain(..).map(|slot| slot.batch)
    }

    /// Gives up on every batch, and returns each with its offset or with whether it may have been stored.
    ///
    /// Later batches get a new epoch, and the first of them to be stored shuts out any straggler of this one.
    pub fn fail(&mut self) -> Vec<(T, Result<Offset, bool>)> {
        self.abandon();
        if !self.window.is_empty() {
            self.stamp = self.stamp.and_then(|stamp| {
                Some(ProducerStamp {
                    epoch: stamp.epoch.checked_add(1)?,
                    sequence: 0,
                    ..stamp
                })
            });
        }
        let outcome = |slot: Slot<T>| match slot.progress {
            Progress::Stored(offset) => (slot.batch, Ok(offset)),
            _ => (slot.batch, Err(slot.in_doubt)),
        };
        self.window.drain(..).map(outcome).collect()
    }
}

#[cfg(test)]
mod tests;
