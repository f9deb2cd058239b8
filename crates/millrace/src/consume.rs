//! `millrace consume`. With `--group` it goes on in `member`.

mod args;
mod member;
mod output;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use anyhow::ensure;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use millrace_client::{Client, Error, Offset, PartitionOffset, StartAt, Step, StoredRecord};
use tokio_util::sync::CancellationToken;

pub use self::args::Args;
use self::output::{Output, out_of_time, output_closed};
use crate::client_args::ClientArgs;
use crate::{place, terminal};

/// Once a topic's partitions have not all answered, each is asked alone, for this long and so many at once.
const SECOND_TRY: Duration = Duration::from_secs(5);
const CONCURRENT_SEARCHES: usize = 64;

type Records = BoxStream<'static, Result<StoredRecord, Error>>;
/// Each partition's start and end.
type Places = Vec<(PartitionOffset, PartitionOffset)>;
/// Offsets, by partition.
type Spans = HashMap<u32, Range<Offset>>;

pub async fn run(args: Args, options: &ClientArgs) -> anyhow::Result<()> {
    terminal::show_warnings();
    let stop = terminal::stop_on_signal()?;
    if let Some(group) = &args.member.group {
        return member::run(group, &args, options, &stop).await;
    }
    tokio::select! {
        result = consume(&args, options, &stop) => result,
        () = out_of_time(&stop) => Ok(()),
        Ok(()) = output_closed() => Ok(()),
    }
}

async fn consume(
    args: &Args,
    options: &ClientArgs,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let client = args.client(options)?;
    let mut topics = Vec::new();
    let mut output = Output::new(options.json);
    for topic in BTreeSet::from_iter(&args.topics) {
        topics.push(open(&client, topic, args, &mut output).await?);
    }
    let (topics, omissions): (Vec<_>, Vec<_>) = topics.into_iter().unzip();
    let omissions = stream::iter(omissions.into_iter().flatten().map(Err));
    let mut records = stream::select_all(topics)
        .chain(omissions)
        .take(args.count.unwrap_or(usize::MAX));
    while let Some(mut next) = stop.run_until_cancelled(records.next()).await {
        // The end of the records, or an error, is acted on only after the records before it are written.
        let end = loop {
            match next {
                Some(Ok(record)) => output.push(&record)?,
                Some(Err(error)) => break Some(Err(error.into())),
                None => break Some(Ok(())),
            }
            let waiting = output.has_space().then(|| records.next().now_or_never());
            let Some(waiting) = waiting.flatten() else {
                break None;
            };
            next = waiting;
        };
        output.flush().await?;
        if let Some(end) = end {
            return end;
        }
    }
    Ok(())
}

/// The records, and why some partition is left out, if one is.
async fn open(
    client: &Client,
    topic: &str,
    args: &Args,
    output: &mut Output,
) -> anyhow::Result<(Records, Option<Error>)> {
    let mut spans = None;
    let mut omission = None;
    if args.until_end {
        let (places, failure) = places(client, topic, args).await?;
        (spans, omission) = (Some(to_spans(topic, args, places)?), failure);
    }
    let steps = match args.partition {
        Some(partition) => {
            let reader = client.reader(topic, partition, args.from).await?;
            stream::unfold(reader, |mut reader| async {
                Some((reader.step().await, reader))
            })
            .boxed()
        }
        None => {
            let reader = client.topic_reader(topic, args.from).await?;
            if let Some(last) = reader.barriers().last() {
                output.last_barriers.insert(topic.into(), last.into());
            }
            if let Some(spans) = &mut spans {
                stop_at_barriers(topic, spans, reader.barriers());
            }
            stream::unfold(reader, |mut reader| async {
                Some((reader.step().await, reader))
            })
            .boxed()
        }
    };
    let ends = spans.map(|spans| {
        let unread = spans.into_iter().filter(|(_, span)| !span.is_empty());
        unread
            .map(|(partition, span)| (partition, span.end))
            .collect()
    });
    Ok((until(steps, ends), omission))
}

/// Where to start and end in each partition. If only some partitions answer, it returns their places and the failure.
async fn places(
    client: &Client,
    topic: &str,
    args: &Args,
) -> Result<(Places, Option<Error>), Error> {
    let find = async |client: &Client, partition| {
        let admin = client.admin();
        let ends = place::find(&admin, topic, partition, StartAt::End).await?;
        let starts = place::find(&admin, topic, partition, args.from).await?;
        Ok::<Places, Error>(starts.into_iter().zip(ends).collect())
    };
    let failure = match find(client, args.partition).await {
        Err(error) if error.is_retriable() && args.partition.is_none() => error,
        found => return Ok((found?, None)),
    };
    let hasty = client.clone().with_timeout(SECOND_TRY);
    let Ok(described) = hasty.admin().describe_topic(topic).await else {
        return Err(failure);
    };
    let led = described.partitions.iter().filter(|it| it.leader.is_some());
    let each = stream::iter(led).map(|it| find(&hasty, Some(it.id)));
    let found: Vec<_> = each.buffer_unordered(CONCURRENT_SEARCHES).collect().await;
    let places = Places::from_iter(found.into_iter().flatten().flatten());
    match places.len() {
        0 => Err(failure),
        count => Ok((
            places,
            (count < described.partitions.len()).then_some(failure),
        )),
    }
}

/// The offsets that each partition has to be read.
fn to_spans(topic: &str, args: &Args, places: Places) -> anyhow::Result<Spans> {
    let mut spans = Spans::new();
    for (start, end) in places {
        let partition = end.partition;
        let start = start.offset;
        let end = end.offset;
        ensure!(
            !matches!(args.from, StartAt::Offset(offset) if offset > end),
            "offset {start} is out of range: partition {partition} of topic {topic:?} ends at {end}; give a lower --from, or another --partition"
        );
        spans.insert(partition, start..end);
    }
    Ok(spans)
}

/// Ends every partition at the first resize that one of them does not reach, as behind an open transaction.
fn stop_at_barriers<'a>(
    topic: &str,
    spans: &mut Spans,
    resizes: impl Iterator<Item = &'a [Offset]>,
) {
    let is_reached = |barriers: &&[Offset]| {
        let mut each = (0..).zip(*barriers);
        each.all(|(partition, &barrier)| spans.get(&partition).is_none_or(|it| it.end >= barrier))
    };
    let mut omits = false;
    for barriers in Vec::from_iter(resizes.skip_while(is_reached)) {
        for (partition, &barrier) in (0..).zip(barriers) {
            if let Some(span) = spans.get_mut(&partition).filter(|it| it.end > barrier) {
                (span.end, omits) = (barrier, true);
            }
        }
    }
    if omits {
        eprintln!(
            "warning: topic {topic:?} is read only up to a resize, because a transaction from before that is still open; see `millrace transaction list`"
        );
    }
}

/// The records. With `ends` it passes over what lies beyond them, and finishes once every partition has reached its own.
fn until(
    steps: BoxStream<'static, Result<Step, Error>>,
    ends: Option<HashMap<u32, Offset>>,
) -> Records {
    let bounded = stream::unfold((steps, ends), |(mut steps, mut ends)| async {
        while ends.as_ref().is_none_or(|ends| !ends.is_empty()) {
            let (partition, position, mut record) = match steps.next().await? {
                Ok(Step::Record(record)) => (record.partition, record.offset + 1, Some(record)),
                Ok(Step::Reached(partition, position)) => (partition, position, None),
                Err(error) => return Some((Err(error), (steps, ends))),
            };
            if let Some(ends) = &mut ends {
                let end = ends.get(&partition).copied().unwrap_or(0);
                record.take_if(|record| record.offset >= end);
                if position >= end {
                    ends.remove(&partition);
                }
            }
            if let Some(record) = record {
                return Some((Ok(record), (steps, ends)));
            }
        }
        None
    });
    bounded.boxed()
}
