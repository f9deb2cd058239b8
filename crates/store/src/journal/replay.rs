//! Reads the journal from a checkpoint to its end, and tells a torn tail from corruption.
//!
//! Each write names the end of the one before, so the writes form a chain. Where the chain breaks:
//!
//! | What follows the break                              | Meaning                                        | Action  |
//! | --------------------------------------------------- | ---------------------------------------------- | ------- |
//! | A later file whose first write names the break      | The file was full, or an earlier run ended here | Go on   |
//! | Any write that names a position past the break      | Synced bytes are damaged or missing            | Refuse  |
//! | No next file, though the last write is a seal       | A file is missing                              | Refuse  |
//! | Anything else                                       | A torn write, never acknowledged               | Ignore  |

use bytes::Bytes;

use super::format::{WRITE_HEADER_BYTES, WriteHeader};
use super::{Files, Frame, Location, Position};
use crate::error::At;
use crate::{File, SECTOR_BYTES, StoreError};

/// What replay found.
pub struct Replayed {
    /// The end of the last whole write.
    pub end: Position,
    /// The end of each file that had whole writes.
    pub file_ends: Vec<Position>,
    /// The highest checkpoint that any write says was synced.
    pub checkpoint: u64,
}

/// Shows `visit` every frame from `from` on, and syncs them: a killed process may have left them only in memory.
pub fn replay(
    files: &Files,
    from: Position,
    mut visit: impl FnMut(&Frame, Location) -> Result<(), StoreError>,
) -> Result<Replayed, StoreError> {
    let mut found = Replayed {
        end: from,
        file_ends: Vec::new(),
        checkpoint: 0,
    };
    let mut sealed = false;
    let numbers = files.numbers()?;
    let numbers = &numbers[numbers.partition_point(|&number| number < from.file)..];
    for &number in numbers {
        let file = OpenFile::new(files, number)?;
        let mut next = from.max(Position::start_of(number));
        while let Some(header) = file
            .header(next)?
            .filter(|header| header.synced == found.end)
            && let Some(frames) = file.frames(next, header)?
        {
            frames
                .iter()
                .try_for_each(|(frame, location)| visit(frame, *location))?;
            next = next.after_write(header.length);
            (found.end, sealed) = (next, header.seal);
            found.checkpoint = found.checkpoint.max(header.checkpoint);
        }
        if found.end.file == number {
            found.file_ends.push(found.end);
            file.file.sync().at(&found.end.path(&files.dir))?;
        }
    }
    for &number in numbers.iter().filter(|&&number| number >= found.end.file) {
        let file = OpenFile::new(files, number)?;
        let size = file.file.size().at(&files.dir)?.min(u32::MAX.into()) as u32;
        for offset in (found.end.max(Position::start_of(number)).offset..size).step_by(SECTOR_BYTES)
        {
            let Some(header) = file.header(Position {
                file: number,
                offset,
            })?
            else {
                continue;
            };
            if header.synced > found.end {
                let what = format!(
                    "what follows {} cannot be read, though it was synced up to {}",
                    found.end, header.synced
                );
                return Err(StoreError::damaged(&files.dir, what));
            }
            found.checkpoint = found.checkpoint.max(header.checkpoint);
        }
    }
    if sealed && !numbers.contains(&(found.end.file + 1)) {
        return Err(StoreError::damaged(
            &Position::start_of(found.end.file + 1).path(&files.dir),
            "it is missing",
        ));
    }
    Ok(found)
}

struct OpenFile<'a> {
    files: &'a Files,
    file: Box<dyn File>,
}

impl<'a> OpenFile<'a> {
    fn new(files: &'a Files, number: u32) -> Result<Self, StoreError> {
        let path = Position::start_of(number).path(&files.dir);
        let file = files
            .fs
            .open(&path)
            .at(&path)?
            .ok_or_else(|| StoreError::damaged(&path, "it is missing"))?;
        Ok(Self { files, file })
    }

    fn read(&self, position: Position, length: usize) -> Result<Option<Vec<u8>>, StoreError> {
        self.file
            .read_at(position.offset.into(), length)
            .at(&position.path(&self.files.dir))
    }

    fn header(&self, start: Position) -> Result<Option<WriteHeader>, StoreError> {
        Ok(self
            .read(start, WRITE_HEADER_BYTES)?
            .and_then(|bytes| self.files.salt.write_header(start, &bytes)))
    }

    /// A write's frames, or `None` unless all of it is there and intact.
    fn frames(
        &self,
        start: Position,
        header: WriteHeader,
    ) -> Result<Option<Vec<(Frame, Location)>>, StoreError> {
        let Some(bytes) = self.read(start, header.length.next_multiple_of(SECTOR_BYTES))? else {
            return Ok(None);
        };
        let bytes = Bytes::from(bytes);
        let (mut frames, mut offset) = (Vec::new(), WRITE_HEADER_BYTES);
        while offset < header.length {
            let position = start.plus(offset);
            let Some(frame) = self
                .files
                .salt
                .frame(position, &bytes.slice(offset..header.length))
            else {
                return Ok(None);
            };
            let length = frame.size();
            frames.push((
                frame,
                Location {
                    position,
                    length: length as u32,
                },
            ));
            offset += length;
        }
        Ok(Some(frames))
    }
}
