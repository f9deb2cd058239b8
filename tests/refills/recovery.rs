//! What `cluster recover` makes of each partition.

use std::time::Instant;

use millrace_proto::v1::{self, ErrorCode, GetStatusResponse, Verdict};

use super::*;
use crate::storm::rig::Rig;

#[tokio::test]
async fn offsets_jump_only_as_far_as_they_could_have_got_and_not_at_all_with_two_replicas() {
    let (mut cluster, started) = (Cluster::start(3).await, Instant::now());
    for (topic, replicas) in [("solo", 1), ("pairs", 2), ("log", 3)] {
        create(&cluster, topic, 3, replicas).await;
        cluster.api(1).deal(topic, 3, 0..6).await;
    }
    let pairs = cluster.api(3).describe("pairs").await.unwrap().partitions;
    cluster.kill(1);
    cluster.kill(2);
    cluster.recover(3, &[1, 2]).await;
    cluster.healthy_as(&[3]).await;

    let api = cluster.api(3);
    // Ten million records a second, for twice the time and a margin.
    let jumped = 1_000_000..(started.elapsed().as_secs() + 11) * 20_000_000;
    for (pair, end) in pairs.iter().zip(api.end_offsets("pairs").await) {
        match pair.replicas.contains(&3) {
            true => assert_eq!(end, 2),
            false => assert!(jumped.contains(&end), "{end}"),
        }
    }
    let (log, mut solo) = (api.end_offsets("log").await, api.end_offsets("solo").await);
    solo.sort_unstable();
    assert_eq!(solo[0], 2);
    for end in log.iter().chain(&solo[1..]) {
        assert!(jumped.contains(end), "{end}");
    }
}

#[tokio::test]
async fn records_that_a_replica_had_fetched_ahead_of_its_state_do_not_appear() {
    let settings = ["raft.log.bytes=64KiB", "catch.up.bytes.per.second=32KiB"];
    let mut cluster = Cluster::start_with(3, &settings).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    append_markers(&api, "log", 0..70).await;
    cluster.api(3).read("log").await;
    cluster
        .client()
        .admin()
        .trim_topic("log", 0, 0)
        .await
        .unwrap();
    cluster.stop(3).await;
    let (mut never_ends, filler) = (Transactor::start(&api, "open").await, "x".repeat(20_000));
    for number in 1000..1200 {
        let values = [&marker(number)[..], &filler];
        never_ends.write(0, &values).await.unwrap();
    }
    cluster.launch(3);
    eventually("a part has been fetched", async || {
        let found = find_in_journal(&cluster.data_dir(3), &marker(1080));
        require(found.is_some(), |&is_found| is_found)
    })
    .await;
    cluster.kill(1);
    cluster.kill(2);

    cluster.recover(3, &[1, 2]).await;
    cluster.healthy_as(&[3]).await;
    let mut expected = in_place(0..70);
    expected.push((
        cluster.api(3).append("log", 0, &["new"]).await,
        "new".into(),
    ));
    let found = records(&cluster, "log").await;
    assert_eq!(found.len(), expected.len());
    assert_eq!(found, expected);
}

async fn until_drained(api: &Api) {
    eventually("the partition is freed", async || {
        require(api.list().await[0].draining_count, |&count| count == 0)
    })
    .await;
}

/// Loses the node with the only replica of partition 1 of `log`, and returns another.
async fn lose_partition_1(cluster: &mut Cluster) -> Api {
    let lost = holders(cluster, "log", 1).await[0];
    let [survivor, _] = cluster.others(lost);
    cluster.kill(lost);
    cluster.recover(survivor, &[lost]).await;
    let api = cluster.api(survivor);
    let is_healthy = |it: &GetStatusResponse| it.healthy;
    api.status_when("the cluster is healthy", is_healthy).await;
    api
}

/// A cluster whose topic `log` has one replica, and has shrunk from two partitions with a record left in the second.
async fn with_a_draining_partition() -> Cluster {
    let cluster = Cluster::start_with(3, &["resize.grace.ms=1s"]).await;
    let line = "topic create log --partitions 2 --replicas 1 --config retention.bytes=1GiB";
    cluster.cli(line).succeeds().await;
    cluster.api(1).append("log", 1, &["old"]).await;
    cluster.api(1).resize("log", 1).await.unwrap();
    cluster
}

#[tokio::test]
async fn a_draining_partition_that_has_lost_its_seal_is_closed_again_and_drains_by_itself() {
    let mut cluster = with_a_draining_partition().await;
    let api = lose_partition_1(&mut cluster).await;
    until_drained(&api).await;
    api.resize("log", 2).await.unwrap();
    assert!(api.append("log", 1, &["new"]).await > 0);
}

#[tokio::test]
async fn a_regrown_partition_that_has_lost_its_seal_starts_at_its_floor() {
    let mut cluster = with_a_draining_partition().await;
    cluster
        .client()
        .admin()
        .trim_topic("log", 1, 1)
        .await
        .unwrap();
    until_drained(&cluster.api(1)).await;
    cluster.api(1).resize("log", 2).await.unwrap();
    let api = lose_partition_1(&mut cluster).await;
    let known = api.partitions_when("log", "the starts are known", |it| {
        it.start_offset.is_some()
    });
    assert_eq!(known.await[1].start_offset, Some(1));
}

#[tokio::test]
async fn a_write_that_names_a_draining_partition_is_refused_after_a_recovery() {
    let mut cluster = Cluster::with_log(2).await;
    let api = cluster.api(3);
    api.append("log", 1, &["old"]).await;
    api.resize("log", 1).await.unwrap();
    api.read("log").await;
    cluster.kill(1);
    cluster.kill(2);
    cluster.recover(3, &[1, 2]).await;
    cluster.healthy_as(&[3]).await;

    let late = api.produce(to_partition("log", 1, text_records(&["late"])));
    let refusal = assert_refused(late.await, ErrorCode::PartitionNotFound);
    assert_mentions(&refusal, &["draining"]);
    api.append("log", 0, &["new"]).await;
    let values = records(&cluster, "log").await.into_iter().map(|it| it.1);
    assert_eq!(Vec::from_iter(values.filter(|it| it != "new")), ["old"]);
}

/// A producer whose transactional id has this node as its coordinator.
async fn coordinated_by(cluster: &Cluster, node: u32, prefix: &str) -> Transactor {
    for number in 0..100 {
        let id = format!("{prefix}-{number}");
        let transactor = Transactor::start(&cluster.api(2), &id).await;
        let describe = cluster.cli(&format!("transaction describe {id} --json"));
        if describe.succeeds().await.json()["coordinator"] == node {
            return transactor;
        }
    }
    panic!("node {node} leads no shard");
}

async fn until_read(cluster: &Cluster, id: u32, partition: u32, expected: &[&str]) {
    eventually("the committed records are read", async || {
        let fetched = cluster
            .api(id)
            .fetch(fetch_request("log", partition, 0))
            .await;
        require(values(&fetched.map_err(|it| it.message)?.records), |it| {
            it == expected
        })
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transactions_whose_markers_or_verdicts_the_survivor_has_missed_end_whole() {
    let mut rig = Rig::around(Cluster::unstarted(3).await).await;
    (1..=3).for_each(|id| rig.launch_without_relay(id, rig.cluster.serve(id, &[])));
    rig.cluster.healthy().await;
    let (cluster, api) = (&rig.cluster, rig.cluster.api(2));
    api.create("log", 3).await;
    let partitions = api.describe("log").await.unwrap().partitions;
    let led_by = |node| partitions.iter().position(|it| it.leader == Some(node));
    let [stale, fresh] = [1, 2].map(|node| led_by(node).unwrap() as u32);
    let mut transactors = Vec::new();
    for (node, value) in [(1, "verdict-lost"), (2, "verdict-kept"), (1, "open")] {
        let mut transactor = coordinated_by(cluster, node, value).await;
        for partition in [stale, fresh] {
            transactor.write(partition, &[value]).await.unwrap();
        }
        transactors.push(transactor);
    }
    // Only its group will show that this one has committed.
    let mut copier = coordinated_by(cluster, 1, "copier").await;
    copier.write(stale, &["copied"]).await.unwrap();
    let offsets = v1::SendOffsetsRequest {
        transactional_id: copier.id.clone(),
        producer: Some(copier.producer),
        group: coordinated_by(cluster, 2, "group").await.id,
        offsets: vec![group_offset("log", fresh, 1)],
        ..Default::default()
    };
    let group = offsets.group.clone();
    answer(api.transactions().send_offsets(offsets).await).unwrap();
    let admin = cluster.client().admin();
    admin.trim_topic("log", stale, 0).await.unwrap();
    // Node 3 hears no more of the Raft groups that node 1 leads.
    rig.cut(1, 3);
    for transactor in &mut transactors[..2] {
        transactor.end(Verdict::Commit).await.unwrap();
    }
    copier.end(Verdict::Commit).await.unwrap();
    eventually("the offset is committed", async || {
        let offsets = admin.committed_offsets(&group).await;
        require(offsets.map_err(|it| it.to_string())?, |it| !it.is_empty())
    })
    .await;
    let committed = ["verdict-lost", "verdict-kept"];
    until_read(cluster, 2, stale, &committed).await;
    until_read(cluster, 2, fresh, &committed).await;
    // Node 2 sends its Raft groups' entries in order, so node 3 has the markers once it has this.
    api.append("log", fresh, &["after"]).await;
    eventually("node 3 has what node 2 leads", async || {
        let found = find_in_journal(&rig.cluster.data_dir(3), "after");
        require(found.is_some(), |&is_found| is_found)
    })
    .await;
    rig.cluster.kill(1);
    rig.cluster.kill(2);
    rig.cluster.recover(3, &[1, 2]).await;

    transactors[2].api = rig.cluster.api(3);
    assert_refused(
        transactors[2].end(Verdict::Commit).await,
        ErrorCode::ProducerFenced,
    );
    until_read(
        &rig.cluster,
        3,
        stale,
        &[committed[0], committed[1], "copied"],
    )
    .await;
    until_read(
        &rig.cluster,
        3,
        fresh,
        &[committed[0], committed[1], "after"],
    )
    .await;
}

#[tokio::test]
async fn a_repeat_finishes_a_recovery_that_was_cut_short_and_a_third_run_aborts_nothing() {
    let mut cluster = Cluster::start(3).await;
    create(&cluster, "log", 1, 1).await;
    let lost = holders(&cluster, "log", 0).await[0];
    let [failing, other] = cluster.others(lost);
    cluster.stop(failing).await;
    let planted = cluster
        .serve(failing, &[])
        .env("PLANTED_BUG", "cut-short-recovery");
    cluster.launch_as(failing, planted);
    cluster.healthy().await;
    let api = cluster.api(other);
    let mut open = Transactor::start(&api, "open").await;
    open.write(0, &["lost"]).await.unwrap();
    cluster.kill(lost);
    let first = cluster.api(failing);
    first
        .status_when("a node is down", |it| it.nodes.iter().any(|it| !it.up))
        .await;
    let lost_nodes = vec![lost];
    let cut_short = answer(
        first
            .cluster()
            .recover(v1::RecoverRequest { lost_nodes })
            .await,
    );
    assert_mentions(
        &assert_refused(cut_short, ErrorCode::Unavailable),
        &["stopping"],
    );

    let is_unfinished = |it: &String| it.contains("recover` has not finished");
    api.status_when("it is shown", |it| it.problems.iter().any(is_unfinished))
        .await;
    cluster.recover(other, &[]).await;
    assert_refused(
        open.end(Verdict::Commit).await,
        ErrorCode::TransactionAborted,
    );
    let mut later = Transactor::start(&api, "later").await;
    later.write(0, &["kept"]).await.unwrap();
    cluster.recover(other, &[]).await;
    later.end(Verdict::Commit).await.unwrap();
}
