//! Keeps work that could take milliseconds off the runtime's threads.

use std::sync::Arc;

use millrace_error::Error;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

/// Batches that are being decompressed, or packed from a large request, at once.
const HEAVY_JOBS: usize = 2;

/// Runs a few jobs at a time on blocking threads. Clones share the limit.
#[derive(Clone)]
pub struct CpuPool(Arc<Semaphore>);

impl Default for CpuPool {
    fn default() -> Self {
        Self(Semaphore::new(HEAVY_JOBS).into())
    }
}

impl CpuPool {
    /// Runs a job in its turn.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let turns = self.0.clone();
        // The job waits in a task of its own, or a caller that is no longer polled would keep its turn.
        let job = AbortOnDropHandle::new(tokio::spawn(async move {
            let turn = turns.acquire_owned().await;
            spawn_blocking(move || (job(), turn).0).await
        }));
        job.await.flatten().map_err(|_| Error::stopping())
    }
}
