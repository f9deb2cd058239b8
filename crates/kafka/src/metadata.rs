//! Which nodes there are, where a client reaches them, and what each leads.

pub mod pages;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, MetadataRequest, MetadataResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::{Error, KafkaEndpoint, NewTopic, Resource, Topic, check_name};
use millrace_record::NodeId;

use crate::acls::authorized_operations;
use crate::call::{Call, Named, broker_id};
use crate::codes::text;
use crate::fault::Fault;

/// The most topics that one request creates by asking for them. The client asks again for the rest.
const MAX_CREATED: usize = 100;
const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;
/// Kafka keeps its own state under these names. Lag monitors ask for them, which must not create an ordinary topic.
const INTERNAL_TOPICS: [&str; 3] = [
    "__consumer_offsets",
    "__transaction_state",
    "__share_group_state",
];
/// Kafka keeps its metadata under this name.
const METADATA_LOG: &str = "__cluster_metadata";

/// Whether tools would take a topic of this name for Kafka's own state.
pub fn is_reserved(name: &str) -> bool {
    INTERNAL_TOPICS.contains(&name) || name == METADATA_LOG
}

/// Each node's host, port and rack.
type Nodes = BTreeMap<NodeId, (StrBytes, i32, Option<StrBytes>)>;

pub async fn metadata(call: &Call, request: MetadataRequest) -> Result<MetadataResponse, Fault> {
    let asked = request.topics;
    let asked = asked.filter(|it| call.version() > 0 || !it.is_empty());
    let mut topics = Vec::new();
    if let Some(asked) = &asked {
        if call.version() < 10 && asked.iter().any(|it| it.name.is_none()) {
            return Err(Fault::Malformed("a topic's name is null".into()));
        }
        let named = match named(call, asked) {
            Ok(named) => named,
            Err(code) => return Ok(refusal(asked, code)),
        };
        let may_create = request.allow_auto_topic_creation && call.settings().auto_create_topics;
        let found = find_or_create(call, &named, may_create).await?;
        let found = found.into_iter().zip(named);
        topics.extend(found.map(|(found, named)| found.map_err(|code| (code, named))));
    } else {
        topics.extend(all_topics(call).await?.into_iter().map(Ok));
    }
    // Kafka's topics have leaders from the start. KafkaJS fails an admin call if it sees any topic without them.
    let found = Vec::from_iter(topics.iter().flatten().map(|topic| &**topic));
    call.access.topics().await_first_leaders(&found).await;
    let nodes = nodes(call).await?;
    let wants_operations = request.include_topic_authorized_operations;
    let operations =
        |name: &str| authorized_operations(call, wants_operations, Resource::Topic, name);
    let topics = topics.into_iter().map(|topic| match topic {
        Ok(topic) => MetadataResponseTopic::default()
            .with_name(Some(text(&topic.name)))
            .with_topic_id(topic.id.0)
            .with_topic_authorized_operations(operations(&topic.name))
            .with_partitions(
                (0..topic.partitions.len())
                    .map(|it| partition(call, &topic, it, &nodes))
                    .collect(),
            ),
        Err((code, Named(name, id))) => {
            let unknown = MetadataResponseTopic::default()
                .with_error_code(code.code())
                .with_name(id.is_nil().then(|| text(name)))
                .with_topic_id(id);
            match code {
                ResponseError::TopicAuthorizationFailed | ResponseError::UnknownTopicId => unknown,
                _ => unknown
                    .with_is_internal(INTERNAL_TOPICS.contains(&name))
                    .with_topic_authorized_operations(operations(name)),
            }
        }
    });
    let brokers = nodes.iter().map(|(&node, (host, port, rack))| {
        let broker = MetadataResponseBroker::default().with_node_id(broker_id(node));
        broker
            .with_host(host.clone())
            .with_port(*port)
            .with_rack(rack.clone())
    });
    let cluster = call.access.cluster();
    let is_wanted = request.include_cluster_authorized_operations;
    let cluster_operations = authorized_operations(call, is_wanted, Resource::Cluster, "");
    Ok(MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(text(cluster.cluster_id())))
        .with_controller_id(broker_id(cluster.node()))
        .with_cluster_authorized_operations(cluster_operations)
        .with_topics(topics.collect()))
}

pub async fn describe_cluster(
    call: &Call,
    request: DescribeClusterRequest,
) -> Result<DescribeClusterResponse, Fault> {
    let response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINTS {
        let code = match request.endpoint_type {
            CONTROLLER_ENDPOINTS => ResponseError::MismatchedEndpointType,
            _ => ResponseError::UnsupportedEndpointType,
        };
        let message = "there are no controllers; use --bootstrap-server";
        return Ok(response
            .with_error_code(code.code())
            .with_error_message(Some(message.into())));
    }
    let nodes = nodes(call).await?.into_iter();
    let brokers = nodes.map(|(node, (host, port, rack))| {
        let broker = DescribeClusterBroker::default().with_broker_id(broker_id(node));
        broker.with_host(host).with_port(port).with_rack(rack)
    });
    let cluster = call.access.cluster();
    let is_wanted = request.include_cluster_authorized_operations;
    let operations = authorized_operations(call, is_wanted, Resource::Cluster, "");
    Ok(response
        .with_cluster_id(text(cluster.cluster_id()))
        .with_controller_id(broker_id(cluster.node()))
        .with_cluster_authorized_operations(operations)
        .with_brokers(brokers.collect()))
}

pub async fn all_topics(call: &Call) -> Result<Vec<Arc<Topic>>, Error> {
    call.access.topics().list("", usize::MAX).await
}

/// Each topic once. As in Kafka, a request that has any id is answered for its ids alone.
fn named<'a>(
    call: &Call,
    asked: &'a [MetadataRequestTopic],
) -> Result<Vec<Named<'a>>, ResponseError> {
    let ids = BTreeSet::from_iter(asked.iter().map(|it| it.topic_id).filter(|id| !id.is_nil()));
    let names = asked.iter().map(|it| Some(it.name.as_ref()?.as_str()));
    match (names.collect::<Option<BTreeSet<_>>>(), ids.is_empty()) {
        (Some(names), true) => Ok(names.into_iter().map(Named::name).collect()),
        // Versions 10 and 11 have a field for the id, which Kafka never took.
        _ if call.version() < 12 => Err(ResponseError::InvalidRequest),
        (_, false) => Ok(ids.into_iter().map(|id| Named("", id)).collect()),
        (None, true) => Err(ResponseError::UnknownServerError),
    }
}

async fn find_or_create(
    call: &Call,
    named: &[Named<'_>],
    may_create: bool,
) -> Result<Vec<Result<Arc<Topic>, ResponseError>>, Error> {
    let mut found = call.topics(named).await?;
    let mut created = 0;
    for (topic, &Named(name, _)) in found.iter_mut().zip(named) {
        let Err(code @ ResponseError::UnknownTopicOrPartition) = *topic else {
            continue;
        };
        *topic = Err(missing(name, code));
        if may_create && created < MAX_CREATED && check_name(name).is_ok() && !is_reserved(name) {
            created += 1;
            let topics = call.access.topics();
            if topics.has_look_alike(name).await.unwrap_or(false) {
                continue;
            }
            let new = NewTopic {
                name: name.into(),
                partitions: Some(call.settings().default_partitions),
                if_not_exists: true,
                ..NewTopic::default()
            };
            match topics.create_topic(new).await {
                // As in Kafka, the client finds the topic when it asks again.
                Ok(_) => {}
                Err(error) if error.is_denial() => {
                    *topic = Err(ResponseError::TopicAuthorizationFailed)
                }
                // The other topics would wait as long, and fail alike.
                Err(_) => created = MAX_CREATED,
            }
        }
    }
    Ok(found)
}

/// The nodes that are up, each with its host, port and rack. A node that sees no majority lists all nodes, so
/// that its clients can turn to the others.
pub async fn nodes(call: &Call) -> Result<Nodes, Error> {
    let cluster = call.access.cluster();
    let listener = &call.client.front.listener;
    let all = cluster.contacts(&listener.name).await?;
    let up_count = all.keys().filter(|&&node| cluster.is_up(node)).count();
    let is_cut_off = up_count * 2 <= all.len();
    let listed = all.into_iter();
    let listed = listed.filter(|&(node, _)| is_cut_off || cluster.is_up(node));
    let nodes = listed.filter_map(|(node, KafkaEndpoint { address, rack })| {
        let address = address?;
        let (host, port) = address.rsplit_once(':')?;
        let host = host.trim_matches(['[', ']']);
        let is_anywhere = host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        let host = match is_anywhere || node == cluster.node() && listener.follows_client {
            true => call.client.ends.local.ip().to_canonical().to_string(),
            false => host.into(),
        };
        Some((node, (text(host), port.parse().ok()?, rack.map(text))))
    });
    let nodes: Nodes = nodes.collect();
    let message = "no node has an address for this listener yet";
    match nodes.is_empty() {
        true => Err(Error::invalid(message)),
        false => Ok(nodes),
    }
}

fn partition(call: &Call, topic: &Topic, index: usize, nodes: &Nodes) -> MetadataResponsePartition {
    let replicas = || topic.partitions[index].holders().map(|member| member.node);
    let offline = replicas().filter(|&node| !call.access.cluster().is_up(node));
    let partition = MetadataResponsePartition::default()
        .with_partition_index(index as i32)
        .with_replica_nodes(replicas().map(broker_id).collect())
        .with_offline_replicas(offline.map(broker_id).collect());
    let leader = call.access.topics().leader(topic, index as u32);
    let Some(leader) = leader.filter(|leader| nodes.contains_key(&leader.member.node)) else {
        let next = call.access.topics().next_leader(topic, index as u32);
        if let Some(next) = next.filter(|it| nodes.contains_key(it)).map(broker_id) {
            // Without a leader epoch, which is not known yet.
            return partition.with_leader_id(next).with_isr_nodes(vec![next]);
        }
        let unled = partition.with_error_code(ResponseError::LeaderNotAvailable.code());
        return unled.with_leader_id(BrokerId(-1));
    };
    let in_sync = replicas().filter(|node| leader.in_sync.contains(node));
    partition
        .with_leader_id(broker_id(leader.member.node))
        .with_leader_epoch(leader.term as i32)
        .with_isr_nodes(in_sync.map(broker_id).collect())
}

fn refusal(asked: &[MetadataRequestTopic], code: ResponseError) -> MetadataResponse {
    let topics = asked.iter().map(|topic| {
        MetadataResponseTopic::default()
            .with_error_code(code.code())
            .with_name(Some(topic.name.clone().unwrap_or_default()))
            .with_topic_id(topic.topic_id)
    });
    MetadataResponse::default()
        .with_error_code(code.code())
        .with_topics(topics.collect())
}

fn missing(name: &str, code: ResponseError) -> ResponseError {
    match (code, check_name(name)) {
        (ResponseError::UnknownTopicOrPartition, Err(_)) => ResponseError::InvalidTopicException,
        _ => code,
    }
}
