//! The answer to a request that interrupts a login: `ILLEGAL_SASL_STATE`, wherever the response has a field for it.
//!
//! The answer repeats what the request names, and looks nothing up.

use std::collections::BTreeSet;

use bytes::Bytes;
use kafka_protocol::ResponseError::IllegalSaslState;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::call::Call;
use crate::decode::decode;
use crate::fault::Fault;

/// Reads a request, and has `fill` make an empty response into its answer.
fn answer<Q: Decodable, A: Default + Encodable>(
    call: &Call,
    body: Bytes,
    fill: impl FnOnce(Q, &mut A),
) -> Result<Vec<Bytes>, Fault> {
    let mut response = A::default();
    let request = decode(body, call.version(), MAX_STRANGERS_ELEMENTS)?;
    fill(request, &mut response);
    call.encode(&response)
}

/// Adds an element to `answers` for each of `asked`.
fn each<Q, A: Default>(
    answers: &mut Vec<A>,
    asked: impl IntoIterator<Item = Q>,
    fill: impl Fn(Q, &mut A),
) {
    for asked in asked {
        let mut answer = A::default();
        fill(asked, &mut answer);
        answers.push(answer);
    }
}

/// Sets some fields of a message.
macro_rules! set {
    ($message:ident, $($field:ident: $value:expr),*) => {{ $($message.$field = $value;)* }};
}

/// The longest array in a request from a client that has yet to log in.
pub const MAX_STRANGERS_ELEMENTS: usize = 1000;

/// `body` is missing for an ApiVersions request that is too new to be read.
#[rustfmt::skip]
pub fn refuse(call: &Call, body: Option<Bytes>) -> Result<Vec<Bytes>, Fault> {
    let code = IllegalSaslState.code();
    let version = call.version();
    let body = body.unwrap_or_default();
    // A write without acknowledgements has no response.
    if call.envelope.key == ApiKey::Produce && decode::<ProduceRequest>(body.clone(), version, MAX_STRANGERS_ELEMENTS)?.acks == 0 {
        return Ok(Vec::new());
    }
    // A row without a closure is for a response that has one code for the whole request.
    macro_rules! table {
        (@row $request:ident $response:ident) => {
            table!(@row $request $response |_, it| it.error_code = code)
        };
        (@row $request:ident $response:ident $fill:expr) => {
            answer::<$request, $response>(call, body, $fill)
        };
        ($($key:ident $request:ident $response:ident $(=> $fill:expr)?;)*) => {
            match call.envelope.key {
                $(ApiKey::$key => table!(@row $request $response $($fill)?),)*
                _ => Err(Fault::Stranger),
            }
        };
    }
    table! {
        AddOffsetsToTxn AddOffsetsToTxnRequest AddOffsetsToTxnResponse;
        ApiVersions ApiVersionsRequest ApiVersionsResponse;
        ConsumerGroupHeartbeat ConsumerGroupHeartbeatRequest ConsumerGroupHeartbeatResponse;
        DescribeAcls DescribeAclsRequest DescribeAclsResponse;
        DescribeCluster DescribeClusterRequest DescribeClusterResponse;
        DescribeLogDirs DescribeLogDirsRequest DescribeLogDirsResponse;
        EndTxn EndTxnRequest EndTxnResponse;
        Heartbeat HeartbeatRequest HeartbeatResponse;
        LeaveGroup LeaveGroupRequest LeaveGroupResponse;
        ListGroups ListGroupsRequest ListGroupsResponse;
        ListTransactions ListTransactionsRequest ListTransactionsResponse;
        OffsetDelete OffsetDeleteRequest OffsetDeleteResponse;
        SaslHandshake SaslHandshakeRequest SaslHandshakeResponse;
        SyncGroup SyncGroupRequest SyncGroupResponse;

        DescribeClientQuotas DescribeClientQuotasRequest DescribeClientQuotasResponse =>
            |_, it| set!(it, error_code: code, entries: None);
        InitProducerId InitProducerIdRequest InitProducerIdResponse =>
            |_, it| set!(it, error_code: code, producer_epoch: -1);
        JoinGroup JoinGroupRequest JoinGroupResponse =>
            |_, it| set!(it, error_code: code, protocol_name: (version < 7).then(Default::default));

        AlterConfigs AlterConfigsRequest AlterConfigsResponse =>
            |asked, it| each(&mut it.responses, asked.resources, |asked, it|
                set!(it, resource_type: asked.resource_type, resource_name: asked.resource_name, error_code: code));
        AlterUserScramCredentials AlterUserScramCredentialsRequest AlterUserScramCredentialsResponse => |asked, it| {
            let mut names = BTreeSet::from_iter(asked.deletions.into_iter().map(|it| it.name));
            names.extend(asked.upsertions.into_iter().map(|it| it.name));
            each(&mut it.results, names, |name, it| set!(it, user: name, error_code: code));
        };
        ConsumerGroupDescribe ConsumerGroupDescribeRequest ConsumerGroupDescribeResponse =>
            |asked, it| each(&mut it.groups, asked.group_ids, |id, it| set!(it, group_id: id, error_code: code));
        CreateAcls CreateAclsRequest CreateAclsResponse =>
            |asked, it| each(&mut it.results, asked.creations, |_, it| it.error_code = code);
        CreatePartitions CreatePartitionsRequest CreatePartitionsResponse =>
            |asked, it| each(&mut it.results, asked.topics, |asked, it| set!(it, name: asked.name, error_code: code));
        CreateTopics CreateTopicsRequest CreateTopicsResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| set!(it, name: asked.name, error_code: code));
        DeleteAcls DeleteAclsRequest DeleteAclsResponse =>
            |asked, it| each(&mut it.filter_results, asked.filters, |_, it| it.error_code = code);
        DeleteGroups DeleteGroupsRequest DeleteGroupsResponse =>
            |asked, it| each(&mut it.results, asked.groups_names, |id, it| set!(it, group_id: id, error_code: code));
        DeleteTopics DeleteTopicsRequest DeleteTopicsResponse => |asked, it| {
            each(&mut it.responses, asked.topic_names, |name, it| set!(it, name: Some(name), error_code: code));
            each(&mut it.responses, asked.topics, |asked, it| set!(it, name: asked.name, topic_id: asked.topic_id, error_code: code));
        };
        DescribeConfigs DescribeConfigsRequest DescribeConfigsResponse =>
            |asked, it| each(&mut it.results, asked.resources, |asked, it|
                set!(it, resource_type: asked.resource_type, resource_name: asked.resource_name, error_code: code));
        DescribeGroups DescribeGroupsRequest DescribeGroupsResponse =>
            |asked, it| each(&mut it.groups, asked.groups, |id, it| set!(it, group_id: id, error_code: code));
        DescribeTopicPartitions DescribeTopicPartitionsRequest DescribeTopicPartitionsResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| set!(it, name: Some(asked.name), error_code: code));
        DescribeTransactions DescribeTransactionsRequest DescribeTransactionsResponse =>
            |asked, it| each(&mut it.transaction_states, asked.transactional_ids, |id, it| set!(it, transactional_id: id, error_code: code));
        DescribeUserScramCredentials DescribeUserScramCredentialsRequest DescribeUserScramCredentialsResponse => |asked, it| {
            it.error_code = code;
            each(&mut it.results, asked.users.unwrap_or_default(), |_, it| it.error_code = code);
        };
        FindCoordinator FindCoordinatorRequest FindCoordinatorResponse => |asked, it| match version {
            ..4 => set!(it, error_code: code, node_id: BrokerId(-1), port: -1),
            _ => each(&mut it.coordinators, asked.coordinator_keys, |key, it| set!(it, key: key, error_code: code, node_id: BrokerId(-1), port: -1)),
        };
        IncrementalAlterConfigs IncrementalAlterConfigsRequest IncrementalAlterConfigsResponse =>
            |asked, it| each(&mut it.responses, asked.resources, |asked, it|
                set!(it, resource_type: asked.resource_type, resource_name: asked.resource_name, error_code: code));
        Metadata MetadataRequest MetadataResponse => |asked, it| {
            it.error_code = code;
            each(&mut it.topics, asked.topics.unwrap_or_default(), |asked, it|
                set!(it, name: Some(asked.name.unwrap_or_default()), topic_id: asked.topic_id, error_code: code));
        };

        AddPartitionsToTxn AddPartitionsToTxnRequest AddPartitionsToTxnResponse =>
            |asked, it| each(&mut it.results_by_topic_v3_and_below, asked.v3_and_below_topics, |asked, it| {
                it.name = asked.name;
                each(&mut it.results_by_partition, asked.partitions, |index, it| set!(it, partition_index: index, partition_error_code: code));
            });
        DeleteRecords DeleteRecordsRequest DeleteRecordsResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| {
                it.name = asked.name;
                each(&mut it.partitions, asked.partitions, |asked, it|
                    set!(it, partition_index: asked.partition_index, error_code: code, low_watermark: -1));
            });
        DescribeProducers DescribeProducersRequest DescribeProducersResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| {
                it.name = asked.name;
                each(&mut it.partitions, asked.partition_indexes, |index, it| set!(it, partition_index: index, error_code: code));
            });
        Fetch FetchRequest FetchResponse => |asked, it| {
            set!(it, error_code: code, session_id: asked.session_id);
            each(&mut it.responses, asked.topics.into_iter().filter(|_| version < 13), |asked, it| {
                it.topic = asked.topic;
                each(&mut it.partitions, asked.partitions, |asked, it|
                    set!(it, partition_index: asked.partition, error_code: code, high_watermark: -1));
            });
        };
        ListOffsets ListOffsetsRequest ListOffsetsResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| {
                it.name = asked.name;
                each(&mut it.partitions, asked.partitions, |asked, it| set!(it, partition_index: asked.partition_index, error_code: code));
            });
        ListPartitionReassignments ListPartitionReassignmentsRequest ListPartitionReassignmentsResponse => |asked, it| {
            it.error_code = code;
            each(&mut it.topics, asked.topics.unwrap_or_default(), |asked, it| {
                it.name = asked.name;
                each(&mut it.partitions, asked.partition_indexes, |index, it| it.partition_index = index);
            });
        };
        OffsetCommit OffsetCommitRequest OffsetCommitResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| {
                set!(it, name: asked.name, topic_id: asked.topic_id);
                each(&mut it.partitions, asked.partitions, |asked, it| set!(it, partition_index: asked.partition_index, error_code: code));
            });
        OffsetFetch OffsetFetchRequest OffsetFetchResponse => |asked, it| match version {
            ..2 => each(&mut it.topics, asked.topics.unwrap_or_default(), |asked, it| {
                it.name = asked.name;
                each(&mut it.partitions, asked.partition_indexes, |index, it|
                    set!(it, partition_index: index, error_code: code, committed_offset: -1));
            }),
            2..8 => it.error_code = code,
            _ => each(&mut it.groups, asked.groups, |asked, it| set!(it, group_id: asked.group_id, error_code: code)),
        };
        OffsetForLeaderEpoch OffsetForLeaderEpochRequest OffsetForLeaderEpochResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| {
                it.topic = asked.topic;
                each(&mut it.partitions, asked.partitions, |asked, it| set!(it, partition: asked.partition, error_code: code));
            });
        Produce ProduceRequest ProduceResponse =>
            |asked, it| each(&mut it.responses, asked.topic_data, |asked, it| {
                set!(it, name: asked.name, topic_id: asked.topic_id);
                each(&mut it.partition_responses, asked.partition_data, |asked, it|
                    set!(it, index: asked.index, error_code: code, base_offset: -1));
            });
        TxnOffsetCommit TxnOffsetCommitRequest TxnOffsetCommitResponse =>
            |asked, it| each(&mut it.topics, asked.topics, |asked, it| {
                set!(it, name: asked.name, topic_id: asked.topic_id);
                each(&mut it.partitions, asked.partitions, |asked, it| set!(it, partition_index: asked.partition_index, error_code: code));
            });
        WriteTxnMarkers WriteTxnMarkersRequest WriteTxnMarkersResponse =>
            |asked, it| each(&mut it.markers, asked.markers, |asked, it| {
                it.producer_id = asked.producer_id;
                each(&mut it.topics, asked.topics, |asked, it| {
                    it.name = asked.name;
                    each(&mut it.partitions, asked.partition_indexes, |index, it| set!(it, partition_index: index, error_code: code));
                });
            });
    }
}
