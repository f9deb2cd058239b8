//! `TransactionService`.

use std::time::Duration;

use millrace_broker::Error;
use millrace_broker::groups::Listing;
use millrace_broker::transactions::{
    Committer, Holder, Opener, Transaction, TransactionPhase, TransactionProtocol,
};
use millrace_proto::v1::transaction_service_server::TransactionService;
use millrace_proto::v1::{
    self, AbortTransactionRequest, AbortTransactionResponse, DescribeTransactionRequest,
    DescribeTransactionResponse, EndTransactionRequest, EndTransactionResponse,
    InitProducerRequest, InitProducerResponse, ListTransactionsRequest, ListTransactionsResponse,
    SendOffsetsRequest, SendOffsetsResponse, TransactionState, Verdict,
};
use tonic::{Request, Response, Status};

use crate::convert::{self, status};
use crate::pages::{Page, partition_key};
use crate::{Front, Reply, pages, produce, wire};

const DEFAULT_TIMEOUT_MS: u32 = 60_000;
/// How long an answer waits for the markers, so that its caller can read what it has committed.
const MARKER_PATIENCE: Duration = Duration::from_secs(1);
const IDS_PER_PAGE: usize = 1000;

#[tonic::async_trait]
impl TransactionService for Front {
    async fn init_producer(
        &self,
        request: Request<InitProducerRequest>,
    ) -> Reply<InitProducerResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let timeout_ms = convert::given(asked.timeout_ms).unwrap_or(DEFAULT_TIMEOUT_MS);
        let timeout = Duration::from_millis(timeout_ms.into());
        let id = &asked.transactional_id;
        let opener = Opener::New(asked.instance);
        let holder = access.transactions().init_producer(id, opener, timeout);
        Ok(Response::new(InitProducerResponse {
            producer: producer(&holder.await.map_err(status)?),
        }))
    }

    async fn send_offsets(
        &self,
        request: Request<SendOffsetsRequest>,
    ) -> Reply<SendOffsetsResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let holder = holder(asked.transactional_id, asked.producer)?;
        let offsets = convert::read_offsets(asked.offsets).map_err(status)?;
        if offsets.is_empty() {
            let message = "there is no offset to send; give at least one";
            return Err(status(Error::invalid(message)));
        }
        let committer = match asked.member_id.is_empty() {
            true => Committer::Outsider,
            false => Committer::Streaming {
                sender: (asked.member_id, asked.attachment),
                redoes_aborted: asked.redoes_aborted,
            },
        };
        let sent = access
            .transactions()
            .send_offsets(
                &holder,
                &TransactionProtocol::Grpc,
                &asked.group,
                committer,
                &offsets,
            )
            .await;
        sent.map_err(|failure| status(failure.explain(&asked.group)))?;
        Ok(Response::new(SendOffsetsResponse {}))
    }

    async fn end_transaction(
        &self,
        request: Request<EndTransactionRequest>,
    ) -> Reply<EndTransactionResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let commits = match asked.verdict() {
            Verdict::Unspecified => {
                let message = "the request has no verdict; say whether to commit or to abort";
                return Err(status(Error::invalid(message)));
            }
            verdict => verdict == Verdict::Commit,
        };
        let holder = holder(asked.transactional_id, asked.producer)?;
        let next = access
            .transactions()
            .end_transaction(
                &holder,
                &TransactionProtocol::Grpc,
                commits,
                MARKER_PATIENCE,
            )
            .await;
        Ok(Response::new(EndTransactionResponse {
            producer: producer(&next.map_err(status)?),
        }))
    }

    async fn list_transactions(
        &self,
        request: Request<ListTransactionsRequest>,
    ) -> Reply<ListTransactionsResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let listing = Listing::after(&asked.page_token, IDS_PER_PAGE + 1);
        let page = access.transactions().list(listing, !asked.all).await;
        let mut transactions = Vec::from_iter(page.map_err(status)?.into_iter().map(transaction));
        Ok(Response::new(ListTransactionsResponse {
            next_page_token: pages::cut(&mut transactions, IDS_PER_PAGE, |it| &it.transactional_id),
            transactions,
        }))
    }

    async fn describe_transaction(
        &self,
        request: Request<DescribeTransactionRequest>,
    ) -> Reply<DescribeTransactionResponse> {
        let access = wire::access(&request)?;
        let id = &request.get_ref().transactional_id;
        let transactions = access.transactions();
        let found = transactions.transaction(id).await.map_err(status)?;
        let holdups = transactions.holdups(&found).await.map_err(status)?;
        let partitions = holdups.into_iter().map(|it| v1::Holdup {
            topic: it.topic,
            partition: it.partition,
            first_offset: it.first_offset,
            end_offset: it.end,
        });
        let mut page = Page::after(request.get_ref().page_token.clone());
        let coordinator = transactions.transaction_coordinator(id).await;
        Ok(Response::new(DescribeTransactionResponse {
            coordinator: coordinator.map_err(status)?.0,
            partitions: page.take(partitions, |it| partition_key(&it.topic, it.partition)),
            next_page_token: page.next_token(),
            transaction: Some(transaction(found)),
        }))
    }

    async fn abort_transaction(
        &self,
        request: Request<AbortTransactionRequest>,
    ) -> Reply<AbortTransactionResponse> {
        let access = wire::access(&request)?;
        let id = &request.get_ref().transactional_id;
        let aborted = access.transactions().abort_transaction(id).await;
        let aborted = aborted.map_err(status)?;
        Ok(Response::new(AbortTransactionResponse { aborted }))
    }
}

fn holder(transactional_id: String, producer: Option<v1::Producer>) -> Result<Holder, Status> {
    let stamp = produce::stamp(v1::Producer {
        sequence: 0,
        ..producer.unwrap_or_default()
    })
    .map_err(status)?;
    Ok(Holder {
        transactional_id,
        producer_id: stamp.id,
        epoch: stamp.epoch,
    })
}

fn producer(holder: &Holder) -> Option<v1::Producer> {
    Some(v1::Producer {
        id: holder.producer_id,
        epoch: holder.epoch as u32,
        sequence: 0,
    })
}

fn transaction(found: Transaction) -> v1::Transaction {
    let state = match found.phase {
        TransactionPhase::Empty => TransactionState::Empty,
        TransactionPhase::Open => TransactionState::Open,
        TransactionPhase::Committing => TransactionState::Committing,
        TransactionPhase::Aborting => TransactionState::Aborting,
        TransactionPhase::Committed => TransactionState::Committed,
        TransactionPhase::Aborted => TransactionState::Aborted,
    };
    v1::Transaction {
        state: state.into(),
        producer: producer(&found.holder),
        timeout_ms: found.timeout.as_millis() as u32,
        started_ms: found.started_ms,
        partition_count: found.partition_count() as u32,
        transactional_id: found.holder.transactional_id,
        groups: found.groups,
    }
}
