//! What is wrong with the Raft groups: the metadata, the coordinator's shards and the partitions.

use std::collections::{BTreeMap, BTreeSet};

use millrace_record::NodeId;
use millrace_replication::{GroupPlan, Leader, Replication, Severity};

use super::nodes::Reports;
use super::problems::{PartitionProblems, Problem, name_nodes};
use crate::Topic;
use crate::router::why_stranded;
use crate::state::State;

/// What a look at every Raft group has found.
#[derive(Default)]
pub struct Survey {
    pub problems: Vec<Problem>,
    /// How many partitions each node leads.
    pub leaders: BTreeMap<NodeId, u32>,
}

pub struct Groups<'a> {
    pub replication: &'a Replication,
    pub reports: &'a Reports,
}

impl Groups<'_> {
    /// A replica on a node that is down is left to that node's own line, unless its Raft group cannot do without it.
    pub fn survey(&self, state: &State) -> Survey {
        let mut survey = Survey::default();
        let mut partitions = PartitionProblems::default();
        for topic in state.topics.values() {
            for (partition, plan) in topic.partitions.iter().enumerate() {
                let mut problems = self.problems(plan, true);
                if let Some(leader) = self.replication.leader(plan.id) {
                    *survey.leaders.entry(leader.member.node).or_default() += 1;
                    problems.extend(too_few_in_sync(topic, plan, &leader));
                }
                problems.extend(too_few_nodes(topic, state));
                for problem in problems {
                    partitions.add(problem, &topic.name, partition);
                }
            }
        }
        let of_metadata = self.problems(&state.metadata, false).into_iter();
        let of_metadata = of_metadata.map(|it| it.about("the metadata"));
        let of_shards = state.shards.iter().flat_map(|it| self.problems(it, false));
        let of_shards = BTreeSet::from_iter(of_shards).into_iter();
        let of_shards = of_shards.map(|it| it.about("the coordinator of consumer groups"));
        let all = of_metadata.chain(of_shards).chain(partitions.into_lines());
        survey.problems = all.collect();
        survey
    }

    fn problems(&self, plan: &GroupPlan, takes_records: bool) -> Vec<Problem> {
        let reported = self.reports.iter().filter_map(|(node, report)| {
            let problem = report.replicas.get(&plan.id.0)?;
            Some(match problem.is_loss {
                true => Problem::new(Severity::Loss, format!("on node {node}, {}", problem.text)),
                false => Problem::new(
                    Severity::Degraded,
                    format!("the replica on node {node} has stopped: {}", problem.text),
                ),
            })
        });
        let mut problems = Vec::from_iter(reported);
        match self.replication.leader(plan.id) {
            Some(leader) => {
                problems.extend(self.out_of_sync(plan, &leader));
                problems.extend(self.full(plan, &leader).filter(|_| takes_records));
            }
            None => problems.push(unled(plan, |node| self.replication.is_up(node))),
        }
        problems
    }

    fn out_of_sync(&self, plan: &GroupPlan, leader: &Leader) -> Option<Problem> {
        let nodes = plan.members.iter().map(|member| member.node);
        let is_behind =
            |node: &NodeId| !leader.in_sync.contains(node) && self.replication.is_up(*node);
        let behind = Some(name_nodes(nodes.filter(is_behind))).filter(|it| !it.is_empty())?;
        let (severity, effect) = match leader.is_prompt {
            true => (Severity::Degraded, ""),
            false => (Severity::Outage, ", so writes wait"),
        };
        let text =
            format!("out of sync on {behind}{effect}; a node that is up catches up by itself");
        Some(Problem::new(severity, text))
    }

    fn full(&self, plan: &GroupPlan, leader: &Leader) -> Option<Problem> {
        let nodes = plan.members.iter().map(|member| member.node);
        let is_full = |node: &NodeId| !leader.has_space && self.replication.is_full(*node);
        let full = Some(name_nodes(nodes.filter(is_full))).filter(|it| !it.is_empty())?;
        let text = format!("writes are refused, because the disk is full on {full}");
        Some(Problem::new(Severity::Outage, text))
    }
}

fn unled(plan: &GroupPlan, is_up: impl Fn(NodeId) -> bool) -> Problem {
    let voters = plan.members[..plan.voters].iter().map(|it| it.node);
    let down = Vec::from_iter(voters.filter(|&node| !is_up(node)));
    // During a move, the votes may still lie with replicas that are lost or leaving.
    let may_lack_votes =
        plan.lost().len() * 2 >= plan.voters || plan.holders().any(|it| !is_up(it.node));
    let reason = if down.len() * 2 >= plan.voters {
        format!("no majority is up; start {}", name_nodes(down))
    } else if let Some(why) = why_stranded(plan) {
        why
    } else if plan.moving.is_some() && may_lack_votes {
        "an election is under way or too many copies are lost; if this lasts, see `millrace cluster recover`".into()
    } else {
        "an election is under way; wait for it".into()
    };
    Problem::new(Severity::Outage, format!("no leader, because {reason}"))
}

fn too_few_in_sync(topic: &Topic, plan: &GroupPlan, leader: &Leader) -> Option<Problem> {
    let in_sync = leader.in_sync.len();
    let copies = topic.min_copies(plan).filter(|&it| it as usize > in_sync)?;
    let text = format!(
        "writes are refused, because min.insync.replicas asks for {copies} replicas in sync; bring them back, or lower that setting"
    );
    Some(Problem::new(Severity::Outage, text))
}

/// `cluster recover` can leave a topic with more replicas than there are nodes.
fn too_few_nodes(topic: &Topic, state: &State) -> Option<Problem> {
    let replicas = topic.replica_count() as usize;
    let nodes = state.nodes.len();
    (replicas > nodes).then(|| {
        let text = format!("there are nodes for only {nodes} of its {replicas} replicas; start empty nodes, which are then refilled");
        Problem::new(Severity::Warning, text)
    })
}

#[cfg(test)]
mod tests {
    use millrace_replication::{LostReplica, Member, Moving};
    use millrace_store::ReplicaId;

    use super::*;

    fn advises_recovery(refilled: &[u32], down: Option<u32>) -> bool {
        let member = |replica, node| Member {
            replica: ReplicaId(replica),
            node: NodeId(node),
        };
        let lost = refilled.iter().map(|&node| LostReplica {
            member: member(node.into(), node),
            seen: Default::default(),
        });
        let plan = GroupPlan {
            members: vec![member(11, 1), member(12, 2), member(13, 3)],
            voters: 3,
            moving: Some(Moving {
                lost: lost.collect(),
                ..Moving::default()
            }),
            ..GroupPlan::default()
        };
        let problem = unled(&plan, |node| Some(node.0) != down);
        problem.text.contains("cluster recover")
    }

    #[test]
    fn recovery_is_advised_only_where_a_refill_may_lack_a_majority() {
        assert!(!advises_recovery(&[3], None));
        assert!(advises_recovery(&[3], Some(1)));
        assert!(advises_recovery(&[2, 3], None));
    }
}
