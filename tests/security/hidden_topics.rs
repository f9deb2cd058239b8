//! Kafka's descriptions of a group name only the topics that the user has a right on.

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError::TopicAuthorizationFailed;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;
use millrace_client::{NewTopic, Resource, Right};

use super::sasl::connect;
use super::{Locked, group};
use crate::harness::GROUP;
use crate::kafka::Wire;

const TOPICS: [&str; 2] = ["email.send", "secret.pay"];

/// A node with both topics, and connections of admin and of a user who may see the group and the first topic.
async fn start() -> (Locked, Wire, Wire) {
    let locked = Locked::start(1).await;
    let rights = [
        (Right::Read, Resource::TopicPrefix("email.".into())),
        (Right::Describe, group(GROUP)),
    ];
    locked.add_user("ann", &rights).await;
    for name in TOPICS {
        let new = NewTopic::new(name).partitions(1);
        locked.admin().create_topic(new).await.unwrap();
    }
    let admin = connect(&locked.cluster, Some("admin")).await;
    let ann = connect(&locked.cluster, Some("ann")).await;
    (locked, admin, ann)
}

fn in_version_0(message: impl Encodable) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(0);
    message.encode(&mut bytes, 0).unwrap();
    bytes.into()
}

/// A classic consumer's subscription to these topics, and its assignment of them.
fn member_bytes(topics: &[&'static str], user_data: Option<&'static str>) -> (Bytes, Bytes) {
    let subscription = ConsumerProtocolSubscription::default()
        .with_topics(topics.iter().map(|&name| name.into()).collect())
        .with_user_data(user_data.map(Bytes::from));
    let partitions = topics.iter().map(|&name| {
        TopicPartition::default()
            .with_topic(TopicName(name.into()))
            .with_partitions(vec![0])
    });
    let assignment = ConsumerProtocolAssignment::default()
        .with_assigned_partitions(partitions.collect())
        .with_user_data(user_data.map(Bytes::from));
    (in_version_0(subscription), in_version_0(assignment))
}

#[tokio::test]
async fn a_classic_member_is_described_without_them() {
    let (_locked, mut admin, mut ann) = start().await;
    let (name, whole) = (
        GroupId(GROUP.into()),
        member_bytes(&TOPICS, Some(TOPICS[1])),
    );
    let protocol = JoinGroupRequestProtocol::default().with_name("sticky".into());
    let join = JoinGroupRequest::default()
        .with_group_id(name.clone())
        .with_session_timeout_ms(60_000)
        .with_rebalance_timeout_ms(60_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol.with_metadata(whole.0.clone())]);
    let joined = admin.ask(&join, 3).await;
    let dealt = SyncGroupRequestAssignment::default().with_member_id(joined.member_id.clone());
    let sync = SyncGroupRequest::default()
        .with_group_id(name.clone())
        .with_generation_id(joined.generation_id)
        .with_member_id(joined.member_id)
        .with_assignments(vec![dealt.with_assignment(whole.1.clone())]);
    assert_eq!(admin.ask(&sync, 3).await.error_code, 0);

    let describe = DescribeGroupsRequest::default().with_groups(vec![name]);
    for (wire, expected) in [
        (&mut admin, whole),
        (&mut ann, member_bytes(&TOPICS[..1], None)),
    ] {
        let member = wire.ask(&describe, 5).await.groups[0].members.remove(0);
        assert_eq!((member.member_metadata, member.member_assignment), expected);
    }
}

#[tokio::test]
async fn a_consumer_group_that_reads_one_is_not_described() {
    let (_locked, mut admin, mut ann) = start().await;
    let join = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_member_id("m".into())
        .with_rebalance_timeout_ms(60_000)
        .with_topic_partitions(Some(Vec::new()))
        .with_subscribed_topic_names(Some(TOPICS.map(|name| TopicName(name.into())).into()));
    assert_eq!(admin.ask(&join, 1).await.error_code, 0);

    let describe = ConsumerGroupDescribeRequest::default().with_group_ids(vec![join.group_id]);
    let member = admin.ask(&describe, 1).await.groups[0].members.remove(0);
    let topics = member.assignment.topic_partitions.iter();
    assert_eq!(
        Vec::from_iter(topics.map(|it| it.topic_name.as_str())),
        TOPICS
    );
    let refused = ann.ask(&describe, 1).await.groups.remove(0);
    assert_eq!(refused.error_code, TopicAuthorizationFailed.code());
    assert!(!format!("{refused:?}").contains(TOPICS[1]), "{refused:?}");
}
