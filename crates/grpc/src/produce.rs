//! Writes, one at a time or pipelined. A stream's writes keep their order through an ordering queue.

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use millrace_broker::transactions::TransactionProtocol;
use millrace_broker::{
    Access, Error, OrderingQueue, Payload, Pipelining, ReceiveBudget, Records, Resource, Right,
    Write, Written,
};
use millrace_proto::v1::{
    ProduceRequest, ProduceResponse, ProduceResult, ProduceStreamRequest, ProduceStreamResponse,
    Producer, produce_result, produce_stream_response,
};
use millrace_record::ProducerStamp;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::streams::Messages;
use crate::{convert, wire};

/// Requests of one stream that may be unanswered.
const MAX_PIPELINED: usize = 1024;
/// Roughly what a write's finished task takes until its answer is sent.
const ANSWER_BYTES: usize = 2 << 10;

pub async fn once(access: &Access, request: ProduceRequest) -> Result<ProduceResponse, Error> {
    let write = write(request, None)?;
    let placed = access.records().produce(write, Pipelining::Alone).await?;
    let written = placed.await;
    let results = written.results.iter();
    let errors: Option<Vec<_>> = results.map(|batch| batch.result.as_ref().err()).collect();
    // One error stands for all batches, so it must not say that nothing was stored if another batch is in doubt.
    let errors = errors.into_iter().flatten();
    match errors.min_by_key(|error| !error.outcome_unknown()) {
        Some(error) => Err(error.clone()),
        None => Ok(response(written)),
    }
}

pub fn stream(
    access: Access,
    receive_budget: ReceiveBudget,
    mut requests: Messages<ProduceStreamRequest>,
) -> impl Stream<Item = Result<ProduceStreamResponse, Status>> {
    let (answers, in_order) = mpsc::channel(MAX_PIPELINED);
    let unread = receive_budget.unread();
    let reading = tokio::spawn(async move {
        let unread = receive_budget.unread();
        let mut revocation = access.revocation();
        let ordering = OrderingQueue::default();
        while let Ok(place) = answers.reserve().await {
            let message = tokio::select! {
                biased;
                lack = revocation.happens() => Err(convert::status(lack)),
                message = requests.try_next() => message,
            };
            let request = match message {
                Ok(Some(message)) => message.request.unwrap_or_default(),
                Ok(None) => break,
                Err(broken) => return place.send(Err(wire::explain(broken))),
            };
            let topic = request.topic.clone();
            let placing = async {
                let write = write(request, Some(ordering.clone()))?;
                access.records().produce(write, Pipelining::InStream).await
            };
            let outcome = unread.excusing(placing).await;
            if outcome.is_ok() {
                revocation.add(Right::Write, Resource::Topic, &topic);
            }
            let receive_budget = receive_budget.clone();
            // A task of its own frees the write's memory budget even if the client reads no answers.
            place.send(Ok(match outcome {
                Ok(outcome) => {
                    let counted =
                        outcome.map(move |it| (receive_budget.hold(answer_bytes(&it)), it));
                    Ok(AbortOnDropHandle::new(tokio::spawn(counted)))
                }
                Err(refusal) => Err((receive_budget.hold(ANSWER_BYTES), refusal)),
            }));
        }
    });
    let pending = stream::unfold(
        (in_order, AbortOnDropHandle::new(reading)),
        |(mut in_order, reading)| async { Some((in_order.recv().await?, (in_order, reading))) },
    );
    pending.then(move |outcome| {
        let unread = unread.clone();
        async move {
            let result = match outcome? {
                Ok(outcome) => {
                    let stored = unread.excusing(outcome).await;
                    let (_counted, written) =
                        stored.map_err(|_| Status::unavailable("this node is stopping"))?;
                    produce_stream_response::Result::Response(response(written))
                }
                Err((_counted, refusal)) => {
                    produce_stream_response::Result::Error(convert::error(refusal))
                }
            };
            Ok(ProduceStreamResponse {
                result: Some(result),
            })
        }
    })
}

fn answer_bytes(written: &Written) -> usize {
    let results = written.results.iter();
    let indexes = results.map(|it| size_of_val(&it.record_indexes[..]));
    ANSWER_BYTES + size_of_val(&written.results[..]) + indexes.sum::<usize>()
}

fn write(request: ProduceRequest, ordering: Option<OrderingQueue>) -> Result<Write, Error> {
    let records = request.records;
    let batches = request.batches;
    let partition = request.partition;
    let producer = request.producer;
    let payload = if batches.is_empty() {
        let has_own_timestamps = records.iter().all(|it| it.timestamp.is_some());
        Payload::Records(Records {
            records: convert::read_records(records),
            partition,
            producer: producer.map(stamp).transpose()?,
            has_own_timestamps,
        })
    } else if records.is_empty() && partition.is_none() && producer.is_none() {
        let batches = batches.into_iter().map(|it| (it.partition, it.batch));
        Payload::Batches(batches.collect())
    } else {
        return Err(Error::invalid(
            "a request with batches cannot have records, a partition or a producer; send one kind or the other",
        ));
    };
    let transactional_id = request.transactional_id;
    Ok(Write {
        topic: convert::topic_name(request.topic, &request.topic_id)?,
        layout_epoch: convert::given(request.layout_epoch),
        kafka: None,
        ordering,
        transaction: (!transactional_id.is_empty())
            .then_some((transactional_id, TransactionProtocol::Grpc)),
        payload,
    })
}

pub fn stamp(producer: Producer) -> Result<ProducerStamp, Error> {
    let id = producer.id;
    match (id, producer.epoch.try_into(), producer.sequence.try_into()) {
        (1.., Ok(epoch), Ok(sequence)) => Ok(ProducerStamp {
            id,
            epoch,
            sequence,
        }),
        _ => Err(Error::invalid(
            "a producer needs an id from CreateProducer or InitProducer, an epoch up to 32767 and a sequence below 2^31",
        )),
    }
}

fn response(written: Written) -> ProduceResponse {
    let results = written.results.into_iter().map(|batch| ProduceResult {
        partition: batch.partition,
        record_indexes: batch.record_indexes,
        result: Some(match batch.result {
            Ok(offset) => produce_result::Result::BaseOffset(offset),
            Err(error) => produce_result::Result::Error(convert::error(error)),
        }),
    });
    ProduceResponse {
        results: results.collect(),
        layout_epoch: written.layout_epoch,
    }
}
