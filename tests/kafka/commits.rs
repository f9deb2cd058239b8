//! Whose commit counts.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, GroupId, OffsetCommitRequest, TopicName,
};

use super::*;
use crate::harness::*;

/// Commits `offset` in both partitions of `log` as the member "m", and returns the codes.
async fn commit(wire: &mut Wire, epoch: i32, offset: i64) -> Vec<i16> {
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let partitions = [0, 1].map(|index| partition.clone().with_partition_index(index));
    let topic = OffsetCommitRequestTopic::default().with_name(TopicName("log".into()));
    let request = OffsetCommitRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_member_id("m".into())
        .with_generation_id_or_member_epoch(epoch)
        .with_topics(vec![topic.with_partitions(partitions.into())]);
    let response = wire.ask(&request, 9).await;
    response.topics[0]
        .partitions
        .iter()
        .map(|it| it.error_code)
        .collect()
}

#[tokio::test]
async fn a_commit_without_an_epoch_needs_an_empty_group_and_a_members_counts_where_it_is_the_owner()
{
    let cluster = Cluster::with_log(2).await;
    let mut wire = Wire::to(&cluster, 1).await;
    assert_eq!(commit(&mut wire, -1, 0).await, [0, 0]);

    let _over_grpc = cluster.worker().await;
    let mut heartbeat = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_member_id("m".into())
        .with_rebalance_timeout_ms(60_000)
        .with_topic_partitions(Some(Vec::new()))
        .with_subscribed_topic_names(Some(vec![TopicName("log".into())]));
    let epoch = loop {
        let told = wire.ask(&heartbeat, 1).await;
        heartbeat.member_epoch = told.member_epoch;
        if !told.assignment.unwrap().topic_partitions.is_empty() {
            break told.member_epoch;
        }
    };
    assert_eq!(shares(&cluster.settled(2).await), [[0], [1]]);
    assert_eq!(
        commit(&mut wire, -1, 1).await,
        [ResponseError::StaleMemberEpoch.code(); 2]
    );
    assert_eq!(
        commit(&mut wire, epoch, 2).await,
        [ResponseError::StaleMemberEpoch.code(), 0]
    );
    assert_eq!(cluster.committed(GROUP).await, "log-0=0 log-1=2");
}
