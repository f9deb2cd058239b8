//! Damage to synced bytes is mended or refused, and never taken for a torn tail.

use std::path::PathBuf;
use std::sync::Arc;

use super::Folder;
use crate::table::Table;
use crate::{
    Changes, EntryId, FileSystem, Frame, Location, ReplicaId, SECTOR_BYTES, Space, Store,
    StoreError,
};

const REPLICA: ReplicaId = ReplicaId(1);

/// A folder with ten entries, each synced alone.
async fn written() -> (Folder, Arc<Store>, Vec<Location>) {
    let folder = Folder::on(Default::default());
    let store = folder.open().unwrap();
    let mut locations = Vec::new();
    for index in 0..10 {
        let frame = Frame::entry(
            REPLICA,
            EntryId { term: 1, index },
            "head".into(),
            vec![7; 6000].into(),
        );
        locations.push(store.append(frame).unwrap());
        store.sync().await.unwrap();
    }
    (folder, store, locations)
}

fn file_of(folder: &Folder, location: Location) -> PathBuf {
    location.position.path(&folder.path("journal"))
}

fn flip(folder: &Folder, location: Location) {
    folder.fs.rot(&file_of(folder, location), |bytes| {
        bytes[location.position.offset as usize + 100] ^= 1
    });
}

#[track_caller]
fn assert_damaged<T>(result: Result<T, StoreError>, words: &str) {
    let error = result.err().expect("damage is refused");
    assert!(
        matches!(error, StoreError::Damaged { .. }) && error.to_string().contains(words),
        "{error}"
    );
}

#[tokio::test]
async fn rot_in_any_write_that_a_later_one_vouches_for_is_refused() {
    for victim in 0..9 {
        let (folder, store, locations) = written().await;
        drop(store);
        flip(&folder, locations[victim]);
        assert_damaged(folder.open(), "though it was synced");
    }
}

#[tokio::test]
async fn after_a_pause_the_last_write_is_vouched_for_too() {
    let (folder, store, locations) = written().await;
    let last = locations[9];
    let file = folder.fs.open(&file_of(&folder, last)).unwrap().unwrap();
    let end = (last.position.offset + last.length).next_multiple_of(SECTOR_BYTES as u32);
    while file.size().unwrap() == u64::from(end) {
        tokio::task::yield_now().await;
    }
    drop(store);
    flip(&folder, last);
    assert_damaged(folder.open(), "though it was synced");
}

#[tokio::test]
async fn a_damaged_frame_before_the_checkpoint_is_not_served_and_spoils_no_other() {
    let (folder, store, locations) = written().await;
    store.close().unwrap();
    drop(store);
    flip(&folder, locations[3]);
    let store = folder.open().unwrap();
    assert_damaged(store.read(&locations).await, "fails its checksum");
    assert_eq!(store.read(&locations[4..]).await.unwrap().len(), 6);
}

#[tokio::test]
async fn a_missing_file_is_refused_wherever_it_was() {
    for (checkpointed, victim) in [(true, 0), (true, 9), (false, 5), (false, 9)] {
        let (folder, store, locations) = written().await;
        if checkpointed {
            store.checkpoint().await.unwrap();
        }
        drop(store);
        folder
            .fs
            .remove(&file_of(&folder, locations[victim]))
            .unwrap();
        assert_damaged(folder.open(), "journal");
    }
}

#[tokio::test]
async fn a_short_live_file_is_refused() {
    let (folder, store, locations) = written().await;
    store.checkpoint().await.unwrap();
    drop(store);
    folder.fs.rot(&file_of(&folder, locations[0]), |bytes| {
        bytes.truncate(SECTOR_BYTES)
    });
    assert_damaged(folder.open(), "that were synced");
}

/// A cleanly closed folder whose checkpoint log has at least three records.
async fn checkpointed() -> Folder {
    let (folder, store, _) = written().await;
    let mut changes = Changes::new(REPLICA);
    changes.set(Space::State, b"key", Some("value".into()));
    store.commit(changes);
    store.close().unwrap();
    folder
}

#[tokio::test]
async fn each_checkpoint_copy_mends_the_other() {
    let folder = checkpointed().await;
    folder
        .fs
        .rot(&folder.path("checkpoints/a"), |bytes| bytes[20] ^= 1);
    folder.fs.rot(&folder.path("checkpoints/b"), |bytes| {
        bytes[2 * SECTOR_BYTES + 20] ^= 1
    });
    folder.open().unwrap().close().unwrap();
    folder.fs.remove(&folder.path("checkpoints/b")).unwrap();
    let store = folder.open().unwrap();
    assert_eq!(store.log(REPLICA).entries, 10);
    assert_eq!(
        store.scan(REPLICA, Space::State, b"", 9).await.unwrap(),
        [("key".into(), "value".into())]
    );
}

#[tokio::test]
async fn a_synced_checkpoint_lost_from_both_copies_is_refused() {
    let folder = checkpointed().await;
    for name in ["checkpoints/a", "checkpoints/b"] {
        folder.fs.rot(&folder.path(name), |bytes| {
            bytes.truncate(bytes.len() - SECTOR_BYTES)
        });
    }
    assert_damaged(folder.open(), "neither copy goes past");
}

#[tokio::test]
async fn a_lost_or_damaged_identity_is_refused() {
    let folder = checkpointed().await;
    folder
        .fs
        .rot(&folder.path("identity"), |bytes| bytes[30] ^= 1);
    assert_damaged(folder.open(), "fails its checksum");
    folder.fs.remove(&folder.path("identity")).unwrap();
    assert_damaged(folder.open(), "no identity file");
}

#[tokio::test]
async fn sled_is_trusted_only_as_a_clean_stop_left_it() {
    for (sequence, flipped, trusted) in [(2, false, true), (3, false, false), (2, true, false)] {
        let (folder, copy) = (checkpointed().await, tempfile::tempdir().unwrap());
        // sled lets go of its own lock late, so a copy is opened.
        assert!(
            std::process::Command::new("cp")
                .arg("-R")
                .arg(folder.path("."))
                .arg(copy.path())
                .status()
                .unwrap()
                .success()
        );
        let path = copy.path().join("sled/db");
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[50] ^= u8::from(flipped);
        std::fs::write(&path, bytes).unwrap();
        let room =
            crate::room::Room::new(std::sync::Arc::new(crate::OsFileSystem), copy.path(), None)
                .unwrap();
        assert_eq!(
            Table::reopen(copy.path(), sequence, &room).is_some(),
            trusted
        );
    }
}

#[tokio::test]
async fn a_failed_sync_stops_the_store() {
    let (folder, store, _) = written().await;
    folder.fs.fail_after(Some(0));
    store.append(Frame::truncation(REPLICA, 5)).unwrap();
    assert!(store.sync().await.is_err());
    assert!(matches!(store.failed().await, StoreError::Io { .. }));
    folder.fs.fail_after(None);
    assert!(store.sync().await.is_err() && store.checkpoint().await.is_err());
}
