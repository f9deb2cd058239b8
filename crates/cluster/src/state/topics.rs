//! The commands by which topics are created, changed and deleted.

use millrace_record::{NodeId, TopicId};
use millrace_replication::GroupPlan;
use millrace_security::Signer;

use super::{Key, State, plan};
use crate::settings::TopicConfig;
use crate::wire::{CreateTopic, DeletedTopic, MetadataRefusal, Placement};
use crate::{Feature, Topic};

/// How many deleted topics are remembered, in case they are created again under running producers.
pub const REMEMBERED_DELETIONS: usize = 100;

pub fn create(state: &mut State, id: TopicId, create: CreateTopic) -> Result<(), MetadataRefusal> {
    let name = create.name;
    let partitions = create.partitions;
    if state.topics.contains_key(&name) || state.names.contains_key(&id) {
        return Err(MetadataRefusal::Exists);
    }
    let digest = digest_of(&name);
    let mut deleted = state.deleted.topics.iter();
    let former = deleted.rfind(|it| it.name == name || it.digest == digest);
    let mut topic = Topic {
        former_producers: former.map_or(0, |it| it.next_producer_id),
        base_term: former.map_or(state.deleted.last_term, |it| it.last_term),
        id,
        name,
        partitions: Vec::new(),
        config: TopicConfig::new(create.config, create.defaults),
        layouts: vec![partitions.len() as u32],
        coming: Vec::new(),
        resizes: Default::default(),
        replicas: partitions.first().map_or(0, |it| it.nodes.len() as u32),
        replica_origin: create.replica_origin.try_into().unwrap_or_default(),
        is_assigned: create.is_assigned,
    };
    topic.partitions = new_partitions(state, &topic, partitions)?;
    state.changed.insert(Key::Topic(id));
    state.insert(topic);
    Ok(())
}

pub fn update(
    state: &mut State,
    id: TopicId,
    change: impl FnOnce(&mut State, &mut Topic) -> Result<(), MetadataRefusal>,
) -> Result<(), MetadataRefusal> {
    let mut topic = Topic::clone(state.topic(id).ok_or(MetadataRefusal::NotFound)?);
    change(state, &mut topic)?;
    state.changed.insert(Key::Topic(id));
    state.insert(topic);
    Ok(())
}

pub fn delete(state: &mut State, id: TopicId, last_term: u64) -> Result<(), MetadataRefusal> {
    let name = state.names.remove(&id);
    let topic = name.and_then(|name| state.topics.remove(&name));
    let topic = topic.ok_or(MetadataRefusal::NotFound)?;
    state.changed.insert(Key::Topic(id));
    let deleted = &mut state.deleted.topics;
    deleted.push(DeletedTopic {
        name: topic.name.clone(),
        digest: Vec::new(),
        next_producer_id: state.counters.next_producer_id,
        last_term: last_term.max(topic.base_term),
    });
    let forgotten = deleted.drain(..deleted.len().saturating_sub(REMEMBERED_DELETIONS));
    let last_terms = forgotten.map(|it| it.last_term);
    state.deleted.last_term = last_terms.fold(state.deleted.last_term, u64::max);
    state.changed.insert(Key::Deleted);
    erase_deleted_names(state);
    drop_partitions(state, id, 0, topic.plans());
    Ok(())
}

/// Puts digests in place of deleted topics' names, which may be a customer's, once every node reads digests.
pub fn erase_deleted_names(state: &mut State) {
    if !state.supports(Feature::Level4) {
        return;
    }
    let deleted = state.deleted.topics.iter_mut();
    for topic in deleted.filter(|it| !it.name.is_empty()) {
        topic.digest = digest_of(&std::mem::take(&mut topic.name));
        state.changed.insert(Key::Deleted);
    }
}

fn digest_of(name: &str) -> Vec<u8> {
    let signer = Signer::new(b"deleted topic");
    signer.sign(&[name.as_bytes()]).0.into()
}

/// Has the nodes remove the replicas of some partitions, counted from `first`.
pub fn drop_partitions<'a>(
    state: &mut State,
    topic: TopicId,
    first: u32,
    plans: impl IntoIterator<Item = &'a GroupPlan>,
) {
    for (partition, plan) in (first..).zip(plans) {
        state.changed.insert(Key::Partition(topic, partition));
        state.groups.remove(&plan.id);
        state.moving.remove(&plan.id);
        state.count(plan, -1);
        for member in plan.holders() {
            state.doomed.insert(member.replica, member.node);
            state.changed.insert(Key::Doomed(member.replica));
        }
    }
}

/// Raft groups for the partitions that are to follow a topic's own.
pub fn new_partitions(
    state: &mut State,
    topic: &Topic,
    placements: Vec<Placement>,
) -> Result<Vec<GroupPlan>, MetadataRefusal> {
    let mut nodes = placements.iter().flat_map(|it| &it.nodes);
    if !nodes.all(|&node| state.takes_replicas(NodeId(node))) {
        return Err(MetadataRefusal::Overtaken);
    }
    let numbered = (topic.partitions.len() as u32..).zip(placements);
    let plans = numbered.map(|(partition, Placement { nodes })| {
        let (group, members) = state.new_group(nodes);
        state.changed.insert(Key::Partition(topic.id, partition));
        let plan = GroupPlan {
            base_term: topic.base_term,
            ..plan(group, members)
        };
        state.add_group(&plan, topic.id, partition);
        plan
    });
    Ok(plans.collect())
}
