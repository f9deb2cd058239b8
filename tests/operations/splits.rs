//! `cluster recover`, when the nodes that it would give up are not gone.

use millrace_client::Client;
use rustix::process::Signal;

use super::*;
use crate::storm::rig::Rig;

async fn until_down(cluster: &Cluster, asked: u32, down: &[u32]) {
    let is_so = |status: &v1::GetStatusResponse| {
        let nodes = status.nodes.iter();
        nodes.filter(|it| !it.up).map(|it| &it.id).eq(down)
    };
    let api = cluster.api(asked);
    api.status_when("the nodes seem down", is_so).await;
}

async fn until_split(cluster: &Cluster, id: u32) {
    let is_so = |it: &v1::GetStatusResponse| {
        let worst = it.problems.first();
        worst.is_some_and(|it| it.contains("split in two"))
    };
    cluster.api(id).status_when("it is split", is_so).await;
}

fn through(cluster: &Cluster, ids: &[u32], line: &str) -> Command {
    let servers = Vec::from_iter(ids.iter().map(|&id| cluster.address(id)));
    millrace(line).env("MILLRACE_SERVERS", servers.join(","))
}

async fn refusal_of_call(cluster: &Cluster, asked: u32, lost: &[u32]) -> String {
    let client = Client::new([cluster.address(asked)]).with_timeout(DEADLINE);
    client.admin().recover(lost).await.unwrap_err().to_string()
}

/// Starts a node that tells clients an address at which nothing listens, so only those who are given its own reach it.
fn launch_hidden(rig: &mut Rig, id: u32) {
    let nowhere = rig.cluster.address(5);
    rig.launch_without_relay(id, rig.cluster.serve(id, &[("--advertise", &nowhere)]));
}

async fn hidden_rig() -> Rig {
    let mut rig = Rig::around(Cluster::unstarted(3).await).await;
    (1..=3).for_each(|id| launch_hidden(&mut rig, id));
    rig.cluster.healthy().await;
    rig
}

#[tokio::test]
async fn a_node_that_is_cut_off_does_not_give_up_nodes_that_answer_clients() {
    let rig = Rig::start(3, &[]).await;
    rig.isolate(3);
    until_down(&rig.cluster, 3, &[1, 2]).await;

    let recover = through(&rig.cluster, &[3], "cluster recover --yes");
    recover.exits(1).await.complains_of(&["is running"]);
    let refusal = refusal_of_call(&rig.cluster, 3, &[1, 2]).await;
    assert_mentions(&refusal, &["is running", "answers clients"]);
    rig.heal();
    rig.cluster.healthy().await;
}

#[tokio::test]
async fn frozen_nodes_are_not_given_up_and_the_loss_of_a_dead_one_is_named() {
    let mut cluster = Cluster::start(3).await;
    cluster
        .printed("topic create lone --partitions 3 --replicas 1")
        .await;
    [1, 2]
        .into_iter()
        .for_each(|id| cluster.node(id).signal(Signal::STOP));
    until_down(&cluster, 3, &[1, 2]).await;
    let recover = through(&cluster, &[3], "cluster recover --yes");
    recover
        .exits(1)
        .await
        .complains_of(&["frozen", "nothing was given up"]);
    assert_mentions(&refusal_of_call(&cluster, 3, &[1, 2]).await, &["frozen"]);

    [1, 2]
        .into_iter()
        .for_each(|id| cluster.node(id).signal(Signal::CONT));
    cluster.healthy().await;
    cluster.kill(1);
    until_down(&cluster, 3, &[1]).await;
    let unconfirmed = through(&cluster, &[3], "cluster recover").spawn();
    unconfirmed.logs("\"lone\"").await;
}

#[tokio::test]
async fn a_node_is_not_given_up_while_a_survivor_or_the_command_line_reaches_it() {
    let rig = hidden_rig().await;
    rig.cut(1, 3);
    until_down(&rig.cluster, 3, &[1]).await;
    let refusal = refusal_of_call(&rig.cluster, 3, &[1]).await;
    assert_mentions(&refusal, &["node 1 is running", "node 2 can reach it"]);

    rig.isolate(3);
    until_down(&rig.cluster, 3, &[1, 2]).await;
    let recover = through(&rig.cluster, &[3, 2], "cluster recover --yes");
    recover.exits(1).await.complains_of(&["is running"]);
}

#[tokio::test]
async fn a_working_majority_does_not_obey_a_recovery_even_after_a_restart() {
    let mut rig = hidden_rig().await;
    rig.cluster.api(1).create("log", 1).await;
    rig.isolate(3);
    until_down(&rig.cluster, 3, &[1, 2]).await;
    let records = String::from_iter((0..100).map(|number| format!("{number}\n")));
    let produce = through(&rig.cluster, &[1, 2], "produce log");
    produce.input(&records).succeeds().await;
    let recover = through(&rig.cluster, &[3], "cluster recover --yes");
    recover.succeeds().await;

    rig.heal();
    for id in 1..=3 {
        until_split(&rig.cluster, id).await;
    }
    for id in [1, 2] {
        rig.cluster.stop(id).await;
    }
    for id in [1, 2] {
        launch_hidden(&mut rig, id);
        until_split(&rig.cluster, id).await;
    }
    let consume = through(&rig.cluster, &[1, 2], "consume log --until-end");
    assert_eq!(consume.succeeds().await.text(), records);

    rig.cluster.wipe(3);
    rig.cluster.bring_back(3).await;
    assert_eq!(rig.cluster.api(3).read_values("log").await[0].len(), 100);
}

#[tokio::test]
async fn nodes_that_were_given_up_while_down_stop_and_are_told_to_keep_their_folders() {
    let mut cluster = Cluster::with_log(1).await;
    [1, 2].into_iter().for_each(|id| cluster.kill(id));
    until_down(&cluster, 3, &[1, 2]).await;
    let recover = through(&cluster, &[3], "cluster recover --yes");
    recover.succeeds().await;

    [1, 2].into_iter().for_each(|id| cluster.launch(id));
    for id in [1, 2] {
        let farewell = cluster.node(id).exits(0).await;
        farewell.complains_of(&["no longer a member", "keep its data folder"]);
        assert!(!farewell.stderr.contains("delete"), "{}", farewell.stderr);
    }
    cluster.healthy_as(&[3]).await;
}

#[tokio::test]
async fn the_recovered_side_gives_way_for_as_long_as_it_hears_a_working_majority() {
    let mut rig = hidden_rig().await;
    rig.cluster.set(&["stale.reads.max.ms=2s"]);
    rig.cluster.stop(3).await;
    launch_hidden(&mut rig, 3);
    rig.cluster.healthy().await;
    let api = rig.cluster.api(3);
    api.create("log", 1).await;
    rig.isolate(3);
    until_down(&rig.cluster, 3, &[1, 2]).await;
    let recover = through(&rig.cluster, &[3], "cluster recover --yes");
    recover.succeeds().await;
    rig.cluster.healthy_as(&[3]).await;
    let offset = api.append("log", 0, &["apart"]).await;

    rig.heal();
    let read = eventually("it serves no records", async || {
        require(
            api.fetch(fetch_request("log", 0, offset)).await,
            Result::is_err,
        )
    });
    let refusal = assert_refused(read.await, v1::ErrorCode::Unavailable);
    assert_mentions(&refusal, &["working majority", "A split cluster"]);
    let write = || api.produce(to_partition("log", 0, text_records(&["next"])));
    let refusal = assert_refused(write().await, v1::ErrorCode::Unavailable);
    assert_mentions(&refusal, &["working majority"]);
    let commit = v1::CommitOffsetsRequest {
        group: GROUP.into(),
        offsets: vec![group_offset("log", 0, 0)],
    };
    let commit = answer(api.groups().commit_offsets(commit).await);
    assert_mentions(
        &assert_refused(commit, v1::ErrorCode::Unavailable),
        &["working majority"],
    );
    let change = through(&rig.cluster, &[3], "topic delete log --yes --timeout 2s");
    change.exits(1).await.complains_of(&["working majority"]);
    let produce = through(&rig.cluster, &[1, 2], "produce log");
    produce.input("kept").succeeds().await;

    // What is left of the other side is no majority.
    rig.cluster.kill(1);
    let written = eventually("it takes records again", async || {
        require(write().await, Result::is_ok)
    });
    assert_eq!(base_offset(&written.await.unwrap().results[0]), offset + 1);
}
