//! A disk that goes on failing.

use millrace_proto::v1;

use super::machine::Machine;
use crate::harness::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_cannot_rebuild_its_index_exits_and_does_not_start_again_and_again() {
    let mut cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    // More keys than sled takes without writing.
    for group in 0..500 {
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
    machine.state.lock().condition.fails_writes = true;
    let ended = machine.host(cluster.serve(1, &[])).exits(1).await;
    ended.complains_of(&["sled", "Input/output error"]);
    assert!(!ended.stderr.contains("starting again"));
    cluster.bring_back(1).await;
}
