//! Finds every frame that is left in a journal which `replay` has refused.
//!
//! Each header's checksum covers its folder and its position, so a frame can be recognised wherever it lies. A header
//! with one wrong byte is put right by trying every value of each byte.

use bytes::Bytes;

use super::flips::repair;
use super::format::{FRAME_HEADER_BYTES, WRITE_HEADER_BYTES};
use super::{Files, Frame, JournalFile, Location, Position, Salt};
use crate::disk::Tail;
use crate::{SECTOR_BYTES, StoreError};

/// A bad sector costs this much of its file.
const PIECE_BYTES: usize = 64 << 10;

/// What was found, apart from the frames.
pub struct Scavenged {
    /// The end of the last write.
    pub end: Position,
    /// Every write from the start on has been found with all its frames, and no later write can be missing.
    pub is_whole: bool,
    /// The highest checkpoint that any write says was synced.
    pub checkpoint: u64,
    /// The last write says that another file follows.
    is_rolled: bool,
}

/// Shows `visit` each frame from `from` on whose header can be read, whether or not its body is intact.
pub fn scavenge(
    files: &Files,
    from: Position,
    tail: Tail,
    mut visit: impl FnMut(&Frame, Location),
) -> Result<Scavenged, StoreError> {
    let mut found = Scavenged {
        end: from,
        is_whole: true,
        checkpoint: 0,
        is_rolled: false,
    };
    let mut has_spare_length = false;
    for number in files.numbers()?.into_iter().filter(|&it| it >= from.file) {
        let file = JournalFile::open(files, number)?;
        let start = from.max(Position::start_of(number));
        found.search(files.salt, start, read_rest(&file, start)?, &mut visit);
        if found.end.file == number {
            has_spare_length = file.size()? > found.end.offset.into();
        }
    }
    found.is_whole &= tail == Tail::Closed || has_spare_length && !found.is_rolled;
    Ok(found)
}

impl Scavenged {
    /// Goes through the `rest` of one file, which begins at `next`.
    fn search(
        &mut self,
        salt: Salt,
        mut next: Position,
        mut rest: Bytes,
        visit: &mut impl FnMut(&Frame, Location),
    ) {
        // A repair is tried only where a header must begin, because it takes thousands of checksums.
        let mut write_end = next;
        let mut is_in_step = true;
        while !rest.is_empty() {
            let to_sector_end = SECTOR_BYTES - next.offset as usize % SECTOR_BYTES;
            let is_blank = rest.iter().take(to_sector_end).all(|&byte| byte == 0);
            let is_in_write = next < write_end;
            let write_header = |bytes: &Bytes| salt.write_header(next, bytes);
            let repair_write = || repair(&rest, WRITE_HEADER_BYTES, write_header);
            let repair_frame = || frame_at(salt, next, &rest).map(|frame| (frame, true));
            let length = if to_sector_end == SECTOR_BYTES
                && !is_in_write
                && !is_blank
                && let Some(header) =
                    write_header(&rest).or_else(|| is_in_step.then(repair_write)?)
            {
                self.is_whole &= header.synced == self.end;
                self.checkpoint = self.checkpoint.max(header.checkpoint);
                (self.end, self.is_rolled) = (next.after_write(header.length), header.rolls);
                write_end = next.plus(header.length);
                Some(WRITE_HEADER_BYTES)
            } else if let Some((frame, is_intact)) = salt
                .inspect(next, &rest)
                .or_else(|| (is_in_step && is_in_write).then(repair_frame)?)
            {
                self.is_whole &= is_intact && is_in_write;
                let position = next;
                let length = frame.size() as u32;
                visit(&frame, Location { position, length });
                Some(frame.size())
            } else {
                self.is_whole &= is_blank && !is_in_write;
                is_blank.then_some(to_sector_end.min(rest.len()))
            };
            is_in_step = length.is_some();
            let length = length.unwrap_or(1);
            (next, rest) = (next.plus(length), rest.slice(length..));
        }
        self.is_whole &= next >= write_end;
    }
}

/// The frame at the front of `bytes`, if it is intact but for one byte of its header.
pub fn frame_at(salt: Salt, position: Position, bytes: &Bytes) -> Option<Frame> {
    salt.frame(position, bytes).or_else(|| {
        let sized = |header: &Bytes| Some((header.clone(), salt.frame_size(position, header)?));
        let (header, size) = repair(bytes, FRAME_HEADER_BYTES, sized)?;
        let body = bytes.get(FRAME_HEADER_BYTES..size)?;
        salt.frame(position, &[&header[..], body].concat().into())
    })
}

/// A file from `start` on, with zeros for what the disk cannot read.
fn read_rest(file: &JournalFile, start: Position) -> Result<Bytes, StoreError> {
    let size = file.size()?.min(u32::MAX.into());
    let mut rest = vec![0; size.saturating_sub(start.offset.into()) as usize];
    for (number, piece) in rest.chunks_mut(PIECE_BYTES).enumerate() {
        match file.read(start.plus(number * PIECE_BYTES), piece.len()) {
            Ok(Some(bytes)) => piece.copy_from_slice(&bytes),
            Err(error) if !error.is_damage() => return Err(error),
            _ => {}
        }
    }
    Ok(rest.into())
}
