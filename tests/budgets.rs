//! A node's memory under crowds of clients that stall. `benches/scenarios/stalled.rs` has the figures for larger crowds.

mod http2;
mod readers;
mod sizes;

use std::time::Duration;

use futures_util::future::join_all;
use millrace_proto::v1;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;

use self::readers::{Node, Protocol, TOPIC, ask_kafka, offset_after};
use crate::harness::*;

const MIB: u64 = 1 << 20;
const PROTOCOLS: [Protocol; 3] = [Protocol::Kafka, Protocol::Fetch, Protocol::Consume];
const SHED: &str = "millrace_shed_connections_total";

/// A lone node whose topic has so many batches of ten records and 1 MB.
async fn node_with(batches: u64, settings: &[&str]) -> (Cluster, Node) {
    let cluster = Cluster::start_with(1, settings).await;
    let api = cluster.api(1);
    api.create(TOPIC, 1).await;
    for _ in 0..batches {
        api.produce(megabyte()).await.unwrap();
    }
    let node = Node {
        grpc: cluster.address(1),
        kafka: cluster.ports.address(1, Listener::Kafka).to_string(),
    };
    (cluster, node)
}

fn megabyte() -> v1::ProduceRequest {
    to_topic(TOPIC, vec![record(vec![7; 100_000]); 10])
}

/// Checks that the node has never had more than `bytes`, and returns whether it has shed a connection.
async fn has_shed_within(cluster: &mut Cluster, bytes: u64) -> Result<bool, String> {
    let peak = cluster.node(1).peak_memory();
    assert!(peak < bytes, "the node has taken {} MiB", peak / MIB);
    let shed = cluster.http(1, "GET /metrics", &[]).await.metric(SHED);
    require(shed > Some(0.0), |&has_shed| has_shed)
}

async fn memory_falls_below(cluster: &mut Cluster, bytes: u64) {
    eventually("the memory goes back", async || {
        require(cluster.node(1).memory(), |&memory| memory < bytes)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_readers_give_way_to_live_ones_however_slow_and_their_memory_goes_back() {
    let (mut cluster, node) = node_with(20, &[]).await;
    let before = cluster.node(1).memory();
    // It has the largest response that there is, and takes it at 640 kB/s until others have been shed.
    let mut slow = TcpStream::connect(&node.kafka).await.unwrap();
    ask_kafka(&mut slow, 0).await.unwrap();
    let mut frame = vec![0; slow.read_u32().await.unwrap() as usize];
    let (hurry, hurried) = tokio::sync::oneshot::channel::<()>();
    let slow = tokio::spawn(async move {
        let mut pace = tokio::time::interval(Duration::from_millis(100));
        for part in frame.chunks_mut(64_000) {
            slow.read_exact(part).await.unwrap();
            if hurried.is_empty() {
                pace.tick().await;
            }
        }
        offset_after(frame.into(), 0).unwrap()
    });

    let crowd = PROTOCOLS.repeat(40).into_iter();
    let crowd = join_all(crowd.map(async |it| node.stall(it, 6, 64 << 10).await.unwrap())).await;
    for protocol in PROTOCOLS {
        let read = within_deadline("a live reader ends", node.read(protocol, 200));
        read.await.unwrap();
    }
    eventually("a stalled reader is shed", async || {
        has_shed_within(&mut cluster, before + 256 * MIB).await
    })
    .await;
    hurry.send(()).unwrap();
    assert_eq!(slow.await.unwrap(), 160);
    drop(crowd);
    memory_falls_below(&mut cluster, before + 48 * MIB).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_members_that_take_few_records_at_a_time_keep_no_whole_batch() {
    const MEMBERS: usize = 300;
    let (mut cluster, node) = node_with(0, &[]).await;
    let (api, records) = (cluster.api(1), vec![record(vec![7; 1000]); 1000]);
    api.produce(to_topic(TOPIC, records)).await.unwrap();
    let (before, mut crowd) = (cluster.node(1).memory(), Vec::new());
    for number in 0..MEMBERS {
        let join = v1::Join {
            group: format!("group-{number}"),
            topics: vec![TOPIC.into()],
            max_records: 5,
            credit: 65_536,
            ..join_request()
        };
        let request = Some(v1::consume_request::Request::Join(join));
        let mut socket = http2::connect(&node.grpc).await;
        let call = [
            http2::call(1, "GroupService/Consume"),
            http2::message(1, &v1::ConsumeRequest { request }),
        ];
        socket.write_all(&call.concat()).await.unwrap();
        http2::read_through(&mut socket, http2::DATA).await;
        crowd.push(socket);
    }
    // Each has 16 messages of 5 kB waiting.
    eventually("the members have stalled", async || {
        let metrics = cluster.http(1, "GET /metrics", &[]).await;
        require(metrics.metric("millrace_unsent_bytes"), |&it| {
            it > Some(MEMBERS as f64 * 80e3)
        })
    })
    .await;
    let grown = cluster.node(1).peak_memory().saturating_sub(before);
    assert!(grown < 208 * MIB, "they take {} MiB", grown / MIB);
}

/// Begins a request of 4 MB in Kafka's protocol, and stops at 3.2 MB.
async fn half_a_request(address: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_u32(4_000_000).await.unwrap();
    // The node may close it meanwhile.
    _ = socket.write_all(&vec![7; 3_200_000]).await;
    socket
}

/// The same in a gRPC call.
async fn half_a_call(address: &str, method: &str) -> TcpStream {
    let mut socket = http2::connect(address).await;
    let call = [http2::call(1, method), http2::half_a_message(1)];
    _ = socket.write_all(&call.concat()).await;
    socket
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_that_stall_within_a_request_give_way_to_live_ones() {
    let (mut cluster, node) = node_with(0, &["max.request.bytes=64MiB"]).await;
    let before = cluster.node(1).memory();
    let mut crowd = Vec::new();
    for _ in 0..50 {
        crowd.push(half_a_request(&node.kafka).await);
        crowd.push(half_a_call(&node.grpc, "RecordService/Produce").await);
        crowd.push(half_a_call(&node.grpc, "RecordService/ProduceStream").await);
    }
    eventually("a stalled writer is shed", async || {
        has_shed_within(&mut cluster, before + 256 * MIB).await
    })
    .await;
    cluster.api(1).produce(megabyte()).await.unwrap();
    drop(crowd);
    memory_falls_below(&mut cluster, before + 48 * MIB).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_fill_the_windows_of_stalled_calls_give_way_to_live_ones() {
    let (mut cluster, node) = node_with(1, &[]).await;
    let (before, mut stalled, mut crowd) = (cluster.node(1).memory(), Vec::new(), JoinSet::new());
    let start = v1::FetchStreamRequest {
        start: Some(v1::FetchRequest {
            max_bytes: 1,
            ..fetch_request(TOPIC, 0, 0)
        }),
        credit_bytes: 0,
    };
    // A call whose responses are not taken reads no further requests.
    for _ in 0..130 {
        let mut socket = http2::connect(&node.grpc).await;
        let call = [
            http2::call(1, "RecordService/FetchStream"),
            http2::message(1, &start),
        ];
        socket.write_all(&call.concat()).await.unwrap();
        http2::read_through(&mut socket, http2::DATA).await;
        stalled.push(socket);
    }
    for mut socket in stalled {
        crowd.spawn(async move {
            _ = socket.write_all(&http2::half_a_message(1)).await;
            socket
        });
    }
    let api = cluster.api(1);
    eventually("a stalled connection is shed", async || {
        // Live writers go on meanwhile. This write is refused, so that no cache grows.
        let write = v1::ProduceRequest {
            partition: Some(7),
            ..megabyte()
        };
        assert_refused(api.produce(write).await, v1::ErrorCode::PartitionNotFound);
        has_shed_within(&mut cluster, before + 256 * MIB).await
    })
    .await;
    drop(crowd);
    memory_falls_below(&mut cluster, before + 48 * MIB).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn live_writers_that_send_more_ahead_than_the_node_has_room_for_only_wait() {
    let (cluster, node) = node_with(0, &["append.buffer.bytes=16MiB"]).await;
    let write = async |_| {
        let request = Some(megabyte());
        let writes = tokio_stream::iter(vec![v1::ProduceStreamRequest { request }; 8]);
        let answers = Api::new(&node.grpc).records().produce_stream(writes).await;
        let answers = answer(answers).unwrap().map(|it| it.unwrap().result);
        let is_stored =
            |it: &_| matches!(it, Some(v1::produce_stream_response::Result::Response(_)));
        answers.filter(is_stored).collect::<Vec<_>>().await.len()
    };
    assert_eq!(join_all((0..60).map(write)).await, [8; 60]);
    let shed = cluster.http(1, "GET /metrics", &[]).await.metric(SHED);
    assert_eq!(shed, Some(0.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_feeds_a_limited_number_of_partitions_and_refuses_only_greedy_members() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 250).await;
    api.create("small", 1).await;
    let join = async |api: &Api, group: String, topic: &str| {
        let join = v1::Join {
            group,
            topics: vec![topic.into()],
            ..join_request()
        };
        let mut member = Member::try_join(api, join).await?;
        member.try_next().await.map(|_| member)
    };
    let mut members = Vec::new();
    for number in 0..400 {
        members.push(join(&api, format!("group-{number}"), "log").await.unwrap());
    }
    let other = Api::new(&cluster.address(1));
    let late = join(&other, "late".into(), "log").await.map(drop);
    let refusal = assert_refused(late, v1::ErrorCode::Overloaded);
    assert_mentions(&refusal, &["100000 partitions", "another node"]);
    let admin = cluster.client().admin();
    assert!(admin.describe_group("late").await.is_err(), "it has joined");
    join(&other, "modest".into(), "small").await.unwrap();

    members.truncate(390);
    let mut attempts = 0;
    eventually("there is room again", async || {
        attempts += 1;
        let joined = join(&other, format!("later-{attempts}"), "log").await;
        joined.map(drop).map_err(|it| it.message)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_streams_keep_no_buffer_of_their_largest_message() {
    let (mut cluster, _) = node_with(1, &[]).await;
    let (api, before, mut idle) = (cluster.api(1), cluster.node(1).memory(), Vec::new());
    for _ in 0..100 {
        // The write is refused, so that no cache grows.
        let request = Some(v1::ProduceRequest {
            partition: Some(7),
            ..megabyte()
        });
        let write = tokio_stream::once(v1::ProduceStreamRequest { request });
        let write = write.chain(tokio_stream::pending());
        let mut answers = answer(api.records().produce_stream(write).await).unwrap();
        let read = tokio_stream::once(v1::FetchStreamRequest {
            start: Some(fetch_request(TOPIC, 0, 0)),
            credit_bytes: 0,
        });
        let mut responses = answer(api.records().fetch_stream(read).await).unwrap();
        assert!(answers.message().await.unwrap().is_some());
        assert!(responses.message().await.unwrap().unwrap().cost_bytes > 1_000_000);
        idle.push((answers, responses));
    }
    let grown = cluster.node(1).memory().saturating_sub(before);
    assert!(grown < 48 * MIB, "200 streams take {} MiB", grown / MIB);
}
