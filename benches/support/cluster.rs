//! Up to three `millrace serve` processes with default settings, seen from outside.

use std::collections::BTreeMap;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use millrace_client::{Client, Tls};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{MILLRACE, Process, until};

/// The nodes' ids.
pub const NODES: [u32; 3] = [1, 2, 3];

const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const PASSWORD: &str = "only for this run";
/// The settings of a locked cluster, with their files. Its nodes share a host, and so a certificate.
const LOCKS: [(&str, &str); 4] = [
    ("MILLRACE_TLS_CERT_FILE", "node-1.pem"),
    ("MILLRACE_TLS_KEY_FILE", "node-1-key.pem"),
    ("MILLRACE_TLS_CA_FILE", "ca.pem"),
    ("MILLRACE_AUTH_ADMIN_PASSWORD_FILE", "password"),
];

/// A throwaway cluster, whose nodes log to standard error. Dropping it kills them and removes their data.
pub struct Cluster {
    running: BTreeMap<u32, Process>,
    /// For gRPC clients, for peers, for Kafka clients and for HTTP, by node id.
    addresses: BTreeMap<u32, [SocketAddr; 4]>,
    is_locked: bool,
    dir: TempDir,
}

/// Some loopback addresses for each node, on which nothing listens.
pub fn free_addresses<const N: usize>(nodes: &[u32]) -> Result<BTreeMap<u32, [SocketAddr; N]>> {
    let held = (0..N * nodes.len()).map(|_| TcpListener::bind("127.0.0.1:0"));
    let held = held.collect::<Result<Vec<_>, _>>()?;
    let addresses = held
        .iter()
        .map(TcpListener::local_addr)
        .collect::<Result<Vec<_>, _>>()?;
    Ok(nodes
        .iter()
        .copied()
        .zip(addresses.as_chunks().0.iter().copied())
        .collect())
}

impl Cluster {
    /// Starts the nodes on free ports, with their data under `parent`, and waits until they are healthy.
    pub async fn start(parent: &Path) -> Result<Self> {
        Self::of(parent, &NODES).await
    }

    /// The same, with only these nodes.
    pub async fn of(parent: &Path, nodes: &[u32]) -> Result<Self> {
        Self::launch(parent, nodes, false).await
    }

    /// The same as [`start`](Self::start), with TLS on every listener and a login.
    pub async fn locked(parent: &Path) -> Result<Self> {
        Self::launch(parent, &NODES, true).await
    }

    async fn launch(parent: &Path, nodes: &[u32], is_locked: bool) -> Result<Self> {
        let mut cluster = Self {
            is_locked,
            running: BTreeMap::new(),
            addresses: free_addresses(nodes)?,
            dir: tempfile::tempdir_in(parent)?,
        };
        if is_locked {
            fs::write(cluster.dir.path().join("password"), PASSWORD)?;
            let made = Command::new(MILLRACE)
                .args(["tls", "create", "1=localhost", "--dir"])
                .arg(cluster.dir.path())
                .output()?;
            ensure!(
                made.status.success(),
                "{}",
                String::from_utf8_lossy(&made.stderr)
            );
        }
        nodes.iter().try_for_each(|&id| cluster.start_node(id))?;
        cluster.until_healthy().await?;
        Ok(cluster)
    }

    /// Starts a node, on the data that it has.
    pub fn start_node(&mut self, id: u32) -> Result<()> {
        let peers = self
            .addresses
            .iter()
            .map(|(id, [_, peer, ..])| format!("{id}={peer}"));
        let [client, peer, kafka, http] = self.addresses[&id];
        let files = LOCKS.iter().filter(|_| self.is_locked);
        let child = Command::new(MILLRACE)
            .envs(files.map(|(variable, file)| (variable, self.dir.path().join(file))))
            .args(["serve", "--stop-with-stdin", "--set", "log.level=warn"])
            .args(["--node-id", &id.to_string()])
            .args(["--listen", &client.to_string()])
            .args(["--peer-listen", &peer.to_string()])
            .args(["--kafka-listen", &kafka.to_string()])
            .args(["--http-listen", &http.to_string()])
            .args(["--peers", &peers.collect::<Vec<_>>().join(",")])
            .arg("--data-dir")
            .arg(self.dir.path().join(id.to_string()))
            .stdin(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start node {id}"))?;
        self.running.insert(id, Process(child));
        Ok(())
    }

    /// Kills a node with SIGKILL, and waits until it is gone.
    pub fn kill(&mut self, id: u32) {
        self.running.remove(&id);
    }

    /// Stops a node with SIGTERM, and waits until it has exited 0.
    pub async fn stop(&mut self, id: u32) -> Result<()> {
        let Process(child) = &mut self
            .running
            .remove(&id)
            .with_context(|| format!("node {id} is not running"))?;
        kill_process(Pid::from_child(child), Signal::TERM)?;
        until(async || {
            Ok(child
                .try_wait()?
                .is_none()
                .then(|| format!("node {id} is still running")))
        })
        .await?;
        ensure!(
            child.wait()?.success(),
            "node {id} did not stop cleanly; see its log above"
        );
        Ok(())
    }

    /// Where a node takes clients.
    pub fn address(&self, id: u32) -> String {
        self.addresses[&id][0].to_string()
    }

    /// Where it takes Kafka's.
    pub fn kafka_address(&self, id: u32) -> String {
        self.addresses[&id][2].to_string()
    }

    /// A client command of `millrace`, aimed at this cluster.
    pub fn command(&self) -> Command {
        let mut command = Command::new(MILLRACE);
        command.env(
            "MILLRACE_SERVERS",
            Vec::from_iter(self.addresses.keys().map(|&id| self.address(id))).join(","),
        );
        if self.is_locked {
            command.envs([("MILLRACE_USER", "admin"), ("MILLRACE_PASSWORD", PASSWORD)]);
            command.env("MILLRACE_TLS_CA", self.dir.path().join("ca.pem"));
        }
        command
    }

    /// A new client of a cluster that is not locked, which knows every node.
    pub fn client(&self) -> Client {
        Client::new(self.addresses.values().map(|[client, ..]| client))
    }

    /// Waits until each running node in turn says that all are up and in sync. It fails if one of them ends.
    pub async fn until_healthy(&mut self) -> Result<()> {
        for id in Vec::from_iter(self.running.keys().copied()) {
            let mut client = Client::new([self.address(id)]).with_timeout(STATUS_TIMEOUT);
            if self.is_locked {
                let ca = fs::read_to_string(self.dir.path().join("ca.pem"))?;
                client = client.with_tls(Tls::ca(&ca)?).with_login("admin", PASSWORD);
            }
            until(async || {
                for (id, Process(child)) in &mut self.running {
                    if let Some(status) = child.try_wait()? {
                        bail!("node {id} has stopped ({status}); see its log above");
                    }
                }
                Ok(match client.admin().cluster_status().await {
                    Ok(status) => (!status.healthy).then(|| status.problems.join("; ")),
                    Err(error) => Some(error.to_string()),
                })
            })
            .await?;
        }
        Ok(())
    }

    /// A running node's process.
    pub fn node(&self, id: u32) -> Result<&Process> {
        self.running
            .get(&id)
            .with_context(|| format!("node {id} is not running"))
    }

    /// The size of the files in a node's folder.
    pub fn stored(&self, id: u32) -> ByteSize {
        ByteSize(size_of_tree(&self.dir.path().join(id.to_string())))
    }
}

/// A file that the node removes meanwhile counts for nothing.
fn size_of_tree(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flatten()
            .map(|entry| size_of_tree(&entry.path()))
            .sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
