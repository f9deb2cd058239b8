//! Writers, each of one partition.

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use millrace_client::{ProducerOptions, Record};
use millrace_proto::v1::{self, produce_result};
use millrace_record::{Compression, ProducerStamp};

use super::kafka::topic_name;
use super::*;
use crate::harness::{batch, record, to_partition};
use crate::storm::history::Id;

/// The Rust client, with many records in flight.
pub async fn library(stage: Arc<Stage>, partition: Partition) {
    let client = stage.client("library writer", None);
    let producer = loop {
        match stage
            .library
            .producer(partition.0, ProducerOptions::default())
            .await
        {
            Ok(producer) => break producer,
            Err(_) => pause().await,
        }
    };
    let (mut ids, mut in_flight, mut is_done) = (
        (0..).map(|it| Id(client.number, it)),
        FuturesOrdered::new(),
        false,
    );
    let mut ticks = tokio::time::interval(PAUSE);
    while !(is_done && in_flight.is_empty()) {
        tokio::select! {
            _ = ticks.tick(), if !is_done => for id in ids.by_ref().take(stage.lull(partition).map_or(fastrand::usize(1..4), |_| 0)) {
                let (began, is_calm) = (Instant::now(), stage.calm.is_cancelled());
                let sent = producer.send_to(partition.1, Record::new(id.value(partition))).await;
                in_flight.push_back(async move { (id, began, is_calm, async { sent?.await }.await) });
            },
            Some((id, began, is_calm, outcome)) = in_flight.next() => {
                is_done = (is_done || is_calm) && outcome.is_ok();
                stage.note(client, partition, began, match outcome {
                    Ok(stored) => Told::Stored(id, stored.offset),
                    Err(error) if error.outcome_unknown() => Told::Unknown(id),
                    Err(_) => Told::Refused(id),
                });
            }
        }
    }
}

/// An idempotent Kafka producer, which never gives a batch up. Often it sends its last one again, as if the answer
/// had been lost.
pub async fn kafka(stage: Arc<Stage>, partition: Partition) {
    let (client, mut connection) = (stage.client("Kafka writer", None), stage.connection());
    let producer = loop {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        match connection.ask(&request, 4).await {
            Some(response) if response.error_code == 0 => break response.producer_id.0,
            _ => pause().await,
        }
    };
    let mut numbers = 0..1;
    loop {
        stage.wait_out_lull(partition).await;
        let (began, is_calm) = (Instant::now(), stage.calm.is_cancelled());
        let ids = numbers.clone().map(|number| Id(client.number, number));
        let stamp = ProducerStamp {
            id: producer,
            epoch: 0,
            sequence: numbers.start as i32,
        };
        let batch = batch(
            ids.clone().map(|id| record(id.value(partition))).collect(),
            Compression::None,
            Some(stamp),
        );
        let data = PartitionProduceData::default()
            .with_index(partition.1 as i32)
            .with_records(Some(batch.into_bytes()));
        let topic = TopicProduceData::default()
            .with_name(topic_name(partition))
            .with_partition_data(vec![data]);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_topic_data(vec![topic]);
        let base_offset = loop {
            pause().await;
            let Some(mut response) = connection.ask(&request, 12).await else {
                continue;
            };
            let answer = response.responses.remove(0).partition_responses.remove(0);
            match ResponseError::try_from_code(answer.error_code) {
                None => break answer.base_offset as u64,
                Some(error) if error.is_retriable() => connection.move_on(),
                // No real producer would go on, so the history shows no progress.
                Some(error) => {
                    eprintln!("{client:?} has given up at {error}");
                    return ids
                        .for_each(|id| stage.note(client, partition, began, Told::Unknown(id)));
                }
            }
        };
        for (id, offset) in ids.zip(base_offset..) {
            stage.note(client, partition, began, Told::Stored(id, offset));
        }
        if is_calm {
            return;
        }
        if fastrand::u8(..3) > 0 {
            numbers = numbers.end..numbers.end + fastrand::u32(1..4);
        }
    }
}

/// Generated stubs: no producer id, any node, and one attempt.
pub async fn thin(stage: Arc<Stage>, partition: Partition) {
    let client = stage.client("thin writer", None);
    for id in (0..).map(|number| Id(client.number, number)) {
        stage.wait_out_lull(partition).await;
        let (began, is_calm) = (Instant::now(), stage.calm.is_cancelled());
        let request = to_partition(partition.0, partition.1, vec![record(id.value(partition))]);
        let result = match call(stage.any_node().records().produce(request)).await {
            Some(Ok(mut response)) => response.results.remove(0).result,
            other => other
                .and_then(Result::err)
                .map(produce_result::Result::Error),
        };
        let told = match result {
            Some(produce_result::Result::BaseOffset(offset)) => Told::Stored(id, offset),
            Some(produce_result::Result::Error(it))
                if it.outcome() == v1::Outcome::NothingStored =>
            {
                Told::Refused(id)
            }
            _ => Told::Unknown(id),
        };
        let is_done = is_calm && matches!(told, Told::Stored(..));
        stage.note(client, partition, began, told);
        if is_done {
            return;
        }
        pause().await;
    }
}
