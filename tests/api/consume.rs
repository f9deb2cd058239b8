//! The `Consume` call.

use std::time::Duration;

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::{self, ErrorCode, Position, place};

use super::through_a_follower;
use crate::harness::*;

fn place(target: place::Target) -> Option<v1::Place> {
    let target = Some(target);
    Some(v1::Place { target })
}

fn seek(partition: u32, target: place::Target) -> Request {
    Request::Seek(v1::Seek {
        partition: Some(topic_partition("log", partition)),
        place: place(target),
    })
}

#[tokio::test]
async fn records_come_as_credit_allows_and_follow_pause_resume_and_seek() {
    let (cluster, api) = through_a_follower().await;
    api.append("log", 0, &["a", "b", "c", "d", "e"]).await;
    let join = v1::Join {
        max_records: 2,
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    assert_eq!(
        [member.next().await, member.next().await],
        ["assigned 0@0", "records 0@2: a b"]
    );
    member
        .commit(vec![group_offset("log", 0, 2)])
        .await
        .unwrap();

    member.send(Request::Pause(log_partitions(&[0]))).await;
    member.is_left_alone().await;
    member.send(Request::Credit(1)).await;
    member.is_left_alone().await;
    member.send(Request::Resume(log_partitions(&[0]))).await;
    assert_eq!(member.next().await, "records 0@4: c d");

    member
        .send(seek(0, place::Target::Position(Position::Start.into())))
        .await;
    assert_eq!(member.next().await, "sought 0");
    member.send(Request::Credit(1)).await;
    assert_eq!(member.next().await, "records 0@2: a b");
    member.send(seek(0, place::Target::Offset(6))).await;
    assert_eq!(
        [member.next().await, member.next().await],
        ["sought 6", "unreadable: OffsetOutOfRange"]
    );
    member.send(seek(1, place::Target::Offset(0))).await;
    assert_eq!(member.next().await, "not sought: PartitionNotFound");

    member.send(Request::Leave(v1::Leave {})).await;
    assert_eq!(member.next().await, "end");
    assert_eq!(cluster.committed(GROUP).await, "log-0=2");
}

#[tokio::test]
async fn a_start_at_the_end_is_committed_so_that_the_next_owner_skips_nothing() {
    let (_cluster, api) = through_a_follower().await;
    api.append("log", 0, &["old"]).await;
    let join = v1::Join {
        start: place(place::Target::Position(Position::End.into())),
        ..join_request()
    };
    let mut first = Member::join(&api, join.clone()).await;
    assert_eq!(first.next().await, "assigned 0@1");
    drop(first);
    api.append("log", 0, &["new"]).await;

    let mut second = Member::join(&api, join).await;
    assert_eq!(
        [second.next().await, second.next().await],
        ["assigned 0@1", "records 0@2: new"]
    );
}

#[tokio::test]
async fn a_slow_handler_keeps_its_partitions_without_heartbeats_until_its_processing_timeout() {
    let (cluster, api) = through_a_follower().await;
    api.append("log", 0, &["a"]).await;
    let session = Duration::from_secs(2);
    let join = v1::Join {
        session_timeout_ms: session.as_millis() as u32,
        processing_timeout_ms: 4 * session.as_millis() as u32,
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    assert_eq!(
        [member.next().await, member.next().await],
        ["assigned 0@0", "records 0@1: a"]
    );
    tokio::time::sleep(session * 2).await;
    member
        .commit(vec![group_offset("log", 0, 1)])
        .await
        .unwrap();

    let message = assert_refused(member.try_next().await, ErrorCode::MemberFenced);
    assert_mentions(&message, &["no progress for 8s"]);
    cluster.settled(0).await;
}

#[tokio::test]
async fn a_bad_commit_is_refused_with_the_reason_and_changes_nothing() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    api.deal("log", 2, 0..2).await;
    let join = v1::Join {
        start: place(place::Target::Offset(1)),
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    assert_eq!(member.next().await, "assigned 0@1 1@1");
    let _other = Member::join(&api, join_request()).await;
    assert_eq!(member.next().await, "revoked 1");
    member.send(Request::Release(log_partitions(&[1]))).await;

    let mut earlier_topic = group_offset("log", 0, 0);
    earlier_topic.partition.as_mut().unwrap().topic_id =
        "00000000-0000-4000-8000-000000000000".into();
    let wordy = v1::GroupOffset {
        metadata: "x".repeat(4097),
        ..group_offset("log", 0, 0)
    };
    for (bad, code, words) in [
        (
            group_offset("log", 1, 0),
            ErrorCode::NotOwner,
            "does not own partition 1",
        ),
        (
            group_offset("lag", 0, 0),
            ErrorCode::TopicNotFound,
            "did you mean \"log\"",
        ),
        (
            group_offset("log", 2, 0),
            ErrorCode::PartitionNotFound,
            "from 0 to 1",
        ),
        (
            group_offset("log", 0, 2),
            ErrorCode::OffsetOutOfRange,
            "ends at 1",
        ),
        (earlier_topic, ErrorCode::TopicNotFound, "has been deleted"),
        (wordy, ErrorCode::TooLarge, "4097 bytes"),
    ] {
        let refusal = member.commit(vec![group_offset("log", 0, 0), bad]).await;
        assert_mentions(&assert_refused(refusal, code), &[words]);
        assert_eq!(cluster.committed(GROUP).await, "log-0=1 log-1=1");
    }
}

#[tokio::test]
async fn a_new_stream_shuts_out_the_old_and_settles_what_the_member_missed() {
    let cluster = Cluster::with_log(3).await;
    let join = v1::Join {
        member_id: "m".into(),
        ..join_request()
    };
    let mut old = Member::join(&cluster.api(1), join.clone()).await;
    assert_eq!(old.next().await, "assigned 0@0 1@0 2@0");
    let mut other = Member::join(&cluster.api(1), join_request()).await;
    assert_eq!(old.next().await, "revoked 2");

    // It has let go of partition 2, has forgotten 1, and claims one that it never had.
    let again = v1::Join {
        attachment: 1,
        resume: true,
        held: vec![group_offset("log", 0, 0), group_offset("log", 7, 0)],
        ..join.clone()
    };
    let mut new = Member::join(&cluster.api(2), again.clone()).await;
    assert_eq!(
        [new.next().await, new.next().await],
        ["lost 7", "assigned 1@0"]
    );
    assert_eq!(other.next().await, "assigned 2@0");
    assert_refused(
        old.commit(vec![group_offset("log", 0, 0)]).await,
        ErrorCode::MemberFenced,
    );
    let stranger = v1::Join {
        member_id: "n".into(),
        ..again.clone()
    };
    for stale in [join, again, stranger] {
        assert_refused(
            Member::try_join(&cluster.api(3), stale).await,
            ErrorCode::MemberFenced,
        );
    }
    new.is_left_alone().await;
}

#[tokio::test]
async fn a_bad_join_or_a_message_out_of_place_ends_only_that_call() {
    let cluster = Cluster::start(1).await;
    let (api, good) = (cluster.api(1), join_request);
    let many = |count: u32| (0..count).map(|number| number.to_string()).collect();
    for (join, words) in [
        (
            v1::Join {
                group: String::new(),
                ..good()
            },
            "name is empty",
        ),
        (
            v1::Join {
                group: "a\0b".into(),
                ..good()
            },
            "control characters",
        ),
        (
            v1::Join {
                client_id: "x".repeat(256),
                ..good()
            },
            "256 bytes",
        ),
        (
            v1::Join {
                topics: Vec::new(),
                ..good()
            },
            "0 topics",
        ),
        (
            v1::Join {
                topics: many(1001),
                ..good()
            },
            "1001 topics",
        ),
        (
            v1::Join {
                topics: vec!["a b".into()],
                ..good()
            },
            "topic name",
        ),
        (
            v1::Join {
                session_timeout_ms: 999,
                ..good()
            },
            "1 second to 1 hour",
        ),
        (
            v1::Join {
                assignor: 9,
                ..good()
            },
            "no assignor 9",
        ),
        (
            v1::Join {
                credit: 1 << 20,
                ..good()
            },
            "counts messages",
        ),
        (
            v1::Join {
                resume: true,
                ..good()
            },
            "member id is empty",
        ),
    ] {
        let refusal = Member::try_join(&api, join).await;
        assert_mentions(
            &assert_refused(refusal, ErrorCode::InvalidRequest),
            &[words],
        );
    }
    let crowd = v1::Join {
        topics: vec![String::new(); 300_000],
        ..good()
    };
    assert_refused(Member::try_join(&api, crowd).await, ErrorCode::TooLarge);
    let mut early = Member::call(&api, Request::Credit(1)).await;
    assert_refused(early.try_next().await, ErrorCode::InvalidRequest);
    assert_eq!(cluster.client().admin().list_groups().await.unwrap(), []);

    let mut twice = Member::join(&api, good()).await;
    twice.send(Request::Join(good())).await;
    assert_refused(twice.try_next().await, ErrorCode::InvalidRequest);
    cluster.settled(0).await;
}

#[tokio::test]
async fn credit_does_not_overtake_a_seek() {
    let (_cluster, api) = through_a_follower().await;
    api.append("log", 0, &["a", "b", "c"]).await;
    let mut member = Member::join(
        &api,
        v1::Join {
            max_records: 1,
            ..join_request()
        },
    )
    .await;
    assert_eq!(
        [member.next().await, member.next().await],
        ["assigned 0@0", "records 0@1: a"]
    );
    let offsets = vec![group_offset("log", 0, 1)];
    for request in [
        Request::Commit(v1::Commit { offsets }),
        seek(0, place::Target::Offset(2)),
        Request::Credit(1),
    ] {
        member.send(request).await;
    }
    assert!(member.next().await.starts_with("Committed"));
    assert_eq!(
        [member.next().await, member.next().await],
        ["sought 2", "records 0@3: c"]
    );
}

#[tokio::test]
async fn a_twin_that_is_refused_does_not_unseat_the_member() {
    let cluster = Cluster::with_log(1).await;
    let (api, join) = (
        cluster.api(1),
        v1::Join {
            member_id: "m".into(),
            ..join_request()
        },
    );
    let mut member = Member::join(&api, join.clone()).await;
    assert_eq!(member.next().await, "assigned 0@0");
    assert_refused(Member::try_join(&api, join).await, ErrorCode::MemberFenced);
    // Once a stream that broke later has been dropped, so would this one have been.
    drop(Member::join(&api, join_request()).await);
    assert_eq!(cluster.settled(1).await.members[0].id, "m");
    member.is_left_alone().await;
}

#[tokio::test]
async fn a_member_that_reads_nothing_is_still_heard_and_still_timed() {
    let cluster = Cluster::start(1).await;
    let (api, value) = (cluster.api(1), "x".repeat(500_000));
    api.create("log", 1).await;
    for _ in 0..60 {
        api.append("log", 0, &[&value]).await;
    }
    let greedy = v1::Join {
        credit: 100,
        max_records: 1,
        ..join_request()
    };
    let join = v1::Join {
        sends_heartbeats: true,
        session_timeout_ms: 2000,
        ..greedy.clone()
    };
    let beating = Member::join(&cluster.api(1), join).await;
    let mut heartbeats = tokio::time::interval(Duration::from_millis(100));
    for number in 0..50 {
        heartbeats.tick().await;
        beating.send(Request::Heartbeat(number)).await;
    }
    let group = cluster.client().admin().describe_group(GROUP).await;
    assert_eq!(group.unwrap().members.len(), 1);
    cluster.settled(0).await;

    let hung = Member::join(
        &cluster.api(1),
        v1::Join {
            processing_timeout_ms: 2000,
            ..greedy
        },
    )
    .await;
    for _ in 0..10 {
        heartbeats.tick().await;
        hung.send(Request::Commit(v1::Commit::default())).await;
    }
    cluster.settled(0).await;
}

#[tokio::test]
async fn a_partition_without_a_leader_neither_blocks_a_commit_nor_excuses_the_rest_of_it() {
    let mut cluster = Cluster::start(3).await;
    let lone = v1::CreateTopicRequest {
        name: "log".into(),
        partition_count: 3,
        replica_count: 1,
        ..Default::default()
    };
    cluster.api(1).create_as(lone).await.unwrap();
    let victim = cluster.api(1).leader("log").await;
    cluster.kill(victim);
    let api = cluster.api(cluster.others(victim)[0]);
    let mut member = Member::join(&api, join_request()).await;
    assert_eq!(
        [member.next().await, member.next().await],
        ["assigned 0@0 1@0 2@0", "unreadable: Unavailable"]
    );
    let beyond = member
        .commit(vec![group_offset("log", 0, 1), group_offset("log", 1, 1)])
        .await;
    assert_refused(beyond, ErrorCode::OffsetOutOfRange);
    member
        .commit(vec![group_offset("log", 0, 0), group_offset("log", 1, 0)])
        .await
        .unwrap();
    let unchecked = member.commit(vec![group_offset("log", 0, 1)]).await;
    assert_refused(unchecked, ErrorCode::Unavailable);
    assert_eq!(cluster.committed(GROUP).await, "log-0=0 log-1=0");
}
