//! Classic groups.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::wire::{ClassicMember, Forget, JoinGroup, Outcome, Part, Protocol, SyncGroup};

/// A consumer's subscription to the topic "a".
const SUBSCRIPTION: &[u8] = b"\0\0\0\0\0\x01\0\x01a";

impl Leader {
    fn join_request(&mut self, name: &str, protocols: &[&str]) -> JoinGroup {
        let claim = claim(name, 0);
        let protocol = |&name: &&str| Protocol {
            name: name.into(),
            metadata: SUBSCRIPTION.into(),
        };
        JoinGroup {
            is_new: self
                .state
                .groups
                .get(GROUP)
                .is_none_or(|it| !it.classic.contains_key(&claim.member)),
            member: claim.member,
            family: "consumer".into(),
            joiner: Some(ClassicMember {
                instance: claim.instance,
                session_timeout_ms: SESSION.as_millis() as u32,
                rebalance_timeout_ms: RELEASE.as_millis() as u32,
                protocols: protocols.iter().map(protocol).collect(),
                stream: self.count(),
                ..ClassicMember::default()
            }),
            max_members: 3,
            max_bytes: 1000,
            initial_delay_ms: Some(0),
            migration: None,
        }
    }

    fn join_group(&mut self, name: &str, protocols: &[&str]) -> Refusal {
        let join_group = self.join_request(name, protocols);
        self.send(Kind::JoinGroup(join_group))
    }

    fn invite(&mut self, name: &str, protocols: &[&str]) -> Refusal {
        let join_group = self.join_request(name, protocols);
        self.send(Kind::Invite(join_group))
    }

    /// Enters a group that waits a second for more members if it is empty.
    fn join_early(&mut self, name: &str) {
        let join_group = JoinGroup {
            initial_delay_ms: Some(1000),
            ..self.join_request(name, &["range"])
        };
        assert_eq!(self.send(Kind::JoinGroup(join_group)), Refusal::None);
    }

    /// The successor of x@host, which subscribes to the topics "a" and "b".
    fn successor_with_more_topics(&mut self) -> JoinGroup {
        let mut join_group = self.join_request("z@host", &["range"]);
        let joiner = join_group.joiner.as_mut().unwrap();
        joiner.set_topics(&["a".into(), "b".into()], &[]);
        join_group
    }

    fn sync_group(&mut self, name: &str, generation: i32) -> Refusal {
        let members = self.group().classic.keys();
        self.send(Kind::SyncGroup(SyncGroup {
            claim: Some(claim(name, generation)),
            assignments: members
                .map(|id| (id.clone(), format!("for {id}").into()))
                .collect(),
        }))
    }

    /// As in "2 Stable range x: x y", for a generation led by x.
    fn rebalance(&self) -> String {
        let rebalance = self.group().rebalance.as_ref().unwrap();
        let members = self.group().classic.keys();
        let members = String::from_iter(members.map(|id| format!(" {id}")));
        format!(
            "{} {:?} {} {}:{members}",
            rebalance.generation,
            rebalance.stage(),
            rebalance.protocol,
            rebalance.leader
        )
    }

    /// The members x@host and y in generation 2.
    fn pair() -> Self {
        let mut leader = Self::new(&[("a", 2), ("b", 1)]);
        for name in ["x@host", "y", "x@host"] {
            leader.join_group(name, &["range"]);
        }
        leader.sync_group("x", 2);
        assert_eq!(leader.rebalance(), "2 Stable range x: x y");
        leader
    }
}

#[test]
fn a_rebalance_waits_for_every_member_and_then_for_the_leader() {
    let mut leader = Leader::pair();
    leader.join_group("z", &["range"]);
    leader.join_group("x@host", &["range"]);
    assert_eq!(leader.rebalance(), "2 Gathering range x: x y z");
    assert_eq!(leader.commit_by(claim("y", 2), "a0"), Refusal::None);

    leader.join_group("y", &["range"]);
    leader.sync_group("y", 3);
    assert_eq!(leader.rebalance(), "3 Syncing range x: x y z");
    assert_eq!(
        leader.commit_by(claim("y", 2), "a1"),
        Refusal::WrongGeneration
    );
    assert_eq!(leader.commit_by(claim("y", 3), "a1"), Refusal::Rebalancing);
    assert_eq!(leader.commit_by(claim("w", 3), "a1"), Refusal::NoMember);
    assert_eq!(leader.commit(None, &["a1"], 1), Refusal::HasMembers);
    leader.sync_group("x", 3);
    assert_eq!(leader.group().classic["z"].assignment, "for z");
    assert_eq!(leader.offsets(), "a0=1");
}

#[test]
fn only_the_leader_or_a_change_starts_a_rebalance_by_joining_again() {
    let mut leader = Leader::pair();
    leader.join_group("y", &["range"]);
    assert_eq!(leader.rebalance(), "2 Stable range x: x y");
    leader.join_group("y", &["sticky", "range"]);
    assert_eq!(leader.rebalance(), "2 Gathering range x: x y");
    leader.join_group("x@host", &["sticky", "range"]);
    leader.sync_group("x", 3);
    assert_eq!(leader.rebalance(), "3 Stable sticky x: x y");
    leader.join_group("x@host", &["sticky", "range"]);
    assert_eq!(leader.rebalance(), "3 Gathering sticky x: x y");
}

#[test]
fn a_static_successor_gets_the_same_assignment_without_a_rebalance_and_fences_its_predecessor() {
    let mut leader = Leader::pair();
    let join_group = Command::about(
        GROUP,
        Kind::JoinGroup(leader.join_request("z@host", &["range"])),
    );
    let expected = Outcome {
        generation: 2,
        replaced_leader: Some("x".into()),
        ..Outcome::default()
    };
    assert_eq!(leader.state.apply(join_group, 1).unwrap(), expected);
    assert_eq!(leader.rebalance(), "2 Stable range z: y z");
    assert_eq!(leader.group().classic["z"].assignment, "for x");
    assert_eq!(
        leader.commit_by(claim("x@host", 2), "a0"),
        Refusal::InstanceTaken
    );
    assert_eq!(leader.quit(claim("@host", 0), false), Refusal::None);
    assert_eq!(leader.rebalance(), "2 Gathering range z: y");
}

#[test]
fn a_member_that_is_silent_does_not_join_or_does_not_sync_is_dropped() {
    let mut leader = Leader::pair();
    leader.join_group("z", &["range"]);
    leader.pass(SESSION, &["y", "z"]);
    assert_eq!(leader.rebalance(), "2 Gathering range x: y z");
    leader.pass(RELEASE - SESSION, &["y", "z"]);
    assert_eq!(leader.rebalance(), "3 Syncing range z: z");
    leader.pass(RELEASE - TICK, &["z"]);
    assert_eq!(leader.rebalance(), "3 Syncing range z: z");
    leader.pass(TICK, &["z"]);
    assert_eq!(leader.rebalance(), "4 Empty  :");
}

#[test]
fn a_live_group_has_one_protocol_and_an_empty_one_switches_and_keeps_its_offsets() {
    let mut leader = Leader::pair();
    leader.commit_by(claim("y", 2), "a0");
    assert_eq!(leader.join_group("z", &["sticky"]), Refusal::OtherProtocol);
    let connector = JoinGroup {
        family: "connect".into(),
        ..leader.join_request("z", &["range"])
    };
    assert_eq!(
        leader.send(Kind::JoinGroup(connector)),
        Refusal::OtherProtocol
    );
    let join = leader.joining("z", &["a"], Assignor::Sticky);
    assert_eq!(leader.send(Kind::Join(join)), Refusal::OtherProtocol);

    leader.quit(claim("x", 0), false);
    leader.quit(claim("y", 0), false);
    leader.join("z", &["a"]);
    assert_eq!(
        (leader.owners(), leader.offsets()),
        ("z: a0 a1".into(), "a0=1".into())
    );
    assert_eq!(leader.join_group("x", &["range"]), Refusal::OtherProtocol);
}

#[test]
fn members_and_their_metadata_are_limited() {
    let mut leader = Leader::pair();
    let wordy = JoinGroup {
        max_bytes: 40,
        ..leader.join_request("z", &["range"])
    };
    assert_eq!(leader.send(Kind::JoinGroup(wordy)), Refusal::TooManyMembers);
    assert_eq!(leader.join_group("z", &["range"]), Refusal::None);
    assert_eq!(leader.join_group("w", &["range"]), Refusal::TooManyMembers);
}

#[test]
fn only_the_offsets_of_a_topic_without_a_subscriber_are_forgotten() {
    let mut leader = Leader::pair();
    for (topic, refusal) in [("a", Refusal::Subscribed), ("b", Refusal::None)] {
        leader.commit_by(claim("y", 2), &format!("{topic}0"));
        let forget = Forget {
            topic: topic.into(),
            indexes: vec![0],
        };
        assert_eq!(leader.send(Kind::Forget(forget)), refusal);
    }
    assert_eq!(leader.offsets(), "a0=1");
}

#[test]
fn a_static_successor_with_other_topics_starts_a_rebalance_but_not_in_a_log_from_level_3() {
    for (initial_delay_ms, expected) in [
        (Some(0), "2 Gathering range z: y z"),
        (None, "2 Stable range z: y z"),
    ] {
        let mut leader = Leader::pair();
        let join_group = JoinGroup {
            initial_delay_ms,
            ..leader.successor_with_more_topics()
        };
        leader.send(Kind::JoinGroup(join_group));
        assert_eq!(leader.rebalance(), expected);
    }
}

#[test]
fn a_static_member_that_misses_a_rebalance_stays_until_its_session_ends_and_does_not_lead() {
    let mut leader = Leader::pair();
    leader.join_group("z", &["range"]);
    leader.join_group("y", &["range"]);
    leader.pass(RELEASE - TICK, &["x", "y", "z"]);
    assert_eq!(leader.rebalance(), "2 Gathering range x: x y z");
    leader.pass(TICK, &["x", "y", "z"]);
    assert_eq!(leader.rebalance(), "3 Syncing range y: x y z");
    leader.sync_group("y", 3);
    leader.pass(SESSION, &["y", "z"]);
    assert_eq!(leader.rebalance(), "3 Gathering range y: y z");
}

#[test]
fn a_rebalance_that_only_static_members_have_missed_waits_for_one_of_them() {
    let mut leader = Leader::pair();
    leader.quit(claim("y", 0), false);
    leader.pass(2 * RELEASE, &["x"]);
    assert_eq!(leader.rebalance(), "2 Gathering range x: x");
    leader.join_group("x@host", &["range"]);
    assert_eq!(leader.rebalance(), "3 Syncing range x: x");
}

#[test]
fn a_member_that_does_not_ask_for_its_assignment_is_dropped() {
    let mut leader = Leader::pair();
    let member = crate::waits::timed(leader.group(), "y").unwrap();
    leader.timers.await_sync(member, Some(RELEASE), leader.now);
    leader.pass(RELEASE - TICK, &["x", "y"]);
    assert_eq!(leader.rebalance(), "2 Stable range x: x y");
    leader.pass(TICK, &["x", "y"]);
    assert_eq!(leader.rebalance(), "2 Gathering range x: x");
}

#[test]
fn an_empty_group_waits_until_no_member_has_come_for_the_delay_and_no_later_rebalance_does() {
    let (mut leader, second) = (Leader::new(&[]), Duration::from_secs(1));
    leader.join_early("x");
    leader.pass(second - TICK, &[]);
    leader.join_early("y");
    leader.pass(second - TICK, &[]);
    assert_eq!(leader.rebalance(), "0 Gathering  : x y");
    leader.pass(TICK, &[]);
    assert_eq!(leader.rebalance(), "1 Syncing range x: x y");
    for name in ["z", "x", "y"] {
        leader.join_early(name);
    }
    assert_eq!(leader.rebalance(), "2 Syncing range x: x y z");
}

#[test]
fn an_empty_group_waits_three_seconds_for_a_member_that_has_only_been_invited() {
    let mut leader = Leader::new(&[]);
    leader.invite("y", &["range"]);
    leader.join_early("x");
    leader.pass(Duration::from_secs(3) - TICK, &[]);
    assert_eq!(leader.rebalance(), "0 Gathering  : x");
    leader.pass(TICK, &[]);
    assert_eq!(leader.rebalance(), "1 Syncing range x: x");
}

#[test]
fn an_invitation_starts_no_rebalance_and_holds_one_up_until_it_is_used_given_back_or_expired() {
    type End = fn(&mut Leader);
    let ends: [(End, &str); 3] = [
        (|it| _ = it.join_group("z", &["range"]), "x y z"),
        (|it| _ = it.quit(claim("z", 0), false), "x y"),
        (|it| it.pass(SESSION, &["x", "y"]), "x y"),
    ];
    for (end, members) in ends {
        let mut leader = Leader::pair();
        assert_eq!(leader.invite("z", &["sticky"]), Refusal::OtherProtocol);
        assert_eq!(leader.invite("z", &["range"]), Refusal::None);
        assert_eq!(leader.invite("w", &["range"]), Refusal::TooManyMembers);
        assert_eq!(leader.rebalance(), "2 Stable range x: x y");
        leader.join_group("x@host", &["range"]);
        leader.join_group("y", &["range"]);
        assert_eq!(leader.rebalance(), "2 Gathering range x: x y");
        end(&mut leader);
        assert_eq!(leader.rebalance(), format!("3 Syncing range x: {members}"));
    }
}

#[test]
fn a_kafka_transaction_that_names_no_member_is_kept_out_only_by_a_member_with_a_stream() {
    let send = |leader: &mut Leader, partition: &str, from_kafka| {
        leader.send(Kind::Commit(Commit {
            topics: vec![leader.topics[&partition[..1]].clone()],
            offsets: vec![Offset {
                partition: Some(leader.partition(partition)),
                ..Offset::default()
            }],
            part: Some(Part::default()),
            from_kafka,
            ..Commit::default()
        }))
    };
    let mut leader = Leader::pair();
    assert_eq!(send(&mut leader, "a0", false), Refusal::HasMembers);
    assert_eq!(send(&mut leader, "a0", true), Refusal::None);

    let mut leader = Leader::new(&[("a", 1), ("b", 1)]);
    leader.join("x", &["a"]);
    assert_eq!(send(&mut leader, "a0", true), Refusal::HasMembers);
    assert_eq!(send(&mut leader, "b0", true), Refusal::None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_generation_has_a_leader_that_joined_it_and_a_silent_group_ends_up_empty(
        steps in prop::collection::vec((0..8, select(&["w", "x", "y@host", "z@host"])), 1..40),
    ) {
        let mut leader = Leader::pair();
        for (step, name) in steps {
            let before = leader.group().rebalance.clone().unwrap();
            match step {
                0 if !name.contains('@') => _ = leader.invite(name, &["range"]),
                1 => _ = leader.quit(claim(name, 0), false),
                2 => _ = leader.sync_group(&before.leader, before.generation),
                3 => leader.pass(RELEASE, &["w", "x", "y", "z"]),
                _ => {
                    let join_group = leader.join_request(name, &["range"]);
                    leader.send(Kind::JoinGroup(JoinGroup { initial_delay_ms: Some(500), ..join_group }));
                }
            }
            let (group, rebalance) = (leader.group(), leader.group().rebalance.as_ref().unwrap());
            prop_assert!(rebalance.generation >= before.generation);
            prop_assert!(group.classic.len() + group.invited.len() <= 3);
            prop_assert!(group.classic.values().filter(|it| it.instance.is_some()).count() <= 1);
            if !group.is_empty() && !group.is_gathering() {
                prop_assert!(!group.classic[&rebalance.leader].absent);
                prop_assert!(group.classic.values().all(|it| it.joined_generation == rebalance.generation));
            }
        }
        leader.pass(SESSION + TICK, &[]);
        prop_assert!(leader.group().is_empty() && leader.group().invited.is_empty());
    }
}
