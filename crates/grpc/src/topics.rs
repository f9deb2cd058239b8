//! `TopicService`.

use millrace_broker::{NewTopic, Override, PartitionState};
use millrace_proto::v1::topic_service_server::TopicService;
use millrace_proto::v1::{
    AlterTopicRequest, AlterTopicResponse, CreateTopicRequest, CreateTopicResponse,
    DeleteTopicRequest, DeleteTopicResponse, DescribeTopicRequest, DescribeTopicResponse,
    ListTopicsRequest, ListTopicsResponse, Partition, ResizeTopicRequest, ResizeTopicResponse,
    TrimTopicRequest, TrimTopicResponse,
};
use tonic::{Request, Response};

use crate::convert::{self, given, status};
use crate::{Front, Reply, wire};

const PAGE_TOPICS: usize = 1000;

#[tonic::async_trait]
impl TopicService for Front {
    async fn create_topic(
        &self,
        request: Request<CreateTopicRequest>,
    ) -> Reply<CreateTopicResponse> {
        let access = wire::access(&request)?;
        let CreateTopicRequest {
            name,
            partition_count,
            replica_count,
            config,
            if_not_exists,
        } = request.into_inner();
        let new = NewTopic {
            name,
            partitions: given(partition_count),
            replicas: given(replica_count),
            config,
            if_not_exists,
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
        let topics = access
            .topics()
            .list(&request.get_ref().page_token, PAGE_TOPICS + 1)
            .await
            .map_err(status)?;
        Ok(Response::new(ListTopicsResponse {
            topics: topics
                .iter()
                .take(PAGE_TOPICS)
                .map(|topic| convert::topic(&access, topic))
                .collect(),
            next_page_token: if topics.len() > PAGE_TOPICS {
                topics[PAGE_TOPICS - 1].name.clone()
            } else {
                String::new()
            },
        }))
    }

    async fn describe_topic(
        &self,
        request: Request<DescribeTopicRequest>,
    ) -> Reply<DescribeTopicResponse> {
        let access = wire::access(&request)?;
        let (topic, partitions) = access
            .topics()
            .describe(&request.get_ref().name, true)
            .await
            .map_err(status)?;
        let partitions = (0..).zip(partitions).map(
            |(
                id,
                PartitionState {
                    replicas,
                    led,
                    in_sync,
                    kafka_write_ms,
                },
            )| Partition {
                id,
                kafka_write_ms,
                draining: id >= topic.partition_count(),
                leader: led.as_ref().map(|(leader, _)| leader.0),
                replicas: replicas.iter().map(|node| node.0).collect(),
                in_sync: in_sync.iter().map(|node| node.0).collect(),
                start_offset: led.as_ref().map(|(_, offsets)| offsets.start),
                end_offset: led.map(|(_, offsets)| offsets.end),
            },
        );
        Ok(Response::new(DescribeTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
            partitions: partitions.collect(),
        }))
    }

    async fn alter_topic(&self, request: Request<AlterTopicRequest>) -> Reply<AlterTopicResponse> {
        let access = wire::access(&request)?;
        let AlterTopicRequest {
            name,
            config,
            reset_config,
            replica_count,
        } = request.get_ref();
        let topic = access
            .topics()
            .alter_topic(name, config, reset_config, given(*replica_count))
            .await
            .map_err(status)?;
        Ok(Response::new(AlterTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
        }))
    }

    async fn resize_topic(
        &self,
        request: Request<ResizeTopicRequest>,
    ) -> Reply<ResizeTopicResponse> {
        let access = wire::access(&request)?;
        let ResizeTopicRequest {
            name,
            partition_count,
            force,
        } = request.get_ref();
        let overrides = if *force {
            Override::Force
        } else {
            Override::Nothing
        };
        let topic = access
            .topics()
            .resize_topic(name, *partition_count, overrides, &Default::default())
            .await
            .map_err(status)?;
        Ok(Response::new(ResizeTopicResponse {
            topic: Some(convert::topic(&access, &topic)),
        }))
    }

    async fn trim_topic(&self, request: Request<TrimTopicRequest>) -> Reply<TrimTopicResponse> {
        let access = wire::access(&request)?;
        let TrimTopicRequest {
            name,
            partition,
            before,
            topic_id,
        } = request.into_inner();
        let topic = convert::topic_name(name, &topic_id).map_err(status)?;
        let start_offset = access
            .topics()
            .trim(&topic, partition, before)
            .await
            .map_err(status)?;
        Ok(Response::new(TrimTopicResponse { start_offset }))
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
