//! Records to and from their messages.

use millrace_record::{Header, Offset, Record};

use crate::v1;

impl v1::Record {
    /// The message for a record that was read at `offset`.
    pub fn stored(offset: Offset, record: Record) -> Self {
        let headers = record.headers.into_iter();
        Self {
            key: record.key,
            value: record.value,
            headers: headers
                .map(|Header { key, value }| v1::Header { key, value })
                .collect(),
            timestamp: Some(record.timestamp),
            offset: Some(offset),
        }
    }

    /// The record to write, with `now_ms` as its timestamp if it has none.
    pub fn into_record(self, now_ms: i64) -> Record {
        let headers = self.headers.into_iter();
        Record {
            key: self.key,
            value: self.value,
            headers: headers
                .map(|v1::Header { key, value }| Header { key, value })
                .collect(),
            timestamp: self.timestamp.unwrap_or(now_ms),
        }
    }
}
