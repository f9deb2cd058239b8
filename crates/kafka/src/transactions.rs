//! What a transactional producer asks of its coordinators. `admin` has what operators ask.
//!
//! A producer that follows KIP-890 shows so by the versions that it uses, and has an epoch for each transaction.

pub mod admin;
pub mod markers;

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest, ProducerId,
    TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use millrace_broker::groups::{Failure, Refusal, TopicPartition};
use millrace_broker::transactions::{Committer, Holder, Opener, TIMEOUTS, TransactionProtocol};
use millrace_broker::{ErrorKind, Resource, Right};

use crate::call::{Call, Named, exactly, partition_of};
use crate::classic::claim;
use crate::codes::{code, of_group, of_transaction};
use crate::commits::{offset, readable};
use crate::fault::Fault;

fn holder(id: &str, producer: ProducerId, epoch: i16) -> Holder {
    Holder {
        transactional_id: id.into(),
        producer_id: producer.0,
        epoch,
    }
}

pub async fn init_transactional(
    call: &Call,
    id: &str,
    request: &InitProducerIdRequest,
) -> Result<Holder, ResponseError> {
    let timeout = Duration::from_millis(request.transaction_timeout_ms.max(0) as u64);
    if !TIMEOUTS.contains(&timeout) {
        return Err(ResponseError::InvalidTransactionTimeout);
    }
    let opener = match request.producer_id.0 {
        ..0 => Opener::NewInKafka,
        id => Opener::Present(id, request.producer_epoch),
    };
    let transactions = call.access.transactions();
    let holder = transactions.init_producer(id, opener, timeout).await;
    holder.map_err(|error| of_transaction(&error, call.version() >= 4))
}

/// Adds all of the partitions to the transaction, or none.
pub async fn add_partitions_to_txn(
    call: &Call,
    request: AddPartitionsToTxnRequest,
) -> Result<AddPartitionsToTxnResponse, Fault> {
    let holder = holder(
        &request.v3_and_below_transactional_id,
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let id = &holder.transactional_id;
    let may_add = call.check(Right::Write, Resource::Transaction, id);
    let topics = &request.v3_and_below_topics;
    let named = Vec::from_iter(topics.iter().map(|it| Named::name(&it.name)));
    let mut results = Vec::new();
    let mut partitions = Vec::new();
    let mut has_failure = false;
    for (asked, topic) in topics.iter().zip(call.topics(&named).await?) {
        let may_write = || call.check(Right::Write, Resource::Topic, &asked.name);
        let topic = may_add.and_then(|()| may_write()).and(topic);
        let each = asked.partitions.iter().map(|&index| {
            let found = topic.clone().and_then(|topic| {
                Ok(TopicPartition {
                    partition: partition_of(&topic, index)?,
                    topic: exactly(&topic),
                })
            });
            let taken = found.map(|found| partitions.push(found));
            has_failure |= taken.is_err();
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(code(&taken))
        });
        results.push(
            AddPartitionsToTxnTopicResult::default()
                .with_name(asked.name.clone())
                .with_results_by_partition(each.collect()),
        );
    }
    let added = if has_failure || partitions.is_empty() {
        Err(ResponseError::OperationNotAttempted)
    } else {
        let transactions = call.access.transactions();
        let added = transactions
            .declare(&holder, &call.client.origin, &partitions, None)
            .await;
        added.map_err(|error| of_transaction(&error, call.version() >= 2))
    };
    let each = results
        .iter_mut()
        .flat_map(|topic| &mut topic.results_by_partition);
    each.filter(|it| it.partition_error_code == 0)
        .for_each(|it| it.partition_error_code = code(&added));
    Ok(AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results))
}

pub async fn add_offsets_to_txn(
    call: &Call,
    request: AddOffsetsToTxnRequest,
) -> Result<AddOffsetsToTxnResponse, Fault> {
    let id = &request.transactional_id;
    let holder = holder(id, request.producer_id, request.producer_epoch);
    let transactions = call.access.transactions();
    let origin = &call.client.origin;
    let added = transactions.declare(&holder, origin, &[], Some(&request.group_id));
    let refuse = |error| of_transaction(&error, call.version() >= 2);
    let added = added.await.map_err(refuse);
    Ok(AddOffsetsToTxnResponse::default().with_error_code(code(&added)))
}

pub async fn txn_offset_commit(
    call: &Call,
    request: TxnOffsetCommitRequest,
) -> Result<TxnOffsetCommitResponse, Fault> {
    let id = &request.transactional_id;
    let group = &request.group_id;
    let holder = holder(id, request.producer_id, request.producer_epoch);
    let may_write = call.check(Right::Write, Resource::Transaction, id);
    let may_commit = may_write.and_then(|()| call.check(Right::Read, Resource::Group, group));
    let named = Vec::from_iter(request.topics.iter().map(|it| Named(&it.name, it.topic_id)));
    let mut response = TxnOffsetCommitResponse::default();
    let mut offsets = Vec::new();
    for (asked, topic) in request.topics.iter().zip(call.topics(&named).await?) {
        let topic = may_commit.and_then(|()| readable(call, topic));
        let each = asked.partitions.iter().map(|it| {
            let fields = (
                it.partition_index,
                it.committed_offset,
                it.committed_leader_epoch,
                &it.committed_metadata,
            );
            let offset = topic.clone().and_then(|topic| offset(&topic, fields));
            let taken = offset.map(|offset| offsets.push(offset));
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(code(&taken))
        });
        response.topics.push(
            TxnOffsetCommitResponseTopic::default()
                .with_name(asked.name.clone())
                .with_topic_id(asked.topic_id)
                .with_partitions(each.collect()),
        );
    }
    if offsets.is_empty() {
        return Ok(response);
    }
    let epoch = request.generation_id_or_member_epoch;
    let instance = request.group_instance_id.as_ref();
    let is_member = epoch >= 0 || !request.member_id.is_empty() || instance.is_some();
    let committer =
        Committer::Claiming(is_member.then(|| claim(&request.member_id, instance, epoch)));
    let transactions = call.access.transactions();
    let protocol = protocol(call, 5);
    let sent = transactions.send_offsets(&holder, &protocol, group, committer, &offsets);
    // After these codes a producer aborts and goes on. A producer treats any other refusal of a group as fatal.
    let sent = sent.await.map_err(|failure| match failure {
        Failure::Failed(it) if it.kind == ErrorKind::TransactionState && call.version() >= 4 => {
            ResponseError::TransactionAbortable
        }
        Failure::Refused(Refusal::NoGroup | Refusal::WrongEpoch) if call.version() >= 6 => {
            of_group(&failure)
        }
        Failure::Refused(Refusal::HasMembers) => ResponseError::UnknownMemberId,
        Failure::Refused(Refusal::NoGroup | Refusal::NotOwner | Refusal::WrongEpoch) => {
            ResponseError::IllegalGeneration
        }
        other => of_group(&other),
    });
    let each = response.topics.iter_mut().flat_map(|it| &mut it.partitions);
    each.filter(|it| it.error_code == 0)
        .for_each(|it| it.error_code = code(&sent));
    Ok(response)
}

/// As in Kafka, EndTxn is answered once the verdict is stored, and the markers follow.
pub async fn end_txn(call: &Call, request: EndTxnRequest) -> Result<EndTxnResponse, Fault> {
    let id = &request.transactional_id;
    let holder = holder(id, request.producer_id, request.producer_epoch);
    let transactions = call.access.transactions();
    let protocol = protocol(call, 5);
    let ended = transactions.end_transaction(&holder, &protocol, request.committed, Duration::ZERO);
    let response = EndTxnResponse::default();
    Ok(match ended.await {
        Ok(next) if call.version() >= 5 => response
            .with_producer_id(next.producer_id.into())
            .with_producer_epoch(next.epoch),
        Ok(_) => response,
        Err(error) => response.with_error_code(of_transaction(&error, call.version() >= 2).code()),
    })
}

/// `first_with_epochs` is the first version of the request whose producers have an epoch for each transaction.
pub fn protocol(call: &Call, first_with_epochs: i16) -> TransactionProtocol {
    match call.version() >= first_with_epochs {
        true => TransactionProtocol::Kafka,
        false => TransactionProtocol::OneEpochKafka(call.client.origin.clone()),
    }
}
