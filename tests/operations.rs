//! What an operator does to a cluster while it serves, and each procedure of `docs/operations.md`.

mod addresses;
mod disasters;
mod full_disk;
mod growth;
mod nodes;
mod restarts;
mod splits;

use millrace_client::ConfigChange;
use millrace_proto::v1;

use crate::harness::*;

/// Starts the nodes, with an empty topic `log`, and a group that has read one of the two records in `seen`.
async fn with_a_commit(mut cluster: Cluster, partitions: u32) -> Cluster {
    cluster.launch_all().await;
    cluster.api(1).create("log", partitions).await;
    cluster.api(1).create("seen", 1).await;
    cluster.api(1).append("seen", 0, &["a", "b"]).await;
    cluster
        .cli("consume seen --group workers --count 1")
        .succeeds()
        .await;
    cluster
}

async fn assert_commit_is_kept(cluster: &Cluster) {
    assert_eq!(cluster.committed(GROUP).await, "seen-0=1");
}

/// How many partitions of `log` each node leads and holds.
async fn spread(api: &Api) -> Vec<(usize, usize)> {
    let partitions = api
        .partitions_when("log", "all are led", |it| it.leader.is_some())
        .await;
    let count = |node: &v1::Node| {
        let led = partitions.iter().filter(|it| it.leader == Some(node.id));
        (
            led.count(),
            partitions
                .iter()
                .filter(|it| it.replicas.contains(&node.id))
                .count(),
        )
    };
    api.status().await.nodes.iter().map(count).collect()
}

async fn until_spread_is(api: &Api, expected: &[(usize, usize)]) {
    eventually("the spread is even", async || {
        require(spread(api).await, |it| it == expected)
    })
    .await;
}

async fn set_replicas(cluster: &Cluster, topic: &str, count: u32) {
    let change = ConfigChange::new().replicas(count);
    cluster
        .client()
        .admin()
        .alter_topic(topic, change)
        .await
        .unwrap();
}
