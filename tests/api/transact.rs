//! `transact`: a member's outputs and offsets in one message.

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;
use millrace_proto::v1::{self, ErrorCode, Record};

use crate::harness::*;

/// Outputs for topics, and an offset in partition 0 of `log`.
fn transact(outputs: &[(&str, Vec<Record>)], offset: u64) -> Request {
    let output = |(topic, records): &(&str, Vec<Record>)| v1::Output {
        topic: topic.to_string(),
        records: records.clone(),
    };
    Request::Transact(v1::Transact {
        outputs: outputs.iter().map(output).collect(),
        offsets: vec![group_offset("log", 0, offset)],
    })
}

fn to_out(value: &str, offset: u64) -> Request {
    transact(&[("out", text_records(&[value]))], offset)
}

/// A cluster with the topic `out`, and with six records in `log`.
async fn prepared(size: u32) -> Cluster {
    let cluster = Cluster::start(size).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    api.create("out", 1).await;
    api.append("log", 0, &["a", "b", "c", "d", "e", "f"]).await;
    cluster
}

/// Takes the place of the last such member, and has been sent the records from `start` on.
async fn member(api: &Api, attachment: u64, start: u64) -> Member {
    let join = v1::Join {
        member_id: "processor".into(),
        attachment,
        ..join_request()
    };
    let mut member = Member::join(api, join).await;
    assert_eq!(member.next().await, format!("assigned 0@{start}"));
    assert!(member.next().await.starts_with("records 0@6"));
    member
}

async fn assert_committed(member: &mut Member) {
    let event = member.try_next().await.unwrap();
    assert_eq!(event, Some(Event::Committed(v1::Committed::default())));
}

#[tokio::test]
async fn outputs_for_several_topics_and_of_any_size_commit_with_their_offsets() {
    let cluster = prepared(3).await;
    let line = "topic create small --partitions 1 --config max.message.bytes=2000";
    cluster.cli(line).succeeds().await;
    let mut first = member(&cluster.api(2), 0, 0).await;
    let many = Vec::from_iter((0..40).map(|number| format!("{number:0>500}")));
    let outputs = [
        ("out", text_records(&["A"])),
        ("small", many.iter().map(record).collect()),
    ];
    for request in [
        transact(&outputs, 1),
        transact(&[], 2),
        to_out("C", 3),
        to_out("D", 4),
    ] {
        first.send(request).await;
    }
    for _ in 0..4 {
        assert_committed(&mut first).await;
    }
    assert_eq!(
        cluster.printed("consume out --until-end").await,
        "A\nC\nD\n"
    );
    assert!(
        cluster
            .printed("consume small --until-end")
            .await
            .lines()
            .eq(&many)
    );
    member(&cluster.api(3), 1, 4).await;
}

#[tokio::test]
async fn a_transact_that_overtakes_an_earlier_one_is_refused() {
    let cluster = prepared(1).await;
    let api = cluster.api(1);
    for (attachment, order) in [(0, &[1][..]), (1, &[0, 1])] {
        let join = v1::Join {
            member_id: "processor".into(),
            attachment,
            max_records: 3,
            credit: 2,
            ..join_request()
        };
        let mut member = Member::join(&api, join).await;
        assert_eq!(member.next().await, "assigned 0@0");
        let mut ends = Vec::new();
        while ends.len() < 2 {
            if let Some(Event::Records(records)) = member.try_next().await.unwrap() {
                ends.extend(records.next);
            }
        }
        let request = v1::Transact {
            outputs: Vec::new(),
            offsets: order.iter().map(|&it| ends[it].clone()).collect(),
        };
        member.send(Request::Transact(request)).await;
        if order.len() == 2 {
            assert_committed(&mut member).await;
        } else {
            let refusal = assert_refused(member.try_next().await, ErrorCode::OutOfOrderSequence);
            assert_mentions(&refusal, &["from 3 on", "only to 0"]);
        }
    }
}

#[tokio::test]
async fn a_failed_transact_ends_the_call_and_its_input_comes_again() {
    use ErrorCode::*;

    let cluster = prepared(1).await;
    let api = cluster.api(1);
    let lost = || ("out", text_records(&["lost"]));
    let in_partition = |partition| v1::Transact {
        offsets: vec![group_offset("log", partition, 3)],
        ..Default::default()
    };
    let mut first = member(&api, 0, 0).await;
    first.send(to_out("A", 1)).await;
    first.send(to_out("A", 1)).await;
    assert_committed(&mut first).await;
    assert_mentions(
        &assert_refused(first.try_next().await, OutOfOrderSequence),
        &["once"],
    );
    for (attachment, (bad, code, words)) in (1..).zip([
        (
            Request::Transact(v1::Transact::default()),
            InvalidRequest,
            "no offsets",
        ),
        (to_out("lost", 0), OutOfOrderSequence, "in order"),
        (to_out("lost", 7), OffsetOutOfRange, "only up to 6"),
        (
            Request::Transact(in_partition(1)),
            PartitionNotFound,
            "partition 1",
        ),
        (transact(&[lost(), ("", vec![])], 2), InvalidRequest, "name"),
        (
            transact(&[lost(), ("absent", text_records(&["x"]))], 2),
            TopicNotFound,
            "absent",
        ),
        (
            transact(&[lost(), ("out", vec![record(vec![0; 4 << 20])])], 2),
            TooLarge,
            "max.message.bytes",
        ),
        (
            transact(&[("out", vec![record(vec![0; 9 << 20])])], 2),
            TooLarge,
            "over the limit",
        ),
    ]) {
        let mut member = member(&api, attachment, 1).await;
        member.send(bad).await;
        member.send(to_out("over the gap", 6)).await;
        assert_mentions(&assert_refused(member.try_next().await, code), &[words]);
    }
    let mut last = member(&api, 100, 1).await;
    last.send(to_out("B to F", 6)).await;
    assert_committed(&mut last).await;
    assert_eq!(
        cluster.printed("consume out --until-end").await,
        "A\nB to F\n"
    );
}

#[tokio::test]
async fn a_member_that_has_been_replaced_commits_nothing() {
    let cluster = prepared(3).await;
    let mut replaced = member(&cluster.api(1), 0, 0).await;
    let mut successor = member(&cluster.api(2), 1, 0).await;
    replaced.send(to_out("replaced", 6)).await;
    assert_refused(replaced.try_next().await, ErrorCode::MemberFenced);
    successor.send(to_out("successor", 6)).await;
    assert_committed(&mut successor).await;
    assert_eq!(
        cluster.printed("consume out --until-end").await,
        "successor\n"
    );
}

#[tokio::test]
async fn a_member_that_brings_its_own_positions_cannot_transact() {
    let cluster = prepared(1).await;
    let mut first = member(&cluster.api(1), 0, 0).await;
    first.send(to_out("A to C", 3)).await;
    assert_committed(&mut first).await;
    let join = v1::Join {
        member_id: "processor".into(),
        attachment: 1,
        resume: true,
        held: vec![group_offset("log", 0, 0)],
        ..join_request()
    };
    let mut resumed = Member::join(&cluster.api(1), join).await;
    assert_eq!(resumed.next().await, "records 0@6: a b c d e f");
    resumed.send(to_out("A to F", 6)).await;
    let refusal = assert_refused(resumed.try_next().await, ErrorCode::InvalidRequest);
    assert_mentions(&refusal, &["`held`"]);
}

#[tokio::test]
async fn a_member_that_asks_for_keepalives_hears_from_a_node_that_has_nothing_for_it() {
    let cluster = Cluster::start(1).await;
    let join = v1::Join {
        keepalive: true,
        ..join_request()
    };
    let mut member = Member::call(&cluster.api(1), Request::Join(join)).await;
    while !matches!(member.try_next().await, Ok(Some(Event::Joined(_)))) {}
    for _ in 0..2 {
        assert!(matches!(
            member.try_next().await,
            Ok(Some(Event::Keepalive(_)))
        ));
    }
}
