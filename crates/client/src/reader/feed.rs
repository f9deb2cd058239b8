//! One partition's batches, from whichever node can serve them.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use millrace_proto::v1;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tonic::{Status, Streaming};

use crate::chunk::Chunk;
use crate::node::Node;
use crate::pool::{NodePool, retry_pause};
use crate::routes::RouteWatch;
use crate::{Error, ErrorCode, Offset, StartAt, TopicPartition};

const MOST_RESPONSE_BYTES: u64 = 1 << 20;
const QUEUED_CREDIT_MESSAGES: usize = 8;

/// An open `FetchStream`.
struct Subscription {
    node: Arc<Node>,
    credit: mpsc::Sender<v1::FetchStreamRequest>,
    responses: Streaming<v1::FetchStreamResponse>,
    /// The cost of the last response, which is given back when the next is wanted.
    owed_bytes: u64,
}

impl Subscription {
    async fn open(
        node: Arc<Node>,
        start: v1::FetchRequest,
        credit_bytes: u64,
    ) -> Result<Self, Error> {
        let (credit, mut later) = mpsc::channel(QUEUED_CREDIT_MESSAGES);
        let first = v1::FetchStreamRequest {
            start: Some(start),
            credit_bytes,
        };
        let requests = stream::iter([first]).chain(stream::poll_fn(move |cx| later.poll_recv(cx)));
        let responses = node.answer(node.records().fetch_stream(requests).await)?;
        Ok(Self {
            node,
            credit,
            responses,
            owed_bytes: 0,
        })
    }

    async fn next(&mut self) -> Result<v1::FetchResponse, Error> {
        if self.owed_bytes > 0 {
            let credit = v1::FetchStreamRequest {
                start: None,
                credit_bytes: self.owed_bytes,
            };
            // If the call has ended, the responses say why.
            _ = self.credit.send(credit).await;
        }
        let message = self.responses.message().await;
        let message = message
            .and_then(|message| message.ok_or_else(|| Status::unavailable("it ended the stream")))
            .map_err(|status| self.node.failure(&status))?;
        self.owed_bytes = message.cost_bytes;
        message
            .response
            .ok_or_else(|| Error::malformed_answer("has no records"))
    }
}

pub(super) struct Feed {
    pool: NodePool,
    watch: RouteWatch,
    partition: u32,
    position: StartAt,
    /// The reader wants whatever the partition has, so the feed goes on from the start if its position is removed.
    follows_start: bool,
    credit_bytes: u64,
    /// The leader when the subscription was opened.
    leader: Option<u32>,
    subscription: Option<Subscription>,
}

impl Feed {
    /// An endless stream. It owns the read in progress, which is what makes its readers cancel-safe.
    ///
    /// If `position` has to be looked up, the first chunk is an empty one that says where it is.
    pub fn chunks(
        pool: &NodePool,
        watch: &RouteWatch,
        partition: u32,
        (position, follows_start): (StartAt, bool),
        credit_bytes: u64,
    ) -> BoxStream<'static, Result<Chunk, Error>> {
        let feed = Self {
            pool: pool.clone(),
            watch: watch.clone(),
            partition,
            position,
            follows_start,
            credit_bytes,
            leader: None,
            subscription: None,
        };
        let next = |mut feed: Self| async move { Some((feed.next().await, feed)) };
        stream::unfold(feed, next).boxed()
    }

    async fn next(&mut self) -> Result<Chunk, Error> {
        let StartAt::Offset(wanted) = self.position else {
            return Chunk::parse(self.name(), self.offset().await?, Vec::new());
        };
        match self.read(wanted).await {
            Err(error) if self.follows_start && error.code() == ErrorCode::OffsetOutOfRange => {
                tracing::warn!(
                    "{error} (the records were removed, so reading goes on from the start)"
                );
                self.position = StartAt::Start;
                Chunk::parse(self.name(), self.offset().await?, Vec::new())
            }
            chunk => chunk,
        }
    }

    fn name(&self) -> TopicPartition {
        TopicPartition::new(&*self.watch.latest().topic.name, self.partition)
    }

    async fn read(&mut self, wanted: Offset) -> Result<Chunk, Error> {
        let response = match self.follow(wanted).await {
            Err(error) if error.is_retriable() => self.recover(wanted).await?,
            response => response.map_err(|error| error.with_doubt(false))?,
        };
        let chunk = Chunk::parse(self.name(), wanted, response.batches);
        let mut chunk = chunk.inspect_err(|_| self.subscription = None)?;
        chunk.layout_epoch = response.layout_epoch;
        self.position = StartAt::Offset(response.next_offset.max(wanted));
        Ok(chunk)
    }

    async fn offset(&mut self) -> Result<Offset, Error> {
        let routes = self.watch.latest();
        let found = routes.find_offsets(&self.pool, vec![self.partition], self.position);
        let offset = found.await?[0].offset;
        self.position = StartAt::Offset(offset);
        Ok(offset)
    }

    /// The stream's next response. The stream follows the leader, because a frozen or cut-off node only falls silent.
    async fn follow(&mut self, offset: Offset) -> Result<v1::FetchResponse, Error> {
        let partition = self.partition;
        let credit_bytes = self.credit_bytes;
        loop {
            let open = self.subscription.take();
            let routes = self.watch.latest();
            if open.is_none() {
                self.leader = routes.leader(partition);
            }
            let leader = self.leader;
            let start = self.request(offset);
            let read = async {
                let node = || routes.node_for(partition).clone();
                let mut subscription = match open {
                    Some(subscription) => subscription,
                    None => Subscription::open(node(), start, credit_bytes).await?,
                };
                Ok::<_, Error>((subscription.next().await?, subscription))
            };
            tokio::select! {
                biased;
                _ = self.watch.until(|routes| routes.leader(partition) != leader) => {}
                read = read => {
                    let (response, subscription) = read?;
                    self.subscription = Some(subscription);
                    return Ok(response);
                }
            }
        }
    }

    /// Fetches once from any node. Unlike a stream, a fetch is answered even without records, so it can time out.
    async fn recover(&self, offset: Offset) -> Result<v1::FetchResponse, Error> {
        self.watch.hurry();
        sleep(retry_pause()).await;
        let request = &self.request(offset);
        let fetch = self
            .pool
            .ask(|node| async move { node.answer(node.records().fetch(request.clone()).await) });
        fetch.await
    }

    fn request(&self, offset: Offset) -> v1::FetchRequest {
        let routes = self.watch.latest();
        v1::FetchRequest {
            topic: routes.topic.name.clone(),
            topic_id: routes.topic.id.clone(),
            partition: self.partition,
            offset,
            max_bytes: MOST_RESPONSE_BYTES.min(self.credit_bytes / 2) as u32,
            max_wait_ms: 0,
            format: v1::Format::Batches.into(),
            isolation: self.pool.isolation as i32,
        }
    }
}
