//! One transactional id, and the offsets that wait for its markers.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::wire::transact::Step;
use crate::wire::{
    End, Enlist, EnlistedTopic, Init, Mark, Part, Producer, Transact, TransactionalId, Verdict,
};

const ID: &str = "copier";

impl Leader {
    fn step(&mut self, step: Step) -> Result<Outcome, Refusal> {
        self.step_from(false, step)
    }

    fn step_from(&mut self, from_kafka: bool, step: Step) -> Result<Outcome, Refusal> {
        let fresh_id = self.count() as i64;
        let transact = Transact {
            time_ms: fresh_id,
            fresh_id,
            from_kafka,
            step: Some(step),
        };
        let outcome = self.outcome(Command::about(ID, Kind::Transact(transact)));
        match outcome.refusal() {
            Refusal::None => Ok(outcome),
            refusal => Err(refusal),
        }
    }

    fn id(&self) -> &TransactionalId {
        &self.state.transactions.ids[ID]
    }

    fn init(&mut self, producer: Option<Producer>, instance: u64) -> Result<Producer, Refusal> {
        let init = Init {
            notes_untold_aborts: true,
            producer,
            instance,
            timeout_ms: 1000,
            max_ids: 1,
            evicts: false,
        };
        Ok(self.step(Step::Init(init))?.producer.unwrap())
    }

    fn enlist(
        &mut self,
        producer: Producer,
        index: u32,
        only_checks: bool,
    ) -> Result<u64, Refusal> {
        let topics = vec![EnlistedTopic {
            name: "a".into(),
            topic: 1,
            indexes: vec![index],
        }];
        let enlist = Enlist {
            producer: Some(producer),
            topics,
            only_checks,
            max_partitions: 2,
            ..Enlist::default()
        };
        Ok(self.step(Step::Enlist(enlist))?.serial)
    }

    fn end(
        &mut self,
        producer: Producer,
        commits: bool,
        advances: bool,
    ) -> Result<Producer, Refusal> {
        let id = self.state.transactions.ids.get(ID);
        let end = End {
            producer: Some(producer),
            commits,
            advances,
            serial: id.map_or(0, |it| it.serial),
        };
        Ok(self.step(Step::End(end))?.producer.unwrap())
    }

    /// Returns the verdict that its markers have carried.
    fn finish(&mut self) -> Option<Verdict> {
        let ending = self.id().ending()?.clone();
        self.step(Step::Finish(ending.serial)).unwrap();
        Some(ending.verdict())
    }

    /// Has a member, or an outsider if that is empty, send the offset of "a0" in a producer's transaction.
    fn hold(&mut self, member: &str, (producer_id, serial): (i64, u64), offset: u64) -> Refusal {
        self.send(Kind::Commit(Commit {
            sender: self
                .member(member)
                .map(|it| Sender::attachment(member, it.attachment)),
            topics: vec![self.topics["a"].clone()],
            offsets: vec![Offset {
                partition: Some(self.partition("a0")),
                offset,
                ..Offset::default()
            }],
            part: Some(Part {
                producer_id,
                serial,
                ..Part::default()
            }),
            ..Commit::default()
        }))
    }

    fn mark(&mut self, (producer_id, serial): (i64, u64), commits: bool) {
        self.send(Kind::Mark(Mark {
            producer_id,
            serial,
            commits,
            max_producers: 2,
            rewinds: true,
        }));
    }
}

#[test]
fn a_late_request_of_one_transaction_does_nothing_to_the_next() {
    let mut leader = Leader::new(&[]);
    let first = leader.init(None, 7).unwrap();
    assert_eq!(leader.enlist(first, 0, false), Ok(1));
    let second = leader.end(first, true, true).unwrap();
    assert_eq!(leader.enlist(second, 0, false), Err(Refusal::Ending));
    assert_eq!(leader.finish(), Some(Verdict::Committed));
    assert_eq!(leader.enlist(second, 0, false), Ok(2));

    assert_eq!(leader.end(first, true, true), Ok(second));
    assert_eq!(leader.end(first, false, true), Err(Refusal::Committed));
    assert_eq!(leader.enlist(first, 1, false), Err(Refusal::Ended));
    assert_eq!(leader.init(None, 7), Ok(second));
    assert_eq!(leader.step(Step::Abort(1)), Err(Refusal::Ended));
    let open = leader.id().open().unwrap();
    assert_eq!((open.serial, open.partition_count()), (2, 1));
}

#[test]
fn a_new_producer_aborts_what_is_open_and_fences_the_old_one() {
    let mut leader = Leader::new(&[]);
    let old = leader.init(None, 1).unwrap();
    leader.enlist(old, 0, false).unwrap();
    let new = leader.init(None, 2).unwrap();
    assert_eq!(
        leader.id().ending().unwrap().producer,
        Some(Producer { epoch: 1, ..old })
    );
    assert_eq!(
        (leader.finish(), new.id > old.id),
        (Some(Verdict::Aborted), true)
    );
    assert_eq!(leader.end(old, true, true), Err(Refusal::Fenced));
    assert_eq!(leader.init(Some(old), 0), Err(Refusal::Fenced));
}

#[test]
fn after_its_timeout_a_producer_can_only_abort_and_then_goes_on() {
    let mut leader = Leader::new(&[]);
    let first = leader.init(None, 0).unwrap();
    leader.enlist(first, 0, false).unwrap();
    leader.step(Step::Abort(1)).unwrap();
    assert_eq!(leader.end(first, true, true), Err(Refusal::Ended));
    let second = Producer { epoch: 1, ..first };
    assert_eq!(
        [leader.end(first, false, true), leader.init(Some(first), 0)],
        [Ok(second); 2]
    );
}

#[test]
fn a_producer_whose_epoch_stays_writes_only_where_it_has_declared() {
    let mut leader = Leader::new(&[]);
    let producer = leader.init(None, 0).unwrap();
    for serial in [1, 2] {
        assert_eq!(leader.enlist(producer, 0, true), Err(Refusal::NotEnlisted));
        assert_eq!(
            [false, true].map(|only_checks| leader.enlist(producer, 0, only_checks)),
            [Ok(serial); 2]
        );
        assert_eq!(leader.enlist(producer, 1, true), Err(Refusal::NotEnlisted));
        assert_eq!(
            [1, 2].map(|index| leader.enlist(producer, index, false)),
            [Ok(serial), Err(Refusal::TransactionTooWide)]
        );
        assert_eq!(
            [(); 2].map(|()| leader.end(producer, true, false)),
            [Ok(producer); 2]
        );
        leader.finish();
    }
}

#[test]
fn a_producer_whose_epochs_run_out_gets_a_new_id_and_an_unused_id_is_retired() {
    let mut leader = Leader::new(&[]);
    let mut last = leader.init(None, 0).unwrap();
    while last.epoch < i32::from(i16::MAX) - 1 {
        last = leader.end(last, true, true).unwrap();
    }
    leader.enlist(last, 0, false).unwrap();
    let next = leader.end(last, true, true).unwrap();
    assert_eq!(
        (next.epoch, next.id > last.id, leader.end(last, true, true)),
        (0, true, Ok(next))
    );
    assert_eq!(
        leader.id().ending().unwrap().producer,
        Some(Producer {
            epoch: i16::MAX.into(),
            ..last
        })
    );

    assert_eq!(leader.step(Step::Retire(i64::MAX)), Err(Refusal::Ended));
    leader.finish();
    leader.step(Step::Retire(i64::MAX)).unwrap();
    assert_eq!(
        leader.end(next, true, true),
        Err(Refusal::NoTransactionalId)
    );
}

#[test]
fn offsets_count_from_their_marker_and_never_overtake_later_ones() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.mark((1, 1), false);
    assert_eq!(leader.hold("", (1, 1), 4), Refusal::Ended);
    assert_eq!(
        [leader.hold("", (1, 2), 5), leader.hold("", (2, 1), 6)],
        [Refusal::None; 2]
    );
    assert_eq!(leader.hold("", (2, 1), 3), Refusal::None);
    leader.mark((1, 1), true);
    assert_eq!(leader.offsets(), "");
    leader.mark((2, 1), true);
    leader.mark((1, 2), true);
    assert_eq!(leader.offsets(), "a0=6");

    leader.hold("", (1, 3), 7);
    leader.commit(None, &["a0"], 0);
    leader.hold("", (3, 1), 8);
    leader.mark((1, 3), true);
    leader.mark((3, 1), false);
    assert_eq!(
        (
            leader.offsets(),
            leader.group().pending.len(),
            leader.state.marked.len()
        ),
        ("a0=0".into(), 0, 2)
    );
}

#[test]
fn only_the_owner_sends_offsets_and_the_next_is_told_of_their_marker() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a"]);
    leader.join("y", &["a"]);
    assert_eq!(
        ["", "y", "x"].map(|member| leader.hold(member, (1, 1), 5)),
        [Refusal::HasMembers, Refusal::NotOwner, Refusal::None]
    );
    assert_eq!(leader.leave("x"), Refusal::None);
    let (sender, epoch) = (leader.sender("y"), leader.member("y").unwrap().epoch);
    assert_eq!(leader.state.view(GROUP, &sender).unwrap().pending.len(), 1);
    leader.mark((1, 1), true);
    assert!(leader.member("y").unwrap().epoch > epoch);
    assert_eq!(leader.offsets(), "a0=5");
}

#[test]
fn a_nodes_late_attempt_to_end_a_transaction_spares_the_next_of_the_same_epoch() {
    let mut leader = Leader::new(&[("a", 1)]);
    let producer = leader.init(None, 1).unwrap();
    let serial = leader.enlist(producer, 0, false).unwrap();
    let end = Step::End(End {
        producer: Some(producer),
        commits: true,
        advances: false,
        serial,
    });
    leader.step(end.clone()).unwrap();
    assert_eq!(leader.finish(), Some(Verdict::Committed));
    leader.enlist(producer, 0, false).unwrap();
    assert_eq!(leader.step(end).err(), Some(Refusal::Ending));
    assert!(leader.id().open().is_some());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Each step is taken as any of the producers that there have been.
    #[test]
    fn a_transaction_has_one_producer_and_the_verdict_that_is_reported(steps in prop::collection::vec((0..8u8, 0..3usize), 0..100)) {
        let mut leader = Leader::new(&[]);
        let (mut producers, mut serials, mut reported, mut marked) = (vec![leader.init(None, 0).unwrap()], BTreeMap::new(), Vec::new(), BTreeMap::new());
        for (kind, back) in steps {
            let producer = producers[producers.len().saturating_sub(1 + back)];
            let key = (producer.id, producer.epoch);
            let next = match kind {
                0..3 => {
                    if let Ok(serial) = leader.enlist(producer, 0, false) {
                        prop_assert_eq!(*serials.entry(key).or_insert(serial), serial);
                        prop_assert_eq!(serials.values().filter(|&&it| it == serial).count(), 1);
                    }
                    None
                }
                3 | 4 => leader.end(producer, kind == 3, true).inspect(|_| reported.push((key, kind == 3))).ok(),
                5 => leader.init((back > 0).then_some(producer), 0).ok(),
                6 => leader.step(Step::Abort(leader.id().serial)).ok().and(None),
                _ => leader.finish().and(None),
            };
            producers.extend(next.filter(|it| !producers.contains(it)));
            if let Some(ending) = leader.id().ending() {
                prop_assert_eq!(*marked.entry(ending.serial).or_insert(ending.verdict()), ending.verdict());
            }
        }
        for (key, commits) in reported {
            prop_assert!(serials.get(&key).is_none_or(|serial| (marked[serial] == Verdict::Committed) == commits));
        }
    }
}

#[test]
fn a_full_shard_gives_up_an_id_for_a_new_one_unless_it_has_a_transaction() {
    let mut leader = Leader::new(&[]);
    let init_other = |leader: &mut Leader| {
        let init = Init {
            max_ids: 1,
            evicts: true,
            instance: 1,
            ..Init::default()
        };
        leader.outcome(Command::about("other", Kind::upkeep(Step::Init(init))))
    };
    let producer = leader.init(None, 0).unwrap();
    leader.enlist(producer, 0, false).unwrap();
    assert_eq!(
        init_other(&mut leader).refusal(),
        Refusal::TooManyTransactionalIds
    );
    leader.end(producer, true, true).unwrap();
    leader.finish();
    assert_eq!(init_other(&mut leader).evicted.as_deref(), Some(ID));
}

#[test]
fn an_abort_revokes_the_partition_and_no_later_offset_passes_its_records() {
    let mut leader = Leader::new(&[("a", 1)]);
    leader.join("x", &["a"]);
    leader.hold("x", (1, 1), 5);
    leader.mark((1, 1), false);
    assert_eq!(leader.owners(), "x: a0!");
    assert_eq!(leader.hold("x", (1, 2), 6), Refusal::SkipsAborted);
    assert_eq!(leader.commit_as("x", &["a0"], 6), Refusal::SkipsAborted);
    // The member has done the work again from the records that it kept.
    assert_eq!(leader.hold("x", (1, 3), 5), Refusal::None);
    leader.mark((1, 3), true);
    assert_eq!(leader.hold("x", (1, 4), 9), Refusal::None);
    leader.mark((1, 4), false);

    leader.settle();
    assert_eq!(
        (leader.owners(), leader.offsets()),
        ("x: a0".into(), "a0=5".into())
    );
    assert_eq!(leader.hold("x", (1, 5), 12), Refusal::None);
}

#[test]
fn a_recovery_lets_no_open_transaction_commit_and_keeps_the_verdicts_that_the_shard_has() {
    for step in [Step::AbortAll(true), Step::Resume(true)] {
        let mut leader = Leader::new(&[]);
        let mut producer = leader.init(None, 7).unwrap();
        let enlist = |producer| {
            Step::Enlist(Enlist {
                producer: Some(producer),
                ..Enlist::default()
            })
        };
        let end = |producer, commits| {
            Step::End(End {
                producer: Some(producer),
                commits,
                advances: true,
                ..End::default()
            })
        };
        for commits in [true, false] {
            let serial = leader.step(enlist(producer)).unwrap().serial;
            let outcome = leader.step(end(producer, commits)).unwrap();
            producer = outcome.producer.unwrap();
            leader.step(Step::Conclude(serial)).unwrap();
        }
        leader.step(enlist(producer)).unwrap();
        leader.step(step.clone()).unwrap();
        assert!(leader.step(end(producer, true)).is_err());
        let verdict = matches!(step, Step::AbortAll(_)).then_some(Verdict::Aborted);
        assert_eq!(leader.finish(), verdict);
        leader.init(None, 8).unwrap();
        let committed = [1, 2, 3].map(|serial| leader.id().has_committed(producer.id, serial));
        assert_eq!(committed, [true, false, false]);
    }
}

#[test]
fn kafkas_producers_share_a_producer_id_until_the_shard_has_lost_commands() {
    let mut leader = Leader::new(&[]);
    let init = |leader: &mut Leader| {
        let init = Init {
            max_ids: 1,
            ..Init::default()
        };
        let outcome = leader.step_from(true, Step::Init(init));
        outcome.unwrap().producer.unwrap()
    };
    let (first, second) = (init(&mut leader), init(&mut leader));
    assert_eq!((second.id, second.epoch), (first.id, first.epoch + 1));
    assert_eq!(leader.enlist(first, 0, false), Err(Refusal::Fenced));
    leader.step(Step::Resume(true)).unwrap();
    assert_ne!(init(&mut leader).id, first.id);
}
