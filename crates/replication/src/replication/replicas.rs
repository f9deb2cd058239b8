//! The replicas on this node: opening, finding and closing them, whether they run or are being mended.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use futures_util::future::join_all;
use millrace_store::{ReplicaId, StoreError};

use crate::mending::Patient;
use crate::replica::Replica;
use crate::{GroupId, GroupPlan, Replication, Source, StateMachine};

#[derive(Default)]
pub struct Replicas {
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

impl Replication {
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
            Err(_) if self.has_failed_to_read(id) => self.treat(plan, id, machine, None),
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

    pub(crate) fn patient(&self, id: ReplicaId) -> Option<Arc<Patient>> {
        self.replicas.read().patient(id).cloned()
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

    /// Why this node's replica of a Raft group has stopped, if it has.
    pub fn failure(&self, group: GroupId) -> Option<String> {
        let replicas = self.replicas.read();
        let patient = replicas.patients.get(&group).map(|it| it.complaint());
        patient.or_else(|| replicas.by_group.get(&group)?.failure.get().cloned())
    }

    /// What this node's replica of a Raft group has lost to damage and cannot fetch again, if anything.
    pub(crate) fn loss(&self, group: GroupId) -> Option<String> {
        self.replicas.read().machine(group)?.loss()
    }

    /// The state machine of this node's replica of a Raft group.
    pub fn machine<M: StateMachine>(&self, group: GroupId) -> Option<Arc<M>> {
        downcast(self.any_machine(group)?)
    }

    /// That state machine, whatever its type.
    pub fn any_machine(&self, group: GroupId) -> Option<Arc<dyn StateMachine>> {
        self.replicas.read().machine(group)
    }

    pub(crate) fn replica(&self, id: ReplicaId) -> Option<Arc<Replica>> {
        self.replicas.read().by_id.get(&id).cloned()
    }

    pub(crate) fn local(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.replicas.read().by_group.get(&group).cloned()
    }

    pub(super) fn groups(&self) -> Vec<GroupId> {
        self.replicas.read().by_group.keys().copied().collect()
    }

    /// The Raft groups whose replica here may have a failure or a loss. Only a damaged store has losses.
    pub(crate) fn suspect_groups(&self) -> Vec<GroupId> {
        let is_damaged = self.is_damaged(self.node());
        let replicas = self.replicas.read();
        let running = replicas.by_group.iter();
        let running = running.filter(|(_, it)| is_damaged || it.failure.get().is_some());
        let groups = running.map(|(group, _)| group);
        groups.chain(replicas.patients.keys()).copied().collect()
    }

    pub(super) async fn close_all(&self) {
        // First, because one that has just been mended becomes a running replica.
        let patients = Vec::from_iter(self.replicas.read().patients.values().cloned());
        join_all(patients.iter().map(|patient| patient.give_up())).await;
        let replicas = std::mem::take(&mut *self.replicas.write());
        join_all(replicas.by_id.values().map(|replica| replica.stop())).await;
    }
}

fn downcast<M: StateMachine>(machine: Arc<dyn Any + Send + Sync>) -> Option<Arc<M>> {
    machine.downcast().ok()
}
