//! `TopicService`.

use millrace_broker::{NewTopic, Override};
use millrace_proto::v1::topic_service_server::TopicService;
use millrace_proto::v1::{
    AlterTopicRequest, AlterTopicResponse, CreateTopicRequest, CreateTopicResponse,
    DeleteTopicRequest, DeleteTopicResponse, DescribeTopicRequest, DescribeTopicResponse,
    DiscardDamagedRequest, DiscardDamagedResponse, ListTopicsRequest, ListTopicsResponse,
    Partition, ResizeTopicRequest, ResizeTopicResponse, TrimTopicRequest, TrimTopicResponse,
};
use tonic::{Request, Response};

use crate::convert::{self, given, status};
use crate::{Front, Reply, pages, wire};

const PAGE_TOPICS: usize = 1000;

#[tonic::async_trait]
impl TopicService for Front {
    async fn create_topic(
        &self,
        request: Request<CreateTopicRequest>,
    ) -> Reply<CreateTopicResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let new = NewTopic {
            name: asked.name,
            partitions: given(asked.partition_count),
            replicas: given(asked.replica_count),
            config: asked.config,
            if_not_exists: asked.if_not_exists,
            ..NewTopic::default()
        };
        let (topic, created) = access.topics().create_topic(new).await.map_err(status)?;
        Ok(Response::new(CreateTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
            created,
        }))
    }

    async fn list_topics(&self, request: Request<ListTopicsRequest>) -> Reply<ListTopicsResponse> {
        let access = wire::access(&request)?;
        let after = &request.get_ref().page_token;
        let topics = access.topics().list(after, PAGE_TOPICS + 1).await;
        let topics = topics.map_err(status)?;
        let mut topics = Vec::from_iter(topics.iter().map(|it| convert::topic(&access, it)));
        Ok(Response::new(ListTopicsResponse {
            next_page_token: pages::cut(&mut topics, PAGE_TOPICS, |topic| &topic.name),
            topics,
        }))
    }

    async fn describe_topic(
        &self,
        request: Request<DescribeTopicRequest>,
    ) -> Reply<DescribeTopicResponse> {
        let access = wire::access(&request)?;
        let described = access.topics().describe(&request.get_ref().name, true);
        let (topic, partitions) = described.await.map_err(status)?;
        let partitions = (0..).zip(partitions).map(|(id, state)| Partition {
            id,
            kafka_write_ms: state.kafka_write_ms,
            draining: id >= topic.partition_count(),
            leader: state.led.as_ref().map(|(leader, _)| leader.0),
            replicas: state.replicas.iter().map(|node| node.0).collect(),
            in_sync: state.in_sync.iter().map(|node| node.0).collect(),
            start_offset: state.led.as_ref().map(|(_, offsets)| offsets.start),
            end_offset: state.led.map(|(_, offsets)| offsets.end),
        });
        Ok(Response::new(DescribeTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
            partitions: partitions.collect(),
        }))
    }

    async fn alter_topic(&self, request: Request<AlterTopicRequest>) -> Reply<AlterTopicResponse> {
        let access = wire::access(&request)?;
        let topics = access.topics();
        let asked = request.get_ref();
        let replicas = given(asked.replica_count);
        let altered = topics.alter_topic(&asked.name, &asked.config, &asked.reset_config, replicas);
        let topic = altered.await.map_err(status)?;
        Ok(Response::new(AlterTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
        }))
    }

    async fn resize_topic(
        &self,
        request: Request<ResizeTopicRequest>,
    ) -> Reply<ResizeTopicResponse> {
        let access = wire::access(&request)?;
        let topics = access.topics();
        let asked = request.get_ref();
        let overrides = match asked.force {
            true => Override::Force,
            false => Override::Nothing,
        };
        let any_nodes = Default::default();
        let resized =
            topics.resize_topic(&asked.name, asked.partition_count, overrides, &any_nodes);
        let topic = resized.await.map_err(status)?;
        Ok(Response::new(ResizeTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
        }))
    }

    async fn trim_topic(&self, request: Request<TrimTopicRequest>) -> Reply<TrimTopicResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let topic = convert::topic_name(asked.name, &asked.topic_id).map_err(status)?;
        let trimmed = access.topics().trim(&topic, asked.partition, asked.before);
        let start_offset = trimmed.await.map_err(status)?;
        Ok(Response::new(TrimTopicResponse { start_offset }))
    }

    async fn discard_damaged(
        &self,
        request: Request<DiscardDamagedRequest>,
    ) -> Reply<DiscardDamagedResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let topic = convert::topic_name(asked.name, &asked.topic_id).map_err(status)?;
        let discarded = access
            .topics()
            .discard_lost(&topic, asked.partition, asked.offset);
        let offsets = discarded.await.map_err(status)?;
        Ok(Response::new(DiscardDamagedResponse {
            start_offset: offsets.start,
            end_offset: offsets.end,
        }))
    }

    async fn delete_topic(
        &self,
        request: Request<DeleteTopicRequest>,
    ) -> Reply<DeleteTopicResponse> {
        let access = wire::access(&request)?;
        let DeleteTopicRequest { name, topic_id } = request.into_inner();
        let topic = convert::topic_name(name, &topic_id).map_err(status)?;
        access.topics().delete_topic(&topic).await.map_err(status)?;
        Ok(Response::new(DeleteTopicResponse {}))
    }
}
