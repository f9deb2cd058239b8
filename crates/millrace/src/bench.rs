//! `millrace bench`: produces and consumes at once, measures both, and checks what came back.
//!
//! This file sets up and cleans up. The measurement is in `load`.

mod check;
mod consumer;
mod load;
mod payload;
mod producer;
mod report;
mod run;
mod shape;

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use millrace_client::{Admin, Client, ErrorCode, NewTopic};
use millrace_node::FreePorts;
use tempfile::TempDir;

use self::check::Faults;
use self::report::Report;
use self::shape::Shape;
use crate::client_args::ClientArgs;
use crate::local::{Cluster, Interrupt, Node};
use crate::terminal;

const LOCAL_NODES: usize = 3;
const MAX_MESSAGE_BYTES: &str = "8MiB";
/// How long Ctrl-C waits for a topic that is being created, so as to delete it.
const CREATION_GRACE: Duration = Duration::from_secs(3);
const LEAVING_PAUSE: Duration = Duration::from_millis(50);

/// Measure throughput and latency, and check that every record comes back once and in order
///
/// It creates a topic, produces and consumes through a group at once, and deletes both. The rate counts acknowledged payload
/// bytes, 10^6 to a megabyte, over the time until they were also consumed. Each replica needs disk space for all of them.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  millrace bench --local --duration 5s")]
pub struct Args {
    /// Run against a throwaway three-node cluster, instead of --servers
    #[arg(long)]
    local: bool,
    /// Where that cluster gets its temporary folder [default: the system's]
    #[arg(long, requires = "local")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    shape: Shape,
}

/// Runs the benchmark and prints its report. It fails if the check does.
pub async fn run(args: Args, client: &ClientArgs) -> Result<()> {
    terminal::show_warnings();
    let mut interrupt = Interrupt::listen()?;
    let topic = format!("millrace-bench-{:016x}", fastrand::u64(..));
    let report = if args.local {
        let parent = args.dir.unwrap_or_else(std::env::temp_dir);
        on_local_cluster(&parent, client, &topic, args.shape, &mut interrupt).await?
    } else {
        on_running_cluster(client, &topic, args.shape, &mut interrupt).await?
    };
    let printed = match client.json {
        true => terminal::print_json(&serde_json::to_value(&report)?),
        false => terminal::print(&report),
    };
    // A closed pipe exits with success, so a failed check must be reported first.
    ensure!(
        report.faults == Faults::default(),
        "the check failed: {}; keep the nodes' logs, and see `millrace cluster status`",
        report.faults
    );
    Ok(printed?)
}

async fn on_running_cluster(
    target: &ClientArgs,
    topic: &str,
    shape: Shape,
    interrupt: &mut Interrupt,
) -> Result<Report> {
    let client = target.client()?;
    let mut creating = pin!(create_topic(&client, topic, shape));
    let outcome = tokio::select! {
        created = &mut creating => {
            created?;
            tokio::select! {
                report = load::run(target, topic, shape) => report,
                () = interrupt.arrived() => Err(interrupted()),
            }
        }
        () = interrupt.arrived() => match tokio::time::timeout(CREATION_GRACE, creating).await {
            Ok(Ok(())) => Err(interrupted()),
            _ => return Err(interrupted()),
        },
    };
    let admin = client.admin();
    let deleted = tokio::select! {
        deleted = clean_up(&admin, topic, target.timeout) => deleted,
        () = interrupt.arrived() => Err(interrupted()),
    };
    if let Err(error) = deleted {
        eprintln!(
            "warning: cannot clean up ({error}); run `millrace topic delete {topic}` and `millrace group delete {topic}`"
        );
    }
    outcome
}

/// Deletes the topic, and the group of the same name once its consumers have left.
async fn clean_up(admin: &Admin, name: &str, timeout: Duration) -> Result<()> {
    admin.delete_topic(name).await?;
    let started = Instant::now();
    loop {
        match admin.delete_group(name).await {
            Err(error) if error.code() == ErrorCode::GroupNotFound => return Ok(()),
            Err(error)
                if error.code() == ErrorCode::GroupNotEmpty && started.elapsed() < timeout =>
            {
                tokio::time::sleep(LEAVING_PAUSE).await;
            }
            deleted => return Ok(deleted?),
        }
    }
}

async fn on_local_cluster(
    parent: &Path,
    client: &ClientArgs,
    topic: &str,
    shape: Shape,
    interrupt: &mut Interrupt,
) -> Result<Report> {
    let dir = std::fs::create_dir_all(parent)
        .and_then(|()| TempDir::with_prefix_in("millrace-bench-", parent))
        .map_err(|cause| {
            anyhow!(
                "cannot make a folder in {}: {cause}; choose another --dir",
                parent.display()
            )
        })?;
    if is_tmpfs(dir.path()) {
        eprintln!(
            "warning: {} is on tmpfs, so the run fills memory and its syncs cost nothing; put --dir on a disk",
            parent.display()
        );
    }
    let mut ports = FreePorts::default();
    let mut cluster = Cluster::start(dir.path(), &ports.reserve(LOCAL_NODES)?, &[], client)?;
    let target = cluster.admin().clone();
    let outcome = tokio::select! {
        report = measure_local(&mut cluster, &target, topic, shape) => report,
        () = interrupt.arrived() => Err(interrupted()),
    };
    cluster.kill().await?;
    let path = dir.path().to_owned();
    if let Err(error) = tokio::task::spawn_blocking(|| dir.close()).await? {
        eprintln!(
            "warning: the data was not removed ({error}); delete {}",
            path.display()
        );
    }
    outcome
}

async fn measure_local(
    cluster: &mut Cluster,
    target: &ClientArgs,
    topic: &str,
    shape: Shape,
) -> Result<Report> {
    cluster.until_healthy().await?;
    let measure = async {
        create_topic(&target.client()?, topic, shape).await?;
        load::run(target, topic, shape).await
    };
    let mut report = tokio::select! {
        report = measure => report?,
        obituary = cluster.next_death() => bail!("the run is void, because {}", obituary?),
    };
    let peaks = cluster.nodes().iter().filter_map(Node::peak_memory_bytes);
    report.node_peak_memory_bytes = peaks.collect();
    Ok(report)
}

async fn create_topic(client: &Client, name: &str, shape: Shape) -> Result<()> {
    let topic = NewTopic::new(name)
        .partitions(shape.partitions)
        .config("max.message.bytes", MAX_MESSAGE_BYTES);
    let created = client.admin().create_topic(topic).await;
    created.context("cannot create the benchmark's topic")?;
    Ok(())
}

fn interrupted() -> anyhow::Error {
    anyhow!("interrupted")
}

fn is_tmpfs(dir: &Path) -> bool {
    // TMPFS_MAGIC, from statfs(2).
    cfg!(target_os = "linux")
        && rustix::fs::statfs(dir).is_ok_and(|stats| stats.f_type == 0x0102_1994)
}
