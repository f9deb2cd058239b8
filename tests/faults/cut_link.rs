//! One link of three is cut, while clients reach every node.

use millrace_record::Compression;

use crate::harness::*;
use crate::kafka::Wire;
use crate::storm::rig::Rig;

const PARTITIONS: u32 = 3;

/// How often any replica has become leader.
async fn elections(cluster: &Cluster) -> f64 {
    let mut count = 0.0;
    for id in cluster.ids() {
        let metrics = cluster.http(id, "GET /metrics", &[]).await;
        count += metrics.metric("millrace_leader_changes_total").unwrap();
    }
    count
}

/// Waits until every node says that the link is all that is wrong, and that both its ends go through the third node.
async fn until_relayed(cluster: &Cluster, one: u32, other: u32, third: u32) {
    let lines = [(one, other), (other, one)].map(|(from, to)| {
        format!("node {from} cannot reach node {to}, and goes through node {third}")
    });
    for id in cluster.ids() {
        let api = cluster.api(id);
        api.status_when("the link is relayed", |status| {
            let is_listed = |line: &String| status.problems.iter().any(|it| it.starts_with(line));
            status.problems.len() == 2 && lines.iter().all(is_listed)
        })
        .await;
    }
}

/// Through each node: writes to every partition, reads that back, and commits for groups.
async fn work_through_every_node(cluster: &Cluster, round: u32) {
    for id in cluster.ids() {
        let api = cluster.api(id);
        let name = format!("round-{round}-node-{id}");
        let mut offsets = Vec::new();
        for partition in 0..PARTITIONS {
            let offset = api.append("log", partition, &[&name]).await;
            let read = api.read_range("log", partition, offset..offset + 1).await;
            assert_eq!(values(&read), [&*name]);
            offsets.push(group_offset("log", partition, offset + 1));
        }
        // Enough groups to meet a coordinator on each node.
        for number in 0..12 {
            let request = millrace_proto::v1::CommitOffsetsRequest {
                group: format!("{name}-{number}"),
                offsets: offsets.clone(),
            };
            answer(api.groups().commit_offsets(request).await).unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_node_serves_every_partition_and_group_without_an_election() {
    let rig = Rig::start(3, &[]).await;
    let cluster = &rig.cluster;
    cluster.api(1).create("log", PARTITIONS).await;
    cluster.healthy().await;
    let member = cluster.worker().await;
    let leader = cluster.api(1).leader("log").await;
    let before = elections(cluster).await;
    for (round, (one, other, third)) in (0..).zip([(1, 2, 3), (2, 3, 1), (1, 3, 2)]) {
        rig.cut(one, other);
        until_relayed(cluster, one, other, third).await;
        work_through_every_node(cluster, round).await;
        let batch = batch(text_records(&["kafka"]), Compression::None, None);
        let mut kafka = Wire::to(cluster, leader).await;
        kafka.append(batch).await.unwrap();
        rig.heal();
        cluster.healthy().await;
    }
    eventually("the member has every record", async || {
        require(member.records().len() as u32, |&it| {
            it == 3 * (3 * PARTITIONS + 1)
        })
    })
    .await;
    assert_eq!(elections(cluster).await, before);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_relayed_node_that_dies_is_down_and_so_is_one_whose_relay_dies() {
    for (dead, expected) in [(2, &[2][..]), (3, &[2, 3])] {
        let mut rig = Rig::start(3, &[]).await;
        rig.cut(1, 2);
        until_relayed(&rig.cluster, 1, 2, 3).await;
        rig.cluster.kill(dead);
        let api = rig.cluster.api(1);
        api.status_when("node 1 sees who is down", |status| {
            let down = status.nodes.iter().filter(|it| !it.up);
            down.map(|it| &it.id).eq(expected)
        })
        .await;
    }
}
