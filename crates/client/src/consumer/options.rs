//! A consumer's settings.

use std::time::Duration;

use millrace_proto::v1::{self, place};

use crate::StartAt;
use crate::pool::LONGEST_TIMEOUT;

/// Responses that a node may send ahead of the application.
const CREDIT: u32 = 32;

/// How a group's partitions are shared. The group uses the one that most of its members ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Assignor {
    /// Evenly, moving as few partitions as possible.
    #[default]
    Sticky,
    /// Each topic in consecutive ranges, in the order in which the members joined. Topics of one size are split alike.
    Range,
    /// The partitions of all topics, dealt to the members in turn.
    RoundRobin,
}

/// When a consumer commits by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommitMode {
    /// What is finished: at each interval, before a partition moves, and on closing. A crash repeats records.
    #[default]
    AtLeastOnce,
    /// A whole response, before its first record is handed out. A crash loses the rest of it, and repeats nothing.
    AtMostOnce,
    /// Never.
    Manual,
}

/// How a consumer behaves. Start from `ConsumerOptions::default()`.
#[derive(Clone, Debug)]
pub struct ConsumerOptions {
    client_id: String,
    assignor: Assignor,
    start: StartAt,
    pub(super) commit_mode: CommitMode,
    pub(super) commit_interval: Duration,
    pub(super) session_timeout: Duration,
    pub(super) processing_timeout: Duration,
    pub(super) close_timeout: Duration,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self {
            client_id: String::new(),
            assignor: Assignor::Sticky,
            start: StartAt::Start,
            commit_mode: CommitMode::AtLeastOnce,
            commit_interval: Duration::from_secs(1),
            session_timeout: Duration::from_secs(10),
            processing_timeout: Duration::from_secs(300),
            close_timeout: Duration::from_secs(10),
        }
    }
}

impl ConsumerOptions {
    /// A label that `millrace group describe` shows, of up to 255 bytes. Empty by default.
    pub fn client_id(mut self, client_id: impl Into<String>) -> Self {
        self.client_id = client_id.into();
        self
    }

    /// Sticky by default.
    pub fn assignor(mut self, assignor: Assignor) -> Self {
        self.assignor = assignor;
        self
    }

    /// Where to read a partition for which the group has no offset. The start by default.
    ///
    /// Any other place is committed as soon as it is found, in every mode, so that the next owner skips nothing.
    pub fn start(mut self, start: StartAt) -> Self {
        self.start = start;
        self
    }

    /// At least once by default.
    pub fn commit_mode(mut self, commit_mode: CommitMode) -> Self {
        self.commit_mode = commit_mode;
        self
    }

    /// How often finished records are committed, at least once. 1 s by default, and 100 ms at the least.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.commit_interval = interval;
        self
    }

    /// How long the process may be frozen or cut off before it loses its partitions. 10 s by default; 1 s to 1 hour.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.session_timeout = timeout;
        self
    }

    /// How long the application may have records or events to deal with, and ask for none, before it loses its
    /// partitions. 5 minutes by default. It joins again when it next asks.
    pub fn processing_timeout(mut self, timeout: Duration) -> Self {
        self.processing_timeout = timeout;
        self
    }

    /// How long closing may take. 10 s by default.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    pub(super) fn join(&self, group: &str, topics: Vec<String>) -> v1::Join {
        let assignor = match self.assignor {
            Assignor::Sticky => v1::Assignor::Sticky,
            Assignor::Range => v1::Assignor::Range,
            Assignor::RoundRobin => v1::Assignor::RoundRobin,
        };
        let target = Some(match self.start {
            StartAt::Start => place::Target::Position(v1::Position::Start.into()),
            StartAt::End => place::Target::Position(v1::Position::End.into()),
            StartAt::Offset(offset) => place::Target::Offset(offset),
            StartAt::Timestamp(timestamp) => place::Target::Timestamp(timestamp),
        });
        let ms = |time: Duration| time.as_millis().clamp(1, u32::MAX.into()) as u32;
        v1::Join {
            group: group.into(),
            topics,
            client_id: self.client_id.clone(),
            assignor: assignor.into(),
            start: Some(v1::Place { target }),
            session_timeout_ms: ms(self.session_timeout),
            // The consumer times itself first, and so has time to commit what is finished.
            processing_timeout_ms: ms(self.processing_timeout.saturating_add(self.session_timeout)),
            sends_heartbeats: true,
            credit: CREDIT,
            format: v1::Format::Batches.into(),
            ..v1::Join::default()
        }
    }
}
