//! A cluster with the tests' settings, and the clients that talk to it.

use std::ops::{Deref, DerefMut};

use millrace_client::Client;
use millrace_proto::v1::GetStatusResponse;
use millrace_testkit::{Command, DEADLINE, Launcher, Surroundings};
use tempfile::TempDir;

use super::{Api, millrace, tested_binary};

/// Nodes 1 to n. The methods that start, stop and kill them are [`Launcher`]'s.
pub struct Cluster(Launcher);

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
        let folder = TempDir::new().unwrap();
        let mut launcher =
            Launcher::new(&tested_binary(), size, folder, Surroundings::Isolated).await;
        // Small files, so that tests cross from one to the next, and leaders that move only when a test has them move.
        launcher.set(&[
            "journal.file.bytes=1MiB",
            "disk.reserve.bytes=8MiB",
            "leader.return.ms=1h",
        ]);
        Self(launcher)
    }

    /// [`Launcher::launch_as`]. Through `DerefMut`, the argument could not be made from the same cluster.
    pub fn launch_as(&mut self, id: u32, command: Command) {
        self.0.launch_as(id, command);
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

    /// A thin client that talks to one node only.
    pub fn api(&self, id: u32) -> Api {
        Api::new(&self.address(id))
    }

    /// The Rust client, which retries for as long as a test may wait.
    pub fn client(&self) -> Client {
        Client::new(self.ids().map(|id| self.address(id))).with_timeout(DEADLINE)
    }

    /// A client command of `millrace`, aimed at this cluster.
    pub fn cli(&self, line: &str) -> Command {
        millrace(line).env("MILLRACE_SERVERS", self.servers())
    }

    /// What such a command prints. It must succeed.
    pub async fn printed(&self, line: &str) -> String {
        self.cli(line).succeeds().await.text().into()
    }

    /// Runs `cluster recover` at a node, once that node sees just the `down` nodes down.
    pub async fn recover(&self, at: u32, down: &[u32]) {
        let api = self.api(at);
        api.status_when("the nodes are seen to be down", |status| {
            let nodes = status.nodes.iter();
            !status.id.is_empty() && nodes.filter(|it| !it.up).map(|it| &it.id).eq(down)
        })
        .await;
        let command = millrace("cluster recover --yes").env("MILLRACE_SERVERS", self.address(at));
        command.succeeds().await;
    }
}

impl Deref for Cluster {
    type Target = Launcher;

    fn deref(&self) -> &Launcher {
        &self.0
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Launcher {
        &mut self.0
    }
}
