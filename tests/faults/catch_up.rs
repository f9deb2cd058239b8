//! A replica that has fallen behind the Raft log is sent the records that it lacks.

use std::fs;

use crate::harness::*;

/// The node that falls behind.
const LAGGARD: u32 = 3;
/// In each of the two partitions: about 32 MiB in all, against Raft logs of 256 KiB.
const MISSED_RECORDS: u64 = 16_000;

/// A cluster under load, whose laggard has been down for far longer than the Raft log reaches back.
async fn with_a_gap() -> (Cluster, Load) {
    // The pace makes the transfer last long enough to be interrupted.
    let settings = ["raft.log.bytes=256KiB", "catch.up.bytes.per.second=16MiB"];
    let mut cluster = Cluster::start_with(3, &settings).await;
    cluster.api(1).create("log", 2).await;
    let load = Load::start(&cluster, "log").await;
    load.advance(200).await;
    cluster.kill(LAGGARD);
    load.advance(MISSED_RECORDS).await;
    (cluster, load)
}

/// Leaves the laggard as part of the only majority, and then as the only copy.
async fn assert_the_laggard_holds_everything(mut cluster: Cluster, load: Load) {
    cluster.kill(1);
    load.advance(200).await;
    let ledger = load.finish().await;
    ledger.assert_stored(&cluster.api(LAGGARD)).await;

    cluster.kill(2);
    ledger.assert_readable(&cluster.api(LAGGARD)).await;
}

fn journal_bytes(cluster: &Cluster, id: u32) -> u64 {
    let files = fs::read_dir(cluster.data_dir(id).join("journal")).unwrap();
    // A file may be removed between the listing and the look at it.
    files
        .filter_map(|file| file.ok()?.metadata().ok())
        .map(|file| file.len())
        .sum()
}

#[tokio::test]
async fn a_replica_behind_the_raft_log_catches_up_while_writes_go_on() {
    let (mut cluster, load) = with_a_gap().await;
    cluster.bring_back(LAGGARD).await;
    assert_mentions(&cluster.node(LAGGARD).output().stderr, &["fetched offsets"]);
    assert_the_laggard_holds_everything(cluster, load).await;
}

#[tokio::test]
async fn a_replica_that_is_killed_while_catching_up_catches_up_after_all() {
    let (mut cluster, load) = with_a_gap().await;
    let (at_first, complete) = (journal_bytes(&cluster, LAGGARD), journal_bytes(&cluster, 1));
    cluster.launch(LAGGARD);
    eventually("the laggard has received a part", async || {
        require(journal_bytes(&cluster, LAGGARD), |&bytes| {
            bytes > at_first + (4 << 20)
        })
    })
    .await;
    cluster.kill(LAGGARD);
    assert!(
        journal_bytes(&cluster, LAGGARD) < complete,
        "the kill came too late to interrupt anything"
    );

    cluster.bring_back(LAGGARD).await;
    assert_the_laggard_holds_everything(cluster, load).await;
}

#[tokio::test]
async fn records_that_came_by_transfer_survive_a_crash() {
    let (mut cluster, load) = with_a_gap().await;
    cluster.bring_back(LAGGARD).await;
    cluster.kill_all();
    cluster.launch_all().await;
    assert_the_laggard_holds_everything(cluster, load).await;
}
