//! Computes a group's target assignment.
//!
//! Every replica runs the assignor as it applies a command, so a change to any result needs a new cluster level.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::member::{Member, Partitions};
use crate::wire::{Assignor, Partition, Topic};

/// Some partitions of a topic, and the places of its subscribers among the members. There is at least one subscriber.
type Subscribed<'a> = (Vec<Partition>, &'a [usize]);

/// The assignor that most members ask for. The longest-standing member breaks a tie.
pub fn elect<'a>(members: impl Iterator<Item = &'a Member>) -> Assignor {
    let mut votes = BTreeMap::new();
    for member in members.filter(|it| !it.profile.abstains) {
        let (count, first) = votes
            .entry(member.profile.assignor())
            .or_insert((0, Reverse(member.joined)));
        (*count, *first) = (*count + 1, Reverse(member.joined).max(*first));
    }
    let winner = votes.into_iter().max_by_key(|(_, votes)| *votes);
    winner.map(|(assignor, _)| assignor).unwrap_or_default()
}

/// Puts members, with their ids, in the order in which they joined.
///
/// Where there are Kafka's consumers, `range` has Kafka's order: static members by instance id, then the rest by id.
pub fn sort_members(assignor: Assignor, members: &mut [(&String, &mut Member)]) {
    if assignor == Assignor::Range && members.iter().any(|(_, it)| it.reconciles()) {
        members.sort_by_cached_key(|&(id, ref member)| {
            let instance = member.polling.as_ref().and_then(|it| it.instance.clone());
            (instance.is_none(), instance, id)
        });
    } else {
        members.sort_by_key(|(_, member)| member.joined);
    }
}

/// The target of each of `members`, in the order that [`sort_members`] gave them.
pub fn assign<'a>(
    assignor: Assignor,
    members: &[&Member],
    topics: impl Iterator<Item = &'a Topic>,
) -> Vec<Partitions> {
    let subscribed = topics.filter_map(|topic| {
        let subscribers: Vec<_> = (0..members.len())
            .filter(|&place| members[place].subscribes(&topic.name))
            .collect();
        (!subscribers.is_empty()).then_some((topic, subscribers))
    });
    let topics = Vec::from_iter(subscribed);
    let mut targets = vec![Vec::new(); members.len()];
    // Draining partitions are shared apart, or a member could be left with only those.
    for drain in [false, true] {
        let topics = Vec::from_iter(topics.iter().map(|(topic, subscribers)| {
            let partitions = topic
                .all()
                .filter(|it| drain == (it.index + topic.draining >= topic.partitions));
            (partitions.collect(), &subscribers[..])
        }));
        match assignor {
            Assignor::Sticky => sticky(&topics, members, &mut targets),
            Assignor::Range => range(&topics, &mut targets),
            Assignor::RoundRobin => round_robin(&topics, &mut targets),
        }
    }
    targets.into_iter().map(Partitions::from_iter).collect()
}

/// Each topic in consecutive ranges, so that topics of one size are split alike.
fn range(topics: &[Subscribed], targets: &mut [Vec<Partition>]) {
    for (partitions, subscribers) in topics {
        let (mut partitions, count) = (partitions.iter().copied(), partitions.len());
        for (rank, &member) in subscribers.iter().enumerate() {
            let portion = count / subscribers.len() + usize::from(rank < count % subscribers.len());
            targets[member].extend(partitions.by_ref().take(portion));
        }
    }
}

/// All partitions assigned in turn, passing over members that do not subscribe.
fn round_robin(topics: &[Subscribed], targets: &mut [Vec<Partition>]) {
    let mut turn = 0;
    for (partitions, subscribers) in topics {
        for &partition in partitions {
            let rank = subscribers.partition_point(|&member| member < turn);
            let member = subscribers[rank % subscribers.len()];
            targets[member].push(partition);
            turn = member + 1;
        }
    }
}

/// The partitions of topics that have the same subscribers, among whom any of them may move.
#[derive(Default)]
struct Pool {
    free: Vec<Partition>,
    /// By subscriber. A subscriber's last partition is the first to be taken away.
    assigned: BTreeMap<usize, Vec<Partition>>,
}

/// Keeps the last targets, assigns free partitions to the members with the fewest, and then evens out the rest.
fn sticky(topics: &[Subscribed], members: &[&Member], targets: &mut [Vec<Partition>]) {
    let mut holders = HashMap::new();
    for (place, member) in members.iter().enumerate() {
        holders.extend(member.target.iter().map(|&partition| (partition, place)));
    }
    let mut loads = vec![0; members.len()];
    // The pools with the least choice come first.
    let mut pools = BTreeMap::<_, Pool>::new();
    for (partitions, subscribers) in topics {
        let pool = pools.entry((subscribers.len(), subscribers)).or_default();
        for &partition in partitions {
            match holders.get(&partition) {
                Some(&holder) if subscribers.binary_search(&holder).is_ok() => {
                    pool.assigned.entry(holder).or_default().push(partition);
                    loads[holder] += 1;
                }
                _ => pool.free.push(partition),
            }
        }
    }
    for ((_, subscribers), pool) in &mut pools {
        for (&holder, portion) in &mut pool.assigned {
            // A partition that has not arrived yet can be sent elsewhere without stopping anybody.
            let Member { owned, revoked, .. } = members[holder];
            portion.sort_by_cached_key(|partition| {
                !owned.contains(partition) || revoked.contains(partition)
            });
        }
        pool.assign_free(subscribers, &mut loads);
    }
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for ((_, subscribers), pool) in &mut pools {
            moved |= pool.even_out(subscribers, &mut loads);
        }
    }
    for (member, portion) in pools.into_values().flat_map(|pool| pool.assigned) {
        targets[member].extend(portion);
    }
}

fn by_load(members: &[usize], loads: &[usize]) -> BTreeSet<(usize, usize)> {
    let entries = members.iter().map(|&member| (loads[member], member));
    entries.collect()
}

impl Pool {
    fn assign_free(&mut self, subscribers: &[usize], loads: &mut [usize]) {
        let mut takers = by_load(subscribers, loads);
        for partition in self.free.drain(..) {
            let (_, taker) = takers.pop_first().expect("a pool has a subscriber");
            self.assigned.entry(taker).or_default().push(partition);
            loads[taker] += 1;
            takers.insert((loads[taker], taker));
        }
    }

    /// Moves partitions from the fullest to the emptiest while they differ by two. Returns whether any moved.
    fn even_out(&mut self, subscribers: &[usize], loads: &mut [usize]) -> bool {
        let mut takers = by_load(subscribers, loads);
        let mut givers = takers.clone();
        let mut moved = false;
        while let Some((most, giver)) = givers.pop_last()
            && let Some(&(least, taker)) = takers.first()
            && most > least + 1
        {
            let Some(partition) = self.assigned.get_mut(&giver).and_then(Vec::pop) else {
                continue;
            };
            self.assigned.entry(taker).or_default().push(partition);
            for (member, load) in [(giver, most - 1), (taker, least + 1)] {
                for order in [&mut takers, &mut givers] {
                    order.remove(&(loads[member], member));
                    order.insert((load, member));
                }
                loads[member] = load;
            }
            moved = true;
        }
        moved
    }
}
