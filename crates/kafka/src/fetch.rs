//! Reads. `fetch_session` keeps what a client need not repeat, and `splice` puts the batches into the response.
//!
//! Aborted records are left out for a client that reads committed ones, so no response lists aborted transactions.

mod splice;

use std::collections::{BTreeSet, HashSet};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{
    EpochEndOffset, FetchableTopicResponse, LeaderIdAndEpoch, NodeEndpoint, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use millrace_broker::{FetchLimits, Gathered, Isolation, Topic, Wanted};
use millrace_record::{Batch, Offset};
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout_at};

use self::splice::splice;
use crate::call::{Call, Led, Named, broker_id, isolation, partition_of};
use crate::codes::of_partition;
use crate::fault::Fault;
use crate::fetch_session::{NO_SESSION, Session, TOPIC_IDS, is_incremental};
use crate::metadata::nodes;
use crate::offsets::end_of_epoch;

/// Kafka's `fetch.max.bytes`. The node's memory budget may allow a response less.
const MAX_BYTES: usize = 55 << 20;
/// Roughly what a fetch takes for each partition that it names, for as long as it waits.
const PARTITION_BYTES: usize = 512;
/// The first versions in which a client may ask a follower, and is told who leads.
const FOLLOWERS: i16 = 11;
const LEADER_HINTS: i16 = 16;

/// One partition's part of a response.
struct Answer {
    data: PartitionData,
    batches: Vec<Bytes>,
    /// In a session that parks, if there was nothing to read: resolves once that may have changed.
    changed: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

fn size(bytes: i32) -> usize {
    MAX_BYTES.min(bytes.max(0) as usize)
}

/// Keeps only the last mention of each partition.
fn drop_repeats(topics: &mut [FetchTopic]) {
    let mut seen = HashSet::new();
    for topic in topics.iter_mut().rev() {
        let name = &topic.topic;
        let id = topic.topic_id;
        let partitions = &mut topic.partitions;
        partitions.reverse();
        partitions.retain(|asked| seen.insert((name, id, asked.partition)));
        partitions.reverse();
    }
}

pub async fn fetch(call: &Call, mut request: FetchRequest) -> Result<Vec<Bytes>, Fault> {
    let mut response = FetchResponse::default();
    // A fetch that waits for more than its first batch has to keep adding up all its partitions.
    let parks = is_incremental(&request) && request.min_bytes <= 1;
    let topics_version = call.access.topics().version().await?;
    let ranks = match complete_fetch(call, &mut request, parks.then_some(topics_version)) {
        Ok(ranks) => ranks,
        Err(code) => {
            response.error_code = code.code();
            return splice(call.envelope, &response, Vec::new());
        }
    };
    let answers = match parks {
        true => read_changes(call, &mut request, ranks).await?,
        false => {
            let count: usize = request.topics.iter().map(|it| it.partitions.len()).sum();
            let receive_budget = &call.client.caller.receive_budget;
            let _waiting = receive_budget.hold(count * PARTITION_BYTES);
            read_partitions(call, &request, &ranks, false).await?
        }
    };
    response.node_endpoints = named_leaders(call, &answers).await?;

    let mut answers = answers.into_iter();
    let mut records = Vec::new();
    let mut session = call.client.fetch_session.lock();
    let wants_session = request.session_epoch != NO_SESSION;
    let mut session = session.as_mut().filter(|_| wants_session);
    response.session_id = session.as_ref().map_or(0, |session| session.id);
    for asked in request.topics {
        let key = (asked.topic, asked.topic_id);
        let mut partitions = Vec::new();
        for Answer { data, batches, .. } in answers.by_ref().take(asked.partitions.len()) {
            let has_batches = !batches.is_empty();
            let session = session.as_mut();
            if session.is_none_or(|it| it.is_news(&key, &data, has_batches)) {
                partitions.push(data);
                records.push(batches);
            }
        }
        if !partitions.is_empty() {
            let topic = FetchableTopicResponse::default().with_topic(key.0);
            let topic = topic.with_topic_id(key.1).with_partitions(partitions);
            response.responses.push(topic);
        }
    }
    splice(call.envelope, &response, records)
}

/// Makes a request name each partition to be read exactly once. Returns their ranks, if a session orders them.
fn complete_fetch(
    call: &Call,
    request: &mut FetchRequest,
    topics_version: Option<u64>,
) -> Result<Vec<u64>, ResponseError> {
    if call.version() >= TOPIC_IDS && !matches!(request.isolation_level, 0 | 1) {
        return Err(ResponseError::UnknownServerError);
    }
    drop_repeats(&mut request.topics);
    let session = &mut call.client.fetch_session.lock();
    let receive_budget = &call.client.caller.receive_budget;
    Session::advance(
        session,
        request,
        call.version(),
        topics_version,
        receive_budget,
    )
}

fn max_wait(call: &Call, request: &FetchRequest) -> Duration {
    let asked = Duration::from_millis(request.max_wait_ms.max(0) as u64);
    asked.min(call.settings().max_idle)
}

/// Reads a session's unparked partitions, and again whenever one changes, until there is a batch or an error to send.
async fn read_changes(
    call: &Call,
    request: &mut FetchRequest,
    mut ranks: Vec<u64>,
) -> Result<Vec<Answer>, Fault> {
    let deadline = Instant::now() + max_wait(call, request);
    let slot = &call.client.fetch_session;
    loop {
        let mut answers = read_partitions(call, request, &ranks, true).await?;
        let is_idle = answers.iter().all(|answer| answer.changed.is_some());
        if let Some(session) = &mut *slot.lock() {
            let mut answers = answers.iter_mut();
            for asked in &request.topics {
                let key = (asked.topic.clone(), asked.topic_id);
                for answer in answers.by_ref().take(asked.partitions.len()) {
                    session.watch(&key, answer.data.partition_index, answer.changed.take());
                }
            }
        }
        let changed = unconstrained(poll_fn(|context| match &mut *slot.lock() {
            Some(session) => session.poll_changes(context).map(|()| true),
            None => Poll::Ready(false),
        }));
        if !is_idle || request.min_bytes < 1 || timeout_at(deadline, changed).await != Ok(true) {
            return Ok(answers);
        }
        match &*slot.lock() {
            Some(session) if Instant::now() < deadline => ranks = session.name_unparked(request),
            _ => return Ok(answers),
        }
    }
}

/// An answer for each partition, in the request's order. Partitions are read in the order of `ranks`, if given.
///
/// A session that `parks` does its own waiting.
async fn read_partitions(
    call: &Call,
    request: &FetchRequest,
    ranks: &[u64],
    parks: bool,
) -> Result<Vec<Answer>, Fault> {
    let named = request.topics.iter();
    let named = named.map(|it| Named(&it.topic, it.topic_id));
    let topics = call.topics(&Vec::from_iter(named)).await?;
    let mut answers = Vec::new();
    let mut reads = Vec::new();
    let mut is_urgent = false;
    for (asked, topic) in request.topics.iter().zip(topics) {
        let topic = topic.map_err(|code| match code {
            ResponseError::UnknownTopicOrPartition if call.version() >= TOPIC_IDS => {
                ResponseError::UnknownTopicId
            }
            code => code,
        });
        for asked in &asked.partitions {
            let mut data = PartitionData::default()
                .with_partition_index(asked.partition)
                .with_high_watermark(-1);
            match want(call, &topic, asked, &mut data).await {
                Ok(wanted) => reads.push((answers.len(), wanted)),
                Err(code) => refuse_fetch(call, &topic, code, &mut data),
            }
            is_urgent |= data.error_code != 0 || data.diverging_epoch.epoch >= 0;
            let (batches, changed) = (Vec::new(), None);
            answers.push(Answer {
                data,
                batches,
                changed,
            });
        }
    }

    reads.sort_by_key(|&(place, _)| ranks.get(place));
    let (places, wanted): (Vec<_>, Vec<_>) = reads.into_iter().unzip();
    let may_wait = !parks && !is_urgent && !wanted.is_empty();
    let limits = FetchLimits {
        min_bytes: if may_wait { size(request.min_bytes) } else { 0 },
        max_bytes: size(request.max_bytes),
        max_wait: max_wait(call, request),
        isolation: isolation(request.isolation_level),
    };
    let send_budget = &call.client.caller.send_budget;
    let records = call.access.records();
    let gathered = records.gather(&wanted, limits, send_budget).await;
    for (place, gathered) in places.into_iter().zip(gathered) {
        let answer = &mut answers[place];
        match gathered {
            Ok(mut gathered) => {
                if parks && answer.data.diverging_epoch.epoch < 0 {
                    answer.changed = gathered.until_changed().map(|it| Box::pin(it) as _);
                }
                answer.fill(gathered, limits.isolation);
            }
            Err(error) => answer.refuse(of_partition(&error)),
        }
    }
    Ok(answers)
}

/// Where to read. If the client's log has diverged, `data` says so, and the client is sent no batches.
async fn want(
    call: &Call,
    topic: &Result<Arc<Topic>, ResponseError>,
    asked: &FetchPartition,
    data: &mut PartitionData,
) -> Result<Wanted, ResponseError> {
    let index = asked.partition;
    let epoch = asked.current_leader_epoch.max(-1);
    let led = match call.version() {
        FOLLOWERS.. => call.replicated(topic, index, epoch)?,
        _ => call.led(topic, index, epoch)?,
    };
    if asked.partition_max_bytes < 0 {
        return Err(ResponseError::UnknownServerError);
    }
    let mut offset =
        Offset::try_from(asked.fetch_offset).or(Err(ResponseError::OffsetOutOfRange))?;
    if asked.last_fetched_epoch >= 0
        && let Some(divergence) = Box::pin(divergence(call, &led, asked)).await?
    {
        offset = divergence.end_offset as Offset;
        data.diverging_epoch = divergence;
    }
    Ok(Wanted {
        topic: led.topic,
        partition: led.partition,
        offset,
        max_bytes: size(asked.partition_max_bytes),
    })
}

/// Where the client's last epoch ended, if the client believes that the epoch went on.
async fn divergence(
    call: &Call,
    led: &Led,
    asked: &FetchPartition,
) -> Result<Option<EpochEndOffset>, ResponseError> {
    let end = end_of_epoch(call, led, asked.last_fetched_epoch).await?;
    let (epoch, end) = end.ok_or(ResponseError::OffsetOutOfRange)?;
    let has_diverged = epoch < asked.last_fetched_epoch || end < asked.fetch_offset;
    let divergence = EpochEndOffset::default()
        .with_epoch(epoch)
        .with_end_offset(end);
    Ok(has_diverged.then_some(divergence))
}

/// Refuses a partition before it is read, and names its leader if that is what the client has wrong.
fn refuse_fetch(
    call: &Call,
    topic: &Result<Arc<Topic>, ResponseError>,
    code: ResponseError,
    data: &mut PartitionData,
) {
    data.error_code = code.code();
    let Ok(topic) = topic else { return };
    let Ok(partition) = partition_of(topic, data.partition_index) else {
        return;
    };
    data.aborted_transactions = None;
    let is_misled = matches!(
        code,
        ResponseError::NotLeaderOrFollower | ResponseError::FencedLeaderEpoch
    );
    if is_misled
        && call.version() >= LEADER_HINTS
        && let Some(leader) = call.access.topics().leader(topic, partition)
    {
        data.current_leader = LeaderIdAndEpoch::default()
            .with_leader_id(broker_id(leader.member.node))
            .with_leader_epoch(leader.term as i32);
    }
}

/// The addresses of the leaders that the answers name.
async fn named_leaders(call: &Call, answers: &[Answer]) -> Result<Vec<NodeEndpoint>, Fault> {
    let leaders = answers.iter().map(|it| it.data.current_leader.leader_id);
    let leaders = BTreeSet::from_iter(leaders.filter(|leader| leader.0 >= 0));
    if leaders.is_empty() {
        return Ok(Vec::new());
    }
    let nodes = nodes(call).await?.into_iter();
    let named = nodes.filter(|&(node, _)| leaders.contains(&broker_id(node)));
    let endpoints = named.map(|(node, (host, port, rack))| {
        let endpoint = NodeEndpoint::default().with_node_id(broker_id(node));
        endpoint.with_host(host).with_port(port).with_rack(rack)
    });
    Ok(endpoints.collect())
}

impl Answer {
    fn fill(&mut self, gathered: Gathered, isolation: Isolation) {
        let batches = gathered.batches;
        let data = &mut self.data;
        // A follower that is a moment behind the client has passed on its leader's batches.
        let reached = batches.last().map_or(0, Batch::end_offset);
        data.last_stable_offset = match isolation {
            Isolation::Committed => gathered.stable.max(reached),
            Isolation::Uncommitted => gathered.stable,
        } as i64;
        data.high_watermark = gathered.end.max(reached) as i64;
        data.log_start_offset = gathered.start as i64;
        if isolation == Isolation::Uncommitted {
            data.aborted_transactions = None;
        }
        if data.diverging_epoch.epoch < 0 {
            self.batches = batches.into_iter().map(Batch::into_bytes).collect();
        }
    }

    fn refuse(&mut self, code: ResponseError) {
        self.data.error_code = code.code();
        if code != ResponseError::TopicAuthorizationFailed {
            self.data.aborted_transactions = None;
        }
    }
}
