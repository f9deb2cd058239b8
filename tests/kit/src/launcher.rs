//! The `millrace serve` processes of one cluster, and the things that can happen to them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::command::{Command, Surroundings};
use crate::ports::{Listener, Ports};
use crate::process::Process;

/// Starts, stops and kills nodes 1 to n. Dropping it kills them and removes their data.
pub struct Launcher {
    /// Every process that each node has had, so that a failure shows the logs from before a restart too.
    runs: BTreeMap<u32, Vec<Process>>,
    size: u32,
    settings: BTreeMap<String, String>,
    surroundings: Surroundings,
    folder: TempDir,
    /// The nodes' ports.
    pub ports: Ports,
    /// The binary of the nodes that are started from now on.
    pub program: String,
}

impl Launcher {
    /// Reserves ports for `size` nodes with default settings and their data in `folder`. No node is started yet.
    pub async fn new(
        program: &str,
        size: u32,
        folder: TempDir,
        surroundings: Surroundings,
    ) -> Self {
        Self {
            runs: BTreeMap::new(),
            size,
            settings: BTreeMap::new(),
            surroundings,
            folder,
            ports: Ports::claim().await,
            program: program.into(),
        }
    }

    /// The temporary folder that holds the nodes' data folders.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Gives these `KEY=VALUE` settings to the nodes that are started from now on.
    pub fn set(&mut self, settings: &[&str]) {
        let pairs = settings
            .iter()
            .map(|setting| setting.split_once('=').unwrap());
        self.settings
            .extend(pairs.map(|(key, value)| (key.into(), value.into())));
    }

    /// The founding nodes' ids.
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

    /// Every node's address, as `--servers` takes them.
    pub fn servers(&self) -> String {
        self.ids()
            .map(|id| self.address(id))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// A node's data folder.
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
        Command::new(&self.program, self.surroundings)
            .args(["serve", "--stop-with-stdin"])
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

    /// Starts a node, and does not wait for it.
    pub fn launch(&mut self, id: u32) {
        self.launch_as(id, self.serve(id, &[]));
    }

    /// Starts a node with this command, and does not wait for it.
    pub fn launch_as(&mut self, id: u32, command: Command) {
        self.runs.entry(id).or_default().push(command.spawn());
    }

    /// A node's latest process. The node must have been launched.
    pub fn node(&mut self, id: u32) -> &mut Process {
        let latest = self.runs.get_mut(&id).and_then(|runs| runs.last_mut());
        latest.expect("the node was launched")
    }

    /// A node's latest process, if it has one.
    pub fn latest(&self, id: u32) -> Option<&Process> {
        self.runs.get(&id)?.last()
    }

    /// Kills a node if it still runs, and forgets its processes. Its data stays.
    pub fn discard(&mut self, id: u32) {
        self.runs.remove(&id);
    }

    /// `kill -9` of a node, which must be running.
    pub fn kill(&mut self, id: u32) {
        assert!(self.node(id).is_running(), "node {id} has ended by itself");
        self.node(id).kill();
    }

    /// `kill -9` of all nodes at once, so that none sees another die.
    pub fn kill_all(&mut self) {
        self.ids().for_each(|id| self.node(id).signal(Signal::STOP));
        self.ids().for_each(|id| self.kill(id));
    }

    /// `kill -9`, and the loss of the node's disk.
    pub fn wipe(&mut self, id: u32) {
        self.kill(id);
        std::fs::remove_dir_all(self.data_dir(id)).unwrap();
    }

    /// Sends SIGTERM, and checks that the node exits 0.
    pub async fn stop(&mut self, id: u32) {
        self.node(id).signal(Signal::TERM);
        self.node(id).exits(0).await;
    }

    /// Sends SIGTERM to all nodes at once, and checks that each exits 0.
    pub async fn stop_all(&mut self) {
        self.ids().for_each(|id| self.node(id).signal(Signal::TERM));
        for id in self.ids() {
            self.node(id).exits(0).await;
        }
    }
}

impl Drop for Launcher {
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
