//! A transaction with a record for each of a topic's partitions, and looking at as many transactional ids.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_client::{Record, TransactionOptions};

use crate::bench::{Bench, timed};
use crate::sheet::Interface::{Cli, Http, Kafka, Rust};

const TOPIC: &str = "ledger";

pub async fn run(bench: &Bench<'_>, partitions: u32) -> Result<()> {
    bench.create(TOPIC, partitions).await?;
    let start = async |id: &str| {
        let options = TransactionOptions::default();
        bench.client.transactional_producer(id, options).await
    };
    let mut producer = start("writer").await?;
    let mut commit = async || {
        let mut transaction = producer.begin().await?;
        for partition in 0..partitions {
            let record = Record::new("entry");
            transaction.send_to(TOPIC, partition, record).await?;
        }
        transaction.commit().await
    };
    commit().await?;
    let task = &format!("Commit a transaction over {partitions} partitions");
    bench
        .repeat(task, Rust, async || timed(commit()).await)
        .await?;
    let order = format!("do=transact topic={TOPIC}");
    bench
        .once(task, Kafka, async || bench.kafka(&order))
        .await?;

    let ids = stream::iter(0..partitions * 10);
    let started = ids.map(async |id| start(&format!("id-{id}")).await.map(drop));
    started.buffer_unordered(64).try_collect::<()>().await?;
    let task = &format!("List {} transactional ids", partitions * 10);
    let list = async || timed(bench.admin.list_transactions(true)).await;
    bench.repeat(task, Rust, list).await?;
    bench
        .repeat(task, Kafka, async || bench.kafka("do=transactions"))
        .await?;
    bench
        .repeat(task, Cli, async || bench.cli("transaction list --all"))
        .await?;
    bench
        .repeat(task, Http, async || bench.http("/api/transactions"))
        .await
}
