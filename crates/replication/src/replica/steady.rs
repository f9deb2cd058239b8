//! Raft without an openraft instance, for as long as the members stay the same and no log needs repair.
//!
//! Nearly every write and election happens that way, and openraft's tasks and channels cost several times what they
//! do. So a hibernating replica appends, replicates, commits, applies, votes and campaigns by itself. It never changes its
//! membership, and never truncates its log: anything that would is left to the next instance. The messages are the
//! same either way, so each replica of a Raft group hibernates and wakes without regard to the others.

mod election;
mod errand;
mod opening;
mod replicator;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use millrace_store::{LogSummary, ReplicaId};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use openraft::{EntryPayload, LogIdOptionExt, ServerState};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::{unconstrained, yield_now};
use tokio_util::task::TaskTracker;

pub use self::errand::{ERRAND_TIMEOUT, Errand, Sent};
pub use self::opening::{blank_metrics, stored_metrics};
use self::replicator::Replicator;
use crate::bells::Bell;
use crate::raft::{
    Data, Entry, LogId, LogStore, Machine, Metrics, Network, QUEUED_REQUESTS, Types, Vote, log_id,
};
use crate::{Answer, Command, GroupError, GroupId, wire};

/// What a replica's engine tells those who wait on it, through all its instances and hibernations.
pub struct Signals {
    /// Has the driver look again.
    pub bell: Arc<Bell>,
    /// Tells the driver that an instance may be needed.
    pub needed: Notify,
    /// Tells the driver that a hibernating replica's log or state has grown.
    pub written: Notify,
    /// Tells all who wait that a hibernating replica has got further, or that the replica hibernates or wakes.
    pub progressed: Notify,
}

impl Signals {
    pub fn new(group: GroupId) -> Self {
        Self {
            bell: Bell::new(group),
            needed: Notify::new(),
            written: Notify::new(),
            progressed: Notify::new(),
        }
    }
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
    /// The metrics were the last instance's last word. Otherwise the replica only wakes, and does not resume a term.
    is_as_reported: bool,
    /// The replica is to be woken.
    needs_instance: bool,
    /// The replica takes no more entries, and confirms no more reads.
    is_closed: bool,
    /// The replica is to be stopped.
    failure: Option<io::Error>,
    /// The last entry before this leader's own, if the replica was elected during this hibernation.
    inherited: Option<LogId>,
    /// The highest term that a voter has told this replica of.
    rival_term: u64,
    /// The vote has changed during this hibernation, so the last change may be unsynced.
    has_voted: bool,
    /// This leader has asked its successor to take over, and takes no more writes.
    has_handed_over: bool,
    has_errand: bool,
    has_replicator: bool,
    /// The replicator is to call the followers that have come up since it began.
    wants_probe: bool,
    is_applying: bool,
}

impl Steady {
    /// Takes over from an instance whose log is synced, or from the store.
    pub fn new(
        log: LogStore,
        network: Network,
        signals: Arc<Signals>,
        machine: Machine,
        metrics: Metrics,
    ) -> Arc<Self> {
        let stored = log.store.log(log.replica);
        let is_as_reported = is_as_reported(&metrics, &stored, machine.last_applied());
        let last = stored.last.map(log_id);
        let work = machine.work().clone();
        let state = State {
            metrics,
            last,
            machine: Some(machine),
            is_as_reported,
            needs_instance: !is_as_reported,
            is_closed: !is_as_reported,
            failure: None,
            inherited: None,
            rival_term: 0,
            has_voted: false,
            has_handed_over: false,
            has_errand: false,
            has_replicator: false,
            wants_probe: false,
            is_applying: false,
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

    /// Appends a command, and resolves once it is applied. Hands the command back if it takes an instance to answer.
    pub fn write(
        self: &Arc<Self>,
        command: Command,
    ) -> Result<impl Future<Output = Result<Answer, GroupError>> + use<>, Command> {
        let state = &mut *self.state.lock();
        let appended = if state.metrics.state != ServerState::Leader || state.has_handed_over {
            Err(GroupError::Unavailable)
        } else if state.leads(self.log.replica) {
            self.append_command(state, command)
        } else {
            return Err(command);
        };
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
        let is_new_leader = request.vote != state.metrics.vote;
        let adopted = match is_new_leader {
            true => self.adopt(&mut state, request.vote),
            false => Ok(()),
        };
        let matched = request.entries.last().map(|it| it.log_id);
        let matched = matched.or(request.prev_log_id);
        let end = state.last.next_index();
        request.entries.retain(|entry| entry.log_id.index >= end);
        let stored = adopted.and_then(|()| self.store(&mut state, request.entries));
        if stored.is_ok() {
            state.commit(request.leader_commit.min(matched));
        }
        drop(state);

        let is_synced = !is_new_leader && matched.next_index() <= self.synced_end.load(Acquire);
        let synced = (!is_synced && stored.is_ok()).then(|| {
            let (done, synced) = oneshot::channel();
            self.flush(matched.next_index(), move || _ = done.send(()));
            synced
        });
        self.apply_committed();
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
        if entries.iter().any(is_command) {
            self.signals.bell.note_use();
        }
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

    /// Has all that is committed applied. Entries are nearly always few and in the journal's cache, and then need no task.
    fn apply_committed(self: &Arc<Self>) {
        let indexes = {
            let state = &mut *self.state.lock();
            match state.is_applying {
                true => None,
                false => state.next_to_apply(),
            }
        };
        let Some(mut indexes) = indexes else { return };
        let steady = self.clone();
        let mut applying = Box::pin(async move {
            while let Some(left) = steady.apply(indexes).await {
                indexes = left;
                yield_now().await;
            }
        });
        if unconstrained(&mut applying).now_or_never().is_none() {
            self.work.spawn(applying);
        }
    }

    /// Applies as many entries as one read takes, and returns the committed entries that are left.
    async fn apply(&self, indexes: Range<u64>) -> Option<Range<u64>> {
        let entries = self.log.read_to_apply(indexes).await;
        let state = &mut *self.state.lock();
        let machine = state.machine.as_mut()?;
        let term = |id: Option<LogId>| id.map(|it| it.leader_id.term);
        let term_before = term(machine.last_applied());
        match entries.and_then(|entries| machine.apply_run(entries)) {
            Ok(()) => state.metrics.last_applied = machine.last_applied(),
            Err(failure) => self.fail(state, failure),
        }
        if state.metrics.state == ServerState::Leader
            && term(state.metrics.last_applied) != term_before
        {
            self.signals.bell.ring_now();
        }
        self.signals.written.notify_one();
        self.signals.progressed.notify_waiters();
        state.next_to_apply()
    }

    fn ask_for_instance(&self, state: &mut State) {
        state.needs_instance = true;
        self.signals.needed.notify_one();
    }

    fn fail(&self, state: &mut State, failure: io::Error) {
        (state.machine, state.is_closed) = (None, true);
        self.signals.progressed.notify_waiters();
        state.failure.get_or_insert(failure);
        self.ask_for_instance(state);
    }

    /// Takes no more entries, and resolves once all that is committed is applied. The next instance knows of no more.
    pub async fn close(&self) {
        self.state.lock().is_closed = true;
        let is_applied = |state: &State| state.unapplied().is_none() || !state.is_as_reported;
        self.until(is_applied).await;
    }

    async fn until(&self, test: impl Fn(&State) -> bool) {
        loop {
            let progressed = self.signals.progressed.notified();
            if test(&self.state.lock()) {
                return;
            }
            progressed.await;
        }
    }

    /// Ends the hibernation. Nothing is appended, applied or read for a follower after this.
    pub fn end(&self) -> io::Result<Machine> {
        let state = &mut *self.state.lock();
        state.is_closed = true;
        self.signals.progressed.notify_waiters();
        let failure = || io::Error::other("it has stopped");
        let machine = state.machine.take();
        machine.ok_or_else(|| state.failure.take().unwrap_or_else(failure))
    }

    /// Whether the next instance goes on as the leader of this term, once the log is synced.
    ///
    /// A restarted leader must not, because it may have lost entries that it has sent. This one has them all:
    ///
    /// 1. The leader appends entry 10 and sends it. No majority has answered when the leader wakes.
    /// 2. The instance finds entry 10 in its log, sends it again and commits it. Its next entry is 11.
    /// 3. The state machine, which the instance has been handed, answers entry 10's proposer.
    pub fn resumes_term(&self) -> bool {
        let state = self.state.lock();
        state.is_as_reported && state.metrics.state == ServerState::Leader
    }

    /// Whether the whole log and the vote are known to be fsynced.
    pub fn is_synced(&self) -> bool {
        let state = self.state.lock();
        !state.has_voted && state.last.next_index() <= self.synced_end.load(Acquire)
    }
}

fn is_command(entry: &Entry) -> bool {
    matches!(entry.payload, EntryPayload::Normal(_))
}

/// Whether an instance has done nothing since these metrics.
fn is_as_reported(metrics: &Metrics, log: &LogSummary, applied: Option<LogId>) -> bool {
    // A restarted leader's stored vote still says that it has won, and its instance says that it has not.
    let is_same_vote = |stored: millrace_store::Vote| {
        let stored = Vote::from(wire::Vote::from(stored));
        stored.leader_id == metrics.vote.leader_id && stored.committed >= metrics.vote.committed
    };
    applied == metrics.last_applied
        && log.last.map(|it| it.index) == metrics.last_log_index
        && log.vote.is_none_or(is_same_vote)
}

impl State {
    /// Whether the hibernation goes on, and the log holds no change of members that is yet to be applied.
    fn is_settled(&self) -> bool {
        let metrics = &self.metrics;
        !self.is_closed && *metrics.membership_config.log_id() <= metrics.last_applied
    }

    /// Whether the replica may take another vote. A leader may only while no write waits and no follower is being fed.
    fn can_yield(&self) -> bool {
        let is_quiet = !self.has_replicator && self.metrics.last_applied == self.last;
        self.is_settled() && (self.metrics.state != ServerState::Leader || is_quiet)
    }

    /// Whether the log ends in the term of the leader that this replica has accepted, with its membership applied.
    fn is_steady(&self) -> bool {
        let metrics = &self.metrics;
        self.is_settled()
            && metrics.vote.committed
            && self.last.map(|it| it.leader_id.term) == Some(metrics.vote.leader_id.term)
    }

    /// The leader has applied an entry of its term, so every entry that is left to commit is its own.
    fn leads(&self, own: ReplicaId) -> bool {
        let metrics = &self.metrics;
        self.is_steady()
            && metrics.state == ServerState::Leader
            && metrics.last_applied.map(|it| it.leader_id.term) == Some(metrics.current_term)
            && metrics.membership_config.voter_ids().any(|it| it == own)
    }

    /// Whether an append is from this replica's leader or a later one, only extends the log, and changes no member.
    ///
    /// By Raft's Log Matching property this log is a prefix of the leader's if the append follows its last entry. That also
    /// holds if the leader made that entry, since a leader's log only grows. Any entry that the log has already is the same.
    fn follows(&self, request: &AppendEntriesRequest<Types>) -> bool {
        let is_plain = |entry: &Entry| {
            Some(entry.log_id) <= self.last || !matches!(entry.payload, EntryPayload::Membership(_))
        };
        let is_accepted = request.vote == self.metrics.vote;
        let is_later = request.vote > self.metrics.vote;
        let overlaps = is_accepted
            && self.is_steady()
            && request.prev_log_id.next_index() <= self.last.next_index();
        request.vote.committed
            && (is_accepted && self.metrics.state != ServerState::Leader || is_later)
            && self.can_yield()
            && (overlaps || self.is_continued_by(request) || self.has_applied(request))
            && request.entries.iter().all(is_plain)
    }

    /// Whether an append brings nothing after the applied entries, which every later leader has too.
    fn has_applied(&self, request: &AppendEntriesRequest<Types>) -> bool {
        request.prev_log_id.next_index() + request.entries.len() as u64
            <= self.metrics.last_applied.next_index()
    }

    /// Whether this log's last entry is in an append, or right before it.
    fn is_continued_by(&self, request: &AppendEntriesRequest<Types>) -> bool {
        let mut ids = request.entries.iter().map(|entry| Some(entry.log_id));
        request.prev_log_id == self.last || ids.any(|id| id == self.last)
    }

    fn commit(&mut self, through: Option<LogId>) {
        let metrics = &mut self.metrics;
        metrics.local_committed = through.max(metrics.local_committed);
        metrics.cluster_committed = through.max(metrics.cluster_committed);
    }

    /// The committed entries that are yet to be applied, unless the hibernation has ended.
    fn unapplied(&self) -> Option<Range<u64>> {
        let metrics = &self.metrics;
        let indexes = metrics.last_applied.next_index()..metrics.local_committed.next_index();
        (!indexes.is_empty() && self.machine.is_some()).then_some(indexes)
    }

    /// Makes the caller the one who applies, for as long as this returns entries.
    fn next_to_apply(&mut self) -> Option<Range<u64>> {
        let indexes = self.unapplied();
        self.is_applying = indexes.is_some();
        indexes
    }
}
