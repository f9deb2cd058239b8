//! Made-up histories, each with one thing wrong.

use super::Kind::*;
use super::*;
use crate::storm::history::Told::*;
use crate::storm::history::{Client, KEPT};

const A: Id = Id(1, 0);
const B: Id = Id(1, 1);

/// Operations one after another. Clients from 10 on are the members of a group.
fn history(topic: &'static str, steps: &[(u32, Told)]) -> Vec<Operation> {
    let operation = |(step, (number, told)): (u64, (u32, Told))| Operation {
        client: Client {
            kind: "client",
            number,
            group: (number >= 10).then_some("group"),
        },
        partition: (topic, 0),
        time: Duration::from_secs(2 * step)..Duration::from_secs(2 * step + 1),
        told,
    };
    (0..).zip(steps.iter().cloned()).map(operation).collect()
}

fn kinds(history: &[Operation]) -> Vec<Kind> {
    check(history).into_iter().map(|(kind, _)| kind).collect()
}

/// What is found when these steps follow the storing of two records.
fn after_two(steps: &[(u32, Told)]) -> Vec<Kind> {
    kinds(&history(
        KEPT,
        &[&[(1, Stored(A, 0)), (1, Stored(B, 1))], steps].concat(),
    ))
}

fn holds(ids: &[Id]) -> Told {
    Holds(
        0..ids.len() as u64,
        (0..).zip(ids.iter().copied()).collect(),
    )
}

#[test]
fn what_the_guarantees_allow_is_no_anomaly() {
    let (late, refused, absent) = (Id(2, 0), Id(2, 1), Id(2, 2));
    let steps = [
        (2, Unknown(late)),
        (2, Refused(refused)),
        (2, Unknown(absent)),
        (2, Stored(Id(2, 3), 2)),
        (10, Assigned(0)),
        (10, Read(0, A)),
        (10, Committed(1)),
        (10, Read(1, B)),
        (11, Assigned(1)),
        (11, Read(1, B)),
        (11, Committed(2)),
        (10, Assigned(2)),
        (10, Committed(2)),
        (12, Offset(2)),
        (3, End(3)),
        (4, holds(&[A, B, Id(2, 3), late])),
        (5, holds(&[A, B, Id(2, 3), late])),
    ];
    assert_eq!(after_two(&steps), []);
    let trimmed = [
        (1, Stored(A, 0)),
        (1, Stored(B, 1)),
        (2, Removed(1)),
        (2, Read(1, B)),
        (3, Holds(1..2, vec![(1, B)])),
    ];
    assert_eq!(kinds(&history(BRIEF, &trimmed)), []);
    assert_eq!(kinds(&history(KEPT, &trimmed)), [Lost, ReaderSkips]);
}

#[test]
fn each_anomaly_in_the_records_is_caught() {
    let other = Id(2, 0);
    assert_eq!(after_two(&[(3, holds(&[A]))]), [Lost]);
    assert_eq!(after_two(&[(3, Holds(0..2, vec![(1, B)]))]), [Lost]);
    assert_eq!(after_two(&[(3, End(1))]), [Lost]);
    assert_eq!(after_two(&[(3, holds(&[A, B, B]))]), [Doubled]);
    assert_eq!(
        after_two(&[(1, Stored(Id(1, 2), 3)), (1, Stored(Id(1, 3), 2))]),
        [Reordered]
    );
    assert_eq!(after_two(&[(2, Stored(other, 1))]), [TwoAtOneOffset]);
    assert_eq!(
        after_two(&[(2, Refused(other)), (3, holds(&[A, B, other]))]),
        [RefusedButStored]
    );
    assert_eq!(after_two(&[(3, holds(&[A, B, other]))]), [NeverWritten]);
    let differing = [
        (2, Unknown(other)),
        (3, holds(&[A, B])),
        (4, holds(&[A, B, other])),
    ];
    assert_eq!(after_two(&differing), [Lost, ReplicasDiffer]);
}

#[test]
fn each_anomaly_of_a_reader_or_a_group_is_caught() {
    assert_eq!(after_two(&[(3, Read(1, B))]), [ReaderSkips]);
    assert_eq!(
        after_two(&[(3, Read(0, A)), (3, Read(0, A))]),
        [ReaderGoesBack]
    );
    assert_eq!(
        after_two(&[(3, Read(0, A)), (3, Removed(0))]),
        [ReaderGoesBack]
    );
    assert_eq!(
        after_two(&[(10, Assigned(1)), (10, Read(1, B)), (10, Committed(2))]),
        [NeverSeen]
    );
    assert_eq!(
        after_two(&[(10, Read(0, A)), (10, Committed(1)), (11, Offset(0))]),
        [CommitGoesBack]
    );
    assert_eq!(
        after_two(&[(10, Committed(0)), (11, Committed(0)), (10, Committed(0))]),
        [TwoOwners]
    );
}

#[test]
fn operations_that_overlap_may_take_effect_in_either_order() {
    let steps = [
        (10, Read(0, A)),
        (10, Committed(0)),
        (11, Committed(0)),
        (10, Committed(1)),
        (12, Offset(0)),
    ];
    let mut history = history(KEPT, &steps);
    assert_eq!(kinds(&history), [CommitGoesBack, TwoOwners]);
    history[2].time.start = Duration::ZERO;
    history[4].time.start = Duration::ZERO;
    assert_eq!(kinds(&history), []);
}

#[test]
fn a_writer_a_reader_or_a_group_that_does_not_get_on_after_the_faults_is_caught() {
    let steps = [
        (1, Stored(A, 0)),
        (2, Read(0, A)),
        (10, Offset(1)),
        (1, Stored(B, 1)),
        (2, Read(1, B)),
        (10, Offset(2)),
    ];
    let (history, calm) = (history(KEPT, &steps), Duration::from_secs(6));
    let behind = |steps: usize| {
        Vec::from_iter(
            laggards(&history[..steps], calm)
                .iter()
                .map(|it| it.1[0].client.number),
        )
    };
    assert_eq!(
        [behind(3), behind(4), behind(5), behind(6)],
        [vec![1], vec![2, 10], vec![10], vec![]]
    );
}

#[test]
fn a_value_with_any_byte_changed_is_nobodys() {
    let (partition, id) = ((KEPT, 1), Id(3, 15));
    assert_eq!(Id::of(&id.value(partition), partition), id);
    for at in 0..id.value(partition).len() {
        let mut value = id.value(partition);
        value[at] ^= 1;
        assert_eq!(Id::of(&value, partition), Id::GARBLED);
    }
}
