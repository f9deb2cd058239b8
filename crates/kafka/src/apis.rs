//! Every request that this front takes: its versions, its size, and what answers it.

use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{self, ApiKey};

use crate::call::Call;
use crate::decode::decode;
use crate::fault::Fault;
use crate::frame::Pending;
use crate::{
    acls, classic, commits, configs, consumer, coordinators, fetch, groups, metadata, offsets,
    produce, quotas, sasl, storage, topics, transactions, users, versions,
};

/// The longest array in a request that may name every partition, and in any other.
const WIDE: usize = 100_000;
const NARROW: usize = 25_000;

pub struct Api {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    /// Resolves once the request has its place in the connection's order. The `Pending` produces the response.
    pub start: fn(Call, Bytes) -> BoxFuture<'static, Result<Pending, Fault>>,
    #[cfg(test)]
    pub parser: crate::decode::parser::Parser,
}

macro_rules! api {
    ($key:ident $request:ident, $versions:expr, $max_elements:expr, |$call:ident, $message:ident| $start:expr) => {
        Api {
            key: ApiKey::$key,
            versions: $versions,
            start: |$call, body| {
                async move {
                    let $message: messages::$request = decode(body, $call.version(), $max_elements)?;
                    $start
                }
                .boxed()
            },
            #[cfg(test)]
            parser: crate::decode::parser::Parser::of::<messages::$request>($max_elements),
        }
    };
    ($key:ident $request:ident, $versions:expr, $max_elements:expr, $answer:path) => {
        api!($key $request, $versions, $max_elements, |call, request| {
            Ok(async move { call.encode(&$answer(&call, request).await?) }.boxed())
        })
    };
}

#[rustfmt::skip]
pub static APIS: &[Api] = &[
    api!(Produce ProduceRequest, 3..=13, WIDE,
        |call, request| produce::produce(call, request).await),
    api!(Fetch FetchRequest, 4..=18, WIDE,
        |call, request| Ok(async move { fetch::fetch(&call, request).await }.boxed())),
    api!(ApiVersions ApiVersionsRequest, 0..=5, NARROW, versions::api_versions),
    api!(Metadata MetadataRequest, 0..=13, WIDE, metadata::metadata),
    api!(DescribeCluster DescribeClusterRequest, 0..=2, NARROW, metadata::describe_cluster),
    api!(DescribeTopicPartitions DescribeTopicPartitionsRequest, 0..=0, NARROW, metadata::pages::describe_topic_partitions),
    api!(InitProducerId InitProducerIdRequest, 0..=5, NARROW, produce::init_producer_id),
    api!(ListOffsets ListOffsetsRequest, 1..=11, WIDE, offsets::list_offsets),
    api!(OffsetForLeaderEpoch OffsetForLeaderEpochRequest, 2..=4, WIDE, offsets::offset_for_leader_epoch),

    api!(FindCoordinator FindCoordinatorRequest, 0..=6, NARROW, coordinators::find_coordinator),
    api!(JoinGroup JoinGroupRequest, 0..=9, NARROW, classic::join_group),
    api!(SyncGroup SyncGroupRequest, 0..=5, NARROW, classic::sync_group),
    api!(Heartbeat HeartbeatRequest, 0..=4, NARROW, classic::heartbeat),
    api!(LeaveGroup LeaveGroupRequest, 0..=5, NARROW, classic::leave_group),
    api!(OffsetCommit OffsetCommitRequest, 2..=10, WIDE, commits::offset_commit),
    api!(OffsetFetch OffsetFetchRequest, 1..=10, WIDE, commits::offset_fetch),
    api!(ConsumerGroupHeartbeat ConsumerGroupHeartbeatRequest, 0..=1, WIDE, consumer::consumer_group_heartbeat),
    api!(ConsumerGroupDescribe ConsumerGroupDescribeRequest, 0..=1, NARROW, consumer::consumer_group_describe),

    api!(CreateTopics CreateTopicsRequest, 2..=7, NARROW, topics::create_topics),
    api!(DeleteTopics DeleteTopicsRequest, 1..=6, NARROW, topics::delete_topics),
    api!(DeleteRecords DeleteRecordsRequest, 0..=2, NARROW, storage::delete_records),
    api!(CreatePartitions CreatePartitionsRequest, 0..=3, NARROW, topics::create_partitions),
    api!(DescribeConfigs DescribeConfigsRequest, 1..=4, NARROW, configs::describe_configs),
    api!(AlterConfigs AlterConfigsRequest, 0..=2, NARROW, configs::alter::alter_configs),
    api!(IncrementalAlterConfigs IncrementalAlterConfigsRequest, 0..=1, NARROW, configs::alter::incremental_alter_configs),
    api!(ListGroups ListGroupsRequest, 0..=5, 100, groups::list_groups),
    api!(DescribeGroups DescribeGroupsRequest, 0..=6, NARROW, groups::describe_groups),
    api!(DeleteGroups DeleteGroupsRequest, 0..=3, NARROW, groups::delete_groups),
    api!(OffsetDelete OffsetDeleteRequest, 0..=0, WIDE, commits::offset_delete),
    api!(DescribeLogDirs DescribeLogDirsRequest, 1..=5, WIDE, storage::describe_log_dirs),
    api!(ListPartitionReassignments ListPartitionReassignmentsRequest, 0..=0, WIDE, storage::list_partition_reassignments),

    // Later versions of AddPartitionsToTxn are for brokers.
    api!(AddPartitionsToTxn AddPartitionsToTxnRequest, 0..=3, WIDE, transactions::add_partitions_to_txn),
    api!(AddOffsetsToTxn AddOffsetsToTxnRequest, 0..=4, NARROW, transactions::add_offsets_to_txn),
    api!(TxnOffsetCommit TxnOffsetCommitRequest, 0..=6, WIDE, transactions::txn_offset_commit),
    api!(EndTxn EndTxnRequest, 0..=5, NARROW, transactions::end_txn),
    api!(WriteTxnMarkers WriteTxnMarkersRequest, 1..=2, NARROW, transactions::markers::write_txn_markers),
    api!(ListTransactions ListTransactionsRequest, 0..=2, 1000, transactions::admin::list_transactions),
    api!(DescribeTransactions DescribeTransactionsRequest, 0..=0, NARROW, transactions::admin::describe_transactions),
    api!(DescribeProducers DescribeProducersRequest, 0..=0, NARROW, transactions::admin::describe_producers),

    api!(SaslHandshake SaslHandshakeRequest, 0..=1, NARROW, sasl::sasl_handshake),
    api!(SaslAuthenticate SaslAuthenticateRequest, 0..=2, NARROW, sasl::sasl_authenticate),
    api!(CreateAcls CreateAclsRequest, 1..=3, NARROW, acls::create_acls),
    api!(DescribeAcls DescribeAclsRequest, 1..=3, NARROW, acls::describe_acls),
    api!(DeleteAcls DeleteAclsRequest, 1..=3, 1000, acls::delete_acls),
    api!(DescribeUserScramCredentials DescribeUserScramCredentialsRequest, 0..=0, NARROW, users::describe_user_scram_credentials),
    api!(AlterUserScramCredentials AlterUserScramCredentialsRequest, 0..=0, 1000, users::alter_user_scram_credentials),
    api!(DescribeClientQuotas DescribeClientQuotasRequest, 0..=1, 100, quotas::describe_client_quotas),
];

/// The versions that ApiVersions lists.
pub fn versions() -> impl Iterator<Item = ApiVersion> {
    APIS.iter().map(|api| {
        // librdkafka before 2.11.1 does not compress unless Produce is offered from version 0.
        let first = match api.key {
            ApiKey::Produce => 0,
            _ => *api.versions.start(),
        };
        ApiVersion::default()
            .with_api_key(api.key as i16)
            .with_min_version(first)
            .with_max_version(*api.versions.end())
    })
}
