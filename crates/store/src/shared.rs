//! What the store's users and its threads share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::{oneshot, watch};

use crate::free_space::FreeSpace;
use crate::journal::Journal;
use crate::kept::KeptFile;
use crate::state::{Lifecycle, State};
use crate::table::TableReader;
use crate::{DiskSpace, FileSystem, StoreError, StoreSettings};

pub(crate) struct Shared {
    pub dir: PathBuf,
    pub fs: Arc<dyn FileSystem>,
    pub settings: StoreSettings,
    pub journal: Journal,
    pub state: Mutex<State>,
    pub kept_file: Mutex<KeptFile>,
    pub checkpoint_wanted: Condvar,
    /// A scan holds the lock until it ends, so that no file of sled is removed under it.
    pub table: Arc<RwLock<TableReader>>,
    pub failure: watch::Sender<Option<StoreError>>,
}

impl Shared {
    pub fn free_space(&self) -> &FreeSpace {
        &self.journal.files.free_space
    }

    pub fn space(&self) -> DiskSpace {
        *self.free_space().space.borrow()
    }

    /// Stops the store, and tells whoever waits for a failure.
    pub fn fail(&self, error: StoreError) {
        self.failure
            .send_modify(|first| _ = first.get_or_insert(error.clone()));
        self.abandon(error);
    }

    pub fn abandon(&self, reason: StoreError) {
        self.free_space().closing.store(true, Relaxed);
        self.journal.stop(reason);
        let mut state = self.state.lock();
        state.lifecycle = Lifecycle::Abandoned;
        state.checkpoint_waiters.clear();
        self.checkpoint_wanted.notify_one();
    }

    pub async fn sync(&self) -> Result<(), StoreError> {
        let (done, result) = oneshot::channel();
        self.journal.flush(Box::new(|it| drop(done.send(it))));
        result.await.unwrap_or(Err(StoreError::Stopped))
    }
}
