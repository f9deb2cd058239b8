//! How far a reader may go.

use std::ops::Range;

use millrace_record::Offset;

use crate::wire::{Read, Summary};

/// What a reader sees of transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Nothing from the last stable offset on, and no record of an aborted transaction.
    Committed,
    /// Every record below the high watermark, which is as soon as a majority has the record.
    Uncommitted,
}

impl Read {
    pub fn isolation(&self) -> Isolation {
        match self.committed {
            true => Isolation::Committed,
            false => Isolation::Uncommitted,
        }
    }
}

impl Summary {
    /// The last stable offset: every transaction with a record before it has ended.
    pub fn stable(&self) -> Offset {
        self.first_open
            .map_or(self.end_offset, |first| first.max(self.start_offset))
    }

    /// The offsets that can be read.
    pub fn visible(&self, isolation: Isolation) -> Range<Offset> {
        match isolation {
            Isolation::Committed => self.start_offset..self.stable(),
            Isolation::Uncommitted => self.start_offset..self.end_offset,
        }
    }

    /// Whether a reader at `offset` is in range, and has to wait.
    pub fn holds_back(&self, offset: Offset, isolation: Isolation) -> bool {
        (self.visible(isolation).end..=self.end_offset).contains(&offset)
    }
}
