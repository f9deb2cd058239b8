//! What each gRPC method needs.

use std::collections::BTreeSet;

use futures_util::{FutureExt, StreamExt, stream};
use millrace_client::Right::{Alter, AlterConfigs, Create, Delete, Describe, Read, Write};
use millrace_proto::v1::{self, ErrorCode, produce_stream_response};
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::client::Grpc;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;
use tonic_reflection::pb::{v1 as reflection, v1alpha};

use super::walk::*;
use super::{Locked, PASSWORD, basic};
use crate::harness::{Cluster, fetch_request, text_records, to_partition, within_deadline};

/// Calls any method of a node with one message. With `stays_open`, the stream of requests does not end after it.
pub async fn open<Q: Message + 'static, A: Message + Default + 'static>(
    cluster: &Cluster,
    node: u32,
    user: Option<&str>,
    method: &str,
    (message, stays_open): (Q, bool),
) -> Result<Streaming<A>, Status> {
    let rest = stream::iter(stays_open.then(stream::pending)).flatten();
    let (mut grpc, mut request) = (
        Grpc::new(cluster.api(node).channel),
        Request::new(stream::iter([message]).chain(rest)),
    );
    if let Some(user) = user {
        request
            .metadata_mut()
            .insert("authorization", basic(user, PASSWORD).parse().unwrap());
    }
    grpc.ready().await.unwrap();
    let responses = grpc.streaming(
        request,
        format!("/{method}").parse().unwrap(),
        ProstCodec::default(),
    );
    Ok(responses.await?.into_inner())
}

/// `shows` says whether an answer has what was asked for.
fn listing<Q: Message + Clone + 'static, A: Message + Default + 'static>(
    method: &str,
    needs: Needs,
    message: Q,
    shows: fn(A) -> bool,
) -> Rule {
    let name = if method.starts_with("grpc.") {
        method.into()
    } else {
        format!("millrace.v1.{method}")
    };
    let method: String = name.clone();
    let attempt: Attempt = Box::new(move |cluster, user| {
        let (method, message) = (method.clone(), message.clone());
        let answer = async move {
            open(cluster, 1, user, &method, (message, false))
                .await?
                .message()
                .await
        };
        let outcome =
            within_deadline("the call is answered", answer).map(move |answer| match answer {
                Ok(answer) => match answer.is_none_or(shows) {
                    true => Outcome::Passed,
                    false => Outcome::Denied,
                },
                Err(status) => match (
                    status.code(),
                    v1::Error::from_status(&status)
                        .expect("the node refused")
                        .code(),
                ) {
                    (Code::Unauthenticated, ErrorCode::Unauthenticated) => Outcome::NoLogin,
                    (Code::PermissionDenied, ErrorCode::Denied) => Outcome::Denied,
                    _ => Outcome::Passed,
                },
            });
        outcome.boxed_local()
    });
    Rule {
        name,
        needs,
        attempt,
    }
}

fn rule<Q: Message + Clone + 'static>(method: &str, needs: Needs, message: Q) -> Rule {
    listing(method, needs, message, |()| true)
}

macro_rules! ask {
    ($message:ident $(, $field:ident: $value:expr)*) => {{
        #[allow(clippy::needless_update)]
        let message = v1::$message { $($field: $value.into(),)* ..Default::default() };
        message
    }};
}

#[rustfmt::skip]
fn rules() -> Vec<Rule> {
    let write = to_partition(TOPIC, 0, text_records(&["more"]));
    let offset = ask!(GroupOffset, partition: ask!(TopicPartition, topic: TOPIC));
    let join = v1::consume_request::Request::Join(ask!(Join, group: "joined", topics: [TOPIC.to_owned()]));
    let grant = ask!(Grant, user: "other", resource: v1::Resource::Cluster, right: v1::Right::Read);
    let producer = v1::Producer { id: 1, ..Default::default() };
    vec![
        rule("grpc.health.v1.Health/Check", Needs::Nothing, ()),
        rule("grpc.health.v1.Health/Watch", Needs::Nothing, ()),
        rule("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Needs::Nothing, reflection::ServerReflectionRequest {
            message_request: Some(reflection::server_reflection_request::MessageRequest::ListServices(String::new())), ..Default::default() }),
        rule("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Needs::Nothing, v1alpha::ServerReflectionRequest {
            message_request: Some(v1alpha::server_reflection_request::MessageRequest::ListServices(String::new())), ..Default::default() }),

        rule("RecordService/Produce", on_topic(Write, TOPIC), write.clone()),
        listing("RecordService/ProduceStream", on_topic(Write, TOPIC), ask!(ProduceStreamRequest, request: write.clone()),
            |it: v1::ProduceStreamResponse| !matches!(it.result, Some(produce_stream_response::Result::Error(it)) if it.code() == ErrorCode::Denied)),
        rule("RecordService/Publish", on_topic(Write, TOPIC), ask!(PublishRequest, topic: TOPIC)),
        rule("RecordService/Fetch", on_topic(Read, TOPIC), fetch_request(TOPIC, 0, 0)),
        rule("RecordService/FetchStream", on_topic(Read, TOPIC), ask!(FetchStreamRequest, start: fetch_request(TOPIC, 0, 0))),
        rule("RecordService/ListOffsets", on_topic(Describe, TOPIC), ask!(ListOffsetsRequest, topic: TOPIC)),
        rule("RecordService/CreateProducer", Needs::SomeWrite, ()),

        rule("RecordService/Produce", on_transaction(Write, SPARE, on_topic(Write, TOPIC)), v1::ProduceRequest { transactional_id: SPARE.into(), ..write }),
        rule("TransactionService/InitProducer", on_transaction(Write, SPARE, login()), ask!(InitProducerRequest, transactional_id: SPARE)),
        rule("TransactionService/SendOffsets", on_transaction(Write, SPARE, on_both(Read, GROUP, Read)),
            ask!(SendOffsetsRequest, transactional_id: SPARE, producer: producer, group: GROUP, offsets: [offset.clone()])),
        rule("TransactionService/EndTransaction", on_transaction(Write, SPARE, login()),
            ask!(EndTransactionRequest, transactional_id: SPARE, producer: producer, verdict: v1::Verdict::Abort)),
        rule("TransactionService/AbortTransaction", on_transaction(Write, SPARE, login()), ask!(AbortTransactionRequest, transactional_id: SPARE)),
        listing("TransactionService/ListTransactions", on_transaction(Describe, OPEN, login()), (), |it: v1::ListTransactionsResponse| !it.transactions.is_empty()),
        listing("TransactionService/DescribeTransaction", on_transaction(Describe, OPEN, on_topic(Describe, TOPIC)), ask!(DescribeTransactionRequest, transactional_id: OPEN),
            |it: v1::DescribeTransactionResponse| !it.partitions.is_empty()),

        rule("GroupService/Consume", on_both(Read, "joined", Read), ask!(ConsumeRequest, request: join)),
        rule("GroupService/CommitOffsets", on_both(Read, GROUP, Read), ask!(CommitOffsetsRequest, group: GROUP, offsets: [offset])),
        listing("GroupService/GetOffsets", on_both(Describe, GROUP, Describe), ask!(GetOffsetsRequest, group: GROUP),
            |it: v1::GetOffsetsResponse| !it.offsets.is_empty()),
        rule("GroupService/GetOffsets", on_both(Describe, GROUP, Describe), ask!(GetOffsetsRequest, group: GROUP, topic: TOPIC)),
        listing("GroupService/ListGroups", on_group(Describe, GROUP), (), |it: v1::ListGroupsResponse| !it.groups.is_empty()),
        listing("GroupService/DescribeGroup", on_both(Describe, GROUP, Describe), ask!(DescribeGroupRequest, group: GROUP),
            |it: v1::DescribeGroupResponse| !it.offsets.is_empty()),
        rule("GroupService/DeleteGroup", on_group(Delete, SPARE), ask!(DeleteGroupRequest, group: SPARE)),

        rule("TopicService/CreateTopic", on_topic(Create, NEW), ask!(CreateTopicRequest, name: NEW)),
        listing("TopicService/ListTopics", on_topic(Describe, TOPIC), (), |it: v1::ListTopicsResponse| !it.topics.is_empty()),
        rule("TopicService/DescribeTopic", on_topic(Describe, TOPIC), ask!(DescribeTopicRequest, name: TOPIC)),
        rule("TopicService/AlterTopic", on_topic(AlterConfigs, SPARE), ask!(AlterTopicRequest, name: SPARE, reset_config: ["retention.ms".to_owned()])),
        rule("TopicService/AlterTopic", on_topic(Alter, SPARE), ask!(AlterTopicRequest, name: SPARE, replica_count: 1u32)),
        rule("TopicService/ResizeTopic", on_topic(Alter, SPARE), ask!(ResizeTopicRequest, name: SPARE, partition_count: 2u32)),
        rule("TopicService/TrimTopic", on_topic(Delete, SPARE), ask!(TrimTopicRequest, name: SPARE)),
        rule("TopicService/DiscardDamaged", on_topic(Delete, SPARE), ask!(DiscardDamagedRequest, name: SPARE)),
        rule("TopicService/DeleteTopic", on_topic(Delete, SPARE), ask!(DeleteTopicRequest, name: SPARE)),

        rule("ClusterService/GetStatus", on_cluster(Describe), ()),
        rule("ClusterService/GetRoutes", on_topic(Describe, TOPIC), ask!(GetRoutesRequest, topic: TOPIC)),
        rule("ClusterService/Balance", on_cluster(Alter), ()),
        rule("ClusterService/Decommission", on_cluster(Alter), ask!(DecommissionRequest, node: 9u32)),
        rule("ClusterService/Recover", on_cluster(Alter), ()),

        rule("AccessService/CreateUser", on_cluster(Alter), ask!(CreateUserRequest, name: "other", password: PASSWORD)),
        rule("AccessService/ListUsers", on_cluster(Describe), ()),
        rule("AccessService/AddGrants", on_cluster(Alter), ask!(AddGrantsRequest, grants: [grant.clone()])),
        rule("AccessService/ListGrants", on_cluster(Describe), ()),
        rule("AccessService/RemoveGrants", on_cluster(Alter), ask!(RemoveGrantsRequest, grants: [grant])),
        rule("AccessService/DeleteUser", on_cluster(Alter), ask!(DeleteUserRequest, name: "other")),
    ]
}

#[tokio::test]
async fn every_grpc_method_has_a_rule_and_keeps_to_it() {
    let mut offered = BTreeSet::new();
    for set in [
        millrace_proto::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        reflection::FILE_DESCRIPTOR_SET,
        v1alpha::FILE_DESCRIPTOR_SET,
    ] {
        for file in FileDescriptorSet::decode(set).unwrap().file {
            for service in &file.service {
                offered.extend(
                    service
                        .method
                        .iter()
                        .map(|it| format!("{}.{}/{}", file.package(), service.name(), it.name())),
                );
            }
        }
    }
    walk(&Locked::start(1).await, offered, rules()).await;
}
