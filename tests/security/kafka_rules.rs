//! What each of Kafka's APIs needs.

use futures_util::FutureExt;
use kafka_protocol::ResponseError::{
    ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
    TransactionalIdAuthorizationFailed,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use millrace_client::Compression;
use millrace_client::Right::{Alter, AlterConfigs, Create, Delete, Describe, Read, Write};

use super::Locked;
use super::sasl::connect;
use super::walk::*;
use crate::harness::{batch, text_records};

fn api_name(key: i16) -> String {
    format!("{:?}", ApiKey::try_from(key).unwrap())
}

/// `code` finds the error in an answer.
fn rule<R: Request + Clone + 'static>(
    version: i16,
    needs: Needs,
    request: R,
    code: fn(R::Response) -> i16,
) -> Rule {
    let attempt: Attempt = Box::new(move |cluster, user| {
        let request = request.clone();
        let outcome = async move {
            let denials = [
                TopicAuthorizationFailed,
                GroupAuthorizationFailed,
                ClusterAuthorizationFailed,
                TransactionalIdAuthorizationFailed,
            ]
            .map(|it| it.code());
            match connect(cluster, user)
                .await
                .try_ask(&request, version)
                .await
                .map(code)
            {
                None => Outcome::NoLogin,
                Some(code) if denials.contains(&code) => Outcome::Denied,
                Some(_) => Outcome::Passed,
            }
        };
        outcome.boxed_local()
    });
    Rule {
        name: api_name(R::KEY),
        needs,
        attempt,
    }
}

/// A list that leaves everything out counts as a denial.
fn unless_empty<T>(list: &[T]) -> i16 {
    if list.is_empty() {
        TopicAuthorizationFailed.code()
    } else {
        0
    }
}

/// A message with these fields set.
macro_rules! new {
    ($($message:ident)::+ $(, $field:ident: $value:expr)*) => {{
        #[allow(unused_mut)]
        let mut message = $($message)::+::default();
        $(message.$field = $value;)*
        message
    }};
}

fn text<T: From<StrBytes>>(text: &'static str) -> T {
    StrBytes::from_static_str(text).into()
}

#[rustfmt::skip]
fn rules() -> Vec<Rule> {
    let records = Some(batch(text_records(&["more"]), Compression::None, None).into_bytes());
    let named = |name| Some(vec![new!(metadata_request::MetadataRequestTopic, name: Some(text(name)))]);
    let acl = new!(create_acls_request::AclCreation, resource_type: 2, resource_name: text(NEW), principal: text("User:other"),
        host: text("*"), operation: 3, permission_type: 3);
    vec![
        rule(2, Needs::Nothing, new!(ApiVersionsRequest), |it| it.error_code),
        rule(1, Needs::Nothing, new!(SaslHandshakeRequest), |it| it.error_code),
        rule(2, login(), new!(SaslAuthenticateRequest), |it| it.error_code),
        rule(1, login(), new!(DescribeClusterRequest), |it| it.error_code),
        rule(0, on_cluster(Describe), new!(ListPartitionReassignmentsRequest), |it| it.error_code),

        rule(12, on_topic(Describe, TOPIC), new!(MetadataRequest, topics: named(TOPIC)), |it| it.topics[0].error_code),
        rule(12, on_topic(Describe, TOPIC), new!(MetadataRequest, topics: None), |it| unless_empty(&it.topics)),
        rule(12, on_topic(Create, "asked"), new!(MetadataRequest, topics: named("asked")), |it| it.topics[0].error_code),
        rule(0, on_topic(Describe, TOPIC), new!(DescribeTopicPartitionsRequest), |it| unless_empty(&it.topics)),
        rule(0, on_topic(Describe, TOPIC), new!(DescribeTopicPartitionsRequest,
            topics: vec![new!(describe_topic_partitions_request::TopicRequest, name: text(TOPIC))]), |it| it.topics[0].error_code),
        rule(4, Needs::SomeWrite, new!(InitProducerIdRequest, transactional_id: None), |it| it.error_code),
        rule(9, on_topic(Write, TOPIC), new!(ProduceRequest, acks: -1, topic_data: vec![new!(produce_request::TopicProduceData, name: text(TOPIC),
            partition_data: vec![new!(produce_request::PartitionProduceData, records: records)])]), |it| it.responses[0].partition_responses[0].error_code),
        rule(12, on_topic(Read, TOPIC), new!(FetchRequest, topics: vec![new!(fetch_request::FetchTopic, topic: text(TOPIC),
            partitions: vec![new!(fetch_request::FetchPartition)])]), |it| it.responses[0].partitions[0].error_code),
        rule(7, on_topic(Describe, TOPIC), new!(ListOffsetsRequest, topics: vec![new!(list_offsets_request::ListOffsetsTopic, name: text(TOPIC),
            partitions: vec![new!(list_offsets_request::ListOffsetsPartition)])]), |it| it.topics[0].partitions[0].error_code),
        rule(4, on_topic(Describe, TOPIC), new!(OffsetForLeaderEpochRequest, topics: vec![new!(offset_for_leader_epoch_request::OffsetForLeaderTopic,
            topic: text(TOPIC), partitions: vec![new!(offset_for_leader_epoch_request::OffsetForLeaderPartition)])]), |it| it.topics[0].partitions[0].error_code),

        rule(3, on_transaction(Describe, SPARE, login()), new!(FindCoordinatorRequest, key: text(SPARE), key_type: 1), |it| it.error_code),
        rule(4, on_transaction(Write, SPARE, login()), new!(InitProducerIdRequest, transactional_id: Some(text(SPARE)), transaction_timeout_ms: 1000), |it| it.error_code),
        rule(3, on_transaction(Write, SPARE, on_topic(Write, TOPIC)), new!(AddPartitionsToTxnRequest, v3_and_below_transactional_id: text(SPARE),
            v3_and_below_topics: vec![new!(add_partitions_to_txn_request::AddPartitionsToTxnTopic, name: text(TOPIC), partitions: vec![0])]),
            |it| it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code),
        rule(3, on_transaction(Write, SPARE, on_group(Read, GROUP)), new!(AddOffsetsToTxnRequest, transactional_id: text(SPARE), group_id: text(GROUP)), |it| it.error_code),
        rule(5, on_transaction(Write, SPARE, on_both(Read, GROUP, Read)), new!(TxnOffsetCommitRequest, transactional_id: text(SPARE), group_id: text(GROUP),
            topics: vec![new!(txn_offset_commit_request::TxnOffsetCommitRequestTopic, name: text(TOPIC), partitions: vec![Default::default()])]), |it| it.topics[0].partitions[0].error_code),
        rule(5, on_transaction(Write, SPARE, login()), new!(EndTxnRequest, transactional_id: text(SPARE)), |it| it.error_code),
        rule(1, on_cluster(Alter),
            new!(WriteTxnMarkersRequest, markers: vec![new!(write_txn_markers_request::WritableTxnMarker,
            topics: vec![new!(write_txn_markers_request::WritableTxnMarkerTopic, name: text(TOPIC), partition_indexes: vec![0])])]),
            |it| it.markers[0].topics[0].partitions[0].error_code),
        rule(1, on_transaction(Describe, OPEN, login()), new!(ListTransactionsRequest), |it| unless_empty(&it.transaction_states)),
        rule(0, on_transaction(Describe, OPEN, on_topic(Describe, TOPIC)), new!(DescribeTransactionsRequest, transactional_ids: vec![text(OPEN)]),
            |it| unless_empty(&it.transaction_states[0].topics)),
        rule(0, on_topic(Read, TOPIC), new!(DescribeProducersRequest, topics: vec![new!(describe_producers_request::TopicRequest, name: text(TOPIC),
            partition_indexes: vec![0])]), |it| it.topics[0].partitions[0].error_code),

        rule(3, on_group(Describe, GROUP), new!(FindCoordinatorRequest, key: text(GROUP)), |it| it.error_code),
        rule(5, on_group(Read, GROUP), new!(JoinGroupRequest, group_id: text(GROUP), session_timeout_ms: 10_000), |it| it.error_code),
        rule(3, on_group(Read, GROUP), new!(SyncGroupRequest, group_id: text(GROUP)), |it| it.error_code),
        rule(3, on_group(Read, GROUP), new!(HeartbeatRequest, group_id: text(GROUP)), |it| it.error_code),
        rule(3, on_group(Read, GROUP), new!(LeaveGroupRequest, group_id: text(GROUP), members: vec![Default::default()]), |it| it.error_code),
        rule(1, on_both(Read, "joined", Describe), new!(ConsumerGroupHeartbeatRequest, group_id: text("joined"), member_id: text("m"), rebalance_timeout_ms: 1000,
            topic_partitions: Some(Vec::new()), subscribed_topic_names: Some(vec![text(TOPIC)])), |it| it.error_code),
        rule(1, on_both(Read, "matched", Describe), new!(ConsumerGroupHeartbeatRequest, group_id: text("matched"), member_id: text("m"), rebalance_timeout_ms: 1000,
            topic_partitions: Some(Vec::new()), subscribed_topic_regex: Some(text(".*"))), |it| unless_empty(&it.assignment.unwrap_or_default().topic_partitions)),
        rule(8, on_both(Read, GROUP, Read), new!(OffsetCommitRequest, group_id: text(GROUP), topics: vec![new!(offset_commit_request::OffsetCommitRequestTopic,
            name: text(TOPIC), partitions: vec![Default::default()])]), |it| it.topics[0].partitions[0].error_code),
        rule(7, on_both(Describe, GROUP, Describe), new!(OffsetFetchRequest, group_id: text(GROUP), topics: None), |it| unless_empty(&it.topics)),
        rule(7, on_both(Describe, GROUP, Describe), new!(OffsetFetchRequest, group_id: text(GROUP), topics: Some(vec![new!(offset_fetch_request::OffsetFetchRequestTopic,
            name: text(TOPIC), partition_indexes: vec![0])])), |it| it.topics.first().map_or(it.error_code, |topic| topic.partitions[0].error_code)),
        rule(4, on_group(Describe, GROUP), new!(ListGroupsRequest), |it| unless_empty(&it.groups)),
        rule(5, on_group(Describe, GROUP), new!(DescribeGroupsRequest, groups: vec![text(GROUP)]), |it| it.groups[0].error_code),
        rule(1, on_group(Describe, GROUP), new!(ConsumerGroupDescribeRequest, group_ids: vec![text(GROUP)]), |it| it.groups[0].error_code),
        rule(0, on_both(Delete, SPARE, Read), new!(OffsetDeleteRequest, group_id: text(SPARE), topics: vec![new!(offset_delete_request::OffsetDeleteRequestTopic,
            name: text(TOPIC), partitions: vec![Default::default()])]), |it| it.topics.first().map_or(it.error_code, |it| it.partitions[0].error_code)),
        rule(2, on_group(Delete, SPARE), new!(DeleteGroupsRequest, groups_names: vec![text(SPARE)]), |it| it.results[0].error_code),

        rule(5, on_topic(Create, NEW), new!(CreateTopicsRequest, topics: vec![new!(create_topics_request::CreatableTopic, name: text(NEW),
            num_partitions: 1, replication_factor: 1)]), |it| it.topics[0].error_code),
        rule(3, on_topic(Alter, SPARE), new!(CreatePartitionsRequest, topics: vec![new!(create_partitions_request::CreatePartitionsTopic, name: text(SPARE),
            count: 2)], timeout_ms: 30_000), |it| it.results[0].error_code),
        rule(4, on_topic(Describe, TOPIC), new!(DescribeConfigsRequest, resources: vec![new!(describe_configs_request::DescribeConfigsResource,
            resource_type: 2, resource_name: text(TOPIC))]), |it| it.results[0].error_code),
        rule(4, on_cluster(Describe), new!(DescribeConfigsRequest, resources: vec![new!(describe_configs_request::DescribeConfigsResource,
            resource_type: 4, resource_name: text("1"))]), |it| it.results[0].error_code),
        rule(2, on_topic(AlterConfigs, SPARE), new!(AlterConfigsRequest, resources: vec![new!(alter_configs_request::AlterConfigsResource,
            resource_type: 2, resource_name: text(SPARE))]), |it| it.responses[0].error_code),
        rule(1, on_topic(AlterConfigs, SPARE), new!(IncrementalAlterConfigsRequest, resources: vec![new!(incremental_alter_configs_request::AlterConfigsResource,
            resource_type: 2, resource_name: text(SPARE))]), |it| it.responses[0].error_code),
        rule(2, on_topic(Delete, SPARE), new!(DeleteRecordsRequest, topics: vec![new!(delete_records_request::DeleteRecordsTopic, name: text(SPARE),
            partitions: vec![Default::default()])]), |it| it.topics[0].partitions[0].error_code),
        rule(5, on_topic(Delete, SPARE), new!(DeleteTopicsRequest, topic_names: vec![text(SPARE)], timeout_ms: 30_000), |it| it.responses[0].error_code),
        rule(4, on_cluster(Describe), new!(DescribeLogDirsRequest), |it| it.error_code),

        rule(3, on_cluster(Alter), new!(CreateAclsRequest, creations: vec![acl]), |it| it.results[0].error_code),
        rule(3, on_cluster(Describe), new!(DescribeAclsRequest), |it| it.error_code),
        rule(3, on_cluster(Alter), new!(DeleteAclsRequest, filters: vec![Default::default()]), |it| it.filter_results[0].error_code),
        rule(0, on_cluster(Describe), new!(DescribeUserScramCredentialsRequest), |it| it.error_code),
        rule(0, on_cluster(Alter), new!(AlterUserScramCredentialsRequest, deletions: vec![new!(alter_user_scram_credentials_request::ScramCredentialDeletion,
            name: text("other"), mechanism: 1)]), |it| it.results[0].error_code),
        rule(1, on_cluster(Describe), new!(DescribeClientQuotasRequest), |it| it.error_code),
    ]
}

#[tokio::test]
async fn every_kafka_api_has_a_rule_and_keeps_to_it() {
    let locked = Locked::start(1).await;
    let versions = connect(&locked.cluster, None)
        .await
        .ask(&ApiVersionsRequest::default(), 2)
        .await;
    walk(
        &locked,
        versions
            .api_keys
            .iter()
            .map(|it| api_name(it.api_key))
            .collect(),
        rules(),
    )
    .await;
}
