//! The writer and the readers of the compacted topic.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use millrace_client::{ProducerOptions, Record};

use super::*;
use crate::harness::fetch_request;
use crate::storm::table::{Change, Scan, TABLE};

const KEYS: f32 = 300.0;

/// Sets and deletes a few keys at a time. Some keys change all the time, and others hardly ever.
pub async fn write(stage: Arc<Stage>) {
    let producer = loop {
        match stage
            .library
            .producer(TABLE, ProducerOptions::default())
            .await
        {
            Ok(producer) => break producer,
            Err(_) => pause().await,
        }
    };
    let (stage, producer) = (&stage, &producer);
    let apply = async |change: Change| {
        let mut record = Record::default().key(change.0.to_string());
        record.value = change.1.map(|value| format!("{value:0>100}").into());
        stage.table.lock().sent(change);
        match async { producer.send(record).await?.await }.await {
            Ok(stored) => stage.table.lock().settled(change, Some(stored.offset)),
            Err(error) if error.outcome_unknown() => {}
            Err(_) => stage.table.lock().settled(change, None),
        }
    };
    let mut values = 0..;
    while !stage.calm.is_cancelled() {
        let changes = values.by_ref().take(fastrand::usize(1..8)).map(|value| {
            let key = (KEYS * fastrand::f32().powi(3)) as u32;
            (key, (fastrand::u8(..4) > 0).then_some(value))
        });
        join_all(Vec::from_iter(changes).into_iter().map(apply)).await;
        pause().await;
    }
}

/// Reads the topic from its start again and again, each time through one node.
pub async fn read(stage: Arc<Stage>) {
    loop {
        let end = stage.table.lock().end();
        if let Some(scan) = scan(stage.any_node(), "a reader", end).await {
            stage.table.lock().check(&scan);
        }
        tokio::time::sleep(10 * PAUSE).await;
    }
}

/// What a node serves from the start to at least `wanted_end`, or `None` if it does not get there.
pub async fn scan(api: &Api, reader: &str, wanted_end: u64) -> Option<Scan> {
    let number = |bytes: &[u8]| str::from_utf8(bytes).unwrap().parse::<u64>().unwrap();
    let (mut records, mut end) = (BTreeMap::new(), 0);
    while end < wanted_end {
        let fetched = call(api.records().fetch(fetch_request(TABLE, 0, end)))
            .await?
            .ok()?;
        for record in &fetched.records {
            let change = (
                number(record.key()) as u32,
                record.value.as_deref().map(number),
            );
            records.insert(record.offset(), change);
        }
        end = Some(fetched.next_offset).filter(|&next| next > end)?;
    }
    let reader = reader.into();
    Some(Scan {
        reader,
        records,
        end,
    })
}
