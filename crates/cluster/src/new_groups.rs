//! Which Raft groups are so new to this node that their first election may be under way.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

/// A later Raft group has a higher id, so a range of ids stands for all that were first seen together.
#[derive(Default)]
pub struct NewGroups {
    /// The id after the highest that has been seen.
    seen_end: u64,
    /// Oldest first, each with the time until which it counts as new.
    new: VecDeque<(Range<u64>, Instant)>,
}

impl NewGroups {
    /// Notes that the ids below `end` are in use, and returns the ranges that were first seen less than `span` ago.
    pub fn see(&mut self, end: u64, now: Instant, span: Duration) -> Vec<(Range<u64>, Instant)> {
        while self.new.pop_front_if(|(_, until)| *until <= now).is_some() {}
        if end > self.seen_end {
            self.new.push_back((self.seen_end..end, now + span));
            self.seen_end = end;
        }
        self.new.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_groups_do_not_make_an_earlier_one_new_for_longer() {
        let span = Duration::from_secs(3);
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut groups = NewGroups::default();
        assert_eq!(groups.see(5, at(0), span), [(0..5, at(3))]);
        assert_eq!(groups.see(9, at(2), span), [(0..5, at(3)), (5..9, at(5))]);
        assert_eq!(groups.see(2, at(3), span), [(5..9, at(5))]);
        assert_eq!(groups.see(9, at(5), span), []);
    }
}
