//! Bare consumers of each protocol, which read a backlog or only ask for it. The `stalled` benchmark uses them too.

use std::any::Any;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse, RequestHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, Request};
use millrace_proto::v1::group_service_client::GroupServiceClient;
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::{self, consume_request, consume_response};
use millrace_record::Batch;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use tonic::transport::{Channel, Endpoint};

/// The topic, whose partition 0 has the backlog.
pub const TOPIC: &str = "backlog";
const FETCH_VERSION: i16 = 11;

/// A way to read.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    /// Kafka's Fetch.
    Kafka,
    /// gRPC's FetchStream.
    Fetch,
    /// gRPC's Consume, with a group for each stream.
    Consume,
}

/// A node's addresses.
#[derive(Clone)]
pub struct Node {
    /// For gRPC clients.
    pub grpc: String,
    /// For Kafka clients.
    pub kafka: String,
}

impl Node {
    /// A connection that asks for the backlog and reads none of it, until it is dropped.
    ///
    /// Over gRPC it has so many `streams`, and its library takes in `window` bytes for each.
    pub async fn stall(
        &self,
        protocol: Protocol,
        streams: usize,
        window: u32,
    ) -> Result<Box<dyn Any + Send>> {
        if let Protocol::Kafka = protocol {
            let mut socket = TcpStream::connect(&self.kafka).await?;
            ask_kafka(&mut socket, 0).await?;
            return Ok(Box::new(socket));
        }
        let endpoint = self.endpoint()?.initial_stream_window_size(window);
        let (channel, mut open) = (endpoint.connect().await?, Vec::<Box<dyn Any + Send>>::new());
        for _ in 0..streams {
            open.push(match protocol {
                Protocol::Consume => Box::new(join(channel.clone()).await?),
                _ => Box::new(follow(channel.clone()).await?),
            });
        }
        Ok(Box::new((channel, open)))
    }

    /// Reads from the start up to `end`, on a new connection.
    pub async fn read(&self, protocol: Protocol, end: u64) -> Result<()> {
        let mut next = 0;
        match protocol {
            Protocol::Kafka => {
                let mut socket = TcpStream::connect(&self.kafka).await?;
                while next < end {
                    ask_kafka(&mut socket, next).await?;
                    let mut frame = vec![0; socket.read_u32().await? as usize];
                    socket.read_exact(&mut frame).await?;
                    next = offset_after(frame.into(), next)?;
                }
            }
            Protocol::Fetch => {
                let mut responses = follow(self.endpoint()?.connect().await?).await?;
                while next < end {
                    let response = responses.message().await?.and_then(|it| it.response);
                    next = advance(next, &response.context("the stream has ended")?.records)?;
                }
            }
            Protocol::Consume => {
                let (_requests, mut events) = join(self.endpoint()?.connect().await?).await?;
                while next < end {
                    let event = events.message().await?.context("the stream has ended")?;
                    if let Some(consume_response::Event::Records(sent)) = event.event {
                        next = advance(next, &sent.records)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::from_shared(format!("http://{}", self.grpc))?)
    }
}

fn advance(next: u64, records: &[v1::Record]) -> Result<u64> {
    let end = next + records.len() as u64;
    let offsets = records.iter().map(v1::Record::offset);
    ensure!(
        offsets.eq(next..end),
        "the records do not go on from {next}"
    );
    Ok(end)
}

async fn follow(channel: Channel) -> Result<Streaming<v1::FetchStreamResponse>> {
    let start = v1::FetchStreamRequest {
        start: Some(v1::FetchRequest {
            topic: TOPIC.into(),
            ..Default::default()
        }),
        credit_bytes: 0,
    };
    let mut client = RecordServiceClient::new(channel);
    Ok(client
        .fetch_stream(tokio_stream::once(start))
        .await?
        .into_inner())
}

/// The member stays until both ends of its call are dropped.
async fn join(
    channel: Channel,
) -> Result<(
    mpsc::Sender<v1::ConsumeRequest>,
    Streaming<v1::ConsumeResponse>,
)> {
    let join = v1::Join {
        group: format!("group-{}", fastrand::u64(..)),
        topics: vec![TOPIC.into()],
        credit: 65_536,
        ..Default::default()
    };
    let request = Some(consume_request::Request::Join(join));
    let (requests, queued) = mpsc::channel(1);
    requests.send(v1::ConsumeRequest { request }).await?;
    let events = GroupServiceClient::new(channel)
        .consume(ReceiverStream::new(queued))
        .await?;
    Ok((requests, events.into_inner()))
}

/// Asks for as much as a node sends at once.
pub async fn ask_kafka(socket: &mut TcpStream, offset: u64) -> Result<()> {
    let partition = FetchPartition::default()
        .with_fetch_offset(offset as i64)
        .with_partition_max_bytes(i32::MAX);
    let topic = FetchTopic::default()
        .with_topic(TopicName(TOPIC.into()))
        .with_partitions(vec![partition]);
    let request = FetchRequest::default()
        .with_min_bytes(1)
        .with_max_wait_ms(60_000)
        .with_topics(vec![topic]);
    let header = RequestHeader::default()
        .with_request_api_key(FetchRequest::KEY)
        .with_request_api_version(FETCH_VERSION);
    let mut frame = vec![0; 4];
    header.encode(&mut frame, 1)?;
    request.encode(&mut frame, FETCH_VERSION)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    Ok(socket.write_all(&frame).await?)
}

/// The offset after the batches of a fetch's response, which must go on from `next`.
pub fn offset_after(mut frame: Bytes, mut next: u64) -> Result<u64> {
    let mut response = FetchResponse::decode(&mut frame.split_off(4), FETCH_VERSION)?;
    let data = response.responses.remove(0).partitions.remove(0);
    ensure!(data.error_code == 0, "error {}", data.error_code);
    let mut batches = data.records.unwrap_or_default();
    while let Some(length) = batches.get(8..12) {
        let length = 12 + u32::from_be_bytes(length.try_into()?) as usize;
        let batch = Batch::parse(batches.split_to(length))?;
        ensure!(batch.base_offset() == next, "no batch starts at {next}");
        next = batch.end_offset();
    }
    Ok(next)
}
