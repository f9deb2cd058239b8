//! The batch that ends a transaction in a partition. It is Kafka's control batch, and takes one offset.

use crate::batch::{CONTROL_BIT, TRANSACTIONAL_BIT};
use crate::{Batch, BatchBuilder, Compression, ProducerStamp, Record};

/// Which of a producer's latest 64 transactions are known to have committed. Whoever has missed a marker asks for these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecentCommits {
    /// The serial of the latest committed transaction.
    pub last: u64,
    /// Bit n is set if the transaction with serial `last - n` has committed.
    pub bits: u64,
}

impl RecentCommits {
    /// Adds a committed transaction. Serials may come in any order.
    #[must_use]
    pub fn with(self, serial: u64) -> Self {
        let last = self.last.max(serial);
        let bits = shifted(self.bits, last - self.last) | shifted(1, last - serial);
        Self { last, bits }
    }

    /// Whether a transaction is known to have committed.
    pub fn contains(self, serial: u64) -> bool {
        let age = self.last.checked_sub(serial);
        age.is_some_and(|age| self.bits & shifted(1, age) != 0)
    }
}

fn shifted(bits: u64, by: u64) -> u64 {
    bits.unbounded_shl(by.try_into().unwrap_or(u32::MAX))
}

impl Batch {
    /// A marker. It has no timestamp, so that it changes no search by time.
    pub fn marker(producer_id: i64, epoch: i16, commits: bool) -> Self {
        let mut builder = BatchBuilder::default();
        builder.push(&Record {
            // A version and a kind, and then a version and the coordinator's epoch, which nothing here needs.
            key: Some(vec![0, 0, 0, commits.into()].into()),
            value: Some(vec![0; 6].into()),
            headers: Vec::new(),
            timestamp: -1,
        });
        let stamp = ProducerStamp {
            id: producer_id,
            epoch,
            sequence: -1,
        };
        let flags = TRANSACTIONAL_BIT | CONTROL_BIT;
        builder.finish_with(flags, Compression::None, Some(stamp))
    }

    /// Whether it is a marker, whose record is not for applications.
    pub fn is_marker(&self) -> bool {
        self.attributes() & CONTROL_BIT != 0
    }

    /// Whether it holds records of a transaction.
    pub fn is_transactional(&self) -> bool {
        self.attributes() & (TRANSACTIONAL_BIT | CONTROL_BIT) == TRANSACTIONAL_BIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_serials_that_were_noted_count_as_committed() {
        let commits = [1, 37, 100, 98, 36]
            .into_iter()
            .fold(RecentCommits::default(), RecentCommits::with);
        assert!(
            (0..200)
                .filter(|&it| commits.contains(it))
                .eq([37, 98, 100])
        );
        assert!(!commits.with(u64::MAX).contains(100));
    }

    #[test]
    fn a_producer_can_send_a_transactions_records_but_not_its_marker() {
        let (mut builder, stamp) = (
            BatchBuilder::default(),
            ProducerStamp {
                id: 7,
                epoch: 1,
                sequence: 0,
            },
        );
        builder.push(&Record::default());
        let records = builder.finish_transactional(Compression::None, stamp);
        assert!(records.admit(1000).unwrap().is_transactional());

        let marker = Batch::parse(Batch::marker(7, 2, true).into_bytes()).unwrap();
        assert!(marker.is_marker() && !marker.is_transactional());
        let (_, record) = marker.records(1000).unwrap().next().unwrap().unwrap();
        assert_eq!(record.key.unwrap(), &[0, 0, 0, 1][..]);
        assert!(marker.admit(1000).is_err());
    }
}
