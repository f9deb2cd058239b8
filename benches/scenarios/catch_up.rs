//! How long a node that missed many writes takes to catch up, and whether memory grows with the gap.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use crate::support::{Cluster, NODES, Writer};

/// Bring back a node that was down during a gap, while writes continue
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- catch_up --gaps 256MiB,1GiB")]
pub struct Args {
    /// How much is written while the node is down. Each gap gets a new cluster
    #[arg(long, default_value = "256MiB,1GiB", value_delimiter = ',')]
    gaps: Vec<ByteSize>,
    /// How much is written each second while it catches up
    #[arg(long, default_value = "20MB")]
    load: ByteSize,
    /// How many partitions the writes are spread over
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    partitions: u32,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    for &gap in &args.gaps {
        measure(dir, gap, &args).await?;
    }
    Ok(())
}

async fn measure(dir: &Path, gap: ByteSize, args: &Args) -> Result<()> {
    let [sources @ .., absent] = NODES;
    let mut cluster = Cluster::start(dir).await?;
    let writer = Writer::create(&cluster.client(), args.partitions).await?;
    cluster.until_healthy().await?;
    cluster.kill(absent);
    writer.write(gap).await?;
    let peaks_before = sources.map(|id| cluster.node(id)?.peak_memory());

    let (missed, started) = (writer.acknowledged(), Instant::now());
    cluster.start_node(absent);
    writer
        .keep_writing(args.load, cluster.until_healthy())
        .await?;
    let seconds = started.elapsed().as_secs_f64();
    let stored = cluster.stored(absent);
    ensure!(
        stored >= missed,
        "node {absent} is said to be in sync, but holds {stored} of the {missed} that it missed"
    );

    let meanwhile = (writer.acknowledged() - missed).as_u64() as f64 / 1e6 / seconds;
    println!(
        "gap of {gap}: in sync {seconds:.2} s after starting, with {meanwhile:.1} MB/s written meanwhile"
    );
    println!(
        "  node {absent}, catching up: peak memory {}",
        cluster.node(absent)?.peak_memory()?
    );
    for (id, before) in sources.into_iter().zip(peaks_before) {
        println!(
            "  node {id}, a source: peak memory {} ({} before the catching up)",
            cluster.node(id)?.peak_memory()?,
            before?
        );
    }
    Ok(())
}
