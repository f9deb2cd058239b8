//! Nodes that come, go and are replaced.

use std::fs;

use super::*;

#[tokio::test]
async fn a_cluster_grows_to_five_and_shrinks_to_three_under_load() {
    let mut cluster = Cluster::unstarted(3).await;
    cluster.set(&["raft.log.bytes=64KiB", "max.moves=4", "leader.return.ms=1s"]);
    let mut cluster = with_a_commit(cluster, 5).await;
    let load = Load::paced(&cluster, "log", 2).await;
    load.advance(200).await;
    cluster.join(4);
    cluster.join(5);
    cluster.healthy_as(&[1, 2, 3, 4, 5]).await;

    let mut balance = cluster.cli("cluster balance").spawn();
    cluster
        .api(1)
        .status_when("replicas are moving", |it| {
            it.nodes[3].replicas + it.nodes[4].replicas > 0
        })
        .await;
    cluster.kill(2);
    cluster.launch(2);
    balance.exits(0).await.complains_of(&["to go"]);
    until_spread_is(&cluster.api(4), &[(1, 3); 5]).await;
    load.advance(100).await;

    cluster.healthy_as(&[1, 2, 3, 4, 5]).await;
    cluster
        .cli("cluster decommission 2")
        .exits(2)
        .await
        .complains_of(&["--yes"]);
    let mut decommission = cluster.cli("cluster decommission 2 --yes").spawn();
    let has_begun = |it: &v1::GetStatusResponse| it.nodes.iter().all(|it| it.id != 2 || it.leaving);
    cluster
        .api(1)
        .status_when("node 2 is leaving", has_begun)
        .await;
    cluster.kill(1);
    cluster.launch(1);
    decommission.exits(0).await;
    cluster
        .node(2)
        .exits(0)
        .await
        .complains_of(&["no longer a member"]);
    cluster.kill(3);
    cluster.cli("cluster decommission 3 --yes").succeeds().await;
    cluster.healthy_as(&[1, 4, 5]).await;
    cluster
        .serve(3, &[])
        .exits(0)
        .await
        .complains_of(&["no longer a member"]);
    load.advance(100).await;

    let ledger = load.finish().await;
    for id in [1, 4, 5] {
        ledger.assert_stored(&cluster.api(id)).await;
    }
    assert_commit_is_kept(&cluster).await;
    cluster.kill(1);
    ledger.assert_stored(&cluster.api(5)).await;
}

#[tokio::test]
async fn each_node_in_turn_is_wiped_and_refilled_under_load() {
    let mut cluster = Cluster::unstarted(3).await;
    cluster.set(&["raft.log.bytes=64KiB"]);
    let mut cluster = with_a_commit(cluster, 3).await;
    let load = Load::paced(&cluster, "log", 2).await;
    for id in cluster.ids() {
        load.advance(200).await;
        cluster.wipe(id);
        cluster.bring_back(id).await;
    }
    let ledger = load.finish().await;
    cluster.kill_all();
    cluster.launch_all().await;
    for id in cluster.ids() {
        ledger.assert_stored(&cluster.api(id)).await;
    }
    assert_commit_is_kept(&cluster).await;
}

#[tokio::test]
async fn a_refill_goes_on_though_its_leaders_hibernate_between_its_steps() {
    let mut cluster = Cluster::start_with(3, &["replica.rest.ms=1"]).await;
    cluster.api(1).create("log", 6).await;
    cluster.api(1).append("log", 0, &["kept"]).await;
    cluster.healthy().await;
    cluster.wipe(3);
    cluster.bring_back(3).await;
    cluster.kill(1);
    cluster.api(3).append("log", 0, &["more"]).await;
    assert_eq!(cluster.api(3).read_values("log").await[0], ["kept", "more"]);
}

#[tokio::test]
async fn two_wiped_nodes_wait_and_found_no_second_cluster() {
    let mut cluster = Cluster::start(3).await;
    let id = cluster.api(3).status().await.id;
    [1, 2].into_iter().for_each(|id| cluster.wipe(id));
    [1, 2].into_iter().for_each(|id| cluster.launch(id));
    for wiped in [1, 2] {
        cluster.node(wiped).logs("no majority").await;
        assert_eq!(cluster.api(wiped).status().await.id, "");
    }
    let status = cluster.api(3).status().await;
    assert_eq!((status.id, status.healthy), (id, false));
}

#[tokio::test]
async fn a_wiped_node_makes_no_majority_with_one_that_missed_a_write() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.kill(3);
    cluster
        .cli("produce log")
        .input("only on 1 and 2\n")
        .succeeds()
        .await;
    cluster.kill(1);
    cluster.wipe(2);
    cluster.launch(2);
    cluster.launch(3);
    cluster.node(2).logs("no majority").await;
    let refusal = cluster
        .api(3)
        .produce(to_partition("log", 0, text_records(&["other"])))
        .await;
    assert_refused(refusal, v1::ErrorCode::Unavailable);

    cluster.bring_back(1).await;
    assert_eq!(
        cluster.api(2).read_values("log").await,
        [["only on 1 and 2"]]
    );
}

#[tokio::test]
async fn an_empty_folder_displaces_no_running_node_and_a_replaced_one_that_is_not_needed_is_shut_out()
 {
    let mut cluster = Cluster::start(3).await;
    let spare = cluster.data_dir(4).display().to_string();
    let via = cluster.ports.address(1, Listener::Peer).to_string();
    let twin = cluster
        .serve(4, &[("--node-id", "3"), ("--join", &via)])
        .spawn();
    twin.logs("node 3 is running").await;
    drop(twin);

    cluster
        .cli("topic create solo --replicas 1")
        .succeeds()
        .await;
    cluster.stop(3).await;
    fs::remove_dir_all(&spare).unwrap();
    let replacement = |cluster: &Cluster| cluster.serve(3, &[("--data-dir", &spare)]);
    cluster.launch_as(3, replacement(&cluster));
    cluster.node(3).logs("is a member of cluster").await;

    cluster.cli("topic delete solo --yes").succeeds().await;
    cluster.healthy().await;
    cluster.stop(3).await;
    cluster
        .serve(3, &[])
        .exits(1)
        .await
        .complains_of(&["another data folder"]);
}

#[tokio::test]
async fn a_cluster_of_one_gains_replicas_and_outlives_its_founder() {
    let mut cluster = with_a_commit(Cluster::unstarted(1).await, 2).await;
    let load = Load::paced(&cluster, "log", 2).await;
    cluster
        .cli("topic alter log --replicas 3")
        .exits(1)
        .await
        .complains_of(&["3 replicas", "has 1"]);
    cluster.join(2);
    cluster.join(3);
    cluster.healthy_as(&[1, 2, 3]).await;
    cluster.cli("topic alter log --replicas 3").succeeds().await;
    assert!(
        spread(&cluster.api(1))
            .await
            .iter()
            .all(|&(_, held)| held == 2)
    );
    let ledger = load.finish().await;

    cluster.healthy_as(&[1, 2, 3]).await;
    cluster.kill(1);
    ledger.assert_stored(&cluster.api(2)).await;
    let through_2 = |line| {
        cluster
            .cli(line)
            .env("MILLRACE_SERVERS", cluster.address(2))
    };
    through_2("topic create later").succeeds().await;
    let group = through_2("group describe workers --json")
        .succeeds()
        .await
        .json();
    assert_eq!(group["offsets"][0]["committed"], 1);
}

#[tokio::test]
async fn a_topic_cut_down_to_one_replica_follows_a_decommission() {
    let mut cluster = with_a_commit(Cluster::unstarted(3).await, 3).await;
    let load = Load::paced(&cluster, "log", 2).await;
    let refused = cluster.cli("cluster decommission 1 --yes").exits(1).await;
    refused.complains_of(&["topic alter log --replicas 2"]);
    cluster
        .cli("cluster decommission 9")
        .exits(1)
        .await
        .complains_of(&["no such node"]);
    set_replicas(&cluster, "log", 1).await;
    set_replicas(&cluster, "seen", 1).await;
    until_spread_is(&cluster.api(1), &[(1, 1); 3]).await;

    for id in [1, 2] {
        let decommission = cluster.cli(&format!("cluster decommission {id} --yes"));
        decommission
            .env("MILLRACE_SERVERS", cluster.address(id))
            .succeeds()
            .await;
        cluster.node(id).exits(0).await;
    }
    cluster
        .cli("cluster decommission 3 --yes")
        .exits(1)
        .await
        .complains_of(&["the last"]);
    load.finish().await.assert_stored(&cluster.api(3)).await;
    assert_commit_is_kept(&cluster).await;
}

#[tokio::test]
async fn a_node_that_was_away_finds_the_nodes_that_came_meanwhile() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.stop(3).await;
    cluster.join(4);
    cluster.join(5);
    let is_in = |it: &v1::GetStatusResponse| it.nodes.len() == 5 && it.moves == Some(0);
    cluster.api(5).status_when("both vote", is_in).await;
    cluster.kill(1);
    cluster.kill(2);
    cluster.launch(3);
    let is_led = |it: &v1::GetStatusResponse| it.nodes.len() == 5 && it.moves.is_some();
    cluster
        .api(3)
        .status_when("the three make a majority", is_led)
        .await;
}

#[tokio::test]
async fn a_wiped_founder_without_join_does_not_carry_on_alone() {
    let mut cluster = Cluster::start(1).await;
    cluster.join(2);
    cluster.join(3);
    cluster.healthy_as(&[1, 2, 3]).await;
    cluster.wipe(1);
    cluster
        .serve(1, &[])
        .exits(1)
        .await
        .complains_of(&["another cluster", "--join"]);
    fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    cluster.launch_as(1, cluster.joining(1, 2));
    cluster.healthy_as(&[1, 2, 3]).await;
}

#[tokio::test]
async fn two_empty_folders_are_not_let_in_over_a_partitions_majority() {
    let mut cluster = Cluster::start(5).await;
    cluster.api(1).create("log", 1).await;
    let holders = cluster
        .api(1)
        .describe("log")
        .await
        .unwrap()
        .partitions
        .remove(0)
        .replicas;
    holders[..2].iter().for_each(|&id| cluster.wipe(id));
    holders[..2].iter().for_each(|&id| cluster.launch(id));
    for &id in &holders[..2] {
        cluster.node(id).logs("has no majority without").await;
    }
    cluster.cli("cluster recover --yes").succeeds().await;
    cluster.healthy().await;
}

#[tokio::test]
async fn replicas_go_to_different_racks() {
    let mut cluster = Cluster::unstarted(5).await;
    for (id, rack) in cluster.ids().zip(["a", "A", "a", "b", "c"]) {
        cluster.launch_as(id, cluster.serve(id, &[("--rack", rack)]));
    }
    cluster.healthy().await;
    cluster.api(1).create("log", 6).await;
    let held: Vec<_> = spread(&cluster.api(1))
        .await
        .into_iter()
        .map(|(_, held)| held)
        .collect();
    assert_eq!((held[..3].iter().sum(), &held[3..]), (6usize, &[6, 6][..]));
}

#[tokio::test]
async fn joining_at_a_client_address_names_the_mistake() {
    let cluster = Cluster::start(1).await;
    let joining = cluster.serve(2, &[("--join", &cluster.address(1))]);
    joining.exits(1).await.complains_of(&["--peer-listen"]);
}
