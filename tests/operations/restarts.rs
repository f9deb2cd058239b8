//! Stopping and starting nodes on purpose.

use super::*;

#[tokio::test]
async fn a_rolling_restart_under_load_gives_clients_no_error_and_leaders_drift_back() {
    let mut cluster = Cluster::unstarted(3).await;
    cluster.set(&["leader.return.ms=200ms"]);
    let mut cluster = with_a_commit(cluster, 6).await;
    let load = Load::paced(&cluster, "log", 2).await;
    for id in cluster.ids() {
        cluster.stop(id).await;
        load.advance(50).await;
        cluster.bring_back(id).await;
    }
    until_spread_is(&cluster.api(1), &[(2, 6); 3]).await;
    load.finish().await.assert_stored(&cluster.api(3)).await;
}

#[tokio::test]
async fn a_topic_that_was_created_while_a_node_was_down_comes_to_be_led_by_it_too() {
    let mut cluster = Cluster::start_with(3, &["leader.return.ms=200ms"]).await;
    cluster.stop(3).await;
    cluster
        .cli("topic create log --partitions 6")
        .succeeds()
        .await;
    cluster.launch(3);
    until_spread_is(&cluster.api(1), &[(2, 6); 3]).await;
}
