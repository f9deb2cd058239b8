//! A record as a line of JSON: what `consume --json` writes and `produce --format jsonl` reads.

use std::borrow::Cow;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use millrace_client::{Header, Record, StoredRecord};
use serde::{Deserialize, Serialize};

const SHAPE: &str = concat!(
    "keys and values are strings, and a timestamp is in whole milliseconds, as in ",
    r#"{"key": "k", "value": "v", "headers": [{"key": "h", "value": "v"}], "timestamp": 1767225600000}"#
);

#[derive(Serialize)]
struct Written<'a> {
    topic: &'a str,
    partition: u32,
    offset: u64,
    timestamp: i64,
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
pub fn write<'a>(out: &mut Vec<u8>, record: &'a StoredRecord) -> serde_json::Result<()> {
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
        key: Field::new(["key", "key_base64"], record.key.as_deref()),
        value: value(&record.value),
        headers: record.headers.iter().map(header).collect(),
    };
    serde_json::to_writer(out, &written)
}

// An unknown field is refused, because a misspelt "value" would otherwise store an empty record.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Read {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    headers: Option<Vec<ReadHeader>>,
    timestamp: Option<i64>,
    partition: Option<u32>,
    #[serde(rename = "topic")]
    _topic: Option<String>,
    #[serde(rename = "offset")]
    _offset: Option<u64>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a header such as {"key": "trace", "value": "abc"}"#
)]
struct ReadHeader {
    key: String,
    value: Option<String>,
    value_base64: Option<String>,
}

/// The record on a line and the partition that it names, or `None` if the line is blank.
pub fn parse(line: &[u8]) -> anyhow::Result<Option<(Record, Option<u32>)>> {
    let text = str::from_utf8(line)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8 text; save the file as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(None);
    }
    ensure!(
        text.trim_start().starts_with('{'),
        "it is not a JSON object; write one on each line"
    );
    let read: Read = serde_json::from_str(text).map_err(|error| {
        // Each line is parsed alone, so serde's own line number would mislead.
        let cause = error
            .to_string()
            .replace(" at line 1 column ", " at column ");
        if error.is_data() {
            anyhow!("{cause}; {SHAPE}")
        } else {
            anyhow!("it is not valid JSON: {cause}; write one whole object on each line")
        }
    })?;
    let mut record = Record::default();
    record.key = either("key", read.key, read.key_base64)?;
    record.value = either("value", read.value, read.value_base64)?;
    record.timestamp = read.timestamp;
    for header in read.headers.unwrap_or_default() {
        let value = either("value", header.value, header.value_base64);
        let value = value.with_context(|| format!("header {:?}", header.key))?;
        record.headers.push(Header {
            key: header.key,
            value,
        });
    }
    Ok(Some((record, read.partition)))
}

fn either(
    name: &str,
    plain: Option<String>,
    encoded: Option<String>,
) -> anyhow::Result<Option<Bytes>> {
    match (plain, encoded) {
        (plain, None) => Ok(plain.map(Bytes::from)),
        (None, Some(encoded)) => {
            let bytes = BASE64_STANDARD.decode(encoded);
            Ok(Some(
                bytes
                    .with_context(|| format!("{name}_base64 is not standard base64"))?
                    .into(),
            ))
        }
        (Some(_), Some(_)) => bail!("it has both {name} and {name}_base64; keep one"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(line: &str) -> Record {
        parse(line.as_bytes()).unwrap().unwrap().0
    }

    #[test]
    fn a_line_from_consume_is_read_whole() {
        let line = r#"{"topic": "t", "partition": 2, "offset": 7, "timestamp": 5, "key": "k",
            "value_base64": "/wA=", "headers": [{"key": "trace", "value": "abc"}]}"#;
        let expected = Record::new(&b"\xff\0"[..])
            .key("k")
            .header("trace", "abc")
            .timestamp(5);
        assert_eq!(parse(line.as_bytes()).unwrap(), Some((expected, Some(2))));
    }

    #[test]
    fn missing_stays_distinct_from_empty() {
        assert_eq!(record(r#"{"key": null}"#), Record::default());
        assert_eq!(
            record(r#"{"key": "", "value": ""}"#),
            Record::new("").key("")
        );
    }

    #[test]
    fn a_byte_order_mark_and_blank_lines_are_passed_over() {
        assert_eq!(record("\u{feff}{\"value\": \"a\"} \r"), Record::new("a"));
        assert_eq!(parse(b" \t").unwrap(), None);
    }

    #[test]
    fn a_line_that_is_not_a_record_is_refused_with_its_cause() {
        let deep = format!(r#"{{"headers": {}"#, "[".repeat(100_000));
        let cases: [(&[u8], &str); 8] = [
            (br#"{"Value": "a"}"#, "unknown field `Value`"),
            (br#"{"value": {"a": 1}}"#, "expected a string"),
            (br#"{"value": "a""#, "not valid JSON"),
            (br#"["a"]"#, "not a JSON object"),
            (
                br#"{"key": "a", "key_base64": "YQ=="}"#,
                "both key and key_base64",
            ),
            (br#"{"value_base64": "!"}"#, "not standard base64"),
            (b"\xff\xfe{\0}\0", "not UTF-8"),
            (deep.as_bytes(), "expected a string"),
        ];
        for (line, cause) in cases {
            let error = format!("{:#}", parse(line).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
