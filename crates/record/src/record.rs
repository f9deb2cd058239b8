//! One record, and its encoding inside a batch.

use bytes::{Buf, Bytes};

use crate::BatchError::Malformed;
use crate::{BatchError, Offset};

/// One record. A missing key or value is distinct from an empty one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Picks the partition.
    pub key: Option<Bytes>,
    /// The payload.
    pub value: Option<Bytes>,
    /// Kept in order. Keys may repeat.
    pub headers: Vec<Header>,
    /// Milliseconds since 1970, UTC.
    pub timestamp: i64,
}

/// A named value attached to a record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The name.
    pub key: String,
    /// The value.
    pub value: Option<Bytes>,
}

impl Record {
    /// The most headers on one record. Each takes two bytes in a batch and 56 once decoded.
    pub const MAX_HEADERS: usize = 65_536;

    /// The bytes that follow the record's length in a batch.
    pub(crate) fn body_bytes(&self, timestamp_delta: i64, offset_delta: u32) -> usize {
        let headers = self.headers.iter();
        let headers = headers.map(|header| {
            field_bytes(Some(header.key.as_bytes())) + field_bytes(header.value.as_deref())
        });
        1 + varint_bytes(timestamp_delta)
            + varint_bytes(offset_delta.into())
            + field_bytes(self.key.as_deref())
            + field_bytes(self.value.as_deref())
            + varint_bytes(self.headers.len() as i64)
            + headers.sum::<usize>()
    }

    pub(crate) fn encode(&self, timestamp_delta: i64, offset_delta: u32, out: &mut Vec<u8>) {
        put_varint(self.body_bytes(timestamp_delta, offset_delta) as i64, out);
        out.push(0);
        put_varint(timestamp_delta, out);
        put_varint(offset_delta.into(), out);
        put_field(self.key.as_deref(), out);
        put_field(self.value.as_deref(), out);
        put_varint(self.headers.len() as i64, out);
        for header in &self.headers {
            put_field(Some(header.key.as_bytes()), out);
            put_field(header.value.as_deref(), out);
        }
    }
}

/// A record as it lies in a batch.
pub(crate) struct RawRecord<'a> {
    pub timestamp_delta: i64,
    pub offset_delta: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The key, the value and the headers, as they are encoded.
    pub content: &'a [u8],
}

impl<'a> RawRecord<'a> {
    /// Takes one record off the front of `input`, and shows each of its headers to `on_header`.
    pub fn take(
        input: &mut &'a [u8],
        mut on_header: impl FnMut(&'a str, Option<&'a [u8]>),
    ) -> Result<Self, BatchError> {
        let body = &mut take_field(input)?.ok_or(Malformed("a record's length is negative"))?;
        body.try_get_u8().map_err(|_| CUT_SHORT)?;
        let record = Self {
            timestamp_delta: take_varint(body)?,
            offset_delta: take_varint(body)?,
            content: body,
            key: take_field(body)?,
            value: take_field(body)?,
        };
        let count = usize::try_from(take_varint(body)?).ok();
        let count = count.filter(|&count| count <= Record::MAX_HEADERS);
        for _ in 0..count.ok_or(Malformed("a record must have from 0 to 65,536 headers"))? {
            let key = take_field(body)?.and_then(|key| str::from_utf8(key).ok());
            let key = key.ok_or(Malformed("a header's key is not UTF-8 text"))?;
            on_header(key, take_field(body)?);
        }
        if !body.is_empty() {
            return Err(Malformed("a record is longer than its fields"));
        }
        Ok(record)
    }
}

/// A batch's records with their offsets, decoded one at a time. Keys and values share the batch's memory.
#[derive(Debug, Default)]
pub struct Records {
    pub(crate) rest: Bytes,
    pub(crate) base_offset: Offset,
    pub(crate) base_timestamp: i64,
    /// Stands for every record's own timestamp.
    pub(crate) append_time: Option<i64>,
}

impl Records {
    /// The size of the records that are left, in bytes.
    pub fn remaining_bytes(&self) -> usize {
        self.rest.len()
    }
}

impl Iterator for Records {
    type Item = Result<(Offset, Record), BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let share = |field: Option<&[u8]>| field.map(|field| self.rest.slice_ref(field));
        let mut input = &self.rest[..];
        let mut headers = Vec::new();
        let raw = RawRecord::take(&mut input, |key, value| {
            headers.push(Header {
                key: key.into(),
                value: share(value),
            })
        });
        let item = raw.map(|raw| {
            let own = self.base_timestamp.wrapping_add(raw.timestamp_delta);
            let timestamp = self.append_time.unwrap_or(own);
            let record = Record {
                key: share(raw.key),
                value: share(raw.value),
                headers,
                timestamp,
            };
            let offset = self.base_offset.wrapping_add_signed(raw.offset_delta);
            (offset, record)
        });
        let left = if item.is_ok() { input.len() } else { 0 };
        self.rest.advance(self.rest.len() - left);
        Some(item)
    }
}

const CUT_SHORT: BatchError = Malformed("a record is cut short");

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

pub(crate) fn varint_bytes(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn put_varint(value: i64, out: &mut Vec<u8>) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn take_varint(input: &mut &[u8]) -> Result<i64, BatchError> {
    let mut value = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = input.try_get_u8().map_err(|_| CUT_SHORT)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((value >> 1) as i64 ^ -((value & 1) as i64));
        }
    }
    Err(Malformed("a number runs past ten bytes"))
}

fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |field| varint_bytes(field.len() as i64) + field.len())
}

fn put_field(field: Option<&[u8]>, out: &mut Vec<u8>) {
    put_varint(field.map_or(-1, |field| field.len() as i64), out);
    out.extend_from_slice(field.unwrap_or_default());
}

fn take_field<'a>(input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, BatchError> {
    match take_varint(input)? {
        -1 => Ok(None),
        length => usize::try_from(length)
            .ok()
            .and_then(|length| input.split_off(..length))
            .map(Some)
            .ok_or(CUT_SHORT),
    }
}
