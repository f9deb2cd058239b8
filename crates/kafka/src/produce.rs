//! Writes, and the ids that make them safe to repeat.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{
    InitProducerIdRequest, InitProducerIdResponse, ProduceRequest, ProduceResponse,
};
use millrace_broker::transactions::Epochs;
use millrace_broker::{Error, ErrorKind, Payload, Pipelining, Topic, Write, Written};
use millrace_record::{Offset, TopicId};
use tokio_util::task::AbortOnDropHandle;

use crate::apis::Pending;
use crate::call::{Call, Named, exactly, text};
use crate::codes::{Refused, fields, of_partition};
use crate::frame::Fault;

/// The most partitions whose failure a connection remembers.
const MAX_FAILING: usize = 20_000;

/// One topic's share of a request.
struct Share {
    response: TopicProduceResponse,
    topic: Option<Arc<Topic>>,
    /// Each partition, and whether its batch was handed to the broker.
    partitions: Vec<(i32, Result<(), Refused>)>,
    /// In a task of its own, which frees the write's room even if the client reads no answers.
    written: Option<Result<AbortOnDropHandle<Written>, Error>>,
}

impl Call {
    /// Whatever `acks` is, a batch is answered for only once a majority has synced it.
    pub async fn produce(self, request: ProduceRequest) -> Result<Pending, Fault> {
        let named: Vec<_> = request
            .topic_data
            .iter()
            .map(|it| Named(&it.name, it.topic_id))
            .collect();
        let topics = self.topics(&named).await?;
        let epochs = if self.version() >= 12 {
            Epochs::PerTransaction
        } else {
            Epochs::PerProducer
        };
        let transaction = request
            .transactional_id
            .as_ref()
            .map(|id| (id.to_string(), epochs));
        let allowed = match request.acks {
            -1..=1 => Ok(()),
            _ => Err(Refused::from(ResponseError::InvalidRequiredAcks)),
        };
        let mut shares = Vec::new();
        for (data, topic) in request.topic_data.into_iter().zip(topics) {
            let (mut partitions, mut batches) = (Vec::new(), Vec::new());
            for data in data.partition_data {
                let led = allowed
                    .clone()
                    .and_then(|()| Ok(self.led(&topic, data.index, -1)?));
                let handed =
                    led.map(|led| batches.push((led.partition, data.records.unwrap_or_default())));
                partitions.push((data.index, handed));
            }
            let mut written = None;
            if let Some(topic) = topic.as_ref().ok().filter(|_| !batches.is_empty()) {
                let write = Write {
                    topic: exactly(topic),
                    layout_epoch: None,
                    is_from_kafka: true,
                    lineup: None,
                    transaction: transaction.clone(),
                    payload: Payload::Batches(batches),
                };
                let placed = self.access.produce(write, Pipelining::InStream).await;
                written = Some(placed.map(|outcome| AbortOnDropHandle::new(tokio::spawn(outcome))));
            }
            // A copy, so that the answer does not keep the request's frame.
            let response = TopicProduceResponse::default().with_name(text(data.name.as_str()));
            shares.push(Share {
                response: response.with_topic_id(data.topic_id),
                topic: topic.ok(),
                partitions,
                written,
            });
        }
        Ok(self.answer(shares, request.acks != 0).boxed())
    }

    pub async fn init_producer_id(
        &self,
        request: InitProducerIdRequest,
    ) -> Result<InitProducerIdResponse, Fault> {
        let response = InitProducerIdResponse::default();
        let refuse = |code: ResponseError| {
            response
                .clone()
                .with_error_code(code.code())
                .with_producer_epoch(-1)
        };
        if let Some(id) = &request.transactional_id {
            return Ok(match self.init_transactional(id, &request).await {
                Ok(holder) => response
                    .with_producer_id(holder.producer_id.into())
                    .with_producer_epoch(holder.epoch),
                Err(code) => refuse(code),
            });
        }
        Ok(match self.access.new_producer_id().await {
            Ok(id) => response.with_producer_id(id.into()),
            Err(error) if matches!(error.kind, ErrorKind::Denied(_)) => {
                refuse(of_partition(&error))
            }
            Err(_) => refuse(ResponseError::CoordinatorLoadInProgress),
        })
    }

    async fn answer(self, shares: Vec<Share>, is_wanted: bool) -> Result<Vec<Bytes>, Fault> {
        let mut response = ProduceResponse::default();
        for mut share in shares {
            let (mut results, append_time_ms, refusal) = match share.written {
                Some(Ok(task)) => {
                    let written = task.await.map_err(io::Error::other)?;
                    (written.results.into_iter(), written.append_time_ms, None)
                }
                refused => (Vec::new().into_iter(), None, refused.and_then(Result::err)),
            };
            for (index, handed) in share.partitions {
                let stored = handed.and_then(|()| {
                    let result = refusal
                        .clone()
                        .map(Err)
                        .or_else(|| Some(results.next()?.result));
                    result
                        .ok_or(ResponseError::RequestTimedOut)?
                        .map_err(refuse)
                });
                let stored = self.remember(
                    share.topic.as_ref().map(|topic| (topic.id, index as u32)),
                    stored,
                );
                if let (Err(Refused(code, _)), false) = (&stored, is_wanted) {
                    // Closing the connection is the only way to make such a client look for the leader again.
                    return Err(
                        Error::invalid(format!("a write without acks failed with {code}")).into(),
                    );
                }
                let (code, message) = fields(&stored);
                let start = share
                    .topic
                    .as_ref()
                    .map_or(0, |it| self.access.known_start(it, index as u32));
                let partition = PartitionProduceResponse::default()
                    .with_index(index)
                    .with_error_code(code)
                    .with_error_message(message)
                    .with_log_append_time_ms(append_time_ms.filter(|_| code == 0).unwrap_or(-1))
                    .with_log_start_offset(start as i64)
                    .with_base_offset(stored.map_or(-1, |offset| offset as i64));
                share.response.partition_responses.push(partition);
            }
            response.responses.push(share.response);
        }
        match is_wanted {
            true => self.seal(&response),
            false => Ok(Vec::new()),
        }
    }

    /// Tells a producer that the partition does not know from one whose first batch has just failed.
    ///
    /// Clients start a new epoch for the one, and send their batches again in order for the other.
    fn remember(
        &self,
        partition: Option<(TopicId, u32)>,
        stored: Result<Offset, Refused>,
    ) -> Result<Offset, Refused> {
        let (Some(partition), mut failing) = (partition, self.client.failing.lock()) else {
            return stored;
        };
        let follows_failure = failing.remove(&partition);
        if stored.is_err() {
            if failing.len() >= MAX_FAILING {
                failing.clear();
            }
            failing.insert(partition);
        }
        stored.map_err(|Refused(code, message)| match code {
            ResponseError::UnknownProducerId if follows_failure => {
                Refused(ResponseError::OutOfOrderSequenceNumber, message)
            }
            code => Refused(code, message),
        })
    }
}

fn refuse(error: Error) -> Refused {
    match error.kind {
        // Its id is not this cluster's.
        ErrorKind::InvalidRequest => Refused::new(ResponseError::InvalidRecord, error),
        _ => Refused::new(of_partition(&error), error),
    }
}
