//! Raft's steady state without an openraft instance: one leader, one term and one membership.
//!
//! Nearly every write happens in that state, where openraft's tasks and channels cost several times what the write
//! does. So a hibernating replica appends, replicates, commits and applies by itself. It never changes its vote or its
//! membership, and never truncates its log: anything that would is left to the next instance. The messages are the
//! same either way, so each replica of a Raft group hibernates and wakes without regard to the others.

mod replicator;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use millrace_store::ReplicaId;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use openraft::{EntryPayload, LogIdOptionExt, ServerState};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::unconstrained;
use tokio_util::task::TaskTracker;

use self::replicator::Replicator;
use crate::raft::{
    Data, Entry, LogId, LogStore, Machine, Metrics, Network, QUEUED_REQUESTS, Types, log_id,
};
use crate::{Answer, Command, GroupError};

/// What a replica's engine tells those who wait on it, through all its instances and hibernations.
#[derive(Default)]
pub struct Signals {
    /// Tells the driver that an instance may be needed.
    pub needed: Notify,
    /// Tells the driver that a hibernating replica's log or state has grown.
    pub written: Notify,
    /// Tells all who wait that a hibernating replica has got further, or that the replica hibernates or wakes.
    pub progressed: Notify,
}

/// A hibernating replica.
pub struct Steady {
    log: LogStore,
    network: Network,
    signals: Arc<Signals>,
    /// The index after the last entry that is fsynced here.
    synced_end: Arc<AtomicU64>,
    work: TaskTracker,
    state: Mutex<State>,
}

struct State {
    /// The last instance's metrics, with the positions kept up to date.
    metrics: Metrics,
    last: Option<LogId>,
    /// Missing once the hibernation has ended.
    machine: Option<Machine>,
    /// The replica takes no more entries, and is to be woken.
    needs_instance: bool,
    /// The replica is to be stopped.
    failure: Option<io::Error>,
    has_replicator: bool,
}

impl Steady {
    /// Takes over from an instance whose log is synced. If its `metrics` are not its last word, the replica only wakes.
    pub fn new(
        log: LogStore,
        network: Network,
        signals: Arc<Signals>,
        machine: Machine,
        metrics: Metrics,
        is_as_reported: bool,
    ) -> Arc<Self> {
        let last = log.store.log(log.replica).last.map(log_id);
        let work = machine.work().clone();
        let state = State {
            metrics,
            last,
            machine: Some(machine),
            needs_instance: !is_as_reported,
            failure: None,
            has_replicator: false,
        };
        let steady = Arc::new(Self {
            log,
            network,
            signals,
            synced_end: Arc::new(last.next_index().into()),
            work,
            state: state.into(),
        });
        // The instance may have left a follower a few entries behind, or without word of the last commit.
        let mut state = steady.state.lock();
        if state.leads(steady.log.replica) {
            Replicator::ensure(&steady, &mut state);
        }
        drop(state);
        steady
    }

    pub fn with_metrics<T>(&self, look: impl FnOnce(&Metrics) -> T) -> T {
        look(&self.state.lock().metrics)
    }

    pub fn needs_instance(&self) -> bool {
        self.state.lock().needs_instance
    }

    /// The metrics of a leader that has applied every entry which it has acknowledged or called committed.
    pub fn as_leader(&self) -> Option<Metrics> {
        let state = self.state.lock();
        state.leads(self.log.replica).then(|| state.metrics.clone())
    }

    /// Appends a command, and resolves once it is applied. Hands the command back unless this replica leads.
    pub fn write(
        self: &Arc<Self>,
        command: Command,
    ) -> Result<impl Future<Output = Result<Answer, GroupError>> + use<>, Command> {
        let state = &mut *self.state.lock();
        if !state.leads(self.log.replica) {
            return Err(command);
        }
        let appended = self.append_command(state, command);
        Ok(async { appended?.await.map_err(|_| GroupError::Unknown) })
    }

    fn append_command(
        self: &Arc<Self>,
        state: &mut State,
        command: Command,
    ) -> Result<oneshot::Receiver<Answer>, GroupError> {
        let last = state.last.ok_or(GroupError::Unavailable)?;
        if last.index + 1 - state.metrics.last_applied.next_index() >= QUEUED_REQUESTS {
            return Err(GroupError::Overloaded);
        }
        let log_id = LogId::new(last.leader_id, last.index + 1);
        let location = None;
        let payload = EntryPayload::Normal(Data { command, location });
        self.store(state, vec![Entry { log_id, payload }])?;
        Replicator::ensure(self, state);
        let machine = state.machine.as_mut().ok_or(GroupError::Unknown)?;
        Ok(machine.await_outcome(log_id))
    }

    /// Takes a leader's append, and resolves once it is fsynced. Hands it back unless it only extends the log.
    pub fn append(
        self: &Arc<Self>,
        mut request: AppendEntriesRequest<Types>,
    ) -> Result<
        impl Future<Output = Result<AppendEntriesResponse<Types>, GroupError>> + use<>,
        AppendEntriesRequest<Types>,
    > {
        let mut state = self.state.lock();
        if !state.follows(&request) {
            return Err(request);
        }
        let matched = request.entries.last().map(|it| it.log_id);
        let matched = matched.or(request.prev_log_id);
        let end = state.last.next_index();
        request.entries.retain(|entry| entry.log_id.index >= end);
        let stored = self.store(&mut state, request.entries);
        let has_news = stored.is_ok() && state.commit(request.leader_commit.min(matched));
        drop(state);

        let is_synced = matched.next_index() <= self.synced_end.load(Acquire);
        let synced = (!is_synced && stored.is_ok()).then(|| {
            let (done, synced) = oneshot::channel();
            self.flush(matched.next_index(), move || _ = done.send(()));
            synced
        });
        if has_news {
            // The entries are nearly always in the journal's cache, and then no task is needed.
            let steady = self.clone();
            let mut applying = Box::pin(async move { steady.apply().await });
            if unconstrained(&mut applying).now_or_never().is_none() {
                self.work.spawn(applying);
            }
        }
        Ok(async move {
            stored?;
            let synced = OptionFuture::from(synced).await.transpose();
            synced.map_err(|_| GroupError::Unavailable)?;
            Ok(AppendEntriesResponse::Success)
        })
    }

    fn store(&self, state: &mut State, entries: Vec<Entry>) -> Result<(), GroupError> {
        let Some(last) = entries.last().map(|entry| entry.log_id) else {
            return Ok(());
        };
        if let Err(failure) = self.log.push(entries) {
            self.fail(state, failure);
            return Err(GroupError::Unavailable);
        }
        (state.last, state.metrics.last_log_index) = (Some(last), Some(last.index));
        self.signals.written.notify_one();
        Ok(())
    }

    /// Has the entries before `end` fsynced, and calls `done` if they are. A store that fails stops the node.
    fn flush(&self, end: u64, done: impl FnOnce() + Send + 'static) {
        let synced_end = self.synced_end.clone();
        self.log.flush(move |synced| {
            if synced.is_ok() {
                synced_end.fetch_max(end, Release);
                done();
            }
        });
    }

    /// Applies all that is committed. Several calls may run at once.
    async fn apply(&self) {
        while let Some(indexes) = self.unapplied() {
            let entries = self.log.read_to_apply(indexes).await;
            let state = &mut *self.state.lock();
            let Some(machine) = &mut state.machine else {
                return;
            };
            match entries.and_then(|entries| machine.apply_run(entries)) {
                Ok(applied) if applied > state.metrics.last_applied => {
                    state.metrics.last_applied = applied;
                }
                // Another call has been faster, and goes on.
                Ok(_) => return,
                Err(failure) => return self.fail(state, failure),
            }
            self.signals.written.notify_one();
            self.signals.progressed.notify_waiters();
        }
    }

    fn unapplied(&self) -> Option<std::ops::Range<u64>> {
        let metrics = &self.state.lock().metrics;
        let indexes = metrics.last_applied.next_index()..metrics.local_committed.next_index();
        (!indexes.is_empty()).then_some(indexes)
    }

    fn ask_for_instance(&self, state: &mut State) {
        state.needs_instance = true;
        self.signals.needed.notify_one();
    }

    fn fail(&self, state: &mut State, failure: io::Error) {
        state.machine = None;
        state.failure.get_or_insert(failure);
        self.ask_for_instance(state);
    }

    /// Ends the hibernation. Nothing is appended, applied or read for a follower after this.
    pub fn end(&self) -> io::Result<Machine> {
        let state = &mut *self.state.lock();
        state.needs_instance = true;
        self.signals.progressed.notify_waiters();
        let failure = || io::Error::other("it has stopped");
        let machine = state.machine.take();
        machine.ok_or_else(|| state.failure.take().unwrap_or_else(failure))
    }

    /// Whether the whole log is fsynced.
    pub fn is_synced(&self) -> bool {
        self.state.lock().last.next_index() <= self.synced_end.load(Acquire)
    }
}

impl State {
    /// Whether the log ends in the term of the leader that this replica has accepted, with its membership applied.
    fn is_settled(&self) -> bool {
        let metrics = &self.metrics;
        !self.needs_instance
            && metrics.vote.committed
            && self.last.map(|it| it.leader_id.term) == Some(metrics.vote.leader_id.term)
            && *metrics.membership_config.log_id() <= metrics.last_applied
    }

    /// The leader has applied an entry of its term, so every entry that is left to commit is its own.
    fn leads(&self, own: ReplicaId) -> bool {
        let metrics = &self.metrics;
        self.is_settled()
            && metrics.state == ServerState::Leader
            && metrics.last_applied.map(|it| it.leader_id.term) == Some(metrics.current_term)
            && metrics.membership_config.voter_ids().any(|it| it == own)
    }

    /// Whether an append is from this replica's leader, leaves no gap, and brings only commands.
    ///
    /// This log ends in an entry that the leader made, and a leader's log only grows. So by Raft's Log Matching
    /// property this log is a prefix of the leader's, and any entry of the append that it has already is the same.
    fn follows(&self, request: &AppendEntriesRequest<Types>) -> bool {
        let term = request.vote.leader_id.term;
        let is_plain = |entry: &Entry| {
            Some(entry.log_id) <= self.last
                || entry.log_id.leader_id.term == term
                    && matches!(entry.payload, EntryPayload::Normal(_))
        };
        self.is_settled()
            && self.metrics.state != ServerState::Leader
            && request.vote == self.metrics.vote
            && request.prev_log_id.next_index() <= self.last.next_index()
            && request.entries.iter().all(is_plain)
    }

    /// Returns whether that is news.
    fn commit(&mut self, through: Option<LogId>) -> bool {
        let metrics = &mut self.metrics;
        let is_news = through > metrics.local_committed;
        if is_news {
            metrics.local_committed = through;
            metrics.cluster_committed = through.max(metrics.cluster_committed);
        }
        is_news
    }
}
