//! One shard's transactional ids, and what each command does to them.
//!
//! An id has one producer and at most one transaction, which is open from its first [`Enlist`], then has a verdict, and
//! is finished once every partition and group in it has a marker. Only then can the next transaction open.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use millrace_record::{RecentCommits, is_planted};

use crate::wire::transact::Step;
use crate::wire::{
    Commits, End, Enlist, EnlistedTopic, History, Init, ListTransactions, Outcome, Producer,
    Refusal, Transact, Transaction, TransactionalId, Verdict,
};

/// A marker can carry this epoch, and a producer cannot, because its markers would need the next.
const SPENT_EPOCH: i32 = i16::MAX as i32;
/// How many of an id's producers have their commits remembered.
const REMEMBERED_PRODUCERS: usize = 4;

#[derive(Debug, Default, PartialEq)]
pub struct Transactions {
    pub ids: BTreeMap<String, TransactionalId>,
    /// The ids that have a transaction.
    unfinished: BTreeSet<String>,
    pub changed: BTreeSet<String>,
}

impl Transactions {
    pub fn apply(
        &mut self,
        name: &str,
        command: &Transact,
        step: &Step,
    ) -> Result<Outcome, Refusal> {
        let mut outcome = Outcome::default();
        if let Step::AbortAll(_) | Step::Resume(_) = step {
            self.recover(matches!(step, Step::Resume(_)));
            return Ok(outcome);
        }
        if let (Step::Init(init), false) = (step, self.ids.contains_key(name)) {
            if self.ids.len() >= init.max_ids as usize {
                let evicted = self.longest_unused().filter(|_| init.evicts);
                let evicted = evicted.ok_or(Refusal::TooManyTransactionalIds)?;
                self.remove(&evicted);
                outcome.evicted = Some(evicted);
            }
            self.ids.insert(name.into(), TransactionalId::default());
        }
        let id = self.ids.get_mut(name).ok_or(Refusal::NoTransactionalId)?;
        match step {
            Step::Init(init) => id.init(init, command)?,
            Step::Enlist(enlist) => outcome.serial = id.enlist(enlist, command)?,
            Step::End(end) if command.from_kafka => id.end_as_in_kafka(end, command.time_ms)?,
            Step::End(end) => id.end(end)?,
            Step::Abort(serial) if id.open().is_some_and(|it| it.serial == *serial) => {
                id.decide(Verdict::Aborted, true)
            }
            Step::Finish(serial) if id.ending().is_some_and(|it| it.serial == *serial) => {
                id.transaction = None
            }
            Step::Conclude(serial) if id.ending().is_some_and(|it| it.serial == *serial) => {
                id.conclude()
            }
            Step::AbortAll(_) | Step::Resume(_) => {
                unreachable!("it is about no id, and has been applied")
            }
            Step::Retire(since) if id.transaction.is_none() && id.used_ms < *since => {
                self.remove(name);
                return Ok(outcome);
            }
            Step::Age(age) => {
                let transaction = id.transaction.as_mut().filter(|it| it.serial == age.serial);
                let transaction = transaction.ok_or(Refusal::Ended)?;
                transaction.age_ms = transaction.age_ms.max(age.age_ms);
            }
            Step::Abort(_) | Step::Finish(_) | Step::Conclude(_) | Step::Retire(_) => {
                return Err(Refusal::Ended);
            }
        }
        if matches!(step, Step::Init(_) | Step::End(_)) {
            if id.producer.is_some_and(|it| it.epoch == SPENT_EPOCH) && command.fresh_id > 0 {
                id.producer = Some(Producer {
                    id: command.fresh_id,
                    epoch: 0,
                });
            }
            outcome.producer = id.producer;
        }
        id.used_ms = id.used_ms.max(command.time_ms);
        self.file(name);
        self.changed.insert(name.into());
        Ok(outcome)
    }

    /// Keeps every transaction that was open at a recovery from committing, because some of its records may be gone.
    ///
    /// A shard that `has_lost_commands` cannot abort them: partitions may have the markers of a verdict that it lacks.
    /// The shard forgets such transactions, and their partitions and groups then look for such a marker.
    fn recover(&mut self, has_lost_commands: bool) {
        let names = match has_lost_commands {
            true => Vec::from_iter(self.ids.keys().cloned()),
            false => Vec::from_iter(self.unfinished.iter().cloned()),
        };
        for name in names {
            self.ids
                .entry(name.clone())
                .and_modify(|id| match has_lost_commands {
                    true => id.resume(),
                    false if id.open().is_some() => id.decide(Verdict::Aborted, true),
                    false => {}
                });
            self.file(&name);
            self.changed.insert(name);
        }
    }

    fn longest_unused(&self) -> Option<String> {
        let unused = self.ids.iter().filter(|(_, id)| id.transaction.is_none());
        let longest = unused.min_by_key(|(_, id)| id.used_ms);
        longest.map(|(name, _)| name.clone())
    }

    fn remove(&mut self, name: &str) {
        self.ids.remove(name);
        self.changed.insert(name.into());
    }

    /// Notes whether an id has a transaction.
    pub fn file(&mut self, name: &str) {
        match self.ids[name].transaction {
            Some(_) => self.unfinished.insert(name.into()),
            None => self.unfinished.remove(name),
        };
    }

    pub fn unfinished(&self) -> impl Iterator<Item = (&String, &TransactionalId)> {
        self.unfinished.iter().map(|name| (name, &self.ids[name]))
    }

    pub fn list(&self, after: &str, asked: ListTransactions) -> BTreeMap<String, TransactionalId> {
        let later = (Bound::Excluded(after), Bound::Unbounded);
        let limit = asked.limit as usize;
        let entry = |name: &String| (name.clone(), self.ids[name].clone());
        if asked.only_unfinished {
            let names = self.unfinished.range::<str, _>(later);
            return names.take(limit).map(entry).collect();
        }
        let names = self.ids.range::<str, _>(later).map(|(name, _)| name);
        names.take(limit).map(entry).collect()
    }
}

impl TransactionalId {
    /// The id's transaction, if it has no verdict yet.
    pub fn open(&self) -> Option<&Transaction> {
        let transaction = self.transaction.as_ref();
        transaction.filter(|it| it.verdict() == Verdict::None)
    }

    /// The id's transaction, if it has a verdict and waits for its markers.
    pub fn ending(&self) -> Option<&Transaction> {
        let transaction = self.transaction.as_ref();
        transaction.filter(|it| it.verdict() != Verdict::None)
    }

    /// Whether a finished transaction of this id is known to have committed.
    pub fn has_committed(&self, producer_id: i64, serial: u64) -> bool {
        let mut all = self.commits.iter();
        all.any(|it| it.producer_id == producer_id && it.recent().contains(serial))
    }

    fn conclude(&mut self) {
        let finished = self.transaction.take();
        let Some(committed) = finished.filter(|it| it.verdict() == Verdict::Committed) else {
            return;
        };
        let producer_id = committed.producer.unwrap_or_default().id;
        let earlier = self.commits.pop_if(|it| it.producer_id == producer_id);
        let RecentCommits { last, bits } =
            earlier.unwrap_or_default().recent().with(committed.serial);
        self.commits.push(Commits {
            producer_id,
            last,
            bits,
        });
        let excess = self.commits.len().saturating_sub(REMEMBERED_PRODUCERS);
        self.commits.drain(..excess);
    }

    /// The producer may have got to any later epoch, so it is fenced, and only a new producer can go on.
    fn resume(&mut self) {
        self.transaction.take_if(|it| it.verdict() == Verdict::None);
        self.producer
            .iter_mut()
            .for_each(|it| it.epoch = SPENT_EPOCH);
        (self.previous, self.instance) = (None, 0);
    }

    /// The open transaction's serial, if `enlist` would add nothing to it.
    pub fn has(&self, enlist: &Enlist) -> Option<u64> {
        let open = self.open().filter(|_| self.producer == enlist.producer)?;
        (open.lacks(enlist) == (0, 0)).then_some(open.serial)
    }

    /// Whether a claim is of the present epoch (true) or the previous epoch (false). Any other claim is fenced.
    fn is_present(&self, claim: Option<Producer>) -> Result<bool, Refusal> {
        match claim.filter(|it| it.epoch < SPENT_EPOCH) {
            Some(_) if claim == self.producer => Ok(true),
            Some(_) if claim == self.previous => Ok(false),
            _ => Err(Refusal::Fenced),
        }
    }

    /// Kafka has different errors for a stale epoch and for a producer id that is not this transactional id's.
    fn check_producer_id(&self, claim: Option<Producer>) -> Result<(), Refusal> {
        let mut known = self.producer.iter().chain(&self.previous);
        match known.any(|it| Some(it.id) == claim.map(|claim| claim.id)) {
            true => Ok(()),
            false => Err(Refusal::NoTransactionalId),
        }
    }

    fn init(&mut self, init: &Init, command: &Transact) -> Result<(), Refusal> {
        let fresh_id = command.fresh_id;
        let resumes = init.producer.is_some() && self.producer.is_some();
        // The node that proposes an `Init` may repeat it too.
        let instance = match init.instance {
            0 => fresh_id as u64,
            given => given,
        };
        let is_repeat = match resumes {
            true => !self.is_present(init.producer)?,
            false => instance == self.instance,
        };
        if is_repeat {
            return Ok(());
        }
        if resumes || self.open().is_some() {
            self.decide(Verdict::Aborted, true);
        }
        if !resumes {
            (self.producer, self.previous) = (Some(self.successor(command)), None);
            self.instance = instance;
            // The new producer may be in the same process, and go on with the same member.
            self.has_untold_abort = init.notes_untold_aborts.then_some(self.has_untold_abort());
            self.set_verdict(Verdict::None);
        }
        if command.from_kafka {
            self.set_verdict(Verdict::None);
        }
        (self.history, self.started_ms) = (command.from_kafka.then(History::default), None);
        self.timeout_ms = init.timeout_ms;
        Ok(())
    }

    /// A Kafka client that follows another gets its producer id with the next epoch, unless the epochs are spent.
    ///
    /// Epochs count as spent after a loss of commands, because partitions may remember the lost epochs and serials.
    fn successor(&self, command: &Transact) -> Producer {
        let (id, epoch) = match self.producer {
            Some(last)
                if command.from_kafka && self.history.is_some() && last.epoch + 1 < SPENT_EPOCH =>
            {
                (last.id, last.epoch + 1)
            }
            // The epoch rises too, because Kafka's clients take 0 to mean that the id has never been used.
            Some(last) => (command.fresh_id, last.epoch % (SPENT_EPOCH / 2) + 1),
            None => (command.fresh_id, 0),
        };
        Producer { id, epoch }
    }

    fn enlist(&mut self, enlist: &Enlist, command: &Transact) -> Result<u64, Refusal> {
        if command.from_kafka {
            self.check_producer_id(enlist.producer)?;
        }
        if !self.is_present(enlist.producer)? {
            return Err(Refusal::Ended);
        }
        if enlist.only_checks {
            let serial = self.has(enlist).ok_or(Refusal::NotEnlisted)?;
            if command.from_kafka && enlist.connection != 0 {
                self.history.get_or_insert_default().note_offsets(enlist);
            }
            return Ok(serial);
        }
        if self.ending().is_some() {
            return Err(Refusal::Ending);
        }
        if enlist.heeds_untold_abort && self.has_untold_abort() {
            return Err(Refusal::SkipsAborted);
        }
        let new = Transaction {
            serial: self.serial + 1,
            producer: self.producer,
            started_ms: command.time_ms,
            ..Transaction::default()
        };
        let before = self.transaction.as_ref().unwrap_or(&new);
        let (partitions, groups) = before.lacks(enlist);
        if before.partition_count() + partitions > enlist.max_partitions as usize
            || before.groups.len() + groups > enlist.max_groups as usize
        {
            return Err(Refusal::TransactionTooWide);
        }
        let open = self.transaction.get_or_insert(new);
        open.add(enlist);
        self.serial = open.serial;
        if let Some(is_untold) = &mut self.has_untold_abort {
            *is_untold &= !enlist.has_told_abort;
        }
        self.started_ms = Some(open.started_ms).filter(|_| command.from_kafka);
        Ok(self.serial)
    }

    /// Kafka takes an end with nothing open only as a repeat, or as an abort that brings a new epoch.
    fn end_as_in_kafka(&mut self, end: &End, time_ms: i64) -> Result<(), Refusal> {
        self.check_producer_id(end.producer)?;
        let is_present = self.is_present(end.producer)?;
        let is_open = self.open().is_some();
        let is_repeat = self.verdict() == end.wanted();
        match (is_present, end.advances) {
            (false, false) => return Err(Refusal::Fenced),
            (true, _) if is_open => {}
            (true, true) if !end.commits => self.started_ms = Some(time_ms),
            (false, true) | (true, false) if is_repeat => {}
            _ => return Err(Refusal::NotEnlisted),
        }
        self.end(end)?;
        if is_open && !end.advances {
            let history = self.history.get_or_insert_default();
            history.has_ended = true;
            if !end.commits {
                history.aborted = self.serial;
                history.connections.clear();
            }
        }
        Ok(())
    }

    fn end(&mut self, end: &End) -> Result<(), Refusal> {
        let wanted = end.wanted();
        let is_present =
            self.is_present(end.producer)? || is_planted("late-ends") && self.open().is_some();
        if is_present && !end.advances && self.open().is_some_and(|it| it.serial != end.serial) {
            return Err(Refusal::Ending);
        }
        // With nothing open the epoch rises all the same, because a write may be on its way.
        if is_present && (end.advances || self.open().is_some()) {
            self.decide(wanted, end.advances);
            return Ok(());
        }
        match (self.verdict(), wanted) {
            (Verdict::Committed, Verdict::Aborted) => Err(Refusal::Committed),
            (Verdict::Aborted, Verdict::Committed) => Err(Refusal::Ended),
            (Verdict::None, Verdict::Committed) => Err(Refusal::NotEnlisted),
            _ => Ok(()),
        }
    }

    fn decide(&mut self, verdict: Verdict, advances: bool) {
        if advances {
            self.previous = self.producer;
            self.history = self.history.as_ref().map(|_| History::default());
            self.producer.iter_mut().for_each(|it| it.epoch += 1);
        }
        self.set_verdict(verdict);
        let has_no_group = self.open().is_none_or(|it| it.groups.is_empty());
        if let Some(is_untold) = &mut self.has_untold_abort {
            *is_untold |= verdict == Verdict::Aborted && has_no_group;
        }
        let transaction = self.transaction.as_mut();
        if let Some(open) = transaction.filter(|it| it.verdict() == Verdict::None) {
            (open.verdict, open.producer) = (verdict.into(), self.producer);
        }
    }
}

impl Commits {
    fn recent(&self) -> RecentCommits {
        RecentCommits {
            last: self.last,
            bits: self.bits,
        }
    }
}

impl End {
    fn wanted(&self) -> Verdict {
        match self.commits {
            true => Verdict::Committed,
            false => Verdict::Aborted,
        }
    }
}

impl History {
    fn note_offsets(&mut self, enlist: &Enlist) {
        for group in &enlist.groups {
            let is_full = self.connections.len() >= enlist.max_groups as usize;
            if is_full && !self.connections.contains_key(group) {
                self.connections.pop_first();
            }
            self.connections.insert(group.clone(), enlist.connection);
        }
    }
}

impl Transaction {
    /// How many partitions the transaction has.
    pub fn partition_count(&self) -> usize {
        self.topics
            .iter()
            .map(|enlisted| enlisted.indexes.len())
            .sum()
    }

    /// How many of the partitions, and how many of the groups, that `enlist` names are not yet in the transaction.
    fn lacks(&self, enlist: &Enlist) -> (usize, usize) {
        let partitions = enlist.topics.iter().map(|enlisted| {
            let place = self.place(enlisted);
            let known = place.map_or(&[][..], |place| &self.topics[place].indexes);
            let indexes = enlisted.indexes.iter();
            indexes
                .filter(|it| known.binary_search(it).is_err())
                .count()
        });
        let groups = enlist.groups.iter().filter(|it| !self.groups.contains(it));
        (partitions.sum(), groups.count())
    }

    fn add(&mut self, enlist: &Enlist) {
        for enlisted in &enlist.topics {
            match self.place(enlisted) {
                Ok(place) => {
                    let indexes = &mut self.topics[place].indexes;
                    indexes.extend(&enlisted.indexes);
                    indexes.sort();
                    indexes.dedup();
                }
                Err(place) => self.topics.insert(place, enlisted.clone()),
            }
        }
        self.groups.extend_from_slice(&enlist.groups);
        self.groups.sort();
        self.groups.dedup();
    }

    fn place(&self, enlisted: &EnlistedTopic) -> Result<usize, usize> {
        self.topics
            .binary_search_by_key(&enlisted.topic, |it| it.topic)
    }
}
