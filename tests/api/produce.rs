//! Writing plain records and ready-made batches.

use futures_util::{TryStreamExt, stream};
use millrace_proto::v1::{self, ErrorCode, Outcome, produce_result, produce_stream_response};
use millrace_record::{Batch, Compression, now_ms};

use super::through_a_follower;
use crate::harness::*;

#[tokio::test]
async fn every_node_sends_a_key_to_the_partition_that_java_picks() {
    let cluster = Cluster::start(3).await;
    cluster.api(1).create("keyed", 7).await;
    let keys = java_partitions(7);
    for id in cluster.ids() {
        let api = cluster.api(id);
        let records = keys.map(|(key, _)| keyed(key, &format!("{key} through {id}")));
        let results = api
            .produce(to_topic("keyed", records.to_vec()))
            .await
            .unwrap()
            .results;
        assert!(results.is_sorted_by(|a, b| a.partition < b.partition));

        let stored = api.read("keyed").await;
        let mut placed = [None; 6];
        for result in results {
            for (offset, &index) in (base_offset(&result) as usize..).zip(&result.record_indexes) {
                assert_eq!(
                    stored[result.partition as usize][offset].value,
                    records[index as usize].value
                );
                placed[index as usize] = Some(result.partition);
            }
        }
        assert_eq!(placed, keys.map(|(_, partition)| Some(partition)));
    }
}

#[tokio::test]
async fn keyless_records_of_a_request_share_a_partition_that_changes_between_requests() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("keyless", 3).await;
    for _ in 0..40 {
        let response = api
            .produce(to_topic("keyless", text_records(&["a", "b"])))
            .await
            .unwrap();
        assert_eq!(response.results.len(), 1);
        assert_eq!(response.results[0].record_indexes, [0, 1]);
    }
    let ends = api.end_offsets("keyless").await;
    assert!(ends.iter().all(|&end| end > 0), "{ends:?}");
}

#[tokio::test]
async fn a_record_without_a_timestamp_gets_the_nodes_and_a_given_offset_is_ignored() {
    let (_cluster, api) = through_a_follower().await;
    let dated = v1::Record {
        timestamp: Some(1_000),
        offset: Some(77),
        ..record("dated")
    };
    let before = now_ms();
    api.produce(to_topic("log", vec![dated, record("undated")]))
        .await
        .unwrap();
    let stored = &api.read("log").await[0];
    assert_eq!(
        (stored[0].offset, stored[0].timestamp),
        (Some(0), Some(1_000))
    );
    assert!((before..=now_ms()).contains(&stored[1].timestamp()));
}

#[tokio::test]
async fn a_batch_of_any_codec_is_stored_without_re_encoding_and_can_be_read_as_records() {
    let (_cluster, api) = through_a_follower().await;
    for codec in Compression::ALL {
        let value = codec.name().repeat(200);
        let sent = batch(text_records(&[&value, "last"]), codec, None);
        assert_eq!(sent.compression(), codec);
        let response = api
            .produce(batch_request("log", sent.bytes().clone()))
            .await
            .unwrap();
        let offset = base_offset(&response.results[0]);
        assert_eq!(
            values(&api.read_range("log", 0, offset..offset + 2).await),
            [&value, "last"]
        );

        let from_its_middle = v1::FetchRequest {
            format: v1::Format::Batches.into(),
            ..fetch_request("log", 0, offset + 1)
        };
        let fetched = api.fetch(from_its_middle).await.unwrap();
        let stored = Batch::parse(fetched.batches[0].clone()).unwrap();
        assert!(stored.leader_epoch() >= 0);
        assert_eq!(stored, sent.stamped(offset, stored.leader_epoch()));
        assert_eq!(
            (fetched.batches.len(), fetched.next_offset),
            (1, offset + 2)
        );
    }
}

#[tokio::test]
async fn each_batch_of_a_request_has_its_own_result() {
    let (_cluster, api) = through_a_follower().await;
    let batches = [(0, "first"), (9, "nowhere"), (0, "second")].map(|(partition, value)| {
        v1::PartitionBatch {
            partition,
            batch: batch(vec![record(value)], Compression::None, None).into_bytes(),
        }
    });
    let request = v1::ProduceRequest {
        batches: batches.into(),
        ..to_topic("log", vec![])
    };
    let results = api.produce(request).await.unwrap().results;

    assert_eq!([base_offset(&results[0]), base_offset(&results[2])], [0, 1]);
    let Some(produce_result::Result::Error(error)) = &results[1].result else {
        panic!("{results:?}")
    };
    assert_eq!(
        (error.code(), error.outcome()),
        (ErrorCode::PartitionNotFound, Outcome::NothingStored)
    );
    assert_eq!(api.read_values("log").await, [["first", "second"]]);
}

#[tokio::test]
async fn a_stream_keeps_its_order_and_outlives_a_refused_request() {
    const REFUSED: usize = 100;
    let (_cluster, api) = through_a_follower().await;
    let sent: Vec<_> = (0..500).map(|number| number.to_string()).collect();
    let mut requests: Vec<_> = sent
        .iter()
        .map(|value| to_topic("log", vec![record(value)]))
        .collect();
    requests.insert(REFUSED, to_topic("absent", vec![record("lost")]));
    let requests = stream::iter(
        requests
            .into_iter()
            .map(|request| v1::ProduceStreamRequest {
                request: Some(request),
            }),
    );

    let responses = answer(api.records().produce_stream(requests).await).unwrap();
    let responses: Vec<_> = within_deadline("the stream ends", responses.try_collect())
        .await
        .unwrap();
    let mut offsets: Vec<_> = responses
        .into_iter()
        .map(|response| match response.result.unwrap() {
            produce_stream_response::Result::Response(stored) => {
                Ok(base_offset(&stored.results[0]))
            }
            produce_stream_response::Result::Error(error) => Err(error),
        })
        .collect();

    assert_refused(offsets.remove(REFUSED), ErrorCode::TopicNotFound);
    assert_eq!(offsets, (0..500).map(Ok).collect::<Vec<_>>());
    assert_eq!(api.read_values("log").await, [sent]);
}

#[tokio::test]
async fn a_producer_far_ahead_of_the_buffer_is_slowed_and_not_refused() {
    const REQUESTS: u64 = 200;
    let cluster = Cluster::start_with(3, &["append.buffer.bytes=1MiB"]).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let request = v1::ProduceStreamRequest {
        request: Some(to_topic("log", vec![record(vec![7; 128 << 10])])),
    };

    let flood = stream::iter(std::iter::repeat_n(request, REQUESTS as usize));
    let responses = answer(api.records().produce_stream(flood).await).unwrap();
    let responses: Vec<_> = within_deadline("the stream ends", responses.try_collect())
        .await
        .unwrap();

    assert_eq!(responses.len() as u64, REQUESTS);
    for (offset, response) in (0..).zip(responses) {
        let Some(produce_stream_response::Result::Response(stored)) = response.result else {
            panic!("{response:?}")
        };
        assert_eq!(base_offset(&stored.results[0]), offset);
    }
    assert_eq!(api.end_offsets("log").await, [REQUESTS]);
}
