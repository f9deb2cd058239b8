//! A published stream: the node does for a thin client all that a producer library would.
//!
//! `window` decides what to send where, and says why no record is stored twice. `resumption` stops a client that
//! has lost count. This module reads the messages, sends the batches, and follows the topic.

mod resumption;
mod window;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use millrace_budget::{Arriving, ReceiveBudget};
use millrace_cluster::Freshness::Current;
use millrace_cluster::{Feature, Topic};
use millrace_error::{Error, ErrorKind};
use millrace_pacing::Backoff;
use millrace_partition::{
    Chooser, MIN_PRODUCER_MEMORY, Numbering, Partition, ProducerState, StreamRange,
};
use millrace_record::{Compression, Record};
use millrace_topics::TopicName;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::resumption::Resumption;
use self::window::{Counts, Parcel, Window};
use super::packing::PartitionBatch;
use super::record_rules::packing_limit;
use super::{Appender, Pipelining, WriteOptions};

/// The node reads no further message while a stream's unacknowledged messages take this much.
const WINDOW_BYTES: usize = 8 << 20;
const BATCH_BYTES: usize = 1 << 20;
/// A call ends once a partition has failed for this long, because another node may have more luck.
const PATIENCE: Duration = Duration::from_secs(10);
const SURVEY_PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::millis(20, 250);
const QUESTIONS_AT_ONCE: usize = 64;
/// Leaves room to add any message's count of records.
const MAX_SEQUENCE: u64 = 1 << 63;

/// One message of a published stream. `PublishRequest` in the public API says what each field means.
#[allow(missing_docs, reason = "the API documents them")]
pub struct Publication {
    pub topic: String,
    pub producer_id: i64,
    pub sequence: u64,
    pub records: Vec<Record>,
    /// Counts the message against the node's budget.
    pub memory: Arriving,
}

/// Why a published stream has ended early.
#[derive(Debug)]
pub struct Interruption {
    /// The cause.
    pub error: Error,
    /// Whether this call may have stored records that it has not acknowledged, whatever `error` says.
    pub is_in_doubt: bool,
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        let is_in_doubt = false;
        Self { error, is_in_doubt }
    }
}

/// What became of one batch.
enum Delivery {
    Stored,
    Overlap(StreamRange),
    /// The topic has a later layout epoch, which this node now knows.
    Resized,
    Failed(Error),
}

/// The state of one call.
struct Publisher<'a> {
    appender: &'a Arc<Appender>,
    topic: Arc<Topic>,
    /// The topic's name and id.
    name: TopicName,
    producer_id: i64,
    window: Window,
    resumption: Resumption,
    has_dispatched: bool,
    /// For each unacknowledged message, the number after its last record.
    messages: VecDeque<(u64, Arriving)>,
    message_bytes: usize,
    in_flight: JoinSet<(u32, Delivery)>,
    /// The partitions whose last batch has failed, and since when they have had no success.
    failing: HashMap<u32, (Instant, Backoff)>,
}

impl Appender {
    /// Stores `first` and then `rest`, and keeps `acknowledged` up to date.
    pub(crate) async fn publish(
        self: &Arc<Self>,
        first: Publication,
        rest: impl Stream<Item = Result<Publication, Error>> + Unpin,
        receive_budget: &ReceiveBudget,
        acknowledged: &watch::Sender<u64>,
    ) -> Result<(), Interruption> {
        let mut publisher = Publisher::open(self, &first).await?;
        publisher.survey().await?;
        publisher.take(first).await?;
        let ending = publisher.run(rest, receive_budget, acknowledged).await;
        let is_acknowledged = publisher.window.is_empty() && publisher.resumption.is_proven();
        let is_in_doubt = publisher.has_dispatched && !is_acknowledged;
        ending.map_err(|error| Interruption { error, is_in_doubt })
    }

    async fn deliver(
        self: &Arc<Self>,
        topic: &Arc<Topic>,
        parcel: Parcel,
    ) -> Result<Delivery, Error> {
        let taken = Instant::now();
        self.metadata.check_writes()?;
        let now_ms = || self.replication.clock().now_ms();
        let options = WriteOptions {
            numbering: Numbering::ByStream(parcel.range),
            chooser: Chooser::Layout,
            transaction: None,
            pipelining: Pipelining::Alone,
            append_time_ms: topic.config.stamps_append_time().then(now_ms),
            timeout: None,
            wants_copies: true,
            producer: None,
            is_checked: true,
            fingerprint: None,
        };
        let parts = vec![PartitionBatch {
            partition: parcel.partition,
            record_indexes: Vec::new(),
            batch: parcel.batch.into_bytes(),
        }];
        let placing = self.place(topic, topic.layout_epoch(), parts, &options, None);
        let mut attempt = placing.await?.await;
        if let Some(seal) = attempt.refused.pop().map(|it| it.seal) {
            self.layouts.await_layout(topic, seal).await?;
            return Ok(Delivery::Resized);
        }
        let mut batch = attempt.results.remove(0);
        batch.conclude(topic, taken);
        batch.result?;
        Ok(batch.overlap.map_or(Delivery::Stored, Delivery::Overlap))
    }
}

impl<'a> Publisher<'a> {
    async fn open(appender: &'a Arc<Appender>, first: &Publication) -> Result<Self, Error> {
        let producer_id = first.producer_id;
        if first.topic.is_empty() || producer_id <= 0 {
            let message =
                "a call's first message needs a `topic`, and a `producer_id` from CreateProducer";
            return Err(Error::invalid(message));
        }
        if first.sequence >= MAX_SEQUENCE {
            return Err(Error::invalid("a sequence is below 2^63; count from 0"));
        }
        let name = TopicName {
            name: first.topic.clone(),
            id: None,
        };
        let topic = appender.partitions.topic(&name, 0, 0).await?;
        if appender.producer_ids.check_producer_id(producer_id).await? {
            return Err(Error::invalid(format!(
                "producer {producer_id} belongs to a transactional id; use one from CreateProducer"
            )));
        }
        appender.metadata.require(Feature::Level4).await?;
        Ok(Self {
            appender,
            name: TopicName::from(&*topic),
            producer_id,
            window: Window::new(producer_id, first.sequence, counts(&topic)),
            resumption: Resumption::default(),
            has_dispatched: false,
            topic,
            messages: VecDeque::new(),
            message_bytes: 0,
            in_flight: JoinSet::new(),
            failing: HashMap::new(),
        })
    }

    /// Finds out what is stored of the stream. A partition that is slow to answer holds up no write to the others.
    async fn survey(&mut self) -> Result<(), Error> {
        let partitions = 0..self.topic.partitions.len() as u32;
        let questions = Vec::from_iter(partitions.map(|partition| self.ask(partition)));
        let mut unanswered = questions.len();
        let mut answers = stream::iter(questions).buffer_unordered(QUESTIONS_AT_ONCE);
        let mut producers = Vec::new();
        while let Ok(Some(answer)) = timeout(SURVEY_PATIENCE, answers.next()).await {
            if let Ok((_, producer)) = answer {
                producers.extend(producer);
                unanswered -= 1;
            }
        }
        drop(answers);
        let stored = Vec::from_iter(producers.iter().flat_map(|it| it.stream.iter().copied()));
        let start = self.window.end();
        if let Err(gap) = resumption::check_start(start, &stored)
            && unanswered == 0
            && self.is_all_remembered(&producers).await
        {
            return Err(gap);
        }
        self.resumption = Resumption::new(start, &stored);
        Ok(())
    }

    /// Whether the stream's last record is surely in the memory of a partition that this call knows of.
    ///
    /// That record was written at about the time of the latest write that is remembered, or later. If that time is
    /// recent, no partition has forgotten the record or been freed.
    async fn is_all_remembered(&self, producers: &[ProducerState]) -> bool {
        let recent = MIN_PRODUCER_MEMORY.min(self.appender.resize_grace) / 2;
        let now_ms = self.appender.replication.clock().now_ms();
        let age = |it: &ProducerState| Duration::from_millis(now_ms.abs_diff(it.last_write_ms));
        let current = self
            .appender
            .metadata
            .topic(&self.topic.name, Current)
            .await;
        producers.iter().any(|it| age(it) < recent)
            && current.is_ok_and(|it| it.layout_epoch() == self.topic.layout_epoch())
    }

    async fn run(
        &mut self,
        mut messages: impl Stream<Item = Result<Publication, Error>> + Unpin,
        receive_budget: &ReceiveBudget,
        acknowledged: &watch::Sender<u64>,
    ) -> Result<(), Error> {
        let unread = receive_budget.unread();
        // Set once no more is to be read.
        let mut ending = None;
        loop {
            // Whatever has happened meanwhile comes first, so that it shares the next batches.
            while let Some(done) = self.in_flight.try_join_next() {
                self.settle(done.map_err(|_| Error::stopping())?).await?;
            }
            self.free_messages();
            while ending.is_none()
                && self.has_space(receive_budget)
                && let Some(message) = messages.next().now_or_never()
            {
                ending = self.read(message).await;
            }
            let is_proven = self.resumption.is_proven();
            if let Some(ending) = ending.take_if(|_| !is_proven) {
                return ending.and(Err(self.resumption.cut_short()));
            }
            // A repeat waits for its proof, unless that lies beyond the window.
            let awaits_proof = !is_proven && self.has_space(receive_budget);
            if !awaits_proof {
                unread.excusing(self.dispatch()).await?;
                self.free_messages();
            }
            if is_proven {
                let number = self.window.acknowledged();
                acknowledged.send_if_modified(|it| std::mem::replace(it, number) != number);
            }
            if let Some(ending) = ending.take_if(|_| self.window.is_empty()) {
                return ending;
            }
            let reads = awaits_proof || ending.is_none() && self.has_space(receive_budget);
            tokio::select! {
                message = messages.next(), if reads => ending = self.read(message).await,
                () = sleep(PATIENCE), if reads && !is_proven => {
                    // The client may only be slow.
                    return Err(Error::unavailable(self.resumption.cut_short().message));
                }
                Some(done) = unread.excusing(self.in_flight.join_next()) => {
                    self.settle(done.map_err(|_| Error::stopping())?).await?;
                }
            }
        }
    }

    /// One message is always let in, so that streams to a stalled partition cannot hold up the others.
    fn has_space(&self, receive_budget: &ReceiveBudget) -> bool {
        self.messages.is_empty()
            || self.message_bytes < WINDOW_BYTES && receive_budget.allows_reading_ahead()
    }

    fn free_messages(&mut self) {
        let acknowledged = self.window.acknowledged();
        while let Some((_, memory)) = self.messages.pop_front_if(|it| it.0 <= acknowledged) {
            self.message_bytes -= memory.bytes();
        }
        if self.messages.is_empty() {
            self.messages.shrink_to(1);
        }
    }

    /// Returns how the call is to end, if this was its last message.
    async fn read(
        &mut self,
        next: Option<Result<Publication, Error>>,
    ) -> Option<Result<(), Error>> {
        match next {
            Some(Ok(message)) => self.take(message).await.err().map(Err),
            Some(Err(failure)) => Some(Err(failure)),
            None => Some(Ok(())),
        }
    }

    /// Takes all of a message's records, or none. A bad one is found here, before any later one can be stored.
    async fn take(&mut self, message: Publication) -> Result<(), Error> {
        let sequence = message.sequence;
        let expected = self.window.end();
        let is_other_topic = !message.topic.is_empty() && message.topic != self.topic.name;
        if is_other_topic || ![0, self.producer_id].contains(&message.producer_id) {
            let message =
                "a call has one topic and one producer; make another call for this message";
            return Err(Error::invalid(message));
        }
        if message.records.is_empty() {
            return Err(Error::invalid(
                "a message has no records; give it at least one",
            ));
        }
        if sequence != expected {
            let fault = match sequence < expected {
                true => {
                    "repeats numbers that this call has had; send records again only on a new call"
                }
                false => "leaves numbers out; count every record, and send them in order",
            };
            let message = format!(
                "a message has the sequence {sequence} where {expected} is next, and so {fault}"
            );
            return Err(Error::new(ErrorKind::OutOfOrderSequence, message));
        }
        self.follow_topic().await?;
        let rules = self.appender.rules(&self.topic, Compression::None);
        rules
            .check_plain(&message.records)
            .map_err(|(index, fault)| {
                fault.context(&format!("record {}", sequence + index as u64))
            })?;
        self.resumption.check(sequence, &message.records)?;
        self.window.push(message.records);
        self.message_bytes += message.memory.bytes();
        self.messages.push_back((self.window.end(), message.memory));
        Ok(())
    }

    /// Takes up the topic's latest settings and layout.
    async fn follow_topic(&mut self) -> Result<(), Error> {
        let latest = self.appender.partitions.topic(&self.name, 0, 0).await?;
        if latest.layout_epoch() != self.topic.layout_epoch() {
            // The partitions will say whether they have stored these batches.
            self.in_flight = JoinSet::new();
            self.failing.clear();
            self.window.resize(counts(&latest));
        }
        self.topic = latest;
        Ok(())
    }

    /// Sends a batch to each partition that has records waiting, and none in flight.
    async fn dispatch(&mut self) -> Result<(), Error> {
        self.has_dispatched = true;
        let unasked = self.window.unasked().into_iter();
        let questions = Vec::from_iter(unasked.map(|partition| self.ask(partition)));
        let answers = stream::iter(questions).buffer_unordered(QUESTIONS_AT_ONCE);
        for (partition, producer) in answers.try_collect::<Vec<_>>().await? {
            let stored = producer.map_or(Vec::new(), |it| it.stream);
            self.window.hear(partition, stored);
        }
        self.window.route()?;
        let max_bytes = BATCH_BYTES.min(packing_limit(&self.topic));
        while let Some(parcel) = self.window.next_parcel(max_bytes) {
            let appender = self.appender.clone();
            let topic = self.topic.clone();
            let partition = parcel.partition;
            let pause = self.failing.get_mut(&partition).map(|it| it.1.pause());
            self.in_flight.spawn(async move {
                if let Some(pause) = pause {
                    sleep(pause).await;
                }
                let delivery = appender.deliver(&topic, parcel).await;
                (partition, delivery.unwrap_or_else(Delivery::Failed))
            });
        }
        Ok(())
    }

    /// What a partition remembers of this producer. One that has been freed has nothing left.
    async fn ask(&self, partition: u32) -> Result<(u32, Option<ProducerState>), Error> {
        if partition as usize >= self.topic.partitions.len() {
            return Ok((partition, None));
        }
        let id = Some(self.producer_id);
        let question = |it: Partition| async move { it.producers(id).await };
        let partitions = &self.appender.partitions;
        let (_, mut producers) = partitions
            .ask(&self.topic, partition, None, question)
            .await?;
        Ok((partition, producers.pop()))
    }

    async fn settle(&mut self, (partition, delivery): (u32, Delivery)) -> Result<(), Error> {
        let failing = self.failing.remove(&partition);
        match delivery {
            Delivery::Stored => self.window.note_stored(partition),
            Delivery::Overlap(stored) => self.window.note_overlap(partition, stored)?,
            Delivery::Resized => {
                self.window.release(partition);
                self.follow_topic().await?;
            }
            Delivery::Failed(error) => {
                let failing = failing.unwrap_or((Instant::now(), RETRY));
                if !error.is_retriable() || failing.0.elapsed() > PATIENCE {
                    return Err(error);
                }
                self.failing.insert(partition, failing);
                self.window.release(partition);
                self.follow_topic().await?;
            }
        }
        Ok(())
    }
}

fn counts(topic: &Topic) -> Counts {
    let (first_of_era, _) = topic.era(topic.layout_epoch());
    let earlier = (1..first_of_era).filter_map(|epoch| topic.partitions_in(epoch));
    Counts {
        present: topic.partition_count(),
        earlier: earlier.collect(),
    }
}
