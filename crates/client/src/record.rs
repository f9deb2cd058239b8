//! A record as it is sent, and as it is read back.

use std::sync::Arc;

use bytes::Bytes;
use millrace_record::{Header, Offset, now_ms};

use crate::TopicPartition;

/// A record to send. The default one has no key and no value, which is distinct from empty ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Picks the partition.
    pub key: Option<Bytes>,
    /// The payload.
    pub value: Option<Bytes>,
    /// Kept in order. Keys may repeat. At most 65,536.
    pub headers: Vec<Header>,
    /// Milliseconds since 1970, UTC. When missing, the time at which it is sent.
    pub timestamp: Option<i64>,
}

impl Record {
    /// A record with this value and no key.
    pub fn new(value: impl Into<Bytes>) -> Self {
        Self {
            value: Some(value.into()),
            ..Self::default()
        }
    }

    /// Sets the key.
    pub fn key(mut self, key: impl Into<Bytes>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Adds a header after those that it has.
    pub fn header(mut self, key: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push(Header {
            key: key.into(),
            value: Some(value.into()),
        });
        self
    }

    /// Sets the timestamp, in milliseconds since 1970, UTC.
    pub fn timestamp(mut self, timestamp_ms: i64) -> Self {
        self.timestamp = Some(timestamp_ms);
        self
    }

    pub(crate) fn timestamped(self) -> millrace_record::Record {
        millrace_record::Record {
            key: self.key,
            value: self.value,
            headers: self.headers,
            timestamp: self.timestamp.unwrap_or_else(now_ms),
        }
    }
}

/// A committed record. Its key and value share the memory of the response that brought it, so copy what you keep.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredRecord {
    /// The topic that holds it.
    pub topic: Arc<str>,
    /// The partition that holds it.
    pub partition: u32,
    /// Its place in the partition.
    pub offset: Offset,
    /// Milliseconds since 1970, UTC.
    pub timestamp: i64,
    /// The key, if it has one.
    pub key: Option<Bytes>,
    /// The payload, if it has one.
    pub value: Option<Bytes>,
    /// In the order sent.
    pub headers: Vec<Header>,
}

impl StoredRecord {
    /// Its topic and partition.
    pub fn topic_partition(&self) -> TopicPartition {
        TopicPartition::new(self.topic.clone(), self.partition)
    }
}

impl From<StoredRecord> for Record {
    fn from(stored: StoredRecord) -> Self {
        Self {
            key: stored.key,
            value: stored.value,
            headers: stored.headers,
            timestamp: Some(stored.timestamp),
        }
    }
}
