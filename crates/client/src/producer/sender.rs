//! The producer's one task: it moves batches from the buffer to their leaders, and settles them.

use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use millrace_record::Batch;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::DropGuard;

use super::buffer::{Promise, Unsent};
use super::links::{Answers, Links, Ticket};
use super::sequencer::Sequencer;
use super::{ProducerOptions, Shared, create_id};
use crate::client::RETRY_PAUSE;
use crate::routes::{RouteWatch, Routes};
use crate::{Client, Error, ErrorCode, Offset};

/// How often timeouts and retries are looked at while anything is unsettled.
const TICK: Duration = Duration::from_millis(25);
/// How long a partition may go unanswered before its leader is looked up again.
const SUSPICION: Duration = Duration::from_millis(250);
/// After this long without a batch, a partition may have forgotten the producer.
const IDLE: Duration = Duration::from_secs(5);

struct Sealed {
    batch: Batch,
    promise: Promise,
}

/// One partition's batches in flight.
struct Lane {
    sequencer: Sequencer<Sealed>,
    /// The leader when those batches were sent.
    leader: Option<u32>,
    /// When it was last answered, or last had nothing to be answered.
    heard: Instant,
    retry_at: Instant,
    /// Why the oldest batch is not stored yet.
    failure: Option<Error>,
    call: Option<DropGuard>,
}

pub(super) struct Sender {
    client: Client,
    shared: Arc<Shared>,
    options: ProducerOptions,
    watch: RouteWatch,
    routes: Arc<Routes>,
    producer_id: i64,
    /// The request for another id, for a partition that has used up its epochs.
    new_id: Option<BoxFuture<'static, Result<i64, Error>>>,
    lanes: HashMap<u32, Lane>,
    /// The partitions with anything unsettled.
    busy: BTreeSet<u32>,
    /// Where the next pass over them starts, so that a full stream starves none.
    resume_at: u32,
    links: Links,
}

impl Sender {
    pub fn new(
        client: Client,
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
            client,
            shared,
            options,
            watch,
            routes,
            producer_id,
            new_id: None,
            lanes: HashMap::new(),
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
                    // Taking all that have come lets the batches that they release share requests.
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
        let (later, earlier) = (
            self.busy.range(self.resume_at..),
            self.busy.range(..self.resume_at),
        );
        let partitions: Vec<u32> = later.chain(earlier).copied().collect();
        let mut wake_at = now + TICK;
        for partition in partitions {
            let lane = self.lanes.entry(partition).or_insert_with(|| Lane {
                sequencer: Sequencer::new(self.producer_id),
                leader: None,
                heard: now,
                retry_at: now,
                failure: None,
                call: None,
            });
            if now > lane.heard + IDLE {
                lane.sequencer.be_cautious();
            }
            if !is_outdated && let Some(lingers_until) = self.admit(partition, now) {
                wake_at = wake_at.min(lingers_until);
            }
            self.supervise(partition, now);
            if !is_outdated || !self.lanes[&partition].sequencer.has_stored_none() {
                self.transmit(partition, now);
            }
        }
        self.links.dispatch();
        wake_at
    }

    /// After a resize it routes all records again, once it knows which are stored. Returns whether that is still to come.
    fn follow_layout(&mut self, now: Instant) -> bool {
        let mut buffer = self.shared.buffer.lock();
        if buffer.is_outdated()
            && self
                .lanes
                .values()
                .all(|lane| lane.sequencer.has_stored_none())
        {
            let mut refused = Vec::new();
            for (&partition, lane) in &mut self.lanes {
                refused.extend(
                    lane.sequencer
                        .take_back()
                        .map(|it| (partition, it.batch, it.promise)),
                );
                (lane.call, lane.failure, lane.retry_at) = (None, None, now);
            }
            buffer.reroute(&self.routes.topic.name, refused);
            self.shared.room.notify_waiters();
        }
        self.links.set_layout_epoch(buffer.layout_epoch());
        buffer.is_outdated()
    }

    /// Stamps the batches that are ready, and returns when one that lingers will be.
    fn admit(&mut self, partition: u32, now: Instant) -> Option<Instant> {
        let sequencer = &mut self.lanes.get_mut(&partition)?.sequencer;
        while sequencer.has_room() {
            let mut buffer = self.shared.buffer.lock();
            let next = buffer.peek(partition)?;
            let due = next.promise.opened + self.options.linger;
            if !next.full && sequencer.first().is_some() {
                return None;
            }
            if !next.full && !self.options.linger.is_zero() && due > now {
                return Some(due);
            }
            let Unsent {
                builder, promise, ..
            } = buffer.pop(partition)?;
            let transaction = buffer.transaction;
            drop(buffer);
            transaction.inspect(|it| sequencer.keep_to(it.id, it.epoch as i16));
            sequencer.admit(builder.record_count(), |stamp| Sealed {
                batch: match transaction {
                    Some(_) => builder.finish_transactional(self.options.compression, stamp),
                    None => builder.finish(self.options.compression, Some(stamp)),
                },
                promise,
            });
        }
        None
    }

    /// Notices a partition that is done, out of time, led by another node, or in need of an id.
    fn supervise(&mut self, partition: u32, now: Instant) {
        let lane = self
            .lanes
            .get_mut(&partition)
            .expect("a busy partition has a lane");
        let oldest = match lane.sequencer.first() {
            Some(first) => Some(first.promise.opened),
            None => self
                .shared
                .buffer
                .lock()
                .peek(partition)
                .map(|next| next.promise.opened),
        };
        let Some(opened) = oldest else {
            self.busy.remove(&partition);
            return;
        };
        let leader = self.routes.leader(partition);
        if now >= opened + self.options.linger + self.client.timeout {
            let cause = timeout_cause(
                lane.failure.take(),
                leader.is_some(),
                partition,
                &self.routes.topic.name,
            );
            return self.fail(partition, &cause.after(self.client.timeout));
        }
        if leader != lane.leader {
            lane.sequencer.abandon();
            (lane.leader, lane.call, lane.retry_at) = (leader, None, now);
        }
        if leader.is_none() {
            lane.sequencer.be_cautious();
        }
        if !lane.sequencer.awaits_answer() {
            lane.heard = now;
        }
        if leader.is_none() || now >= lane.heard + SUSPICION {
            self.watch.hurry();
        }
        if lane.sequencer.needs_id() && self.new_id.is_none() {
            let client = self.client.clone();
            self.new_id = Some(async move { create_id(&client).await }.boxed());
        }
    }

    fn transmit(&mut self, partition: u32, now: Instant) {
        let lane = self
            .lanes
            .get_mut(&partition)
            .expect("a busy partition has a lane");
        let (node, alone) = (
            self.routes.node_for(partition),
            lane.sequencer.is_cautious(),
        );
        while now >= lane.retry_at && (alone || self.links.has_room(node)) {
            let Some((attempt, batch)) = lane.sequencer.send() else {
                return;
            };
            let (ticket, batch) = (Ticket { partition, attempt }, batch.batch.bytes().clone());
            if alone {
                lane.call = Some(self.links.call(node, ticket, batch));
            } else {
                self.links.stream(node, ticket, batch);
                self.resume_at = partition + 1;
            }
        }
    }

    fn take(&mut self, answers: Answers) {
        if answers.layout_epoch > self.routes.topic.layout_epoch {
            self.watch.hurry();
        }
        let now = Instant::now();
        for (ticket, result) in answers.results {
            self.take_result(ticket, result, now);
        }
        self.shared.room.notify_waiters();
    }

    fn take_result(
        &mut self,
        Ticket { partition, attempt }: Ticket,
        result: Result<Offset, Error>,
        now: Instant,
    ) {
        let lane = self
            .lanes
            .get_mut(&partition)
            .expect("a ticket comes from a lane");
        if !lane.sequencer.awaits(attempt) {
            return;
        }
        lane.heard = now;
        let for_good = lane.sequencer.answer(attempt, &result);
        while let Some((batch, offset)) = lane.sequencer.take_stored() {
            lane.failure = None;
            self.shared
                .buffer
                .lock()
                .settle(partition, batch.promise, Ok(offset));
        }
        let Err(error) = result else { return };
        tracing::debug!(partition, %error, "a batch was not acknowledged");
        self.watch.hurry();
        if for_good {
            return self.fail(partition, &error);
        }
        lane.retry_at = now + RETRY_PAUSE;
        if error.is_retriable() || error.code() == ErrorCode::LayoutChanged {
            lane.failure = Some(error.or_earlier(lane.failure.take()));
        }
        self.shared.buffer.lock().note_failed_attempt(partition);
    }

    fn take_id(&mut self, id: Result<i64, Error>) {
        self.new_id = None;
        let lanes = self.lanes.iter_mut();
        let spent = lanes.filter(|(_, lane)| lane.sequencer.needs_id());
        match id {
            Ok(id) => spent.for_each(|(_, lane)| lane.sequencer.set_id(id)),
            Err(error) => {
                let partitions: Vec<u32> = spent.map(|(&partition, _)| partition).collect();
                partitions
                    .into_iter()
                    .for_each(|partition| self.fail(partition, &error));
            }
        }
    }

    /// Fails the partition's oldest batch, and all that were queued behind it, so that none is stored past the gap.
    fn fail(&mut self, partition: u32, cause: &Error) {
        let lane = self
            .lanes
            .get_mut(&partition)
            .expect("a busy partition has a lane");
        (lane.call, lane.failure) = (None, None);
        let mut buffer = self.shared.buffer.lock();
        let sent = lane.sequencer.fail().into_iter();
        let unsent = std::iter::from_fn(|| buffer.pop(partition));
        let batches: Vec<_> = sent
            .map(|(batch, outcome)| (batch.promise, outcome))
            .chain(unsent.map(|batch| (batch.promise, Err(false))))
            .collect();
        let behind = cause.clone().context(&format!(
            "an earlier batch for partition {partition} failed"
        ));
        for (place, (promise, outcome)) in batches.into_iter().enumerate() {
            let error = if place == 0 { cause } else { &behind };
            buffer.settle(
                partition,
                promise,
                outcome.map_err(|in_doubt| error.clone().with_doubt(in_doubt)),
            );
        }
        self.shared.room.notify_waiters();
    }
}

/// The best explanation of a batch that ran out of time.
fn timeout_cause(failure: Option<Error>, led: bool, partition: u32, topic: &str) -> Error {
    let (code, cause) = if led {
        (
            ErrorCode::NotConfirmed,
            "no majority of its replicas confirmed the write",
        )
    } else {
        (
            ErrorCode::Unavailable,
            "it has no leader, so a majority of its replicas may be down",
        )
    };
    match failure {
        Some(failure) if led || failure.code() != ErrorCode::Unreachable => failure,
        _ => Error::passing(
            code,
            format!(
                "partition {partition} of topic {topic:?}: {cause}; see `millrace cluster status`"
            ),
        ),
    }
}
