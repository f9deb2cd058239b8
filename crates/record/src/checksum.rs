//! The checksum of everything that is stored or sent.

use crc_fast::{CrcAlgorithm, Digest};

/// The CRC32C of `parts`, one after another.
pub fn checksum<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    parts.into_iter().for_each(|part| digest.update(part));
    digest.finalize() as u32
}
