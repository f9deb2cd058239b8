//! A consumer's state, and what the application's calls do to it. `traffic` has what the stream and the clock do.

use std::collections::{BTreeSet, VecDeque};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use millrace_proto::v1;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::holdings::{Held, Holdings, Phase};
use super::orders::{Order, Orders};
use super::{CloseError, CommitMode, ConsumerOptions, Event};
use crate::{Error, ErrorCode, Offset, StoredRecord, TopicPartition};

/// Failures that wait for the application. Past this, the oldest are dropped.
const MAX_FAILURES: usize = 1024;

/// Where a consumer stands with its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// In the group, or joining it.
    Member,
    /// It is leaving because the application has stalled.
    Stalled,
    /// Out of the group, until the application has been told.
    Fenced(Error),
    Closing,
    Closed(Result<(), CloseError>),
}

pub struct Membership {
    pub options: ConsumerOptions,
    /// The first message of the next stream, without its partitions.
    pub join: v1::Join,
    pub standing: Standing,
    pub holdings: Holdings,
    pub orders: Orders,
    pub lost: BTreeSet<TopicPartition>,
    /// What was finished and not committed when it was last fenced.
    pub forfeited: Vec<(TopicPartition, Offset)>,
    /// Some partition may be in a phase that the application must be told of, or has been.
    pub has_news: bool,
    /// Some partition may have moved.
    pub has_moved: bool,
    failures: VecDeque<Error>,
    /// Why the last stream ended, if none has joined since.
    pub last_failure: Option<Error>,
    /// Why the last commit that it made by itself was refused, if it was.
    pub refusal: Option<Error>,
    pub has_joined: bool,
    /// It owns its partitions until then at least. Missing while it has no stream.
    ///
    /// The group goes on while this machine is suspended, so the lease runs on a clock that counts that time.
    pub lease: Option<boot_time::Instant>,
    pub heartbeat: Option<u64>,
    pub stalled_since: Option<Instant>,
    pub last_commit: Instant,
    pub application: Waker,
    pub stream: Waker,
}

impl Membership {
    pub fn new(group: &str, topics: Vec<String>, options: ConsumerOptions) -> Self {
        Self {
            join: v1::Join {
                member_id: Uuid::new_v4().to_string(),
                ..options.join(group, topics)
            },
            options,
            standing: Standing::Member,
            holdings: Holdings::default(),
            orders: Orders::default(),
            lost: BTreeSet::new(),
            forfeited: Vec::new(),
            has_news: false,
            has_moved: false,
            failures: VecDeque::new(),
            last_failure: None,
            refusal: None,
            has_joined: false,
            lease: None,
            heartbeat: None,
            stalled_since: None,
            last_commit: Instant::now(),
            application: Waker::noop().clone(),
            stream: Waker::noop().clone(),
        }
    }

    pub fn poll_joined(&mut self, context: &Context<'_>) -> Poll<Result<(), Error>> {
        self.application.clone_from(context.waker());
        match self.has_joined {
            true => Poll::Ready(Ok(())),
            false => self
                .failures
                .pop_front()
                .map_or(Poll::Pending, |it| Poll::Ready(Err(it))),
        }
    }

    pub fn poll_event(&mut self, context: &Context<'_>) -> Poll<Result<Event, Error>> {
        self.holdings.finish();
        self.stalled_since = None;
        if let Some(event) = self.news() {
            return Poll::Ready(Ok(event));
        }
        if let Some(failure) = self.failures.pop_front() {
            return Poll::Ready(Err(failure));
        }
        while self.may_hand_out() {
            if let Some(record) = self.take()? {
                return Poll::Ready(Ok(Event::Record(record)));
            }
        }
        self.application.clone_from(context.waker());
        Poll::Pending
    }

    pub fn more(&mut self) -> Option<StoredRecord> {
        if !(self.holdings.continues && self.may_hand_out()) {
            return None;
        }
        self.stalled_since = None;
        self.take().unwrap_or_else(|failure| {
            self.report(failure);
            None
        })
    }

    pub fn put_back(&mut self) {
        self.holdings.put_back();
        self.tell_of_move();
    }

    pub fn position(&self, partition: &TopicPartition) -> Result<Offset, Error> {
        Ok(self.owned(partition)?.position)
    }

    pub fn seek(&mut self, partition: &TopicPartition, offset: Offset) -> Result<(), Error> {
        self.owned(partition)?;
        self.holdings.seek(partition, offset);
        self.tell_of_move();
        Ok(())
    }

    pub fn set_paused(&mut self, partition: &TopicPartition, paused: bool) -> Result<(), Error> {
        if self.owned(partition)?.paused != paused {
            self.holdings
                .restart(partition, |held| held.paused = paused);
            self.tell_of_move();
        }
        Ok(())
    }

    /// Orders a commit of these offsets, or of all that has been handed out.
    pub fn commit(
        &mut self,
        offsets: Option<Vec<(TopicPartition, Offset)>>,
    ) -> Result<oneshot::Receiver<Result<(), Error>>, Error> {
        match &self.standing {
            Standing::Fenced(cause) => return Err(cause.clone()),
            Standing::Stalled => return Err(self.stall()),
            _ => {}
        }
        let offsets = offsets.unwrap_or_else(|| {
            self.holdings.finish();
            let mut positions = self.holdings.positions();
            let is_due = self.is_due();
            positions.retain(|(it, position)| is_due(&self.holdings.held[it], *position));
            positions
        });
        let offsets = offsets
            .iter()
            .map(|(it, offset)| Ok(self.owned(it)?.at(*offset)));
        let (offsets, (answer, answered)) =
            (offsets.collect::<Result<Vec<_>, _>>()?, oneshot::channel());
        if offsets.is_empty() {
            _ = answer.send(Ok(()));
        } else {
            self.order(Order::Commit(offsets, Some(answer)));
        }
        Ok(answered)
    }

    pub fn poll_claim(
        &mut self,
        context: &Context<'_>,
        partition: &TopicPartition,
    ) -> Poll<Result<v1::SendOffsetsRequest, Error>> {
        self.application.clone_from(context.waker());
        let held = self.owned(partition)?;
        self.lease.map_or(Poll::Pending, |_| {
            Poll::Ready(Ok(v1::SendOffsetsRequest {
                group: self.join.group.clone(),
                member_id: self.join.member_id.clone(),
                attachment: self.join.attachment,
                offsets: vec![held.at(held.position)],
                ..Default::default()
            }))
        })
    }

    pub fn close(&mut self) {
        self.standing = match std::mem::replace(&mut self.standing, Standing::Closing) {
            Standing::Fenced(cause) => {
                let uncommitted = std::mem::take(&mut self.forfeited);
                Standing::Closed(closed(cause, uncommitted))
            }
            Standing::Member => {
                self.leave();
                Standing::Closing
            }
            Standing::Stalled | Standing::Closing => Standing::Closing,
            closed @ Standing::Closed(_) => closed,
        };
    }

    pub fn poll_closed(&mut self, context: &Context<'_>) -> Poll<Result<(), CloseError>> {
        self.application.clone_from(context.waker());
        match &self.standing {
            Standing::Closed(outcome) => Poll::Ready(outcome.clone()),
            _ => Poll::Pending,
        }
    }

    pub fn give_up(&self, waited: Duration) -> CloseError {
        CloseError {
            cause: self.obstacle().with_doubt(true).after(waited),
            uncommitted: self.uncommitted(),
        }
    }

    /// Why an order has not been answered.
    pub fn obstacle(&self) -> Error {
        self.last_failure.clone().unwrap_or_else(|| {
            let message = "the coordinator did not answer; see `millrace cluster status`";
            Error::passing(ErrorCode::NotConfirmed, message)
        })
    }

    pub fn stall(&self) -> Error {
        let message = format!(
            "the consumer has left group {:?}, because the application made no progress for {:?}; process faster, or raise the processing timeout",
            self.join.group, self.options.processing_timeout
        );
        Error::refused(ErrorCode::MemberFenced, message)
    }

    pub fn report(&mut self, failure: Error) {
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back(failure);
    }

    pub fn order(&mut self, order: Order) {
        self.orders.push(order);
        self.stream.wake_by_ref();
    }

    /// Commits what is finished in the partitions that pass `test`, unless commits are manual.
    pub fn commit_finished(&mut self, test: impl Fn(Phase) -> bool) {
        let offsets: Vec<_> = {
            let (finished, is_due) = (self.holdings.finished(), self.is_due());
            let due = finished.filter(|&(held, offset)| test(held.phase) && is_due(held, offset));
            due.map(|(held, offset)| held.at(offset)).collect()
        };
        if !offsets.is_empty() && self.options.commit_mode != CommitMode::Manual {
            self.order(Order::Commit(offsets, None));
        }
    }

    pub fn leave(&mut self) {
        if self.options.commit_mode == CommitMode::AtMostOnce {
            // What has been handed out must never be handed out again.
            self.holdings.finish();
        }
        self.commit_finished(|phase| phase != Phase::Releasing);
        self.order(Order::Leave);
    }

    /// What a commit at least once has yet to store.
    pub fn uncommitted(&self) -> Vec<(TopicPartition, Offset)> {
        let is_automatic = self.options.commit_mode != CommitMode::Manual;
        let finished = self.holdings.finished();
        let finished = finished.filter(|(held, offset)| is_automatic && held.committed != *offset);
        let named = finished.map(|(held, offset)| (TopicPartition::from_node(&held.named), offset));
        named.collect()
    }

    /// Tells whether committing an offset would change anything, once the commits that wait are done.
    fn is_due(&self) -> impl Fn(&Held, Offset) -> bool {
        let committing = self.orders.committing();
        move |held, offset| held.committed != offset || committing.contains(&held.named)
    }

    /// The next change of partitions that the application must hear of. It has dealt with the last.
    fn news(&mut self) -> Option<Event> {
        if !self.has_news {
            return None;
        }
        self.rejoin();
        if !self.lost.is_empty() {
            return Some(Event::Lost(
                std::mem::take(&mut self.lost).into_iter().collect(),
            ));
        }
        if self.standing != Standing::Member {
            return None;
        }
        self.commit_finished(|phase| phase == Phase::Parting);
        let parting = self.holdings.advance(Phase::Parting, Phase::Releasing);
        if !parting.is_empty() {
            self.order(Order::Release(parting));
        }
        let revoked = self.holdings.advance(Phase::Revoked, Phase::Parting);
        if !revoked.is_empty() {
            return Some(Event::Revoked(revoked));
        }
        self.has_news = false;
        let assigned = self.holdings.advance(Phase::New, Phase::Active);
        (!assigned.is_empty()).then_some(Event::Assigned(assigned))
    }

    fn rejoin(&mut self) {
        if matches!(self.standing, Standing::Fenced(_)) {
            (self.join.member_id, self.join.resume) = (Uuid::new_v4().to_string(), false);
            self.standing = Standing::Member;
            self.stream.wake_by_ref();
        }
    }

    /// At most once, it orders the commit that the next record waits for.
    fn may_hand_out(&mut self) -> bool {
        let is_leased = self.lease > Some(boot_time::Instant::now());
        let is_owner = self.standing == Standing::Member && is_leased;
        let Some((held, end)) = self.holdings.upcoming().filter(|_| is_owner) else {
            return false;
        };
        if self.options.commit_mode != CommitMode::AtMostOnce {
            return true;
        }
        if self.orders.is_empty() && held.committed < end {
            self.order(Order::Commit(vec![held.at(end)], None));
        }
        self.orders.is_empty()
    }

    fn take(&mut self) -> Result<Option<StoredRecord>, Error> {
        let taken = self.holdings.take();
        self.has_moved |= taken.is_err();
        if self.holdings.credit > 0 {
            self.stream.wake_by_ref();
        }
        taken
    }

    fn tell_of_move(&mut self) {
        self.has_moved = true;
        self.stream.wake_by_ref();
    }

    fn owned(&self, partition: &TopicPartition) -> Result<&Held, Error> {
        let held = self.holdings.held.get(partition);
        let held = held.filter(|held| !matches!(held.phase, Phase::New | Phase::Releasing));
        held.ok_or_else(|| {
            let message = format!(
                "this consumer does not own {partition}; use only partitions that it was assigned and has not lost"
            );
            Error::refused(ErrorCode::NotOwner, message)
        })
    }
}

/// The outcome of closing a consumer that is out of its group.
pub fn closed(cause: Error, uncommitted: Vec<(TopicPartition, Offset)>) -> Result<(), CloseError> {
    match uncommitted.is_empty() {
        true => Ok(()),
        false => Err(CloseError { cause, uncommitted }),
    }
}
