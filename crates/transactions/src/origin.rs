//! Keeps a late request of a producer with one epoch out of its next transaction.
//!
//! Such a request does not say which transaction it belongs to:
//!
//! 1. A producer asks to commit its first transaction. The request is held up on its way.
//! 2. The producer gives up on that connection, commits over another, and opens its second transaction.
//! 3. The request arrives. Taken at its word, it would commit half of the second transaction.
//!
//! A late request always comes on a connection that its client has left. So where a request could be late, it is refused
//! with an error after which clients ask again. A repeat on the same connection was sent after that answer, by a client
//! that had opened the present transaction, and so was everything that follows it there.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use millrace_cluster::Topic;
use millrace_error::{Error, ErrorKind};
use millrace_groups::GroupOffset;
use millrace_record::Batch;
use parking_lot::Mutex;

use super::{Holder, Open};

/// The most producers that a connection remembers, and the most refused requests of one.
const MAX_PRODUCERS: usize = 64;
const MAX_DOUBTED: usize = 64;

/// One connection, and which transactions its requests are known to be from.
#[derive(Debug, Default)]
pub struct Origin {
    hasher: RandomState,
    producers: Mutex<VecDeque<Known>>,
}

/// What a connection has shown of one producer's epoch. The numbers are serials of transactions.
#[derive(Debug, Default)]
struct Known {
    producer: (i64, i16),
    /// No further write or offset on this connection is from a transaction before this serial.
    since: u64,
    /// No further end request on this connection is for a transaction before this serial.
    ends: u64,
    /// The transaction that this connection's writes have been admitted to.
    writes: u64,
    /// The hashes of the requests that were refused while `doubted_in` was open.
    doubted: Vec<u64>,
    doubted_in: u64,
}

impl Known {
    /// Fails unless the request `is_timely`. A repeat among `hashes` is counted before `is_timely` is asked.
    fn admit(
        &mut self,
        open: &Open,
        hashes: impl Iterator<Item = u64> + Clone,
        is_timely: impl FnOnce(&Self) -> bool,
    ) -> Result<(), Error> {
        if hashes.clone().any(|hash| self.doubted.contains(&hash)) {
            self.since = self.since.max(self.doubted_in);
            self.ends = self.ends.max(self.doubted_in);
            self.doubted = Vec::new();
        }
        if !open.history.has_ended || is_timely(self) {
            return Ok(());
        }
        if std::mem::replace(&mut self.doubted_in, open.serial) != open.serial {
            self.doubted.clear();
        }
        // The earliest hashes are kept, because a client repeats those requests first.
        let free = MAX_DOUBTED - self.doubted.len();
        self.doubted.extend(hashes.take(free));
        let message = "the request may be a late one from the producer's last transaction; send it again on this connection";
        Err(Error::new(ErrorKind::MayBeLate, message))
    }
}

impl Origin {
    /// Random, and never 0.
    pub(super) fn id(&self) -> u64 {
        self.hasher.hash_one("connection") | 1
    }

    fn with<T>(&self, holder: &Holder, work: impl FnOnce(&mut Known) -> T) -> T {
        let producer = (holder.producer_id, holder.epoch);
        let mut producers = self.producers.lock();
        let place = producers.iter().position(|it| it.producer == producer);
        let known = place.and_then(|it| producers.remove(it));
        let mut known = known.unwrap_or_default();
        known.producer = producer;
        let result = work(&mut known);
        producers.truncate(MAX_PRODUCERS - 1);
        producers.push_front(known);
        result
    }

    /// A client waits for the answer to a declaration before it asks to end the transaction.
    pub(super) fn note_declaration(&self, holder: &Holder, serial: u64) {
        self.with(holder, |known| known.ends = known.ends.max(serial));
    }

    pub(super) fn admit_end(&self, holder: &Holder, open: &Open) -> Result<(), Error> {
        let hashes = [self.hasher.hash_one("end")].into_iter();
        self.with(holder, |known| {
            known.admit(open, hashes, |it| it.ends >= open.serial)?;
            known.since = known.since.max(open.serial + 1);
            Ok(())
        })
    }

    /// Whether this connection's writes have been admitted to the transaction `serial`.
    pub(super) fn writes_in(&self, holder: &Holder, serial: u64) -> bool {
        self.with(holder, |known| known.writes == serial)
    }

    /// Only an abort leaves a write that no partition has had. After a commit, a late write is a repeat by sequence.
    pub(super) fn admit_writes(
        &self,
        holder: &Holder,
        open: &Open,
        topic: &Topic,
        batches: &[(u32, &Batch)],
    ) -> Result<(), Error> {
        let hashes = batches.iter().map(|(partition, batch)| {
            let sequence = batch.producer().map(|it| it.sequence);
            self.hasher.hash_one((topic.serial(), partition, sequence))
        });
        let aborted = open.history.aborted;
        self.with(holder, |known| {
            known.admit(open, hashes, |it| aborted == 0 || it.since > aborted)?;
            known.writes = open.serial;
            Ok(())
        })
    }

    /// Whether no other connection has brought a group's offsets since this one, and nothing has been aborted since.
    pub(super) fn is_last_for(&self, group: &str, open: &Open) -> bool {
        open.history.connections.get(group) == Some(&self.id())
    }

    /// A client that gets no answer for its offsets either sends them over another connection, or aborts.
    pub(super) fn admit_offsets(
        &self,
        holder: &Holder,
        open: &Open,
        group: &str,
        offsets: &[GroupOffset],
    ) -> Result<(), Error> {
        let hashes = offsets.iter().map(|it| {
            let place = (&it.partition.topic.name, it.partition.partition);
            self.hasher.hash_one((group, place, it.offset))
        });
        let is_timely = |it: &Known| it.since >= open.serial || self.is_last_for(group, open);
        self.with(holder, |known| known.admit(open, hashes, is_timely))
    }
}
