use super::*;
use crate::{Compression, ErrorCode};

fn buffer(options: ProducerOptions, led: &[bool]) -> Buffer {
    let mut buffer = Buffer::new(options, 0);
    buffer.set_layout(
        Layout {
            epoch: 1,
            count: led.len() as u32,
        },
        1 << 20,
        led.iter().copied(),
    );
    buffer
}

fn resize(buffer: &mut Buffer, epoch: u32, count: u32) {
    buffer.set_layout(Layout { epoch, count }, 1 << 20, (0..count).map(|_| true));
}

/// Stores every batch, and returns the values in each partition.
fn store_all(buffer: &mut Buffer) -> Vec<Vec<String>> {
    let store = |partition| {
        let mut values = Vec::new();
        while let Some(Unsent {
            builder,
            completion,
            ..
        }) = buffer.pop(partition)
        {
            buffer.settle(partition, completion, Ok(values.len() as u64));
            let records = builder
                .finish(Compression::None, None)
                .records(1 << 20)
                .unwrap();
            values.extend(
                records.map(|it| String::from_utf8(it.unwrap().1.value.unwrap().into()).unwrap()),
            );
        }
        values
    };
    (0..2).map(store).collect()
}

fn push(buffer: &mut Buffer, partition: Option<u32>, record: crate::Record) -> Option<Delivery> {
    let record = record.timestamp(0).timestamped();
    buffer.push(partition, &record, size_alone(&record), Instant::now)
}

fn kilobyte() -> crate::Record {
    crate::Record::new(vec![0; 1000])
}

fn keyless_partitions(buffer: &mut Buffer, count: usize) -> Vec<u32> {
    (0..count)
        .map(|_| push(buffer, None, kilobyte()).unwrap().partition())
        .collect()
}

#[test]
fn sticky_fills_one_batch_and_moves_on_past_a_leaderless_partition() {
    let mut buffer = buffer(
        ProducerOptions::default().batch_bytes(3500),
        &[true, false, true],
    );
    assert_eq!(keyless_partitions(&mut buffer, 7), [0, 0, 0, 2, 2, 2, 0]);
    let first = buffer.pop(0).unwrap();
    assert!(first.full && first.builder.record_count() == 3);
}

#[test]
fn round_robin_takes_turns_and_passes_over_a_partition_only_once_it_has_failed() {
    let options = ProducerOptions::default().partitioner(Partitioner::RoundRobin);
    let mut buffer = buffer(options, &[true, false, true]);
    assert_eq!(keyless_partitions(&mut buffer, 3), [0, 1, 2]);
    buffer.note_failed_attempt(1);
    assert_eq!(keyless_partitions(&mut buffer, 3), [0, 2, 0]);
}

#[test]
fn a_key_picks_its_partition_even_without_a_leader() {
    let mut buffer = buffer(ProducerOptions::default(), &[false; 7]);
    let delivery = push(&mut buffer, None, kilobyte().key("user-1")).unwrap();
    assert_eq!(delivery.partition(), partition_for_key(b"user-1", 7));
}

#[test]
fn a_stuck_partition_leaves_space_for_another_and_settling_frees_its_own() {
    let mut buffer = buffer(ProducerOptions::default().buffer_bytes(20_000), &[true; 2]);
    let taken = std::iter::from_fn(|| push(&mut buffer, Some(0), kilobyte())).count();
    assert_eq!(taken, 10);
    assert!(push(&mut buffer, Some(1), kilobyte()).is_some());
    let batch = buffer.pop(0).unwrap();
    assert!(push(&mut buffer, Some(0), kilobyte()).is_none());
    buffer.settle(0, batch.completion, Ok(0));
    assert!(push(&mut buffer, Some(0), kilobyte()).is_some());
}

#[test]
fn a_record_larger_than_the_buffer_is_taken_alone() {
    let mut buffer = buffer(ProducerOptions::default().buffer_bytes(10), &[true; 2]);
    assert!(push(&mut buffer, Some(0), kilobyte()).is_some());
    assert!(push(&mut buffer, Some(1), kilobyte()).is_none());
}

#[test]
fn records_share_their_batchs_fate() {
    let mut buffer = buffer(ProducerOptions::default(), &[true; 2]);
    let [first, second, failed] =
        [0, 0, 1].map(|partition| push(&mut buffer, Some(partition), kilobyte()).unwrap());
    let error = Error::refused(ErrorCode::TooLarge, "too large");
    for (partition, result) in [(0, Ok(40)), (1, Err(error.clone()))] {
        let batch = buffer.pop(partition).unwrap();
        buffer.settle(partition, batch.completion, result);
    }
    let offset = |delivery: Delivery| delivery.now_or_never().unwrap().map(|stored| stored.offset);
    assert_eq!(
        [first, second, failed].map(offset),
        [Ok(40), Ok(41), Err(error.clone())]
    );
    assert_eq!(buffer.take_failure(), Some(error));
}

#[test]
fn a_resize_moves_refused_and_unsent_records_in_order_and_their_deliveries_follow() {
    let mut buffer = buffer(ProducerOptions::default().batch_bytes(150), &[true; 5]);
    let key = |number: usize| format!("key-{}", number % 7);
    let deliveries = Vec::from_iter((0..100).map(|number| {
        push(
            &mut buffer,
            None,
            crate::Record::new(number.to_string()).key(key(number)),
        )
        .unwrap()
    }));
    let in_flight = (0..5).filter_map(|partition| {
        buffer.pop(partition).map(|it| {
            (
                partition,
                it.builder.finish(Compression::Lz4, None),
                it.completion,
            )
        })
    });
    let refused = in_flight.collect();
    resize(&mut buffer, 2, 2);
    assert!(buffer.is_outdated() && buffer.layout_epoch() == 1);
    buffer.reroute("t", refused);
    assert!(!buffer.is_outdated() && buffer.layout_epoch() == 2);

    let logs = store_all(&mut buffer);
    let stored = Vec::from_iter(
        deliveries
            .into_iter()
            .map(|it| it.now_or_never().unwrap().unwrap()),
    );
    for (number, at) in stored.iter().enumerate() {
        assert_eq!(at.partition, partition_for_key(key(number).as_bytes(), 2));
        assert_eq!(
            logs[at.partition as usize][at.offset as usize],
            number.to_string()
        );
        assert!(number < 7 || stored[number - 7].offset < at.offset);
    }
    assert_eq!((logs.concat().len(), buffer.bytes), (100, 0));
}

#[test]
fn a_record_for_a_chosen_partition_stays_there_or_fails_with_it() {
    let mut buffer = buffer(ProducerOptions::default(), &[true; 3]);
    let key = (0..)
        .map(|it: u32| it.to_string())
        .find(|key| [3, 2].map(|count| partition_for_key(key.as_bytes(), count)) == [1, 0])
        .unwrap();
    let [.., removed] = [
        (Some(1), "a"),
        (None, "b"),
        (Some(1), "c"),
        (Some(1), "d"),
        (None, "e"),
        (Some(2), "f"),
    ]
    .map(|(partition, value)| {
        push(
            &mut buffer,
            partition,
            crate::Record::new(value).key(key.clone()),
        )
        .unwrap()
    });
    resize(&mut buffer, 2, 2);
    buffer.reroute("t", Vec::new());
    assert_eq!(store_all(&mut buffer), [&["b", "e"][..], &["a", "c", "d"]]);
    let error = removed.now_or_never().unwrap().unwrap_err();
    assert_eq!(
        (error.code(), buffer.take_failure()),
        (ErrorCode::PartitionNotFound, Some(error))
    );
}

#[test]
fn only_the_very_next_epoch_with_the_same_count_has_moved_no_key() {
    let mut buffer = buffer(ProducerOptions::default(), &[true; 3]);
    resize(&mut buffer, 2, 3);
    assert!(!buffer.is_outdated() && buffer.layout_epoch() == 2);
    resize(&mut buffer, 4, 3);
    resize(&mut buffer, 3, 8);
    assert!(buffer.is_outdated() && buffer.partition_count() == 3);
}
