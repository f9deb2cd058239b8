//! Whether a cluster holds together while other programs take nearly all of the machine's time.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use millrace_client::{ProducerOptions, Record};

use crate::support::{Cluster, Writer, median};

const DISCONNECTS: &str = "millrace_peer_disconnects_total";
const ELECTIONS: &str = "millrace_leader_changes_total";

/// Write keyed records to many partitions beside busy loops, and count the nodes called down and the failed writes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- starved --loops 40")]
pub struct Args {
    /// How many threads spin
    #[arg(long, default_value_t = 40)]
    loops: usize,
    /// How many partitions the records are spread over
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..))]
    partitions: u32,
    /// Records a second
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// For how many seconds records are sent
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::start(dir).await?;
    let client = cluster.client();
    let writer = Writer::create(&client, args.partitions).await?;
    writer.write_to_each().await?;
    cluster.until_healthy().await?;
    let producer = client.producer(Writer::TOPIC, ProducerOptions::default());
    let producer = producer.await?;
    let disconnects = cluster.total(DISCONNECTS)?;
    let elections = cluster.total(ELECTIONS)?;

    let loops = spin(args.loops);
    let started = Instant::now();
    let mut acknowledgements = FuturesUnordered::new();
    for number in 0..args.rate * args.seconds {
        let due = started + Duration::from_secs(number.into()) / args.rate;
        if due > Instant::now() {
            tokio::time::sleep_until(due.into()).await;
        }
        let record = Record::new(vec![0; 200]).key(number.to_string());
        let receipt = producer.send(record).await?;
        acknowledgements.push(tokio::spawn(
            async move { receipt.await.map(|_| due.elapsed()) },
        ));
    }
    let mut seconds = Vec::new();
    let mut failures = Vec::new();
    while let Some(outcome) = acknowledgements.next().await {
        match outcome? {
            Ok(latency) => seconds.push(latency.as_secs_f64()),
            Err(failure) => failures.push(failure),
        }
    }
    drop(loops);

    println!(
        "{} times a node was called down, {} leader changes, {} failed writes",
        cluster.total(DISCONNECTS)? - disconnects,
        cluster.total(ELECTIONS)? - elections,
        failures.len()
    );
    ensure!(failures.is_empty(), "a write has failed: {}", failures[0]);
    let longest = seconds.iter().copied().fold(0.0, f64::max);
    println!(
        "acknowledged in {:.1} s at the median, and {longest:.1} s at worst",
        median(seconds)
    );
    Ok(())
}

/// Starts threads that spin until the result is dropped.
fn spin(count: usize) -> Arc<()> {
    let running = Arc::new(());
    for _ in 0..count {
        let running = Arc::downgrade(&running);
        std::thread::spawn(move || while running.strong_count() > 0 {});
    }
    running
}
