//! Notices when this node has been paused or cut off, and so may have missed changes to the metadata.

use std::time::{Duration, Instant};

/// How often a node that is running says so.
pub const TICK: Duration = Duration::from_millis(200);
/// A longer gap between two ticks is a pause.
const PAUSE: Duration = Duration::from_millis(800);

pub struct Presence {
    last_tick: Instant,
    /// The start, or the end of the last pause.
    pub awake_since: Instant,
    /// When it last may have missed something.
    doubted: Instant,
    /// Its copy has every change from before this.
    confirmed: Option<Instant>,
}

impl Presence {
    pub fn new(now: Instant) -> Self {
        Self {
            last_tick: now,
            awake_since: now,
            doubted: now,
            confirmed: None,
        }
    }

    pub fn tick(&mut self, now: Instant, cut_off: bool) {
        if now > self.last_tick + PAUSE {
            (self.awake_since, self.doubted) = (now, now);
        } else if cut_off {
            self.doubted = now;
        }
        self.last_tick = now;
    }

    /// A leader has brought the copy up to date, on a request made at `asked`.
    pub fn confirm(&mut self, asked: Instant) {
        self.confirmed = self.confirmed.max(Some(asked));
    }

    /// Whether the copy can be used without asking a leader.
    pub fn is_trusted(&mut self, now: Instant) -> bool {
        self.tick(now, false);
        self.confirmed >= Some(self.doubted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_trusted_only_if_it_was_confirmed_since_the_start_a_pause_or_a_cut() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut presence = Presence::new(start);
        assert!(!presence.is_trusted(at(100)));
        presence.confirm(at(100));
        assert!(presence.is_trusted(at(500)));

        assert!(!presence.is_trusted(at(5000)));
        presence.confirm(at(600));
        assert!(!presence.is_trusted(at(5100)));
        presence.confirm(at(5100));
        assert!(presence.is_trusted(at(5200)));

        presence.tick(at(5300), true);
        assert!(!presence.is_trusted(at(5400)));
        assert_eq!(presence.awake_since, at(5000));
    }
}
