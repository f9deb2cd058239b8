//! Whether a node's folder and memory stay level while much more than a topic keeps is written through it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use millrace_client::{ConfigChange, StartAt};

use crate::support::{Cluster, NODES, Writer};

const PARTITIONS: u32 = 16;
const STAGES: u64 = 4;
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// Write through a topic with a size limit, beside a quiet one that is kept for ever
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo bench --bench scenarios -- retention --written 20GiB --kept 1GiB"
)]
pub struct Args {
    /// How much is written, as fast as possible
    #[arg(long, default_value = "20GiB")]
    written: ByteSize,
    /// How much the topic keeps, over its 16 partitions
    #[arg(long, default_value = "1GiB")]
    kept: ByteSize,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let cluster = Cluster::start(dir).await?;
    let (client, admin) = (cluster.client(), cluster.client().admin());
    let (busy, quiet) = (
        Writer::create(&client, PARTITIONS).await?,
        Writer::named(&client, "quiet", 1).await?,
    );
    let each = args.kept.as_u64() / u64::from(PARTITIONS);
    admin
        .alter_topic(
            Writer::TOPIC,
            ConfigChange::new().set("retention.bytes", each.to_string()),
        )
        .await?;
    admin
        .alter_topic("quiet", ConfigChange::new().set("retention.ms", "-1"))
        .await?;

    for _ in 0..STAGES {
        let (share, started, mut largest) =
            (args.written.as_u64() / STAGES, Instant::now(), ByteSize(0));
        let watching = async {
            loop {
                quiet.write(ByteSize(1)).await?;
                largest = NODES
                    .map(|id| cluster.stored(id))
                    .into_iter()
                    .fold(largest, Ord::max);
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        };
        tokio::select! {
            written = busy.write(ByteSize(share)) => written?,
            failure = watching => return failure,
        }
        let peaks: Result<Vec<_>> = NODES
            .iter()
            .map(|&id| cluster.node(id)?.peak_memory())
            .collect();
        println!(
            "after {}: {:.0} MB/s, largest folder {largest}, highest peak memory {}, node 1 holds {}",
            busy.acknowledged(),
            share as f64 / 1e6 / started.elapsed().as_secs_f64(),
            peaks?.into_iter().max().unwrap_or_default(),
            cluster.node(1)?.memory()?
        );
    }
    for id in NODES {
        let ratio =
            cluster.node(id)?.disk_writes()?.as_u64() as f64 / busy.acknowledged().as_u64() as f64;
        println!("node {id} wrote {ratio:.3} bytes for each byte produced");
    }
    let end = admin.find_offset("quiet", 0, StartAt::End).await?.offset;
    let mut reader = client.reader("quiet", 0, StartAt::Offset(0)).await?;
    for offset in 0..end {
        ensure!(
            reader.next().await?.offset == offset,
            "the quiet topic lacks offset {offset}"
        );
    }
    println!("the quiet topic's {end} records were all read back");
    Ok(())
}
