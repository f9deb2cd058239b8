//! Places in a partition, and their offsets.

use std::fmt;
use std::sync::Arc;

use millrace_proto::v1;
use millrace_record::Offset;

/// One partition of one topic. It prints as `email.send-0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct TopicPartition {
    /// The topic's name.
    pub topic: Arc<str>,
    /// The partition.
    pub partition: u32,
}

impl TopicPartition {
    /// Names a partition of a topic.
    pub fn new(topic: impl Into<Arc<str>>, partition: u32) -> Self {
        Self {
            topic: topic.into(),
            partition,
        }
    }

    /// An offset to commit. It has no topic id, so it applies to whichever topic has the name.
    pub(crate) fn at(&self, offset: Offset) -> v1::GroupOffset {
        let partition = v1::TopicPartition {
            topic: self.topic.to_string(),
            partition: self.partition,
            topic_id: String::new(),
        };
        v1::GroupOffset {
            previous: None,
            partition: Some(partition),
            offset,
            metadata: String::new(),
        }
    }

    pub(crate) fn from_node(named: &v1::TopicPartition) -> Self {
        Self::new(named.topic.as_str(), named.partition)
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// What reads see of transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// A partition ends where its oldest open transaction began, and aborted records are left out.
    #[default]
    Committed = 1,
    /// Every record, as soon as a majority has it.
    Uncommitted,
}

/// A place in a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartAt {
    /// The first record that can be read.
    #[default]
    Start,
    /// After the last record that can be read. Unless a transaction is open, that is the next to be written.
    End,
    /// This offset, which may be from the start up to and including the end.
    Offset(Offset),
    /// The first record whose timestamp is at least this, in milliseconds since 1970; the end if there is none.
    Timestamp(i64),
}

/// The offset of a place in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionOffset {
    /// The partition.
    pub partition: u32,
    /// The offset.
    pub offset: Offset,
    /// The record's timestamp, when a search by time found one.
    pub timestamp: Option<i64>,
}
