//! One of the journal's files, opened for reading. Whatever keeps synced bytes from being read is damage.

use std::path::PathBuf;

use bytes::Bytes;

use super::format::{FRAME_HEADER_BYTES, WRITE_HEADER_BYTES, WriteHeader};
use super::{FIRST_KEPT_FILE, Files, Frame, Location, Position, Salt};
use crate::error::At;
use crate::{File, SECTOR_BYTES, StoreError};

/// Small writes are verified from reads of this size.
const AHEAD_BYTES: u32 = 256 << 10;

pub struct JournalFile {
    pub file: Box<dyn File>,
    pub path: PathBuf,
    pub salt: Salt,
    /// Bytes that were read ahead, and where they start.
    ahead: (u32, Bytes),
}

/// A write whose headers are all intact.
pub struct Found {
    pub frames: Vec<(Frame, Location)>,
    /// Every frame's body is intact too.
    pub is_whole: bool,
    /// The write is whole, and the rest of its last sector is zeros.
    is_spotless: bool,
}

pub fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

impl JournalFile {
    pub fn open(files: &Files, number: u32) -> Result<Self, StoreError> {
        let path = Position::start_of(number).path(&files.dir);
        let salt = files.salt;
        match files.fs.open(&path).at(&path)? {
            Some(file) => Ok(Self {
                file,
                path,
                salt,
                ahead: Default::default(),
            }),
            None => Err(StoreError::damaged(&path, "it is missing")),
        }
    }

    pub fn damaged(&self, what: impl Into<String>) -> StoreError {
        StoreError::damaged(&self.path, what)
    }

    pub fn size(&self) -> Result<u64, StoreError> {
        self.file.size().at(&self.path)
    }

    /// Reads `length` bytes, or returns `None` if the file ends before they do.
    pub fn read(&self, start: Position, length: usize) -> Result<Option<Bytes>, StoreError> {
        if let Some(skip) = start.offset.checked_sub(self.ahead.0).map(|it| it as usize)
            && skip + length <= self.ahead.1.len()
        {
            return Ok(Some(self.ahead.1.slice(skip..skip + length)));
        }
        match self.file.read_at(start.offset.into(), length) {
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) => {
                Err(self.damaged(format!("byte {} cannot be read: {error}", start.offset)))
            }
            read => Ok(read.at(&self.path)?.map(Bytes::from)),
        }
    }

    pub fn header(&self, start: Position) -> Result<Option<WriteHeader>, StoreError> {
        let bytes = self.read(start, WRITE_HEADER_BYTES)?;
        Ok(bytes.and_then(|bytes| self.salt.write_header(start, &bytes)))
    }

    pub fn write(&self, start: Position, header: WriteHeader) -> Result<Option<Found>, StoreError> {
        let Some(bytes) = self.read(start, header.length.next_multiple_of(SECTOR_BYTES))? else {
            return Ok(None);
        };
        let mut frames = Vec::new();
        let mut offset = WRITE_HEADER_BYTES;
        let mut is_whole = true;
        while offset < header.length {
            let position = start.plus(offset);
            let rest = bytes.slice(offset..header.length);
            let Some((frame, has_body)) = self.salt.inspect(position, &rest) else {
                return Ok(None);
            };
            let length = frame.size() as u32;
            offset += frame.size();
            is_whole &= has_body;
            frames.push((frame, Location { position, length }));
        }
        let is_spotless = is_whole && is_blank(&bytes[header.length..]);
        Ok(Some(Found {
            frames,
            is_whole,
            is_spotless,
        }))
    }

    /// Checks every byte from `next` until it has passed `until`, and returns where to go on.
    pub fn verify(&mut self, mut next: Position, until: u32) -> Result<Position, StoreError> {
        let mut reads_ahead = true;
        while next.offset < until {
            if reads_ahead && next.offset as usize >= self.ahead.0 as usize + self.ahead.1.len() {
                let ahead = self.read(next, AHEAD_BYTES.min(until - next.offset) as usize);
                self.ahead = (next.offset, ahead.ok().flatten().unwrap_or_default());
                // A bad sector can take seconds to fail, so only the small reads below come to it again.
                reads_ahead = !self.ahead.1.is_empty();
            }
            let after = match next.file {
                FIRST_KEPT_FILE.. => self.after_frame(next)?,
                _ => self.after_write(next)?,
            };
            let Some(after) = after else {
                let fault = match self.size()? < until.into() {
                    true => "it is cut short after",
                    false => "it fails its checksum at or soon after",
                };
                return Err(self.damaged(format!("{fault} byte {}", next.offset)));
            };
            next = after;
        }
        Ok(next)
    }

    fn after_write(&self, start: Position) -> Result<Option<Position>, StoreError> {
        let Some(header) = self.header(start)? else {
            return Ok(None);
        };
        let Some(found) = self.write(start, header)?.filter(|it| it.is_spotless) else {
            return Ok(None);
        };
        for (frame, location) in &found.frames {
            self.verify_batch(frame, location.position)?;
        }
        Ok(Some(start.after_write(header.length)))
    }

    /// Fails if the frame that lies at `start` holds a damaged batch.
    pub fn verify_batch(&self, frame: &Frame, start: Position) -> Result<(), StoreError> {
        if frame.has_damaged_batch() {
            let at = start.offset;
            return Err(self.damaged(format!("the batch at byte {at} fails its own checksum")));
        }
        Ok(())
    }

    /// Padding may stand in place of a frame.
    fn after_frame(&self, start: Position) -> Result<Option<Position>, StoreError> {
        let header = self.read(start, FRAME_HEADER_BYTES)?.unwrap_or_default();
        let (length, is_padding) = match self.salt.frame_size(start, &header) {
            Some(size) => (size, false),
            None => (start.offset.wrapping_neg() as usize % SECTOR_BYTES, true),
        };
        let Some(bytes) = self.read(start, length)? else {
            return Ok(None);
        };
        if is_padding {
            return Ok((length > 0 && is_blank(&bytes)).then(|| start.plus(length)));
        }
        let Some(frame) = self.salt.frame(start, &bytes) else {
            return Ok(None);
        };
        self.verify_batch(&frame, start)?;
        Ok(Some(start.plus(length)))
    }
}
