//! A record as the line of JSON that `consume --json` writes.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use millrace_client::{Header, StoredRecord};
use serde::Serialize;

#[derive(Serialize)]
struct Written<'a> {
    topic: &'a str,
    partition: u32,
    offset: u64,
    timestamp: i64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    before_resize: bool,
    #[serde(flatten)]
    key: Field<'a>,
    #[serde(flatten)]
    value: Field<'a>,
    headers: Vec<WrittenHeader<'a>>,
}

#[derive(Serialize)]
struct WrittenHeader<'a> {
    key: &'a str,
    #[serde(flatten)]
    value: Field<'a>,
}

/// Bytes under one of two names: as text if they are UTF-8, and otherwise in base64.
struct Field<'a> {
    name: &'static str,
    text: Option<Cow<'a, str>>,
}

impl<'a> Field<'a> {
    fn new([plain, encoded]: [&'static str; 2], bytes: Option<&'a [u8]>) -> Self {
        match bytes.map(str::from_utf8).transpose() {
            Ok(text) => Self {
                name: plain,
                text: text.map(Cow::from),
            },
            Err(_) => Self {
                name: encoded,
                text: bytes.map(|bytes| BASE64_STANDARD.encode(bytes).into()),
            },
        }
    }
}

impl Serialize for Field<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([(self.name, &self.text)])
    }
}

/// Appends the record's JSON to `out`, without a line ending.
pub fn write<'a>(
    out: &mut Vec<u8>,
    record: &'a StoredRecord,
    before_resize: bool,
) -> serde_json::Result<()> {
    let value = |value: &'a Option<Bytes>| Field::new(["value", "value_base64"], value.as_deref());
    let header = |header: &'a Header| WrittenHeader {
        key: &header.key,
        value: value(&header.value),
    };
    let written = Written {
        topic: &record.topic,
        partition: record.partition,
        offset: record.offset,
        timestamp: record.timestamp,
        before_resize,
        key: Field::new(["key", "key_base64"], record.key.as_deref()),
        value: value(&record.value),
        headers: record.headers.iter().map(header).collect(),
    };
    serde_json::to_writer(out, &written)
}
