//! Leaving a group, and what the others notice of it.

use std::time::Duration;

use millrace_client::{CommitMode, Event, GroupState};
use millrace_proto::v1;
use millrace_proto::v1::consume_request::Request;
use rustix::process::Signal;

use crate::harness::*;

/// More than a pipe holds, so that its reader can stop a consumer in the middle of it.
const LARGE: usize = 300_000;

/// `millrace consume` in [`GROUP`], stopped in the middle of the record `7` until it is given a line of input.
async fn stuck_mid_record(cluster: &Cluster, options: &str) -> Process {
    let padded = format!("{}7", "0".repeat(LARGE));
    cluster.api(1).append("log", 0, &[&padded]).await;
    let reader = "head -c 1; echo; read -r <&3; cat";
    let script =
        format!(r#"exec 3<&0; exec "$M" consume log --group {GROUP} {options} > >({reader})"#);
    let command = shell(&script).env("M", MILLRACE);
    let process = command.env("MILLRACE_SERVERS", cluster.servers()).spawn();
    process.printed_lines(1).await;
    process
}

#[tokio::test]
async fn a_consumer_closed_while_it_waits_commits_and_hands_its_partitions_over() {
    let cluster = Cluster::with_log(2).await;
    let mut workers = cluster.workers(2).await;
    cluster.api(1).deal("log", 2, 0..4).await;
    read_by(&workers, 4).await;

    workers.remove(0).close().await;
    let group = cluster.client().admin().describe_group(GROUP).await;
    assert_eq!(shares(&group.unwrap()), [[0, 1]]);
    assert_eq!(cluster.committed(GROUP).await, "log-0=2");
    cluster.api(1).deal("log", 2, 4..6).await;
    assert_eq!(read_by(&workers, 4).await, [1, 3, 4, 5]);
}

#[tokio::test]
async fn closing_without_a_cluster_gives_up_and_says_what_was_not_committed() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 0..2).await;
    let options = patient().close_timeout(Duration::from_millis(300));
    let mut consumer = cluster.consumer(options).await;
    next_number(&mut consumer).await;

    cluster.kill_all();
    let failure = within_deadline("closing gives up", consumer.close()).await;
    let failure = failure.unwrap_err();
    assert_eq!(failure.uncommitted, [(log(0), 1)]);
    assert_mentions(
        &failure.to_string(),
        &["log-0 up to offset 1", "gave up after 300ms"],
    );
}

#[tokio::test]
async fn a_killed_consumers_partitions_move_without_its_session_timeout_and_only_the_uncommitted_is_read_again()
 {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 0..2).await;
    let first = cluster.cli("consume log --count 2 --group").arg(GROUP);
    first.succeeds().await;
    let mut victim = stuck_mid_record(&cluster, "--session-timeout 1h").await;
    let workers = [cluster.worker().await];

    victim.kill();
    cluster.api(1).deal("log", 1, 8..9).await;
    assert_eq!(read_by(&workers, 2).await, [7, 8]);
}

#[tokio::test]
async fn a_consumer_killed_in_the_middle_of_a_record_repeats_it_or_leaves_a_gap_as_its_mode_says() {
    for (delivery, expected) in [("at-least-once", &[7, 8][..]), ("at-most-once", &[8])] {
        let cluster = Cluster::with_log(1).await;
        let options = format!("--delivery {delivery}");
        stuck_mid_record(&cluster, &options).await.kill();
        cluster.api(1).deal("log", 1, 8..9).await;
        let workers = [cluster.worker().await];
        assert_eq!(read_by(&workers, expected.len()).await, expected);
    }
}

#[tokio::test]
async fn a_frozen_consumer_loses_its_partitions_and_commits_nothing_after_waking() {
    let cluster = Cluster::with_log(1).await;
    let mut sleeper = stuck_mid_record(&cluster, "--session-timeout 3s").await;
    let mut heir = cluster.consumer(patient()).await;
    sleeper.signal(Signal::STOP);
    cluster.api(1).deal("log", 1, 8..9).await;
    assert_eq!(
        [next_number(&mut heir).await, next_number(&mut heir).await],
        [7, 8]
    );
    heir.commit().await.unwrap();

    // It finishes the first record, whose commit would set the group back.
    sleeper.write("go on\n");
    sleeper.signal(Signal::CONT);
    cluster.settled(2).await;
    sleeper.signal(Signal::TERM);
    sleeper
        .exits(0)
        .await
        .complains_of(&["workers: partitions lost: [log-0]"]);
    assert_eq!(cluster.committed(GROUP).await, "log-0=2");
}

#[tokio::test]
async fn a_member_whose_heartbeats_stop_loses_its_partitions_and_its_late_commit_is_refused() {
    let cluster = Cluster::with_log(1).await;
    let join = v1::Join {
        sends_heartbeats: true,
        session_timeout_ms: 2000,
        ..join_request()
    };
    let mut hung = Member::join(&cluster.api(1), join).await;
    assert_eq!(hung.next().await, "assigned 0@0");
    let mut heir = cluster.consumer(patient()).await;
    assert_eq!(next_event(&mut heir).await, Event::Assigned(vec![log(0)]));

    let late = hung.commit(vec![group_offset("log", 0, 0)]).await;
    assert_refused(late, v1::ErrorCode::MemberFenced);
    assert_eq!(cluster.committed(GROUP).await, "");
}

#[tokio::test]
async fn the_application_is_told_of_each_change_and_can_commit_before_a_partition_moves() {
    let cluster = Cluster::with_log(2).await;
    let manual = patient().commit_mode(CommitMode::Manual);
    let mut first = cluster.consumer(manual).await;
    assert_eq!(
        next_event(&mut first).await,
        Event::Assigned(vec![log(0), log(1)])
    );

    let mut second = cluster.consumer(patient()).await;
    assert_eq!(next_event(&mut first).await, Event::Revoked(vec![log(1)]));
    cluster.api(1).append("log", 1, &["1", "2"]).await;
    first.commit_offsets([(log(1), 1)]).await.unwrap();
    tokio::select! {
        event = first.next_event() => panic!("the first consumer got {event:?}"),
        number = next_number(&mut second) => assert_eq!(number, 2),
    }

    cluster.api(1).delete("log", "").await.unwrap();
    assert_eq!(next_event(&mut first).await, Event::Lost(vec![log(0)]));
}

#[tokio::test]
async fn a_rebalance_that_waits_for_one_member_stops_only_the_partition_that_moves() {
    let cluster = Cluster::with_log(4).await;
    let steady = [cluster.worker().await];
    let mut slow = Member::join(&cluster.api(2), join_request()).await;
    assert_eq!(slow.next().await, "assigned 2@0 3@0");
    let newcomer = [cluster.worker().await];
    assert_eq!(slow.next().await, "revoked 3");

    cluster.api(1).deal("log", 4, 0..4).await;
    assert_eq!(read_by(&steady, 2).await, [0, 1]);
    assert_eq!(slow.next().await, "records 2@1: 2");
    let group = cluster.client().admin().describe_group(GROUP).await;
    assert_eq!(group.unwrap().group.state, GroupState::Rebalancing);

    slow.send(Request::Release(log_partitions(&[3]))).await;
    assert_eq!(read_by(&newcomer, 1).await, [3]);
}

#[tokio::test]
async fn a_flapping_member_keeps_its_partitions_and_nobody_else_notices() {
    let cluster = Cluster::with_log(2).await;
    let join = v1::Join {
        member_id: "flapper".into(),
        ..join_request()
    };
    let steady = cluster.worker().await;
    let mut flapper = Member::join(&cluster.api(1), join.clone()).await;
    assert_eq!(flapper.next().await, "assigned 1@0");
    let before = cluster.settled(2).await.members;

    for attachment in 1..=6 {
        // Connected beforehand, so that only joining must fit into the grace.
        let api = cluster.api(attachment % 3 + 1);
        api.append("log", 1, &[&attachment.to_string()]).await;
        assert_eq!(
            flapper.next().await,
            format!("records 1@{attachment}: {attachment}")
        );
        let again = v1::Join {
            attachment: attachment.into(),
            resume: true,
            held: vec![group_offset("log", 1, attachment.into())],
            ..join.clone()
        };
        drop(flapper);
        flapper = Member::join(&api, again).await;
    }
    assert_eq!(cluster.settled(2).await.members, before);
    let lost = |event: &Event| matches!(event, Event::Lost(_));
    assert!(!steady.changes().iter().any(lost));
}
