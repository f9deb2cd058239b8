//! Committing a group's offsets, looking at them, and sharing partitions among members.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use futures_util::future::try_join_all;
use millrace_client::{ConsumerOptions, Event, TopicPartition};
use tokio::sync::Notify;

use crate::bench::{Bench, timed};
use crate::sheet::Interface::{Cli, Http, Kafka, Rust};

const TOPIC: &str = "work";

pub async fn commits(bench: &Bench<'_>, partitions: u32) -> Result<()> {
    bench.create(TOPIC, partitions).await?;
    let offsets = || (0..partitions).map(|id| (TopicPartition::new(TOPIC, id), 0));
    let task = &format!("Commit offsets for {partitions} partitions");
    let commit = async || timed(bench.admin.commit_offsets("g", offsets())).await;
    bench.repeat(task, Rust, commit).await?;
    let order = format!("do=commit topic={TOPIC} group=g");
    bench
        .repeat(task, Kafka, async || bench.kafka(&order))
        .await?;
    let words = format!("group reset g --topic {TOPIC} --to end --yes");
    bench.repeat(task, Cli, async || bench.cli(&words)).await?;

    let task = &format!("Show a group's lag in {partitions} partitions");
    let describe = async || timed(bench.admin.describe_group("g")).await;
    bench.repeat(task, Rust, describe).await?;
    bench
        .repeat(task, Kafka, async || bench.kafka("do=lag group=g"))
        .await?;
    bench
        .repeat(task, Cli, async || bench.cli("group describe g"))
        .await?;
    bench
        .repeat(task, Http, async || bench.http("/api/group?name=g"))
        .await?;

    let task = &format!("Describe a topic of {partitions} partitions");
    let describe = async || timed(bench.admin.describe_topic(TOPIC)).await;
    bench.repeat(task, Rust, describe).await?;
    let order = format!("do=describe topic={TOPIC}");
    bench
        .repeat(task, Kafka, async || bench.kafka(&order))
        .await?;
    let words = format!("topic describe {TOPIC}");
    bench.repeat(task, Cli, async || bench.cli(&words)).await?;
    let path = format!("/api/topic?name={TOPIC}");
    bench.repeat(task, Http, async || bench.http(&path)).await
}

pub async fn rebalances(bench: &Bench<'_>, partitions: u32) -> Result<()> {
    bench.create(TOPIC, partitions).await?;
    let members = (partitions / 250).max(2);
    let task = format!("Share {partitions} partitions among {members} new members");
    let by_client = async || timed(settle(bench, partitions as usize, members as usize)).await;
    bench.once(&task, Rust, by_client).await?;
    for (protocol, task) in [("consumer", task.clone()), ("classic", task + ", classic")] {
        let order = format!("do=settle topic={TOPIC} members={members} protocol={protocol}");
        bench
            .once(&task, Kafka, async || bench.kafka(&order))
            .await?;
    }
    Ok(())
}

/// Returns once every member has been told of an equal share.
async fn settle(bench: &Bench<'_>, partitions: usize, members: usize) -> Result<()> {
    let counts = Vec::from_iter((0..members).map(|_| AtomicUsize::new(0)));
    let settled = Notify::new();
    let members = counts.iter().map(async |count| -> Result<()> {
        let joining = (bench.client).consumer("g", [TOPIC], ConsumerOptions::default());
        let mut consumer = joining.await?;
        loop {
            match consumer.next_event().await? {
                Event::Assigned(more) => count.fetch_add(more.len(), Relaxed),
                Event::Revoked(fewer) => count.fetch_sub(fewer.len(), Relaxed),
                event => anyhow::bail!("a member got {event:?}"),
            };
            if counts
                .iter()
                .all(|it| it.load(Relaxed) == partitions / members)
            {
                settled.notify_one();
            }
        }
    });
    tokio::select! {
        failure = try_join_all(members) => failure.map(drop),
        () = settled.notified() => Ok(()),
    }
}
