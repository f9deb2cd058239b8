//! Members that poll, from level 4 on.

use super::*;
use crate::wire::{Phase, Poll, Polling};

impl Leader {
    /// The poll of a member that subscribes to the topic "a", asks for no assignor, and reports what it `holds`.
    pub(super) fn reconciling(&mut self, claim: Claim, holds: &Partitions) -> Poll {
        let join = self.joining(&claim.member, &["a"], Assignor::Sticky);
        Poll {
            polling: Some(Polling {
                instance: claim.instance.clone(),
                ..Polling::default()
            }),
            claim: Some(claim),
            profile: join.profile.map(|it| Profile {
                abstains: true,
                ..it
            }),
            topics: join.topics,
            stream: join.stream,
            reports: true,
            reported: holds.iter().copied().collect(),
            max_members: 32,
            reconciles: true,
            upgrade: None,
        }
    }

    /// Returns the member's epoch and what it is told to hold, as in "2: a0 a1".
    fn heartbeat(&mut self, name: &str, epoch: i32, holds: &[&str]) -> String {
        let holds = holds.iter().map(|it| self.partition(it)).collect();
        let poll = self.reconciling(claim(name, epoch), &holds);
        self.told_after(poll)
    }

    pub(super) fn told_after(&mut self, poll: Poll) -> String {
        let id = poll.claim.clone().unwrap().member;
        let outcome = self.outcome(Command::about(GROUP, Kind::Poll(poll)));
        assert_eq!(outcome.refusal(), Refusal::None);
        let assigned = self.member(&id).unwrap().record().assigned();
        let names = assigned.iter().map(|it| format!(" {}", self.name(it)));
        format!("{}:{}", outcome.generation, String::from_iter(names))
    }

    /// The member x has a0 and y has a1, both in epoch 3.
    fn reconciled_pair() -> Self {
        let mut leader = Self::new(&[("a", 2), ("b", 1)]);
        assert_eq!(leader.heartbeat("x", 0, &[]), "2: a0 a1");
        assert_eq!(leader.heartbeat("y", 0, &[]), "3:");
        assert_eq!(leader.heartbeat("x", 2, &["a0", "a1"]), "2: a0");
        assert_eq!(leader.heartbeat("x", 2, &["a0"]), "3: a0");
        assert_eq!(leader.heartbeat("y", 3, &[]), "3: a1");
        leader
    }
}

#[test]
fn a_group_is_not_stable_until_a_member_has_heard_of_its_partition() {
    let mut leader = Leader::reconciled_pair();
    assert_eq!(leader.group().phase(), Phase::Stable);
    leader.quit(claim("y", -1), false);
    let known = leader.member("x").unwrap().record().known();
    assert_eq!(
        (leader.group().phase(), known.len()),
        (Phase::Rebalancing, 1)
    );
    assert_eq!(leader.heartbeat("x", 3, &["a0"]), "4: a0 a1");
    assert_eq!(leader.group().phase(), Phase::Stable);
}

#[test]
fn members_that_leave_together_cost_one_assignment_at_the_next_poll() {
    let mut leader = Leader::reconciled_pair();
    leader.heartbeat("z", 0, &[]);
    for name in ["y", "z"] {
        leader.quit(claim(name, -1), false);
        assert_eq!(leader.group().stale_since, Some(4));
    }
    assert_eq!(leader.owners(), "x: a0");
    assert_eq!(leader.heartbeat("x", 3, &["a0"]), "6: a0 a1");
    assert_eq!(leader.group().stale_since, None);
}

#[test]
fn a_revocation_that_the_member_never_heard_of_is_taken_back() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.heartbeat("x", 0, &[]);
    leader.heartbeat("y", 0, &[]);
    leader.quit(claim("y", -1), false);
    assert_eq!(leader.heartbeat("x", 2, &["a0", "a1"]), "4: a0 a1");
}

#[test]
fn a_silent_member_does_not_hold_up_a_partition_that_it_never_heard_of() {
    let mut leader = Leader::reconciled_pair();
    leader.quit(claim("y", -1), false);
    assert_eq!(leader.heartbeat("z", 0, &[]), "5: a1");
}

#[test]
fn a_commit_counts_for_any_partition_but_another_members() {
    let mut leader = Leader::reconciled_pair();
    assert_eq!(leader.commit_by(claim("x", 3), "a1"), Refusal::NotOwner);
    assert_eq!(leader.commit_by(claim("x", 4), "a0"), Refusal::WrongEpoch);
    assert_eq!(leader.commit_by(claim("x", 3), "b0"), Refusal::None);
    assert_eq!(
        (leader.offsets().as_str(), leader.group().phase()),
        ("b0=1", Phase::Stable)
    );
}

#[test]
fn a_commit_from_before_a_partition_left_and_came_back_is_refused() {
    let mut leader = Leader::reconciled_pair();
    leader.quit(claim("y", -1), false);
    leader.heartbeat("x", 3, &["a0"]);
    assert_eq!(leader.commit_by(claim("x", 2), "a1"), Refusal::WrongEpoch);
    assert_eq!(leader.commit_by(claim("x", 2), "a0"), Refusal::None);
    assert_eq!(leader.commit_by(claim("x", 4), "a1"), Refusal::None);
}

#[test]
fn partitions_that_a_commit_is_the_first_to_tell_of_are_assigned() {
    let mut leader = Leader::reconciled_pair();
    leader.grow("a", 2);
    leader.commit_by(claim("x", 3), "a0");
    leader.learn();
    assert_eq!(leader.owners(), "x: a0 a2 | y: a1 a3");
}

#[test]
fn one_vote_chooses_range_which_puts_static_members_first_and_the_rest_in_order_of_id() {
    let mut leader = Leader::new(&[("a", 3)]);
    leader.heartbeat("y", 0, &[]);
    leader.heartbeat("x", 0, &[]);
    let mut poll = leader.reconciling(claim("z@host", 0), &Partitions::new());
    poll.profile = leader.joining("z", &["a"], Assignor::Range).profile;
    leader.told_after(poll);
    leader.heartbeat("y", 2, &[]);
    assert_eq!(leader.owners(), "x: a1 | y: a2 | z: a0");
}

#[test]
fn a_member_from_before_level_4_keeps_its_partitions_and_its_epoch_does_not_fall() {
    let mut leader = Leader::new(&[("a", 2)]);
    for _ in 0..5 {
        let mut poll = leader.reconciling(claim("x", 0), &Partitions::new());
        poll.reconciles = false;
        leader.told_after(poll);
    }
    assert_eq!(leader.heartbeat("x", 5, &["a0", "a1"]), "5: a0 a1");
    assert_eq!(leader.heartbeat("y", 0, &[]), "6:");
    assert_eq!(leader.owners(), "x: a0 a1! | y:");
}
