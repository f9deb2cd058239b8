//! One measurement: starts the producers and consumers, and puts together what they saw.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::{FutureExt, try_join};
use indicatif::{ProgressBar, ProgressFinish};
use millrace_client::{Offset, ProducerOptions, StartAt};
use tokio::sync::SetOnce;
use tokio_util::task::AbortOnDropHandle;

use super::check::Faults;
use super::payload::Payloads;
use super::report::{Latencies, Report};
use super::{Shape, consumer, producer};
use crate::ClientArgs;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// What the producers and consumers of a run share.
pub struct Load {
    pub shape: Shape,
    pub payloads: Payloads,
    pub started: Instant,
    /// How long a consumer waits for a record that is known to be stored.
    pub timeout: Duration,
    pub acknowledged: Latencies,
    pub consumed: Latencies,
    /// Set once every record is acknowledged, with an entry for each partition.
    pub totals: SetOnce<Vec<Total>>,
}

/// What a partition holds in the end.
pub struct Total {
    /// By its leader's account. Reading up to here finds any repeat, even of the last record.
    pub end_offset: Offset,
    /// How many records each producer had acknowledged.
    pub acknowledged: Vec<u64>,
}

/// Applies the load to `topic`, which must be new. Dropping the future stops it.
pub async fn run(target: &ClientArgs, topic: &str, shape: Shape) -> Result<Report> {
    // Each has its own client, and so its own connections. All are open before the clock starts.
    let producers = (0..shape.producers).map(async |_| {
        let client = target.client()?;
        anyhow::Ok(client.producer(topic, ProducerOptions::default()).await?)
    });
    let producers = try_join_all(producers).await?;
    let consumers = consumer::join(target, topic, shape).await?;
    let load = &Arc::new(Load {
        shape,
        payloads: Payloads::new(shape.record_size),
        timeout: target.timeout,
        acknowledged: Latencies::default(),
        consumed: Latencies::default(),
        totals: SetOnce::new(),
        started: Instant::now(),
    });

    let producing = async {
        let tasks = (0..)
            .zip(producers)
            .map(|(index, producer)| spawn(producer::run(load.clone(), index, producer)));
        let counts = try_join_all(tasks).await?;
        let ends = target
            .client()?
            .admin()
            .list_offsets(topic, StartAt::End)
            .await;
        let ends = ends.context("cannot learn where the partitions end")?;
        let totals = ends
            .iter()
            .take(shape.partitions as usize)
            .map(|end| Total {
                end_offset: end.offset,
                acknowledged: counts
                    .iter()
                    .map(|counts| counts[end.partition as usize])
                    .collect(),
            });
        load.totals
            .set(totals.collect())
            .ok()
            .context("the totals were set twice")
    };
    let consuming = consumer::run(load, consumers);
    let ((), faults) = tokio::select! {
        outcome = async { try_join!(producing, consuming) } => outcome?,
        never = show_progress(load) => match never {},
    };
    Ok(load.report(faults))
}

impl Load {
    fn report(&self, faults: Faults) -> Report {
        let records = self.acknowledged.count();
        let finished = self
            .acknowledged
            .last_arrival()
            .max(self.consumed.last_arrival());
        let seconds = finished.max(self.shape.duration).as_secs_f64();
        let records_per_second = records as f64 / seconds;
        if let Some(rate) = self.shape.rate
            && records_per_second < 0.9 * rate.get() as f64
        {
            eprintln!(
                "warning: the run reached {records_per_second:.0} of {rate} records a second, so its latencies are mostly waiting; lower --rate"
            );
        }
        Report {
            records,
            seconds,
            records_per_second,
            megabytes_per_second: records_per_second * self.shape.record_size as f64 / 1e6,
            faults,
            ack_latency_ms: self.acknowledged.percentiles(),
            end_to_end_latency_ms: self.consumed.percentiles(),
            node_peak_memory_bytes: Vec::new(),
        }
    }
}

/// Runs `task` in parallel with its caller, for as long as the result is wanted.
pub fn spawn<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    AbortOnDropHandle::new(tokio::spawn(task)).map(|joined| joined?)
}

/// Draws on standard error, if that is a terminal.
async fn show_progress(load: &Load) -> std::convert::Infallible {
    let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let seconds = load.started.elapsed().as_secs_f64();
        let (acknowledged, consumed) = (load.acknowledged.count(), load.consumed.count());
        let megabytes = acknowledged.min(consumed) as f64 * load.shape.record_size as f64 / 1e6;
        line.set_message(format!(
            "{seconds:.0}s of {}: {acknowledged} acknowledged, {consumed} consumed, {:.1} MB/s",
            humantime::format_duration(load.shape.duration),
            megabytes / seconds
        ));
        line.tick();
    }
}
