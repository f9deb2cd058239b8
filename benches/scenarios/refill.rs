//! How long a node that has lost its folder takes to get thousands of small partitions back, and at what cost.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use crate::support::{Cluster, NODES, Writer};

/// Write a record to each partition, empty one node's folder, and wait until the cluster is healthy
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- refill --partitions 2000")]
pub struct Args {
    /// How many partitions the topic has
    #[arg(long, default_value_t = 10_000)]
    partitions: u32,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::start(dir).await?;
    let writer = Writer::create(&cluster.client(), args.partitions).await?;
    writer.write_to_each().await?;
    cluster.until_healthy().await?;
    let started = Instant::now();
    cluster.wipe(NODES[2])?;
    cluster.until_healthy().await?;
    println!("refilled in {:.1?}", started.elapsed());
    for id in NODES {
        println!("node {id} peaked at {}", cluster.node(id)?.peak_memory()?);
    }
    Ok(())
}
