//! Nodes that come back having missed something.

use millrace_proto::v1::{self, ErrorCode};
use rustix::process::Signal;

use crate::harness::*;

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
