//! Reads the journal from a checkpoint to its end, and tells a torn tail from corruption.
//!
//! Each write names the end of the one before, so the writes form a chain. Where the chain breaks:
//!
//! | What is found                                              | Meaning                                         | Action |
//! | ---------------------------------------------------------- | ----------------------------------------------- | ------ |
//! | A later file whose first write names the break             | The file was full, or an earlier run ended here | Go on  |
//! | Only bodies are bad, and a write names a position past them | Entries are damaged, but it is known which      | Go on  |
//! | One bit of a body is wrong, and nothing else               | An entry is damaged: no power cut does that     | Go on  |
//! | The checkpoint was the last of a clean stop                | Nothing that matters followed it                | Ignore |
//! | Any write that names a position past the break             | Synced bytes are damaged or missing             | Refuse |
//! | One byte of a header is wrong, and nothing else            | Synced bytes are damaged                        | Refuse |
//! | No next file, though the last write rolls the journal      | A file is missing                               | Refuse |
//! | The file has no spare sector after the break               | It has been cut short                           | Refuse |
//! | Anything else                                              | A torn write, never acknowledged                | Ignore |

use super::flips::Rotted;
use super::{Files, Frame, JournalFile, Location, Position};
use crate::disk::Tail;
use crate::error::At;
use crate::{SECTOR_BYTES, StoreError};

/// What replay found.
pub struct Replayed {
    /// The end of the last write that counts.
    pub end: Position,
    /// The end of each file that had such writes.
    pub file_ends: Vec<Position>,
    /// The highest checkpoint that any write says was synced.
    pub checkpoint: u64,
    /// The files in which bodies are damaged.
    pub damaged: Vec<u32>,
}

/// The most that some writes say was synced before them.
#[derive(Default)]
struct Vouched {
    synced: Position,
    checkpoint: u64,
}

/// Shows `visit` every frame from `from` on, and syncs them: a killed process may have left them only in memory.
pub fn replay(
    files: &Files,
    from: Position,
    tail: Tail,
    mut visit: impl FnMut(&Frame, Location) -> Result<(), StoreError>,
) -> Result<Replayed, StoreError> {
    let mut found = Replayed {
        end: from,
        file_ends: Vec::new(),
        checkpoint: 0,
        damaged: Vec::new(),
    };
    let numbers = files.numbers()?;
    let mut is_rolled = false;
    let mut synced = from;
    for &number in numbers.iter().filter(|&&number| number >= from.file) {
        let file = JournalFile::open(files, number)?;
        let mut next = from.max(Position::start_of(number));
        while let Some(header) = file.header(next)?.filter(|it| it.synced == found.end)
            && let Some(write) = file.write(next, header)?
        {
            if !write.is_whole {
                // A position in a later file says nothing of this one, whose tail a start may have passed over as torn.
                if synced <= next {
                    synced = vouched_from(files, next, |it| it.file == number)?.synced;
                }
                if synced <= next && Rotted::at(&file, next)?.is_none() {
                    break;
                }
                found.damaged.push(number);
            }
            for (frame, location) in &write.frames {
                visit(frame, *location)?;
            }
            next = next.after_write(header.length);
            (found.end, is_rolled) = (next, header.rolls);
            found.checkpoint = found.checkpoint.max(header.checkpoint);
        }
        if tail != Tail::Closed
            && Rotted::at(&file, next)?
                .is_some_and(|it| it.has_frames() && it.header.synced == found.end)
        {
            let at = next.offset;
            let what = format!("a header after byte {at} is wrong, though it was synced");
            return Err(file.damaged(what));
        }
        if found.end.file == number {
            found.file_ends.push(found.end);
            file.file.sync().at(&file.path)?;
        }
    }
    let Vouched { synced, checkpoint } = vouched_from(files, found.end, |_| true)?;
    found.checkpoint = found.checkpoint.max(checkpoint);
    if tail == Tail::Closed {
        return Ok(found);
    }
    if synced > found.end {
        let end = found.end;
        let what =
            format!("what follows {end} cannot be read, though it was synced up to {synced}");
        return Err(StoreError::damaged(&files.dir, what));
    }
    match is_rolled {
        true => check_length(files, Position::start_of(found.end.file + 1), tail)?,
        // A new folder has no file yet.
        false if found.end.file == 0 => {}
        false => check_length(files, found.end, tail)?,
    }
    Ok(found)
}

/// Fails unless the file is as long as it was when a write could begin at `next`.
fn check_length(files: &Files, next: Position, tail: Tail) -> Result<(), StoreError> {
    let file = JournalFile::open(files, next.file)?;
    let begun = file.header(next)?.map_or(0, |header| header.length);
    let spare = match tail {
        Tail::Spared => begun + SECTOR_BYTES,
        Tail::Unknown | Tail::Closed => 0,
    };
    if file.size()? < next.after_write(spare).offset.into() {
        return Err(file.damaged("it is cut short, and may have lost writes that were synced"));
    }
    Ok(())
}

/// Looks at every sector from `from` on, whether or not the chain reaches it, and takes the positions that `counts`.
fn vouched_from(
    files: &Files,
    from: Position,
    counts: impl Fn(Position) -> bool,
) -> Result<Vouched, StoreError> {
    let mut most = Vouched::default();
    for number in files.numbers()?.into_iter().filter(|&it| it >= from.file) {
        let file = JournalFile::open(files, number)?;
        let size = file.size()?.min(u32::MAX.into()) as u32;
        for offset in (from.max(Position::start_of(number)).offset..size).step_by(SECTOR_BYTES) {
            if let Some(header) = file.header(Position::start_of(number).plus(offset as usize))? {
                if counts(header.synced) {
                    most.synced = most.synced.max(header.synced);
                }
                most.checkpoint = most.checkpoint.max(header.checkpoint);
            }
        }
    }
    Ok(most)
}
