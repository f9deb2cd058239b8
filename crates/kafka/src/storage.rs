//! What this node holds, and the removal of records.

use std::collections::HashSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use millrace_broker::{Isolation, Resource, Right, Target};

use crate::call::{Call, Led, Named, exactly, text};
use crate::codes::{Refused, code, of_partition};
use crate::frame::Fault;

impl Call {
    pub async fn describe_log_dirs(
        &self,
        request: DescribeLogDirsRequest,
    ) -> Result<DescribeLogDirsResponse, Fault> {
        if let Err(Refused(code, _)) = self.require(Right::Describe, Resource::Cluster, "") {
            // Earlier versions have no room for the code, and say it by having no folder.
            return Ok(DescribeLogDirsResponse::default()
                .with_error_code(if self.version() >= 3 { code.code() } else { 0 }));
        }
        let asked = request.topics.iter().flatten();
        let asked = asked.flat_map(|it| {
            it.partitions
                .iter()
                .map(|&index| (it.topic.as_str(), index))
        });
        let asked: HashSet<_> = asked.collect();
        let topics = self.all_topics().await?.into_iter().filter_map(|topic| {
            let is_wanted =
                |&index: &i32| request.topics.is_none() || asked.contains(&(&topic.name, index));
            let partitions = (0..topic.partitions.len() as i32)
                .filter(is_wanted)
                .filter_map(|index| {
                    let bytes = self.access.replica_bytes(&topic, index as u32)?;
                    Some(
                        DescribeLogDirsPartition::default()
                            .with_partition_index(index)
                            .with_partition_size(bytes as i64),
                    )
                });
            let held = DescribeLogDirsTopic::default().with_name(text(&topic.name));
            Some(held.with_partitions(partitions.collect())).filter(|it| !it.partitions.is_empty())
        });
        let folder = DescribeLogDirsResult::default().with_log_dir(text(&self.settings().data_dir));
        Ok(DescribeLogDirsResponse::default()
            .with_results(vec![folder.with_topics(topics.collect())]))
    }

    pub async fn delete_records(
        &self,
        request: DeleteRecordsRequest,
    ) -> Result<DeleteRecordsResponse, Fault> {
        let named: Vec<_> = request
            .topics
            .iter()
            .map(|it| Named::name(&it.name))
            .collect();
        let (topics, mut response) = (self.topics(&named).await?, DeleteRecordsResponse::default());
        for (asked, topic) in request.topics.into_iter().zip(topics) {
            let mut result = DeleteRecordsTopicResult::default().with_name(asked.name);
            for asked in asked.partitions {
                let start = self
                    .trim(self.led(&topic, asked.partition_index, -1), asked.offset)
                    .await;
                let partition = DeleteRecordsPartitionResult::default()
                    .with_partition_index(asked.partition_index);
                result.partitions.push(
                    partition
                        .with_error_code(code(&start))
                        .with_low_watermark(start.unwrap_or(-1)),
                );
            }
            response.topics.push(result);
        }
        Ok(response)
    }

    async fn trim(
        &self,
        led: Result<Led, ResponseError>,
        before: i64,
    ) -> Result<i64, ResponseError> {
        let Led {
            topic, partition, ..
        } = led?;
        let (topic, access) = (exactly(&topic), &self.access);
        let before = match before {
            -1 => {
                let end = access
                    .find_offsets(&topic, vec![partition], Target::End, Isolation::Uncommitted)
                    .await;
                end.and_then(|mut it| it.remove(0).1)
                    .map_err(|it| of_partition(&it))?
                    .offset
            }
            offset => offset
                .try_into()
                .map_err(|_| ResponseError::OffsetOutOfRange)?,
        };
        let start = access.trim(&topic, partition, before).await;
        start
            .map(|start| start as i64)
            .map_err(|error| of_partition(&error))
    }

    /// Moves are the cluster's own business, and no client can ask for one.
    pub async fn list_partition_reassignments(
        &self,
        _: ListPartitionReassignmentsRequest,
    ) -> Result<ListPartitionReassignmentsResponse, Fault> {
        Ok(ListPartitionReassignmentsResponse::default().with_error_message(None))
    }
}
