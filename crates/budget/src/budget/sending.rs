//! The unsent responses of one connection, and the pace at which the connection takes them.

use std::time::Duration;

use tokio::time::Instant;

/// A connection is flowing for this long after a turn, and for longer if it has taken everything by then.
const FLOWING_WITHIN: Duration = Duration::from_millis(500);
/// A reader has stalled after twice the longest pause that it has come back from, within these bounds.
const MIN_PATIENCE: Duration = Duration::from_secs(3);
const MAX_PATIENCE: Duration = Duration::from_secs(60);

/// What a connection holds, and how fast it takes it.
pub(super) struct Sending {
    pub unsent: usize,
    pub reads: usize,
    /// What those reads may return.
    pub reading: usize,
    pub last_turn: Option<Instant>,
    /// When the connection last made progress, or had nothing to take.
    pub paused_at: Instant,
    pub longest_pause: Duration,
    /// The connection took everything soon after its last turn.
    pub was_prompt: bool,
    pub taken_bytes: u64,
    /// Sent since the last progress.
    pub trickled: usize,
    /// Bytes in about the last second, as of an instant.
    pub rate: (f64, Instant),
}

impl Sending {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            unsent: 0,
            reads: 0,
            reading: 0,
            last_turn: None,
            paused_at: now,
            longest_pause: Duration::ZERO,
            was_prompt: false,
            taken_bytes: 0,
            trickled: 0,
            rate: (0.0, now),
        }
    }

    pub fn pause(&self) -> Duration {
        self.paused_at.elapsed()
    }

    pub fn patience(&self) -> Duration {
        (2 * self.longest_pause).clamp(MIN_PATIENCE, MAX_PATIENCE)
    }

    /// What the connection still holds a while after its last turn.
    pub fn lingering(&self) -> usize {
        if self.has_just_read() { 0 } else { self.unsent }
    }

    pub fn has_just_read(&self) -> bool {
        self.last_turn
            .is_some_and(|at| at.elapsed() < FLOWING_WITHIN)
    }

    pub fn rate(&self) -> f64 {
        let (rate, at) = self.rate;
        rate * (-at.elapsed().as_secs_f64()).exp()
    }
}
