//! The producer's one task: it moves batches from the buffer to their leaders, and settles them.

use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use millrace_proto::v1;
use millrace_record::Batch;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::DropGuard;

use super::buffer::{Buffer, Completion, Layout, Unsent};
use super::links::{Answers, BatchTag, Links};
use super::options::ProducerOptions;
use super::sequencer::Sequencer;
use crate::pool::{NodePool, retry_pause};
use crate::routes::{RouteWatch, Routes};
use crate::{Error, ErrorCode, Offset};

/// How often timeouts and retries are looked at while anything is unsettled.
const TICK: Duration = Duration::from_millis(25);
/// How long a partition may go unanswered before its leader is looked up again.
const SUSPICION: Duration = Duration::from_millis(250);
/// After this long without a batch, a partition may have forgotten the producer.
const IDLE: Duration = Duration::from_secs(5);
/// Assumed of a topic that does not state its `max.message.bytes`.
const DEFAULT_MAX_BATCH_BYTES: usize = 8 << 20;

const IS_TRACKED: &str = "a partition is tracked from its first batch on";

/// The buffer that callers fill and the sender empties, and the signals between them.
#[derive(Debug)]
pub(super) struct Shared {
    pub buffer: Mutex<Buffer>,
    /// Wakes the sender.
    pub news: Notify,
    /// Wakes the callers that wait for free space in the buffer.
    pub space_freed: Notify,
}

impl Shared {
    pub fn adopt(&self, routes: &Routes) {
        let limit = routes.topic.config.get("max.message.bytes");
        let limit = limit.and_then(|limit| limit.parse().ok());
        let led = (0..routes.partition_count()).map(|partition| routes.leader(partition).is_some());
        let layout = Layout {
            epoch: routes.topic.layout_epoch,
            count: routes.topic.partition_count.max(1),
        };
        let limit = limit.unwrap_or(DEFAULT_MAX_BATCH_BYTES);
        self.buffer.lock().set_layout(layout, limit, led);
        self.news.notify_one();
        self.space_freed.notify_waiters();
    }
}

pub(super) async fn create_id(pool: &NodePool) -> Result<i64, Error> {
    let created = pool.ask(|node| async move {
        let request = v1::CreateProducerRequest {};
        node.answer(node.records().create_producer(request).await)
    });
    Ok(created.await?.producer_id)
}

struct Stamped {
    batch: Batch,
    completion: Completion,
}

/// One partition's batches in flight.
struct InFlight {
    sequencer: Sequencer<Stamped>,
    /// The leader when those batches were sent.
    leader: Option<u32>,
    /// When the partition last had an answer, or last had no batch to be answered.
    heard: Instant,
    retry_at: Instant,
    /// Why the oldest batch is not stored yet.
    failure: Option<Error>,
    call: Option<DropGuard>,
}

pub(super) struct Sender {
    pool: NodePool,
    shared: Arc<Shared>,
    options: ProducerOptions,
    watch: RouteWatch,
    routes: Arc<Routes>,
    producer_id: i64,
    /// The request for another id, for a partition that has used up its epochs.
    new_id: Option<BoxFuture<'static, Result<i64, Error>>>,
    in_flight: HashMap<u32, InFlight>,
    /// The partitions with anything unsettled.
    busy: BTreeSet<u32>,
    /// Where the next pass over the busy partitions starts, so that a full stream starves none.
    resume_at: u32,
    links: Links,
}

impl Sender {
    pub fn new(
        pool: NodePool,
        shared: Arc<Shared>,
        options: ProducerOptions,
        watch: RouteWatch,
        producer_id: i64,
        transactional_id: &str,
    ) -> Self {
        let routes = watch.latest();
        shared.adopt(&routes);
        Self {
            links: Links::new(&routes.topic, transactional_id),
            pool,
            shared,
            options,
            watch,
            routes,
            producer_id,
            new_id: None,
            in_flight: HashMap::new(),
            busy: BTreeSet::new(),
            resume_at: 0,
        }
    }

    pub async fn run(mut self) {
        loop {
            let wake_at = self.advance_all();
            let known = self.routes.clone();
            tokio::select! {
                answers = poll_fn(|cx| self.links.poll(cx)) => {
                    self.take(answers);
                    // Taking every answer that has arrived lets the next batches go out in fewer requests.
                    while let Some(answers) = poll_fn(|cx| self.links.poll(cx)).now_or_never() {
                        self.take(answers);
                    }
                }
                routes = self.watch.until(|routes| !Arc::ptr_eq(routes, &known)) => {
                    self.shared.adopt(&routes);
                    self.routes = routes;
                }
                Some(id) = OptionFuture::from(self.new_id.as_mut()) => self.take_id(id),
                () = self.shared.news.notified() => {}
                () = sleep_until(wake_at), if !self.busy.is_empty() => {}
            }
        }
    }

    /// Sends all that can be sent, and returns when to look again.
    fn advance_all(&mut self) -> Instant {
        let now = Instant::now();
        let is_outdated = self.follow_layout(now);
        self.busy.extend(self.shared.buffer.lock().take_news());
        let later = self.busy.range(self.resume_at..);
        let earlier = self.busy.range(..self.resume_at);
        let partitions: Vec<u32> = later.chain(earlier).copied().collect();
        let mut wake_at = now + TICK;
        for partition in partitions {
            let state = self.in_flight.entry(partition).or_insert_with(|| InFlight {
                sequencer: Sequencer::new(self.producer_id),
                leader: None,
                heard: now,
                retry_at: now,
                failure: None,
                call: None,
            });
            if now > state.heard + IDLE {
                state.sequencer.be_cautious();
            }
            if !is_outdated && let Some(lingers_until) = self.admit(partition, now) {
                wake_at = wake_at.min(lingers_until);
            }
            self.supervise(partition, now);
            if !is_outdated || !self.in_flight[&partition].sequencer.has_stored_none() {
                self.transmit(partition, now);
            }
        }
        self.links.dispatch();
        wake_at
    }

    /// Reroutes all records after a resize, once it is known which are stored. Returns whether rerouting is still to come.
    fn follow_layout(&mut self, now: Instant) -> bool {
        let mut buffer = self.shared.buffer.lock();
        let has_stored_none = |state: &InFlight| state.sequencer.has_stored_none();
        if buffer.is_outdated() && self.in_flight.values().all(has_stored_none) {
            let mut refused = Vec::new();
            for (&partition, state) in &mut self.in_flight {
                let batches = state.sequencer.take_back();
                refused.extend(batches.map(|it| (partition, it.batch, it.completion)));
                (state.call, state.failure, state.retry_at) = (None, None, now);
            }
            buffer.reroute(&self.routes.topic.name, refused);
            self.shared.space_freed.notify_waiters();
        }
        self.links.set_layout_epoch(buffer.layout_epoch());
        buffer.is_outdated()
    }

    /// Stamps the batches that are ready, and returns when a lingering batch will be ready.
    fn admit(&mut self, partition: u32, now: Instant) -> Option<Instant> {
        let sequencer = &mut self.in_flight.get_mut(&partition)?.sequencer;
        while sequencer.has_capacity() {
            let mut buffer = self.shared.buffer.lock();
            let next = buffer.peek(partition)?;
            let due = next.completion.opened + self.options.linger;
            if !next.full && sequencer.first().is_some() {
                return None;
            }
            if !next.full && !self.options.linger.is_zero() && due > now {
                return Some(due);
            }
            let Unsent {
                builder,
                completion,
                ..
            } = buffer.pop(partition)?;
            let transaction = buffer.transaction;
            drop(buffer);
            transaction.inspect(|it| sequencer.keep_to(it.id, it.epoch as i16));
            sequencer.admit(builder.record_count(), |stamp| Stamped {
                batch: match transaction {
                    Some(_) => builder.finish_transactional(self.options.compression, stamp),
                    None => builder.finish(self.options.compression, Some(stamp)),
                },
                completion,
            });
        }
        None
    }

    /// Notices a partition that is done, out of time, led by another node, or in need of an id.
    fn supervise(&mut self, partition: u32, now: Instant) {
        let state = self.in_flight.get_mut(&partition).expect(IS_TRACKED);
        let oldest = state.sequencer.first().map(|first| first.completion.opened);
        let oldest =
            oldest.or_else(|| Some(self.shared.buffer.lock().peek(partition)?.completion.opened));
        let Some(opened) = oldest else {
            self.busy.remove(&partition);
            return;
        };
        let leader = self.routes.leader(partition);
        if now >= opened + self.options.linger + self.pool.timeout {
            let topic = &self.routes.topic.name;
            let cause = timeout_cause(state.failure.take(), leader.is_some(), partition, topic);
            return self.fail(partition, &cause.after(self.pool.timeout));
        }
        if leader != state.leader {
            state.sequencer.abandon();
            (state.leader, state.call, state.retry_at) = (leader, None, now);
        }
        if leader.is_none() {
            state.sequencer.be_cautious();
        }
        if !state.sequencer.awaits_answer() {
            state.heard = now;
        }
        if leader.is_none() || now >= state.heard + SUSPICION {
            self.watch.hurry();
        }
        if state.sequencer.needs_id() && self.new_id.is_none() {
            let pool = self.pool.clone();
            self.new_id = Some(async move { create_id(&pool).await }.boxed());
        }
    }

    fn transmit(&mut self, partition: u32, now: Instant) {
        let state = self.in_flight.get_mut(&partition).expect(IS_TRACKED);
        let node = self.routes.node_for(partition);
        let alone = state.sequencer.is_cautious();
        while now >= state.retry_at && (alone || self.links.has_capacity(node)) {
            let Some((attempt, batch)) = state.sequencer.send() else {
                return;
            };
            let tag = BatchTag { partition, attempt };
            let batch = batch.batch.bytes().clone();
            if alone {
                state.call = Some(self.links.call(node, tag, batch));
            } else {
                self.links.stream(node, tag, batch);
                self.resume_at = partition + 1;
            }
        }
    }

    fn take(&mut self, answers: Answers) {
        if answers.layout_epoch > self.routes.topic.layout_epoch {
            self.watch.hurry();
        }
        let now = Instant::now();
        for (tag, result) in answers.results {
            self.take_result(tag, result, now);
        }
        self.shared.space_freed.notify_waiters();
    }

    fn take_result(
        &mut self,
        BatchTag { partition, attempt }: BatchTag,
        result: Result<Offset, Error>,
        now: Instant,
    ) {
        let state = self.in_flight.get_mut(&partition).expect(IS_TRACKED);
        if !state.sequencer.awaits(attempt) {
            return;
        }
        state.heard = now;
        let for_good = state.sequencer.answer(attempt, &result);
        while let Some((batch, offset)) = state.sequencer.take_stored() {
            state.failure = None;
            let mut buffer = self.shared.buffer.lock();
            buffer.settle(partition, batch.completion, Ok(offset));
        }
        let Err(error) = result else { return };
        tracing::debug!(partition, %error, "a batch was not acknowledged");
        self.watch.hurry();
        if for_good {
            return self.fail(partition, &error);
        }
        state.retry_at = now + retry_pause();
        if error.is_retriable() || error.code() == ErrorCode::LayoutChanged {
            state.failure = Some(error.or_earlier(state.failure.take()));
        }
        self.shared.buffer.lock().note_failed_attempt(partition);
    }

    fn take_id(&mut self, id: Result<i64, Error>) {
        self.new_id = None;
        let in_flight = self.in_flight.iter_mut();
        let spent = in_flight.filter(|(_, state)| state.sequencer.needs_id());
        match id {
            Ok(id) => spent.for_each(|(_, state)| state.sequencer.set_id(id)),
            Err(error) => {
                for partition in Vec::from_iter(spent.map(|(&partition, _)| partition)) {
                    self.fail(partition, &error);
                }
            }
        }
    }

    /// Fails the partition's oldest batch, and all that were queued behind it, so that none is stored past the gap.
    fn fail(&mut self, partition: u32, cause: &Error) {
        let state = self.in_flight.get_mut(&partition).expect(IS_TRACKED);
        (state.call, state.failure) = (None, None);
        let mut buffer = self.shared.buffer.lock();
        let sent = state.sequencer.fail().into_iter();
        let unsent = std::iter::from_fn(|| buffer.pop(partition));
        let batches: Vec<_> = sent
            .map(|(batch, outcome)| (batch.completion, outcome))
            .chain(unsent.map(|batch| (batch.completion, Err(false))))
            .collect();
        let context = format!("an earlier batch for partition {partition} failed");
        let behind = cause.clone().context(&context);
        for (place, (completion, outcome)) in batches.into_iter().enumerate() {
            let error = if place == 0 { cause } else { &behind };
            let result = outcome.map_err(|in_doubt| error.clone().with_doubt(in_doubt));
            buffer.settle(partition, completion, result);
        }
        self.shared.space_freed.notify_waiters();
    }
}

/// The best explanation of a batch that ran out of time.
fn timeout_cause(failure: Option<Error>, led: bool, partition: u32, topic: &str) -> Error {
    let (code, cause) = match failure {
        Some(failure) if led || failure.code() != ErrorCode::Unreachable => return failure,
        _ if led => (
            ErrorCode::NotConfirmed,
            "no majority of its replicas confirmed the write",
        ),
        _ => (
            ErrorCode::Unavailable,
            "it has no leader, so a majority of its replicas may be down",
        ),
    };
    let subject = format!("partition {partition} of topic {topic:?}");
    let message = format!("{subject}: {cause}; see `millrace cluster status`");
    Error::retriable(code, message)
}
