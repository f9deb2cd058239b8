//! Up to three `millrace serve` processes with default settings, seen from outside.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use millrace_client::{Client, Tls};
use millrace_testkit::{Child, Launcher, Listener, Process, Surroundings};
use rustix::process::Signal;

use super::{MILLRACE, until};

/// The nodes' ids.
pub const NODES: [u32; 3] = [1, 2, 3];

const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const PASSWORD: &str = "only-for-this-run";
/// The settings of a locked cluster, with their files. Its nodes share a host, and so a certificate.
const LOCKS: [(&str, &str); 4] = [
    ("MILLRACE_TLS_CERT_FILE", "node-1.pem"),
    ("MILLRACE_TLS_KEY_FILE", "node-1-key.pem"),
    ("MILLRACE_TLS_CA_FILE", "ca.pem"),
    ("MILLRACE_AUTH_ADMIN_PASSWORD_FILE", "password"),
];

/// A throwaway cluster, whose nodes log to standard error. Dropping it kills them and removes their data.
pub struct Cluster {
    /// Has a process for a node only while that node is meant to be running.
    launcher: Launcher,
    /// What clients trust, if the cluster is locked.
    tls: Option<Tls>,
}

impl Cluster {
    /// Starts three nodes on free ports, with their data under `parent`, and waits until they are healthy.
    pub async fn start(parent: &Path) -> Result<Self> {
        Self::of(parent, NODES.len() as u32).await
    }

    /// Like [`start`](Self::start), with only the first `size` nodes.
    pub async fn of(parent: &Path, size: u32) -> Result<Self> {
        Self::launch(parent, size, false).await
    }

    /// Like [`start`](Self::start), with TLS on every listener and a login.
    pub async fn locked(parent: &Path) -> Result<Self> {
        Self::launch(parent, NODES.len() as u32, true).await
    }

    async fn launch(parent: &Path, size: u32, is_locked: bool) -> Result<Self> {
        let folder = tempfile::tempdir_in(parent)?;
        let tls = is_locked.then(|| write_credentials(folder.path()));
        let tls = tls.transpose()?;
        let mut launcher = Launcher::new(MILLRACE, size, folder, Surroundings::Inherited).await;
        launcher.set(&["log.level=warn"]);
        let mut cluster = Self { launcher, tls };
        cluster.launcher.ids().for_each(|id| cluster.start_node(id));
        cluster.until_healthy().await?;
        Ok(cluster)
    }

    /// Starts a node, on the data that it has.
    pub fn start_node(&mut self, id: u32) {
        // The launcher would give a lone node no `--peers`.
        let peers = self.launcher.peers(self.launcher.ids());
        let mut serve = self.launcher.serve(id, &[("--peers", &peers)]);
        if self.tls.is_some() {
            for (variable, file) in LOCKS {
                serve = serve.env(variable, self.launcher.folder().join(file));
            }
        }
        self.launcher.launch_as(id, serve);
    }

    /// Kills a node with SIGKILL, and waits until it is gone.
    pub fn kill(&mut self, id: u32) {
        self.launcher.discard(id);
    }

    /// Kills a node, and starts it again with an empty folder.
    pub fn wipe(&mut self, id: u32) -> Result<()> {
        self.kill(id);
        fs::remove_dir_all(self.launcher.data_dir(id))?;
        self.start_node(id);
        Ok(())
    }

    /// Stops a node with SIGTERM, and waits until it has exited 0.
    pub async fn stop(&mut self, id: u32) -> Result<()> {
        let node = self.launcher.node(id);
        ensure!(
            node.signal_if_running(Signal::TERM),
            "node {id} is not running"
        );
        until(async || {
            Ok(node
                .is_running()
                .then(|| format!("node {id} is still running")))
        })
        .await?;
        ensure!(
            node.status().is_some_and(|status| status.success()),
            "node {id} did not stop cleanly; see its log above"
        );
        self.launcher.discard(id);
        Ok(())
    }

    /// Where a node takes gRPC clients.
    pub fn address(&self, id: u32) -> String {
        self.launcher.address(id)
    }

    /// Where a node takes Kafka clients.
    pub fn kafka_address(&self, id: u32) -> String {
        self.launcher.ports.address(id, Listener::Kafka).to_string()
    }

    /// A client command of `millrace`, aimed at this cluster.
    pub fn command(&self) -> Command {
        let mut command = Command::new(MILLRACE);
        command.env("MILLRACE_SERVERS", self.launcher.servers());
        if let Some((ca, password)) = self.lock() {
            command.envs([("MILLRACE_USER", "admin"), ("MILLRACE_PASSWORD", password)]);
            command.env("MILLRACE_TLS_CA", ca);
        }
        command
    }

    /// A `curl` that gets a path from a node.
    pub fn curl(&self, id: u32, path: &str) -> Command {
        let address = self.launcher.ports.address(id, Listener::Http);
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*"]);
        match self.lock() {
            Some((ca, password)) => {
                curl.args(["--user", &format!("admin:{password}"), "--cacert"]);
                curl.arg(ca).arg(format!("https://{address}{path}"))
            }
            None => curl.arg(format!("http://{address}{path}")),
        };
        curl
    }

    /// The CA's file and the password of `admin`, if the cluster is locked.
    pub fn lock(&self) -> Option<(PathBuf, &'static str)> {
        let ca = self.launcher.folder().join("ca.pem");
        self.tls.as_ref().and(Some((ca, PASSWORD)))
    }

    /// A new client, which knows every node.
    pub fn client(&self) -> Client {
        self.client_of(self.launcher.ids())
    }

    fn client_of(&self, nodes: impl IntoIterator<Item = u32>) -> Client {
        let client = Client::new(nodes.into_iter().map(|id| self.address(id)));
        match self.tls.clone() {
            Some(tls) => client.with_tls(tls).with_login("admin", PASSWORD),
            None => client,
        }
    }

    /// Waits until each running node in turn says that all are up and in sync. It fails if one of them ends.
    pub async fn until_healthy(&mut self) -> Result<()> {
        let mut running = Vec::from_iter(self.launcher.ids());
        running.retain(|&id| self.launcher.latest(id).is_some());
        for &id in &running {
            let client = self.client_of([id]).with_timeout(STATUS_TIMEOUT);
            until(async || {
                for &id in &running {
                    if let Some(status) = self.launcher.node(id).status() {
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

    /// A metric without labels, added up over the nodes.
    pub fn total(&self, metric: &str) -> Result<f64> {
        let mut total = 0.0;
        for id in self.launcher.ids() {
            let page = String::from_utf8(self.curl(id, "/metrics").output()?.stdout)?;
            let value = page
                .lines()
                .find_map(|line| line.strip_prefix(metric)?.strip_prefix(' '));
            total += value
                .with_context(|| format!("node {id} has no {metric}"))?
                .parse::<f64>()?;
        }
        Ok(total)
    }

    /// A running node's process.
    pub fn node(&self, id: u32) -> Result<&Child> {
        self.launcher
            .latest(id)
            .map(Process::child)
            .with_context(|| format!("node {id} is not running"))
    }

    /// The size of the files in a node's folder.
    pub fn stored(&self, id: u32) -> ByteSize {
        ByteSize(size_of_tree(&self.launcher.data_dir(id)))
    }
}

/// Writes the files that [`LOCKS`] names.
fn write_credentials(folder: &Path) -> Result<Tls> {
    fs::write(folder.join("password"), PASSWORD)?;
    let made = Command::new(MILLRACE)
        .args(["tls", "create", "1=localhost", "--dir"])
        .arg(folder)
        .output()?;
    ensure!(
        made.status.success(),
        "{}",
        String::from_utf8_lossy(&made.stderr)
    );
    Ok(Tls::ca(&fs::read_to_string(folder.join("ca.pem"))?)?)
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
