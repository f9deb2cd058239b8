//! Consumer groups.

use millrace_client::{Assignor, Event, StartAt};

use crate::harness::*;

const SIX: [u32; 6] = [0, 1, 2, 3, 4, 5];

/// Has a settled group read six records, and returns how many each member read, most first.
async fn counts(partitions: u32, members: usize) -> Vec<usize> {
    let cluster = Cluster::with_log(partitions).await;
    let workers = cluster.workers(members).await;
    cluster.api(1).deal("log", partitions, 0..6).await;
    assert_eq!(read_by(&workers, 6).await, SIX);
    let mut counts: Vec<_> = workers.iter().map(|it| it.records().len()).collect();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    counts
}

#[tokio::test]
async fn two_consumers_in_one_group_read_each_record_once() {
    assert_eq!(counts(2, 2).await, [3, 3]);
}

#[tokio::test]
async fn two_consumers_in_different_groups_each_read_every_record() {
    let cluster = Cluster::with_log(3).await;
    cluster.api(1).deal("log", 3, 0..6).await;
    for group in ["billing", "mail"] {
        let worker = Worker::join(&cluster.client(), group, &["log"], patient()).await;
        assert_eq!(read_by(std::slice::from_ref(&worker), 6).await, SIX);
        worker.close().await;
    }
}

#[tokio::test]
async fn one_consumer_reads_all_three_partitions() {
    assert_eq!(counts(3, 1).await, [6]);
}

#[tokio::test]
async fn of_three_consumers_of_one_partition_two_stand_by() {
    assert_eq!(counts(1, 3).await, [6, 0, 0]);
}

#[tokio::test]
async fn three_consumers_of_three_partitions_have_one_each() {
    assert_eq!(counts(3, 3).await, [2, 2, 2]);
}

#[tokio::test]
async fn a_third_consumer_of_two_partitions_stands_by_until_an_owner_leaves() {
    let cluster = Cluster::with_log(2).await;
    let mut workers = cluster.workers(3).await;
    assert_eq!(
        shares(&cluster.settled(3).await),
        [vec![0], vec![1], vec![]]
    );

    workers.remove(0).close().await;
    cluster.api(1).deal("log", 2, 0..6).await;
    read_by(&workers, 6).await;
    assert_eq!(
        [workers[0].numbers(), workers[1].numbers()],
        [[1, 3, 5], [0, 2, 4]]
    );
}

#[tokio::test]
async fn three_consumers_of_four_partitions_have_two_one_and_one() {
    let cluster = Cluster::with_log(4).await;
    let _workers = cluster.workers(3).await;
    let mut counts: Vec<_> = shares(&cluster.settled(3).await)
        .iter()
        .map(Vec::len)
        .collect();
    counts.sort_unstable();
    assert_eq!(counts, [1, 1, 2]);
}

#[tokio::test]
async fn range_and_round_robin_split_three_partitions_between_two_consumers() {
    let cluster = Cluster::with_log(3).await;
    for (assignor, expected) in [
        (Assignor::Range, [vec![0, 1], vec![2]]),
        (Assignor::RoundRobin, [vec![0, 2], vec![1]]),
    ] {
        let client = cluster.client();
        let join = || Worker::join(&client, GROUP, &["log"], patient().assignor(assignor));
        let (first, second) = (join().await, join().await);
        assert_eq!(shares(&cluster.settled(2).await), expected);
        tokio::join!(first.close(), second.close());
    }
}

#[tokio::test]
async fn a_consumer_that_joins_after_two_records_were_committed_starts_at_the_third() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 1..5).await;
    let mut first = cluster.consumer(patient()).await;
    assert_eq!(
        [next_number(&mut first).await, next_number(&mut first).await],
        [1, 2]
    );
    first.close().await.unwrap();

    // A committed offset counts for more than where the consumer would start.
    let mut second = cluster.consumer(patient().start(StartAt::End)).await;
    assert_eq!(next_number(&mut second).await, 3);
}

#[tokio::test]
async fn a_group_keeps_an_offset_for_each_partition_of_each_topic_apart_from_other_groups() {
    let cluster = Cluster::with_log(2).await;
    let (api, client) = (cluster.api(1), cluster.client());
    api.create("mail", 1).await;
    for (group, log, mail) in [("early", 0..3, 3..4), ("late", 4..6, 6..8)] {
        let count = mail.end as usize;
        tokio::join!(api.deal("log", 2, log), api.deal("mail", 1, mail));
        let worker = Worker::join(&client, group, &["log", "mail"], patient()).await;
        read_by(std::slice::from_ref(&worker), count).await;
        worker.close().await;
    }
    assert_eq!(cluster.committed("early").await, "log-0=2 log-1=1 mail-0=1");
    assert_eq!(cluster.committed("late").await, "log-0=3 log-1=2 mail-0=3");
}

#[tokio::test]
async fn members_that_subscribe_to_different_topics_get_only_their_own() {
    let cluster = Cluster::with_log(2).await;
    cluster.api(1).create("mail", 2).await;
    let both = Worker::join(&cluster.client(), GROUP, &["log", "mail"], patient()).await;
    let workers = [both, cluster.worker().await];
    cluster.settled(2).await;
    cluster.api(1).deal("log", 2, 0..2).await;
    cluster.api(1).deal("mail", 2, 2..4).await;
    read_by(&workers, 4).await;
    assert_eq!(workers.each_ref().map(Worker::numbers), [[2, 3], [0, 1]]);
}

#[tokio::test]
async fn a_group_follows_a_topic_that_is_created_grown_deleted_and_created_again() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    let from_the_end = patient().start(StartAt::End);
    let mut consumer = cluster.consumer(from_the_end).await;

    api.create("log", 1).await;
    api.deal("log", 1, 0..1).await;
    assert_eq!(next_number(&mut consumer).await, 0);
    consumer.commit().await.unwrap();
    api.resize("log", 2).await.unwrap();
    api.deal("log", 2, 1..2).await;
    assert_eq!(next_number(&mut consumer).await, 1);
    consumer.commit().await.unwrap();

    api.delete("log", "").await.unwrap();
    assert_eq!(
        next_event(&mut consumer).await,
        Event::Lost(vec![log(0), log(1)])
    );
    assert_eq!(cluster.committed(GROUP).await, "");
    api.create("log", 1).await;
    api.deal("log", 1, 7..8).await;
    assert_eq!(next_number(&mut consumer).await, 7);
}
