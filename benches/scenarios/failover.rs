//! How long writes stop when a leader is killed under load.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytesize::ByteSize;

use crate::support::{Cluster, Writer, median, until};

/// Kill a leader with SIGKILL, and time how long it is until every partition has acknowledged a new record
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- failover --rounds 9")]
pub struct Args {
    /// How many times to kill a leader and bring it back
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How much is written each second
    #[arg(long, default_value = "20MB")]
    load: ByteSize,
    /// How many partitions the writes are spread over
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    partitions: u32,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::start(dir).await?;
    let writer = Writer::create(&cluster.client(), args.partitions).await?;
    let mut gaps_ms = Vec::new();
    let rounds = async {
        for round in 0..args.rounds {
            let gap = fail_over(&mut cluster, &writer, round, args.load).await?;
            gaps_ms.push(gap.as_secs_f64() * 1e3);
        }
        Ok(())
    };
    writer.keep_writing(args.load, rounds).await?;
    let longest = gaps_ms.iter().copied().fold(0.0, f64::max);
    println!(
        "gap: median {:.0} ms, longest {longest:.0} ms",
        median(gaps_ms)
    );
    Ok(())
}

async fn fail_over(
    cluster: &mut Cluster,
    writer: &Writer,
    round: u32,
    load: ByteSize,
) -> Result<Duration> {
    cluster.until_healthy().await?;
    let warm = writer.acknowledged() + load;
    let cold = || "a second's load has not been acknowledged".to_owned();
    until(async || Ok((writer.acknowledged() < warm).then(cold))).await?;

    let topic = cluster
        .client()
        .admin()
        .describe_topic(Writer::TOPIC)
        .await?;
    let leaders: Vec<_> = topic
        .partitions
        .iter()
        .filter_map(|partition| partition.leader)
        .collect();
    let victim = *leaders
        .iter()
        .cycle()
        .nth(round as usize)
        .context("no partition has a leader")?;
    let led = leaders.iter().filter(|&&leader| leader == victim).count();

    let killed = Instant::now();
    cluster.kill(victim);
    writer.write_to_each().await?;
    let gap = killed.elapsed();
    println!(
        "round {}: killed node {victim}, which led {led} partitions; all took writes again after {gap:.0?}",
        round + 1
    );
    cluster.start_node(victim);
    Ok(gap)
}
