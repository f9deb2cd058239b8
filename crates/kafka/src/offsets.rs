//! Finds offsets by position, by time and by leader epoch.

use std::collections::HashMap;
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
use millrace_broker::{Isolation, Target, Topic};

use crate::call::{Call, Led, Named, exactly, isolation};
use crate::codes::{code, of_partition};
use crate::fault::Fault;

/// Partitions that one request asks at once.
const CONCURRENT_PARTITIONS: usize = 128;

type Lookup = Result<Arc<Topic>, ResponseError>;

/// What a request's timestamp stands for. Nothing is in remote storage, so a search for that has no target.
fn target(timestamp: i64, version: i16) -> Result<Option<Target>, ResponseError> {
    Ok(match (timestamp, version) {
        (0.., _) => Some(Target::Time(timestamp)),
        (-1, _) => Some(Target::End),
        // The earliest, and the earliest that is not in remote storage.
        (-2, _) | (-4, 8..) => Some(Target::Start),
        (-3, 7..) => Some(Target::Latest),
        // The latest in remote storage, and the earliest that is on its way there.
        (-5, 9..) | (-6, 11..) => None,
        _ => return Err(ResponseError::UnsupportedVersion),
    })
}

pub async fn list_offsets(
    call: &Call,
    request: ListOffsetsRequest,
) -> Result<ListOffsetsResponse, Fault> {
    let named = Vec::from_iter(request.topics.iter().map(|it| Named::name(&it.name)));
    let topics = call.topics(&named).await?;
    let mut response = ListOffsetsResponse::default();
    let mut mentions = HashMap::<_, usize>::new();
    for topic in &request.topics {
        for asked in &topic.partitions {
            let key = (topic.name.clone(), asked.partition_index);
            *mentions.entry(key).or_default() += 1;
        }
    }
    for (mut asked, topic) in request.topics.into_iter().zip(topics) {
        // A partition that is named twice is answered once.
        let partitions = std::mem::take(&mut asked.partitions).into_iter();
        let partitions = Vec::from_iter(partitions.filter_map(|partition| {
            let count = mentions.remove(&(asked.name.clone(), partition.partition_index))?;
            let isolation = match (count, request.isolation_level) {
                (2.., _) => Err(ResponseError::InvalidRequest),
                (_, level @ 0..=1) => Ok(isolation(level)),
                _ => Err(ResponseError::UnknownServerError),
            };
            Some((partition, isolation))
        }));
        if partitions.is_empty() {
            continue;
        }
        let each = stream::iter(partitions)
            .map(|(asked, isolation)| list_offset(call, &topic, asked, isolation));
        let partitions = each.buffered(CONCURRENT_PARTITIONS).collect().await;
        let topic = ListOffsetsTopicResponse::default().with_name(asked.name);
        response.topics.push(topic.with_partitions(partitions));
    }
    Ok(response)
}

pub async fn offset_for_leader_epoch(
    call: &Call,
    request: OffsetForLeaderEpochRequest,
) -> Result<OffsetForLeaderEpochResponse, Fault> {
    let named = Vec::from_iter(request.topics.iter().map(|it| Named::name(&it.topic)));
    let topics = call.topics(&named).await?;
    let mut response = OffsetForLeaderEpochResponse::default();
    for (asked, topic) in request.topics.into_iter().zip(topics) {
        let each = stream::iter(asked.partitions).map(|asked| epoch_end(call, &topic, asked));
        let partitions = each.buffered(CONCURRENT_PARTITIONS).collect().await;
        let topic = OffsetForLeaderTopicResult::default().with_topic(asked.topic);
        response.topics.push(topic.with_partitions(partitions));
    }
    Ok(response)
}

async fn list_offset(
    call: &Call,
    topic: &Lookup,
    asked: ListOffsetsPartition,
    isolation: Result<Isolation, ResponseError>,
) -> ListOffsetsPartitionResponse {
    let found = async {
        let isolation = isolation?;
        let target = target(asked.timestamp, call.version())?;
        let led = call.led(topic, asked.partition_index, asked.current_leader_epoch)?;
        let Some(target) = target else {
            return Ok(None);
        };
        let records = call.access.records();
        let topic = exactly(&led.topic);
        let found = records.find_offsets(&topic, vec![led.partition], target, isolation);
        let found = found.await.and_then(|mut it| it.remove(0).1);
        let found = found.map_err(|error| of_partition(&error))?;
        let is_answer = found.timestamp.is_some() || matches!(target, Target::Start | Target::End);
        // A client commits this epoch with the offset, and librdkafka then commits no record of a lower epoch.
        let term = match target {
            Target::End => None,
            _ => records.term_at(&led.topic, led.partition, found.offset),
        };
        Ok(is_answer.then_some((found, term.map_or(led.epoch, |term| term as i32))))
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
        .with_leader_epoch(if call.version() >= 4 { epoch } else { -1 })
}

/// The last leader epoch up to `epoch` that has records or is the present epoch, with its end offset.
/// `None` if `epoch` is negative or has not begun.
pub async fn end_of_epoch(
    call: &Call,
    led: &Led,
    epoch: i32,
) -> Result<Option<(i32, i64)>, ResponseError> {
    if !(0..=led.epoch).contains(&epoch) {
        return Ok(None);
    }
    let records = call.access.records();
    let found = records.term_end(&led.topic, led.partition, epoch as u64);
    let (term, end) = found.await.map_err(|error| of_partition(&error))?;
    let is_present = epoch == led.epoch;
    let last = if is_present { epoch } else { term as i32 };
    Ok(Some((last, end as i64)))
}

async fn epoch_end(call: &Call, topic: &Lookup, asked: OffsetForLeaderPartition) -> EpochEndOffset {
    let found = async {
        let led = call.led(topic, asked.partition, asked.current_leader_epoch)?;
        end_of_epoch(call, &led, asked.leader_epoch).await
    };
    let found = found.await;
    let (epoch, end) = found.ok().flatten().unwrap_or((-1, -1));
    EpochEndOffset::default()
        .with_partition(asked.partition)
        .with_error_code(code(&found))
        .with_leader_epoch(epoch)
        .with_end_offset(end)
}
