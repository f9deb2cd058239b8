//! Groups under load, while their members come and go and their nodes die.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_client::{Client, CommitMode, Event, Record, StartAt, StoredRecord};
use rustix::process::Signal;

use crate::harness::*;

/// Stops the load, closes the workers once they have read all of it, and checks that each record was read once.
async fn assert_read_once(
    cluster: &Cluster,
    load: Load,
    workers: Vec<Worker>,
    mut read: Vec<StoredRecord>,
) {
    load.finish().await;
    let ends = cluster
        .client()
        .admin()
        .list_offsets("log", StartAt::End)
        .await;
    let ends = ends.unwrap();
    let total = ends.iter().map(|end| end.offset as usize).sum::<usize>();
    eventually("everything is read", async || {
        let counts = workers.iter().map(|worker| worker.records().len());
        require(read.len() + counts.sum::<usize>(), |&count| count >= total)
    })
    .await;
    for worker in workers {
        read.extend(worker.close().await);
    }
    let mut by_partition = BTreeMap::<_, Vec<_>>::new();
    for record in read {
        by_partition
            .entry(record.partition)
            .or_default()
            .push(record.offset);
    }
    for end in &ends {
        let mut offsets = by_partition.remove(&end.partition).unwrap();
        offsets.sort_unstable();
        assert!(
            offsets.into_iter().eq(0..end.offset),
            "a record of {end:?} was lost or repeated"
        );
    }
    let committed = ends
        .iter()
        .map(|end| format!("log-{}={}", end.partition, end.offset));
    assert_eq!(
        cluster.committed(GROUP).await,
        Vec::from_iter(committed).join(" ")
    );
}

/// Waits until a worker has read more than it has now.
async fn advance(worker: &Worker) {
    let before = worker.records().len();
    eventually("the worker reads on", async || {
        require(worker.records().len(), |&now| now > before)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_consumers_come_and_go_under_load_and_only_their_partition_is_ever_touched() {
    let cluster = Cluster::with_log(4).await;
    let workers = cluster.workers(2).await;
    let load = Load::start(&cluster, "log").await;
    advance(&workers[0]).await;
    advance(&workers[1]).await;
    let told = |worker: &Worker| worker.changes().len();
    let (mut read, mut seen) = (Vec::new(), [told(&workers[0]), told(&workers[1])]);

    for _ in 0..20 {
        let visitor = cluster.worker().await;
        advance(&visitor).await;
        let [Event::Assigned(moved)] = &visitor.changes()[..] else {
            panic!("the visitor was told {:?}", visitor.changes());
        };
        assert_eq!(moved.len(), 1);
        read.extend(visitor.close().await);
        let expected = [
            Event::Revoked(moved.clone()),
            Event::Assigned(moved.clone()),
        ];
        eventually(
            "the partition is back, and no other was touched",
            async || {
                let news = workers
                    .iter()
                    .zip(seen)
                    .flat_map(|(it, seen)| it.changes().split_off(seen));
                require(Vec::from_iter(news), |news| *news == expected)
            },
        )
        .await;
        seen = [told(&workers[0]), told(&workers[1])];
    }
    assert_read_once(&cluster, load, workers, read).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn killing_the_coordinator_or_a_consumers_node_keeps_every_assignment() {
    let mut cluster = Cluster::with_log(3).await;
    let mut workers = Vec::new();
    for node in cluster.ids() {
        // Each is told only of its own node, so every round kills some consumer's.
        let client = Client::new([cluster.address(node)]).with_timeout(DEADLINE);
        let options = patient().commit_interval(Duration::ZERO);
        workers.push(Worker::join(&client, GROUP, &["log"], options).await);
    }
    let before = cluster.settled(3).await;
    let load = Load::start(&cluster, "log").await;
    for worker in &workers {
        advance(worker).await;
    }
    let changes: Vec<_> = workers.iter().map(Worker::changes).collect();

    for round in 0..3 {
        let coordinator = cluster.settled(3).await.coordinator;
        let victim = match round {
            0 => cluster.others(coordinator)[0],
            _ => coordinator,
        };
        match round {
            2 => cluster.stop(victim).await,
            _ => cluster.kill(victim),
        }
        load.advance(100).await;
        for worker in &workers {
            advance(worker).await;
        }
        assert_eq!(cluster.settled(3).await.members, before.members);
        cluster.bring_back(victim).await;
    }
    assert_eq!(Vec::from_iter(workers.iter().map(Worker::changes)), changes);
    assert_read_once(&cluster, load, workers, Vec::new()).await;
}

#[tokio::test]
async fn a_consumer_leaves_a_frozen_node_for_another_and_keeps_its_partition() {
    let mut cluster = Cluster::with_log(1).await;
    let client = Client::new([cluster.address(1)]).with_timeout(DEADLINE);
    let workers = [Worker::join(&client, GROUP, &["log"], patient()).await];
    cluster.api(2).deal("log", 1, 0..1).await;
    read_by(&workers, 1).await;

    cluster.node(1).signal(Signal::STOP);
    let producer = cluster
        .client()
        .producer("log", Default::default())
        .await
        .unwrap();
    producer
        .send(Record::new("1"))
        .await
        .unwrap()
        .await
        .unwrap();
    assert_eq!(read_by(&workers, 2).await, [0, 1]);
    assert_eq!(workers[0].changes(), [Event::Assigned(vec![log(0)])]);
}

#[tokio::test]
async fn every_acknowledged_commit_survives_the_coordinators_death_and_that_of_all_nodes() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["0"; 100]).await;
    let mut consumer = cluster
        .consumer(patient().commit_mode(CommitMode::Manual))
        .await;
    next_number(&mut consumer).await;
    let member = consumer.member_id();

    for round in 0..4 {
        let last = round * 20 + 19;
        for offset in round * 20..=last {
            consumer.commit_offsets([(log(0), offset)]).await.unwrap();
        }
        let coordinator = cluster.settled(1).await.coordinator;
        match round {
            0 => cluster.kill(coordinator),
            1 => cluster.stop_all().await,
            _ => cluster.kill_all(),
        }
        if round > 0 {
            cluster.launch_all().await;
        }
        assert_eq!(cluster.committed(GROUP).await, format!("log-0={last}"));
        if round == 0 {
            cluster.bring_back(coordinator).await;
        }
    }
    assert_eq!(cluster.settled(1).await.members[0].id, member);
}

#[tokio::test]
async fn a_node_that_missed_the_coordinators_log_gets_its_state_and_serves_it() {
    let mut cluster = Cluster::start_with(3, &["raft.log.bytes=1KiB"]).await;
    cluster.api(1).create("log", 1).await;
    cluster.api(1).append("log", 0, &["0"; 300]).await;
    let mut consumer = cluster
        .consumer(patient().commit_mode(CommitMode::Manual))
        .await;
    next_number(&mut consumer).await;
    let before = cluster.settled(1).await;
    let [absent, third] = cluster.others(before.coordinator);
    cluster.kill(absent);
    for offset in 0..=300 {
        consumer.commit_offsets([(log(0), offset)]).await.unwrap();
    }
    cluster.bring_back(absent).await;

    // The third node misses one more command, so only the one that was absent can lead after the leader.
    cluster.kill(third);
    cluster
        .client()
        .admin()
        .delete_group(GROUP)
        .await
        .unwrap_err();
    cluster.kill(before.coordinator);
    cluster.launch(third);
    let after = cluster.settled(1).await;
    assert_eq!((after.coordinator, after.members), (absent, before.members));
    assert_eq!(cluster.committed(GROUP).await, "log-0=300");
}
