//! A Kafka connection that goes to another node whenever one fails it.

use std::net::SocketAddr;

use bytes::Buf;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, TopicName};
use kafka_protocol::protocol::Request;
use kafka_protocol::records::{Record, RecordBatchDecoder};
use tokio::time::timeout;

use super::PATIENCE;
use crate::kafka::Wire;
use crate::storm::history::{Id, Partition};

pub const FETCH_VERSION: i16 = 12;

pub struct Connection {
    nodes: Vec<SocketAddr>,
    wire: Option<Wire>,
}

pub fn topic_name(partition: Partition) -> TopicName {
    TopicName(partition.0.into())
}

/// Asks for committed records.
pub fn fetch_request(partition: Partition, offset: u64) -> FetchRequest {
    let wanted = FetchPartition::default()
        .with_partition(partition.1 as i32)
        .with_fetch_offset(offset as i64)
        .with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default()
        .with_topic(topic_name(partition))
        .with_partitions(vec![wanted]);
    FetchRequest::default()
        .with_isolation_level(1)
        .with_topics(vec![topic])
}

impl Connection {
    pub fn new(nodes: Vec<SocketAddr>) -> Self {
        Self { nodes, wire: None }
    }

    /// `None` if no answer came.
    pub async fn ask<R: Request>(&mut self, request: &R, version: i16) -> Option<R::Response> {
        let exchange = async {
            let mut wire = match self.wire.take() {
                Some(wire) => wire,
                None => {
                    self.nodes.rotate_left(1);
                    Wire::connect(self.nodes[0]).await.ok()?
                }
            };
            let response = wire.try_ask(request, version).await?;
            self.wire = Some(wire);
            Some(response)
        };
        timeout(PATIENCE, exchange).await.ok()?
    }

    /// Gives up the socket without closing it. The next request goes to the same node over a new one.
    pub fn abandon(&mut self) -> Self {
        let abandoned = Self {
            nodes: self.nodes.clone(),
            wire: self.wire.take(),
        };
        self.nodes.rotate_right(abandoned.wire.is_some().into());
        abandoned
    }

    /// Has the next request go to the next node.
    pub fn move_on(&mut self) {
        self.wire = None;
    }

    /// Some records from `offset` on, or the error's code.
    pub async fn fetch(
        &mut self,
        partition: Partition,
        offset: u64,
    ) -> Option<Result<Vec<(u64, Id)>, i16>> {
        let id = |it: Record| {
            (
                it.offset as u64,
                Id::of(&it.value.unwrap_or_default(), partition),
            )
        };
        let records = self.fetch_committed(partition, offset).await?;
        Some(records.map(|records| records.into_iter().map(id).collect()))
    }

    /// The same, as they are, and with markers.
    pub async fn fetch_committed(
        &mut self,
        partition: Partition,
        offset: u64,
    ) -> Option<Result<Vec<Record>, i16>> {
        let request = fetch_request(partition, offset);
        let mut response = self.ask(&request, FETCH_VERSION).await?;
        let data = response.responses.pop()?.partitions.pop()?;
        if data.error_code != 0 {
            self.move_on();
            return Some(Err(data.error_code));
        }
        let (mut bytes, mut records) = (data.records.unwrap_or_default(), Vec::new());
        while bytes.has_remaining() {
            let batch =
                RecordBatchDecoder::decode(&mut bytes).expect("a node serves no damaged batch");
            let wanted = batch
                .records
                .into_iter()
                .filter(|it| it.offset as u64 >= offset);
            records.extend(wanted);
        }
        Some(Ok(records))
    }
}
