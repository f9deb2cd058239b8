//! DescribeTopicPartitions: the topics' metadata in pages, in the order of their names.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as DescribedPartition,
    DescribeTopicPartitionsResponseTopic as DescribedTopic,
};
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};
use millrace_broker::Resource;

use super::{INTERNAL_TOPICS, missing};
use crate::acls::authorized_operations;
use crate::call::{Call, Named};
use crate::codes::text;
use crate::fault::Fault;
use crate::metadata::{all_topics, nodes, partition};

const MAX_PAGE_PARTITIONS: usize = 2000;

pub async fn describe_topic_partitions(
    call: &Call,
    request: DescribeTopicPartitionsRequest,
) -> Result<DescribeTopicPartitionsResponse, Fault> {
    let mut response = DescribeTopicPartitionsResponse::default();
    if !has_valid_cursor(&request) {
        let topics = request.topics.iter();
        let refused = topics.map(|it| failed(&it.name, ResponseError::InvalidRequest));
        return Ok(response.with_topics(refused.collect()));
    }
    let mut names = BTreeSet::from_iter(request.topics.iter().map(|it| it.name.to_string()));
    if names.is_empty() {
        names.extend(all_topics(call).await?.iter().map(|it| it.name.clone()));
    }
    let cursor = request.cursor.unwrap_or_default();
    let names = names.split_off(cursor.topic_name.as_str());
    let named = Vec::from_iter(names.iter().map(|name| Named::name(name)));
    let found = call.topics(&named).await?;
    let nodes = nodes(call).await?;
    let mut capacity = (request.response_partition_limit.max(1) as usize).min(MAX_PAGE_PARTITIONS);
    for (name, topic) in names.iter().zip(found) {
        // A refused topic does not count toward the limit, and is on every page up to its own.
        if let Err(code @ ResponseError::TopicAuthorizationFailed) = topic {
            response.topics.push(failed(name, code));
            continue;
        }
        if capacity == 0 {
            let next = &mut response.next_cursor;
            next.get_or_insert_with(|| cursor_at(name, 0));
            continue;
        }
        let described = match topic {
            Ok(topic) => {
                let first = match cursor.topic_name.as_str() == name {
                    true => cursor.partition_index as usize,
                    false => 0,
                };
                let mut left = first..topic.partitions.len();
                let page = left.by_ref().take(capacity);
                let page = page.map(|index| described(partition(call, &topic, index, &nodes)));
                let partitions = Vec::from_iter(page);
                capacity -= partitions.len();
                response.next_cursor = left.next().map(|next| cursor_at(name, next));
                DescribedTopic::default()
                    .with_name(Some(text(name)))
                    .with_topic_id(topic.id.0)
                    .with_partitions(partitions)
            }
            Err(code) => failed(name, missing(name, code))
                .with_is_internal(INTERNAL_TOPICS.contains(&name.as_str())),
        };
        let operations = authorized_operations(call, true, Resource::Topic, name);
        let described = described.with_topic_authorized_operations(operations);
        response.topics.push(described);
    }
    Ok(response)
}

fn has_valid_cursor(request: &DescribeTopicPartitionsRequest) -> bool {
    request.cursor.as_ref().is_none_or(|cursor| {
        let is_asked_for = request.topics.is_empty()
            || request.topics.iter().any(|it| it.name == cursor.topic_name);
        is_asked_for && cursor.partition_index >= 0
    })
}

fn cursor_at(topic: &str, partition: usize) -> Cursor {
    Cursor::default()
        .with_topic_name(text(topic))
        .with_partition_index(partition as i32)
}

fn failed(name: &str, code: ResponseError) -> DescribedTopic {
    DescribedTopic::default()
        .with_name(Some(text(name)))
        .with_error_code(code.code())
}

fn described(partition: MetadataResponsePartition) -> DescribedPartition {
    DescribedPartition::default()
        .with_partition_index(partition.partition_index)
        .with_leader_id(partition.leader_id)
        .with_leader_epoch(partition.leader_epoch)
        .with_replica_nodes(partition.replica_nodes)
        .with_isr_nodes(partition.isr_nodes)
        .with_eligible_leader_replicas(Some(Vec::new()))
        .with_last_known_elr(Some(Vec::new()))
        .with_offline_replicas(partition.offline_replicas)
}
