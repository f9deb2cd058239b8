//! What a group does, step by step.

use super::*;
use crate::timers::GRACE;
use crate::wire::{Delete, Phase};

#[test]
fn a_partition_moves_only_once_it_is_released_and_the_others_stay() {
    let mut leader = Leader::new(&[("a", 4)]);
    leader.join("x", &["a"]);
    assert_eq!(leader.owners(), "x: a0 a1 a2 a3");
    leader.join("y", &["a"]);
    assert_eq!(leader.owners(), "x: a0 a1 a2! a3! | y:");
    assert_eq!(leader.group().phase(), Phase::Rebalancing);

    assert_eq!(leader.commit_as("x", &["a3"], 7), Refusal::None);
    leader.release("x", ["a0", "a3"].map(|it| leader.partition(it)).into());
    assert_eq!(leader.owners(), "x: a0 a1 a2! | y: a3");
    assert_eq!(leader.commit_as("x", &["a0", "a3"], 9), Refusal::NotOwner);
    assert_eq!(leader.offsets(), "a3=7");

    leader.settle();
    assert_eq!(leader.group().phase(), Phase::Stable);
    leader.leave("x");
    assert_eq!(leader.owners(), "y: a0 a1 a2 a3");
    leader.leave("y");
    assert_eq!(
        (leader.group().phase(), leader.offsets()),
        (Phase::Empty, "a3=7".into())
    );
}

#[test]
fn a_revocation_is_not_taken_back_when_its_cause_leaves() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.join("x", &["a"]);
    leader.join("y", &["a"]);
    leader.leave("y");
    assert_eq!(leader.owners(), "x: a0 a1!");
    leader.settle();
    assert_eq!(leader.owners(), "x: a0 a1");
}

#[test]
fn each_assignor_shares_several_topics_in_its_own_way() {
    let cases = [
        (Assignor::Range, "x: a0 a1 b0 b1 | y: a2 b2 | z: c0"),
        (Assignor::RoundRobin, "x: a0 a2 b1 | y: a1 b0 b2 | z: c0"),
        (Assignor::Sticky, "x: a0 a1 a2 | y: b0 b1 b2 | z: c0"),
    ];
    for (assignor, expected) in cases {
        let mut leader = Leader::new(&[("a", 3), ("b", 3), ("c", 1)]);
        leader.join_with("x", &["a", "b"], assignor);
        leader.join_with("y", &["a", "b"], assignor);
        leader.join_with("z", &["c"], assignor);
        leader.settle();
        assert_eq!(leader.owners(), expected, "{assignor:?}");
    }
}

#[test]
fn the_assignor_is_the_one_that_most_ask_for_or_else_the_oldest() {
    let mut leader = Leader::new(&[("a", 3)]);
    leader.join_with("z", &["a"], Assignor::Range);
    leader.join_with("y", &["a"], Assignor::RoundRobin);
    assert_eq!(leader.group().assignor(), Assignor::Range);
    leader.join_with("x", &["a"], Assignor::RoundRobin);
    assert_eq!(leader.group().assignor(), Assignor::RoundRobin);
}

#[test]
fn a_group_follows_its_topics_and_reads_what_is_new_from_the_start() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a", "b"]);
    leader.grow("a", 1);
    leader.grow("b", 1);
    leader.learn();
    assert_eq!(
        (leader.owners(), leader.offsets()),
        ("x: a0 a1 b0".into(), "a1=0 b0=0".into())
    );

    leader.commit_as("x", &["a0", "b0"], 5);
    leader.topics.remove("a");
    leader.topics.remove("b");
    leader.grow("b", 1);
    leader.learn();
    assert_eq!(
        (leader.owners(), leader.offsets()),
        ("x: b0".into(), "b0=0".into())
    );
}

#[test]
fn a_copy_of_the_metadata_that_is_behind_deletes_nothing() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.commit(None, &["a0"], 5);
    let serial = leader.topics["a"].serial;
    assert_eq!(leader.state.news(|_| None, |_, _| false), []);
    assert_eq!(leader.state.news(|_| None, |_, it| it == serial).len(), 1);
}

#[test]
fn only_the_latest_attachment_and_its_latest_command_count() {
    let mut leader = Leader::new(&[("a", 1)]);
    let first = leader.joining("x", &["a"], Assignor::Sticky);
    for _repeat in 0..2 {
        assert_eq!(leader.send(Kind::Join(first.clone())), Refusal::None);
    }
    let twin = Join {
        stream: 999,
        ..first.clone()
    };
    assert_eq!(leader.send(Kind::Join(twin)), Refusal::Superseded);

    let (overtaken, latest) = (leader.sender("x"), leader.sender("x"));
    for _repeat in 0..2 {
        assert_eq!(
            leader.commit(Some(latest.clone()), &["a0"], 9),
            Refusal::None
        );
    }
    assert_eq!(
        leader.commit(Some(overtaken), &["a0"], 5),
        Refusal::Superseded
    );

    let (old, epoch) = (leader.sender("x"), leader.member("x").unwrap().epoch);
    leader.join("x", &["a"]);
    assert_eq!(leader.member("x").unwrap().epoch, epoch);
    assert_eq!(
        leader.commit(Some(old.clone()), &["a0"], 1),
        Refusal::Superseded
    );
    assert_eq!(leader.send(Kind::Leave(old)), Refusal::Superseded);
    assert_eq!(leader.send(Kind::Join(first)), Refusal::Superseded);
    assert_eq!(
        (leader.owners(), leader.offsets()),
        ("x: a0".into(), "a0=9".into())
    );
}

#[test]
fn a_silent_member_expires_at_its_session_timeout_and_cannot_come_back() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.join("x", &["a"]);
    leader.join("y", &["a"]);
    leader.settle();
    leader.pass(SESSION - TICK, &["y"]);
    assert_eq!(leader.owners(), "x: a0 | y: a1");
    leader.pass(TICK, &["y"]);
    assert_eq!(leader.owners(), "y: a0 a1");

    assert_eq!(leader.commit_as("x", &["a0"], 1), Refusal::NoMember);
    let resume = Join {
        resume: true,
        ..leader.joining("x", &["a"], Assignor::Sticky)
    };
    assert_eq!(leader.send(Kind::Join(resume)), Refusal::NoMember);
}

#[test]
fn a_broken_stream_has_a_second_to_attach_again() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a"]);
    let cut = |leader: &mut Leader| {
        let member = crate::waits::timed(leader.group(), "x").unwrap();
        leader.timers.cut_short(member, leader.now);
        // A watch that was on its way does not undo that.
        leader.pass(GRACE - TICK, &["x"]);
        assert_eq!(leader.owners(), "x: a0");
    };
    cut(&mut leader);
    leader.join("x", &["a"]);
    leader.pass(GRACE * 3, &[]);
    cut(&mut leader);
    leader.pass(TICK, &[]);
    assert_eq!(leader.owners(), "");
}

#[test]
fn a_live_member_that_keeps_a_revoked_partition_expires_at_its_release_timeout() {
    let mut leader = Leader::new(&[("a", 2)]);
    leader.join("x", &["a"]);
    leader.pass(RELEASE * 2, &["x"]);
    leader.join("y", &["a"]);
    leader.pass(RELEASE - TICK, &["x", "y"]);
    assert_eq!(leader.owners(), "x: a0 a1! | y:");
    leader.pass(TICK, &["x", "y"]);
    assert_eq!(leader.owners(), "y: a0 a1");
}

#[test]
fn a_new_leader_goes_on_from_the_stored_silence_and_voids_the_old_ones_expiry() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a"]);
    leader.pass(SESSION - TICK, &[]);
    let late = leader.timers.expiries(&leader.state, 1, leader.now + TICK);
    let member = crate::waits::timed(leader.group(), "x").unwrap();
    assert!(!leader.timers.renew(member, Duration::ZERO, leader.now));

    (leader.term, leader.now) = (2, leader.now + TICK);
    assert_eq!(leader.apply(late[0].clone()), Refusal::Superseded);
    leader.pass(Duration::from_secs(1) - TICK, &[]);
    assert_eq!(leader.owners(), "x: a0");
    leader.pass(TICK, &[]);
    assert_eq!(leader.owners(), "");
}

#[test]
fn session_and_release_timeouts_run_out_however_often_the_leader_changes() {
    for (alive, timeout) in [(&["y"][..], SESSION), (&["x", "y"], RELEASE)] {
        let mut leader = Leader::new(&[("a", 2)]);
        leader.join("x", &["a"]);
        leader.join("y", &["a"]);
        let tenure = Duration::from_secs(2);
        for _ in 0..timeout.as_secs() / tenure.as_secs() {
            assert_eq!(leader.owners(), "x: a0 a1! | y:");
            (leader.term, leader.timers) = (leader.term + 1, Timers::default());
            leader.pass(tenure, alive);
        }
        assert_eq!(leader.owners(), "y: a0 a1");
    }
}

#[test]
fn a_member_that_is_heard_again_has_no_lease_until_the_end_of_its_silence_is_stored() {
    let mut leader = Leader::new(&[("a", 1)]);
    let gets_lease = |leader: &mut Leader| {
        let member = crate::waits::timed(leader.group(), "x").unwrap();
        leader.timers.renew(member, Duration::ZERO, leader.now)
    };
    leader.join("x", &["a"]);
    leader.pass(SESSION / 2, &[]);
    assert!(!gets_lease(&mut leader));
    leader.pass(Duration::ZERO, &["x"]);
    assert!(gets_lease(&mut leader));

    (leader.term, leader.timers) = (2, Timers::default());
    leader.pass(SESSION - TICK, &[]);
    assert_eq!(leader.owners(), "x: a0");
}

#[test]
fn a_leader_that_was_paused_expires_nobody_for_it() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a"]);
    leader.pass(TICK, &["x"]);
    leader.now += SESSION * 10;
    leader.pass(SESSION / 2, &[]);
    assert_eq!(leader.owners(), "x: a0");
}

#[test]
fn only_an_empty_group_is_changed_from_outside() {
    let mut leader = Leader::new(&[("a", 1)]);
    assert_eq!(
        leader.send(Kind::Delete(Delete::default())),
        Refusal::NoGroup
    );
    assert_eq!(leader.commit(None, &["a0"], 3), Refusal::None);
    leader.join("x", &["a"]);
    assert_eq!(leader.commit(None, &["a0"], 1), Refusal::HasMembers);
    assert_eq!(
        leader.send(Kind::Delete(Delete::default())),
        Refusal::HasMembers
    );
    leader.leave("x");
    assert_eq!(leader.send(Kind::Delete(Delete::default())), Refusal::None);
    assert_eq!(leader.stored, StateKeys::new());
}

#[test]
fn groups_and_members_are_limited() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a"]);
    let join = Join {
        max_members: 1,
        ..leader.joining("y", &["a"], Assignor::Sticky)
    };
    assert_eq!(
        leader.send(Kind::Join(join.clone())),
        Refusal::TooManyMembers
    );
    let other = Command {
        max_groups: 1,
        time_ms: 1,
        ..Command::about("other", Kind::Join(join))
    };
    assert_eq!(leader.apply(other), Refusal::TooManyGroups);
}

#[test]
fn an_unknown_command_or_key_stops_the_replica() {
    assert!(State::default().apply(Command::default(), 1).is_err());
    assert!(State::restore(&[("g\0?".into(), "".into())].into()).is_err());
}

#[test]
fn a_group_is_idle_from_when_its_last_member_left_and_is_not_deleted_if_it_was_used_since() {
    let mut leader = Leader::new(&[("a", 1)]);
    let delete_if_idle_before = |leader: &mut Leader, time_ms| {
        leader.send(Kind::Delete(Delete {
            only_vacant: false,
            idle_before_ms: Some(time_ms),
        }))
    };
    leader.commit(None, &["a0"], 3);
    leader.join("x", &["a"]);
    assert_eq!(leader.state.idle_groups(i64::MAX, i64::MAX), []);
    let leave = Kind::Leave(leader.sender("x"));
    leader.apply(Command {
        time_ms: 100,
        ..Command::about(GROUP, leave)
    });
    leader.grow("a", 1);
    leader.learn();
    assert_eq!(leader.state.idle_groups(100, i64::MAX), []);
    assert_eq!(leader.state.idle_groups(101, 0).len(), 1);
    assert_eq!(delete_if_idle_before(&mut leader, 100), Refusal::HasMembers);
    assert_eq!(delete_if_idle_before(&mut leader, 101), Refusal::None);
    assert_eq!(leader.stored, StateKeys::new());
}

#[test]
fn draining_partitions_are_shared_apart_and_a_freed_ones_successor_starts_at_its_end() {
    let mut leader = Leader::new(&[("a", 4)]);
    leader.join_with("x", &["a"], Assignor::Range);
    leader.join_with("y", &["a"], Assignor::Range);
    leader.settle();
    leader.commit_as("y", &["a3"], 4);
    let mut change = |layout_epoch, partitions, draining, frees| {
        let (topic, initial_offsets) = (leader.topics.get_mut("a").unwrap(), vec![0, 0, 7, 9]);
        *topic = Topic {
            layout_epoch,
            partitions,
            draining,
            frees,
            initial_offsets,
            ..topic.clone()
        };
        leader.learn();
        leader.settle();
        (leader.owners(), leader.offsets())
    };
    assert_eq!(change(2, 4, 2, 0).0, "x: a0 a2 | y: a1 a3");
    let (owners, offsets) = change(2, 2, 0, 1);
    assert!(
        owners == "x: a0 | y: a1" && !offsets.contains("a3"),
        "{owners}, {offsets}"
    );
    assert!(change(3, 4, 0, 1).1.ends_with("a2=7 a3=9"));
}
