//! A steady stream of numbered records through the Rust client, and the check that they are all there.
//!
//! The load is its topic's only writer, so a partition's nth record must get offset n. A record that is lost, doubled or
//! out of order therefore shows as the wrong value at some offset.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millrace_client::{Delivery, Producer, ProducerOptions, Reader, Record, StartAt};
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Api, Cluster, eventually, require, within_deadline};

const RECORD_BYTES: usize = 1024;
/// About 3 MB/s in each partition, which keeps writes in flight and leaves the processor to other tests too.
const BURST: usize = 16;
const BURST_INTERVAL: Duration = Duration::from_millis(5);
const MAX_IN_FLIGHT: usize = 256;

/// Writes to every partition of an empty topic, and reads each at the same time. Any error fails the test.
pub struct Load {
    topic: String,
    partitions: Vec<Arc<Progress>>,
    writers: Vec<AbortOnDropHandle<()>>,
    readers: Vec<AbortOnDropHandle<()>>,
    stop: CancellationToken,
}

/// One partition's counts of records.
#[derive(Debug, Default)]
struct Progress {
    sent: AtomicU64,
    acknowledged: AtomicU64,
    read: AtomicU64,
}

impl Load {
    pub async fn start(cluster: &Cluster, topic: &str) -> Self {
        Self::paced(cluster, topic, BURST).await
    }

    /// A lighter one, of `burst` records to each partition every 5 ms.
    pub async fn paced(cluster: &Cluster, topic: &str, burst: usize) -> Self {
        let client = cluster.client();
        let producer = Arc::new(
            client
                .producer(topic, ProducerOptions::default())
                .await
                .unwrap(),
        );
        let mut load = Self {
            topic: topic.into(),
            partitions: vec![],
            writers: vec![],
            readers: vec![],
            stop: CancellationToken::new(),
        };
        for partition in 0..producer.partition_count() {
            let progress = Arc::<Progress>::default();
            let reader = client
                .reader(topic, partition, StartAt::Start)
                .await
                .unwrap();
            let writing = write(
                producer.clone(),
                (partition, burst),
                progress.clone(),
                load.stop.clone(),
            );
            load.writers
                .push(AbortOnDropHandle::new(tokio::spawn(writing)));
            load.readers.push(AbortOnDropHandle::new(tokio::spawn(read(
                reader,
                partition,
                progress.clone(),
            ))));
            load.partitions.push(progress);
        }
        load
    }

    /// Waits until each partition has acknowledged `count` records that were sent after this call.
    pub async fn advance(&self, count: u64) {
        let goals: Vec<_> = self
            .partitions
            .iter()
            .map(|progress| progress.sent.load(Relaxed) + count)
            .collect();
        self.until("more writes are acknowledged", |partition, progress| {
            progress.acknowledged.load(Relaxed) >= goals[partition]
        })
        .await;
    }

    /// Stops sending, and waits until all that was sent is acknowledged and has reached the readers.
    pub async fn finish(mut self) -> Ledger {
        self.stop.cancel();
        for writer in self.writers.drain(..) {
            within_deadline("every write is acknowledged", writer)
                .await
                .unwrap();
        }
        self.until("the readers have everything", |_, progress| {
            progress.read.load(Relaxed) == progress.sent.load(Relaxed)
        })
        .await;
        let counts = self
            .partitions
            .iter()
            .map(|progress| progress.acknowledged.load(Relaxed));
        Ledger {
            counts: counts.collect(),
            topic: self.topic,
        }
    }

    async fn until(&self, what: &str, condition: impl Fn(usize, &Progress) -> bool) {
        eventually(what, async || {
            let mut tasks = self.writers.iter().chain(&self.readers);
            assert!(!tasks.any(|task| task.is_finished()), "the load has failed");
            require(&self.partitions, |all| {
                all.iter()
                    .enumerate()
                    .all(|(partition, progress)| condition(partition, progress))
            })
        })
        .await;
    }
}

/// What a load had acknowledged.
pub struct Ledger {
    topic: String,
    counts: Vec<u64>,
}

impl Ledger {
    /// Checks that the topic holds these records and no others.
    pub async fn assert_stored(&self, api: &Api) {
        assert_eq!(api.end_offsets(&self.topic).await, self.counts);
        self.assert_readable(api).await;
    }

    /// Checks that a node serves each record at its offset. This needs no leader.
    pub async fn assert_readable(&self, api: &Api) {
        for (partition, &count) in (0..).zip(&self.counts) {
            for (offset, record) in
                (0..).zip(api.read_range(&self.topic, partition, 0..count).await)
            {
                assert_value(record.value(), partition, offset);
            }
        }
    }
}

async fn write(
    producer: Arc<Producer>,
    (partition, burst): (u32, usize),
    progress: Arc<Progress>,
    stop: CancellationToken,
) {
    let mut in_flight = VecDeque::<Delivery>::new();
    let mut bursts = tokio::time::interval(BURST_INTERVAL);
    bursts.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while !(stop.is_cancelled() && in_flight.is_empty()) {
        tokio::select! {
            _ = bursts.tick() => {
                let room = if stop.is_cancelled() { 0 } else { MAX_IN_FLIGHT - in_flight.len() };
                for _ in 0..room.min(burst) {
                    let record = Record::new(value(partition, progress.sent.fetch_add(1, Relaxed)));
                    in_flight.push_back(producer.send_to(partition, record).await.unwrap());
                }
            }
            Some(stored) = async { Some(in_flight.front_mut()?.await) } => {
                in_flight.pop_front();
                let (stored, number) = (stored.unwrap(), progress.acknowledged.fetch_add(1, Relaxed));
                assert_eq!((stored.partition, stored.offset), (partition, number));
            }
        }
    }
}

async fn read(mut reader: Reader, partition: u32, progress: Arc<Progress>) {
    loop {
        let record = reader.next().await.unwrap();
        assert_eq!(record.offset, progress.read.fetch_add(1, Relaxed));
        assert_value(&record.value.unwrap(), partition, record.offset);
    }
}

fn value(partition: u32, number: u64) -> Vec<u8> {
    let label = format!("{partition:>3}/{number:<12}");
    label.repeat(RECORD_BYTES / label.len()).into()
}

fn assert_value(found: &[u8], partition: u32, offset: u64) {
    assert!(
        found == value(partition, offset),
        "partition {partition} has {} at offset {offset}",
        found.escape_ascii()
    );
}
