//! The end of the journal in memory: writes that wait, the one at the disk, and the latest ones synced.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::format::{Frame, Location, Position, WRITE_HEADER_BYTES};
use crate::{StoreError, StoreSettings};

/// A write takes no more frames once it is this large.
const MAX_WRITE_BYTES: usize = 4 << 20;

/// Told when everything queued before it is synced, or never will be.
pub type Waiter = Box<dyn FnOnce(Result<(), StoreError>) + Send>;

/// One group commit: the frames that share an fsync.
pub struct GroupCommit {
    pub start: Position,
    pub previous_end: Position,
    pub length: usize,
    pub rolls: bool,
    pub frames: Vec<(Position, Frame)>,
}

impl GroupCommit {
    fn find(&self, position: Position) -> Option<Frame> {
        let found = self.frames.binary_search_by_key(&position, |(at, _)| *at);
        Some(self.frames[found.ok()?].1.clone())
    }
}

/// Where the journal stood when a checkpoint was cut.
pub struct Cut {
    pub end: Position,
    /// The end of each file that has taken frames or been rolled since the last cut.
    pub file_ends: Vec<Position>,
}

pub struct Queue {
    file_bytes: usize,
    waiting: VecDeque<GroupCommit>,
    /// Whether the last waiting write may take more frames.
    gathering: bool,
    pub writing: Option<(Arc<GroupCommit>, Instant)>,
    /// Each with the start of the write that it waits for.
    waiters: VecDeque<(Position, Waiter)>,
    /// The end of the last write, whatever its stage.
    end: Position,
    /// The file that the next write goes to.
    pub file: u32,
    file_ends: Vec<Position>,
    pub backlog_bytes: usize,
    pub checkpoint: u64,
    /// Something is synced that no later write vouches for.
    pub unvouched: bool,
    pub stopped: Option<StoreError>,
    /// The latest writes as they went to disk, oldest first, each with the memory that it has used up.
    cache: VecDeque<(Position, Bytes, usize)>,
    cache_budget: isize,
}

impl Queue {
    pub fn new(settings: &StoreSettings, synced: Position, file: u32, checkpoint: u64) -> Self {
        let mut queue = Self {
            file_bytes: settings.journal_file_bytes,
            waiting: VecDeque::new(),
            gathering: false,
            writing: None,
            waiters: VecDeque::new(),
            end: synced,
            file,
            file_ends: Vec::new(),
            backlog_bytes: 0,
            checkpoint,
            unvouched: false,
            stopped: None,
            cache: VecDeque::new(),
            cache_budget: settings.cache_bytes as isize,
        };
        // Links the new file to the old ones, and gives the first checkpoint a place in it.
        queue.push_empty();
        queue.note_file_end();
        queue
    }

    pub fn push(&mut self, frame: Frame) -> Location {
        let size = frame.size();
        let fits = |write: &GroupCommit| write.length + size <= self.write_bytes();
        if !(self.gathering && self.waiting.back().is_some_and(fits)) {
            self.push_empty();
            self.gathering = true;
        }
        let write = self.waiting.back_mut();
        let write = write.expect("a write has just been opened if none was gathering");
        let position = write.start.plus(write.length);
        write.frames.push((position, frame));
        write.length += size;
        self.end = write.start.after_write(write.length);
        self.backlog_bytes += size;
        self.note_file_end();
        let length = size as u32;
        Location { position, length }
    }

    /// Starts a write, in a new file if this one is full.
    pub fn push_empty(&mut self) {
        if self.end.file == self.file && self.end.offset as usize >= self.file_bytes {
            self.roll();
        }
        self.open_write(false);
    }

    /// The size at which a write takes no more frames.
    pub fn write_bytes(&self) -> usize {
        MAX_WRITE_BYTES.min(self.file_bytes)
    }

    pub fn roll_if(&mut self, test: impl FnOnce(Position) -> bool) {
        if self.end.file == self.file && test(self.end) {
            self.roll();
            self.open_write(false);
            self.note_file_end();
        }
    }

    fn roll(&mut self) {
        self.open_write(true);
        self.note_file_end();
        self.file += 1;
    }

    fn open_write(&mut self, rolls: bool) {
        let start = self.end.max(Position::start_of(self.file));
        let length = WRITE_HEADER_BYTES;
        self.waiting.push_back(GroupCommit {
            start,
            previous_end: self.end,
            length,
            rolls,
            frames: Vec::new(),
        });
        self.end = start.after_write(length);
        self.backlog_bytes += length;
        self.gathering = false;
    }

    fn note_file_end(&mut self) {
        self.file_ends.pop_if(|end| end.file == self.end.file);
        self.file_ends.push(self.end);
    }

    /// Returns the waiter if it has nothing to wait for.
    pub fn wait(&mut self, waiter: Waiter) -> Option<(Waiter, Result<(), StoreError>)> {
        if let Some(reason) = &self.stopped {
            return Some((waiter, Err(reason.clone())));
        }
        let writing = self.writing.as_ref().map(|(write, _)| &**write);
        let Some(last) = self.waiting.back().or(writing) else {
            return Some((waiter, Ok(())));
        };
        self.waiters.push_back((last.start, waiter));
        None
    }

    pub fn cut(&mut self) -> Cut {
        self.gathering = false;
        Cut {
            end: self.end,
            file_ends: std::mem::take(&mut self.file_ends),
        }
    }

    pub fn record_checkpoint(&mut self, sequence: u64) {
        self.checkpoint = sequence;
        self.unvouched = true;
    }

    pub fn start_write(&mut self) -> Option<Arc<GroupCommit>> {
        let write = Arc::new(self.waiting.pop_front()?);
        self.unvouched = !write.frames.is_empty();
        self.writing = Some((write.clone(), Instant::now()));
        Some(write)
    }

    /// Caches a synced write, and returns those who waited for it.
    pub fn finish_write(&mut self, write: &GroupCommit, bytes: Bytes, used: usize) -> Vec<Waiter> {
        self.writing = None;
        self.backlog_bytes -= write.length;
        self.cache_budget -= used as isize;
        self.cache.push_back((write.start, bytes, used));
        while self.cache_budget < 0
            && let Some((.., freed)) = self.cache.pop_front()
        {
            self.cache_budget += freed as isize;
        }
        let waiters = &mut self.waiters;
        let done = waiters.partition_point(|(start, _)| *start <= write.start);
        waiters.drain(..done).map(|(_, waiter)| waiter).collect()
    }

    pub fn stop(&mut self, reason: StoreError) -> Vec<Waiter> {
        self.stopped.get_or_insert(reason);
        self.waiters.drain(..).map(|(_, waiter)| waiter).collect()
    }

    /// Whether `position` is in the cache, or later.
    pub fn has(&self, position: Position) -> bool {
        let oldest = self.cache.front().map(|(start, ..)| *start);
        oldest.is_some_and(|oldest| (oldest..self.end).contains(&position))
    }

    /// The frame at `position`, if it is in memory. A frame that is not in memory has been synced.
    pub fn find(&self, position: Position) -> Option<Frame> {
        let begun = self.waiting.partition_point(|it| it.start <= position);
        if let Some(write) = begun.checked_sub(1) {
            return self.waiting[write].find(position);
        }
        if let Some((write, _)) = &self.writing
            && write.start <= position
        {
            return write.find(position);
        }
        let begun = self.cache.partition_point(|(start, ..)| *start <= position);
        let (start, bytes, _) = &self.cache[begun.checked_sub(1)?];
        let offset = position.offset.checked_sub(start.offset)? as usize;
        (start.file == position.file && offset < bytes.len())
            .then(|| Frame::split(&bytes.slice(offset..)))?
    }
}
