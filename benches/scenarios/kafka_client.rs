//! Just enough of a Kafka client to poll in a fetch session and to write one record, as the Java client does those.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    FetchRequest, MetadataRequest, MetadataResponse, ProduceRequest, RequestHeader, ResponseHeader,
    TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use millrace_record::{BatchBuilder, Compression, Record};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// The Java client's `retry.backoff.ms`, `delivery.timeout.ms` and `fetch.max.wait.ms`.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(120);
const FETCH_WAIT_MS: i32 = 500;
const FETCH_VERSION: i16 = 12;

/// A connection to one node.
pub struct KafkaClient {
    socket: TcpStream,
    session: i32,
}

fn name_of(topic: &str) -> TopicName {
    TopicName(topic.to_owned().into())
}

impl KafkaClient {
    pub async fn connect(address: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, session: 0 })
    }

    async fn call<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version);
        let mut frame = BytesMut::zeroed(4);
        header.encode(&mut frame, R::header_version(version))?;
        request.encode(&mut frame, version)?;
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.socket.write_all(&frame).await?;
        let mut reply = vec![0; self.socket.read_u32().await? as usize];
        self.socket.read_exact(&mut reply).await?;
        let mut reply = Bytes::from(reply);
        ResponseHeader::decode(&mut reply, R::Response::header_version(version))?;
        R::Response::decode(&mut reply, version)
    }

    async fn metadata(&mut self, topic: &str) -> Result<MetadataResponse> {
        let topic = MetadataRequestTopic::default().with_name(Some(name_of(topic)));
        self.call(
            &MetadataRequest::default().with_topics(Some(vec![topic])),
            9,
        )
        .await
    }

    /// The partitions that a node leads, in order.
    pub async fn partitions_of(&mut self, topic: &str, node: u32) -> Result<Vec<u32>> {
        let topics = self.metadata(topic).await?.topics.into_iter();
        let led = topics
            .flat_map(|it| it.partitions)
            .filter(|it| *it.leader_id == node as i32);
        Ok(led.map(|it| it.partition_index as u32).collect())
    }

    /// Begins to fetch every partition that `node`, which is this connection's, leads.
    pub async fn open_session(&mut self, topics: &[String], node: u32, offset: i64) -> Result<()> {
        let mut request = FetchRequest::default().with_session_epoch(0);
        for topic in topics {
            let partitions = self
                .partitions_of(topic, node)
                .await?
                .into_iter()
                .map(|index| {
                    FetchPartition::default()
                        .with_partition(index as i32)
                        .with_fetch_offset(offset)
                        .with_partition_max_bytes(1 << 20)
                });
            let topic = FetchTopic::default().with_topic(name_of(topic));
            request
                .topics
                .push(topic.with_partitions(partitions.collect()));
        }
        let response = self.call(&request, FETCH_VERSION).await?;
        let mut partitions = response.responses.iter().flat_map(|it| &it.partitions);
        ensure!(
            partitions.all(|it| it.error_code == 0),
            "a partition was refused"
        );
        ensure!(
            response.session_id != 0,
            "node {node} has opened no session"
        );
        self.session = response.session_id;
        Ok(())
    }

    /// Runs until the session fails or has news.
    pub async fn keep_polling(&mut self) -> Result<()> {
        for epoch in 1.. {
            let request = FetchRequest::default()
                .with_session_id(self.session)
                .with_session_epoch(epoch)
                .with_min_bytes(1)
                .with_max_wait_ms(FETCH_WAIT_MS);
            let response = self.call(&request, FETCH_VERSION).await?;
            ensure!(
                response.error_code == 0 && response.responses.is_empty(),
                "an idle session has news"
            );
        }
        Ok(())
    }

    /// Asks this node for a partition's leader and writes there, until the record is acknowledged.
    pub async fn write(&mut self, topic: &str, partition: u32) -> Result<()> {
        let deadline = Instant::now() + DELIVERY_TIMEOUT;
        while let Err(failure) = self.try_write(topic, partition).await {
            ensure!(Instant::now() < deadline, failure);
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    async fn try_write(&mut self, topic: &str, partition: u32) -> Result<()> {
        let metadata = self.metadata(topic).await?;
        let leader = metadata.topics[0].partitions[partition as usize].leader_id;
        let leader = metadata.brokers.iter().find(|it| it.node_id == leader);
        let leader = leader.context("no leader")?;
        let mut batch = BatchBuilder::default();
        batch.push(&Record::default());
        let records = batch.finish(Compression::None, None).into_bytes();
        let data = PartitionProduceData::default()
            .with_index(partition as i32)
            .with_records(Some(records));
        let data = TopicProduceData::default()
            .with_name(name_of(topic))
            .with_partition_data(vec![data]);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(30_000)
            .with_topic_data(vec![data]);
        let mut leader = Self::connect(&format!("{}:{}", leader.host, leader.port)).await?;
        let response = leader.call(&request, 9).await?;
        ensure!(
            response.responses[0].partition_responses[0].error_code == 0,
            "refused"
        );
        Ok(())
    }
}
