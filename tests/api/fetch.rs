//! Reading: waiting, sizes, credit and offsets.

use std::time::{Duration, Instant};

use millrace_proto::v1::list_offsets_request::Target;
use millrace_proto::v1::{self, Position, partition_offset};
use millrace_record::Compression;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::through_a_follower;
use crate::harness::*;

/// How long a test watches for something that must not happen.
const SILENCE: Duration = Duration::from_millis(300);
const RAISE_LIMIT: &str = "topic alter log --config max.message.bytes=8MiB";

/// Follows `log` from its start. The sender gives more credit.
async fn follow(
    api: &Api,
    max_bytes: u32,
    credit_bytes: u64,
) -> (
    mpsc::Sender<v1::FetchStreamRequest>,
    Streaming<v1::FetchStreamResponse>,
) {
    let (sender, receiver) = mpsc::channel(1);
    let start = Some(v1::FetchRequest {
        max_bytes,
        ..fetch_request("log", 0, 0)
    });
    sender
        .send(v1::FetchStreamRequest {
            start,
            credit_bytes,
        })
        .await
        .unwrap();
    let responses = api
        .records()
        .fetch_stream(ReceiverStream::new(receiver))
        .await;
    (sender, answer(responses).unwrap())
}

async fn next(responses: &mut Streaming<v1::FetchStreamResponse>) -> (Vec<String>, u64) {
    let message = within_deadline("the stream sends", responses.message())
        .await
        .unwrap()
        .unwrap();
    (
        values(&message.response.unwrap().records),
        message.cost_bytes,
    )
}

#[tokio::test]
async fn a_fetch_at_the_end_returns_nothing_once_its_wait_is_over() {
    let (_cluster, api) = through_a_follower().await;
    api.append("log", 0, &["only"]).await;
    for max_wait_ms in [0, 200] {
        let started = Instant::now();
        let response = api
            .fetch(v1::FetchRequest {
                max_wait_ms,
                ..fetch_request("log", 0, 1)
            })
            .await
            .unwrap();
        assert_eq!((response.records, response.next_offset), (vec![], 1));
        assert!(started.elapsed().as_millis() >= max_wait_ms.into());
    }
}

#[tokio::test]
async fn a_short_wait_at_a_follower_that_nobody_reads_misses_no_acknowledged_record() {
    let (_cluster, api) = through_a_follower().await;
    api.append("log", 0, &["first"]).await;
    let offset = api.append("log", 0, &["second"]).await;
    let request = v1::FetchRequest {
        max_wait_ms: 1,
        ..fetch_request("log", 0, offset)
    };
    assert_eq!(
        values(&api.fetch(request).await.unwrap().records),
        ["second"]
    );
}

#[tokio::test]
async fn a_waiting_fetch_is_answered_by_the_next_write() {
    let (_cluster, api) = through_a_follower().await;
    let mut waiting = Box::pin(api.fetch(v1::FetchRequest {
        max_wait_ms: 60_000,
        ..fetch_request("log", 0, 0)
    }));
    assert!(
        tokio::time::timeout(SILENCE, &mut waiting).await.is_err(),
        "the fetch did not wait"
    );
    api.append("log", 0, &["news"]).await;
    let woken = tokio::time::timeout(DEADLINE / 2, waiting)
        .await
        .expect("the write wakes the fetch");
    assert_eq!(values(&woken.unwrap().records), ["news"]);
}

#[tokio::test]
async fn a_node_without_a_replica_serves_writes_and_reads() {
    let cluster = Cluster::start(3).await;
    let request = v1::CreateTopicRequest {
        name: "log".into(),
        partition_count: 1,
        replica_count: 1,
        ..Default::default()
    };
    cluster.api(1).create_as(request).await.unwrap();
    let [writer, reader] = cluster
        .others(cluster.api(1).leader("log").await)
        .map(|id| cluster.api(id));

    writer.append("log", 0, &["first"]).await;
    let (_credit, mut responses) = follow(&reader, 0, 0).await;
    assert_eq!(next(&mut responses).await.0, ["first"]);
    writer.append("log", 0, &["second"]).await;
    assert_eq!(next(&mut responses).await.0, ["second"]);
    assert_eq!(reader.read_values("log").await, [["first", "second"]]);
}

#[tokio::test]
async fn responses_fit_grpcs_default_limit_however_much_is_asked_for() {
    let (cluster, api) = through_a_follower().await;
    cluster.printed(RAISE_LIMIT).await;
    // Each is one batch that comes to well over 4 MiB as messages: by its size, by its codec, and by its many records.
    let large = vec![record(vec![1; 100_000]); 60];
    let batches = [
        batch(large.clone(), Compression::None, None),
        batch(large, Compression::Zstd, None),
        batch(vec![record(""); 400_000], Compression::None, None),
    ];
    for batch in batches {
        api.produce(batch_request("log", batch.into_bytes()))
            .await
            .unwrap();
    }

    let mut read = 0;
    while read < 400_120 {
        // The stub refuses a response over 4 MiB.
        let request = v1::FetchRequest {
            max_bytes: u32::MAX,
            max_wait_ms: 30_000,
            ..fetch_request("log", 0, read)
        };
        let response = api.fetch(request).await.unwrap();
        assert_eq!(response.records[0].offset, Some(read));
        read += response.records.len() as u64;
        assert_eq!(response.next_offset, read);
    }
    assert_eq!(read, 400_120);
}

#[tokio::test]
async fn a_record_larger_than_any_response_is_returned_alone() {
    let (cluster, api) = through_a_follower().await;
    cluster.printed(RAISE_LIMIT).await;
    let large = record(vec![9; 5 << 20]);
    api.produce(to_topic("log", vec![large.clone(), record("small")]))
        .await
        .unwrap();

    let request = v1::FetchRequest {
        max_wait_ms: 30_000,
        ..fetch_request("log", 0, 0)
    };
    let response = answer(
        api.records()
            .max_decoding_message_size(6 << 20)
            .fetch(request)
            .await,
    )
    .unwrap();
    assert_eq!((response.records.len(), response.next_offset), (1, 1));
    assert!(response.records[0].value == large.value);
}

#[tokio::test]
async fn a_stream_sends_only_while_it_has_credit() {
    let (_cluster, api) = through_a_follower().await;
    for value in ["a", "b", "c"] {
        api.append("log", 0, &[value]).await;
    }
    let (credit, mut responses) = follow(&api, 1, 1).await;
    for expected in ["a", "b", "c"] {
        let (values, credit_bytes) = next(&mut responses).await;
        assert_eq!(values, [expected]);
        assert!(
            tokio::time::timeout(SILENCE, responses.message())
                .await
                .is_err(),
            "sent without credit"
        );
        credit
            .send(v1::FetchStreamRequest {
                start: None,
                credit_bytes,
            })
            .await
            .unwrap();
    }
    api.append("log", 0, &["d"]).await;
    assert_eq!(next(&mut responses).await.0, ["d"]);
}

#[tokio::test]
async fn offsets_are_found_by_position_and_by_time() {
    let (_cluster, api) = through_a_follower().await;
    // Producers set timestamps, so they need not rise.
    for timestamps in [[1_000, 2_000], [5_000, 3_000], [4_000, 6_000]] {
        let records = timestamps.map(|timestamp| v1::Record {
            timestamp: Some(timestamp),
            ..record("")
        });
        api.produce(to_topic("log", records.into())).await.unwrap();
    }
    for (target, offset, timestamp) in [
        (None, 6, None),
        (Some(Target::Position(Position::Start.into())), 0, None),
        (Some(Target::Position(Position::End.into())), 6, None),
        (Some(Target::Timestamp(0)), 0, Some(1_000)),
        (Some(Target::Timestamp(2_000)), 1, Some(2_000)),
        (Some(Target::Timestamp(3_000)), 2, Some(5_000)),
        (Some(Target::Timestamp(5_001)), 5, Some(6_000)),
        (Some(Target::Timestamp(6_001)), 6, None),
    ] {
        let request = v1::ListOffsetsRequest {
            topic: "log".into(),
            target,
            ..Default::default()
        };
        let found = answer(api.records().list_offsets(request).await)
            .unwrap()
            .offsets;
        let result = Some(partition_offset::Result::Offset(offset));
        assert_eq!(
            found,
            [v1::PartitionOffset {
                partition: 0,
                result,
                timestamp
            }],
            "{target:?}"
        );
    }
}

#[tokio::test]
async fn a_client_that_reads_none_of_its_streams_holds_up_no_other() {
    let cluster = Cluster::start_with(1, &["cache.bytes=1MiB"]).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    for _ in 0..16 {
        let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..))
            .take(1 << 10)
            .collect();
        let packed = batch(vec![record(noise); 512], Compression::Lz4, None);
        api.produce(batch_request("log", packed.into_bytes()))
            .await
            .unwrap();
    }
    let (idler, mut unread) = (cluster.api(1), Vec::new());
    for max_bytes in [2 << 10, 1 << 20].repeat(50) {
        unread.push(follow(&idler, max_bytes, 0).await);
    }
    assert_eq!(api.read("log").await[0].len(), 16 * 512);

    let (_credit, mut last) = unread.pop().unwrap();
    drop(unread);
    let resumed = within_deadline("the stream sends", last.message()).await;
    assert_eq!(
        resumed.unwrap().unwrap().response.unwrap().records[0].offset,
        Some(0)
    );
}
