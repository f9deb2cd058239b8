//! `millrace produce`.

mod input;
mod json;
mod ledger;

use std::io::{self, IsTerminal};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, anyhow, bail};
use futures_util::FutureExt;
use millrace_client::{Compression, Delivery, Producer, ProducerOptions, Stored};
use tokio::io::{AsyncWriteExt, BufWriter, Stdout};
use tokio::sync::mpsc;
use tokio::task::unconstrained;
use tokio_util::sync::CancellationToken;

use self::input::{Entry, Format, Input};
use self::ledger::{Fate, Ledger};
use crate::client_args::ClientArgs;
use crate::terminal::{self, counted, key_value};
use crate::usage::Usage;

/// The most lines that are sent and not yet accounted for.
const MAX_LINES_IN_FLIGHT: usize = 65_536;

/// Write records from a file or standard input
///
/// It exits with status 0 only when every record is acknowledged. Otherwise it says which lines are stored and which
/// are in doubt.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  echo 'user-1:hello' | millrace produce email.send --key-separator :"
)]
pub struct Args {
    /// The topic
    topic: String,
    /// The file to read [default: standard input]
    file: Option<PathBuf>,
    /// How the input is cut into records
    #[arg(long, value_enum, ignore_case = true, default_value = "lines")]
    format: Format,
    /// Take what comes before the first SEP in each line as its key; \t is a tab
    #[arg(long, value_name = "SEP", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// A header for every record; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    header: Vec<(String, String)>,
    /// Send every record to this partition, whatever its key
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// Send each record to the partition that its JSON names, unless a resize has moved its key since
    #[arg(long, conflicts_with = "partition")]
    keep_partition: bool,
    /// Where records without a key go
    #[arg(long, value_enum, ignore_case = true, default_value = "sticky")]
    partitioner: Partitioner,
    /// How batches are compressed: none, lz4, zstd, gzip or snappy
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compression: Compression,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Partitioner {
    /// A batch to one partition, then on to the next
    Sticky,
    /// One record to each partition in turn
    RoundRobin,
}

pub async fn run(args: Args, options: &ClientArgs) -> anyhow::Result<()> {
    terminal::show_warnings();
    if args.key_separator.is_some() && args.format != Format::Lines {
        bail!(Usage(
            "--key-separator splits lines, so it needs --format lines".into()
        ));
    }
    if args.keep_partition && args.format != Format::Jsonl {
        bail!(Usage(
            "--keep-partition reads each record's partition from JSON, so it needs --format jsonl"
                .into()
        ));
    }
    let file = args.file.as_deref().filter(|path| *path != "-");
    let separator = args.key_separator.as_ref();
    let separator = separator.map(|text| text.replace(r"\t", "\t"));
    let input = Input::open(file, args.format, separator)?;
    let partitioner = match args.partitioner {
        Partitioner::Sticky => millrace_client::Partitioner::Sticky,
        Partitioner::RoundRobin => millrace_client::Partitioner::RoundRobin,
    };
    let settings = ProducerOptions::default()
        .partitioner(partitioner)
        .compression(args.compression);
    let producer = options.client()?.producer(&args.topic, settings).await;
    let producer = producer.map_err(|error| anyhow!("{error}\n  nothing was stored"))?;
    if file.is_none() && io::stdin().is_terminal() {
        eprintln!("Type records, and end with Ctrl-D.");
    }

    let stop = terminal::stop_on_signal()?;
    let (sent, deliveries) = mpsc::channel(MAX_LINES_IN_FLIGHT);
    let mut ledger = Ledger::default();
    let (sending, settling) = tokio::join!(
        stop.run_until_cancelled(send(&args, input, &producer, sent)),
        settle(deliveries, &mut ledger, &stop, options.json),
    );
    let sending = sending.unwrap_or_else(|| Err(anyhow!("stopped before the end of the input")));
    if let Err(error) = settling.and(sending) {
        bail!("{error:#}\n{ledger}");
    }
    if io::stderr().is_terminal() && !options.json {
        eprintln!(
            "Stored {} in topic {:?}.",
            counted(ledger.stored, "record"),
            args.topic
        );
    }
    Ok(())
}

async fn send(
    args: &Args,
    input: Input,
    producer: &Producer,
    sent: mpsc::Sender<(RangeInclusive<u64>, Delivery)>,
) -> anyhow::Result<()> {
    let mut chunks = input.read_ahead();
    while let Some(chunk) = chunks.recv().await {
        for entry in chunk {
            let entry = entry?;
            let lines = entry.lines.clone();
            // The permit comes first, so that stopping cannot leave a record sent but unaccounted for.
            let permit = sent.reserve().await?;
            let delivery = send_entry(args, entry, producer).await;
            let delivery = delivery.with_context(|| format!("line {}", lines.start()))?;
            permit.send((lines, delivery));
        }
    }
    Ok(())
}

async fn send_entry(args: &Args, entry: Entry, producer: &Producer) -> anyhow::Result<Delivery> {
    let mut record = entry.record;
    for (key, value) in &args.header {
        record = record.header(key, value.clone());
    }
    let partition = if args.keep_partition {
        let advice = r#"it has no "partition"; add one, or leave out --keep-partition"#;
        let named = entry.origin.partition.context(advice)?;
        // A record from before a resize must join its key's later ones, or the copy would have them in no order.
        let has_moved = entry.origin.before_resize
            && (record.key.is_some() || named >= producer.partition_count());
        (!has_moved).then_some(named)
    } else {
        args.partition
    };
    Ok(match partition {
        Some(partition) => producer.send_to(partition, record).await?,
        None => producer.send(record).await?,
    })
}

/// Waits for every line that was sent. The first failure stops the sending, and is returned.
async fn settle(
    mut deliveries: mpsc::Receiver<(RangeInclusive<u64>, Delivery)>,
    ledger: &mut Ledger,
    stop: &CancellationToken,
    as_json: bool,
) -> anyhow::Result<()> {
    let mut receipts = Receipts {
        out: as_json.then(|| BufWriter::new(tokio::io::stdout())),
        stop,
        failure: None,
    };
    let mut failure = None;
    while let Some((lines, delivery)) = receipts.flush_before(deliveries.recv()).await {
        let line = *lines.start();
        match receipts.flush_before(delivery).await {
            Ok(stored) => {
                ledger.note(&lines, Fate::Stored);
                receipts.print(line, stored).await;
            }
            Err(error) => {
                let fate = match error.outcome_unknown() {
                    true => Fate::InDoubt,
                    false => Fate::NotStored,
                };
                ledger.note(&lines, fate);
                failure.get_or_insert_with(|| anyhow!("line {line}: {error}"));
                stop.cancel();
            }
        }
    }
    receipts.flush().await;
    failure.or(receipts.failure).map_or(Ok(()), Err)
}

/// The lines that `--json` prints. If they cannot be written the sending stops, but the accounting goes on.
struct Receipts<'a> {
    out: Option<BufWriter<Stdout>>,
    stop: &'a CancellationToken,
    failure: Option<anyhow::Error>,
}

impl Receipts<'_> {
    async fn print(&mut self, line: u64, stored: Stored) {
        let partition = stored.partition;
        let offset = stored.offset;
        if let Some(out) = &mut self.out {
            let text =
                format!("{{\"line\":{line},\"partition\":{partition},\"offset\":{offset}}}\n");
            let written = out.write_all(text.as_bytes()).await;
            self.check(written);
        }
    }

    async fn flush(&mut self) {
        if let Some(out) = &mut self.out {
            let flushed = out.flush().await;
            self.check(flushed);
        }
    }

    /// Awaits `next`, and flushes first if that means waiting.
    async fn flush_before<T>(&mut self, next: impl Future<Output = T>) -> T {
        let mut next = pin!(next);
        if let Some(ready) = unconstrained(&mut next).now_or_never() {
            return ready;
        }
        self.flush().await;
        next.await
    }

    fn check(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.out = None;
            self.stop.cancel();
            if error.kind() != io::ErrorKind::BrokenPipe {
                self.failure = Some(anyhow!("cannot write to standard output: {error}"));
            }
        }
    }
}
