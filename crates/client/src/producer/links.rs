//! Carries batches to nodes, and brings back one answer for each.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, FuturesUnordered};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use millrace_proto::v1::{self, produce_result, produce_stream_response};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Status;

use super::sequencer::Attempt;
use crate::node::Node;
use crate::{Error, ErrorCode, Offset};

/// The most unanswered requests on a stream.
const MAX_REQUESTS: usize = 64;
/// A request takes no more batches once it has this many bytes or batches.
const REQUEST_BYTES: usize = 1 << 20;
const REQUEST_BATCHES: usize = 1024;
/// A stream answers in order, so one stuck partition holds up the others. After this long the stream is given up.
const STALL: Duration = Duration::from_secs(2);

/// Matches an answer to the attempt that it is for.
#[derive(Clone, Copy, Debug)]
pub(super) struct BatchTag {
    pub partition: u32,
    pub attempt: Attempt,
}

/// What became of the batches of one request.
pub(super) struct Answers {
    pub results: Vec<(BatchTag, Result<Offset, Error>)>,
    /// The topic's layout epoch, or 0 if the node did not say.
    pub layout_epoch: u32,
}

impl Answers {
    fn new(tags: Vec<BatchTag>, response: Result<v1::ProduceResponse, Error>) -> Self {
        let error = match response {
            Ok(response) if response.results.len() == tags.len() => {
                let results = response.results.into_iter().map(|it| match it.result {
                    Some(produce_result::Result::BaseOffset(offset)) => Ok(offset),
                    Some(produce_result::Result::Error(error)) => Err(Error::from_node(error)),
                    None => Err(Error::malformed_answer("has no offset")),
                });
                return Self {
                    results: tags.into_iter().zip(results).collect(),
                    layout_epoch: response.layout_epoch,
                };
            }
            Ok(_) => Error::malformed_answer("leaves out a batch"),
            Err(error) => error,
        };
        let results = tags.into_iter().map(|tag| (tag, Err(error.clone())));
        Self {
            results: results.collect(),
            layout_epoch: 0,
        }
    }
}

/// One `ProduceStream`.
struct Link {
    node: Arc<Node>,
    requests: mpsc::Sender<v1::ProduceStreamRequest>,
    responses: BoxStream<'static, Result<v1::ProduceStreamResponse, Error>>,
    unanswered: VecDeque<Vec<BatchTag>>,
    /// When the node last answered, or last had nothing to answer.
    heard: Instant,
    next_tags: Vec<BatchTag>,
    next_batches: Vec<v1::PartitionBatch>,
    next_bytes: usize,
}

impl Link {
    fn open(node: &Arc<Node>) -> Self {
        let (requests, mut queued) = mpsc::channel(MAX_REQUESTS);
        let called = node.clone();
        let call = async move {
            let queued = stream::poll_fn(move |cx| queued.poll_recv(cx));
            let responses = called.answer(called.writer().produce_stream(queued).await)?;
            // Whatever ends a stream says nothing of the requests that were on it.
            let failure = move |status| called.failure(&status).with_doubt(true);
            Ok::<_, Error>(responses.map_err(failure))
        };
        Self {
            node: node.clone(),
            requests,
            responses: stream::once(call).try_flatten().boxed(),
            unanswered: VecDeque::new(),
            heard: Instant::now(),
            next_tags: Vec::new(),
            next_batches: Vec::new(),
            next_bytes: 0,
        }
    }

    fn dispatch(&mut self, template: &v1::ProduceRequest) {
        if self.next_tags.is_empty() {
            return;
        }
        if self.unanswered.is_empty() {
            self.heard = Instant::now();
        }
        self.unanswered
            .push_back(std::mem::take(&mut self.next_tags));
        self.next_bytes = 0;
        let batches = std::mem::take(&mut self.next_batches);
        let request = Some(v1::ProduceRequest {
            batches,
            ..template.clone()
        });
        // The queue can hold every unanswered request. If the call has ended, the responses say why.
        _ = self.requests.try_send(v1::ProduceStreamRequest { request });
    }

    /// The next request's answers, or why the stream is of no more use.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Answers, Error>> {
        let Poll::Ready(response) = self.responses.poll_next_unpin(cx) else {
            if self.unanswered.is_empty() || self.heard.elapsed() < STALL {
                return Poll::Pending;
            }
            let message = format!(
                "{} did not confirm a write in time, so a majority of the replicas may be down; see `millrace cluster status`",
                self.node.address
            );
            let stall = Error::retriable(ErrorCode::NotConfirmed, message);
            return Poll::Ready(Err(stall.with_doubt(true)));
        };
        let ended = || {
            self.node
                .failure(&Status::unavailable("it ended the stream"))
        };
        let response = match response.ok_or_else(ended)??.result {
            Some(produce_stream_response::Result::Response(response)) => Ok(response),
            Some(produce_stream_response::Result::Error(error)) => Err(Error::from_node(error)),
            None => Err(Error::malformed_answer("is empty")),
        };
        self.heard = Instant::now();
        let tags = self.unanswered.pop_front();
        let tags = tags.ok_or_else(|| Error::malformed_answer("matches no request"))?;
        Poll::Ready(Ok(Answers::new(tags, response)))
    }
}

/// A stream to each node in use, and the calls of partitions that are in trouble.
pub(super) struct Links {
    template: v1::ProduceRequest,
    streams: Vec<Link>,
    calls: FuturesUnordered<BoxFuture<'static, Option<Answers>>>,
}

impl Links {
    pub fn new(topic: &v1::Topic, transactional_id: &str) -> Self {
        Self {
            template: v1::ProduceRequest {
                topic: topic.name.clone(),
                topic_id: topic.id.clone(),
                transactional_id: transactional_id.into(),
                ..Default::default()
            },
            streams: Vec::new(),
            calls: FuturesUnordered::new(),
        }
    }

    /// Sets the layout epoch by which the batches of later requests were routed.
    pub fn set_layout_epoch(&mut self, layout_epoch: u32) {
        self.template.layout_epoch = layout_epoch;
    }

    /// Whether the stream to `node` can take another batch.
    pub fn has_capacity(&self, node: &Arc<Node>) -> bool {
        self.position_of(node)
            .is_none_or(|place| self.streams[place].unanswered.len() < MAX_REQUESTS)
    }

    fn position_of(&self, node: &Arc<Node>) -> Option<usize> {
        let mut streams = self.streams.iter();
        streams.position(|link| Arc::ptr_eq(&link.node, node))
    }

    /// Adds a batch to the next request on the stream to `node`, which must have capacity.
    pub fn stream(&mut self, node: &Arc<Node>, tag: BatchTag, batch: Bytes) {
        let place = self.position_of(node).unwrap_or_else(|| {
            self.streams.push(Link::open(node));
            self.streams.len() - 1
        });
        let link = &mut self.streams[place];
        link.next_bytes += batch.len();
        link.next_tags.push(tag);
        link.next_batches.push(v1::PartitionBatch {
            partition: tag.partition,
            batch,
        });
        if link.next_bytes >= REQUEST_BYTES || link.next_batches.len() >= REQUEST_BATCHES {
            link.dispatch(&self.template);
        }
    }

    /// Sends the requests that are being gathered.
    pub fn dispatch(&mut self) {
        for link in &mut self.streams {
            link.dispatch(&self.template);
        }
    }

    /// Sends a batch in a call of its own, where it holds up no other. Dropping the guard cancels the call.
    pub fn call(&mut self, node: &Arc<Node>, tag: BatchTag, batch: Bytes) -> DropGuard {
        let request = v1::ProduceRequest {
            batches: vec![v1::PartitionBatch {
                partition: tag.partition,
                batch,
            }],
            ..self.template.clone()
        };
        let node = node.clone();
        let call = async move {
            let response = node.answer(node.writer().produce(request).await);
            Answers::new(vec![tag], response)
        };
        let wanted = CancellationToken::new();
        self.calls
            .push(wanted.clone().run_until_cancelled_owned(call).boxed());
        wanted.drop_guard()
    }

    /// Drives every call. A stall is noticed only when this is polled, so the caller needs a timer as well.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Answers> {
        while let Poll::Ready(Some(finished)) = self.calls.poll_next_unpin(cx) {
            if let Some(answers) = finished {
                return Poll::Ready(answers);
            }
        }
        for place in 0..self.streams.len() {
            match self.streams[place].poll(cx) {
                Poll::Pending => {}
                Poll::Ready(Ok(answers)) => return Poll::Ready(answers),
                Poll::Ready(Err(error)) => {
                    let unanswered = self.streams.swap_remove(place).unanswered;
                    let tags = unanswered.into_iter().flatten().collect();
                    return Poll::Ready(Answers::new(tags, Err(error)));
                }
            }
        }
        Poll::Pending
    }
}
