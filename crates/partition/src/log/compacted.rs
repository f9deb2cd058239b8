//! How far one replica is compacted, and whose turn it is to rewrite its batches.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use millrace_store::{Changes, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::MutexGuard;

use crate::wire::Compacted;

/// How far one replica is compacted.
pub struct Compaction {
    store: Arc<Store>,
    replica: ReplicaId,
    pub notes: Mutex<Notes>,
    /// Held by a pass, and by a transfer.
    pub turn: tokio::sync::Mutex<()>,
    /// A transfer has asked for the turn since the pass began.
    pub is_wanted: AtomicBool,
}

pub struct Notes {
    pub stored: Compacted,
    pub passed_at: Instant,
    pub lent_at: Option<Instant>,
    is_discarded: bool,
}

impl Compaction {
    pub async fn open(store: &Arc<Store>, replica: ReplicaId) -> Result<Self, StoreError> {
        let value = store.scan(replica, Space::Compaction, &[], 1).await?.pop();
        let stored = Compacted::decode(value.unwrap_or_default().1).unwrap_or_default();
        let notes = Notes {
            stored,
            passed_at: Instant::now(),
            lent_at: None,
            is_discarded: false,
        };
        Ok(Self {
            store: store.clone(),
            replica,
            notes: notes.into(),
            turn: Default::default(),
            is_wanted: false.into(),
        })
    }

    /// Ends any pass at its next step, and lets none begin until the result is dropped.
    pub async fn suspend(&self) -> MutexGuard<'_, ()> {
        self.is_wanted.store(true, Relaxed);
        self.turn.lock().await
    }

    pub fn get(&self) -> Compacted {
        self.notes.lock().stored
    }

    /// Like `get`, for another replica that is copying this one. The loan keeps tombstones from going for a while.
    pub fn lend(&self) -> Compacted {
        let mut notes = self.notes.lock();
        notes.lent_at = Some(Instant::now());
        notes.stored
    }

    pub fn update(&self, change: impl FnOnce(&mut Compacted)) -> Compacted {
        let notes = &mut *self.notes.lock();
        let before = notes.stored;
        change(&mut notes.stored);
        if notes.stored != before && !notes.is_discarded {
            let mut changes = Changes::new(self.replica);
            let value = notes.stored.encode_to_vec().into();
            changes.set(Space::Compaction, &[], Some(value));
            self.store.commit(changes);
        }
        notes.stored
    }

    pub fn discard(&self) {
        self.notes.lock().is_discarded = true;
    }
}
