//! A transaction's requests, in each protocol.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest,
    ProduceRequest, TxnOffsetCommitRequest,
};
use kafka_protocol::protocol::StrBytes;
use millrace_proto::v1;
use millrace_record::{BatchBuilder, Compression, ProducerStamp};

use super::*;
use crate::harness::{group_offset, record, to_partition};

/// The connection for all but writes.
const COORDINATORS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc = 1,
    Kafka,
    /// Without an epoch for each transaction, so only its connection tells a late request.
    OldKafka,
}

#[derive(Clone)]
pub struct Holder {
    id: String,
    producer: i64,
    epoch: i16,
    /// The next in each partition.
    sequences: [i32; 2],
}

#[derive(Clone)]
pub enum Step {
    Write(u32, Vec<Entry>),
    /// An offset of the producer's own group, whose metadata names the transaction.
    Offset(Deal),
    /// Whether to commit.
    End(bool),
}

#[derive(Clone)]
pub struct Request(Holder, pub Step);

/// An old client's request that is held up on a connection which the client has left.
pub struct HeldUp(Request, Connection);

impl HeldUp {
    pub async fn arrive(mut self) {
        over_kafka(&mut self.1, true, &self.0.0, &self.0.1).await;
    }
}

impl Step {
    fn connection(&self) -> usize {
        match self {
            Self::Write(page, _) => *page as usize,
            Self::Offset(_) | Self::End(_) => COORDINATORS,
        }
    }
}

pub enum Answer {
    /// With the next holder, if the epoch has risen.
    Done(Option<Holder>),
    Again,
    Aborted,
    Refused,
}

pub struct Line {
    stage: Arc<Stage>,
    pub protocol: Protocol,
    /// One for each partition, and one for the coordinators.
    connections: [Connection; 3],
}

fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.into()).into()
}

impl Holder {
    fn new(id: &str, producer: i64, epoch: i16) -> Self {
        Self {
            id: id.into(),
            producer,
            epoch,
            sequences: [0; 2],
        }
    }

    fn of(id: &str, producer: Option<v1::Producer>) -> Option<Self> {
        producer.map(|it| Self::new(id, it.id, it.epoch as i16))
    }
}

impl Line {
    pub fn new(stage: &Arc<Stage>, protocol: Protocol) -> Self {
        Self {
            stage: stage.clone(),
            protocol,
            connections: [(); 3].map(|()| stage.connection()),
        }
    }

    pub async fn init(&mut self, id: &str, timeout: Duration) -> Option<Holder> {
        if self.protocol == Protocol::Grpc {
            let request = v1::InitProducerRequest {
                transactional_id: id.into(),
                timeout_ms: timeout.as_millis() as u32,
                instance: 0,
            };
            return Holder::of(
                id,
                call(self.stage.any_node().transactions().init_producer(request))
                    .await?
                    .ok()?
                    .producer,
            );
        }
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(id)))
            .with_transaction_timeout_ms(timeout.as_millis() as i32);
        self.connections[COORDINATORS].move_on();
        let response = self.connections[COORDINATORS]
            .ask(&request, 4)
            .await
            .filter(|it| it.error_code == 0)?;
        Some(Holder::new(
            id,
            response.producer_id.0,
            response.producer_epoch,
        ))
    }

    pub fn request(&self, holder: &mut Holder, step: Step) -> Request {
        let request = Request(holder.clone(), step);
        if let Step::Write(page, entries) = &request.1 {
            holder.sequences[*page as usize] += entries.len() as i32;
        }
        request
    }

    pub fn hold_up(&mut self, request: Request) -> HeldUp {
        let connection = self.connections[request.1.connection()].abandon();
        HeldUp(request, connection)
    }

    pub async fn send(&mut self, Request(holder, step): &Request) -> Answer {
        if self.protocol == Protocol::Grpc {
            return match self.over_grpc(holder, step).await {
                Some(Ok(next)) => Answer::Done(next),
                Some(Err(error)) if error.code() == v1::ErrorCode::TransactionAborted => {
                    Answer::Aborted
                }
                Some(Err(error)) if !error.retriable => Answer::Refused,
                _ => Answer::Again,
            };
        }
        let (is_old, mut connection) = (self.protocol == Protocol::OldKafka, COORDINATORS);
        let mut answer = match is_old {
            true => declare(&mut self.connections[connection], holder, step).await,
            false => Some(0),
        }
        .map(|code| (code, None));
        if matches!(answer, Some((0, _))) {
            connection = step.connection();
            let connection = &mut self.connections[connection];
            answer = over_kafka(connection, is_old, holder, step).await;
            if answer.as_ref().is_some_and(|it| asks_again_at_once(it.0)) {
                answer = over_kafka(connection, is_old, holder, step).await;
            }
        }
        match answer.map(|(code, next)| (ResponseError::try_from_code(code), next)) {
            Some((None, next)) => Answer::Done(next),
            Some((Some(error), _))
                if !error.is_retriable() && !asks_again_at_once(error.code()) =>
            {
                Answer::Refused
            }
            _ => {
                self.connections[connection].move_on();
                Answer::Again
            }
        }
    }

    async fn over_grpc(
        &self,
        holder: &Holder,
        step: &Step,
    ) -> Option<Result<Option<Holder>, v1::Error>> {
        let (api, transactional_id) = (self.stage.any_node(), holder.id.clone());
        let producer = Some(v1::Producer {
            id: holder.producer,
            epoch: holder.epoch as u32,
            sequence: holder.sequences.iter().sum::<i32>() as u32,
        });
        Some(match step {
            Step::Write(page, entries) => {
                let records = entries.iter().map(|entry| record(entry.value())).collect();
                let request = v1::ProduceRequest {
                    producer,
                    transactional_id,
                    ..to_partition(LEDGER, *page, records)
                };
                call(api.records().produce(request)).await?.map(|_| None)
            }
            Step::Offset(deal) => {
                let offsets = vec![v1::GroupOffset {
                    metadata: Entry(*deal, 0).value(),
                    ..group_offset(LEDGER, 0, 0)
                }];
                let request = v1::SendOffsetsRequest {
                    transactional_id,
                    producer,
                    group: group_of(deal.0),
                    offsets,
                    ..Default::default()
                };
                call(api.transactions().send_offsets(request))
                    .await?
                    .map(|_| None)
            }
            Step::End(commits) => {
                let verdict = if *commits {
                    v1::Verdict::Commit
                } else {
                    v1::Verdict::Abort
                };
                let request = v1::EndTransactionRequest {
                    transactional_id,
                    producer,
                    verdict: verdict.into(),
                };
                call(api.transactions().end_transaction(request))
                    .await?
                    .map(|it| Holder::of(&holder.id, it.producer))
            }
        })
    }
}

/// Whether a client repeats its request on the same connection after this code.
fn asks_again_at_once(code: i16) -> bool {
    use ResponseError::{ConcurrentTransactions, CoordinatorLoadInProgress, NotEnoughReplicas};
    let errors = [
        ConcurrentTransactions,
        CoordinatorLoadInProgress,
        NotEnoughReplicas,
    ];
    errors.iter().any(|it| it.code() == code)
}

/// Adds a step's partition or group to the transaction, and returns the error's code.
async fn declare(connection: &mut Connection, holder: &Holder, step: &Step) -> Option<i16> {
    let (id, producer, epoch) = (&holder.id, holder.producer.into(), holder.epoch);
    Some(match step {
        Step::Write(page, _) => {
            let topic = AddPartitionsToTxnTopic::default()
                .with_name(text(LEDGER))
                .with_partitions(vec![*page as i32]);
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(text(id))
                .with_v3_and_below_producer_id(producer)
                .with_v3_and_below_producer_epoch(epoch)
                .with_v3_and_below_topics(vec![topic]);
            connection
                .ask(&request, 3)
                .await?
                .results_by_topic_v3_and_below[0]
                .results_by_partition[0]
                .partition_error_code
        }
        Step::Offset(deal) => {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(text(id))
                .with_group_id(text(&group_of(deal.0)));
            connection
                .ask(
                    &request
                        .with_producer_id(producer)
                        .with_producer_epoch(epoch),
                    3,
                )
                .await?
                .error_code
        }
        Step::End(_) => 0,
    })
}

/// The error's code, and the next holder.
async fn over_kafka(
    connection: &mut Connection,
    is_old: bool,
    holder: &Holder,
    step: &Step,
) -> Option<(i16, Option<Holder>)> {
    let (id, producer, epoch) = (&holder.id, holder.producer.into(), holder.epoch);
    let code = match step {
        Step::Write(page, entries) => {
            let mut builder = BatchBuilder::default();
            entries
                .iter()
                .for_each(|entry| builder.push(&record(entry.value()).into_record(0)));
            let stamp = ProducerStamp {
                id: holder.producer,
                epoch,
                sequence: holder.sequences[*page as usize],
            };
            let batch = builder
                .finish_transactional(Compression::None, stamp)
                .into_bytes();
            let data = PartitionProduceData::default()
                .with_index(*page as i32)
                .with_records(Some(batch));
            let topic = TopicProduceData::default()
                .with_name(text(LEDGER))
                .with_partition_data(vec![data]);
            let request = ProduceRequest::default()
                .with_acks(-1)
                .with_transactional_id(Some(text(id)))
                .with_topic_data(vec![topic]);
            connection
                .ask(&request, if is_old { 11 } else { 12 })
                .await?
                .responses[0]
                .partition_responses[0]
                .error_code
        }
        Step::Offset(deal) => {
            let offset = TxnOffsetCommitRequestPartition::default()
                .with_committed_metadata(Some(text(&Entry(*deal, 0).value())));
            let topic = TxnOffsetCommitRequestTopic::default()
                .with_name(text(LEDGER))
                .with_partitions(vec![offset]);
            let request = TxnOffsetCommitRequest::default()
                .with_transactional_id(text(id))
                .with_group_id(text(&group_of(deal.0)));
            let request = request
                .with_producer_id(producer)
                .with_producer_epoch(epoch)
                .with_topics(vec![topic]);
            connection
                .ask(&request, if is_old { 3 } else { 5 })
                .await?
                .topics[0]
                .partitions[0]
                .error_code
        }
        Step::End(commits) => {
            let request = EndTxnRequest::default()
                .with_transactional_id(text(id))
                .with_committed(*commits);
            let response = connection
                .ask(
                    &request
                        .with_producer_id(producer)
                        .with_producer_epoch(epoch),
                    if is_old { 3 } else { 5 },
                )
                .await?;
            return Some((
                response.error_code,
                (!is_old).then(|| Holder::new(id, response.producer_id.0, response.producer_epoch)),
            ));
        }
    };
    Some((code, None))
}
