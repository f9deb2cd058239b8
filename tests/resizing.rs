//! Topics that grow and shrink while they are in use.

mod compacted;
mod draining;
mod order;
mod whole_topic;

use millrace_client::{ErrorCode as Code, NewTopic};
use millrace_proto::v1::{ErrorCode, Record, Verdict};
use millrace_record::{Compression, partition_for_key};

use crate::harness::*;
use crate::kafka::Wire;

/// A record whose key has these partitions among these counts.
fn placed(places: [(u32, u32); 2], value: &str) -> Record {
    let fits = |key: &String| {
        places
            .iter()
            .all(|&(partition, count)| partition_for_key(key.as_bytes(), count) == partition)
    };
    keyed(
        &(0..1000).map(|it| it.to_string()).find(fits).unwrap(),
        value,
    )
}

#[tokio::test]
async fn a_topic_that_kafka_clients_write_to_grows_and_shrinks_only_by_force() {
    let cluster = Cluster::with_log(2).await;
    let mut wire = Wire::to(&cluster, cluster.api(1).leader("log").await).await;
    let one = || batch(vec![record("a")], Compression::None, None);
    assert_eq!(wire.append(one()).await, Ok(0));
    cluster.printed("topic resize log --partitions 3").await;
    assert_eq!(wire.append(one()).await, Ok(1));

    let unasked = cluster
        .cli("topic resize log --partitions 1 --force")
        .exits(2)
        .await;
    unasked.complains_of(&["--yes"]);
    let refused = cluster
        .cli("topic resize log --partitions 1 --yes")
        .exits(1)
        .await;
    refused.complains_of(&["Kafka client", "--force"]);
    assert_eq!(cluster.api(2).list().await[0].partition_count, 3);
    let forced = cluster
        .printed("topic resize log --partitions 1 --yes --force")
        .await;
    assert_mentions(&forced, &["1 partition", "Partitions 1 to 2 are draining"]);
    assert_eq!(wire.append(one()).await, Ok(2));
}

#[tokio::test]
async fn a_compacted_topic_never_shrinks_and_grows_only_by_force() {
    let cluster = Cluster::start(1).await;
    let admin = cluster.client().admin();
    admin
        .create_topic(
            NewTopic::new("log")
                .partitions(2)
                .config("cleanup.policy", "compact"),
        )
        .await
        .unwrap();
    for refused in [
        admin.resize_topic("log", 3).await,
        admin.force_resize_topic("log", 1).await,
    ] {
        let error = refused.unwrap_err();
        assert_eq!(error.code(), Code::InvalidRequest);
        assert_mentions(&error.to_string(), &["compacted", "new topic"]);
    }
    assert_eq!(
        admin
            .force_resize_topic("log", 3)
            .await
            .unwrap()
            .partition_count,
        3
    );
}

#[tokio::test]
async fn a_resize_that_cannot_finish_is_undone_and_says_why_and_the_topic_stays_writable() {
    let mut cluster = Cluster::start(3).await;
    let admin = cluster.client().admin();
    admin
        .create_topic(NewTopic::new("log").partitions(3).replicas(1))
        .await
        .unwrap();
    let holders = Vec::from_iter(
        admin
            .describe_topic("log")
            .await
            .unwrap()
            .partitions
            .iter()
            .map(|it| it.replicas[0]),
    );
    let producer = cluster
        .client()
        .producer("log", Default::default())
        .await
        .unwrap();
    let write = async || {
        producer
            .send_to(0, millrace_client::Record::new("a"))
            .await
            .unwrap()
            .await
            .unwrap()
            .offset
    };
    assert_eq!(write().await, 0);
    cluster.kill(holders[2]);

    let resizing = cluster.cli("topic resize log --partitions 4").exits(1);
    let writing = async {
        eventually("it is under way", async || {
            require(admin.list_topics().await.unwrap(), |it| {
                it[0].resizing_to == Some(4)
            })
        })
        .await;
        assert_eq!(write().await, 1);
    };
    tokio::join!(resizing, writing)
        .0
        .complains_of(&["undone", "partition 2"]);
    assert_mentions(
        &cluster.printed("topic describe log").await,
        &["3 partitions", "undone", "partition 2"],
    );
    assert_eq!(write().await, 2);

    cluster.bring_back(holders[2]).await;
    let resized = admin.resize_topic("log", 2).await.unwrap();
    assert_eq!((resized.partition_count, resized.resize_failure), (2, None));
    assert_eq!(write().await, 3);
}

#[tokio::test]
async fn a_waiting_group_says_which_partition_it_waits_for_and_unrelated_ones_go_on() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    api.produce(to_topic("log", vec![placed([(0, 2), (2, 4)], "0")]))
        .await
        .unwrap();
    let mut consumer = cluster.consumer(patient()).await;
    assert_eq!(next_number(&mut consumer).await, 0);
    api.resize("log", 4).await.unwrap();
    api.produce(to_topic("log", vec![placed([(0, 2), (2, 4)], "2")]))
        .await
        .unwrap();
    cluster
        .group_when("it waits", |it| {
            it.offsets
                .iter()
                .map(|it| it.waiting_for)
                .eq([None, None, Some(0), None])
        })
        .await;
    api.produce(to_topic("log", vec![placed([(1, 2), (3, 4)], "1")]))
        .await
        .unwrap();
    assert_eq!(next_number(&mut consumer).await, 1);

    assert_mentions(
        &cluster.printed("group describe workers").await,
        &["log-2 is waiting for log-0"],
    );
    let json = cluster
        .cli("group describe workers --json")
        .succeeds()
        .await
        .json();
    assert_eq!(json["offsets"][2]["waiting_for"], 0);
    consumer.commit().await.unwrap();
    assert_eq!(next_number(&mut consumer).await, 2);
}

#[tokio::test]
async fn a_transaction_that_is_open_through_a_shrink_ends_whole_and_holds_back_what_follows() {
    for (verdict, expected) in [(Verdict::Commit, &[0, 1][..]), (Verdict::Abort, &[1])] {
        let cluster = Cluster::with_log(2).await;
        let (api, value) = (cluster.api(1), |value| {
            vec![placed([(1, 2), (0, 1)], value)]
        });
        let mut transactor = Transactor::start(&api, "t").await;
        transactor
            .write_records("log", 1, value("0"))
            .await
            .unwrap();
        api.resize("log", 1).await.unwrap();
        assert_refused(
            transactor.clone().write(1, &["late"]).await,
            ErrorCode::PartitionNotFound,
        );
        api.produce(to_topic("log", value("1"))).await.unwrap();

        let mut consumer = cluster
            .consumer(patient().commit_interval(order::COMMIT_INTERVAL))
            .await;
        cluster
            .group_when("it waits", |it| {
                it.offsets
                    .first()
                    .is_some_and(|it| it.waiting_for == Some(1))
            })
            .await;
        transactor.end(verdict).await.unwrap();
        for &number in expected {
            assert_eq!(next_number(&mut consumer).await, number);
        }
    }
}

#[tokio::test]
async fn a_group_that_reads_until_the_end_stops_at_a_barrier_behind_an_open_transaction() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    api.append("log", 0, &["before"]).await;
    api.append("log", 1, &["before"]).await;
    let mut transactor = Transactor::start(&api, "t").await;
    transactor.write(1, &["open"]).await.unwrap();
    api.resize("log", 3).await.unwrap();
    api.append("log", 0, &["after"]).await;
    api.append("log", 2, &["after"]).await;

    let commands = ["at-least-once", "at-most-once"]
        .map(|it| format!("consume log --until-end --group {it} --delivery {it}"));
    for command in &commands {
        assert_eq!(cluster.printed(command).await, "before\nbefore\n");
    }
    transactor.end(Verdict::Commit).await.unwrap();
    eventually("the transaction is finished", async || {
        let read = cluster
            .printed("consume log --until-end --partition 1")
            .await;
        require(read, |it| it == "before\nopen\n")
    })
    .await;
    for command in &commands {
        assert_eq!(cluster.printed(command).await, "open\nafter\nafter\n");
    }
}
