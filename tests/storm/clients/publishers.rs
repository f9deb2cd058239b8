//! Thin clients that leave the hard parts to the node: one publishes keyed records to the topic that is resized, and
//! others copy each of those exactly once to another key of that topic.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;
use millrace_proto::v1::{self, Error, Record};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{ELASTIC, PATIENCE, Stage, call, pause};
use crate::harness::{Sequences, keyed, publication};

pub const COPIERS: &str = "copiers";
const PUBLISHED: &str = "published";
const KEYS: u64 = 11;
const MAX_UNACKNOWLEDGED: u64 = 60;
/// A record is given up well within the nodes' `resize.grace.ms`, after which its partition may be freed.
const GIVE_UP: Duration = Duration::from_secs(6);

/// One producer id, and how far it has got.
struct Publisher {
    id: i64,
    acknowledged: u64,
    /// When each record was first sent.
    sent: Vec<Instant>,
}

impl Publisher {
    /// Each producer has its own keys, because records that it has given up may be stored at any time.
    fn mark(&self, number: u64) -> (String, u32) {
        let key = format!("{PUBLISHED} {} {}", self.id, number % KEYS);
        (key, (number / KEYS) as u32)
    }

    fn is_overdue(&self) -> bool {
        let oldest = self.sent.get(self.acknowledged as usize);
        oldest.is_some_and(|it| it.elapsed() > GIVE_UP)
    }

    /// Makes one call, and sometimes walks away from it. Returns whether the work is done.
    async fn call(&mut self, stage: &Stage, sequences: &Sequences) -> Option<()> {
        let (requests, queued) = mpsc::unbounded_channel();
        let mut node = stage.any_node().records();
        let mut responses = call(node.publish(UnboundedReceiverStream::new(queued)))
            .await?
            .ok()?;
        let mut next = self.acknowledged;
        loop {
            let is_calm = stage.calm.is_cancelled();
            let limit = match is_calm {
                true => self.sent.len() as u64,
                false => self.acknowledged + MAX_UNACKNOWLEDGED,
            };
            if is_calm && self.acknowledged == limit {
                return Some(());
            }
            // A repeat is sent whole, without waiting for a response.
            let goal = limit.min(next.max(self.sent.len() as u64) + fastrand::u64(1..12));
            while next < goal {
                let end = goal.min(next + fastrand::u64(1..12));
                let marks = (next..end).map(|number| self.mark(number));
                let records = Vec::from_iter(marks.map(|(key, at)| keyed(&key, &at.to_string())));
                requests
                    .send(publication(ELASTIC, self.id, next, &records))
                    .ok()?;
                self.sent
                    .resize(self.sent.len().max(end as usize), Instant::now());
                next = end;
            }
            if self.is_overdue() || !is_calm && fastrand::u8(..40) == 0 {
                return None;
            }
            let response = match timeout(PATIENCE, responses.message()).await.ok()? {
                Ok(response) => response?,
                Err(status) => return assert_retriable(&status),
            };
            for number in self.acknowledged..response.acknowledged {
                let (key, at) = self.mark(number);
                let marks = [(copy_of(&key), at), (key, at)];
                sequences.notes.lock().acknowledged.extend(marks);
                stage.published.fetch_add(1, Relaxed);
            }
            self.acknowledged = self.acknowledged.max(response.acknowledged);
            pause().await;
        }
    }
}

/// A client that does as the manual says is never refused for good, except that a member may be fenced.
fn assert_retriable<T>(status: &tonic::Status) -> Option<T> {
    let error = Error::from_status(status)?;
    let is_fenced = error.code() == v1::ErrorCode::MemberFenced;
    assert!(error.retriable || is_fenced, "{error:?}");
    None
}

fn copy_of(key: &str) -> String {
    format!("copy of {key}")
}

pub async fn publish(stage: Arc<Stage>, sequences: Sequences) {
    loop {
        let mut node = stage.any_node().records();
        if let Some(Ok(created)) = call(node.create_producer(v1::CreateProducerRequest {})).await {
            let mut publisher = Publisher {
                id: created.producer_id,
                acknowledged: 0,
                sent: Vec::new(),
            };
            while !publisher.is_overdue() {
                if publisher.call(&stage, &sequences).await.is_some() {
                    return;
                }
                pause().await;
            }
        }
        pause().await;
    }
}

pub async fn copy(stage: Arc<Stage>) {
    let mut join = v1::Join {
        group: COPIERS.into(),
        topics: vec![ELASTIC.into()],
        session_timeout_ms: PATIENCE.as_millis() as u32,
        credit: 4,
        keepalive: true,
        ..Default::default()
    };
    loop {
        // Now and then it comes back as a stranger, like a program that has crashed.
        if join.attachment == 0 || fastrand::u8(..4) == 0 {
            join.member_id = format!("copier {}", fastrand::u64(..));
        }
        join.attachment += 1;
        copy_in_one_call(&stage, join.clone()).await;
        pause().await;
    }
}

async fn copy_in_one_call(stage: &Stage, join: v1::Join) -> Option<()> {
    let (requests, queued) = mpsc::unbounded_channel();
    let send = |request| {
        requests
            .send(v1::ConsumeRequest {
                request: Some(request),
            })
            .ok()
    };
    send(Request::Join(join))?;
    let mut node = stage.any_node().groups();
    let mut events = call(node.consume(UnboundedReceiverStream::new(queued)))
        .await?
        .ok()?;
    while stage.calm.is_cancelled() || fastrand::u8(..100) > 0 {
        let event = match timeout(PATIENCE, events.message()).await.ok()? {
            Ok(response) => response?.event?,
            Err(status) => return assert_retriable(&status),
        };
        match event {
            Event::Records(input) => {
                let copy = |record: Record| {
                    let key = str::from_utf8(record.key()).unwrap();
                    let key = Some(key.starts_with(PUBLISHED).then(|| copy_of(key).into())?);
                    Some(Record {
                        key,
                        timestamp: None,
                        ..record
                    })
                };
                let output = v1::Output {
                    topic: ELASTIC.into(),
                    records: input.records.into_iter().filter_map(copy).collect(),
                };
                send(Request::Transact(v1::Transact {
                    outputs: vec![output],
                    offsets: Vec::from_iter(input.next),
                }))?;
                send(Request::Credit(1))?;
                pause().await;
            }
            Event::Revoked(partitions) => send(Request::Release(partitions))?,
            Event::Committed(_) => _ = stage.transacts.fetch_add(1, Relaxed),
            _ => {}
        }
    }
    None
}
