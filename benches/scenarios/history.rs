//! Whether a node's memory, its reads of old records and its start depend on how much it stores.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use millrace_client::{Client, StartAt};

use crate::support::{Cluster, Writer, median, until};

const PARTITIONS: u32 = 16;
const READS: usize = 200;

/// Fill a topic to each size in turn, read old records at random, and restart a node after SIGKILL
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- history --sizes 1GiB,10GiB")]
pub struct Args {
    /// How much each node stores, in rising order
    #[arg(long, default_value = "1GiB,10GiB", value_delimiter = ',')]
    sizes: Vec<ByteSize>,
    /// How many nodes store it. A lone node has no peer to answer for it
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=3))]
    nodes: u8,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::of(dir, args.nodes.into()).await?;
    let client = cluster.client();
    let (writer, mut random) = (
        Writer::create(&client, PARTITIONS).await?,
        fastrand::Rng::with_seed(1),
    );
    for size in args.sizes {
        writer
            .write(ByteSize(
                size.as_u64().saturating_sub(writer.acknowledged().as_u64()),
            ))
            .await?;
        cluster.until_healthy().await?;
        let ends = client
            .admin()
            .list_offsets(Writer::TOPIC, StartAt::End)
            .await?;
        let mut reads_ms = Vec::new();
        for end in ends.iter().cycle().take(READS) {
            let started = Instant::now();
            read(&client, end.partition, random.u64(..=end.offset / 2)).await?;
            reads_ms.push(started.elapsed().as_secs_f64() * 1e3);
        }
        let memory = cluster.node(1)?.memory()?;

        cluster.kill(1);
        let (started, alone) = (
            Instant::now(),
            Client::new([cluster.address(1)]).with_timeout(Duration::from_secs(60)),
        );
        cluster.start_node(1);
        until(async || {
            let status = alone.admin().cluster_status().await?;
            Ok((!status.healthy).then(|| status.problems.join("; ")))
        })
        .await?;
        read(&alone, 0, 0).await?;
        println!(
            "{size}: memory {memory}, median read of an old record {:.1} ms, in sync and serving {:.2?} after starting, with {}",
            median(reads_ms),
            started.elapsed(),
            cluster.node(1)?.memory()?
        );
    }
    Ok(())
}

async fn read(client: &Client, partition: u32, offset: u64) -> Result<()> {
    let mut reader = client
        .reader(Writer::TOPIC, partition, StartAt::Offset(offset))
        .await?;
    ensure!(
        reader.next().await?.offset == offset,
        "partition {partition} lacks offset {offset}"
    );
    Ok(())
}
