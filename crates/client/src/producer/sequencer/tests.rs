//! A sequencer against a model of a partition, over a network that loses, delays and reorders.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Batch {
    /// Counts the batches in the order that they were admitted.
    number: usize,
    stamp: ProducerStamp,
    records: u32,
}

/// Kafka's rules for one producer id.
#[derive(Default)]
struct Partition {
    log: Vec<(Batch, Offset)>,
    end: Offset,
}

impl Partition {
    fn append(&mut self, batch: Batch) -> Result<Offset, Error> {
        let last = self.log.last().map(|(last, _)| *last);
        let expected = match last {
            Some(last) if last.stamp.epoch > batch.stamp.epoch => {
                return Err(refusal(ErrorCode::ProducerFenced));
            }
            Some(last) if last.stamp.epoch == batch.stamp.epoch => {
                next_sequence(last.stamp.sequence, last.records)
            }
            _ => 0,
        };
        let mut remembered = self.log.iter().rev().take(5);
        if let Some((_, offset)) = remembered.find(|(stored, _)| stored.stamp == batch.stamp) {
            return Ok(*offset);
        }
        if batch.stamp.sequence < expected {
            return Err(refusal(ErrorCode::StaleSequence).with_doubt(true));
        }
        if batch.stamp.sequence > expected {
            return Err(refusal(ErrorCode::OutOfOrderSequence));
        }
        let offset = self.end;
        self.log.push((batch, offset));
        self.end += u64::from(batch.records);
        Ok(offset)
    }
}

fn refusal(code: ErrorCode) -> Error {
    Error::refused(code, "refused")
}

fn passing() -> Error {
    Error::retriable(ErrorCode::Unavailable, "no leader")
}

/// An index picks one of the requests or answers that are on their way.
#[derive(Clone, Debug)]
enum Step {
    Admit(u32),
    Send,
    Arrive(usize),
    Hear(usize),
    /// A node refuses a request for now.
    Refuse(usize),
    /// The sender hears that an outcome is unknown, and the request stays on its way.
    Doubt(usize),
    Abandon,
    /// A node refuses a request for good.
    Reject(usize),
    TimeOut,
}

fn steps(final_failures: u32) -> impl Strategy<Value = Vec<Step>> {
    let index = || prop_oneof![3 => Just(0), 1 => 0..8usize];
    let step = prop_oneof![
        8 => (1..4u32).prop_map(Step::Admit),
        10 => Just(Step::Send),
        10 => index().prop_map(Step::Arrive),
        10 => index().prop_map(Step::Hear),
        1 => index().prop_map(Step::Refuse),
        1 => index().prop_map(Step::Doubt),
        1 => Just(Step::Abandon),
        final_failures => prop_oneof![index().prop_map(Step::Reject), Just(Step::TimeOut)],
    ];
    proptest::collection::vec(step, 0..300)
}

struct World {
    sequencer: Sequencer<Batch>,
    partition: Partition,
    /// A request has no attempt once its sender has been answered.
    requests: Vec<(Option<Attempt>, Batch)>,
    answers: Vec<(Attempt, Result<Offset, Error>)>,
    admitted: usize,
    outcomes: Vec<(Batch, Result<Offset, bool>)>,
}

fn pick<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(index % items.len()))
}

impl World {
    fn after(steps: Vec<Step>) -> Self {
        let mut world = Self {
            sequencer: Sequencer::new(1),
            partition: Partition::default(),
            requests: Vec::new(),
            answers: Vec::new(),
            admitted: 0,
            outcomes: Vec::new(),
        };
        for step in steps {
            world.step(step);
        }
        world
    }

    fn step(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Admit(records) if self.sequencer.has_capacity() => {
                let number = self.admitted;
                self.sequencer.admit(records, |stamp| Batch {
                    number,
                    stamp,
                    records,
                });
                self.admitted += 1;
            }
            Step::Admit(_) => {}
            Step::Send => {
                let (attempt, batch) = self.sequencer.send()?;
                self.requests.push((Some(attempt), *batch));
            }
            Step::Arrive(index) => {
                let (attempt, batch) = pick(&mut self.requests, index)?;
                let answer = self.partition.append(batch);
                self.answers.push((attempt?, answer));
            }
            Step::Refuse(index) => {
                let (attempt, _) = pick(&mut self.requests, index)?;
                self.answers.push((attempt?, Err(passing())));
            }
            Step::Reject(index) => {
                let (attempt, _) = pick(&mut self.requests, index)?;
                self.answers
                    .push((attempt?, Err(refusal(ErrorCode::TooLarge))));
            }
            Step::Doubt(index) => {
                let (attempt, batch) = pick(&mut self.requests, index)?;
                self.requests.push((None, batch));
                self.answers
                    .push((attempt?, Err(passing().with_doubt(true))));
            }
            Step::Hear(index) => {
                let (attempt, answer) = pick(&mut self.answers, index)?;
                let for_good = self.sequencer.answer(attempt, &answer);
                while let Some((batch, offset)) = self.sequencer.take_stored() {
                    self.outcomes.push((batch, Ok(offset)));
                }
                if for_good {
                    self.step(Step::TimeOut);
                }
            }
            Step::Abandon => self.sequencer.abandon(),
            Step::TimeOut => self.outcomes.extend(self.sequencer.fail()),
        }
        Some(())
    }

    /// Lets the network behave until everything is settled and every straggler has arrived.
    fn heal(&mut self) {
        for _ in 0..1000 {
            for step in [Step::Send, Step::Arrive(0), Step::Hear(0)] {
                self.step(step);
            }
        }
        assert!(self.requests.is_empty() && self.answers.is_empty());
        assert_eq!(self.sequencer.first(), None);
    }

    fn check_outcomes(&self) {
        let log = &self.partition.log;
        assert!(
            log.is_sorted_by(|a, b| a.0.number < b.0.number),
            "repeated or reordered: {log:?}"
        );
        assert!(
            self.outcomes
                .iter()
                .map(|(batch, _)| batch.number)
                .eq(0..self.admitted)
        );
        for (batch, outcome) in &self.outcomes {
            let stored = log.iter().find(|(stored, _)| stored == batch);
            match outcome {
                Ok(offset) => assert_eq!(stored, Some(&(*batch, *offset))),
                Err(in_doubt) => assert!(*in_doubt || stored.is_none(), "{batch:?} was stored"),
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn passing_failures_lose_repeat_and_reorder_nothing(steps in steps(0)) {
        let mut world = World::after(steps);
        world.heal();
        world.check_outcomes();
        prop_assert!(world.outcomes.iter().all(|(_, outcome)| outcome.is_ok()));
    }

    #[test]
    fn failures_for_good_are_truthful_keep_the_order_and_leave_it_usable(steps in steps(2)) {
        let mut world = World::after(steps);
        world.heal();
        world.step(Step::Admit(1));
        world.heal();
        world.check_outcomes();
        prop_assert!(world.outcomes.last().unwrap().1.is_ok());
    }
}

#[test]
fn the_first_batch_goes_alone_and_then_five_are_in_flight_at_most() {
    use Step::*;
    let eager = || [Admit(1), Send].into_iter().cycle().take(20);
    assert_eq!(World::after(eager().collect()).requests.len(), 1);
    let later = eager().chain([Arrive(0), Hear(0)]).chain(eager());
    assert_eq!(World::after(later.collect()).requests.len(), 5);
}

#[test]
fn a_refusal_means_nothing_stored_only_if_no_attempt_was_in_doubt() {
    use Step::*;
    let refused = World::after(vec![Admit(1), Send, Reject(0), Hear(0)]);
    assert_eq!(refused.outcomes[0].1, Err(false));
    let doubted = World::after(vec![
        Admit(1),
        Send,
        Doubt(0),
        Hear(0),
        Send,
        Reject(1),
        Hear(0),
    ]);
    assert_eq!(doubted.outcomes[0].1, Err(true));
}

#[test]
fn batches_are_taken_back_only_once_a_seal_has_settled_the_doubt_and_then_leave_no_gap() {
    use Step::*;
    let mut world = World::after(vec![
        Admit(2),
        Send,
        Arrive(0),
        Hear(0),
        Admit(1),
        Admit(1),
        Send,
        Abandon,
    ]);
    let sequencer = &mut world.sequencer;
    for (error, is_settled) in [
        (passing(), false),
        (refusal(ErrorCode::LayoutChanged), true),
    ] {
        let (attempt, _) = sequencer.send().unwrap();
        assert!(!sequencer.answer(attempt, &Err(error)));
        assert_eq!(sequencer.has_stored_none(), is_settled);
    }
    assert!(sequencer.take_back().map(|it| it.number).eq([1, 2]));
    world.requests.clear();
    world.step(Admit(3));
    world.heal();
    assert_eq!(world.outcomes[1].1, Ok(2));
}

#[test]
fn a_new_id_is_needed_when_the_epochs_run_out() {
    let mut sequencer = Sequencer::new(1);
    for _ in 0..=i16::MAX {
        sequencer.admit(1, |stamp| stamp);
        sequencer.fail();
    }
    assert!(sequencer.needs_id() && !sequencer.has_capacity());
    sequencer.set_id(2);
    sequencer.admit(1, |stamp| stamp);
    assert_eq!(
        sequencer.first(),
        Some(&ProducerStamp {
            id: 2,
            epoch: 0,
            sequence: 0
        })
    );
}
