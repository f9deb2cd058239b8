//! Checks that a call goes on with the stream that is stored. No I/O and no clock.
//!
//! A client that follows the protocol starts at or before the end of what is stored, and repeats everything from there
//! unchanged. Partitions judge a repeat by its numbers, so a client that does otherwise must be stopped here:
//!
//! 1. A program stores records 0 to 999, and is started again with its producer id and a count of 500 that it had saved.
//! 2. It sends new records as numbers 500 to 599.
//! 3. The partitions have those numbers, so the new records would be acknowledged and never stored.
//!
//! Each partition has the fingerprints of its first and its last record. Until a call has matched all of those from its
//! start on, nothing of it is acknowledged.

use std::collections::BTreeMap;

use millrace_error::{Error, ErrorKind};
use millrace_partition::StreamRange;
use millrace_record::{Fingerprint, Record};

/// The stored records that a call has yet to repeat: their fingerprints, by number.
#[derive(Default)]
pub struct Resumption(BTreeMap<u64, u64>);

impl Resumption {
    /// For a call whose first record is `start`.
    pub fn new(start: u64, stored: &[StreamRange]) -> Self {
        let marks = stored.iter().flat_map(|it| {
            [
                (it.first, it.first_fingerprint),
                (it.last, it.last_fingerprint),
            ]
        });
        Self(marks.filter(|it| it.0 >= start).collect())
    }

    /// Whether the call has repeated all that was stored when it began.
    pub fn is_proven(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the call's next message.
    pub fn check(&mut self, sequence: u64, records: &[Record]) -> Result<(), Error> {
        let end = sequence + records.len() as u64;
        for (&number, &stored) in self.0.range(sequence..end) {
            if Fingerprint::of(&records[(number - sequence) as usize]) != stored {
                return Err(reused(number));
            }
        }
        self.0 = self.0.split_off(&end);
        Ok(())
    }

    /// The error for a call that sends no more before it is proven.
    pub fn cut_short(&self) -> Error {
        let last = self.0.keys().last().unwrap_or(&0);
        out_of_order(format!(
            "the producer has stored records up to number {last}, and this call has stopped before that; send every unacknowledged record again without waiting for a response, or get a new id from CreateProducer to count from 0 again"
        ))
    }
}

/// Refuses a call that starts past the end of `stored`.
pub fn check_start(start: u64, stored: &[StreamRange]) -> Result<(), Error> {
    match stored.iter().map(|range| range.last + 1).max() {
        Some(end) if start > end => Err(out_of_order(format!(
            "a call starts at the sequence {start}, but the producer has stored nothing from {end} on; start at the first record that was not acknowledged"
        ))),
        _ => Ok(()),
    }
}

/// The error for records that are not those that were stored under their numbers.
pub fn reused(number: u64) -> Error {
    out_of_order(format!(
        "the producer has stored other records with the numbers around {number}; send a repeat unchanged, and get a new id from CreateProducer to count from 0 again"
    ))
}

fn out_of_order(message: String) -> Error {
    Error::new(ErrorKind::OutOfOrderSequence, message)
}
