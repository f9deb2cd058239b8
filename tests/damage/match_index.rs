//! Nodes that come back with a shorter log than their match index. None may help to shorten the log.

use std::fs::{self, File};
use std::sync::Arc;

use millrace_proto::v1::ErrorCode;
use millrace_record::NodeId;
use millrace_store::{OsFileSystem, SparseFiles, Store, StoreSettings};

use super::*;

const STALE: u32 = 3;
const DAMAGED: u32 = 2;

/// Three stopped nodes. Only nodes 1 and 2 have the last five of ten markers, and they were killed.
async fn with_a_stale_node() -> Cluster {
    let mut cluster = with_markers(3, 5).await;
    cluster.stop(STALE).await;
    append_markers(&cluster.api(1), 5..10).await;
    // Its write vouches for the others.
    level(&cluster).await;
    cluster.kill(DAMAGED);
    cluster.kill(1);
    cluster
}

/// Cuts the journal's last file where the write with a marker begins.
fn cut_before(cluster: &Cluster, id: u32, number: u64) {
    let [.., (_, last), _, _] = files_by_kind(&cluster.data_dir(id));
    let (bytes, marker) = (fs::read(&last[0]).unwrap(), marker(number));
    let at = bytes
        .windows(marker.len())
        .position(|it| it == marker.as_bytes())
        .unwrap();
    let file = File::options().write(true).open(&last[0]).unwrap();
    file.set_len(at as u64 / 4096 * 4096).unwrap();
}

async fn assert_is_whole_with_node_1(mut cluster: Cluster) {
    cluster.bring_back(1).await;
    append_markers(&cluster.api(STALE), 10..11).await;
    until_repaired(&mut cluster, DAMAGED).await;
    assert_holds(&mut cluster, DAMAGED, &markers(11)).await;
}

async fn assert_takes_no_write(cluster: &Cluster) {
    let api = cluster.api(STALE);
    api.status().await;
    let refused = api
        .produce(to_partition("log", 0, text_records(&["too early"])))
        .await;
    assert_refused(refused, ErrorCode::Unavailable);
}

#[tokio::test]
async fn a_stale_node_that_comes_back_first_shortens_nothing() {
    let mut cluster = with_a_stale_node().await;
    cluster.launch(STALE);
    assert_takes_no_write(&cluster).await;
    cluster.launch(DAMAGED);
    assert_eq!(cluster.api(STALE).end_offsets("log").await, [10]);
    assert_is_whole_with_node_1(cluster).await;
}

#[tokio::test]
async fn a_node_whose_journal_is_cut_at_a_write_does_not_vote_and_deletes_nothing_until_it_is_refilled()
 {
    let mut cluster = with_a_stale_node().await;
    cut_before(&cluster, DAMAGED, 9);
    assert_eq!(remedies(&cluster, DAMAGED).await, ["refill"]);
    cluster.launch(DAMAGED);
    cluster.launch(STALE);
    cluster.node(DAMAGED).logs("waiting to join").await;
    assert_takes_no_write(&cluster).await;
    assert!(set_aside(&cluster, DAMAGED)[0].join("journal").exists());
    assert_is_whole_with_node_1(cluster).await;
}

#[tokio::test]
async fn a_node_with_a_damaged_batch_that_a_stale_one_lacks_leaves_its_offset_taken() {
    let mut cluster = with_a_stale_node().await;
    garble(&cluster.data_dir(DAMAGED), &marker(8));
    assert_eq!(remedies(&cluster, DAMAGED).await, ["fetch"]);
    cluster.launch(DAMAGED);
    cluster.launch(STALE);
    // If a checkpoint has it as applied the replica runs, but the stale one cannot catch up to make a majority.
    assert_takes_no_write(&cluster).await;
    assert_is_whole_with_node_1(cluster).await;
}

#[tokio::test]
async fn a_node_whose_very_last_write_has_rotted_does_not_help_a_stale_one_to_drop_it() {
    let mut cluster = with_markers(3, 5).await;
    // Until the crash comes before any later write, as it nearly always does.
    let mut count = 5;
    loop {
        cluster.stop(STALE).await;
        append_markers(&cluster.api(1), count..count + 1).await;
        cluster.node(1).signal(rustix::process::Signal::STOP);
        cluster.kill(DAMAGED);
        cluster.kill(1);
        count += 1;
        let [.., (_, last), _, _] = files_by_kind(&cluster.data_dir(DAMAGED));
        let text = String::from_utf8_lossy(&fs::read(&last[0]).unwrap()).into_owned();
        if text.rfind(&marker(count - 1)) > text.rfind("MRJW") {
            break;
        }
        cluster.launch_all().await;
    }
    garble(&cluster.data_dir(DAMAGED), &marker(count - 1));
    cluster.launch(DAMAGED);
    cluster.launch(STALE);
    assert_takes_no_write(&cluster).await;
    cluster.bring_back(1).await;
    assert_holds(&mut cluster, STALE, &markers(count)).await;
}

#[tokio::test]
async fn a_damaged_entry_that_the_others_have_purged_is_replaced_by_a_snapshot() {
    let mut cluster = Cluster::start_with(3, &["raft.log.bytes=1KiB"]).await;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    let ([_, victim], api) = (cluster.others(leader), cluster.api(leader));
    let mut count = 0;
    // Until the kill comes before the checkpoint, as it nearly always does.
    while count == 0
        || !cluster
            .node(victim)
            .output()
            .stderr
            .contains("has been repaired")
    {
        append_markers(&api, count..count + 2).await;
        level(&cluster).await;
        cluster.kill(victim);
        garble(&cluster.data_dir(victim), &marker(count));
        append_markers(&api, count + 2..count + 200).await;
        cluster.bring_back(victim).await;
        count += 200;
    }
    assert!(set_aside(&cluster, victim).is_empty());
    until_repaired(&mut cluster, victim).await;
    assert_holds(&mut cluster, victim, &markers(count)).await;
}

/// Whether a Raft log has a marker in a node's first file. It opens a copy of the folder, which may be torn.
async fn logs_marker(cluster: &Cluster, id: u32, number: u64) -> Result<bool, String> {
    let copy = tempfile::tempdir().unwrap();
    shell(r#"cp -a "$FROM"/. "$TO" || true"#)
        .env("FROM", cluster.data_dir(id))
        .env("TO", copy.path())
        .succeeds()
        .await;
    let (fs, settings) = (Arc::new(OsFileSystem), StoreSettings::default());
    let store = Store::open(fs, copy.path(), NodeId(id), settings).map_err(|it| it.to_string())?;
    let logs = SparseFiles(&store).entries_in(1).into_iter();
    let entries = logs.flat_map(|(replica, last)| store.entries(replica, 0..last + 1, u64::MAX));
    let frames = store.frames().read(&Vec::from_iter(entries)).await;
    let frames = frames.map_err(|it| it.to_string())?;
    Ok(frames
        .iter()
        .any(|it| String::from_utf8_lossy(&it.payload).contains(&marker(number))))
}

#[tokio::test]
async fn two_replicas_with_the_same_damaged_entry_are_repaired_by_a_third_that_has_purged_it() {
    let mut cluster = with_markers(3, 3).await;
    // A leader at rest purges at once.
    let mut is_logged = false;
    for id in [2, 3] {
        cluster.kill(id);
        is_logged |= logs_marker(&cluster, id, 1).await.unwrap();
        garble(&cluster.data_dir(id), &marker(1));
    }
    assert!(is_logged);
    cluster.stop(1).await;
    // The old file is mostly dead, so a start has its entries purged.
    cluster.launch(1);
    eventually("the entry is purged", async || {
        require(logs_marker(&cluster, 1, 1).await?, |is_logged| !is_logged)
    })
    .await;
    cluster.launch(2);
    cluster.bring_back(3).await;
    until_repaired(&mut cluster, 3).await;
    assert_holds(&mut cluster, 3, &markers(3)).await;
}

#[tokio::test]
async fn a_follower_put_back_to_an_older_copy_is_refilled_and_stops_no_leader() {
    let mut cluster = with_markers(3, 1).await;
    let leader = cluster.api(1).leader("log").await;
    let (api, [_, follower]) = (cluster.api(leader), cluster.others(leader));
    let folder = cluster.data_dir(follower);
    cluster.kill(follower);
    shell(r#"cp -a "$DIR" "$DIR.old""#)
        .env("DIR", &folder)
        .succeeds()
        .await;
    cluster.launch(follower);
    append_markers(&api, 1..2).await;
    cluster.healthy().await;

    cluster.kill(follower);
    fs::remove_dir_all(&folder).unwrap();
    fs::rename(folder.with_extension("old"), &folder).unwrap();
    cluster.launch(follower);
    cluster
        .node(follower)
        .logs("has lost writes that it had synced")
        .await;
    append_markers(&api, 2..3).await;
    until_repaired(&mut cluster, follower).await;
    assert_holds(&mut cluster, follower, &markers(3)).await;
}

#[tokio::test]
async fn nodes_that_are_all_damaged_found_no_new_cluster() {
    let mut cluster = with_markers(3, 1).await;
    cluster.stop_all().await;
    for id in cluster.ids() {
        fs::remove_dir_all(cluster.data_dir(id).join("checkpoints")).unwrap();
        cluster.launch(id);
    }
    for id in cluster.ids() {
        cluster
            .node(id)
            .logs("waits for a member of its cluster")
            .await;
        assert_eq!(cluster.api(id).status().await.id, "");
        assert_eq!(set_aside(&cluster, id).len(), 1);
    }
}
