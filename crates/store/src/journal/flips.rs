//! Finds the one flipped bit in a write that fails its checksums, which shows that the write has rotted and was not torn.
//!
//! A power cut blanks or garbles whole blocks, and a checksum's error then seldom points at one bit. So a write that is
//! right but for one bit had reached the disk, and may have been acknowledged. If it were dropped as torn:
//!
//! 1. Nodes 1 and 2 sync a record while node 3 is behind, and it is acknowledged. Node 2 crashes at once.
//! 2. A bit flips in node 2's last write, and node 2 starts without the record.
//! 3. Node 2 votes for node 3, which leads without the record and has node 1 drop it.
//!
//! A torn body's error points at one of its bits by chance, at most once in 512 times for a body of 1 MiB. Its entry
//! then counts as damaged, which is the safe side. That chance is also why no body is ever corrected.

use bytes::Bytes;

use super::file::is_blank;
use super::format::{FRAME_HEADER_BYTES, WRITE_HEADER_BYTES, WriteHeader};
use super::{Files, JournalFile, Position};
use crate::error::At;
use crate::{SECTOR_BYTES, StoreError, checksum};

/// The least that a disk writes or loses at once.
const BLOCK_BYTES: usize = 512;
/// CRC32C's, with the highest power in the lowest bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const COPY_BYTES: u64 = 8 << 20;

/// The only wrong byte of a write.
#[derive(Clone, Copy)]
struct Flip {
    /// Counted from the write's start.
    at: usize,
    bits: u8,
}

/// A write that is right but for one byte of a header, or one bit of a body.
pub struct Rotted {
    pub header: WriteHeader,
    pub is_in_header: bool,
    flip: Flip,
}

impl Rotted {
    /// Whether the write holds anything that could have been acknowledged.
    pub fn has_frames(&self) -> bool {
        self.header.length > WRITE_HEADER_BYTES
    }

    /// The write at `start`, if it has rotted.
    pub fn at(file: &JournalFile, start: Position) -> Result<Option<Self>, StoreError> {
        let first = file.read(start, WRITE_HEADER_BYTES)?;
        let Some(first) = first.filter(|it| !is_blank(it)) else {
            return Ok(None);
        };
        let parse = |bytes: &Bytes| file.salt.write_header(start, bytes);
        let Some((header, flip)) = parse_header(&first, WRITE_HEADER_BYTES, parse) else {
            return Ok(None);
        };
        let bytes = file.read(start, header.length.next_multiple_of(SECTOR_BYTES))?;
        Ok(bytes.and_then(|bytes| Self::among_frames(file, start, &bytes, header, flip)))
    }

    fn among_frames(
        file: &JournalFile,
        start: Position,
        bytes: &Bytes,
        header: WriteHeader,
        flip: Option<Flip>,
    ) -> Option<Self> {
        let mut flips = Vec::from_iter(flip.map(|flip| (flip, true)));
        let mut offset = WRITE_HEADER_BYTES;
        while offset < header.length && flips.len() <= 1 {
            let rest = bytes.slice(offset..header.length);
            let parse = |header: &Bytes| {
                let size = file.salt.frame_size(start.plus(offset), header)?;
                Some((size, u32::from_le_bytes(header[4..8].try_into().ok()?)))
            };
            let ((size, expected), flip) = parse_header(&rest, FRAME_HEADER_BYTES, parse)?;
            flips.extend(flip.map(|flip| (flip.after(offset), true)));
            let body = rest.get(FRAME_HEADER_BYTES..size)?;
            let error = checksum(&[body]) ^ expected;
            if error != 0 {
                let flip = flipped_bit(error, body.len())?;
                flips.push((flip.after(offset + FRAME_HEADER_BYTES), false));
            }
            offset += size;
        }
        let [(flip, is_in_header)] = flips[..] else {
            return None;
        };
        // A lost block looks like a flip if it had hardly anything in it. It is then blank, or has spoilt the padding.
        let block = bytes.chunks(BLOCK_BYTES).nth(flip.at / BLOCK_BYTES)?;
        let is_torn = is_blank(block) || !is_blank(&bytes[header.length..]);
        (!is_torn).then_some(Self {
            header,
            is_in_header,
            flip,
        })
    }
}

impl Flip {
    fn after(mut self, bytes: usize) -> Self {
        self.at += bytes;
        self
    }
}

/// The bit of a body of `length` bytes whose flip changes its checksum by `error`.
fn flipped_bit(error: u32, length: usize) -> Option<Flip> {
    // Runs the checksum backwards, a byte at a time, until what is left of the error is one bit of that byte.
    let step_back = |it: u32, _| match it >> 31 {
        1 => ((it ^ POLYNOMIAL) << 1) | 1,
        _ => it << 1,
    };
    let mut error = error;
    (0..length).rev().find_map(|at| {
        error = (0..8).fold(error, step_back);
        let bits = u8::try_from(error).ok().filter(|it| it.is_power_of_two())?;
        Some(Flip { at, bits })
    })
}

/// What `parse` makes of the first `length` bytes, and the one byte that had to be changed for that, if any.
fn parse_header<T>(
    bytes: &[u8],
    length: usize,
    parse: impl Fn(&Bytes) -> Option<T>,
) -> Option<(T, Option<Flip>)> {
    let header = bytes.get(..length)?;
    let flips = (0..length).flat_map(|at| (1..=u8::MAX).map(move |bits| Some(Flip { at, bits })));
    [None].into_iter().chain(flips).find_map(|flip| {
        let mut changed = header.to_vec();
        flip.inspect(|it| changed[it.at] ^= it.bits);
        Some((parse(&changed.into())?, flip))
    })
}

/// What `parse` makes of the first `length` bytes, once one of them has been changed so that it accepts them.
pub fn repair<T>(bytes: &[u8], length: usize, parse: impl Fn(&Bytes) -> Option<T>) -> Option<T> {
    parse_header(bytes, length, parse).map(|(parsed, _)| parsed)
}

/// Corrects each header from `from` on that has one wrong byte, which would otherwise have the whole folder refused.
pub fn correct_headers(files: &Files, from: Position) -> Result<(), StoreError> {
    for number in files.numbers()?.into_iter().filter(|&it| it >= from.file) {
        let mut file = JournalFile::open(files, number)?;
        let mut next = from.max(Position::start_of(number));
        loop {
            let header = match file.header(next)? {
                Some(header) if file.write(next, header)?.is_some() => header,
                _ => match Rotted::at(&file, next)?.filter(|it| it.is_in_header) {
                    Some(Rotted { header, flip, .. }) => {
                        replace_with_copy(files, &file, flip.after(next.offset as usize))?;
                        file = JournalFile::open(files, number)?;
                        header
                    }
                    None => break,
                },
            };
            next = next.after_write(header.length);
        }
    }
    Ok(())
}

/// A write in place could tear synced bytes, so a corrected copy takes the file's name.
fn replace_with_copy(files: &Files, file: &JournalFile, flip: Flip) -> Result<(), StoreError> {
    let path = files.dir.join("corrected.new");
    let size = file.size()?;
    let copy = files.fs.create(&path).at(&path)?;
    for start in (0..size).step_by(COPY_BYTES as usize) {
        let length = COPY_BYTES.min(size - start) as usize;
        let piece = file.file.read_at(start, length).at(&file.path)?;
        let mut piece = piece.ok_or_else(|| file.damaged("it is cut short"))?;
        let at = flip.at.checked_sub(start as usize);
        if let Some(byte) = at.and_then(|at| piece.get_mut(at)) {
            *byte ^= flip.bits;
        }
        copy.write_at(start, &piece).at(&path)?;
    }
    copy.sync().at(&path)?;
    files.fs.rename(&path, &file.path).at(&path)?;
    files.fs.sync_dir(&files.dir).at(&path)?;
    tracing::warn!(
        "byte {} of {} was wrong, and has been corrected; replace the disk if it does this again",
        flip.at,
        file.path.display()
    );
    Ok(())
}
