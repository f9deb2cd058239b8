//! Founding a cluster, and what a node refuses to start with.

use std::net::TcpListener;

use crate::harness::*;

/// A stopped cluster whose topic `log` holds one record.
async fn stopped_with_a_record(size: u32) -> Cluster {
    let mut cluster = Cluster::start(size).await;
    cluster.api(1).create("log", 1).await;
    cluster.api(1).append("log", 0, &["kept"]).await;
    cluster.stop_all().await;
    cluster
}

#[tokio::test]
async fn nodes_found_one_cluster_in_any_start_order() {
    for [first, second, last] in [[1, 2, 3], [3, 2, 1], [1, 3, 2]] {
        let mut cluster = Cluster::unstarted(3).await;
        for id in [first, second] {
            cluster.launch(id);
            let status = cluster.api(id).status().await;
            assert!(
                status.id.is_empty() && !status.healthy && !status.problems.is_empty(),
                "{status:?}"
            );
        }
        cluster.bring_back(last).await;

        let id = cluster.api(last).status().await.id;
        assert!(!id.is_empty());
        for node in [first, second] {
            assert_eq!(cluster.api(node).status().await.id, id);
        }
    }
}

#[tokio::test]
async fn founding_goes_on_after_a_waiting_node_is_killed() {
    let mut cluster = Cluster::unstarted(3).await;
    for id in [1, 2] {
        cluster.launch(id);
        cluster.api(id).status().await;
    }
    cluster.kill(1);
    cluster.launch(3);
    cluster.bring_back(1).await;
    assert_eq!(cluster.api(3).create("log", 1).await.replica_count, 3);
}

#[tokio::test]
async fn a_node_without_peers_is_a_cluster_of_one() {
    let mut cluster = Cluster::start(1).await;
    let id = cluster.api(1).status().await.id;
    assert_eq!(cluster.api(1).create("log", 1).await.replica_count, 1);
    cluster.api(1).append("log", 0, &["before"]).await;

    cluster.kill(1);
    cluster.bring_back(1).await;
    let api = cluster.api(1);
    api.append("log", 0, &["after"]).await;
    assert_eq!(api.read_values("log").await, [["before", "after"]]);
    assert_eq!(api.status().await.id, id);
}

#[tokio::test]
async fn a_restarted_node_names_its_cluster_from_its_first_answer() {
    let mut cluster = Cluster::start(3).await;
    let id = cluster.api(1).status().await.id;
    cluster.kill_all();
    for node in cluster.ids() {
        cluster.launch(node);
        assert_eq!(cluster.api(node).status().await.id, id);
    }
}

#[tokio::test]
async fn the_deploy_files_form_a_cluster() {
    let mut cluster = Cluster::unstarted(3).await;
    for id in cluster.ids() {
        // The node's id comes from the file. Flags move its folder and addresses to the test's own.
        let file = format!("{}/../../deploy/node-{id}.toml", env!("CARGO_MANIFEST_DIR"));
        let mut serve = millrace("serve --stop-with-stdin --config").arg(file);
        for (flag, listener) in Listener::FLAGS {
            serve = serve
                .arg(flag)
                .arg(cluster.ports.address(id, listener).to_string());
        }
        serve = serve.args([
            "--peers",
            &cluster.peers(1..=3),
            "--advertise",
            &cluster.address(id),
        ]);
        cluster.launch_as(id, serve.arg("--data-dir").arg(cluster.data_dir(id)));
    }
    cluster.healthy().await;
    let nodes = cluster.api(1).status().await.nodes;
    let found: Vec<_> = nodes
        .into_iter()
        .map(|node| (node.id, node.address))
        .collect();
    assert_eq!(found, [1, 2, 3].map(|id| (id, cluster.address(id))));
}

#[tokio::test]
async fn a_node_announces_its_advertised_address() {
    let mut cluster = Cluster::unstarted(1).await;
    let mapped = format!(
        "localhost:{}",
        cluster.ports.address(2, Listener::Grpc).port()
    );
    cluster.launch_as(1, cluster.serve(1, &[("--advertise", &mapped)]));
    cluster.healthy().await;
    assert_eq!(cluster.api(1).status().await.nodes[0].address, mapped);

    // Nothing listens there, so the client must fall back to the address that it was given.
    cluster.cli("topic create log").succeeds().await;
    cluster.cli("produce log").input("hello\n").succeeds().await;
    assert_eq!(cluster.printed("consume log --until-end").await, "hello\n");
}

#[tokio::test]
async fn a_healthy_node_is_quiet() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 3).await;
    let load = Load::start(&cluster, "log").await;
    load.advance(1_000).await;
    load.finish().await.assert_stored(&cluster.api(2)).await;
    api.resize("log", 4).await.unwrap();
    api.delete("log", "").await.unwrap();
    cluster.healthy().await;

    for id in cluster.ids() {
        let output = cluster.node(id).output();
        assert_eq!(output.text(), "");
        assert!(output.stderr.contains("INFO"), "the log shows no levels");
        let is_loud = |line: &&str| line.contains("WARN") || line.contains("ERROR");
        let mut loud = output.stderr.lines().filter(is_loud);
        assert_eq!(loud.find(|it| !it.contains("founds a new cluster")), None);
    }
}

#[tokio::test]
async fn a_node_can_be_tied_to_its_standard_input() {
    let mut cluster = Cluster::start(1).await;
    cluster.node(1).close_input();
    cluster.node(1).exits(0).await;
    assert!(cluster.ports.are_unused());
}

#[tokio::test]
async fn a_port_in_use_is_refused() {
    let cluster = Cluster::unstarted(1).await;
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = occupant.local_addr().unwrap().to_string();
    for flag in ["--listen", "--peer-listen"] {
        cluster
            .serve(1, &[(flag, &taken)])
            .exits(1)
            .await
            .complains_of(&[&taken, "in use"]);
    }
}

#[tokio::test]
async fn a_folder_that_another_process_has_is_refused() {
    let cluster = Cluster::start(1).await;
    let folder = cluster.data_dir(1).display().to_string();
    let on_other_ports = cluster.serve(2, &[("--node-id", "1"), ("--data-dir", &folder)]);
    on_other_ports
        .exits(1)
        .await
        .complains_of(&[&folder, "another process"]);

    cluster.api(1).create("log", 1).await;
    assert_eq!(cluster.api(1).append("log", 0, &["unharmed"]).await, 0);
}

#[tokio::test]
async fn another_nodes_folder_is_refused_and_left_as_it_was() {
    let mut cluster = stopped_with_a_record(1).await;
    cluster
        .serve(1, &[("--node-id", "2")])
        .exits(1)
        .await
        .complains_of(&["node 1", "node 2"]);
    cluster.bring_back(1).await;
    assert_eq!(cluster.api(1).read_values("log").await, [["kept"]]);
}

#[tokio::test]
async fn a_folder_of_another_cluster_is_refused() {
    let foreign = stopped_with_a_record(3).await;
    let mut cluster = Cluster::start(3).await;
    cluster.stop(3).await;

    let folder = foreign.data_dir(3).display().to_string();
    let id = cluster.api(1).status().await.id;
    cluster
        .serve(3, &[("--data-dir", &folder)])
        .exits(1)
        .await
        .complains_of(&["cluster", &id]);

    cluster.bring_back(3).await;
    assert_eq!(cluster.api(3).list().await, []);
}

#[tokio::test]
async fn a_peers_line_that_differs_from_the_others_is_refused() {
    let mut cluster = Cluster::unstarted(3).await;
    cluster.launch(1);
    cluster.api(1).status().await;
    cluster
        .serve(2, &[("--peers", &cluster.peers([1, 2]))])
        .exits(1)
        .await
        .complains_of(&["--peers"]);

    cluster.launch(2);
    cluster.bring_back(3).await;
    assert_eq!(cluster.api(1).status().await.nodes.len(), 3);
}

#[tokio::test]
async fn a_peers_line_that_cannot_be_right_is_wrong_usage() {
    let cluster = Cluster::unstarted(3).await;
    let address = cluster.ports.address(1, Listener::Peer);
    for line in [
        address.to_string(),
        format!("one={address}"),
        "1=127.0.0.1".into(),
        cluster.peers([1, 1, 2]),
        cluster.peers([2, 3]),
    ] {
        cluster
            .serve(1, &[("--peers", &line)])
            .exits(2)
            .await
            .complains_of(&["peers"]);
    }
}

#[tokio::test]
async fn an_unknown_setting_suggests_the_nearest_wherever_it_is_given() {
    let cluster = Cluster::unstarted(1).await;
    for serve in [
        cluster.serve(1, &[("--set", "cache.byts=1MiB")]),
        cluster
            .serve(1, &[("--config", "node.toml")])
            .file("node.toml", "cache.byts = \"1MiB\"\n"),
        cluster.serve(1, &[]).env("MILLRACE_CACHE_BYTS", "1MiB"),
    ] {
        let message = serve.exits(2).await.stderr.to_lowercase().replace('_', ".");
        assert_mentions(&message, &["cache.byts", "cache.bytes"]);
    }
}

#[tokio::test]
async fn a_setting_with_a_bad_value_is_named() {
    let cluster = Cluster::unstarted(1).await;
    let serve = cluster.serve(1, &[("--set", "cache.bytes=plenty")]);
    serve
        .exits(2)
        .await
        .complains_of(&["cache.bytes", "plenty"]);
}
