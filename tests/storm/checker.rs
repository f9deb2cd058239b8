//! Finds what a history shows that the guarantees forbid. It knows nothing of the faults.

mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use super::history::{BRIEF, Id, Operation, Told};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// An acknowledged or read record is beyond a later end, or missing from a replica.
    Lost,
    /// A group has got past an acknowledged record that none of its members was given.
    NeverSeen,
    Doubled,
    Reordered,
    TwoAtOneOffset,
    RefusedButStored,
    NeverWritten,
    ReaderSkips,
    ReaderGoesBack,
    CommitGoesBack,
    TwoOwners,
    ReplicasDiffer,
    NoProgress,
    /// A record or an offset of a transaction that was open or aborted.
    AbortedRead,
    PartlyVisible,
    NeverEnds,
    /// A transaction got a verdict that its producer did not ask for, or was told otherwise.
    WrongVerdict,
    /// Compaction has removed a tombstone, and left a value that it deleted.
    DeletedKeyIsBack,
    /// In the topic that is resized.
    Key(crate::harness::Flaw),
}

/// The operations are the few that show it.
pub type Anomaly<'a> = (Kind, Vec<&'a Operation>);

/// The first anomaly of each kind in each partition. The operations are in the order in which they ended.
pub fn check(history: &[Operation]) -> Vec<Anomaly<'_>> {
    let mut all = Vec::new();
    for partition in BTreeSet::from_iter(history.iter().map(|it| it.partition)) {
        let operations = history
            .iter()
            .filter(|it| it.partition == partition)
            .collect();
        let mut checker = Checker {
            operations,
            ..Checker::default()
        };
        checker.place_records();
        checker.check_order();
        checker.check_ends();
        checker.check_replicas();
        checker.check_readers();
        for group in BTreeSet::from_iter(checker.operations.iter().filter_map(|it| it.client.group))
        {
            checker.check_group(group);
        }
        all.extend(checker.found);
    }
    all
}

/// For each client or group that has not got on since `calm`, when the faults ended, its last operation in a partition.
///
/// A writer must have had a new write acknowledged, and every reader and group must have got past the last record.
pub fn laggards(history: &[Operation], calm: Duration) -> Vec<Anomaly<'_>> {
    let (mut ends, mut latest) = (HashMap::new(), BTreeMap::new());
    for operation in history {
        let (client, partition) = (operation.client, operation.partition);
        let role = match operation.told {
            Told::Stored(_, offset) => {
                let end = ends.entry(partition).or_insert(0);
                *end = (offset + 1).max(*end);
                Ok(client)
            }
            Told::Offset(_) => Err(client.group),
            Told::Refused(_)
            | Told::Unknown(_)
            | Told::Read(..)
            | Told::Removed(_)
            | Told::Assigned(_)
                if client.group.is_none() =>
            {
                Ok(client)
            }
            _ => continue,
        };
        latest.insert((partition, role), operation);
    }
    let is_behind = |operation: &&Operation| {
        let end = ends.get(&operation.partition).copied().unwrap_or(0);
        match operation.told {
            Told::Stored(..) => operation.time.start < calm,
            Told::Read(offset, _) => offset + 1 < end,
            Told::Offset(next) | Told::Removed(next) => next < end,
            _ => true,
        }
    };
    latest
        .into_values()
        .filter(is_behind)
        .map(|it| (Kind::NoProgress, vec![it]))
        .collect()
}

#[derive(Default)]
struct Checker<'a> {
    operations: Vec<&'a Operation>,
    /// Each write, by the record that it sent.
    writes: HashMap<Id, &'a Operation>,
    /// The record that was first said to be at each offset.
    log: BTreeMap<u64, (Id, &'a Operation)>,
    found: BTreeMap<Kind, Vec<&'a Operation>>,
}

/// The records that an operation has shown to be stored.
fn records(operation: &Operation) -> impl Iterator<Item = (u64, Id)> {
    let (one, many) = match operation.told {
        Told::Stored(id, offset) | Told::Read(offset, id) => (Some((offset, id)), &[][..]),
        Told::Holds(_, ref records) => (None, &records[..]),
        _ => (None, &[][..]),
    };
    one.into_iter().chain(many.iter().copied())
}

impl<'a> Checker<'a> {
    fn report(&mut self, kind: Kind, evidence: impl IntoIterator<Item = &'a Operation>) {
        self.found
            .entry(kind)
            .or_insert_with(|| evidence.into_iter().collect());
    }

    fn place_records(&mut self) {
        let (mut offsets, operations) = (HashMap::new(), self.operations.clone());
        for &operation in &operations {
            if let Told::Stored(id, _) | Told::Refused(id) | Told::Unknown(id) = operation.told {
                self.writes.insert(id, operation);
            }
        }
        for operation in operations {
            for (offset, id) in records(operation) {
                let (known, first) = *self.log.entry(offset).or_insert((id, operation));
                if known != id {
                    self.report(Kind::TwoAtOneOffset, [first, operation]);
                }
                let (known, first) = *offsets.entry(id).or_insert((offset, operation));
                if known != offset {
                    self.report(Kind::Doubled, [first, operation]);
                }
                match self.writes.get(&id) {
                    Some(&write) if write.told == Told::Refused(id) => {
                        self.report(Kind::RefusedButStored, [write, operation])
                    }
                    // Until the replicas have been read, a write may still be under way.
                    None if matches!(operation.told, Told::Holds(..)) || id == Id::GARBLED => {
                        self.report(Kind::NeverWritten, [operation])
                    }
                    _ => {}
                }
            }
        }
    }

    /// A write that was given up as unknown may be stored at any later time.
    fn check_order(&mut self) {
        let mut latest = HashMap::new();
        for (id, operation) in Vec::from_iter(self.log.values().copied()) {
            if self
                .writes
                .get(&id)
                .is_some_and(|it| matches!(it.told, Told::Stored(..)))
                && let Some((before, earlier)) = latest.insert(id.0, (id, operation))
                && before > id
            {
                self.report(Kind::Reordered, [earlier, operation]);
            }
        }
    }

    fn check_ends(&mut self) {
        let known = |operation: &Operation| match operation.told {
            Told::End(end) => Some(end),
            _ => records(operation).last().map(|(offset, _)| offset + 1),
        };
        let claimed = |operation: &Operation| match &operation.told {
            Told::End(end) => Some(*end),
            Told::Holds(offsets, _) => Some(offsets.end),
            _ => None,
        };
        self.check_rising(Kind::Lost, known, claimed);
    }

    /// Reports an operation that claims less than was known before it began.
    fn check_rising(
        &mut self,
        kind: Kind,
        known: impl Fn(&Operation) -> Option<u64>,
        claimed: impl Fn(&Operation) -> Option<u64>,
    ) {
        let mut peaks = Vec::<(u64, &Operation)>::new();
        for operation in self.operations.clone() {
            let before = peaks.partition_point(|(_, it)| it.time.end < operation.time.start);
            if let Some(&(peak, earlier)) = peaks[..before].last()
                && claimed(operation).is_some_and(|value| value < peak)
            {
                self.report(kind, [earlier, operation]);
            }
            let rise = known(operation).filter(|&value| peaks.last().is_none_or(|it| value > it.0));
            peaks.extend(rise.map(|value| (value, operation)));
        }
    }

    fn check_replicas(&mut self) {
        let mut first = None;
        for operation in self.operations.clone() {
            let Told::Holds(offsets, records) = &operation.told else {
                continue;
            };
            let first = *first.get_or_insert(operation);
            if first.told != operation.told {
                self.report(Kind::ReplicasDiffer, [first, operation]);
            }
            let (start, held) = (
                if operation.partition.0 == BRIEF {
                    offsets.start
                } else {
                    0
                },
                HashSet::<_>::from_iter(records),
            );
            let missing = self
                .log
                .range(start..)
                .find(|&(&offset, &(id, _))| !held.contains(&(offset, id)));
            if let Some((_, &(_, shown))) = missing {
                self.report(Kind::Lost, [shown, operation]);
            }
        }
    }

    /// These topics have no gaps, so each record must be the next.
    fn check_readers(&mut self) {
        let mut places = HashMap::new();
        for operation in self.operations.clone() {
            let (from, next) = match operation.told {
                Told::Read(offset, _) => (Some(offset), offset + 1),
                Told::Removed(next) | Told::Assigned(next) => (None, next),
                _ => continue,
            };
            let (place, earlier) = places
                .insert(operation.client, (next, Some(operation)))
                .unwrap_or_default();
            let kind = match (from, &operation.told) {
                (Some(from), _) if from > place => Kind::ReaderSkips,
                (Some(from), _) if from < place => Kind::ReaderGoesBack,
                (_, Told::Removed(start)) if *start <= place => Kind::ReaderGoesBack,
                (_, Told::Removed(_)) if operation.partition.0 != BRIEF => Kind::ReaderSkips,
                _ => continue,
            };
            self.report(kind, earlier.into_iter().chain([operation]));
        }
    }

    fn check_group(&mut self, group: &str) {
        let is_ours = |operation: &Operation| operation.client.group == Some(group);
        let claimed = |operation: &Operation| match operation.told {
            Told::Offset(offset) | Told::Committed(offset) if is_ours(operation) => Some(offset),
            _ => None,
        };
        self.check_rising(Kind::CommitGoesBack, claimed, claimed);
        let ours: Vec<_> = self
            .operations
            .iter()
            .copied()
            .filter(|it| is_ours(it))
            .collect();
        self.check_owners(&ours);
        let seen: HashSet<_> = ours.iter().flat_map(|it| records(it)).collect();
        if let Some((passed, commit)) = ours
            .iter()
            .filter_map(|&it| Some((claimed(it)?, it)))
            .max_by_key(|it| it.0)
            && let Some((_, &(_, unseen))) = self
                .log
                .range(..passed)
                .find(|&(&offset, &(id, _))| !seen.contains(&(offset, id)))
        {
            self.report(Kind::NeverSeen, [unseen, commit]);
        }
    }

    /// A member's commit must not be accepted if, since its first in the same assignment, another member's has been.
    ///
    /// When a member hears of an assignment proves nothing, because that can be long after it has ended.
    fn check_owners(&mut self, operations: &[&'a Operation]) {
        let (mut commits, mut first_commits) = (Vec::<&Operation>::new(), HashMap::new());
        for &operation in operations {
            match operation.told {
                Told::Assigned(_) => _ = first_commits.remove(&operation.client),
                Told::Committed(_) => {
                    let own = *first_commits.entry(operation.client).or_insert(operation);
                    let since = commits
                        .iter()
                        .rev()
                        .take_while(|it| it.time.end > own.time.end);
                    let mut between = since.filter(|it| {
                        it.time.start > own.time.end && it.time.end < operation.time.start
                    });
                    if let Some(other) = between.find(|it| it.client != operation.client) {
                        self.report(Kind::TwoOwners, [own, other, operation]);
                    }
                    commits.push(operation);
                }
                _ => {}
            }
        }
    }
}
