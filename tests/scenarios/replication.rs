//! Replication.

use millrace_client::{Client, ProducerOptions, Record, StartAt};
use millrace_proto::v1::Outcome;
use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn a_follower_takes_over_from_a_dead_leader_and_clients_go_on_unaided() {
    let mut cluster = Cluster::start(3).await;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    // The client is told only of the node that will die.
    let client = Client::new([cluster.address(leader)]);
    let producer = client
        .producer("log", ProducerOptions::default())
        .await
        .unwrap();
    let mut reader = client.reader("log", 0, StartAt::Start).await.unwrap();

    for offset in 0..20 {
        let delivery = producer
            .send(Record::new(offset.to_string()))
            .await
            .unwrap();
        if offset == 10 {
            cluster.kill(leader);
        }
        assert_eq!(delivery.await.unwrap().offset, offset);
        let record = within_deadline("the record is read", reader.next())
            .await
            .unwrap();
        assert_eq!(
            (record.offset, record.value),
            (offset, Some(offset.to_string().into()))
        );
    }

    let survivor = cluster.api(cluster.others(leader)[0]);
    assert_ne!(survivor.leader("log").await, leader);
    assert_eq!(survivor.end_offsets("log").await, [20]);
}

#[tokio::test]
async fn a_lagging_follower_leaves_the_in_sync_list_until_it_has_caught_up() {
    // The long node timeout leaves lag as the only reason to drop the follower.
    let mut cluster =
        Cluster::start_with(3, &["replica.lag.time.max.ms=500", "node.timeout.ms=10000"]).await;
    cluster.api(1).create("log", 1).await;
    let leader = cluster.api(1).leader("log").await;
    let (api, [_, laggard]) = (cluster.api(leader), cluster.others(leader));
    // A restart hands over what it leads: a status would wait for a frozen leader of the metadata until it is down.
    cluster.stop(laggard).await;
    cluster.bring_back(laggard).await;
    api.partitions_when("log", "all are in sync", |partition| {
        partition.in_sync.len() == 3
    })
    .await;

    cluster.node(laggard).signal(Signal::STOP);
    api.append("log", 0, &["missed"]).await;
    api.partitions_when("log", "the laggard alone is out of sync", |partition| {
        partition.in_sync.len() == 2 && !partition.in_sync.contains(&laggard)
    })
    .await;
    let status = api.status().await;
    assert!(
        !status.healthy && status.nodes.iter().all(|node| node.up),
        "{status:?}"
    );

    cluster.node(laggard).signal(Signal::CONT);
    api.partitions_when("log", "all are in sync again", |partition| {
        partition.in_sync.len() == 3
    })
    .await;
    assert_eq!(cluster.api(laggard).read_values("log").await, [["missed"]]);
}

#[tokio::test]
async fn with_two_of_three_nodes_down_writes_fail_and_say_so() {
    let mut cluster = Cluster::start_with(3, &["write.timeout.ms=1500"]).await;
    let api = cluster.api(3);
    // The survivor leads one of the partitions, and follows in the others.
    api.create("log", 3).await;
    for partition in 0..3 {
        api.append("log", partition, &["before"]).await;
    }
    cluster.kill(1);
    cluster.kill(2);

    let mut refused = Vec::new();
    for partition in 0..3 {
        let error = api
            .produce(to_partition("log", partition, text_records(&["during"])))
            .await
            .unwrap_err();
        assert_mentions(&error.message, &["majority"]);
        assert_ne!(error.outcome(), Outcome::Unspecified);
        refused.push(error.outcome() == Outcome::NothingStored);
    }

    cluster.launch(1);
    cluster.bring_back(2).await;
    for partition in 0..3 {
        api.append("log", partition, &["after"]).await;
    }
    for (stored, refused) in api.read_values("log").await.into_iter().zip(refused) {
        let is_a_write_in_doubt = !refused && stored == ["before", "during", "after"];
        assert!(
            stored == ["before", "after"] || is_a_write_in_doubt,
            "{stored:?}, refused: {refused}"
        );
    }
}

#[tokio::test]
async fn with_two_of_three_nodes_down_produce_acknowledges_nothing_and_says_why() {
    let mut cluster = Cluster::start_with(3, &["write.timeout.ms=1500"]).await;
    cluster.api(1).create("log", 1).await;
    cluster.kill(1);
    cluster.kill(2);
    let output = cluster
        .cli("produce log --json --timeout 4s")
        .input("hello\n")
        .exits(1)
        .await;
    output.complains_of(&["majority"]);
    assert_eq!(output.text(), "");
}
