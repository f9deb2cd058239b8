//! What a member and its session say to each other, whatever the protocol.

use std::time::Duration;

use futures_util::future::BoxFuture;
use millrace_budget::Arriving;
use millrace_cluster::check_name;
use millrace_coordinator::wire::Assignor;
use millrace_error::Error;
use millrace_partition::Isolation;
use millrace_record::{Offset, Record};
use millrace_topics::{Fetched, Portion, Target};
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;

use crate::{GroupOffset, SESSION_TIMEOUTS, TopicPartition, check_label, check_topic_count};

pub(super) const MAX_CREDIT: usize = 1 << 16;

/// A way to find an offset in a partition.
#[derive(Clone, Copy, Debug)]
pub enum SeekTarget {
    /// Exactly this offset.
    Offset(Offset),
    /// By asking the partition.
    Target(Target),
}

/// A member's first message. `Join` in the public API says what each field means.
#[derive(Debug)]
#[allow(missing_docs, reason = "the API documents them")]
pub struct Join {
    pub group: String,
    pub topics: Vec<String>,
    pub client_id: String,
    pub assignor: Assignor,
    pub start: SeekTarget,
    pub session_timeout: Duration,
    pub processing_timeout: Duration,
    pub sends_heartbeats: bool,
    pub credit: u32,
    pub portion: Portion,
    pub isolation: Isolation,
    pub member_id: String,
    pub attachment: u64,
    pub resume: bool,
    pub held: Vec<GroupOffset>,
    pub paused: Vec<TopicPartition>,
}

/// A member's later messages.
#[allow(missing_docs, reason = "the API documents them")]
pub enum Request {
    Credit(u32),
    Commit(Vec<GroupOffset>),
    Transact(Transact),
    Release(Vec<TopicPartition>),
    Seek(TopicPartition, SeekTarget),
    Pause(Vec<TopicPartition>),
    Resume(Vec<TopicPartition>),
    Heartbeat(u64),
    Leave,
}

/// Records and offsets to commit together.
pub struct Transact {
    /// What the member has made of its input.
    pub outputs: Vec<Output>,
    /// How far each piece of that input reaches, and where the piece began, if the member says.
    pub offsets: Vec<(GroupOffset, Option<Offset>)>,
    /// Counts the message against the node's budget.
    pub memory: Arriving,
}

/// Records for one topic.
pub struct Output {
    /// The topic's name.
    pub topic: String,
    /// The records, which are placed by key.
    pub records: Vec<Record>,
}

/// Runs a member's transactions. The write path is built on this crate, so the broker supplies it.
pub trait Transactor: Send + Sync {
    /// Refuses outputs that the member may not write.
    fn check(&self, outputs: &[Output]) -> Result<(), Error>;

    /// Commits all of it or none. Only after `ErrorKind::NotConfirmed` is it unknown which.
    fn commit(
        &mut self,
        outputs: Vec<Output>,
        offsets: Vec<GroupOffset>,
    ) -> BoxFuture<'_, Result<(), Error>>;
}

impl Request {
    pub(super) fn is_move(&self) -> bool {
        matches!(self, Self::Seek(..) | Self::Pause(_))
    }
}

/// What a member is told.
#[allow(missing_docs, reason = "the API documents them")]
pub enum Event {
    Joined {
        member_id: String,
        addresses: Vec<String>,
    },
    Assigned(Vec<GroupOffset>),
    Revoked(Vec<TopicPartition>),
    Lost(Vec<TopicPartition>),
    /// The permit is its place among the events.
    /// With the member's place before these records.
    Records(TopicPartition, Offset, Box<Fetched>, OwnedSemaphorePermit),
    Committed(Result<(), Error>),
    Sought(TopicPartition, Result<Offset, Error>),
    Unreadable(TopicPartition, Error),
    Lease(u64, Duration),
}

impl Join {
    /// Checks the request, sorts its topics, and makes up a member id if none is given.
    pub fn checked(mut self: Box<Self>) -> Result<Box<Self>, Error> {
        if self.member_id.is_empty() && !self.resume {
            self.member_id = Uuid::new_v4().to_string();
        }
        check_label("member id", &self.member_id)?;
        if !self.client_id.is_empty() {
            check_label("client id", &self.client_id)?;
        }
        check_topic_count(&mut self.topics)?;
        self.topics.iter().try_for_each(|name| check_name(name))?;
        let fault = if self.topics.is_empty() {
            "a member cannot subscribe to 0 topics; name at least one".into()
        } else if !SESSION_TIMEOUTS.contains(&self.session_timeout) {
            let given = self.session_timeout;
            format!("a session timeout of {given:?} is out of range; give 1 second to 1 hour")
        } else if self.credit as usize > MAX_CREDIT {
            let given = self.credit;
            format!("a credit of {given} is too much; it counts messages, up to {MAX_CREDIT}")
        } else if !self.resume && !self.held.is_empty() {
            "only a member that resumes can hold partitions; set `resume`, or leave `held` empty"
                .into()
        } else {
            return Ok(self);
        };
        Err(Error::invalid(fault))
    }
}
