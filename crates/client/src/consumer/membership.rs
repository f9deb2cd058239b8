//! A consumer's state, and what the application's calls do to it. `traffic` has what the stream and the clock do.

use std::collections::{BTreeSet, VecDeque};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use millrace_proto::v1;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::commands::{Command, Commands};
use super::events::{CloseError, Event};
use super::holdings::{Held, Holdings, Ownership};
use super::options::{CommitMode, ConsumerOptions};
use crate::{Error, ErrorCode, Offset, StoredRecord, TopicPartition};

/// Failures that wait for the application. Past this, the oldest are dropped.
const MAX_FAILURES: usize = 1024;

/// Whether a consumer is in its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberState {
    /// In the group, or joining it.
    Member,
    /// The consumer is leaving because the application has stalled.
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
    pub state: MemberState,
    pub holdings: Holdings,
    pub commands: Commands,
    pub lost: BTreeSet<TopicPartition>,
    /// The offsets that were finished but not committed when the consumer was last fenced.
    pub forfeited: Vec<(TopicPartition, Offset)>,
    /// Some partition may have a change of ownership to announce to the application, or to complete.
    pub has_news: bool,
    failures: VecDeque<Error>,
    /// Why the last stream ended, if none has joined since.
    pub last_failure: Option<Error>,
    /// Why the last automatic commit was refused, if it was.
    pub commit_refusal: Option<Error>,
    pub has_joined: bool,
    /// The consumer owns its partitions at least until this time. Missing while it has no stream.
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
            state: MemberState::Member,
            holdings: Holdings::default(),
            commands: Commands::default(),
            lost: BTreeSet::new(),
            forfeited: Vec::new(),
            has_news: false,
            failures: VecDeque::new(),
            last_failure: None,
            commit_refusal: None,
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
        if self.has_joined {
            return Poll::Ready(Ok(()));
        }
        let failure = self.failures.pop_front();
        failure.map_or(Poll::Pending, |failure| Poll::Ready(Err(failure)))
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
        self.stream.wake_by_ref();
    }

    pub fn seek(&mut self, partition: &TopicPartition, offset: Offset) -> Result<(), Error> {
        self.holdings.owned(partition)?;
        self.holdings.seek(partition, offset);
        self.stream.wake_by_ref();
        Ok(())
    }

    pub fn set_paused(&mut self, partition: &TopicPartition, paused: bool) -> Result<(), Error> {
        if self.holdings.owned(partition)?.paused != paused {
            self.holdings
                .restart(partition, |held| held.paused = paused);
            self.stream.wake_by_ref();
        }
        Ok(())
    }

    /// Queues a commit of these offsets, or of all that has been handed out.
    pub fn commit(
        &mut self,
        offsets: Option<Vec<(TopicPartition, Offset)>>,
    ) -> Result<oneshot::Receiver<Result<(), Error>>, Error> {
        match &self.state {
            MemberState::Fenced(cause) => return Err(cause.clone()),
            MemberState::Stalled => return Err(self.stall()),
            _ => {}
        }
        let offsets = offsets.unwrap_or_else(|| {
            self.holdings.finish();
            let mut positions = self.holdings.positions();
            let is_due = self.is_due();
            positions.retain(|(it, position)| is_due(&self.holdings.held[it], *position));
            positions
        });
        let checked = |(partition, offset)| Ok(self.holdings.owned(&partition)?.at(offset));
        let offsets: Vec<_> = offsets
            .into_iter()
            .map(checked)
            .collect::<Result<_, Error>>()?;
        let (answer, answered) = oneshot::channel();
        if offsets.is_empty() {
            _ = answer.send(Ok(()));
        } else {
            self.enqueue(Command::Commit(offsets, Some(answer)));
        }
        Ok(answered)
    }

    pub fn poll_offsets_request(
        &mut self,
        context: &Context<'_>,
        partition: &TopicPartition,
    ) -> Poll<Result<v1::SendOffsetsRequest, Error>> {
        self.application.clone_from(context.waker());
        let held = self.holdings.owned(partition)?;
        self.lease.map_or(Poll::Pending, |_| {
            Poll::Ready(Ok(v1::SendOffsetsRequest {
                // The pipeline puts the records of an aborted transaction back.
                redoes_aborted: true,
                group: self.join.group.clone(),
                member_id: self.join.member_id.clone(),
                attachment: self.join.attachment,
                offsets: vec![held.at(held.position)],
                ..Default::default()
            }))
        })
    }

    pub fn close(&mut self) {
        self.state = match std::mem::replace(&mut self.state, MemberState::Closing) {
            MemberState::Fenced(cause) => {
                let uncommitted = std::mem::take(&mut self.forfeited);
                MemberState::Closed(closed(cause, uncommitted))
            }
            MemberState::Member => {
                self.leave();
                MemberState::Closing
            }
            MemberState::Stalled | MemberState::Closing => MemberState::Closing,
            closed @ MemberState::Closed(_) => closed,
        };
    }

    pub fn poll_closed(&mut self, context: &Context<'_>) -> Poll<Result<(), CloseError>> {
        self.application.clone_from(context.waker());
        match &self.state {
            MemberState::Closed(outcome) => Poll::Ready(outcome.clone()),
            _ => Poll::Pending,
        }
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

    pub fn enqueue(&mut self, command: Command) {
        self.commands.push(command);
        self.stream.wake_by_ref();
    }

    /// Commits what is finished in the partitions that pass `test`, unless commits are manual.
    pub fn commit_finished(&mut self, test: impl Fn(Ownership) -> bool) {
        let offsets: Vec<_> = {
            let finished = self.holdings.finished();
            let is_due = self.is_due();
            let due =
                finished.filter(|&(held, offset)| test(held.ownership) && is_due(held, offset));
            due.map(|(held, offset)| held.at(offset)).collect()
        };
        if !offsets.is_empty() && self.options.commit_mode != CommitMode::Manual {
            self.enqueue(Command::Commit(offsets, None));
        }
    }

    pub fn leave(&mut self) {
        if self.options.commit_mode == CommitMode::AtMostOnce {
            // What has been handed out must never be handed out again.
            self.holdings.finish();
        }
        self.commit_finished(|ownership| ownership != Ownership::Releasing);
        self.enqueue(Command::Leave);
    }

    /// The finished offsets that automatic commits have yet to store.
    pub fn uncommitted(&self) -> Vec<(TopicPartition, Offset)> {
        let is_automatic = self.options.commit_mode != CommitMode::Manual;
        let finished = self.holdings.finished();
        let finished = finished.filter(|(held, offset)| is_automatic && held.committed != *offset);
        let named = finished.map(|(held, offset)| (TopicPartition::from_node(&held.named), offset));
        named.collect()
    }

    /// Tells whether committing an offset would change anything, once the commits that wait are done.
    fn is_due(&self) -> impl Fn(&Held, Offset) -> bool {
        let committing = self.commands.committing();
        move |held, offset| held.committed != offset || committing.contains(&held.named)
    }

    /// The next change of partitions to announce. By asking, the application shows that it has handled the last change.
    fn news(&mut self) -> Option<Event> {
        if !self.has_news {
            return None;
        }
        self.rejoin();
        if !self.lost.is_empty() {
            let lost = std::mem::take(&mut self.lost);
            return Some(Event::Lost(lost.into_iter().collect()));
        }
        if self.state != MemberState::Member {
            return None;
        }
        self.commit_finished(|ownership| ownership == Ownership::Parting);
        let parting = self
            .holdings
            .advance(Ownership::Parting, Ownership::Releasing);
        if !parting.is_empty() {
            self.enqueue(Command::Release(parting));
        }
        let revoked = self
            .holdings
            .advance(Ownership::Revoked, Ownership::Parting);
        if !revoked.is_empty() {
            return Some(Event::Revoked(revoked));
        }
        self.has_news = false;
        let assigned = self.holdings.advance(Ownership::New, Ownership::Active);
        (!assigned.is_empty()).then_some(Event::Assigned(assigned))
    }

    fn rejoin(&mut self) {
        if matches!(self.state, MemberState::Fenced(_)) {
            (self.join.member_id, self.join.resume) = (Uuid::new_v4().to_string(), false);
            self.state = MemberState::Member;
            self.stream.wake_by_ref();
        }
    }

    /// Whether the next record may go to the application. In at-most-once mode, this queues the commit that must come first.
    fn may_hand_out(&mut self) -> bool {
        let is_leased = self.lease > Some(boot_time::Instant::now());
        let is_owner = self.state == MemberState::Member && is_leased;
        let Some((held, end)) = self.holdings.upcoming().filter(|_| is_owner) else {
            return false;
        };
        if self.options.commit_mode != CommitMode::AtMostOnce {
            return true;
        }
        if self.commands.is_empty() && held.committed < end {
            self.enqueue(Command::Commit(vec![held.at(end)], None));
        }
        self.commands.is_empty()
    }

    fn take(&mut self) -> Result<Option<StoredRecord>, Error> {
        let taken = self.holdings.take();
        if self.holdings.credit > 0 {
            self.stream.wake_by_ref();
        }
        taken
    }
}

/// The outcome of closing a consumer that is out of its group.
pub fn closed(cause: Error, uncommitted: Vec<(TopicPartition, Offset)>) -> Result<(), CloseError> {
    match uncommitted.is_empty() {
        true => Ok(()),
        false => Err(CloseError { cause, uncommitted }),
    }
}
