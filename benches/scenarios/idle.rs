//! What many partitions cost a node while nothing is written to them, and how soon they take writes after a death.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use millrace_client::Client;

use crate::kafka_client::KafkaClient;
use crate::support::{Cluster, NODES, Writer, until};

const PARTITIONS_PER_TOPIC: u32 = 5000;
const VICTIM: u32 = NODES[0];

/// Write once to each of many partitions, watch the nodes do nothing, and then kill one
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo bench --bench scenarios -- idle --partitions 1000 --duration 20s"
)]
pub struct Args {
    /// How many partitions, in topics of up to 5,000. Every node holds a replica of each
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(6..))]
    partitions: u32,
    /// How long to watch, without a consumer and then with one
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// How long the nodes have for the chores that follow the writes
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    settle: Duration,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::start(dir).await?;
    let topics = fill(&mut cluster, args.partitions).await?;
    tokio::time::sleep(args.settle).await;
    watch(&cluster, "alone", args.duration).await?;

    let mut consumers = Vec::new();
    for id in NODES {
        let mut consumer = KafkaClient::connect(&cluster.kafka_address(id)).await?;
        consumer.open_session(&topics, id, 1).await?;
        consumers.push(consumer);
    }
    tokio::select! {
        failure = try_join_all(consumers.iter_mut().map(KafkaClient::keep_polling)) => drop(failure?),
        watched = watch(&cluster, "polled", args.duration) => watched?,
    }
    drop(consumers);

    // The figures mean something only if the partitions were ready for work all along.
    let status = cluster.client().admin().cluster_status().await?;
    let problems = status.problems.join("; ");
    ensure!(
        status.healthy,
        "the idle cluster is not healthy: {problems}"
    );
    kill_and_return(&mut cluster, &topics).await
}

/// Returns the topics' names.
async fn fill(cluster: &mut Cluster, partitions: u32) -> Result<Vec<String>> {
    let started = Instant::now();
    let client = cluster.client();
    let (mut topics, mut writers) = (Vec::new(), Vec::new());
    for first in (0..partitions).step_by(PARTITIONS_PER_TOPIC as usize) {
        let name = format!("from-{first}");
        let count = PARTITIONS_PER_TOPIC.min(partitions - first);
        writers.push(Writer::named(&client, &name, count).await?);
        topics.push(name);
    }
    cluster.until_healthy().await?;
    println!(
        "{partitions} partitions created in {:.2?}",
        started.elapsed()
    );
    let started = Instant::now();
    // Each writer is dropped, because a producer asks for routes now and then, which is not idleness.
    for writer in writers {
        writer.write_to_each().await?;
    }
    println!("a record written to each in {:.2?}", started.elapsed());
    Ok(topics)
}

async fn watch(cluster: &Cluster, phase: &str, duration: Duration) -> Result<()> {
    let started = Instant::now();
    let before = NODES.map(|id| cluster.node(id)?.processor_time());
    tokio::time::sleep(duration).await;
    for (id, before) in NODES.into_iter().zip(before) {
        let node = cluster.node(id)?;
        let share = (node.processor_time()? - before?).div_duration_f64(started.elapsed());
        println!(
            "{phase}, node {id}: {:.2}% of a core, memory {} (peak {})",
            100.0 * share,
            node.memory()?,
            node.peak_memory()?
        );
    }
    Ok(())
}

/// The writes go to the last two partitions that the dead node led, whose elections would come last.
async fn kill_and_return(cluster: &mut Cluster, topics: &[String]) -> Result<()> {
    let topic = &topics[topics.len() - 1];
    let survivor = Client::new([cluster.address(NODES[1])]);
    let mut kafka = KafkaClient::connect(&cluster.kafka_address(NODES[1])).await?;
    let led = kafka.partitions_of(topic, VICTIM).await?;
    let &[.., for_rust, for_kafka] = &led[..] else {
        anyhow::bail!("node {VICTIM} leads fewer than two partitions of {topic}");
    };
    let producer = survivor.producer(topic, Default::default()).await?;
    cluster.kill(VICTIM);
    let killed = Instant::now();
    let rust = async {
        let record = millrace_client::Record::new("after");
        producer.send_to(for_rust, record).await?.await?;
        anyhow::Ok(killed.elapsed())
    };
    let kafka = async {
        kafka.write(topic, for_kafka).await?;
        Ok(killed.elapsed())
    };
    let (rust, kafka) = tokio::try_join!(rust, kafka)?;
    println!(
        "after a death, a write takes {rust:.2?} over gRPC and {kafka:.2?} over Kafka's protocol"
    );
    drop(producer);
    until(async || {
        let mut problems = survivor
            .admin()
            .cluster_status()
            .await?
            .problems
            .into_iter();
        Ok(problems.find(|it| it.contains("no leader")))
    })
    .await?;
    println!("every partition is led after {:.2?}", killed.elapsed());

    let started = Instant::now();
    cluster.start_node(VICTIM);
    cluster.until_healthy().await?;
    println!("the node is back in sync after {:.2?}", started.elapsed());
    for id in NODES {
        println!(
            "node {id}'s peak memory is {}",
            cluster.node(id)?.peak_memory()?
        );
    }
    Ok(())
}
