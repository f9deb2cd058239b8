//! What a broker for one test costs.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use futures_util::future::try_join_all;
use millrace_client::{Client, ProducerOptions, Record};
use millrace_testkit::Child;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{MILLRACE, median};

/// Start `dev --ephemeral` and write a record, first one broker at a time and then many at once
#[derive(clap::Args)]
#[command(after_help = "Example:\n  cargo bench --bench scenarios -- ephemeral --together 100")]
pub struct Args {
    /// How many to start one at a time
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How many to start at once
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    together: u32,
}

pub async fn run(args: Args, dir: &Path) -> Result<()> {
    println!(
        "| At once | First write after, ms: median / worst | Memory, MiB | Disk, MiB |\n| --- | --- | --- | --- |"
    );
    for (rounds, count) in [(args.rounds, 1), (1, args.together)] {
        let mut times = Vec::new();
        let (mut memory, mut disk) = (0, 0);
        for _ in 0..rounds {
            let mut brokers = try_join_all((0..count).map(|_| Broker::start(dir))).await?;
            disk = disk.max(occupied(dir)? / u64::from(count));
            for broker in &mut brokers {
                times.push(broker.first_write_ms);
                memory =
                    memory.max(peak_memory(broker.dev.0.id().into())? + peak_memory(broker.node)?);
                kill_process(Pid::from_child(&broker.dev.0), Signal::TERM)?;
                broker.dev.0.wait()?;
            }
        }
        let worst = times.iter().copied().fold(0.0, f64::max);
        let [memory, disk] = [memory, disk].map(|bytes| ByteSize(bytes).as_mib());
        println!(
            "| {count} | {:.0} / {worst:.0} | {memory:.1} | {disk:.1} |",
            median(times)
        );
    }
    Ok(())
}

struct Broker {
    dev: Child,
    /// The node's process id.
    node: u64,
    first_write_ms: f64,
}

impl Broker {
    async fn start(dir: &Path) -> Result<Self> {
        let began = Instant::now();
        let mut command = Command::new(MILLRACE);
        command.args(["dev", "--ephemeral", "--topic", "orders", "--json"]);
        let mut dev = Child(command.env("TMPDIR", dir).stdout(Stdio::piped()).spawn()?);
        let output = BufReader::new(dev.0.stdout.take().context("no pipe")?);
        let line = tokio::task::spawn_blocking(|| output.lines().next()).await?;
        let line: Value = serde_json::from_str(&line.context("`dev` has printed nothing")??)?;
        let client = Client::new(line["servers"].as_str());
        let producer = client
            .producer("orders", ProducerOptions::default())
            .await?;
        producer.send(Record::new("tea")).await?.await?;
        Ok(Self {
            dev,
            node: line["nodes"][0]["pid"].as_u64().context("no pid")?,
            first_write_ms: began.elapsed().as_secs_f64() * 1e3,
        })
    }
}

fn peak_memory(pid: u64) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let mut words = status.split_whitespace().skip_while(|&it| it != "VmHWM:");
    Ok(words.nth(1).context("no VmHWM")?.parse::<u64>()? * 1024)
}

/// The blocks that a file, or a folder with all that it holds, takes on the disk.
fn occupied(path: &Path) -> Result<u64> {
    let own = path.metadata().map_or(0, |it| it.blocks() * 512);
    let entries = path.read_dir().into_iter().flatten();
    Ok(own
        + entries
            .map(|it| occupied(&it?.path()))
            .sum::<Result<u64>>()?)
}
