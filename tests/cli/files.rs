//! Files for `millrace produce`, as people and other programs save them.

use serde_json::{Value, json};

use crate::harness::*;

/// Produces a file to a new topic of three partitions, and returns its records as `consume --json` prints them.
async fn stored(flags: &str, file: impl AsRef<[u8]>) -> Vec<Value> {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", 3).await;
    let produce = cluster.cli(&format!("produce log file {flags}"));
    produce.file("file", file).succeeds().await;
    let consume = cluster.cli("consume log --until-end --json");
    consume.succeeds().await.json_lines()
}

fn fields(records: &[Value], names: &[&str]) -> Value {
    let of = |record: &Value| Value::from_iter(names.iter().map(|name| record[name].clone()));
    records.iter().map(of).collect()
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

async fn assert_two_of_one_key(separator: &str, file: impl AsRef<[u8]>) {
    let records = stored(&format!("--key-separator {separator}"), file).await;
    assert_eq!(
        fields(&records, &["key", "value", "offset"]),
        json!([["user-1", "a", 0], ["user-1", "é", 1]])
    );
}

#[tokio::test]
async fn a_byte_order_mark_does_not_join_the_first_key() {
    assert_two_of_one_key(":", "\u{feff}user-1:a\nuser-1:é\n").await;
}

#[tokio::test]
async fn utf_16_is_read_as_its_text() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_two_of_one_key(":", utf16("\u{feff}user-1:a\r\nuser-1:é\r\n", unit)).await;
    }
    let file = utf16("\u{feff}{\"value\": \"é\"}\r\n", u16::to_le_bytes);
    assert_eq!(stored("--format jsonl", file).await[0]["value"], "é");
}

#[tokio::test]
async fn a_raw_file_keeps_its_byte_order_mark() {
    let records = stored("--format raw", "\u{feff}a").await;
    assert_eq!(records[0]["value"], "\u{feff}a");
}

#[tokio::test]
async fn blank_lines_among_keyed_ones_are_passed_over() {
    assert_two_of_one_key(":", "user-1:a\n \nuser-1:é\n\n").await;
}

#[tokio::test]
async fn backslash_t_is_a_tab() {
    assert_two_of_one_key(r"\t", "user-1\ta\nuser-1\té\n").await;
}

#[tokio::test]
async fn keys_and_values_that_are_not_strings_are_stored_as_written() {
    let file = r#"{"value": {"id":  1, "big": 12345678901234567890123, "price": 1.50}}
                  {"key": 17, "value": 42}"#;
    assert_eq!(
        fields(
            &stored("--format jsonl --partition 0", file).await,
            &["key", "value"]
        ),
        json!([
            [
                null,
                r#"{"id":  1, "big": 12345678901234567890123, "price": 1.50}"#
            ],
            ["17", "42"]
        ])
    );
}

#[tokio::test]
async fn a_written_time_and_an_object_of_headers_are_read() {
    let file = r#"{"timestamp": "2026-01-01T00:00:00Z", "headers": {"trace": "abc"}}"#;
    assert_eq!(
        fields(
            &stored("--format jsonl", file).await,
            &["timestamp", "headers"]
        ),
        json!([[1_767_225_600_000_i64, [{"key": "trace", "value": "abc"}]]])
    );
}

#[tokio::test]
async fn a_timestamp_in_seconds_is_refused_as_such() {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", 1).await;
    let file = "{\"value\": \"a\"}\n{\"timestamp\": 1767225600}\n";
    let produce = cluster.cli("produce log --format jsonl").input(file);
    produce
        .exits(1)
        .await
        .complains_of(&["line 2: ", "in seconds"]);
    assert_eq!(cluster.api(1).read_values("log").await, [["a"]]);

    let produce = cluster.cli("produce log --format jsonl");
    let failed = produce.input("{\n\"value\": \"b\"\n}\n[]").exits(1).await;
    failed.complains_of(&["line 4: ", "stored: lines 1-3", "any from line 4 on"]);
}

#[tokio::test]
async fn the_json_of_kcat_is_read_also_when_indented() {
    let object = json!({
        "topic": "t", "partition": 2, "offset": 9, "tstype": "create", "ts": 1_767_225_600_000_i64, "broker": 1,
        "headers": ["trace", "abc"], "key": "k", "payload": "v",
    });
    let file = format!("{object}\n{object:#}\n");
    let records = stored("--format jsonl --keep-partition", file).await;
    let expected = json!([2, 1_767_225_600_000_i64, "k", "v", [{"key": "trace", "value": "abc"}]]);
    assert_eq!(
        fields(
            &records,
            &["partition", "timestamp", "key", "value", "headers"]
        ),
        json!([expected, expected])
    );
}
