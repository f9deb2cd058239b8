//! Short ways to build requests and to look into answers.

use bytes::Bytes;
use millrace_proto::v1::{self, Error, ErrorCode, Outcome, Record, produce_result};
use millrace_record::{Batch, BatchBuilder, Compression, ProducerStamp};

/// Keys and the hashes that Kafka's Java client gives them, from Kafka's own tests of murmur2.
const JAVA_HASHES: [(&str, i32); 6] = [
    ("21", -973932308),
    ("foobar", -790332482),
    ("a-little-bit-long-string", -985981536),
    ("a-little-bit-longer-string", -1486304829),
    (
        "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8",
        -58897971,
    ),
    ("abc", 479470107),
];

/// Some keys, each with the partition that Kafka's Java client picks for it.
pub fn java_partitions(partition_count: u32) -> [(&'static str, u32); 6] {
    JAVA_HASHES.map(|(key, hash)| (key, (hash & i32::MAX) as u32 % partition_count))
}

pub fn record(value: impl AsRef<[u8]>) -> Record {
    Record {
        value: Some(Bytes::copy_from_slice(value.as_ref())),
        ..Default::default()
    }
}

pub fn keyed(key: &str, value: &str) -> Record {
    Record {
        key: Some(key.to_owned().into()),
        ..record(value)
    }
}

pub fn text_records(values: &[&str]) -> Vec<Record> {
    values.iter().map(record).collect()
}

pub fn values(records: &[Record]) -> Vec<String> {
    records
        .iter()
        .map(|record| String::from_utf8(record.value().into()).unwrap())
        .collect()
}

/// Plain records, for the node to partition.
pub fn to_topic(topic: &str, records: Vec<Record>) -> v1::ProduceRequest {
    v1::ProduceRequest {
        topic: topic.into(),
        records,
        ..Default::default()
    }
}

pub fn to_partition(topic: &str, partition: u32, records: Vec<Record>) -> v1::ProduceRequest {
    v1::ProduceRequest {
        partition: Some(partition),
        ..to_topic(topic, records)
    }
}

pub fn batch(
    records: Vec<Record>,
    compression: Compression,
    producer: Option<ProducerStamp>,
) -> Batch {
    let mut builder = BatchBuilder::default();
    for record in records {
        builder.push(&record.into_record(millrace_record::now_ms()));
    }
    builder.finish(compression, producer)
}

/// A ready-made batch for partition 0.
pub fn batch_request(topic: &str, batch: Bytes) -> v1::ProduceRequest {
    v1::ProduceRequest {
        batches: vec![v1::PartitionBatch {
            partition: 0,
            batch,
        }],
        ..to_topic(topic, vec![])
    }
}

pub fn fetch_request(topic: &str, partition: u32, offset: u64) -> v1::FetchRequest {
    v1::FetchRequest {
        topic: topic.into(),
        partition,
        offset,
        ..Default::default()
    }
}

/// Where a batch was stored. It must have been.
#[track_caller]
pub fn base_offset(result: &v1::ProduceResult) -> u64 {
    match result.result {
        Some(produce_result::Result::BaseOffset(offset)) => offset,
        _ => panic!("not stored: {result:?}"),
    }
}

/// Checks that a call was refused for this reason, with nothing stored, and returns the message.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, Error>, code: ErrorCode) -> String {
    let Err(error) = result else {
        panic!("the call succeeded, and should have failed with {code:?}")
    };
    assert_eq!(
        (error.code(), error.outcome()),
        (code, Outcome::NothingStored),
        "{error:?}"
    );
    error.message
}

/// Text in several scripts, binary, and empty and missing keys, values and header values.
pub fn awkward_records() -> Vec<Record> {
    let fields = [
        None,
        Some(Bytes::new()),
        Some("héllo 世界 مرحبا 🌊\r\n\"".into()),
        Some(b"\xff\0"[..].into()),
    ];
    let headers = fields.clone().map(|value| v1::Header {
        key: "clé".into(),
        value,
    });
    let mut records = Vec::new();
    for key in &fields {
        for value in &fields {
            records.push(Record {
                key: key.clone(),
                value: value.clone(),
                headers: headers[..records.len() % 5].into(),
                timestamp: Some(1_767_225_600_000 - records.len() as i64),
                offset: None,
            });
        }
    }
    records
}
