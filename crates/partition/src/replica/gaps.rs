//! Takes readers across offsets that hold no record.
//!
//! Several of Kafka's clients move on only by the offsets of the records that they decode, so they would fetch an empty
//! batch for ever. A reader gets a marker in place of one, which is a record that no application is to see.

use millrace_record::{Batch, Offset};

/// Whether `batches` are only the last batch before `end`, and compaction may have left it no record from `offset` on.
pub fn may_end_in_gap(batches: &[Batch], offset: Offset, end: Offset) -> bool {
    matches!(batches, [last] if last.is_thinned() && last.base_offset() < offset && last.end_offset() >= end)
}

/// Leaves out the empty batches. If no other is left, one marker takes the reader past them, or else to `end`.
pub fn bridge(batches: &mut Vec<Batch>, end: Offset) {
    let last = batches.last();
    let (reached, epoch) = last.map_or((end, -1), |last| (last.end_offset(), last.leader_epoch()));
    batches.retain(|batch| batch.record_count() > 0);
    if batches.is_empty() {
        batches.push(Batch::marker(-1, -1, true).stamped(reached - 1, epoch));
    }
}

#[cfg(test)]
mod tests {
    use millrace_record::{BatchBuilder, Compression, Record};

    use super::*;

    fn three_records_at(offset: Offset) -> Batch {
        let mut builder = BatchBuilder::default();
        (0..3).for_each(|_| builder.push(&Record::default()));
        builder.finish(Compression::Lz4, None).stamped(offset, 1)
    }

    fn bridged(mut batches: Vec<Batch>, end: Offset) -> Vec<(Offset, bool)> {
        bridge(&mut batches, end);
        Vec::from_iter(batches.iter().map(|it| (it.end_offset(), it.is_marker())))
    }

    #[test]
    fn a_reader_always_gets_a_record_and_a_marker_only_where_there_is_none() {
        let empty_at = |offset| Batch::empty(1).stamped(offset, 1);
        let mixed = vec![empty_at(0), three_records_at(2), empty_at(5)];
        assert_eq!(bridged(mixed, 7), [(5, false)]);
        assert_eq!(bridged(vec![empty_at(5)], 20), [(7, true)]);
        assert_eq!(bridged(Vec::new(), 20), [(20, true)]);
    }

    #[test]
    fn a_last_batch_that_has_lost_its_last_record_ends_in_a_gap() {
        let whole = three_records_at(4);
        let thinned = [whole.retain(|it| it.offset < 6).unwrap().unwrap()];
        assert!(may_end_in_gap(&thinned, 6, 7) && !thinned[0].has_record_from(6));
        assert!(thinned[0].has_record_from(5));
        assert!(!may_end_in_gap(&thinned, 6, 8) && !may_end_in_gap(&[whole], 6, 7));
    }
}
