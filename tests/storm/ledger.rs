//! What became of every transaction, what readers saw of them, and what in that the guarantees forbid.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::checker::Kind;

/// The topic that transactions write to, and its partitions.
pub const LEDGER: &str = "ledger";
pub const PAGES: [u32; 2] = [0, 1];

/// A producer's number, and which of its transactions this is.
pub type Deal = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// No commit has been asked for.
    Open,
    /// One has, and no answer has told what came of it.
    InDoubt,
    Committed,
    Aborted,
}

/// One record: its transaction, and its place among those that the transaction has in its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry(pub Deal, pub u32);

impl Entry {
    pub fn value(self) -> String {
        format!("{} {} {}", self.0.0, self.0.1, self.1)
    }

    pub fn of(value: &[u8]) -> Self {
        let numbers = Vec::from_iter(
            str::from_utf8(value)
                .unwrap()
                .split(' ')
                .map(|it| it.parse().unwrap()),
        );
        Self((numbers[0], numbers[1]), numbers[2])
    }
}

#[derive(Default)]
pub struct Ledger {
    /// Each with the number of records that it has in each partition.
    deals: BTreeMap<Deal, (Fate, u32)>,
    /// Each reader's next offset in a partition, and what it has seen there.
    readers: BTreeMap<(String, u32), (u64, Vec<Entry>)>,
    /// The transactions whose offset a producer's group has been seen to have, and the last of them.
    offsets: BTreeSet<Deal>,
    last_offsets: HashMap<u32, Deal>,
    /// The producers that send offsets.
    pub with_offsets: BTreeSet<u32>,
    found: BTreeMap<Kind, String>,
}

impl Ledger {
    pub fn begin(&mut self, deal: Deal, records: u32) {
        self.deals.insert(deal, (Fate::Open, records));
    }

    pub fn settle(&mut self, deal: Deal, fate: Fate) {
        self.deals.entry(deal).and_modify(|it| it.0 = fate);
    }

    /// Notes what a reader of committed records was given, and where it goes on.
    pub fn read(&mut self, reader: &str, page: u32, entries: Vec<Entry>, next: u64) {
        entries
            .iter()
            .for_each(|entry| self.check_seen(reader, entry.0));
        let (place, seen) = self.readers.entry((reader.into(), page)).or_default();
        *place = next;
        seen.extend(entries);
    }

    pub fn see_offset(&mut self, deal: Deal) {
        self.check_seen("a group", deal);
        self.offsets.insert(deal);
        if let Some(before) = self
            .last_offsets
            .insert(deal.0, deal)
            .filter(|&before| before > deal)
        {
            self.report(
                Kind::CommitGoesBack,
                format!("a group went from the offset of {before:?} to that of {deal:?}"),
            );
        }
    }

    /// Whether every reader has reached these ends.
    pub fn is_read_to(&self, ends: &[u64]) -> bool {
        self.readers
            .iter()
            .all(|((_, page), (place, _))| *place >= ends[*page as usize])
    }

    pub fn report(&mut self, kind: Kind, words: String) {
        self.found.entry(kind).or_insert(words);
    }

    pub fn counts(&self) -> impl Iterator<Item = String> {
        self.deals
            .values()
            .map(|(fate, _)| format!("transactions {fate:?}"))
    }

    /// The first anomaly of each kind. Unless everything `is_read`, a transaction may still be on its way to a reader.
    pub fn check(&mut self, is_read: bool) -> BTreeMap<Kind, String> {
        let seen = self
            .readers
            .values()
            .flat_map(|(_, seen)| seen)
            .map(|entry| entry.0);
        let visible = BTreeSet::from_iter(seen.chain(self.offsets.iter().copied()));
        visible
            .iter()
            .for_each(|&deal| self.check_seen("somebody", deal));
        if is_read {
            let due = self
                .deals
                .iter()
                .filter(|(deal, (fate, _))| *fate == Fate::Committed || visible.contains(deal));
            let due = Vec::from_iter(due.flat_map(|(&deal, &(_, records))| {
                (0..records).map(move |place| Entry(deal, place))
            }));
            self.check_whole(&due);
        }
        self.found.clone()
    }

    fn check_seen(&mut self, who: &str, deal: Deal) {
        if let (fate @ (Fate::Open | Fate::Aborted), _) = self.deals[&deal] {
            self.report(
                Kind::AbortedRead,
                format!("{who} saw transaction {deal:?}, which is {fate:?}"),
            );
        }
    }

    /// Each reader must have seen just `due` in each partition, and each producer's in order.
    fn check_whole(&mut self, due: &[Entry]) {
        for ((reader, page), (_, mut seen)) in self.readers.clone() {
            seen.sort_by_key(|entry| entry.0.0);
            if let Some(place) =
                (0..due.len().max(seen.len())).find(|&it| due.get(it) != seen.get(it))
            {
                let (due, seen) = (due.get(place), seen.get(place));
                self.report(
                    Kind::PartlyVisible,
                    format!("in partition {page}, {reader} saw {seen:?} where {due:?} was due"),
                );
            }
        }
        for producer in self.with_offsets.clone() {
            let (due, seen) = (
                due.iter()
                    .map(|entry| entry.0)
                    .rfind(|deal| deal.0 == producer),
                self.last_offsets.get(&producer).copied(),
            );
            if due != seen {
                self.report(
                    Kind::PartlyVisible,
                    format!(
                        "a group has the offset of {seen:?}, and the last records are of {due:?}"
                    ),
                );
            }
        }
    }
}

#[test]
fn each_fault_of_a_transaction_is_found_and_a_sound_history_has_none() {
    let found = |fate, pages: [&[u32]; 2], has_offset: bool| {
        let (mut ledger, deal) = (Ledger::default(), (1, 0));
        ledger.with_offsets.insert(1);
        ledger.begin(deal, 2);
        ledger.settle(deal, Fate::InDoubt);
        for (page, places) in PAGES.into_iter().zip(pages) {
            ledger.read(
                "reader",
                page,
                places.iter().map(|&place| Entry(deal, place)).collect(),
                9,
            );
        }
        has_offset.then(|| ledger.see_offset(deal));
        ledger.settle(deal, fate);
        Vec::from_iter(ledger.check(true).into_keys())
    };
    let (all, none): (&[u32], &[u32]) = (&[0, 1], &[]);
    for (fate, is_seen) in [
        (Fate::Committed, true),
        (Fate::InDoubt, true),
        (Fate::InDoubt, false),
        (Fate::Aborted, false),
    ] {
        assert_eq!(
            found(fate, [if is_seen { all } else { none }; 2], is_seen),
            []
        );
    }
    assert_eq!(found(Fate::Aborted, [all; 2], true), [Kind::AbortedRead]);
    for (pages, has_offset) in [
        ([all, none], true),
        ([all; 2], false),
        ([none; 2], true),
        ([all, &[0, 1, 2]], true),
        ([all, &[1, 0]], true),
    ] {
        assert_eq!(
            found(Fate::InDoubt, pages, has_offset),
            [Kind::PartlyVisible]
        );
    }
    assert_eq!(
        found(Fate::Committed, [none; 2], false),
        [Kind::PartlyVisible]
    );
}
