//! What keeps a file, one reason at a time.

use super::*;
use crate::{EntryId, Frame, SparseFiles};

const ID: ReplicaId = ReplicaId(1);

fn frame(bytes: usize) -> Frame {
    Frame::copy(ID, 0, 1, vec![7; bytes].into())
}

/// Fills the file that is being written, and returns whether the first is still there once all is settled.
async fn first_file_stays(folder: &Folder, store: &Store) -> bool {
    for _ in 0..3 {
        store.append(frame(40_000)).unwrap();
        store.checkpoint().await.unwrap();
    }
    folder.files().contains(&"0000000001.journal".into())
}

#[tokio::test]
async fn a_key_keeps_a_file_until_its_frame_is_copied_forward_and_its_readers_are_done() {
    let folder = Folder::on(SimulatedFileSystem::default());
    let store = folder.open().unwrap();
    let location = store.append(frame(100)).unwrap();
    point(&store, ID, &[9], Some(location)).await.unwrap();
    assert!(first_file_stays(&folder, &store).await);
    let sparse = SparseFiles(&store).list()[0];
    assert_eq!(
        (sparse.number, sparse.held_bytes),
        (1, location.length.into())
    );
    assert_eq!(SparseFiles(&store).marks(1).await.unwrap(), [(ID, 9)]);

    let reader = store.pin();
    let copy = store.copy_forward(vec![frame(100)]).await.unwrap();
    point(&store, ID, &[9], Some(copy[0])).await.unwrap();
    assert!(first_file_stays(&folder, &store).await);
    assert_eq!(
        store.frames().read(&[location]).await.unwrap(),
        [frame(100)]
    );
    drop(reader);
    assert!(!first_file_stays(&folder, &store).await);
    assert_eq!(SparseFiles(&store).marks(1).await.unwrap(), []);
    assert_eq!(store.frames().read(&copy).await.unwrap(), [frame(100)]);
}

#[tokio::test]
async fn a_raft_log_keeps_a_file_until_it_is_purged() {
    let folder = Folder::on(SimulatedFileSystem::default());
    let (store, entry) = (folder.open().unwrap(), EntryId { term: 1, index: 4 });
    store
        .append(Frame::entry(ID, entry, "head".into(), "payload".into()))
        .unwrap();
    assert!(first_file_stays(&folder, &store).await);
    assert_eq!(
        (
            SparseFiles(&store).entries_in(1),
            SparseFiles(&store).entries_in(2)
        ),
        (vec![(ID, 4)], vec![])
    );
    store.commit_and_purge(Changes::new(ID), entry);
    assert!(!first_file_stays(&folder, &store).await);
}

#[tokio::test]
async fn a_frame_that_was_appended_under_a_pin_can_be_held_however_late() {
    let folder = Folder::on(SimulatedFileSystem::default());
    let store = folder.open().unwrap();
    let (writer, location) = (store.pin(), store.append(frame(100)).unwrap());
    assert!(first_file_stays(&folder, &store).await);
    point(&store, ID, &[9], Some(location)).await.unwrap();
    drop(writer);
    assert!(first_file_stays(&folder, &store).await);
}

#[tokio::test]
async fn a_removed_file_that_a_power_cut_brings_back_partly_freed_is_no_damage() {
    for left in [0, 100, 4096, 20_000] {
        let folder = Folder::on(SimulatedFileSystem::default());
        let store = folder.open().unwrap();
        let path = folder.path("journal/0000000001.journal");
        let removed = folder.fs.open(&path).unwrap().unwrap();
        assert!(!first_file_stays(&folder, &store).await);
        let location = store.append(frame(100)).unwrap();
        point(&store, ID, &[9], Some(location)).await.unwrap();
        store.checkpoint().await.unwrap();
        drop(store);
        let start = removed.read_at(0, left).unwrap().unwrap();
        let revived = folder.fs.create(&path).unwrap();
        revived.write_at(0, &start).unwrap();

        let report = crate::check(Arc::new(folder.fs.clone()), folder.dir.path()).unwrap();
        assert!(report.findings.is_empty(), "{report:?}");
        let store = folder.open().unwrap();
        assert!(folder.fs.open(&path).unwrap().is_none());
        assert_eq!(
            store.frames().read(&[location]).await.unwrap(),
            [frame(100)]
        );
    }
}

#[tokio::test]
async fn an_empty_file_between_two_interrupted_starts_goes() {
    for operations in 0..40 {
        let folder = Folder::on(SimulatedFileSystem::default());
        folder.open().unwrap().close().unwrap();
        drop(
            folder
                .fs
                .create(&folder.path("journal/0000000002.journal"))
                .unwrap(),
        );
        folder.fs.fail_after(Some(operations));
        drop(folder.open());
        folder.fs.fail_after(None);
        folder.open().unwrap().checkpoint().await.unwrap();
        assert_eq!(folder.files().len(), 1, "after {operations} operations");
    }
}
