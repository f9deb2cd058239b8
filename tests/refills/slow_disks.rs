//! A disk that holds a replica up, on a node that is otherwise well.

use super::*;
use crate::storm::rig::Rig;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_leader_whose_apply_hangs_on_a_read_is_replaced() {
    // Without a cache, a replica reads from disk each entry that it applies.
    let rig = Rig::start(3, &["cache.bytes=0", "write.timeout.ms=1s"]).await;
    let cluster = &rig.cluster;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    rig.set(leader, |it| it.hangs_journal_reads = true);
    let [other, _] = cluster.others(leader);
    let (api, request) = (
        cluster.api(other),
        to_partition("log", 0, vec![record("a")]),
    );
    // A write that is applied before its sync is still in memory.
    eventually("a write is stuck", async || {
        let response = api.produce(request.clone()).await;
        require(response, Result::is_err).map(drop)
    })
    .await;
    let has_moved = |it: &millrace_proto::v1::Partition| it.leader.is_some_and(|it| it != leader);
    api.partitions_when("log", "another node leads", has_moved)
        .await;
    api.append("log", 0, &["b"]).await;
    rig.set(leader, |it| it.hangs_journal_reads = false);
    cluster.healthy().await;
}
