//! The consumers of a run: a group that reads the partitions to their ends, and times and checks each record.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use millrace_client::{Consumer, ConsumerOptions, GroupState, Offset, StoredRecord};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::check::{Check, Faults};
use super::run::{Run, Total, spawn};
use super::shape::Shape;
use crate::client_args::ClientArgs;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// What has been read of one partition, by whichever consumer.
struct Tally {
    /// By producer.
    checks: Vec<Check>,
    damaged: u64,
    position: Offset,
}

/// Joins the group that has the topic's name, and waits until its partitions have stopped moving.
pub async fn join(target: &ClientArgs, topic: &str, shape: Shape) -> Result<Vec<Consumer>> {
    let client = target.client()?;
    let options = || ConsumerOptions::default().client_id("millrace-bench");
    let consumers = (0..shape.consumers).map(|_| client.consumer(topic, [topic], options()));
    let consumers = try_join_all(consumers).await?;
    while client.admin().describe_group(topic).await?.group.state != GroupState::Stable {
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
    Ok(consumers)
}

pub async fn run(run: &Arc<Run>, consumers: Vec<Consumer>) -> Result<Faults> {
    let tally = || Tally {
        checks: vec![Check::default(); run.shape.producers.into()],
        damaged: 0,
        position: 0,
    };
    let tallies: Arc<[_]> = (0..run.shape.partitions)
        .map(|_| Mutex::new(tally()))
        .collect();
    let done = CancellationToken::new();
    let reading = consumers.into_iter().map(|mut consumer| {
        let run = run.clone();
        let tallies = tallies.clone();
        let done = done.clone();
        spawn(async move {
            let failure = done.run_until_cancelled(read(&run, &tallies, &mut consumer));
            failure.await.transpose()?;
            Ok(consumer)
        })
    });
    let ending = async {
        let totals = run.totals.wait().await;
        until_read(run, &tallies, totals).await;
        done.cancel();
        Ok(totals)
    };
    let (consumers, totals) = tokio::try_join!(try_join_all(reading), ending)?;
    for closed in join_all(consumers.into_iter().map(Consumer::close)).await {
        closed?;
    }
    let verdicts = tallies.iter().zip(totals).map(|(tally, total)| {
        let mut tally = tally.lock();
        let damaged = Faults {
            damaged: tally.damaged,
            ..Faults::default()
        };
        let checks = tally.checks.drain(..).zip(&total.acknowledged);
        checks
            .map(|(check, &count)| check.finish(count))
            .chain([damaged])
            .sum()
    });
    Ok(verdicts.sum())
}

async fn read(run: &Run, tallies: &[Mutex<Tally>], consumer: &mut Consumer) -> Result<Infallible> {
    loop {
        let record = consumer.next().await.context("cannot consume")?;
        if let Some(tally) = tallies.get(record.partition as usize) {
            tally.lock().count(run, &record);
        }
        // A consumer that always has a record waiting would otherwise keep its thread from the producers.
        tokio::task::consume_budget().await;
    }
}

impl Tally {
    fn count(&mut self, run: &Run, record: &StoredRecord) {
        self.position = record.offset + 1;
        let key = record.key.as_deref();
        let value = record.value.as_deref();
        let label = run.payloads.recognize(key, value);
        match label
            .filter(|it| it.partition == record.partition && it.producer < run.shape.producers)
        {
            Some(label) => {
                self.checks[usize::from(label.producer)].saw(label.number);
                run.consumed.record(label.due, run.started.elapsed());
            }
            None => self.damaged += 1,
        }
    }
}

/// Resolves when every partition is read to its end, or none has advanced for the timeout.
async fn until_read(run: &Run, tallies: &[Mutex<Tally>], totals: &[Total]) {
    let mut unread = u64::MAX;
    let mut since = Instant::now();
    loop {
        let each = tallies.iter().zip(totals);
        let now = each.map(|(tally, total)| total.end_offset.saturating_sub(tally.lock().position));
        match now.sum() {
            0 => return,
            fewer if fewer < unread => (unread, since) = (fewer, Instant::now()),
            _ if since.elapsed() < run.timeout => {}
            _ => {
                let timeout = run.timeout;
                return eprintln!(
                    "warning: {unread} stored records did not arrive within {timeout:?}, and count as lost"
                );
            }
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
