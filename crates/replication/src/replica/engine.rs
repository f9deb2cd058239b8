//! A replica's openraft instance, which exists only while there is work for it.
//!
//! An instance takes 200 KiB at first and several times that with use, so a quiet replica hibernates: it shuts its
//! instance down, and goes by that instance's last metrics. Calls then wait, in order, until the driver wakes it.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::{Either, MaybeDone, maybe_done};
use millrace_store::ReplicaId;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::unconstrained;

use crate::GroupError;
use crate::raft::{
    LogStore, Machine, Metrics, Network, QUEUED_REQUESTS, Raft, SnapshotMeta, config, is_reported,
};

/// A call that waits for an instance. Dropping the job refuses the call.
type Job = Box<dyn FnOnce(Arc<Raft>) + Send>;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// openraft refuses these from a woken leader until a majority has answered it, so they wait for that.
    Write,
    Other,
}

enum Instance {
    /// Each call in progress shares it.
    Running(Arc<Raft>),
    Hibernating(Box<Metrics>),
    Stopped(Box<Metrics>),
}

struct State {
    instance: Instance,
    takes_writes: bool,
    writes: Vec<Job>,
    others: Vec<Job>,
    was_called: bool,
    /// Where the last instance's state machine leaves its position.
    applied: Option<oneshot::Receiver<SnapshotMeta>>,
}

pub struct Engine {
    state: Mutex<State>,
    /// Told when a call has to wait.
    called: Notify,
    log: LogStore,
    network: Network,
}

/// What the next instance starts from.
pub struct Hibernated {
    pub applied: SnapshotMeta,
    /// Nothing has happened since the metrics that the replica goes by.
    pub is_as_reported: bool,
}

impl Engine {
    pub async fn start(log: LogStore, network: Network, mut machine: Machine) -> io::Result<Self> {
        let applied = Some(machine.last_position());
        let id = log.replica;
        let config = config(false);
        let raft = Raft::new(id, config, network.clone(), log.clone(), machine);
        let state = State {
            instance: Instance::Running(Arc::new(raft.await.map_err(io::Error::other)?)),
            takes_writes: true,
            writes: Vec::new(),
            others: Vec::new(),
            was_called: false,
            applied,
        };
        Ok(Self {
            state: state.into(),
            called: Notify::new(),
            log,
            network,
        })
    }

    /// The instance, without waking it.
    pub fn running(&self) -> Option<Arc<Raft>> {
        match &self.state.lock().instance {
            Instance::Running(raft) => Some(raft.clone()),
            Instance::Hibernating(_) | Instance::Stopped(_) => None,
        }
    }

    /// The last instance's metrics, if the replica hibernates.
    pub fn hibernating(&self) -> Option<Metrics> {
        match &self.state.lock().instance {
            Instance::Hibernating(metrics) => Some((**metrics).clone()),
            Instance::Running(_) | Instance::Stopped(_) => None,
        }
    }

    pub fn metrics(&self) -> Metrics {
        match &self.state.lock().instance {
            Instance::Running(raft) => raft.metrics().borrow_watched().clone(),
            Instance::Hibernating(metrics) | Instance::Stopped(metrics) => (**metrics).clone(),
        }
    }

    /// The index after the last that a follower has heard is committed, over the connection made at `since`.
    pub fn commit_end_of(&self, follower: ReplicaId, since: Instant) -> u64 {
        let match_indexes = self.network.match_indexes.lock();
        let known = match_indexes.get(&follower);
        known.map_or(0, |it| it.commit_end(since))
    }

    /// Runs `work` up to its first wait, in the order of these calls. After an error `work` was never begun.
    pub fn call<W, F>(
        &self,
        purpose: Purpose,
        work: W,
    ) -> impl Future<Output = Result<F::Output, GroupError>> + use<W, F>
    where
        W: FnOnce(Arc<Raft>) -> F + Send + 'static,
        F: Future<Output: Send> + Send + 'static,
    {
        let begin = |raft| {
            let mut begun = Box::pin(maybe_done(work(raft)));
            unconstrained(&mut begun).now_or_never();
            begun
        };
        let state = &mut *self.state.lock();
        state.was_called = true;
        let waiting = match purpose {
            Purpose::Write => &mut state.writes,
            Purpose::Other => &mut state.others,
        };
        let begun = match &state.instance {
            Instance::Running(raft) if purpose == Purpose::Other || state.takes_writes => {
                Ok(Either::Left(begin(raft.clone())))
            }
            Instance::Stopped(_) => Err(GroupError::Unavailable),
            _ if waiting.len() as u64 >= QUEUED_REQUESTS => Err(GroupError::Overloaded),
            _ => {
                let (sender, begun) = oneshot::channel();
                waiting.push(Box::new(|raft| drop(sender.send(begin(raft)))));
                self.called.notify_one();
                Ok(Either::Right(begun))
            }
        };
        async move {
            let mut begun = match begun? {
                Either::Left(begun) => begun,
                Either::Right(later) => later.await.map_err(|_| GroupError::Unavailable)?,
            };
            begun.as_mut().await;
            MaybeDone::take_output(begun.as_mut()).ok_or(GroupError::Unknown)
        }
    }

    /// Whether there has been a call since this was last asked.
    pub fn take_was_called(&self) -> bool {
        std::mem::take(&mut self.state.lock().was_called)
    }

    /// Resolves once a call waits.
    pub async fn until_called(&self) {
        let is_quiet = || {
            let state = self.state.lock();
            state.writes.is_empty() && state.others.is_empty()
        };
        while is_quiet() {
            self.called.notified().await;
        }
    }

    /// Shuts the instance down and syncs what it wrote, unless a call is in progress or has come since `metrics`.
    pub async fn hibernate(&self, metrics: Metrics) -> io::Result<Option<Hibernated>> {
        let vote = metrics.vote;
        let last = metrics.last_log_index;
        let reported = metrics.last_applied;
        let store = &self.log.store;
        let (raft, applied) = {
            let state = &mut *self.state.lock();
            let raft = match &state.instance {
                Instance::Running(raft) if Arc::strong_count(raft) == 1 => raft.clone(),
                _ => return Ok(None),
            };
            if state.was_called || !state.takes_writes {
                return Ok(None);
            }
            state.instance = Instance::Hibernating(metrics.into());
            (raft, state.applied.take())
        };
        drop(raft.shutdown().await);
        drop(raft);
        let applied = applied.expect("each instance leaves one");
        let applied = applied.await.map_err(io::Error::other)?;
        // The next instance counts all that it finds as synced.
        store.sync().await?;
        let log = store.log(self.log.replica);
        let is_as_reported = applied.last_log_id == reported
            && log.last.map(|it| it.index) == last
            && log.vote.map_or(0, |it| it.term) == vote.leader_id.term;
        Ok(Some(Hibernated {
            applied,
            is_as_reported,
        }))
    }

    /// Builds the next instance, and lets in all calls but writes.
    ///
    /// A leader goes on in its term. That is safe, because the leader has synced and applied all that it ever sent.
    pub async fn wake(&self, mut machine: Machine, is_as_reported: bool) -> io::Result<()> {
        let resumes = is_as_reported && self.metrics().state == ServerState::Leader;
        let applied = machine.last_position();
        let log = self.log.clone();
        let network = self.network.clone();
        let raft = Raft::new(log.replica, config(resumes), network, log, machine);
        let raft = Arc::new(raft.await.map_err(io::Error::other)?);
        // The instance's metrics are blank until its first report.
        let report = raft.metrics().wait_until(is_reported).await;
        report.map_err(io::Error::other)?;
        let state = &mut *self.state.lock();
        (state.applied, state.takes_writes) = (Some(applied), false);
        std::mem::take(&mut state.others)
            .into_iter()
            .for_each(|job| job(raft.clone()));
        state.instance = Instance::Running(raft);
        Ok(())
    }

    pub fn admit_writes(&self) {
        let state = &mut *self.state.lock();
        if let Instance::Running(raft) = &state.instance {
            state.takes_writes = true;
            std::mem::take(&mut state.writes)
                .into_iter()
                .for_each(|job| job(raft.clone()));
        }
    }

    /// Refuses every call from now on.
    pub async fn stop(&self) {
        let mut metrics = self.metrics();
        metrics.state = ServerState::Shutdown;
        metrics.running_state = Err(openraft::errors::Fatal::Stopped);
        let instance = {
            let state = &mut *self.state.lock();
            (state.writes, state.others) = Default::default();
            std::mem::replace(&mut state.instance, Instance::Stopped(metrics.into()))
        };
        if let Instance::Running(raft) = instance {
            drop(raft.shutdown().await);
        }
    }
}
