//! A cluster of `millrace serve` child processes on this machine, for `dev` and `bench --local`.

mod interrupt;
mod node;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::{select_all, try_join_all};
use millrace_node::Addresses;
use millrace_pacing::Backoff;
use tokio::net::TcpStream;
use tokio::time::Instant;

pub use self::interrupt::Interrupt;
pub use self::node::Node;
use crate::client_args::ClientArgs;
use crate::serve;

const START_TIMEOUT: Duration = Duration::from_secs(120);
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const STATUS_RETRY: Backoff = Backoff::millis(2, 10);

/// The nodes, with ids from 1. Dropping it kills them.
pub struct Cluster {
    program: PathBuf,
    dir: PathBuf,
    nodes: Vec<Node>,
    admin: ClientArgs,
}

impl Cluster {
    /// Starts a node for each of `addresses`, with its folder and its log in `dir`.
    pub fn start(
        dir: &Path,
        addresses: &[Addresses],
        settings: &[(&'static str, &str)],
        options: &ClientArgs,
    ) -> Result<Self> {
        let servers = addresses.iter().map(|at| at.client.to_string());
        let admin = serve::inherited_admin(options.at(servers.collect()))?;
        let program = std::env::current_exe().context("cannot find the millrace program")?;
        let mut nodes = Vec::new();
        for ((id, &addresses), mut own) in (1..).zip(addresses).zip(Addresses::settings(addresses))
        {
            own.extend(settings.iter().map(|&(name, text)| (name, text.into())));
            let mut node = Node::new(id, addresses, own, dir)?;
            node.start(&program)?;
            nodes.push(node);
        }
        Ok(Self {
            program,
            dir: dir.into(),
            nodes,
            admin,
        })
    }

    /// The path of the running `millrace`.
    pub fn program(&self) -> &Path {
        &self.program
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Options that reach every node, with whatever TLS and login the nodes take from this process's variables.
    pub fn admin(&self) -> &ClientArgs {
        &self.admin
    }

    /// Waits until every node says that the cluster is healthy, and fails at once if a node stops.
    pub async fn until_healthy(&mut self) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        let options = self.admin.clone();
        let dir = self.dir.clone();
        let healthy = options.servers.iter().map(async |server| {
            let client = options.at(vec![server.clone()]).client()?;
            let admin = client.with_timeout(STATUS_TIMEOUT).admin();
            let mut backoff = STATUS_RETRY;
            // A client that found the port closed would wait for longer.
            while TcpStream::connect(server).await.is_err() && Instant::now() < deadline {
                backoff.wait().await;
            }
            loop {
                let problem = match admin.cluster_status().await {
                    Ok(status) if status.healthy => return Ok(()),
                    Ok(status) => status.problems.join("; "),
                    Err(error) => error.to_string(),
                };
                if Instant::now() > deadline {
                    let dir = dir.display();
                    bail!("the cluster is not healthy after {START_TIMEOUT:?}: {problem}; the nodes' logs are in {dir}");
                }
                backoff.wait().await;
            }
        });
        tokio::select! {
            healthy = try_join_all(healthy) => healthy.map(drop),
            obituary = self.next_death() => bail!("the cluster did not start: {}", obituary?),
        }
    }

    /// Waits for a running node to end, and says how it did. It is safe to cancel.
    pub async fn next_death(&mut self) -> Result<String> {
        let exits = self.nodes.iter_mut().map(|node| Box::pin(node.exited()));
        let (status, index, _) = select_all(exits).await;
        Ok(self.nodes[index].obituary(status?))
    }

    /// Starts each node that is known to have ended, and returns its id with that of its new process.
    pub fn start_stopped(&mut self) -> Vec<(u32, Result<u32>)> {
        let stopped = self.nodes.iter_mut().filter(|node| node.pid().is_none());
        stopped
            .map(|node| (node.id, node.start(&self.program)))
            .collect()
    }

    /// Stops every node cleanly, and waits until they are gone.
    pub async fn stop(&mut self) -> Result<()> {
        try_join_all(self.nodes.iter_mut().map(Node::stop))
            .await
            .map(drop)
    }

    /// Kills every node, and waits until they are gone.
    pub async fn kill(&mut self) -> Result<()> {
        try_join_all(self.nodes.iter_mut().map(Node::kill))
            .await
            .map(drop)
    }
}
