//! Peer addresses that change, are reused, go stale, or are slow to resolve.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::*;
use crate::storm::machine::{Machine, question};

fn peer_address(cluster: &Cluster, id: u32) -> String {
    cluster.ports.address(id, Listener::Peer).to_string()
}

async fn decommission(cluster: &Cluster, id: u32) {
    let line = format!("cluster decommission {id} --yes");
    cluster.cli(&line).succeeds().await;
}

/// Starts a founder at the peer address of node `at`. Only its own entry in `--peers` is changed.
fn launch_moved(cluster: &mut Cluster, id: u32, at: u32) {
    let (from, to) = (peer_address(cluster, id), peer_address(cluster, at));
    let peers = cluster.peers(cluster.ids()).replace(&from, &to);
    let serve = cluster.serve(id, &[("--peer-listen", &to), ("--peers", &peers)]);
    cluster.launch_as(id, serve);
}

#[tokio::test]
async fn a_wiped_node_rejoins_though_its_line_names_only_nodes_that_have_left() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["kept"]).await;
    cluster.launch_as(4, cluster.joining(4, 2));
    cluster.join(5);
    cluster.healthy_as(&[1, 2, 3, 4, 5]).await;
    for id in [2, 3] {
        decommission(&cluster, id).await;
        cluster.node(id).exits(0).await;
        fs::remove_dir_all(cluster.data_dir(id)).unwrap();
    }

    for (id, serve) in [(1, cluster.serve(1, &[])), (4, cluster.joining(4, 2))] {
        cluster.healthy_as(&[1, 4, 5]).await;
        cluster.wipe(id);
        cluster.launch_as(id, serve);
        cluster.healthy_as(&[1, 4, 5]).await;
        assert_eq!(cluster.api(id).read_values("log").await, [["kept"]]);
    }

    // While no member runs, nothing can tell three empty nodes that they are not the first.
    [4, 5].into_iter().for_each(|id| cluster.kill(id));
    cluster.wipe(1);
    cluster.launch(1);
    let waiting = cluster.api(1).status().await;
    assert_mentions(&waiting.problems.join("\n"), &["--join"]);
    [2, 3].into_iter().for_each(|id| cluster.launch(id));
    cluster.healthy().await;
    [4, 5].into_iter().for_each(|id| cluster.join(id));
    let misled = cluster.node(1).exits(1).await;
    misled.complains_of(&["another cluster", "--join"]);
    assert_eq!(cluster.api(4).read_values("log").await, [["kept"]]);
}

#[tokio::test]
async fn a_second_cluster_that_has_topics_goes_on_and_none_of_its_nodes_calls_it_healthy() {
    let mut cluster = Cluster::start(1).await;
    cluster.join(2);
    cluster.healthy_as(&[1, 2]).await;
    cluster.join(3);
    cluster.healthy_as(&[1, 2, 3]).await;
    [2, 3].into_iter().for_each(|id| cluster.kill(id));
    cluster.wipe(1);
    cluster.bring_back(1).await;
    cluster.api(1).create("log", 1).await;
    cluster.join(4);
    cluster.healthy_as(&[1, 4]).await;

    [2, 3].into_iter().for_each(|id| cluster.join(id));
    let is_told = |it: &v1::GetStatusResponse| {
        let worst = it.problems.first();
        worst.is_some_and(|it| it.contains("node 1 may be in the wrong cluster"))
    };
    for id in [1, 4] {
        cluster.api(id).status_when("it is told", is_told).await;
    }
}

#[tokio::test]
async fn founders_start_after_a_new_node_has_taken_a_dead_founders_address() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["kept"]).await;
    cluster.kill(3);
    let (via, taken) = (peer_address(&cluster, 1), peer_address(&cluster, 3));
    let heir = cluster.serve(4, &[("--join", &via), ("--peer-listen", &taken)]);
    cluster.launch_as(4, heir);
    cluster
        .api(1)
        .status_when("node 4 is in", |it| it.nodes.len() == 4)
        .await;
    decommission(&cluster, 3).await;

    for id in [1, 2] {
        cluster.healthy_as(&[1, 2, 4]).await;
        cluster.stop(id).await;
        cluster.launch(id);
    }
    cluster.healthy_as(&[1, 2, 4]).await;
    cluster.wipe(1);
    cluster.launch(1);
    cluster.healthy_as(&[1, 2, 4]).await;
    assert_eq!(cluster.api(1).read_values("log").await, [["kept"]]);
}

#[tokio::test]
async fn founders_find_one_that_has_moved_even_if_they_need_it_for_a_majority() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.stop(3).await;
    launch_moved(&mut cluster, 3, 5);
    cluster.healthy().await;

    cluster.stop(1).await;
    cluster.stop(2).await;
    launch_moved(&mut cluster, 2, 4);
    cluster.cli("produce log").input("kept\n").succeeds().await;
    cluster.bring_back(1).await;
    assert_eq!(cluster.api(1).read_values("log").await, [["kept"]]);
}

#[tokio::test]
async fn a_node_that_has_founded_a_cluster_of_its_own_does_not_ignore_join() {
    let mut cluster = Cluster::start(1).await;
    cluster.launch(2);
    cluster.healthy_as(&[2]).await;
    cluster.api(2).create("log", 1).await;
    cluster.stop(2).await;
    let refusal = cluster.joining(2, 1).exits(1).await;
    refusal.complains_of(&["a cluster of its own", "--data-dir"]);
    cluster.launch(2);
    cluster.healthy_as(&[2]).await;
    assert_eq!(cluster.api(2).list().await.len(), 1);
}

#[tokio::test]
async fn a_copy_of_a_running_nodes_folder_does_not_start_at_another_address() {
    let mut cluster = Cluster::start(3).await;
    cluster.stop(3).await;
    shell(r#"cp -a "$FROM" "$TO""#)
        .env("FROM", cluster.data_dir(3))
        .env("TO", cluster.data_dir(4))
        .succeeds()
        .await;
    cluster.bring_back(3).await;

    let (original, elsewhere) = (peer_address(&cluster, 3), peer_address(&cluster, 4));
    let peers = cluster.peers(1..=3).replace(&original, &elsewhere);
    let copy = cluster.serve(4, &[("--node-id", "3"), ("--peers", &peers)]);
    let refusal = copy.exits(1).await;
    refusal.complains_of(&["still running", &original]);
    cluster.healthy().await;
}

/// Founds two nodes that know each other by name, and starts node 1 again with a variable for its name server.
async fn reconnects_with(mut cluster: Cluster, variable: &str, value: &str) {
    let machines = [1, 2].map(|id| Machine::new(&cluster.data_dir(id), HashMap::new()));
    let peers = cluster.peers([1, 2]).replace("127.0.0.1", question::NAME);
    let serve = |cluster: &Cluster, id: u32| {
        machines[id as usize - 1].host(cluster.serve(id, &[("--peers", &peers)]))
    };
    for id in [1, 2] {
        cluster.launch_as(id, serve(&cluster, id));
    }
    cluster.healthy().await;
    cluster.stop(1).await;
    cluster.launch_as(1, serve(&cluster, 1).env(variable, value));
    cluster.healthy().await;
}

#[tokio::test]
async fn peers_reconnect_though_each_look_up_waits_for_a_silent_name_server() {
    reconnects_with(Cluster::unstarted(2).await, question::LOOKUP_MS, "5000").await;
}

#[tokio::test]
async fn peers_reconnect_though_the_first_address_of_a_name_drops_packets() {
    let cluster = Cluster::unstarted(2).await;
    let port = cluster.ports.address(2, Listener::Peer).port();
    let _dropping = black_hole(([127, 0, 0, 2], port).into()).await;
    reconnects_with(cluster, question::FIRST_ADDRESS, "127.0.0.2").await;
}

/// A listener whose queue is full, so that the kernel answers no further attempt to connect.
async fn black_hole(address: SocketAddr) -> (TcpListener, Vec<TcpStream>) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    let (listener, mut queued) = (socket.listen(0).unwrap(), Vec::new());
    let patience = Duration::from_millis(200);
    while let Ok(connected) = tokio::time::timeout(patience, TcpStream::connect(address)).await {
        queued.push(connected.unwrap());
    }
    (listener, queued)
}

#[tokio::test]
async fn a_founder_that_has_moved_is_told_of_its_old_entry_in_peers() {
    let mut cluster = Cluster::start(3).await;
    cluster.stop(3).await;
    let serve = cluster.serve(3, &[("--peer-listen", &peer_address(&cluster, 4))]);
    cluster.launch_as(3, serve);
    cluster.node(3).logs("own entry in --peers").await;
}
