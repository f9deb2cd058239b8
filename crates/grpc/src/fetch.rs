//! Reads, one at a time or as a stream with backpressure from the reader's credit.

use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use millrace_broker::{Access, Error, Portion, Reader, Resource, Right, SendBudget, Unsent};
use millrace_proto::v1::{FetchRequest, FetchResponse, FetchStreamRequest, FetchStreamResponse};
use prost::Message;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::convert::{self, status};
use crate::streams::Messages;

const MAX_WAIT: Duration = Duration::from_secs(60);

struct Fetcher {
    reader: Reader,
    send_budget: SendBudget,
    portion: Portion,
}

impl Fetcher {
    async fn new(
        access: &Access,
        send_budget: SendBudget,
        request: FetchRequest,
    ) -> Result<Self, Error> {
        let portion = convert::portion(request.format, request.max_bytes, usize::MAX)?;
        let topic = convert::topic_name(request.topic, &request.topic_id)?;
        let isolation = convert::isolation(request.isolation)?;
        let records = access.records();
        let reader = records
            .reader(&topic, request.partition, request.offset, isolation)
            .await?;
        Ok(Self {
            reader,
            send_budget,
            portion,
        })
    }

    async fn next(&mut self, wait: Duration) -> Result<(FetchResponse, Unsent), Error> {
        if self.reader.ready(wait).await? {
            let fetched = self.reader.read(self.portion, &self.send_budget).await;
            return fetched.map(convert::fetched);
        }
        let response = FetchResponse {
            next_offset: self.reader.offset(),
            ..FetchResponse::default()
        };
        Ok((response, self.send_budget.hold(0)))
    }
}

pub async fn once(
    access: &Access,
    send_budget: SendBudget,
    request: FetchRequest,
) -> Result<(FetchResponse, Unsent), Error> {
    let wait = MAX_WAIT.min(Duration::from_millis(request.max_wait_ms.into()));
    let mut fetcher = Fetcher::new(access, send_budget, request).await?;
    fetcher.next(wait).await
}

/// What a streaming reader allows to be sent.
struct Credit {
    requests: stream::Fuse<Messages<FetchStreamRequest>>,
    bytes: i64,
}

impl Credit {
    /// Takes in the reader's next message. Returns false if the reader has closed its side.
    async fn top_up(&mut self) -> Result<bool, Status> {
        let Some(request) = self.requests.next().await.transpose()? else {
            return Ok(false);
        };
        if request.start.is_some() {
            return Err(status(Error::invalid(
                "only a stream's first message may have `start`; make a new call to read elsewhere",
            )));
        }
        self.bytes = self.bytes.saturating_add_unsigned(request.credit_bytes);
        Ok(true)
    }

    /// The next response, once there is credit. `None` if no more credit can come.
    async fn spend(
        &mut self,
        fetcher: &mut Fetcher,
    ) -> Result<Option<(FetchStreamResponse, Unsent)>, Status> {
        while self.bytes <= 0 {
            if !self.top_up().await? {
                return Ok(None);
            }
        }
        // Messages are read meanwhile, or they would fill the connection's window.
        let topping_up = async {
            while self.top_up().await? {}
            std::future::pending().await
        };
        let (response, unsent) = tokio::select! {
            biased;
            failure = topping_up => return failure,
            response = fetcher.next(Duration::MAX) => response.map_err(status)?,
        };
        let cost_bytes = response.encoded_len() as u64;
        self.bytes = self.bytes.saturating_sub_unsigned(cost_bytes);
        let response = FetchStreamResponse {
            response: Some(response),
            cost_bytes,
        };
        Ok(Some((response, unsent)))
    }
}

pub async fn stream(
    access: &Access,
    send_budget: SendBudget,
    mut requests: Messages<FetchStreamRequest>,
) -> Result<impl Stream<Item = Result<FetchStreamResponse, Status>> + use<>, Status> {
    let first = requests.try_next().await?.unwrap_or_default();
    let start = first
        .start
        .ok_or_else(|| status(Error::invalid("a stream's first message needs `start`")))?;
    let mut revocation = access.revocation();
    revocation.add(Right::Read, Resource::Topic, &start.topic);
    let fetcher = Fetcher::new(access, send_budget, start).await;
    let mut fetcher = fetcher.map_err(status)?;
    let bytes = i64::try_from(first.credit_bytes).ok();
    let mut credit = Credit {
        requests: requests.fuse(),
        bytes: bytes.filter(|&bytes| bytes > 0).unwrap_or(i64::MAX),
    };
    let (responses, queued) = mpsc::channel(1);
    // A task of its own finishes a read, and gives up its turn, even if the client takes no responses.
    let reading = tokio::spawn(async move {
        while let Ok(place) = responses.reserve().await {
            let next = tokio::select! {
                biased;
                lack = revocation.happens() => Err(status(lack)),
                next = credit.spend(&mut fetcher) => next,
            };
            let Some(next) = next.transpose() else {
                break;
            };
            let failed = next.is_err();
            place.send(next);
            if failed {
                break;
            }
        }
    });
    let state = (queued, AbortOnDropHandle::new(reading));
    Ok(stream::unfold(state, |(mut queued, reading)| async {
        let next = queued.recv().await?.map(|(response, _unsent)| response);
        Some((next, (queued, reading)))
    }))
}
