//! Lag counts the records that a group can still read, wherever it is shown.

use millrace_client::NewTopic;
use millrace_proto::v1::{self, Verdict};
use serde_json::Value;

use crate::harness::*;

async fn commit(cluster: &Cluster, partition: u32, offset: u64) {
    let admin = cluster.client().admin();
    admin
        .commit_offsets(GROUP, [(log(partition), offset)])
        .await
        .unwrap();
}

/// Waits until the command line, which asks over gRPC, and every node's console give each partition this lag.
async fn until_lags(cluster: &Cluster, expected: &[u64]) {
    let lags = |group: Value| {
        let offsets = group["offsets"].as_array().unwrap().iter();
        Vec::from_iter(offsets.map(|it| it["lag"].clone()))
    };
    eventually("the command line has the lag", async || {
        let described = cluster
            .cli("group describe workers --json")
            .succeeds()
            .await;
        require(lags(described.json()), |it| it == expected)
    })
    .await;
    for id in cluster.ids() {
        eventually("the console has the lag", async || {
            let page = cluster.http(id, "GET /api/group?name=workers", &[]).await;
            require(lags(page.json()), |it| it == expected)
        })
        .await;
    }
}

async fn until_metric(cluster: &Cluster, name: &str, expected: f64) {
    let series = format!("millrace_group_{name}_records{{group=\"{GROUP}\"}}");
    eventually(&format!("{series} is {expected}"), async || {
        let mut found = Vec::new();
        for id in cluster.ids() {
            found.extend(cluster.http(id, "GET /metrics", &[]).await.metric(&series));
        }
        require(found, |it| *it == [expected])
    })
    .await;
}

#[tokio::test]
async fn removed_records_are_no_lag_and_a_partition_without_a_commit_counts_from_its_start() {
    let cluster = Cluster::start(3).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    let topic = NewTopic::new("log").partitions(3).replicas(1);
    admin.create_topic(topic).await.unwrap();
    for partition in 0..3 {
        api.append("log", partition, &["a"; 1000]).await;
    }
    commit(&cluster, 0, 10).await;
    admin.trim_topic("log", 0, 1000).await.unwrap();
    admin.trim_topic("log", 2, 300).await.unwrap();

    until_lags(&cluster, &[0, 1000, 700]).await;
    let text = cluster.printed("group describe workers").await;
    assert_mentions(&text, &["log-0: up to 990 records were removed unread"]);
    let json = cluster
        .cli("group describe workers --json")
        .succeeds()
        .await;
    assert_eq!(json.json()["offsets"][0]["removed_unread"], 990);
    until_metric(&cluster, "lag", 1700.0).await;
    until_metric(&cluster, "removed_unread", 990.0).await;
}

#[tokio::test]
async fn markers_and_uncommitted_records_are_no_lag() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let mut transactor = Transactor::start(&api, "writer").await;
    transactor.write(0, &["a", "b"]).await.unwrap();
    transactor.end(Verdict::Commit).await.unwrap();
    commit(&cluster, 0, 2).await;
    api.partitions_when("log", "the marker is there", |it| it.end_offset() == 3)
        .await;
    until_lags(&cluster, &[0]).await;

    transactor.write(0, &["aborted", "aborted"]).await.unwrap();
    api.append("log", 0, &["plain"]).await;
    until_lags(&cluster, &[1]).await;
    transactor.end(Verdict::Abort).await.unwrap();
    transactor.write(0, &["c", "d", "e"]).await.unwrap();
    transactor.end(Verdict::Commit).await.unwrap();
    until_lags(&cluster, &[4]).await;
    commit(&cluster, 0, 8).await;
    until_lags(&cluster, &[2]).await;
}

#[tokio::test]
async fn a_long_backlog_is_counted_exactly_before_and_after_it_is_compacted() {
    let cluster = Cluster::start_with(1, &["compaction.interval.ms=50"]).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    api.create("log", 1).await;
    // Each batch has two keys of its own, and one that the next supersedes. Together they take many walks to count.
    let value = "v".repeat(200_000);
    for number in 0..60 {
        let keys = [format!("a{number}"), "shared".into(), format!("b{number}")];
        let records: Vec<v1::Record> = keys.iter().map(|key| keyed(key, &value)).collect();
        api.produce(to_partition("log", 0, records)).await.unwrap();
    }
    commit(&cluster, 0, 1).await;
    until_lags(&cluster, &[179]).await;
    let compacted = millrace_client::ConfigChange::new()
        .set("cleanup.policy", "compact")
        .set("segment.ms", "1");
    admin.alter_topic("log", compacted).await.unwrap();
    until_lags(&cluster, &[120]).await;
    commit(&cluster, 0, 92).await;
    until_lags(&cluster, &[60]).await;
}

#[tokio::test]
async fn the_gap_of_a_recovery_is_no_lag() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    api.append("log", 0, &["a", "b"]).await;
    api.read("log").await;
    cluster.kill(2);
    cluster.kill(3);
    api.status_when("two are down", |it| {
        it.nodes.iter().filter(|it| it.up).count() == 1
    })
    .await;
    cluster.cli("cluster recover --yes").succeeds().await;
    cluster.cli("produce log").input("c\n").succeeds().await;
    commit(&cluster, 0, 1).await;
    let group = cluster
        .group_when("it is described", |it| it.offsets[0].lag.is_some())
        .await;
    assert_eq!(group.offsets[0].lag, Some(2), "{group:?}");
}

#[tokio::test]
async fn a_partition_without_a_leader_keeps_its_lag_or_is_counted_as_unmeasured() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    let topic = NewTopic::new("log").partitions(3).replicas(1);
    cluster.client().admin().create_topic(topic).await.unwrap();
    for partition in 0..3 {
        api.append("log", partition, &["a"; 10]).await;
    }
    commit(&cluster, 0, 1).await;
    until_metric(&cluster, "lag", 29.0).await;
    let metric = async |cluster: &Cluster, id, name: &str| {
        let series = format!("millrace_group_{name}{{group=\"{GROUP}\"}}");
        cluster.http(id, "GET /metrics", &[]).await.metric(&series)
    };
    let mut coordinator = 1;
    while metric(&cluster, coordinator, "lag_records").await.is_none() {
        coordinator = coordinator % 3 + 1;
    }
    let [victim, other] = cluster.others(coordinator);
    cluster.kill(victim);
    // A record in each partition that is left shows when the lag has been measured again.
    let api = cluster.api(coordinator);
    let partitions = api.partitions_when("log", "all are listed", |_| true).await;
    for (index, _) in (0..)
        .zip(partitions)
        .filter(|(_, it)| it.replicas != [victim])
    {
        api.append("log", index, &["a"]).await;
    }
    eventually("the lag is measured again", async || {
        let lag = metric(&cluster, coordinator, "lag_records").await;
        require(lag, |it| *it == Some(31.0))
    })
    .await;

    cluster.stop(coordinator).await;
    cluster.launch(coordinator);
    cluster
        .api(coordinator)
        .status_when("it answers", |_| true)
        .await;
    eventually("one partition is unmeasured", async || {
        let mut found = Vec::new();
        for id in [coordinator, other] {
            found.extend(metric(&cluster, id, "unmeasured_partitions").await);
        }
        require(found, |it| *it == [1.0])
    })
    .await;
}
