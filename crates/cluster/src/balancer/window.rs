//! Which of the moving Raft groups a node works on. A refill sets all of a node's groups moving at one moment, and
//! each needs an openraft instance on every replica for as long as it is being worked on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use millrace_replication::GroupId;

const SIZE: usize = 128;
/// If no Raft group gets done for this long, all give way to the next. Their new replicas go on catching up.
const STALL: Duration = Duration::from_secs(10);
/// The rest after a search that leaves a window with room, for each Raft group that it went through.
const REST: Duration = Duration::from_micros(10);

/// A kind of move. Each has a window of its own, so that it never waits for another kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// The metadata or a shard. A new node opens no other replica until it has the metadata.
    System,
    /// A partition whose newest replica is on a node that can take it.
    Ready,
    /// A partition whose newest replica is on a node that is down or full.
    Blocked,
}

pub struct Windows([(Class, Window); 3]);

impl Windows {
    pub fn new(now: Instant) -> Self {
        Self([Class::System, Class::Ready, Class::Blocked].map(|class| (class, Window::new(now))))
    }

    /// The Raft groups to work on now. `class_of` gives `None` for one that this node does not lead.
    pub fn advance(
        &mut self,
        moving: &BTreeSet<GroupId>,
        class_of: impl Fn(GroupId) -> Option<Class>,
        now: Instant,
    ) -> BTreeSet<GroupId> {
        let mut chosen = BTreeSet::new();
        for (class, window) in &mut self.0 {
            window.advance(moving, |id| class_of(id) == Some(*class), now);
            chosen.extend(&window.groups);
        }
        chosen
    }
}

struct Window {
    groups: BTreeSet<GroupId>,
    /// Where the search for more goes on, and when.
    next: GroupId,
    search_at: Instant,
    advanced_at: Instant,
}

impl Window {
    fn new(now: Instant) -> Self {
        Self {
            groups: BTreeSet::new(),
            next: GroupId(0),
            search_at: now,
            advanced_at: now,
        }
    }

    fn advance(
        &mut self,
        moving: &BTreeSet<GroupId>,
        belongs: impl Fn(GroupId) -> bool,
        now: Instant,
    ) {
        let before = self.groups.len();
        self.groups
            .retain(|&id| moving.contains(&id) && belongs(id));
        if self.groups.len() < before || before < SIZE {
            self.advanced_at = now;
        } else if now >= self.advanced_at + STALL {
            self.groups.clear();
            self.advanced_at = now;
        }
        if now < self.search_at {
            return;
        }
        for &id in moving.range(self.next..).chain(moving.range(..self.next)) {
            if self.groups.len() == SIZE {
                return;
            }
            if belongs(id) && self.groups.insert(id) {
                self.next = GroupId(id.0 + 1);
            }
        }
        self.search_at = now + REST * moving.len() as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(numbers: impl Iterator<Item = u64>) -> BTreeSet<GroupId> {
        numbers.map(GroupId).collect()
    }

    fn ready(_: GroupId) -> Option<Class> {
        Some(Class::Ready)
    }

    #[test]
    fn a_group_that_is_done_or_led_elsewhere_makes_way_for_one_more() {
        let now = Instant::now();
        let (mut windows, size) = (Windows::new(now), SIZE as u64);
        assert_eq!(windows.advance(&ids(0..999), ready, now), ids(0..size));
        let class_of = |id: GroupId| ready(id).filter(|_| id.0 != 1);
        let later = windows.advance(&ids(1..999), class_of, now + STALL);
        assert_eq!(later, ids(2..size + 2));
    }

    #[test]
    fn groups_that_are_stuck_keep_no_other_waiting_for_ever_and_get_another_turn() {
        let start = Instant::now();
        let (mut windows, size) = (Windows::new(start), SIZE as u64);
        let moving = ids(0..2 * size);
        let mut first_at = |after| windows.advance(&moving, ready, start + after).pop_first();
        let firsts = [Duration::ZERO, STALL / 2, STALL, 2 * STALL].map(&mut first_at);
        assert_eq!(firsts, [0, 0, size, 0].map(|it| Some(GroupId(it))));
    }

    #[test]
    fn no_move_waits_behind_those_of_another_class_wherever_the_last_search_ended() {
        let start = Instant::now();
        let (mut windows, size) = (Windows::new(start), SIZE as u64);
        let class_of = |id: GroupId| match id.0 {
            0 => Some(Class::System),
            1..1000 => Some(Class::Blocked),
            _ => Some(Class::Ready),
        };
        windows.advance(&ids(0..2), class_of, start);
        windows.advance(&ids(0..0), class_of, start + STALL);
        let chosen = windows.advance(&ids(0..2000), class_of, start + 2 * STALL);
        let expected = (0..1).chain(2..2 + size).chain(1000..1000 + size);
        assert_eq!(chosen, ids(expected));
    }
}
