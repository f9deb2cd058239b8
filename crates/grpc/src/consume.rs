//! A member's stream.

use std::future::ready;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use millrace_broker::groups::{
    Assignor, Event, Join, QUEUED_EVENTS, Request, SeekTarget, TopicPartition,
};
use millrace_broker::{Access, Caller, Error, ErrorKind, Target};
use millrace_proto::v1::{self, consume_request, consume_response, place, sought};
use tokio::sync::mpsc;
use tonic::{Code, Status};

use crate::convert::{self, given, read_offsets, read_partition, status};
use crate::streams::Messages;

const DEFAULT_SESSION_TIMEOUT_MS: u32 = 10_000;
const DEFAULT_PROCESSING_TIMEOUT_MS: u32 = 300_000;
const DEFAULT_MAX_RECORDS: u32 = 500;

pub fn stream(
    access: Access,
    caller: Caller,
    messages: Messages<v1::ConsumeRequest>,
) -> impl Stream<Item = Result<v1::ConsumeResponse, Status>> {
    let (events, mut queued) = mpsc::channel(QUEUED_EVENTS);
    // The task outlives a cancelled call, to tell the coordinator. It ends when the messages end.
    let session = tokio::spawn(async move {
        let mut messages = readable(messages);
        let join = first_message(&mut messages).await?;
        let requests = messages.map(|message| request(message?));
        let groups = access.groups();
        groups.consume(join, caller, requests, events).await
    });
    let failure = stream::once(session).filter_map(|ended| {
        let stopped = |_| Err(Status::unavailable("this node is stopping; use another"));
        let ended = ended.map_or_else(stopped, |ended| ended.map_err(status));
        ready(ended.err().map(Err))
    });
    let events = stream::poll_fn(move |context| queued.poll_recv(context));
    events.map(|event| Ok(response(*event))).chain(failure)
}

async fn first_message(
    messages: &mut (impl Stream<Item = Result<v1::ConsumeRequest, Error>> + Unpin),
) -> Result<Box<Join>, Error> {
    match messages.next().await.transpose()?.and_then(|it| it.request) {
        Some(consume_request::Request::Join(first)) => join(first).map(Box::new),
        _ => Err(Error::invalid("a stream's first message must be `join`")),
    }
}

/// The messages up to the first unreadable one, which becomes an error unless the connection itself failed.
fn readable(
    messages: Messages<v1::ConsumeRequest>,
) -> impl Stream<Item = Result<v1::ConsumeRequest, Error>> {
    let messages = messages.filter_map(|it| ready(it.map(Some).or_else(explain).transpose()));
    // Boxed, or a member's task would hold the stream's message buffer once for each function that passes it on.
    messages.boxed()
}

fn explain<T>(failure: Status) -> Result<Option<T>, Error> {
    let kind = match failure.code() {
        // The codec attaches an error only to a message with too many parts.
        _ if v1::Error::from_status(&failure).is_some() => ErrorKind::TooLarge,
        Code::OutOfRange => ErrorKind::TooLarge,
        Code::InvalidArgument => ErrorKind::InvalidRequest,
        _ => return Ok(None),
    };
    Err(Error::new(kind, failure.message()))
}

fn join(join: v1::Join) -> Result<Join, Error> {
    let assignor = match v1::Assignor::try_from(join.assignor) {
        Ok(v1::Assignor::Unspecified | v1::Assignor::Sticky) => Assignor::Sticky,
        Ok(v1::Assignor::Range) => Assignor::Range,
        Ok(v1::Assignor::RoundRobin) => Assignor::RoundRobin,
        Err(_) => {
            return Err(Error::invalid(format!(
                "there is no assignor {}; ask for sticky, range or round-robin",
                join.assignor
            )));
        }
    };
    let ms = |ms, default| Duration::from_millis(given(ms).unwrap_or(default).into());
    let max_records = given(join.max_records).unwrap_or(DEFAULT_MAX_RECORDS);
    Ok(Join {
        group: join.group,
        topics: join.topics,
        client_id: join.client_id,
        assignor,
        start: read_place(join.start)?,
        session_timeout: ms(join.session_timeout_ms, DEFAULT_SESSION_TIMEOUT_MS),
        processing_timeout: ms(join.processing_timeout_ms, DEFAULT_PROCESSING_TIMEOUT_MS),
        sends_heartbeats: join.sends_heartbeats,
        credit: join.credit.max(1),
        portion: convert::portion(join.format, join.max_bytes, max_records as usize)?,
        isolation: convert::isolation(join.isolation)?,
        member_id: join.member_id,
        attachment: join.attachment,
        resume: join.resume,
        held: read_offsets(join.held)?,
        paused: read_partitions(join.paused)?,
    })
}

fn read_place(place: Option<v1::Place>) -> Result<SeekTarget, Error> {
    Ok(match place.and_then(|place| place.target) {
        None => SeekTarget::Target(Target::Start),
        Some(place::Target::Position(position)) => SeekTarget::Target(convert::position(position)?),
        Some(place::Target::Offset(offset)) => SeekTarget::Offset(offset),
        Some(place::Target::Timestamp(timestamp)) => SeekTarget::Target(Target::Time(timestamp)),
    })
}

fn read_partitions(partitions: Vec<v1::TopicPartition>) -> Result<Vec<TopicPartition>, Error> {
    partitions.into_iter().map(read_partition).collect()
}

fn request(message: v1::ConsumeRequest) -> Result<Request, Error> {
    use consume_request::Request as Message;
    Ok(match message.request {
        Some(Message::Credit(more)) => Request::Credit(more),
        Some(Message::Commit(commit)) => Request::Commit(read_offsets(commit.offsets)?),
        Some(Message::Release(named)) => Request::Release(read_partitions(named.partitions)?),
        Some(Message::Seek(seek)) => Request::Seek(
            read_partition(seek.partition.unwrap_or_default())?,
            read_place(seek.place)?,
        ),
        Some(Message::Pause(named)) => Request::Pause(read_partitions(named.partitions)?),
        Some(Message::Resume(named)) => Request::Resume(read_partitions(named.partitions)?),
        Some(Message::Heartbeat(number)) => Request::Heartbeat(number),
        Some(Message::Leave(_)) => Request::Leave,
        Some(Message::Join(_)) => {
            let message = "only a stream's first message may be `join`; make a new call";
            return Err(Error::invalid(message));
        }
        None => {
            let message = "a message has no request that this release knows; set one";
            return Err(Error::invalid(message));
        }
    })
}

fn response(event: Event) -> v1::ConsumeResponse {
    use consume_response::Event as Message;
    let named = |partitions: Vec<TopicPartition>| v1::TopicPartitions {
        partitions: convert::partitions(partitions),
    };
    let event = match event {
        Event::Joined {
            member_id,
            addresses,
        } => Message::Joined(v1::Joined {
            member_id,
            addresses,
        }),
        Event::Assigned(offsets) => Message::Assigned(v1::Assigned {
            offsets: offsets.into_iter().map(convert::offset).collect(),
        }),
        Event::Revoked(partitions) => Message::Revoked(named(partitions)),
        Event::Lost(partitions) => Message::Lost(named(partitions)),
        Event::Records(partition, fetched, _place) => {
            let (fetched, _unsent) = convert::fetched(*fetched);
            Message::Records(v1::Records {
                next: Some(convert::offset(partition.at(fetched.next_offset))),
                records: fetched.records,
                batches: fetched.batches,
            })
        }
        Event::Committed(outcome) => Message::Committed(v1::Committed {
            error: outcome.err().map(convert::error),
        }),
        Event::Sought(partition, outcome) => Message::Sought(v1::Sought {
            partition: Some(convert::partition(partition)),
            result: Some(match outcome {
                Ok(offset) => sought::Result::Offset(offset),
                Err(error) => sought::Result::Error(convert::error(error)),
            }),
        }),
        Event::Unreadable(partition, error) => Message::PartitionError(v1::PartitionError {
            partition: Some(convert::partition(partition)),
            error: Some(convert::error(error)),
        }),
        Event::Lease(heartbeat, remaining) => Message::Lease(v1::Lease {
            heartbeat,
            remaining_ms: remaining.as_millis() as u32,
        }),
    };
    v1::ConsumeResponse { event: Some(event) }
}
