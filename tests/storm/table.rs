//! What was written to the compacted topic and read from it, and what compaction must not have done to it.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::checker::Kind;

/// A compacted topic of one partition, with one writer.
pub const TABLE: &str = "table";

/// A key, and its value. Each value is written once, and `None` is a tombstone.
pub type Change = (u32, Option<u64>);
/// What a reader got between the partition's start and `end`.
pub struct Scan {
    pub reader: String,
    pub records: BTreeMap<u64, Change>,
    pub end: u64,
}

#[derive(Default)]
pub struct Table {
    /// Each change that has been acknowledged, by its offset.
    stored: BTreeMap<u64, Change>,
    /// The offset of each key's newest acknowledged change.
    newest: HashMap<u32, u64>,
    /// The changes under way, and those whose outcome stayed unknown.
    in_doubt: Vec<Change>,
    found: BTreeMap<Kind, String>,
    pub scans: u64,
    /// The most acknowledged changes that one scan has found compacted away.
    pub removed: u64,
}

impl Table {
    pub fn sent(&mut self, change: Change) {
        self.in_doubt.push(change);
    }

    /// Notes a change's offset, or that it was refused.
    pub fn settled(&mut self, change: Change, offset: Option<u64>) {
        let at = self.in_doubt.iter().rposition(|it| *it == change);
        self.in_doubt.remove(at.expect("the change was sent"));
        if let Some(offset) = offset {
            self.stored.insert(offset, change);
            let newest = self.newest.entry(change.0).or_default();
            *newest = offset.max(*newest);
        }
    }

    /// The offset after the last acknowledged change.
    pub fn end(&self) -> u64 {
        self.stored
            .last_key_value()
            .map_or(0, |(offset, _)| offset + 1)
    }

    /// Checks a scan that has just ended, while writes and compaction go on.
    pub fn check(&mut self, scan: &Scan) {
        let Scan {
            reader,
            records,
            end,
        } = scan;
        let mut found = Vec::new();
        for (offset, change) in records {
            match self.stored.get(offset) {
                Some(stored) if stored != change => found.push((Kind::TwoAtOneOffset, *offset)),
                None if !self.in_doubt.contains(change) => {
                    found.push((Kind::NeverWritten, *offset))
                }
                _ => {}
            }
        }
        // A change in doubt may have superseded a key's value, and be past the scan's end or gone as a tombstone.
        let doubted = HashSet::<u32>::from_iter(self.in_doubt.iter().map(|change| change.0));
        for (key, offset) in &self.newest {
            let is_due = offset < end && self.stored[offset].1.is_some() && !doubted.contains(key);
            if is_due && !records.contains_key(offset) {
                found.push((Kind::Lost, *offset));
            }
        }
        for (kind, offset) in found {
            let (read, stored) = (records.get(&offset), self.stored.get(&offset));
            let words = format!(
                "{reader} read {read:?} at {offset} of {TABLE}, where {stored:?} was stored"
            );
            self.found.entry(kind).or_insert(words);
        }
        let removed = self
            .stored
            .range(..end)
            .filter(|(offset, _)| !records.contains_key(offset));
        self.removed = self.removed.max(removed.count() as u64);
        self.scans += 1;
    }

    /// Checks the whole of a replica that is not being compacted, which must also have no deleted key back.
    pub fn check_replica(&mut self, scan: &Scan) {
        self.check(scan);
        let last =
            HashMap::<u32, u64>::from_iter(scan.records.iter().map(|(&at, change)| (change.0, at)));
        for (key, offset) in last {
            if let Some(&newest) = self.newest.get(&key)
                && newest > offset
                && self.stored[&newest].1.is_none()
                && scan.records[&offset].1.is_some()
            {
                let words = format!(
                    "{} has key {key} at {offset} of {TABLE}, though it was deleted at {newest}",
                    scan.reader
                );
                self.found.entry(Kind::DeletedKeyIsBack).or_insert(words);
            }
        }
    }

    /// The first anomaly of each kind.
    pub fn anomalies(&self) -> BTreeMap<Kind, String> {
        self.found.clone()
    }
}

/// What is found in a replica with these records, after key 1 was set twice, and key 2 was set and deleted.
fn found_in(records: &[(u64, Change)]) -> Vec<Kind> {
    let mut table = Table::default();
    for (offset, change) in (0..).zip([(1, Some(10)), (2, Some(20)), (1, Some(11)), (2, None)]) {
        table.sent(change);
        table.settled(change, Some(offset));
    }
    table.check_replica(&Scan {
        reader: "a replica".into(),
        records: records.iter().copied().collect(),
        end: 5,
    });
    table.anomalies().into_keys().collect()
}

#[test]
fn compaction_may_remove_only_what_is_superseded() {
    let newest = (2, (1, Some(11)));
    assert_eq!(found_in(&[newest]), []);
    assert_eq!(found_in(&[(1, (2, Some(20))), newest, (3, (2, None))]), []);
    assert_eq!(found_in(&[(0, (1, Some(10)))]), [Kind::Lost]);
    assert_eq!(
        found_in(&[(1, (2, Some(20))), newest]),
        [Kind::DeletedKeyIsBack]
    );
    assert_eq!(found_in(&[(2, (1, Some(12)))]), [Kind::TwoAtOneOffset]);
    assert_eq!(found_in(&[newest, (4, (3, None))]), [Kind::NeverWritten]);
}
