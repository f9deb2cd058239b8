//! Repeating a write safely, with a producer id and a sequence.

use std::collections::BTreeSet;

use millrace_proto::v1::{self, ErrorCode};
use millrace_record::{Compression, ProducerStamp};

use super::through_a_follower;
use crate::harness::*;

async fn producer_id(api: &Api) -> i64 {
    let created = api
        .records()
        .create_producer(v1::CreateProducerRequest {})
        .await;
    answer(created).unwrap().producer_id
}

fn numbered(id: i64, epoch: u32, sequence: u32, records: Vec<v1::Record>) -> v1::ProduceRequest {
    v1::ProduceRequest {
        producer: Some(v1::Producer {
            id,
            epoch,
            sequence,
        }),
        layout_epoch: 1,
        ..to_topic("log", records)
    }
}

/// One record for each of many keys, so that the request spans partitions.
fn spread() -> Vec<v1::Record> {
    (0..20)
        .map(|number| keyed(&format!("key-{number}"), "value"))
        .collect()
}

#[tokio::test]
async fn producer_ids_are_never_handed_out_twice_even_after_a_crash() {
    let mut cluster = Cluster::start(3).await;
    let mut ids = BTreeSet::new();
    for crash_first in [false, true] {
        if crash_first {
            cluster.kill_all();
            cluster.launch_all().await;
        }
        for node in [1, 2, 3, 1, 2, 3] {
            let id = producer_id(&cluster.api(node)).await;
            assert!(id > 0 && ids.insert(id), "{id} after {ids:?}");
        }
    }
}

#[tokio::test]
async fn a_repeat_through_any_node_gets_the_first_offsets_and_stores_nothing() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 3).await;
    let id = producer_id(&api).await;
    let mut sent = 0;
    // Some requests miss some partitions, so each partition sees gaps in the sequence.
    let requests = [
        text_records(&["a"]),
        spread(),
        vec![keyed("k", "b")],
        text_records(&["c", "d"]),
        spread(),
    ];
    for (sequence, records) in (0..).zip(requests) {
        sent += records.len() as u64;
        let request = numbered(id, 0, sequence, records);
        let first = api.produce(request.clone()).await.unwrap();
        for node in cluster.ids() {
            assert_eq!(
                cluster.api(node).produce(request.clone()).await.unwrap(),
                first
            );
        }
    }
    assert_eq!(api.end_offsets("log").await.iter().sum::<u64>(), sent);
}

#[tokio::test]
async fn a_repeat_is_recognised_by_a_new_leader_and_after_a_crash_of_all() {
    let (mut cluster, api) = through_a_follower().await;
    api.append("log", 0, &["earlier"]).await;
    let request = numbered(producer_id(&api).await, 0, 0, text_records(&["once"]));
    let first = api.produce(request.clone()).await.unwrap();

    let leader = api.leader("log").await;
    cluster.kill(leader);
    api.partitions_when("log", "another node leads", |partition| {
        partition.leader.is_some_and(|new| new != leader)
    })
    .await;
    assert_eq!(api.produce(request.clone()).await.unwrap(), first);

    cluster.bring_back(leader).await;
    cluster.kill_all();
    cluster.launch_all().await;
    let api = cluster.api(leader);
    assert_eq!(api.produce(request).await.unwrap(), first);
    assert_eq!(api.read_values("log").await, [["earlier", "once"]]);
}

#[tokio::test]
async fn a_repeat_reaches_the_same_partitions_after_the_topic_has_grown() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 2).await;
    let request = numbered(producer_id(&api).await, 0, 0, spread());
    let first = api.produce(request.clone()).await.unwrap();
    api.resize("log", 5).await.unwrap();

    let repeat = cluster.api(2).produce(request).await.unwrap();
    assert_eq!(repeat.results, first.results);
    assert_eq!((first.layout_epoch, repeat.layout_epoch), (1, 2));
    assert_eq!(api.end_offsets("log").await.iter().sum::<u64>(), 20);
}

#[tokio::test]
async fn a_request_that_a_later_one_has_overtaken_is_not_stored() {
    let (_cluster, api) = through_a_follower().await;
    let id = producer_id(&api).await;
    for sequence in [0, 2] {
        api.produce(numbered(
            id,
            0,
            sequence,
            vec![record(sequence.to_string())],
        ))
        .await
        .unwrap();
    }
    let error = api
        .produce(numbered(id, 0, 1, text_records(&["1"])))
        .await
        .unwrap_err();
    assert!(
        matches!(
            error.code(),
            ErrorCode::OutOfOrderSequence | ErrorCode::StaleSequence
        ),
        "{error:?}"
    );
    assert_eq!(api.read_values("log").await, [["0", "2"]]);
}

#[tokio::test]
async fn a_higher_epoch_shuts_out_a_lower_one() {
    let (_cluster, api) = through_a_follower().await;
    let id = producer_id(&api).await;
    api.produce(numbered(id, 0, 0, text_records(&["old"])))
        .await
        .unwrap();
    api.produce(numbered(id, 1, 0, text_records(&["new"])))
        .await
        .unwrap();
    assert_refused(
        api.produce(numbered(id, 0, 1, text_records(&["late"])))
            .await,
        ErrorCode::ProducerFenced,
    );
    assert_eq!(api.read_values("log").await, [["old", "new"]]);
}

#[tokio::test]
async fn batches_follow_kafkas_rules_for_sequences() {
    let (_cluster, api) = through_a_follower().await;
    let id = producer_id(&api).await;
    let send = async |sequence| {
        let stamp = ProducerStamp {
            id,
            epoch: 0,
            sequence,
        };
        let pair = batch(text_records(&["a", "b"]), Compression::None, Some(stamp));
        let response = api.produce(batch_request("log", pair.into_bytes())).await;
        response.map(|response| base_offset(&response.results[0]))
    };

    assert_refused(send(2).await, ErrorCode::OutOfOrderSequence);
    let (six_batches, the_last_five_again) = ([0, 2, 4, 6, 8, 10], [2, 4, 6, 8, 10]);
    for sequence in six_batches.into_iter().chain(the_last_five_again) {
        assert_eq!(send(sequence).await, Ok(sequence as u64));
    }
    assert_eq!(send(0).await.unwrap_err().code(), ErrorCode::StaleSequence);
    assert_refused(send(13).await, ErrorCode::OutOfOrderSequence);
    assert_eq!(api.end_offsets("log").await, [12]);
}

#[tokio::test]
async fn a_made_up_producer_id_is_refused() {
    let (_cluster, api) = through_a_follower().await;
    for id in [1, producer_id(&api).await + 1_000_000] {
        let stamp = ProducerStamp {
            id,
            epoch: 0,
            sequence: 0,
        };
        let packed = batch(text_records(&["a"]), Compression::None, Some(stamp)).into_bytes();
        for request in [
            numbered(id, 0, 0, text_records(&["a"])),
            batch_request("log", packed),
        ] {
            let refusal = assert_refused(api.produce(request).await, ErrorCode::InvalidRequest);
            assert_mentions(&refusal, &["CreateProducer"]);
        }
    }
    assert_eq!(api.end_offsets("log").await, [0]);
}

#[tokio::test]
async fn other_records_with_a_used_sequence_are_refused_and_a_true_repeat_is_still_recognised() {
    let (mut cluster, api) = through_a_follower().await;
    let (plain_id, batch_id) = (producer_id(&api).await, producer_id(&api).await);
    let plain = |records| numbered(plain_id, 0, 0, records);
    let packed = |records, compression| {
        let stamp = ProducerStamp {
            id: batch_id,
            epoch: 0,
            sequence: 0,
        };
        batch_request("log", batch(records, compression, Some(stamp)).into_bytes())
    };
    let (a, b) = (keyed("k", &"a".repeat(100)), keyed("k", "b"));
    let records = vec![a.clone(), b.clone()];
    let first_plain = api.produce(plain(records.clone())).await.unwrap();
    let first_packed = api
        .produce(packed(records.clone(), Compression::None))
        .await
        .unwrap();

    let leader = api.leader("log").await;
    cluster.kill(leader);
    api.partitions_when("log", "another node leads", |partition| {
        partition.leader.is_some_and(|new| new != leader)
    })
    .await;
    let with_header = v1::Record {
        headers: vec![v1::Header::default()],
        ..b.clone()
    };
    for other in [
        vec![a.clone(), keyed("k", "c")],
        vec![a.clone(), keyed("j", "b")],
        vec![a.clone(), with_header],
        vec![b, a.clone()],
        vec![a],
    ] {
        for request in [plain(other.clone()), packed(other, Compression::None)] {
            let refusal = assert_refused(api.produce(request).await, ErrorCode::OutOfOrderSequence);
            assert_mentions(&refusal, &["different records", "sequence 0"]);
        }
    }
    assert_eq!(api.produce(plain(records.clone())).await, Ok(first_plain));
    assert_eq!(
        api.produce(packed(records, Compression::Lz4)).await,
        Ok(first_packed)
    );

    let at = |timestamp| {
        let timed = v1::Record {
            timestamp: Some(timestamp),
            ..record("tick")
        };
        numbered(plain_id, 0, 1, vec![timed])
    };
    assert_eq!(
        api.produce(at(1)).await.unwrap(),
        api.produce(at(1)).await.unwrap()
    );
    assert_refused(api.produce(at(2)).await, ErrorCode::OutOfOrderSequence);
    assert_eq!(api.end_offsets("log").await, [5]);
}
