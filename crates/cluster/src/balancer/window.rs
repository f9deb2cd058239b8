//! Which of the moving Raft groups a node works on. A refill sets all of a node's groups moving at one moment, and
//! each needs an openraft instance on every replica for as long as it is being worked on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use millrace_replication::GroupId;

const SIZE: usize = 128;
/// If no Raft group gets done for this long, all give way to the next. Their new replicas go on catching up.
const STALL: Duration = Duration::from_secs(10);

pub struct Window {
    groups: BTreeSet<GroupId>,
    /// Where the search for more goes on.
    next: GroupId,
    advanced_at: Instant,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self {
            groups: BTreeSet::new(),
            next: GroupId(0),
            advanced_at: now,
        }
    }

    /// The Raft groups to work on now, among those that are moving and that this node leads.
    pub fn advance(
        &mut self,
        moving: &BTreeSet<GroupId>,
        leads: impl Fn(GroupId) -> bool,
        now: Instant,
    ) -> &BTreeSet<GroupId> {
        let before = self.groups.len();
        self.groups.retain(|&id| moving.contains(&id) && leads(id));
        if self.groups.len() < before || before < SIZE {
            self.advanced_at = now;
        } else if now >= self.advanced_at + STALL {
            self.groups.clear();
            self.advanced_at = now;
        }
        for &id in moving.range(self.next..).chain(moving.range(..self.next)) {
            if self.groups.len() == SIZE {
                break;
            }
            if leads(id) && self.groups.insert(id) {
                self.next = GroupId(id.0 + 1);
            }
        }
        &self.groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(numbers: impl Iterator<Item = u64>) -> BTreeSet<GroupId> {
        numbers.map(GroupId).collect()
    }

    #[test]
    fn a_group_that_is_done_or_led_elsewhere_makes_way_for_one_more() {
        let now = Instant::now();
        let (mut window, size) = (Window::new(now), SIZE as u64);
        assert_eq!(*window.advance(&ids(0..999), |_| true, now), ids(0..size));
        let later = window.advance(&ids(1..999), |id| id.0 != 1, now + STALL);
        assert_eq!(*later, ids(2..size + 2));
    }

    #[test]
    fn groups_that_are_stuck_keep_no_other_waiting_for_ever_and_get_another_turn() {
        let start = Instant::now();
        let (mut window, size) = (Window::new(start), SIZE as u64);
        let moving = ids(0..2 * size);
        let mut first_at = |after| {
            window
                .advance(&moving, |_| true, start + after)
                .first()
                .copied()
        };
        let firsts = [Duration::ZERO, STALL / 2, STALL, 2 * STALL].map(&mut first_at);
        assert_eq!(firsts, [0, 0, size, 0].map(|it| Some(GroupId(it))));
    }
}
