//! Clocks that are wrong, machines that are suspended, and nodes that are cut off for long. Only a process's view of
//! the clocks changes, and never the machine's.

mod leases;

use millrace_client::NewTopic;
use millrace_proto::v1;

use crate::harness::*;
use crate::storm::rig::Rig;

const WEEK_SECONDS: i64 = 8 * 24 * 3600;

/// `log` keeps records for an hour, and has a size limit so that retention looks at it often. `brief` keeps none.
async fn create_topics(cluster: &Cluster) {
    let log = NewTopic::new("log")
        .partitions(1)
        .config("retention.ms", "1h");
    let brief = NewTopic::new("brief").partitions(cluster.ids().count() as u32);
    for topic in [
        log.config("retention.bytes", "1GiB"),
        brief.config("retention.ms", "1"),
    ] {
        cluster.client().admin().create_topic(topic).await.unwrap();
    }
}

/// Resolves once every leader has been through its partitions' retention from start to end.
async fn until_retention_has_run(cluster: &Cluster) {
    let (api, partitions) = (cluster.api(1), cluster.ids().count() as u32);
    for _ in 0..2 {
        api.deal("brief", partitions, 0..partitions).await;
        api.partitions_when("brief", "it is empty", |it| {
            it.start_offset.is_some() && it.start_offset == it.end_offset
        })
        .await;
    }
}

async fn kept(api: &Api, topic: &str) -> Vec<String> {
    values(&api.fetch(fetch_request(topic, 0, 0)).await.unwrap().records)
}

async fn until_skew_is_reported(cluster: &Cluster, id: u32, side: &str) {
    let words = format!("node {id} has a clock that is 8days {side}");
    for asked in cluster.ids() {
        let api = cluster.api(asked);
        api.status_when(&words, |it| {
            it.problems.iter().any(|it| it.contains(&words))
        })
        .await;
    }
}

#[tokio::test]
async fn a_leader_whose_clock_is_ahead_removes_nothing_until_a_majority_agrees() {
    let mut rig = Rig::start(3, &[]).await;
    create_topics(&rig.cluster).await;
    let leader = rig.cluster.api(1).leader("log").await;
    let api = rig.cluster.api(leader);
    api.append("log", 0, &["a"]).await;
    rig.set(leader, |it| it.clock_ahead_seconds = WEEK_SECONDS);
    until_retention_has_run(&rig.cluster).await;
    assert_eq!(kept(&api, "log").await, ["a"]);
    until_skew_is_reported(&rig.cluster, leader, "ahead").await;

    // It is wrong from the start, and one of the two that could outvote it is down.
    let [other, down] = rig.cluster.others(leader);
    rig.cluster.stop_all().await;
    [leader, other].into_iter().for_each(|id| rig.launch(id));
    api.status_when("the two agree on a leader", |it| it.moves.is_some())
        .await;
    api.leader("log").await;
    rig.launch(down);
    until_skew_is_reported(&rig.cluster, leader, "ahead").await;
    rig.cluster.api(1).end_offsets("brief").await;
    until_retention_has_run(&rig.cluster).await;
    assert_eq!(kept(&api, "log").await, ["a"]);

    rig.set(other, |it| it.clock_ahead_seconds = WEEK_SECONDS);
    api.partitions_when("log", "it has expired", |it| it.start_offset == Some(1))
        .await;
}

#[tokio::test]
async fn what_a_leader_stores_while_its_clock_is_behind_outlasts_the_correction() {
    let rig = Rig::start(3, &[]).await;
    create_topics(&rig.cluster).await;
    let leader = rig.cluster.api(1).leader("log").await;
    let api = rig.cluster.api(leader);
    rig.set(leader, |it| it.clock_ahead_seconds = -WEEK_SECONDS);
    api.append("log", 0, &["a"]).await;
    rig.set(leader, |it| it.clock_ahead_seconds = 0);
    until_retention_has_run(&rig.cluster).await;
    assert_eq!(kept(&api, "log").await, ["a"]);

    rig.set(leader, |it| it.clock_ahead_seconds = -WEEK_SECONDS);
    until_skew_is_reported(&rig.cluster, leader, "behind").await;
}

#[tokio::test]
async fn a_clock_that_is_ahead_forgets_no_producer_and_no_tombstone() {
    let rig = Rig::start(3, &["compaction.interval.ms=20"]).await;
    create_topics(&rig.cluster).await;
    let table = NewTopic::new("table")
        .partitions(1)
        .config("cleanup.policy", "compact")
        .config("segment.ms", "1");
    rig.cluster
        .client()
        .admin()
        .create_topic(table)
        .await
        .unwrap();
    let leader = rig.cluster.api(1).leader("table").await;
    let api = rig.cluster.api(leader);
    let created = api
        .records()
        .create_producer(v1::CreateProducerRequest {})
        .await;
    let tombstone = v1::Record {
        value: None,
        ..keyed("key", "")
    };
    let write = v1::ProduceRequest {
        producer: Some(v1::Producer {
            id: answer(created).unwrap().producer_id,
            ..Default::default()
        }),
        ..to_partition("table", 0, vec![keyed("key", "value"), tombstone])
    };
    api.produce(write.clone()).await.unwrap();
    eventually("the tombstone alone is left", async || {
        require(kept(&api, "table").await, |it| *it == [""])
    })
    .await;
    until_retention_has_run(&rig.cluster).await;

    rig.set(leader, |it| it.clock_ahead_seconds = WEEK_SECONDS);
    let mut other = Transactor::start(&api, "other").await;
    other
        .write_records("table", 0, vec![keyed("other", "new")])
        .await
        .unwrap();
    other.end(v1::Verdict::Commit).await.unwrap();
    until_retention_has_run(&rig.cluster).await;
    assert_eq!(kept(&api, "table").await, ["", "new"]);
    assert_eq!(
        base_offset(&api.produce(write).await.unwrap().results[0]),
        0
    );
}

#[tokio::test]
async fn a_slow_clock_that_hears_no_majority_of_clocks_has_no_producer_forgotten() {
    let mut rig = Rig::start(3, &[]).await;
    let api = rig.cluster.api(3);
    api.create("log", 1).await;
    let request = v1::CreateProducerRequest {};
    let created = api.records().create_producer(request).await;
    let write = v1::ProduceRequest {
        producer: Some(v1::Producer {
            id: answer(created).unwrap().producer_id,
            ..Default::default()
        }),
        ..to_partition("log", 0, vec![keyed("key", "value")])
    };
    rig.launch_as(4, rig.cluster.joining(4, 3));
    rig.cluster.healthy_as(&[1, 2, 3, 4]).await;

    // Nodes 1 and 3 are a majority of the partition's replicas, and not of the four clocks.
    rig.cluster.stop(1).await;
    (2..=4).for_each(|id| rig.cluster.kill(id));
    rig.set(1, |it| it.clock_ahead_seconds = -WEEK_SECONDS);
    rig.launch(1);
    rig.cluster.node(1).logs("is a member of cluster").await;
    rig.launch(3);
    let stored = Some(v1::produce_result::Result::BaseOffset(0));
    eventually("node 1 takes the write", async || {
        require(rig.cluster.api(1).produce(write.clone()).await, |it| {
            it.as_ref().is_ok_and(|it| it.results[0].result == stored)
        })
    })
    .await
    .unwrap();

    rig.set(1, |it| it.clock_ahead_seconds = 0);
    rig.launch(2);
    rig.launch_as(4, rig.cluster.joining(4, 3));
    rig.cluster.healthy_as(&[1, 2, 3, 4]).await;
    api.append("log", 0, &["has quiet producers forgotten"])
        .await;
    assert_eq!(api.produce(write).await.unwrap().results[0].result, stored);
}

#[tokio::test]
async fn two_slow_clocks_of_five_take_no_write_until_they_have_heard_a_third() {
    let mut rig = Rig::start(3, &[]).await;
    create_topics(&rig.cluster).await;
    for id in [4, 5] {
        rig.launch_as(id, rig.cluster.joining(id, 3));
    }
    rig.cluster.healthy_as(&[1, 2, 3, 4, 5]).await;
    let api = rig.cluster.api(1);
    let partitions = api.partitions_when("log", "it exists", |_| true).await;
    let [first, second, third] = partitions[0].replicas[..].try_into().unwrap();

    // A node without a majority knows only what its last checkpoint does.
    rig.cluster.stop(first).await;
    rig.cluster.stop(second).await;
    let others = (1..=5).filter(|id| ![first, second].contains(id));
    others.for_each(|id| rig.cluster.kill(id));
    let launch = |rig: &mut Rig, id| match id {
        1..=3 => rig.launch(id),
        _ => rig.launch_as(id, rig.cluster.joining(id, 3)),
    };
    for id in [first, second] {
        rig.set(id, |it| it.clock_ahead_seconds = -WEEK_SECONDS);
        launch(&mut rig, id);
    }
    let write = to_partition("log", 0, vec![keyed("key", "value")]);
    for id in [first, second] {
        rig.cluster.node(id).logs("is a member of cluster").await;
        let api = rig.cluster.api(id);
        eventually("the clock is all that keeps the write out", async || {
            let answer = format!("{:?}", api.produce(write.clone()).await);
            assert!(!answer.contains("BaseOffset"), "{answer}");
            require(answer, |it| it.contains("to trust its clock"))
        })
        .await;
    }

    launch(&mut rig, third);
    assert_eq!(rig.cluster.api(first).append("log", 0, &["a"]).await, 0);
}

#[tokio::test]
async fn a_step_of_a_lone_nodes_clock_removes_nothing_even_after_a_restart() {
    let mut rig = Rig::start(1, &[]).await;
    create_topics(&rig.cluster).await;
    let api = rig.cluster.api(1);
    api.append("log", 0, &["a"]).await;
    rig.set(1, |it| it.clock_ahead_seconds = WEEK_SECONDS);
    until_retention_has_run(&rig.cluster).await;
    assert_eq!(kept(&api, "log").await, ["a"]);

    rig.cluster.stop(1).await;
    rig.launch(1);
    rig.cluster.healthy().await;
    until_retention_has_run(&rig.cluster).await;
    assert_eq!(kept(&rig.cluster.api(1), "log").await, ["a"]);
}

#[tokio::test]
async fn a_lone_node_whose_clock_is_ahead_at_its_start_removes_nothing() {
    let mut rig = Rig::start(1, &[]).await;
    create_topics(&rig.cluster).await;
    rig.cluster.api(1).append("log", 0, &["a"]).await;
    until_retention_has_run(&rig.cluster).await;

    // The second start finds the same clock as the first, and the third finds it put right.
    for seconds in [WEEK_SECONDS, WEEK_SECONDS, 0] {
        rig.cluster.stop(1).await;
        rig.set(1, |it| it.clock_ahead_seconds = seconds);
        rig.launch(1);
        rig.cluster.healthy().await;
        until_retention_has_run(&rig.cluster).await;
        assert_eq!(kept(&rig.cluster.api(1), "log").await, ["a"]);
    }
}
