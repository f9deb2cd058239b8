//! Reads frames, from memory if they are recent and otherwise from disk.

use std::collections::BTreeMap;

use bytes::Bytes;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::file::JournalFile;
use super::format::{Frame, Kind, Location};
use super::{CONCURRENT_READS, Files, Journal};
use crate::{EntryId, StoreError};

/// Frames this close together are fetched in one read, because copying what lies between them costs less than a call.
const MAX_COPIED_GAP_BYTES: u32 = 2 << 10;
/// Frames this close together are prefetched as one, which copies nothing.
const MAX_PREFETCHED_GAP_BYTES: u32 = 16 << 10;
/// Merging stops at this size.
const MAX_MERGED_BYTES: u32 = 1 << 20;

/// Which checksums a frame that comes from disk must pass. Those in memory were verified on their way in.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Verify {
    Frame,
    #[default]
    FrameAndBatch,
}

#[derive(Default)]
pub struct Read {
    verify: Verify,
    pub frames: Vec<Option<Frame>>,
    /// The first damage in each file.
    pub damage: BTreeMap<u32, StoreError>,
}

impl Journal {
    /// The frames at `locations`, in that order, with `None` for each that is damaged. It also says what the damage is.
    pub async fn read(&self, locations: &[Location], verify: Verify) -> Result<Read, StoreError> {
        let cached: Vec<_> = {
            let queue = self.queue.lock();
            locations.iter().map(|it| queue.find(it.position)).collect()
        };
        let looked_up = locations.iter().zip(&cached);
        let missing = looked_up.filter(|(_, frame)| frame.is_none());
        let missing: Vec<_> = missing.map(|(location, _)| *location).collect();
        let mut from_disk = Read::default();
        if !missing.is_empty() {
            let turns = self.disk_reads.clone();
            let files = self.files.clone();
            let under_way = self.reads_under_way.clone();
            // In a task of its own, or a caller that is no longer polled would keep its turn.
            let read = AbortOnDropHandle::new(tokio::spawn(async move {
                let turn = turns.acquire_owned().await;
                let read = move || under_way.time(|| files.read(&missing, verify));
                spawn_blocking(move || (read(), turn).0).await
            }));
            let read = read.await.flatten().map_err(|_| StoreError::Stopped)?;
            from_disk = read?;
        }
        let mut found = from_disk.frames.into_iter();
        let frames = cached.into_iter().map(|it| it.or_else(|| found.next()?));
        from_disk.frames = frames.collect();
        Ok(from_disk)
    }

    /// Which Raft entry lies at `location`, if the frame's header is intact, whatever has become of its body.
    pub async fn entry_at(&self, location: Location) -> Option<EntryId> {
        let files = self.files.clone();
        let _turn = self.disk_reads.acquire().await;
        let read = spawn_blocking(move || {
            let file = JournalFile::open(&files, location.file()).ok()?;
            let bytes = file.read(location.position, location.length as usize);
            let (frame, _) = file.salt.inspect(location.position, &bytes.ok()??)?;
            (frame.kind == Kind::Entry).then(|| frame.id())
        });
        read.await.ok()?
    }

    /// Has the disk prefetch all of `locations` at once, unless the disk is busy with reads.
    pub fn anticipate(&self, mut locations: Vec<Location>) {
        {
            let queue = self.queue.lock();
            locations.retain(|location| !queue.has(location.position));
        }
        if locations.len() > 1
            && self.disk_reads.available_permits() > CONCURRENT_READS / 2
            && let Ok(turn) = self.disk_reads.clone().try_acquire_owned()
        {
            let files = self.files.clone();
            spawn_blocking(move || {
                files.anticipate(&locations);
                drop(turn);
            });
        }
    }
}

impl Files {
    fn read(&self, locations: &[Location], verify: Verify) -> Result<Read, StoreError> {
        let mut read = Read {
            verify,
            ..Read::default()
        };
        for rest in locations.chunk_by(|a, b| a.position.file == b.position.file) {
            let file = match JournalFile::open(self, rest[0].file()) {
                Ok(file) => file,
                Err(error) => {
                    read.lose(rest, error)?;
                    continue;
                }
            };
            neighbours(rest, MAX_COPIED_GAP_BYTES)
                .try_for_each(|merged| read.take(&file, merged))?;
        }
        Ok(read)
    }

    fn anticipate(&self, locations: &[Location]) {
        for own in locations.chunk_by(|a, b| a.file() == b.file()) {
            // The read will find out what is wrong.
            let Ok(JournalFile { file, .. }) = JournalFile::open(self, own[0].file()) else {
                continue;
            };
            for merged in neighbours(own, MAX_PREFETCHED_GAP_BYTES) {
                let start = merged[0].position.offset;
                let end = end(&merged[merged.len() - 1]);
                file.anticipate(start.into(), (end - start).into());
            }
        }
    }
}

/// Splits frames of one file into those that are read together.
fn neighbours(mut rest: &[Location], max_gap_bytes: u32) -> impl Iterator<Item = &[Location]> {
    std::iter::from_fn(move || {
        let first = rest.first()?;
        let near = rest.windows(2).take_while(|pair| {
            let gap = pair[1].position.offset.checked_sub(end(&pair[0]));
            gap.is_some_and(|gap| gap <= max_gap_bytes)
                && end(&pair[1]) - first.position.offset <= MAX_MERGED_BYTES
        });
        rest.split_off(..near.count() + 1)
    })
}

impl Read {
    /// Adds frames that lie near each other, with one read if that succeeds.
    fn take(&mut self, file: &JournalFile, merged: &[Location]) -> Result<(), StoreError> {
        let start = merged[0].position;
        let length = (end(&merged[merged.len() - 1]) - start.offset) as usize;
        let bytes = file.read(start, length);
        let bytes = match bytes.and_then(|it| it.ok_or_else(|| file.damaged("it is cut short"))) {
            Ok(bytes) => bytes,
            Err(error) if merged.len() == 1 => return self.lose(merged, error),
            Err(_) => return merged.chunks(1).try_for_each(|one| self.take(file, one)),
        };
        let wanted: usize = merged.iter().map(|location| location.length as usize).sum();
        for location in merged {
            let offset = location.position.offset;
            let mut own = bytes
                .slice((offset - start.offset) as usize..(end(location) - start.offset) as usize);
            if wanted < length / 2 {
                // Or the frames would keep the gaps in memory.
                own = Bytes::copy_from_slice(&own);
            }
            let frame = file.salt.frame(location.position, &own).ok_or_else(|| {
                file.damaged(format!("the frame at byte {offset} fails its checksum"))
            });
            let verified = frame.and_then(|frame| match self.verify {
                Verify::Frame => Ok(frame),
                Verify::FrameAndBatch => {
                    file.verify_batch(&frame, location.position).and(Ok(frame))
                }
            });
            match verified {
                Ok(frame) => self.frames.push(Some(frame)),
                Err(fault) => self.lose(&[*location], fault)?,
            }
        }
        Ok(())
    }

    /// Notes frames of one file as damaged, or fails if the error is of another kind.
    fn lose(&mut self, locations: &[Location], error: StoreError) -> Result<(), StoreError> {
        if !error.is_damage() {
            return Err(error);
        }
        self.frames.extend(locations.iter().map(|_| None));
        self.damage.entry(locations[0].file()).or_insert(error);
        Ok(())
    }
}

fn end(location: &Location) -> u32 {
    location.position.offset.saturating_add(location.length)
}
