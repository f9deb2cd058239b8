//! What every answer has at hand: the node, the connection and the request's header.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use millrace_broker::{Broker, Catalog, Error, Topic, TopicName};
use millrace_record::{NodeId, TopicId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::frame::{Envelope, Fault};
use crate::{Ends, KafkaSettings, Listener};

/// One listener.
pub struct Front {
    pub broker: Arc<Broker>,
    pub settings: KafkaSettings,
    pub listener: Listener,
    /// For the large requests that are still arriving, on all its connections.
    pub arriving: Semaphore,
}

/// One connection.
pub struct Client {
    pub front: Arc<Front>,
    pub ends: Ends,
    /// Member ids that it has been given, and has yet to join with.
    pub issued_ids: Mutex<VecDeque<String>>,
    /// The partitions whose last batch from it failed.
    pub failing: Mutex<HashSet<(TopicId, u32)>>,
    /// Where its next fetch starts among the partitions that it names.
    pub fetch_turn: Mutex<usize>,
}

/// One request.
pub struct Call {
    pub client: Arc<Client>,
    pub envelope: Envelope,
    pub client_id: String,
}

/// How a request names a topic: by id if that is not nil.
#[derive(Clone, Copy)]
pub struct Named<'a>(pub &'a str, pub Uuid);

/// A partition that this node leads.
pub struct Led {
    pub topic: Arc<Topic>,
    pub partition: u32,
    pub epoch: i32,
}

impl Client {
    pub fn new(front: Arc<Front>, ends: Ends) -> Arc<Self> {
        Arc::new(Self {
            front,
            ends,
            issued_ids: Mutex::default(),
            failing: Mutex::default(),
            fetch_turn: Mutex::default(),
        })
    }
}

impl<'a> Named<'a> {
    pub fn name(name: &'a str) -> Self {
        Self(name, Uuid::nil())
    }

    pub fn find(self, catalog: Catalog) -> Result<Arc<Topic>, ResponseError> {
        match self.1.is_nil() {
            true => catalog
                .topic(self.0)
                .ok_or(ResponseError::UnknownTopicOrPartition),
            false => catalog
                .topic_by_id(TopicId(self.1))
                .ok_or(ResponseError::UnknownTopicId),
        }
    }
}

pub fn decode<T: Decodable>(body: &mut Bytes, version: i16) -> Result<T, Fault> {
    T::decode(body, version).map_err(|cause| Fault::Malformed(cause.to_string()))
}

pub fn text<T: From<StrBytes>>(text: impl Into<String>) -> T {
    StrBytes::from_string(text.into()).into()
}

pub fn broker_id(node: NodeId) -> BrokerId {
    BrokerId(node.0 as i32)
}

/// A name that fits this topic, and no later one.
pub fn exactly(topic: &Topic) -> TopicName {
    TopicName {
        name: topic.name.clone(),
        id: Some(topic.id),
    }
}

/// The partition with this index.
pub fn partition_of(topic: &Topic, index: i32) -> Result<u32, ResponseError> {
    let partition = u32::try_from(index)
        .ok()
        .filter(|&it| (it as usize) < topic.partitions.len());
    partition.ok_or(ResponseError::UnknownTopicOrPartition)
}

impl Call {
    pub fn version(&self) -> i16 {
        self.envelope.version
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.client.front.broker
    }

    pub fn settings(&self) -> &KafkaSettings {
        &self.client.front.settings
    }

    /// As Kafka shows where a member connects from.
    pub fn host(&self) -> String {
        format!("/{}", self.client.ends.remote.ip().to_canonical())
    }

    pub fn seal(&self, response: &impl Encodable) -> Result<Vec<Bytes>, Fault> {
        let max_bytes = self.settings().max_request_bytes.max(1 << 20);
        Ok(vec![self.envelope.seal(response, max_bytes)?])
    }

    /// Looks topics up. One counts as missing only if the latest metadata that this node can get lacks it.
    pub async fn topics(
        &self,
        named: &[Named<'_>],
    ) -> Result<Vec<Result<Arc<Topic>, ResponseError>>, Error> {
        let has_all = |catalog: Catalog| named.iter().all(|it| it.find(catalog).is_ok());
        let catalog = self.broker().cluster().catalog_that(has_all).await?;
        Ok(named.iter().map(|it| it.find(catalog)).collect())
    }

    /// Checks that this node leads a partition, in the epoch that the client has heard of unless that is negative.
    pub fn led(
        &self,
        topic: &Result<Arc<Topic>, ResponseError>,
        index: i32,
        epoch: i32,
    ) -> Result<Led, ResponseError> {
        let topic = topic.clone()?;
        let partition = partition_of(&topic, index)?;
        let leader = self.broker().leader(&topic, partition).ok().flatten();
        let leader = leader.filter(|leader| leader.member.node == self.broker().node());
        match leader.ok_or(ResponseError::NotLeaderOrFollower)?.term as i32 {
            term if (0..term).contains(&epoch) => Err(ResponseError::FencedLeaderEpoch),
            term if epoch > term => Err(ResponseError::UnknownLeaderEpoch),
            epoch => Ok(Led {
                topic,
                partition,
                epoch,
            }),
        }
    }
}
