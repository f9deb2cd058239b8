//! The members of three groups that read [`KEPT`]: one of the Rust client, one that mixes gRPC with Kafka's consumer
//! protocol, and one of Kafka's classic protocol.

mod seat;

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetFetchRequest};
use millrace_client::{ConsumerOptions, Event};
use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::{self, ConsumeRequest, consume_response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use self::seat::Seat;
use super::kafka::topic_name;
use super::*;
use crate::storm::history::{Id, KEPT};

const LIBRARY: &str = "library";
pub const MIXED: &str = "mixed";
pub const CLASSIC: &str = "classic";
const SESSION_TIMEOUT: Duration = Duration::from_secs(2);
/// A Kafka member falls silent in about one of this many turns, for longer than its session.
const TURNS_PER_NAP: u32 = 60;

/// Asks any node for the groups' offsets.
pub async fn watch_offsets(stage: Arc<Stage>) {
    let clients =
        [LIBRARY, MIXED, CLASSIC].map(|group| (stage.client("watcher", Some(group)), group));
    let partitions = || PARTITIONS.into_iter().filter(|it| it.0 == KEPT);
    // So that a group whose offsets are never told is missed.
    for (client, _) in clients {
        partitions().for_each(|it| stage.note(client, it, stage.history.start, Told::Offset(0)));
    }
    for (client, group) in clients.into_iter().cycle() {
        let (began, request) = (
            Instant::now(),
            v1::GetOffsetsRequest {
                group: group.into(),
                topic: KEPT.into(),
                page_token: None,
            },
        );
        if let Some(Ok(response)) = call(stage.any_node().groups().get_offsets(request)).await {
            for partition in partitions() {
                let found = response.offsets.iter().find(|it| place(it) == partition);
                stage.note(
                    client,
                    partition,
                    began,
                    Told::Offset(found.map_or(0, |it| it.offset)),
                );
            }
        }
        pause().await;
    }
}

fn place(offset: &v1::GroupOffset) -> Partition {
    (KEPT, offset.partition.as_ref().unwrap().partition)
}

pub fn options() -> ConsumerOptions {
    ConsumerOptions::default()
        .session_timeout(SESSION_TIMEOUT)
        .commit_interval(5 * PAUSE)
}

/// The Rust client, which commits by itself and keeps its partitions when its node fails.
pub async fn library(stage: Arc<Stage>) {
    let client = stage.client("library member", Some(LIBRARY));
    let mut consumer = loop {
        match stage.library.consumer(LIBRARY, [KEPT], options()).await {
            Ok(consumer) => break consumer,
            Err(_) => pause().await,
        }
    };
    // Those whose first record is yet to come.
    let mut fresh = Vec::new();
    loop {
        let began = Instant::now();
        match consumer.next_event().await {
            Ok(Event::Assigned(partitions)) => {
                fresh.extend(partitions.iter().map(|it| it.partition))
            }
            Ok(Event::Record(record)) => {
                let (partition, value) =
                    ((KEPT, record.partition), record.value.unwrap_or_default());
                if fresh.extract_if(.., |it| *it == partition.1).count() > 0 {
                    stage.note(client, partition, began, Told::Assigned(record.offset));
                }
                stage.note(
                    client,
                    partition,
                    began,
                    Told::Read(record.offset, Id::of(&value, partition)),
                );
            }
            Ok(_) => {}
            Err(_) => pause().await,
        }
    }
}

/// Generated stubs, with a new member for each stream.
pub async fn thin(stage: Arc<Stage>) {
    loop {
        stream(&stage).await;
        pause().await;
    }
}

async fn stream(stage: &Stage) -> Option<()> {
    use consume_response::Event;
    let (client, (requests, queued)) =
        (stage.client("thin member", Some(MIXED)), mpsc::channel(64));
    let send = |request| {
        requests
            .try_send(ConsumeRequest {
                request: Some(request),
            })
            .ok()
    };
    send(Request::Join(v1::Join {
        group: MIXED.into(),
        topics: vec![KEPT.into()],
        session_timeout_ms: SESSION_TIMEOUT.as_millis() as u32,
        max_records: 5000,
        ..Default::default()
    }))?;
    let mut responses = call(
        stage
            .any_node()
            .groups()
            .consume(ReceiverStream::new(queued)),
    )
    .await?
    .ok()?;
    let mut commits = VecDeque::new();
    loop {
        let began = Instant::now();
        match responses.message().await.ok()??.event? {
            Event::Assigned(assigned) => {
                for it in &assigned.offsets {
                    stage.note(client, place(it), began, Told::Assigned(it.offset));
                }
            }
            Event::Records(records) => {
                let next = records.next?;
                for it in &records.records {
                    stage.note(
                        client,
                        place(&next),
                        began,
                        Told::Read(it.offset(), Id::of(it.value(), place(&next))),
                    );
                }
                commits.push_back((Instant::now(), next.clone()));
                send(Request::Commit(v1::Commit {
                    offsets: vec![next],
                }))?;
            }
            Event::Committed(committed) => {
                let (began, next) = commits.pop_front().unwrap();
                committed.error.is_none().then_some(())?;
                stage.note(client, place(&next), began, Told::Committed(next.offset));
                pause().await;
                send(Request::Credit(1))?;
            }
            Event::Revoked(partitions) => send(Request::Release(partitions))?,
            _ => {}
        }
    }
}

/// A Kafka client. After any doubt it goes on as a new member, so that no commit of its own overtakes another.
pub async fn kafka(stage: Arc<Stage>, group: &'static str) {
    let (mut coordinator, mut leaders) = (stage.connection(), BTreeMap::new());
    loop {
        let client = stage.client("Kafka member", Some(group));
        let mut member = KafkaMember {
            stage: &stage,
            coordinator: &mut coordinator,
            leaders: &mut leaders,
            client,
            seat: Seat::new(group, client.number),
        };
        member.poll().await;
        member.seat.leave(member.coordinator).await;
        coordinator.move_on();
        pause().await;
    }
}

struct KafkaMember<'a> {
    stage: &'a Stage,
    coordinator: &'a mut Connection,
    leaders: &'a mut BTreeMap<i32, Connection>,
    client: Client,
    seat: Seat,
}

impl KafkaMember<'_> {
    async fn poll(&mut self) -> Option<()> {
        let mut places = BTreeMap::new();
        loop {
            let is_unbroken = self.seat.heartbeat(self.coordinator).await?;
            places.retain(|index, _| is_unbroken && self.seat.partitions.contains(index));
            for index in self.seat.partitions.clone() {
                let place = match places.get(&index) {
                    Some(&place) => place,
                    None => self.take_up(index).await?,
                };
                let next = self.read(index, place).await;
                places.insert(index, next);
                self.commit(index, next).await?;
            }
            if fastrand::u32(..TURNS_PER_NAP) == 0 && !self.stage.calm.is_cancelled() {
                tokio::time::sleep(2 * SESSION_TIMEOUT).await;
                for (&index, &next) in &places {
                    self.commit(index, next).await?;
                }
            }
            tokio::time::sleep(2 * PAUSE).await;
        }
    }

    async fn take_up(&mut self, index: i32) -> Option<u64> {
        let (began, partition) = (Instant::now(), (KEPT, index as u32));
        let topic = OffsetFetchRequestTopic::default()
            .with_name(topic_name(partition))
            .with_partition_indexes(vec![index]);
        let request = OffsetFetchRequest::default()
            .with_group_id(self.seat.group_id())
            .with_topics(Some(vec![topic]));
        let mut response = self
            .coordinator
            .ask(&request, 7)
            .await
            .filter(|it| it.error_code == 0)?;
        let found = response
            .topics
            .pop()?
            .partitions
            .pop()
            .filter(|it| it.error_code == 0)?;
        let offset = found.committed_offset.max(0) as u64;
        self.stage
            .note(self.client, partition, began, Told::Offset(offset));
        self.stage
            .note(self.client, partition, began, Told::Assigned(offset));
        Some(offset)
    }

    /// Returns its new place.
    async fn read(&mut self, index: i32, place: u64) -> u64 {
        let (began, partition) = (Instant::now(), (KEPT, index as u32));
        let leader = self
            .leaders
            .entry(index)
            .or_insert_with(|| self.stage.connection());
        let records = leader
            .fetch(partition, place)
            .await
            .and_then(Result::ok)
            .unwrap_or_default();
        for &(offset, id) in &records {
            self.stage
                .note(self.client, partition, began, Told::Read(offset, id));
        }
        records.last().map_or(place, |(offset, _)| offset + 1)
    }

    async fn commit(&mut self, index: i32, offset: u64) -> Option<()> {
        let (began, partition) = (Instant::now(), (KEPT, index as u32));
        let one = OffsetCommitRequestPartition::default()
            .with_partition_index(index)
            .with_committed_offset(offset as i64);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(topic_name(partition))
            .with_partitions(vec![one]);
        let request = OffsetCommitRequest::default()
            .with_group_id(self.seat.group_id())
            .with_member_id(self.seat.member_id.clone())
            .with_generation_id_or_member_epoch(self.seat.epoch)
            .with_topics(vec![topic]);
        let mut response = self.coordinator.ask(&request, 9).await?;
        response
            .topics
            .pop()?
            .partitions
            .pop()
            .filter(|it| it.error_code == 0)?;
        self.stage
            .note(self.client, partition, began, Told::Committed(offset));
        Some(())
    }
}
