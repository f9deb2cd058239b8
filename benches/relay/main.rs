//! Millrace's throughput, as a share of what a bare relay reaches on the same machine.
//!
//! The two take turns, so that a disk or a neighbour that changes speed affects both.

mod bare;
#[path = "../support/mod.rs"]
pub mod support;

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Parser;
use serde::Deserialize;

use support::median;

/// Compare `millrace bench --local` with a bare relay
#[derive(Parser)]
#[command(after_help = "Example:\n  cargo bench --bench relay -- --rounds 5 --duration 10s")]
struct Args {
    #[command(flatten)]
    common: support::Args,
    /// How many times to run each
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each run lasts. It needs disk space for three times what it sends
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
    #[command(flatten)]
    relay: bare::Role,
}

/// The part of `millrace bench --json` that is compared.
#[derive(Deserialize)]
struct Run {
    megabytes_per_second: f64,
    #[serde(default)]
    node_peak_memory_bytes: Vec<u64>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(served) = args.relay.play() {
        return served;
    }
    support::run(&args.common, async |dir| {
        let (mut relay_rates, mut millrace_rates, mut peaks) = (vec![], vec![], vec![]);
        for round in 1..=args.rounds {
            let relay = bare::measure(dir, args.duration, args.relay.buffered)?;
            println!("round {round}: relay {relay:.0} MB/s");
            let run = run_millrace(dir, args.duration)?;
            let millrace = run.megabytes_per_second;
            let memory = run.node_peak_memory_bytes.iter();
            let memory: Vec<_> = memory.map(|&peak| ByteSize(peak).to_string()).collect();
            println!(
                "round {round}: millrace {millrace:.0} MB/s, nodes' peak memory [{}]",
                memory.join(", ")
            );
            relay_rates.push(relay);
            millrace_rates.push(millrace);
            peaks.extend(run.node_peak_memory_bytes);
        }
        let (relay, millrace) = (median(relay_rates), median(millrace_rates));
        println!(
            "median: relay {relay:.0} MB/s, millrace {millrace:.0} MB/s, ratio {:.2}",
            millrace / relay
        );
        if let Some(peak) = peaks.into_iter().max() {
            println!("highest peak memory of a node: {}", ByteSize(peak));
        }
        Ok(())
    })
}

fn run_millrace(dir: &Path, duration: Duration) -> Result<Run> {
    let output = Command::new(support::MILLRACE)
        .args(["bench", "--local", "--json"])
        .args(["--partitions", "16", "--record-size", "1KiB"])
        .arg(format!(
            "--duration={}",
            humantime::format_duration(duration)
        ))
        .arg("--dir")
        .arg(dir)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start millrace")?;
    ensure!(
        output.status.success(),
        "`millrace bench` ended with {}",
        output.status
    );
    serde_json::from_slice(&output.stdout).context("`millrace bench --json` printed no report")
}
