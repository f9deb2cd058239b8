//! Notices when this node has been paused or cut off, and so may have missed changes to the metadata.
//!
//! The times here include the time for which the machine is suspended, because the other nodes go on meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use boot_time::Instant;
use millrace_record::NodeId;

/// How often a node that is running says so.
pub const TICK: Duration = Duration::from_millis(200);
/// A longer gap between two ticks is a pause.
const PAUSE: Duration = Duration::from_millis(800);

pub struct Presence {
    started: Instant,
    /// How long the node had been without a majority at its start, counting the time for which it was down.
    away_at_start: Duration,
    last_tick: Instant,
    /// The start, or the end of the last pause.
    awake_since: Instant,
    /// When the node last may have missed a change.
    doubted: Instant,
    /// The node's copy of the metadata has every change from before this.
    confirmed: Option<Instant>,
    /// When each node was last up, if it has been since the start.
    seen: BTreeMap<NodeId, Instant>,
}

impl Presence {
    pub fn new(now: Instant, away_at_start: Duration) -> Self {
        Self {
            started: now,
            away_at_start,
            last_tick: now,
            awake_since: now,
            doubted: now,
            confirmed: None,
            seen: BTreeMap::new(),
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

    /// Notes the nodes that are up.
    pub fn see(&mut self, now: Instant, up: impl IntoIterator<Item = NodeId>) {
        self.seen.extend(up.into_iter().map(|node| (node, now)));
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

    /// Whether the node has been paused, and no majority has answered it since.
    pub fn is_resuming(&mut self, now: Instant) -> bool {
        self.tick(now, false);
        self.awake_since > self.started && self.confirmed < Some(self.awake_since)
    }

    /// The time since the start, or since the end of the last pause.
    pub fn awake_for(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.awake_since)
    }

    /// The time since a majority last confirmed the copy.
    pub fn unconfirmed_for(&self, now: Instant) -> Duration {
        self.since(self.confirmed, now)
    }

    /// The time since a node was last up.
    pub fn unseen_for(&self, node: NodeId, now: Instant) -> Duration {
        self.since(self.seen.get(&node).copied(), now)
    }

    fn since(&self, then: Option<Instant>, now: Instant) -> Duration {
        match then {
            Some(then) => now.saturating_duration_since(then),
            None => self.away_at_start + now.saturating_duration_since(self.started),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_trusted_only_if_it_was_confirmed_since_the_start_a_pause_or_a_cut() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut presence = Presence::new(start, Duration::ZERO);
        assert!(!presence.is_trusted(at(100)));
        presence.confirm(at(100));
        assert!(presence.is_trusted(at(500)));

        assert!(!presence.is_trusted(at(5000)));
        presence.confirm(at(600));
        assert!(!presence.is_trusted(at(5100)));
        assert!(presence.is_resuming(at(5100)));
        presence.confirm(at(5100));
        assert!(presence.is_trusted(at(5200)));

        presence.tick(at(5300), true);
        assert!(!presence.is_trusted(at(5400)));
        assert!(!presence.is_resuming(at(5400)));
        assert_eq!(presence.awake_for(at(5400)), Duration::from_millis(400));
    }
}
