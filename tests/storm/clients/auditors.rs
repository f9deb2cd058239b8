//! Readers of what transactions have committed.

use millrace_proto::v1;

use super::transactors::group_of;
use super::*;
use crate::harness::fetch_request;
use crate::storm::ledger::{Entry, LEDGER};

/// Some entries from `offset` on, and the next offset.
pub async fn fetch_entries(api: &Api, page: u32, offset: u64) -> Option<(Vec<Entry>, u64)> {
    let response = call(api.records().fetch(fetch_request(LEDGER, page, offset)))
        .await?
        .ok()?;
    Some((
        response
            .records
            .iter()
            .map(|it| Entry::of(it.value()))
            .collect(),
        response.next_offset,
    ))
}

/// Over gRPC it asks another node each time.
pub async fn read(stage: Arc<Stage>, page: u32, over_kafka: bool) {
    let (name, mut connection, mut offset) = (
        if over_kafka {
            "the Kafka reader"
        } else {
            "the thin reader"
        },
        stage.connection(),
        0,
    );
    loop {
        let found = match over_kafka {
            true => connection
                .fetch_committed((LEDGER, page), offset)
                .await
                .and_then(Result::ok)
                .map(|records| {
                    let values = records
                        .iter()
                        .filter(|it| !it.control)
                        .map(|it| Entry::of(it.value.as_ref().unwrap()));
                    (
                        values.collect(),
                        records.last().map_or(offset, |last| last.offset as u64 + 1),
                    )
                }),
            false => fetch_entries(stage.any_node(), page, offset).await,
        };
        let entries;
        (entries, offset) = found.unwrap_or((Vec::new(), offset));
        stage.ledger.lock().read(name, page, entries, offset);
        pause().await;
    }
}

impl Stage {
    /// Notes the offset of each producer's group. Returns whether all answered, and none has an offset pending.
    pub async fn look_at_offsets(&self) -> bool {
        // One look at a time, so that they are noted in order.
        let _alone = self.looking.lock().await;
        let (producers, mut is_settled) = (self.ledger.lock().with_offsets.clone(), true);
        for producer in producers {
            let request = v1::GetOffsetsRequest {
                group: group_of(producer),
                topic: String::new(),
                page_token: None,
            };
            let response = call(
                self.apis[fastrand::usize(..3)]
                    .groups()
                    .get_offsets(request),
            )
            .await
            .and_then(Result::ok);
            is_settled &= response.as_ref().is_some_and(|it| it.pending.is_empty());
            for offset in response.unwrap_or_default().offsets {
                self.ledger
                    .lock()
                    .see_offset(Entry::of(offset.metadata.as_bytes()).0);
            }
        }
        is_settled
    }
}

pub async fn watch_offsets(stage: Arc<Stage>) {
    loop {
        stage.look_at_offsets().await;
        tokio::time::sleep(4 * PAUSE).await;
    }
}
