//! Classic groups, and what their clients see of other groups.

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, DescribeGroupsRequest, GroupId, JoinGroupRequest,
    OffsetCommitRequest, OffsetFetchRequest, TopicName,
};

use super::*;
use crate::harness::*;

fn joining() -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default().with_name("range".into());
    JoinGroupRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_session_timeout_ms(60_000)
        .with_rebalance_timeout_ms(60_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol])
}

#[tokio::test]
async fn a_join_that_can_never_succeed_is_refused_before_it_is_given_an_id() {
    let cluster = Cluster::start(1).await;
    let mut wire = Wire::to(&cluster, 1).await;
    assert_eq!(wire.ask(&joining(), 3).await.error_code, 0);
    for (request, expected) in [
        (joining().with_group_id(GroupId("".into())), InvalidGroupId),
        (
            joining().with_protocol_type("connect".into()),
            InconsistentGroupProtocol,
        ),
        (
            joining().with_protocols(Vec::new()),
            InconsistentGroupProtocol,
        ),
        (
            joining().with_session_timeout_ms(999),
            InvalidSessionTimeout,
        ),
        (
            joining().with_session_timeout_ms(3_600_001),
            InvalidSessionTimeout,
        ),
        (joining().with_session_timeout_ms(1000), MemberIdRequired),
        (
            joining().with_session_timeout_ms(3_600_000),
            MemberIdRequired,
        ),
    ] {
        let code = wire.ask(&request, 5).await.error_code;
        assert_eq!(ResponseError::try_from_code(code), Some(expected));
    }
}

#[tokio::test]
async fn members_that_were_given_ids_share_the_first_generation_through_any_node() {
    let cluster = Cluster::start(3).await;
    let mut requests = Vec::new();
    for _ in 0..2 {
        let invited = Wire::to(&cluster, 1).await.ask(&joining(), 5).await;
        requests.push(joining().with_member_id(invited.member_id));
    }
    let (mut second, mut third) = (Wire::to(&cluster, 2).await, Wire::to(&cluster, 3).await);
    let (a, b) = tokio::join!(second.ask(&requests[0], 5), third.ask(&requests[1], 5));
    assert_eq!((a.generation_id, b.generation_id), (1, 1));
    assert_eq!(a.members.len() + b.members.len(), 2);
}

#[tokio::test]
async fn a_negative_offset_reads_back_through_kafka_and_is_no_offset_through_grpc() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 0..3).await;
    let (mut wire, group) = (Wire::to(&cluster, 1).await, GroupId(GROUP.into()));
    let fetch = OffsetFetchRequest::default().with_group_id(group.clone());
    for offset in [2, -2] {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default().with_name(TopicName("log".into()));
        let commit = OffsetCommitRequest::default()
            .with_group_id(group.clone())
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        assert_eq!(
            wire.ask(&commit, 5).await.topics[0].partitions[0].error_code,
            0
        );
        let fetched = wire.ask(&fetch.clone().with_topics(None), 5).await;
        assert_eq!(fetched.topics[0].partitions[0].committed_offset, offset);
    }
    assert_eq!(cluster.committed(GROUP).await, "");
    assert_eq!(read_by(&[cluster.worker().await], 3).await, [0, 1, 2]);
}

#[tokio::test]
async fn a_group_of_grpc_members_is_described_with_their_hosts_and_partitions() {
    let cluster = Cluster::with_log(2).await;
    let _workers = cluster.workers(2).await;
    cluster.settled(2).await;
    let describe = DescribeGroupsRequest::default().with_groups(vec![GroupId(GROUP.into())]);
    let mut wire = Wire::to(&cluster, 1).await;
    let group = wire.ask(&describe, 5).await.groups.remove(0);
    assert_eq!(
        (&*group.group_state, &*group.protocol_type),
        ("Stable", "consumer")
    );
    let mut members = Vec::from_iter(group.members.iter().map(|member| {
        let assignment = &mut member.member_assignment.slice(2..);
        let mut assignment = ConsumerProtocolAssignment::decode(assignment, 0).unwrap();
        let share = assignment.assigned_partitions.remove(0);
        format!(
            "{} {} {:?}",
            member.client_host, *share.topic, share.partitions
        )
    }));
    members.sort();
    assert_eq!(members, ["/127.0.0.1 log [0]", "/127.0.0.1 log [1]"]);
}
