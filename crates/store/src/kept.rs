//! Gives space back: finds the files that are mostly dead, and copies their live frames into files of their own.
//!
//! Those are apart from fresh writes, so that long-lived data is not copied again whenever its neighbours die.

use bytes::Buf;

use crate::error::At;
use crate::journal::Position;
use crate::room::is_lack_of_space;
use crate::store::Shared;
use crate::{
    File, Frame, Location, Pin, ReplicaId, SECTOR_BYTES, Space, SparseFile, Store, StoreError,
};

/// The file that frames are being copied into.
pub struct Keeper {
    pub next_file: u32,
    pub open: Option<(Box<dyn File>, Position)>,
}

impl Store {
    /// Take one before looking up a location, or appending a frame that a key is to hold, and keep it until done.
    pub fn pin(&self) -> Pin {
        self.shared.state.lock().usage.pin()
    }

    /// The files that are worth emptying.
    pub fn sparse_files(&self) -> Vec<SparseFile> {
        self.shared.state.lock().usage.sparse().collect()
    }

    /// Each replica whose Raft log has entries in a file, with the index of the last.
    pub fn entries_in(&self, file: u32) -> Vec<(ReplicaId, u64)> {
        let state = self.shared.state.lock();
        let logs = state.logs.iter();
        logs.filter_map(|(&replica, log)| Some((replica, log.last_in(file)?)))
            .collect()
    }

    /// Every [mark](crate::Changes::mark) that has been made in a file, in order.
    pub async fn marks(&self, file: u32) -> Result<Vec<(ReplicaId, u64)>, StoreError> {
        let (mut marks, mut from) = (Vec::new(), file.to_be_bytes().to_vec());
        loop {
            let page = self
                .scan(ReplicaId::NODE, Space::Offsets, &from, 1024)
                .await?;
            let Some((last, _)) = page.last() else {
                return Ok(marks);
            };
            from = [&last[..], &[0]].concat();
            for (mut key, _) in page {
                match (key.try_get_u32(), key.try_get_u64(), key.try_get_u64()) {
                    (Ok(number), Ok(replica), Ok(mark)) if number == file => {
                        marks.push((ReplicaId(replica), mark))
                    }
                    _ => return Ok(marks),
                }
            }
        }
    }

    /// Whether the disk has room to copy `bytes` forward.
    pub fn can_copy(&self, bytes: u64) -> Result<bool, StoreError> {
        self.shared.journal.files.room.can_copy(bytes)
    }

    /// Writes and syncs copies of `frames`. Keep a [pin](Self::pin) until keys hold them.
    pub async fn copy_forward(&self, frames: Vec<Frame>) -> Result<Vec<Location>, StoreError> {
        let shared = self.shared.clone();
        let copying = tokio::task::spawn_blocking(move || shared.copy_forward(&frames));
        copying.await.unwrap_or(Err(StoreError::Stopped))
    }
}

impl Shared {
    /// Finishes the file that is being copied into, if it is damaged, overdue, or a full disk's and mostly dead.
    pub fn close_kept_file(&self, is_full: bool) {
        if let Some(mut keeper) = self.keeper.try_lock() {
            let usage = &mut self.state.lock().usage;
            if usage
                .open_kept_file
                .is_some_and(|file| usage.must_go(file) || is_full && usage.is_sparse(file))
            {
                (keeper.open, usage.open_kept_file) = (None, None);
            }
        }
    }

    fn copy_forward(&self, frames: &[Frame]) -> Result<Vec<Location>, StoreError> {
        let (files, mut keeper) = (&self.journal.files, self.keeper.lock());
        let size = frames.iter().map(Frame::size).sum::<usize>() + SECTOR_BYTES;
        if !files.room.can_copy(size as u64)? {
            return Err(StoreError::Full);
        }
        // Taken, so that a file is never written again after a failure.
        let open = keeper.open.take();
        let (file, start) = match open
            .filter(|(_, end)| (end.offset as usize) < self.settings.journal_file_bytes)
        {
            Some(open) => open,
            None => {
                let start = Position::start_of(keeper.next_file);
                let path = start.path(&files.dir);
                keeper.next_file += 1;
                self.state.lock().usage.open_kept_file = Some(start.file);
                files.fs.create_dir(&files.dir).at(&files.dir)?;
                let file = files.fs.create(&path).at(&path)?;
                files.fs.sync_dir(&files.dir).at(&files.dir)?;
                // So that it is reclaimed even if the first write fails.
                self.state.lock().usage.reach(&[start]);
                (file, start)
            }
        };
        let mut bytes = Vec::with_capacity(size);
        let locations = frames.iter().map(|frame| {
            let (position, length) = (start.plus(bytes.len()), frame.size() as u32);
            files.salt.put_frame(position, frame, &mut bytes);
            Location { position, length }
        });
        let (locations, end) = (Vec::from_iter(locations), start.after_write(bytes.len()));
        bytes.resize(bytes.len().next_multiple_of(SECTOR_BYTES), 0);
        // Before the write, which may leave some of them on the disk even if it fails.
        for (frame, &location) in frames.iter().zip(&locations) {
            self.state.lock().usage.record(frame, location);
        }
        let written = file
            .write_at(start.offset.into(), &bytes)
            .and_then(|()| file.sync());
        if written.as_ref().is_err_and(is_lack_of_space) {
            return Err(StoreError::Full);
        }
        written.at(&start.path(&files.dir))?;
        self.state.lock().usage.reach(&[end]);
        keeper.open = Some((file, end));
        Ok(locations)
    }
}
