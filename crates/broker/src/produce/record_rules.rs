//! What a topic's settings ask of the records in a batch, and the codec that they are stored in.

use std::ops::RangeInclusive;

use millrace_cluster::Topic;
use millrace_error::{Error, ErrorKind, MAX_NAMED_RECORDS};
use millrace_record::{Batch, BatchBuilder, BatchError, Compression, Fingerprint, Record};

/// Stands for no timestamp, to which no bound applies.
const NO_TIMESTAMP: i64 = -1;
/// More than any codec adds to an empty batch.
const CODEC_HEADER_BYTES: usize = 64;

/// The rules for one batch.
pub struct RecordRules {
    needs_keys: bool,
    timestamps: RangeInclusive<i64>,
    max_record_bytes: usize,
    max_decompressed_record_bytes: usize,
    max_batch_bytes: usize,
    pub is_compressed: bool,
    /// Set if the batch has another codec than its topic.
    pub new_codec: Option<Compression>,
}

impl RecordRules {
    pub fn new(topic: &Topic, codec: Compression, timestamps: Option<RangeInclusive<i64>>) -> Self {
        Self {
            needs_keys: topic.config.is_compacted(),
            timestamps: timestamps.unwrap_or(i64::MIN..=i64::MAX),
            max_record_bytes: topic.config.max_record_bytes(),
            max_decompressed_record_bytes: topic.config.max_decompressed_record_bytes(),
            max_batch_bytes: topic.config.max_message_bytes(),
            is_compressed: codec != Compression::None,
            new_codec: topic.config.codec().filter(|&it| it != codec),
        }
    }

    /// Checks every record, and gives the batch as it is to be stored.
    pub fn apply(
        &self,
        batch: Batch,
        max_decompressed_bytes: usize,
        fingerprint: &mut Option<Fingerprint>,
    ) -> Result<Batch, Error> {
        // The limit on an uncompressed batch already bounds each of its records.
        let max_record_bytes = match self.is_compressed {
            true => (self.max_record_bytes).min(self.max_decompressed_record_bytes),
            false => usize::MAX,
        };
        let admitted = batch.admit_with(max_decompressed_bytes, max_record_bytes, fingerprint);
        let batch = admitted.map_err(|error| self.explain(error))?;
        let has_earliest = *self.timestamps.start() > i64::MIN;
        if self.needs_keys || has_earliest || batch.max_timestamp() > *self.timestamps.end() {
            self.check_each(&batch)?;
        }
        let Some(codec) = self.new_codec else {
            return Ok(batch);
        };
        let batch = batch.in_codec(codec)?;
        let size = batch.bytes().len();
        let limit = self.max_batch_bytes;
        if size > limit {
            let message = format!(
                "in the topic's compression.type the batch takes {size} bytes, over the limit of {limit}; send less at once, or raise max.message.bytes"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(batch)
    }

    /// Checks plain records before they are packed. An error comes with the index of the first that a batch would be
    /// refused for.
    pub fn check_plain(&self, records: &[Record]) -> Result<(), (usize, Error)> {
        let empty = BatchBuilder::default();
        let limit = self.max_batch_bytes;
        for (index, record) in records.iter().enumerate() {
            let size = empty.size_with(record);
            let fault = if size > limit {
                let message = format!(
                    "it takes {size} bytes, over the limit of {limit}; send less, or raise the topic's max.message.bytes"
                );
                Error::new(ErrorKind::TooLarge, message)
            } else if record.headers.len() > Record::MAX_HEADERS {
                let message = format!("it has over {} headers; send fewer", Record::MAX_HEADERS);
                Error::new(ErrorKind::TooLarge, message)
            } else if self.needs_keys && record.key.is_none() {
                keyless()
            } else if self.is_untimely(record.timestamp) {
                self.untimely(record.timestamp)
            } else {
                continue;
            };
            return Err((index, fault));
        }
        Ok(())
    }

    fn explain(&self, error: BatchError) -> Error {
        match error {
            BatchError::RecordTooLarge { limit, .. }
                if limit == self.max_decompressed_record_bytes =>
            {
                let message =
                    format!("{error}, or raise the topic's max.decompressed.message.bytes");
                Error::new(ErrorKind::InvalidBatch, message)
            }
            error => error.into(),
        }
    }

    /// Refuses a batch with records that lack a key or are out of time, and names them all.
    fn check_each(&self, batch: &Batch) -> Result<(), Error> {
        let mut faulty = Vec::new();
        let mut untimely = None;
        let mut index = 0;
        batch.each_timed_key(|record, timestamp| {
            let lacks_key = self.needs_keys && record.key.is_none();
            let is_untimely = !lacks_key && self.is_untimely(timestamp);
            untimely = untimely.or(is_untimely.then_some(timestamp));
            if (lacks_key || is_untimely) && faulty.len() < MAX_NAMED_RECORDS {
                faulty.push(index);
            }
            index += 1;
        })?;
        if faulty.is_empty() {
            return Ok(());
        }
        let error = untimely.map_or_else(keyless, |timestamp| self.untimely(timestamp));
        Err(error.in_records(faulty))
    }

    fn is_untimely(&self, timestamp: i64) -> bool {
        timestamp != NO_TIMESTAMP && !self.timestamps.contains(&timestamp)
    }

    fn untimely(&self, timestamp: i64) -> Error {
        let (when, setting) = match timestamp > *self.timestamps.end() {
            true => ("future", "message.timestamp.after.max.ms"),
            false => ("past", "message.timestamp.before.max.ms"),
        };
        let message = format!(
            "the timestamp {timestamp} is too far in the {when}; check that it is in milliseconds, or raise the topic's {setting}"
        );
        Error::new(ErrorKind::InvalidTimestamp, message)
    }
}

/// How far the node may fill a batch of its own making. A topic's codec makes records that it cannot compress larger.
pub fn packing_limit(topic: &Topic) -> usize {
    let limit = topic.config.max_message_bytes();
    match topic.config.codec() {
        None | Some(Compression::None) => limit,
        Some(_) => (limit / 4 * 3).saturating_sub(CODEC_HEADER_BYTES),
    }
}

fn keyless() -> Error {
    let message = "the topic is compacted, and a record has no key; give each record one";
    Error::new(ErrorKind::InvalidBatch, message)
}
