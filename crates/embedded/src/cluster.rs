//! The running nodes, their folder and their ports.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::{join_all, select_all, try_join_all};
use millrace_client::{Client, Tls};
use millrace_node::{Addresses, AdminLogin, ClusterFolder, FreePorts, THROWAWAY_SETTINGS};
use millrace_security::{Secret, read_text};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::node::{Node, Settings};
use crate::{Builder, Error};

const MAX_NODES: u16 = 15;
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const STATUS_INTERVAL: Duration = Duration::from_millis(5);

/// Nodes that run in this process. Dropping it stops them, and blocks until they have closed their folders.
///
/// Nothing that was acknowledged is lost if the process ends without that.
#[derive(Debug)]
pub struct Cluster {
    /// `None` for a node that is stopped. They are dropped before their folder.
    nodes: Vec<Option<Node>>,
    settings: Vec<Settings>,
    addresses: Vec<Addresses>,
    login: Login,
    _ports: FreePorts,
    _folder: ClusterFolder,
    _temporary: Option<TempDir>,
}

/// How a client reaches the nodes as an administrator.
#[derive(Debug)]
struct Login {
    tls: Option<Tls>,
    user: Option<(&'static str, Secret)>,
}

impl Login {
    fn read(admin: AdminLogin) -> Result<Self> {
        let tls = match admin.ca {
            Some(path) => Some(Tls::ca(&read_text(&path)?)?),
            None => admin.has_tls.then(Tls::system_roots),
        };
        let password = admin.password_file.map(|path| Secret::read(&path));
        let password = password.transpose().map_err(|fault| anyhow!(fault))?;
        let user = admin.user.zip(password);
        Ok(Self { tls, user })
    }

    fn client(&self, addresses: &[Addresses]) -> Client {
        let mut client = Client::new(addresses.iter().map(|at| at.client));
        if let Some(tls) = &self.tls {
            client = client.with_tls(tls.clone());
        }
        match &self.user {
            Some((user, password)) => client.with_login(user, password.expose()),
            None => client,
        }
    }
}

impl Cluster {
    /// The way to start one.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) async fn start(builder: Builder) -> Result<Self> {
        let count = builder.nodes;
        ensure!(
            (1..=MAX_NODES).contains(&count),
            "an embedded cluster cannot have {count} nodes; give 1 to {MAX_NODES}"
        );
        let mut given = builder.settings;
        let (dir, temporary) = match builder.dir {
            Some(dir) => (std::path::absolute(dir)?, None),
            None => {
                given.splice(
                    ..0,
                    THROWAWAY_SETTINGS.map(|(name, text)| (name.into(), text.into())),
                );
                let temporary = ClusterFolder::temporary()?;
                (temporary.path().to_owned(), Some(temporary))
            }
        };
        let mut ports = FreePorts::default();
        let addresses = ports.reserve(count.into());
        let addresses = addresses.context("cannot find a free port on 127.0.0.1")?;
        let settings = node_settings(&dir, &addresses, &given);
        // A bad setting is found before the folder is touched.
        let login = Login::read(settings[0].config()?.admin_login())?;
        let folder = ClusterFolder::lock(&dir, count)?;
        let nodes = settings.iter().map(|it| Node::start(it.clone()).map(Some));
        let mut cluster = Self {
            nodes: nodes.collect::<Result<_>>()?,
            settings,
            addresses,
            login,
            _ports: ports,
            _folder: folder,
            _temporary: temporary,
        };
        cluster.until_ready().await?;
        Ok(cluster)
    }

    /// A new client of all the nodes. If the settings ask for logins or TLS, it has those, as the user `admin`.
    pub fn client(&self) -> Client {
        self.login.client(&self.addresses)
    }

    /// Where the nodes take gRPC clients, joined by commas.
    pub fn servers(&self) -> String {
        Vec::from_iter(self.addresses.iter().map(|at| at.client.to_string())).join(",")
    }

    /// Where the nodes take Kafka clients, joined by commas, as for `bootstrap.servers`.
    pub fn kafka(&self) -> String {
        Vec::from_iter(self.addresses.iter().map(|at| at.kafka.to_string())).join(",")
    }

    /// Stops one node cleanly, unless it is stopped. An error says why the node had failed, or could not close its folder.
    pub async fn stop_node(&mut self, id: u16) -> Result<(), Error> {
        let index = self.index_of(id)?;
        match self.nodes[index].take() {
            Some(node) => node.stop().await.map_err(Error::of),
            None => Ok(()),
        }
    }

    /// Starts a stopped node again, at the same addresses.
    ///
    /// If every node now runs, it returns once the cluster is healthy. Otherwise it returns once this node answers.
    pub async fn start_node(&mut self, id: u16) -> Result<(), Error> {
        let index = self.index_of(id)?;
        if self.nodes[index].is_none() {
            let node = Node::start(self.settings[index].clone());
            self.nodes[index] = Some(node.map_err(Error::of)?);
        }
        self.until_ready().await.map_err(Error::of)
    }

    /// Stops every node cleanly without blocking, and removes a temporary folder.
    pub async fn stop(mut self) -> Result<(), Error> {
        let stopping = self.nodes.drain(..).flatten().map(Node::stop);
        let endings = join_all(stopping).await;
        endings
            .into_iter()
            .collect::<Result<_>>()
            .map_err(Error::of)
    }

    fn index_of(&self, id: u16) -> Result<usize, Error> {
        let count = self.nodes.len();
        let index = usize::from(id).checked_sub(1).filter(|&it| it < count);
        index.ok_or_else(|| {
            Error(format!(
                "there is no node {id}; give an id from 1 to {count}"
            ))
        })
    }

    async fn until_ready(&mut self) -> Result<()> {
        let is_whole = self.nodes.iter().all(Option::is_some);
        let running = self.nodes.iter().zip(&self.addresses);
        let running = running.filter(|(node, _)| node.is_some());
        let ready = running.map(|(_, &at)| until_answering(self.login.client(&[at]), is_whole));
        let ready = try_join_all(Vec::from_iter(ready));
        let running = self.nodes.iter_mut().enumerate();
        let endings = running.filter_map(|(index, node)| {
            let node = node.as_mut()?;
            Some(Box::pin(async move { (index, node.ended().await) }))
        });
        let (index, ending) = tokio::select! {
            ready = ready => return ready.map(drop),
            (ended, ..) = select_all(endings) => ended,
        };
        self.nodes[index] = None;
        let cause = ending.err().unwrap_or(anyhow!("it is not a member"));
        Err(cause.context(format!("node {} has stopped", index + 1)))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Together, so that none waits to hand its partitions to another.
        self.nodes.iter().flatten().for_each(Node::signal_stop);
    }
}

fn node_settings(dir: &Path, addresses: &[Addresses], given: &[(String, String)]) -> Vec<Settings> {
    let settings = (1..).zip(Addresses::settings(addresses));
    let settings = settings.map(|(id, chosen)| Settings {
        given: given.to_vec(),
        chosen,
        data_dir: ClusterFolder::node_dir(dir, id),
    });
    settings.collect()
}

async fn until_answering(client: Client, must_be_healthy: bool) -> Result<()> {
    let deadline = Instant::now() + START_TIMEOUT;
    let admin = client.with_timeout(STATUS_TIMEOUT).admin();
    loop {
        let problem = match admin.cluster_status().await {
            Ok(status) if status.healthy || !must_be_healthy => return Ok(()),
            Ok(status) => status.problems.join("; "),
            Err(error) => error.to_string(),
        };
        if Instant::now() > deadline {
            bail!("the cluster is not healthy after {START_TIMEOUT:?}: {problem}");
        }
        sleep(STATUS_INTERVAL).await;
    }
}
