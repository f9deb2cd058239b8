//! Reads a record from a JSON object, as `consume --json`, `kcat -J` and people write them.

use std::fmt;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use millrace_client::{Header, Record};
use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::place::parse_time;

const SHAPE: &str = r#"write a record as {"key": "k", "value": "v", "headers": {"h": "v"}, "timestamp": 1767225600000}"#;
/// As milliseconds these lie before May 1970, and as seconds between 1973 and 2286.
const LIKELY_SECONDS: Range<f64> = 1e8..1e10;
/// As milliseconds this lies after the year 5000.
const LIKELY_MICROSECONDS: f64 = 1e14;

/// The text ends inside its object.
#[derive(Debug, thiserror::Error)]
#[error("the object has no end; close it with }}")]
pub struct Unfinished;

// An unknown field is refused, because a misspelt "value" would otherwise store an empty record.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    key_base64: Option<String>,
    #[serde(alias = "payload")]
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
    headers: Option<&'a RawValue>,
    #[serde(alias = "ts")]
    timestamp: Option<&'a RawValue>,
    partition: Option<u32>,
    #[serde(default)]
    before_resize: bool,
    offset: Option<IgnoredAny>,
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    #[serde(rename = "tstype")]
    _timestamp_type: Option<IgnoredAny>,
    #[serde(rename = "broker")]
    _broker: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a header such as {"key": "trace", "value": "abc"}"#
)]
struct HeaderFields<'a> {
    key: String,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
}

/// Where a record's JSON says that it was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub partition: Option<u32>,
    /// The topic has been resized since, so its key's later records may be in another partition.
    pub before_resize: bool,
}

/// The record in a text and where it was, or `None` if the text is blank.
pub fn parse(text: &[u8]) -> anyhow::Result<Option<(Record, Origin)>> {
    let text = str::from_utf8(text).context("it is not UTF-8 text; save the file as UTF-8")?;
    // Files that were joined with `cat` have a byte order mark each.
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(None);
    }
    ensure!(
        text.trim_start().starts_with('{'),
        "it is not a JSON object; write one object for each record, with no list around them"
    );
    let fields: Fields = serde_json::from_str(text).map_err(explain)?;
    let mut record = Record::default();
    record.key = bytes_of("key", fields.key, fields.key_base64)?;
    record.value = bytes_of("value", fields.value, fields.value_base64)?;
    if let Some(headers) = fields.headers {
        record.headers = headers_of(headers).context("its headers")?;
    }
    if let Some(timestamp) = fields.timestamp {
        record.timestamp = Some(milliseconds_of(timestamp, fields.offset.is_some())?);
    }
    let origin = Origin {
        partition: fields.partition,
        before_resize: fields.before_resize,
    };
    Ok(Some((record, origin)))
}

/// Reads up to the end of an object, and not a byte further. Its lines end in LF, however they were saved.
pub fn read_object(source: impl Read) -> anyhow::Result<Vec<u8>> {
    let mut source = serde_json::Deserializer::from_reader(source);
    let object = Box::<RawValue>::deserialize(&mut source).map_err(explain)?;
    Ok(object.get().replace("\r\n", "\n").into())
}

fn explain(error: serde_json::Error) -> anyhow::Error {
    // Each object is parsed alone, so serde's own place would pass for one in the file.
    let cause = error.to_string();
    let cause = cause
        .rsplit_once(" at line ")
        .map_or(&*cause, |(cause, _)| cause);
    if error.is_eof() {
        Unfinished.into()
    } else if error.is_data() {
        anyhow!("{cause}; {SHAPE}")
    } else {
        let line = error.line();
        let column = error.column();
        anyhow!("it is not valid JSON: {cause}, at column {column} of the object's line {line}")
    }
}

fn decode<'a, T: Deserialize<'a>>(json: &'a RawValue) -> anyhow::Result<T> {
    serde_json::from_str(json.get()).map_err(explain)
}

/// A string's own text, or the JSON text of anything else.
fn text_of(json: &RawValue) -> anyhow::Result<String> {
    match json.get().starts_with('"') {
        true => decode(json),
        false => Ok(json.get().into()),
    }
}

fn bytes_of(
    name: &str,
    plain: Option<&RawValue>,
    encoded: Option<String>,
) -> anyhow::Result<Option<Bytes>> {
    match (plain, encoded) {
        (plain, None) => Ok(plain.map(text_of).transpose()?.map(Bytes::from)),
        (None, Some(encoded)) => {
            let bytes = BASE64_STANDARD.decode(encoded);
            let bytes = bytes.with_context(|| format!("{name}_base64 is not standard base64"))?;
            Ok(Some(bytes.into()))
        }
        (Some(_), Some(_)) => bail!("it has both {name} and {name}_base64; keep one"),
    }
}

/// Headers are an object, a list of objects with a key and a value, or kcat's list of keys and values in turn.
fn headers_of<'a>(json: &'a RawValue) -> anyhow::Result<Vec<Header>> {
    let plain = |key, value| HeaderFields {
        key,
        value,
        value_base64: None,
    };
    let headers: Vec<HeaderFields> = if json.get().starts_with('{') {
        let Members(members) = decode(json)?;
        members
            .into_iter()
            .map(|(key, value)| plain(key, value))
            .collect()
    } else if json.get()[1..].trim_start().starts_with('"') {
        let items: Vec<&RawValue> = decode(json)?;
        let (pairs, []) = items.as_chunks() else {
            bail!("the last key has no value; {SHAPE}");
        };
        let header = |&[key, value]: &[&'a RawValue; 2]| Ok(plain(decode(key)?, decode(value)?));
        pairs.iter().map(header).collect::<anyhow::Result<_>>()?
    } else {
        decode(json)?
    };
    let header = |HeaderFields {
                      key,
                      value,
                      value_base64,
                  }| {
        let value = bytes_of("value", value, value_base64).with_context(|| format!("{key:?}"))?;
        Ok(Header { key, value })
    };
    headers.into_iter().map(header).collect()
}

/// An object's members in their order, with any name that is repeated.
struct Members<'a>(Vec<(String, Option<&'a RawValue>)>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: serde::Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// A record that `is_from_log` keeps whatever timestamp it had there, so that every backup can be restored.
fn milliseconds_of(json: &RawValue, is_from_log: bool) -> anyhow::Result<i64> {
    let text = text_of(json)?;
    let advice = "give whole milliseconds since 1970, or a time with its zone such as \"2026-01-31T09:00:00Z\"";
    match (text.parse::<i64>(), text.parse::<f64>()) {
        (Ok(milliseconds), _) if is_from_log => Ok(milliseconds),
        (_, Ok(number)) if LIKELY_SECONDS.contains(&number) => {
            bail!("the timestamp {json} would be in 1970, so it is likely in seconds; {advice}")
        }
        (_, Ok(number)) if number >= LIKELY_MICROSECONDS => bail!(
            "the timestamp {json} would be after the year 5000, so it is likely in microseconds or nanoseconds; {advice}"
        ),
        (_, Ok(number)) if number.fract() == 0.0 => Ok(number as i64),
        _ => parse_time(&text)
            .with_context(|| format!("the timestamp {json} is not a time; {advice}")),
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
        let line = r#"{"topic": "t", "partition": 2, "offset": 7, "timestamp": 1767225600, "key": "k",
            "value_base64": "/wA=", "headers": [{"key": "trace", "value": "abc"}]}"#;
        let expected = Record::new(&b"\xff\0"[..])
            .key("k")
            .header("trace", "abc")
            .timestamp(1_767_225_600);
        let (record, origin) = parse(line.as_bytes()).unwrap().unwrap();
        assert_eq!((record, origin.partition), (expected, Some(2)));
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
    fn headers_keep_their_order_and_repeats_in_every_form() {
        let mut expected = Record::default().header("z", "1").header("a", "x");
        expected.headers.push(Header {
            key: "z".into(),
            value: None,
        });
        for headers in [
            r#"{"z": 1, "a": "x", "z": null}"#,
            r#"[ "z", "1", "a", "x", "z", null]"#,
            r#"[{"key": "z", "value": 1}, {"key": "a", "value_base64": "eA=="}, {"key": "z"}]"#,
        ] {
            assert_eq!(record(&format!(r#"{{"headers": {headers}}}"#)), expected);
        }
    }

    #[test]
    fn a_timestamp_is_milliseconds_or_a_time_with_its_zone() {
        for timestamp in [
            "1767225600000",
            "1.7672256e12",
            r#""1767225600000""#,
            r#""2026-01-01T02:00:00+02:00""#,
        ] {
            let read = record(&format!(r#"{{"timestamp": {timestamp}}}"#));
            assert_eq!(read.timestamp, Some(1_767_225_600_000), "{timestamp}");
        }
    }

    #[test]
    fn a_line_that_is_not_a_record_is_refused_with_its_cause() {
        let deep = format!(
            r#"{{"headers": {}{}}}"#,
            "[".repeat(100_000),
            "]".repeat(100_000)
        );
        let cases: [(&[u8], &str); 13] = [
            (br#"{"Value": "a"}"#, "unknown field `Value`"),
            (br#"{"value": "a", "payload": "b"}"#, "duplicate field"),
            (br#"{"value": a}"#, "not valid JSON"),
            (br#"["a"]"#, "not a JSON object"),
            (
                br#"{"key": "a", "key_base64": "YQ=="}"#,
                "both key and key_base64",
            ),
            (br#"{"value_base64": "!"}"#, "not standard base64"),
            (b"{\"value\": \"\xe9\"}", "not UTF-8"),
            (br#"{"headers": ["a"]}"#, "has no value"),
            (br#"{"headers": 7}"#, "expected a sequence"),
            (br#"{"timestamp": 1767225600.5}"#, "likely in seconds"),
            (br#"{"timestamp": 1767225600000000}"#, "microseconds"),
            (br#"{"timestamp": "2026-01-01 00:00:00"}"#, "with its zone"),
            (deep.as_bytes(), "expected a string"),
        ];
        for (line, cause) in cases {
            let error = format!("{:#}", parse(line).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
