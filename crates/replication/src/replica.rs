//! One replica on this node, and the writes and questions put to it. `inbound` answers the replica's Raft peers.

mod engine;
mod inbound;
mod membership;
mod read_index;
mod report;
mod steady;

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use millrace_store::ReplicaId;
use openraft::LogIdOptionExt;
use openraft::errors::ClientWriteError;
use openraft::impls::ProgressResponder;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::unconstrained;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::engine::{Engine, Purpose};
pub use self::membership::MembershipView;
use self::steady::Steady;
pub use self::steady::{ERRAND_TIMEOUT, Errand, Sent};
use crate::outcome::READ_TIMEOUT;
use crate::peers::Peers;
use crate::raft::{Data, LogStore, Machine, Metrics, Network, Raft};
use crate::wire::AwaitCopies;
use crate::{Answer, Command, GroupError, GroupId, GroupPlan, StateMachine};

/// With this much unsynced in the journal, a replica refuses entries. Backpressure slows producers long before.
const MAX_BACKLOG_BYTES: usize = 96 << 20;
/// Appends that may await their sync in one replica.
const MAX_APPENDS: usize = 1024;

/// Whether a replica keeps up with a leader.
#[derive(Clone, Copy, Default, PartialEq)]
enum InSync {
    #[default]
    NotYet,
    Now,
    /// The replica has everything that was committed before this time.
    Until(Option<i64>),
}

pub struct Replica {
    pub id: ReplicaId,
    pub group: GroupId,
    pub plan: Mutex<GroupPlan>,
    pub engine: Engine,
    pub machine: Arc<dyn StateMachine>,
    pub peers: Arc<Peers>,
    /// The store wants the entries up to this index gone, for the sake of their file.
    pub unwanted: Mutex<Option<u64>>,
    /// Told when the replica leads but loses its majority, so that writes stop waiting.
    pub cut_off: Arc<Notify>,
    /// While the replica leads, whether a majority is up and has free space for records.
    pub has_space: AtomicBool,
    /// While the replica leads, whether it is the only voter until a lost voter's successor has been refilled.
    pub is_refilling_alone: AtomicBool,
    /// The replica has lost entries. See `regression`.
    pub regressed: AtomicBool,
    in_sync: Mutex<InSync>,
    pub stopped: CancellationToken,
    /// Why the replica has stopped by itself, if it has.
    pub failure: OnceLock<String>,
    /// Everything that may still write to the store for the replica.
    pub work: TaskTracker,
    appends: Arc<Semaphore>,
}

impl Replica {
    pub async fn start(
        peers: Arc<Peers>,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
    ) -> io::Result<Arc<Self>> {
        let work = TaskTracker::new();
        let log = LogStore {
            store: peers.store.clone(),
            replica: id,
            unreadable: peers.unreadable.clone(),
            ends: Arc::default(),
        };
        log.found(&plan)?;
        let applier = Machine::open(peers.store.clone(), id, machine.clone(), work.token()).await?;
        let network = Network {
            peers: peers.clone(),
            ends: log.ends.clone(),
            match_indexes: Default::default(),
        };
        let engine = Engine::start(log, network, applier, &plan, machine.may_hibernate()).await?;
        Ok(Arc::new(Self {
            id,
            group: plan.id,
            plan: plan.into(),
            engine,
            machine,
            regressed: peers.regressions.contains(id).into(),
            in_sync: Mutex::default(),
            peers,
            unwanted: None.into(),
            cut_off: Arc::default(),
            has_space: true.into(),
            is_refilling_alone: false.into(),
            stopped: CancellationToken::new(),
            failure: OnceLock::new(),
            work,
            appends: Arc::new(Semaphore::new(MAX_APPENDS)),
        }))
    }

    /// Resolves once the replica will never touch the store again.
    pub async fn stop(&self) {
        self.stopped.cancel();
        self.work.close();
        self.work.wait().await;
    }

    /// Shuts the instance down, unless a call needs it. Returns whether the replica hibernates.
    pub async fn hibernate(&self) -> io::Result<bool> {
        let store = self.peers.store.clone();
        let machine = self.machine.clone();
        let resume = |applied| Machine::resume(store, self.id, machine, applied, self.work.token());
        self.engine.hibernate(resume).await
    }

    /// Calls the Raft instance, waking the replica if need be.
    fn call<W, F, T, E>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<T, GroupError>> + use<W, F, T, E>
    where
        W: FnOnce(Arc<Raft>) -> F + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send,
        E: Send,
    {
        let called = self.engine.call(Purpose::Instance, work);
        async { called.await?.map_err(|_| GroupError::Unavailable) }
    }

    fn check_backlog(&self) -> Result<(), GroupError> {
        let has_capacity = self.peers.store.disk().backlog_bytes() < MAX_BACKLOG_BYTES;
        has_capacity.then_some(()).ok_or(GroupError::Overloaded)
    }

    /// Only payloads are refused for lack of free space, so that commands which free space get through.
    fn check_free_space(&self, command: &Command) -> Result<(), GroupError> {
        let majority_has_space = self.has_space.load(Relaxed);
        match (majority_has_space, self.peers.is_full(self.peers.node)) {
            _ if !self.machine.needs_free_space(&command.payload) => Ok(()),
            // The records would be acknowledged with one copy, which is no majority of the replicas.
            _ if self.is_refilling_alone.load(Relaxed) => Err(GroupError::Unavailable),
            (true, false) => Ok(()),
            // This leader is about to hand over.
            (true, true) => Err(GroupError::Unavailable),
            (false, _) => Err(GroupError::Full),
        }
    }

    /// Appends a command, if this replica leads, and resolves once it is applied. Commands keep the order of these calls.
    ///
    /// `write_timeout` takes the place of the node's own.
    pub fn propose(
        &self,
        command: Command,
        write_timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Answer, GroupError>> + use<> {
        let cut_off = self.cut_off.clone().notified_owned();
        let write_timeout = write_timeout.unwrap_or(self.peers.settings.write_timeout);
        let allowed = self.check_free_space(&command).and(self.check_backlog());
        let queued = allowed.map(|()| {
            self.engine
                .call_either(Purpose::Write, command, write, Steady::write)
        });
        async move {
            tokio::select! {
                biased;
                outcome = timeout(write_timeout, queued?) => outcome.map_err(|_| GroupError::Unknown)??,
                () = cut_off => Err(GroupError::Unknown),
            }
        }
    }

    /// Asks the state machine. If `confirmed`, the read is linearizable: a majority first confirms this leader.
    pub async fn query(
        &self,
        question: Option<Bytes>,
        confirmed: bool,
    ) -> Result<Answer, GroupError> {
        let mut answer = Answer::default();
        if confirmed {
            answer.index = self.confirm().await?;
        }
        if let Some(question) = question {
            let answering = self.machine.query(question);
            let answered = self.stopped.run_until_cancelled(answering).await;
            answer.body = answered.ok_or(GroupError::Unavailable)?;
        }
        Ok(answer)
    }

    /// Resolves once enough replicas have synced an index, if this one leads for that long.
    pub async fn await_copies(&self, wanted: AwaitCopies) -> Result<Answer, GroupError> {
        let has_copies = |metrics: &Metrics| {
            let Some(matched) = &metrics.replication else {
                return Some(false);
            };
            let copies = matched
                .values()
                .filter(|it| it.index() >= Some(wanted.index));
            (copies.count() >= wanted.count as usize).then_some(true)
        };
        let wait = Duration::from_millis(wanted.wait_ms.into());
        match timeout(wait, self.engine.wait_for(has_copies)).await {
            Ok(Ok(true)) => Ok(Answer::default()),
            _ => Err(GroupError::Unknown),
        }
    }

    pub async fn await_index(&self, index: u64) -> Result<Answer, GroupError> {
        let has_applied = |it: &Metrics| (it.last_applied.index() >= Some(index)).then_some(());
        let applied = timeout(READ_TIMEOUT, self.engine.wait_for(has_applied)).await;
        applied.unwrap_or(Err(GroupError::Unavailable))?;
        let body = Bytes::new();
        Ok(Answer { index, body })
    }
}

/// The command has its place in the log's order after the first poll.
async fn write(raft: Arc<Raft>, command: Command) -> Result<Answer, GroupError> {
    let (responder, outcome) = ProgressResponder::complete_only();
    let location = None;
    // The write waits only if the queue is full.
    unconstrained(raft.client_write_ff(Data { command, location }, Some(responder)))
        .now_or_never()
        .ok_or(GroupError::Overloaded)?
        .map_err(|_| GroupError::Unavailable)?;
    match outcome.await {
        Ok(Ok(applied)) => Ok(Answer {
            index: applied.log_id.index,
            body: applied.data,
        }),
        Ok(Err(ClientWriteError::ForwardToLeader(_))) => Err(GroupError::Unavailable),
        _ => Err(GroupError::Unknown),
    }
}
