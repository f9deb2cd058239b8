use super::*;
use crate::ErrorCode;

fn buffer(options: ProducerOptions, led: &[bool]) -> Buffer {
    let mut buffer = Buffer::new(options, 0);
    buffer.set_layout(1 << 20, led.iter().copied());
    buffer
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
fn a_stuck_partition_leaves_room_for_another_and_settling_frees_its_own() {
    let mut buffer = buffer(ProducerOptions::default().buffer_bytes(20_000), &[true; 2]);
    let taken = std::iter::from_fn(|| push(&mut buffer, Some(0), kilobyte())).count();
    assert_eq!(taken, 10);
    assert!(push(&mut buffer, Some(1), kilobyte()).is_some());
    let batch = buffer.pop(0).unwrap();
    assert!(push(&mut buffer, Some(0), kilobyte()).is_none());
    buffer.settle(0, batch.promise, Ok(0));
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
        buffer.settle(partition, batch.promise, result);
    }
    let offset = |delivery: Delivery| delivery.now_or_never().unwrap().map(|stored| stored.offset);
    assert_eq!(
        [first, second, failed].map(offset),
        [Ok(40), Ok(41), Err(error.clone())]
    );
    assert_eq!(buffer.take_failure(), Some(error));
}
