//! What can still be had of a frame that fails a checksum.

use bytes::Bytes;

use super::{Files, Frame, JournalFile, Kind, Location, frame_at};
use crate::StoreError;

/// What is left of a frame that does not read as intact.
pub enum Leftover {
    /// The whole frame. Only one byte of its header was wrong.
    Whole(Frame),
    /// The bytes that could be read, for whoever wants to look at them.
    Damaged(Bytes),
}

impl Leftover {
    pub(crate) fn read(files: &Files, location: Location) -> Result<Self, StoreError> {
        let file = JournalFile::open(files, location.file());
        let bytes = match file.and_then(|it| it.read(location.position, location.length as usize)) {
            Err(error) if error.is_damage() => Bytes::new(),
            read => read?.unwrap_or_default(),
        };
        Ok(match frame_at(files.salt, location.position, &bytes) {
            Some(frame) if !frame.has_damaged_batch() => Self::Whole(frame),
            // A stand-in for a lost batch has the damaged bytes as its head.
            Some(frame) if frame.kind == Kind::Copy && !frame.head.is_empty() => {
                Self::Damaged(frame.head)
            }
            Some(frame) => Self::Damaged(frame.payload),
            None => Self::Damaged(bytes),
        })
    }
}
