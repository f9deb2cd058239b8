//! A disk that goes on failing.

use millrace_proto::v1;
use rustix::process::Signal;

use super::machine::Machine;
use super::rig::Rig;
use crate::harness::*;

/// A stopped node that must rebuild its index, with more keys than sled holds in memory.
async fn with_an_index_to_rebuild() -> (Cluster, Machine) {
    let mut cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    for group in 0..1500 {
        let offset = v1::GroupOffset {
            metadata: "x".repeat(4000),
            ..group_offset("log", 0, 0)
        };
        let request = v1::CommitOffsetsRequest {
            group: group.to_string(),
            offsets: vec![offset],
        };
        api.groups().commit_offsets(request).await.unwrap();
    }
    cluster.stop(1).await;
    std::fs::remove_file(cluster.data_dir(1).join("sled.seal")).unwrap();
    let machine = Machine::new(&cluster.data_dir(1), Default::default());
    (cluster, machine)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_index_that_rots_while_its_node_starts_is_rebuilt() {
    let (cluster, machine) = with_an_index_to_rebuild().await;
    machine.state.lock().condition.hangs_journal_reads = true;
    let node = machine.host(cluster.serve(1, &[])).spawn();
    eventually("the node turns to its journal", async || {
        let is_held = machine.state.lock().has_held_read;
        is_held.then_some(()).ok_or("no read".into())
    })
    .await;
    std::fs::write(cluster.data_dir(1).join("sled/db"), []).unwrap();
    machine.state.lock().condition.hangs_journal_reads = false;
    node.logs("listens for clients").await;
    assert!(node.output().stderr.contains("starting again"));
    assert_eq!(cluster.api(1).append("log", 0, &["first"]).await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_cannot_rebuild_its_index_exits_and_does_not_start_again_and_again() {
    let (mut cluster, machine) = with_an_index_to_rebuild().await;
    machine.state.lock().condition.fails_writes = true;
    let ended = machine.host(cluster.serve(1, &[])).exits(1).await;
    ended.complains_of(&["sled", "Input/output error"]);
    assert!(ended.stderr.matches("starting again").count() <= 1);
    cluster.bring_back(1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_decommissioned_node_exits_0_without_the_space_for_a_last_checkpoint() {
    let mut rig = Rig::start(4, &[]).await;
    // The journal can still be written, and sled must wait.
    rig.set(4, |it| it.free_bytes = Some(4096));
    let decommission = rig.cluster.cli("cluster decommission 4 --yes");
    decommission.succeeds().await;
    let ended = rig.cluster.node(4).exits(0).await;
    ended.complains_of(&["no longer a member", "no storage space"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_member_that_stops_without_the_space_for_a_last_checkpoint_says_so_and_loses_nothing() {
    let mut rig = Rig::start(1, &[]).await;
    let api = rig.cluster.api(1);
    api.create("log", 1).await;
    api.append("log", 0, &["before"]).await;
    rig.set(1, |it| it.free_bytes = Some(4096));
    rig.cluster.node(1).signal(Signal::TERM);
    let ended = rig.cluster.node(1).exits(1).await;
    ended.complains_of(&["no storage space"]);

    rig.set(1, |it| it.free_bytes = None);
    rig.launch(1);
    rig.cluster.healthy().await;
    assert_eq!(rig.cluster.api(1).append("log", 0, &["after"]).await, 1);
}
