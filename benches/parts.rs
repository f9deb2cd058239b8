//! The batch code, the journal and the index, each by itself.
//!
//! Run one with `cargo bench --bench parts -- journal`.

use std::hint::black_box;
use std::sync::Arc;

use bytes::Bytes;
use criterion::{Criterion, Throughput};
use millrace_partition::{Index, Row};
use millrace_record::{Batch, BatchBuilder, Compression, MAX_BATCH_BYTES, NodeId, Record};
use millrace_store::{Frame, Location, OsFileSystem, ReplicaId, Store, StoreSettings};
use tempfile::TempDir;
use tokio::runtime::Runtime;

/// The size of the Java client's batches.
const BATCH_BYTES: usize = 16 << 10;
const REPLICA: ReplicaId = ReplicaId(1);
const ROWS: u64 = 1_000_000;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let runtime = Runtime::new().unwrap();
    batches(&mut criterion);
    journal(&mut criterion, &runtime);
    index(&mut criterion, &runtime);
    criterion.final_summary();
}

fn records(size: usize) -> Vec<Record> {
    let record = |_| Record {
        value: Some(Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(size)).into()),
        ..Record::default()
    };
    (0..BATCH_BYTES / size).map(record).collect()
}

fn build(records: &[Record]) -> Batch {
    let mut builder = BatchBuilder::with_capacity(2 * BATCH_BYTES);
    records.iter().for_each(|record| builder.push(record));
    builder.finish(Compression::None, None)
}

fn open(settings: StoreSettings) -> (Arc<Store>, TempDir) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let store = Store::open(Arc::new(OsFileSystem), dir.path(), NodeId(1), settings);
    (store.unwrap(), dir)
}

fn append(store: &Store, payload: &Bytes) -> Location {
    let frame = Frame::copy(REPLICA, 0, 1, payload.clone());
    store.append(frame).unwrap()
}

fn batches(criterion: &mut Criterion) {
    for size in [100, 1024] {
        let records = records(size);
        let batch = build(&records);
        let mut group = criterion.benchmark_group(format!("batch of {size}-byte records"));
        group.throughput(Throughput::Bytes(batch.bytes().len() as u64));
        group.bench_function("build", |bencher| bencher.iter(|| build(&records)));
        group.bench_function("check", |bencher| {
            let admit = |bytes| Batch::parse(bytes)?.admit(MAX_BATCH_BYTES);
            bencher.iter(|| admit(black_box(batch.bytes().clone())).unwrap());
        });
        group.bench_function("unpack", |bencher| {
            let records = || batch.records(MAX_BATCH_BYTES).unwrap();
            bencher.iter(|| records().for_each(|record| drop(black_box(record))));
        });
    }
}

fn journal(criterion: &mut Criterion, runtime: &Runtime) {
    let payload = build(&records(1024)).into_bytes();
    let mut group = criterion.benchmark_group("journal");
    for batches in [1, 64] {
        // Nothing holds these frames, so their files are reclaimed as it goes.
        let (store, _dir) = open(StoreSettings::default());
        group.throughput(Throughput::Bytes((batches * payload.len()) as u64));
        group.bench_function(format!("append {batches} and sync"), |bencher| {
            bencher.iter(|| {
                (0..batches).for_each(|_| _ = append(&store, &payload));
                runtime.block_on(store.sync()).unwrap();
            });
        });
    }
    for (place, cache_bytes) in [("its cache", 64 << 20), ("a file", 0)] {
        let (store, _dir) = open(StoreSettings {
            cache_bytes,
            ..StoreSettings::default()
        });
        let _pin = store.pin();
        let locations = Vec::from_iter((0..64).map(|_| append(&store, &payload)));
        runtime.block_on(store.sync()).unwrap();
        group.bench_function(format!("read 64 from {place}"), |bencher| {
            bencher.iter(|| runtime.block_on(store.frames().read(&locations)).unwrap());
        });
    }
}

fn index(criterion: &mut Criterion, runtime: &Runtime) {
    let (store, _dir) = open(StoreSettings::default());
    let batch = build(&records(1024));
    let location = append(&store, batch.bytes());
    let width = u64::from(batch.record_count());
    let row = |number: u64| Row::new(number * width, &batch, 0, location);
    let open = |replica| runtime.block_on(Index::open(store.clone(), replica));
    let (full, growing) = (open(REPLICA).unwrap(), open(ReplicaId(2)).unwrap());
    full.extend((0..ROWS).map(row));
    runtime.block_on(store.checkpoint()).unwrap();

    let mut group = criterion.benchmark_group("index");
    let find = |number: u64| {
        let rows = runtime.block_on(full.rows(number * width, u64::MAX, 1 << 20));
        assert_eq!(rows.unwrap()[0], row(number));
    };
    group.bench_function("find the last row", |bencher| {
        bencher.iter(|| find(ROWS - 1));
    });
    group.bench_function("find any of a million rows", |bencher| {
        bencher.iter(|| find(fastrand::u64(..ROWS)));
    });
    let mut rows = (0..).map(row);
    group.bench_function("add a row", |bencher| {
        bencher.iter(|| growing.extend(rows.next()));
    });
}
