//! The classic group protocol.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::groups::{
    Claim, ClassicMember, JoinReply, JoinRequest, Protocol, Rebalance, Stage,
};
use millrace_broker::{Resource, Right};

use crate::call::Call;
use crate::codes::{code, group_code, text};
use crate::fault::Fault;

pub fn claim(member: &str, instance: Option<&StrBytes>, epoch: i32) -> Claim {
    Claim {
        member: member.into(),
        instance: instance.map(ToString::to_string),
        epoch,
        is_classic: false,
    }
}

pub async fn join_group(
    call: &Call,
    request: JoinGroupRequest,
) -> Result<JoinGroupResponse, Fault> {
    let group = request.group_id.clone();
    let member_id = request.member_id.clone();
    let mut response = match join(call, request).await {
        Ok(response) => response,
        Err(code) => {
            let refusal = JoinGroupResponse::default().with_error_code(code.code());
            match !member_id.is_empty() && names_member(call, &group, code).await {
                true => refusal.with_member_id(member_id),
                false => refusal,
            }
        }
    };
    if response.error_code != 0 && call.version() >= 7 {
        response.protocol_name = None;
    }
    Ok(response)
}

pub async fn sync_group(
    call: &Call,
    request: SyncGroupRequest,
) -> Result<SyncGroupResponse, Fault> {
    let response = SyncGroupResponse::default();
    let names_protocol = request.protocol_type.is_some() && request.protocol_name.is_some();
    if call.version() >= 5 && !names_protocol {
        return Ok(response.with_error_code(ResponseError::InconsistentGroupProtocol.code()));
    }
    let instance = request.group_instance_id.as_ref();
    let claim = claim(&request.member_id, instance, request.generation_id);
    let assignments = request.assignments.into_iter();
    let assignments = assignments.map(|it| (it.member_id.to_string(), it.assignment));
    let fits = |named: &Option<StrBytes>, own: &str| named.as_deref().is_none_or(|it| it == own);
    let is_meant = |rebalance: &Rebalance| {
        fits(&request.protocol_type, &rebalance.family)
            && fits(&request.protocol_name, &rebalance.protocol)
    };
    let groups = call.access.groups();
    let synced = groups.sync_group(&request.group_id, claim, is_meant, assignments.collect());
    Ok(match synced.await {
        Ok((rebalance, assignment)) => response
            .with_protocol_type(Some(text(rebalance.family)))
            .with_protocol_name(Some(text(rebalance.protocol)))
            .with_assignment(assignment),
        Err(failure) => response.with_error_code(group_code(failure).code()),
    })
}

pub async fn heartbeat(call: &Call, request: HeartbeatRequest) -> Result<HeartbeatResponse, Fault> {
    let instance = request.group_instance_id.as_ref();
    let claim = claim(&request.member_id, instance, request.generation_id);
    let rebalance = call.access.groups().rebalance(&request.group_id, &claim);
    let rebalance = rebalance.await.map_err(group_code);
    let steady = rebalance.and_then(|rebalance| match rebalance.stage() {
        Stage::Gathering => Err(ResponseError::RebalanceInProgress),
        _ if rebalance.must_rejoin => Err(ResponseError::RebalanceInProgress),
        _ => Ok(()),
    });
    Ok(HeartbeatResponse::default().with_error_code(code(&steady)))
}

pub async fn leave_group(
    call: &Call,
    request: LeaveGroupRequest,
) -> Result<LeaveGroupResponse, Fault> {
    let quit = async |claim| {
        let left = call.access.groups().quit(&request.group_id, claim, false);
        left.await.map_err(group_code)
    };
    let mut response = LeaveGroupResponse::default();
    if call.version() < 3 {
        return Ok(response.with_error_code(code(&quit(claim(&request.member_id, None, 0)).await)));
    }
    if let Err(refused) = check_group(call, Right::Read, &request.group_id) {
        return Ok(response.with_error_code(refused.code()));
    }
    for member in &request.members {
        let instance = member.group_instance_id.as_ref();
        let left = quit(claim(&member.member_id, instance, 0)).await;
        if left == Err(ResponseError::CoordinatorNotAvailable) {
            return Ok(LeaveGroupResponse::default().with_error_code(code(&left)));
        }
        let answer = MemberResponse::default().with_member_id(member.member_id.clone());
        let answer = answer.with_group_instance_id(member.group_instance_id.clone());
        response.members.push(answer.with_error_code(code(&left)));
    }
    Ok(response)
}

/// What Kafka checks of a request for one group before it looks at the rest.
pub fn check_group(call: &Call, right: Right, group: &str) -> Result<(), ResponseError> {
    call.check(right, Resource::Group, group)?;
    match group {
        "" => Err(ResponseError::InvalidGroupId),
        _ => Ok(()),
    }
}

/// Whether Kafka's refusal of a join repeats the member's id. A consumer group's refusal does not.
async fn names_member(call: &Call, group: &str, refusal: ResponseError) -> bool {
    match refusal {
        ResponseError::GroupAuthorizationFailed => false,
        ResponseError::UnknownMemberId
        | ResponseError::FencedInstanceId
        | ResponseError::InconsistentGroupProtocol
        | ResponseError::GroupMaxSizeReached => {
            let group = call.access.groups().group(group).await.ok().flatten();
            group.is_none_or(|it| it.members.is_empty())
        }
        _ => true,
    }
}

async fn join(call: &Call, request: JoinGroupRequest) -> Result<JoinGroupResponse, ResponseError> {
    let group = &request.group_id;
    let settings = call.settings();
    check_group(call, Right::Read, group)?;
    let is_allowed = |&ms: &u32| {
        let timeout = Duration::from_millis(ms.into());
        settings.classic_session_timeouts.contains(&timeout)
    };
    let session_timeout_ms = request.session_timeout_ms.try_into().ok();
    let session_timeout_ms = session_timeout_ms
        .filter(is_allowed)
        .ok_or(ResponseError::InvalidSessionTimeout)?;
    let rebalance_timeout_ms = u32::try_from(request.rebalance_timeout_ms);
    let protocols = request.protocols.into_iter().map(|it| Protocol {
        name: it.name.to_string(),
        metadata: it.metadata,
    });
    let joiner = JoinRequest {
        id: request.member_id.to_string(),
        family: request.protocol_type.to_string(),
        member: ClassicMember {
            instance: request.group_instance_id.map(|it| it.to_string()),
            client_id: call.client_id.clone(),
            host: call.host(),
            session_timeout_ms,
            rebalance_timeout_ms: rebalance_timeout_ms.unwrap_or(session_timeout_ms),
            protocols: protocols.collect(),
            ..ClassicMember::default()
        },
        initial_delay: settings.initial_rebalance_delay,
    };
    let needs_id = joiner.id.is_empty() && joiner.member.instance.is_none();
    let groups = call.access.groups();
    if needs_id
        && call.version() >= 4
        && let Some(id) = groups.invite(group, &joiner).await.map_err(group_code)?
    {
        return Ok(JoinGroupResponse::default()
            .with_member_id(text(id))
            .with_error_code(ResponseError::MemberIdRequired.code()));
    }
    let joined = groups.join_group(group, &joiner).await;
    Ok(join_response(call, joined.map_err(group_code)?))
}

fn join_response(call: &Call, reply: JoinReply) -> JoinGroupResponse {
    let rebalance = reply.rebalance;
    let mut members = reply.members;
    let mut response = JoinGroupResponse::default();
    let mut leader = rebalance.leader;
    match reply.replaced_leader {
        Some(_) if call.version() >= 9 => response.skip_assignment = true,
        // An older client cannot skip the assignment, so it is not told that it leads.
        Some(predecessor) => (leader, members) = (predecessor, Default::default()),
        None => {}
    }
    let members = members.into_iter().map(|(id, member)| {
        let metadata = member.metadata(&rebalance.protocol).cloned();
        JoinGroupResponseMember::default()
            .with_member_id(text(id))
            .with_metadata(metadata.unwrap_or_default())
            .with_group_instance_id(member.instance.map(text))
    });
    response
        .with_member_id(text(reply.id))
        .with_members(members.collect())
        .with_generation_id(rebalance.generation)
        .with_protocol_type(Some(text(rebalance.family)))
        .with_protocol_name(Some(text(rebalance.protocol)))
        .with_leader(text(leader))
}
