//! What TLS on every listener and a login cost, under `millrace bench`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::support::{Cluster, NODES, median};

/// Run the same loads on an open cluster and on a locked one in turn, and report the medians
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- tls --rounds 3")]
pub struct Args {
    /// How many times to run each
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each run lasts
    #[arg(long, default_value = "5s")]
    duration: String,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for round in 0..args.rounds {
        for is_locked in [round % 2 == 0, round % 2 == 1] {
            let cluster = if is_locked {
                Cluster::locked(dir).await
            } else {
                Cluster::start(dir).await
            }?;
            runs.entry(is_locked)
                .or_default()
                .push(measure(&cluster, &args.duration)?);
        }
    }
    println!(
        "| | MB/s | Nodes' CPU s/GiB | Median acknowledgement at 1,000 records/s, ms |\n| --- | --- | --- | --- |"
    );
    for (is_locked, runs) in runs {
        let [rate, cost, latency] =
            [0, 1, 2].map(|figure| median(runs.iter().map(|it| it[figure]).collect()));
        println!(
            "| {} | {rate:.0} | {cost:.2} | {latency:.2} |",
            if is_locked { "TLS and a login" } else { "Open" }
        );
    }
    Ok(())
}

fn measure(cluster: &Cluster, duration: &str) -> Result<[f64; 3]> {
    let bench = |more: &[&str]| {
        let output = cluster
            .command()
            .args(["bench", "--json", "--duration", duration])
            .args(more)
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(
            output.status.success(),
            "`millrace bench` ended with {}",
            output.status
        );
        Ok(serde_json::from_slice::<Value>(&output.stdout)?)
    };
    let used = || {
        NODES
            .iter()
            .map(|&id| cluster.node(id)?.processor_time())
            .sum::<Result<Duration>>()
    };
    let figure = |report: &Value, path| {
        report
            .pointer(path)
            .and_then(Value::as_f64)
            .context("the report lacks a figure")
    };
    let (light, before, full) = (bench(&["--rate", "1000"])?, used()?, bench(&[])?);
    let gib = figure(&full, "/records")? / f64::from(1 << 20);
    let figures = [
        figure(&full, "/megabytes_per_second")?,
        (used()? - before).as_secs_f64() / gib,
        figure(&light, "/ack_latency_ms/p50")?,
    ];
    eprintln!("{figures:.2?}");
    Ok(figures)
}
