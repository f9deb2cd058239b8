//! Copies the live frames of mostly dead files into files of their own.
//!
//! The copies lie apart from fresh writes, so that long-lived data is not copied again whenever its neighbours die.

use parking_lot::Mutex;

use crate::error::At;
use crate::free_space::is_lack_of_space;
use crate::journal::{Files, Position};
use crate::state::State;
use crate::usage::Usage;
use crate::{File, Frame, Location, SECTOR_BYTES, StoreError};

/// The file that frames are being copied into.
pub struct KeptFile {
    pub max_bytes: usize,
    pub next_file: u32,
    pub open: Option<(Box<dyn File>, Position)>,
}

impl KeptFile {
    /// Finishes the file that is being copied into, if it is damaged, overdue, or a full disk's and mostly dead.
    pub fn close_if_due(&mut self, usage: &mut Usage, is_full: bool) {
        let is_due = |file| usage.must_go(file) || is_full && usage.is_sparse(file);
        if usage.open_kept_file.is_some_and(is_due) {
            (self.open, usage.open_kept_file) = (None, None);
        }
    }

    /// Writes and syncs copies of `frames`.
    pub fn copy(
        &mut self,
        frames: &[Frame],
        files: &Files,
        state: &Mutex<State>,
    ) -> Result<Vec<Location>, StoreError> {
        let size = frames.iter().map(Frame::size).sum::<usize>() + SECTOR_BYTES;
        if !files.free_space.can_copy(size as u64)? {
            return Err(StoreError::Full);
        }
        // Taken, so that a file is never written again after a failure.
        let open = self.open.take();
        let (file, start) = match open.filter(|(_, end)| (end.offset as usize) < self.max_bytes) {
            Some(open) => open,
            None => {
                let start = Position::start_of(self.next_file);
                let path = start.path(&files.dir);
                self.next_file += 1;
                state.lock().usage.open_kept_file = Some(start.file);
                files.fs.create_dir(&files.dir).at(&files.dir)?;
                let file = files.fs.create(&path).at(&path)?;
                files.fs.sync_dir(&files.dir).at(&files.dir)?;
                // So that it is reclaimed even if the first write fails.
                state.lock().usage.reach(&[start]);
                (file, start)
            }
        };
        let mut bytes = Vec::with_capacity(size);
        let locations = frames.iter().map(|frame| {
            let position = start.plus(bytes.len());
            let length = frame.size() as u32;
            files.salt.put_frame(position, frame, &mut bytes);
            Location { position, length }
        });
        let locations = Vec::from_iter(locations);
        let end = start.after_write(bytes.len());
        bytes.resize(bytes.len().next_multiple_of(SECTOR_BYTES), 0);
        // Before the write, which may leave some of the frames on the disk even if it fails.
        for (frame, &location) in frames.iter().zip(&locations) {
            state.lock().usage.record(frame, location);
        }
        let written = file.write_at(start.offset.into(), &bytes);
        let written = written.and_then(|()| file.sync());
        if written.as_ref().is_err_and(is_lack_of_space) {
            return Err(StoreError::Full);
        }
        written.at(&start.path(&files.dir))?;
        state.lock().usage.reach(&[end]);
        self.open = Some((file, end));
        Ok(locations)
    }
}
