//! A node's memory under crowds of clients that stall. `benches/stalled.rs` has the figures for larger crowds.

mod readers;
mod sizes;

use std::time::Duration;

use futures_util::future::join_all;
use millrace_proto::v1;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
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

/// Begins a request of 4 MB in Kafka's protocol, and stops at 3.2 MB.
async fn half_a_request(address: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_u32(4_000_000).await.unwrap();
    // The node may close it meanwhile.
    _ = socket.write_all(&vec![7; 3_200_000]).await;
    socket
}

/// The same in a gRPC call, in bare HTTP/2.
async fn half_a_call(address: &str, method: &str) -> TcpStream {
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    let path = format!("/millrace.v1.RecordService/{method}");
    // HPACK for POST, http, and a literal path.
    let headers = [&[0x83, 0x86, 0x04, path.len() as u8], path.as_bytes()].concat();
    let mut socket = TcpStream::connect(address).await.unwrap();
    let greeting = [
        &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
        &frame(4, 0, 0, &[]),
    ];
    socket.write_all(&greeting.concat()).await.unwrap();
    // The node's frames, up to the one that opens its window.
    let mut head = [0; 9];
    while head[3] != 8 {
        socket.read_exact(&mut head).await.unwrap();
        socket
            .read_exact(&mut vec![0; head[2].into()])
            .await
            .unwrap();
    }
    let call = [
        frame(4, 1, 0, &[]),
        frame(1, 4, 1, &headers),
        frame(0, 0, 1, &[&[0], &4_000_000_u32.to_be_bytes()[..]].concat()),
        frame(0, 0, 1, &[7; 16_000]).repeat(200),
    ];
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
        crowd.push(half_a_call(&node.grpc, "Produce").await);
        crowd.push(half_a_call(&node.grpc, "ProduceStream").await);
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
