//! Consumer groups, for every front: this is where the coordinator, the metadata and the partitions meet.
//!
//! `session` serves a member's stream, and `polled` and `classic` the members that have none. `admin` is what needs no
//! membership, and `keeper` what no client asks for. `barriers` keeps keys in order through resizes, and `expiry` deletes
//! the groups that nobody uses. `migration` serves a group that changes its protocol.

mod admin;
mod barriers;
mod classic;
mod expiry;
mod keeper;
mod lag;
mod migration;
mod pattern;
mod polled;
mod route;
mod session;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use millrace_cluster::check_name;
use millrace_coordinator::Shard;
use millrace_coordinator::wire;
use millrace_record::{Offset, now_ms};
use millrace_replication::GroupPlan;

pub use self::admin::{GroupDescription, GroupMember, GroupOffsets, Progress};
pub use self::classic::{Entered, Entrant};
pub use self::lag::Lag;
pub use self::polled::{Heartbeat, Standing};
pub use self::route::Failure;
pub use self::session::{Event, Join, Place, QUEUED_EVENTS, Request};
pub use millrace_coordinator::pack;
pub use millrace_coordinator::wire::{
    Assignor, Claim, ClassicMember, Description, PartitionRun, Phase, Protocol, Refusal, Round,
    Stage,
};

pub(crate) use self::barriers::commits;
pub(crate) use self::lag::topics_of;
pub(crate) use self::pattern::matcher;
pub(crate) use self::route::Route;
use crate::{Broker, Error, ErrorKind, Isolation, Target, Topic, TopicName};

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
    /// That of the last record read, if the client keeps track.
    pub leader_epoch: Option<i32>,
    /// What a Kafka client has given in place of an offset, which is then 0. To anyone else the partition has none.
    pub negative: Option<i64>,
}

impl TopicPartition {
    fn of(topic: &wire::Topic, partition: u32) -> Self {
        let (name, id) = (topic.name.clone(), topic.id.parse().ok());
        Self {
            topic: TopicName { name, id },
            partition,
        }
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
        if self.metadata.len() > MAX_METADATA_BYTES {
            let message = format!(
                "an offset's metadata has {} bytes; keep it to {MAX_METADATA_BYTES}",
                self.metadata.len()
            );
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
        floors: topic.floors().collect(),
    }
}

/// Sorts a member's topics, and checks them.
fn check_subscription(topics: &mut Vec<String>) -> Result<(), Error> {
    check_topic_count(topics)?;
    Ok(topics.iter().try_for_each(|name| check_name(name))?)
}

/// Sorts a member's topics, and checks how many they are.
fn check_topic_count(topics: &mut Vec<String>) -> Result<(), Error> {
    topics.sort_unstable();
    topics.dedup();
    if topics.len() > MAX_TOPICS {
        return Err(Error::invalid(format!(
            "a member cannot subscribe to {} topics; name at most {MAX_TOPICS}",
            topics.len()
        )));
    }
    Ok(())
}

/// `what` is the field that gave the text.
pub(crate) fn check_label(what: &str, text: &str) -> Result<(), Error> {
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

impl Broker {
    pub(crate) async fn route<'a>(&'a self, group: &'a str) -> Result<Route<'a>, Error> {
        check_label("group's name", group)?;
        Ok(Route {
            broker: self,
            group,
            plan: self.cluster.catalog().await?.shard_of(group),
        })
    }

    pub(crate) fn shard(&self, plan: &GroupPlan) -> Shard {
        Shard::new(self.cluster.replication().clone(), plan.id)
    }

    /// Refuses an offset beyond its partition's end: the records written up to it later would be skipped.
    ///
    /// It fails for a partition that did not answer only if the others pass.
    pub(crate) async fn check_ends(&self, offsets: &[&GroupOffset]) -> Result<(), Error> {
        let mut by_topic = BTreeMap::<_, Vec<&GroupOffset>>::new();
        for offset in offsets {
            let TopicName { name, id } = &offset.partition.topic;
            by_topic.entry((name, id)).or_default().push(offset);
        }
        let mut answered = Ok(());
        for offsets in by_topic.into_values() {
            let topic = &offsets[0].partition.topic;
            let partitions = offsets.iter().map(|it| it.partition.partition).collect();
            let ends = self
                .find_offsets(topic, partitions, Target::End, Isolation::Uncommitted)
                .await?;
            for (GroupOffset { offset, .. }, (partition, end)) in offsets.into_iter().zip(ends) {
                let end = match end {
                    Ok(end) => end.offset,
                    Err(silence) if silence.is_retriable() => {
                        answered = Err(silence);
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                if *offset > end {
                    let message = format!(
                        "offset {offset} is out of range: partition {partition} of topic {:?} ends at {end}; commit at most that",
                        topic.name
                    );
                    return Err(Error::new(ErrorKind::OffsetOutOfRange, message));
                }
            }
        }
        answered
    }
}
