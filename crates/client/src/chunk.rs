//! The batches of one response, decoded as they are taken.

use bytes::Bytes;
use millrace_record::{Batch, BatchError, Cursor};

use crate::{Error, ErrorCode, Offset, StoredRecord, TopicPartition};

pub(crate) struct Chunk {
    pub partition: TopicPartition,
    /// Routes of at least this layout epoch have every boundary before the chunk's records.
    pub layout_epoch: u32,
    cursor: Cursor,
}

impl Chunk {
    /// Checks `batches`, whose records are to be taken from `wanted` on.
    pub fn parse(
        partition: TopicPartition,
        wanted: Offset,
        batches: Vec<Bytes>,
    ) -> Result<Self, Error> {
        let batches: Result<_, _> = batches.into_iter().map(Batch::parse).collect();
        let batches = batches.map_err(|cause| unreadable(&partition, wanted, &cause))?;
        Ok(Self {
            partition,
            layout_epoch: 0,
            cursor: Cursor::new(batches, wanted),
        })
    }

    /// The offset after all that has been taken or passed over.
    pub fn position(&self) -> Offset {
        self.cursor.position()
    }

    /// The next record, if any is left. A batch that cannot be decoded fails every call, so it is never skipped.
    pub fn take(&mut self) -> Result<Option<StoredRecord>, Error> {
        let next = self.cursor.next_record();
        let next = next.map_err(|cause| unreadable(&self.partition, self.position(), &cause))?;
        Ok(next.map(|(offset, record)| StoredRecord {
            topic: self.partition.topic.clone(),
            partition: self.partition.partition,
            offset,
            timestamp: record.timestamp,
            key: record.key,
            value: record.value,
            headers: record.headers,
        }))
    }
}

fn unreadable(partition: &TopicPartition, offset: Offset, cause: &BatchError) -> Error {
    let message = format!("cannot read {partition} from offset {offset}: {cause}");
    Error::refused(ErrorCode::InvalidBatch, message)
}
