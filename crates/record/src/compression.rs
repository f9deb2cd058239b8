//! Kafka's four codecs, with a bound on what they may expand to.

use std::io::{self, Read, Write};
use std::str::FromStr;

use bytes::{Buf, Bytes};

use crate::BatchError;

/// Starts the block framing that Java's snappy library adds. Two version numbers follow.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;

/// How a batch's records are compressed. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Not at all.
    #[default]
    None = 0,
    /// gzip.
    Gzip = 1,
    /// Snappy, raw or in xerial framing.
    Snappy = 2,
    /// The LZ4 frame format.
    Lz4 = 3,
    /// Zstandard.
    Zstd = 4,
}

impl Compression {
    /// Every codec, in the order of their numbers.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    pub(crate) fn compress(self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.extend_from_slice(plain),
            Self::Gzip => {
                let mut encoder =
                    flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Self::Snappy => out.extend(snap::raw::Encoder::new().compress_vec(plain)?),
            Self::Lz4 => {
                let blocks = lz4_flex::frame::FrameInfo::new()
                    .block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(blocks, out);
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Self::Zstd => out.extend(zstd::bulk::compress(plain, 0)?),
        }
        Ok(())
    }

    pub(crate) fn decompress(self, packed: Bytes, limit: usize) -> Result<Bytes, BatchError> {
        let plain = match self {
            Self::None => return Ok(packed),
            Self::Gzip => read_up_to(flate2::read::MultiGzDecoder::new(&packed[..]), limit),
            Self::Snappy => unsnap(&packed, limit),
            Self::Lz4 => read_up_to(lz4_flex::frame::FrameDecoder::new(&packed[..]), limit),
            Self::Zstd => zstd::Decoder::with_buffer(&packed[..])
                .and_then(|decoder| read_up_to(decoder, limit)),
        };
        match plain {
            Ok(Some(plain)) => Ok(plain.into()),
            Ok(None) => Err(BatchError::ExpandsTooFar { limit }),
            Err(cause) => Err(BatchError::Compression {
                codec: self.name(),
                cause: cause.to_string(),
            }),
        }
    }
}

impl FromStr for Compression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|codec| codec.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| format!("{text:?} is not a codec; use none, lz4, zstd, gzip or snappy"))
    }
}

/// `None` if there is more than `limit`.
fn read_up_to(decoder: impl Read, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let mut plain = Vec::new();
    decoder
        .take((limit as u64).saturating_add(1))
        .read_to_end(&mut plain)?;
    Ok((plain.len() <= limit).then_some(plain))
}

/// `None` if there is more than `limit`.
fn unsnap(packed: &[u8], limit: usize) -> io::Result<Option<Vec<u8>>> {
    let cut_short = || io::Error::from(io::ErrorKind::UnexpectedEof);
    let framed = packed.starts_with(XERIAL_MAGIC);
    let mut rest = if framed {
        packed.get(XERIAL_HEADER_BYTES..).ok_or_else(cut_short)?
    } else {
        packed
    };
    let mut plain = Vec::new();
    while !rest.is_empty() {
        let length = if framed {
            rest.try_get_u32()? as usize
        } else {
            rest.len()
        };
        let block = rest.split_off(..length).ok_or_else(cut_short)?;
        let start = plain.len();
        let grows_by = snap::raw::decompress_len(block)?;
        if grows_by > limit - start {
            return Ok(None);
        }
        plain.resize(start + grows_by, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[start..])?;
    }
    Ok(Some(plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snappy_is_read_in_xerial_framing_too() {
        let mut framed = [XERIAL_MAGIC, &[0, 0, 0, 1, 0, 0, 0, 1]].concat();
        for part in ["mill", "race"] {
            let block = snap::raw::Encoder::new()
                .compress_vec(part.as_bytes())
                .unwrap();
            framed.extend((block.len() as u32).to_be_bytes());
            framed.extend(block);
        }
        let framed = Bytes::from(framed);
        assert_eq!(
            Compression::Snappy.decompress(framed.clone(), 8).unwrap(),
            "millrace"
        );
        assert_eq!(
            Compression::Snappy.decompress(framed, 7),
            Err(BatchError::ExpandsTooFar { limit: 7 })
        );
    }
}
