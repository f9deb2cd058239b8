//! Checks that a topic fits the cluster, and chooses the nodes of its new partitions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_error::Error;
use millrace_record::TopicId;
use millrace_replication::{GroupPlan, Replication};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use crate::Freshness::{Current, Local};
use crate::growth::DEFAULT_REPLICAS;
use crate::placement::{Candidate, ReplicaCounts, place};
use crate::state::State;
use crate::wire::Placement;
use crate::{Assignment, Catalog, MetadataClient};

/// How long the founders of a cluster are given to say which level they support, and how often that is looked at.
const FIRST_REGISTRATION: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// Topics whose creation a node has under way at once. Others wait.
const CONCURRENT_CREATIONS: u32 = 64;

/// Waits until a new cluster has its level, or its first topics would be made as an older release makes them.
pub async fn await_level(catalog: &Catalog) {
    let started = Instant::now();
    let is_unknown = || {
        let state = catalog.state.read();
        state.nodes.values().any(|node| node.max_level == 0)
    };
    while is_unknown() && started.elapsed() < FIRST_REGISTRATION {
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}

/// Places new partitions on nodes.
pub struct Placer {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) replication: Arc<Replication>,
    /// Held from choosing nodes until the choice is applied. New topics share it, because they count each other.
    pub(crate) placing: RwLock<()>,
    /// The names of the topics that are being created, and the nodes that have been chosen for them.
    proposed: Mutex<HashMap<TopicId, (String, Vec<Placement>)>>,
}

/// Has later choices count a new topic's partitions, until it is dropped.
pub struct Proposal<'a> {
    placer: &'a Placer,
    topic: TopicId,
}

impl Drop for Proposal<'_> {
    fn drop(&mut self) {
        self.placer.proposed.lock().remove(&self.topic);
    }
}

impl Placer {
    pub(crate) fn new(metadata: Arc<MetadataClient>, replication: Arc<Replication>) -> Self {
        Self {
            metadata,
            replication,
            placing: RwLock::with_max_readers((), CONCURRENT_CREATIONS),
            proposed: Mutex::default(),
        }
    }

    /// Checks that a topic with `present` partitions, or a new one with none, may come to have `count`.
    pub async fn check_growth(&self, present: usize, count: u32) -> Result<(), Error> {
        let state = self.metadata.catalog(Local).await?.state.read();
        self.check_limits(state.groups.len(), present, count)
    }

    /// Checks that new partitions could be on these nodes.
    pub async fn check_assignment(&self, assignment: &Assignment) -> Result<(), Error> {
        let catalog = self.metadata.catalog(Current).await?;
        await_level(catalog).await;
        assignment
            .placements(&catalog.state.read(), 0, |it| self.replication.is_fit(it))
            .map(drop)
    }

    /// How many replicas a new topic gets that asks for this many, if it may.
    pub async fn replica_count(&self, asked: Option<u32>) -> Result<u32, Error> {
        replica_count(&self.metadata.catalog(Local).await?.state.read(), asked)
            .map(|count| count as u32)
    }

    fn check_limits(&self, total: usize, present: usize, count: u32) -> Result<(), Error> {
        let in_topic = self.metadata.node.settings.max_topic_partitions;
        let in_cluster = self.metadata.node.settings.max_cluster_partitions;
        if !(1..=in_topic).contains(&count) {
            return Err(Error::invalid(format!(
                "a topic cannot have {count} partitions; ask for 1 to {in_topic}, or raise max.topic.partitions"
            )));
        }
        if count as usize > present && total + count as usize > in_cluster as usize + present {
            return Err(Error::invalid(format!(
                "the cluster would have more than {in_cluster} partitions; delete topics, or raise max.cluster.partitions"
            )));
        }
        Ok(())
    }

    /// Nodes for the partitions of a new topic.
    pub(crate) fn propose(
        &self,
        state: &State,
        (topic, name): (TopicId, &str),
        count: u32,
        replicas: usize,
        assignment: &Assignment,
    ) -> Result<(Vec<Placement>, Proposal<'_>), Error> {
        let mut proposed = self.proposed.lock();
        // Of the proposals for one name, only one can become a topic.
        let mut by_name = BTreeMap::from_iter(proposed.values().map(|(name, it)| (name, it)));
        by_name.retain(|&other, _| other != name && !state.topics.contains_key(other));
        let unapplied = Vec::from_iter(by_name.into_values().flatten());
        let partitions = self.place(state, &unapplied, &[], count, replicas, assignment)?;
        proposed.insert(topic, (name.into(), partitions.clone()));
        Ok((
            partitions,
            Proposal {
                placer: self,
                topic,
            },
        ))
    }

    /// Nodes for the partitions that bring a topic from `present` up to `count`. `state` lacks those in `unapplied`.
    pub(crate) fn place(
        &self,
        state: &State,
        unapplied: &[&Placement],
        present: &[GroupPlan],
        count: u32,
        replicas: usize,
        assignment: &Assignment,
    ) -> Result<Vec<Placement>, Error> {
        self.check_limits(state.groups.len() + unapplied.len(), present.len(), count)?;
        let more = count.saturating_sub(present.len() as u32);
        if assignment.is_given() {
            return match assignment.0.len() == more as usize {
                true => assignment.placements(state, replicas, |it| self.replication.is_fit(it)),
                false => Err(Error::invalid(format!(
                    "{more} partitions are to be added; give the nodes of each"
                ))),
            };
        }
        let loads = state.loads.iter();
        let staying = loads.filter(|(node, _)| state.takes_replicas(**node));
        let candidates = staying.map(|(&node, load)| {
            let coming = unapplied.iter().map(|it| &it.nodes);
            let coming = coming.filter_map(|nodes| nodes.iter().position(|&it| it == node.0));
            let ranks = present
                .iter()
                .filter_map(|plan| plan.members.iter().position(|member| member.node == node));
            Candidate {
                node,
                up: self.replication.is_fit(node),
                rack: state.nodes[&node].rack.clone(),
                load: coming.fold(*load, ReplicaCounts::with),
                in_topic: ranks.fold(ReplicaCounts::default(), ReplicaCounts::with),
            }
        });
        let replicas = replicas.min(state.staying_nodes());
        let placed = place(candidates.collect(), more, replicas).into_iter();
        let nodes = placed.map(|nodes| nodes.iter().map(|node| node.0).collect());
        Ok(nodes.map(|nodes| Placement { nodes }).collect())
    }
}

pub fn replica_count(state: &State, asked: Option<u32>) -> Result<usize, Error> {
    let nodes = state.staying_nodes();
    let replicas = asked.map_or(DEFAULT_REPLICAS.min(nodes), |replicas| replicas as usize);
    if !(1..=nodes).contains(&replicas) {
        return Err(Error::invalid(format!(
            "{replicas} replicas need as many nodes, and the cluster has {nodes}; ask for 1 to {nodes}"
        )));
    }
    Ok(replicas)
}
