//! What many partitions cost a node while nothing is written to them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::support::{Cluster, NODES, Writer};

/// Write once to each of many partitions, then watch the nodes do nothing
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo bench --bench scenarios -- idle --partitions 1000 --duration 20s"
)]
pub struct Args {
    /// How many partitions. Every node holds a replica of each
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    partitions: u32,
    /// How long to watch, from when the cluster is healthy after the writes
    #[arg(long, default_value = "20s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::start(dir).await?;
    let started = Instant::now();
    let writer = Writer::create(&cluster.client(), args.partitions).await?;
    writer.write_to_each().await?;
    // A producer asks for routes now and then, which is not idleness.
    drop(writer);
    cluster.until_healthy().await?;
    println!(
        "{} partitions created and written in {:.2?}",
        args.partitions,
        started.elapsed()
    );

    let (started, before) = (
        Instant::now(),
        NODES.map(|id| cluster.node(id)?.processor_time()),
    );
    tokio::time::sleep(args.duration).await;
    for (id, before) in NODES.into_iter().zip(before) {
        let share =
            (cluster.node(id)?.processor_time()? - before?).div_duration_f64(started.elapsed());
        println!(
            "node {id}: {:.2}% of a core over {:?}, memory {} (peak {})",
            100.0 * share,
            args.duration,
            cluster.node(id)?.memory()?,
            cluster.node(id)?.peak_memory()?
        );
    }

    // The figures mean something only if the partitions were ready for work all along.
    let status = cluster.client().admin().cluster_status().await?;
    ensure!(
        status.healthy,
        "the idle cluster is not healthy: {}",
        status.problems.join("; ")
    );
    Ok(())
}
