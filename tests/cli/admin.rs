//! `topic` and `cluster`.

use serde_json::{Value, json};

use crate::harness::*;

async fn topic_names(cluster: &Cluster) -> Vec<Value> {
    let list = cluster.cli("topic list --json").succeeds().await.json();
    list.as_array()
        .unwrap()
        .iter()
        .map(|topic| topic["name"].clone())
        .collect()
}

fn sorted(ids: &Value) -> Vec<u32> {
    let mut ids: Vec<u32> = serde_json::from_value(ids.clone()).unwrap();
    ids.sort();
    ids
}

#[tokio::test]
async fn describe_has_the_documented_shape() {
    let cluster = Cluster::start(3).await;
    cluster
        .cli("topic create email.send --config retention.ms=7d")
        .succeeds()
        .await;
    cluster.api(1).append("email.send", 0, &["a", "b"]).await;
    cluster.healthy().await;

    let topic = cluster
        .cli("topic describe email.send --json")
        .succeeds()
        .await
        .json();
    assert_eq!(topic["name"], "email.send");
    assert_eq!(topic["id"], cluster.api(1).list().await[0].id);
    assert_eq!(topic["config"]["retention.ms"], "604800000");
    let partitions = topic["partitions"].as_array().unwrap();
    let offsets: Vec<_> = partitions
        .iter()
        .map(|it| json!([it["id"], it["start_offset"], it["end_offset"]]))
        .collect();
    assert_eq!(json!(offsets), json!([[0, 0, 2], [1, 0, 0], [2, 0, 0]]));
    assert_eq!(
        sorted(&partitions.iter().map(|it| it["leader"].clone()).collect()),
        [1, 2, 3]
    );
    for partition in partitions {
        assert_eq!(sorted(&partition["replicas"]), [1, 2, 3]);
        assert_eq!(sorted(&partition["in_sync"]), [1, 2, 3]);
    }
}

#[tokio::test]
async fn a_partition_without_a_leader_is_described_with_nulls() {
    let mut cluster = Cluster::start(3).await;
    cluster
        .cli("topic create log --partitions 1 --replicas 1")
        .succeeds()
        .await;
    let holder = cluster.api(1).leader("log").await;
    cluster.kill(holder);
    let api = cluster.api(cluster.others(holder)[0]);
    api.partitions_when("log", "there is no leader", |partition| {
        partition.leader.is_none()
    })
    .await;

    let topic = cluster
        .cli("topic describe log --json")
        .succeeds()
        .await
        .json();
    for field in ["leader", "start_offset", "end_offset"] {
        assert_eq!(
            topic["partitions"][0].get(field),
            Some(&Value::Null),
            "{field}"
        );
    }
}

#[tokio::test]
async fn a_topic_is_created_altered_resized_and_deleted() {
    let cluster = Cluster::start(1).await;
    assert_eq!(topic_names(&cluster).await, [] as [&str; 0]);
    cluster
        .cli("topic create log --partitions 2")
        .succeeds()
        .await;
    cluster
        .cli("topic create log")
        .exits(1)
        .await
        .complains_of(&["log", "exists"]);
    cluster
        .cli("topic create log --if-not-exists")
        .succeeds()
        .await;
    assert_eq!(topic_names(&cluster).await, ["log"]);
    assert_mentions(&cluster.printed("topic list").await, &["log"]);

    cluster
        .cli("topic alter log --config max.message.bytes=1MiB")
        .succeeds()
        .await;
    cluster
        .cli("topic resize log --partitions 4 --yes")
        .succeeds()
        .await;
    let topic = &cluster.api(1).list().await[0];
    assert_eq!(
        (
            topic.partition_count,
            topic.config["max.message.bytes"].as_str()
        ),
        (4, "1048576")
    );

    cluster.cli("topic delete log --yes").succeeds().await;
    assert_eq!(topic_names(&cluster).await, [] as [&str; 0]);
}

#[tokio::test]
async fn without_a_terminal_a_topic_is_deleted_only_with_yes() {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", 1).await;
    cluster
        .cli("topic delete log")
        .input("y\n")
        .exits(2)
        .await
        .complains_of(&["--yes"]);
    assert_eq!(topic_names(&cluster).await, ["log"]);
}

#[tokio::test]
async fn two_replicas_get_a_warning_and_three_do_not() {
    let cluster = Cluster::start(3).await;
    cluster
        .cli("topic create pair --replicas 2")
        .succeeds()
        .await
        .complains_of(&["warning", "majority"]);
    assert!(
        !cluster
            .cli("topic create trio --replicas 3")
            .succeeds()
            .await
            .stderr
            .contains("warning")
    );
}

#[tokio::test]
async fn status_has_the_documented_shape() {
    let cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 6).await;
    cluster.healthy().await;

    let status = cluster
        .cli("cluster status --check --json")
        .succeeds()
        .await
        .json();
    let node = |id| json!({"id": id, "address": cluster.address(id), "version": env!("CARGO_PKG_VERSION"), "up": true, "leaders": 2, "replicas": 6, "rack": null, "full": false, "leaving": false});
    let id = cluster.api(1).status().await.id;
    assert_eq!(
        status,
        json!({"id": id, "healthy": true, "problems": [], "moves": 0, "balancing": false, "nodes": [node(1), node(2), node(3)]})
    );
}

#[tokio::test]
async fn status_answers_without_a_majority_and_only_check_fails() {
    let mut cluster = Cluster::start(3).await;
    cluster.kill(1);
    cluster.kill(2);
    cluster
        .api(3)
        .status_when("both are missed", |status| {
            status.nodes.iter().all(|node| node.up == (node.id == 3))
        })
        .await;

    let status = cluster.cli("cluster status --json").succeeds().await.json();
    assert_eq!(status["healthy"], false);
    assert_mentions(&status["problems"].to_string(), &["node 1", "node 2"]);
    assert_eq!(
        cluster
            .cli("cluster status --check --json")
            .exits(1)
            .await
            .json()["healthy"],
        false
    );
}
