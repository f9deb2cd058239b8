//! Damaged batches: answered for by a peer, fetched again, or lost with an error that says which.

use kafka_protocol::records::Record;
use millrace_client::NewTopic;
use millrace_proto::v1::{self, ErrorCode};

use super::*;
use crate::kafka::Wire;

#[tokio::test]
async fn a_damaged_batch_is_served_from_a_peer_over_both_protocols_and_then_repaired() {
    let mut cluster = with_markers(3, 5).await;
    let leader = cluster.api(1).leader("log").await;
    garble(&cluster.data_dir(leader), &marker(2));
    let over_kafka = Wire::to(&cluster, leader).await.read_up_to(5).await;
    let text = |record: Record| String::from_utf8(record.value.unwrap().into()).unwrap();
    assert_eq!(Vec::from_iter(over_kafka.into_iter().map(text)), markers(5));
    assert_eq!(cluster.api(leader).read_values("log").await, [markers(5)]);
    until_repaired(&mut cluster, leader).await;
    assert_holds(&mut cluster, leader, &markers(5)).await;
}

async fn different_batches_on_every_node_are_repaired(mut cluster: Cluster) {
    for id in cluster.ids() {
        // Each batch is left with one healthy copy.
        for number in (0..9).filter(|number| number % 3 != u64::from(id % 3)) {
            garble(&cluster.data_dir(id), &marker(number));
        }
    }
    cluster.launch_all().await;
    for id in cluster.ids() {
        assert_eq!(cluster.api(id).read_values("log").await, [markers(10)]);
    }
    for id in cluster.ids() {
        until_repaired(&mut cluster, id).await;
    }
    for id in cluster.ids() {
        assert_holds(&mut cluster, id, &markers(10)).await;
        cluster.stop(id).await;
        cluster.launch_all().await;
    }
}

#[tokio::test]
async fn different_damaged_batches_on_all_three_nodes_lose_nothing_after_a_stop() {
    let mut cluster = with_markers(3, 10).await;
    cluster.stop_all().await;
    different_batches_on_every_node_are_repaired(cluster).await;
}

/// No checkpoint has most of them yet, so they are Raft entries that every node must replay and apply.
#[tokio::test]
async fn different_damaged_batches_on_all_three_nodes_lose_nothing_after_a_crash() {
    let mut cluster = with_markers(3, 9).await;
    // Its write vouches for the others.
    append_markers(&cluster.api(1), 9..10).await;
    level(&cluster).await;
    cluster.kill_all();
    different_batches_on_every_node_are_repaired(cluster).await;
}

#[tokio::test]
async fn with_no_healthy_copy_the_error_names_the_offsets_and_everything_else_works() {
    let mut cluster = with_markers(3, 2).await;
    cluster.api(1).append("log", 0, &["doomed", "too"]).await;
    append_markers(&cluster.api(1), 4..6).await;
    level(&cluster).await;
    cluster.stop_all().await;
    for id in cluster.ids() {
        garble(&cluster.data_dir(id), "doomed");
        cluster.launch(id);
    }
    let (api, words) = (cluster.api(2), ["partition 0", "\"log\"", "offsets 2 to 3"]);
    let says_so = |problem: &String| words.iter().all(|it| problem.contains(it));
    api.status_when("it says what is lost", |it| it.problems.iter().any(says_so))
        .await;
    api.partitions_when("log", "all are in sync", |it| it.in_sync.len() == 3)
        .await;
    assert_mentions(
        &assert_refused(
            api.fetch(fetch_request("log", 0, 3)).await,
            ErrorCode::Damaged,
        ),
        &words,
    );
    assert_eq!(values(&api.read_range("log", 0, 0..2).await), markers(2));
    append_markers(&api, 6..7).await;
    assert_eq!(
        values(&api.read_range("log", 0, 4..7).await),
        markers(7)[4..]
    );

    // One that is down might have them.
    cluster.kill(3);
    assert_mentions(
        &assert_refused(
            api.fetch(fetch_request("log", 0, 2)).await,
            ErrorCode::Unavailable,
        ),
        &words,
    );
    let discard = v1::DiscardDamagedRequest {
        name: "log".into(),
        offset: 2,
        ..Default::default()
    };
    let discarded = answer(api.topics().discard_damaged(discard).await);
    assert_mentions(&assert_refused(discarded, ErrorCode::Unavailable), &words);
    cluster.launch(3);
    for id in cluster.ids() {
        let api = cluster.api(id);
        api.partitions_when("log", "all are back in sync", |it| it.in_sync.len() == 3)
            .await;
    }

    for (offset, outcome) in [
        (1, "nothing was"),
        (3, "offsets 2 to 3"),
        (3, "nothing was"),
        (99, "nothing was"),
    ] {
        let command = format!("topic discard log --partition 0 --offset {offset} --yes");
        assert_mentions(&cluster.printed(&command).await, &[outcome]);
    }
    let left = [&markers(2), &markers(7)[4..]].concat();
    for id in cluster.ids() {
        until_repaired(&mut cluster, id).await;
    }
    for id in cluster.ids() {
        let command = format!("consume log --until-end --servers {}", cluster.address(id));
        let printed = millrace(&command).succeeds().await;
        assert_eq!(Vec::from_iter(printed.text().lines()), left);
    }
    cluster.healthy().await;
}

#[tokio::test]
async fn a_follower_catches_up_from_a_leader_whose_log_and_batches_are_damaged() {
    let mut cluster = with_markers(3, 1).await;
    let leader = cluster.api(1).leader("log").await;
    let [_, late] = cluster.others(leader);
    cluster.stop(late).await;
    append_markers(&cluster.api(leader), 1..6).await;
    garble(&cluster.data_dir(leader), &marker(3));
    cluster.bring_back(late).await;
    assert_holds(&mut cluster, late, &markers(6)).await;
}

#[tokio::test]
async fn a_batch_that_is_fetched_again_brings_no_deleted_key_back() {
    let mut cluster = Cluster::unstarted(3).await;
    // Only the first node to lead compacts, so the others keep what it has deleted.
    for id in cluster.ids() {
        cluster.set(&[if id == 1 {
            "compaction.interval.ms=50ms"
        } else {
            "compaction.interval.ms=1h"
        }]);
        cluster.launch(id);
    }
    cluster.healthy().await;
    let topic = NewTopic::new("log")
        .partitions(1)
        .config("cleanup.policy", "compact");
    let topic = topic
        .config("delete.retention.ms", "0")
        .config("max.compaction.lag.ms", "1");
    cluster.client().admin().create_topic(topic).await.unwrap();
    let api = cluster.api(1);
    assert_eq!(api.leader("log").await, 1);
    let tombstone = millrace_proto::v1::Record {
        value: None,
        ..keyed("deleted", "")
    };
    for records in [
        vec![keyed("deleted", "old"), keyed("kept", "<kept>")],
        vec![tombstone],
        vec![keyed("last", "last")],
    ] {
        api.produce(to_partition("log", 0, records)).await.unwrap();
    }
    let is_swept = async || {
        let fetched = api
            .fetch(fetch_request("log", 0, 0))
            .await
            .map_err(|it| it.message)?;
        require(values(&fetched.records), |it| it == &["<kept>", "last"])
    };
    eventually("the key has gone", is_swept).await;

    cluster.stop(1).await;
    garble(&cluster.data_dir(1), "<kept>");
    cluster.set(&["compaction.interval.ms=50ms"]);
    cluster.launch(1);
    cluster.node(1).logs("no other has supplied them").await;
    // Nor is it read from one that has not compacted.
    let in_sync = |it: &millrace_proto::v1::Partition| it.in_sync.contains(&1);
    api.partitions_when("log", "it serves its own copy", in_sync)
        .await;
    assert_refused(
        api.fetch(fetch_request("log", 0, 0)).await,
        ErrorCode::Unavailable,
    );
    cluster.stop(2).await;
    cluster.launch(2);
    until_repaired(&mut cluster, 1).await;
    api.partitions_when("log", "it serves its own copy", in_sync)
        .await;
    is_swept().await.unwrap();
}
