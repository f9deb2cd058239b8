//! How long clients wait while every node in turn is stopped with SIGTERM and started again.

use std::cell::Cell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use millrace_client::{Client, ConsumerOptions, StartAt};

use crate::support::{Cluster, NODES, Writer, until};

const PARTITIONS: u32 = 16;

/// Restart the nodes one by one under load, and report the longest waits of a producer and of a group's consumer
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- restart --rounds 3")]
pub struct Args {
    /// How many times each node is restarted
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How much is written each second
    #[arg(long, default_value = "20MB")]
    load: ByteSize,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let mut cluster = Cluster::start(dir).await?;
    let client = cluster.client();
    let writer = Writer::create(&client, PARTITIONS).await?;
    let (ack, gap) = (Cell::default(), Cell::default());
    let restarts = async {
        let mut longest = (Duration::ZERO, Duration::ZERO);
        for id in NODES.repeat(args.rounds) {
            cluster.stop(id).await?;
            let later = writer.acknowledged() + args.load;
            until(async || {
                Ok((writer.acknowledged() < later).then(|| "writes have stopped".into()))
            })
            .await?;
            cluster.start_node(id);
            cluster.until_healthy().await?;
            until(async || {
                let status = client.admin().cluster_status().await?;
                let node = status
                    .nodes
                    .iter()
                    .find(|it| it.id == id)
                    .context("the node is not listed")?;
                Ok((node.leaders < PARTITIONS / 3).then(|| "leaders have not moved back".into()))
            })
            .await?;
            let waits = (ack.take(), gap.take());
            println!(
                "node {id}: longest acknowledgement {:.0?}, longest gap in a partition's records {:.0?}",
                waits.0, waits.1
            );
            longest = (longest.0.max(waits.0), longest.1.max(waits.1));
        }
        println!(
            "no client saw an error; longest acknowledgement {:.0?}, longest gap {:.0?}",
            longest.0, longest.1
        );
        Ok(())
    };
    tokio::select! {
        done = writer.keep_writing(args.load, restarts) => done,
        Err(failure) = probe(&writer, &ack) => Err(failure),
        Err(failure) = consume(&client, &gap) => Err(failure),
    }
}

/// Writes to every partition, again and again.
async fn probe(writer: &Writer, longest: &Cell<Duration>) -> Result<Infallible> {
    loop {
        let started = Instant::now();
        writer.write_to_each().await?;
        longest.update(|it| it.max(started.elapsed()));
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn consume(client: &Client, longest: &Cell<Duration>) -> Result<Infallible> {
    let options = ConsumerOptions::default().start(StartAt::End);
    let (mut consumer, mut last) = (
        client.consumer("bench", [Writer::TOPIC], options).await?,
        HashMap::new(),
    );
    loop {
        let (partition, now) = (consumer.next().await?.partition, Instant::now());
        let before = last.insert(partition, now).unwrap_or(now);
        longest.update(|it| it.max(now - before));
    }
}
