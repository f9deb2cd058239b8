//! Keeps work that could take milliseconds off the runtime's threads, and small batches from queueing behind huge ones.
//!
//! No codec says reliably how far a batch expands. So a batch is tried under one cap after another, and each cap has a
//! queue of its own. An attempt stops with the codec's block that passes its cap, which bounds both the work wasted and
//! the wait of the next in line.

use std::sync::Arc;

use millrace_error::{Error, ErrorKind};
use tokio::sync::Semaphore;
use tokio::task::{spawn_blocking, yield_now};
use tokio_util::task::AbortOnDropHandle;

/// Up to this much is decompressed on the runtime's thread, in less time than the hop to another thread may take.
const INLINE_BYTES: usize = 128 << 10;
/// Up to this much is decompressed in the queue for light jobs.
const LIGHT_BYTES: usize = 8 << 20;
/// A batch is not tried under a cap that it would pass by expanding this many times.
const USUAL_EXPANSION: usize = 4;
/// The jobs that each queue runs at once.
const JOBS_AT_ONCE: usize = 2;

/// Runs a few jobs at a time on blocking threads. Clones share the limits.
#[derive(Clone)]
pub struct CpuPool {
    light: Arc<Semaphore>,
    heavy: Arc<Semaphore>,
}

impl Default for CpuPool {
    fn default() -> Self {
        Self {
            light: Semaphore::new(JOBS_AT_ONCE).into(),
            heavy: Semaphore::new(JOBS_AT_ONCE).into(),
        }
    }
}

impl CpuPool {
    /// Runs a job of any length in its turn.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        run_in_turn(self.heavy.clone(), job).await
    }

    /// Runs a job that decompresses a batch of `batch_bytes` to at most `limit`. A small job runs on this thread.
    ///
    /// The job is given a cap, and must fail with [`ErrorKind::TooLarge`] and no other effect if it reaches that cap.
    pub async fn decompress<T: Send + 'static>(
        &self,
        batch_bytes: usize,
        limit: usize,
        job: impl Fn(usize) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        if batch_bytes <= INLINE_BYTES / USUAL_EXPANSION {
            let outcome = job(limit.min(INLINE_BYTES));
            // One request may have thousands of small batches.
            yield_now().await;
            if !needs_more(&outcome) {
                return outcome;
            }
        }
        self.decompress_in_turn(batch_bytes, limit, job).await
    }

    /// Like [`decompress`](Self::decompress), but never on this thread.
    pub async fn decompress_in_turn<T: Send + 'static>(
        &self,
        batch_bytes: usize,
        limit: usize,
        job: impl Fn(usize) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let job = Arc::new(job);
        if batch_bytes <= LIGHT_BYTES / USUAL_EXPANSION {
            let job = job.clone();
            let attempt = move || job(limit.min(LIGHT_BYTES));
            let outcome = run_in_turn(self.light.clone(), attempt).await?;
            if !needs_more(&outcome) {
                return outcome;
            }
        }
        self.run(move || job(limit)).await?
    }
}

fn needs_more<T>(outcome: &Result<T, Error>) -> bool {
    matches!(outcome, Err(error) if error.kind == ErrorKind::TooLarge)
}

async fn run_in_turn<T: Send + 'static>(
    turns: Arc<Semaphore>,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    // The job waits in a task of its own, or a caller that is no longer polled would keep its turn.
    let job = AbortOnDropHandle::new(tokio::spawn(async move {
        let turn = turns.acquire_owned().await;
        spawn_blocking(move || (job(), turn).0).await
    }));
    job.await.flatten().map_err(|_| Error::stopping())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    const LIMIT: usize = 64 << 20;

    /// The cap under which a batch of 100 bytes that expands to `bytes` gets through, or else the last cap as an error.
    async fn cap_for(pool: &CpuPool, bytes: usize, limit: usize) -> Result<usize, String> {
        let job = move |cap: usize| match bytes <= cap {
            true => Ok(cap),
            false => Err(Error::new(ErrorKind::TooLarge, cap.to_string())),
        };
        match timeout(Duration::from_secs(60), pool.decompress(100, limit, job)).await {
            Ok(outcome) => outcome.map_err(|error| error.message),
            Err(_) => Err("it still waits".into()),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_waits_only_behind_batches_of_its_own_size() {
        let pool = CpuPool::default();
        let _heavy = pool.heavy.acquire_many(JOBS_AT_ONCE as u32).await;
        assert_eq!(cap_for(&pool, LIGHT_BYTES, LIMIT).await, Ok(LIGHT_BYTES));
        assert_eq!(
            cap_for(&pool, LIMIT, LIMIT).await.unwrap_err(),
            "it still waits"
        );
        let _light = pool.light.acquire_many(JOBS_AT_ONCE as u32).await;
        assert_eq!(cap_for(&pool, INLINE_BYTES, LIMIT).await, Ok(INLINE_BYTES));
    }

    #[tokio::test]
    async fn a_batch_is_refused_at_the_limit_and_at_no_cap() {
        let pool = CpuPool::default();
        for limit in [1000, INLINE_BYTES + 1, LIMIT] {
            assert_eq!(cap_for(&pool, limit, limit).await, Ok(limit));
            assert_eq!(
                cap_for(&pool, limit + 1, limit).await,
                Err(limit.to_string())
            );
        }
    }
}
