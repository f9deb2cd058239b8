//! Reads frames from the journal's cache or its files, and marks a file corrupt when a frame fails its checksum.

use crate::journal::Verify;
use crate::shared::Shared;
use crate::{EntryId, Frame, Leftover, Location, StoreError};

/// Reads frames by their locations. Hold a [pin](crate::Store::pin) from looking a location up until the read ends.
pub struct FrameReader<'a> {
    pub(crate) shared: &'a Shared,
}

impl FrameReader<'_> {
    /// The frames at `locations`. It fails if a frame or its batch is damaged.
    pub async fn read(&self, locations: &[Location]) -> Result<Vec<Frame>, StoreError> {
        self.read_all(locations, Verify::FrameAndBatch).await
    }

    /// The frames at `locations` as they were stored, even if a batch was damaged before that. Only for applying a log.
    pub async fn read_as_stored(&self, locations: &[Location]) -> Result<Vec<Frame>, StoreError> {
        self.read_all(locations, Verify::Frame).await
    }

    /// The frames at `locations`, with `None` for each that is damaged or holds a damaged batch.
    pub async fn read_intact(
        &self,
        locations: &[Location],
    ) -> Result<Vec<Option<Frame>>, StoreError> {
        let read = self.read_and_mark(locations, Verify::FrameAndBatch);
        Ok(read.await?.0)
    }

    /// Which Raft entry lies at `location`, even if its body is damaged.
    pub async fn entry_at(&self, location: Location) -> Option<EntryId> {
        self.shared.journal.entry_at(location).await
    }

    /// What is left of a frame that does not read as intact.
    pub async fn leftover(&self, location: Location) -> Result<Leftover, StoreError> {
        let files = self.shared.journal.files.clone();
        let reading = tokio::task::spawn_blocking(move || Leftover::read(&files, location));
        reading.await.unwrap_or(Err(StoreError::Stopped))
    }

    /// Says that the frames at `locations` will soon be read.
    pub fn anticipate(&self, locations: Vec<Location>) {
        self.shared.journal.anticipate(locations);
    }

    async fn read_all(
        &self,
        locations: &[Location],
        verify: Verify,
    ) -> Result<Vec<Frame>, StoreError> {
        let (frames, damage) = self.read_and_mark(locations, verify).await?;
        damage.map_or_else(|| Ok(frames.into_iter().flatten().collect()), Err)
    }

    async fn read_and_mark(
        &self,
        locations: &[Location],
        verify: Verify,
    ) -> Result<(Vec<Option<Frame>>, Option<StoreError>), StoreError> {
        let read = self.shared.journal.read(locations, verify).await?;
        for (&file, fault) in &read.damage {
            self.shared.state.lock().mark_corrupt(file, fault);
        }
        Ok((read.frames, read.damage.into_values().next()))
    }
}
