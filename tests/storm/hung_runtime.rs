//! A node whose runtime hangs, while the thread that sends its heartbeats runs on.

use super::machine::Machine;
use super::rig::Rig;
use crate::harness::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_whose_runtime_hangs_loses_its_leaderships() {
    let mut rig = Rig::around(Cluster::unstarted(3).await).await;
    rig.launch_as(1, Machine::hangable(rig.cluster.serve(1, &[])));
    rig.launch(2);
    rig.launch(3);
    rig.cluster.healthy().await;
    let api = rig.cluster.api(2);
    api.create("log", 3).await;
    let led = api.partitions_when("log", "all are led", |it| it.leader.is_some());
    let partition = led.await.iter().position(|it| it.leader == Some(1));
    let partition = partition.unwrap() as u32;
    api.append("log", partition, &["before"]).await;

    rig.set(1, |it| it.hangs_runtime = true);
    rig.cluster.node(2).logs("node 1 is down").await;
    api.partitions_when("log", "the others lead", |it| it.leader > Some(1))
        .await;
    assert_eq!(api.append("log", partition, &["during"]).await, 1);
    rig.set(1, |it| it.hangs_runtime = false);
    rig.cluster.healthy().await;
}
