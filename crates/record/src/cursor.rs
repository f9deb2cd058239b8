//! Turns stored batches into plain records, from a given offset on.

use std::collections::VecDeque;

use crate::{Batch, BatchError, MAX_BATCH_BYTES, Offset, Record, Records};

/// Reads consecutive batches, of which one at a time is open. A batch that cannot be decoded is never skipped: it fails
/// every later call.
///
/// [`next_record`](Self::next_record) decompresses batches in place. To decompress elsewhere, call [`peek`](Self::peek)
/// and [`take`](Self::take) until the open batch is spent, and then [`open`](Self::open) the next.
#[derive(Debug, Default)]
pub struct Cursor {
    position: Offset,
    unopened: VecDeque<Batch>,
    /// What is left of the open batch, after `peeked`.
    records: Records,
    peeked: Option<(Offset, Record)>,
    failure: Option<BatchError>,
    open_end: Offset,
    open_bytes: usize,
}

impl Cursor {
    /// Reads the records at `from` and later. The first batch may begin before `from`.
    pub fn new(batches: Vec<Batch>, from: Offset) -> Self {
        Self {
            position: from,
            unopened: batches.into(),
            open_end: from,
            ..Self::default()
        }
    }

    /// Takes the next record, and opens batches as needed. `None` once every batch is spent.
    pub fn next_record(&mut self) -> Result<Option<(Offset, Record)>, BatchError> {
        loop {
            match (self.take()?, self.unopened.front()) {
                (None, Some(batch)) => self.open(batch.records(MAX_BATCH_BYTES)?),
                (record, _) => return Ok(record),
            }
        }
    }

    /// Shows the open batch's next record, without taking it.
    pub fn peek(&mut self) -> Result<Option<&(Offset, Record)>, BatchError> {
        self.peeked = self.peeked_or_decoded()?;
        Ok(self.peeked.as_ref())
    }

    /// Takes the open batch's next record.
    pub fn take(&mut self) -> Result<Option<(Offset, Record)>, BatchError> {
        let record = self.peeked_or_decoded()?;
        Ok(record.inspect(|(offset, _)| self.position = offset + 1))
    }

    /// The batch to open next, if any is left.
    pub fn next_batch(&self) -> Option<&Batch> {
        self.unopened.front()
    }

    /// Opens the [next batch](Self::next_batch), given its [records](Batch::records). The open batch must be spent.
    pub fn open(&mut self, records: Records) {
        let batch = self.unopened.pop_front().expect("a batch is left to open");
        (self.open_end, self.open_bytes) = (batch.end_offset(), records.remaining_bytes());
        self.records = records;
    }

    /// The offset after every record that was taken, and every batch that was found to be spent.
    pub fn position(&self) -> Offset {
        self.position
    }

    /// The offset after the last batch that was opened, or `from` until one is.
    pub fn open_end(&self) -> Offset {
        self.open_end
    }

    /// The decompressed size of the last batch that was opened. Any of its records keeps that much in memory.
    pub fn open_bytes(&self) -> usize {
        self.open_bytes
    }

    /// The bytes that the cursor keeps in memory: the open batch decompressed, and later batches as stored.
    pub fn bytes(&self) -> usize {
        let unopened = self.unopened.iter().map(|batch| batch.bytes().len());
        self.open_bytes + unopened.sum::<usize>()
    }

    fn peeked_or_decoded(&mut self) -> Result<Option<(Offset, Record)>, BatchError> {
        if self.peeked.is_some() {
            return Ok(self.peeked.take());
        }
        for decoded in &mut self.records {
            match decoded {
                Ok(record) if record.0 >= self.position => return Ok(Some(record)),
                Ok(_) => {}
                Err(failure) => self.failure = Some(failure),
            }
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        (self.records, self.position) = (Records::default(), self.position.max(self.open_end));
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BatchBuilder, Compression};

    #[test]
    fn a_cursor_starts_inside_a_batch_passes_gaps_and_stops_at_damage() {
        let mut builder = BatchBuilder::default();
        (0..3).for_each(|_| builder.push(&Record::default()));
        let full = builder.finish(Compression::None, None);
        let damaged = Batch(full.stamped(20, 0).0.slice(..full.0.len() - 1));
        let batches = vec![full.stamped(10, 0), Batch::empty(6).stamped(13, 0), damaged];
        let mut cursor = Cursor::new(batches, 11);
        assert_eq!(cursor.next_record().unwrap().unwrap().0, 11);
        assert_eq!(cursor.peek().unwrap().unwrap().0, 12);
        assert_eq!((cursor.position(), cursor.open_end()), (12, 13));
        for offset in [12, 20, 21] {
            assert_eq!(cursor.next_record().unwrap().unwrap().0, offset);
        }
        assert!(cursor.next_record().is_err() && cursor.next_record().is_err());
        assert_eq!(cursor.position(), 22);
    }
}
