//! Writing a file of keyed JSON lines to a topic and reading it back: in each codec, in each format, and with TLS.

use std::fmt::Write;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_client::{Compression, ProducerOptions, Record, StartAt};
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::{self, produce_result};
use tonic::transport::Channel;

use crate::bench::{Bench, timed};
use crate::sheet::Interface::{Cli, Http, Kafka, Rust, Stubs};

const PARTITIONS: u32 = 6;
const FILE: &str = "lines.txt";
/// What a program on stubs puts in a request, and how many requests it has in flight.
const REQUEST_RECORDS: usize = 2000;
const IN_FLIGHT: usize = 4;

/// Keys and values of about 200 bytes together, which are also in [`FILE`] with a tab between them.
pub struct Lines(Vec<(Bytes, Bytes)>);

impl Lines {
    pub fn generate(bench: &Bench, count: u32, keys: u32) -> Result<Self> {
        let (mut random, mut text) = (fastrand::Rng::with_seed(7), String::new());
        for number in 0..count {
            let (user, trace) = (number % keys, random.u128(..));
            let (item, micros) = (random.u32(..100_000), random.u32(50..900_000));
            let status = [200, 200, 200, 304, 404, 503][random.usize(..6)];
            writeln!(
                text,
                "user-{user}\t{{\"request\":{number},\"trace\":\"{trace:032x}\",\"method\":\"GET\",\"path\":\"/catalogue/items/{item}\",\"status\":{status},\"micros\":{micros},\"agent\":\"shop/4.2 (Linux; x86_64)\"}}"
            )?;
        }
        fs::write(bench.dir.join(FILE), &text)?;
        let all = Bytes::from(text);
        let pairs = str::from_utf8(&all)?
            .lines()
            .flat_map(|it| it.split_once('\t'));
        let shared = |part: &str| all.slice_ref(part.as_bytes());
        let pairs = pairs.map(|(key, value)| (shared(key), shared(value)));
        Ok(Self(pairs.collect()))
    }

    pub async fn write(&self, bench: &Bench<'_>, topic: &str, codec: Compression) -> Result<()> {
        let options = ProducerOptions::default().compression(codec);
        let producer = bench.client.producer(topic, options).await?;
        for (key, value) in &self.0 {
            let record = Record::new(value.clone()).key(key.clone());
            producer.send(record).await?;
        }
        Ok(producer.close().await?)
    }

    async fn write_by_stubs(&self, bench: &Bench<'_>, topic: &str) -> Result<()> {
        let stubs = stubs(bench).await?;
        let send = async |pairs: &[(Bytes, Bytes)]| {
            let records = pairs.iter().map(|(key, value)| v1::Record {
                key: Some(key.clone()),
                value: Some(value.clone()),
                ..Default::default()
            });
            let request = v1::ProduceRequest {
                topic: topic.into(),
                records: records.collect(),
                ..Default::default()
            };
            for it in stubs.clone().produce(request).await?.into_inner().results {
                let is_stored = matches!(it.result, Some(produce_result::Result::BaseOffset(_)));
                ensure!(is_stored, "a write has failed: {it:?}");
            }
            Ok(())
        };
        let requests = stream::iter(self.0.chunks(REQUEST_RECORDS)).map(send);
        requests.buffered(IN_FLIGHT).try_collect().await
    }
}

async fn stubs(bench: &Bench<'_>) -> Result<RecordServiceClient<Channel>> {
    Ok(RecordServiceClient::connect(format!("http://{}", bench.cluster.address(1))).await?)
}

async fn read(bench: &Bench<'_>, topic: &str, count: u32) -> Result<()> {
    let mut reader = bench.client.topic_reader(topic, StartAt::Start).await?;
    for _ in 0..count {
        reader.next().await?;
    }
    Ok(())
}

/// Reads all partitions at once, through one node, and returns how many records they have.
pub async fn read_by_stubs(bench: &Bench<'_>, topic: &str) -> Result<u32> {
    let stubs = stubs(bench).await?;
    let partitions = bench.admin.describe_topic(topic).await?.partitions;
    let readers = partitions.iter().map(async |partition| {
        let (mut offset, mut count) = (0, 0);
        while Some(offset) < partition.end_offset {
            let request = v1::FetchRequest {
                topic: topic.into(),
                partition: partition.id,
                offset,
                ..Default::default()
            };
            let response = stubs.clone().fetch(request).await?.into_inner();
            offset = response.next_offset;
            count += response.records.len() as u32;
        }
        anyhow::Ok(count)
    });
    Ok(try_join_all(readers).await?.into_iter().sum())
}

/// Times a read of a whole topic through each interface, and of one page of it through HTTP.
pub async fn time_reads(bench: &Bench<'_>, task: &str, topic: &str, count: u32) -> Result<()> {
    let by_client = async || timed(read(bench, topic, count)).await;
    bench.repeat(task, Rust, by_client).await?;
    if bench.cluster.lock().is_none() {
        let by_stubs = async || timed(read_by_stubs(bench, topic)).await;
        bench.repeat(task, Stubs, by_stubs).await?;
    }
    let order = format!("do=read topic={topic} records={count}");
    bench
        .repeat(task, Kafka, async || bench.kafka(&order))
        .await?;
    let words = format!("consume {topic} --until-end");
    bench.repeat(task, Cli, async || bench.cli(&words)).await?;
    let path = format!("/api/records?topic={topic}&partition=0");
    bench.repeat(task, Http, async || bench.http(&path)).await
}

async fn write_and_read(
    bench: &Bench<'_>,
    lines: &Lines,
    codec: Compression,
    label: &str,
) -> Result<()> {
    let (name, count) = (codec.name(), lines.0.len() as u32);
    let (task, sink) = (
        &format!("Write {count} lines, {label}"),
        &format!("{name}-sink"),
    );
    bench.create(sink, PARTITIONS).await?;
    let by_client = async || timed(lines.write(bench, sink, codec)).await;
    bench.repeat(task, Rust, by_client).await?;
    // A program on stubs sends records, and not compressed batches.
    if codec == Compression::None && bench.cluster.lock().is_none() {
        let by_stubs = async || timed(lines.write_by_stubs(bench, sink)).await;
        bench.repeat(task, Stubs, by_stubs).await?;
    }
    let file = bench.dir.join(FILE);
    let order = format!("do=write topic={sink} codec={name} file={}", file.display());
    bench
        .repeat(task, Kafka, async || bench.kafka(&order))
        .await?;
    let words = format!("produce {sink} {FILE} --key-separator \\t --compression {name}");
    bench.repeat(task, Cli, async || bench.cli(&words)).await?;
    bench.admin.delete_topic(sink).await?;

    bench.create(name, PARTITIONS).await?;
    lines.write(bench, name, codec).await?;
    time_reads(bench, &format!("Read {count} lines, {label}"), name, count).await
}

pub async fn codecs(bench: &Bench<'_>, count: u32) -> Result<()> {
    let lines = Lines::generate(bench, count, count)?;
    for codec in Compression::ALL {
        write_and_read(bench, &lines, codec, codec.name()).await?;
    }
    Ok(())
}

pub async fn tls(bench: &Bench<'_>, count: u32) -> Result<()> {
    let lines = Lines::generate(bench, count, count)?;
    write_and_read(bench, &lines, Compression::None, "with TLS and a login").await
}

/// What only the command line has.
pub async fn formats(bench: &Bench<'_>, count: u32) -> Result<()> {
    let lines = Lines::generate(bench, count, count)?;
    bench.create("source", PARTITIONS).await?;
    bench.create("sink", PARTITIONS).await?;
    lines.write(bench, "source", Compression::None).await?;
    let mut dump = bench.cluster.command();
    dump.args(["consume", "source", "--until-end", "--json"]);
    let dumped = dump.stdout(fs::File::create(bench.dir.join("lines.json"))?);
    ensure!(dumped.status()?.success(), "the topic cannot be read");

    let mut round = 0;
    let mut run = |words: &str| -> Result<Duration> {
        round += 1;
        bench.cli(&words.replace("GROUP", &format!("group-{round}")))
    };
    for (task, words) in [
        ("without keys", "produce sink lines.txt"),
        ("with receipts", "produce sink lines.txt --json"),
        ("as JSON", "produce sink lines.json --format jsonl"),
        ("as JSON", "consume source --until-end --json"),
        ("in a group", "consume source --until-end --group GROUP"),
    ] {
        let verb = if words.starts_with("produce") {
            "Write"
        } else {
            "Read"
        };
        let task = format!("{verb} {count} lines, {task}");
        bench.repeat(&task, Cli, async || run(words)).await?;
    }
    Ok(())
}
