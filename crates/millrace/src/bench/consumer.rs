//! One consumer of a run: reads its share of the partitions to their ends, and times and checks each record.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use millrace_client::{Client, Error, Offset, Reader, StartAt};

use super::Shape;
use super::check::{Check, Faults};
use super::load::{Load, Total};

/// Opens the partitions of the consumer at `index`.
pub async fn open(
    client: Client,
    topic: &str,
    shape: Shape,
    index: u16,
) -> Result<Vec<(u32, Reader)>, Error> {
    let partitions = (index.into()..shape.partitions).step_by(shape.consumers.into());
    let readers = partitions.map(async |partition| {
        Ok((
            partition,
            client.reader(topic, partition, StartAt::Offset(0)).await?,
        ))
    });
    try_join_all(readers).await
}

pub async fn run(load: Arc<Load>, readers: Vec<(u32, Reader)>) -> Result<Faults> {
    let reading: FuturesUnordered<_> = readers
        .into_iter()
        .map(|(partition, reader)| read_all(&load, partition, reader))
        .collect();
    Ok(reading.try_collect::<Vec<_>>().await?.into_iter().sum())
}

async fn read_all(load: &Load, partition: u32, mut reader: Reader) -> Result<Faults> {
    let mut checks = vec![Check::default(); load.shape.producers.into()];
    let mut damaged = 0;
    let total = loop {
        let position = reader.position();
        let record = tokio::select! {
            biased;
            record = reader.next() => record.with_context(|| format!("cannot read partition {partition}"))?,
            total = no_more(load, partition, position) => break total,
        };
        let label = load
            .payloads
            .recognize(record.key.as_deref(), record.value.as_deref());
        match label
            .filter(|label| label.partition == partition && label.producer < load.shape.producers)
        {
            Some(label) => {
                checks[usize::from(label.producer)].saw(label.number);
                load.consumed.record(label.due, load.started.elapsed());
            }
            None => damaged += 1,
        }
    };
    let verdicts = checks
        .into_iter()
        .zip(&total.acknowledged)
        .map(|(check, &count)| check.finish(count));
    Ok(verdicts
        .chain([Faults {
            damaged,
            ..Faults::default()
        }])
        .sum())
}

/// Resolves when nothing more is to be expected at `position`.
async fn no_more(load: &Load, partition: u32, position: Offset) -> &Total {
    let total = &load.totals.wait().await[partition as usize];
    if position < total.end_offset {
        tokio::time::sleep(load.timeout).await;
        eprintln!(
            "warning: partition {partition} ends at offset {}, but offset {position} did not arrive within {:?}; the rest counts as lost",
            total.end_offset, load.timeout
        );
    }
    total
}
