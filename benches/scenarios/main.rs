//! The benchmarks that put a cluster through one scenario each, as subcommands.

mod catch_up;
mod compressed;
mod ephemeral;
mod failover;
mod groups;
mod history;
mod idle;
mod kafka_client;
#[path = "../../tests/budgets/readers.rs"]
pub mod readers;
mod refill;
mod resize;
mod restart;
mod retention;
mod stalled;
mod starved;
mod stubs;
#[path = "../support/mod.rs"]
pub mod support;
mod tls;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Measure a cluster with default settings in one scenario
#[derive(Parser)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- failover --rounds 9")]
struct Args {
    #[command(flatten)]
    common: support::Args,
    // Optional, because a bare `cargo bench` and `cargo test --all-targets` name none.
    #[command(subcommand)]
    scenario: Option<Scenario>,
}

#[derive(Subcommand)]
enum Scenario {
    #[command(name = "catch_up")]
    CatchUp(catch_up::Args),
    Compressed(compressed::Args),
    Ephemeral(ephemeral::Args),
    Failover(failover::Args),
    Groups(groups::Args),
    History(history::Args),
    Idle(idle::Args),
    Refill(refill::Args),
    Resize(resize::Args),
    Restart(restart::Args),
    Retention(retention::Args),
    Stalled(stalled::Args),
    Starved(starved::Args),
    Stubs(stubs::Args),
    Tls(tls::Args),
}

fn main() -> Result<()> {
    let Args { common, scenario } = Args::parse();
    support::run(&common, async |dir| match scenario {
        Some(Scenario::CatchUp(args)) => catch_up::run(args, dir).await,
        Some(Scenario::Compressed(args)) => compressed::run(args, dir).await,
        Some(Scenario::Ephemeral(args)) => ephemeral::run(args, dir).await,
        Some(Scenario::Failover(args)) => failover::run(args, dir).await,
        Some(Scenario::Groups(args)) => groups::run(args, dir).await,
        Some(Scenario::History(args)) => history::run(args, dir).await,
        Some(Scenario::Idle(args)) => idle::run(args, dir).await,
        Some(Scenario::Refill(args)) => refill::run(args, dir).await,
        Some(Scenario::Resize(args)) => resize::run(args, dir).await,
        Some(Scenario::Restart(args)) => restart::run(args, dir).await,
        Some(Scenario::Retention(args)) => retention::run(args, dir).await,
        Some(Scenario::Stalled(args)) => stalled::run(args, dir).await,
        Some(Scenario::Starved(args)) => starved::run(args, dir).await,
        Some(Scenario::Stubs(args)) => stubs::run(args, dir).await,
        Some(Scenario::Tls(args)) => tls::run(args, dir).await,
        None => Ok(Args::command().print_help()?),
    })
}
