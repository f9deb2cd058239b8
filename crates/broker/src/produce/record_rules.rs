//! What a topic's settings ask of the records in a batch, and the codec that they are stored in.

use std::ops::RangeInclusive;

use millrace_cluster::Topic;
use millrace_error::{Error, ErrorKind, MAX_NAMED_RECORDS};
use millrace_record::{Batch, BatchError, Compression, Fingerprint};

/// Stands for no timestamp, to which no bound applies.
const NO_TIMESTAMP: i64 = -1;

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
    pub fn new(topic: &Topic, batch: &Batch, timestamps: Option<RangeInclusive<i64>>) -> Self {
        Self {
            needs_keys: topic.config.is_compacted(),
            timestamps: timestamps.unwrap_or(i64::MIN..=i64::MAX),
            max_record_bytes: topic.config.max_record_bytes(),
            max_decompressed_record_bytes: topic.config.max_decompressed_record_bytes(),
            max_batch_bytes: topic.config.max_message_bytes(),
            is_compressed: batch.compression() != Compression::None,
            new_codec: topic.config.codec().filter(|&it| it != batch.compression()),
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
            let is_untimely =
                !lacks_key && timestamp != NO_TIMESTAMP && !self.timestamps.contains(&timestamp);
            untimely = untimely.or(is_untimely.then_some(timestamp));
            if (lacks_key || is_untimely) && faulty.len() < MAX_NAMED_RECORDS {
                faulty.push(index);
            }
            index += 1;
        })?;
        if faulty.is_empty() {
            return Ok(());
        }
        let error = match untimely {
            Some(timestamp) => {
                let (when, setting) = match timestamp > *self.timestamps.end() {
                    true => ("future", "message.timestamp.after.max.ms"),
                    false => ("past", "message.timestamp.before.max.ms"),
                };
                let message = format!(
                    "the timestamp {timestamp} is too far in the {when}; check that it is in milliseconds, or raise the topic's {setting}"
                );
                Error::new(ErrorKind::InvalidTimestamp, message)
            }
            None => Error::new(
                ErrorKind::InvalidBatch,
                "the topic is compacted, and a record has no key; give each record one",
            ),
        };
        Err(error.in_records(faulty))
    }
}
