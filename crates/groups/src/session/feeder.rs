//! Sends one partition's records to its owner, as credit and the topic's barriers allow.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use boot_time::Instant;
use millrace_error::{Error, ErrorKind};
use millrace_pacing::Backoff;
use millrace_record::{Offset, is_planted};
use millrace_topics::{Fetched, Reader, Target};
use tokio_util::task::AbortOnDropHandle;

use super::Session;
use super::messages::Event;
use crate::TopicPartition;

const RETRY: Backoff = Backoff::millis(100, 200);

/// A partition that the member has been told it owns.
pub struct Feeder {
    pub partition: TopicPartition,
    /// Where the member was when this stream took the partition up.
    pub first_position: Offset,
    /// The member has committed the records before this, or has passed over them. No `transact` may cover them.
    pub processed: Offset,
    pub paused: bool,
    /// The member has been told to release the partition.
    pub revoked: bool,
    /// The member's credit for its last message will do for a release.
    pub is_released_by_credit: bool,
    progress: Arc<FeedProgress>,
    task: Option<AbortOnDropHandle<()>>,
}

#[derive(Default)]
struct FeedProgress {
    /// The next offset to send.
    position: AtomicU64,
    /// The partition is known to reach this far.
    reached: AtomicU64,
    /// Which of the session's `Records` was this partition's last, counted from 1.
    last_message: AtomicU64,
}

impl Feeder {
    /// A feeder that has not started.
    pub fn new(partition: TopicPartition, position: Offset) -> Self {
        let progress = FeedProgress {
            position: position.into(),
            ..FeedProgress::default()
        };
        Self {
            partition,
            first_position: position,
            processed: position,
            paused: false,
            revoked: false,
            is_released_by_credit: false,
            progress: progress.into(),
            task: None,
        }
    }

    /// The next offset to send.
    pub fn position(&self) -> Offset {
        self.progress.position.load(Relaxed)
    }

    /// Whether the member has yet to give back the credit for this partition's last message.
    pub fn is_in_hand(&self, session: &Session) -> bool {
        session.credited.load(Relaxed) < self.progress.last_message.load(Relaxed)
    }

    /// Whether `offset` is known not to be beyond the partition's end.
    pub fn has_reached(&self, offset: Offset) -> bool {
        offset <= self.progress.reached.load(Relaxed)
    }

    /// Notes that the partition reaches `offset`.
    pub fn reaches(&self, offset: Offset) {
        self.progress.reached.fetch_max(offset, Relaxed);
    }

    /// Starts feeding, unless the feeder is running, paused or revoked.
    pub fn start(&mut self, session: &Arc<Session>) {
        if self.task.is_none() && !self.paused && !self.revoked {
            let feeding = feed(
                session.clone(),
                self.partition.clone(),
                self.progress.clone(),
            );
            self.task = Some(AbortOnDropHandle::new(tokio::spawn(feeding)));
        }
    }

    /// Once this returns, no further record of the partition is sent.
    pub async fn stop(&mut self) {
        if let Some(task) = self.task.take() {
            task.abort();
            _ = task.await;
        }
    }

    /// Stops the feeder, and moves its position.
    pub async fn seek(&mut self, position: Offset) {
        self.stop().await;
        self.progress.position.store(position, Relaxed);
        self.processed = position;
    }
}

async fn feed(session: Arc<Session>, partition: TopicPartition, progress: Arc<FeedProgress>) {
    let mut told = None;
    let mut backoff = RETRY;
    loop {
        let Err(mut error) = send_records(&session, &partition, &progress).await;
        if error.kind == ErrorKind::OffsetOutOfRange {
            match Box::pin(skip_removed(&session, &partition, &progress)).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(failure) => error = failure,
            }
        }
        if error.kind == ErrorKind::TopicNotFound {
            // The coordinator is about to say that the partition is lost.
            return;
        }
        let retriable = error.is_retriable();
        let position = progress.position.load(Relaxed);
        if told.replace(position) != Some(position) || !retriable {
            let failure = Event::Unreadable(partition.clone(), error);
            session.tell(failure).await;
        }
        if !retriable {
            return;
        }
        backoff.wait().await;
    }
}

/// Moves to the first remaining record if the member's position has been removed. Returns whether the position moved.
async fn skip_removed(
    session: &Session,
    partition: &TopicPartition,
    progress: &FeedProgress,
) -> Result<bool, Error> {
    let topic = &partition.topic;
    let index = partition.partition;
    let position = progress.position.load(Relaxed);
    let partitions = &session.services.partitions;
    let isolation = session.join.isolation;
    let found = partitions.find_offsets(topic, vec![index], Target::Start, isolation);
    let next_offset = found.await?.remove(0).1?.offset;
    if position >= next_offset {
        return Ok(false);
    }
    let message = format!(
        "partition {index} of topic {:?}: offset {position} was removed before it was read, so reading goes on from {next_offset}",
        topic.name
    );
    let skipped = Error::new(ErrorKind::Skipped, message);
    let event = Event::Unreadable(partition.clone(), skipped);
    session.tell(event).await;
    let nothing = Fetched {
        batches: Vec::new(),
        records: Vec::new(),
        next_offset,
        layout_epoch: 0,
        unsent: session.caller.send_budget.hold(0),
    };
    send(session, partition, progress, async { Ok(nothing) }).await?;
    Ok(true)
}

async fn send_records(
    session: &Session,
    partition: &TopicPartition,
    progress: &FeedProgress,
) -> Result<Infallible, Error> {
    let topic = &partition.topic;
    let position = progress.position.load(Relaxed);
    // A task is as large as its largest step, so the steps are boxed to keep a waiting feeder small.
    let services = &session.services;
    let index = partition.partition;
    let find_topic = || Box::pin(services.partitions.topic(topic, index, 0));
    let fetcher = services.fetcher.clone();
    let check = session.read_check.clone();
    let isolation = session.join.isolation;
    let topic = find_topic().await?;
    let mut reader = Reader::new(fetcher, check, &topic, index, position, isolation);
    drop(topic);
    loop {
        Box::pin(reader.ready(Duration::MAX)).await?;
        let layouts = find_topic().await?;
        let epoch = layouts.epoch_at(index, reader.offset());
        if epoch > reader.last_epoch.unwrap_or(0) && !is_planted("no-barrier") {
            let lookout = &session.lookout;
            let group = &session.join.group;
            Box::pin(lookout.wait(&services.shards, group, &layouts, epoch, index)).await?;
        }
        reader.last_epoch = reader.last_epoch.max(Some(epoch));
        let read = reader.read(session.join.portion, &session.caller.send_budget);
        send(session, partition, progress, read).await?;
    }
}

/// Reads once there is credit. Cancel-safe: the progress and the credit change only along with a send.
async fn send(
    session: &Session,
    partition: &TopicPartition,
    progress: &FeedProgress,
    read: impl Future<Output = Result<Fetched, Error>>,
) -> Result<(), Error> {
    let credit = session.credit.acquire().await;
    let credit = credit.expect("the semaphore is never closed");
    let fetched = read.await?;
    if fetched.next_offset == progress.position.load(Relaxed) {
        return Ok(());
    }
    // Fencing: what has been read is passed on only under a valid lease. `liveness` has the scenario.
    let mut lease = session.lease.subscribe();
    drop(lease.wait_for(|&until| until > Instant::now()).await);
    let queued = session.places.clone().acquire_owned().await;
    let (Ok(queued), Ok(place)) = (queued, session.events.reserve().await) else {
        return std::future::pending().await;
    };
    credit.forget();
    let previous = progress.position.swap(fetched.next_offset, Relaxed);
    progress.reached.fetch_max(fetched.next_offset, Relaxed);
    let message = session.sent.fetch_add(1, Relaxed) + 1;
    progress.last_message.store(message, Relaxed);
    place.send(Event::Records(partition.clone(), previous, fetched.into(), queued).into());
    Ok(())
}
