//! The replicas on this node: opening, finding and closing them, whether they run or are being repaired.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use millrace_metrics::METRICS;
use millrace_store::{ReplicaId, StoreError};
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::peers::Peers;
use crate::repair::{ReplicaRepair, last_applied};
use crate::replica::Replica;
use crate::wire::ReplicaProblem;
use crate::{GroupId, GroupPlan, MembershipView, Source, StateMachine, driver};

/// The most replicas that one report names.
const MAX_REPLICA_PROBLEMS: usize = 200;

#[derive(Default)]
struct Table {
    by_id: HashMap<ReplicaId, Arc<Replica>>,
    by_group: HashMap<GroupId, Arc<Replica>>,
    /// Replicas under repair, which are in neither map above.
    repairs: HashMap<GroupId, Arc<ReplicaRepair>>,
}

impl Table {
    fn repair(&self, id: ReplicaId) -> Option<&Arc<ReplicaRepair>> {
        self.repairs.values().find(|repair| repair.id == id)
    }

    fn machine(&self, group: GroupId) -> Option<Arc<dyn StateMachine>> {
        let running = self.by_group.get(&group).map(|replica| &replica.machine);
        let repairing = || Some(&self.repairs.get(&group)?.machine);
        running.or_else(repairing).cloned()
    }

    fn unlist(&mut self, id: ReplicaId) -> Option<Arc<Replica>> {
        let replica = self.by_id.remove(&id)?;
        self.by_group.remove(&replica.group);
        Some(replica)
    }
}

/// The replicas on this node.
pub struct Replicas {
    peers: Arc<Peers>,
    table: RwLock<Table>,
    pub(crate) stopped: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

impl Replicas {
    pub(crate) fn new(peers: Arc<Peers>) -> Arc<Self> {
        Arc::new(Self {
            peers,
            table: RwLock::default(),
            stopped: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Tells one of this node's replicas of its Raft group's plan.
    pub fn replan(&self, id: ReplicaId, plan: &GroupPlan) {
        let replicas = self.table.read();
        replicas.by_id.get(&id).inspect(|it| it.replan(plan));
        let repair = replicas.repairs.get(&plan.id).filter(|it| it.id == id);
        repair.inspect(|it| _ = it.plan.lock().advance_to(plan));
    }

    /// Starts this node's replica of a Raft group, from whatever the store holds of it. An earlier replica is stopped.
    ///
    /// A replica whose log is damaged starts later, once it has been repaired.
    pub async fn open(
        self: &Arc<Self>,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
    ) -> io::Result<()> {
        let earlier = {
            let replicas = self.table.read();
            let running = replicas.by_group.get(&plan.id).map(|it| it.id);
            running.or(replicas.repairs.get(&plan.id).map(|it| it.id))
        };
        if let Some(earlier) = earlier {
            self.close(earlier).await;
        }
        match self.start(plan.clone(), id, machine.clone()).await {
            Err(_) if self.has_failed_to_read(id) => self.start_repair(plan, id, machine, None),
            started => started?,
        }
        Ok(())
    }

    async fn start(
        &self,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
    ) -> io::Result<()> {
        let replica = Replica::start(self.peers.clone(), plan, id, machine).await?;
        replica.work.spawn(driver::drive(replica.clone()));
        let mut replicas = self.table.write();
        if let Some(repair) = replicas.repairs.remove(&replica.group) {
            replica.replan(&repair.plan.lock());
        }
        // The replica may have failed before it was listed.
        if replica.failure.get().is_some() {
            self.peers.replica_failed.notify_one();
        }
        replicas.by_group.insert(replica.group, replica.clone());
        replicas.by_id.insert(id, replica);
        Ok(())
    }

    /// Tells the peers that this node has opened the replicas that it started with, so that their leaders call them.
    pub fn note_all_opened(&self) {
        if self.peers.is_opening.swap(false, Relaxed) {
            self.peers.leaders.hurry_heartbeats();
        }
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

    /// Stops a replica or its repair, and returns its state machine.
    async fn close(&self, id: ReplicaId) -> Option<Arc<dyn StateMachine>> {
        let mut given_up: Option<Arc<ReplicaRepair>> = None;
        loop {
            let (running, repair) = {
                let mut replicas = self.table.write();
                let is_given_up =
                    |it: &_| given_up.as_ref().is_some_and(|own| Arc::ptr_eq(own, it));
                replicas.repairs.retain(|_, it| !is_given_up(it));
                (replicas.unlist(id), replicas.repair(id).cloned())
            };
            match (running, repair) {
                (Some(replica), _) => {
                    replica.stop().await;
                    return Some(replica.machine.clone());
                }
                (None, Some(repair)) => given_up.insert(repair).give_up().await,
                (None, None) => return given_up.map(|it| it.machine.clone()),
            }
        }
    }

    pub(crate) fn repair(&self, id: ReplicaId) -> Option<Arc<ReplicaRepair>> {
        self.table.read().repair(id).cloned()
    }

    /// Lists a repair in place of `failed`. Returns false if `failed` has been closed meanwhile.
    fn list_repair(&self, repair: &Arc<ReplicaRepair>, failed: Option<&Arc<Replica>>) -> bool {
        let mut replicas = self.table.write();
        if let Some(failed) = failed {
            let listed = replicas.by_id.get(&failed.id);
            if !listed.is_some_and(|it| Arc::ptr_eq(it, failed)) {
                return false;
            }
            replicas.unlist(failed.id);
            repair.plan.lock().advance_to(&failed.plan.lock());
        }
        let group = repair.plan.lock().id;
        replicas.repairs.insert(group, repair.clone());
        true
    }

    /// The replicas on other nodes that are in the same Raft group as one of this node's.
    pub fn siblings(&self, id: ReplicaId) -> Vec<Source> {
        let replicas = self.table.read();
        let running = replicas.by_id.get(&id).map(|it| it.plan.lock().clone());
        let plan = running.or_else(|| Some(replicas.repair(id)?.plan.lock().clone()));
        let holders = plan.iter().flat_map(GroupPlan::holders);
        let source = |member| Source {
            peers: self.peers.clone(),
            member,
        };
        holders.filter(|it| it.replica != id).map(source).collect()
    }

    /// The state machine of one of this node's replicas.
    pub fn machine_of<M: StateMachine>(&self, id: ReplicaId) -> Option<Arc<M>> {
        let replicas = self.table.read();
        let running = replicas.by_id.get(&id).map(|replica| &replica.machine);
        let machine = running.or_else(|| Some(&replicas.repair(id)?.machine))?;
        downcast(machine.clone())
    }

    /// Why this node's replica of a Raft group has stopped, if it has.
    pub fn failure(&self, group: GroupId) -> Option<String> {
        let replicas = self.table.read();
        let repair = replicas.repairs.get(&group).map(|it| it.complaint());
        repair.or_else(|| replicas.by_group.get(&group)?.failure.get().cloned())
    }

    /// The state machine of this node's replica of a Raft group.
    pub fn machine<M: StateMachine>(&self, group: GroupId) -> Option<Arc<M>> {
        downcast(self.any_machine(group)?)
    }

    /// The state machine of this node's replica of a Raft group, whatever its type.
    pub fn any_machine(&self, group: GroupId) -> Option<Arc<dyn StateMachine>> {
        self.table.read().machine(group)
    }

    pub(crate) fn replica(&self, id: ReplicaId) -> Option<Arc<Replica>> {
        self.table.read().by_id.get(&id).cloned()
    }

    pub(crate) fn local(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.table.read().by_group.get(&group).cloned()
    }

    pub(crate) fn groups(&self) -> Vec<GroupId> {
        self.table.read().by_group.keys().copied().collect()
    }

    pub(crate) async fn close_all(&self) {
        // Repairs first, because a replica that has just been repaired becomes a running replica.
        let repairs = Vec::from_iter(self.table.read().repairs.values().cloned());
        join_all(repairs.iter().map(|repair| repair.give_up())).await;
        let replicas = std::mem::take(&mut *self.table.write());
        join_all(replicas.by_id.values().map(|replica| replica.stop())).await;
    }

    /// Where a Raft group's membership stands, if this node leads it. Take this before reading its current plan.
    pub fn membership_view(&self, group: GroupId) -> Option<MembershipView> {
        self.local(group)?.membership_view()
    }

    /// Has a replica purge its Raft log up to `index`, once it has applied that and its live followers have it.
    pub fn shorten(&self, id: ReplicaId, index: u64) {
        if let Some(replica) = self.replica(id) {
            let mut unwanted = replica.unwanted.lock();
            *unwanted = Some(index).max(*unwanted);
            self.peers.leaders.bells.ring(replica.engine.bell());
        }
    }

    /// The index of the first entry that a replica has yet to apply.
    pub async fn first_unapplied(&self, id: ReplicaId) -> Result<u64, StoreError> {
        let last = last_applied(&self.peers.store, id).await?;
        Ok(last.map_or(0, |last| last + 1))
    }

    /// Repairs each replica that stops by itself because a read of its log has failed. Runs for ever.
    pub(crate) async fn repair_failed(self: Arc<Self>) {
        loop {
            self.peers.replica_failed.notified().await;
            let mut failed = Vec::from_iter(self.table.read().by_id.values().cloned());
            failed.retain(|replica| replica.failure.get().is_some());
            for replica in failed {
                if self.has_failed_to_read(replica.id) {
                    let plan = replica.plan.lock().clone();
                    self.start_repair(plan, replica.id, replica.machine.clone(), Some(replica));
                }
            }
        }
    }

    /// Whether a replica's log has failed a read since this was last asked.
    fn has_failed_to_read(&self, id: ReplicaId) -> bool {
        self.peers.unreadable.lock().remove(&id)
    }

    /// Repairs a replica in the background, and then starts it. `failed` is the stopped replica, if it ever started.
    fn start_repair(
        self: &Arc<Self>,
        plan: GroupPlan,
        id: ReplicaId,
        machine: Arc<dyn StateMachine>,
        failed: Option<Arc<Replica>>,
    ) {
        let repair = Arc::new(ReplicaRepair {
            id,
            plan: plan.into(),
            machine,
            filler: Default::default(),
            peers: self.peers.clone(),
            given_up: self.stopped.child_token(),
            work: TaskTracker::new(),
        });
        let replicas = self.clone();
        let working = repair.work.token();
        if !self.list_repair(&repair, failed.as_ref()) {
            return;
        }
        tracing::warn!(
            "replica {id} has damaged entries, and takes no part until they are repaired"
        );
        self.tasks.spawn(async move {
            let _working = working;
            if let Some(failed) = failed {
                failed.stop().await;
            }
            let given_up = &repair.given_up;
            while given_up.run_until_cancelled(repair.run()).await.is_some() {
                let plan = repair.plan.lock().clone();
                match replicas.start(plan, id, repair.machine.clone()).await {
                    Ok(()) => {
                        METRICS.repaired_logs.inc();
                        return tracing::info!("replica {id} has been repaired");
                    }
                    Err(_) if replicas.has_failed_to_read(id) => {}
                    Err(error) => {
                        return tracing::error!(
                            "replica {id} cannot be opened, and stays out of sync: {error}"
                        );
                    }
                }
            }
        });
    }

    /// Puts the replicas that have stopped or lost something into this node's health report.
    pub(crate) fn report_problems(&self) {
        // Only a damaged store has losses.
        let is_damaged = self.peers.is_damaged(self.peers.node);
        let mut suspects = {
            let table = self.table.read();
            let has_suspects = is_damaged || self.peers.has_had_failure.load(Relaxed);
            let running = has_suspects
                .then(|| table.by_group.values())
                .into_iter()
                .flatten();
            let running = running.filter(|it| is_damaged || it.failure.get().is_some());
            let repairs = table.repairs.keys().copied();
            Vec::from_iter(running.map(|it| it.group).chain(repairs))
        };
        suspects.sort_unstable();
        let problems = suspects.into_iter().filter_map(|group| {
            let (text, is_loss) = match self.failure(group) {
                Some(failure) => (failure, false),
                None => (self.any_machine(group)?.loss()?, true),
            };
            Some((group.0, ReplicaProblem { text, is_loss }))
        });
        let problems = problems.take(MAX_REPLICA_PROBLEMS).collect();
        self.peers.health.change(|it| it.replicas = problems);
    }
}

fn downcast<M: StateMachine>(machine: Arc<dyn Any + Send + Sync>) -> Option<Arc<M>> {
    machine.downcast().ok()
}
