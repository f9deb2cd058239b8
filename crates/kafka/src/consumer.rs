//! The consumer group protocol (KIP-848), in which the coordinator assigns.

use std::collections::HashSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse, GroupId, consumer_group_describe_response as described,
    consumer_group_heartbeat_response as told,
};
use millrace_broker::groups::{
    Assignor, Description, Failure, Heartbeat, PartitionRun, Refusal, pack,
};
use millrace_broker::{ErrorKind, Resource, Right};
use millrace_record::TopicId;
use uuid::Uuid;

use crate::acls::authorized_operations;
use crate::call::Call;
use crate::classic::{check_group, claim};
use crate::codes::{Refused, fields, group_code, of_group, text};
use crate::fault::Fault;
use crate::groups::{state, without_many_repeats};

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
const LEAVING_FOR_NOW: i32 = -2;
/// In place of a rebalance timeout.
const UNCHANGED: i32 = -1;
const CLASSIC_MEMBER: i8 = 0;
const CONSUMER_MEMBER: i8 = 1;
/// A member learns of a change only from a heartbeat, and a heartbeat that changes nothing costs no write.
const INTERVAL_MS: u128 = 1000;
const INTERVAL_WHILE_WAITING_MS: u128 = 100;
const ASSIGNORS: [(&str, Assignor); 3] = [
    ("uniform", Assignor::Sticky),
    ("range", Assignor::Range),
    ("round-robin", Assignor::RoundRobin),
];

pub async fn consumer_group_heartbeat(
    call: &Call,
    request: ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, Fault> {
    let answer = take_heartbeat(call, request).await;
    let (code, message) = fields(&answer);
    Ok(answer
        .unwrap_or_default()
        .with_error_code(code)
        .with_error_message(message))
}

pub async fn consumer_group_describe(
    call: &Call,
    request: ConsumerGroupDescribeRequest,
) -> Result<ConsumerGroupDescribeResponse, Fault> {
    let mut response = ConsumerGroupDescribeResponse::default();
    for name in without_many_repeats(request.group_ids, GroupId::clone) {
        let is_wanted = request.include_authorized_operations;
        let operations = authorized_operations(call, is_wanted, Resource::Group, &name);
        let group = describe_consumer_group(call, &name).await;
        let group = group.map(|it| it.with_authorized_operations(operations));
        let (code, message) = fields(&group);
        let group = group.unwrap_or_default().with_group_id(name);
        let group = group.with_error_code(code).with_error_message(message);
        response.groups.push(group);
    }
    Ok(response)
}

async fn describe_consumer_group(
    call: &Call,
    name: &str,
) -> Result<described::DescribedGroup, Refused> {
    check_group(call, Right::Describe, name)?;
    match call.access.groups().group(name).await {
        Ok(Some(group)) if reads_hidden_topic(&group) => Err(Refused::new(
            ResponseError::TopicAuthorizationFailed,
            "the group reads a topic that this user has no right on",
        )),
        Ok(Some(group)) if group.rebalance.is_none() => Ok(describe(&group)),
        // The client then asks for the group as a classic group.
        Ok(_) => Err(Refused::new(
            ResponseError::GroupIdNotFound,
            "there is no such consumer group",
        )),
        Err(error) => Err(Refused::new(group_code(error.clone()), error)),
    }
}

async fn take_heartbeat(
    call: &Call,
    request: ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, Refused> {
    call.require(Right::Read, Resource::Group, &request.group_id)?;
    for name in request.subscribed_topic_names.iter().flatten() {
        call.require(Right::Describe, Resource::Topic, name)?;
    }
    if let Some(fault) = fault_of(&request, call.version()) {
        return Err(Refused::new(ResponseError::InvalidRequest, fault));
    }
    let assignor = request.server_assignor.as_deref().map(assignor);
    let assignor = assignor.transpose()?;
    // A client sends everything after a failure, when it may have missed its assignment.
    let is_full = request.rebalance_timeout_ms != UNCHANGED
        && has_subscription(&request)
        && request.topic_partitions.is_some();
    let group = request.group_id.clone();
    let epoch = request.member_epoch;
    let mut claim = claim(&request.member_id, request.instance_id.as_ref(), epoch);
    if claim.member.is_empty() && epoch == JOINING {
        claim.member = Uuid::new_v4().to_string();
    }
    let response =
        ConsumerGroupHeartbeatResponse::default().with_member_id(Some(text(&claim.member)));
    let refuse = |failure| refusal(failure, &group, epoch);
    let groups = call.access.groups();
    if matches!(epoch, LEAVING | LEAVING_FOR_NOW) {
        let left = groups.quit(&group, claim, epoch == LEAVING_FOR_NOW).await;
        left.map_err(refuse)?;
        return Ok(response.with_member_epoch(epoch));
    }
    let holds = request.topic_partitions.map(|topics| {
        let indexes = |partitions: Vec<i32>| partitions.into_iter().map(|it| it as u32).collect();
        let topics = topics.into_iter();
        let holds = topics.map(|it| (TopicId(it.topic_id), indexes(it.partitions)));
        holds.collect()
    });
    let session_timeout = call.settings().consumer_session_timeout;
    let names = request.subscribed_topic_names;
    let heartbeat = Heartbeat {
        claim,
        client_id: call.client_id.clone(),
        host: call.host(),
        rack: request.rack_id.map(|it| it.to_string()),
        names: names.map(|names| names.iter().map(|it| it.to_string()).collect()),
        pattern: request.subscribed_topic_regex.map(|it| it.to_string()),
        assignor,
        session_timeout,
        release_timeout_ms: request.rebalance_timeout_ms.try_into().ok(),
        holds,
    };
    let pattern = heartbeat.check_pattern();
    pattern.map_err(|error| Refused::new(ResponseError::InvalidRegularExpression, error))?;
    let reply = groups.heartbeat(&group, heartbeat).await.map_err(refuse)?;
    let interval_ms = match reply.is_waiting {
        true => INTERVAL_WHILE_WAITING_MS,
        false => INTERVAL_MS,
    };
    let partitions = reply.partitions.into_iter().map(|(topic, indexes)| {
        let partitions = told::TopicPartitions::default().with_topic_id(topic.0);
        partitions.with_partitions(indexes.into_iter().map(|it| it as i32).collect())
    });
    let assignment = told::Assignment::default().with_topic_partitions(partitions.collect());
    Ok(response
        .with_member_epoch(reply.epoch)
        .with_heartbeat_interval_ms(interval_ms.min(session_timeout.as_millis() / 4) as i32)
        .with_assignment((is_full || reply.is_news).then_some(assignment)))
}

fn has_subscription(request: &ConsumerGroupHeartbeatRequest) -> bool {
    request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some()
}

/// What makes a heartbeat invalid whatever the state of its group.
fn fault_of(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Option<&'static str> {
    let is_blank = |text: &str| text.trim().is_empty();
    let epoch = request.member_epoch;
    let needs_id = version >= 1 || epoch > JOINING || epoch == LEAVING;
    let holds_nothing = request.topic_partitions.as_ref().is_some_and(Vec::is_empty);
    Some(match epoch {
        _ if needs_id && is_blank(&request.member_id) => "the member id is empty",
        _ if is_blank(&request.group_id) => "the group id is empty",
        _ if request.instance_id.as_deref().is_some_and(is_blank) => "the instance id is empty",
        _ if request.rack_id.as_deref().is_some_and(is_blank) => "the rack is empty",
        JOINING if request.rebalance_timeout_ms == UNCHANGED => {
            "a member that joins must give its rebalance timeout"
        }
        JOINING if !holds_nothing => "a member that joins must report an empty list of partitions",
        JOINING if !has_subscription(request) => {
            "a member that joins must give topics or a pattern"
        }
        LEAVING_FOR_NOW if request.instance_id.is_none() => {
            "only a member with an instance id can leave for a while"
        }
        ..LEAVING_FOR_NOW => "a member epoch cannot be below -2",
        _ => return None,
    })
}

fn assignor(name: &str) -> Result<Assignor, Refused> {
    let found = ASSIGNORS.iter().find(|(known, _)| *known == name);
    let message =
        "there is no such assignor; set group.remote.assignor to uniform, range or round-robin";
    let found = found.ok_or_else(|| Refused::new(ResponseError::UnsupportedAssignor, message))?;
    Ok(found.1)
}

fn refusal(failure: Failure, group: &str, epoch: i32) -> Refused {
    let code = match &failure {
        Failure::Refused(Refusal::WrongEpoch) => ResponseError::FencedMemberEpoch,
        Failure::Refused(Refusal::InstanceTaken) if epoch == JOINING => {
            ResponseError::UnreleasedInstanceId
        }
        // A classic group has gone on to another rebalance during its upgrade. The client asks again.
        Failure::Refused(Refusal::Rebalancing) => ResponseError::CoordinatorLoadInProgress,
        Failure::Refused(Refusal::OtherProtocol) => ResponseError::GroupIdNotFound,
        Failure::Failed(error) if error.kind == ErrorKind::InvalidRequest => {
            ResponseError::InvalidRequest
        }
        other => of_group(other),
    };
    Refused::new(code, failure.explain(group))
}

/// Whether a member has partitions of a topic that the caller may not see, and that the description so leaves out.
fn reads_hidden_topic(group: &Description) -> bool {
    let seen = HashSet::<_>::from_iter(group.topics.iter().map(|topic| topic.serial));
    let members = group.members.values();
    let mut runs = members.flat_map(|member| member.owned.iter().chain(&member.target));
    runs.any(|run| !seen.contains(&run.topic))
}

fn describe(group: &Description) -> described::DescribedGroup {
    let assignment = |runs: &[PartitionRun]| {
        let topics = runs.iter().filter_map(|run| {
            let topic = group.topics.iter().find(|it| it.serial == run.topic)?;
            let partitions = described::TopicPartitions::default()
                .with_topic_id(topic.id.parse().ok()?)
                .with_topic_name(text(&topic.name))
                .with_partitions(run.indexes.iter().map(|&it| it as i32).collect());
            Some(partitions)
        });
        described::Assignment::default().with_topic_partitions(topics.collect())
    };
    let epoch = match group.assignment_epoch {
        0 => group.epoch as i32,
        counted => counted,
    };
    let members = group.members.iter().map(|(id, member)| {
        let profile = member.profile.clone().unwrap_or_default();
        let (names, epoch) = match &member.polling {
            Some(polling) if polling.away => (polling.names.clone(), LEAVING_FOR_NOW),
            Some(polling) => (polling.names.clone(), polling.last_epoch),
            None => (profile.topics, epoch),
        };
        let polling = member.polling.clone().unwrap_or_default();
        let host = member.polling.as_ref().map_or(&member.host, |it| &it.host);
        described::Member::default()
            .with_member_id(text(id))
            .with_instance_id(polling.instance.map(text))
            .with_rack_id(polling.rack.map(text))
            .with_member_epoch(epoch)
            .with_client_id(text(profile.client_id))
            .with_client_host(text(host))
            .with_subscribed_topic_names(names.into_iter().map(text).collect())
            .with_subscribed_topic_regex(Some(text(polling.pattern.unwrap_or_default())))
            .with_assignment(assignment(&pack(&member.known())))
            .with_target_assignment(assignment(&member.target))
            .with_member_type(if polling.classic.is_some() {
                CLASSIC_MEMBER
            } else {
                CONSUMER_MEMBER
            })
    });
    let assignor = ASSIGNORS.iter().find(|(_, it)| *it == group.assignor());
    described::DescribedGroup::default()
        .with_group_state(state(group).into())
        .with_group_epoch(epoch)
        .with_assignment_epoch(group.stale_since.unwrap_or(epoch))
        .with_assignor_name(assignor.map_or("", |&(name, _)| name).into())
        .with_members(members.collect())
}
