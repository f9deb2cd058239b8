//! Bad input gets an error that names the cause, and the node goes on and loses nothing.

use std::io::Write;
use std::net::TcpStream;

use millrace_proto::v1::{self, ErrorCode};
use millrace_record::Compression;

use crate::harness::*;

/// A cluster that holds one record, and a client of a node that does not lead its partition.
struct Trial {
    cluster: Cluster,
    api: Api,
}

impl Trial {
    async fn start(settings: &[&str]) -> Self {
        let cluster = Cluster::start_with(3, settings).await;
        cluster.api(1).create("log", 1).await;
        let api = cluster.api(cluster.others(cluster.api(1).leader("log").await)[0]);
        api.append("log", 0, &["before"]).await;
        Self { cluster, api }
    }

    async fn assert_unharmed(self) {
        assert_eq!(self.api.append("log", 0, &["after"]).await, 1);
        for id in self.cluster.ids() {
            assert_eq!(
                self.cluster.api(id).read_values("log").await,
                [["before", "after"]]
            );
        }
    }
}

#[tokio::test]
async fn a_damaged_batch_is_refused() {
    let trial = Trial::start(&[]).await;
    let sound = batch(text_records(&["one", "two"]), Compression::None, None).into_bytes();
    let mut flipped = sound.to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    for (damaged, cause) in [
        (flipped.into(), "checksum"),
        (sound.slice(..sound.len() - 1), "length"),
        ([sound.clone(), sound.clone()].concat().into(), "length"),
        (sound.slice(..10), "header"),
        (vec![0xff; 200].into(), "format"),
    ] {
        let result = trial.api.produce(batch_request("log", damaged)).await;
        assert_mentions(&assert_refused(result, ErrorCode::InvalidBatch), &[cause]);
    }
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_decompression_bomb_of_any_codec_is_refused() {
    let trial = Trial::start(&["max.decompressed.bytes=10MiB"]).await;
    for codec in [
        Compression::Gzip,
        Compression::Snappy,
        Compression::Lz4,
        Compression::Zstd,
    ] {
        let bomb = batch(vec![record(vec![0; 11 << 20])], codec, None).into_bytes();
        assert!(bomb.len() < 1 << 20);
        let result = trial.api.produce(batch_request("log", bomb)).await;
        assert_mentions(
            &assert_refused(result, ErrorCode::TooLarge),
            &["decompress"],
        );
    }
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_record_over_the_limit_is_refused() {
    let trial = Trial::start(&[]).await;
    let large = vec![record(vec![1; 8 << 20])];
    let packed = batch(large.clone(), Compression::None, None).into_bytes();
    for request in [to_topic("log", large), batch_request("log", packed)] {
        let result = trial.api.produce(request).await;
        assert_mentions(
            &assert_refused(result, ErrorCode::TooLarge),
            &["max.message.bytes"],
        );
    }
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_request_over_the_limit_is_refused() {
    let trial = Trial::start(&["max.request.bytes=1MiB"]).await;
    let request = to_topic("log", vec![record(vec![1; 2 << 20])]);
    let refusal = assert_refused(
        trial.api.produce(request.clone()).await,
        ErrorCode::TooLarge,
    );
    assert_mentions(&refusal, &["max.request.bytes"]);

    let request = Some(request);
    let requests = tokio_stream::iter([v1::ProduceStreamRequest { request }]);
    let mut responses = answer(trial.api.records().produce_stream(requests).await).unwrap();
    let ended = responses.message().await.map(tonic::Response::new);
    assert_refused(answer(ended), ErrorCode::TooLarge);
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_bad_topic_name_is_refused() {
    let trial = Trial::start(&[]).await;
    for name in ["", ".", "..", "a/b", "a b", "grüße", &"x".repeat(250)] {
        let result = trial
            .api
            .create_as(v1::CreateTopicRequest {
                name: name.into(),
                ..Default::default()
            })
            .await;
        assert_mentions(
            &assert_refused(result, ErrorCode::InvalidRequest),
            &["name"],
        );
    }
    let longest = "x".repeat(249);
    trial.api.create(&longest, 1).await;
    let names: Vec<_> = trial
        .api
        .list()
        .await
        .into_iter()
        .map(|topic| topic.name)
        .collect();
    assert_eq!(names, ["log", &longest]);
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_topic_of_an_impossible_size_is_refused() {
    let trial = Trial::start(&[]).await;
    for (partition_count, replica_count, cause) in [(u32::MAX, 3, "partitions"), (1, 4, "replicas")]
    {
        let request = v1::CreateTopicRequest {
            name: "big".into(),
            partition_count,
            replica_count,
            ..Default::default()
        };
        assert_mentions(
            &assert_refused(
                trial.api.create_as(request).await,
                ErrorCode::InvalidRequest,
            ),
            &[cause],
        );
    }
    assert_refused(
        trial.api.resize("log", u32::MAX).await,
        ErrorCode::InvalidRequest,
    );
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn an_offset_out_of_range_is_refused_without_waiting_for_it() {
    let trial = Trial::start(&[]).await;
    for offset in [2, u64::MAX] {
        let fetch = trial.api.fetch(v1::FetchRequest {
            max_wait_ms: 60_000,
            ..fetch_request("log", 0, offset)
        });
        let result = tokio::time::timeout(DEADLINE / 2, fetch)
            .await
            .expect("the refusal does not wait");
        assert_mentions(
            &assert_refused(result, ErrorCode::OffsetOutOfRange),
            &[&offset.to_string()],
        );
    }
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_missing_topic_or_partition_is_named() {
    let trial = Trial::start(&[]).await;
    for (topic, partition, code, named) in [
        ("lag", 0, ErrorCode::TopicNotFound, "lag"),
        ("log", 7, ErrorCode::PartitionNotFound, "7"),
    ] {
        let write = trial
            .api
            .produce(to_partition(topic, partition, text_records(&["lost"])))
            .await;
        assert!(
            write.as_ref().is_err_and(|error| !error.retriable),
            "{write:?}"
        );
        assert_mentions(&assert_refused(write, code), &[named]);
        assert_mentions(
            &assert_refused(
                trial.api.fetch(fetch_request(topic, partition, 0)).await,
                code,
            ),
            &[named],
        );
    }
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_request_with_both_records_and_batches_is_refused() {
    let trial = Trial::start(&[]).await;
    let packed = batch(text_records(&["packed"]), Compression::None, None).into_bytes();
    let request = v1::ProduceRequest {
        records: text_records(&["plain"]),
        ..batch_request("log", packed)
    };
    assert_mentions(
        &assert_refused(trial.api.produce(request).await, ErrorCode::InvalidRequest),
        &["records", "batches"],
    );
    trial.assert_unharmed().await;
}

#[tokio::test]
async fn a_client_that_speaks_another_protocol_harms_nothing() {
    let trial = Trial::start(&[]).await;
    for id in trial.cluster.ids() {
        for listener in [Listener::Grpc, Listener::Peer] {
            let mut stranger =
                TcpStream::connect(trial.cluster.ports.address(id, listener)).unwrap();
            stranger
                .write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                .unwrap();
        }
    }
    trial.assert_unharmed().await;
}
