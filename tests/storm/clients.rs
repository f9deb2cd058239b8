//! The clients that work through a storm, and note what they are told.

mod auditors;
mod compacted;
mod kafka;
mod members;
mod publishers;
mod readers;
mod resizer;
mod stallers;
mod transactors;
mod writers;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::auditors::fetch_entries;
pub use self::compacted::scan;
pub use self::members::CLASSIC;
pub use self::readers::fetch;
pub use self::resizer::ELASTIC;

use self::kafka::Connection;
use self::transactors::Protocol;
use super::history::{Client, History, PARTITIONS, Partition, QUIET, Told};
use super::ledger::{Ledger, PAGES};
use super::schedule::VISITOR;
use super::table::Table;
use crate::harness::{Api, Cluster, Listener, Sequences};

/// How long a client waits for an answer, and how long it pauses between requests.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(40);
/// The quiet partition's clients work for this long, and then leave it alone for as long.
const LULL_MS: u64 = 900;

/// What the clients share.
pub struct Stage {
    history: History,
    ledger: Arc<Mutex<Ledger>>,
    pub table: Mutex<Table>,
    /// How many readers have stalled.
    pub stalls: AtomicU64,
    /// How many published records were acknowledged, and how many `transact` requests were committed.
    pub published: AtomicU64,
    pub transacts: AtomicU64,
    looking: tokio::sync::Mutex<()>,
    apis: Vec<Api>,
    library: millrace_client::Client,
    grpc: Vec<String>,
    kafka: Vec<std::net::SocketAddr>,
    clients: AtomicU32,
    /// Cancelled when the faults end. Each writer then goes on until it has had one more write acknowledged.
    calm: CancellationToken,
    /// Some nodes begin as the last release, which lets an old client's late request into its next transaction.
    has_release: bool,
}

impl Stage {
    fn client(&self, kind: &'static str, group: Option<&'static str>) -> Client {
        Client {
            kind,
            number: self.clients.fetch_add(1, Relaxed),
            group,
        }
    }

    /// How long a partition is still to be left alone.
    fn lull(&self, partition: Partition) -> Option<Duration> {
        let left = 2 * LULL_MS - self.history.start.elapsed().as_millis() as u64 % (2 * LULL_MS);
        (partition == QUIET && left <= LULL_MS).then(|| Duration::from_millis(left))
    }

    async fn wait_out_lull(&self, partition: Partition) {
        if let Some(left) = self.lull(partition) {
            tokio::time::sleep(left).await;
        }
    }

    fn any_node(&self) -> &Api {
        &self.apis[fastrand::usize(..self.apis.len())]
    }

    fn connection(&self) -> Connection {
        Connection::new(self.kafka.clone())
    }

    fn note(&self, client: Client, partition: Partition, began: Instant, told: Told) {
        self.history.note(client, partition, began, told);
    }
}

/// A call's answer or the node's error, or `None` if neither came.
async fn call<T>(
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Option<Result<T, millrace_proto::v1::Error>> {
    match timeout(PATIENCE, call).await.ok()? {
        Ok(response) => Some(Ok(response.into_inner())),
        Err(status) => millrace_proto::v1::Error::from_status(&status).map(Err),
    }
}

async fn pause() {
    tokio::time::sleep(PAUSE.mul_f32(0.5 + fastrand::f32())).await;
}

/// Dropping this stops them.
pub struct Clients {
    pub stage: Arc<Stage>,
    writers: Writers,
    others: JoinSet<()>,
}

impl Clients {
    pub fn sequences() -> Sequences {
        Sequences::new(ELASTIC, 2 * PAUSE)
    }

    pub fn start(
        cluster: &Cluster,
        history: &History,
        ledger: &Arc<Mutex<Ledger>>,
        sequences: &Sequences,
        has_release: bool,
    ) -> Self {
        let stage = Arc::new(Stage {
            history: history.clone(),
            ledger: ledger.clone(),
            table: Mutex::default(),
            stalls: AtomicU64::new(0),
            published: AtomicU64::new(0),
            transacts: AtomicU64::new(0),
            looking: Default::default(),
            apis: (1..=VISITOR).map(|id| cluster.api(id)).collect(),
            library: cluster.client().with_timeout(2 * PATIENCE),
            grpc: (1..=VISITOR).map(|id| cluster.address(id)).collect(),
            kafka: (1..=VISITOR)
                .map(|id| cluster.ports.address(id, Listener::Kafka))
                .collect(),
            clients: AtomicU32::new(0),
            calm: sequences.finish.clone(),
            has_release,
        });
        let (mut writers, mut others) = (Writers::default(), JoinSet::new());
        for partition in PARTITIONS {
            writers.spawn(writers::library(stage.clone(), partition));
            writers.spawn(writers::kafka(stage.clone(), partition));
            writers.spawn(writers::thin(stage.clone(), partition));
            others.spawn(readers::library(stage.clone(), partition));
            others.spawn(readers::kafka(stage.clone(), partition));
            others.spawn(readers::thin(stage.clone(), partition));
            others.spawn(readers::watch_end(stage.clone(), partition));
        }
        for _ in 0..2 {
            others.spawn(members::library(stage.clone()));
            others.spawn(members::kafka(stage.clone(), members::MIXED));
            others.spawn(members::kafka(stage.clone(), members::CLASSIC));
            others.spawn(members::thin(stage.clone()));
        }
        others.spawn(members::watch_offsets(stage.clone()));
        writers.spawn(compacted::write(stage.clone()));
        others.spawn(compacted::read(stage.clone()));
        others.spawn(stallers::stall(stage.clone()));
        writers.spawn(transactors::library(stage.clone()));
        for protocol in [Protocol::Grpc, Protocol::Kafka, Protocol::OldKafka] {
            writers.spawn(transactors::thin(stage.clone(), protocol));
        }
        for page in PAGES {
            others.spawn(auditors::read(stage.clone(), page, false));
            others.spawn(auditors::read(stage.clone(), page, true));
        }
        others.spawn(auditors::watch_offsets(stage.clone()));
        writers.spawn(resizer::resize(stage.clone()));
        if !has_release {
            writers.spawn(publishers::publish(stage.clone(), sequences.clone()));
            for _ in 0..2 {
                others.spawn(publishers::copy(stage.clone()));
            }
        }
        writers.spawn(
            sequences
                .clone()
                .write_by_library(stage.library.clone(), "library"),
        );
        writers.spawn(
            sequences
                .clone()
                .write_by_calls(stage.apis.clone(), "thin", 3 * PATIENCE),
        );
        for _ in 0..2 {
            others.spawn(sequences.process(
                stage.library.clone(),
                resizer::FOLLOWERS,
                members::options(),
                resizer::NAP,
            ));
        }
        Self {
            stage,
            writers,
            others,
        }
    }

    /// Has the writers finish. Returns whether they all have. A client's panic is a trouble: lost records can cause one.
    pub fn wind_down(&mut self, troubles: &mut Vec<String>) -> bool {
        self.stage.calm.cancel();
        while let Some(ended) = self
            .writers
            .tasks
            .try_join_next()
            .or_else(|| self.others.try_join_next())
        {
            troubles.extend(ended.err().map(|it| format!("a client failed: {it}")));
        }
        self.writers.tasks.is_empty()
    }

    /// The functions of the writers that still run.
    pub fn unfinished(&self) -> Vec<&'static str> {
        let running = self.writers.names.iter().filter(|it| !it.0.is_finished());
        running.map(|it| it.1).collect()
    }
}

/// The clients that end by themselves once the faults have.
#[derive(Default)]
struct Writers {
    tasks: JoinSet<()>,
    names: Vec<(AbortHandle, &'static str)>,
}

impl Writers {
    fn spawn<F: Future<Output = ()> + Send + 'static>(&mut self, writer: F) {
        let name = std::any::type_name::<F>();
        self.names.push((self.tasks.spawn(writer), name));
    }
}
