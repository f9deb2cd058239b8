//! How long a write waits, and for how many replicas.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, TopicName};
use millrace_proto::v1::{self, ErrorCode};
use millrace_record::{Batch, Compression};
use rustix::process::Signal;

use super::Wire;
use crate::harness::*;

const VERSION: i16 = 11;

/// For partition 0 of `log`.
pub fn request_for(batch: Batch) -> ProduceRequest {
    let data = PartitionProduceData::default().with_records(Some(batch.into_bytes()));
    let topic = TopicProduceData::default()
        .with_name(TopicName("log".into()))
        .with_partition_data(vec![data]);
    ProduceRequest::default()
        .with_acks(-1)
        .with_topic_data(vec![topic])
}

fn request(value: &str, timeout: Duration) -> ProduceRequest {
    request_for(batch(text_records(&[value]), Compression::None, None))
        .with_timeout_ms(timeout.as_millis() as i32)
}

impl Wire {
    pub async fn refusal(&mut self) -> Option<ResponseError> {
        let response = self.receive::<ProduceRequest>(VERSION).await;
        ResponseError::try_from_code(response.responses[0].partition_responses[0].error_code)
    }

    pub async fn refusal_of(&mut self, request: &ProduceRequest) -> Option<ResponseError> {
        self.send(request, VERSION).await;
        self.refusal().await
    }
}

/// Waits until the leader has all three replicas in sync, and returns it.
async fn settled_leader(cluster: &Cluster) -> u32 {
    let api = cluster.api(1);
    let settled = api.partitions_when("log", "all are in sync", |it| it.in_sync.len() == 3);
    settled.await[0].leader()
}

#[tokio::test]
async fn an_overloaded_node_waits_for_as_long_as_each_request_says_and_keeps_the_order() {
    let settings = [
        "append.buffer.bytes=4KiB",
        "node.timeout.ms=30s",
        "replica.lag.time.max.ms=60s",
        "write.timeout.ms=3s",
    ];
    let mut cluster = Cluster::start_with(3, &settings).await;
    cluster.api(1).create("log", 1).await;
    let leader = settled_leader(&cluster).await;
    let (mut filler, mut hasty) = (
        Wire::to(&cluster, leader).await,
        Wire::to(&cluster, leader).await,
    );
    let padding = "x".repeat(5000);
    for follower in cluster.others(leader) {
        cluster.node(follower).signal(Signal::STOP);
    }

    // The second write has all the room from the moment at which the first is answered.
    let unconfirmed = request(&padding, Duration::from_secs(1));
    filler.send(&unconfirmed, VERSION).await;
    filler.send(&request(&padding, DEADLINE), VERSION).await;
    assert_eq!(filler.refusal().await, Some(RequestTimedOut));

    let (timeout, sent) = (Duration::from_secs(4), Instant::now());
    hasty.send(&request("refused", timeout), VERSION).await;
    assert_eq!(hasty.refusal().await, Some(NotEnoughReplicas));
    assert!(sent.elapsed() >= timeout);
    hasty.send(&request("overtaker", DEADLINE), VERSION).await;
    assert_eq!(hasty.read().await, None);

    // Together they have far more than may wait in the node.
    let mut crowd = join_all((0..40).map(|_| Wire::to(&cluster, leader))).await;
    for (client, wire) in crowd.iter_mut().enumerate() {
        for turn in 0..3 {
            let value = format!("{client} {turn} {padding}");
            wire.send(&request(&value, DEADLINE), VERSION).await;
        }
    }
    for follower in cluster.others(leader) {
        cluster.node(follower).signal(Signal::CONT);
    }
    assert_eq!(filler.refusal().await, None);
    for wire in &mut crowd {
        for _turn in 0..3 {
            assert_eq!(wire.refusal().await, None);
        }
    }
    let stored = cluster.api(leader).read_values("log").await.remove(0);
    assert_eq!(stored.len(), 2 + 3 * crowd.len());
    for client in 0..crowd.len() {
        let prefix = format!("{client} ");
        let turns = stored.iter().filter_map(|it| it.strip_prefix(&prefix));
        assert_eq!(String::from_iter(turns.map(|it| &it[..1])), "012");
    }
}

async fn with_min_in_sync(settings: &[&str], count: u32) -> (Cluster, u32) {
    let cluster = Cluster::start_with(3, settings).await;
    let topic = v1::CreateTopicRequest {
        name: "log".into(),
        partition_count: 1,
        config: [("min.insync.replicas".into(), count.to_string())].into(),
        ..Default::default()
    };
    cluster.api(1).create_as(topic).await.unwrap();
    let leader = settled_leader(&cluster).await;
    (cluster, leader)
}

#[tokio::test]
async fn a_write_is_answered_only_once_min_insync_replicas_have_it() {
    let settings = ["node.timeout.ms=30s", "replica.lag.time.max.ms=60s"];
    let (mut cluster, leader) = with_min_in_sync(&settings, 3).await;
    let [frozen, follower] = cluster.others(leader);
    let mut wire = Wire::to(&cluster, leader).await;
    cluster.node(frozen).signal(Signal::STOP);

    let api = cluster.api(follower);
    let forwarded = tokio::spawn(async move { api.append("log", 0, &["forwarded"]).await });
    eventually("a majority has it", async || {
        require(cluster.api(leader).end_offsets("log").await, |it| {
            it == &[1]
        })
    })
    .await;
    let hasty = request("hasty", Duration::from_secs(1));
    assert_eq!(
        wire.refusal_of(&hasty).await,
        Some(NotEnoughReplicasAfterAppend)
    );
    assert!(!forwarded.is_finished());

    wire.send(&request("patient", DEADLINE), VERSION).await;
    cluster.node(frozen).signal(Signal::CONT);
    assert_eq!((forwarded.await.unwrap(), wire.refusal().await), (0, None));
}

#[tokio::test]
async fn connections_with_the_most_unanswered_writes_hold_up_no_other() {
    // Writes of this size let 16 connections have a turn at once. The last of each finds its connection's queue full.
    const CONNECTIONS: i64 = 16;
    const WRITES: i64 = 66;
    let padding = "x".repeat(1024);
    let settings = [
        "append.buffer.bytes=4KiB",
        "node.timeout.ms=30s",
        "replica.lag.time.max.ms=60s",
    ];
    let (mut cluster, leader) = with_min_in_sync(&settings, 3).await;
    let [frozen, _] = cluster.others(leader);
    let mut waiting = join_all((0..CONNECTIONS).map(|_| Wire::to(&cluster, leader))).await;
    let mut other = Wire::to(&cluster, leader).await;
    cluster.node(frozen).signal(Signal::STOP);
    for wire in &mut waiting {
        for _ in 0..WRITES {
            wire.send(&request(&padding, DEADLINE), VERSION).await;
        }
    }

    let (probe, mut probes) = (request("probe", DEADLINE).with_acks(1), 0);
    eventually("a write is stored after all that wait", async || {
        let response = other.ask(&probe, VERSION).await;
        let answer = &response.responses[0].partition_responses[0];
        assert_eq!(answer.error_code, 0);
        let before = answer.base_offset - probes;
        probes += 1;
        require(before, |&it| it == CONNECTIONS * WRITES)
    })
    .await;

    // Had the probe waited for them, they would have failed by now.
    cluster.node(frozen).signal(Signal::CONT);
    for wire in &mut waiting {
        for _ in 0..WRITES {
            assert_eq!(wire.refusal().await, None);
        }
    }
}

#[tokio::test]
async fn every_front_refuses_a_write_while_fewer_than_min_insync_replicas_are_in_sync() {
    // As in Kafka, more than the topic has means all.
    let (mut cluster, leader) = with_min_in_sync(&[], 5).await;
    let [lost, follower] = cluster.others(leader);
    cluster.kill(lost);
    let api = cluster.api(follower);
    let led = api.partitions_when("log", "one is out of sync", |it| it.in_sync.len() == 2);
    let mut wire = Wire::to(&cluster, led.await[0].leader()).await;

    let refused = api.produce(to_topic("log", text_records(&["grpc"]))).await;
    let message = assert_refused(refused, ErrorCode::Unavailable);
    assert_mentions(&message, &["min.insync.replicas", "only 2"]);
    let line = r#"POST /api/records {"topic": "log", "value": "http"}"#;
    assert_mentions(&cluster.http(follower, line, &[]).await.body, &["only 2"]);
    let write = request("kafka", DEADLINE);
    assert_eq!(wire.refusal_of(&write).await, Some(NotEnoughReplicas));
    assert_eq!(wire.refusal_of(&write.with_acks(1)).await, None);

    cluster.bring_back(lost).await;
    let leader = settled_leader(&cluster).await;
    assert_eq!(cluster.api(leader).append("log", 0, &["again"]).await, 1);
}

#[tokio::test]
async fn a_lone_survivor_keeps_to_min_insync_replicas_and_the_status_says_so() {
    let (mut cluster, _) = with_min_in_sync(&[], 2).await;
    cluster.kill(1);
    cluster.kill(2);
    cluster.recover(3, &[1, 2]).await;
    let api = cluster.api(3);
    let is_named = |it: &v1::GetStatusResponse| matches!(&it.problems[..], [only] if only.contains("min.insync.replicas"));
    let status = api.status_when("the setting is named", is_named).await;
    assert_mentions(&status.problems[0], &["\"log\"", "writes are refused"]);
    assert_mentions(&status.warnings.concat(), &["only 1 of its 3 replicas"]);

    let mut wire = Wire::to(&cluster, 3).await;
    let write = request("alone", DEADLINE);
    assert_eq!(wire.refusal_of(&write).await, Some(NotEnoughReplicas));
}

#[tokio::test]
async fn the_records_without_keys_in_a_batch_for_a_compacted_topic_are_named() {
    let cluster = Cluster::start(1).await;
    let create = "topic create log --partitions 1 --config cleanup.policy=compact";
    cluster.cli(create).succeeds().await;
    let records = vec![keyed("a", "1"), record("2"), keyed("c", "3"), record("4")];
    let write = request_for(batch(records, Compression::Lz4, None));
    let response = Wire::to(&cluster, 1).await.ask(&write, VERSION).await;
    let answer = &response.responses[0].partition_responses[0];
    let named = Vec::from_iter(answer.record_errors.iter().map(|it| it.batch_index));
    assert_eq!(
        (answer.error_code, named),
        (InvalidRecord.code(), vec![1, 3])
    );
}
