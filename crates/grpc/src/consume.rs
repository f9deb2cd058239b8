//! A member's stream.

use std::future::ready;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use millrace_broker::groups::{
    Assignor, Event, Join, Output, QUEUED_EVENTS, Request, SeekTarget, TopicPartition, Transact,
};
use millrace_broker::{Access, Caller, Error, ReceiveBudget, Target};
use millrace_proto::v1::{self, consume_request, consume_response, place, sought};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tonic::Status;

use crate::convert::{self, given, read_offsets, read_partition, status};
use crate::streams::{self, KEEPALIVE, Messages};

const DEFAULT_SESSION_TIMEOUT_MS: u32 = 10_000;
const DEFAULT_PROCESSING_TIMEOUT_MS: u32 = 300_000;
const DEFAULT_MAX_RECORDS: u32 = 500;

pub fn stream(
    access: Access,
    caller: Caller,
    messages: Messages<(v1::ConsumeRequest, usize)>,
) -> impl Stream<Item = Result<v1::ConsumeResponse, Status>> {
    let (events, queued) = mpsc::channel(QUEUED_EVENTS);
    let (keepalive, is_kept_alive) = watch::channel(false);
    // The task outlives a cancelled call, to tell the coordinator. It ends when the messages end.
    let session = tokio::spawn(async move {
        let mut messages = streams::readable(messages);
        let join = first_message(&mut messages, keepalive).await?;
        let receive_budget = caller.receive_budget.clone();
        let requests = messages.map(|message| request(message?, &receive_budget));
        let groups = access.groups();
        groups.consume(join, caller, requests, events).await
    });
    let failure = stream::once(session).filter_map(|ended| {
        let ended = ended.unwrap_or_else(|_| Err(Error::stopping()));
        ready(ended.err().map(|error| Err(status(error))))
    });
    let responses = stream::unfold(
        (queued, is_kept_alive),
        |(mut queued, mut is_kept_alive)| async {
            let silence = async {
                is_kept_alive.wait_for(|&it| it).await.ok()?;
                sleep(KEEPALIVE).await;
                Some(consume_response::Event::Keepalive(v1::Keepalive {}))
            };
            let event = tokio::select! {
                biased;
                event = queued.recv() => response(*event?),
                Some(keepalive) = silence => keepalive,
            };
            let event = Some(event);
            Some((Ok(v1::ConsumeResponse { event }), (queued, is_kept_alive)))
        },
    );
    responses.chain(failure)
}

async fn first_message(
    messages: &mut (impl Stream<Item = Result<(v1::ConsumeRequest, usize), Error>> + Unpin),
    keepalive: watch::Sender<bool>,
) -> Result<Box<Join>, Error> {
    match messages
        .next()
        .await
        .transpose()?
        .and_then(|it| it.0.request)
    {
        Some(consume_request::Request::Join(first)) => {
            keepalive.send_replace(first.keepalive);
            join(first).map(Box::new)
        }
        _ => Err(Error::invalid("a stream's first message must be `join`")),
    }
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

fn read_transact(
    message: v1::Transact,
    bytes: usize,
    budget: &ReceiveBudget,
) -> Result<Transact, Error> {
    let outputs = message.outputs.iter();
    let decoded = outputs.map(|it| size_of_val(it) + convert::decoded_bytes(&it.records));
    let memory = budget.hold(bytes + decoded.sum::<usize>());
    let read = |output: v1::Output| Output {
        topic: output.topic,
        records: convert::read_records(output.records),
    };
    let previous = Vec::from_iter(message.offsets.iter().map(|it| it.previous));
    let offsets = read_offsets(message.offsets)?;
    Ok(Transact {
        outputs: message.outputs.into_iter().map(read).collect(),
        offsets: offsets.into_iter().zip(previous).collect(),
        memory,
    })
}

fn request(
    (message, bytes): (v1::ConsumeRequest, usize),
    budget: &ReceiveBudget,
) -> Result<Request, Error> {
    use consume_request::Request as Message;
    Ok(match message.request {
        Some(Message::Credit(more)) => Request::Credit(more),
        Some(Message::Commit(commit)) => Request::Commit(read_offsets(commit.offsets)?),
        Some(Message::Transact(it)) => Request::Transact(read_transact(it, bytes, budget)?),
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

fn response(event: Event) -> consume_response::Event {
    use consume_response::Event as Message;
    let named = |partitions: Vec<TopicPartition>| v1::TopicPartitions {
        partitions: convert::partitions(partitions),
    };
    match event {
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
        Event::Records(partition, previous, fetched, _place) => {
            let (fetched, _unsent) = convert::fetched(*fetched);
            Message::Records(v1::Records {
                next: Some(v1::GroupOffset {
                    previous: Some(previous),
                    ..convert::offset(partition.at(fetched.next_offset))
                }),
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
    }
}
