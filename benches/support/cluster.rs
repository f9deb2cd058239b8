//! Up to three `millrace serve` processes with default settings, seen from outside.

use std::collections::BTreeMap;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use millrace_client::Client;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{MILLRACE, until};

/// The nodes' ids.
pub const NODES: [u32; 3] = [1, 2, 3];

const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// A throwaway cluster, whose nodes log to standard error. Dropping it kills them and removes their data.
pub struct Cluster {
    running: BTreeMap<u32, Process>,
    /// For clients and for peers, by node id.
    addresses: BTreeMap<u32, (SocketAddr, SocketAddr)>,
    dir: TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if the process is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Cluster {
    /// Starts the nodes on free ports, with their data under `parent`, and waits until they are healthy.
    pub async fn start(parent: &Path) -> Result<Self> {
        Self::of(parent, &NODES).await
    }

    /// The same, with only these nodes.
    pub async fn of(parent: &Path, nodes: &[u32]) -> Result<Self> {
        let (mut addresses, mut held) = (BTreeMap::new(), Vec::new());
        for &id in nodes {
            let (client, peer) = (
                TcpListener::bind("127.0.0.1:0")?,
                TcpListener::bind("127.0.0.1:0")?,
            );
            addresses.insert(id, (client.local_addr()?, peer.local_addr()?));
            held.extend([client, peer]);
        }
        drop(held);
        let mut cluster = Self {
            running: BTreeMap::new(),
            addresses,
            dir: tempfile::tempdir_in(parent)?,
        };
        nodes.iter().try_for_each(|&id| cluster.start_node(id))?;
        cluster.until_healthy().await?;
        Ok(cluster)
    }

    /// Starts a node, on the data that it has.
    pub fn start_node(&mut self, id: u32) -> Result<()> {
        let peers = self
            .addresses
            .iter()
            .map(|(id, (_, peer))| format!("{id}={peer}"));
        let (client, peer) = self.addresses[&id];
        let child = Command::new(MILLRACE)
            .args(["serve", "--stop-with-stdin"])
            .args(["--node-id", &id.to_string()])
            .args(["--listen", &client.to_string()])
            .args(["--peer-listen", &peer.to_string()])
            .args(["--kafka-listen", "none"])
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
        self.addresses[&id].0.to_string()
    }

    /// A new client, which knows every node.
    pub fn client(&self) -> Client {
        Client::new(self.addresses.values().map(|(client, _)| client))
    }

    /// Waits until each running node in turn says that all are up and in sync. It fails if one of them ends.
    pub async fn until_healthy(&mut self) -> Result<()> {
        for id in Vec::from_iter(self.running.keys().copied()) {
            let client = Client::new([self.addresses[&id].0]).with_timeout(STATUS_TIMEOUT);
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

    /// The memory that a node has resident now.
    pub fn memory(&self, id: u32) -> Result<ByteSize> {
        self.status_size(id, "VmRSS:")
    }

    /// The most memory that a node has had resident since it was last started.
    pub fn peak_memory(&self, id: u32) -> Result<ByteSize> {
        self.status_size(id, "VmHWM:")
    }

    /// The processor time that a node has used, in all its threads and in the kernel.
    pub fn processor_time(&self, id: u32) -> Result<Duration> {
        let stat = self.read_proc(id, "stat")?;
        let (_, after_name) = stat
            .rsplit_once(')')
            .context("/proc/PID/stat has no program name")?;
        // utime and stime, which Linux gives in hundredths of a second.
        let ticks = after_name
            .split_whitespace()
            .skip(11)
            .take(2)
            .map(str::parse::<u64>);
        Ok(Duration::from_millis(10 * ticks.sum::<Result<u64, _>>()?))
    }

    /// How much a node has sent to the disk since it was last started.
    pub fn disk_writes(&self, id: u32) -> Result<ByteSize> {
        let counts = self.read_proc(id, "io")?;
        let count = counts
            .lines()
            .find_map(|line| line.strip_prefix("write_bytes:"));
        Ok(ByteSize(
            count
                .context("/proc/PID/io has no write_bytes")?
                .trim()
                .parse()?,
        ))
    }

    /// The size of the files in a node's folder.
    pub fn stored(&self, id: u32) -> ByteSize {
        ByteSize(size_of_tree(&self.dir.path().join(id.to_string())))
    }

    fn status_size(&self, id: u32, field: &str) -> Result<ByteSize> {
        let status = self.read_proc(id, "status")?;
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        let value =
            value.with_context(|| format!("node {id} has no {field} line; it may have stopped"))?;
        Ok(ByteSize::kib(value.trim().parse()?))
    }

    fn read_proc(&self, id: u32, name: &str) -> Result<String> {
        let Process(child) = self
            .running
            .get(&id)
            .with_context(|| format!("node {id} is not running"))?;
        let path = format!("/proc/{}/{name}", child.id());
        fs::read_to_string(&path)
            .with_context(|| format!("cannot read {path}; this benchmark needs Linux"))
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
