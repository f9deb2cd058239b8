//! What this node holds, and what is being moved.

use std::collections::HashSet;

use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    DescribeLogDirsRequest, DescribeLogDirsResponse, ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse,
};

use crate::call::{Call, text};
use crate::frame::Fault;

impl Call {
    pub async fn describe_log_dirs(
        &self,
        request: DescribeLogDirsRequest,
    ) -> Result<DescribeLogDirsResponse, Fault> {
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
                    let bytes = self.broker().replica_bytes(&topic, index as u32)?;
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

    /// Replicas do not move.
    pub async fn list_partition_reassignments(
        &self,
        _: ListPartitionReassignmentsRequest,
    ) -> Result<ListPartitionReassignmentsResponse, Fault> {
        Ok(ListPartitionReassignmentsResponse::default().with_error_message(None))
    }
}
