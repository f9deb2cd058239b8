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
use millrace_broker::groups::{Claim, ClassicMember, Entered, Protocol, SESSION_TIMEOUTS, Stage};
use millrace_broker::{Resource, Right};
use uuid::Uuid;

use crate::call::{Call, text};
use crate::codes::{Refused, code, group_code};
use crate::frame::Fault;

/// Ids that one connection may have been given and not have used.
const MAX_ISSUED_IDS: usize = 64;

pub fn claim(member: &str, instance: Option<&StrBytes>, epoch: i32) -> Claim {
    Claim {
        member: member.into(),
        instance: instance.map(ToString::to_string),
        epoch,
    }
}

impl Call {
    pub async fn join_group(&self, request: JoinGroupRequest) -> Result<JoinGroupResponse, Fault> {
        let response = JoinGroupResponse::default().with_member_id(request.member_id.clone());
        if let Err(Refused(code, _)) = self.require(Right::Read, Resource::Group, &request.group_id)
        {
            return Ok(response.with_error_code(code.code()));
        }
        let session_timeout_ms = request.session_timeout_ms.max(0) as u32;
        if !SESSION_TIMEOUTS.contains(&Duration::from_millis(session_timeout_ms.into())) {
            return Ok(response.with_error_code(ResponseError::InvalidSessionTimeout.code()));
        }
        let (id, is_new) = self.member_id(&request.member_id);
        // A client that gives up on this request and asks again then leaves no second member behind.
        if request.member_id.is_empty()
            && request.group_instance_id.is_none()
            && self.version() >= 4
        {
            let mut issued = self.client.issued_ids.lock();
            issued.truncate(MAX_ISSUED_IDS - 1);
            issued.push_front(id.clone());
            return Ok(response
                .with_member_id(text(id))
                .with_error_code(ResponseError::MemberIdRequired.code()));
        }
        let protocols = request.protocols.into_iter().map(|it| Protocol {
            name: it.name.to_string(),
            metadata: it.metadata,
        });
        let entrant = ClassicMember {
            instance: request.group_instance_id.map(|it| it.to_string()),
            client_id: self.client_id.clone(),
            host: self.host(),
            session_timeout_ms,
            rebalance_timeout_ms: request
                .rebalance_timeout_ms
                .try_into()
                .unwrap_or(session_timeout_ms),
            protocols: protocols.collect(),
            ..ClassicMember::default()
        };
        let family = request.protocol_type.to_string();
        let entered = self
            .access
            .enter(&request.group_id, (id.clone(), is_new), family, entrant);
        Ok(match entered.await {
            Ok(entered) => self.welcome(entered).with_member_id(text(id)),
            Err(failure) => response.with_error_code(group_code(failure).code()),
        })
    }

    pub async fn sync_group(&self, request: SyncGroupRequest) -> Result<SyncGroupResponse, Fault> {
        let claim = claim(
            &request.member_id,
            request.group_instance_id.as_ref(),
            request.generation_id,
        );
        let assignments = request
            .assignments
            .into_iter()
            .map(|it| (it.member_id.to_string(), it.assignment));
        let dealt = self
            .access
            .deal(&request.group_id, claim, assignments.collect())
            .await;
        let response = SyncGroupResponse::default();
        Ok(match dealt {
            Ok((round, assignment)) => response
                .with_protocol_type(Some(text(round.family)))
                .with_protocol_name(Some(text(round.protocol)))
                .with_assignment(assignment),
            Err(failure) => response.with_error_code(group_code(failure).code()),
        })
    }

    pub async fn heartbeat(&self, request: HeartbeatRequest) -> Result<HeartbeatResponse, Fault> {
        let claim = claim(
            &request.member_id,
            request.group_instance_id.as_ref(),
            request.generation_id,
        );
        let round = self
            .access
            .round(&request.group_id, &claim)
            .await
            .map_err(group_code);
        let steady = round.and_then(|round| match round.stage() {
            Stage::Gathering => Err(ResponseError::RebalanceInProgress),
            _ => Ok(()),
        });
        Ok(HeartbeatResponse::default().with_error_code(code(&steady)))
    }

    pub async fn leave_group(
        &self,
        request: LeaveGroupRequest,
    ) -> Result<LeaveGroupResponse, Fault> {
        let quit = async |claim| {
            self.access
                .quit(&request.group_id, claim, false)
                .await
                .map_err(group_code)
        };
        let mut response = LeaveGroupResponse::default();
        if self.version() < 3 {
            return Ok(
                response.with_error_code(code(&quit(claim(&request.member_id, None, 0)).await))
            );
        }
        for member in &request.members {
            let left = quit(claim(
                &member.member_id,
                member.group_instance_id.as_ref(),
                0,
            ))
            .await;
            if matches!(
                left,
                Err(ResponseError::CoordinatorNotAvailable
                    | ResponseError::GroupAuthorizationFailed)
            ) {
                return Ok(LeaveGroupResponse::default().with_error_code(code(&left)));
            }
            let answer = MemberResponse::default().with_member_id(member.member_id.clone());
            let answer = answer.with_group_instance_id(member.group_instance_id.clone());
            response.members.push(answer.with_error_code(code(&left)));
        }
        Ok(response)
    }

    /// The id to join with, and whether it is new to the group.
    fn member_id(&self, given: &str) -> (String, bool) {
        if given.is_empty() {
            return (format!("{}-{}", self.client_id, Uuid::new_v4()), true);
        }
        let mut issued = self.client.issued_ids.lock();
        let place = issued.iter().position(|id| id == given);
        (
            given.into(),
            place.and_then(|place| issued.remove(place)).is_some(),
        )
    }

    fn welcome(
        &self,
        Entered {
            round,
            mut members,
            replaced_leader,
        }: Entered,
    ) -> JoinGroupResponse {
        let (mut response, mut leader) = (JoinGroupResponse::default(), round.leader);
        match replaced_leader {
            Some(_) if self.version() >= 9 => response.skip_assignment = true,
            // An older client is kept from assigning by not being told that it leads.
            Some(predecessor) => (leader, members) = (predecessor, Default::default()),
            None => {}
        }
        let members = members.into_iter().map(|(id, member)| {
            JoinGroupResponseMember::default()
                .with_member_id(text(id))
                .with_metadata(
                    member
                        .metadata(&round.protocol)
                        .cloned()
                        .unwrap_or_default(),
                )
                .with_group_instance_id(member.instance.map(text))
        });
        response
            .with_members(members.collect())
            .with_generation_id(round.generation)
            .with_protocol_type(Some(text(round.family)))
            .with_protocol_name(Some(text(round.protocol)))
            .with_leader(text(leader))
    }
}
