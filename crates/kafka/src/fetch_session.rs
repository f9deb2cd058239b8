//! Fetch sessions (KIP-227), in which a request names only the partitions that have changed, and so does its response.
//!
//! A connection has at most one session, which ends with the connection. A full request begins a new session.
//!
//! The first partitions of a wide request may fill its response. A client without a session rotates which it names
//! first. In a session, a partition that has been served goes to the back.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrace_broker::{Arriving, ReceiveBudget};
use uuid::Uuid;

use crate::codes::text;

/// The first version of Fetch that names topics by id.
pub const TOPIC_IDS: i16 = 13;
/// The epochs of a full request: one that wants no session, and one that begins a session.
pub const NO_SESSION: i32 = -1;
const NEW_SESSION: i32 = 0;
/// Roughly what a session takes for each partition, and for each topic beside its name.
const PARTITION_BYTES: usize = 256;
const TOPIC_BYTES: usize = 1536;
/// A larger session ends, and its client goes on with full requests.
const MAX_BYTES: usize = 16 << 20;

/// A topic as requests name it: by name or by id, with the other left empty.
type TopicKey = (TopicName, Uuid);

pub struct Session {
    pub id: i32,
    /// The epoch that the next request must have.
    epoch: i32,
    has_topic_ids: bool,
    topics: BTreeMap<TopicKey, BTreeMap<i32, FetchPosition>>,
    /// The highest rank that a partition has had.
    last_rank: u64,
    /// The session's part of the node's receive budget.
    held: Arriving,
}

#[derive(Default)]
struct FetchPosition {
    asked: FetchPartition,
    /// Partitions with lower ranks are read first.
    rank: u64,
    /// The log start offset and the high watermark that the client has last been told without an error.
    told: Option<(i64, i64)>,
}

impl Session {
    /// Brings a connection's session up to date with a request, and makes that request a full one.
    ///
    /// Returns the rank of each partition of an incremental request.
    pub fn advance(
        slot: &mut Option<Self>,
        request: &mut FetchRequest,
        version: i16,
        receive_budget: &ReceiveBudget,
    ) -> Result<Vec<u64>, ResponseError> {
        let is_incremental = !matches!(request.session_epoch, NO_SESSION | NEW_SESSION);
        if request.session_epoch == NEW_SESSION {
            *slot = Some(Self {
                id: (Uuid::new_v4().as_fields().0 >> 1).max(1) as i32,
                epoch: NEW_SESSION,
                has_topic_ids: version >= TOPIC_IDS,
                topics: BTreeMap::new(),
                last_rank: 0,
                held: receive_budget.hold(0),
            });
        } else if request.session_epoch == NO_SESSION {
            slot.take_if(|session| session.id == request.session_id);
            return Ok(Vec::new());
        }
        let session = slot.as_mut();
        let session = session.filter(|it| !is_incremental || it.id == request.session_id);
        let session = session.ok_or(ResponseError::FetchSessionIdNotFound)?;
        if session.epoch != request.session_epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        } else if session.has_topic_ids != (version >= TOPIC_IDS) {
            return Err(ResponseError::FetchSessionTopicIdError);
        }
        session.epoch = session.epoch.checked_add(1).unwrap_or(1);
        let bytes = session.take_in(request);
        let mut ranks = Vec::new();
        if is_incremental {
            request.topics = session.all();
            let cursors = session.topics.values().flat_map(BTreeMap::values);
            ranks.extend(cursors.map(|cursor| cursor.rank));
        }
        session.held.clear();
        if bytes > MAX_BYTES || is_incremental && session.topics.is_empty() {
            *slot = None;
            // Only an error makes a client that has a session name all its partitions again.
            return match is_incremental && bytes > MAX_BYTES {
                true => Err(ResponseError::FetchSessionIdNotFound),
                false => Ok(ranks),
            };
        }
        session.held.add(bytes);
        Ok(ranks)
    }

    /// Notes a partition's answer, and returns whether it tells the client anything new.
    pub fn is_news(&mut self, topic: &TopicKey, data: &PartitionData, has_batches: bool) -> bool {
        let cursors = self.topics.get_mut(topic);
        let Some(cursor) = cursors.and_then(|it| it.get_mut(&data.partition_index)) else {
            return true;
        };
        // As in Kafka, the full request that begins a session leaves the order as it is.
        if has_batches && self.epoch != NEW_SESSION + 1 {
            self.last_rank += 1;
            cursor.rank = self.last_rank;
        }
        let is_plain = data.error_code == 0 && data.diverging_epoch.epoch < 0;
        let told = is_plain.then_some((data.log_start_offset, data.high_watermark));
        std::mem::replace(&mut cursor.told, told) != told || !is_plain || has_batches
    }

    /// Adds the request's partitions and drops its forgotten ones. Returns the session's new size in bytes.
    fn take_in(&mut self, request: &FetchRequest) -> usize {
        for topic in &request.topics {
            // Copies, so that the session does not keep the request's frame.
            let key = (text(topic.topic.as_str()), topic.topic_id);
            let cursors = self.topics.entry(key).or_default();
            for asked in &topic.partitions {
                let asked = asked.clone().with_unknown_tagged_fields(BTreeMap::new());
                self.last_rank += 1;
                let cursor = cursors.entry(asked.partition).or_insert(FetchPosition {
                    rank: self.last_rank,
                    ..FetchPosition::default()
                });
                cursor.asked = asked;
            }
        }
        let forgotten = request.forgotten_topics_data.iter();
        for topic in forgotten.filter(|_| request.session_epoch != NEW_SESSION) {
            if let Some(cursors) = self.topics.get_mut(&(topic.topic.clone(), topic.topic_id)) {
                for partition in &topic.partitions {
                    cursors.remove(partition);
                }
            }
        }
        self.topics.retain(|_, cursors| !cursors.is_empty());
        let topics = self.topics.iter();
        let sizes = topics
            .map(|((name, _), cursors)| TOPIC_BYTES + name.len() + cursors.len() * PARTITION_BYTES);
        sizes.sum()
    }

    fn all(&self) -> Vec<FetchTopic> {
        let topics = self.topics.iter().map(|((name, id), cursors)| {
            let partitions = cursors.values().map(|cursor| cursor.asked.clone());
            FetchTopic::default()
                .with_topic(name.clone())
                .with_topic_id(*id)
                .with_partitions(partitions.collect())
        });
        topics.collect()
    }
}
