//! Creates, lists, alters and deletes topics.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_record::{NodeId, TopicId};
use millrace_replication::GroupPlan;

use crate::growth::DEFAULT_REPLICAS;
use crate::machine::Metadata;
use crate::placement::{Candidate, Load, place};
use crate::settings::{new_defaults, read_settings, setting_name};
use crate::state::State;
use crate::topic::check_name;
use crate::wire::command::Kind;
use crate::wire::{AlterTopic, CreateTopic, Placement, Refusal, RemoveTopic, ReplicaOrigin};
use crate::{Assignment, Cluster, ClusterError, Feature, Topic};

const DEFAULT_PARTITIONS: u32 = 3;
/// How long a new partition may take to be led, after the one before it.
const FIRST_ELECTION: Duration = Duration::from_secs(8);
/// How long new partitions' followers are given to show that they are in sync.
const FIRST_SYNC: Duration = Duration::from_secs(2);
/// How long the founders of a cluster are given to say which level they support, and how often that is looked at.
const FIRST_REGISTRATION: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// A topic to create.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    /// Its name.
    pub name: String,
    /// 3 if missing.
    pub partitions: Option<u32>,
    /// 3 if missing. A smaller cluster gives it one on each node, and the rest once it has three nodes.
    pub replicas: Option<u32>,
    /// The nodes of its `partitions`, if the cluster is not to choose them.
    pub assignment: Assignment,
    /// Settings, as people write them.
    pub config: BTreeMap<String, String>,
    /// Succeeds if the topic exists.
    pub if_not_exists: bool,
}

/// Waits until a new cluster has its level, or its first topics would be made as an older release makes them.
async fn await_level(metadata: &Metadata) {
    let started = Instant::now();
    let is_unknown = || {
        metadata
            .state
            .read()
            .nodes
            .values()
            .any(|node| node.max_level == 0)
    };
    while is_unknown() && started.elapsed() < FIRST_REGISTRATION {
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}

impl Cluster {
    /// Creates a topic and waits for its leaders. Returns it, and whether it is new.
    pub async fn create_topic(&self, new: NewTopic) -> Result<(Arc<Topic>, bool), ClusterError> {
        check_name(&new.name)?;
        let config = read_settings(&new.config)?;
        let metadata = self.current().await?;
        await_level(metadata).await;
        let placing = self.placing.lock().await;
        let partitions = {
            let state = metadata.state.read();
            let replicas = replica_count(&state, new.replicas)?;
            let count = new.partitions.unwrap_or(DEFAULT_PARTITIONS);
            (!state.topics.contains_key(&new.name))
                .then(|| self.place(&state, &[], count, replicas, &new.assignment))
                .transpose()?
        };
        let (id, name) = (TopicId::random().to_string(), new.name.clone());
        let origin = match new.replicas {
            _ if !self.supports(Feature::Level4) => ReplicaOrigin::Unrecorded,
            Some(_) => ReplicaOrigin::Chosen,
            None => ReplicaOrigin::Default,
        };
        let defaults = self.supports(Feature::Level4).then(new_defaults);
        let created = match partitions {
            Some(partitions) => {
                match self
                    .change(Kind::CreateTopic(CreateTopic {
                        id,
                        name,
                        config,
                        defaults: defaults.unwrap_or_default(),
                        partitions,
                        replica_origin: origin.into(),
                        is_assigned: new.assignment.is_given(),
                    }))
                    .await?
                {
                    Refusal::Overtaken => {
                        return Err(ClusterError::Unavailable(
                            "the cluster's nodes have just changed; try again".into(),
                        ));
                    }
                    refusal => refusal == Refusal::None,
                }
            }
            None => false,
        };
        drop(placing);
        if !created && !new.if_not_exists {
            return Err(ClusterError::TopicExists(new.name));
        }
        let topic = self.changed_topic(&new.name).await?;
        self.await_leaders(&topic.partitions).await;
        Ok((topic, created))
    }

    /// The topics whose names come after `after`, in order.
    pub async fn topics(&self, after: &str) -> Result<Vec<Arc<Topic>>, ClusterError> {
        let state = self.latest().await?.state.read();
        let topics = state
            .topics
            .range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        Ok(topics.map(|(_, topic)| topic.clone()).collect())
    }

    /// Sets some of a topic's settings, resets others and changes its number of replicas, all or none.
    pub async fn alter_topic(
        &self,
        name: &str,
        set: &BTreeMap<String, String>,
        reset: &[String],
        replicas: Option<u32>,
    ) -> Result<Arc<Topic>, ClusterError> {
        let set = read_settings(set)?;
        let mut reset = reset
            .iter()
            .map(|name| setting_name(name))
            .collect::<Result<Vec<_>, _>>()?;
        reset.sort_unstable();
        reset.dedup();
        if let Some(both) = reset.iter().find(|name| set.contains_key(*name)) {
            return Err(ClusterError::Invalid(format!(
                "{both} is both set and reset; do one or the other"
            )));
        }
        let topic = self.current_topic(name).await?;
        let is_unsettled =
            topic.resize().is_some() || topic.partitions.len() > topic.partition_count() as usize;
        if is_unsettled
            && set
                .get("cleanup.policy")
                .is_some_and(|it| it.contains("compact"))
            && !topic.is_compacted()
        {
            return Err(ClusterError::Invalid(format!(
                "topic {name:?} is being resized or has draining partitions, which compaction would never empty; wait until they are gone"
            )));
        }
        let id = topic.id.to_string();
        self.replica_count(replicas).await?;
        match self
            .change(Kind::AlterTopic(AlterTopic {
                id,
                set,
                reset,
                replicas,
                chooses_replicas: replicas.is_some() && self.supports(Feature::Level4),
            }))
            .await?
        {
            Refusal::None => self.changed_topic(name).await,
            _ => Err(gone(name)),
        }
    }

    /// Deletes a topic, if it has the id `only`.
    pub async fn delete_topic(
        &self,
        name: &str,
        only: Option<TopicId>,
    ) -> Result<(), ClusterError> {
        let topic = self.current_topic(name).await?;
        let id = topic.id.to_string();
        let deletion = match self.last_term(&topic.partitions) {
            Some(last_term) => Kind::RemoveTopic(RemoveTopic { id, last_term }),
            None => Kind::DeleteTopic(id),
        };
        if only.is_none_or(|only| only == topic.id) && self.change(deletion).await? == Refusal::None
        {
            return Ok(());
        }
        Err(gone(name))
    }

    /// Commits a command, and lets every live node apply it.
    pub(crate) async fn change(&self, command: Kind) -> Result<Refusal, ClusterError> {
        let (outcome, index) = self.propose(command).await?;
        if let Some(metadata) = self.metadata.get() {
            self.replication.spread(&metadata.plan(), index).await;
        }
        Ok(outcome.refusal())
    }

    /// A topic after a change to it, when no error may say that nothing was changed.
    async fn changed_topic(&self, name: &str) -> Result<Arc<Topic>, ClusterError> {
        self.topic(name, |_| true)
            .await
            .map_err(|_| ClusterError::Unknown)
    }

    /// Checks that a topic with `present` partitions, or a new one with none, may come to have `count`.
    pub async fn check_growth(&self, present: usize, count: u32) -> Result<(), ClusterError> {
        self.check_room(&self.metadata().await?.state.read(), present, count)
    }

    /// Checks that new partitions could be on these nodes.
    pub async fn check_assignment(&self, assignment: &Assignment) -> Result<(), ClusterError> {
        let metadata = self.current().await?;
        await_level(metadata).await;
        assignment
            .placements(&metadata.state.read(), 0, |it| self.is_fit(it))
            .map(drop)
    }

    /// How many replicas a new topic gets that asks for this many, if it may.
    pub async fn replica_count(&self, asked: Option<u32>) -> Result<u32, ClusterError> {
        replica_count(&self.metadata().await?.state.read(), asked).map(|count| count as u32)
    }

    /// Whether a node is up, and has room for new replicas.
    fn is_fit(&self, node: NodeId) -> bool {
        self.replication.is_up(node) && !self.replication.is_full(node)
    }

    fn check_room(&self, state: &State, present: usize, count: u32) -> Result<(), ClusterError> {
        let (in_topic, in_cluster) = (
            self.settings.max_topic_partitions,
            self.settings.max_cluster_partitions,
        );
        if !(1..=in_topic).contains(&count) {
            return Err(ClusterError::Invalid(format!(
                "a topic cannot have {count} partitions; ask for 1 to {in_topic}, or raise max.topic.partitions"
            )));
        }
        if count as usize > present
            && state.groups.len() + count as usize > in_cluster as usize + present
        {
            return Err(ClusterError::Invalid(format!(
                "the cluster would have more than {in_cluster} partitions; delete topics, or raise max.cluster.partitions"
            )));
        }
        Ok(())
    }

    /// Nodes for the partitions that bring a topic from `present` up to `count`.
    pub(crate) fn place(
        &self,
        state: &State,
        present: &[GroupPlan],
        count: u32,
        replicas: usize,
        assignment: &Assignment,
    ) -> Result<Vec<Placement>, ClusterError> {
        self.check_room(state, present.len(), count)?;
        let more = count.saturating_sub(present.len() as u32);
        if assignment.is_given() {
            return match assignment.0.len() == more as usize {
                true => assignment.placements(state, replicas, |it| self.is_fit(it)),
                false => Err(ClusterError::Invalid(format!(
                    "{more} partitions are to be added; give the nodes of each"
                ))),
            };
        }
        let staying = state
            .loads
            .iter()
            .filter(|(node, _)| state.takes_replicas(**node));
        let candidates = staying.map(|(&node, &load)| {
            let ranks = present
                .iter()
                .filter_map(|plan| plan.members.iter().position(|member| member.node == node));
            let in_topic = Load {
                leaders: ranks.clone().filter(|&rank| rank == 0).count() as u32,
                replicas: ranks.count() as u32,
            };
            Candidate {
                node,
                up: self.is_fit(node),
                rack: state.nodes[&node].rack.clone(),
                load,
                in_topic,
            }
        });
        let placed = place(
            candidates.collect(),
            more,
            replicas.min(state.staying_nodes()),
        )
        .into_iter();
        Ok(placed
            .map(|nodes| Placement {
                nodes: nodes.iter().map(|node| node.0).collect(),
            })
            .collect())
    }

    pub(crate) async fn await_leaders(&self, partitions: &[GroupPlan]) {
        let electable = || {
            partitions
                .iter()
                .filter(|plan| self.missing_majority(plan).is_none())
        };
        for plan in electable() {
            if self
                .replication
                .await_leader(plan.id, Instant::now() + FIRST_ELECTION, |_| true)
                .await
                .is_none()
            {
                return;
            }
        }
        let deadline = Instant::now() + FIRST_SYNC;
        for plan in electable() {
            let live = || {
                plan.members
                    .iter()
                    .filter(|member| self.replication.is_up(member.node))
                    .count()
            };
            self.replication
                .await_leader(plan.id, deadline, |leader| leader.in_sync.len() >= live())
                .await;
        }
    }
}

fn replica_count(state: &State, asked: Option<u32>) -> Result<usize, ClusterError> {
    let nodes = state.staying_nodes();
    let replicas = asked.map_or(DEFAULT_REPLICAS.min(nodes), |replicas| replicas as usize);
    if !(1..=nodes).contains(&replicas) {
        return Err(ClusterError::Invalid(format!(
            "{replicas} replicas need as many nodes, and the cluster has {nodes}; ask for 1 to {nodes}"
        )));
    }
    Ok(replicas)
}

pub(crate) fn gone(name: &str) -> ClusterError {
    ClusterError::TopicNotFound {
        name: name.into(),
        advice: "the one that was meant has been deleted".into(),
    }
}
