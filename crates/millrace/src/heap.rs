//! Has glibc keep some freed buffers for reuse, and give memory back to the system once clients no longer need it.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

/// Use has fallen if it stays low for this long, so that the ups and downs of a steady load cost nothing.
const WINDOW: Duration = Duration::from_secs(1);
const WORTHWHILE_BYTES: usize = 32 << 20;
/// A connection's tasks may free their memory long after it has closed, so a trim follows each of so many windows.
const TRIMS: u32 = 20;

/// Sets the allocator up. Call this before any thread starts.
///
/// There is one arena for the main thread and one for each of the runtime's workers, and all other threads share those.
/// Only a thread that uses an arena can shrink it, so the arena of a blocking thread would keep its free memory for ever.
pub fn configure() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "see docs/decisions.md for the gain")]
    // SAFETY: it only sets a limit, which the allocator reads when a thread first allocates.
    unsafe {
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        libc::mallopt(libc::M_ARENA_MAX, workers as libc::c_int + 1);
    }
    keep_free_memory(true);
}

/// Watches what clients take.
pub struct Trimmer {
    window_start: Instant,
    window_peak: usize,
    /// Since use last fell.
    peak: usize,
    trims_left: u32,
}

impl Trimmer {
    pub fn new() -> Self {
        Self {
            window_start: Instant::now(),
            window_peak: 0,
            peak: 0,
            trims_left: 0,
        }
    }

    pub fn observe(&mut self, bytes: usize) {
        self.window_peak = self.window_peak.max(bytes);
        if self.window_start.elapsed() < WINDOW {
            return;
        }
        let recent = std::mem::take(&mut self.window_peak);
        self.window_start = Instant::now();
        self.peak = self.peak.max(recent);
        if self.peak - recent >= WORTHWHILE_BYTES.max(self.peak / 2) {
            (self.peak, self.trims_left) = (recent, TRIMS);
        }
        if self.trims_left > 0 {
            self.trims_left -= 1;
            tokio::spawn(async {
                keep_free_memory(false);
                _ = spawn_blocking(trim).await;
                let workers = 0..Handle::current().metrics().num_workers();
                join_all(workers.map(|_| tokio::spawn(async { shrink_own_arena() }))).await;
                keep_free_memory(true);
            });
        }
    }
}

/// `malloc_trim` leaves the free end of a thread's arena, which can be 64 MiB. glibc gives that back only when the thread
/// frees 64 KiB at once, which an idle worker never does.
fn shrink_own_arena() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(64 << 10)));
    // Keeps this worker busy, so that the next such task goes to another.
    std::thread::sleep(Duration::from_millis(1));
}

/// Sets how much free memory may lie at the end of an arena. By itself glibc gives back a few MiB at a time, so under load
/// most requests and responses are written to fresh pages, each of which costs a page fault.
fn keep_free_memory(is_kept: bool) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "see docs/decisions.md for the gain")]
    // SAFETY: these two only set thresholds, which the allocator may find changed between any two of its calls.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(
            libc::M_TRIM_THRESHOLD,
            if is_kept { 32 << 20 } else { 1 << 20 },
        );
    }
}

fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "see docs/decisions.md for the gain")]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
