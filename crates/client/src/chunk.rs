//! The batches of one response, decoded as they are taken.

use std::collections::VecDeque;

use bytes::Bytes;
use millrace_record::{Batch, BatchError, Records};

use crate::{Error, ErrorCode, Offset, StoredRecord, TopicPartition};

const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;

pub(crate) struct Chunk {
    pub partition: TopicPartition,
    /// Routes of at least this layout epoch have every boundary before its records.
    pub layout_epoch: u32,
    /// The first batch may begin before this.
    wanted: Offset,
    batches: VecDeque<Batch>,
    /// What is left of the first batch.
    records: Option<Records>,
}

impl Default for Chunk {
    fn default() -> Self {
        Self {
            partition: TopicPartition::new("", 0),
            layout_epoch: 0,
            wanted: 0,
            batches: VecDeque::new(),
            records: None,
        }
    }
}

impl Chunk {
    /// Checks `batches`, whose records are to be taken from `wanted` on.
    pub fn parse(
        partition: TopicPartition,
        wanted: Offset,
        batches: Vec<Bytes>,
    ) -> Result<Self, Error> {
        let batches: Result<_, _> = batches.into_iter().map(Batch::parse).collect();
        Ok(Self {
            batches: batches.map_err(|cause| unreadable(&partition, wanted, &cause))?,
            partition,
            layout_epoch: 0,
            wanted,
            records: None,
        })
    }

    /// The offset after all that has been taken or passed over.
    pub fn position(&self) -> Offset {
        self.wanted
    }

    /// The next record, if any is left. A batch that cannot be decoded stays, so it is never skipped in silence.
    pub fn take(&mut self) -> Result<Option<StoredRecord>, Error> {
        self.decode().map_err(|cause| {
            self.records = None;
            unreadable(&self.partition, self.wanted, &cause)
        })
    }

    fn decode(&mut self) -> Result<Option<StoredRecord>, BatchError> {
        while let Some(batch) = self.batches.front() {
            let records = match &mut self.records {
                Some(records) => records,
                none => none.insert(batch.records(MAX_DECOMPRESSED_BYTES)?),
            };
            let Some((offset, record)) = records.next().transpose()? else {
                (self.records, self.wanted) = (None, self.wanted.max(batch.end_offset()));
                self.batches.pop_front();
                continue;
            };
            if offset >= self.wanted {
                self.wanted = offset + 1;
                return Ok(Some(StoredRecord {
                    topic: self.partition.topic.clone(),
                    partition: self.partition.partition,
                    offset,
                    timestamp: record.timestamp,
                    key: record.key,
                    value: record.value,
                    headers: record.headers,
                }));
            }
        }
        Ok(None)
    }
}

fn unreadable(partition: &TopicPartition, offset: Offset, cause: &BatchError) -> Error {
    let message = format!("cannot read {partition} from offset {offset}: {cause}");
    Error::refused(ErrorCode::InvalidBatch, message)
}
