//! Pages of records for the browser, and test records from it.

use std::ops::Range;
use std::time::Duration;

use axum::extract::Query;
use axum::{Extension, Json};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use millrace_broker::{
    Access, Caller, Error, Isolation, Payload, Pipelining, Portion, Records, Resource, Right,
    Target, TopicName, Write, record_size,
};
use millrace_record::{Offset, Record, now_ms};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::reply::Reply;

const PAGE_RECORDS: usize = 50;
const PAGE_BYTES: u32 = 2 << 20;
/// How much is shown of a key or a value, of a header's name, and how many headers.
const SHOWN_BYTES: usize = 64 << 10;
const SHOWN_NAME_BYTES: usize = 256;
const SHOWN_HEADERS: usize = 64;
const TAIL_WAIT: Duration = Duration::from_secs(10);

/// A page begins at `offset`, or at `time`, or else shortly before `before` or the end.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Page {
    topic: String,
    partition: u32,
    offset: Option<Offset>,
    time: Option<i64>,
    before: Option<Offset>,
    /// Waits for a record, and skips to the last page if more than a page has come.
    #[serde(default)]
    tail: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sending {
    topic: String,
    partition: Option<u32>,
    key: Option<String>,
    value: Option<String>,
}

pub async fn read(
    Extension(access): Extension<Access>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply {
    access.require(Right::Read, Resource::Topic, &page.topic)?;
    let name = page.topic;
    let partition = page.partition;
    let api = access.records();
    let topic = TopicName { name, id: None };
    let find = async |target| {
        let found = api.find_offsets(&topic, vec![partition], target, Isolation::Committed);
        found.await?.remove(0).1.map(|it| it.offset)
    };
    let reader = |offset| api.reader(&topic, partition, offset, Isolation::Committed);
    let start = find(Target::Start).await?;
    if let (Some(offset), true) = (page.offset, page.tail) {
        reader(offset.max(start)).await?.ready(TAIL_WAIT).await?;
    }
    let end = find(Target::End).await?;
    let last_page = end.saturating_sub(PAGE_RECORDS as u64);
    let from = match (page.offset, page.time) {
        (Some(offset), _) if page.tail => offset.max(last_page),
        (Some(offset), _) => offset,
        (None, Some(time)) => find(Target::Time(time)).await?,
        (None, None) => {
            let before = page.before.unwrap_or(end).min(end);
            let has_record =
                |from| api.has_record(&topic, partition, from..before, &caller.send_budget);
            page_start(start..before, has_record).await?
        }
    };
    let mut reader = reader(from.min(end).max(start)).await?;
    let mut records = Vec::new();
    let mut bytes_left = PAGE_BYTES;
    while reader.offset() < end && records.len() < PAGE_RECORDS && bytes_left > 0 {
        let portion = Portion {
            batches: false,
            max_bytes: bytes_left,
            max_records: PAGE_RECORDS - records.len(),
        };
        let before = reader.offset();
        let fetched = reader.read(portion, &caller.send_budget).await?;
        let sizes = fetched.records.iter().map(|(_, it)| record_size(it) as u32);
        bytes_left = bytes_left.saturating_sub(sizes.sum());
        records.extend(fetched.records.iter().map(record));
        if reader.offset() == before {
            break;
        }
    }
    let reply = json!({"start": start, "end": end, "next": reader.offset(), "records": records});
    Ok(Json(reply))
}

/// Where a page begins that has the last record in `offsets`. Compaction leaves gaps, so this is a binary search.
async fn page_start<F: Future<Output = Result<bool, Error>>>(
    offsets: Range<Offset>,
    has_record_from: impl Fn(Offset) -> F,
) -> Result<Offset, Error> {
    let page = PAGE_RECORDS as u64;
    let mut low = offsets.start;
    let mut high = offsets.end;
    // Where there is no gap, the first try settles it.
    let mut middle = high.saturating_sub(page);
    while high > low.saturating_add(page) {
        if has_record_from(middle).await? {
            low = middle;
        } else {
            high = middle;
        }
        middle = low.midpoint(high);
    }
    Ok(low)
}

fn record((offset, record): &(Offset, Record)) -> Value {
    let field = |bytes: &Option<Bytes>| {
        let shown = |it: &Bytes| json!({"size": it.len(), "base64": BASE64_STANDARD.encode(&it[..it.len().min(SHOWN_BYTES)])});
        bytes.as_ref().map(shown)
    };
    let headers = record.headers.iter().take(SHOWN_HEADERS);
    let headers = headers.map(|it| {
        let name = &it.key[..it.key.floor_char_boundary(SHOWN_NAME_BYTES)];
        json!([name, field(&it.value)])
    });
    json!({
        "offset": offset,
        "timestamp": record.timestamp,
        "key": field(&record.key),
        "value": field(&record.value),
        "headers": headers.collect::<Value>(),
        "header_count": record.headers.len(),
    })
}

pub async fn write(Extension(access): Extension<Access>, Json(sending): Json<Sending>) -> Reply {
    let name = sending.topic;
    let partition = sending.partition;
    let record = Record {
        key: sending.key.map(Into::into),
        value: sending.value.map(Into::into),
        headers: Vec::new(),
        timestamp: now_ms(),
    };
    let write = Write {
        topic: TopicName { name, id: None },
        layout_epoch: None,
        kafka: None,
        ordering: None,
        transaction: None,
        payload: Payload::Records(Records {
            records: vec![record],
            partition,
            producer: None,
            has_own_timestamps: false,
        }),
    };
    let placed = access.records().produce(write, Pipelining::Alone).await?;
    let stored = placed.await.results.pop();
    let stored = stored.ok_or_else(|| Error::invalid("there is no record to send"))?;
    let reply = json!({"partition": stored.partition, "offset": stored.result?});
    Ok(Json(reply))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_page_has_the_last_record_however_long_the_gap_after_it() {
        for (last, before) in (10..1000)
            .step_by(7)
            .flat_map(|last| [1, 50, 51, 500, 1 << 40].map(|gap| (last, last + gap)))
        {
            let from = page_start(10..before, |from| async move { Ok(from <= last) })
                .now_or_never()
                .unwrap()
                .unwrap();
            assert!(
                from >= 10 && (from..from + PAGE_RECORDS as u64).contains(&last),
                "{from} for {last} before {before}"
            );
        }
    }
}
