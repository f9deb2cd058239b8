//! What a consumer's stream and its clock do to its state. No I/O.

use std::collections::VecDeque;
use std::time::Instant;

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;
use millrace_proto::v1::{self, place};

use super::CommitMode;
use super::holdings::Phase;
use super::membership::{Membership, Standing, closed};
use super::orders::Order;
use crate::{Error, ErrorCode, TopicPartition};

impl Membership {
    /// The first message of a new stream. Every earlier stream ends.
    pub fn attach(&mut self) -> v1::Join {
        self.join.attachment += 1;
        self.holdings.detach();
        let held = || self.holdings.held.values();
        let paused = held().filter(|held| held.paused);
        v1::Join {
            held: held().map(|held| held.at(held.position)).collect(),
            paused: paused.map(|held| held.named.clone()).collect(),
            ..self.join.clone()
        }
    }

    /// The stream has ended with this failure, or with none.
    pub fn detach(&mut self, failure: Option<Error>) {
        self.join.attachment += 1;
        self.stream.wake_by_ref();
        (self.lease, self.heartbeat) = (None, None);
        self.holdings.detach();
        match failure {
            Some(fenced) if fenced.code() == ErrorCode::MemberFenced => self.fence(fenced),
            None if self.orders.has_sent_leave() => {
                let refusal = self.refusal.take();
                self.fence(refusal.unwrap_or_else(|| self.stall()));
            }
            failure => {
                self.orders.detach();
                self.last_failure = failure.map(|it| it.or_earlier(self.last_failure.take()));
            }
        }
    }

    /// Adds the messages that are to be sent now.
    pub fn requests(&mut self, requests: &mut VecDeque<Request>) {
        requests.extend(self.heartbeat.take().map(Request::Heartbeat));
        if self.holdings.credit > 0 {
            requests.push_back(Request::Credit(std::mem::take(&mut self.holdings.credit)));
        }
        if std::mem::take(&mut self.has_moved) {
            self.moves(requests);
        }
        while let Some(order) = self.orders.next() {
            requests.push_back(match order {
                Order::Commit(offsets, _) => Request::Commit(v1::Commit { offsets }),
                Order::Leave => Request::Leave(v1::Leave {}),
                Order::Release(mut partitions) => {
                    let held = &mut self.holdings;
                    partitions.retain(|it| {
                        held.held
                            .get(it)
                            .is_some_and(|it| it.phase == Phase::Releasing)
                    });
                    let released = partitions.iter().filter_map(|it| held.remove(it));
                    let partitions = released.map(|held| held.named).collect();
                    Request::Release(v1::TopicPartitions { partitions })
                }
            });
        }
    }

    /// Takes in any event but `joined` and `lease`, which need the stream's clock.
    pub fn receive(&mut self, event: Event) {
        match event {
            Event::Assigned(assigned) => {
                assigned
                    .offsets
                    .into_iter()
                    .for_each(|it| self.holdings.assign(it));
                self.has_news = true;
            }
            Event::Revoked(revoked) => self.revoke(revoked.partitions),
            Event::Lost(lost) => lost.partitions.iter().for_each(|it| self.lose(it)),
            Event::Records(records) => {
                if let Err(failure) = self.holdings.receive(records) {
                    self.has_moved = true;
                    self.report(failure);
                }
            }
            Event::Committed(v1::Committed { error }) => {
                let outcome = error.map_or(Ok(()), |error| Err(Error::from_node(error)));
                let stored = self.orders.committed(outcome);
                self.refusal = stored.as_ref().err().cloned();
                // A member that is fenced hears so from the end of its stream.
                if let Some(refusal) = self
                    .refusal
                    .clone()
                    .filter(|it| it.code() != ErrorCode::MemberFenced)
                {
                    self.report(refusal.context("an automatic commit was refused"));
                }
                for stored in stored.unwrap_or_default() {
                    if let Some(held) = self.holdings.find(&stored.partition.unwrap_or_default()) {
                        held.committed = stored.offset;
                    }
                }
            }
            Event::Sought(sought) => {
                if let Some(held) = self.holdings.find(&sought.partition.unwrap_or_default()) {
                    held.seeks = held.seeks.saturating_sub(1);
                }
            }
            Event::PartitionError(failure) => {
                match Error::from_node(failure.error.unwrap_or_default()) {
                    passing
                        if passing.is_retriable()
                            && passing.code() == ErrorCode::OffsetOutOfRange =>
                    {
                        tracing::warn!("{passing}")
                    }
                    passing if passing.is_retriable() => tracing::warn!("{passing} (still trying)"),
                    lasting => self.report(lasting),
                }
            }
            Event::Joined(_) | Event::Lease(_) => {}
        }
        self.stream.wake_by_ref();
    }

    /// Commits when it is time, and leaves if the application has stalled.
    pub fn tick(&mut self, now: Instant) {
        if self.standing != Standing::Member {
            return;
        }
        let is_due = now.duration_since(self.last_commit) >= self.options.commit_interval;
        if is_due && self.orders.is_empty() && self.options.commit_mode == CommitMode::AtLeastOnce {
            self.last_commit = now;
            self.commit_finished(|_| true);
        }
        let is_busy = self.holdings.is_busy() || self.has_news;
        self.stalled_since = is_busy.then(|| self.stalled_since.unwrap_or(now));
        let stalled = self.stalled_since.map(|since| now.duration_since(since));
        if stalled > Some(self.options.processing_timeout) {
            self.standing = Standing::Stalled;
            self.leave();
        }
    }

    fn moves(&mut self, requests: &mut VecDeque<Request>) {
        let (mut paused, mut resumed) = (Vec::new(), Vec::new());
        for held in self.holdings.held.values_mut().filter(|held| held.moved) {
            held.moved = false;
            if held.paused {
                paused.push(held.named.clone());
                continue;
            }
            held.seeks += 1;
            resumed.push(held.named.clone());
            let target = Some(place::Target::Offset(held.position));
            requests.push_back(Request::Seek(v1::Seek {
                partition: Some(held.named.clone()),
                place: Some(v1::Place { target }),
            }));
        }
        let some = |partitions: Vec<_>| {
            (!partitions.is_empty()).then_some(v1::TopicPartitions { partitions })
        };
        requests.extend(some(paused).map(Request::Pause));
        requests.extend(some(resumed).map(Request::Resume));
    }

    fn revoke(&mut self, partitions: Vec<v1::TopicPartition>) {
        let mut unseen = Vec::new();
        for named in partitions {
            let partition = TopicPartition::from_node(&named);
            let Some(held) = self.holdings.find(&named) else {
                continue;
            };
            held.phase = match held.phase {
                Phase::New => {
                    unseen.push(partition.clone());
                    Phase::Releasing
                }
                Phase::Active => Phase::Revoked,
                later => later,
            };
            self.has_news |= held.phase == Phase::Revoked;
            self.holdings.drop_chunks(&partition);
        }
        if !unseen.is_empty() {
            self.order(Order::Release(unseen));
        }
    }

    fn lose(&mut self, named: &v1::TopicPartition) {
        let Some(phase) = self.holdings.find(named).map(|held| held.phase) else {
            return;
        };
        let partition = TopicPartition::from_node(named);
        self.holdings.remove(&partition);
        self.orders.forget(named);
        if !matches!(phase, Phase::New | Phase::Releasing) {
            self.lost.insert(partition);
            self.has_news = true;
        }
    }

    /// It is out of the group, whether it left or was dropped.
    fn fence(&mut self, cause: Error) {
        let uncommitted = self.uncommitted();
        self.orders.fail(&cause);
        let held = self.holdings.held.values().map(|held| held.named.clone());
        Vec::from_iter(held)
            .iter()
            .for_each(|named| self.lose(named));
        self.has_news = true;
        if self.standing == Standing::Closing {
            self.standing = Standing::Closed(closed(cause, uncommitted));
        } else {
            tracing::warn!("{cause}");
            (self.standing, self.forfeited) = (Standing::Fenced(cause), uncommitted);
        }
    }
}
