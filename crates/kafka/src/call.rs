//! What every handler has at hand: the node, the connection and the request's header.

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::messages::BrokerId;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::protocol::Encodable;
use millrace_broker::transactions::Origin;
use millrace_broker::{Access, Broker, Caller, Error, Isolation, Resource, Right, Topic};
use millrace_record::{NodeId, TopicId};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use uuid::Uuid;

use crate::codes::{Refused, of_partition};
use crate::fault::Fault;
use crate::fetch_session::Session;
use crate::frame::Envelope;
use crate::login::Login;
use crate::writes::Writes;
use crate::{Ends, KafkaSettings, Listener};

/// One listener.
pub struct Front {
    pub broker: Arc<Broker>,
    pub settings: KafkaSettings,
    pub listener: Listener,
    pub versions: Vec<ApiVersion>,
}

/// One connection.
pub struct Client {
    pub front: Arc<Front>,
    pub ends: Ends,
    pub caller: Caller,
    pub login: Mutex<Login>,
    pub writes: Mutex<Writes>,
    pub origin: Arc<Origin>,
    pub fetch_session: Mutex<Option<Session>>,
}

/// One request.
pub struct Call {
    pub client: Arc<Client>,
    pub access: Access,
    pub envelope: Envelope,
    pub client_id: String,
    /// A request catches up with the metadata once, however many topics it names.
    pub caught_up: OnceCell<Result<(), Error>>,
}

/// How a request names a topic: by id, or by name if the id is nil.
#[derive(Clone, Copy)]
pub struct Named<'a>(pub &'a str, pub Uuid);

/// A partition that has a leader, and that this node may serve.
pub struct Led {
    pub topic: Arc<Topic>,
    pub partition: u32,
    pub leader: NodeId,
    pub epoch: i32,
}

impl Client {
    pub fn new(front: Arc<Front>, ends: Ends, caller: Caller) -> Arc<Self> {
        Arc::new(Self {
            caller,
            login: Mutex::default(),
            front,
            ends,
            writes: Mutex::default(),
            origin: Arc::default(),
            fetch_session: Mutex::default(),
        })
    }
}

impl<'a> Named<'a> {
    pub fn name(name: &'a str) -> Self {
        Self(name, Uuid::nil())
    }

    pub fn for_broker(self) -> (&'a str, Option<TopicId>) {
        (self.0, (!self.1.is_nil()).then_some(TopicId(self.1)))
    }

    /// The error code for a topic that does not exist.
    pub fn unknown(self) -> ResponseError {
        match self.1.is_nil() {
            true => ResponseError::UnknownTopicOrPartition,
            false => ResponseError::UnknownTopicId,
        }
    }
}

pub fn isolation(level: i8) -> Isolation {
    match level {
        0 => Isolation::Uncommitted,
        _ => Isolation::Committed,
    }
}

pub fn broker_id(node: NodeId) -> BrokerId {
    BrokerId(node.0 as i32)
}

/// A name with the topic's id, so that a later topic of that name does not match.
pub fn exactly(topic: &Topic) -> millrace_broker::TopicName {
    topic.into()
}

/// The partition with this index.
pub fn partition_of(topic: &Topic, index: i32) -> Result<u32, ResponseError> {
    let partition = u32::try_from(index).ok();
    let partition = partition.filter(|&it| (it as usize) < topic.partitions.len());
    partition.ok_or(ResponseError::UnknownTopicOrPartition)
}

fn denied(denial: Error) -> Refused {
    Refused::new(of_partition(&denial), denial)
}

impl Call {
    pub fn version(&self) -> i16 {
        self.envelope.version
    }

    /// Checks a right ahead of the operation that needs it, where Kafka authorizes before it validates the request.
    pub fn require(&self, right: Right, resource: Resource, name: &str) -> Result<(), Refused> {
        self.access.require(right, resource, name).map_err(denied)
    }

    /// Like [`require`](Self::require), for a response that has no field for a message.
    pub fn check(&self, right: Right, resource: Resource, name: &str) -> Result<(), ResponseError> {
        let allowed = self.access.require(right, resource, name);
        allowed.map_err(|denial| of_partition(&denial))
    }

    /// Refuses a caller who may not see a resource's settings.
    pub fn require_settings(&self, resource: Resource, name: &str) -> Result<(), Refused> {
        self.access.require_settings(resource, name).map_err(denied)
    }

    pub fn settings(&self) -> &KafkaSettings {
        &self.client.front.settings
    }

    /// The client's address, in the form in which Kafka shows a member's host.
    pub fn host(&self) -> String {
        format!("/{}", self.client.ends.remote.ip().to_canonical())
    }

    pub fn encode(&self, response: &impl Encodable) -> Result<Vec<Bytes>, Fault> {
        let max_bytes = self.settings().max_request_bytes.max(1 << 20);
        Ok(vec![self.envelope.encode(response, max_bytes)?])
    }

    /// Looks topics up. A topic counts as missing only if the latest metadata that this node can get lacks it.
    pub async fn topics(
        &self,
        named: &[Named<'_>],
    ) -> Result<Vec<Result<Arc<Topic>, ResponseError>>, Error> {
        let wanted = Vec::from_iter(named.iter().map(|it| it.for_broker()));
        let found = self.access.topics().find_topics(&wanted).await?;
        let found = found.into_iter().zip(named).map(|(found, named)| {
            let found = found.map_err(|error| of_partition(&error))?;
            found.ok_or(named.unknown())
        });
        Ok(found.collect())
    }

    /// Checks that this node leads a partition. Unless `epoch` is -1, it must be the present leader epoch (fencing).
    pub fn led(
        &self,
        topic: &Result<Arc<Topic>, ResponseError>,
        index: i32,
        epoch: i32,
    ) -> Result<Led, ResponseError> {
        match self.replicated(topic, index, epoch)? {
            led if led.leader == self.access.cluster().node() => Ok(led),
            _ => Err(ResponseError::NotLeaderOrFollower),
        }
    }

    /// Like [`led`](Self::led), but this node may also be an in-sync follower.
    pub fn replicated(
        &self,
        topic: &Result<Arc<Topic>, ResponseError>,
        index: i32,
        epoch: i32,
    ) -> Result<Led, ResponseError> {
        let topic = topic.clone()?;
        let partition = partition_of(&topic, index)?;
        let leader = self.access.topics().leader(&topic, partition);
        let leader = leader.filter(|leader| leader.in_sync.contains(&self.access.cluster().node()));
        let leader = leader.ok_or(ResponseError::NotLeaderOrFollower)?;
        match leader.term as i32 {
            term if epoch < term && epoch != -1 => Err(ResponseError::FencedLeaderEpoch),
            term if epoch > term => Err(ResponseError::UnknownLeaderEpoch),
            epoch => Ok(Led {
                topic,
                partition,
                leader: leader.member.node,
                epoch,
            }),
        }
    }
}

/// A topic that is about to be shown in detail, or changed.
pub async fn latest_topic(call: &Call, named: Named<'_>) -> Result<Arc<Topic>, Refused> {
    let topics = call.access.topics();
    let refuse = |error| Refused::of_admin(error, InvalidRequest);
    let caught_up = call.caught_up.get_or_init(|| topics.catch_up()).await;
    caught_up.clone().map_err(refuse)?;
    let found = topics.find_local_topic(named.for_broker());
    Ok(found.await.map_err(refuse)?.ok_or(named.unknown())?)
}
