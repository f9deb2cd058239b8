//! What this node holds, which replicas are moving, and the removal of records.

use std::collections::{BTreeMap, HashSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};
use millrace_broker::{Isolation, Resource, Right, Target, Topic};

use crate::call::{Call, Led, Named, broker_id, exactly};
use crate::codes::{Refused, code, fields, of_partition, of_write, text};
use crate::fault::Fault;
use crate::metadata::all_topics;

pub async fn describe_log_dirs(
    call: &Call,
    request: DescribeLogDirsRequest,
) -> Result<DescribeLogDirsResponse, Fault> {
    if let Err(Refused(code, _)) = call.require(Right::Describe, Resource::Cluster, "") {
        // Earlier versions have no field for the code, and show the refusal by listing no folder.
        let code = if call.version() >= 3 { code.code() } else { 0 };
        return Ok(DescribeLogDirsResponse::default().with_error_code(code));
    }
    let asked = request.topics.iter().flatten().flat_map(|topic| {
        let indexes = topic.partitions.iter();
        indexes.map(|&index| (topic.topic.as_str(), index))
    });
    let asked: HashSet<_> = asked.collect();
    let topics = all_topics(call).await?.into_iter().filter_map(|topic| {
        let is_wanted =
            |&index: &i32| request.topics.is_none() || asked.contains(&(&topic.name, index));
        let wanted = (0..topic.partitions.len() as i32).filter(is_wanted);
        let partitions = wanted.filter_map(|index| {
            let bytes = call.access.topics().replica_bytes(&topic, index as u32)?;
            let partition = DescribeLogDirsPartition::default().with_partition_index(index);
            Some(partition.with_partition_size(bytes as i64))
        });
        let held = DescribeLogDirsTopic::default().with_name(text(&topic.name));
        Some(held.with_partitions(partitions.collect())).filter(|it| !it.partitions.is_empty())
    });
    let (total_bytes, free_bytes) = call.access.cluster().disk_bytes()?;
    let folder = DescribeLogDirsResult::default()
        .with_log_dir(text(&call.settings().data_dir))
        .with_total_bytes(total_bytes)
        .with_usable_bytes(free_bytes);
    Ok(DescribeLogDirsResponse::default().with_results(vec![folder.with_topics(topics.collect())]))
}

pub async fn delete_records(
    call: &Call,
    request: DeleteRecordsRequest,
) -> Result<DeleteRecordsResponse, Fault> {
    // Of a partition that is named twice, Kafka takes the last offset.
    let mut asked = BTreeMap::<&str, BTreeMap<i32, i64>>::new();
    for topic in &request.topics {
        for partition in &topic.partitions {
            let offsets = asked.entry(topic.name.as_str()).or_default();
            offsets.insert(partition.partition_index, partition.offset);
        }
    }
    let named = Vec::from_iter(asked.keys().copied().map(Named::name));
    let topics = call.topics(&named).await?;
    let mut response = DeleteRecordsResponse::default();
    for ((name, offsets), topic) in asked.into_iter().zip(topics) {
        let topic = call.check(Right::Delete, Resource::Topic, name).and(topic);
        let mut result = DeleteRecordsTopicResult::default().with_name(text(name));
        for (index, before) in offsets {
            let start = trim(call, call.led(&topic, index, -1), before).await;
            result.partitions.push(
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(code(&start))
                    .with_low_watermark(start.unwrap_or(-1)),
            );
        }
        response.topics.push(result);
    }
    Ok(response)
}

async fn trim(
    call: &Call,
    led: Result<Led, ResponseError>,
    before: i64,
) -> Result<i64, ResponseError> {
    let led = led?;
    let topic = led.topic;
    let partition = led.partition;
    // Such a topic must keep each key's latest value.
    if topic.config.is_compacted() && !topic.config.deletes_old_records() {
        return Err(ResponseError::PolicyViolation);
    }
    let topic = exactly(&topic);
    let access = &call.access;
    let before = match before {
        -1 => {
            let records = access.records();
            let end =
                records.find_offsets(&topic, vec![partition], Target::End, Isolation::Uncommitted);
            let end = end.await.and_then(|mut it| it.remove(0).1);
            end.map_err(|error| of_partition(&error))?.offset
        }
        offset => u64::try_from(offset).or(Err(ResponseError::OffsetOutOfRange))?,
    };
    let start = access.topics().trim(&topic, partition, before).await;
    Ok(start.map_err(|error| of_write(&error))? as i64)
}

pub async fn list_partition_reassignments(
    call: &Call,
    request: ListPartitionReassignmentsRequest,
) -> Result<ListPartitionReassignmentsResponse, Fault> {
    let allowed = call.require(Right::Describe, Resource::Cluster, "");
    let (code, message) = fields(&allowed);
    let mut response = ListPartitionReassignmentsResponse::default()
        .with_error_code(code)
        .with_error_message(message);
    if allowed.is_err() {
        return Ok(response);
    }
    let asked = request.topics.iter().flatten().flat_map(|topic| {
        let indexes = topic.partition_indexes.iter();
        indexes.map(|&index| (topic.name.as_str(), index))
    });
    let asked: HashSet<_> = asked.collect();
    for topic in all_topics(call).await? {
        let is_wanted =
            |&index: &i32| request.topics.is_none() || asked.contains(&(&topic.name, index));
        let wanted = (0..topic.partitions.len() as i32).filter(is_wanted);
        let moves = Vec::from_iter(wanted.filter_map(|index| reassignment(call, &topic, index)));
        if !moves.is_empty() {
            let moving = OngoingTopicReassignment::default().with_name(text(&topic.name));
            response.topics.push(moving.with_partitions(moves));
        }
    }
    Ok(response)
}

/// A partition's reassignment, if it is moving.
fn reassignment(call: &Call, topic: &Topic, index: i32) -> Option<OngoingPartitionReassignment> {
    let plan = &topic.partitions[index as usize];
    let moving = plan.moving.as_ref()?;
    let leader = call.access.topics().leader(topic, index as u32);
    // Only a partition's first move records where it began. In a later move, newcomers show by being behind.
    let adding = plan.members.iter().filter(|member| match &leader {
        _ if !moving.founders.is_empty() => !moving.founders.contains(member),
        Some(leader) => !leader.in_sync.contains(&member.node),
        None => false,
    });
    let leaving = moving.leaving.iter();
    let reassignment = OngoingPartitionReassignment::default()
        .with_partition_index(index)
        .with_replicas(plan.holders().map(|it| broker_id(it.node)).collect())
        .with_adding_replicas(adding.map(|it| broker_id(it.node)).collect())
        .with_removing_replicas(leaving.map(|it| broker_id(it.node)).collect());
    Some(reassignment)
}
