//! Every Raft group as one node sees it, whether or not the node holds a replica.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, join_all};
use millrace_record::NodeId;
use millrace_store::{ReplicaId, Store, StoreError};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;
use uuid::Uuid;

use crate::mending::Patient;
use crate::peers::{self, Joined, LaneKind, Link, MAX_MESSAGE_BYTES, Peers};
use crate::replica::{READ_TIMEOUT, Replica};
use crate::service::Service;
use crate::wire::peer_service_server::PeerServiceServer;
use crate::wire::{self, request};
use crate::{
    Answer, Command, Course, GroupError, GroupId, GroupPlan, Leader, Member, Peer,
    ReplicationSettings, Source, StateMachine,
};

/// A stopping node waits this long for the next of its Raft groups to be taken over. The others may be stopping too.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Replicas {
    by_id: HashMap<ReplicaId, Arc<Replica>>,
    by_group: HashMap<GroupId, Arc<Replica>>,
    /// These are in neither of the above.
    patients: HashMap<GroupId, Arc<Patient>>,
}

impl Replicas {
    fn patient(&self, id: ReplicaId) -> Option<&Arc<Patient>> {
        self.patients.values().find(|patient| patient.id == id)
    }

    fn machine(&self, group: GroupId) -> Option<Arc<dyn StateMachine>> {
        let running = self.by_group.get(&group).map(|replica| &replica.machine);
        running
            .or_else(|| Some(&self.patients.get(&group)?.machine))
            .cloned()
    }

    fn unlist(&mut self, id: ReplicaId) -> Option<Arc<Replica>> {
        let replica = self.by_id.remove(&id)?;
        self.by_group.remove(&replica.group);
        Some(replica)
    }
}

/// A node's replicas, its peers, and the way to every Raft group's leader.
pub struct Replication {
    pub(crate) peers: Arc<Peers>,
    replicas: RwLock<Replicas>,
    pub(crate) stopped: CancellationToken,
    pub(crate) tasks: TaskTracker,
    pub(crate) reviving: tokio::sync::Mutex<()>,
}

impl Replication {
    /// Does nothing, and turns peers away, until it is told to [`join`](Self::join).
    pub fn new(store: Arc<Store>, settings: ReplicationSettings) -> Arc<Self> {
        Arc::new(Self {
            peers: Arc::new(Peers::new(store, settings)),
            replicas: RwLock::default(),
            stopped: CancellationToken::new(),
            tasks: TaskTracker::new(),
            reviving: Default::default(),
        })
    }

    /// What to serve on the peer address.
    pub fn routes(self: &Arc<Self>) -> Routes {
        Routes::new(
            PeerServiceServer::new(Service(self.clone()))
                .max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
    }

    /// Talks to these other nodes of `cluster` from now on, and to no others.
    pub fn join(self: &Arc<Self>, cluster: Uuid, others: Vec<Peer>) {
        let mut is_first = false;
        self.peers.links.send_modify(|links| {
            for (_, link) in links.extract_if(.., |_, link| !others.contains(&link.peer)) {
                link.dropped.cancel();
            }
            for peer in others {
                links.entry(peer.node).or_insert_with(|| {
                    let (link, peers) = (
                        Arc::new(Link::new(peer, self.stopped.child_token())),
                        self.peers.clone(),
                    );
                    let maintained = link.clone();
                    self.tasks
                        .spawn(async move { maintained.maintain(&peers, cluster).await });
                    link
                });
            }
            is_first = self
                .peers
                .joined
                .set(Joined {
                    cluster,
                    since: Instant::now(),
                })
                .is_ok();
        });
        if is_first {
            let tending = self
                .stopped
                .clone()
                .run_until_cancelled_owned(self.clone().tend());
            self.tasks.spawn(tending);
            let (peers, mut fullness) = (self.peers.clone(), self.peers.store.watch_fullness());
            self.tasks
                .spawn(self.stopped.clone().run_until_cancelled_owned(async move {
                    while fullness.changed().await.is_ok() {
                        peers.leaders.hurry_beats();
                        peers.liveness.send_replace(());
                    }
                }));
        }
    }

    /// Tells one of this node's replicas of its Raft group's plan.
    pub fn replan(&self, id: ReplicaId, plan: &GroupPlan) {
        let replicas = self.replicas.read();
        replicas.by_id.get(&id).inspect(|it| it.replan(plan));
        let patient = replicas.patients.get(&plan.id).filter(|it| it.id == id);
        patient.inspect(|it| _ = it.plan.lock().advance_to(plan));
    }

    /// Starts this node's replica of a Raft group, from whatever the store holds of it. An earlier one is stopped.
    ///
    /// One whose log is damaged starts later, once it has been mended.
    pub async fn open(
        self: &Arc<Self>,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
    ) -> io::Result<()> {
        let earlier = {
            let replicas = self.replicas.read();
            let running = replicas.by_group.get(&plan.id).map(|it| it.id);
            running.or(replicas.patients.get(&plan.id).map(|it| it.id))
        };
        if let Some(earlier) = earlier {
            self.close(earlier).await;
        }
        match self.start(plan.clone(), id, machine.clone()).await {
            Err(_) if self.has_damaged_log(id).await => self.treat(plan, id, machine, None),
            started => started?,
        }
        Ok(())
    }

    pub(crate) async fn start(
        &self,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
    ) -> io::Result<()> {
        let replica = Replica::start(self.peers.clone(), plan, id, machine).await?;
        let mut replicas = self.replicas.write();
        if let Some(patient) = replicas.patients.remove(&replica.group) {
            replica.replan(&patient.plan.lock());
        }
        // It may have failed before it could be found.
        if replica.failure.get().is_some() {
            self.peers.replica_failed.notify_one();
        }
        replicas.by_group.insert(replica.group, replica.clone());
        replicas.by_id.insert(id, replica);
        Ok(())
    }

    /// Stops a replica, if it is running, and removes it from the store. If it is not, `stand_in` is its state machine.
    pub async fn remove(
        &self,
        id: ReplicaId,
        stand_in: Arc<dyn StateMachine>,
    ) -> Result<(), StoreError> {
        self.close(id).await.unwrap_or(stand_in).discard().await?;
        self.peers.store.remove(id);
        Ok(())
    }

    /// Stops a replica or its mending, and returns its state machine.
    async fn close(&self, id: ReplicaId) -> Option<Arc<dyn StateMachine>> {
        let mut given_up: Option<Arc<Patient>> = None;
        loop {
            let (running, patient) = {
                let mut replicas = self.replicas.write();
                let is_given_up =
                    |it: &_| given_up.as_ref().is_some_and(|own| Arc::ptr_eq(own, it));
                replicas.patients.retain(|_, it| !is_given_up(it));
                (replicas.unlist(id), replicas.patient(id).cloned())
            };
            match (running, patient) {
                (Some(replica), _) => {
                    replica.stop().await;
                    return Some(replica.machine.clone());
                }
                (None, Some(patient)) => given_up.insert(patient).give_up().await,
                (None, None) => return given_up.map(|it| it.machine.clone()),
            }
        }
    }

    pub(crate) fn failed_replicas(&self) -> Vec<Arc<Replica>> {
        let replicas = self.replicas.read();
        let failed = replicas
            .by_id
            .values()
            .filter(|it| it.failure.get().is_some());
        failed.cloned().collect()
    }

    /// Lists a patient in place of `failed`. Returns false if that has been closed meanwhile.
    pub(crate) fn list_patient(
        &self,
        patient: &Arc<Patient>,
        failed: Option<&Arc<Replica>>,
    ) -> bool {
        let mut replicas = self.replicas.write();
        if let Some(failed) = failed {
            if !replicas
                .by_id
                .get(&failed.id)
                .is_some_and(|it| Arc::ptr_eq(it, failed))
            {
                return false;
            }
            replicas.unlist(failed.id);
            patient.plan.lock().advance_to(&failed.plan.borrow());
        }
        let group = patient.plan.lock().id;
        replicas.patients.insert(group, patient.clone());
        true
    }

    /// The replicas on other nodes that are in the same Raft group as one of this node's.
    pub fn siblings(&self, id: ReplicaId) -> Vec<Source> {
        let replicas = self.replicas.read();
        let running = replicas.by_id.get(&id).map(|it| it.plan.borrow().clone());
        let plan = running.or_else(|| Some(replicas.patient(id)?.plan.lock().clone()));
        let others = plan
            .iter()
            .flat_map(GroupPlan::holders)
            .filter(|it| it.replica != id);
        others
            .map(|member| Source {
                peers: self.peers.clone(),
                member,
            })
            .collect()
    }

    /// Where a Raft group's membership stands, if this node leads it. Take this before reading its current plan.
    pub fn course(&self, group: GroupId) -> Option<Course> {
        self.local(group)?.course()
    }

    /// Has a replica purge its Raft log up to `index`, once it has applied that and its live followers have it.
    pub fn shorten(&self, id: ReplicaId, index: u64) {
        if let Some(replica) = self.replica(id) {
            replica
                .unwanted
                .send_modify(|last| *last = Some(index).max(*last));
        }
    }

    /// The state machine of one of this node's replicas.
    pub fn machine_of<M: StateMachine>(&self, id: ReplicaId) -> Option<Arc<M>> {
        let replicas = self.replicas.read();
        let running = replicas.by_id.get(&id).map(|replica| &replica.machine);
        downcast(
            running
                .or_else(|| Some(&replicas.patient(id)?.machine))?
                .clone(),
        )
    }

    /// Hands over the Raft groups that this node leads, where another can take them, and seeks to lead no more.
    pub async fn retire(&self) {
        let groups: Vec<_> = self.replicas.read().by_group.keys().copied().collect();
        let led = groups.into_iter().filter(|&group| {
            self.leader(group).is_some_and(|leader| {
                leader.member.node == self.peers.node && leader.in_sync.len() > 1
            })
        });
        let led: Vec<_> = led.collect();
        self.peers.retiring.cancel();
        self.peers.leaders.hurry_beats();
        let is_another = |leader: &Leader| leader.member.node != self.peers.node;
        let mut deadline = Instant::now() + HAND_OVER_TIMEOUT;
        for group in led {
            if self
                .await_leader(group, deadline, is_another)
                .await
                .is_some()
            {
                deadline = Instant::now() + HAND_OVER_TIMEOUT;
            }
        }
    }

    /// Stops every replica and connection.
    pub async fn stop(&self) {
        self.stopped.cancel();
        // First, because one that has just been mended becomes a running replica.
        let patients = Vec::from_iter(self.replicas.read().patients.values().cloned());
        join_all(patients.iter().map(|patient| patient.give_up())).await;
        let replicas = std::mem::take(&mut *self.replicas.write());
        join_all(replicas.by_id.values().map(|replica| replica.stop())).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// This node's id.
    pub fn node(&self) -> NodeId {
        self.peers.node
    }

    /// Whether a node is connected and its journal is not stuck.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.peers.is_up(node)
    }

    /// Whether a node's disk has no room for records.
    pub fn is_full(&self, node: NodeId) -> bool {
        self.peers.is_full(node)
    }

    /// Whether a node has damaged files that it has yet to mend.
    pub fn is_damaged(&self, node: NodeId) -> bool {
        self.peers.is_damaged(node)
    }

    /// Whether another cluster has called this node as one of its own, while it had no peers.
    pub fn is_missed_elsewhere(&self) -> bool {
        self.peers.is_missed_elsewhere.load(Relaxed)
    }

    /// Why a peer turns this node away, if it does.
    pub fn objection(&self, node: NodeId) -> Option<String> {
        self.peers.link(node)?.objection.lock().clone()
    }

    /// Why this node's replica of a Raft group has stopped, if it has.
    pub fn failure(&self, group: GroupId) -> Option<String> {
        let replicas = self.replicas.read();
        let patient = replicas.patients.get(&group).map(|it| it.complaint());
        patient.or_else(|| replicas.by_group.get(&group)?.failure.get().cloned())
    }

    /// What this node's replica of a Raft group has lost to damage and cannot fetch again, if anything.
    pub fn loss(&self, group: GroupId) -> Option<String> {
        self.replicas.read().machine(group)?.loss()
    }

    /// The live replica that takes a Raft group's writes, as far as this node has heard.
    pub fn leader(&self, group: GroupId) -> Option<Leader> {
        self.peers
            .leaders
            .claim(group)
            .filter(|claim| !claim.in_sync.is_empty())
    }

    /// Waits until a Raft group has a leader that passes `test`, or until `deadline`.
    pub async fn await_leader(
        &self,
        group: GroupId,
        deadline: Instant,
        test: impl Fn(&Leader) -> bool,
    ) -> Option<Leader> {
        let mut changes: watch::Receiver<()> = self.peers.leaders.changed.subscribe();
        loop {
            if let Some(leader) = self.leader(group).filter(&test) {
                return Some(leader);
            }
            tokio::time::timeout_at(deadline.into(), changes.changed())
                .await
                .ok()?
                .ok()?;
        }
    }

    /// The state machine of this node's replica of a Raft group.
    pub fn machine<M: StateMachine>(&self, group: GroupId) -> Option<Arc<M>> {
        downcast(self.replicas.read().machine(group)?)
    }

    /// Sends a command to a Raft group's leader, and resolves once a majority has synced it and the leader applied it.
    ///
    /// Commands that are stored are stored in the order of these calls, as long as the leader stays the same.
    pub fn propose(
        &self,
        group: GroupId,
        command: Command,
    ) -> impl Future<Output = Result<Answer, GroupError>> + use<> {
        let sent = self.leader(group).ok_or(GroupError::Unavailable).and_then(
            |Leader { member, .. }| {
                if let Some(replica) = self.replica(member.replica) {
                    return Ok(Either::Left(replica.propose(command)));
                }
                let proposal = wire::Proposal {
                    command: command.head,
                    payload: command.payload,
                };
                let reply =
                    self.peers
                        .send(member, LaneKind::Calls, request::Body::Proposal(proposal))?;
                Ok(Either::Right(peers::answer(
                    reply,
                    self.peers.settings.write_timeout,
                )))
            },
        );
        async { sent?.await }
    }

    /// Asks the leader's state machine. If `confirmed`, its answer reflects every command acknowledged before this call.
    pub async fn query_leader(
        &self,
        group: GroupId,
        question: Bytes,
        confirmed: bool,
    ) -> Result<Bytes, GroupError> {
        let leader = self.leader(group).ok_or(GroupError::Unavailable)?;
        Ok(self
            .ask(leader.member, Some(question), confirmed)
            .await?
            .body)
    }

    /// Whether a Raft group has a leader that a majority confirms now.
    pub async fn is_led(&self, group: GroupId) -> bool {
        match self.leader(group) {
            Some(leader) => self.ask(leader.member, None, true).await.is_ok(),
            None => false,
        }
    }

    /// Resolves once this node's replica has applied every command acknowledged before this call.
    pub async fn catch_up(&self, group: GroupId) -> Result<(), GroupError> {
        let (leader, replica) = self
            .leader(group)
            .zip(self.local(group))
            .ok_or(GroupError::Unavailable)?;
        replica
            .await_index(self.ask(leader.member, None, true).await?.index)
            .await
            .map(drop)
    }

    /// Gives each live replica of a Raft group a few seconds to apply `index`.
    pub async fn spread(&self, plan: &GroupPlan, index: u64) {
        let local = async { self.local(plan.id)?.await_index(index).await.ok() };
        let requests = plan.holders().map(|member| {
            self.peers
                .send(member, LaneKind::Calls, request::Body::AwaitIndex(index))
        });
        let others = join_all(
            requests
                .flatten()
                .map(|reply| peers::answer(reply, READ_TIMEOUT)),
        );
        drop(tokio::join!(local, others));
    }

    async fn ask(
        &self,
        member: Member,
        question: Option<Bytes>,
        confirmed: bool,
    ) -> Result<Answer, GroupError> {
        match self.replica(member.replica) {
            Some(replica) => replica.query(question, confirmed).await,
            None => self.peers.query(member, question, confirmed).await,
        }
    }

    pub(crate) fn replica(&self, id: ReplicaId) -> Option<Arc<Replica>> {
        self.replicas.read().by_id.get(&id).cloned()
    }

    fn local(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.replicas.read().by_group.get(&group).cloned()
    }
}

fn downcast<M: StateMachine>(machine: Arc<dyn Any + Send + Sync>) -> Option<Arc<M>> {
    machine.downcast().ok()
}
