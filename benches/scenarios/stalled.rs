//! What a crowd of consumers that stop reading costs a node, and a consumer that goes on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::topic_service_client::TopicServiceClient;
use millrace_proto::v1::{CreateTopicRequest, ProduceRequest, Record};

use crate::readers::{Node, Protocol, TOPIC};
use crate::support::Cluster;

const RECORD_BYTES: u64 = 1000;
const BATCH_RECORDS: u64 = 1000;
/// How long a node is given to return its memory.
const SETTLING: Duration = Duration::from_secs(8);
const CASES: [(&str, Protocol, usize); 5] = [
    ("kafka", Protocol::Kafka, 1),
    ("fetch", Protocol::Fetch, 1),
    ("fetch-6", Protocol::Fetch, 6),
    ("consume", Protocol::Consume, 1),
    ("consume-6", Protocol::Consume, 6),
];

/// Have many consumers ask one node for a backlog and read none of it, while one more reads it again and again
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo bench --bench scenarios -- stalled --connections 1000 kafka fetch-6"
)]
pub struct Args {
    /// How the crowd reads, and with -6, that each connection has six streams [default: all]
    #[arg(value_parser = CASES.map(|(name, ..)| name))]
    cases: Vec<String>,
    /// The crowd's connections
    #[arg(long, default_value_t = 1000)]
    connections: usize,
    /// The backlog's size
    #[arg(long, default_value = "256MiB")]
    backlog: ByteSize,
    /// What a stalled gRPC client takes in for each stream
    #[arg(long, default_value = "256KiB")]
    window: ByteSize,
    /// How long the live consumer reads alone, and then beside the crowd
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let (current, maximum) = (files.maximum, files.maximum);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current, maximum },
    )?;
    for (name, protocol, streams) in CASES {
        if args.cases.is_empty() || args.cases.iter().any(|case| case == name) {
            println!("{name}: {}", measure(&args, dir, protocol, streams).await?);
        }
    }
    Ok(())
}

async fn measure(args: &Args, dir: &Path, protocol: Protocol, streams: usize) -> Result<String> {
    let cluster = Cluster::of(dir, 1).await?;
    let (process, node) = (
        cluster.node(1)?,
        Node {
            grpc: cluster.address(1),
            kafka: cluster.kafka_address(1),
        },
    );
    let end = write_backlog(&node, args.backlog).await?;
    let megabytes_per_second = async || {
        let (started, mut records) = (Instant::now(), 0);
        while started.elapsed() < args.duration {
            node.read(protocol, end).await?;
            records += end;
        }
        anyhow::Ok((records * RECORD_BYTES) as f64 / 1e6 / started.elapsed().as_secs_f64())
    };
    let alone = megabytes_per_second().await?;
    let before = process.memory()?;
    process.reset_peak()?;
    let crowd = stream::iter(0..args.connections)
        .map(|_| node.stall(protocol, streams, args.window.as_u64() as u32))
        .buffer_unordered(32);
    let crowd: Vec<_> = crowd.try_collect().await?;
    let beside = megabytes_per_second().await?;
    drop(crowd);
    tokio::time::sleep(SETTLING).await;
    Ok(format!(
        "memory {before} before, {} at the peak, {} after; {alone:.0} MB/s alone, {beside:.0} MB/s beside the crowd ({:.0}%)",
        process.peak_memory()?,
        process.memory()?,
        100.0 * beside / alone
    ))
}

/// Returns the backlog's end.
async fn write_backlog(node: &Node, size: ByteSize) -> Result<u64> {
    let address = format!("http://{}", node.grpc);
    let topic = CreateTopicRequest {
        name: TOPIC.into(),
        partition_count: 1,
        ..Default::default()
    };
    let mut topics = TopicServiceClient::connect(address.clone()).await?;
    topics.create_topic(topic).await?;
    let record = Record {
        value: Some(vec![7; RECORD_BYTES as usize].into()),
        ..Record::default()
    };
    let request = ProduceRequest {
        topic: TOPIC.into(),
        records: vec![record; BATCH_RECORDS as usize],
        ..Default::default()
    };
    let batches = size.as_u64() / (BATCH_RECORDS * RECORD_BYTES);
    ensure!(batches > 0, "give a --backlog of at least 1MB");
    let mut records = RecordServiceClient::connect(address).await?;
    for _ in 0..batches {
        records.produce(request.clone()).await?;
    }
    Ok(batches * BATCH_RECORDS)
}
