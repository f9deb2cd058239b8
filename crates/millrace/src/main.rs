//! The `millrace` command: its arguments, and how a command's result becomes an exit status.
//!
//! Each command lives in the module of its name.

mod bench;
mod check;
mod cluster;
mod consume;
mod dev;
mod group;
mod jsonl;
mod local;
mod place;
mod produce;
mod serve;
mod terminal;
mod topic;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use millrace_client::Client;

/// A Raft-replicated, persistent log
#[derive(Parser)]
#[command(name = "millrace", version, after_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArgs,
}

const EXAMPLE: &str = "Example, with `millrace dev` running in another terminal:
  millrace topic create email.send
  echo hello | millrace produce email.send
  millrace consume email.send --until-end";

#[derive(Subcommand)]
enum Command {
    Dev(dev::Args),
    Serve(serve::Args),
    Check(check::Args),
    Topic(topic::Args),
    Produce(produce::Args),
    Consume(consume::Args),
    Group(group::Args),
    Cluster(cluster::Args),
    Bench(bench::Args),
}

/// The options of every command that talks to a cluster.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct ClientArgs {
    /// Nodes to connect to; any live one will do
    #[arg(
        long,
        global = true,
        env = "MILLRACE_SERVERS",
        value_name = "HOST:PORT"
    )]
    #[arg(default_value = "127.0.0.1:7400", value_delimiter = ',', value_parser = server)]
    pub servers: Vec<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// How long each request may take, with its retries
    #[arg(long, global = true, default_value = "30s", value_name = "DURATION", value_parser = timeout)]
    pub timeout: Duration,
}

impl ClientArgs {
    /// A client for these servers, with this timeout.
    pub fn client(&self) -> Client {
        Client::new(&self.servers).with_timeout(self.timeout)
    }
}

fn server(text: &str) -> Result<String, millrace_client::Error> {
    Client::check_address(text.trim())?;
    Ok(text.trim().to_owned())
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).ok();
    timeout
        .filter(|timeout| !timeout.is_zero())
        .ok_or_else(|| "give a time above zero with its unit, such as 500ms or 30s".to_owned())
}

/// A mistake in the command line. It gives exit status 2, where other errors give 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else {
        return ExitCode::SUCCESS;
    };
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

fn run(Cli { command, client }: Cli) -> anyhow::Result<()> {
    match command {
        Command::Dev(args) => block_on(dev::run(args)),
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args, &client),
        Command::Topic(args) => block_on(topic::run(args, &client)),
        Command::Produce(args) => block_on(produce::run(args, &client)),
        Command::Consume(args) => block_on(consume::run(args, &client)),
        Command::Group(args) => block_on(group::run(args, &client)),
        Command::Cluster(args) => block_on(cluster::run(args, &client)),
        Command::Bench(args) => block_on(bench::run(args, &client)),
    }
}

/// Runs an asynchronous command on a runtime of its own.
fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // A read of standard input cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    result
}
