//! The gRPC API as a client on generated stubs sees it, mostly through a node that must forward.

mod bad_input;
mod consume;
mod fetch;
mod groups;
mod produce;
mod publish;
mod retries;
mod topics;
mod transact;

use crate::harness::{Api, Cluster};

/// A cluster with the topic `log` of one partition, and a client of a node that does not lead it.
async fn through_a_follower() -> (Cluster, Api) {
    let cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 1).await;
    let [follower, _] = cluster.others(cluster.api(1).leader("log").await);
    let api = cluster.api(follower);
    (cluster, api)
}
