use millrace_replication::StateKeys;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uuid::Uuid;

use super::*;
use crate::wire::MetadataRefusal::{Exists, None as Applied, NotFound, Overtaken, TooMany};
use crate::wire::command::Kind;
use crate::wire::resize_topic::Step;
use crate::wire::{
    AbandonNodes, AlterTopic, Begin, Boundary, ConfirmRemoved, CreateTopic, Free, Grants,
    MetadataRefusal, Move, Moves, Placement, Publish, PutUser, ResizeTopic, SetCredential,
    UserRecord,
};

fn founded() -> State {
    State::founded(&Founding {
        cluster: "c".into(),
        coordinator_shards: 2,
        incarnations: (1..=3).map(|node| (node, node.to_string())).collect(),
    })
}

fn id(n: u8) -> String {
    Uuid::from_u128(n.into()).to_string()
}

fn partitions(count: usize) -> Vec<Placement> {
    let nodes = vec![2, 3, 1];
    vec![Placement { nodes }; count]
}

fn create(n: u8, name: &str) -> Kind {
    Kind::CreateTopic(CreateTopic {
        id: id(n),
        name: name.into(),
        config: BTreeMap::new(),
        defaults: crate::settings::new_defaults(),
        partitions: partitions(2),
        replica_origin: i32::from(n % 3),
        is_assigned: n.is_multiple_of(2),
    })
}

fn step(layout_epoch: u32, step: Step) -> Kind {
    Kind::ResizeTopic(ResizeTopic {
        id: id(1),
        layout_epoch,
        step: Some(step),
    })
}

fn begin(count: u32, added: usize) -> Step {
    Step::Begin(Begin {
        count,
        partitions: partitions(added),
        ..Begin::default()
    })
}

fn publish(layout_epoch: u32, barriers: &[u64]) -> Step {
    Step::Publish(Publish {
        boundary: Some(Boundary {
            layout_epoch,
            barriers: barriers.into(),
        }),
        first_needed: 0,
    })
}

fn register(id: u32, max_level: u32) -> Kind {
    Kind::RegisterNode(NodeRecord {
        id,
        incarnation: id.to_string(),
        max_level,
        ..NodeRecord::default()
    })
}

fn removal(number: u8, last_term: u64) -> Kind {
    let id = id(number);
    Kind::RemoveTopic(crate::wire::RemoveTopic { id, last_term })
}

impl State {
    fn refusal(&mut self, command: Kind) -> MetadataRefusal {
        self.apply(command).unwrap().refusal()
    }
}

#[test]
fn a_topic_starts_above_the_terms_of_one_that_was_deleted_however_long_ago() {
    let mut state = founded();
    let mut replace = |name: &str, last_term| {
        state.refusal(create(1, name));
        let base_term = state.topics[name].partitions[0].base_term;
        assert_eq!(state.refusal(removal(1, last_term)), Applied);
        base_term
    };
    assert_eq!(
        [replace("a", 50), replace("a", 7), replace("b", 1)],
        [0, 50, 0]
    );
    for _ in 0..topics::REMEMBERED_DELETIONS {
        replace("b", 1);
    }
    assert_eq!(replace("a", 60), 50);
}

#[test]
fn a_deleted_topics_name_is_erased_and_still_recognised() {
    let mut state = founded();
    let keeps = |state: &State, name: &str| {
        let mut values = state.export().into_values();
        values.any(|it| String::from_utf8_lossy(&it).contains(name))
    };
    state.refusal(create(1, "before-the-upgrade"));
    state.refusal(removal(1, 50));
    assert!(keeps(&state, "before-the-upgrade"));
    for node in 1..=3 {
        state.refusal(register(node, 4));
    }
    assert!(!keeps(&state, "before-the-upgrade"));
    state.refusal(create(1, "after-it"));
    state.refusal(removal(1, 7));
    assert!(!keeps(&state, "after-it"));
    for (n, name, base_term) in [(1, "before-the-upgrade", 50), (2, "after-it", 7)] {
        state.refusal(create(n, name));
        assert_eq!(state.topics[name].base_term, base_term);
    }
}

#[test]
fn a_topic_that_is_created_again_shares_no_id_with_the_first() {
    let mut state = founded();
    assert_eq!(state.refusal(create(1, "a")), Applied);
    assert_eq!(state.refusal(create(2, "a")), Exists);
    assert_eq!(state.refusal(Kind::DeleteTopic(id(1))), Applied);
    assert_eq!(state.refusal(create(2, "a")), Applied);
    assert_eq!(state.refusal(Kind::DeleteTopic(id(1))), NotFound);
    let doomed = Vec::from_iter(state.doomed.keys().map(|replica| replica.0));
    assert_eq!(doomed, [13, 14, 15, 17, 18, 19]);
    let groups = Vec::from_iter(state.groups.keys().map(|group| group.0));
    assert_eq!(groups, [20, 24]);
}

#[test]
fn a_resize_has_one_beginning_and_one_end_and_an_undone_one_leaves_only_its_epoch() {
    let mut state = founded();
    state.refusal(create(1, "a"));
    for (epoch, next, refusal) in [
        (1, begin(3, 1), Applied),
        (1, begin(4, 2), Overtaken),
        (1, Step::Undo("why".into()), Applied),
        (1, publish(2, &[0; 3]), Overtaken),
        (2, publish(3, &[0; 3]), Overtaken),
    ] {
        let command = step(epoch, next.clone());
        assert_eq!(state.refusal(command), refusal, "{next:?}");
    }
    let topic = &state.topics["a"];
    assert_eq!(
        (&topic.layouts[..], topic.plans().count(), topic.undone()),
        (&[2, 2][..], 2, Some("why"))
    );
    assert_eq!((state.groups.len(), state.doomed.len()), (2, 3));
}

#[test]
fn a_partition_is_past_use_only_once_the_grace_has_ended_which_no_late_step_takes_back() {
    let mut state = founded();
    state.refusal(create(1, "a"));
    for (epoch, next, is_past_use) in [
        (1, begin(1, 0), false),
        (1, publish(2, &[5, 6]), false),
        (2, begin(2, 0), false),
        (2, Step::EndGrace(2), true),
        (2, Step::EndGrace(1), true),
        (2, publish(3, &[7, 6]), false),
    ] {
        assert_eq!(state.refusal(step(epoch, next.clone())), Applied);
        assert_eq!(state.topics["a"].is_past_use(1), is_past_use, "{next:?}");
    }
    assert!(state.topics["a"].is_in_grace());
}

#[test]
fn only_draining_partitions_are_freed_and_not_during_a_resize() {
    let mut state = founded();
    state.refusal(create(1, "a"));
    let free = || {
        Step::Free(Free {
            first: 1,
            ends: vec![6],
            last_term: 9,
        })
    };
    for (epoch, next, refusal) in [
        (1, free(), Overtaken),
        (1, begin(1, 0), Applied),
        (1, publish(2, &[5, 6]), Applied),
        (2, begin(2, 0), Applied),
        (2, free(), Overtaken),
        (2, Step::Undo("why".into()), Applied),
        (3, free(), Applied),
        // This resize counted on the partition that is gone.
        (3, begin(2, 0), Overtaken),
    ] {
        let command = step(epoch, next.clone());
        assert_eq!(state.refusal(command), refusal, "{next:?}");
    }
    assert_eq!(
        (state.topics["a"].freed_at(1), state.doomed.len()),
        (Some(6), 3)
    );
}

#[test]
fn the_level_rises_once_every_node_supports_it_and_shuts_out_older_releases() {
    let mut state = founded();
    for node in 1..=3 {
        assert_eq!(state.counters.level, 1);
        state.refusal(register(node, LEVEL + 1));
    }
    state.refusal(register(1, 1));
    assert_eq!(state.counters.level, LEVEL + 1);
    assert!(State::restore(&state.export()).is_err());
}

#[test]
fn producer_ids_start_high_and_are_never_given_twice() {
    let mut state = founded();
    let firsts = [10, 5, 1].map(|count| {
        let outcome = state.apply(Kind::ReserveProducerIds(count)).unwrap();
        outcome.first_producer_id
    });
    let first = firsts[0];
    assert!((1 << 40..1 << 53).contains(&first));
    assert_eq!(firsts, [first, first + 10, first + 15]);
    assert_eq!(state.producer_ids(), first..first + 16);
}

fn admit(id: u32, incarnation: &str) -> Kind {
    Kind::AdmitNode(NodeRecord {
        id,
        incarnation: incarnation.into(),
        max_level: LEVEL,
        ..NodeRecord::default()
    })
}

fn moves(group: u64, epoch: u64, nodes: &[u32]) -> Moves {
    Moves {
        moves: vec![Move {
            group,
            epoch,
            nodes: nodes.into(),
        }],
    }
}

/// The first partition's members and those that are leaving it, each as its node and its replica.
fn holders(state: &State) -> Vec<(u32, u64)> {
    let holders = state.topics["a"].partitions[0].holders();
    holders.map(|it| (it.node.0, it.replica.0)).collect()
}

#[test]
fn a_replica_that_is_moved_away_is_doomed_only_once_its_group_has_settled_on_the_latest_plan() {
    let mut state = founded();
    state.refusal(create(1, "a"));
    state.refusal(admit(4, "4"));
    state.refusal(Kind::Moves(moves(12, 0, &[2, 3, 4])));
    assert_eq!(holders(&state), [(2, 13), (3, 14), (4, 21), (1, 15)]);
    state.refusal(Kind::Moves(moves(12, 0, &[4])));
    state.refusal(Kind::Moves(moves(12, 1, &[1, 2, 4])));
    state.refusal(Kind::Settled(moves(12, 1, &[])));
    assert_eq!(holders(&state), [(1, 15), (2, 13), (4, 21), (3, 14)]);
    assert!(state.doomed.is_empty());
    state.refusal(Kind::Settled(moves(12, 2, &[])));
    assert_eq!(state.doomed, [(ReplicaId(14), NodeId(3))].into());
}

#[test]
fn a_node_with_a_new_folder_gets_none_of_its_old_replicas() {
    let mut state = founded();
    state.refusal(create(1, "a"));
    let next_serial = state.next_serial();
    state.refusal(admit(3, "again"));
    let plans = state.plans().chain([&state.metadata]);
    let own = plans.map(|plan| plan.replica_on(NodeId(3)).unwrap().0);
    assert!(own.min() >= Some(next_serial));
    let before = holders(&state);
    state.refusal(admit(3, "again"));
    assert_eq!(holders(&state), before);
}

#[test]
fn a_node_that_is_leaving_gets_no_new_partition() {
    let mut state = founded();
    state.refusal(Kind::DrainNode(3));
    assert_eq!(state.refusal(create(1, "a")), Overtaken);
}

fn put_user(name: &str, replaces: bool) -> Kind {
    Kind::PutUser(PutUser {
        name: name.into(),
        record: Some(UserRecord::default()),
        replaces,
        max_users: 2,
    })
}

fn set_credential(name: &str, is_sha512: bool, is_removal: bool) -> Kind {
    Kind::SetCredential(SetCredential {
        name: name.into(),
        is_sha512,
        record: (!is_removal).then(Default::default),
        max_users: 2,
    })
}

/// Each is a user's name and then a topic's, of one letter each.
fn grants(pairs: &[impl AsRef<str>]) -> Grants {
    let grant = |(user, name): (&str, &str)| Grant {
        user: user.into(),
        name: name.repeat(20),
        ..Grant::default()
    };
    Grants {
        grants: pairs
            .iter()
            .map(|it| grant(it.as_ref().split_at(1)))
            .collect(),
        max_grants: 3,
    }
}

#[test]
fn users_and_grants_are_bounded_change_all_or_none_and_go_together() {
    let mut state = founded();
    for (command, refusal, count) in [
        (put_user("a", false), Applied, 0),
        (put_user("a", false), Exists, 0),
        (put_user("b", false), Applied, 0),
        (put_user("c", true), TooMany, 0),
        (put_user("b", true), Applied, 0),
        (Kind::AddGrants(grants(&["ax", "ay"])), Applied, 2),
        (Kind::AddGrants(grants(&["bx", "by"])), TooMany, 2),
        (Kind::AddGrants(grants(&["ax", "bx", "bx"])), Applied, 3),
        (Kind::RemoveGrants(grants(&["ax", "by"])), NotFound, 3),
        (Kind::DeleteUser("a".into()), Applied, 1),
        (Kind::DeleteUser("a".into()), NotFound, 1),
        (set_credential("c", true, false), Applied, 1),
        (set_credential("d", true, false), TooMany, 1),
        (set_credential("c", false, true), NotFound, 1),
        (Kind::AddGrants(grants(&["cx"])), Applied, 2),
        (set_credential("c", true, true), Applied, 2),
        (Kind::DeleteUser("c".into()), NotFound, 2),
    ] {
        assert_eq!(
            (state.refusal(command.clone()), state.rules.grant_count()),
            (refusal, count),
            "{command:?}"
        );
    }
}

fn resize_step() -> impl Strategy<Value = Kind> {
    let any = prop_oneof![
        (1..5u32, 0..3usize).prop_map(|(count, added)| begin(count, added)),
        Just(publish(2, &[5, 6])),
        Just(Step::Undo("why".into())),
        (0..4u32).prop_map(Step::EndGrace),
        (1..3u32, 1..3usize).prop_map(|(first, count)| Step::Free(Free {
            first,
            ends: vec![7; count],
            last_term: 9,
        })),
    ];
    (1..4u32, any).prop_map(|(epoch, any)| step(epoch, any))
}

fn command() -> impl Strategy<Value = Kind> {
    let setting = || vec!["retention.ms".to_owned()];
    prop_oneof![
        (0..4u8, "[ab]").prop_map(|(n, name)| create(n, &name)),
        (0..4u8).prop_map(move |n| Kind::AlterTopic(AlterTopic {
            id: id(n),
            set: BTreeMap::new(),
            reset: setting(),
            replicas: Some(2),
            chooses_replicas: n % 2 == 0
        })),
        (0..4u8).prop_map(move |n| Kind::AlterTopic(AlterTopic {
            id: id(n),
            set: setting().into_iter().zip([n.to_string()]).collect(),
            reset: vec![],
            replicas: None,
            chooses_replicas: false
        })),
        (0..4u8).prop_map(|n| Kind::GrowTopics(crate::wire::GrowTopics {
            ids: vec![id(n)],
            replicas: 3
        })),
        (0..4u8).prop_map(|n| Kind::DeleteTopic(id(n))),
        (0..4u8, 0..9u64).prop_map(|(n, last_term)| removal(n, last_term)),
        (0..5u32).prop_map(|node| register(node, 1)),
        (1..6u32, "[12]").prop_map(|(node, incarnation)| admit(node, &incarnation)),
        (1..6u32).prop_map(Kind::DrainNode),
        (3..6u32).prop_map(|node| Kind::AbandonNodes(AbandonNodes {
            nodes: [(node, node.to_string())].into()
        })),
        (1..5u64, 0..3u64, prop::collection::btree_set(1..6u32, 1..4))
            .prop_map(|(n, epoch, nodes)| Kind::Moves(moves(4 * n, epoch, &Vec::from_iter(nodes)))),
        (0..5u64, 0..3u64).prop_map(|(n, epoch)| Kind::Settled(moves(4 * n, epoch, &[]))),
        ("[abc]", any::<bool>()).prop_map(|(name, replaces)| put_user(&name, replaces)),
        "[abc]".prop_map(Kind::DeleteUser),
        ("[abc]", any::<[bool; 2]>()).prop_map(|(name, [is_sha512, is_removal])| set_credential(
            &name, is_sha512, is_removal
        )),
        ("[ab][xy]", any::<bool>()).prop_map(|(pair, adds)| match adds {
            true => Kind::AddGrants(grants(&[pair])),
            false => Kind::RemoveGrants(grants(&[pair])),
        }),
        (1..9u32).prop_map(Kind::ReserveProducerIds),
        prop::collection::vec(0..30u64, 0..9)
            .prop_map(|replicas| Kind::ConfirmRemoved(ConfirmRemoved { replicas })),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Each partition is given ten records in each epoch in which it takes writes.
    #[test]
    fn a_keys_partition_waits_for_every_other_that_the_key_has_had(counts in prop::collection::vec(1..13u32, 1..6), hash: u32) {
        let (mut state, mut ends, mut written) = (founded(), vec![0; 12], Vec::new());
        state.refusal(create(1, "a"));
        for (epoch, count) in (1..).zip(counts) {
            let (present, held) = (state.topics["a"].partition_count(), state.topics["a"].partitions.len());
            written.push((hash % present, ends[(hash % present) as usize] + 9));
            ends[..present as usize].iter_mut().for_each(|end| *end += 10);
            state.refusal(step(epoch, begin(count, (count as usize).saturating_sub(held))));
            let last = if count == present { Step::Undo("why".into()) } else { publish(epoch + 1, &ends[..count.max(present) as usize]) };
            prop_assert_eq!(state.refusal(step(epoch, last)), Applied);
        }
        let topic = &state.topics["a"];
        for (place, &(partition, offset)) in written.iter().enumerate() {
            let awaited = Vec::from_iter(topic.predecessors(topic.epoch_at(partition, offset), partition));
            for &(other, earlier) in written[..place].iter().filter(|it| it.0 != partition) {
                prop_assert!(awaited.iter().any(|&(it, barrier)| it == other && earlier < barrier));
            }
            // So no two wait for each other.
            let epoch = topic.epoch_at(partition, offset);
            prop_assert!(awaited.iter().all(|&(it, barrier)| barrier == 0 || topic.epoch_at(it, barrier - 1) < epoch));
        }
    }

    #[test]
    fn the_changed_keys_always_add_up_to_the_state(commands in prop::collection::vec(prop_oneof![command(), resize_step()], 0..80)) {
        let (mut state, mut keys) = (founded(), StateKeys::new());
        for command in [create(1, "a")].into_iter().chain(commands) {
            state.refusal(command);
            for (key, value) in state.take_changes() {
                keys.remove(&key);
                keys.extend(value.map(|value| (key, value)));
            }
            prop_assert_eq!(&keys, &state.export());
            prop_assert_eq!(&State::restore(&keys).unwrap(), &state);
        }
    }
}
