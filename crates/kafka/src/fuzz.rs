//! Seeded fuzzing of the three parsers that face a Kafka client: frames, requests and batches.
//!
//! Each makes a valid input and then spoils it. `FUZZ_SECONDS` runs them for that long, and `FUZZ_SEED` varies them.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use fastrand::Rng;
use futures_util::FutureExt;
use millrace_broker::Caller;
use millrace_record::{Batch, BatchBuilder, Compression, Header, Record};

use crate::apis::{APIS, Api};
use crate::frame::{self, Fault, Request};
use crate::layout::Field;

const QUICK_CASES: u64 = 30_000;
const MAX_BYTES: usize = 1 << 20;

fn fuzz(name: &str, mut case: impl FnMut(&mut Rng) -> bool) {
    let number = |name| std::env::var(name).map(|it| it.parse::<u64>().unwrap());
    let mut rng = Rng::with_seed(number("FUZZ_SEED").unwrap_or(1));
    let end = Instant::now() + Duration::from_secs(number("FUZZ_SECONDS").unwrap_or(0));
    let (mut cases, mut accepted) = (0, 0);
    while cases < QUICK_CASES || Instant::now() < end {
        cases += 1;
        accepted += u64::from(case(&mut rng));
    }
    println!("{name}: {cases} cases, of which {accepted} were accepted");
    assert!(
        (cases / 100..cases - cases / 100).contains(&accepted),
        "the cases are too much alike"
    );
}

/// Changes, inserts or removes a few bytes from `start` on, with a liking for values that make lengths lie.
fn spoil(bytes: &mut Vec<u8>, start: usize, rng: &mut Rng) {
    const LIES: [&[u8]; 6] = [
        b"\x7f\xff\xff\xff",
        b"\xff\xff\xff\xff\x0f",
        b"\xff\xff\xff\xfe",
        b"\x80\0\0\0",
        b"\0",
        b"\x01",
    ];
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(start.min(bytes.len())..=bytes.len());
        let (lie, noise) = (LIES[rng.usize(..LIES.len())], [rng.u8(..)]);
        let (removed, added) = match rng.u8(..6) {
            0 => (usize::MAX, &[][..]),
            1 => (rng.usize(..8), &[][..]),
            2 => (0, lie),
            3 => (lie.len(), lie),
            _ => (1, &noise[..]),
        };
        bytes.splice(
            at..at.saturating_add(removed).min(bytes.len()),
            added.iter().copied(),
        );
    }
}

/// Writes a random request that follows a layout.
struct Writer<'a> {
    out: Vec<u8>,
    version: i16,
    is_flexible: bool,
    rng: &'a mut Rng,
}

impl Writer<'_> {
    fn request(api: &Api, version: i16, rng: &mut Rng) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_i16(api.key as i16);
        out.put_i16(version);
        out.put_slice(b"\0\0\0\x07\0\x02id");
        let is_flexible = api.key.request_header_version(version) >= 2;
        let mut writer = Writer {
            out,
            version,
            is_flexible,
            rng,
        };
        writer.structure(&[]);
        writer.structure(api.layout);
        writer.out
    }

    fn structure(&mut self, fields: &[Field]) {
        fields.iter().for_each(|field| self.field(field));
        if !self.is_flexible {
            return;
        }
        let (tag, field) = match (fields.last(), self.rng.usize(..8)) {
            // Only the last version has every known tag.
            (Some(Field::Tags(known)), tag @ (0 | 1)) if self.version == 18 => (tag, known[tag]),
            (_, 2) => (9, Field::Blob),
            _ => return self.out.push(0),
        };
        self.out.extend([1, tag as u8, 0]);
        let start = self.out.len();
        self.field(&field);
        self.out[start - 1] = (self.out.len() - start) as u8;
    }

    fn length(&mut self, bytes: usize) -> usize {
        let length = self.rng.usize(..4);
        match self.is_flexible {
            true => self.out.push(length as u8 + 1),
            false => self.out.put_uint(length as u64, bytes),
        }
        length
    }

    fn field(&mut self, field: &Field) {
        match *field {
            Field::Fixed(length) => (0..length).for_each(|_| self.out.push(self.rng.u8(..))),
            Field::Text => {
                (0..self.length(2)).for_each(|_| self.out.push(self.rng.alphabetic() as u8))
            }
            Field::Blob => (0..self.length(4)).for_each(|_| self.out.push(self.rng.u8(..))),
            Field::List(element) => (0..self.length(4)).for_each(|_| self.field(element)),
            Field::Table(fields) => (0..self.length(4)).for_each(|_| self.structure(fields)),
            Field::Struct(fields) => self.structure(fields),
            Field::Maybe(_) if self.rng.bool() => self.out.push(0xff),
            Field::Maybe(fields) => {
                self.out.push(1);
                self.structure(fields);
            }
            Field::In(first, last, field) if (first..=last).contains(&self.version) => {
                self.field(field)
            }
            Field::In(..) | Field::Tags(_) => {}
        }
    }
}

fn random_request(rng: &mut Rng) -> Vec<u8> {
    let api = &APIS[rng.usize(..APIS.len())];
    Writer::request(api, rng.i16(api.versions.clone()), rng)
}

/// Checks that the decoder reads exactly what the walk has vouched for.
fn decode(frame: Bytes) -> Result<(), Fault> {
    let Request { envelope, body, .. } = Request::parse(frame)?;
    let left = body.map_or(Ok(0), |body| (envelope.api.decode)(body, envelope.version))?;
    assert_eq!(left, 0, "{:?} {}", envelope.api.key, envelope.version);
    Ok(())
}

#[test]
fn every_layout_is_the_decoders_at_every_version_and_refuses_every_truncation() {
    let mut rng = Rng::with_seed(1);
    for api in APIS {
        for version in api.versions.clone().flat_map(|version| [version; 20]) {
            let frame = Bytes::from(Writer::request(api, version, &mut rng));
            let decoded = decode(frame.clone());
            assert!(decoded.is_ok(), "{:?} {version}: {decoded:?}", api.key);
            assert!((0..frame.len()).all(|length| Request::parse(frame.slice(..length)).is_err()));
        }
    }
}

#[test]
fn an_array_that_lies_about_its_length_is_refused_wherever_it_is() {
    let mut rng = Rng::with_seed(1);
    for api in APIS {
        for version in api.versions.clone().flat_map(|version| [version; 5]) {
            let frame = Writer::request(api, version, &mut rng);
            let lies: [&[u8]; 2] = [b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff\x0f"];
            for (at, lie) in (8..frame.len()).flat_map(|at| lies.map(|lie| (at, lie))) {
                // The decoder would reserve gigabytes for it, or say that the bytes ran out.
                let decoded = decode([&frame[..at], lie, &frame[at..]].concat().into());
                assert!(
                    !format!("{decoded:?}").contains("Not enough"),
                    "{:?} {version}",
                    api.key
                );
            }
        }
    }
}

#[test]
fn requests() {
    fuzz("requests", |rng| {
        let mut request = random_request(rng);
        spoil(&mut request, 4, rng);
        decode(request.into()).is_ok()
    });
}

#[test]
fn frames() {
    fuzz("frames", |rng| {
        let mut stream = Vec::new();
        for _ in 0..rng.usize(1..4) {
            let request = random_request(rng);
            stream.put_u32(request.len() as u32);
            stream.extend(request);
        }
        spoil(&mut stream, 0, rng);
        let mut input = &stream[..];
        loop {
            match frame::read(&mut input, MAX_BYTES, &mut Caller::default().inflow.hold(0))
                .now_or_never()
                .unwrap()
            {
                Ok(Some(frame)) if decode(frame.clone()).is_ok() => {}
                end => return matches!(end, Ok(None)),
            }
        }
    });
}

#[test]
fn batches() {
    fuzz("batches", |rng| {
        let mut builder = BatchBuilder::default();
        for _ in 0..rng.usize(1..5) {
            let mut field = || {
                rng.bool()
                    .then(|| Bytes::from(vec![rng.u8(..); rng.usize(..200)]))
            };
            let (key, value, header) = (field(), field(), field());
            let headers = header.map(|value| Header {
                key: "h".into(),
                value: Some(value),
            });
            builder.push(&Record {
                key,
                value,
                headers: Vec::from_iter(headers),
                timestamp: rng.i64(..),
            });
        }
        let compression = Compression::ALL[rng.usize(..Compression::ALL.len())];
        let mut bytes = builder.finish(compression, None).bytes().to_vec();
        spoil(&mut bytes, 0, rng);
        // The length is put right and the checksum passed over, or hardly any case would get past them.
        if let Some(length) = (bytes.len() as u32).checked_sub(12) {
            bytes[8..12].copy_from_slice(&length.to_be_bytes());
        }
        drop(Batch::parse(bytes.clone().into()));
        let Ok(batch) = Batch::from_trusted(bytes.into()).and_then(|it| it.admit(MAX_BYTES)) else {
            return false;
        };
        let records: Result<Vec<_>, _> = batch.records(MAX_BYTES).unwrap().collect();
        assert_eq!(records.unwrap().len(), batch.record_count() as usize);
        true
    });
}
