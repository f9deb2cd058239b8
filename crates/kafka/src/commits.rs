//! Commits, reads and deletes a group's offsets, under either protocol or none.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    GroupId, OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::groups::{Failure, GroupOffset, MAX_METADATA_BYTES, Refusal, TopicPartition};
use millrace_broker::{Resource, Right, Topic};

use crate::call::{Call, Named, exactly, partition_of, text};
use crate::classic::claim;
use crate::codes::{code, group_code};
use crate::frame::Fault;

impl Call {
    pub async fn offset_commit(
        &self,
        request: OffsetCommitRequest,
    ) -> Result<OffsetCommitResponse, Fault> {
        let named: Vec<_> = request
            .topics
            .iter()
            .map(|it| Named::name(&it.name))
            .collect();
        let may_commit = self
            .require(Right::Read, Resource::Group, &request.group_id)
            .map_err(|it| it.0);
        let (mut response, mut offsets) = (OffsetCommitResponse::default(), Vec::new());
        for (asked, topic) in request.topics.iter().zip(self.topics(&named).await?) {
            let topic = may_commit.and_then(|()| self.readable(topic));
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
            let topic = OffsetCommitResponseTopic::default().with_name(asked.name.clone());
            response
                .topics
                .push(topic.with_partitions(partitions.collect()));
        }
        if offsets.is_empty() {
            return Ok(response);
        }
        let (epoch, instance) = (
            request.generation_id_or_member_epoch,
            request.group_instance_id.as_ref(),
        );
        let claim = (epoch >= 0).then(|| claim(&request.member_id, instance, epoch));
        let stored = self
            .access
            .commit_as(&request.group_id, claim, &offsets)
            .await;
        let stored = stored.map_err(|failure| match group_code(failure) {
            ResponseError::NonEmptyGroup => ResponseError::UnknownMemberId,
            other => other,
        });
        let partitions = response
            .topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions);
        for (index, partition) in partitions.filter(|it| it.error_code == 0).enumerate() {
            partition.error_code = match &stored {
                Ok(stored) if !stored[index] => {
                    group_code(Failure::Refused(Refusal::NotOwner)).code()
                }
                stored => code(stored),
            };
        }
        Ok(response)
    }

    pub async fn offset_fetch(
        &self,
        request: OffsetFetchRequest,
    ) -> Result<OffsetFetchResponse, Fault> {
        let mut response = OffsetFetchResponse::default();
        if self.version() >= 8 {
            let mut seen = HashSet::new();
            for asked in request.groups {
                let topics = asked.topics.map(|all| {
                    all.into_iter()
                        .map(|it| (it.name, it.partition_indexes))
                        .collect()
                });
                // A repeat of "everything" would make a small request cost much.
                if seen.insert(asked.group_id.clone()) {
                    response.groups.push(
                        self.committed(asked.group_id, topics, request.require_stable)
                            .await,
                    );
                }
            }
            return Ok(response);
        }
        let topics = request.topics.map(|all| {
            all.into_iter()
                .map(|it| (it.name, it.partition_indexes))
                .collect()
        });
        let group = self
            .committed(request.group_id, topics, request.require_stable)
            .await;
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
        &self,
        request: OffsetDeleteRequest,
    ) -> Result<OffsetDeleteResponse, Fault> {
        let named: Vec<_> = request
            .topics
            .iter()
            .map(|it| Named::name(&it.name))
            .collect();
        let mut response = OffsetDeleteResponse::default();
        for (asked, topic) in request.topics.iter().zip(self.topics(&named).await?) {
            let find = |index| topic.clone().and_then(|topic| partition_of(&topic, index));
            let indexes = || asked.partitions.iter().map(|it| it.partition_index);
            let known = indexes().flat_map(find).collect();
            let forgotten = self
                .access
                .forget_offsets(&request.group_id, &asked.name, known)
                .await;
            let forgotten = forgotten.map_err(group_code);
            if forgotten.is_err_and(|code| {
                !matches!(
                    code,
                    ResponseError::GroupSubscribedToTopic | ResponseError::TopicAuthorizationFailed
                )
            }) {
                return Ok(OffsetDeleteResponse::default().with_error_code(code(&forgotten)));
            }
            let partitions = indexes().map(|index| {
                let partition =
                    OffsetDeleteResponsePartition::default().with_partition_index(index);
                partition.with_error_code(code(&find(index).and(forgotten)))
            });
            let topic = OffsetDeleteResponseTopic::default().with_name(asked.name.clone());
            response
                .topics
                .push(topic.with_partitions(partitions.collect()));
        }
        Ok(response)
    }

    pub fn readable(
        &self,
        topic: Result<Arc<Topic>, ResponseError>,
    ) -> Result<Arc<Topic>, ResponseError> {
        self.require(Right::Read, Resource::Topic, &topic.clone()?.name)
            .map_err(|it| it.0)
            .and(topic)
    }

    /// A group's offsets in the partitions that are named, or all that it has.
    async fn committed(
        &self,
        group: GroupId,
        named: Option<Vec<(TopicName, Vec<i32>)>>,
        require_stable: bool,
    ) -> OffsetFetchResponseGroup {
        let found = self.access.group_offsets(&group).await.map_err(group_code);
        let (error_code, mut stored) = (code(&found), BTreeMap::<_, BTreeMap<_, _>>::new());
        let (found, none) = (
            found.unwrap_or_default(),
            OffsetFetchResponsePartitions::default().with_committed_offset(-1),
        );
        let committed = found.committed.into_iter().map(|offset| {
            let answer = OffsetFetchResponsePartitions::default()
                .with_committed_offset(offset.offset as i64)
                .with_committed_leader_epoch(offset.leader_epoch.unwrap_or(-1))
                .with_metadata(Some(text(offset.metadata)));
            (offset.partition, answer)
        });
        let unstable = none
            .clone()
            .with_error_code(ResponseError::UnstableOffsetCommit.code());
        let pending = found
            .pending
            .into_iter()
            .filter(|_| require_stable)
            .map(|it| (it.partition, unstable.clone()));
        for (TopicPartition { topic, partition }, answer) in committed.chain(pending) {
            stored
                .entry(topic.name)
                .or_default()
                .insert(partition as i32, answer);
        }
        let all = || {
            stored
                .iter()
                .map(|(name, it)| (text(name), it.keys().copied().collect()))
                .collect()
        };
        let topics = named
            .unwrap_or_else(all)
            .into_iter()
            .map(|(name, indexes)| {
                // "No offset" would make a consumer start over.
                let seen = || {
                    self.require(Right::Describe, Resource::Topic, &name)
                        .map_err(|it| it.0)
                };
                let none = none.clone().with_error_code(if error_code == 0 {
                    code(&seen())
                } else {
                    error_code
                });
                let stored = stored.get(name.as_str());
                let answer = |index| {
                    stored
                        .and_then(|it| it.get(&index))
                        .unwrap_or(&none)
                        .clone()
                        .with_partition_index(index)
                };
                let partitions = indexes.into_iter().map(answer).collect();
                OffsetFetchResponseTopics::default()
                    .with_name(name)
                    .with_partitions(partitions)
            });
        let response = OffsetFetchResponseGroup::default().with_group_id(group);
        response
            .with_error_code(error_code)
            .with_topics(topics.collect())
    }
}

/// One partition's index, offset, leader epoch and metadata in a request.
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
        offset: offset
            .try_into()
            .map_err(|_| ResponseError::OffsetOutOfRange)?,
        metadata: metadata.into(),
        leader_epoch: Some(epoch).filter(|&epoch| epoch >= 0),
    })
}
