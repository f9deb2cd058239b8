//! Three brokers of either system.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::Result;
use millrace_store::{FileSystem, OsFileSystem};
use millrace_testkit::{Child, Listener, Ports};
use rustix::fs::{Advice, fadvise, syncfs};
use tempfile::TempDir;

use crate::java::{Java, succeeds};
use crate::support::{Cluster, NODES};

/// The heap that the comparison asks for, and the collector's settings from Kafka's own start script.
const JVM: [&str; 7] = [
    "-Xms1g",
    "-Xmx1g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum System {
    Millrace,
    Kafka,
}

impl System {
    pub const fn label(self) -> &'static str {
        match self {
            Self::Millrace => "Millrace",
            Self::Kafka => "Kafka",
        }
    }
}

enum Running {
    Millrace(Box<Cluster>),
    Kafka {
        brokers: BTreeMap<u32, Child>,
        _ports: Ports,
    },
}

pub struct Brokers {
    running: Running,
    /// For Kafka clients.
    pub servers: String,
    /// When the first process was started.
    pub started: Instant,
    dir: TempDir,
}

impl Brokers {
    pub async fn start(system: System, java: &Java, parent: &Path) -> Result<Self> {
        // What the last system left unwritten is not this one's to write.
        syncfs(File::open(parent)?)?;
        let dir = tempfile::tempdir_in(parent)?;
        if system == System::Kafka {
            return Self::start_kafka(java, dir).await;
        }
        let (started, cluster) = (Instant::now(), Cluster::start(dir.path()).await?);
        let servers = NODES.map(|id| cluster.kafka_address(id)).join(",");
        Ok(Self {
            running: Running::Millrace(cluster.into()),
            servers,
            started,
            dir,
        })
    }

    async fn start_kafka(java: &Java, dir: TempDir) -> Result<Self> {
        let ports = Ports::claim().await;
        let voters = NODES
            .map(|id| format!("{id}@{}", ports.address(id, Listener::Peer)))
            .join(",");
        let config = |id| dir.path().join(format!("{id}.properties"));
        for id in NODES {
            let clients = ports.address(id, Listener::Kafka);
            let controller = ports.address(id, Listener::Peer);
            let data = dir.path().join(id.to_string());
            let lines = [
                format!("node.id={id}"),
                format!("log.dirs={}", data.display()),
                format!("listeners=PLAINTEXT://{clients},CONTROLLER://{controller}"),
                format!("controller.quorum.voters={voters}"),
                "process.roles=broker,controller".into(),
                "controller.listener.names=CONTROLLER".into(),
                // So that one run's records are gone before the next, and retention works within a run.
                "log.segment.delete.delay.ms=0".into(),
                "log.retention.check.interval.ms=5000".into(),
            ];
            fs::write(config(id), lines.join("\n"))?;
            let mut format = java.command(&["-XX:TieredStopAtLevel=1"], "kafka.tools.StorageTool");
            succeeds(
                format
                    .args([
                        "format",
                        "--cluster-id",
                        "bWlsbHJhY2UtY29tcGFyZQ",
                        "--config",
                    ])
                    .arg(config(id)),
            )?;
        }
        let (started, mut brokers) = (Instant::now(), BTreeMap::new());
        for id in NODES {
            let mut broker = java.command(&JVM, "kafka.Kafka");
            brokers.insert(
                id,
                Child(broker.arg(config(id)).stdout(Stdio::null()).spawn()?),
            );
        }
        let servers = NODES
            .map(|id| ports.address(id, Listener::Kafka).to_string())
            .join(",");
        Ok(Self {
            running: Running::Kafka {
                brokers,
                _ports: ports,
            },
            servers,
            started,
            dir,
        })
    }

    /// For gRPC clients, if it takes any.
    pub fn grpc_servers(&self) -> Option<String> {
        match &self.running {
            Running::Millrace(cluster) => Some(NODES.map(|id| cluster.address(id)).join(",")),
            Running::Kafka { .. } => None,
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = &Child> {
        NODES.into_iter().filter_map(|id| match &self.running {
            Running::Millrace(cluster) => cluster.node(id).ok(),
            Running::Kafka { brokers, .. } => brokers.get(&id),
        })
    }

    /// `kill -9`.
    pub fn kill(&mut self, id: u32) {
        match &mut self.running {
            Running::Millrace(cluster) => cluster.kill(id),
            Running::Kafka { brokers, .. } => drop(brokers.remove(&id)),
        }
    }

    /// What is left of their disk.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(OsFileSystem.capacity(self.dir.path())?.free_bytes)
    }

    /// Writes their files out, and drops them from the page cache.
    pub fn cool(&self) -> Result<()> {
        syncfs(File::open(self.dir.path())?)?;
        let mut left = vec![self.dir.path().to_owned()];
        while let Some(path) = left.pop() {
            // A broker may remove a file meanwhile.
            match (fs::read_dir(&path), File::open(&path)) {
                (Ok(entries), _) => left.extend(entries.flatten().map(|entry| entry.path())),
                (_, Ok(file)) => fadvise(file, 0, None, Advice::DontNeed)?,
                _ => {}
            }
        }
        Ok(())
    }
}
