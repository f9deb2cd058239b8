//! A replica's openraft instance, which exists only while there is work that needs it.
//!
//! An instance takes 200 KiB at first and several times that with use. So a replica in Raft's steady state hibernates:
//! it shuts its instance down, and goes on as a [`Steady`]. Other calls wait, in order, until the driver wakes it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, MaybeDone, Pending, maybe_done};
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::unconstrained;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::steady::{Errand, Sent, Signals, Steady, blank_metrics, stored_metrics};
use crate::bells::Bell;
use crate::raft::{
    LogStore, Machine, Metrics, Network, QUEUED_REQUESTS, Raft, SnapshotMeta, config, has_applied,
    is_reported,
};
use crate::{GroupError, GroupPlan, Member};

/// How long new calls may be held back, so that a busy instance finishes those under way.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// A call that waits. It returns whether it has begun, and dropping the job refuses the call.
type Job = Box<dyn FnMut(&Runner) -> bool + Send>;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// openraft refuses these from a woken leader until a majority has answered it, so they wait for that.
    Write,
    /// An append, a vote or a confirmed read, for which a hibernating replica seldom has to wake.
    Routine,
    /// Something that keeps the replica awake.
    Instance,
    /// A change of members, which waits like a write and keeps the replica awake.
    Membership,
}

/// What runs the replica.
enum Runner {
    Instance {
        raft: Arc<Raft>,
        /// The calls under way that the instance must answer before it is shut down.
        routine_calls: TaskTracker,
        /// The calls under way that keep the replica awake.
        instance_calls: TaskTracker,
    },
    Steady(Arc<Steady>),
    /// The replica is between the two.
    Changing(Box<Metrics>),
    Stopped(Box<Metrics>),
}

#[derive(Clone, Copy, PartialEq)]
enum Admission {
    All,
    AllButWrites,
    Nothing,
}

struct State {
    runner: Runner,
    admission: Admission,
    writes: VecDeque<Job>,
    others: VecDeque<Job>,
    was_needed: bool,
    /// Where the instance's state machine leaves its position.
    applied: Option<oneshot::Receiver<SnapshotMeta>>,
}

pub struct Engine {
    state: Mutex<State>,
    signals: Arc<Signals>,
    log: LogStore,
    network: Network,
}

impl Engine {
    /// A replica that `may_hibernate` begins that way, unless it takes part in a change of members or has entries to apply.
    pub async fn start(
        log: LogStore,
        network: Network,
        mut machine: Machine,
        plan: &GroupPlan,
        may_hibernate: bool,
    ) -> io::Result<Self> {
        let signals = Arc::new(Signals::new(plan.id));
        let stored = match (may_hibernate, &plan.moving) {
            (true, None) => stored_metrics(&log, &mut machine).await?,
            (true, Some(_)) => blank_metrics(&log, &machine),
            (false, _) => None,
        };
        let (runner, applied) = if let Some(metrics) = stored {
            let steady = Steady::new(
                log.clone(),
                network.clone(),
                signals.clone(),
                machine,
                metrics,
            );
            tracing::debug!("replica {} hibernates", log.replica);
            (Runner::Steady(steady), None)
        } else {
            let applied = machine.last_position();
            let raft = Raft::new(
                log.replica,
                config(false),
                network.clone(),
                log.clone(),
                machine,
            );
            let raft = Box::pin(raft).await.map_err(io::Error::other)?;
            (Runner::instance(raft), Some(applied))
        };
        let state = State {
            runner,
            admission: Admission::All,
            writes: VecDeque::new(),
            others: VecDeque::new(),
            was_needed: false,
            applied,
        };
        Ok(Self {
            state: state.into(),
            signals,
            log,
            network,
        })
    }

    pub fn bell(&self) -> &Arc<Bell> {
        &self.signals.bell
    }

    /// Notes that somebody waits for the replica's Raft group, so that it does not queue behind idle ones.
    pub fn hurry(&self) {
        if !self.bell().note_use() {
            self.bell().ring_now();
            self.signals.progressed.notify_waiters();
        }
    }

    fn steady(&self) -> Option<Arc<Steady>> {
        match &self.state.lock().runner {
            Runner::Steady(steady) => Some(steady.clone()),
            _ => None,
        }
    }

    /// Sends a hibernating replica on an errand, which rings the bell at its end. `None` if it takes an instance.
    pub fn send_on(&self, errand: Errand) -> Option<Sent> {
        self.steady()?.send_on(errand)
    }

    /// Whether a hibernating leader has asked its successor to take over.
    pub fn has_handed_over(&self) -> bool {
        self.steady().is_some_and(|it| it.has_handed_over())
    }

    /// The instance, without waking it.
    pub fn running(&self) -> Option<Arc<Raft>> {
        match &self.state.lock().runner {
            Runner::Instance { raft, .. } => Some(raft.clone()),
            _ => None,
        }
    }

    pub fn metrics(&self) -> Metrics {
        self.state.lock().runner.with_metrics(Metrics::clone)
    }

    /// Resolves to the first thing that `look` finds in the metrics, without waking the replica.
    pub async fn wait_for<T>(&self, look: impl Fn(&Metrics) -> Option<T>) -> Result<T, GroupError> {
        loop {
            let progressed = self.signals.progressed.notified();
            let mut reports = self.running().map(|raft| raft.metrics());
            reports.as_mut().map(|it| it.borrow_and_update().id);
            let found = |it: &Metrics| match it.running_state {
                Ok(()) => look(it).map(Ok),
                Err(_) => Some(Err(GroupError::Unavailable)),
            };
            if let Some(found) = self.state.lock().runner.with_metrics(found) {
                return found;
            }
            let reported = async { reports.as_mut()?.changed().await.ok() };
            tokio::select! {
                Some(()) = reported => {}
                () = progressed => {}
            }
        }
    }

    /// Ends the streams to followers that need entries up to this index, which openraft would not purge under them.
    pub fn note_purge(&self, through: u64) {
        self.log.ends.note_purge(through);
    }

    /// The index after the last that a follower has heard is committed, over the present connection.
    pub fn commit_end_of(&self, follower: Member) -> u64 {
        self.network.commit_end_of(follower)
    }

    /// Runs `work` on the instance, waking the replica if need be.
    pub fn call<W, F>(
        &self,
        purpose: Purpose,
        work: W,
    ) -> impl Future<Output = Result<F::Output, GroupError>> + use<W, F>
    where
        W: FnOnce(Arc<Raft>) -> F + Send + 'static,
        F: Future<Output: Send> + Send + 'static,
    {
        let refuse = |_: &Arc<Steady>, work: W| Err::<Pending<F::Output>, W>(work);
        self.call_either(purpose, work, |raft, work| work(raft), refuse)
    }

    /// Gives `input` to the instance or to the hibernating replica, which may hand it back to have the replica woken.
    ///
    /// The work is run up to its first wait, in the order of these calls. After an error it was never begun.
    pub fn call_either<I, A, S>(
        &self,
        purpose: Purpose,
        input: I,
        awake: fn(Arc<Raft>, I) -> A,
        hibernating: fn(&Arc<Steady>, I) -> Result<S, I>,
    ) -> impl Future<Output = Result<A::Output, GroupError>> + use<I, A, S>
    where
        I: Send + 'static,
        A: Future<Output: Send> + Send + 'static,
        S: Future<Output = A::Output> + Send + 'static,
    {
        let mut input = Some(input);
        let mut begin = move |runner: &Runner| match runner {
            Runner::Instance {
                raft,
                routine_calls,
                instance_calls,
            } => {
                let token = match purpose {
                    // A write has its answer once the log is applied, even if its caller is slow to collect that.
                    Purpose::Write => None,
                    Purpose::Routine => Some(routine_calls.token()),
                    Purpose::Instance | Purpose::Membership => Some(instance_calls.token()),
                };
                let work = awake(raft.clone(), input.take()?);
                let work = work.inspect(move |_| drop(token));
                let mut begun = Box::pin(maybe_done(work));
                unconstrained(&mut begun).now_or_never();
                Some(Either::Left(begun))
            }
            Runner::Steady(steady) => {
                let begun = hibernating(steady, input.take()?);
                let begun = begun.map_err(|refused| input = Some(refused));
                begun.ok().map(Either::Right)
            }
            Runner::Changing(_) | Runner::Stopped(_) => None,
        };
        let state = &mut *self.state.lock();
        state.was_needed |= matches!(purpose, Purpose::Instance | Purpose::Membership);
        let (waiting, is_admitted) = match purpose {
            Purpose::Write | Purpose::Membership => {
                (&mut state.writes, state.admission == Admission::All)
            }
            _ => (&mut state.others, state.admission != Admission::Nothing),
        };
        let is_next = is_admitted && waiting.is_empty();
        let begun = match is_next.then(|| begin(&state.runner)).flatten() {
            Some(begun) => Ok(Either::Left(begun)),
            None if matches!(state.runner, Runner::Stopped(_)) => Err(GroupError::Unavailable),
            None if waiting.len() as u64 >= QUEUED_REQUESTS => Err(GroupError::Overloaded),
            None => {
                let (sender, begun) = oneshot::channel();
                let mut sender = Some(sender);
                waiting.push_back(Box::new(move |runner| {
                    let sent = begin(runner).map(|begun| sender.take().map(|it| it.send(begun)));
                    sent.is_some()
                }));
                self.signals.needed.notify_one();
                Ok(Either::Right(begun))
            }
        };
        async move {
            let begun = match begun? {
                Either::Left(begun) => begun,
                Either::Right(later) => later.await.map_err(|_| GroupError::Unavailable)?,
            };
            match begun {
                Either::Left(mut begun) => {
                    begun.as_mut().await;
                    MaybeDone::take_output(begun.as_mut()).ok_or(GroupError::Unknown)
                }
                Either::Right(begun) => Ok(begun.await),
            }
        }
    }

    /// Whether a call has needed the instance since this was last asked.
    pub fn take_was_needed(&self) -> bool {
        std::mem::take(&mut self.state.lock().was_needed)
    }

    /// Whether a call waits for an instance, or a hibernating replica has asked for one.
    pub fn is_needed(&self) -> bool {
        self.state.lock().is_needed()
    }

    /// Resolves once an instance [is needed](Self::is_needed).
    pub async fn until_needed(&self) {
        self.until(State::is_needed).await;
    }

    async fn until(&self, test: impl Fn(&State) -> bool) {
        while !test(&self.state.lock()) {
            self.signals.needed.notified().await;
        }
    }

    /// Resolves once a hibernating replica has been written to, since this last resolved.
    pub async fn until_written(&self) {
        self.signals.written.notified().await;
    }

    /// Resolves once [`until_written`](Self::until_written) would, or an instance may be needed.
    pub async fn until_written_or_needed(&self) {
        tokio::select! {
            () = self.signals.written.notified() => self.signals.written.notify_one(),
            () = self.signals.needed.notified() => {}
        }
    }

    /// Shuts the instance down and syncs what it wrote, unless a call needs it. Returns whether the replica hibernates.
    pub async fn hibernate(
        &self,
        resume: impl FnOnce(SnapshotMeta) -> Machine,
    ) -> io::Result<bool> {
        let (raft, calls) = {
            let state = &mut *self.state.lock();
            match &state.runner {
                Runner::Instance {
                    raft,
                    routine_calls,
                    instance_calls,
                } if instance_calls.is_empty() && state.admission == Admission::All => {
                    state.admission = Admission::Nothing;
                    (raft.clone(), routine_calls.clone())
                }
                _ => return Ok(false),
            }
        };
        let mut liveness = self.network.peers.liveness.subscribe();
        let drained = tokio::select! {
            biased;
            _ = liveness.changed() => None,
            () = self.until(|state| state.was_needed) => None,
            drained = timeout(DRAIN_TIMEOUT, drain(&raft, calls)) => drained.ok().flatten(),
        };
        let Some(metrics) = drained else {
            self.admit_writes();
            return Ok(false);
        };
        let applied = {
            let state = &mut *self.state.lock();
            state.runner = Runner::Changing(metrics.clone().into());
            state.applied.take()
        };
        drop(raft.shutdown().await);
        drop(raft);
        let applied = applied.expect("each instance leaves one");
        let applied = applied.await.map_err(io::Error::other)?;
        self.log.store.sync().await?;
        let log = self.log.clone();
        let network = self.network.clone();
        let signals = self.signals.clone();
        let steady = Steady::new(log, network, signals, resume(applied), metrics);
        self.run_on(Runner::Steady(steady), Admission::All);
        Ok(true)
    }

    /// Builds the next instance, and lets in all calls but writes.
    pub async fn wake(&self) -> io::Result<()> {
        let Some(steady) = self.steady() else {
            return Ok(());
        };
        steady.close().await;
        let mut machine = steady.end()?;
        self.state.lock().runner = Runner::Changing(steady.with_metrics(Metrics::clone).into());
        // An instance counts all that it finds as synced.
        if !steady.is_synced() {
            self.log.store.sync().await?;
        }
        let resumes = steady.resumes_term();
        let applied = machine.last_position();
        let log = self.log.clone();
        let network = self.network.clone();
        let raft = Raft::new(log.replica, config(resumes), network, log, machine);
        let raft = raft.await.map_err(io::Error::other)?;
        // The instance's metrics are blank until its first report.
        let (last, term) = steady.with_metrics(|it| (it.last_log_index, it.current_term));
        let is_up_to_date =
            |it: &Metrics| is_reported(it) || last.is_none() && it.current_term >= term;
        let report = raft.metrics().wait_until(is_up_to_date).await;
        report.map_err(io::Error::other)?;
        self.state.lock().applied = Some(applied);
        self.run_on(Runner::instance(raft), Admission::AllButWrites);
        Ok(())
    }

    fn run_on(&self, runner: Runner, admission: Admission) {
        let state = &mut *self.state.lock();
        state.runner = runner;
        state.admit(admission);
        self.signals.progressed.notify_waiters();
    }

    pub fn admit_writes(&self) {
        self.state.lock().admit(Admission::All);
    }

    /// Refuses every call from now on.
    pub async fn stop(&self) {
        let mut metrics = self.metrics();
        metrics.state = ServerState::Shutdown;
        metrics.running_state = Err(openraft::errors::Fatal::Stopped);
        let runner = {
            let state = &mut *self.state.lock();
            (state.writes, state.others) = Default::default();
            std::mem::replace(&mut state.runner, Runner::Stopped(metrics.into()))
        };
        self.signals.progressed.notify_waiters();
        match runner {
            Runner::Instance { raft, .. } => drop(raft.shutdown().await),
            Runner::Steady(steady) => drop(steady.end()),
            Runner::Changing(_) | Runner::Stopped(_) => {}
        }
    }
}

/// The metrics of an instance once it has answered its `calls`, and applied all that it can.
async fn drain(raft: &Raft, calls: TaskTracker) -> Option<Metrics> {
    calls.close();
    calls.wait().await;
    let position = raft.with_raft_state(|state| {
        let last = state.log_ids.last().map(|it| it.index);
        (last, state.local_committed().copied())
    });
    let (last, committed) = position.await.ok()?;
    let is_drained =
        |it: &Metrics| it.last_log_index == last && it.last_applied >= committed && has_applied(it);
    raft.metrics().wait_until(is_drained).await.ok()
}

impl Runner {
    fn instance(raft: Raft) -> Self {
        Self::Instance {
            raft: Arc::new(raft),
            routine_calls: TaskTracker::new(),
            instance_calls: TaskTracker::new(),
        }
    }

    fn with_metrics<T>(&self, look: impl FnOnce(&Metrics) -> T) -> T {
        match self {
            Self::Instance { raft, .. } => look(&raft.metrics().borrow_watched()),
            Self::Steady(steady) => steady.with_metrics(look),
            Self::Changing(metrics) | Self::Stopped(metrics) => look(metrics),
        }
    }
}

impl State {
    fn is_needed(&self) -> bool {
        !(self.writes.is_empty() && self.others.is_empty())
            || matches!(&self.runner, Runner::Steady(steady) if steady.needs_instance())
    }

    /// Begins the calls that wait, up to the first of each kind that the runner does not take.
    fn admit(&mut self, admission: Admission) {
        self.admission = admission;
        let writes = (admission == Admission::All).then_some(&mut self.writes);
        for waiting in writes.into_iter().chain([&mut self.others]) {
            while waiting.pop_front_if(|job| job(&self.runner)).is_some() {}
            waiting.shrink_to_fit();
        }
    }
}
