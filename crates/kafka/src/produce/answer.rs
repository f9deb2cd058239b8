//! The response to Produce.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::ProduceResponse;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use millrace_broker::{Error, ErrorKind, Topic, Written};
use millrace_record::NodeId;
use tokio_util::task::AbortOnDropHandle;

use crate::call::{Call, broker_id};
use crate::codes::{Refused, fields, of_write, text};
use crate::fault::Fault;
use crate::metadata::nodes;

/// The most records that one response names as being at fault.
const MAX_RECORD_ERRORS: usize = 2000;

/// One topic's part of a request.
pub struct TopicWrite {
    pub response: TopicProduceResponse,
    pub topic: Option<Arc<Topic>>,
    /// Each partition, and whether its batch was handed to the broker.
    pub partitions: Vec<(i32, Result<(), Refused>)>,
    pub written: Option<Result<AbortOnDropHandle<Written>, Error>>,
}

pub(super) async fn answer_writes(
    call: Call,
    writes: Vec<TopicWrite>,
    is_wanted: bool,
) -> Result<Vec<Bytes>, Fault> {
    let mut response = ProduceResponse::default();
    let mut named = 0;
    let mut leaders = BTreeSet::new();
    for mut write in writes.into_iter().filter(|it| !it.partitions.is_empty()) {
        let (mut results, append_time_ms, refusal) = match write.written {
            Some(Ok(task)) => {
                let written = task.await.map_err(io::Error::other)?;
                (written.results.into_iter(), written.append_time_ms, None)
            }
            refused => (Vec::new().into_iter(), None, refused.and_then(Result::err)),
        };
        let refusal = refusal.map(|error| refuse_whole(&call, error));
        for (index, handed) in write.partitions {
            let mut answer = PartitionProduceResponse::default().with_index(index);
            let handed = handed.and_then(|()| refusal.clone().map_or(Ok(()), Err));
            let has_met_partition = handed.is_ok();
            let mut time_ms = append_time_ms;
            let mut stored = handed.and_then(|()| {
                let batch = results.next().ok_or(RequestTimedOut)?;
                // Kafka tells a repeat the time of its first attempt, also where producers set the timestamps.
                time_ms = batch.first_timestamp.or(time_ms);
                batch.result.map_err(|error| {
                    answer.record_errors = name_records(&error, &mut named);
                    Refused::new(of_write(&error), error)
                })
            });
            if let Some(topic) = &write.topic {
                let partition = index as u32;
                stored = call.client.writes.lock().note(topic.id, partition, stored);
                let code = stored.as_ref().err().map(|it| it.0);
                if has_met_partition && tells_start(code) {
                    answer.log_start_offset =
                        call.access.topics().known_start(topic, partition) as i64;
                }
                if code == Some(NotLeaderOrFollower) && call.version() >= 10 {
                    leaders.extend(name_leader(&call, topic, partition, &mut answer));
                }
            }
            if let (Err(Refused(code, _)), false) = (&stored, is_wanted) {
                // Closing the connection is the only way to make a client without acks look for the leader again.
                let message = format!("a write without acks failed with {code}");
                return Err(Error::invalid(message).into());
            }
            let (code, message) = fields(&stored);
            let answer = answer
                .with_error_code(code)
                .with_error_message(message)
                .with_log_append_time_ms(time_ms.filter(|_| code == 0).unwrap_or(-1))
                .with_base_offset(stored.map_or(-1, |offset| offset as i64));
            write.response.partition_responses.push(answer);
        }
        response.responses.push(write.response);
    }
    if !leaders.is_empty() {
        response.node_endpoints = endpoints(&call, &leaders).await;
    }
    match is_wanted {
        true => call.encode(&response),
        false => Ok(Vec::new()),
    }
}

/// For a write of which no batch has reached its partition.
fn refuse_whole(call: &Call, error: Error) -> Refused {
    let code = match error.kind {
        ErrorKind::TransactionState if call.version() >= 11 => TransactionAbortable,
        ErrorKind::InvalidRequest => InvalidRecord,
        _ => of_write(&error),
    };
    Refused::new(code, error)
}

/// Tells the client which other node leads, so that it need not ask for metadata first. Returns that node.
fn name_leader(
    call: &Call,
    topic: &Topic,
    partition: u32,
    answer: &mut PartitionProduceResponse,
) -> Option<NodeId> {
    let leader = call.access.topics().leader(topic, partition);
    let leader = leader.filter(|it| it.member.node != call.access.cluster().node())?;
    answer.current_leader = LeaderIdAndEpoch::default()
        .with_leader_id(broker_id(leader.member.node))
        .with_leader_epoch(leader.term as i32);
    Some(leader.member.node)
}

async fn endpoints(call: &Call, wanted: &BTreeSet<NodeId>) -> Vec<NodeEndpoint> {
    let nodes = nodes(call).await.into_iter().flatten();
    let nodes = nodes.filter(|(node, _)| wanted.contains(node));
    let endpoints = nodes.map(|(node, (host, port, rack))| {
        NodeEndpoint::default()
            .with_node_id(broker_id(node))
            .with_host(host)
            .with_port(port)
            .with_rack(rack)
    });
    endpoints.collect()
}

/// Whether Kafka gives the partition's first offset along with a batch's outcome.
fn tells_start(failure: Option<ResponseError>) -> bool {
    !matches!(
        failure,
        Some(
            CorruptMessage
                | MessageTooLarge
                | NotLeaderOrFollower
                | UnknownTopicOrPartition
                | KafkaStorageError
        )
    )
}

/// Names the records at fault. `named` counts the records that the whole response has named so far.
fn name_records(error: &Error, named: &mut usize) -> Vec<BatchIndexAndErrorMessage> {
    let indexes = &error.records[..error.records.len().min(MAX_RECORD_ERRORS - *named)];
    *named += indexes.len();
    let each = BatchIndexAndErrorMessage::default()
        .with_batch_index_error_message(Some(text(&error.message)));
    let error_at = |&index| each.clone().with_batch_index(index as i32);
    indexes.iter().map(error_at).collect()
}
