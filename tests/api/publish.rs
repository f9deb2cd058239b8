//! `Publish`: one counter for a whole stream.

use std::collections::HashMap;

use millrace_proto::v1::{self, ErrorCode, Outcome, Record};
use rustix::process::Signal;

use crate::harness::*;

/// Most have one of a few keys, and each has its number as its value.
fn numbered(count: usize) -> Vec<Record> {
    let make = |number: usize| match number % 5 {
        0 => record(number.to_string()),
        _ => keyed(&format!("k{}", number % 13), &number.to_string()),
    };
    (0..count).map(make).collect()
}

fn messages(
    producer: i64,
    records: &[Record],
    from: usize,
    size: usize,
) -> Vec<v1::PublishRequest> {
    let chunks = (from..).step_by(size).zip(records[from..].chunks(size));
    Vec::from_iter(chunks.map(|(at, chunk)| publication("log", producer, at as u64, chunk)))
}

/// Reads as a group would, and expects each of the first `count` numbered records once, with each key in order.
async fn assert_once_and_in_order(cluster: &Cluster, count: usize) {
    let output = cluster
        .cli("consume log --until-end --json")
        .succeeds()
        .await;
    let mut latest = HashMap::new();
    let mut numbers = Vec::new();
    for line in output.json_lines() {
        let number: usize = line["value"].as_str().unwrap().parse().unwrap();
        if let Some(key) = line["key"].as_str() {
            assert!(
                latest.insert(key.to_owned(), number) < Some(number),
                "{line}"
            );
        }
        numbers.push(number);
    }
    numbers.sort_unstable();
    assert!(
        numbers.iter().copied().eq(0..count),
        "{} of {count}",
        numbers.len()
    );
}

#[tokio::test]
async fn records_keep_their_fields_and_go_where_kafkas_client_would_put_them() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(2);
    api.create("log", 7).await;
    api.create("awkward", 1).await;
    let producer = new_producer(&api).await;
    let records = java_partitions(7).map(|(key, _)| keyed(key, key));
    let sent = Publisher::send_all(&api, [publication("log", producer, 0, &records)]).await;
    assert_eq!(sent, (6, Ok(())));
    let stored = api.read_values("log").await;
    for (key, partition) in java_partitions(7) {
        assert!(stored[partition as usize].contains(&key.into()), "{key}");
    }

    let mut records = awkward_records();
    let sent = Publisher::send_all(&api, [publication("awkward", producer, 0, &records)]).await;
    assert_eq!(sent, (16, Ok(())));
    (0..)
        .zip(&mut records)
        .for_each(|(at, it)| it.offset = Some(at));
    assert_eq!(api.read("awkward").await, [records]);
}

#[tokio::test]
async fn records_that_are_sent_again_are_stored_once_whatever_the_node_the_messages_or_the_resizes()
{
    let mut cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 3).await;
    let producer = new_producer(&cluster.api(1)).await;
    let records = numbered(5000);
    for (node, from, to, size, next_count) in [
        (1, 0, 1000, 100, 3),
        (2, 0, 1500, 7, 8),
        (3, 450, 2500, 1000, 2),
        (1, 999, 3000, 1, 3),
        (2, 0, 4000, 333, 3),
    ] {
        let api = cluster.api(node);
        let sent = Publisher::send_all(&api, messages(producer, &records[..to], from, size)).await;
        assert_eq!(sent, (to as u64, Ok(())));
        api.resize("log", next_count).await.unwrap();
    }
    cluster.kill_all();
    cluster.launch_all().await;
    let sent = Publisher::send_all(&cluster.api(3), messages(producer, &records, 1, 64)).await;
    assert_eq!(sent, (5000, Ok(())));
    assert_once_and_in_order(&cluster, 5000).await;
}

#[tokio::test]
async fn one_call_outlasts_resizes_and_the_death_of_a_leader() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 6).await;
    let records = numbered(8000);
    let mut messages = messages(new_producer(&api).await, &records, 0, 10).into_iter();
    let mut publisher = Publisher::call(&api).await;
    for (step, count) in [9, 2, 5, 6].into_iter().enumerate() {
        let sending = async {
            for message in messages.by_ref().take(200) {
                let before = message.sequence.saturating_sub(50);
                publisher.send(message);
                publisher.until(before).await.unwrap();
            }
        };
        let upsetting = async {
            api.resize("log", count).await.unwrap();
            if step == 2 {
                cluster.kill(2);
            }
        };
        tokio::join!(sending, upsetting);
    }
    publisher.until(8000).await.unwrap();
    assert_once_and_in_order(&cluster, 8000).await;
}

#[tokio::test]
async fn a_bad_message_ends_the_call_after_the_good_ones_and_stores_nothing_from_there_on() {
    use ErrorCode::{InvalidBatch, InvalidRequest, OutOfOrderSequence, TooLarge, TopicNotFound};

    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    let line = "topic create log --partitions 1 --config cleanup.policy=compact --config max.message.bytes=2000 --config min.compaction.lag.ms=1h";
    cluster.cli(line).succeeds().await;
    let producer = new_producer(&api).await;
    let good = [keyed("k", "good")];
    let lost = keyed("k", "lost");
    let then = |bad: Record| vec![lost.clone(), bad];
    let cases = [
        ("", 0, 1, vec![], InvalidRequest, "no records"),
        ("", 0, 0, vec![lost.clone()], OutOfOrderSequence, "repeats"),
        (
            "",
            0,
            2,
            vec![lost.clone()],
            OutOfOrderSequence,
            "leaves numbers out",
        ),
        (
            "other",
            0,
            1,
            vec![lost.clone()],
            InvalidRequest,
            "one topic",
        ),
        (
            "",
            producer + 2,
            1,
            vec![lost.clone()],
            InvalidRequest,
            "one producer",
        ),
        (
            "",
            0,
            1,
            then(keyed("k", &"x".repeat(2000))),
            TooLarge,
            "max.message.bytes",
        ),
        ("", 0, 1, then(record("no key")), InvalidBatch, "no key"),
        (
            "",
            0,
            1,
            vec![Record::default(); 250_001],
            TooLarge,
            "split it",
        ),
    ];
    let count = cases.len();
    for (number, (topic, id, step, records, code, words)) in (0..).zip(cases) {
        let requests = [
            publication("log", producer, number, &good),
            publication(topic, id, number + step, &records),
            publication("", 0, number + 1, std::slice::from_ref(&lost)),
        ];
        let (acknowledged, ending) = Publisher::send_all(&api, requests).await;
        assert_eq!(acknowledged, number + 1, "{words}");
        assert_mentions(&assert_refused(ending, code), &[words]);
    }
    for (first, code, words) in [
        (
            publication("", producer, 0, &good),
            InvalidRequest,
            "`topic`",
        ),
        (
            publication("log", 0, 0, &good),
            InvalidRequest,
            "CreateProducer",
        ),
        (
            publication("log", 1 << 40, 0, &good),
            InvalidRequest,
            "not given out",
        ),
        (
            publication("log", producer, u64::MAX, &good),
            InvalidRequest,
            "2^63",
        ),
        (
            publication("absent", producer, 0, &good),
            TopicNotFound,
            "absent",
        ),
    ] {
        let (_, ending) = Publisher::send_all(&api, [first]).await;
        assert_mentions(&assert_refused(ending, code), &[words]);
    }
    assert_eq!(Publisher::send_all(&api, []).await, (0, Ok(())));
    assert_eq!(api.read_values("log").await, [vec!["good"; count]]);
}

#[tokio::test]
async fn a_call_that_does_not_go_on_with_the_stored_stream_is_refused_and_stores_nothing() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 8).await;
    let producer = new_producer(&api).await;
    let records = numbered(40);
    let sent = Publisher::send_all(&api, messages(producer, &records[..20], 0, 20)).await;
    assert_eq!(sent, (20, Ok(())));
    let others = Vec::from_iter((0..40).map(|it| keyed(&format!("other {it}"), "99")));
    for (start, sent, words) in [
        (0, &others[..1], "other records"),
        (0, &others[..], "other records"),
        (7, &others[..], "other records"),
        (1, &others[..1], "CreateProducer"),
        (1, &records[1..19], "up to number 19"),
        (21, &records[21..], "nothing from 20 on"),
    ] {
        let call = [publication("log", producer, start, sent)];
        let (acknowledged, ending) = Publisher::send_all(&api, call).await;
        assert_eq!(acknowledged, 0, "{words}");
        let refusal = assert_refused(ending, ErrorCode::OutOfOrderSequence);
        assert_mentions(&refusal, &[words]);
    }
    let sent = Publisher::send_all(&api, messages(producer, &records, 3, 1)).await;
    assert_eq!(sent, (40, Ok(())));
    assert_once_and_in_order(&cluster, 40).await;
}

#[tokio::test]
async fn records_that_a_topics_codec_cannot_compress_still_fit_its_batches() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    let line = "topic create log --partitions 1 --config compression.type=gzip --config max.message.bytes=2000";
    cluster.cli(line).succeeds().await;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut noise = |length| record(Vec::from_iter((0..length).map(|_| rng.u8(..))));
    let records = Vec::from_iter((900..1000).flat_map(|length| [noise(length), noise(length)]));
    let call = messages(new_producer(&api).await, &records, 0, 200);
    assert_eq!(Publisher::send_all(&api, call).await, (200, Ok(())));
}

#[tokio::test]
async fn a_repeat_that_is_longer_than_the_window_is_stored_once() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 3).await;
    let producer = new_producer(&api).await;
    let large = |number| keyed(&format!("k{number}"), &"x".repeat(500_000));
    let records = Vec::from_iter((0..40).map(large));
    for end in [36, 40] {
        let sent = Publisher::send_all(&api, messages(producer, &records[..end], 0, 2)).await;
        assert_eq!(sent, (end as u64, Ok(())));
    }
    assert_eq!(api.end_offsets("log").await.iter().sum::<u64>(), 40);
}

#[tokio::test]
async fn a_node_without_a_majority_shows_that_it_lives_and_then_ends_the_call_in_doubt() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 3).await;
    let producer = new_producer(&api).await;
    let records = numbered(200);
    let mut publisher = Publisher::call(&api).await;
    assert_eq!(publisher.next().await, Ok(true));
    publisher.send(publication("log", producer, 0, &records[..100]));
    publisher.until(100).await.unwrap();
    for id in [2, 3] {
        cluster.node(id).signal(Signal::STOP);
    }
    publisher.send(publication("log", producer, 100, &records[100..]));
    let error = publisher.until(200).await.unwrap_err();
    assert_eq!((error.outcome(), error.retriable), (Outcome::Unknown, true));

    for id in [2, 3] {
        cluster.node(id).signal(Signal::CONT);
    }
    cluster.healthy().await;
    let sent = Publisher::send_all(&cluster.api(2), messages(producer, &records, 100, 9)).await;
    assert_eq!(sent, (200, Ok(())));
    assert_once_and_in_order(&cluster, 200).await;
}

#[tokio::test]
async fn an_error_can_be_read_from_the_trailers_alone() {
    let cluster = Cluster::start(1).await;
    let mut records = cluster.api(1).records();
    let unary = records.produce(to_topic("absent", numbered(1))).await;
    let requests = tokio_stream::iter([publication("absent", 2, 0, &numbered(1))]);
    let mut responses = records.publish(requests).await.unwrap().into_inner();
    let streamed = loop {
        match responses.message().await {
            Ok(keepalive) => assert!(keepalive.is_some()),
            Err(status) => break status,
        }
    };
    for status in [unary.unwrap_err(), streamed] {
        let trailer = |name| status.metadata().get(name).unwrap().to_str().unwrap();
        assert_eq!(
            ["millrace-code", "millrace-outcome", "millrace-retriable"].map(trailer),
            [
                "ERROR_CODE_TOPIC_NOT_FOUND",
                "OUTCOME_NOTHING_STORED",
                "false"
            ]
        );
    }
}
