//! How long a resize holds up writes, and whether that depends on the amount stored.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_client::{Client, Producer, ProducerOptions, Record};

use crate::support::{Cluster, Writer, median};

const RECORD_BYTES: usize = 1024;
const STEP: Duration = Duration::from_millis(2);
/// Writes are watched for this long before a resize, and after it.
const MARGIN: Duration = Duration::from_secs(1);

/// Resize a topic under a steady keyed load, and report the slowest write around each resize
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo bench --bench scenarios -- resize --stored 0B,4GiB --counts 3,64"
)]
pub struct Args {
    /// How much the topic is given first. Each amount gets a new cluster
    #[arg(long, default_value = "0B,4GiB", value_delimiter = ',')]
    stored: Vec<ByteSize>,
    /// The partition counts that it goes through in each round, and then back to the first
    #[arg(long, default_value = "3,8,2,5", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    counts: Vec<u32>,
    /// How often
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How much is written each second
    #[arg(long, default_value = "20MB")]
    load: ByteSize,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    for &stored in &args.stored {
        let mut cluster = Cluster::start(dir).await?;
        let filler = Writer::create(&cluster.client(), args.counts[0]).await?;
        cluster.until_healthy().await?;
        filler.write(stored).await?;
        println!("{stored} stored, {} a second written:", args.load);
        measure(&cluster.client(), &args).await?;
    }
    Ok(())
}

async fn measure(client: &Client, args: &Args) -> Result<()> {
    let producer = client
        .producer(Writer::TOPIC, ProducerOptions::default())
        .await?;
    let (admin, slowest) = (client.admin(), Cell::new(Duration::ZERO));
    let resizing = async {
        let (mut calm, mut pauses, mut calls) = (Vec::new(), Vec::new(), Vec::new());
        let watch = async || {
            tokio::time::sleep(MARGIN).await;
            slowest.take().as_secs_f64() * 1e3
        };
        watch().await;
        for &count in args
            .counts
            .iter()
            .cycle()
            .skip(1)
            .take(args.counts.len() * args.rounds as usize)
        {
            calm.push(watch().await);
            let began = Instant::now();
            admin.resize_topic(Writer::TOPIC, count).await?;
            calls.push(began.elapsed().as_secs_f64() * 1e3);
            pauses.push(watch().await);
            ensure!(
                producer.partition_count() == count,
                "the producer has not followed"
            );
        }
        for (name, times) in [
            ("slowest write in a calm second", calm),
            ("slowest write around a resize", pauses),
            ("the resize call", calls),
        ] {
            let worst = times.iter().copied().fold(0.0, f64::max);
            println!(
                "  {name}: median {:.0} ms, worst {worst:.0} ms",
                median(times)
            );
        }
        Ok(())
    };
    tokio::select! {
        outcome = write(&producer, args.load, &slowest) => outcome,
        outcome = resizing => outcome,
    }
}

/// Each record's time counts from when it was due, so a producer that is held up hides nothing.
async fn write(producer: &Producer, load: ByteSize, slowest: &Cell<Duration>) -> Result<()> {
    let per_step =
        (load.as_u64() as f64 * STEP.as_secs_f64() / RECORD_BYTES as f64).ceil() as usize;
    let value = Bytes::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(RECORD_BYTES));
    let (sent, mut deliveries) = tokio::sync::mpsc::unbounded_channel();
    let sending = async {
        let mut steps = tokio::time::interval(STEP);
        loop {
            let due = steps.tick().await;
            for _ in 0..per_step {
                let record = Record::new(value.clone()).key(fastrand::u16(..).to_string());
                sent.send((due, producer.send(record).await?))?;
            }
        }
    };
    let timing = stream::poll_fn(|cx| deliveries.poll_recv(cx))
        .map(Ok)
        .try_for_each(
            async |(due, delivery): (tokio::time::Instant, millrace_client::Delivery)| {
                delivery.await?;
                slowest.update(|it| it.max(due.elapsed()));
                anyhow::Ok(())
            },
        );
    tokio::select! {
        outcome = sending => outcome,
        outcome = timing => outcome,
    }
}
