//! The store on a simulated disk, with files so small that every test crosses from one to the next.

mod damage;
mod model;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_record::NodeId;

use crate::fs::simulated::SimulatedFileSystem;
use crate::{Store, StoreError, StoreSettings};

/// A data folder. sled's files are real, and the rest are simulated.
struct Folder {
    fs: SimulatedFileSystem,
    dir: tempfile::TempDir,
}

impl Folder {
    fn on(fs: SimulatedFileSystem) -> Self {
        Self {
            fs,
            dir: tempfile::tempdir().unwrap(),
        }
    }

    fn open(&self) -> Result<Arc<Store>, StoreError> {
        let settings = StoreSettings {
            journal_file_bytes: 32 << 10,
            cache_bytes: 24 << 10,
            // Only when a test asks.
            checkpoint_interval: Duration::from_secs(3600),
            checkpoint_log_bytes: 0,
        };
        Store::open(
            Arc::new(self.fs.clone()),
            self.dir.path(),
            NodeId(1),
            settings,
        )
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}
