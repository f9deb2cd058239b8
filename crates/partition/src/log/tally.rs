//! Remembers the long stretches and the whole counts of records that one replica has counted.

use std::collections::BTreeMap;
use std::ops::Range;

use millrace_record::Offset;
use parking_lot::Mutex;

use crate::wire::Compacted;

/// How many stretches a replica remembers.
const MAX_STRETCHES: usize = 1024;
/// How many whole counts a replica remembers.
const MAX_COUNTS: usize = 64;

/// What has been counted of one replica.
#[derive(Default)]
pub struct Tally {
    stretches: Mutex<Stretches>,
    counts: Mutex<Counts>,
}

/// A replica's end, and how far it is compacted. A count holds until either changes.
type Version = (Offset, Compacted);

#[derive(Default)]
struct Counts {
    version: Version,
    by_span: BTreeMap<(Offset, Offset), u64>,
}

#[derive(Default)]
struct Stretches {
    /// How far the replica was compacted. The stretches hold until that changes.
    compacted: Compacted,
    by_start: BTreeMap<Offset, Stretch>,
}

#[derive(Clone, Copy)]
pub struct Stretch {
    pub end: Offset,
    pub records: u64,
}

impl Tally {
    /// The first stretch that lies within `offsets`, after its start.
    pub fn first_in(
        &self,
        offsets: Range<Offset>,
        compacted: Compacted,
    ) -> Option<(Offset, Stretch)> {
        let known = self.stretches.lock();
        let (&start, &stretch) = known.by_start.range(offsets.start..).next()?;
        (known.compacted == compacted && stretch.end <= offsets.end).then_some((start, stretch))
    }

    pub fn remember(&self, start: Offset, stretch: Stretch, compacted: Compacted) {
        let known = &mut *self.stretches.lock();
        if std::mem::replace(&mut known.compacted, compacted) != compacted {
            known.by_start.clear();
        }
        known.by_start.insert(start, stretch);
        if known.by_start.len() > MAX_STRETCHES {
            known.join_pairs();
        }
        if known.by_start.len() > MAX_STRETCHES {
            known.by_start.pop_first();
        }
    }

    pub fn forget(&self) {
        self.stretches.lock().by_start.clear();
        self.counts.lock().by_span.clear();
    }

    pub fn recall_count(&self, span: (Offset, Offset), version: Version) -> Option<u64> {
        let known = self.counts.lock();
        let records = known.by_span.get(&span).copied();
        records.filter(|_| known.version == version)
    }

    pub fn remember_count(&self, span: (Offset, Offset), records: u64, version: Version) {
        let known = &mut *self.counts.lock();
        if std::mem::replace(&mut known.version, version) != version {
            known.by_span.clear();
        }
        known.by_span.insert(span, records);
        if known.by_span.len() > MAX_COUNTS {
            known.by_span.pop_first();
        }
    }
}

impl Stretches {
    /// Frees memory without forgetting a stretch, or every count would walk the start of a very long backlog again.
    fn join_pairs(&mut self) {
        let mut apart = std::mem::take(&mut self.by_start);
        while let Some((start, mut stretch)) = apart.pop_first() {
            if let Some(next) = apart.remove(&stretch.end) {
                (stretch.end, stretch.records) = (next.end, stretch.records + next.records);
            }
            self.by_start.insert(start, stretch);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_of_more_stretches_than_the_limit_is_remembered_whole() {
        let (tally, compacted) = (Tally::default(), Compacted::default());
        let count = 5 * MAX_STRETCHES as u64;
        for start in (0..count).map(|number| number * 10) {
            let (end, records) = (start + 10, 3);
            tally.remember(start, Stretch { end, records }, compacted);
        }
        assert!(tally.stretches.lock().by_start.len() <= MAX_STRETCHES);
        let (mut at, mut records) = (0, 0);
        while let Some((start, stretch)) = tally.first_in(at..count * 10, compacted) {
            assert_eq!(start, at);
            (at, records) = (stretch.end, records + stretch.records);
        }
        assert_eq!((at, records), (count * 10, count * 3));
    }

    #[test]
    fn a_count_holds_until_the_replica_grows_or_is_compacted() {
        let (tally, before) = (Tally::default(), Compacted::default());
        let after = Compacted { clean: 9, ..before };
        tally.remember_count((2, 9), 5, (9, before));
        let recalled =
            [(9, before), (10, before), (9, after)].map(|it| tally.recall_count((2, 9), it));
        assert_eq!(recalled, [Some(5), None, None]);
        tally.remember_count((3, 9), 1, (9, after));
        assert_eq!(tally.recall_count((2, 9), (9, after)), None);
    }
}
