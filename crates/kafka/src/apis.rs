//! Every request that this front takes: its versions, its size, and what answers it.

use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use kafka_protocol::messages::{self, ApiKey};

use crate::call::Call;
use crate::decode::decode;
use crate::frame::Fault;

/// The longest array in a request that may name every partition, and in any other.
const WIDE: usize = 100_000;
const NARROW: usize = 25_000;

/// A response that may be yet to come. It is the parts of a frame, of which a write without acknowledgements has none.
pub type Pending = BoxFuture<'static, Result<Vec<Bytes>, Fault>>;

pub struct Api {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    /// Resolves once the request has its place in order. What it returns does the rest.
    pub start: fn(Call, Bytes) -> BoxFuture<'static, Result<Pending, Fault>>,
    #[cfg(test)]
    pub parser: crate::fuzz::Parser,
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
            parser: crate::fuzz::Parser::of::<messages::$request>($max_elements),
        }
    };
    ($key:ident $request:ident, $versions:expr, $max_elements:expr, $answer:ident) => {
        api!($key $request, $versions, $max_elements, |call, request| {
            Ok(async move { call.seal(&call.$answer(request).await?) }.boxed())
        })
    };
}

#[rustfmt::skip]
pub static APIS: &[Api] = &[
    api!(Produce ProduceRequest, 3..=13, WIDE,
        |call, request| call.produce(request).await),
    api!(Fetch FetchRequest, 4..=18, WIDE,
        |call, request| Ok(async move { call.fetch(request).await }.boxed())),
    api!(ApiVersions ApiVersionsRequest, 0..=5, NARROW, api_versions),
    api!(Metadata MetadataRequest, 0..=13, WIDE, metadata),
    api!(DescribeCluster DescribeClusterRequest, 0..=2, NARROW, describe_cluster),
    api!(DescribeTopicPartitions DescribeTopicPartitionsRequest, 0..=0, NARROW, describe_topic_partitions),
    api!(InitProducerId InitProducerIdRequest, 0..=5, NARROW, init_producer_id),
    api!(ListOffsets ListOffsetsRequest, 1..=11, WIDE, list_offsets),
    api!(OffsetForLeaderEpoch OffsetForLeaderEpochRequest, 2..=4, WIDE, offset_for_leader_epoch),

    api!(FindCoordinator FindCoordinatorRequest, 0..=6, NARROW, find_coordinator),
    api!(JoinGroup JoinGroupRequest, 0..=9, NARROW, join_group),
    api!(SyncGroup SyncGroupRequest, 0..=5, NARROW, sync_group),
    api!(Heartbeat HeartbeatRequest, 0..=4, NARROW, heartbeat),
    api!(LeaveGroup LeaveGroupRequest, 0..=5, NARROW, leave_group),
    api!(OffsetCommit OffsetCommitRequest, 2..=10, WIDE, offset_commit),
    api!(OffsetFetch OffsetFetchRequest, 1..=10, WIDE, offset_fetch),
    api!(ConsumerGroupHeartbeat ConsumerGroupHeartbeatRequest, 0..=1, WIDE, consumer_group_heartbeat),
    api!(ConsumerGroupDescribe ConsumerGroupDescribeRequest, 0..=1, NARROW, consumer_group_describe),

    api!(CreateTopics CreateTopicsRequest, 2..=7, NARROW, create_topics),
    api!(DeleteTopics DeleteTopicsRequest, 1..=6, NARROW, delete_topics),
    api!(DeleteRecords DeleteRecordsRequest, 0..=2, NARROW, delete_records),
    api!(CreatePartitions CreatePartitionsRequest, 0..=3, NARROW, create_partitions),
    api!(DescribeConfigs DescribeConfigsRequest, 1..=4, NARROW, describe_configs),
    api!(AlterConfigs AlterConfigsRequest, 0..=2, NARROW, alter_configs),
    api!(IncrementalAlterConfigs IncrementalAlterConfigsRequest, 0..=1, NARROW, incremental_alter_configs),
    api!(ListGroups ListGroupsRequest, 0..=5, 100, list_groups),
    api!(DescribeGroups DescribeGroupsRequest, 0..=6, NARROW, describe_groups),
    api!(DeleteGroups DeleteGroupsRequest, 0..=3, NARROW, delete_groups),
    api!(OffsetDelete OffsetDeleteRequest, 0..=0, WIDE, offset_delete),
    api!(DescribeLogDirs DescribeLogDirsRequest, 1..=5, WIDE, describe_log_dirs),
    api!(ListPartitionReassignments ListPartitionReassignmentsRequest, 0..=0, WIDE, list_partition_reassignments),

    // Later versions of this one are for brokers.
    api!(AddPartitionsToTxn AddPartitionsToTxnRequest, 0..=3, WIDE, add_partitions_to_txn),
    api!(AddOffsetsToTxn AddOffsetsToTxnRequest, 0..=4, NARROW, add_offsets_to_txn),
    api!(TxnOffsetCommit TxnOffsetCommitRequest, 0..=6, WIDE, txn_offset_commit),
    api!(EndTxn EndTxnRequest, 0..=5, NARROW, end_txn),
    api!(WriteTxnMarkers WriteTxnMarkersRequest, 1..=2, NARROW, write_txn_markers),
    api!(ListTransactions ListTransactionsRequest, 0..=2, 1000, list_transactions),
    api!(DescribeTransactions DescribeTransactionsRequest, 0..=0, NARROW, describe_transactions),
    api!(DescribeProducers DescribeProducersRequest, 0..=0, NARROW, describe_producers),

    api!(SaslHandshake SaslHandshakeRequest, 0..=1, NARROW, sasl_handshake),
    api!(SaslAuthenticate SaslAuthenticateRequest, 0..=2, NARROW, sasl_authenticate),
    api!(CreateAcls CreateAclsRequest, 1..=3, NARROW, create_acls),
    api!(DescribeAcls DescribeAclsRequest, 1..=3, NARROW, describe_acls),
    api!(DeleteAcls DeleteAclsRequest, 1..=3, 1000, delete_acls),
    api!(DescribeUserScramCredentials DescribeUserScramCredentialsRequest, 0..=0, NARROW, describe_user_scram_credentials),
    api!(AlterUserScramCredentials AlterUserScramCredentialsRequest, 0..=0, 1000, alter_user_scram_credentials),
    api!(DescribeClientQuotas DescribeClientQuotasRequest, 0..=1, 100, describe_client_quotas),
];
