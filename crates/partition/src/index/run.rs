//! The index's keys and values: a run of rows under each key.

use bytes::{Buf, BufMut, Bytes};
use millrace_record::{Batch, Offset};
use millrace_store::Location;

const EXTENT_BYTES: usize = 24;
const ROW_BYTES: usize = 40;
const LINK_BYTES: usize = 8;

/// One batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The batch's first offset.
    pub base_offset: Offset,
    /// How far the batch's last offset is from its first.
    pub last_offset_delta: u32,
    /// The latest of the batch's timestamps.
    pub max_timestamp: i64,
    /// When the batch was stored, by the clock of the node that took it.
    pub time_ms: i64,
    /// Where the batch's frame lies in the journal.
    pub location: Location,
}

impl Row {
    /// The row for a batch that has just been given its offsets.
    pub fn new(base_offset: Offset, batch: &Batch, time_ms: i64, location: Location) -> Self {
        Self {
            base_offset,
            last_offset_delta: batch.last_offset_delta(),
            max_timestamp: batch.max_timestamp(),
            time_ms,
            location,
        }
    }

    /// The edit that points the row at a copy of its frame.
    pub fn moved_to(self, location: Location) -> (Self, Option<Self>) {
        (self, Some(Self { location, ..self }))
    }

    /// The offset after the batch's last.
    pub fn end(&self) -> Offset {
        self.base_offset
            .saturating_add(u64::from(self.last_offset_delta) + 1)
    }

    /// The batch's size in the journal.
    pub fn bytes(&self) -> u64 {
        self.location.length.into()
    }
}

/// What is known of the whole index. Each run begins with an extent, and only the open run's copy counts.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// The latest timestamp in any full run.
    pub latest_in_full_runs: i64,
    /// Rows that end at or before this are dead: their frames have been released.
    pub local_start: Offset,
    /// The size of the other rows' frames.
    pub bytes: u64,
}

/// `previous` is the key of the run before, or 0 if there is none.
pub fn encode(extent: Extent, rows: &[Row], previous: Option<Offset>) -> Bytes {
    let mut value = Vec::with_capacity(EXTENT_BYTES + rows.len() * ROW_BYTES + LINK_BYTES);
    value.put_i64_le(extent.latest_in_full_runs);
    value.put_u64_le(extent.local_start);
    value.put_u64_le(extent.bytes);
    for row in rows {
        value.put_u64_le(row.base_offset);
        value.put_u32_le(row.last_offset_delta);
        value.put_i64_le(row.max_timestamp);
        value.put_i64_le(row.time_ms);
        row.location.put(&mut value);
    }
    value.extend(previous.iter().flat_map(|key| key.to_le_bytes()));
    value.into()
}

/// The key of the run before this one. A run that an earlier release wrote does not say.
pub fn previous(value: &[u8]) -> Option<Offset> {
    let rows = value.get(EXTENT_BYTES..)?.chunks_exact(ROW_BYTES);
    rows.remainder().try_get_u64_le().ok()
}

pub fn decode(mut value: Bytes) -> (Extent, impl Iterator<Item = Row>) {
    let extent = Extent {
        latest_in_full_runs: value.try_get_i64_le().unwrap_or(i64::MIN),
        local_start: value.try_get_u64_le().unwrap_or(0),
        bytes: value.try_get_u64_le().unwrap_or(0),
    };
    let rows = std::iter::from_fn(move || {
        Some(Row {
            base_offset: value.try_get_u64_le().ok()?,
            last_offset_delta: value.try_get_u32_le().ok()?,
            max_timestamp: value.try_get_i64_le().ok()?,
            time_ms: value.try_get_i64_le().ok()?,
            location: Location::take(&mut value)?,
        })
    });
    (extent, rows)
}

/// Sorts as the timestamps do.
pub fn time_key(timestamp: i64) -> [u8; 8] {
    (timestamp ^ i64::MIN).to_be_bytes()
}
