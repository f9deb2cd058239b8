//! Lists and describes transactions, and the producers of partitions.

use std::collections::{BTreeSet, HashSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{self, TopicData};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
    list_transactions_response,
};
use millrace_broker::transactions::{Transaction, TransactionPhase};
use millrace_broker::{Error, ErrorKind, check_name};
use millrace_record::now_ms;

use crate::call::{Call, Named, partition_of};
use crate::codes::{code, of_partition, of_transaction, text};
use crate::commits::readable;
use crate::fault::Fault;

/// Kafka's word for each phase, and the two states that only Kafka has.
const STATES: [(&str, Option<TransactionPhase>); 8] = [
    ("Empty", Some(TransactionPhase::Empty)),
    ("Ongoing", Some(TransactionPhase::Open)),
    ("PrepareCommit", Some(TransactionPhase::Committing)),
    ("PrepareAbort", Some(TransactionPhase::Aborting)),
    ("CompleteCommit", Some(TransactionPhase::Committed)),
    ("CompleteAbort", Some(TransactionPhase::Aborted)),
    ("PrepareEpochFence", None),
    ("Dead", None),
];
/// A response takes no further partition once it describes this many producers.
const MAX_PRODUCERS: usize = 500_000;

fn state(transaction: &Transaction) -> &'static str {
    let state = STATES.iter().find(|it| it.1 == Some(transaction.phase));
    state.map_or("", |it| it.0)
}

/// Clients ask every node, so each node lists the ids that it coordinates.
pub async fn list_transactions(
    call: &Call,
    request: ListTransactionsRequest,
) -> Result<ListTransactionsResponse, Fault> {
    let transactions = call.access.transactions();
    let pattern = request.transactional_id_pattern.as_deref();
    let found = transactions.transactions_led_here(pattern).await;
    let found = found.map_err(|error: Error| match error.kind {
        ErrorKind::InvalidRequest => ResponseError::InvalidRegularExpression,
        _ => of_transaction(&error, false),
    });
    let filters = request.state_filters.iter();
    let unknown = filters.filter(|it| STATES.iter().all(|state| state.0 != it.as_str()));
    let response = ListTransactionsResponse::default()
        .with_error_code(code(&found))
        .with_unknown_state_filters(unknown.cloned().collect());
    let states: HashSet<_> = request.state_filters.iter().map(|it| it.as_str()).collect();
    let producers: HashSet<_> = request.producer_id_filters.iter().map(|it| it.0).collect();
    let is_wanted = |it: &Transaction| {
        (states.is_empty() || states.contains(state(it)))
            && (producers.is_empty() || producers.contains(&it.holder.producer_id))
            && (request.duration_filter < 0
                || now_ms() - it.last_started_ms.unwrap_or(-1) > request.duration_filter)
    };
    let wanted = found.unwrap_or_default().into_iter().filter(is_wanted);
    let listed = wanted.map(|it| {
        list_transactions_response::TransactionState::default()
            .with_transaction_state(state(&it).into())
            .with_producer_id(it.holder.producer_id.into())
            .with_transactional_id(text(it.holder.transactional_id))
    });
    Ok(response.with_transaction_states(listed.collect()))
}

pub async fn describe_transactions(
    call: &Call,
    request: DescribeTransactionsRequest,
) -> Result<DescribeTransactionsResponse, Fault> {
    let mut response = DescribeTransactionsResponse::default();
    for id in BTreeSet::from_iter(request.transactional_ids) {
        let described = describe_transactions_response::TransactionState::default();
        let described = match call.access.transactions().transaction(&id).await {
            Ok(found) => {
                let topics = found.topics.iter().map(|enlisted| {
                    TopicData::default()
                        .with_topic(text(&enlisted.name))
                        .with_partitions(enlisted.indexes.iter().map(|&it| it as i32).collect())
                });
                described
                    .with_transaction_state(state(&found).into())
                    .with_transaction_timeout_ms(found.timeout.as_millis() as i32)
                    .with_transaction_start_time_ms(found.last_started_ms.unwrap_or(-1))
                    .with_producer_id(found.holder.producer_id.into())
                    .with_producer_epoch(found.holder.epoch)
                    .with_topics(topics.collect())
            }
            Err(error) if error.kind == ErrorKind::TransactionNotFound => {
                described.with_error_code(ResponseError::TransactionalIdNotFound.code())
            }
            Err(error) => described.with_error_code(of_transaction(&error, false).code()),
        };
        let described = described.with_transactional_id(id);
        response.transaction_states.push(described);
    }
    Ok(response)
}

pub async fn describe_producers(
    call: &Call,
    request: DescribeProducersRequest,
) -> Result<DescribeProducersResponse, Fault> {
    let named = Vec::from_iter(request.topics.iter().map(|it| Named::name(&it.name)));
    let mut response = DescribeProducersResponse::default();
    let mut count = 0;
    for (asked, topic) in request.topics.iter().zip(call.topics(&named).await?) {
        let is_legal = check_name(&asked.name).map_err(|_| ResponseError::InvalidTopicException);
        let topic = is_legal.and(readable(call, topic));
        let mut partitions = Vec::new();
        for &index in &asked.partition_indexes {
            let topic = topic.as_ref().map_err(|&code| code);
            let found = match topic.and_then(|it| Ok((partition_of(it, index)?, it))) {
                Ok(_) if count >= MAX_PRODUCERS => Err(ResponseError::InvalidRequest),
                Ok((partition, topic)) => {
                    let found = call.access.records().producers(topic, partition).await;
                    found.map_err(|error| of_partition(&error))
                }
                Err(code) => Err(code),
            };
            let partition = PartitionResponse::default()
                .with_partition_index(index)
                .with_error_code(code(&found));
            let producers = found.unwrap_or_default().into_iter().map(|it| {
                count += 1;
                ProducerState::default()
                    .with_producer_id(it.id.into())
                    .with_producer_epoch(it.epoch.into())
                    .with_last_sequence(it.last_sequence.unwrap_or(-1))
                    .with_last_timestamp(it.last_timestamp)
                    .with_coordinator_epoch(if it.has_had_marker { 0 } else { -1 })
                    .with_current_txn_start_offset(
                        it.open.map_or(-1, |open| open.first_offset as i64),
                    )
            });
            partitions.push(partition.with_active_producers(producers.collect()));
        }
        let topic = TopicResponse::default().with_name(asked.name.clone());
        response.topics.push(topic.with_partitions(partitions));
    }
    Ok(response)
}
