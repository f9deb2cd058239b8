//! Looks at a batch's keys, changes its codec, and removes records. The records that stay keep their offsets and bytes.

use crate::batch::{CODEC_BITS, at, finalize, put};
use crate::record::RawRecord;
use crate::{
    BATCH_HEADER_BYTES, Batch, BatchBuilder, BatchError, Compression, MAX_BATCH_BYTES, Offset,
};

/// What compaction needs to know of a record.
#[derive(Clone, Copy, Debug)]
pub struct Keyed<'a> {
    /// Its offset, if the batch is stamped.
    pub offset: Offset,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// The record has no value.
    pub is_tombstone: bool,
}

impl Batch {
    /// A batch that spans offsets and holds no record. A reader moves past them.
    pub fn empty(last_offset_delta: u32) -> Self {
        let mut bytes = Vec::from(BatchBuilder::default().finish(Compression::None, None).0);
        let delta = last_offset_delta.to_be_bytes();
        put(&mut bytes, at::LAST_OFFSET_DELTA, delta);
        put(&mut bytes, at::MAX_TIMESTAMP, (-1i64).to_be_bytes());
        finalize(bytes)
    }

    /// Stands for a batch of which no intact copy is left. It fails its checksum, so that no reader takes it for empty.
    pub fn lost(last_offset_delta: u32, max_timestamp: i64) -> Self {
        let mut bytes = Vec::from(Self::empty(last_offset_delta).0);
        put(&mut bytes, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        let mut bytes = Vec::from(finalize(bytes).0);
        bytes[at::CHECKSUM] ^= 0xff;
        Self(bytes.into())
    }

    /// Whether some of its offsets have no record.
    pub fn is_thinned(&self) -> bool {
        self.record_count() <= self.last_offset_delta()
    }

    /// Whether it has a record at `offset` or later. It decompresses the records, and says yes if they are damaged.
    pub fn has_record_from(&self, offset: Offset) -> bool {
        let mut is_found = false;
        let walked = self.each_key(|record| is_found |= record.offset >= offset);
        is_found || walked.is_err()
    }

    /// Shows each record to `visit`, in order.
    pub fn each_key(&self, mut visit: impl FnMut(Keyed)) -> Result<(), BatchError> {
        self.walk(|keyed, _, _| visit(keyed))
    }

    /// The batch with only the records that pass `keep`, or `None` if they all do. It spans the same offsets.
    pub fn retain(&self, mut keep: impl FnMut(Keyed) -> bool) -> Result<Option<Self>, BatchError> {
        let mut kept = Vec::new();
        let mut count = 0u32;
        let mut latest = None;
        self.walk(|keyed, timestamp, encoded| {
            if keep(keyed) {
                kept.extend_from_slice(encoded);
                (count, latest) = (count + 1, latest.max(Some(timestamp)));
            }
        })?;
        if count == self.record_count() {
            return Ok(None);
        }
        let mut bytes = self.0[..BATCH_HEADER_BYTES].to_vec();
        let mut attributes = self.attributes();
        let packed = self.compression().compress(&kept, &mut bytes);
        if packed.is_err() || bytes.len() >= BATCH_HEADER_BYTES + kept.len() {
            bytes.splice(BATCH_HEADER_BYTES.., kept);
            attributes &= !CODEC_BITS;
        }
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        let max_timestamp = self.append_time().or(latest).unwrap_or(-1);
        put(&mut bytes, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        put(&mut bytes, at::RECORD_COUNT, count.to_be_bytes());
        Ok(Some(finalize(bytes)))
    }

    /// The same records in another codec.
    pub fn in_codec(&self, codec: Compression) -> Result<Self, BatchError> {
        let mut bytes = self.0[..BATCH_HEADER_BYTES].to_vec();
        let packed = codec.compress(&self.records(MAX_BATCH_BYTES)?.rest, &mut bytes);
        packed.map_err(|cause| BatchError::Compression {
            codec: codec.name(),
            cause: cause.to_string(),
        })?;
        let attributes = self.attributes() & !CODEC_BITS | codec as u16;
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        Ok(finalize(bytes))
    }

    /// Shows each record's key and its own timestamp to `visit`, in order.
    pub fn each_timed_key(&self, mut visit: impl FnMut(Keyed, i64)) -> Result<(), BatchError> {
        self.walk(|keyed, timestamp, _| visit(keyed, timestamp))
    }

    /// `visit` is also given each record's own timestamp, and its bytes.
    fn walk(&self, mut visit: impl FnMut(Keyed, i64, &[u8])) -> Result<(), BatchError> {
        let records = self.records(MAX_BATCH_BYTES)?;
        let mut input = &records.rest[..];
        while !input.is_empty() {
            let before = input;
            let record = RawRecord::take(&mut input, |_, _| {})?;
            let keyed = Keyed {
                offset: records.base_offset.wrapping_add_signed(record.offset_delta),
                key: record.key,
                is_tombstone: record.value.is_none(),
            };
            let timestamp = records.base_timestamp.wrapping_add(record.timestamp_delta);
            visit(keyed, timestamp, &before[..before.len() - input.len()]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Record;

    #[test]
    fn the_records_that_stay_are_unchanged_in_every_codec() {
        for (compression, stays) in Compression::ALL
            .into_iter()
            .flat_map(|it| (0..32u32).map(move |stays| (it, stays)))
        {
            let mut builder = BatchBuilder::default();
            for timestamp in [5, 9, 1, 7, 3] {
                builder.push(&Record {
                    key: Some(timestamp.to_string().into()),
                    value: Some(vec![0; 200].into()),
                    timestamp,
                    ..Record::default()
                });
            }
            let batch = builder.finish(compression, None).stamped(100, 2);
            let keeps = |offset| stays >> (offset - 100) & 1 == 1;
            let Some(sifted) = batch.retain(|it| keeps(it.offset)).unwrap() else {
                assert_eq!(stays, 31);
                continue;
            };
            let records =
                |batch: &Batch| batch.records(usize::MAX >> 1).unwrap().map(Result::unwrap);
            let expected: Vec<_> = records(&batch)
                .filter(|(offset, _)| keeps(*offset))
                .collect();
            let sifted = Batch::parse(sifted.into_bytes()).unwrap();
            assert_eq!(records(&sifted).collect::<Vec<_>>(), expected);
            let latest = expected.iter().map(|(_, record)| record.timestamp).max();
            assert_eq!(sifted.record_count(), stays.count_ones());
            assert_eq!((sifted.end_offset(), sifted.leader_epoch()), (105, 2));
            assert_eq!(sifted.max_timestamp(), latest.unwrap_or(-1));
        }
    }
}
