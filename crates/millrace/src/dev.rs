//! `millrace dev`: a cluster on this machine, to try things on.

mod guide;

use std::collections::HashSet;
use std::fmt::Display;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::try_join_all;
use millrace_client::NewTopic;
use millrace_node::{Addresses, ClusterFolder, FreePorts, THROWAWAY_SETTINGS};
use rustix::process::getppid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::client_args::ClientArgs;
use crate::local::{Cluster, Interrupt};
use crate::terminal;

const FIRST_CLIENT_PORT: u16 = 7400;
const FIRST_PEER_PORT: u16 = 7500;
const FIRST_HTTP_PORT: u16 = 7600;
const FIRST_KAFKA_PORT: u16 = 9092;
/// A request to bring a node back can overtake the news of its death. This is how long it waits for that news.
const DEATH_NOTICE: Duration = Duration::from_secs(3);
const PARENT_CHECK: Duration = Duration::from_millis(100);

/// Run a cluster on this machine, and keep its data between runs
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  millrace dev --dir ./millrace-data --nodes 3
  millrace dev --ephemeral --topic orders:4 --json")]
pub struct Args {
    /// The folder for the nodes' data and logs
    #[arg(long, default_value = "./millrace-data")]
    dir: PathBuf,
    /// How many nodes to run, up to 15 [default: 3, or 1 with --ephemeral]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=15))]
    nodes: Option<u16>,
    /// Add N to every port. Clients' ports count up from 7400, Kafka clients' from 9092, peers' from 7500, and consoles' from 7600
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=56_000))]
    port_offset: u16,
    /// For tests: take free ports and a temporary folder, stop when the parent process ends, and leave nothing behind
    #[arg(long, conflicts_with_all = ["dir", "port_offset"])]
    ephemeral: bool,
    /// Create this topic unless it exists; may be repeated
    #[arg(long = "topic", value_name = "NAME[:PARTITIONS]", value_parser = topic)]
    topics: Vec<(String, NewTopic)>,
}

fn topic(text: &str) -> Result<(String, NewTopic), String> {
    let (name, partitions) = match text.split_once(':') {
        None => (text, 0),
        Some((name, count)) => {
            let count = count.parse().ok().filter(|&count| count > 0);
            (
                name,
                count.ok_or("give the number of partitions after the colon, as in orders:4")?,
            )
        }
    };
    millrace_cluster::check_name(name).map_err(|error| error.message)?;
    let topic = NewTopic::new(name).partitions(partitions);
    Ok((name.into(), topic.if_not_exists(true)))
}

pub async fn run(args: Args, options: &ClientArgs) -> Result<()> {
    let mut names = HashSet::new();
    if let Some((name, _)) = args.topics.iter().find(|it| !names.insert(&it.0)) {
        bail!("--topic names {name:?} twice; give each topic once");
    }
    match args.ephemeral {
        true => run_ephemeral(&args, options).await,
        false => run_lasting(&args, options).await,
    }
}

/// Runs the nodes until interrupted, and then stops them cleanly.
async fn run_lasting(args: &Args, options: &ClientArgs) -> Result<()> {
    let mut interrupt = Interrupt::listen()?;
    let nodes = args.nodes.unwrap_or(3);
    let addresses = (0..nodes)
        .map(|index| {
            Ok(Addresses {
                client: unused(FIRST_CLIENT_PORT + args.port_offset + index)?,
                peer: unused(FIRST_PEER_PORT + args.port_offset + index)?,
                http: unused(FIRST_HTTP_PORT + args.port_offset + index)?,
                kafka: unused(FIRST_KAFKA_PORT + args.port_offset + index)?,
            })
        })
        .collect::<Result<Vec<_>>>()?;
    let dir = std::path::absolute(&args.dir).context("--dir is not a usable path")?;
    let _lock = ClusterFolder::lock(&dir, nodes)?;

    let mut cluster = Cluster::start(&dir, &addresses, &[], options)?;
    let outcome = tokio::select! {
        outcome = supervise(&mut cluster, &dir, args) => outcome,
        () = interrupt.arrived() => {
            report("stopping the nodes; Ctrl-C again kills them");
            Ok(())
        }
    };
    tokio::select! {
        stopped = cluster.stop() => stopped?,
        () = interrupt.arrived() => {}
    }
    cluster.kill().await?;
    outcome
}

/// Runs the nodes until interrupted or orphaned, and then kills them and removes their folder.
async fn run_ephemeral(args: &Args, options: &ClientArgs) -> Result<()> {
    let orphaned = orphaned();
    let mut interrupt = Interrupt::listen()?;
    let nodes = args.nodes.unwrap_or(1);
    let mut ports = FreePorts::default();
    let addresses = ports.reserve(nodes.into());
    let addresses = addresses.context("cannot find a free port on 127.0.0.1")?;
    let dir = ClusterFolder::temporary()?;
    let _lock = ClusterFolder::lock(dir.path(), nodes)?;

    let mut cluster = Cluster::start(dir.path(), &addresses, &THROWAWAY_SETTINGS, options)?;
    let outcome = tokio::select! {
        outcome = supervise(&mut cluster, dir.path(), args) => outcome,
        () = interrupt.arrived() => Ok(()),
        () = orphaned => Ok(()),
    };
    cluster.kill().await?;
    dir.close().context("cannot remove the temporary folder")?;
    outcome
}

/// Resolves once the process that is the parent at the time of this call has ended.
///
/// The kernel's parent-death signal will not do. It comes when the parent's thread ends, and test runners have many.
fn orphaned() -> impl Future<Output = ()> {
    let parent = getppid();
    async move {
        while getppid() == parent {
            sleep(PARENT_CHECK).await;
        }
    }
}

/// Reports each node's death, and brings nodes back on request. They are then children like the first.
async fn supervise(cluster: &mut Cluster, dir: &Path, args: &Args) -> Result<()> {
    let mut revive = signal(SignalKind::user_defined1())?;
    cluster.until_healthy().await?;
    let admin = cluster.admin().client()?.admin();
    try_join_all(
        args.topics
            .iter()
            .map(|it| admin.create_topic(it.1.clone())),
    )
    .await?;
    let printed = match cluster.admin().json {
        true => terminal::print(guide::json(cluster)),
        false => terminal::print(guide::guide(cluster, dir, args.ephemeral)?),
    };
    // A lasting cluster is worth running even if nothing reads this any more. Nobody could find an ephemeral one.
    if args.ephemeral {
        printed?;
    }
    loop {
        tokio::select! {
            obituary = cluster.next_death() => {
                report(format_args!("{}\nbring it back with: {}", obituary?, guide::revive_command()));
            }
            _ = revive.recv() => bring_back(cluster).await?,
        }
    }
}

async fn bring_back(cluster: &mut Cluster) -> Result<()> {
    if cluster.nodes().iter().all(|node| node.pid().is_some()) {
        match timeout(DEATH_NOTICE, cluster.next_death()).await {
            Ok(obituary) => report(obituary?),
            Err(_) => report("every node is running, so there is none to bring back"),
        }
    }
    for (id, started) in cluster.start_stopped() {
        match started {
            Ok(pid) => report(format_args!(
                "node {id} is starting again; kill it with: kill -9 {pid}"
            )),
            Err(error) => report(format_args!("{error:#}")),
        }
    }
    Ok(())
}

/// A terminal that has hung up, or a pipe that a test has closed, is no reason to stop.
fn report(news: impl Display) {
    _ = writeln!(std::io::stderr(), "{news}");
}

/// Tries the port before any node is started, so that a clash leaves nothing half made.
fn unused(port: u16) -> Result<SocketAddr> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    TcpListener::bind(address).map_err(|cause| {
        anyhow!(
            "cannot listen on {address}: {cause}; stop what is using it (another `millrace dev`?), or move every port with --port-offset"
        )
    })?;
    Ok(address)
}
