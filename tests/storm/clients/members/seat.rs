//! How a Kafka member learns its partitions, under each of Kafka's group protocols.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerProtocolAssignment, ConsumerProtocolSubscription,
    GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use super::{CLASSIC, SESSION_TIMEOUT};
use crate::storm::clients::kafka::{Connection, topic_name};
use crate::storm::history::{KEPT, PARTITIONS};

/// Shorter than a client's patience, so that a join is answered before its member gives up.
const CLASSIC_REBALANCE_TIMEOUT_MS: i32 = 1500;

/// One member's place in a group. [`CLASSIC`] has the classic protocol, and any other group the consumer protocol.
pub struct Seat {
    pub group: &'static str,
    pub member_id: StrBytes,
    /// The member's epoch, or its group's generation.
    pub epoch: i32,
    pub partitions: Vec<i32>,
    /// What it reports that it holds, under the consumer protocol.
    held: Vec<TopicPartitions>,
}

impl Seat {
    pub fn new(group: &'static str, number: u32) -> Self {
        let member_id = match group {
            CLASSIC => String::new(),
            _ => number.to_string(),
        };
        Self {
            group,
            member_id: member_id.into(),
            epoch: 0,
            partitions: Vec::new(),
            held: Vec::new(),
        }
    }

    pub fn group_id(&self) -> GroupId {
        GroupId(self.group.into())
    }

    /// Brings its partitions up to date. Returns whether it has owned those that it kept without a break.
    pub async fn heartbeat(&mut self, coordinator: &mut Connection) -> Option<bool> {
        if self.group != CLASSIC {
            let held = std::mem::take(&mut self.held);
            self.report(coordinator, Some(held)).await?;
            return Some(true);
        }
        if !self.member_id.is_empty() {
            let request = HeartbeatRequest::default()
                .with_group_id(self.group_id())
                .with_member_id(self.member_id.clone())
                .with_generation_id(self.epoch);
            match ResponseError::try_from_code(coordinator.ask(&request, 4).await?.error_code) {
                None => return Some(true),
                Some(ResponseError::RebalanceInProgress) => {}
                Some(_) => return None,
            }
        }
        let assignments = self.join(coordinator).await?;
        self.sync(coordinator, assignments).await?;
        Some(false)
    }

    pub async fn leave(mut self, coordinator: &mut Connection) {
        if self.group != CLASSIC {
            self.epoch = -1;
            self.report(coordinator, None).await;
        } else if !self.member_id.is_empty() {
            let request = LeaveGroupRequest::default().with_group_id(self.group_id());
            coordinator
                .ask(&request.with_member_id(self.member_id), 2)
                .await;
        }
    }

    /// Says what it holds, and learns what it is to hold.
    async fn report(
        &mut self,
        coordinator: &mut Connection,
        held: Option<Vec<TopicPartitions>>,
    ) -> Option<()> {
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.member_id.clone())
            .with_member_epoch(self.epoch)
            .with_rebalance_timeout_ms(5000)
            .with_subscribed_topic_names(Some(vec![topic_name((KEPT, 0))]))
            .with_topic_partitions(held);
        let response = coordinator
            .ask(&request, 1)
            .await
            .filter(|it| it.error_code == 0)?;
        self.epoch = response.member_epoch;
        let topics = response.assignment?.topic_partitions.into_iter();
        self.held = Vec::from_iter(topics.map(|topic| {
            TopicPartitions::default()
                .with_topic_id(topic.topic_id)
                .with_partitions(topic.partitions)
        }));
        self.partitions = self
            .held
            .iter()
            .flat_map(|topic| topic.partitions.clone())
            .collect();
        Some(())
    }

    /// Joins the next generation. Its leader returns every member's assignment.
    async fn join(
        &mut self,
        coordinator: &mut Connection,
    ) -> Option<Vec<SyncGroupRequestAssignment>> {
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec![KEPT.into()]);
        let protocol = JoinGroupRequestProtocol::default()
            .with_name("roundrobin".into())
            .with_metadata(versioned(&subscription));
        let request = JoinGroupRequest::default()
            .with_group_id(self.group_id())
            .with_session_timeout_ms(SESSION_TIMEOUT.as_millis() as i32)
            .with_rebalance_timeout_ms(CLASSIC_REBALANCE_TIMEOUT_MS)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        let joined = loop {
            let request = request.clone().with_member_id(self.member_id.clone());
            let response = coordinator.ask(&request, 7).await?;
            match ResponseError::try_from_code(response.error_code) {
                None => break response,
                Some(ResponseError::MemberIdRequired) => self.member_id = response.member_id,
                Some(_) => return None,
            }
        };
        self.epoch = joined.generation_id;
        let count = joined.members.len();
        let assignments = joined
            .members
            .into_iter()
            .enumerate()
            .map(|(place, member)| {
                let partitions = PARTITIONS
                    .iter()
                    .filter(|it| it.0 == KEPT)
                    .map(|it| it.1 as i32);
                let topic = TopicPartition::default()
                    .with_topic(topic_name((KEPT, 0)))
                    .with_partitions(partitions.skip(place).step_by(count).collect());
                let assignment =
                    ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]);
                SyncGroupRequestAssignment::default()
                    .with_member_id(member.member_id)
                    .with_assignment(versioned(&assignment))
            });
        Some(assignments.collect())
    }

    async fn sync(
        &mut self,
        coordinator: &mut Connection,
        assignments: Vec<SyncGroupRequestAssignment>,
    ) -> Option<()> {
        let request = SyncGroupRequest::default()
            .with_group_id(self.group_id())
            .with_member_id(self.member_id.clone())
            .with_generation_id(self.epoch)
            .with_assignments(assignments);
        let response = coordinator
            .ask(&request, 4)
            .await
            .filter(|it| it.error_code == 0)?;
        let assignment = ConsumerProtocolAssignment::decode(&mut response.assignment.slice(2..), 0);
        self.partitions = assignment.unwrap().assigned_partitions.remove(0).partitions;
        Some(())
    }
}

/// Version 0 of a message that classic members pass to each other, after that number.
fn versioned(message: &impl Encodable) -> Bytes {
    let mut bytes = vec![0; 2];
    message.encode(&mut bytes, 0).unwrap();
    bytes.into()
}
