//! The aborted transactions whose records one replica may hold.
//!
//! Aborts grow with the data, so they are in the store and not in the state, and travel with the batches in a transfer.
//! Like the index, the aborts may run ahead of the state.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use millrace_record::{Batch, Offset};
use millrace_store::{Changes, ReplicaId, Space, Store, StoreError};
use prost::Message;

use crate::wire::{Aborted, Summary};

/// Keys that are looked at in one step.
const PAGE: usize = 256;

pub struct Aborts {
    store: Arc<Store>,
    replica: ReplicaId,
    /// The transactions with a marker before this offset are being removed, or have been.
    forgotten: AtomicU64,
}

/// Some aborted transactions, by producer and marker.
#[derive(Default)]
pub struct AbortedSet(BTreeMap<(i64, Offset), Aborted>);

impl AbortedSet {
    /// Whether a stamped batch holds records of a transaction in this set.
    pub fn covers(&self, batch: &Batch) -> bool {
        let offset = batch.base_offset();
        let producer = batch.producer();
        let Some(producer) = producer.filter(|_| batch.is_transactional()) else {
            return false;
        };
        let later = (producer.id, offset)..=(producer.id, Offset::MAX);
        let next = self.0.range(later).next();
        next.is_some_and(|(_, it)| it.first_offset <= offset)
    }

    /// The offsets from each one's first record to its marker, in order of their starts.
    pub fn spans(&self) -> impl Iterator<Item = Range<Offset>> + use<> {
        let spans = self.0.values().map(|it| it.first_offset..it.marker_offset);
        let mut spans = Vec::from_iter(spans);
        spans.sort_unstable_by_key(|span| span.start);
        spans.into_iter()
    }

    pub fn into_list(self) -> Vec<Aborted> {
        self.0.into_values().collect()
    }
}

impl Aborts {
    pub fn new(store: Arc<Store>, replica: ReplicaId) -> Self {
        Self {
            store,
            replica,
            forgotten: 0.into(),
        }
    }

    /// Stores aborts. Call this before adding the markers' rows, so that no checkpoint has a marker without its abort.
    pub fn note(&self, aborted: &[Aborted]) {
        if aborted.is_empty() {
            return;
        }
        let mut changes = Changes::new(self.replica);
        for it in aborted {
            let key = it.marker_offset.to_be_bytes();
            changes.set(Space::Aborts, &key, Some(it.encode_to_vec().into()));
        }
        self.store.commit(changes);
    }

    /// The aborted transactions that overlap `offsets`, of all that `summary` counts.
    pub async fn overlapping(
        &self,
        offsets: Range<Offset>,
        summary: &Summary,
    ) -> Result<AbortedSet, StoreError> {
        let mut found = AbortedSet::default();
        let mut from = offsets.start;
        while from < summary.aborted_end {
            let page = self.page(from).await?;
            let last = page.get(PAGE - 1);
            from = last.map_or(Offset::MAX, |last| last.marker_offset + 1);
            for it in page {
                if it.first_offset < offsets.end {
                    found.0.insert((it.producer_id, it.marker_offset), it);
                }
                if it.stable_offset >= offsets.end {
                    return Ok(found);
                }
            }
        }
        Ok(found)
    }

    /// If this offset has moved since some rows were found, [`overlapping`](Self::overlapping) may lack their aborts.
    pub fn forgotten(&self) -> Offset {
        self.forgotten.load(SeqCst)
    }

    /// Removes the transactions with a marker before `offset`, whose records must be gone.
    pub async fn forget_before(&self, offset: Offset, summary: &Summary) -> Result<(), StoreError> {
        let offset = offset.min(summary.aborted_end);
        let mut is_done = self.forgotten.fetch_max(offset, SeqCst) >= offset;
        while !is_done {
            let mut page = self.page(0).await?;
            let mut changes = Changes::new(self.replica);
            page.retain(|it| it.marker_offset < offset);
            page.iter()
                .for_each(|it| changes.set(Space::Aborts, &it.marker_offset.to_be_bytes(), None));
            self.store.commit(changes);
            is_done = page.len() < PAGE;
        }
        Ok(())
    }

    async fn page(&self, from: Offset) -> Result<Vec<Aborted>, StoreError> {
        let from = from.to_be_bytes();
        let page = self.store.scan(self.replica, Space::Aborts, &from, PAGE);
        let decoded = page
            .await?
            .into_iter()
            .map(|(_, value)| Aborted::decode(value));
        let decoded: Result<_, _> = decoded.collect();
        decoded.map_err(|cause| StoreError::Damaged {
            path: "the list of aborted transactions".into(),
            what: cause.to_string(),
        })
    }
}
