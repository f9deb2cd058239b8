//! Fetch sessions (KIP-227), in which a request names only the partitions that have changed, and so does its response.
//!
//! A connection has at most one session, which ends with the connection. A full request begins a new session.
//!
//! The first partitions of a wide request may fill its response. A client without a session rotates which it names
//! first. In a session, a partition that has been served goes to the back.
//!
//! A partition that had nothing to read is parked: no request looks at it until its offsets move, the client names it,
//! or a topic, a right or a leader changes. So a request costs as much as the partitions that have changed.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrace_broker::{Arriving, ReceiveBudget};
use tokio::sync::oneshot;
use tokio::task::unconstrained;
use uuid::Uuid;

use crate::codes::text;

/// The first version of Fetch that names topics by id.
pub const TOPIC_IDS: i16 = 13;
/// The epochs of a full request: one that wants no session, and one that begins a session.
pub const NO_SESSION: i32 = -1;
const NEW_SESSION: i32 = 0;
/// Roughly what a session takes for each partition, and for each topic beside its name.
const PARTITION_BYTES: usize = 768;
const TOPIC_BYTES: usize = 1536;
/// A larger session ends, and its client goes on with full requests.
const MAX_BYTES: usize = 48 << 20;

/// A topic as requests name it: by name or by id, with the other left empty.
pub type TopicKey = (TopicName, Uuid);

pub struct Session {
    pub id: i32,
    /// The epoch that the next request must have.
    epoch: i32,
    has_topic_ids: bool,
    topics: BTreeMap<TopicKey, BTreeMap<i32, FetchPosition>>,
    /// The highest rank that a partition has had.
    last_rank: u64,
    /// The version of the topics and the isolation level with which the parked partitions were last looked at.
    parked_under: Option<(u64, i8)>,
    /// Each resolves to its partition when that changes, or to nothing when the partition is no longer watched.
    watches: FuturesUnordered<BoxFuture<'static, Option<(TopicKey, i32)>>>,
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
    /// Present while the partition is known to have nothing to read. Dropping it ends the watch.
    watch: Option<oneshot::Sender<()>>,
    /// The client has been told all there is, and the partition is watched.
    is_parked: bool,
}

impl FetchPosition {
    fn unpark(&mut self) {
        (self.watch, self.is_parked) = (None, false);
    }
}

/// Whether a request goes on with a session.
pub fn is_incremental(request: &FetchRequest) -> bool {
    !matches!(request.session_epoch, NO_SESSION | NEW_SESSION)
}

impl Session {
    /// Brings a connection's session up to date with a request, and has the request name all that is not parked.
    ///
    /// Returns the rank of each partition of an incremental request. Without a `topics_version` nothing stays parked.
    pub fn advance(
        slot: &mut Option<Self>,
        request: &mut FetchRequest,
        version: i16,
        topics_version: Option<u64>,
        receive_budget: &ReceiveBudget,
    ) -> Result<Vec<u64>, ResponseError> {
        let is_incremental = is_incremental(request);
        if request.session_epoch == NEW_SESSION {
            *slot = Some(Self {
                id: (Uuid::new_v4().as_fields().0 >> 1).max(1) as i32,
                epoch: NEW_SESSION,
                has_topic_ids: version >= TOPIC_IDS,
                topics: BTreeMap::new(),
                last_rank: 0,
                parked_under: None,
                watches: FuturesUnordered::new(),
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
        let present = topics_version.map(|it| (it, request.isolation_level));
        if std::mem::replace(&mut session.parked_under, present) != present {
            let cursors = session.topics.values_mut().flat_map(BTreeMap::values_mut);
            cursors.for_each(FetchPosition::unpark);
        }
        unconstrained(poll_fn(|context| session.poll_changes(context))).now_or_never();
        let ranks = match is_incremental {
            true => session.name_unparked(request),
            false => Vec::new(),
        };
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

    /// Notes what a look at a partition has found: nothing until `changed` resolves, or else something.
    pub fn watch(
        &mut self,
        topic: &TopicKey,
        partition: i32,
        changed: Option<impl Future<Output = ()> + Send + 'static>,
    ) {
        let cursors = self.topics.get_mut(topic);
        let Some(cursor) = cursors.and_then(|it| it.get_mut(&partition)) else {
            return;
        };
        let Some(changed) = changed else {
            return cursor.unpark();
        };
        if cursor.watch.is_none() {
            let (watch, ended) = oneshot::channel();
            cursor.watch = Some(watch);
            // A copy, so that the session does not keep the request's frame.
            let topic = (text(topic.0.as_str()), topic.1);
            let watching = async move {
                tokio::select! {
                    biased;
                    _ = ended => None,
                    () = changed => Some((topic, partition)),
                }
            };
            self.watches.push(watching.boxed());
        }
    }

    /// Unparks the partitions that have changed, and is ready if there were any.
    pub fn poll_changes(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let mut changes = Poll::Pending;
        while let Poll::Ready(Some(watch)) = self.watches.poll_next_unpin(context) {
            if let Some((topic, partition)) = watch
                && let Some(cursors) = self.topics.get_mut(&topic)
                && let Some(cursor) = cursors.get_mut(&partition)
            {
                cursor.unpark();
                changes = Poll::Ready(());
            }
        }
        changes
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
        cursor.is_parked = cursor.watch.is_some();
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
                cursor.unpark();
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

    /// Has a request name the partitions that are not parked, and returns their ranks.
    pub fn name_unparked(&self, request: &mut FetchRequest) -> Vec<u64> {
        let mut ranks = Vec::new();
        request.topics.clear();
        for ((name, id), cursors) in &self.topics {
            let mut partitions = Vec::new();
            for cursor in cursors.values().filter(|cursor| !cursor.is_parked) {
                partitions.push(cursor.asked.clone());
                ranks.push(cursor.rank);
            }
            if !partitions.is_empty() {
                let topic = FetchTopic::default().with_topic(name.clone());
                let topic = topic.with_topic_id(*id).with_partitions(partitions);
                request.topics.push(topic);
            }
        }
        ranks
    }
}
