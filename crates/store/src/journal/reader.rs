//! Reads frames, from memory if they are recent and otherwise from disk.

use bytes::Bytes;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::{Files, Frame, Journal, Location};
use crate::StoreError;
use crate::error::At;

/// Frames this close together are fetched in one read, with whatever lies between them.
const MAX_GAP_BYTES: u32 = 16 << 10;
/// Merging stops at this size.
const MAX_MERGED_BYTES: u32 = 1 << 20;

impl Journal {
    /// The frames at `locations`, in that order.
    pub async fn read(&self, locations: &[Location]) -> Result<Vec<Frame>, StoreError> {
        let cached: Vec<_> = {
            let queue = self.queue.lock();
            locations
                .iter()
                .map(|location| queue.find(location.position))
                .collect()
        };
        let missing = locations
            .iter()
            .zip(&cached)
            .filter(|(_, frame)| frame.is_none());
        let missing: Vec<_> = missing.map(|(location, _)| *location).collect();
        let mut from_disk = Vec::new().into_iter();
        if !missing.is_empty() {
            let (turns, files) = (self.disk_reads.clone(), self.files.clone());
            // In a task of its own, or a caller that is no longer polled would keep its turn.
            let read = AbortOnDropHandle::new(tokio::spawn(async move {
                let turn = turns.acquire_owned().await;
                spawn_blocking(move || (files.read(&missing), turn).0).await
            }));
            let read = read.await.flatten().map_err(|_| StoreError::Stopped)?;
            from_disk = read?.into_iter();
        }
        Ok(cached
            .into_iter()
            .filter_map(|frame| frame.or_else(|| from_disk.next()))
            .collect())
    }
}

impl Files {
    fn read(&self, locations: &[Location]) -> Result<Vec<Frame>, StoreError> {
        let mut frames = Vec::with_capacity(locations.len());
        for mut rest in locations.chunk_by(|a, b| a.position.file == b.position.file) {
            let path = rest[0].position.path(&self.dir);
            let file = self
                .fs
                .open(&path)
                .at(&path)?
                .ok_or_else(|| StoreError::damaged(&path, "it is missing"))?;
            while let Some(first) = rest.first() {
                let start = first.position.offset;
                let near = rest.windows(2).take_while(|pair| {
                    let gap = pair[1].position.offset.checked_sub(end(&pair[0]));
                    gap.is_some_and(|gap| gap <= MAX_GAP_BYTES)
                        && end(&pair[1]) - start <= MAX_MERGED_BYTES
                });
                let merged;
                (merged, rest) = rest.split_at(near.count() + 1);
                let length = (end(&merged[merged.len() - 1]) - start) as usize;
                let bytes = file.read_at(start.into(), length).at(&path)?;
                let bytes = Bytes::from(
                    bytes.ok_or_else(|| StoreError::damaged(&path, "it is cut short"))?,
                );
                let wanted: usize = merged.iter().map(|location| location.length as usize).sum();
                for location in merged {
                    let mut own = bytes.slice(
                        (location.position.offset - start) as usize
                            ..(end(location) - start) as usize,
                    );
                    if wanted < length / 2 {
                        // Or the frames would keep the gaps in memory.
                        own = Bytes::copy_from_slice(&own);
                    }
                    frames.push(self.salt.frame(location.position, &own).ok_or_else(|| {
                        StoreError::damaged(
                            &path,
                            format!(
                                "the frame at byte {} fails its checksum",
                                location.position.offset
                            ),
                        )
                    })?);
                }
            }
        }
        Ok(frames)
    }
}

fn end(location: &Location) -> u32 {
    location.position.offset.saturating_add(location.length)
}
