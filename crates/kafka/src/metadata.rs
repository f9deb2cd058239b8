//! Which nodes there are, where a client reaches them, and what each leads.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, DescribeTopicPartitionsRequest,
    DescribeTopicPartitionsResponse, MetadataRequest, MetadataResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::{Contact, Error, ErrorKind, NewTopic, Topic, check_name};
use millrace_record::NodeId;

use crate::call::{Call, Named, broker_id, text};
use crate::frame::Fault;

/// The most topics that one request creates by asking for them. The client asks again for the rest.
const MAX_CREATED: usize = 100;
const MAX_DESCRIBED_PARTITIONS: usize = 2000;
const BROKER_ENDPOINTS: i8 = 1;

/// Each node's host and port.
type Nodes = BTreeMap<NodeId, (StrBytes, i32, Option<StrBytes>)>;

impl Call {
    pub async fn metadata(&self, request: MetadataRequest) -> Result<MetadataResponse, Fault> {
        let asked = request
            .topics
            .filter(|it| self.version() > 0 || !it.is_empty());
        let mut topics = Vec::new();
        if let Some(asked) = &asked {
            let names = asked
                .iter()
                .map(|it| (it.name.as_ref().map_or("", |it| it.as_str()), it.topic_id));
            let named = BTreeSet::from_iter(names)
                .into_iter()
                .map(|(name, id)| Named(name, id));
            let named: Vec<_> = named.collect();
            let may_create =
                request.allow_auto_topic_creation && self.settings().auto_create_topics;
            let found = self.find_or_create(&named, may_create).await?;
            topics.extend(
                found
                    .into_iter()
                    .zip(named)
                    .map(|(found, named)| found.map_err(|code| (code, named))),
            );
        } else {
            topics.extend(self.all_topics().await?.into_iter().map(Ok));
        }
        let nodes = self.nodes().await?;
        let topics = topics.into_iter().map(|topic| match topic {
            Ok(topic) => MetadataResponseTopic::default()
                .with_name(Some(text(&topic.name)))
                .with_topic_id(topic.id.0)
                .with_partitions(
                    (0..topic.partitions.len())
                        .map(|it| self.partition(&topic, it, &nodes))
                        .collect(),
                ),
            Err((code, Named(name, id))) => MetadataResponseTopic::default()
                .with_error_code(code.code())
                .with_name((id.is_nil() || self.version() < 12).then(|| text(name)))
                .with_topic_id(id),
        });
        let brokers = nodes.iter().map(|(&node, (host, port, rack))| {
            let broker = MetadataResponseBroker::default().with_node_id(broker_id(node));
            broker
                .with_host(host.clone())
                .with_port(*port)
                .with_rack(rack.clone())
        });
        Ok(MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(text(self.access.cluster_id())))
            .with_controller_id(broker_id(self.access.node()))
            .with_topics(topics.collect()))
    }

    pub async fn describe_cluster(
        &self,
        request: DescribeClusterRequest,
    ) -> Result<DescribeClusterResponse, Fault> {
        let response = DescribeClusterResponse::default();
        if request.endpoint_type != BROKER_ENDPOINTS {
            return Ok(response
                .with_error_code(ResponseError::MismatchedEndpointType.code())
                .with_error_message(Some(
                    "there are no controllers; use --bootstrap-server".into(),
                )));
        }
        let brokers = self
            .nodes()
            .await?
            .into_iter()
            .map(|(node, (host, port, rack))| {
                let broker = DescribeClusterBroker::default().with_broker_id(broker_id(node));
                broker.with_host(host).with_port(port).with_rack(rack)
            });
        Ok(response
            .with_cluster_id(text(self.access.cluster_id()))
            .with_controller_id(broker_id(self.access.node()))
            .with_brokers(brokers.collect()))
    }

    pub async fn describe_topic_partitions(
        &self,
        request: DescribeTopicPartitionsRequest,
    ) -> Result<DescribeTopicPartitionsResponse, Fault> {
        let mut names: BTreeSet<_> = request
            .topics
            .iter()
            .map(|it| it.name.to_string())
            .collect();
        if names.is_empty() {
            names.extend(self.all_topics().await?.iter().map(|it| it.name.clone()));
        }
        let cursor = request.cursor.unwrap_or_default();
        let names = names.split_off(cursor.topic_name.as_str());
        let named: Vec<_> = names.iter().map(|name| Named::name(name)).collect();
        let (found, nodes) = (self.topics(&named).await?, self.nodes().await?);
        let mut room =
            (request.response_partition_limit.max(1) as usize).min(MAX_DESCRIBED_PARTITIONS);
        let mut response = DescribeTopicPartitionsResponse::default();
        for (name, topic) in names.iter().zip(found) {
            let mut described =
                DescribeTopicPartitionsResponseTopic::default().with_name(Some(text(name)));
            let topic = match topic {
                Ok(topic) => topic,
                Err(code) => {
                    response
                        .topics
                        .push(described.with_error_code(missing(name, code).code()));
                    continue;
                }
            };
            let is_resumed = cursor.topic_name.as_str() == name;
            let mut left = (if is_resumed {
                cursor.partition_index.max(0) as usize
            } else {
                0
            })..topic.partitions.len();
            described
                .partitions
                .extend(left.by_ref().take(room).map(|index| {
                    let partition = self.partition(&topic, index, &nodes);
                    DescribeTopicPartitionsResponsePartition::default()
                        .with_partition_index(partition.partition_index)
                        .with_leader_id(partition.leader_id)
                        .with_leader_epoch(partition.leader_epoch)
                        .with_replica_nodes(partition.replica_nodes)
                        .with_isr_nodes(partition.isr_nodes)
                        .with_eligible_leader_replicas(Some(Vec::new()))
                        .with_last_known_elr(Some(Vec::new()))
                        .with_offline_replicas(partition.offline_replicas)
                }));
            if room > 0 {
                room -= described.partitions.len();
                response.topics.push(described.with_topic_id(topic.id.0));
            }
            if let Some(next) = left.next() {
                let cursor = Cursor::default().with_topic_name(text(name));
                return Ok(
                    response.with_next_cursor(Some(cursor.with_partition_index(next as i32)))
                );
            }
        }
        Ok(response)
    }

    pub async fn all_topics(&self) -> Result<Vec<Arc<Topic>>, Error> {
        self.access.topics("", usize::MAX).await
    }

    async fn find_or_create(
        &self,
        named: &[Named<'_>],
        may_create: bool,
    ) -> Result<Vec<Result<Arc<Topic>, ResponseError>>, Error> {
        let (mut found, mut created) = (self.topics(named).await?, 0);
        for (topic, &Named(name, _)) in found.iter_mut().zip(named) {
            let Err(code @ ResponseError::UnknownTopicOrPartition) = *topic else {
                continue;
            };
            *topic = Err(missing(name, code));
            if may_create && created < MAX_CREATED && check_name(name).is_ok() {
                created += 1;
                let new = NewTopic {
                    name: name.into(),
                    partitions: Some(self.settings().default_partitions),
                    replicas: None,
                    config: BTreeMap::new(),
                    if_not_exists: true,
                };
                match self.access.create_topic(new).await {
                    Ok((made, _)) => *topic = Ok(made),
                    Err(error) if matches!(error.kind, ErrorKind::Denied(_)) => {
                        *topic = Err(ResponseError::TopicAuthorizationFailed)
                    }
                    // The others would wait as long, and fail alike.
                    Err(_) => created = MAX_CREATED,
                }
            }
        }
        Ok(found)
    }

    /// The nodes that are up, each with its host, port and rack. One that sees no majority lists them all, so
    /// that its clients can turn to the others.
    pub async fn nodes(&self) -> Result<Nodes, Error> {
        let (access, listener) = (&self.access, &self.client.front.listener);
        let all = access.contacts(&listener.name).await?;
        let is_cut_off = all.keys().filter(|&&node| access.is_up(node)).count() * 2 <= all.len();
        let listed = all
            .into_iter()
            .filter(|&(node, _)| is_cut_off || access.is_up(node));
        let nodes = listed.filter_map(|(node, Contact { address, rack })| {
            let address = address?;
            let (host, port) = address.rsplit_once(':')?;
            let host = host.trim_matches(['[', ']']);
            let is_anywhere = host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
            let host = match is_anywhere || node == access.node() && listener.follows_client {
                true => self.client.ends.local.ip().to_canonical().to_string(),
                false => host.into(),
            };
            Some((node, (text(host), port.parse().ok()?, rack.map(text))))
        });
        let nodes: Nodes = nodes.collect();
        match nodes.is_empty() {
            true => Err(Error::invalid(
                "no node has an address for this listener yet",
            )),
            false => Ok(nodes),
        }
    }

    fn partition(&self, topic: &Topic, index: usize, nodes: &Nodes) -> MetadataResponsePartition {
        let replicas = || topic.partitions[index].holders().map(|member| member.node);
        let offline = replicas().filter(|&node| !self.access.is_up(node));
        let partition = MetadataResponsePartition::default()
            .with_partition_index(index as i32)
            .with_replica_nodes(replicas().map(broker_id).collect())
            .with_offline_replicas(offline.map(broker_id).collect());
        let leader = self.access.leader(topic, index as u32);
        let Some(leader) = leader.filter(|leader| nodes.contains_key(&leader.member.node)) else {
            let unled = partition.with_error_code(ResponseError::LeaderNotAvailable.code());
            return unled.with_leader_id(BrokerId(-1));
        };
        let in_sync = replicas().filter(|node| leader.in_sync.contains(node));
        partition
            .with_leader_id(broker_id(leader.member.node))
            .with_leader_epoch(leader.term as i32)
            .with_isr_nodes(in_sync.map(broker_id).collect())
    }
}

fn missing(name: &str, code: ResponseError) -> ResponseError {
    match (code, check_name(name)) {
        (ResponseError::UnknownTopicOrPartition, Err(_)) => ResponseError::InvalidTopicException,
        _ => code,
    }
}
