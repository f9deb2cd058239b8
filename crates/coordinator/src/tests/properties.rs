//! What holds after any run of joins, leaves, expiries, commits and topic changes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::*;
use crate::wire::Phase;

const MEMBERS: [&str; 6] = ["u", "v", "w", "x", "y", "z"];
const TOPICS: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Debug)]
enum Step {
    Join(&'static str, Vec<&'static str>),
    Leave(&'static str),
    Expire(&'static str),
    /// Releases this many of its revoked partitions.
    Release(&'static str, usize),
    Commit(&'static str, &'static str, u32),
    Grow(&'static str, u32),
    Delete(&'static str),
    Learn,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (member, topic) = (|| select(&MEMBERS), || select(&TOPICS));
    let step = prop_oneof![
        5 => (member(), subsequence(&TOPICS, 1..=3)).prop_map(|(id, topics)| Step::Join(id, topics)),
        1 => member().prop_map(Step::Leave),
        1 => member().prop_map(Step::Expire),
        3 => (member(), 1..9_usize).prop_map(|(id, count)| Step::Release(id, count)),
        3 => (member(), topic(), 0..9_u32).prop_map(|(id, topic, index)| Step::Commit(id, topic, index)),
        2 => (topic(), 1..6_u32).prop_map(|(topic, more)| Step::Grow(topic, more)),
        1 => topic().prop_map(Step::Delete),
        2 => Just(Step::Learn),
    ];
    vec(step, 1..40)
}

impl Leader {
    fn members(&self) -> BTreeMap<String, Member> {
        let group = self.state.groups.get(GROUP);
        group.map(|it| it.members.clone()).unwrap_or_default()
    }

    /// Fails if a partition has two.
    fn owner_of_each(&self) -> BTreeMap<Partition, String> {
        let mut owners = BTreeMap::new();
        for (id, member) in self.members() {
            for partition in member.owned {
                assert_eq!(owners.insert(partition, id.clone()), None);
            }
        }
        owners
    }

    /// With `equal`, every member subscribes to every topic.
    fn take(&mut self, step: &Step, assignor: Assignor, equal: bool) {
        let (before, mut given_up) = (self.owner_of_each(), Partitions::new());
        match *step {
            Step::Join(id, _) if equal => self.join_with(id, &TOPICS, assignor),
            Step::Join(id, ref topics) => self.join_with(id, topics, assignor),
            Step::Leave(id) => drop(self.leave(id)),
            Step::Expire(id) => {
                let alive: Vec<_> = MEMBERS.into_iter().filter(|&other| other != id).collect();
                // Earlier steps' waits must not add up to a release timeout.
                self.term += 1;
                self.state
                    .groups
                    .values_mut()
                    .for_each(|it| it.waits.clear());
                self.stored = self.state.export();
                self.pass(SESSION + TICK, &alive);
                assert_eq!(self.member(id), None);
            }
            Step::Release(id, count) => {
                let revoked = self
                    .member(id)
                    .iter()
                    .flat_map(|it| &it.revoked)
                    .copied()
                    .collect::<Vec<_>>();
                given_up.extend(revoked.into_iter().take(count));
                self.release(id, given_up.clone());
            }
            Step::Commit(id, topic, index) if self.topics.contains_key(topic) => {
                let (name, offset) = (format!("{topic}{index}"), self.count());
                let partition = self.partition(&name);
                let stored = self.commit_as(id, &[&name], offset) == Refusal::None;
                assert_eq!(
                    stored,
                    before.get(&partition).is_some_and(|owner| owner == id)
                );
                assert!(!stored || self.group().offsets[&partition].offset == offset);
            }
            Step::Commit(..) => {}
            Step::Grow(topic, more) => self.grow(topic, more),
            Step::Delete(topic) => drop(self.topics.remove(topic)),
            Step::Learn => self.learn(),
        }
        let after = self.owner_of_each();
        for (partition, owner) in before
            .iter()
            .filter(|(it, owner)| after.get(it) != Some(owner))
        {
            let exists = self.topics.values().any(|it| it.serial == partition.topic);
            assert!(
                given_up.contains(partition) || self.member(owner).is_none() || !exists,
                "{partition:?} was taken from {owner}"
            );
        }
    }

    /// Checks that one pass of releases leaves each subscribed partition with a subscriber, and no other owned.
    fn check_settles(&mut self) {
        self.learn();
        self.settle();
        let (members, mut owners) = (self.members(), self.owner_of_each());
        for topic in self.topics.values() {
            if members
                .values()
                .any(|member| member.subscribes(&topic.name))
            {
                for partition in topic.all() {
                    assert!(members[&owners.remove(&partition).unwrap()].subscribes(&topic.name));
                }
            }
        }
        assert_eq!(owners, BTreeMap::new());
        assert!(members.is_empty() || self.group().phase() == Phase::Stable);
    }

    /// The difference between the most and the fewest that members own, of the partitions that pass `test`.
    fn spread(&self, test: impl Fn(&&Partition) -> bool) -> usize {
        let members = self.members();
        let counts = || {
            members
                .values()
                .map(|it| it.owned.iter().filter(&test).count())
        };
        counts().max().unwrap_or(0) - counts().min().unwrap_or(0)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_partition_never_has_two_owners_and_the_group_always_settles(
        steps in steps(),
        assignor in select(&[Assignor::Sticky, Assignor::Range, Assignor::RoundRobin]),
        equal: bool,
    ) {
        let mut leader = Leader::new(&[("a", 7), ("b", 2)]);
        steps.iter().for_each(|step| leader.take(step, assignor, equal));
        leader.check_settles();
        if equal && assignor == Assignor::Range {
            for topic in leader.topics.values() {
                prop_assert!(leader.spread(|it| it.topic == topic.serial) <= 1);
            }
        } else if equal {
            prop_assert!(leader.spread(|_| true) <= 1);
        }
    }

    #[test]
    fn sticky_leaves_no_partition_with_a_member_that_has_two_more_than_another_subscriber(steps in steps()) {
        let mut leader = Leader::new(&[("a", 7), ("b", 2)]);
        steps.iter().for_each(|step| leader.take(step, Assignor::Sticky, false));
        leader.check_settles();
        let members = leader.members();
        for (partition, owner) in leader.owner_of_each() {
            let topic = leader.name(&partition)[..1].to_owned();
            for other in members.values().filter(|other| other.subscribes(&topic)) {
                prop_assert!(members[&owner].owned.len() <= other.owned.len() + 1);
            }
        }
    }

    #[test]
    fn sticky_moves_no_more_than_it_must(steps in steps()) {
        let mut leader = Leader::new(&[("a", 7), ("b", 2)]);
        for step in &steps {
            let mut before = leader.owner_of_each();
            leader.take(step, Assignor::Sticky, true);
            leader.check_settles();
            let (members, after) = (leader.members(), leader.owner_of_each());
            before.retain(|partition, owner| after.contains_key(partition) && members.contains_key(owner));
            let moved = before.iter().filter(|(it, owner)| after[it] != **owner).count();

            // The fewest moves leave the larger shares with those who had most.
            let had = members.keys().map(|id| before.values().filter(|owner| *owner == id).count());
            let mut had: Vec<_> = had.collect();
            had.sort_unstable_by(|a, b| b.cmp(a));
            let share = |rank| after.len() / had.len() + usize::from(rank < after.len() % had.len());
            let fewest = had.iter().enumerate().map(|(rank, had)| had.saturating_sub(share(rank)));
            prop_assert_eq!(moved, fewest.sum::<usize>());
        }
    }
}
