//! The `millrace` command: its arguments, and how a command's result becomes an exit status.
//!
//! Each command lives in the module of its name. `serve` runs a node of `millrace_node`, and the client
//! commands reach a node only through `millrace_client`. Start with `run`.

mod acl;
mod bench;
mod check;
mod client_args;
mod cluster;
mod consume;
mod dev;
mod group;
mod heap;
mod jsonl;
mod local;
mod place;
mod produce;
mod runtime;
mod serve;
mod terminal;
mod tls;
mod topic;
mod transaction;
mod usage;
mod user;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use millrace_node::BadSetting;
use millrace_store::PRIVATE_UMASK;
use rustix::fs::Mode;

use self::client_args::ClientArgs;
use self::runtime::block_on;
use self::usage::Usage;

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
    Transaction(transaction::Args),
    Cluster(cluster::Args),
    User(user::Args),
    Acl(acl::Args),
    Tls(tls::Args),
    Bench(bench::Args),
    /// Print a shell's completions for this command
    #[command(after_help = "Example:\n  millrace completions bash > millrace.bash")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    heap::allow_huge_pages();
    let Err(error) = run(Cli::parse()) else {
        return ExitCode::SUCCESS;
    };
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    match serve::logs_json() {
        true => tracing::error!("{error:#}"),
        false => eprintln!("error: {error:#}"),
    }
    let is_usage = error.is::<Usage>() || error.is::<BadSetting>();
    ExitCode::from(if is_usage { 2 } else { 1 })
}

fn run(Cli { command, client }: Cli) -> anyhow::Result<()> {
    // No command makes a file or a folder that is for other users, except certificates, which are given their own mode.
    rustix::process::umask(Mode::from_raw_mode(PRIVATE_UMASK));
    match command {
        Command::Dev(args) => block_on(dev::run(args, &client)),
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args, &client),
        Command::Topic(args) => block_on(topic::run(args, &client)),
        Command::Produce(args) => block_on(produce::run(args, &client)),
        Command::Consume(args) => block_on(consume::run(args, &client)),
        Command::Group(args) => block_on(group::run(args, &client)),
        Command::Transaction(args) => block_on(transaction::run(args, &client)),
        Command::Cluster(args) => block_on(cluster::run(args, &client)),
        Command::User(args) => block_on(user::run(args, &client)),
        Command::Acl(args) => block_on(acl::run(args, &client)),
        Command::Tls(args) => tls::run(args, &client),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "millrace", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Bench(args) => block_on(bench::run(args, &client)),
    }
}
