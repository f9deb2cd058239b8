//! Crowds of readers that ask for a backlog and do not take it.

use std::net::SocketAddr;

use futures_util::future::join_all;
use millrace_proto::v1::{FetchStreamRequest, FetchStreamResponse};
use tokio::net::TcpSocket;
use tonic::Streaming;

use super::kafka::{FETCH_VERSION, fetch_request as kafka_fetch_request};
use super::*;
use crate::harness::fetch_request;
use crate::kafka::Wire;
use crate::storm::history::{Id, KEPT};

/// How many stall over each protocol, and for how long at most.
const CROWD: usize = 24;
const LONGEST_STALL: Duration = Duration::from_secs(12);
/// Enough responses to fill the kernel's buffers, even while the partition is short.
const REQUESTS_EACH: usize = 8;

/// Besets one node after another, also once the faults have ended. One reader of each crowd goes on at last, and must
/// get the records in order for as long as its stream lasts.
pub async fn stall(stage: Arc<Stage>) {
    loop {
        let (node, partition) = (
            fastrand::usize(..stage.kafka.len()),
            (KEPT, fastrand::u32(..3)),
        );
        let sockets =
            join_all((0..CROWD).map(|_| ask_over_kafka(stage.kafka[node], partition))).await;
        // A connection of their own, which the other clients of this node do not share.
        let api = Api::new(&stage.grpc[node]);
        let streams = join_all((0..CROWD).map(|_| ask_over_grpc(&api, partition))).await;
        let mut streams = Vec::from_iter(streams.into_iter().flatten());
        let stalled = sockets.iter().flatten().count() + streams.len();
        stage.stalls.fetch_add(stalled as u64, Relaxed);
        if stalled > 0 {
            tokio::time::sleep(LONGEST_STALL.mul_f32(fastrand::f32())).await;
        }
        streams.truncate(1);
        if let Some(stream) = streams.pop() {
            go_on(&stage, stream, partition).await;
        }
        pause().await;
    }
}

async fn ask_over_kafka(node: SocketAddr, partition: Partition) -> Option<Wire> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut wire = Wire::over(timeout(PATIENCE, socket.connect(node)).await.ok()?.ok()?);
    for _ in 0..REQUESTS_EACH {
        wire.send(&kafka_fetch_request(partition, 0), FETCH_VERSION)
            .await;
    }
    Some(wire)
}

async fn ask_over_grpc(
    api: &Api,
    (topic, partition): Partition,
) -> Option<Streaming<FetchStreamResponse>> {
    let request = FetchStreamRequest {
        start: Some(fetch_request(topic, partition, 0)),
        credit_bytes: 0,
    };
    call(api.records().fetch_stream(tokio_stream::once(request)))
        .await?
        .ok()
}

async fn go_on(stage: &Stage, mut stream: Streaming<FetchStreamResponse>, partition: Partition) {
    // A group of its own excuses it from getting to the end.
    let (client, began) = (
        stage.client("stalled reader", Some("stalled")),
        Instant::now(),
    );
    for _ in 0..3 {
        let Ok(Ok(Some(sent))) = timeout(PATIENCE, stream.message()).await else {
            return;
        };
        for record in sent.response.unwrap_or_default().records {
            let told = Told::Read(record.offset(), Id::of(record.value(), partition));
            stage.note(client, partition, began, told);
        }
    }
}
