use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use crate::{BatchBuilder, Header, Record};

const LIMIT: usize = 1 << 20;

fn build(records: &[Record], compression: Compression) -> Batch {
    let mut builder = BatchBuilder::default();
    for record in records {
        let predicted = builder.size_with(record);
        builder.push(record);
        assert_eq!(builder.size(), predicted);
    }
    builder.finish(compression, None)
}

fn field() -> impl Strategy<Value = Option<Bytes>> {
    proptest::option::of(vec(0..3u8, 0..200).prop_map(Bytes::from))
}

fn records() -> impl Strategy<Value = Vec<Record>> {
    let header = (".{0,5}", field()).prop_map(|(key, value)| Header { key, value });
    let record = (field(), field(), vec(header, 0..3), any::<i64>());
    vec(
        record.prop_map(|(key, value, headers, timestamp)| Record {
            key,
            value,
            headers,
            timestamp,
        }),
        1..10,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn records_come_back_as_they_went_in(records in records(), codec in select(&Compression::ALL)) {
        let stamped = build(&records, codec).stamped(40, 7).into_bytes();
        let batch = Batch::parse(stamped)?.admit(LIMIT)?;
        let read = batch.records(LIMIT)?.collect::<Result<Vec<_>, _>>()?;
        prop_assert_eq!((batch.end_offset(), batch.leader_epoch()), (40 + records.len() as u64, 7));
        prop_assert_eq!(read, (40..).zip(records).collect::<Vec<_>>());
    }

    #[test]
    fn a_flipped_bit_is_noticed(records in records(), place: Index, bit in 0..8u8) {
        let mut bytes = build(&records, Compression::None).into_bytes().to_vec();
        let place = at::MAGIC + place.index(bytes.len() - at::MAGIC);
        bytes[place] ^= 1u8 << bit;
        prop_assert!(Batch::parse(bytes.into()).is_err());
    }

    #[test]
    fn whatever_is_admitted_can_be_read(
        records in records(),
        codec in select(&Compression::ALL),
        lies in vec(any::<(Index, u8)>(), 1..3),
    ) {
        let mut bytes = build(&records, codec).into_bytes().to_vec();
        for (place, byte) in lies {
            *place.get_mut(&mut bytes) = byte;
        }
        let matching = checksum(&bytes);
        put(&mut bytes, at::CHECKSUM, matching.to_be_bytes());
        if let Ok(batch) = Batch::parse(bytes.into()).and_then(|batch| batch.admit(LIMIT)) {
            let read = batch.records(LIMIT)?.collect::<Result<Vec<_>, _>>()?;
            prop_assert_eq!(read.len() as u32, batch.record_count());
            prop_assert_eq!(read.iter().map(|(_, record)| record.timestamp).max(), Some(batch.max_timestamp()));
        }
    }
}

#[test]
fn a_decompression_bomb_is_refused_in_every_codec() {
    let zeros = [Record {
        value: Some(vec![0; LIMIT].into()),
        ..Record::default()
    }];
    for codec in &Compression::ALL[1..] {
        assert_eq!(
            build(&zeros, *codec).admit(LIMIT),
            Err(BatchError::ExpandsTooFar { limit: LIMIT })
        );
    }
}

#[test]
fn an_empty_batch_is_refused() {
    assert!(matches!(
        build(&[], Compression::None).admit(LIMIT),
        Err(BatchError::Malformed(_))
    ));
}

#[test]
fn a_new_producer_stamp_keeps_the_checksum_right() {
    let stamp = Some(ProducerStamp {
        id: 3,
        epoch: 1,
        sequence: 9,
    });
    let batch = build(&[Record::default()], Compression::None).with_producer(stamp);
    assert_eq!(Batch::parse(batch.into_bytes()).unwrap().producer(), stamp);
}

#[test]
fn sequences_wrap_to_zero() {
    assert_eq!(next_sequence(i32::MAX - 1, 3), 1);
}
