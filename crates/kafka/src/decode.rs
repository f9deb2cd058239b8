//! Decodes a request within a bound on memory.
//!
//! The decoder lets an array claim as many elements as there are bytes left, and allocates them all. An element
//! of two bytes can take a hundred once decoded, so a large frame could exhaust the node. Here the decoder is shown
//! only as many bytes as an array may have elements, and none once it has read too many fields.

#[cfg(test)]
pub mod parser;

use std::ops::Range;

use bytes::{Buf, Bytes};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::fault::Fault;

/// A request may have this many fields for each element that its longest array may have.
pub const FIELDS_PER_ELEMENT: usize = 5;

/// Bytes after the last field are passed over, as Kafka does and clients rely on.
pub fn decode<T: Decodable>(body: Bytes, version: i16, max_elements: usize) -> Result<T, Fault> {
    let mut body = Metered {
        rest: body,
        max_elements,
        fields_left: max_elements * FIELDS_PER_ELEMENT,
    };
    T::decode(&mut body, version).map_err(|cause| match body.fields_left {
        0 => Fault::TooManyFields,
        _ => Fault::Malformed(format!(
            "{}; this API takes arrays of up to {max_elements}",
            cause.to_string().trim_end()
        )),
    })
}

struct Metered {
    rest: Bytes,
    max_elements: usize,
    fields_left: usize,
}

/// Numbers, lengths and ids are read through this trait.
impl Buf for Metered {
    fn remaining(&self) -> usize {
        match self.fields_left {
            0 => 0,
            _ => self.rest.len().min(self.max_elements),
        }
    }

    fn chunk(&self) -> &[u8] {
        &self.rest[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.fields_left = self.fields_left.saturating_sub(1);
        self.rest.advance(count);
    }
}

/// Strings and batches are read through this trait. They share the frame's memory, so they may have any length.
impl ByteBuf for Metered {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.rest.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.rest.get_bytes(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.rest.try_get_bytes(size)
    }
}
