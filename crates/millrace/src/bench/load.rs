//! One measurement: starts the producers and consumers, and puts together what they saw.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::try_join;
use indicatif::{ProgressBar, ProgressFinish};
use millrace_client::{ProducerOptions, StartAt};
use tokio::sync::SetOnce;

use super::payload::Payloads;
use super::report::{Latencies, Report};
use super::run::{Run, Total, spawn};
use super::shape::Shape;
use super::{consumer, producer};
use crate::client_args::ClientArgs;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Applies the load to `topic`, which must be new. Dropping the future stops it.
pub async fn run(target: &ClientArgs, topic: &str, shape: Shape) -> Result<Report> {
    // Each producer has its own client, and so its own connections. All are open before the clock starts.
    let producers = (0..shape.producers).map(async |_| {
        let client = target.client()?;
        anyhow::Ok(client.producer(topic, ProducerOptions::default()).await?)
    });
    let producers = try_join_all(producers).await?;
    let consumers = consumer::join(target, topic, shape).await?;
    let run = &Arc::new(Run {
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
            .map(|(index, producer)| spawn(producer::run(run.clone(), index, producer)));
        let counts = try_join_all(tasks).await?;
        let admin = target.client()?.admin();
        let ends = admin.list_offsets(topic, StartAt::End).await;
        let ends = ends.context("cannot learn where the partitions end")?;
        let totals = ends.iter().take(shape.partitions as usize).map(|end| {
            let acknowledged = counts.iter().map(|counts| counts[end.partition as usize]);
            Total {
                end_offset: end.offset,
                acknowledged: acknowledged.collect(),
            }
        });
        let set = run.totals.set(totals.collect());
        set.ok().context("the totals were set twice")
    };
    let consuming = consumer::run(run, consumers);
    let ((), faults) = tokio::select! {
        outcome = async { try_join!(producing, consuming) } => outcome?,
        never = show_progress(run) => match never {},
    };
    Ok(run.report(faults))
}

/// Draws on standard error, if that is a terminal.
async fn show_progress(run: &Run) -> std::convert::Infallible {
    let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let seconds = run.started.elapsed().as_secs_f64();
        let acknowledged = run.acknowledged.count();
        let consumed = run.consumed.count();
        let megabytes = acknowledged.min(consumed) as f64 * run.shape.record_size as f64 / 1e6;
        line.set_message(format!(
            "{seconds:.0}s of {}: {acknowledged} acknowledged, {consumed} consumed, {:.1} MB/s",
            humantime::format_duration(run.shape.duration),
            megabytes / seconds
        ));
        line.tick();
    }
}
