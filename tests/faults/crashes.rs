//! Every acknowledged record is read back once, in order, at its acknowledged offset, whatever stops.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::*;

/// A cluster in the midst of writes to `log`, of which each node leads one partition.
async fn under_load() -> (Cluster, Load) {
    let cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 3).await;
    let load = Load::start(&cluster, "log").await;
    load.advance(500).await;
    (cluster, load)
}

async fn assert_every_node_serves(cluster: &Cluster, ledger: &Ledger) {
    for id in cluster.ids() {
        ledger.assert_stored(&cluster.api(id)).await;
    }
}

#[tokio::test]
async fn writes_resume_within_two_seconds_of_a_leaders_death() {
    let (mut cluster, load) = under_load().await;
    let leader = cluster.api(1).leader("log").await;

    let killed = Instant::now();
    cluster.kill(leader);
    load.advance(1).await;
    let pause = killed.elapsed();

    cluster.bring_back(leader).await;
    assert_every_node_serves(&cluster, &load.finish().await).await;
    assert!(
        pause < Duration::from_secs(2),
        "writes resumed after {pause:?}"
    );
}

#[tokio::test]
async fn nothing_is_lost_or_doubled_when_leader_after_leader_is_killed() {
    let (mut cluster, load) = under_load().await;
    for _ in 0..4 {
        let leader = cluster.api(1).leader("log").await;
        cluster.kill(leader);
        load.advance(200).await;
        cluster.bring_back(leader).await;
    }
    assert_every_node_serves(&cluster, &load.finish().await).await;
}

#[tokio::test]
async fn nothing_is_lost_or_doubled_when_all_three_nodes_are_killed() {
    let (mut cluster, load) = under_load().await;
    for _ in 0..3 {
        cluster.kill_all();
        cluster.launch_all().await;
        load.advance(500).await;
    }
    assert_every_node_serves(&cluster, &load.finish().await).await;
}

#[tokio::test]
async fn any_two_nodes_hold_all_that_was_acknowledged_before_all_three_were_killed() {
    let (mut cluster, load) = under_load().await;
    let leader = cluster.api(1).leader("log").await;
    cluster.kill_all();
    for id in cluster.others(leader) {
        cluster.launch(id);
    }
    load.advance(500).await;

    // The old leader may come back with entries that only it has, and that must give way.
    cluster.bring_back(leader).await;
    assert_every_node_serves(&cluster, &load.finish().await).await;
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_and_does_no_harm_when_it_thaws() {
    let (mut cluster, load) = under_load().await;
    let leader = cluster.api(1).leader("log").await;

    cluster.node(leader).signal(Signal::STOP);
    load.advance(200).await;
    assert_ne!(
        cluster.api(cluster.others(leader)[0]).leader("log").await,
        leader
    );

    cluster.node(leader).signal(Signal::CONT);
    cluster.healthy().await;
    load.advance(200).await;
    assert_every_node_serves(&cluster, &load.finish().await).await;
}

#[tokio::test]
async fn a_rolling_restart_with_sigterm_loses_nothing() {
    let (mut cluster, load) = under_load().await;
    for id in cluster.ids() {
        cluster.stop(id).await;
        load.advance(200).await;
        cluster.bring_back(id).await;
    }
    assert_every_node_serves(&cluster, &load.finish().await).await;
}

#[tokio::test]
async fn a_quiet_partition_gets_a_new_leader_without_a_write_to_wake_it() {
    let mut cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 12).await;
    cluster.api(1).append("log", 0, &["before"]).await;
    cluster.healthy().await;

    cluster.kill(1);
    let api = cluster.api(2);
    api.partitions_when("log", "the others lead", |partition| {
        matches!(partition.leader, Some(2 | 3))
    })
    .await;
    assert_eq!(api.append("log", 0, &["after"]).await, 1);
}

#[tokio::test]
async fn sled_is_rebuilt_when_it_is_deleted_between_runs() {
    let (mut cluster, load) = under_load().await;
    let topics = cluster.api(1).list().await;
    for stop_cleanly in [true, false] {
        if stop_cleanly {
            cluster.stop_all().await;
        } else {
            cluster.kill_all();
        }
        for id in cluster.ids() {
            fs::remove_dir_all(cluster.data_dir(id).join("sled")).unwrap();
        }
        cluster.launch_all().await;
        load.advance(500).await;
    }
    assert_every_node_serves(&cluster, &load.finish().await).await;
    assert_eq!(cluster.api(1).list().await, topics);
}
