//! Running out of open files is no damage, and clients cannot bring it about.

use rustix::process::{Resource, Rlimit, prlimit};
use tokio::net::TcpStream;

use super::*;

/// Fills several journal files, which the node has to create and then to open for reading.
async fn write_and_read(api: &Api) {
    let value = "x".repeat(600_000);
    let first = api.append("log", 0, &[&value]).await;
    for _ in 0..4 {
        api.append("log", 0, &[&value]).await;
    }
    assert_eq!(api.read_range("log", 0, first..first + 5).await.len(), 5);
}

#[tokio::test]
async fn a_node_names_the_limit_that_it_needs_and_under_that_limit_outlasts_any_crowd() {
    let mut cluster = Cluster::unstarted(1).await;
    cluster.set(&["cache.bytes=0"]);
    let refusal = cluster.serve(1, &[]).after("ulimit -n 40").exits(1).await;
    refusal.complains_of(&["40 files", "ulimit -n"]);
    let (_, needed) = refusal.stderr.split_once("at least ").unwrap();
    let (needed, _) = needed.split_once(';').unwrap();
    cluster.launch_as(
        1,
        cluster.serve(1, &[]).after(&format!("ulimit -n {needed}")),
    );
    let api = cluster.api(1);
    api.status_when("it is healthy", |it| it.healthy).await;
    api.create("log", 1).await;

    let mut crowd = Vec::new();
    for (_, listener) in Listener::FLAGS {
        for _ in 0..100 {
            let address = cluster.ports.address(1, listener);
            crowd.push(TcpStream::connect(address).await.unwrap());
        }
    }
    cluster.node(1).logs("refuses more").await;
    write_and_read(&api).await;
    assert!(!cluster.node(1).output().stderr.contains("open files"));
    drop(crowd);
    cluster.stop(1).await;
}

#[tokio::test]
async fn a_node_that_can_open_no_file_for_a_while_waits_and_goes_on() {
    let mut cluster = Cluster::start_with(1, &["cache.bytes=0"]).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let node = cluster.node(1);
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let limit = |current| {
        prlimit(
            Some(node.pid()),
            Resource::Nofile,
            Rlimit { current, maximum },
        )
    };
    limit(Some(3)).unwrap();
    let relief = async {
        node.logs("Too many open files").await;
        limit(maximum).unwrap();
    };
    tokio::join!(write_and_read(&api), relief);
    assert!(api.status().await.healthy);
    assert!(!node.output().stderr.contains("damaged"));
    cluster.stop(1).await;
}
