//! A refill between nodes that are far apart.

use std::time::Duration;

use super::*;
use crate::storm::rig::Rig;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_with_an_empty_folder_does_not_wait_a_round_trip_for_each_partition() {
    let mut rig = Rig::start(3, &[]).await;
    create(&rig.cluster, "wide", 600, 3).await;
    rig.cluster.wipe(3);
    // One after another, the partitions' round trips would take twice as long as a test waits.
    let slow = [(1, 2), (2, 1)].map(|it| (it, Some(Duration::from_millis(100))));
    rig.network.troubles.send_modify(|all| all.extend(slow));
    rig.launch(3);
    rig.cluster.node(3).logs("is a member of cluster").await;
}
