//! Resizing a wide topic, and creating, listing and deleting many narrow ones.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_client::TopicPartition;

use crate::bench::{Bench, timed};
use crate::sheet::Interface::{Cli, Http, Kafka, Rust};
use crate::support::Writer;

/// How many calls a program has under way, where each takes one topic.
const AT_ONCE: usize = 64;

pub async fn resizes(bench: &Bench<'_>, narrow: u32) -> Result<()> {
    let wide = narrow * 2;
    for topic in ["rust", "kafka", "cli"] {
        let writer = Writer::named(&bench.client, topic, narrow).await?;
        writer.write_to_each().await?;
    }
    for (task, count) in [
        (&format!("Grow a topic from {narrow} to {wide}"), wide),
        (&format!("Shrink a topic from {wide} to {narrow}"), narrow),
    ] {
        let resize = async || timed(bench.admin.resize_topic("rust", count)).await;
        bench.once(task, Rust, resize).await?;
        if count == wide {
            let order = format!("do=grow topic=kafka partitions={count}");
            bench
                .once(task, Kafka, async || bench.kafka(&order))
                .await?;
        }
        let words = format!("topic resize cli --partitions {count} --yes");
        bench.once(task, Cli, async || bench.cli(&words)).await?;
    }
    Ok(())
}

async fn for_each(count: u32, call: impl AsyncFn(String) -> Result<()>) -> Result<()> {
    let calls = stream::iter(0..count).map(|number| call(format!("rust-{number}")));
    calls.buffer_unordered(AT_ONCE).try_collect().await
}

/// Each of two interfaces creates half of the topics, and each topic of the first half has a group.
pub async fn listings(bench: &Bench<'_>, count: u32) -> Result<()> {
    let (admin, half) = (&bench.admin, count / 2);
    let task = &format!("Create {half} topics");
    let create = async |name: String| bench.create(&name, 1).await;
    bench
        .once(task, Rust, async || timed(for_each(half, create)).await)
        .await?;
    let order = format!("do=create topics={half}");
    bench
        .once(task, Kafka, async || bench.kafka(&order))
        .await?;
    let commit = async |name: String| {
        let offsets = [(TopicPartition::new(name.as_str(), 0), 0)];
        Ok(admin.commit_offsets(&name, offsets).await?)
    };
    for_each(half, commit).await?;

    let task = &format!("List {count} topics");
    bench
        .repeat(task, Rust, async || timed(admin.list_topics()).await)
        .await?;
    bench
        .repeat(task, Kafka, async || bench.kafka("do=topics"))
        .await?;
    bench
        .repeat(task, Cli, async || bench.cli("topic list"))
        .await?;
    bench
        .repeat(task, Http, async || bench.http("/api/topics"))
        .await?;
    let task = &format!("Describe all {count}, with their settings");
    bench
        .repeat(task, Kafka, async || bench.kafka("do=survey"))
        .await?;
    let task = &format!("List {half} groups");
    bench
        .repeat(task, Rust, async || timed(admin.list_groups()).await)
        .await?;
    bench
        .repeat(task, Kafka, async || bench.kafka("do=groups"))
        .await?;
    bench
        .repeat(task, Cli, async || bench.cli("group list"))
        .await?;
    bench
        .repeat(task, Http, async || bench.http("/api/groups"))
        .await?;
    let task = &format!("Show the status, with {count} topics");
    bench
        .repeat(task, Rust, async || timed(admin.cluster_status()).await)
        .await?;
    bench
        .repeat(task, Cli, async || bench.cli("cluster status"))
        .await?;
    bench
        .repeat(task, Http, async || bench.http("/api/cluster"))
        .await?;
    let task = &format!("Scrape a node, with {count} topics");
    bench
        .repeat(task, Http, async || bench.http("/metrics"))
        .await?;
    let task = &format!("Write a line, with {count} topics");
    std::fs::write(bench.dir.join("line.txt"), "hello\n")?;
    bench
        .repeat(task, Cli, async || bench.cli("produce rust-0 line.txt"))
        .await?;

    let task = &format!("Delete {half} topics");
    let delete = async |name: String| Ok(admin.delete_topic(&name).await?);
    bench
        .once(task, Rust, async || timed(for_each(half, delete)).await)
        .await?;
    let order = format!("do=delete topics={half}");
    bench.once(task, Kafka, async || bench.kafka(&order)).await
}
