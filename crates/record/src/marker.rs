//! The batch that ends a transaction in a partition. It is Kafka's control batch, and takes one offset.

use crate::batch::{CONTROL_BIT, TRANSACTIONAL_BIT};
use crate::{Batch, BatchBuilder, Compression, ProducerStamp, Record};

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
        builder.finish_with(
            TRANSACTIONAL_BIT | CONTROL_BIT,
            Compression::None,
            Some(stamp),
        )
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
