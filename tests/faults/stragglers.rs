//! Nodes that come back with less than the others think they have.

use millrace_proto::v1::{self, ErrorCode};
use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn a_follower_put_back_to_an_older_copy_is_named_and_stops_no_leader() {
    let mut cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    let (api, [_, follower]) = (cluster.api(leader), cluster.others(leader));
    let folder = cluster.data_dir(follower).display().to_string();
    cluster.kill(follower);
    shell(&format!("cp -a '{folder}' '{folder}.old'"))
        .succeeds()
        .await;
    cluster.launch(follower);
    api.append("log", 0, &["forgotten"]).await;
    cluster.healthy().await;

    cluster.kill(follower);
    let put_back = format!("rm -r '{folder}' && mv '{folder}.old' '{folder}'");
    shell(&put_back).succeeds().await;
    cluster.launch(follower);
    eventually("the leader complains", async || {
        let log = cluster.node(leader).output().stderr;
        require(log, |log| log.contains("has lost entries"))
    })
    .await;
    assert_eq!(api.append("log", 0, &["later"]).await, 1);
    let partition = &api.describe("log").await.unwrap().partitions[0];
    assert!(!partition.in_sync.contains(&follower), "{partition:?}");
}

#[tokio::test]
async fn a_node_that_slept_through_a_deletion_serves_nothing_of_the_topic() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    api.append("log", 0, &["deleted"]).await;
    let sleeper = cluster.api(3);
    assert_eq!(sleeper.read_values("log").await, [["deleted"]]);

    cluster.node(3).signal(Signal::STOP);
    let is_down = |status: &v1::GetStatusResponse| status.nodes.iter().any(|node| !node.up);
    api.status_when("the sleeper is down", is_down).await;
    api.delete("log", "").await.unwrap();
    cluster.node(3).signal(Signal::CONT);
    let fetched = sleeper.fetch(fetch_request("log", 0, 0)).await;
    assert_refused(fetched, ErrorCode::TopicNotFound);
}
