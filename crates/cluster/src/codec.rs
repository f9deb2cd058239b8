//! prost's codec with a checksum, for the gRPC calls between nodes.
//!
//! A message starts with its checksum, twice, as a field that no message declares. An earlier release skips that field
//! and sends none. With two copies, no changed byte makes a message pass for one of those.

use std::marker::PhantomData;

use bytes::{Buf, BufMut};
use millrace_record::checksum;
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

/// The key of the highest field number, with a value of four bytes.
const KEY: [u8; 5] = [0xfd, 0xff, 0xff, 0xff, 0x0f];
const FIELD_BYTES: usize = KEY.len() + 4;

pub struct CheckedCodec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for CheckedCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for CheckedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T: Message, U> Encoder for CheckedCodec<T, U> {
    type Item = T;
    type Error = Status;

    fn encode(&mut self, message: T, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&with_checksum(&message.encode_to_vec()));
        Ok(())
    }
}

impl<T, U: Message + Default> Decoder for CheckedCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        let message = is_intact(&bytes).then(|| U::decode(bytes).ok()).flatten();
        let damaged = || Status::unavailable("a message arrived damaged");
        message.map(Some).ok_or_else(damaged)
    }
}

fn with_checksum(message: &[u8]) -> Vec<u8> {
    let checksum = checksum([message]).to_le_bytes();
    [&KEY[..], &checksum, &KEY, &checksum, message].concat()
}

fn is_intact(bytes: &[u8]) -> bool {
    let has_key_at = |at: usize| bytes.get(at..).is_some_and(|it| it.starts_with(&KEY));
    let is_from_earlier_release = !has_key_at(0) && !has_key_at(FIELD_BYTES);
    is_from_earlier_release
        || (bytes.get(2 * FIELD_BYTES..)).is_some_and(|it| with_checksum(it) == bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Introduction;

    #[test]
    fn either_release_reads_the_other_and_every_changed_byte_is_noticed() {
        let message = Introduction {
            node: 2,
            incarnation: "a folder".into(),
            ..Introduction::default()
        };
        let plain = message.encode_to_vec();
        let checked = with_checksum(&plain);
        assert!(is_intact(&plain) && is_intact(&checked));
        assert_eq!(Introduction::decode(&checked[..]), Ok(message));
        for (at, mask) in (0..checked.len()).flat_map(|at| (1..=255).map(move |mask| (at, mask))) {
            let mut changed = checked.clone();
            changed[at] ^= mask;
            assert!(!is_intact(&changed), "byte {at}");
        }
    }
}
