use millrace_record::{BatchBuilder, Compression, ProducerStamp, Record};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Outcome::{BaseOffset, Crowded, Ended, Fenced, OutOfOrder, Sealed, Stale};
use super::*;
use crate::wire::Mark;

const BY_RECORD: Append = Append {
    time_ms: 0,
    numbered_by_request: false,
    layout_epoch: 1,
    producer_expiry_ms: 1000,
    max_producers: 3,
    former_producers: 0,
    chooser: 0,
    era: 0,
    fingerprint: None,
    keeps_to_transaction: false,
    min_memory_ms: 0,
    max_recent_producers: 0,
    keeps_timestamp: false,
    stream: None,
};
const BY_REQUEST: Append = Append {
    numbered_by_request: true,
    ..BY_RECORD
};

/// A producer's id, epoch and sequence.
type Stamp = (i64, i16, i32);

fn producer_stamp((id, epoch, sequence): Stamp) -> ProducerStamp {
    ProducerStamp {
        id,
        epoch,
        sequence,
    }
}

impl State {
    fn send(&mut self, command: Append, stamp: Stamp, records: u32) -> Outcome {
        let mut batch = BatchBuilder::default();
        (0..records).for_each(|_| batch.push(&Record::default()));
        let batch = batch.finish(Compression::None, Some(producer_stamp(stamp)));
        self.append(&command, &batch, 1 + self.summary.end_offset / 10, None)
    }

    fn send_in(&mut self, serial: u64, stamp: Stamp) -> Outcome {
        let mut batch = BatchBuilder::default();
        batch.push(&Record::default());
        let batch = batch.finish_transactional(Compression::None, producer_stamp(stamp));
        let token = TransactionToken {
            serial,
            ..TransactionToken::default()
        };
        self.append(&BY_RECORD, &batch, 1, Some(token))
    }

    /// Returns the offsets of the transaction, if it is aborted.
    fn end(
        &mut self,
        serial: u64,
        (id, epoch): (i64, i16),
        commits: bool,
    ) -> Option<(Offset, Offset)> {
        let mark = Mark {
            append: Some(BY_RECORD),
            serial,
            commits,
            is_noted: true,
            marks_empty: true,
        };
        let aborted = self.mark(&mark, &Batch::marker(id, epoch, commits), 1)?;
        Some((aborted.first_offset, aborted.marker_offset))
    }
}

#[test]
fn a_trim_only_moves_the_start_forward_and_forgets_the_terms_before_it() {
    let mut state = State::default();
    for n in 0..3 {
        state.send(BY_RECORD, (1, 0, n * 10), 10);
    }
    assert_eq!(state.trim(31), Outcome::Beyond(30));
    assert_eq!(
        [15, 5].map(|before| state.trim(before)),
        [Outcome::StartOffset(15); 2]
    );
    assert_eq!(state.terms, [(2, 10), (3, 20)].into());
    assert_eq!(state.term_end(1).end_offset, 10);
    assert_eq!(state.term_end(2).end_offset, 20);
    assert_eq!(state.send(BY_RECORD, (1, 0, 0), 10), BaseOffset(0));
}

#[test]
fn a_repeat_gets_its_first_offset_until_five_more_batches_are_stored() {
    let mut state = State::default();
    for n in 0..5 {
        assert_eq!(
            state.send(BY_RECORD, (7, 0, n * 2), 2),
            BaseOffset(n as u64 * 2)
        );
        assert_eq!(state.send(BY_RECORD, (7, 0, 0), 2), BaseOffset(0));
    }
    assert_eq!(state.send(BY_RECORD, (7, 0, 10), 2), BaseOffset(10));
    assert_eq!(state.send(BY_RECORD, (7, 0, 0), 2), Stale(2));
    assert_eq!(state.summary.end_offset, 12);
}

#[test]
fn a_second_batch_never_overtakes_the_first() {
    let mut state = State::default();
    assert_eq!(state.send(BY_RECORD, (7, 0, 2), 2), OutOfOrder(0));
    assert_eq!(state.send(BY_RECORD, (7, 0, 0), 2), BaseOffset(0));
    assert_eq!(state.send(BY_RECORD, (7, 0, 4), 2), OutOfOrder(2));
}

#[test]
fn a_higher_epoch_starts_again_and_shuts_out_the_lower() {
    let mut state = State::default();
    assert_eq!(state.send(BY_RECORD, (7, 0, 0), 1), BaseOffset(0));
    assert_eq!(state.send(BY_RECORD, (7, 1, 1), 1), OutOfOrder(0));
    assert_eq!(state.send(BY_RECORD, (7, 1, 0), 1), BaseOffset(1));
    assert_eq!(state.send(BY_RECORD, (7, 0, 1), 1), Fenced(1));
}

#[test]
fn requests_may_skip_a_partition_but_not_go_back() {
    let mut state = State::default();
    assert_eq!(state.send(BY_REQUEST, (7, 0, 3), 4), BaseOffset(0));
    assert_eq!(state.send(BY_REQUEST, (7, 0, 4), 1), BaseOffset(4));
    assert_eq!(state.send(BY_REQUEST, (7, 0, 9), 1), BaseOffset(5));
    assert_eq!(state.send(BY_REQUEST, (7, 0, 3), 4), BaseOffset(0));
    assert_eq!(state.send(BY_REQUEST, (7, 0, 2), 1), OutOfOrder(10));
}

#[test]
fn a_producer_that_was_forgotten_goes_on_where_it_was_and_sequences_wrap() {
    let mut state = State::default();
    let later = Append {
        time_ms: 1001,
        ..BY_RECORD
    };
    assert_eq!(state.send(BY_RECORD, (7, 0, 0), 1), BaseOffset(0));
    assert_eq!(state.send(later, (8, 0, 0), 1), BaseOffset(1));
    assert_eq!(state.send(later, (9, 0, 5), 1), OutOfOrder(0));
    assert_eq!(state.send(later, (7, 0, i32::MAX), 2), BaseOffset(2));
    assert_eq!(state.send(later, (7, 0, 1), 1), BaseOffset(4));
    assert_eq!(state.send(later, (7, 0, i32::MAX - 1), 1), Stale(i32::MAX));
}

#[test]
fn a_crowd_of_new_producers_waits_rather_than_have_a_repeat_stored_again() {
    let mut state = State::default();
    let at = |time_ms| Append {
        time_ms,
        min_memory_ms: 100,
        max_recent_producers: 5,
        ..BY_RECORD
    };
    for id in 0..5 {
        assert_eq!(state.send(at(id), (id, 0, 0), 1), BaseOffset(id as u64));
    }
    assert_eq!(state.send(at(99), (5, 0, 0), 1), Crowded(true));
    assert_eq!(state.send(at(99), (0, 0, 0), 1), BaseOffset(0));
    assert_eq!(state.send(at(100), (5, 0, 0), 1), BaseOffset(5));
    assert_eq!(state.send(at(100), (1, 0, 0), 1), BaseOffset(1));
    // A producer that has been idle for longer goes on where it was.
    assert_eq!(state.send(at(500), (0, 0, 1), 1), BaseOffset(6));
    assert_eq!(state.producers.len(), 3);
}

#[test]
fn the_stable_offset_waits_for_the_oldest_open_transaction() {
    let mut state = State::default();
    state.send(BY_RECORD, (9, 0, 0), 2);
    assert_eq!(
        [7, 8].map(|id| state.send_in(1, (id, 0, 0))),
        [BaseOffset(2), BaseOffset(3)]
    );
    assert_eq!(state.end(1, (8, 1), true), None);
    assert_eq!(state.summary.stable(), 2);
    state.trim(3);
    assert_eq!(state.summary.stable(), 3);
    assert_eq!(state.end(1, (7, 1), false), Some((2, 5)));
    assert_eq!(state.summary.stable(), 6);
}

#[test]
fn a_marker_shuts_out_a_late_write_where_nothing_was_written() {
    let mut state = State::default();
    for _repeat in 0..2 {
        let aborted = state.end(1, (7, 1), false);
        assert_eq!((aborted, state.summary.end_offset), (None, 1));
    }
    assert_eq!(state.send_in(1, (7, 0, 0)), Ended(true));
    assert_eq!(state.send(BY_RECORD, (7, 0, 0), 1), Fenced(1));
    assert_eq!(state.send_in(2, (7, 1, 1)), OutOfOrder(0));
    assert_eq!(state.send_in(2, (7, 1, 0)), BaseOffset(1));
}

#[test]
fn a_marker_without_records_takes_no_offset_below_level_4_or_in_a_closed_partition() {
    let mut state = State::default();
    let earlier = Mark {
        append: Some(BY_RECORD),
        serial: 1,
        ..Mark::default()
    };
    state.mark(&earlier, &Batch::marker(7, 0, false), 1);
    state.seal_for(2, true);
    state.end(2, (7, 0), true);
    assert_eq!(state.producer(7).unwrap().marked, 2);
    assert_eq!(state.summary.end_offset, 0);
}

#[test]
fn within_one_epoch_a_late_marker_or_write_does_not_touch_the_next_transaction() {
    let mut state = State::default();
    state.send_in(1, (7, 0, 0));
    assert_eq!(state.send_in(2, (7, 0, 1)), Crowded(true));
    assert_eq!(state.end(1, (7, 0), false), Some((0, 1)));
    assert_eq!(state.send_in(2, (7, 0, 1)), BaseOffset(2));
    assert_eq!(state.end(1, (7, 0), false), None);
    assert_eq!(state.summary.stable(), 2);
    assert_eq!(state.send_in(1, (7, 0, 2)), Ended(true));
}

#[test]
fn a_producer_with_an_open_transaction_is_never_forgotten() {
    let mut state = State::default();
    state.send_in(1, (1, 0, 0));
    (2..9).for_each(|id| _ = state.send(BY_RECORD, (id, 0, 0), 1));
    assert_eq!(
        [20, 21, 22].map(|id| state.send_in(1, (id, 0, 0))),
        [BaseOffset(8), BaseOffset(9), Crowded(true)]
    );
    assert_eq!(state.end(1, (1, 1), false), Some((0, 10)));
}

impl State {
    fn seal_for(&mut self, layout_epoch: u32, closes: bool) -> (u32, Offset) {
        self.seal(Seal {
            layout_epoch,
            closes,
            ..Seal::default()
        });
        (self.summary.layout_epoch, self.summary.barrier)
    }
}

#[test]
fn a_seal_refuses_what_was_routed_before_it_but_a_repeat_and_keeps_its_first_barrier() {
    let mut state = State::default();
    let chosen = Append {
        chooser: Chooser::Client.into(),
        ..BY_RECORD
    };
    state.send(BY_RECORD, (1, 0, 0), 2);
    assert_eq!(state.seal_for(2, false), (2, 2));
    assert_eq!(
        [0, 2, 3].map(|sequence| state.send(BY_RECORD, (1, 0, sequence), 2)),
        [BaseOffset(0), Sealed(2), Sealed(2)]
    );
    assert_eq!(state.send(chosen, (2, 0, 0), 1), BaseOffset(2));
    assert_eq!(state.seal_for(1, true), (2, 2));
    assert_eq!(state.send(chosen, (2, 0, 1), 1), BaseOffset(3));
    assert_eq!(
        [true, false].map(|closes| state.seal_for(2, closes)),
        [(2, 2); 2]
    );
    assert_eq!(state.send(chosen, (2, 0, 2), 1), Sealed(2));
    let rerouted = Append {
        layout_epoch: 2,
        ..BY_RECORD
    };
    assert_eq!(state.send(rerouted, (1, 0, 2), 1), BaseOffset(4));
}

#[test]
fn a_request_brings_one_batch_in_each_era_and_each_is_recognised() {
    let mut state = State::default();
    let offsets = [0, 1, 0, 1].map(|era| state.send(Append { era, ..BY_REQUEST }, (1, 0, 7), 1));
    assert_eq!(offsets, [0, 1, 0, 1].map(BaseOffset));
}

#[test]
fn a_request_that_was_overtaken_before_a_seal_is_not_sent_on_to_the_next_layout() {
    let mut state = State::default();
    let mut command = Append {
        layout_epoch: 1,
        ..BY_REQUEST
    };
    command.set_chooser(Chooser::Layout);
    state.send(command, (1, 0, 1), 1);
    state.seal_for(2, false);
    assert_eq!(
        [0, 2].map(|sequence| state.send(command, (1, 0, sequence), 1)),
        [OutOfOrder(2), Sealed(2)]
    );
}

#[test]
fn a_partition_that_follows_a_freed_one_goes_on_from_its_offsets_and_its_producers() {
    let mut state = State::default();
    let seal = Seal {
        layout_epoch: 1,
        initial_offset: 40,
        former_producers: 5,
        ..Seal::default()
    };
    state.seal(seal);
    assert_eq!(
        [4, 6].map(|id| state.send(BY_RECORD, (id, 0, 9), 1)),
        [BaseOffset(40), OutOfOrder(0)]
    );
    state.seal(seal);
    assert_eq!(state.summary.start_offset..state.summary.end_offset, 40..41);
    assert_eq!(state.summary.barrier, 40);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn batches_in_any_order_are_stored_once_in_order_and_refusals_are_truthful(
        by_request: bool,
        sends in prop::collection::vec((0..3i64, -7..3i32), 0..200),
    ) {
        let mut state = State::default();
        let mut stored = vec![BTreeMap::new(); 3];
        for (id, ahead) in sends {
            let stored = &mut stored[id as usize];
            let next = stored.last_key_value().map_or(0, |(last, _)| last + 1);
            let (sequence, end) = (0.max(next + ahead), state.summary.end_offset);
            match state.send(if by_request { BY_REQUEST } else { BY_RECORD }, (id, 0, sequence), 1) {
                BaseOffset(offset) if offset == end => {
                    prop_assert!(sequence == next || by_request && sequence > next);
                    stored.insert(sequence, offset);
                }
                BaseOffset(offset) => prop_assert_eq!(stored.get(&sequence), Some(&offset)),
                OutOfOrder(_) => prop_assert!(sequence != next && !stored.contains_key(&sequence)),
                Stale(_) => prop_assert!(stored.range(sequence + 1..).count() >= 5),
                other => prop_assert!(false, "an append in one epoch got {other:?}"),
            }
        }
        prop_assert_eq!(state.summary.end_offset, stored.iter().map(|stored| stored.len() as u64).sum::<u64>());
    }

    #[test]
    fn the_changed_keys_always_add_up_to_the_state(sends in prop::collection::vec((0..6i64, 0..2i16, 0..3i32, 0..3000i64, 0..4u64, 0..4u8), 0..100)) {
        let (mut state, mut keys) = (State::default(), StateKeys::new());
        for (id, epoch, sequence, time_ms, serial, kind) in sends {
            match kind {
                0 => _ = state.send(Append { time_ms, ..BY_RECORD }, (id + 1, epoch, sequence), 1),
                1 => _ = state.send_in(serial, (id + 1, epoch, sequence)),
                _ => _ = state.end(serial, (id + 1, epoch), kind == 2),
            }
            for (key, value) in state.take_changes() {
                match value {
                    Some(value) => keys.insert(key, value),
                    None => keys.remove(&key),
                };
            }
            prop_assert!(state.producers.len() <= 3);
            prop_assert_eq!(&State::restore(&keys).unwrap(), &state);
            prop_assert_eq!(&State::restore(&state.export()).unwrap(), &state);
        }
    }
}

#[test]
fn a_repeat_must_have_the_first_fingerprint_unless_either_came_before_level_4() {
    let mut state = State::default();
    let mut send = |sequence, fingerprint| {
        let command = Append {
            fingerprint,
            ..BY_RECORD
        };
        state.send(command, (1, 0, sequence), 1)
    };
    assert_eq!([send(0, None), send(0, Some(7))], [BaseOffset(0); 2]);
    assert_eq!(
        [Some(7), Some(7), None].map(|it| send(1, it)),
        [BaseOffset(1); 3]
    );
    assert_eq!(send(1, Some(8)), Outcome::Reused(1));
}

#[test]
fn a_closed_partition_takes_writes_of_its_own_epoch_until_it_is_found_empty() {
    let mut state = State::default();
    let write = |layout_epoch| Append {
        layout_epoch,
        ..BY_RECORD
    };
    let retirement = Seal {
        layout_epoch: 2,
        closes: true,
        retires: true,
        ..Seal::default()
    };
    state.seal_for(2, true);
    assert_eq!(state.send(write(2), (1, 0, 0), 1), BaseOffset(0));
    state.seal(retirement);
    assert_eq!(state.send(write(2), (1, 0, 1), 1), BaseOffset(1));
    state.trim(2);
    state.seal(retirement);
    assert_eq!(state.send(write(2), (1, 0, 2), 1), Sealed(2));
    state.seal_for(3, false);
    state.seal(retirement);
    assert_eq!(state.send(write(3), (1, 0, 2), 1), BaseOffset(2));
}
