//! What a consumer's stream and its clock do to its state. No I/O.

use std::collections::VecDeque;
use std::time::Instant;

use millrace_proto::v1;
use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;

use super::commands::Command;
use super::holdings::Ownership;
use super::membership::{MemberState, Membership, closed};
use super::options::CommitMode;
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

    /// Takes note that the stream has ended, with `failure` or cleanly.
    pub fn detach(&mut self, failure: Option<Error>) {
        self.join.attachment += 1;
        self.stream.wake_by_ref();
        (self.lease, self.heartbeat) = (None, None);
        self.holdings.detach();
        match failure {
            Some(fenced) if fenced.code() == ErrorCode::MemberFenced => self.fence(fenced),
            None if self.commands.has_sent_leave() => {
                let refusal = self.commit_refusal.take();
                self.fence(refusal.unwrap_or_else(|| self.stall()));
            }
            failure => {
                self.commands.detach();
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
        self.holdings.request_moves(requests);
        while let Some(command) = self.commands.next() {
            requests.push_back(match command {
                Command::Commit(offsets, _) => Request::Commit(v1::Commit { offsets }),
                Command::Leave => Request::Leave(v1::Leave {}),
                Command::Release(partitions) => Request::Release(self.holdings.release(partitions)),
            });
        }
    }

    /// Takes in any event but `joined` and `lease`, which need the stream's clock.
    pub fn receive(&mut self, event: Event) {
        match event {
            Event::Assigned(assigned) => {
                for start in assigned.offsets {
                    self.holdings.assign(start);
                }
                self.has_news = true;
            }
            Event::Revoked(revoked) => self.revoke(revoked.partitions),
            Event::Lost(lost) => lost.partitions.iter().for_each(|it| self.lose(it)),
            Event::Records(records) => {
                if let Err(failure) = self.holdings.receive(records) {
                    self.report(failure);
                }
            }
            Event::Committed(v1::Committed { error }) => {
                let outcome = error.map_or(Ok(()), |error| Err(Error::from_node(error)));
                let stored = self.commands.committed(outcome);
                self.commit_refusal = stored.as_ref().err().cloned();
                // A member that is fenced hears so from the end of its stream.
                if let Some(refusal) = self.commit_refusal.clone()
                    && refusal.code() != ErrorCode::MemberFenced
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
                let error = Error::from_node(failure.error.unwrap_or_default());
                match error.code() {
                    _ if !error.is_retriable() => self.report(error),
                    ErrorCode::OffsetOutOfRange => tracing::warn!("{error}"),
                    _ => tracing::warn!("{error} (still trying)"),
                }
            }
            Event::Joined(_) | Event::Lease(_) | Event::Keepalive(_) => {}
        }
        self.stream.wake_by_ref();
    }

    /// Commits when it is time, and leaves if the application has stalled.
    pub fn tick(&mut self, now: Instant) {
        if self.state != MemberState::Member {
            return;
        }
        let is_due = now.duration_since(self.last_commit) >= self.options.commit_interval;
        if is_due && self.commands.is_empty() && self.options.commit_mode == CommitMode::AtLeastOnce
        {
            self.last_commit = now;
            self.commit_finished(|_| true);
        }
        let is_busy = self.holdings.is_busy() || self.has_news;
        self.stalled_since = is_busy.then(|| self.stalled_since.unwrap_or(now));
        let stalled = self.stalled_since.map(|since| now.duration_since(since));
        if stalled > Some(self.options.processing_timeout) {
            self.state = MemberState::Stalled;
            self.leave();
        }
    }

    fn revoke(&mut self, partitions: Vec<v1::TopicPartition>) {
        let mut unseen = Vec::new();
        for named in partitions {
            let partition = TopicPartition::from_node(&named);
            let Some(held) = self.holdings.find(&named) else {
                continue;
            };
            held.ownership = match held.ownership {
                Ownership::New => {
                    unseen.push(partition.clone());
                    Ownership::Releasing
                }
                Ownership::Active => Ownership::Revoked,
                later => later,
            };
            self.has_news |= held.ownership == Ownership::Revoked;
            self.holdings.drop_chunks(&partition);
        }
        if !unseen.is_empty() {
            self.enqueue(Command::Release(unseen));
        }
    }

    fn lose(&mut self, named: &v1::TopicPartition) {
        let Some(ownership) = self.holdings.find(named).map(|held| held.ownership) else {
            return;
        };
        let partition = TopicPartition::from_node(named);
        self.holdings.remove(&partition);
        self.commands.forget(named);
        if ownership.is_announced() {
            self.lost.insert(partition);
            self.has_news = true;
        }
    }

    /// Gives up every partition, because the consumer has left its group or been dropped from it.
    fn fence(&mut self, cause: Error) {
        let uncommitted = self.uncommitted();
        self.commands.fail(&cause);
        let held = self.holdings.held.values().map(|held| held.named.clone());
        for named in Vec::from_iter(held) {
            self.lose(&named);
        }
        self.has_news = true;
        if self.state == MemberState::Closing {
            self.state = MemberState::Closed(closed(cause, uncommitted));
        } else {
            tracing::warn!("{cause}");
            (self.state, self.forfeited) = (MemberState::Fenced(cause), uncommitted);
        }
    }
}
