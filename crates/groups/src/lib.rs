//! Consumer groups, for every front: this is where the coordinator, the metadata and the partitions meet.
//!
//! This crate knows no transaction logic and no wire protocol. Start with [`Shards`], the coordinator's client.
//! `session` serves a member with a stream, and `polled` and `classic` serve Kafka's two protocols. The coordinator's
//! state machine does the fencing of members; `session/liveness` keeps the lease that stops a fenced member's records.

mod admin;
mod barriers;
mod classic;
mod controller;
mod lag;
mod migration;
mod offsets;
mod pattern;
mod polled;
mod refusals;
mod session;
mod shards;

use std::ops::RangeInclusive;
use std::time::Duration;

use millrace_cluster::Topic;
use millrace_coordinator::wire;
use millrace_error::{Error, ErrorKind};
use millrace_record::{Offset, now_ms};
use millrace_topics::TopicName;

pub use self::admin::{GroupAdmin, GroupDescription, GroupMember, GroupProgress};
pub use self::barriers::commits;
pub use self::classic::{ClassicProtocol, JoinReply, JoinRequest};
pub use self::controller::GroupController;
pub use self::lag::{Lag, topics_of};
pub use self::offsets::{GroupOffsets, OffsetStore};
pub use self::pattern::matcher;
pub use self::polled::{ConsumerProtocol, Heartbeat, HeartbeatReply};
pub use self::refusals::Failure;
pub use self::session::{
    Event, Join, Output, QUEUED_EVENTS, Request, SeekTarget, StreamProtocol, Transact, Transactor,
};
pub use self::shards::{Listing, Route, Shards};

const MAX_NAME_BYTES: usize = 255;
const MAX_MEMBERS: u32 = 2000;
const MAX_TOPICS: usize = 1000;
/// The most metadata that is stored with an offset.
pub const MAX_METADATA_BYTES: usize = 4 << 10;
/// The session timeouts that a member with a stream may have.
const SESSION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(3600);

/// One partition of one topic.
#[derive(Clone, Debug)]
pub struct TopicPartition {
    /// The topic.
    pub topic: TopicName,
    /// The partition.
    pub partition: u32,
}

/// The next offset to read in a partition.
#[derive(Clone, Debug)]
pub struct GroupOffset {
    /// The partition.
    pub partition: TopicPartition,
    /// The offset.
    pub offset: Offset,
    /// The application's own text.
    pub metadata: String,
    /// The leader epoch of the last record read, if the client keeps track.
    pub leader_epoch: Option<i32>,
    /// A Kafka client's negative offset, with `offset` then 0. Other clients see no offset for the partition.
    pub negative: Option<i64>,
}

impl TopicPartition {
    fn of(topic: &wire::Topic, partition: u32) -> Self {
        let name = topic.name.clone();
        let id = topic.id.parse().ok();
        let topic = TopicName { name, id };
        Self { topic, partition }
    }

    /// The partition at `offset`, without metadata.
    pub fn at(self, offset: Offset) -> GroupOffset {
        GroupOffset {
            partition: self,
            offset,
            metadata: String::new(),
            leader_epoch: None,
            negative: None,
        }
    }
}

impl GroupOffset {
    fn into_stored(self, partition: wire::Partition) -> Result<wire::Offset, Error> {
        let size = self.metadata.len();
        if size > MAX_METADATA_BYTES {
            let message =
                format!("an offset's metadata has {size} bytes; keep it to {MAX_METADATA_BYTES}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(wire::Offset {
            partition: Some(partition),
            offset: self.offset,
            metadata: self.metadata,
            time_ms: now_ms(),
            leader_epoch: self.leader_epoch,
            negative: self.negative,
        })
    }
}

/// What the coordinator is told of a topic.
fn fact(topic: &Topic) -> wire::Topic {
    wire::Topic {
        name: topic.name.clone(),
        id: topic.id.to_string(),
        serial: topic.serial(),
        layout_epoch: topic.layout_epoch(),
        partitions: topic.partitions.len() as u32,
        draining: topic.partitions.len() as u32 - topic.partition_count(),
        frees: topic.frees(),
        initial_offsets: topic.initial_offsets().collect(),
    }
}

/// Sorts a member's topics, and checks how many they are.
fn check_topic_count(topics: &mut Vec<String>) -> Result<(), Error> {
    topics.sort_unstable();
    topics.dedup();
    let count = topics.len();
    if count > MAX_TOPICS {
        let message =
            format!("a member cannot subscribe to {count} topics; name at most {MAX_TOPICS}");
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// Checks a name or an id. `what` is the field that gave the text.
pub fn check_label(what: &str, text: &str) -> Result<(), Error> {
    let fault = if text.is_empty() {
        "is empty".into()
    } else if text.len() > MAX_NAME_BYTES {
        format!("has {} bytes", text.len())
    } else if let Some(bad) = text.chars().find(|c| c.is_control()) {
        format!("{text:?} has {bad:?}")
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the {what} {fault}; use 1 to {MAX_NAME_BYTES} bytes without control characters"
    )))
}

fn check_optional_label(what: &str, text: Option<&str>) -> Result<(), Error> {
    text.map_or(Ok(()), |text| check_label(what, text))
}

/// Tells one attachment's timer from every other's.
fn new_stream() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}
