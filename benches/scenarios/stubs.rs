//! What a program on generated stubs reaches with `Publish`, beside the Rust client.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use millrace_client::NewTopic;

use crate::support::{Cluster, NODES, Writer, median};

const GO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/go/run");

/// Write 1 KiB records with the Rust client and with a Go program in turn, and report the medians. Needs Go and buf
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- stubs --partitions 1")]
pub struct Args {
    /// How many times to run each
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How much each run writes
    #[arg(long, default_value = "512MiB")]
    size: ByteSize,
    /// How many partitions the topics have
    #[arg(long, default_value_t = 16)]
    partitions: u32,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    ensure!(
        Command::new(GO).arg("install").status()?.success(),
        "the Go program cannot be built"
    );
    let mut runs = [Vec::new(), Vec::new()];
    for round in 0..args.rounds {
        let cluster = Cluster::start(dir).await?;
        let used = || {
            NODES
                .iter()
                .map(|&id| cluster.node(id)?.processor_time())
                .sum::<Result<Duration>>()
        };
        for is_go in [round % 2 == 0, round % 2 == 1] {
            let before = used()?;
            let rate = match is_go {
                true => by_go(&cluster, &args).await?,
                false => by_rust(&cluster, &args).await?,
            };
            let cost = (used()? - before).as_secs_f64() / args.size.as_gib();
            runs[usize::from(is_go)].push([rate, cost]);
        }
    }
    println!("| | MB/s | Nodes' CPU s/GiB |\n| --- | --- | --- |");
    for (name, runs) in ["The Rust client", "Go, on generated stubs"]
        .into_iter()
        .zip(runs)
    {
        eprintln!("{runs:.2?}");
        let [rate, cost] = [0, 1].map(|figure| median(runs.iter().map(|it| it[figure]).collect()));
        println!("| {name} | {rate:.0} | {cost:.2} |");
    }
    Ok(())
}

async fn by_rust(cluster: &Cluster, args: &Args) -> Result<f64> {
    let writer = Writer::create(&cluster.client(), args.partitions).await?;
    let began = Instant::now();
    writer.write(args.size).await?;
    Ok(args.size.as_mb() / began.elapsed().as_secs_f64())
}

async fn by_go(cluster: &Cluster, args: &Args) -> Result<f64> {
    let admin = cluster.client().admin();
    admin
        .create_topic(NewTopic::new("go").partitions(args.partitions))
        .await?;
    let count = args.size.as_u64() / 1024;
    let arguments = ["load", &cluster.address(1), "go", &count.to_string()];
    let output = Command::new(GO)
        .args(arguments)
        .stderr(Stdio::inherit())
        .output()?;
    let partitions = admin.describe_topic("go").await?.partitions;
    let stored: u64 = partitions.iter().filter_map(|it| it.end_offset).sum();
    ensure!(
        stored == count,
        "the Go program has stored {stored} of {count} records"
    );
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}
