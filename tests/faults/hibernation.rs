//! Partitions whose replicas hibernate: they take writes and serve reads without an instance, and wake for the rest.

use std::cell::Cell;
use std::collections::BTreeSet;

use futures_util::StreamExt;
use millrace_proto::v1;
use rustix::process::Signal;

use crate::harness::*;

const SETTINGS: [&str; 3] = [
    "replica.rest.ms=1",
    "log.level=debug",
    "leader.return.ms=1h",
];

/// A cluster with one partition, and the node that leads it.
async fn start() -> (Cluster, u32) {
    start_with(&[]).await
}

async fn start_with(settings: &[&str]) -> (Cluster, u32) {
    let cluster = Cluster::start_with(3, &[&SETTINGS, settings].concat()).await;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    (cluster, leader)
}

async fn until_hibernating(cluster: &mut Cluster, nodes: &[u32]) {
    eventually("the replicas hibernate", async || {
        let last_line = |&id: &u32| {
            let log = cluster.node(id).output().stderr;
            let mut lines = log.lines().rev();
            lines.find_map(|line| {
                ["hibernates", "wakes"]
                    .into_iter()
                    .find(|it| line.ends_with(it))
            })
        };
        let lines = Vec::from_iter(nodes.iter().map(last_line));
        require(lines, |lines| {
            lines.iter().all(|it| *it == Some("hibernates"))
        })
    })
    .await;
}

fn wakings(cluster: &mut Cluster, id: u32) -> usize {
    cluster.node(id).output().stderr.matches(" wakes").count()
}

/// Sends twenty writes without waiting for their answers, and checks that they take the offsets from `first` on.
async fn write_twenty(api: &Api, first: u64) {
    let requests = (0..20).map(|_| v1::ProduceStreamRequest {
        request: Some(to_partition("log", 0, text_records(&["x"]))),
    });
    let requests = tokio_stream::iter(Vec::from_iter(requests));
    let answers = api.records().produce_stream(requests).await;
    let offset = |it: Result<v1::ProduceStreamResponse, _>| match it.unwrap().result {
        Some(v1::produce_stream_response::Result::Response(it)) => base_offset(&it.results[0]),
        other => panic!("{other:?}"),
    };
    let offsets: Vec<_> = answers.unwrap().into_inner().map(offset).collect().await;
    assert_eq!(offsets, Vec::from_iter(first..first + 20));
}

#[tokio::test]
async fn writes_and_reads_through_every_node_wake_nobody() {
    let (mut cluster, leader) = start().await;
    write_twenty(&cluster.api(leader), 0).await;
    // A leader hibernates only once its followers need nothing from it but its next entries.
    until_hibernating(&mut cluster, &[leader]).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    let before = [1, 2, 3].map(|id| wakings(&mut cluster, id));
    for via in cluster.ids() {
        let (api, first) = (cluster.api(via), 20 * u64::from(via));
        write_twenty(&api, first).await;
        assert_eq!(api.end_offsets("log").await, [first + 20]);
        assert_eq!(api.read_range("log", 0, first..first + 20).await.len(), 20);
    }
    assert_eq!([1, 2, 3].map(|id| wakings(&mut cluster, id)), before);
}

#[tokio::test]
async fn a_leader_that_wakes_and_hibernates_under_load_fails_no_write_and_keeps_its_term() {
    let (mut cluster, leader) = start_with(&["raft.log.bytes=1KiB"]).await;
    let (api, follower) = (cluster.api(leader), cluster.others(leader)[0]);
    let is_done = Cell::new(false);
    let writing = async {
        let mut end = 0;
        while !is_done.get() {
            write_twenty(&api, end).await;
            end += 20;
        }
        end
    };
    let restarting = async {
        for _ in 0..3 {
            until_hibernating(&mut cluster, &[leader]).await;
            let before = wakings(&mut cluster, leader);
            // Until the follower needs a snapshot, which takes an instance.
            while wakings(&mut cluster, leader) == before {
                cluster.kill(follower);
                cluster.bring_back(follower).await;
            }
        }
        until_hibernating(&mut cluster, &[1, 2, 3]).await;
        is_done.set(true);
    };
    let (end, ()) = tokio::join!(writing, restarting);
    assert_eq!(api.end_offsets("log").await, [end]);
    let (first, last) = (api.terms("log", 0).await, api.terms("log", end - 1).await);
    assert_eq!(BTreeSet::from_iter(first.iter().chain(&last)).len(), 1);
}

#[tokio::test]
async fn an_election_a_return_and_a_hand_over_wake_nobody() {
    let mut cluster = Cluster::start_with(3, &["log.level=debug", "leader.return.ms=1h"]).await;
    cluster.api(1).create("log", 1).await;
    let first = cluster.api(1).leader("log").await;
    let other = cluster.api(cluster.others(first)[0]);
    other
        .partitions_when("log", "all are in sync", |it| it.in_sync.len() == 3)
        .await;
    cluster.kill(first);
    let is_replaced = |it: &v1::Partition| it.leader.is_some_and(|it| it != first);
    other
        .partitions_when("log", "another leads", is_replaced)
        .await;
    assert_eq!(other.append("log", 0, &["during"]).await, 0);
    cluster.bring_back(first).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    let second = other.leader("log").await;
    cluster.stop(second).await;
    let api = cluster.api(first);
    assert_eq!(api.leader("log").await, first);
    assert_eq!(api.append("log", 0, &["after"]).await, 1);
    let terms = api.terms("log", 0).await;
    assert!(terms[0] < terms[1], "{terms:?}");
    assert_eq!(
        cluster.others(second).map(|id| wakings(&mut cluster, id)),
        [0; 2]
    );
}

/// Freezes a hibernating leader, and has its successor take a write. Returns the frozen node, and a connection to it.
async fn replace_frozen_leader() -> (Cluster, u32, Api) {
    let (mut cluster, old) = start().await;
    let (api, other) = (cluster.api(old), cluster.api(cluster.others(old)[0]));
    api.append("log", 0, &["before"]).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    cluster.node(old).signal(Signal::STOP);
    other
        .partitions_when("log", "another leads", |it| {
            it.leader.is_some_and(|it| it != old)
        })
        .await;
    other.append("log", 0, &["during"]).await;
    (cluster, old, api)
}

#[tokio::test]
async fn a_leader_that_was_replaced_while_it_hibernated_acknowledges_no_write_of_its_own() {
    let (mut cluster, old, api) = replace_frozen_leader().await;
    let others = cluster.others(old);
    until_hibernating(&mut cluster, &others).await;

    let write = api.produce(to_partition("log", 0, text_records(&["after"])));
    let thaw = async { cluster.node(old).signal(Signal::CONT) };
    let answer = format!("{:?}", tokio::join!(write, thaw).0);
    assert!(!answer.contains("BaseOffset(1)"), "{answer}");
    cluster.healthy().await;
    let held = api.read_range("log", 0, 0..2).await;
    assert_eq!(values(&held[..2]), ["before", "during"]);
}

#[tokio::test]
async fn a_leader_that_was_replaced_while_it_hibernated_gives_no_old_end_offset() {
    let (mut cluster, old, api) = replace_frozen_leader().await;

    let thaw = async { cluster.node(old).signal(Signal::CONT) };
    assert_eq!(tokio::join!(api.end_offsets("log"), thaw).0, [2]);
}

#[tokio::test]
async fn hibernating_followers_replace_a_dead_leader_and_bring_it_up_to_date() {
    let (mut cluster, old) = start().await;
    cluster.api(old).append("log", 0, &["before"]).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    cluster.kill(old);
    let others = cluster.others(old);
    let api = cluster.api(others[0]);
    api.partitions_when("log", "another leads", |it| {
        it.leader.is_some_and(|it| it != old)
    })
    .await;
    until_hibernating(&mut cluster, &others).await;
    assert_eq!(api.append("log", 0, &["during"]).await, 1);

    until_hibernating(&mut cluster, &others).await;
    cluster.bring_back(old).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    others.into_iter().for_each(|id| cluster.kill(id));
    let held = cluster.api(old).read_range("log", 0, 0..2).await;
    assert_eq!(values(&held), ["before", "during"]);
}

#[tokio::test]
async fn a_follower_that_restarts_beside_a_hibernating_leader_learns_the_last_commit() {
    let (mut cluster, leader) = start().await;
    let follower = cluster.others(leader)[0];
    cluster.api(leader).append("log", 0, &["only"]).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    cluster.kill(follower);
    cluster.bring_back(follower).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    for id in cluster.others(follower) {
        cluster.kill(id);
    }
    let held = cluster.api(follower).read_range("log", 0, 0..1).await;
    assert_eq!(values(&held), ["only"]);
}

#[tokio::test]
async fn a_restarted_leader_does_not_resume_its_term_by_hibernating() {
    let (mut cluster, _) = start().await;
    // A node that starts alone opens only the partitions that its last checkpoint knows.
    cluster.healthy().await;
    cluster.stop_all().await;
    cluster.launch_all().await;
    let old = cluster.api(1).leader("log").await;
    cluster.api(old).append("log", 0, &["before"]).await;
    until_hibernating(&mut cluster, &[1, 2, 3]).await;
    cluster.kill_all();
    cluster.launch(old);
    until_hibernating(&mut cluster, &[old]).await;
    for id in cluster.others(old) {
        cluster.launch(id);
    }
    cluster.healthy().await;

    let api = cluster.api(cluster.api(old).leader("log").await);
    assert_eq!(api.append("log", 0, &["after"]).await, 1);
    let terms = api.terms("log", 0).await;
    assert!(terms[0] < terms[1], "{terms:?}");
}
