//! The store on a simulated disk, with files so small that every test crosses from one to the next.

mod damage;
mod model;
mod reclaiming;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_record::NodeId;

use crate::fs::simulated::SimulatedFileSystem;
use crate::{Changes, FileSystem, Location, ReplicaId, Space, Store, StoreError, StoreSettings};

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
            ..StoreSettings::default()
        };
        let fs = Arc::new(self.fs.clone());
        Store::open(fs, self.dir.path(), NodeId(1), settings)
    }

    /// The names of the journal's files, in order.
    fn files(&self) -> Vec<String> {
        let mut names = self.fs.list(&self.path("journal")).unwrap();
        names.sort();
        names
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

/// Points a key at a frame, or deletes it, and releases the frame that it pointed at.
async fn point(
    store: &Store,
    id: ReplicaId,
    key: &[u8],
    to: Option<Location>,
) -> Result<(), StoreError> {
    let (mut changes, mut value) = (Changes::new(id), Vec::new());
    let before = store.scan(id, Space::Offsets, key, 1).await?.pop();
    if let Some((_, mut old)) = before.filter(|(found, _)| found == key) {
        changes.release(Location::take(&mut old).unwrap());
    }
    if let Some(location) = to {
        changes.hold(location);
        changes.mark(location.file(), key[0].into());
        location.put(&mut value);
    }
    changes.set(Space::Offsets, key, to.map(|_| value.into()));
    store.commit(changes);
    Ok(())
}

#[tokio::test]
async fn a_bulk_copy_gets_its_turn_on_a_disk_that_is_never_idle() {
    let dir = tempfile::tempdir().unwrap();
    let fs = Arc::new(crate::OsFileSystem);
    let store = Store::open(fs, dir.path(), NodeId(1), Default::default()).unwrap();
    let append = |bytes| {
        let frame = crate::Frame::copy(ReplicaId(1), 0, 0, vec![0; bytes].into());
        store.append(frame).unwrap();
    };
    // The journal's thread stops after the writes so far, until the result is dropped.
    let pause = || {
        let (resume, paused) = std::sync::mpsc::channel::<()>();
        let here = std::thread::current().id();
        store.flush(move |_| _ = (std::thread::current().id() != here).then(|| paused.recv()));
        resume
    };
    append(1);
    let first = pause();
    append(9 << 20);
    let disk = store.disk();
    let mut turn = std::pin::pin!(disk.await_turn());
    tokio::select! {
        biased;
        () = &mut turn => panic!("fresh writes come first"),
        () = async {} => {}
    }
    let _second = pause();
    append(9 << 20);
    drop(first);
    let patience = Duration::from_secs(60);
    tokio::time::timeout(patience, turn).await.unwrap();
    assert!(store.disk().backlog_bytes() > 9 << 20);
}
