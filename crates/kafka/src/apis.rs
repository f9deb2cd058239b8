//! Every request that this front takes: its versions, its layout, and what answers it.

use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{self, ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use crate::call::Call;
use crate::frame::Fault;
use crate::layout::Field::{self, Blob, List, Maybe, Struct, Table, Tags, Text};
use crate::layout::{I8, I16, I32, I64, UUID, since, until};

/// The most array elements in a request that may name every partition, and in any other.
const WIDE: usize = 250_000;
const NARROW: usize = 25_000;

/// A response that may be yet to come. It is the parts of a frame, of which a write without acknowledgements has none.
pub type Pending = BoxFuture<'static, Result<Vec<Bytes>, Fault>>;

pub struct Api {
    pub key: ApiKey,
    pub versions: RangeInclusive<i16>,
    pub max_parts: usize,
    pub layout: &'static [Field],
    /// Resolves once the request has its place in order. What it returns does the rest.
    pub start: fn(Call, Bytes) -> BoxFuture<'static, Result<Pending, Fault>>,
    /// Returns how many bytes were left over.
    #[cfg(test)]
    pub decode: fn(Bytes, i16) -> Result<usize, Fault>,
}

macro_rules! api {
    ($key:ident $request:ident, $versions:expr, $parts:expr, $layout:expr, |$call:ident, $message:ident| $start:expr) => {
        Api {
            key: ApiKey::$key,
            versions: $versions,
            max_parts: $parts,
            layout: &$layout,
            start: |$call, mut body| {
                async move {
                    let $message: messages::$request = crate::call::decode(&mut body, $call.version())?;
                    $start
                }
                .boxed()
            },
            #[cfg(test)]
            decode: |mut body, version| {
                crate::call::decode::<messages::$request>(&mut body, version).map(|_| body.len())
            },
        }
    };
    ($key:ident $request:ident, $versions:expr, $parts:expr, $layout:expr, $answer:ident) => {
        api!($key $request, $versions, $parts, $layout, |call, request| {
            Ok(async move { call.seal(&call.$answer(request).await?) }.boxed())
        })
    };
}

const TOPIC: Field = until(12, &Text);
const TOPIC_ID: Field = since(13, &UUID);
const INDEXES: Field = List(&I32);
const NAMES: Field = List(&Text);
const PARTITIONS: Field = Table(&[Text, INDEXES]);
const ACL: [Field; 7] = [I8, Text, I8, Text, Text, I8, I8];
const FETCHED: Field = Table(&[
    I32,
    since(9, &I32),
    I64,
    since(12, &I32),
    since(5, &I64),
    I32,
    Tags(&[UUID, I64]),
]);

#[rustfmt::skip]
pub static APIS: &[Api] = &[
    api!(Produce ProduceRequest, 3..=13, WIDE,
        [Text, I16, I32, Table(&[TOPIC, TOPIC_ID, Table(&[I32, Blob])])],
        |call, request| call.produce(request).await),
    api!(Fetch FetchRequest, 4..=18, WIDE,
        [until(14, &I32), I32, I32, I32, I8, since(7, &I64), Table(&[TOPIC, TOPIC_ID, FETCHED]),
            since(7, &Table(&[TOPIC, TOPIC_ID, INDEXES])), since(11, &Text), Tags(&[Text, Struct(&[I32, I64])])],
        |call, request| Ok(async move { call.fetch(request).await }.boxed())),
    api!(ApiVersions ApiVersionsRequest, 0..=4, NARROW, [since(3, &Text), since(3, &Text)], api_versions),
    api!(Metadata MetadataRequest, 0..=13, WIDE,
        [Table(&[since(10, &UUID), Text]), since(4, &I8), Field::In(8, 10, &I8), since(8, &I8)], metadata),
    api!(DescribeCluster DescribeClusterRequest, 0..=2, NARROW, [I8, since(1, &I8), since(2, &I8)], describe_cluster),
    api!(DescribeTopicPartitions DescribeTopicPartitionsRequest, 0..=0, NARROW,
        [Table(&[Text]), I32, Maybe(&[Text, I32])], describe_topic_partitions),
    api!(InitProducerId InitProducerIdRequest, 0..=5, NARROW,
        [Text, I32, since(3, &I64), since(3, &I16)], init_producer_id),
    api!(ListOffsets ListOffsetsRequest, 1..=10, WIDE,
        [I32, since(2, &I8), Table(&[Text, Table(&[I32, since(4, &I32), I64])]), since(10, &I32)], list_offsets),
    api!(OffsetForLeaderEpoch OffsetForLeaderEpochRequest, 2..=4, WIDE,
        [since(3, &I32), Table(&[Text, Table(&[I32, I32, I32])])], offset_for_leader_epoch),

    api!(FindCoordinator FindCoordinatorRequest, 0..=6, NARROW,
        [until(3, &Text), since(1, &I8), since(4, &NAMES)], find_coordinator),
    api!(JoinGroup JoinGroupRequest, 0..=9, NARROW,
        [Text, I32, since(1, &I32), Text, since(5, &Text), Text, Table(&[Text, Blob]), since(8, &Text)], join_group),
    api!(SyncGroup SyncGroupRequest, 0..=5, NARROW,
        [Text, I32, Text, since(3, &Text), since(5, &Text), since(5, &Text), Table(&[Text, Blob])], sync_group),
    api!(Heartbeat HeartbeatRequest, 0..=4, NARROW, [Text, I32, Text, since(3, &Text)], heartbeat),
    api!(LeaveGroup LeaveGroupRequest, 0..=5, NARROW,
        [Text, until(2, &Text), since(3, &Table(&[Text, Text, since(5, &Text)]))], leave_group),
    api!(OffsetCommit OffsetCommitRequest, 2..=9, WIDE,
        [Text, I32, Text, since(7, &Text), until(4, &I64), Table(&[Text, Table(&[I32, I64, since(6, &I32), Text])])],
        offset_commit),
    api!(OffsetFetch OffsetFetchRequest, 1..=9, WIDE,
        [until(7, &Text), until(7, &PARTITIONS),
            since(8, &Table(&[Text, since(9, &Text), since(9, &I32), PARTITIONS])), since(7, &I8)],
        offset_fetch),
    api!(ConsumerGroupHeartbeat ConsumerGroupHeartbeatRequest, 0..=1, WIDE,
        [Text, Text, I32, Text, Text, I32, NAMES, since(1, &Text), Text, Table(&[UUID, INDEXES])],
        consumer_group_heartbeat),
    api!(ConsumerGroupDescribe ConsumerGroupDescribeRequest, 0..=1, NARROW, [NAMES, I8], consumer_group_describe),

    api!(CreateTopics CreateTopicsRequest, 2..=7, NARROW,
        [Table(&[Text, I32, I16, Table(&[I32, INDEXES]), Table(&[Text, Text])]), I32, I8], create_topics),
    api!(DeleteTopics DeleteTopicsRequest, 1..=6, NARROW,
        [since(6, &Table(&[Text, UUID])), until(5, &NAMES), I32], delete_topics),
    api!(DeleteRecords DeleteRecordsRequest, 0..=2, NARROW, [Table(&[Text, Table(&[I32, I64])]), I32], delete_records),
    api!(CreatePartitions CreatePartitionsRequest, 0..=3, NARROW,
        [Table(&[Text, I32, Table(&[INDEXES])]), I32, I8], create_partitions),
    api!(DescribeConfigs DescribeConfigsRequest, 1..=4, NARROW,
        [Table(&[I8, Text, NAMES]), I8, since(3, &I8)], describe_configs),
    api!(AlterConfigs AlterConfigsRequest, 0..=2, NARROW,
        [Table(&[I8, Text, Table(&[Text, Text])]), I8], alter_configs),
    api!(IncrementalAlterConfigs IncrementalAlterConfigsRequest, 0..=1, NARROW,
        [Table(&[I8, Text, Table(&[Text, I8, Text])]), I8], incremental_alter_configs),
    api!(ListGroups ListGroupsRequest, 0..=5, 100, [since(4, &NAMES), since(5, &NAMES)], list_groups),
    api!(DescribeGroups DescribeGroupsRequest, 0..=6, NARROW, [NAMES, since(3, &I8)], describe_groups),
    api!(DeleteGroups DeleteGroupsRequest, 0..=2, NARROW, [NAMES], delete_groups),
    api!(OffsetDelete OffsetDeleteRequest, 0..=0, WIDE, [Text, Table(&[Text, Table(&[I32])])], offset_delete),
    api!(DescribeLogDirs DescribeLogDirsRequest, 1..=4, WIDE, [PARTITIONS], describe_log_dirs),
    api!(ListPartitionReassignments ListPartitionReassignmentsRequest, 0..=0, WIDE,
        [I32, PARTITIONS], list_partition_reassignments),

    // Later versions of this one are for brokers.
    api!(AddPartitionsToTxn AddPartitionsToTxnRequest, 0..=3, WIDE, [Text, I64, I16, PARTITIONS], add_partitions_to_txn),
    api!(AddOffsetsToTxn AddOffsetsToTxnRequest, 0..=4, NARROW, [Text, I64, I16, Text], add_offsets_to_txn),
    api!(TxnOffsetCommit TxnOffsetCommitRequest, 0..=5, WIDE,
        [Text, Text, I64, I16, since(3, &I32), since(3, &Text), since(3, &Text),
            Table(&[Text, Table(&[I32, I64, since(2, &I32), Text])])],
        txn_offset_commit),
    api!(EndTxn EndTxnRequest, 0..=5, NARROW, [Text, I64, I16, I8], end_txn),
    api!(ListTransactions ListTransactionsRequest, 0..=2, 1000,
        [NAMES, List(&I64), since(1, &I64), since(2, &Text)], list_transactions),
    api!(DescribeTransactions DescribeTransactionsRequest, 0..=0, NARROW, [NAMES], describe_transactions),
    api!(DescribeProducers DescribeProducersRequest, 0..=0, NARROW, [PARTITIONS], describe_producers),

    api!(SaslHandshake SaslHandshakeRequest, 0..=1, NARROW, [Text], sasl_handshake),
    api!(SaslAuthenticate SaslAuthenticateRequest, 0..=2, NARROW, [Blob], sasl_authenticate),
    api!(CreateAcls CreateAclsRequest, 1..=3, NARROW, [Table(&ACL)], create_acls),
    api!(DescribeAcls DescribeAclsRequest, 1..=3, NARROW, ACL, describe_acls),
    api!(DeleteAcls DeleteAclsRequest, 1..=3, 1000, [Table(&ACL)], delete_acls),
];

/// What a client that asks too new a question is told, so that it can ask an older one.
pub fn too_new() -> ApiVersionsResponse {
    versions().with_error_code(ResponseError::UnsupportedVersion.code())
}

fn versions() -> ApiVersionsResponse {
    let versions = APIS.iter().map(|api| {
        // librdkafka before 2.11.1 does not compress unless Produce is offered from version 0.
        let first = if api.key == ApiKey::Produce {
            0
        } else {
            *api.versions.start()
        };
        ApiVersion::default()
            .with_api_key(api.key as i16)
            .with_min_version(first)
            .with_max_version(*api.versions.end())
    });
    ApiVersionsResponse::default().with_api_keys(versions.collect())
}

impl Call {
    async fn api_versions(&self, _: ApiVersionsRequest) -> Result<ApiVersionsResponse, Fault> {
        if self.version() < 3 {
            return Ok(versions());
        }
        // From this version on, a client that knows of it gives each transaction its own epoch (KIP-890).
        let (name, version) = ("transaction.version", 2);
        let supported = SupportedFeatureKey::default()
            .with_name(name.into())
            .with_max_version(version);
        let finalized = FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(version)
            .with_max_version_level(version);
        Ok(versions()
            .with_supported_features(vec![supported])
            .with_finalized_features(vec![finalized])
            .with_finalized_features_epoch(1))
    }
}
