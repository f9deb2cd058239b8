//! How long a small compressed write takes while other connections send batches that expand hugely.

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::{ByteSize, MIB};
use futures_util::future::try_join_all;
use millrace_client::NewTopic;
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::{self, produce_result};
use millrace_record::{BatchBuilder, Compression, Record, now_ms};
use tonic::transport::Channel;

use crate::support::{Cluster, median};

const TOPIC: &str = "compressed";

/// Time small writes in each codec, alone and beside connections that send huge gzip batches
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- compressed --connections 8")]
pub struct Args {
    /// How many connections send huge batches
    #[arg(long, default_value_t = 8)]
    connections: usize,
    /// What each huge batch expands to
    #[arg(long, default_value = "60MiB")]
    huge: ByteSize,
    /// How long the small writes are timed, alone and then beside the others
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    let cluster = Cluster::of(dir, 1).await?;
    let topic = NewTopic::new(TOPIC).partitions(1);
    cluster.client().admin().create_topic(topic).await?;
    let address = format!("http://{}", cluster.address(1));
    println!(
        "alone: {}",
        time_small_writes(&address, args.duration).await?
    );

    let huge = request(args.huge.as_u64() / MIB, MIB as usize, Compression::Gzip);
    let crowd = try_join_all((0..args.connections).map(|_| keep_writing(&address, &huge)));
    tokio::select! {
        Err(failure) = crowd => return Err(failure),
        times = time_small_writes(&address, args.duration) => println!("beside huge batches: {}", times?),
    }
    Ok(())
}

/// One batch of `count` records that compress well.
fn request(count: u64, record_bytes: usize, codec: Compression) -> v1::ProduceRequest {
    let record = Record {
        value: Some(vec![b'x'; record_bytes].into()),
        timestamp: now_ms(),
        ..Record::default()
    };
    let mut builder = BatchBuilder::default();
    (0..count).for_each(|_| builder.push(&record));
    let batch = v1::PartitionBatch {
        partition: 0,
        batch: builder.finish(codec, None).into_bytes(),
    };
    v1::ProduceRequest {
        topic: TOPIC.into(),
        batches: vec![batch],
        ..Default::default()
    }
}

async fn write(
    records: &mut RecordServiceClient<Channel>,
    request: &v1::ProduceRequest,
) -> Result<()> {
    let response = records.produce(request.clone()).await?.into_inner();
    let result = &response.results[0].result;
    let is_stored = matches!(result, Some(produce_result::Result::BaseOffset(_)));
    ensure!(is_stored, "a write has failed: {result:?}");
    Ok(())
}

async fn keep_writing(address: &str, request: &v1::ProduceRequest) -> Result<Infallible> {
    let mut records = RecordServiceClient::connect(address.to_owned()).await?;
    loop {
        write(&mut records, request).await?;
    }
}

/// Writes in each codec in turn, one write at a time, and lists the median times.
async fn time_small_writes(address: &str, duration: Duration) -> Result<String> {
    let mut records = RecordServiceClient::connect(address.to_owned()).await?;
    let mut codecs = Compression::ALL.map(|codec| (codec, request(10, 100, codec), Vec::new()));
    let started = Instant::now();
    while started.elapsed() < duration {
        for (_, request, times_ms) in &mut codecs {
            let sent = Instant::now();
            write(&mut records, request).await?;
            times_ms.push(sent.elapsed().as_secs_f64() * 1e3);
        }
    }
    let medians =
        codecs.map(|(codec, _, times_ms)| format!("{} {:.2} ms", codec.name(), median(times_ms)));
    Ok(medians.join(", "))
}
