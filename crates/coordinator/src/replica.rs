//! This node's replica of a shard: its state, and while it leads, its timers and the members that wait on it.

mod stopwatch;
mod transactions;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millrace_replication::{Committed, StateKeys, StateMachine, Unreadable};
use millrace_store::{Changes, Space};
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::sync::Notify;

use self::stopwatch::Stopwatch;
use crate::group::Key;
use crate::state::State;
use crate::timers::Timers;
use crate::waits;
use crate::wire::question::Kind;
use crate::wire::{
    Call, Command, Description, Question, Refusal, Reply, Stage, Topic, Until, Watch,
};

/// Members wait in this many queues, so that a change to one member wakes few others.
const QUEUES: usize = 64;
const LONGEST_WATCH: Duration = Duration::from_secs(5);

/// One replica of one shard.
pub struct ShardReplica {
    state: RwLock<State>,
    timers: Mutex<Timers>,
    queues: [Notify; QUEUES],
    hasher: RandomState,
    /// A group has learned of a topic, or has subscribed to one, since the groups were compared with the metadata.
    topics_changed: AtomicBool,
    /// A transaction has got its verdict.
    verdicts: Notify,
    /// How long each transaction has been open, by its transactional id.
    opened: Mutex<HashMap<String, Stopwatch>>,
}

impl Default for ShardReplica {
    fn default() -> Self {
        Self {
            state: RwLock::default(),
            timers: Mutex::default(),
            queues: std::array::from_fn(|_| Notify::new()),
            hasher: RandomState::new(),
            topics_changed: AtomicBool::new(false),
            verdicts: Notify::new(),
            opened: Mutex::default(),
        }
    }
}

impl ShardReplica {
    /// The commands that remove the members whose time has run out. Call every [`TICK`](crate::TICK) while leading.
    pub fn expiries(&self, term: u64) -> Vec<Command> {
        let state = self.state.read();
        self.timers.lock().expiries(&state, term, Instant::now())
    }

    /// The commands that store how long members and transactions have been waited for, so that the next leader goes
    /// on from there. They are from level 4 on. Call this after [`expiries`](Self::expiries).
    pub fn waits(&self, term: u64) -> Vec<Command> {
        let state = self.state.read();
        let mut commands = self.timers.lock().waits(&state, term);
        commands.extend(self.ages(&state));
        commands
    }

    /// How many groups the shard has.
    pub fn group_count(&self) -> usize {
        self.state.read().groups.len()
    }

    /// The groups that have been idle since before `offsets_ms` if they have offsets, or else since before `vacant_ms`.
    pub fn idle_groups(&self, offsets_ms: i64, vacant_ms: i64) -> Vec<Description> {
        self.state.read().idle_groups(offsets_ms, vacant_ms)
    }

    /// Drops the timers of a replica that does not lead.
    pub fn stand_by(&self) {
        *self.timers.lock() = Timers::default();
    }

    /// Whether [`news`](Self::news) may differ from last time, even if the metadata does not.
    pub fn wants_news(&self) -> bool {
        self.topics_changed.swap(false, Relaxed)
    }

    /// The commands that bring the groups up to date with a copy of the metadata.
    pub fn news(
        &self,
        look_up: impl Fn(&str) -> Option<Topic>,
        is_deleted: impl Fn(&str, u64) -> bool,
    ) -> Vec<Command> {
        self.state.read().news(look_up, is_deleted)
    }

    /// Where a member with a stream waits, the classic members of a group, or a producer for its markers.
    fn queue(&self, name: &str) -> &Notify {
        &self.queues[self.hasher.hash_one(name) as usize % QUEUES]
    }

    async fn watch(&self, group: &str, watch: Watch) -> Reply {
        let sender = watch.sender.unwrap_or_default();
        let ms = |count: u32| Duration::from_millis(count.into());
        let renewed = self.state.read().timed(group, &sender).is_some_and(|it| {
            let mut timers = self.timers.lock();
            timers.renew(it, ms(watch.silent_ms), Instant::now())
        });
        let epoch = || {
            let state = self.state.read();
            state.member(group, &sender).map_or(0, |it| it.epoch)
        };
        let change = async {
            loop {
                let changed = self.queue(&sender.member).notified();
                if epoch() != watch.known_epoch {
                    break;
                }
                changed.await;
            }
        };
        _ = tokio::time::timeout(ms(watch.wait_ms).min(LONGEST_WATCH), change).await;
        Reply {
            epoch: epoch(),
            renewed,
            ..Reply::default()
        }
    }

    /// The reply has no group if what the member waits for has not happened in time.
    async fn call(&self, group: &str, call: Call) -> Reply {
        let until = call.until();
        let claim = call.claim.unwrap_or_default();
        let wait = LONGEST_WATCH.min(Duration::from_millis(call.wait_ms.into()));
        let answer = async {
            loop {
                let changed = self.queue(group).notified();
                let (answer, has_happened) = {
                    let state = self.state.read();
                    let answer = state.answer(group, &claim, until)?;
                    let found = state.groups.get(group);
                    if let Some(member) = found.and_then(|it| waits::timed(it, &claim.member)) {
                        let mut timers = self.timers.lock();
                        let now = Instant::now();
                        timers.renew(member, Duration::ZERO, now);
                        if until != Until::Now {
                            timers.await_sync(member, time_to_sync(&answer.0, until), now);
                        }
                    }
                    answer
                };
                if has_happened {
                    return Ok::<_, Refusal>(answer);
                }
                changed.await;
            }
        };
        let mut reply = Reply::default();
        match tokio::time::timeout(wait, answer).await {
            Ok(Ok(answer)) => reply.groups.push(answer),
            Ok(Err(refusal)) => reply.set_refusal(refusal),
            Err(_) => {}
        }
        reply
    }

    async fn answer(&self, Question { group, kind }: Question) -> Reply {
        let groups = match kind {
            Some(Kind::Watch(watch)) => return self.watch(&group, watch).await,
            Some(Kind::Call(call)) => return self.call(&group, call).await,
            Some(Kind::Settle(settle)) => return self.settle(&group, settle).await,
            Some(Kind::DescribeTransaction(_)) => {
                let id = self.state.read().transactions.ids.get(&group).cloned();
                return Reply {
                    transactional_ids: id.map(|id| (group, id)).into_iter().collect(),
                    ..Reply::default()
                };
            }
            Some(Kind::ListTransactions(list)) => {
                return Reply {
                    transactional_ids: self.state.read().transactions.list(&group, list),
                    ..Reply::default()
                };
            }
            Some(Kind::Committed(part)) => {
                let has_committed = self.state.read().has_committed(&part);
                return Reply {
                    serial: if has_committed { part.serial } else { 0 },
                    ..Reply::default()
                };
            }
            Some(Kind::Broken(sender)) => {
                if let Some(member) = self.state.read().timed(&group, &sender) {
                    self.timers.lock().cut_short(member, Instant::now());
                }
                Vec::new()
            }
            Some(Kind::View(sender)) => Vec::from_iter(self.state.read().view(&group, &sender)),
            Some(Kind::Describe(_)) => Vec::from_iter(self.state.read().describe(&group)),
            Some(Kind::List(list)) => self.state.read().list(&group, list.limit as usize),
            None => Vec::new(),
        };
        Reply {
            groups,
            ..Reply::default()
        }
    }
}

/// How long a classic member that gets this answer has to ask for its assignment, if it must.
fn time_to_sync(answer: &Description, until: Until) -> Option<Duration> {
    let rebalance = answer.rebalance.as_ref()?;
    let must_sync = until == Until::Gathered && rebalance.stage() == Stage::Syncing;
    let allowed = Duration::from_millis(rebalance.rebalance_timeout_ms.into());
    (must_sync && !allowed.is_zero()).then_some(allowed)
}

impl StateMachine for ShardReplica {
    fn apply(&self, committed: Committed, _: &mut Changes) -> Result<Bytes, Unreadable> {
        let command = Command::decode(committed.command.head)?;
        let outcome = self.state.write().apply(command, committed.term)?;
        Ok(outcome.encode_to_vec().into())
    }

    fn finish(&self, changes: &mut Changes) {
        let mut state = self.state.write();
        for (group, keys) in &state.changed {
            if keys.contains(&Key::Rebalance) {
                self.queue(group).notify_waiters();
            }
        }
        for key in state.changed.values().flatten() {
            if let Key::Member(id) = key {
                self.queue(id).notify_waiters();
            }
            if matches!(key, Key::Member(_) | Key::Topic(_)) {
                self.topics_changed.store(true, Relaxed);
            }
        }
        for name in &state.transactions.changed {
            self.notice(&state, name);
        }
        for (key, value) in state.take_changes() {
            if value.is_none() && State::is_name_key(&key) {
                changes.erase_commands();
            }
            changes.set(Space::State, &key, value);
        }
    }

    fn export(&self) -> StateKeys {
        self.state.read().export()
    }

    fn restore(&self, keys: &StateKeys) -> Result<(), Unreadable> {
        let state = &mut *self.state.write();
        *state = State::restore(keys)?;
        self.opened.lock().clear();
        for (name, _) in state.transactions.unfinished() {
            self.notice(state, name);
        }
        Ok(())
    }

    fn query(&self, question: Bytes) -> BoxFuture<'_, Bytes> {
        let reply = self.answer(Question::decode(question).unwrap_or_default());
        reply.map(|reply| reply.encode_to_vec().into()).boxed()
    }
}
