//! openraft's own tests of a log store and a state machine.

use std::sync::Arc;

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_store::{Changes, OsFileSystem, ReplicaId, Store, StoreSettings};
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;
use tokio_util::task::TaskTracker;

use super::{LogStore, Machine, Types};
use crate::{Committed, StateKeys, StateMachine, Unreadable};

/// Applies any command, and keeps nothing.
pub struct Stateless;

impl StateMachine for Stateless {
    fn apply(&self, _: Committed, _: &mut Changes) -> Result<Bytes, Unreadable> {
        Ok(Bytes::new())
    }

    fn finish(&self, _: &mut Changes) {}

    fn export(&self) -> StateKeys {
        StateKeys::new()
    }

    fn restore(&self, _: &StateKeys) -> Result<(), Unreadable> {
        Ok(())
    }
}

struct OnDisk;

impl StoreBuilder<Types, LogStore, Machine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let replica = ReplicaId(1);
        let settings = StoreSettings {
            journal_file_bytes: 16 << 10,
            cache_bytes: 16 << 10,
            ..StoreSettings::default()
        };
        let store = Store::open(Arc::new(OsFileSystem), dir.path(), NodeId(1), settings).unwrap();
        let working = TaskTracker::new().token();
        let machine = Machine::open(store.clone(), replica, Arc::new(Stateless), working).await;
        let log = LogStore {
            ends: Default::default(),
            unreadable: Default::default(),
            store,
            replica,
        };
        Ok((dir, log, machine.unwrap()))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_storage_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}
