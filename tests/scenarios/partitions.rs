//! Topics and partitions.

use std::collections::BTreeSet;

use futures_util::future::{join_all, try_join_all};
use millrace_client::{
    Header, NewTopic, Partitioner, Producer, ProducerOptions, Record, StartAt, Stored, StoredRecord,
};
use millrace_proto::v1::{self, ErrorCode};

use crate::harness::*;

/// A cluster with the topic `log`, and a producer for it.
async fn producing(partitions: u32, options: ProducerOptions) -> (Cluster, Producer) {
    let cluster = Cluster::start(3).await;
    let client = cluster.client();
    client
        .admin()
        .create_topic(NewTopic::new("log").partitions(partitions))
        .await
        .unwrap();
    cluster.healthy().await;
    let producer = client.producer("log", options).await.unwrap();
    (cluster, producer)
}

/// Sends without waiting in between, and returns where each record went.
async fn send_all(producer: &Producer, records: impl IntoIterator<Item = Record>) -> Vec<Stored> {
    let mut deliveries = Vec::new();
    for record in records {
        deliveries.push(producer.send(record).await.unwrap());
    }
    producer.flush().await.unwrap();
    try_join_all(deliveries).await.unwrap()
}

fn numbered(count: usize) -> impl Iterator<Item = Record> {
    (0..count).map(|number| Record::new(format!("{number:05}")))
}

async fn read_from_start(cluster: &Cluster, count: usize) -> Vec<StoredRecord> {
    let mut reader = cluster
        .client()
        .reader("log", 0, StartAt::Start)
        .await
        .unwrap();
    let mut records = Vec::new();
    while records.len() < count {
        records.push(
            within_deadline("a record is read", reader.next())
                .await
                .unwrap(),
        );
    }
    records
}

#[tokio::test]
async fn three_partitions_of_three_replicas_are_led_by_different_nodes() {
    let cluster = Cluster::start(3).await;
    let admin = cluster.client().admin();
    admin
        .create_topic(NewTopic::new("email.send").partitions(3).replicas(3))
        .await
        .unwrap();

    let partitions = admin.describe_topic("email.send").await.unwrap().partitions;
    let mut leaders: Vec<_> = partitions
        .iter()
        .map(|partition| partition.leader)
        .collect();
    leaders.sort();
    assert_eq!(leaders, [Some(1), Some(2), Some(3)]);
    for mut partition in partitions {
        partition.replicas.sort();
        assert_eq!(partition.replicas, [1, 2, 3]);
    }
}

#[tokio::test]
async fn a_topic_of_one_replica_is_unavailable_but_not_lost_while_its_node_is_down() {
    let mut cluster = Cluster::start_with(3, &["write.timeout.ms=2000"]).await;
    let topic = NewTopic::new("log").partitions(1).replicas(1);
    cluster.client().admin().create_topic(topic).await.unwrap();
    let holder = cluster.api(1).leader("log").await;
    let api = cluster.api(cluster.others(holder)[0]);
    api.append("log", 0, &["before"]).await;

    cluster.kill(holder);
    api.partitions_when("log", "there is no leader", |partition| {
        partition.leader.is_none()
    })
    .await;
    let (write, read) = tokio::join!(
        api.produce(to_topic("log", text_records(&["refused"]))),
        api.fetch(fetch_request("log", 0, 0))
    );
    assert_refused(write, ErrorCode::Unavailable);
    assert!(
        read.as_ref()
            .is_err_and(|error| error.code() == ErrorCode::Unavailable && error.retriable),
        "{read:?}"
    );

    cluster.bring_back(holder).await;
    api.append("log", 0, &["after"]).await;
    assert_eq!(api.read_values("log").await, [["before", "after"]]);
}

#[tokio::test]
async fn running_producers_and_readers_use_new_partitions_and_skip_no_record() {
    let (cluster, producer) = producing(
        3,
        ProducerOptions::default().partitioner(Partitioner::RoundRobin),
    )
    .await;
    let mut reader = cluster
        .client()
        .topic_reader("log", StartAt::End)
        .await
        .unwrap();
    let mut sent = send_all(&producer, numbered(10)).await;

    cluster
        .client()
        .admin()
        .resize_topic("log", 5)
        .await
        .unwrap();
    eventually("the producer has used all five partitions", async || {
        sent.extend(send_all(&producer, numbered(5)).await);
        require(
            sent.iter()
                .map(|stored| stored.partition)
                .collect::<BTreeSet<_>>(),
            |used| used.len() == 5,
        )
    })
    .await;

    let mut unread: BTreeSet<_> = sent
        .iter()
        .map(|stored| (stored.partition, stored.offset))
        .collect();
    while !unread.is_empty() {
        let record = within_deadline("every record is read", reader.next())
            .await
            .unwrap();
        assert!(
            unread.remove(&(record.partition, record.offset)),
            "{record:?} was read twice"
        );
    }
}

#[tokio::test]
async fn a_key_lands_where_java_puts_it_and_is_read_in_the_order_sent() {
    let (cluster, producer) = producing(5, ProducerOptions::default().batch_bytes(500)).await;
    let mut records = Vec::new();
    let mut expected = vec![Vec::new(); 5];
    for round in 0..100 {
        for (key, partition) in java_partitions(5) {
            records.push(Record::new(format!("{key} {round}")).key(key));
            expected[partition as usize].push(format!("{key} {round}"));
        }
    }
    send_all(&producer, records).await;
    assert_eq!(cluster.api(1).read_values("log").await, expected);
}

#[tokio::test]
async fn keyless_records_fill_a_batch_for_one_partition_and_then_move_on() {
    const BATCH_BYTES: usize = 2_000;
    let (_cluster, producer) =
        producing(3, ProducerOptions::default().batch_bytes(BATCH_BYTES)).await;
    let stored = send_all(&producer, vec![Record::new(vec![0; 100]); 200]).await;

    let runs: Vec<_> = stored
        .chunk_by(|a, b| a.partition == b.partition)
        .map(|run| run.len() * 100)
        .collect();
    let (_, full_runs) = runs.split_last().unwrap();
    assert!(
        full_runs
            .iter()
            .all(|bytes| (BATCH_BYTES / 2..BATCH_BYTES).contains(bytes)),
        "{runs:?}"
    );
    assert_eq!(
        stored
            .iter()
            .map(|stored| stored.partition)
            .collect::<BTreeSet<_>>(),
        [0, 1, 2].into()
    );
}

#[tokio::test]
async fn keyless_records_go_to_each_partition_in_turn_with_round_robin() {
    let (cluster, producer) = producing(
        3,
        ProducerOptions::default().partitioner(Partitioner::RoundRobin),
    )
    .await;
    send_all(&producer, ["a", "b", "c", "d", "e", "f"].map(Record::new)).await;
    assert_eq!(
        cluster.api(1).read_values("log").await,
        [["a", "d"], ["b", "e"], ["c", "f"]]
    );
}

#[tokio::test]
async fn one_partition_gives_the_records_of_all_producers_one_order() {
    let (cluster, _) = producing(1, ProducerOptions::default()).await;
    let producers = ["a", "b", "c"].map(async |name| {
        let producer = cluster
            .client()
            .producer("log", ProducerOptions::default().batch_bytes(300))
            .await
            .unwrap();
        let values: Vec<_> = (0..300).map(|number| format!("{name}{number}")).collect();
        let stored = send_all(&producer, values.iter().cloned().map(Record::new)).await;
        assert!(stored.is_sorted());
        stored.into_iter().zip(values)
    });
    let mut acknowledged: Vec<_> = join_all(producers).await.into_iter().flatten().collect();
    acknowledged.sort();

    let (stored, order): (Vec<_>, Vec<_>) = acknowledged.into_iter().unzip();
    assert!(stored.iter().map(|stored| stored.offset).eq(0..900));
    for id in cluster.ids() {
        assert_eq!(cluster.api(id).read_values("log").await[0], order);
    }
}

#[tokio::test]
async fn any_bytes_come_back_unchanged_and_empty_stays_distinct_from_missing() {
    let (cluster, producer) = producing(1, ProducerOptions::default()).await;
    let messages = awkward_records();
    let records = messages.iter().cloned().map(|message| {
        let mut record = Record::default().timestamp(message.timestamp());
        (record.key, record.value) = (message.key, message.value);
        record.headers = message
            .headers
            .into_iter()
            .map(|v1::Header { key, value }| Header { key, value })
            .collect();
        record
    });
    let records: Vec<_> = records.collect();
    // Each client writes them once, and reads both copies.
    send_all(&producer, records.clone()).await;
    cluster
        .api(1)
        .produce(to_topic("log", messages.clone()))
        .await
        .unwrap();

    let read = read_from_start(&cluster, 2 * records.len())
        .await
        .into_iter()
        .map(Record::from);
    assert_eq!(
        read.collect::<Vec<_>>(),
        [records.clone(), records].concat()
    );
    let fetched = cluster.api(2).read("log").await.remove(0).into_iter();
    let fetched = fetched.map(|message| v1::Record {
        offset: None,
        ..message
    });
    assert_eq!(
        fetched.collect::<Vec<_>>(),
        [messages.clone(), messages].concat()
    );
}

#[tokio::test]
async fn a_record_that_was_read_can_be_read_again_from_the_start() {
    let (mut cluster, producer) = producing(1, ProducerOptions::default()).await;
    send_all(&producer, numbered(100)).await;
    let first = read_from_start(&cluster, 100).await;
    assert!(
        first
            .iter()
            .map(|record| record.value.clone())
            .eq(numbered(100).map(|record| record.value))
    );
    assert_eq!(read_from_start(&cluster, 100).await, first);

    cluster.stop_all().await;
    cluster.launch_all().await;
    assert_eq!(read_from_start(&cluster, 100).await, first);
}
