//! Damage to synced bytes is repaired or refused, and never taken for a torn tail.

use std::path::PathBuf;
use std::sync::Arc;

use super::Folder;
use crate::table::Table;
use crate::{
    Changes, EntryId, FileSystem, Frame, Location, LogRepair, ReplicaId, SECTOR_BYTES, Space,
    Store, StoreError,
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

/// Bytes of a frame.
const HEADER: usize = 20;
const BODY: usize = 100;

fn flip(folder: &Folder, location: Location, at: usize) {
    folder.fs.rot(&file_of(folder, location), |bytes| {
        bytes[location.position.offset as usize + at] ^= 1
    });
}

/// Spoils more of a header than its checksum can correct.
fn spoil_header(folder: &Folder, location: Location) {
    (HEADER..HEADER + 3).for_each(|at| flip(folder, location, at));
}

/// A crashed folder in which no write follows that of the last entry.
async fn crashed_after_a_write() -> (Folder, Location) {
    let (folder, store, locations) = written().await;
    drop(store);
    let last = locations[9];
    let end = (last.position.offset + last.length).next_multiple_of(SECTOR_BYTES as u32);
    folder.fs.rot(&file_of(&folder, last), |bytes| {
        bytes[end as usize..].fill(0)
    });
    (folder, last)
}

/// The indexes of the entries that cannot be read. All ten must still be known.
async fn damaged_indexes(store: &Store) -> Vec<u64> {
    assert!(store.disk().is_damaged() && store.log(REPLICA).entries == 10);
    let damaged = LogRepair(store).damaged_entries(REPLICA).await.unwrap();
    damaged.iter().map(|id| id.index).collect()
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
async fn rot_in_a_header_that_a_later_write_vouches_for_is_refused() {
    for victim in 0..9 {
        let (folder, store, locations) = written().await;
        drop(store);
        spoil_header(&folder, locations[victim]);
        assert_damaged(folder.open(), "though it was synced");
    }
}

#[tokio::test]
async fn rot_in_a_body_spoils_that_entry_alone_until_it_is_restored() {
    for victim in 0..9 {
        let (folder, store, locations) = written().await;
        let entry = store
            .frames()
            .read(&locations[victim..=victim])
            .await
            .unwrap();
        drop(store);
        flip(&folder, locations[victim], BODY);
        let store = folder.open().unwrap();
        assert_eq!(damaged_indexes(&store).await, [victim as u64]);
        LogRepair(&store).restore_entries(entry).await.unwrap();
        store.checkpoint().await.unwrap();
        drop(store);
        let store = folder.open().unwrap();
        assert_eq!(
            LogRepair(&store).damaged_entries(REPLICA).await.unwrap(),
            []
        );
    }
}

#[tokio::test]
async fn a_last_file_that_is_cut_anywhere_in_what_was_synced_is_refused() {
    let (_, _, locations) = written().await;
    let end = locations[9].position.offset + locations[9].length;
    for size in (0..=end.next_multiple_of(4096)).step_by(1024) {
        let (folder, store, _) = written().await;
        drop(store);
        let cut = |bytes: &mut Vec<u8>| bytes.truncate(size as usize);
        folder.fs.rot(&file_of(&folder, locations[9]), cut);
        assert_damaged(folder.open(), "cut short");
    }
}

#[tokio::test]
async fn the_scrub_finds_a_flip_in_any_byte_of_either_kind_of_file() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let (folder, store, locations) = written().await;
        let entries = store.frames().read(&locations[..2]).await.unwrap();
        LogRepair(&store)
            .restore_entries(entries.clone())
            .await
            .unwrap();
        LogRepair(&store).restore_entries(entries).await.unwrap();
        store.checkpoint().await.unwrap();
        crate::Scrubber::new(store.clone(), u64::MAX)
            .scrub_once()
            .await
            .unwrap();
        assert!(!store.disk().is_damaged());
        let name = ["journal/0000000001.journal", "journal/0000000000.kept"][round % 2];
        folder.fs.rot(&folder.path(name), |bytes| {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..8);
        });
        crate::Scrubber::new(store.clone(), u64::MAX)
            .scrub_once()
            .await
            .unwrap();
        assert!(store.disk().is_damaged(), "round {round}");
    }
}

#[tokio::test]
async fn after_a_pause_the_last_write_is_vouched_for_too() {
    let (folder, store, locations) = written().await;
    let last = locations[9];
    let file = folder.fs.open(&file_of(&folder, last)).unwrap().unwrap();
    let end = (last.position.offset + last.length).next_multiple_of(SECTOR_BYTES as u32);
    while file
        .read_at(end.into(), 8)
        .unwrap()
        .is_none_or(|it| it == [0; 8])
    {
        tokio::task::yield_now().await;
    }
    drop(store);
    spoil_header(&folder, last);
    assert_damaged(folder.open(), "though it was synced");
}

#[tokio::test]
async fn a_damaged_frame_before_the_checkpoint_is_not_served_and_spoils_no_other() {
    let (folder, store, locations) = written().await;
    store.close().unwrap();
    drop(store);
    flip(&folder, locations[3], BODY);
    let store = folder.open().unwrap();
    assert_damaged(store.frames().read(&locations).await, "fails its checksum");
    assert_eq!(store.frames().read(&locations[4..]).await.unwrap().len(), 6);
}

#[tokio::test]
async fn a_missing_file_that_replay_needs_is_refused() {
    for (checkpointed, victim) in [(true, 9), (false, 5), (false, 9)] {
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
async fn a_file_that_replay_does_not_need_may_be_short_or_missing() {
    let (folder, store, locations) = written().await;
    store.close().unwrap();
    drop(store);
    let cut = |bytes: &mut Vec<u8>| bytes.truncate(locations[2].position.offset as usize);
    folder.fs.rot(&file_of(&folder, locations[0]), cut);
    folder.fs.remove(&file_of(&folder, locations[9])).unwrap();
    assert_eq!(damaged_indexes(&folder.open().unwrap()).await, [2, 3, 8, 9]);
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
async fn each_checkpoint_copy_repairs_the_other() {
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
    let (folder, store, _) = written().await;
    store.checkpoint().await.unwrap();
    store.append(Frame::truncation(REPLICA, 5)).unwrap();
    store.sync().await.unwrap();
    drop(store);
    lose_last_checkpoint(&folder);
    assert_damaged(folder.open(), "neither copy goes past");
}

#[tokio::test]
async fn the_loss_of_a_snapshots_checkpoint_from_both_copies_counts_as_damage() {
    let (folder, store, _) = written().await;
    store.checkpoint().await.unwrap();
    let id = |index| EntryId { term: 1, index };
    store.commit_and_purge(Changes::new(REPLICA), id(20));
    store.checkpoint().await.unwrap();
    let next = Frame::entry(REPLICA, id(21), "head".into(), "body".into());
    store.append(next).unwrap();
    store.sync().await.unwrap();
    drop(store);
    lose_last_checkpoint(&folder);
    assert_damaged(folder.open(), "entry 21 does not follow");
}

fn lose_last_checkpoint(folder: &Folder) {
    for name in ["checkpoints/a", "checkpoints/b"] {
        folder.fs.rot(&folder.path(name), |bytes| {
            bytes.truncate(bytes.len() - SECTOR_BYTES)
        });
    }
}

#[tokio::test]
async fn each_copy_of_the_identity_repairs_the_other_and_the_loss_of_both_is_refused() {
    let folder = checkpointed().await;
    let paths = ["identity", "checkpoints/identity"].map(|name| folder.path(name));
    let flip = |path: &PathBuf| folder.fs.rot(path, |bytes| bytes[30] ^= 1);
    for path in &paths {
        flip(path);
        assert_eq!(folder.open().unwrap().log(REPLICA).entries, 10);
    }
    paths.iter().for_each(flip);
    assert_damaged(folder.open(), "fails its checksum");
    paths.iter().for_each(|it| folder.fs.remove(it).unwrap());
    assert_damaged(folder.open(), "no identity file");
}

#[tokio::test]
async fn sled_is_trusted_only_as_a_clean_stop_left_it() {
    for (sequence, flipped, trusted) in [(2, false, true), (3, false, false), (2, true, false)] {
        let (folder, copy) = (checkpointed().await, tempfile::tempdir().unwrap());
        // sled lets go of its own lock late, so a copy is opened.
        super::model::copy_sled(folder.dir.path(), copy.path());
        let path = copy.path().join("sled/db");
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[50] ^= u8::from(flipped);
        std::fs::write(&path, bytes).unwrap();
        let free_space = crate::free_space::FreeSpace::new(
            std::sync::Arc::new(crate::OsFileSystem),
            copy.path(),
            None,
        )
        .unwrap();
        assert_eq!(
            Table::reopen(copy.path(), sequence, &free_space).is_some(),
            trusted
        );
    }
}

#[tokio::test]
async fn sled_is_not_trusted_if_it_rotted_before_a_clean_stop() {
    let (dir, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let free_space =
        crate::free_space::FreeSpace::new(Arc::new(crate::OsFileSystem), dir.path(), None).unwrap();
    let mut table = Table::recreate(dir.path(), &free_space).unwrap();
    let changes = (0..2000u32).map(|number| crate::disk::Change {
        key: number.to_be_bytes().to_vec().into(),
        value: Some(vec![if number == 1000 { 0xab } else { 7 }; 1000].into()),
    });
    let changes = changes.collect();
    table
        .apply(&crate::disk::Checkpoint {
            changes,
            ..Default::default()
        })
        .unwrap();
    // Every copy of one value, because sled's file has superseded pages too.
    table.reader.flush().unwrap();
    let path = dir.path().join("sled/db");
    let mut bytes = std::fs::read(&path).unwrap();
    let runs = bytes.chunk_by_mut(|left, right| left == right);
    runs.filter(|run| run[0] == 0xab && run.len() >= 1000)
        .for_each(|run| run[500] ^= 1);
    std::fs::write(path, bytes).unwrap();
    table.mark_clean_shutdown(dir.path(), 1);
    super::model::copy_sled(dir.path(), copy.path());
    assert!(Table::fault(copy.path(), 1).is_none());
    assert!(Table::reopen(copy.path(), 1, &free_space).is_none());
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

#[tokio::test]
async fn a_torn_write_stays_torn_however_many_starts_fail_after_it() {
    for changes in 0..40 {
        let (folder, last) = crashed_after_a_write().await;
        let block = (last.position.offset as usize).next_multiple_of(512);
        folder.fs.rot(&file_of(&folder, last), |bytes| {
            bytes[block..block + 512].fill(0)
        });
        for _ in 0..3 {
            folder.fs.fail_after(Some(changes));
            drop(folder.open());
        }
        folder.fs.fail_after(None);
        assert_eq!(folder.open().unwrap().log(REPLICA).entries, 9);
    }
}

#[tokio::test]
async fn a_key_that_sled_loses_while_it_runs_is_found_missing_and_rebuilt() {
    let folder = Folder::on(Default::default());
    let (store, mut changes) = (folder.open().unwrap(), Changes::new(REPLICA));
    changes.set(Space::Offsets, b"run", Some("rows".into()));
    store.commit(changes);
    store.verify_keys().await.unwrap();
    let key = crate::keys::full_key(REPLICA, Space::Offsets, b"run");
    store.shared.table.read().lose(&key);
    assert!(store.verify_keys().await.is_err());
    assert!(store.failed().await.needs_reopening());
    drop(store);
    let store = folder.open().unwrap();
    let value = store.get(REPLICA, Space::Offsets, b"run").await.unwrap();
    assert_eq!(value.unwrap(), "rows");
}

#[tokio::test]
async fn a_bit_that_flips_in_the_last_write_is_not_taken_for_tearing() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..20 {
        let (folder, last) = crashed_after_a_write().await;
        let body = 44..last.length as usize;
        let at = [body.start, body.end - 1, rng.usize(body)][round.min(2)];
        folder.fs.rot(&file_of(&folder, last), |bytes| {
            bytes[last.position.offset as usize + at] ^= 1 << rng.u8(..8)
        });
        assert_eq!(
            damaged_indexes(&folder.open().unwrap()).await,
            [9],
            "byte {at}"
        );
    }
}

#[tokio::test]
async fn a_torn_body_that_passes_for_one_flipped_bit_is_not_corrected_or_read() {
    // CRC32C's polynomial, which changes no checksum wherever it is added.
    const UNSEEN: [u8; 5] = [0xf1, 0x76, 0xec, 0x05, 0x01];
    let (folder, last) = crashed_after_a_write().await;
    folder.fs.rot(&file_of(&folder, last), |bytes| {
        let body = &mut bytes[last.position.offset as usize + BODY..];
        let errors = UNSEEN.repeat(100).into_iter().chain([1]);
        errors.zip(body).for_each(|(error, byte)| *byte ^= error);
    });
    let store = folder.open().unwrap();
    assert_eq!(damaged_indexes(&store).await, [9]);
    assert_eq!(store.frames().read_intact(&[last]).await.unwrap(), [None]);
}

#[tokio::test]
async fn a_wrong_byte_in_the_last_writes_headers_is_reported_and_a_lone_node_corrects_it() {
    for at in (0..32 + 44).step_by(5) {
        let (folder, last) = crashed_after_a_write().await;
        folder.fs.rot(&file_of(&folder, last), |bytes| {
            bytes[last.position.offset as usize - 32 + at] ^= 0x5a
        });
        let report = crate::check(Arc::new(folder.fs.clone()), folder.dir.path()).unwrap();
        let mut remedies = report.findings.iter().map(|it| it.remedy);
        assert!(remedies.any(|it| it == crate::Remedy::Refill), "byte {at}");
        let store = folder.open().unwrap();
        assert_eq!(store.log(REPLICA).entries, 10, "byte {at}");
        assert_eq!(
            LogRepair(&store).damaged_entries(REPLICA).await.unwrap(),
            []
        );
    }
}

#[tokio::test]
async fn a_lost_block_that_held_a_single_bit_is_taken_for_tearing() {
    let folder = Folder::on(Default::default());
    let store = folder.open().unwrap();
    store.sync().await.unwrap();
    let (id, head) = (EntryId { term: 1, index: 0 }, vec![1; 513 - 32 - 44]);
    let entry = Frame::entry(REPLICA, id, head.into(), Default::default());
    let location = store.append(entry).unwrap();
    store.sync().await.unwrap();
    drop(store);
    let last = (location.position.offset + location.length) as usize - 1;
    assert_eq!(last % 512, 0);
    folder
        .fs
        .rot(&file_of(&folder, location), |bytes| bytes[last..].fill(0));
    assert_eq!(folder.open().unwrap().log(REPLICA).entries, 0);
}
