//! Takes trimmed records out of the batch that a trim has cut in two, so that they leave the disk as whole batches do.

use std::sync::atomic::Ordering::Relaxed;

use millrace_store::StoreError;
use tokio::task::spawn_blocking;

use crate::{Damage, LocalLog};

impl LocalLog {
    /// Rewrites the first batch without its records before the floor. What cannot be done now is done by a later call.
    pub(crate) async fn erase_trimmed(&self) -> Result<(), StoreError> {
        let floor = self.index.floor();
        if self.index.erased_floor.load(Relaxed) == floor || self.store.disk().is_full() {
            return Ok(());
        }
        match self.cut_first_batch(floor).await {
            Ok(true) => self.index.erased_floor.store(floor, Relaxed),
            Err(Damage::Store(error)) => return Err(error),
            Ok(false) | Err(_) => {}
        }
        Ok(())
    }

    /// Returns false if the batch's row has changed meanwhile.
    async fn cut_first_batch(&self, floor: u64) -> Result<bool, Damage> {
        let _pin = self.store.pin();
        let rows = self.index.rows(floor, floor, 1).await?;
        let Some(batch) = self.load(&rows).await?.pop() else {
            return Ok(true);
        };
        let cutting = spawn_blocking(move || batch.retain(|record| record.offset >= floor));
        match cutting.await.map_err(|_| StoreError::Stopped)?? {
            Some(rest) => Ok(self.rewrite(vec![(rows[0], rest)]).await?),
            None => Ok(true),
        }
    }
}
