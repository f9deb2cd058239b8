//! Creates, grows and deletes topics. `assignments` reads the counts and the nodes that a request gives to new partitions.

mod assignments;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use kafka_protocol::ResponseError::{
    InvalidConfig, InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor,
    InvalidRequest, InvalidTopicException, PolicyViolation, RequestTimedOut, TopicAlreadyExists,
    TopicAuthorizationFailed, UnknownTopicOrPartition,
};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use millrace_broker::{Assignment, NewTopic, Override, Resource, Right, check_name, new_defaults};
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::call::{Call, Named, exactly, latest_topic};
use crate::codes::{Refused, fields, text};
use crate::configs::alter::checked;
use crate::configs::entry::TopicSettings;
use crate::entries::{for_all, named_twice, repeated};
use crate::fault::Fault;
use crate::metadata::is_reserved;

/// The first entry with each key, and a refusal if there are more. A request that allows no time has every entry refused.
fn to_be_done<'a, T, K: Hash + Eq>(
    entries: &'a [T],
    timeout_ms: i32,
    key: impl Fn(&'a T) -> K,
) -> Vec<(&'a T, Result<(), Refused>)> {
    if timeout_ms <= 0 {
        let late = Refused::new(RequestTimedOut, "nothing was done; give a timeout above 0");
        return Vec::from_iter(entries.iter().map(|entry| (entry, Err(late.clone()))));
    }
    let twice = repeated(entries.iter().map(&key));
    let mut seen = HashSet::new();
    let firsts = entries.iter().filter(|&entry| seen.insert(key(entry)));
    Vec::from_iter(firsts.map(|entry| match twice.contains(&key(entry)) {
        true => (entry, Err(named_twice())),
        false => (entry, Ok(())),
    }))
}

/// Kafka's topic with two replicas outlives a node, and a Raft group needs three for that. So such a topic takes the
/// default, which is three wherever there are three nodes.
fn replicas_that_last(asked: Option<u32>) -> Option<u32> {
    asked.filter(|&replicas| replicas != 2)
}

fn created(id: Uuid, partitions: usize, settings: &TopicSettings) -> CreatableTopicResult {
    let configs = settings.entries().map(|entry| {
        CreatableTopicConfigs::default()
            .with_name(entry.name.into())
            .with_value(entry.value.map(text))
            .with_config_source(entry.source as i8)
    });
    CreatableTopicResult::default()
        .with_topic_id(id)
        .with_num_partitions(partitions as i32)
        .with_replication_factor(settings.replicas as i16)
        .with_configs(Some(configs.collect()))
}

pub async fn create_topics(
    call: &Call,
    request: CreateTopicsRequest,
) -> Result<CreateTopicsResponse, Fault> {
    // Of names that differ only in `.` and `_`, the first is created and the others are then refused.
    let mut turns = HashMap::<_, Arc<Mutex<()>>>::new();
    let entries = to_be_done(&request.topics, request.timeout_ms, |it| it.name.as_str());
    let creations = entries.into_iter().map(|(asked, is_alone)| {
        let turn = turns
            .entry(asked.name.replace('.', "_"))
            .or_default()
            .clone();
        async move {
            let _turn = turn.lock().await;
            let created = match is_alone {
                Ok(()) => create(call, asked, request.validate_only).await,
                Err(refused) => Err(refused),
            };
            let (code, message) = fields(&created);
            let result = created.unwrap_or_default().with_name(asked.name.clone());
            result.with_error_code(code).with_error_message(message)
        }
    });
    Ok(CreateTopicsResponse::default().with_topics(for_all(creations).await))
}

pub async fn create_partitions(
    call: &Call,
    request: CreatePartitionsRequest,
) -> Result<CreatePartitionsResponse, Fault> {
    let entries = to_be_done(&request.topics, request.timeout_ms, |it| it.name.as_str());
    let growths = entries.into_iter().map(|(asked, is_alone)| async move {
        let (code, message) = fields(&match is_alone {
            Ok(()) => grow(call, asked, request.validate_only).await,
            refused => refused,
        });
        let result = CreatePartitionsTopicResult::default().with_name(asked.name.clone());
        result.with_error_code(code).with_error_message(message)
    });
    Ok(CreatePartitionsResponse::default().with_results(for_all(growths).await))
}

pub async fn delete_topics(
    call: &Call,
    request: DeleteTopicsRequest,
) -> Result<DeleteTopicsResponse, Fault> {
    let by_name = request.topic_names.into_iter();
    let by_name = by_name.map(|name| (Some(name), Uuid::nil()));
    let by_either = request.topics.into_iter().map(|it| (it.name, it.topic_id));
    let named = Vec::from_iter(by_name.chain(by_either));
    let entries = to_be_done(&named, request.timeout_ms, |it| it).into_iter();
    let searches = entries.map(|((name, id), is_alone)| async move {
        let topic = match (is_alone, name, id.is_nil()) {
            (Err(refused), ..) => Err(refused),
            (_, Some(name), true) => latest_topic(call, Named::name(name)).await,
            (_, None, false) => latest_topic(call, Named("", *id)).await,
            _ => Err(Refused::new(
                InvalidRequest,
                "give a topic's name or its id, and not both",
            )),
        };
        (name.clone(), *id, topic)
    });
    let mut found = for_all(searches).await;
    // One entry may have given a topic's name, and another its id.
    let topics = found.iter().filter_map(|(.., topic)| topic.as_ref().ok());
    let twice = &repeated(topics.map(|topic| topic.id));
    let mut seen = HashSet::new();
    found.retain(|(.., topic)| topic.as_ref().map_or(true, |it| seen.insert(it.id)));
    let deletions = found
        .into_iter()
        .map(|(mut name, mut id, topic)| async move {
            let deleted = match topic {
                Ok(topic) => {
                    let allowed = call.require(Right::Delete, Resource::Topic, &topic.name);
                    name = Some(text(&topic.name));
                    id = if allowed.is_ok() { topic.id.0 } else { id };
                    match allowed {
                        Ok(()) if twice.contains(&topic.id) => Err(named_twice()),
                        Ok(()) => (call.access.topics().delete_topic(&exactly(&topic)).await)
                            .map_err(|error| Refused::of_admin(error, InvalidRequest)),
                        denied => denied,
                    }
                }
                Err(refused) => Err(refused),
            };
            let (code, message) = fields(&deleted);
            DeletableTopicResult::default()
                .with_name(name)
                .with_topic_id(id)
                .with_error_code(code)
                .with_error_message(message)
        });
    Ok(DeleteTopicsResponse::default().with_responses(for_all(deletions).await))
}

async fn create(
    call: &Call,
    asked: &CreatableTopic,
    checks_only: bool,
) -> Result<CreatableTopicResult, Refused> {
    let topics = call.access.topics();
    let name = asked.name.to_string();
    if is_reserved(&name) {
        let message = "this name is reserved for Kafka's own state; choose another";
        return Err(Refused::new(InvalidRequest, message));
    }
    call.require(Right::Create, Resource::Topic, &name)?;
    check_name(&name).map_err(|error| Refused::of_admin(error, InvalidTopicException))?;
    let exists = || {
        let message = format!("Topic '{name}' already exists.");
        Refused::new(TopicAlreadyExists, message)
    };
    match latest_topic(call, Named::name(&name)).await {
        Ok(_) => return Err(exists()),
        // A user who may create any topic need not be allowed to see it.
        Err(Refused(UnknownTopicOrPartition | TopicAuthorizationFailed, _)) => {}
        Err(other) => return Err(other),
    }
    let similar = topics.has_look_alike(&name).await;
    if similar.map_err(|error| Refused::of_admin(error, InvalidRequest))? {
        let message = "another topic's name differs from this one only in '.' and '_', which Kafka's tools confuse; choose another";
        return Err(Refused::new(InvalidTopicException, message));
    }
    let config = config_of(asked)?;
    let assignment = assignments::of_new_topic(asked)?;
    check_assignment(call, &assignment).await?;
    let (partitions, replicas) = match assignment.replica_count() {
        Some(replicas) => (Some(assignment.0.len() as u32), Some(replicas)),
        None => assignments::counts_of(asked)?,
    };
    let partitions = partitions.unwrap_or(call.settings().default_partitions);
    let unplaceable = |error| Refused::of_admin(error, InvalidReplicationFactor);
    topics.replica_count(replicas).await.map_err(unplaceable)?;
    let replicas = replicas_that_last(replicas);
    let over_a_limit = |error| Refused::of_admin(error, PolicyViolation);
    if checks_only {
        let checked = topics.check_growth(0, partitions).await;
        checked.map_err(over_a_limit)?;
        let settings = TopicSettings {
            replicas: topics.replica_count(replicas).await.map_err(unplaceable)?,
            given: &config,
            defaults: &new_defaults(),
        };
        // Kafka too makes up an id for a topic that it only checks.
        return Ok(created(Uuid::new_v4(), partitions as usize, &settings));
    }
    let new = NewTopic {
        name: name.clone(),
        partitions: Some(partitions),
        replicas,
        assignment,
        config,
        if_not_exists: true,
    };
    let (topic, is_new) = topics.create_topic(new).await.map_err(over_a_limit)?;
    let settings = TopicSettings::of(&topic);
    let result = created(topic.id.0, topic.partitions.len(), &settings);
    is_new.then_some(result).ok_or_else(exists)
}

async fn grow(
    call: &Call,
    asked: &CreatePartitionsTopic,
    checks_only: bool,
) -> Result<(), Refused> {
    call.require(Right::Alter, Resource::Topic, &asked.name)?;
    let topics = call.access.topics();
    let topic = latest_topic(call, Named::name(&asked.name)).await?;
    let present = topic.partition_count();
    let count = asked.count.max(0) as u32;
    if count <= present {
        let name = &topic.name;
        let message = format!("topic {name:?} has {present} partitions already; ask for more");
        return Err(Refused::new(InvalidPartitions, message));
    }
    let assignment = assignments::of_growth(asked, &topic)?;
    check_assignment(call, &assignment).await?;
    let strands_keys = topics.has_compacted_records(&topic).await;
    if strands_keys.map_err(|error| Refused::of_admin(error, InvalidPartitions))? {
        let message = format!(
            "topic {:?} is compacted and has records, which those in their keys' new partitions would neither replace nor delete; copy it to a new topic, or use `millrace topic resize --force`",
            topic.name
        );
        return Err(Refused::new(PolicyViolation, message));
    }
    let grown = match checks_only {
        true => topics.check_growth(topic.partitions.len(), count).await,
        false => {
            let resized = topics.resize_topic(&topic.name, count, Override::AsInKafka, &assignment);
            resized.await.map(drop)
        }
    };
    grown.map_err(|error| Refused::of_admin(error, PolicyViolation))
}

async fn check_assignment(call: &Call, assignment: &Assignment) -> Result<(), Refused> {
    if !assignment.is_given() {
        return Ok(());
    }
    let checked = call.access.topics().check_assignment(assignment).await;
    checked.map_err(|error| Refused::of_admin(error, InvalidReplicaAssignment))
}

fn config_of(asked: &CreatableTopic) -> Result<BTreeMap<String, String>, Refused> {
    // Of a setting that is given twice, Kafka takes the last.
    let mut given = BTreeMap::new();
    for setting in &asked.configs {
        let Some(value) = &setting.value else {
            let message = "a setting has no value; give one, or leave the setting out";
            return Err(Refused::new(InvalidConfig, message));
        };
        given.insert(setting.name.as_str(), value.as_str());
    }
    checked(given, &BTreeMap::new())
}
