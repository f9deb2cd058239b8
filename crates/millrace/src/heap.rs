//! The allocator, and giving memory back to the system once clients no longer need it.

use std::time::{Duration, Instant};

use mimalloc::MiMalloc;
use tokio::runtime::Handle;

/// Use has fallen if it stays low for this long, so that the ups and downs of a steady load cost nothing.
const WINDOW: Duration = Duration::from_secs(1);
const WORTHWHILE_BYTES: usize = 32 << 20;
/// A connection's tasks may free their memory long after it has closed, so a trim follows each of so many windows.
const TRIMS: u32 = 20;

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// Lets the journal have huge pages. mimalloc is built not to ask for any, and then forbids them to the whole process.
pub fn allow_huge_pages() {
    // A kernel that refuses leaves the pages small.
    _ = rustix::thread::disable_transparent_huge_pages(false);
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
            for _ in 0..Handle::current().metrics().num_workers() {
                tokio::spawn(async { trim_own_pages() });
            }
        }
    }
}

/// Each thread owns the pages that it has allocated from, and an idle thread would not notice that they are free.
fn trim_own_pages() {
    mimalloc::collect(true);
    // Keeps this worker busy, so that the next such task goes to another.
    std::thread::sleep(Duration::from_millis(1));
}
