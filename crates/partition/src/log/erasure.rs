//! Takes trimmed records out of the batch that a trim has cut in two, so that they leave the disk as whole batches do.

use std::sync::atomic::Ordering::Relaxed;

use millrace_store::StoreError;
use tokio::task::spawn_blocking;

use crate::{Damage, LocalLog};

impl LocalLog {
    /// Rewrites the first batch without its records before the local start offset. If it cannot now, a later call will.
    pub(crate) async fn erase_trimmed(&self) -> Result<(), StoreError> {
        let local_start = self.index.local_start();
        if self.index.erased_before.load(Relaxed) == local_start || self.store.disk().is_full() {
            return Ok(());
        }
        match self.cut_first_batch(local_start).await {
            Ok(true) => self.index.erased_before.store(local_start, Relaxed),
            Err(Damage::Store(error)) => return Err(error),
            Ok(false) | Err(_) => {}
        }
        Ok(())
    }

    /// Returns false if the batch's row has changed meanwhile.
    async fn cut_first_batch(&self, local_start: u64) -> Result<bool, Damage> {
        let _pin = self.store.pin();
        let rows = self.index.rows(local_start, local_start, 1).await?;
        let Some(batch) = self.load(&rows).await?.pop() else {
            return Ok(true);
        };
        let cutting = spawn_blocking(move || batch.retain(|record| record.offset >= local_start));
        match cutting.await.map_err(|_| StoreError::Stopped)?? {
            Some(rest) => Ok(self.rewrite(vec![(rows[0], rest)]).await?),
            None => Ok(true),
        }
    }
}
