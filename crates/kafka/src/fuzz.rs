//! Seeded fuzzing of the parsers that face a Kafka client: of frames, requests, batches, and what classic consumers pass
//! to each other.
//!
//! Each makes a valid input and then spoils it. `FUZZ_SECONDS` runs them for that long, and `FUZZ_SEED` varies them.

use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use fastrand::Rng;
use futures_util::FutureExt;
use millrace_broker::Caller;
use millrace_broker::groups::{ClassicMember, Protocol};
use millrace_record::{Batch, BatchBuilder, Compression, Header, Record};

use crate::apis::{APIS, Api};
use crate::decode::FIELDS_PER_ELEMENT;
use crate::decode::parser::Inventor;
use crate::fault::Fault;
use crate::frame;
use crate::request::Request;

const QUICK_CASES: u64 = 30_000;
const MAX_BYTES: usize = 1 << 20;
/// Decoding may take this much memory for each byte of a request, or for each field that it may have if that is less.
const MAX_AMPLIFICATION: usize = 256;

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

fn valid_request(api: &Api, version: i16, rng: &mut Rng) -> Vec<u8> {
    let mut header = Vec::new();
    header.put_i16(api.key as i16);
    header.put_i16(version);
    header.put_slice(b"\0\0\0\x07\0\x02id");
    if api.key.request_header_version(version) >= 2 {
        header.put_slice(if rng.bool() { b"\0" } else { b"\x01\x09\x01a" });
    }
    for _ in 0..10_000 {
        let mut inventor = Inventor {
            out: header.clone(),
            rng: rng.fork(),
        };
        if (api.parser.invent)(&mut inventor, version) {
            return inventor.out;
        }
    }
    panic!("the decoder lacks {:?} {version}", api.key)
}

fn random_request(rng: &mut Rng) -> Vec<u8> {
    let api = &APIS[rng.usize(..APIS.len())];
    valid_request(api, rng.i16(api.versions.clone()), rng)
}

/// Checks how much memory the decoder takes, whether or not it accepts the request.
fn decode(frame: Bytes) -> Result<(), Fault> {
    let Request {
        api,
        envelope,
        body,
        ..
    } = Request::parse(frame)?;
    let (Some(body), parser) = (body, &api.parser) else {
        return Ok(());
    };
    let fields = body.len().min(parser.max_elements * FIELDS_PER_ELEMENT);
    let mut outcome = Ok(());
    let taken = allocation_counter::measure(|| {
        outcome = (parser.decode)(body, envelope.version, parser.max_elements);
    });
    // An error has a message, and perhaps a backtrace.
    let allowed = MAX_AMPLIFICATION * fields + (64 << 10);
    assert!(
        taken.bytes_max <= allowed as u64,
        "{:?} {} took {} bytes",
        envelope.key,
        envelope.version,
        taken.bytes_max
    );
    outcome
}

#[test]
fn every_listed_version_is_decoded_and_refused_if_cut_short() {
    let mut rng = Rng::with_seed(1);
    for api in APIS {
        for version in api.versions.clone().flat_map(|version| [version; 10]) {
            let frame = Bytes::from(valid_request(api, version, &mut rng));
            let decoded = decode(frame.clone());
            assert!(decoded.is_ok(), "{:?} {version}: {decoded:?}", api.key);
            assert!((0..frame.len()).all(|length| decode(frame.slice(..length)).is_err()));
        }
    }
}

#[test]
fn an_array_that_claims_every_byte_of_a_large_frame_takes_bounded_memory() {
    // Each says 16 Mi elements, the second as a compact length.
    let lies: [&[u8]; 2] = [b"\x01\0\0\0", b"\x80\x80\x80\x08"];
    let (mut rng, mut frame) = (Rng::with_seed(1), Bytes::from(vec![0; 17 << 20]));
    for api in APIS {
        for version in [*api.versions.start(), *api.versions.end()] {
            let request = valid_request(api, version, &mut rng);
            for (at, lie) in (8..request.len().min(60)).flat_map(|at| lies.map(|lie| (at, lie))) {
                let mut bytes = frame.try_into_mut().unwrap();
                bytes[..64].fill(0);
                bytes[..at].copy_from_slice(&request[..at]);
                bytes[at..at + lie.len()].copy_from_slice(lie);
                frame = bytes.freeze();
                drop(decode(frame.clone()));
            }
        }
    }
}

#[test]
fn a_request_with_too_many_fields_is_refused_though_each_array_is_short_enough() {
    let fetch_offsets = |topics: u32| {
        let mut frame = b"\0\x09\0\x01\0\0\0\x07\0\0\0\x01g".to_vec();
        frame.put_u32(topics);
        for _ in 0..topics {
            frame.put_slice(b"\0\x01t");
            frame.put_u32(10_000);
            frame.put_bytes(0, 4 * 10_000);
        }
        decode(frame.into())
    };
    assert!(fetch_offsets(49).is_ok());
    assert!(matches!(fetch_offsets(50), Err(Fault::TooManyFields)));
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
            match frame::read(
                &mut input,
                MAX_BYTES,
                &mut Caller::default().receive_budget.hold(0),
            )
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

#[test]
fn subscriptions_and_assignments() {
    const TOPICS: &[u8] = b"\0\0\0\x02\0\x06orders\0\x01b";
    const PARTITIONS: &[u8] = b"\0\0\0\x01\0\x04held\0\0\0\x02\0\0\0\0\0\0\0\x07";
    const NO_DATA: &[u8] = b"\xff\xff\xff\xff";
    fuzz("subscriptions and assignments", |rng| {
        let (version, generation_and_rack) = ([0, rng.u8(..5)], b"\0\0\0\x09\0\x04rack");
        let mut metadata = [
            &version[..],
            TOPICS,
            NO_DATA,
            PARTITIONS,
            generation_and_rack,
        ]
        .concat();
        let mut assignment = [&version[..], PARTITIONS, NO_DATA].concat();
        let spoiled = [&mut metadata, &mut assignment]
            .into_iter()
            .nth(rng.usize(..2));
        spoil(spoiled.unwrap(), 0, rng);
        let allowed = MAX_AMPLIFICATION * (metadata.len() + assignment.len());
        let mut member = ClassicMember {
            protocols: vec![Protocol {
                name: "range".into(),
                metadata: metadata.into(),
            }],
            assignment: assignment.into(),
            ..ClassicMember::default()
        };
        let mut is_read = false;
        let taken = allocation_counter::measure(|| {
            let assigned = member.plain_assignment();
            assert!(assigned.iter().all(|it| *it == member.partitions()));
            is_read = assigned.is_some() && member.named_topics().len() >= 3;
            member.hide_topics(|name| name == "orders");
        });
        assert!(
            taken.bytes_max <= allowed as u64,
            "{} bytes",
            taken.bytes_max
        );
        assert!(member.topics().iter().all(|name| name == "orders"));
        is_read
    });
}
