//! Gives memory back to the system once clients no longer need it. glibc alone keeps most of what has been freed.

use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

/// Use has fallen if it stays low for this long, so that the ups and downs of a steady load cost nothing.
const WINDOW: Duration = Duration::from_secs(1);
const WORTHWHILE_BYTES: usize = 32 << 20;
/// A connection's tasks may free their memory long after it has closed, so a trim follows each of so many windows.
const TRIMS: u32 = 20;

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
            spawn_blocking(|| {
                trim();
                for _ in 0..Handle::current().metrics().num_workers() {
                    tokio::spawn(async { shrink_own_arena() });
                }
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

fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "see docs/architecture.md for the gain")]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
