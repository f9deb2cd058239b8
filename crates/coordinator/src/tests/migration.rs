//! A group that changes its protocol while it runs. `clients` are models of Kafka's consumers.

mod clients;

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use self::clients::{Client, Style};
use super::*;
use crate::wire::{Expire, Phase};

const SLOTS: usize = 4;

#[derive(Clone, Debug)]
enum Step {
    /// The client in a slot makes its next request.
    Advance(usize),
    /// The same, but the answer is lost.
    LoseAnswer(usize),
    /// The slot's client stops, cleanly or not, and one of this style starts, static or not.
    Restart(usize, bool, Style, bool),
    ExpireStopped,
    Grow,
    /// Another leader takes over, from a snapshot.
    Elect,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let style = select(&[
        Style::Eager,
        Style::Cooperative,
        Style::Cooperative,
        Style::Polling,
    ]);
    let restart = (0..SLOTS, any::<bool>(), style, any::<bool>());
    let step = prop_oneof![
        60 => (0..SLOTS).prop_map(Step::Advance),
        3 => (0..SLOTS).prop_map(Step::LoseAnswer),
        6 => restart.prop_map(|(slot, cleanly, style, fixed)| Step::Restart(slot, cleanly, style, fixed)),
        3 => Just(Step::ExpireStopped),
        1 => Just(Step::Grow),
        1 => Just(Step::Elect),
    ];
    vec(step, 50..200)
}

/// A group with the topic "a", and the clients that are running.
struct World {
    leader: Leader,
    clients: BTreeMap<usize, Client>,
}

impl World {
    fn settled(partitions: u32, styles: &[Style], is_static: bool) -> Self {
        let mut world = Self {
            leader: Leader::new(&[("a", partitions)]),
            clients: BTreeMap::new(),
        };
        for (slot, &style) in styles.iter().enumerate() {
            world.take(&Step::Restart(slot, true, style, is_static));
        }
        world.settle();
        world
    }

    fn take(&mut self, step: &Step) {
        let leader = &mut self.leader;
        match *step {
            Step::Advance(slot) | Step::LoseAnswer(slot) => {
                if let Some(client) = self.clients.get_mut(&slot) {
                    client.advance(leader, matches!(step, Step::LoseAnswer(_)));
                }
            }
            Step::Restart(slot, cleanly, style, is_static) => {
                let instance = is_static.then(|| format!("host-{slot}"));
                let client = Client::new(format!("m{}", leader.count()), instance, style);
                if let Some(stopped) = self.clients.insert(slot, client).filter(|_| cleanly) {
                    stopped.close(leader);
                }
            }
            Step::ExpireStopped => self.expire_stopped(),
            Step::Grow => {
                leader.grow("a", 1);
                leader.learn();
            }
            Step::Elect => {
                leader.state = State::restore(&leader.stored).unwrap();
                leader.term += 1;
            }
        }
        self.held();
    }

    fn expire_stopped(&mut self) {
        let group = self
            .leader
            .state
            .groups
            .get(GROUP)
            .cloned()
            .unwrap_or_default();
        for member in group.members.into_keys().chain(group.classic.into_keys()) {
            if self.clients.values().all(|it| it.claim.member != member) {
                let expire = Expire {
                    member,
                    term: self.leader.term,
                    ..Expire::default()
                };
                assert_eq!(self.leader.send(Kind::Expire(expire)), Refusal::None);
            }
        }
    }

    /// The partitions that clients are reading. It fails if two read the same.
    fn held(&self) -> Partitions {
        let mut held = Partitions::new();
        for &partition in self.clients.values().flat_map(|it| &it.holds) {
            assert!(
                held.insert(partition),
                "{partition:?} has two owners: {:#?}",
                self.clients
            );
        }
        held
    }

    /// While the coordinator assigns, a client can commit what it reads, and no other client can.
    fn check_commits(&mut self) {
        if self
            .leader
            .state
            .groups
            .get(GROUP)
            .is_none_or(|it| it.rebalance.is_some())
        {
            return;
        }
        for owner in self.clients.values().filter(|it| !it.awaits_rebalance()) {
            let Some(partition) = owner.holds.last() else {
                continue;
            };
            for client in self.clients.values() {
                let name = format!("a{}", partition.index);
                let refusal = self.leader.commit_by(client.claim.clone(), &name);
                let (is_stored, group) = (refusal == Refusal::None, self.leader.group());
                assert_eq!(
                    is_stored,
                    client.claim == owner.claim,
                    "{name}: {refusal:?} for {client:?} in {group:?}"
                );
            }
        }
    }

    /// Lets every client run, and checks that they come to read every partition under the protocol that suits them.
    fn settle(&mut self) {
        self.expire_stopped();
        for slot in (0..SLOTS).cycle().take(30 * SLOTS) {
            self.take(&Step::Advance(slot));
        }
        assert_eq!(self.held(), self.leader.topics["a"].all().collect());
        let group = self.leader.group();
        assert_eq!(group.phase(), Phase::Stable);
        let is_classic = self.clients.values().all(|it| it.style != Style::Polling);
        assert_eq!(group.rebalance.is_some(), is_classic);
    }

    fn advance(&mut self, slots: &[usize]) {
        slots
            .iter()
            .for_each(|&slot| self.take(&Step::Advance(slot)));
    }

    fn shares(&self) -> Vec<Partitions> {
        self.clients.values().map(|it| it.holds.clone()).collect()
    }
}

#[test]
fn a_partition_that_a_cooperative_member_is_still_giving_up_is_not_free_after_an_upgrade() {
    let mut world = World::settled(2, &[Style::Cooperative], false);
    world.take(&Step::Restart(1, true, Style::Cooperative, false));
    // The second joins, the first hears of it and joins, and then assigns one partition to itself and none to the other.
    world.advance(&[1, 0, 0, 0, 0]);
    assert_eq!(
        (world.leader.group().phase(), world.held().len()),
        (Phase::Stable, 2)
    );
    world.take(&Step::Restart(2, true, Style::Polling, false));
    world.advance(&[2, 2, 1, 1, 1, 1, 1, 1]);
    assert_eq!(
        Vec::from_iter(world.shares().iter().map(BTreeSet::len)),
        [2, 0, 0]
    );
    world.settle();
}

#[test]
fn a_static_member_changes_its_protocol_without_disturbing_the_others() {
    let mut world = World::settled(4, &[Style::Eager, Style::Eager], true);
    let (shares, generation) = (world.shares(), world.clients[&0].claim.epoch);
    world.take(&Step::Restart(1, true, Style::Polling, true));
    world.advance(&[1]);
    world.settle();
    assert_eq!(
        (world.shares(), world.clients[&0].claim.epoch),
        (shares, generation)
    );
}

#[test]
fn a_group_whose_assignments_the_coordinator_could_not_carry_on_is_not_upgraded() {
    let with_user_data = b"\0\0\0\0\0\0\0\0\0\x01x";
    let the_others_partition = b"\0\0\0\0\0\x01\0\x01a\0\0\0\x02\0\0\0\0\0\0\0\x01\xff\xff\xff\xff";
    for assignment in [&with_user_data[..], the_others_partition, b"\0\0\0"] {
        let mut leader = World::settled(2, &[Style::Eager, Style::Eager], false).leader;
        let group = leader.state.groups.get_mut(GROUP).unwrap();
        group.classic.values_mut().next().unwrap().assignment = assignment.to_vec().into();
        leader.stored = leader.state.export();
        let poll = leader.upgrading(claim("x", 0), &Partitions::new());
        assert_eq!(leader.send(Kind::Poll(poll)), Refusal::OtherProtocol);
    }
}

#[test]
fn an_upgrade_whose_topics_were_looked_up_before_the_last_rebalance_is_refused() {
    let mut world = World::settled(2, &[Style::Eager], false);
    let poll = world.leader.upgrading(claim("x", 0), &Partitions::new());
    world.take(&Step::Restart(1, true, Style::Eager, false));
    world.settle();
    assert_eq!(world.leader.send(Kind::Poll(poll)), Refusal::Rebalancing);
}

#[test]
fn a_classic_member_that_is_heard_but_never_joins_again_is_removed() {
    let mut world = World::settled(3, &[Style::Eager, Style::Polling, Style::Polling], false);
    world.clients.remove(&2).unwrap().close(&mut world.leader);
    world.advance(&[1, 1]);
    let [classic, polling] = [0, 1].map(|slot| world.clients[&slot].claim.member.clone());
    world.leader.pass(RELEASE - TICK, &[&classic, &polling]);
    assert!(world.leader.member(&classic).is_some());
    world.leader.pass(TICK, &[&classic, &polling]);
    assert_eq!(world.leader.member(&classic), None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 300,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_partition_has_two_owners_and_no_classic_member_is_fenced_as_members_change_their_protocol(
        steps in steps(),
        style in select(&[Style::Eager, Style::Cooperative, Style::Polling]),
        is_static: bool,
    ) {
        let mut world = World::settled(5, &[style; 2], is_static);
        for (count, step) in steps.iter().enumerate() {
            world.take(step);
            if count % 20 == 0 {
                world.check_commits();
            }
        }
        world.settle();
    }
}
