//! Opens and ends transactions.
//!
//! A write and a marker each name their transaction by the coordinator's serial. So a write that comes after its marker
//! is refused, and a marker that comes again ends nothing, whether or not the producer's epoch has moved.

use millrace_record::{Batch, Offset, RecentCommits};

use super::{Outcome, State};
use crate::wire::{Aborted, Append, Mark, Open, Producer, TransactionToken};

impl TransactionToken {
    pub(super) fn opens(self, first_offset: Offset, since_ms: i64) -> Open {
        Open {
            transactional_id: self.transactional_id,
            serial: self.serial,
            first_offset,
            since_ms,
        }
    }
}

impl Producer {
    pub fn commits(&self) -> RecentCommits {
        RecentCommits {
            last: self.last_commit,
            bits: self.commit_bits,
        }
    }
}

impl State {
    /// Takes in a marker, which gets an offset unless it is a repeat. Returns the records that it aborts, if any.
    pub fn mark(&mut self, mark: &Mark, marker: &Batch, term: u64) -> Option<Aborted> {
        let command = mark.append.unwrap_or_default();
        let stamp = marker.producer()?;
        // Nothing is open for a producer that is not remembered, and a late write would be ended as an orphan.
        self.make_space_for(stamp.id, &command).then_some(())?;
        let marker_offset = self.summary.end_offset;
        let mut ended = None;
        let mut ends_empty = false;
        let may_be_forgotten = self.may_be_forgotten(stamp.id, &command);
        self.change_producer(stamp, may_be_forgotten, &command, |producer| {
            if mark.commits && mark.is_noted {
                let RecentCommits { last, bits } = producer.commits().with(mark.serial);
                (producer.last_commit, producer.commit_bits) = (last, bits);
            }
            ends_empty = producer.open.is_none() && mark.serial > producer.marked;
            ended = producer.open.take_if(|open| open.serial == mark.serial);
            (producer.marked, producer.marked_at) =
                (producer.marked.max(mark.serial), marker_offset);
        });
        self.forget_producers(&command);
        // A closed partition may have been found empty, and be about to be freed with its present end.
        if ends_empty && mark.marks_empty && !self.summary.is_closed {
            self.extend(marker, term);
        }
        let first_offset = ended?.first_offset;
        self.extend(marker, term);
        if mark.commits {
            return None;
        }
        self.summary.aborted_end = self.summary.end_offset;
        Some(Aborted {
            producer_id: stamp.id,
            first_offset,
            marker_offset,
            stable_offset: self.summary.stable(),
        })
    }

    /// The producers that have a transaction open, the oldest first.
    pub fn with_open(&self) -> impl Iterator<Item = (i64, Producer)> {
        self.open.iter().flat_map(|&(_, id)| self.producers(id))
    }

    pub(super) fn refuse_token(
        &self,
        known: Option<&Producer>,
        token: &TransactionToken,
        command: &Append,
    ) -> Option<Outcome> {
        let is_crowded = match known.and_then(|it| it.open.as_ref()) {
            _ if known.is_some_and(|it| token.serial <= it.marked) => {
                return Some(Outcome::Ended(true));
            }
            Some(open) => open.serial != token.serial,
            None => self.open.len() >= command.max_producers as usize,
        };
        is_crowded.then_some(Outcome::Crowded(true))
    }
}
