//! Members that poll.

use super::*;
use crate::wire::{Poll, Polling};

impl Leader {
    /// With `holds`, the member reports those partitions.
    fn poll(&mut self, name: &str, epoch: i32, holds: Option<&[&str]>) -> Refusal {
        let join = self.joining(name, &["a"], Assignor::Sticky);
        let claim = claim(name, epoch);
        let reported = holds
            .unwrap_or_default()
            .iter()
            .map(|it| self.partition(it));
        self.send(Kind::Poll(Poll {
            polling: Some(Polling {
                instance: claim.instance.clone(),
                ..Polling::default()
            }),
            claim: Some(claim),
            profile: join.profile,
            topics: join.topics,
            stream: join.stream,
            reports: holds.is_some(),
            reported: reported.collect(),
            max_members: join.max_members,
            ..Poll::default()
        }))
    }
}

#[test]
fn a_partition_moves_when_its_owner_reports_without_it() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.poll("x", 0, None);
    leader.join("y", &["a"]);
    for holds in [None, Some(&["a0", "a1"][..])] {
        assert_eq!(leader.poll("x", 1, holds), Refusal::None);
        assert_eq!(leader.owners(), "x: a0 a1! | y:");
    }
    assert_eq!(leader.commit_by(claim("x", 1), "a1"), Refusal::None);
    leader.poll("x", 2, Some(&["a0"]));
    assert_eq!(leader.owners(), "x: a0 | y: a1");
    assert_eq!(leader.commit_by(claim("x", 2), "a1"), Refusal::NotOwner);
    assert_eq!(leader.commit_by(claim("x", 9), "a0"), Refusal::WrongEpoch);
}

#[test]
fn a_partition_that_a_member_never_heard_of_needs_no_report() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.join("w", &["a"]);
    leader.poll("x", 0, None);
    leader.leave("w");
    leader.join("y", &["a"]);
    assert_eq!(leader.owners(), "x: a0 a1! | y:");
    leader.poll("x", 1, None);
    assert_eq!(leader.owners(), "x: a0 | y: a1");
}

#[test]
fn joining_again_ends_the_old_epochs() {
    let mut leader = Leader::new(&[("a", 1)]);
    assert_eq!(leader.poll("x", 1, None), Refusal::NoMember);
    leader.poll("x", 0, None);
    leader.poll("x", 0, None);
    assert_eq!(leader.commit_by(claim("x", 1), "a0"), Refusal::WrongEpoch);
    assert_eq!(leader.commit_by(claim("x", 2), "a0"), Refusal::None);
}

#[test]
fn a_static_members_successor_takes_its_place_once_it_is_away_and_before_it_expires() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.poll("x@host", 0, None);
    leader.join("y", &["a"]);
    leader.poll("x@host", 1, Some(&["a0"]));
    assert_eq!(leader.poll("z@host", 0, None), Refusal::InstanceTaken);

    leader.quit(claim("x@host", 2), true);
    assert_eq!(
        leader.commit_by(claim("x@host", 2), "a0"),
        Refusal::WrongEpoch
    );
    leader.pass(SESSION - TICK, &["y"]);
    assert_eq!(leader.poll("z@host", 0, None), Refusal::None);
    assert_eq!(leader.owners(), "y: a1 | z: a0");
    assert_eq!(leader.poll("x@host", 2, None), Refusal::InstanceTaken);

    leader.quit(claim("z@host", 3), true);
    leader.pass(SESSION, &["y"]);
    assert_eq!(leader.owners(), "y: a0 a1");
}

#[test]
fn an_operator_removes_a_static_member_by_its_instance() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.poll("x@host", 0, None);
    assert_eq!(leader.quit(claim("@other", 0), false), Refusal::NoMember);
    assert_eq!(leader.quit(claim("@host", 0), false), Refusal::None);
    assert_eq!(leader.owners(), "");
}
