//! What a shard's leader looks for among its transactions, and the producers that wait on it.

use std::time::Duration;

use super::stopwatch::Stopwatch;
use super::{LONGEST_WATCH, ShardReplica};
use crate::state::State;
use crate::timers::{WAIT_STEP_MS, WAITS_AT_ONCE};
use crate::wire::command::Kind;
use crate::wire::transact::Step;
use crate::wire::{Age, Command, Part, Refusal, Reply, Settle, Transaction, TransactionalId};

impl ShardReplica {
    /// The commands that abort the transactions whose time has run out.
    pub fn overdue(&self) -> Vec<Command> {
        let state = self.state.read();
        let opened = self.opened.lock();
        let overdue = state.transactions.unfinished().filter_map(|(name, id)| {
            let late = opened.get(name).filter(|it| it.age_ms() > id.timeout_ms)?;
            Some(Command::about(name, Kind::upkeep(Step::Abort(late.serial))))
        });
        overdue.collect()
    }

    /// The commands that store the ages which have grown by a step.
    pub(super) fn ages(&self, state: &State) -> Vec<Command> {
        let opened = self.opened.lock();
        let aged = state.transactions.unfinished().filter_map(|(name, id)| {
            let open = id.open()?;
            let age_ms = opened.get(name)?.age_ms();
            let step = Step::Age(Age {
                serial: open.serial,
                age_ms,
            });
            (age_ms.saturating_sub(open.age_ms) >= WAIT_STEP_MS)
                .then(|| Command::about(name, Kind::upkeep(step)))
        });
        aged.take(WAITS_AT_ONCE).collect()
    }

    /// Starts or stops the time of an id that has changed, and wakes whoever waits for that.
    pub(super) fn notice(&self, state: &State, name: &str) {
        let id = state.transactions.ids.get(name);
        let mut opened = self.opened.lock();
        let is_timed = |open: &Transaction| {
            let running = opened.get(name);
            running.is_some_and(|it| it.serial == open.serial && it.age_ms() >= open.age_ms)
        };
        match id.and_then(|id| id.open()) {
            Some(open) if is_timed(open) => {}
            Some(open) => _ = opened.insert(name.into(), Stopwatch::of(open)),
            None => _ = opened.remove(name),
        }
        match id.and_then(|id| id.ending()) {
            Some(_) => self.verdicts.notify_one(),
            None => self.queue(name).notify_waiters(),
        }
    }

    /// Up to `limit` commands that remove transactional ids not used since `since_ms`.
    pub fn retirements(&self, since_ms: i64, limit: usize) -> Vec<Command> {
        let state = self.state.read();
        let ids = state.transactions.ids.iter();
        let unused = ids.filter(|(_, id)| id.transaction.is_none() && id.used_ms < since_ms);
        let retire = |name: &str| Command::about(name, Kind::upkeep(Step::Retire(since_ms)));
        unused.take(limit).map(|(name, _)| retire(name)).collect()
    }

    /// The transactions that wait for their markers, of those whose id and serial pass `is_wanted`.
    pub fn endings(
        &self,
        mut is_wanted: impl FnMut(&str, u64) -> bool,
    ) -> Vec<(String, Transaction)> {
        let state = self.state.read();
        let unfinished = state.transactions.unfinished();
        let endings = unfinished.filter_map(|(name, id)| Some((name, id.ending()?)));
        endings
            .filter(|(name, it)| is_wanted(name, it.serial))
            .map(|(name, it)| (name.clone(), it.clone()))
            .collect()
    }

    /// Resolves once a transaction has got its verdict since the last call. Only one task may call this.
    pub async fn verdict(&self) {
        self.verdicts.notified().await;
    }

    /// The transactions that have had offsets pending since a time that passes `is_old`, each after its group.
    pub fn long_pending(&self, is_old: impl Fn(i64) -> bool) -> Vec<(String, Part)> {
        let state = self.state.read();
        let parts = state.groups.iter().flat_map(|(name, group)| {
            let pending = group.pending.values();
            pending.filter_map(move |it| Some((name, it.part.as_ref()?)))
        });
        parts
            .filter(|(_, part)| is_old(part.time_ms))
            .map(|(name, part)| (name.clone(), part.clone()))
            .collect()
    }

    pub(super) async fn settle(&self, name: &str, Settle { wait_ms, enlist }: Settle) -> Reply {
        let settled = async {
            loop {
                let changed = self.queue(name).notified();
                match self.state.read().transactions.ids.get(name) {
                    Some(id) if id.ending().is_some() => {}
                    id => {
                        let (id, enlist) = id.zip(enlist.as_ref())?;
                        return Some((id.has(enlist)?, id.history.clone()));
                    }
                }
                changed.await;
            }
        };
        let mut reply = Reply::default();
        let wait = LONGEST_WATCH.min(Duration::from_millis(wait_ms.into()));
        match tokio::time::timeout(wait, settled).await {
            Ok(Some((serial, history))) => {
                let id = TransactionalId {
                    history,
                    ..TransactionalId::default()
                };
                reply.serial = serial;
                reply.transactional_ids.insert(name.into(), id);
            }
            Ok(None) => {}
            Err(_) => reply.set_refusal(Refusal::Ending),
        }
        reply
    }
}
