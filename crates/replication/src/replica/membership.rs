//! Membership reconciliation: brings a Raft group to its plan. Newcomers learn, catch up and vote before others go.
//!
//! A node's copy of the plan may be stale, and following it would undo a later change. So a leader first notes its term
//! and membership, then reads the current plan. Each step is fenced: it holds only if both are still as noted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_record::NodeId;
use millrace_store::ReplicaId;
use openraft::vote::leader_id_std::CommittedLeaderId;
use openraft::{ChangeMembers, LogIdOptionExt, Precondition, ServerState};
use tokio::time::timeout;

use super::{Purpose, READ_TIMEOUT, Replica};
use crate::GroupPlan;
use crate::raft::{Membership, Metrics};

/// A newcomer votes only once it is in sync and has all but this many entries, or commits could stall on it.
const MAX_ENTRIES_BEHIND: u64 = 256;

/// A Raft group's membership as its leader saw it at one moment.
pub struct MembershipView {
    replica: Arc<Replica>,
    metrics: Metrics,
    /// The replicas that keep up, the leader among them.
    level: BTreeSet<ReplicaId>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Wait,
    Add(BTreeMap<ReplicaId, NodeId>),
    Vote(BTreeSet<ReplicaId>),
    Remove(BTreeSet<ReplicaId>),
    Done,
}

impl Replica {
    /// Takes a plan, unless the replica has a later one.
    pub fn replan(&self, plan: &GroupPlan) {
        if self.plan.lock().advance_to(plan) {
            self.engine.bell().ring_now();
        }
    }

    pub fn membership_view(self: Arc<Self>) -> Option<MembershipView> {
        let metrics = self.engine.metrics();
        let claim = self.peers.leaders.claim(self.group)?;
        let is_settled = metrics.state == ServerState::Leader
            && (claim.member.replica, claim.term) == (self.id, metrics.current_term)
            && !claim.in_sync.is_empty()
            && metrics.membership_config.log_id() == metrics.committed_membership_config.log_id();
        let end = metrics.cluster_committed.next_index();
        let matched = metrics.replication.as_ref()?;
        let level = metrics.membership_config.nodes().filter(|(id, node)| {
            let has = matched.get(id).copied().flatten().next_index();
            claim.in_sync.contains(node)
                && (**id == self.id || has > 0 && has + MAX_ENTRIES_BEHIND >= end)
        });
        let level = level.map(|(&id, _)| id).collect();
        is_settled.then_some(MembershipView {
            replica: self,
            metrics,
            level,
        })
    }
}

impl MembershipView {
    /// Takes one step toward a plan that was current after this view was taken. Returns whether the group matches it.
    pub async fn reconcile(self, plan: &GroupPlan) -> bool {
        let replica = &self.replica;
        let stored = &self.metrics.membership_config;
        replica.replan(plan);
        let change = match next_step(plan, stored.membership(), replica.id, &self.level) {
            Step::Wait => return false,
            // Learners that had piled up for a node would all be filled at once when it returned.
            Step::Add(nodes) if !nodes.values().any(|&it| replica.peers.is_up(it)) => return false,
            Step::Add(nodes) => ChangeMembers::AddNodes(nodes),
            Step::Vote(voters) => ChangeMembers::ReplaceAllVoters(voters),
            Step::Remove(replicas) => ChangeMembers::RemoveNodes(replicas),
            Step::Done => return self.confirm_plan(plan).await,
        };
        let as_noted = [
            Precondition::CommittedLeaderId {
                committed_leader_id: CommittedLeaderId::new(self.metrics.current_term),
            },
            Precondition::LastMembershipLogId {
                last_membership_log_id: *stored.log_id(),
            },
        ];
        let changing = replica.engine.call(Purpose::Membership, |raft| async move {
            raft.change_membership_if(change, true, as_noted).await
        });
        drop(timeout(READ_TIMEOUT, changing).await);
        false
    }

    /// Whether this replica is the leader that the plan prefers, and no later leader can be following an earlier plan.
    async fn confirm_plan(&self, plan: &GroupPlan) -> bool {
        let replica = &self.replica;
        let peers = &self.replica.peers;
        let preferred = plan.members[..plan.voters]
            .iter()
            .find(|member| self.level.contains(&member.replica) && !peers.is_full(member.node));
        if preferred.is_some_and(|member| member.replica != replica.id)
            || replica.query(None, true).await.is_err()
        {
            return false;
        }
        let now = replica.engine.metrics();
        let noted = &self.metrics;
        now.current_term == noted.current_term
            && now.membership_config.log_id() == noted.membership_config.log_id()
    }
}

fn next_step(
    plan: &GroupPlan,
    present: &Membership,
    leader: ReplicaId,
    level: &BTreeSet<ReplicaId>,
) -> Step {
    let voters = match &present.get_joint_config()[..] {
        [voters] => voters,
        [.., next] => return Step::Vote(next.clone()),
        [] => return Step::Wait,
    };
    let members = plan.members.iter().map(|it| (it.replica, it.node));
    let is_missing = |(id, _): &(ReplicaId, NodeId)| present.get_node(id).is_none();
    let missing = BTreeMap::from_iter(members.clone().filter(is_missing));
    if !missing.is_empty() {
        return Step::Add(missing);
    }
    let mut wanted = BTreeSet::from_iter(members.clone().take(plan.voters).map(|(id, _)| id));
    if wanted != *voters {
        let is_ready = wanted.difference(voters).all(|id| level.contains(id))
            && wanted.intersection(level).count() * 2 > wanted.len();
        // A leader that is to go stays until it has handed over, to a voter that the plan wants.
        wanted.insert(leader);
        return if is_ready && wanted != *voters {
            Step::Vote(wanted)
        } else {
            Step::Wait
        };
    }
    let mut extra: BTreeSet<_> = present.nodes().map(|(&id, _)| id).collect();
    members.for_each(|(id, _)| _ = extra.remove(&id));
    if extra.is_empty() {
        Step::Done
    } else {
        Step::Remove(extra)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{GroupId, Member};

    fn ids(ids: &[u64]) -> BTreeSet<ReplicaId> {
        ids.iter().copied().map(ReplicaId).collect()
    }

    /// Replica 1 leads.
    fn step(wanted: &[u64], voters: &[&[u64]], all: &[u64], level: &[u64]) -> Step {
        let members = wanted.iter().map(|&id| Member {
            replica: ReplicaId(id),
            node: NodeId(0),
        });
        let plan = GroupPlan {
            id: GroupId(1),
            members: members.collect(),
            voters: wanted.len(),
            ..GroupPlan::default()
        };
        let nodes: BTreeMap<_, _> = all.iter().map(|&id| (ReplicaId(id), NodeId(0))).collect();
        let present = Membership::new(voters.iter().map(|set| ids(set)).collect(), nodes).unwrap();
        next_step(&plan, &present, ReplicaId(1), &ids(level))
    }

    #[test]
    fn a_newcomer_learns_and_catches_up_before_it_replaces_a_voter() {
        let (old, new, all) = (&[1, 2, 3], &[1, 2, 4], &[1, 2, 3, 4]);
        let newcomer = [(ReplicaId(4), NodeId(0))].into();
        assert_eq!(step(new, &[old], old, old), Step::Add(newcomer));
        assert_eq!(step(new, &[old], all, old), Step::Wait);
        assert_eq!(step(new, &[old], all, all), Step::Vote(ids(new)));
        assert_eq!(step(new, &[old, new], all, all), Step::Vote(ids(new)));
        assert_eq!(step(new, &[new], all, all), Step::Remove(ids(&[3])));
        assert_eq!(step(new, &[new], new, new), Step::Done);
    }

    #[test]
    fn a_leader_never_removes_itself() {
        let both = &[1, 2];
        assert_eq!(step(&[2], &[&[1]], both, both), Step::Vote(ids(both)));
        assert_eq!(step(&[2], &[both], both, both), Step::Wait);
    }

    #[test]
    fn voters_are_not_cut_down_to_a_set_that_could_not_commit() {
        let all = &[1, 2, 3];
        assert_eq!(step(&[1, 2], &[all], all, &[1, 3]), Step::Wait);
    }
}
