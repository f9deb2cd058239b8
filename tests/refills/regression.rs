//! Nodes and replicas that come back with less than they had synced, and show no damage.

use std::sync::Arc;

use millrace_record::NodeId;
use millrace_store::{OsFileSystem, SparseFiles, Store, StoreSettings};
use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_node_that_goes_back_to_a_snapshot_is_refilled_though_the_leaders_have_changed() {
    let mut cluster = Cluster::with_log(1).await;
    let (dir, snapshot) = (cluster.data_dir(2), cluster.data_dir(4));
    append_markers(&cluster.api(1), "log", 0..1).await;
    create(&cluster, "solo", 3, 1).await;
    cluster.api(1).deal("solo", 3, 0..3).await;
    let solo = cluster.api(1).describe("solo").await.unwrap().partitions;
    let on_2 = solo.iter().position(|it| it.replicas == [2]).unwrap() as u32;
    cluster.stop(3).await;
    cluster.node(2).signal(Signal::STOP);
    let copy = shell(r#"cp -a "$FROM" "$TO""#).env("FROM", &dir);
    copy.env("TO", &snapshot).succeeds().await;
    cluster.node(2).signal(Signal::CONT);
    cluster.cli("produce log").input(marker(1)).succeeds().await;
    let forgotten = cluster.api(2).append("solo", on_2, &["forgotten"]).await;
    cluster.stop(2).await;
    cluster.stop(1).await;
    fs::remove_dir_all(&dir).unwrap();
    fs::rename(&snapshot, &dir).unwrap();

    // Without node 3, the record has only node 1's word for it.
    cluster.launch(1);
    cluster.api(1).status().await;
    cluster.launch(2);
    cluster
        .node(2)
        .logs("has lost writes that it had synced")
        .await;
    cluster.kill(1);
    cluster.launch(3);
    cluster.node(2).logs("no majority").await;
    cluster.bring_back(1).await;
    append_markers(&cluster.api(3), "log", 2..3).await;
    assert_eq!(records(&cluster, "log").await, in_place(0..3));
    assert_eq!(records(&cluster, "solo").await.len(), 3);
    assert!(cluster.api(2).append("solo", on_2, &["new"]).await > forgotten);

    // A crash of every node takes none of them back.
    let identities = |cluster: &Cluster| {
        let read = |id| fs::read(cluster.data_dir(id).join("identity")).unwrap();
        Vec::from_iter(cluster.ids().map(read))
    };
    let before = identities(&cluster);
    cluster.kill_all();
    cluster.launch_all().await;
    assert_eq!(identities(&cluster), before);
}

/// Has a stopped node forget the replica whose log has a marker, and nothing else.
async fn forget_replica_with(cluster: &Cluster, id: u32, number: u64) {
    let settings = StoreSettings {
        reserve_bytes: Some(8 << 20),
        ..StoreSettings::default()
    };
    let (fs, dir) = (Arc::new(OsFileSystem), cluster.data_dir(id));
    let store = Store::open(fs, &dir, NodeId(id), settings).unwrap();
    let mut forgotten = 0;
    for (replica, _) in SparseFiles(&store).entries_in(1) {
        let frames = store.entries(replica, 0..u64::MAX, u64::MAX);
        let frames = store.frames().read(&frames).await.unwrap();
        let mut payloads = frames.iter().map(|it| String::from_utf8_lossy(&it.payload));
        if payloads.any(|it| it.contains(&marker(number))) {
            store.remove(replica);
            forgotten += 1;
        }
    }
    assert_eq!(forgotten, 1);
    store.close().unwrap();
}

#[tokio::test]
async fn only_the_replica_with_a_shorter_log_is_replaced_and_only_once_the_others_have_a_majority()
{
    let mut cluster = Cluster::start_with(3, &["write.timeout.ms=2s"]).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let leader = api.leader("log").await;
    let (api, [victim, third]) = (cluster.api(leader), cluster.others(leader));
    create(&cluster, "solo", 3, 1).await;
    api.deal("solo", 3, 0..3).await;
    append_markers(&api, "log", 0..3).await;
    cluster
        .client()
        .admin()
        .trim_topic("log", 0, 0)
        .await
        .unwrap();
    cluster.stop(victim).await;
    forget_replica_with(&cluster, victim, 2).await;
    cluster.stop(third).await;
    let identity = cluster.data_dir(victim).join("identity");
    let before = fs::read(&identity).unwrap();

    cluster.launch(victim);
    cluster
        .node(victim)
        .logs("has lost writes that it had synced")
        .await;
    let unconfirmed = api
        .produce(to_partition("log", 0, Vec::from([record("x")])))
        .await;
    assert!(unconfirmed.is_err());
    assert_eq!(fs::read(&identity).unwrap(), before);
    let status = api.status_when("the metadata is led", |it| it.moves.is_some());
    assert_eq!(status.await.moves, Some(0));

    cluster.bring_back(third).await;
    assert!(set_aside(&cluster, victim).is_empty());
    assert_eq!(api.read_values("solo").await, [["0"], ["1"], ["2"]]);
    cluster.kill(leader);
    assert_eq!(records(&cluster, "log").await[..3], in_place(0..3));
}
