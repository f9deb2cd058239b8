//! A cluster of real `millrace serve` processes, and the things that can happen to them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use millrace_client::Client;
use millrace_proto::v1::GetStatusResponse;
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Api, Command, DEADLINE, Listener, Ports, Process, millrace, program};

/// Nodes 1 to n. Dropping it kills them and removes their data.
pub struct Cluster {
    /// Every process that each node has had, so that a failure shows the logs from before a restart too.
    runs: BTreeMap<u32, Vec<Process>>,
    size: u32,
    settings: BTreeMap<String, String>,
    folder: TempDir,
    pub ports: Ports,
    /// Another binary for the nodes that are started from now on.
    pub program: Option<String>,
}

impl Cluster {
    /// A healthy cluster.
    pub async fn start(size: u32) -> Self {
        Self::start_with(size, &[]).await
    }

    /// A healthy cluster whose nodes have these `KEY=VALUE` settings.
    pub async fn start_with(size: u32, settings: &[&str]) -> Self {
        let mut cluster = Self::unstarted(size).await;
        cluster.set(settings);
        cluster.launch_all().await;
        cluster
    }

    /// Ports and folders for a cluster, and no process yet.
    pub async fn unstarted(size: u32) -> Self {
        let mut cluster = Self {
            runs: BTreeMap::new(),
            size,
            settings: BTreeMap::new(),
            folder: TempDir::new().unwrap(),
            ports: Ports::claim().await,
            program: None,
        };
        // Small files, so that tests cross from one to the next, and leaders that move only when a test has them move.
        cluster.set(&[
            "journal.file.bytes=1MiB",
            "disk.reserve.bytes=8MiB",
            "leader.return.ms=1h",
        ]);
        cluster
    }

    /// Gives these `KEY=VALUE` settings to the nodes that are started from now on.
    pub fn set(&mut self, settings: &[&str]) {
        let pairs = settings
            .iter()
            .map(|setting| setting.split_once('=').unwrap());
        self.settings
            .extend(pairs.map(|(key, value)| (key.into(), value.into())));
    }

    pub fn ids(&self) -> RangeInclusive<u32> {
        1..=self.size
    }

    /// The two other nodes of three.
    pub fn others(&self, id: u32) -> [u32; 2] {
        let others: Vec<_> = self.ids().filter(|&other| other != id).collect();
        others.try_into().expect("the cluster has three nodes")
    }

    /// A node's address for gRPC clients.
    pub fn address(&self, id: u32) -> String {
        self.ports.address(id, Listener::Grpc).to_string()
    }

    pub fn data_dir(&self, id: u32) -> PathBuf {
        self.folder.path().join(format!("node-{id}"))
    }

    /// A `--peers` line that lists these nodes.
    pub fn peers(&self, ids: impl IntoIterator<Item = u32>) -> String {
        let entry = |id| format!("{id}={}", self.ports.address(id, Listener::Peer));
        ids.into_iter().map(entry).collect::<Vec<_>>().join(",")
    }

    /// The command that runs a node, with some flags replaced or added.
    pub fn serve(&self, id: u32, changes: &[(&str, &str)]) -> Command {
        let mut flags = BTreeMap::from(
            Listener::FLAGS
                .map(|(flag, listener)| (flag, self.ports.address(id, listener).to_string())),
        );
        flags.insert("--node-id", id.to_string());
        flags.insert("--data-dir", self.data_dir(id).display().to_string());
        if self.size > 1 && !changes.iter().any(|(flag, _)| *flag == "--join") {
            flags.insert("--peers", self.peers(self.ids()));
        }
        flags.extend(changes.iter().map(|&(flag, value)| (flag, value.into())));
        let line = "serve --stop-with-stdin";
        let serve = self
            .program
            .as_ref()
            .map_or_else(|| millrace(line), |path| program(path, line));
        serve
            .args(flags.iter().flat_map(|(&flag, value)| [flag, value]))
            .args(
                self.settings
                    .iter()
                    .map(|(key, value)| format!("--set={key}={value}")),
            )
    }

    /// The command that adds a node to the cluster, through node `via`.
    pub fn joining(&self, id: u32, via: u32) -> Command {
        self.serve(
            id,
            &[(
                "--join",
                &self.ports.address(via, Listener::Peer).to_string(),
            )],
        )
    }

    /// Adds a node through node 1, or starts it again, and does not wait for it.
    pub fn join(&mut self, id: u32) {
        self.launch_as(id, self.joining(id, 1));
    }

    /// Waits until each of these nodes says that they are the whole cluster, and that it is healthy.
    pub async fn healthy_as(&self, ids: &[u32]) {
        for &id in ids {
            let is_so = |status: &GetStatusResponse| {
                status.healthy && status.nodes.iter().map(|it| &it.id).eq(ids)
            };
            self.api(id)
                .status_when("the cluster is healthy", is_so)
                .await;
        }
    }

    /// `kill -9`, and the loss of the node's disk.
    pub fn wipe(&mut self, id: u32) {
        self.kill(id);
        std::fs::remove_dir_all(self.data_dir(id)).unwrap();
    }

    /// Starts a node, and does not wait for it.
    pub fn launch(&mut self, id: u32) {
        self.launch_as(id, self.serve(id, &[]));
    }

    pub fn launch_as(&mut self, id: u32, command: Command) {
        self.runs.entry(id).or_default().push(command.spawn());
    }

    /// Starts a node, and waits until the cluster is healthy.
    pub async fn bring_back(&mut self, id: u32) {
        self.launch(id);
        self.healthy().await;
    }

    /// Starts every node, and waits until the cluster is healthy.
    pub async fn launch_all(&mut self) {
        self.ids().for_each(|id| self.launch(id));
        self.healthy().await;
    }

    /// Waits until every node says that the cluster is healthy.
    pub async fn healthy(&self) {
        self.healthy_as(&Vec::from_iter(self.ids())).await;
    }

    /// A node's latest process.
    pub fn node(&mut self, id: u32) -> &mut Process {
        let latest = self.runs.get_mut(&id).and_then(|runs| runs.last_mut());
        latest.expect("the node was launched")
    }

    /// `kill -9`.
    pub fn kill(&mut self, id: u32) {
        assert!(self.node(id).is_running(), "node {id} has ended by itself");
        self.node(id).kill();
    }

    /// `kill -9` of all nodes at once, so that none sees another die.
    pub fn kill_all(&mut self) {
        self.ids().for_each(|id| self.node(id).signal(Signal::STOP));
        self.ids().for_each(|id| self.kill(id));
    }

    /// Sends SIGTERM, and checks that the node exits 0.
    pub async fn stop(&mut self, id: u32) {
        self.node(id).signal(Signal::TERM);
        self.node(id).exits(0).await;
    }

    pub async fn stop_all(&mut self) {
        self.ids().for_each(|id| self.node(id).signal(Signal::TERM));
        for id in self.ids() {
            self.node(id).exits(0).await;
        }
    }

    /// A thin client that talks to one node only.
    pub fn api(&self, id: u32) -> Api {
        Api::new(&self.address(id))
    }

    /// The Rust client, which retries for as long as a test may wait.
    pub fn client(&self) -> Client {
        Client::new(self.ids().map(|id| self.address(id))).with_timeout(DEADLINE)
    }

    /// Every node's address, as `--servers` takes them.
    pub fn servers(&self) -> String {
        self.ids()
            .map(|id| self.address(id))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// A client command of `millrace`, aimed at this cluster.
    pub fn cli(&self, line: &str) -> Command {
        millrace(line).env("MILLRACE_SERVERS", self.servers())
    }

    /// What such a command prints. It must succeed.
    pub async fn printed(&self, line: &str) -> String {
        self.cli(line).succeeds().await.text().into()
    }
}

impl Drop for Cluster {
    /// A task can panic and leave its node running, and that fails whichever test it happens in.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            for (id, runs) in &self.runs {
                let panicked = runs
                    .iter()
                    .any(|run| run.output().stderr.contains("panicked at"));
                assert!(!panicked, "node {id} panicked");
            }
        }
    }
}
