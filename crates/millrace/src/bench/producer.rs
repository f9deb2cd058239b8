//! One producer of a run: sends records when they are due, and times their acknowledgements.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use futures_util::stream::FuturesOrdered;
use millrace_client::{Delivery, Producer};
use millrace_record::now_ms;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::payload::{Label, OVERHEAD_BYTES};
use super::run::Run;

/// The most records awaiting acknowledgement. The client's buffer fills first, unless they are tiny.
const MAX_UNACKNOWLEDGED: usize = 1 << 20;
/// At full speed a partition gets about a batch before the next has its turn, as with sticky partitioning.
const TURN_BYTES: usize = 256 << 10;
/// Sleeping for less would spend more on waking up than on sending.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
/// How long past the end records that are overdue are still sent. Leaving them out would flatter the latency.
const OVERTIME: Duration = Duration::from_secs(2);

struct Sent {
    delivery: Delivery,
    due: Duration,
}

/// Produces for the run's duration, and returns how many records were acknowledged in each partition.
pub async fn run(run: Arc<Run>, index: u16, producer: Producer) -> Result<Vec<u64>> {
    // A queue for each partition, so that a slow one does not add to the latency measured for another.
    let partitions = run.shape.partitions as usize;
    let (queues, unacknowledged): (Vec<_>, Vec<_>) = (0..partitions)
        .map(|_| mpsc::channel(MAX_UNACKNOWLEDGED / partitions))
        .unzip();
    // The runtime's timers are up to two milliseconds late, which would count as latency. A thread's sleep is finer.
    // The thread ends when this future is dropped, because the queues close.
    let sending = tokio::task::spawn_blocking({
        let run = run.clone();
        let runtime = Handle::current();
        move || runtime.block_on(send_all(&run, index, producer, queues))
    });
    let acknowledging: FuturesOrdered<_> = unacknowledged
        .into_iter()
        .map(|queue| await_all(&run, queue))
        .collect();
    let ((), counts) = tokio::try_join!(async { sending.await? }, acknowledging.try_collect())?;
    Ok(counts)
}

async fn send_all(
    run: &Run,
    index: u16,
    producer: Producer,
    queues: Vec<Sender<Sent>>,
) -> Result<()> {
    let shape = run.shape;
    let mut payloads = run.payloads.clone();
    let mut numbers = vec![0; queues.len()];
    let turn_records = match shape.rate {
        Some(_) => 1,
        None => (TURN_BYTES / (shape.record_size + OVERHEAD_BYTES)).max(1) as u64,
    };
    let started_ms = now_ms();
    for count in 0u64.. {
        let now = run.started.elapsed();
        let place = count * u64::from(shape.producers) + u64::from(index);
        let due = shape.rate.map_or(now, |rate| due_at(place, rate));
        if due >= shape.duration || now >= shape.duration + OVERTIME {
            break;
        }
        if due > now {
            std::thread::sleep(SHORTEST_SLEEP.max(due - now));
        }
        let slot = (count / turn_records + u64::from(index)) as usize % queues.len();
        let label = Label {
            producer: index,
            partition: slot as u32,
            number: numbers[slot],
            due,
        };
        numbers[slot] += 1;
        let record = payloads
            .record(label)
            .timestamp(started_ms + due.as_millis() as i64);
        let delivery = producer
            .send_to(label.partition, record)
            .await
            .context("cannot send a record")?;
        if queues[slot].send(Sent { delivery, due }).await.is_err() {
            return Ok(());
        }
    }
    producer.close().await.context(UNACKNOWLEDGED)
}

const UNACKNOWLEDGED: &str = "a record was not acknowledged";

/// When the record at this place among those of all producers is due.
fn due_at(place: u64, rate: NonZeroU64) -> Duration {
    Duration::from_secs_f64(place as f64 / rate.get() as f64)
}

async fn await_all(run: &Run, mut queue: Receiver<Sent>) -> Result<u64> {
    let mut count = 0;
    while let Some(Sent { delivery, due }) = queue.recv().await {
        delivery.await.context(UNACKNOWLEDGED)?;
        run.acknowledged.record(due, run.started.elapsed());
        count += 1;
    }
    Ok(count)
}
