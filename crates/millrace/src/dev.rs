//! `millrace dev`: a cluster on this machine, to try things on.

mod folder;
mod guide;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;

use crate::client_args::ClientArgs;
use crate::local::{Addresses, Cluster, Interrupt};
use crate::terminal;

const FIRST_CLIENT_PORT: u16 = 7400;
const FIRST_PEER_PORT: u16 = 7500;
const FIRST_HTTP_PORT: u16 = 7600;
const FIRST_KAFKA_PORT: u16 = 9092;
/// A request to bring a node back can overtake the news of its death. This is how long it waits for that news.
const DEATH_NOTICE: Duration = Duration::from_secs(3);

/// Run a cluster on this machine, and keep its data between runs
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  millrace dev --dir ./millrace-data --nodes 3")]
pub struct Args {
    /// The folder for the nodes' data and logs
    #[arg(long, default_value = "./millrace-data")]
    dir: PathBuf,
    /// How many nodes to run, up to 15
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=15))]
    nodes: u16,
    /// Add N to every port. Clients' ports count up from 7400, Kafka clients' from 9092, peers' from 7500, and consoles' from 7600
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=56_000))]
    port_offset: u16,
}

/// Runs the nodes until interrupted.
pub async fn run(args: Args, options: &ClientArgs) -> Result<()> {
    let mut interrupt = Interrupt::listen()?;
    let revive = signal(SignalKind::user_defined1())?;
    let addresses = (0..args.nodes)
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
    let _lock = folder::lock(&dir, args.nodes)?;

    let mut cluster = Cluster::start(&dir, &addresses, options)?;
    let outcome = tokio::select! {
        outcome = supervise(&mut cluster, &dir, revive) => outcome,
        () = interrupt.arrived() => {
            // After a hangup there is no terminal to write to.
            let _ = writeln!(std::io::stderr(), "stopping the nodes; Ctrl-C again kills them");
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

/// Reports each node's death, and brings nodes back on request. They are then children like the first.
async fn supervise(cluster: &mut Cluster, dir: &Path, mut revive: Signal) -> Result<()> {
    cluster.until_healthy().await?;
    // The cluster is worth running even if nothing reads this any more.
    let _ = terminal::print(guide::guide(cluster, dir)?);
    loop {
        tokio::select! {
            obituary = cluster.next_death() => {
                eprintln!("{}\nbring it back with: {}", obituary?, guide::revive_command());
            }
            _ = revive.recv() => bring_back(cluster).await?,
        }
    }
}

async fn bring_back(cluster: &mut Cluster) -> Result<()> {
    if cluster.nodes().iter().all(|node| node.pid().is_some()) {
        match timeout(DEATH_NOTICE, cluster.next_death()).await {
            Ok(obituary) => eprintln!("{}", obituary?),
            Err(_) => eprintln!("every node is running, so there is none to bring back"),
        }
    }
    for (id, started) in cluster.start_stopped() {
        match started {
            Ok(pid) => eprintln!("node {id} is starting again; kill it with: kill -9 {pid}"),
            Err(error) => eprintln!("{error:#}"),
        }
    }
    Ok(())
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
