//! A producer with one epoch gives up on a connection, whose request then arrives during its next transaction.

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest,
    TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::StrBytes;
use millrace_record::{BatchBuilder, Compression, ProducerStamp};

use super::Wire;
use super::writes::request_for;
use crate::harness::*;

fn text<T: From<StrBytes>>(text: &'static str) -> T {
    StrBytes::from_static_str(text).into()
}

/// Each request returns its refusal, if it has one.
struct Producer {
    id: i64,
}

impl Producer {
    /// With a cluster that has the topic `log`, and two connections.
    async fn start() -> (Cluster, Self, [Wire; 2]) {
        let cluster = Cluster::start(1).await;
        cluster.api(1).create("log", 1).await;
        let mut wires = [Wire::to(&cluster, 1).await, Wire::to(&cluster, 1).await];
        let init = InitProducerIdRequest::default()
            .with_transactional_id(Some(text("old")))
            .with_transaction_timeout_ms(600_000);
        let id = wires[0].ask(&init, 4).await.producer_id.0;
        (cluster, Self { id }, wires)
    }

    /// Declares the partition and the group.
    async fn begin(&self, wire: &mut Wire) {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(text("log"))
            .with_partitions(vec![0]);
        let partitions = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text("old"))
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_topics(vec![topic]);
        eventually("the last transaction has its markers", async || {
            let topics = wire.ask(&partitions, 3).await.results_by_topic_v3_and_below;
            require(
                topics[0].results_by_partition[0].partition_error_code,
                |&it| it == 0,
            )
        })
        .await;
        let group = AddOffsetsToTxnRequest::default()
            .with_transactional_id(text("old"))
            .with_producer_id(self.id.into())
            .with_group_id(text("group"));
        assert_eq!(wire.ask(&group, 3).await.error_code, 0);
    }

    async fn write(&self, wire: &mut Wire, sequence: i32, value: &str) -> Option<ResponseError> {
        let mut builder = BatchBuilder::default();
        builder.push(&record(value).into_record(0));
        let stamp = ProducerStamp {
            id: self.id,
            epoch: 0,
            sequence,
        };
        let request = request_for(builder.finish_transactional(Compression::None, stamp));
        wire.refusal_of(&request.with_transactional_id(Some(text("old"))))
            .await
    }

    async fn send_offset(&self, wire: &mut Wire, offset: i64) -> Option<ResponseError> {
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default()
            .with_name(text("log"))
            .with_partitions(vec![partition]);
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text("old"))
            .with_producer_id(self.id.into())
            .with_group_id(text("group"))
            .with_topics(vec![topic]);
        ResponseError::try_from_code(wire.ask(&request, 3).await.topics[0].partitions[0].error_code)
    }

    async fn end(&self, wire: &mut Wire, commits: bool) -> Option<ResponseError> {
        let request = EndTxnRequest::default()
            .with_transactional_id(text("old"))
            .with_producer_id(self.id.into())
            .with_committed(commits);
        ResponseError::try_from_code(wire.ask(&request, 3).await.error_code)
    }
}

async fn until_read(cluster: &Cluster, expected: &str) {
    eventually("the last transaction is read", async || {
        require(cluster.printed("consume log --until-end").await, |it| {
            it == expected
        })
    })
    .await;
}

#[tokio::test]
async fn a_late_end_leaves_the_next_transaction_open() {
    let (cluster, it, [mut left, mut used]) = Producer::start().await;
    it.begin(&mut left).await;
    assert_eq!(it.write(&mut left, 0, "first").await, None);
    assert_eq!(it.end(&mut used, true).await, None);
    it.begin(&mut used).await;
    assert_eq!(it.write(&mut used, 1, "undone").await, None);
    assert_eq!(it.end(&mut left, true).await, Some(ConcurrentTransactions));
    assert_eq!(it.end(&mut used, false).await, None);

    // A client that has really moved asks again.
    it.begin(&mut used).await;
    assert_eq!(it.write(&mut used, 2, "third").await, None);
    let mut new = Wire::to(&cluster, 1).await;
    assert_eq!(it.end(&mut new, true).await, Some(ConcurrentTransactions));
    assert_eq!(it.end(&mut new, true).await, None);
    until_read(&cluster, "first\nthird\n").await;
}

#[tokio::test]
async fn a_late_write_of_an_aborted_transaction_is_not_part_of_the_next() {
    let (cluster, it, [mut left, mut coordinator]) = Producer::start().await;
    it.begin(&mut coordinator).await;
    assert_eq!(it.write(&mut left, 0, "undone").await, None);
    assert_eq!(it.end(&mut coordinator, false).await, None);
    it.begin(&mut coordinator).await;
    for sequence in [1, 2] {
        assert_eq!(
            it.write(&mut left, sequence, "late").await,
            Some(NotEnoughReplicas)
        );
    }
    let mut used = Wire::to(&cluster, 1).await;
    assert_eq!(
        it.write(&mut used, 1, "second").await,
        Some(NotEnoughReplicas)
    );
    assert_eq!(it.write(&mut used, 1, "second").await, None);
    assert_eq!(
        it.write(&mut left, 3, "late").await,
        Some(NotEnoughReplicas)
    );
    assert_eq!(it.end(&mut coordinator, true).await, None);

    it.begin(&mut coordinator).await;
    assert_eq!(it.write(&mut used, 2, "third").await, None);
    assert_eq!(it.end(&mut coordinator, true).await, None);
    until_read(&cluster, "second\nthird\n").await;
}

#[tokio::test]
async fn a_late_offset_does_not_replace_that_of_the_next_transaction() {
    let (cluster, it, [mut left, mut coordinator]) = Producer::start().await;
    let mut used = Wire::to(&cluster, 1).await;
    for offset in [1, 2] {
        it.begin(&mut coordinator).await;
        assert_eq!(it.send_offset(&mut left, offset).await, None);
        assert_eq!(it.end(&mut coordinator, true).await, None);
    }
    it.begin(&mut coordinator).await;
    assert_eq!(
        it.send_offset(&mut used, 3).await,
        Some(CoordinatorLoadInProgress)
    );
    assert_eq!(it.send_offset(&mut used, 3).await, None);
    assert_eq!(it.end(&mut coordinator, true).await, None);

    it.begin(&mut coordinator).await;
    assert_eq!(it.send_offset(&mut used, 4).await, None);
    assert_eq!(
        it.send_offset(&mut left, 3).await,
        Some(CoordinatorLoadInProgress)
    );
    assert_eq!(it.end(&mut coordinator, false).await, None);

    // After an abort, even the last connection may have been left.
    it.begin(&mut coordinator).await;
    assert_eq!(
        it.send_offset(&mut used, 5).await,
        Some(CoordinatorLoadInProgress)
    );
}
