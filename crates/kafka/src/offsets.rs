//! Finds offsets by position, by time and by leader epoch.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use millrace_broker::{Found, Isolation, Target, Topic};

use crate::call::{Call, Named, exactly, isolation};
use crate::codes::{code, of_partition};
use crate::frame::Fault;

/// Partitions that one request asks at once.
const CONCURRENT_PARTITIONS: usize = 128;

type Lookup = Result<Arc<Topic>, ResponseError>;

impl Call {
    pub async fn list_offsets(
        &self,
        request: ListOffsetsRequest,
    ) -> Result<ListOffsetsResponse, Fault> {
        let named: Vec<_> = request
            .topics
            .iter()
            .map(|it| Named::name(&it.name))
            .collect();
        let (topics, mut response) = (self.topics(&named).await?, ListOffsetsResponse::default());
        let isolation = isolation(request.isolation_level);
        for (asked, topic) in request.topics.into_iter().zip(topics) {
            let each = stream::iter(asked.partitions)
                .map(|asked| self.list_offset(&topic, asked, isolation));
            let partitions = each.buffered(CONCURRENT_PARTITIONS).collect().await;
            let topic = ListOffsetsTopicResponse::default().with_name(asked.name);
            response.topics.push(topic.with_partitions(partitions));
        }
        Ok(response)
    }

    pub async fn offset_for_leader_epoch(
        &self,
        request: OffsetForLeaderEpochRequest,
    ) -> Result<OffsetForLeaderEpochResponse, Fault> {
        let named: Vec<_> = request
            .topics
            .iter()
            .map(|it| Named::name(&it.topic))
            .collect();
        let (topics, mut response) = (
            self.topics(&named).await?,
            OffsetForLeaderEpochResponse::default(),
        );
        for (asked, topic) in request.topics.into_iter().zip(topics) {
            let each = stream::iter(asked.partitions).map(|asked| self.epoch_end(&topic, asked));
            let partitions = each.buffered(CONCURRENT_PARTITIONS).collect().await;
            let topic = OffsetForLeaderTopicResult::default().with_topic(asked.topic);
            response.topics.push(topic.with_partitions(partitions));
        }
        Ok(response)
    }

    async fn list_offset(
        &self,
        topic: &Lookup,
        asked: ListOffsetsPartition,
        isolation: Isolation,
    ) -> ListOffsetsPartitionResponse {
        let found = async {
            let led = self.led(topic, asked.partition_index, asked.current_leader_epoch)?;
            let target = match asked.timestamp {
                -1 => Target::End,
                // The earliest, and the earliest that is not in remote storage.
                -2 | -4 => Target::Start,
                -3 => Target::Latest,
                // The latest in remote storage.
                -5 => return Ok(None),
                ..0 => return Err(ResponseError::UnsupportedVersion),
                timestamp => Target::Time(timestamp),
            };
            let topic = exactly(&led.topic);
            let found = self
                .access
                .find_offsets(&topic, vec![led.partition], target, isolation)
                .await;
            let found: Found = found
                .and_then(|mut it| it.remove(0).1)
                .map_err(|it| of_partition(&it))?;
            let is_answer =
                found.timestamp.is_some() || matches!(target, Target::Start | Target::End);
            Ok(is_answer.then_some((found, led.epoch)))
        };
        let found = found.await;
        let response =
            ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
        let Ok(Some((found, epoch))) = found else {
            return response.with_error_code(code(&found));
        };
        response
            .with_offset(found.offset as i64)
            .with_timestamp(found.timestamp.unwrap_or(-1))
            // No later leader can have cut the log before an offset that is in it now, which is all that clients check.
            .with_leader_epoch(if self.version() >= 4 { epoch } else { -1 })
    }

    async fn epoch_end(&self, topic: &Lookup, asked: OffsetForLeaderPartition) -> EpochEndOffset {
        let found = async {
            let led = self.led(topic, asked.partition, asked.current_leader_epoch)?;
            if !(0..=led.epoch).contains(&asked.leader_epoch) {
                return Ok((-1, -1));
            }
            let found = self
                .access
                .term_end(&led.topic, led.partition, asked.leader_epoch as u64)
                .await;
            let (term, end) = found.map_err(|error| of_partition(&error))?;
            Ok((
                if asked.leader_epoch == led.epoch {
                    led.epoch
                } else {
                    term as i32
                },
                end as i64,
            ))
        };
        let found = found.await;
        let (epoch, end) = found.unwrap_or((-1, -1));
        EpochEndOffset::default()
            .with_partition(asked.partition)
            .with_error_code(code(&found))
            .with_leader_epoch(epoch)
            .with_end_offset(end)
    }
}
