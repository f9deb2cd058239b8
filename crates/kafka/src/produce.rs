//! Writes, and the ids that make them safe to repeat. `answer` tells the client what became of each batch.

pub mod answer;

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::TopicProduceResponse;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProduceRequest};
use millrace_broker::{Error, ErrorKind, KafkaWrite, Payload, Pipelining, Write, Written};
use millrace_metrics::METRICS;
use millrace_record::{Batch, Compression};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use self::answer::TopicWrite;
use crate::call::{Call, Named, exactly, partition_of};
use crate::codes::{Refused, code, of_partition, text};
use crate::fault::Fault;
use crate::frame::Pending;
use crate::produce::answer::answer_writes;
use crate::transactions::{init_transactional, protocol};

/// The bounds on a request's timeout. A shorter timeout would leave the outcome of healthy writes unknown.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_TIMEOUT: Duration = Duration::from_secs(300);
/// The least timeout for a request whose own timeout Kafka would ignore.
const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

fn asked_of(request: &ProduceRequest) -> KafkaWrite {
    let acks_all = request.acks == -1;
    let given = Duration::from_millis(request.timeout_ms.max(0) as u64);
    let least = match acks_all && !given.is_zero() {
        true => MIN_TIMEOUT,
        false => USUAL_TIMEOUT,
    };
    KafkaWrite {
        timeout: given.clamp(least, MAX_TIMEOUT),
        acks_all,
    }
}

/// Makes the checks that Kafka makes before it finds a batch's partition. Returns whether the batch is transactional.
fn screen(records: &Bytes, version: i16, has_transactional_id: bool) -> Result<bool, Refused> {
    let refuse = |code, why| Err(Refused::new(code, why));
    let Some(&[.., a, b, c, d, _, _, _, _, magic]) = records.first_chunk::<17>() else {
        return refuse(ResponseError::InvalidRecord, "there is no batch; send one");
    };
    let length = i32::from_be_bytes([a, b, c, d]);
    // No record of any format is shorter.
    if length < 14 || magic > 2 {
        return refuse(ResponseError::CorruptMessage, "these bytes are not a batch");
    }
    if magic < 2 || length as usize + 12 != records.len() {
        let why = "send exactly one whole batch for a partition, in Kafka's v2 format";
        return refuse(ResponseError::InvalidRecord, why);
    }
    match Batch::from_trusted(records.clone()) {
        Ok(batch) if version < 7 && batch.compression() == Compression::Zstd => {
            let why = "zstd needs version 7 of Produce; use a later client, or another codec";
            refuse(ResponseError::UnsupportedCompressionType, why)
        }
        Ok(batch) if batch.is_transactional() && !has_transactional_id => {
            let why = "the batch is transactional; give the request its transactional id";
            refuse(ResponseError::TransactionalIdAuthorizationFailed, why)
        }
        // The broker says what else is wrong with the batch.
        parsed => Ok(parsed.is_ok_and(|batch| batch.is_transactional())),
    }
}

/// Whatever `acks` is, a batch is acknowledged only once a majority has fsynced it.
pub async fn produce(call: Call, request: ProduceRequest) -> Result<Pending, Fault> {
    let named = request.topic_data.iter();
    let named = Vec::from_iter(named.map(|it| Named(&it.name, it.topic_id)));
    let topics = call.topics(&named).await?;
    let asked = asked_of(&request);
    let id = request.transactional_id;
    let deadline = Instant::now() + asked.timeout;
    let mut writes = Vec::new();
    for (data, topic) in request.topic_data.into_iter().zip(topics) {
        let mut partitions = Vec::new();
        let mut batches = Vec::new();
        let mut is_transactional = false;
        for data in data.partition_data {
            let records = data.records.unwrap_or_default();
            let hand_over = || -> Result<(), Refused> {
                partition_of(topic.as_ref().map_err(|&code| code)?, data.index)?;
                let is_part = screen(&records, call.version(), id.is_some())?;
                if !(-1..=1).contains(&request.acks) {
                    return Err(ResponseError::InvalidRequiredAcks.into());
                }
                let led = call.led(&topic, data.index, -1);
                if let (Err(_), Ok(topic)) = (&led, &topic) {
                    call.access
                        .topics()
                        .hurry_election(topic, data.index as u32);
                }
                batches.push((led?.partition, records));
                is_transactional |= is_part;
                Ok(())
            };
            partitions.push((data.index, hand_over()));
        }
        let mut written = None;
        if let Some(topic) = topic.as_ref().ok().filter(|_| !batches.is_empty()) {
            let transaction = id.as_ref().filter(|_| is_transactional);
            let write = Write {
                topic: exactly(topic),
                layout_epoch: None,
                kafka: Some(asked),
                ordering: None,
                transaction: transaction.map(|id| (id.to_string(), protocol(&call, 12))),
                payload: Payload::Batches(batches),
            };
            written = Some(place(&call, write, deadline).await);
        }
        // A copy, so that the answer does not keep the request's frame.
        let response = TopicProduceResponse::default().with_name(text(data.name.as_str()));
        writes.push(TopicWrite {
            response: response.with_topic_id(data.topic_id),
            topic: topic.ok(),
            partitions,
            written,
        });
    }
    Ok(answer_writes(call, writes, request.acks != 0).boxed())
}

/// The write goes on in a task of its own, which frees the write's memory budget even if the client reads no answers.
async fn place(
    call: &Call,
    write: Write,
    deadline: Instant,
) -> Result<AbortOnDropHandle<Written>, Error> {
    let placing = call.access.records().produce(write, Pipelining::InStream);
    let placed = timeout_at(deadline, placing).await.unwrap_or_else(|_| {
        METRICS.refused_writes.inc();
        let message = "this node had no memory budget for the write within its timeout; send less, or see `millrace cluster status`";
        Err(Error::new(ErrorKind::Overloaded, message))
    });
    match placed {
        Ok(outcome) => Ok(AbortOnDropHandle::new(tokio::spawn(outcome))),
        Err(error) => {
            if error.kind == ErrorKind::Overloaded {
                call.client.writes.lock().overload = Some(error.clone());
            }
            Err(error)
        }
    }
}

pub async fn init_producer_id(
    call: &Call,
    request: InitProducerIdRequest,
) -> Result<InitProducerIdResponse, Fault> {
    let given = match &request.transactional_id {
        _ if (request.producer_id.0 == -1) != (request.producer_epoch == -1) => {
            Err(ResponseError::InvalidRequest)
        }
        Some(id) => {
            let holder = init_transactional(call, id, &request).await;
            holder.map(|holder| (holder.producer_id, holder.epoch))
        }
        None => match call.access.records().new_producer_id().await {
            Ok(id) => Ok((id, 0)),
            Err(error) if error.is_denial() => Err(of_partition(&error)),
            Err(_) => Err(ResponseError::CoordinatorLoadInProgress),
        },
    };
    let (id, epoch) = given.unwrap_or((-1, -1));
    Ok(InitProducerIdResponse::default()
        .with_error_code(code(&given))
        .with_producer_id(id.into())
        .with_producer_epoch(epoch))
}
