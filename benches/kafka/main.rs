//! Millrace beside Apache Kafka, by default and syncing each write: three brokers of each in turn, under one Java client.
//!
//! `works` says what is measured, and `turn` how. The order of the systems changes from round to round, and the median counts.

#[path = "../relay/bare.rs"]
mod bare;
mod brokers;
mod java;
mod results;
#[path = "../support/mod.rs"]
pub mod support;
mod turn;
mod works;

use std::iter::repeat_n;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use brokers::{Brokers, System};
use java::{Client, Java};
use results::{RELAY, Results};
use turn::Turn;
use works::Work;

/// Compare Millrace with Apache Kafka, and write JSON and charts
#[derive(Parser)]
#[command(after_help = "Example:\n  cargo bench --bench kafka -- --works default,large --rounds 1")]
struct Args {
    #[command(flatten)]
    common: support::Args,
    #[command(flatten)]
    relay: bare::Role,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    works: Vec<Work>,
    /// In the order of the first round
    #[arg(long, value_delimiter = ',', default_value = "kafka,millrace")]
    systems: Vec<System>,
    /// How many times to run each
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each run lasts. It needs disk space for three times what it sends
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// How long Kafka is loaded before it is measured. Millrace, which compiles nothing, gets a tenth of that
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    warm_up: Duration,
    /// Records a second in `half` and `failover` [default: half of Kafka's median in `default`]
    #[arg(long)]
    half_rate: Option<u64>,
    /// How many partitions `idle` has
    #[arg(long, default_value_t = 10_000)]
    idle_partitions: u32,
    /// Where the JSON and the charts go
    #[arg(long, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/comparison"))]
    out: PathBuf,
}

fn main() -> Result<()> {
    let mut args = Args::parse();
    if let Some(served) = args.relay.play() {
        return served;
    }
    if args.works.is_empty() {
        args.works = Work::value_variants().into();
    }
    args.works.sort();
    args.works.dedup();
    support::run(&args.common, async |dir| compare(&args, dir).await)
}

async fn compare(args: &Args, dir: &Path) -> Result<()> {
    let java = Java::install(dir)?;
    let (mut client, mut results, mut systems) = (
        Client::start(&java, "Load")?,
        Results::default(),
        args.systems.clone(),
    );
    // These have their rounds after the others', so that every system and round gets the same rate.
    let is_paced = |work: &&Work| matches!(work, Work::Half | Work::Failover);
    let (paced, others): (Vec<Work>, Vec<Work>) = args.works.iter().partition(is_paced);
    for round in [&others, &paced]
        .into_iter()
        .flat_map(|works| repeat_n(works, args.rounds as usize))
    {
        for &system in &systems {
            // A cluster that has lost a broker is of no more use.
            for works in round.split_inclusive(|&work| work >= Work::Failover) {
                let mut turn = Turn {
                    system: system.label(),
                    brokers: Brokers::start(system, &java, dir).await?,
                    client: &mut client,
                    half_rate: args.half_rate.or(results.half_rate()),
                    results: &mut results,
                    duration: args.duration,
                    idle_partitions: args.idle_partitions,
                };
                let (cold, warm) = works.split_at(usize::from(works[0] == Work::Start));
                cold.iter().try_for_each(|&work| turn.run(work))?;
                if warm.iter().any(|&work| work != Work::Idle) {
                    turn.warm_up(args.warm_up / if system == System::Kafka { 1 } else { 10 })?;
                }
                for &work in warm {
                    turn.run(work)?;
                    if system == System::Kafka && (Work::Default..=Work::Serial).contains(&work) {
                        turn.run_syncing(work)?;
                    }
                }
                results.save(&args.out)?;
            }
        }
        if round.contains(&Work::Large) {
            let rate = bare::measure(dir, args.duration, args.relay.buffered)?;
            results.add(Work::Large, RELAY, [("megabytes_per_second", rate)].into());
        }
        results.save(&args.out)?;
        systems.rotate_left(1);
    }
    println!(
        "{}\nThe JSON and the charts are in {}",
        results.table(),
        args.out.display()
    );
    Ok(())
}
