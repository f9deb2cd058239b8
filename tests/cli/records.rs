//! `produce` and `consume`.

use millrace_proto::v1;
use millrace_record::{Batch, Compression, now_ms};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// A cluster of one with the topic `log`.
async fn with_log(partitions: u32) -> Cluster {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", partitions).await;
    cluster
}

#[tokio::test]
async fn each_line_is_a_record_and_is_acknowledged_by_its_number() {
    let cluster = with_log(1).await;
    let produced = cluster
        .cli("produce log --json")
        .input("unix\ndos\r\n\nunended")
        .succeeds()
        .await;
    let expected =
        [0, 1, 2, 3].map(|offset| json!({"line": offset + 1, "partition": 0, "offset": offset}));
    assert_eq!(produced.json_lines(), expected);
    assert_eq!(
        cluster.printed("consume log --until-end").await,
        "unix\ndos\n\nunended\n"
    );
}

#[tokio::test]
async fn a_raw_file_is_one_record() {
    let cluster = with_log(1).await;
    let content = b"two\r\nlines\n\xff";
    cluster
        .cli("produce log blob --format raw")
        .file("blob", content)
        .succeeds()
        .await;
    let stored = &cluster.api(1).read("log").await[0];
    assert_eq!(
        stored.iter().map(v1::Record::value).collect::<Vec<_>>(),
        [content]
    );
}

#[tokio::test]
async fn consumed_json_has_the_documented_shape() {
    let cluster = with_log(2).await;
    let produce = cluster.cli("produce log --partition 1 --key-separator : --header trace=abc");
    produce.input("user-1:hello:there\n").succeeds().await;

    let timestamp = cluster.api(1).read("log").await[1][0].timestamp();
    let expected = json!({
        "topic": "log", "partition": 1, "offset": 0, "timestamp": timestamp,
        "key": "user-1", "value": "hello:there", "headers": [{"key": "trace", "value": "abc"}],
    });
    assert_eq!(
        cluster
            .cli("consume log --until-end --json")
            .succeeds()
            .await
            .json_lines(),
        [expected]
    );
}

#[tokio::test]
async fn a_pipe_from_consume_to_produce_copies_a_topic() {
    let cluster = with_log(2).await;
    let api = cluster.api(1);
    api.create("copy", 2).await;
    for partition in [0, 1] {
        api.produce(to_partition("log", partition, awkward_records()))
            .await
            .unwrap();
    }

    let dump = cluster
        .cli("consume log --until-end --json")
        .succeeds()
        .await;
    let lines = dump.json_lines();
    assert!(
        lines
            .iter()
            .any(|line| line["key_base64"] == "/wA=" && line.get("key").is_none())
    );
    assert!(
        lines
            .iter()
            .any(|line| line.get("value") == Some(&Value::Null))
    );

    cluster
        .cli("produce copy --format jsonl --keep-partition")
        .input(dump.stdout)
        .succeeds()
        .await;
    assert_eq!(api.read("copy").await, api.read("log").await);
}

#[tokio::test]
async fn every_codec_is_used_as_asked_and_read_back() {
    let cluster = with_log(1).await;
    let line = |codec: Compression| codec.name().repeat(200) + "\n";
    for (offset, codec) in (0..).zip(Compression::ALL) {
        cluster
            .cli("produce log --compression")
            .arg(codec.name())
            .input(line(codec))
            .succeeds()
            .await;
        let request = v1::FetchRequest {
            format: v1::Format::Batches.into(),
            ..fetch_request("log", 0, offset)
        };
        let stored = cluster
            .api(1)
            .fetch(request)
            .await
            .unwrap()
            .batches
            .remove(0);
        assert_eq!(Batch::parse(stored).unwrap().compression(), codec);
    }
    assert_eq!(
        cluster.printed("consume log --until-end").await,
        Compression::ALL.map(line).concat()
    );
}

#[tokio::test]
async fn lines_are_sent_as_they_arrive_and_followed_until_ctrl_c() {
    let cluster = with_log(1).await;
    let mut consumer = cluster.cli("consume log").spawn();
    let mut producer = cluster.cli("produce log --json").spawn();
    for (count, line) in [(1, "first\n"), (2, "second\n")] {
        producer.write(line);
        producer.printed_lines(count).await;
        consumer.printed_lines(count).await;
    }
    producer.close_input();
    producer.exits(0).await;
    consumer.signal(Signal::INT);
    assert_eq!(consumer.exits(0).await.text(), "first\nsecond\n");
}

#[tokio::test]
async fn consume_starts_and_stops_where_it_is_told() {
    let cluster = with_log(1).await;
    let dated = [("a", 1_000), ("b", 2_000), ("c", now_ms())];
    let records = dated.map(|(value, timestamp)| v1::Record {
        timestamp: Some(timestamp),
        ..record(value)
    });
    cluster
        .api(1)
        .produce(to_topic("log", records.into()))
        .await
        .unwrap();
    for (flags, expected) in [
        ("--count 2", "a\nb\n"),
        ("--until-end --from start", "a\nb\nc\n"),
        ("--until-end --from end", ""),
        ("--until-end --partition 0 --from 1", "b\nc\n"),
        ("--until-end --from 1970-01-01T00:00:02Z", "b\nc\n"),
        ("--until-end --from 10m", "c\n"),
    ] {
        assert_eq!(
            cluster.printed(&format!("consume log {flags}")).await,
            expected,
            "{flags}"
        );
    }
    cluster
        .cli("consume log --partition 0 --from 99")
        .exits(1)
        .await
        .complains_of(&["99"]);
}

#[tokio::test]
async fn consume_reads_several_topics() {
    let cluster = with_log(1).await;
    cluster.api(1).create("other", 1).await;
    for topic in ["log", "other"] {
        cluster.api(1).append(topic, 0, &[topic]).await;
    }
    let output = cluster
        .cli("consume log other --until-end")
        .succeeds()
        .await;
    let mut lines: Vec<_> = output.text().lines().collect();
    lines.sort();
    assert_eq!(lines, ["log", "other"]);
}

#[tokio::test]
async fn a_closed_pipe_ends_consume_quietly() {
    let cluster = with_log(1).await;
    // Far more than a pipe holds.
    cluster
        .api(1)
        .append("log", 0, &["x".repeat(1_000).as_str(); 2_000])
        .await;
    let pipe = shell(r#""$0" consume log | head -n 1"#).arg(MILLRACE);
    let output = pipe
        .env("MILLRACE_SERVERS", cluster.servers())
        .succeeds()
        .await;
    assert_eq!((output.stdout.len(), output.stderr.as_str()), (1_001, ""));
}

#[tokio::test]
async fn produce_fails_at_a_bad_line_and_says_what_was_stored() {
    let cluster = Cluster::start(1).await;
    for (topic, format, input) in [
        (
            "garbled",
            "jsonl",
            "{\"value\": \"good\"}\nnot JSON\n".to_owned(),
        ),
        (
            "oversized",
            "lines",
            format!("good\n{}\n", "x".repeat(2_000)),
        ),
    ] {
        cluster
            .cli("topic create --partitions 1 --config max.message.bytes=1KiB")
            .arg(topic)
            .succeeds()
            .await;
        let output = cluster
            .cli("produce --json --format")
            .args([format, topic])
            .input(input)
            .exits(1)
            .await;
        output.complains_of(&["line 2", "stored"]);
        assert_eq!(
            output.json_lines(),
            [json!({"line": 1, "partition": 0, "offset": 0})]
        );
        assert_eq!(cluster.api(1).read_values(topic).await, [["good"]]);
    }
}
