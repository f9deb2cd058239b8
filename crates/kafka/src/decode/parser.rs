//! Each API's decoder as the fuzzer uses it, and a generator of valid requests.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use fastrand::Rng;
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::decode;
use crate::fault::Fault;

/// The decoder of one API. Each row of `APIS` has one, so no request escapes the fuzzing.
pub struct Parser {
    pub max_elements: usize,
    pub decode: fn(Bytes, i16, usize) -> Result<(), Fault>,
    /// Returns whether what was made up is a valid request.
    pub invent: fn(&mut Inventor, i16) -> bool,
}

impl Parser {
    pub const fn of<T: Decodable>(max_elements: usize) -> Self {
        Self {
            max_elements,
            decode: |body, version, max| decode::decode::<T>(body, version, max).map(drop),
            invent: |inventor, version| T::decode(inventor, version).is_ok(),
        }
    }
}

/// Makes up each field as the decoder asks for it. The numbers are small, since any of them may be a length.
pub struct Inventor {
    pub out: Vec<u8>,
    pub rng: Rng,
}

impl Inventor {
    fn number(&mut self, bytes: usize) -> u8 {
        // A byte is mostly a compact length, where 1 is empty, or a count of tagged fields.
        let number = [0, 1, 1, 2, 2, 3][self.rng.usize(..6)];
        self.out.put_uint(number.into(), bytes);
        number
    }
}

impl Buf for Inventor {
    fn remaining(&self) -> usize {
        self.chunk().len()
    }

    fn chunk(&self) -> &[u8] {
        &[7; 16]
    }

    fn advance(&mut self, count: usize) {
        self.out.put_bytes(7, count);
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        Ok(self.number(1))
    }

    fn try_get_i8(&mut self) -> Result<i8, TryGetError> {
        Ok(self.number(1) as i8)
    }

    fn try_get_i16(&mut self) -> Result<i16, TryGetError> {
        Ok(self.number(2).into())
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        Ok(self.number(4).into())
    }
}

impl ByteBuf for Inventor {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        vec![b'a'; range.len()].into()
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.out.put_bytes(b'a', size);
        self.peek_bytes(0..size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        Ok(self.get_bytes(size))
    }
}
