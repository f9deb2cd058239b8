//! Writes and reads.

mod fetches;

use std::ops::Range;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    DeleteRecordsRequest, FetchRequest, InitProducerIdRequest, ListOffsetsRequest, MetadataRequest,
    OffsetForLeaderEpochRequest, ProduceRequest, TopicName,
};
use kafka_protocol::records::RecordBatchDecoder;
use millrace_proto::v1;
use millrace_record::{Batch, BatchBuilder, Compression, ProducerStamp, Record, now_ms};

use super::*;
use crate::harness::{DEADLINE, values};

const VERSION: i16 = 12;

fn log() -> TopicName {
    TopicName("log".into())
}

fn batch(value: &str, compression: Compression, producer: Option<ProducerStamp>) -> Bytes {
    let (mut builder, value) = (BatchBuilder::default(), Some(value.to_owned().into()));
    builder.push(&Record {
        key: None,
        value,
        headers: Vec::new(),
        timestamp: 5,
    });
    builder.finish(compression, producer).into_bytes()
}

fn produce(batch: Bytes) -> ProduceRequest {
    let data = PartitionProduceData::default().with_records(Some(batch));
    let topic = TopicProduceData::default()
        .with_name(log())
        .with_partition_data(vec![data]);
    ProduceRequest::default()
        .with_acks(-1)
        .with_topic_data(vec![topic])
}

/// Waits for as long as a test may, for one byte from these partitions.
fn fetch(partitions: impl IntoIterator<Item = i32>, offset: i64) -> FetchRequest {
    let wanted = FetchPartition::default()
        .with_fetch_offset(offset)
        .with_partition_max_bytes(1 << 20);
    let partitions = partitions
        .into_iter()
        .map(|it| wanted.clone().with_partition(it));
    let topic = FetchTopic::default()
        .with_topic(log())
        .with_partitions(partitions.collect());
    let request = FetchRequest::default()
        .with_min_bytes(1)
        .with_topics(vec![topic]);
    request.with_max_wait_ms(2 * DEADLINE.as_millis() as i32)
}

impl Wire {
    async fn written(&mut self) -> PartitionProduceResponse {
        self.receive::<ProduceRequest>(VERSION)
            .await
            .responses
            .remove(0)
            .partition_responses
            .remove(0)
    }

    async fn store(&mut self, batch: Bytes) -> PartitionProduceResponse {
        self.send(&produce(batch), VERSION).await;
        self.written().await
    }

    async fn fetched(&mut self, request: &FetchRequest) -> Vec<PartitionData> {
        self.ask(request, VERSION)
            .await
            .responses
            .remove(0)
            .partitions
    }

    /// Writes a batch to partition 0 of `log`. Returns its first offset, or the error's code.
    pub async fn append(&mut self, batch: Batch) -> Result<u64, i16> {
        self.append_to(0, batch).await
    }

    /// Like [`append`](Self::append), for any partition.
    pub async fn append_to(&mut self, partition: i32, batch: Batch) -> Result<u64, i16> {
        let mut request = produce(batch.into_bytes());
        request.topic_data[0].partition_data[0].index = partition;
        self.send(&request, VERSION).await;
        let answer = self.written().await;
        (answer.error_code == 0)
            .then_some(answer.base_offset as u64)
            .ok_or(answer.error_code)
    }

    /// Reads partition 0 up to `end`, with a decoder that is not Millrace's.
    pub async fn read_up_to(&mut self, end: u64) -> Vec<kafka_protocol::records::Record> {
        let (mut records, mut offset) = (Vec::new(), 0);
        while offset < end as i64 {
            let data = self.fetched(&fetch([0], offset)).await.remove(0);
            assert_eq!(data.error_code, 0);
            let mut bytes = data.records.unwrap();
            while bytes.has_remaining() {
                let next = (&bytes[..]).get_i64() + i64::from((&bytes[23..]).get_i32()) + 1;
                let set = RecordBatchDecoder::decode(&mut bytes).unwrap();
                records.extend(set.records.into_iter().filter(|it| it.offset >= offset));
                offset = next;
            }
        }
        records
    }

    /// The offset and the leader epoch that a search of that partition finds.
    async fn list_offset(&mut self, timestamp: i64) -> (i64, i32) {
        let partition = ListOffsetsPartition::default().with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default()
            .with_name(log())
            .with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default().with_topics(vec![topic]);
        let found = &self.ask(&request, 7).await.topics[0].partitions[0];
        (found.offset, found.leader_epoch)
    }

    async fn leader_epoch(&mut self) -> i32 {
        self.leader_epochs().await[0]
    }

    /// The epoch of each partition of the only topic.
    pub async fn leader_epochs(&mut self) -> Vec<i32> {
        let metadata = self
            .ask(&MetadataRequest::default().with_topics(None), VERSION)
            .await;
        Vec::from_iter(
            metadata.topics[0]
                .partitions
                .iter()
                .map(|it| it.leader_epoch),
        )
    }
}

async fn with_log(partitions: u32) -> (Cluster, Wire) {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", partitions).await;
    let wire = Wire::to(&cluster, 1).await;
    (cluster, wire)
}

#[tokio::test]
async fn pipelined_batches_keep_their_order_and_come_back_byte_for_byte() {
    let (cluster, mut wire) = with_log(1).await;
    let batches = Compression::ALL.map(|codec| batch(codec.name(), codec, None));
    for batch in &batches {
        wire.send(&produce(batch.clone()), VERSION).await;
    }
    // It must wait its turn behind the writes.
    wire.send(&fetch([0], 0), VERSION).await;
    for offset in 0..5 {
        assert_eq!(wire.written().await.base_offset, offset);
    }
    let data = wire
        .receive::<FetchRequest>(VERSION)
        .await
        .responses
        .remove(0)
        .partitions
        .remove(0);

    let epoch = wire.leader_epoch().await;
    let stamped = (0..).zip(batches).map(|(offset, it)| {
        Batch::parse(it)
            .unwrap()
            .stamped(offset, epoch)
            .into_bytes()
    });
    assert_eq!(data.records.unwrap(), Vec::from_iter(stamped).concat());
    assert_eq!(
        (
            data.high_watermark,
            data.last_stable_offset,
            data.log_start_offset
        ),
        (5, 5, 0)
    );
    assert_eq!(
        values(&cluster.api(1).read("log").await[0]),
        Compression::ALL.map(Compression::name)
    );
}

#[tokio::test]
async fn a_bad_write_or_read_gets_kafkas_code_and_stores_nothing() {
    let (cluster, mut wire) = with_log(1).await;
    let good = batch("a", Compression::None, None);
    let flipped = [&good[..good.len() - 1], b"\x55"].concat();
    let id = wire
        .ask(
            &InitProducerIdRequest::default().with_transactional_id(None),
            4,
        )
        .await
        .producer_id
        .0;
    let numbered = |sequence| {
        batch(
            "a",
            Compression::None,
            Some(ProducerStamp {
                id,
                epoch: 0,
                sequence,
            }),
        )
    };
    for (batch, code) in [
        (numbered(7), ResponseError::UnknownProducerId),
        // It may only have been overtaken, now that one before it has failed.
        (numbered(8), ResponseError::OutOfOrderSequenceNumber),
        (flipped.into(), ResponseError::CorruptMessage),
        (
            [&good[..], &good].concat().into(),
            ResponseError::InvalidRecord,
        ),
        (Bytes::new(), ResponseError::InvalidRecord),
        (
            batch(&"a".repeat(9 << 20), Compression::None, None),
            ResponseError::MessageTooLarge,
        ),
    ] {
        let written = wire.store(batch).await;
        assert_eq!(
            (written.error_code, written.base_offset),
            (code.code(), -1),
            "{code}"
        );
    }
    let codes = wire
        .fetched(&fetch([0, 1, -1], 1))
        .await
        .into_iter()
        .map(|it| it.error_code);
    assert_eq!(Vec::from_iter(codes), [1, 3, 3]);
    assert_eq!(cluster.api(1).end_offsets("log").await, [0]);

    for _repeat in 0..2 {
        assert_eq!(wire.store(numbered(0)).await.base_offset, 0);
    }
    wire.send(&produce(Bytes::new()).with_acks(0), VERSION)
        .await;
    assert_eq!(wire.read().await, None);
}

#[tokio::test]
async fn a_topic_that_stamps_its_records_shows_that_time_through_both_protocols() {
    let cluster = Cluster::start(1).await;
    let config = [("message.timestamp.type".into(), "logappendtime".into())].into();
    let topic = v1::CreateTopicRequest {
        name: "log".into(),
        config,
        ..Default::default()
    };
    cluster.api(1).create_as(topic).await.unwrap();
    let (mut wire, before) = (Wire::to(&cluster, 1).await, now_ms());
    let time = wire
        .store(batch("a", Compression::Lz4, None))
        .await
        .log_append_time_ms;

    assert!((before..=now_ms()).contains(&time));
    assert_eq!(cluster.api(1).read("log").await[0][0].timestamp(), time);
    let fetched = wire
        .fetched(&fetch([0], 0))
        .await
        .remove(0)
        .records
        .unwrap();
    assert_eq!(Batch::parse(fetched).unwrap().append_time(), Some(time));
}

#[tokio::test]
async fn only_the_leader_takes_writes_and_a_new_one_knows_the_old_epochs_records() {
    let mut cluster = Cluster::with_log(1).await;
    let (old, not_leader) = (
        cluster.api(1).leader("log").await,
        ResponseError::NotLeaderOrFollower.code(),
    );
    let ([follower, _], a) = (cluster.others(old), batch("a", Compression::None, None));
    let mut wire = Wire::to(&cluster, follower).await;
    assert_eq!(wire.store(a.clone()).await.error_code, not_leader);
    let of_old_client = wire.ask(&fetch([0], 0), 10).await;
    assert_eq!(
        of_old_client.responses[0].partitions[0].error_code,
        not_leader
    );
    cluster.api(old).append("log", 0, &["a", "b"]).await;
    assert_eq!(wire.read_up_to(2).await.len(), 2);
    let old_epoch = wire.leader_epoch().await;

    cluster.kill(old);
    let api = cluster.api(follower);
    let led = api
        .partitions_when("log", "another leads", |it| {
            it.leader.is_some_and(|it| it != old)
        })
        .await;
    let mut wire = Wire::to(&cluster, led[0].leader()).await;
    assert_eq!(wire.store(a).await.base_offset, 2);
    let new_epoch = wire.leader_epoch().await;
    // The start, a time, the latest time, and the end.
    for timestamp in [-2, 1, -3] {
        assert_eq!(wire.list_offset(timestamp).await, (0, old_epoch));
    }
    assert_eq!(wire.list_offset(-1).await, (3, new_epoch));
    for (asked, known, expected) in [
        (old_epoch, new_epoch, (0, old_epoch, 2)),
        (new_epoch, -1, (0, new_epoch, 3)),
        (new_epoch + 1, -1, (0, -1, -1)),
        (
            old_epoch,
            old_epoch,
            (ResponseError::FencedLeaderEpoch.code(), -1, -1),
        ),
        (
            old_epoch,
            new_epoch + 1,
            (ResponseError::UnknownLeaderEpoch.code(), -1, -1),
        ),
    ] {
        let partition = OffsetForLeaderPartition::default()
            .with_leader_epoch(asked)
            .with_current_leader_epoch(known);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(log())
            .with_partitions(vec![partition]);
        let response = wire
            .ask(
                &OffsetForLeaderEpochRequest::default().with_topics(vec![topic]),
                4,
            )
            .await;
        let end = &response.topics[0].partitions[0];
        assert_eq!((end.error_code, end.leader_epoch, end.end_offset), expected);
    }
}

#[tokio::test]
async fn deleted_records_are_out_of_range_and_the_new_start_is_in_every_answer() {
    let (cluster, mut wire) = with_log(1).await;
    cluster.api(1).deal("log", 1, 0..3).await;
    for (offset, expected) in [(4, (1, -1)), (-2, (1, -1)), (2, (0, 2)), (-1, (0, 3))] {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        let topic = DeleteRecordsTopic::default()
            .with_name(log())
            .with_partitions(partitions);
        let response = wire
            .ask(&DeleteRecordsRequest::default().with_topics(vec![topic]), 2)
            .await;
        let result = &response.topics[0].partitions[0];
        assert_eq!((result.error_code, result.low_watermark), expected);
    }
    assert_eq!(
        wire.store(batch("a", Compression::None, None))
            .await
            .log_start_offset,
        3
    );
    assert_eq!(wire.fetched(&fetch([0], 2)).await[0].error_code, 1);
    assert_eq!(wire.fetched(&fetch([0], 3)).await[0].log_start_offset, 3);
}

#[tokio::test]
async fn a_producer_goes_on_counting_in_a_topic_that_was_created_again() {
    let (cluster, mut wire) = with_log(1).await;
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let id = wire.ask(&request, 4).await.producer_id.0;
    let numbered = |sequence| {
        batch(
            "a",
            Compression::None,
            Some(ProducerStamp {
                id,
                epoch: 0,
                sequence,
            }),
        )
    };
    assert_eq!(wire.store(numbered(0)).await.base_offset, 0);
    cluster.api(1).delete("log", "").await.unwrap();
    cluster.api(1).create("log", 1).await;
    assert_eq!(wire.store(numbered(1)).await.base_offset, 0);
    assert_eq!(
        wire.store(numbered(3)).await.error_code,
        ResponseError::OutOfOrderSequenceNumber.code()
    );
}

#[tokio::test]
async fn the_leader_epoch_rises_when_a_topic_is_created_again_or_a_partition_is_added_again() {
    let cluster = Cluster::start_with(3, &["resize.grace.ms=10"]).await;
    let (api, mut wire) = (cluster.api(1), Wire::to(&cluster, 1).await);
    let mut epochs = async || {
        api.end_offsets("log").await;
        wire.leader_epochs().await
    };
    api.create("log", 2).await;
    let first = epochs().await;

    api.resize("log", 1).await.unwrap();
    let is_freed = |status: &v1::GetStatusResponse| status.nodes.iter().all(|it| it.replicas == 1);
    api.status_when("the partition is freed", is_freed).await;
    api.resize("log", 2).await.unwrap();
    let second = epochs().await;
    assert!(second[1] > first[1], "{first:?}, then {second:?}");

    api.delete("log", "").await.unwrap();
    api.create("log", 1).await;
    api.resize("log", 2).await.unwrap();
    let third = epochs().await;
    assert!(
        third[0] > second[0] && third[1] > second[1],
        "{second:?}, then {third:?}"
    );
}
