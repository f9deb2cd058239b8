use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn hosts(ids: impl IntoIterator<Item = u32>, rack: impl Fn(u32) -> String) -> Hosts {
    let host = |id| Host {
        rack: rack(id),
        is_up: true,
        is_full: false,
    };
    ids.into_iter().map(|id| (NodeId(id), host(id))).collect()
}

/// Topics of these sizes, all on nodes 0 to 2 and led by node 0.
fn families(sizes: &[usize], replicas: usize) -> Vec<Family> {
    let mut ids = (0..).map(GroupId);
    let family = |&size: &usize| {
        let placed = |id| Placed {
            id,
            nodes: [0, 1, 2].map(NodeId).into(),
            is_moving: false,
        };
        Family {
            replicas,
            groups: ids.by_ref().take(size).map(placed).collect(),
            is_assigned: false,
        }
    };
    sizes.iter().map(family).collect()
}

/// Makes moves, a few at a time, until none is left. Returns how many replicas were made.
fn settle(hosts: &Hosts, families: &mut [Family], balancing: bool) -> usize {
    let mut made = 0;
    for _ in 0..1000 {
        let mut moves = move_replicas(hosts, families, balancing, &mut 4);
        assert!(moves.len() <= 4);
        if moves.is_empty() {
            moves = move_leaders(families, 4);
        }
        if moves.is_empty() {
            return made;
        }
        for group in families.iter_mut().flat_map(|it| &mut it.groups) {
            if let Some(moved) = moves.iter().find(|it| it.id == group.id) {
                made += moved
                    .nodes
                    .iter()
                    .filter(|it| !group.nodes.contains(it))
                    .count();
                group.nodes.clone_from(&moved.nodes);
            }
        }
    }
    panic!("the moves never end");
}

fn unevenness<'a>(
    hosts: &Hosts,
    groups: impl IntoIterator<Item = &'a Placed>,
    ranks: usize,
) -> i64 {
    let tally = Tally::of(groups, ranks);
    let counts = hosts.keys().map(|&node| tally.at(node));
    counts.clone().max().unwrap() - counts.min().unwrap()
}

#[test]
fn replicas_that_were_placed_by_hand_move_only_off_a_node_that_leaves() {
    let mut families = families(&[20], 3);
    families[0].is_assigned = true;
    let placed = families[0].groups.clone();
    settle(&hosts(0..5, |_| String::new()), &mut families, true);
    assert_eq!(families[0].groups, placed);
    assert_eq!(
        settle(&hosts(1..5, |_| String::new()), &mut families, true),
        20
    );
}

#[test]
fn two_more_nodes_get_their_share_and_no_more_is_copied() {
    let (hosts, mut families) = (hosts(0..5, |_| String::new()), families(&[20], 3));
    assert_eq!(settle(&hosts, &mut families, false), 0);
    assert_eq!(settle(&hosts, &mut families, true), 24);
    assert_eq!(unevenness(&hosts, &families[0].groups, 3), 0);
    assert_eq!(unevenness(&hosts, &families[0].groups, 1), 0);
}

#[test]
fn a_node_that_is_leaving_stays_until_another_is_up_and_has_room() {
    let (mut hosts, families) = (hosts(1..4, |_| String::new()), families(&[1], 3));
    for (is_up, is_full, moves) in [(false, false, 0), (true, true, 0), (true, false, 1)] {
        hosts.insert(
            NodeId(3),
            Host {
                rack: String::new(),
                is_up,
                is_full,
            },
        );
        assert_eq!(move_replicas(&hosts, &families, false, &mut 9).len(), moves);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn balancing_ends_with_every_topic_and_the_whole_evenly_spread(
        ids in prop::collection::btree_set(0..8u32, 1..8),
        sizes in prop::collection::vec(1..20usize, 1..5),
        replicas in 1..5usize,
    ) {
        let (hosts, mut families) = (hosts(ids, |_| String::new()), families(&sizes, replicas));
        settle(&hosts, &mut families, true);
        let all = || families.iter().flat_map(|it| &it.groups);
        for group in all() {
            let distinct = hosts.keys().filter(|node| group.nodes.contains(node)).count();
            prop_assert_eq!([distinct, group.nodes.len()], [replicas.min(hosts.len()); 2]);
        }
        prop_assert!(unevenness(&hosts, all(), usize::MAX) <= 1);
        for family in &families {
            prop_assert!(unevenness(&hosts, &family.groups, usize::MAX) <= 1);
            prop_assert!(unevenness(&hosts, &family.groups, 1) <= 2);
        }
    }

    #[test]
    fn balancing_puts_replicas_in_different_racks(count in 7..10u32, sizes in prop::collection::vec(1..20usize, 1..4)) {
        let (hosts, mut families) = (hosts(0..count, |id| (id / 3).to_string()), families(&sizes, 3));
        settle(&hosts, &mut families, true);
        for group in families.iter().flat_map(|it| &it.groups) {
            prop_assert!(group.nodes.iter().all(|&node| crowding(&hosts, &group.nodes, node) == 0));
        }
    }
}
