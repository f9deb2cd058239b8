//! prost's codec, behind a count of what decoding would allocate.
//!
//! An empty record is two bytes on the wire and over a hundred in memory, so a limit on a request's size does not
//! bound what it costs to decode.

use std::any::TypeId;
use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{DecodeError, Message};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::v1::{
    CommitOffsetsRequest, ConsumeRequest, Error, ErrorCode, Outcome, ProduceRequest,
    ProduceStreamRequest, PublishRequest, SendOffsetsRequest,
};

/// The most records, headers, batches and partitions, taken together, in one request.
pub const MAX_REQUEST_PARTS: usize = 250_000;

/// A message's fields that hold messages worth counting, each with its own such fields.
struct Shape(&'static [(u32, Shape)]);

const LEAF: Shape = Shape(&[]);
const RECORD: Shape = Shape(&[(3, LEAF)]);
const PRODUCE: Shape = Shape(&[(2, RECORD), (5, LEAF)]);
const PRODUCE_STREAM: Shape = Shape(&[(1, PRODUCE)]);
const JOIN: Shape = Shape(&[(2, LEAF), (16, LEAF), (17, LEAF)]);
const LIST: Shape = Shape(&[(1, LEAF)]);
const OUTPUT: Shape = Shape(&[(2, RECORD)]);
const TRANSACT: Shape = Shape(&[(1, OUTPUT), (2, LEAF)]);
const CONSUME: Shape = Shape(&[
    (1, JOIN),
    (3, LIST),
    (4, LIST),
    (6, LIST),
    (7, LIST),
    (10, TRANSACT),
]);
const PUBLISH: Shape = Shape(&[(4, RECORD)]);
const COMMIT_OFFSETS: Shape = Shape(&[(2, LEAF)]);
const SEND_OFFSETS: Shape = Shape(&[(6, LEAF)]);

impl Shape {
    fn count_parts(&self, mut message: &[u8]) -> Result<usize, DecodeError> {
        let mut parts = 0;
        // A leaf may be a string, so it is not looked into.
        while !self.0.is_empty() && !message.is_empty() && parts <= MAX_REQUEST_PARTS + 1 {
            let (tag, wire_type) = decode_key(&mut message)?;
            let mut field = message;
            skip_field(wire_type, tag, &mut message, DecodeContext::default())?;
            let nested = self.0.iter().find(|(nested, _)| *nested == tag);
            if let (Some((_, shape)), WireType::LengthDelimited) = (nested, wire_type) {
                let length = decode_varint(&mut field)? as usize;
                parts += 1 + shape.count_parts(&field[..length])?;
            }
        }
        Ok(parts)
    }
}

pub struct BoundedCodec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for BoundedCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for BoundedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Message + Default + 'static> Decoder for BoundedCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        decode(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }
}

/// Decodes a message, unless it has too many parts.
pub fn decode<U: Message + Default + 'static>(message: Bytes) -> Result<U, Status> {
    let malformed = |cause| Status::invalid_argument(format!("the message is malformed: {cause}"));
    if parts::<U>(&message).map_err(malformed)? > MAX_REQUEST_PARTS {
        return Err(Error {
                code: ErrorCode::TooLarge.into(),
                message: format!("a request holds at most {MAX_REQUEST_PARTS} records, headers, batches and partitions; split it"),
                outcome: Outcome::NothingStored.into(),
                retriable: false,
            }
            .into());
    }
    U::decode(message).map_err(malformed)
}

fn parts<U: 'static>(message: &[u8]) -> Result<usize, DecodeError> {
    if TypeId::of::<U>() == TypeId::of::<ProduceRequest>() {
        PRODUCE.count_parts(message)
    } else if TypeId::of::<U>() == TypeId::of::<ProduceStreamRequest>() {
        // The wrapped request is not one of its own parts.
        Ok(PRODUCE_STREAM.count_parts(message)?.saturating_sub(1))
    } else if TypeId::of::<U>() == TypeId::of::<PublishRequest>() {
        PUBLISH.count_parts(message)
    } else if TypeId::of::<U>() == TypeId::of::<ConsumeRequest>() {
        CONSUME.count_parts(message)
    } else if TypeId::of::<U>() == TypeId::of::<CommitOffsetsRequest>() {
        COMMIT_OFFSETS.count_parts(message)
    } else if TypeId::of::<U>() == TypeId::of::<SendOffsetsRequest>() {
        SEND_OFFSETS.count_parts(message)
    } else {
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{Header, PartitionBatch, Record};

    #[test]
    fn records_headers_and_batches_are_counted_in_both_kinds_of_request() {
        let record = Record {
            headers: vec![Header::default(); 2],
            value: Some("\x12\0".into()),
            ..Record::default()
        };
        let request = ProduceRequest {
            records: vec![record; 3],
            batches: vec![PartitionBatch::default()],
            ..ProduceRequest::default()
        };
        assert_eq!(parts::<ProduceRequest>(&request.encode_to_vec()), Ok(10));
        let wrapped = ProduceStreamRequest {
            request: Some(request),
        };
        assert_eq!(
            parts::<ProduceStreamRequest>(&wrapped.encode_to_vec()),
            Ok(10)
        );
    }

    #[test]
    fn a_length_past_the_end_is_an_error() {
        assert!(parts::<ProduceRequest>(b"\x12\x7f").is_err());
    }
}
