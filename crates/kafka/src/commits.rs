//! Commits, reads and deletes a group's offsets, under either protocol or none.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError::{self, GroupSubscribedToTopic, TopicAuthorizationFailed};
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::groups::{
    Description, Failure, GroupOffset, GroupOffsets, MAX_METADATA_BYTES, Refusal, TopicPartition,
};
use millrace_broker::{Resource, Right, Topic};
use uuid::Uuid;

use crate::call::{Call, Named, exactly, partition_of};
use crate::classic::{check_group, claim};
use crate::codes::{code, group_code, text};
use crate::fault::Fault;
use crate::groups::without_many_repeats;

/// The version of OffsetCommit and OffsetFetch from which they name topics by id.
const FIRST_WITH_TOPIC_IDS: i16 = 10;

/// For each topic's name, its id and what is said of each partition that has an offset.
type Answers = BTreeMap<String, (Uuid, BTreeMap<i32, OffsetFetchResponsePartitions>)>;

pub async fn offset_commit(
    call: &Call,
    request: OffsetCommitRequest,
) -> Result<OffsetCommitResponse, Fault> {
    let named = Vec::from_iter(request.topics.iter().map(|it| Named(&it.name, it.topic_id)));
    let may_commit = call.check(Right::Read, Resource::Group, &request.group_id);
    let mut response = OffsetCommitResponse::default();
    let mut offsets = Vec::new();
    for (asked, topic) in request.topics.iter().zip(call.topics(&named).await?) {
        let topic = may_commit.and_then(|()| readable(call, by_id_if_new(call, topic)));
        if topic.is_ok() && asked.partitions.is_empty() {
            continue;
        }
        let partitions = asked.partitions.iter().map(|asked| {
            let fields = (
                asked.partition_index,
                asked.committed_offset,
                asked.committed_leader_epoch,
                &asked.committed_metadata,
            );
            let offset = topic.clone().and_then(|topic| offset(&topic, fields));
            let taken = offset.map(|offset| offsets.push(offset));
            let partition = OffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index);
            partition.with_error_code(code(&taken))
        });
        let topic = OffsetCommitResponseTopic::default()
            .with_name(asked.name.clone())
            .with_topic_id(asked.topic_id)
            .with_partitions(partitions.collect());
        response.topics.push(topic);
    }
    let mut partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
    if !partitions.any(|it| is_up_to_group(it.error_code)) {
        return Ok(response);
    }
    let stored = commit(call, &request, &offsets).await;
    let partitions = response.topics.iter_mut().flat_map(|it| &mut it.partitions);
    let mut index = 0;
    for partition in partitions.filter(|it| is_up_to_group(it.error_code)) {
        match &stored {
            Err(refused) => partition.error_code = refused.code(),
            Ok(_) if partition.error_code != 0 => {}
            Ok(stored) => {
                let stored = stored[index].map_err(|it| group_code(Failure::Refused(it)));
                partition.error_code = code(&stored);
                index += 1;
            }
        }
    }
    Ok(response)
}

pub async fn offset_fetch(
    call: &Call,
    request: OffsetFetchRequest,
) -> Result<OffsetFetchResponse, Fault> {
    let mut response = OffsetFetchResponse::default();
    if call.version() >= 8 {
        for asked in without_many_repeats(request.groups, |it| it.group_id.clone()) {
            let group = committed(call, asked, request.require_stable).await?;
            response.groups.push(group);
        }
        return Ok(response);
    }
    let topics = request.topics.map(|topics| {
        Vec::from_iter(topics.into_iter().map(|it| {
            OffsetFetchRequestTopics::default()
                .with_name(it.name)
                .with_partition_indexes(it.partition_indexes)
        }))
    });
    let asked = OffsetFetchRequestGroup::default()
        .with_group_id(request.group_id)
        .with_topics(topics);
    let group = committed(call, asked, request.require_stable).await?;
    let topics = group.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|it| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_committed_offset(it.committed_offset)
                .with_committed_leader_epoch(it.committed_leader_epoch)
                .with_metadata(it.metadata)
                .with_error_code(it.error_code)
        });
        OffsetFetchResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(partitions.collect())
    });
    Ok(response
        .with_error_code(group.error_code)
        .with_topics(topics.collect()))
}

pub async fn offset_delete(
    call: &Call,
    request: OffsetDeleteRequest,
) -> Result<OffsetDeleteResponse, Fault> {
    let named = Vec::from_iter(request.topics.iter().map(|it| Named::name(&it.name)));
    let mut response = OffsetDeleteResponse::default();
    if let Err(refused) = check_group(call, Right::Delete, &request.group_id) {
        return Ok(response.with_error_code(refused.code()));
    }
    let groups = call.access.groups();
    if request.topics.is_empty() {
        let found = groups.group(&request.group_id).await;
        let found = found.map_err(group_code).and_then(check_forgetting);
        return Ok(response.with_error_code(code(&found)));
    }
    for (asked, topic) in request.topics.iter().zip(call.topics(&named).await?) {
        let find = |index| topic.clone().and_then(|topic| partition_of(&topic, index));
        let indexes = || asked.partitions.iter().map(|it| it.partition_index);
        let known = indexes().flat_map(find).collect();
        let forgotten = groups.forget_offsets(&request.group_id, &asked.name, known);
        let forgotten = forgotten.await.map_err(group_code);
        if forgotten
            .is_err_and(|code| !matches!(code, GroupSubscribedToTopic | TopicAuthorizationFailed))
        {
            return Ok(OffsetDeleteResponse::default().with_error_code(code(&forgotten)));
        }
        if topic.is_ok() && asked.partitions.is_empty() {
            continue;
        }
        let partitions = indexes().map(|index| {
            let partition = OffsetDeleteResponsePartition::default().with_partition_index(index);
            partition.with_error_code(code(&find(index).and(forgotten)))
        });
        let topic = OffsetDeleteResponseTopic::default().with_name(asked.name.clone());
        let topic = topic.with_partitions(partitions.collect());
        response.topics.push(topic);
    }
    Ok(response)
}

pub fn readable(
    call: &Call,
    topic: Result<Arc<Topic>, ResponseError>,
) -> Result<Arc<Topic>, ResponseError> {
    let topic = topic?;
    call.check(Right::Read, Resource::Topic, &topic.name)?;
    Ok(topic)
}

/// Returns the outcome of each offset.
async fn commit(
    call: &Call,
    request: &OffsetCommitRequest,
    offsets: &[GroupOffset],
) -> Result<Vec<Result<(), Refusal>>, ResponseError> {
    let group = &request.group_id;
    let epoch = request.generation_id_or_member_epoch;
    let groups = call.access.groups();
    let instance = request.group_instance_id.as_ref();
    let mut claim = claim(&request.member_id, instance, epoch);
    claim.is_classic = call.version() < 9;
    // An empty group takes a commit without an epoch, whatever member it names.
    if epoch < 0 {
        match groups.commit_as(group, None, offsets).await {
            Err(Failure::Refused(Refusal::HasMembers)) => {}
            stored => return stored.map_err(group_code),
        }
    }
    let stored = groups.commit_as(group, Some(claim), offsets).await;
    stored.map_err(|failure| match group_code(failure) {
        ResponseError::GroupIdNotFound if call.version() < 9 => ResponseError::IllegalGeneration,
        ResponseError::InconsistentGroupProtocol => ResponseError::UnsupportedVersion,
        other => other,
    })
}

/// A member of the consumer protocol that names itself gets offsets only in its present epoch.
async fn check_member(
    call: &Call,
    group: &str,
    member: Option<&str>,
    epoch: i32,
) -> Result<(), ResponseError> {
    if member.is_none() && epoch < 0 {
        return Ok(());
    }
    let found = call.access.groups().group(group).await;
    let found = found.map_err(group_code)?;
    let Some(group) = found.filter(|it| it.rebalance.is_none()) else {
        return Ok(());
    };
    let member = member.ok_or(ResponseError::UnknownServerError)?;
    let polling = group.members.get(member).and_then(|it| it.polling.as_ref());
    let polling = polling.ok_or(ResponseError::UnknownMemberId)?;
    match epoch == polling.last_epoch && !polling.away {
        true => Ok(()),
        false => Err(group_code(Failure::Refused(polling.stale_refusal()))),
    }
}

/// A group's offsets in the partitions that are named, or all of its offsets.
async fn committed(
    call: &Call,
    asked: OffsetFetchRequestGroup,
    require_stable: bool,
) -> Result<OffsetFetchResponseGroup, Fault> {
    let group = &asked.group_id;
    let member = asked.member_id.as_deref();
    let groups = call.access.groups();
    let found = match check_member(call, group, member, asked.member_epoch).await {
        Ok(()) => groups.group_offsets(group).await.map_err(group_code),
        Err(refused) => Err(refused),
    };
    let mut response = OffsetFetchResponseGroup::default()
        .with_group_id(asked.group_id)
        .with_error_code(code(&found));
    let refusal = found.as_ref().err().copied();
    // Version 1 has no code for the whole group.
    if refusal.is_some() && call.version() >= 2 {
        return Ok(response);
    }
    let stored = answers(found.unwrap_or_default(), require_stable);
    let all = || {
        Vec::from_iter(stored.iter().map(|(name, (id, partitions))| {
            OffsetFetchRequestTopics::default()
                .with_name(text(name))
                .with_topic_id(*id)
                .with_partition_indexes(partitions.keys().copied().collect())
        }))
    };
    let topics = asked.topics.unwrap_or_else(all);
    let names = visible_names(call, &topics).await?;
    for (topic, name) in topics.into_iter().zip(names) {
        let name = refusal.map_or(name, Err);
        // With no error, "no offset" would make a consumer start over.
        let none = no_offset().with_error_code(code(&name));
        let stored = name.ok().and_then(|name| stored.get(&name));
        let partitions = topic.partition_indexes.iter().map(|&index| {
            let answer = stored.and_then(|(_, partitions)| partitions.get(&index));
            answer.unwrap_or(&none).clone().with_partition_index(index)
        });
        let answer = OffsetFetchResponseTopics::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
            .with_topic_id(topic.topic_id);
        response.topics.push(answer);
    }
    Ok(response)
}

/// The name of each topic that the caller may ask about. A topic that is asked for by name need not exist.
async fn visible_names(
    call: &Call,
    topics: &[OffsetFetchRequestTopics],
) -> Result<Vec<Result<String, ResponseError>>, Fault> {
    if call.version() < FIRST_WITH_TOPIC_IDS {
        let visible = |topic: &OffsetFetchRequestTopics| {
            let allowed = call.check(Right::Describe, Resource::Topic, &topic.name);
            allowed.map(|()| topic.name.to_string())
        };
        return Ok(topics.iter().map(visible).collect());
    }
    let named = Vec::from_iter(topics.iter().map(|it| Named("", it.topic_id)));
    let found = call.topics(&named).await?.into_iter();
    let found = found.map(|topic| by_id_if_new(call, topic).map(|it| it.name.clone()));
    Ok(found.collect())
}

/// In the versions that have only ids, even the nil id is an unknown id.
fn by_id_if_new<T>(call: &Call, found: Result<T, ResponseError>) -> Result<T, ResponseError> {
    found.map_err(|code| match code {
        ResponseError::UnknownTopicOrPartition if call.version() >= FIRST_WITH_TOPIC_IDS => {
            ResponseError::UnknownTopicId
        }
        other => other,
    })
}

/// Fails if the group would refuse to delete any offset, whatever its topic.
fn check_forgetting(group: Option<Description>) -> Result<(), ResponseError> {
    let group = group.ok_or(ResponseError::GroupIdNotFound)?;
    match group.rebalance {
        Some(rebalance) if group.member_count > 0 && !rebalance.is_of_consumers() => {
            Err(ResponseError::NonEmptyGroup)
        }
        _ => Ok(()),
    }
}

fn no_offset() -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default().with_committed_offset(-1)
}

fn answers(offsets: GroupOffsets, require_stable: bool) -> Answers {
    let committed = offsets.committed.into_iter().chain(offsets.negative);
    let committed = committed.map(|offset| {
        let answer = OffsetFetchResponsePartitions::default()
            .with_committed_offset(offset.negative.unwrap_or(offset.offset as i64))
            .with_committed_leader_epoch(offset.leader_epoch.unwrap_or(-1))
            .with_metadata(Some(text(offset.metadata)));
        (offset.partition, answer)
    });
    let unstable = no_offset().with_error_code(ResponseError::UnstableOffsetCommit.code());
    let pending = offsets.pending.into_iter().filter(|_| require_stable);
    let pending = pending.map(|it| (it.partition, unstable.clone()));
    let mut answers = Answers::new();
    for (TopicPartition { topic, partition }, answer) in committed.chain(pending) {
        let (id, partitions) = answers.entry(topic.name).or_default();
        *id = topic.id.map(|id| id.0).unwrap_or_default();
        partitions.insert(partition as i32, answer);
    }
    answers
}

/// Whether the group's refusal of the whole commit replaces this code of one partition.
fn is_up_to_group(code: i16) -> bool {
    code == 0 || code == ResponseError::OffsetMetadataTooLarge.code()
}

/// Reads one partition's index, offset, leader epoch and metadata from a commit request.
pub fn offset(
    topic: &Topic,
    (index, offset, epoch, metadata): (i32, i64, i32, &Option<StrBytes>),
) -> Result<GroupOffset, ResponseError> {
    let metadata = metadata.as_deref().unwrap_or_default();
    if metadata.len() > MAX_METADATA_BYTES {
        return Err(ResponseError::OffsetMetadataTooLarge);
    }
    Ok(GroupOffset {
        partition: TopicPartition {
            topic: exactly(topic),
            partition: partition_of(topic, index)?,
        },
        offset: offset.try_into().unwrap_or(0),
        negative: Some(offset).filter(|&offset| offset < 0),
        metadata: metadata.into(),
        leader_epoch: Some(epoch).filter(|&epoch| epoch >= 0),
    })
}
