//! How fast a group settles, commits and replaces a dead member, and whether its history costs anything.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use millrace_client::{Client, CommitMode, Consumer, ConsumerOptions, Event, GroupState};
use tokio_util::sync::CancellationToken;

use crate::support::{Cluster, MILLRACE, NODES, Writer, until};

const GROUP: &str = "bench";

/// Settle a large group, commit through it, and restart the cluster under it
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo bench --bench scenarios -- groups --members 200 --partitions 1000"
)]
pub struct Args {
    /// How many consumers join at once. Each has a thread and a connection of its own
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..))]
    members: u64,
    /// How many partitions they share, which must be at least as many
    #[arg(long, default_value_t = 1000)]
    partitions: u32,
    /// How many commits they make in all, each of one offset, and each member one at a time
    #[arg(long, default_value_t = 1_000_000)]
    commits: u64,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    ensure!(
        args.members <= args.partitions.into(),
        "give every member a partition"
    );
    let mut cluster = Cluster::start(dir).await?;
    let client = cluster.client();
    Writer::create(&client, args.partitions)
        .await?
        .write_to_each()
        .await?;
    cluster.until_healthy().await?;
    take_over(&cluster).await?;

    let mut consumers = settle(&client, &args).await?;
    // A short history first, for comparison.
    for commits in [args.commits / 5, args.commits] {
        // Untimed, so that every consumer has found a node again.
        commit(&mut consumers, 1).await?;
        let (started, each) = (Instant::now(), commits / args.members);
        commit(&mut consumers, each).await?;
        let rate = (each * args.members) as f64 / started.elapsed().as_secs_f64();
        println!("{rate:.0} commits per second");
        restart(&mut cluster, each * args.members).await?;
    }
    Ok(())
}

/// Times a partition's way from a consumer that is killed to one that reads it.
async fn take_over(cluster: &Cluster) -> Result<()> {
    let (client, group) = (cluster.client(), "take-over");
    let writer = Writer::named(&client, group, 1).await?;
    let mut victim = Command::new(MILLRACE)
        .args([
            "consume",
            group,
            "--group",
            group,
            "--servers",
            &cluster.address(NODES[0]),
        ])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let joined = until(async || {
        let described = client.admin().describe_group(group).await;
        Ok(described.err().map(|error| error.to_string()))
    });
    let heir = async {
        joined.await?;
        anyhow::Ok(
            client
                .consumer(group, [group], ConsumerOptions::default())
                .await?,
        )
    };
    let (heir, killed) = (heir.await, Instant::now());
    victim.kill()?;
    victim.wait()?;
    writer.write_to_each().await?;
    heir?.next().await?;
    println!(
        "a killed consumer's partition was read by another after {:.2?}",
        killed.elapsed()
    );
    Ok(())
}

/// Times a group from before its first member joins until the applications have been told of every final partition.
async fn settle(client: &Client, args: &Args) -> Result<Vec<Consumer>> {
    let (started, settled) = (Instant::now(), CancellationToken::new());
    let counts: Arc<[_]> = (0..args.members).map(|_| AtomicUsize::new(0)).collect();
    let members = (0..counts.len()).map(|index| {
        let (client, settled, counts) = (client.clone(), settled.clone(), counts.clone());
        tokio::spawn(async move {
            let options = ConsumerOptions::default().commit_mode(CommitMode::Manual);
            let mut consumer = client.consumer(GROUP, [Writer::TOPIC], options).await?;
            while let Some(event) = settled.run_until_cancelled(consumer.next_event()).await {
                match event? {
                    Event::Assigned(more) => drop(counts[index].fetch_add(more.len(), Relaxed)),
                    Event::Revoked(fewer) => drop(counts[index].fetch_sub(fewer.len(), Relaxed)),
                    event => ensure!(matches!(event, Event::Record(_)), "a member got {event:?}"),
                }
            }
            Ok(consumer)
        })
    });
    let members: Vec<_> = members.collect();
    let (partitions, share) = (
        args.partitions as usize,
        args.partitions as usize / counts.len(),
    );
    until(async || {
        let counts = || counts.iter().map(|count| count.load(Relaxed));
        let is_even = counts().all(|count| (share..=share + 1).contains(&count));
        let failed = members.iter().any(|member| member.is_finished());
        let done = failed || is_even && counts().sum::<usize>() == partitions;
        Ok((!done).then(|| "the group has not settled".into()))
    })
    .await?;
    let elapsed = started.elapsed();
    settled.cancel();
    let consumers = try_join_all(members)
        .await?
        .into_iter()
        .collect::<Result<_>>()?;
    let state = client.admin().describe_group(GROUP).await?.group.state;
    ensure!(
        state == GroupState::Stable,
        "the coordinator says that the group is {state}"
    );
    println!(
        "{} members settled on {partitions} partitions in {elapsed:.0?}",
        args.members
    );
    Ok(consumers)
}

async fn commit(consumers: &mut [Consumer], each: u64) -> Result<()> {
    let members = consumers.iter_mut().map(async |consumer| {
        let positions = consumer.positions();
        for (partition, position) in positions.iter().cycle().take(each as usize) {
            consumer
                .commit_offsets([(partition.clone(), *position)])
                .await?;
        }
        anyhow::Ok(())
    });
    try_join_all(members).await.map(drop)
}

/// Kills all nodes, and times how long it is until the group's offsets are served again.
async fn restart(cluster: &mut Cluster, commits: u64) -> Result<()> {
    let most = |cluster: &Cluster| {
        let each: Result<Vec<_>> = NODES.iter().map(|&id| cluster.node(id)?.memory()).collect();
        anyhow::Ok(each?.into_iter().max().unwrap_or_default())
    };
    let offsets = cluster.client().admin().committed_offsets(GROUP).await?;
    let before = most(cluster)?;
    NODES.into_iter().for_each(|id| cluster.kill(id));
    let started = Instant::now();
    NODES.into_iter().for_each(|id| cluster.start_node(id));
    let recovered = cluster.client().admin().committed_offsets(GROUP).await?;
    let elapsed = started.elapsed();
    ensure!(recovered == offsets, "the offsets changed in a restart");
    cluster.until_healthy().await?;
    println!(
        "after {commits} more commits: a node has up to {before}; offsets served {elapsed:.2?} after a restart, then with {}",
        most(cluster)?
    );
    Ok(())
}
