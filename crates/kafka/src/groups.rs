//! Lists, describes and deletes groups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::groups::{Description, Phase, Round, Stage};

use crate::call::{Call, text};
use crate::codes::{code, group_code};
use crate::frame::Fault;

/// Kafka's word for a group's state.
pub fn state(group: &Description) -> &'static str {
    match (group.phase(), group.round.as_ref().map(Round::stage)) {
        (Phase::Empty, _) => "Empty",
        (Phase::Stable, _) => "Stable",
        (Phase::Rebalancing, None) => "Reconciling",
        (Phase::Rebalancing, Some(Stage::Dealing)) => "CompletingRebalance",
        (Phase::Rebalancing, Some(_)) => "PreparingRebalance",
    }
}

impl Call {
    /// Clients ask every node, so each lists the groups that it coordinates.
    pub async fn list_groups(
        &self,
        request: ListGroupsRequest,
    ) -> Result<ListGroupsResponse, Fault> {
        let groups = self.access.groups_led_here().await.map_err(group_code);
        let response = ListGroupsResponse::default().with_error_code(code(&groups));
        let passes = |filter: &[StrBytes], word| {
            filter.is_empty() || filter.iter().any(|it| it.eq_ignore_ascii_case(word))
        };
        let listed = groups.unwrap_or_default().into_iter().filter_map(|group| {
            let (kind, family) = group
                .round
                .as_ref()
                .map_or(("consumer", "consumer"), |it| ("classic", &it.family));
            let is_wanted = passes(&request.states_filter, state(&group))
                && passes(&request.types_filter, kind);
            is_wanted.then(|| {
                ListedGroup::default()
                    .with_group_id(text(&group.name))
                    .with_protocol_type(text(family))
                    .with_group_state(state(&group).into())
                    .with_group_type(kind.into())
            })
        });
        Ok(response.with_groups(listed.collect()))
    }

    pub async fn describe_groups(
        &self,
        request: DescribeGroupsRequest,
    ) -> Result<DescribeGroupsResponse, Fault> {
        let mut response = DescribeGroupsResponse::default();
        for name in BTreeSet::from_iter(request.groups) {
            let dead = DescribedGroup::default().with_group_state("Dead".into());
            let group = match self.access.group(&name).await {
                Ok(Some(group)) if group.round.is_some() || group.member_count == 0 => {
                    describe(group)
                }
                Ok(_) if self.version() < 6 => dead,
                Ok(_) => dead
                    .with_error_code(ResponseError::GroupIdNotFound.code())
                    .with_error_message(Some(text(format!(
                        "there is no classic group {:?}",
                        name.as_str()
                    )))),
                Err(error) => dead.with_error_code(group_code(error).code()),
            };
            response.groups.push(group.with_group_id(name));
        }
        Ok(response)
    }

    pub async fn delete_groups(
        &self,
        request: DeleteGroupsRequest,
    ) -> Result<DeleteGroupsResponse, Fault> {
        let mut response = DeleteGroupsResponse::default();
        for name in BTreeSet::from_iter(request.groups_names) {
            let deleted = self.access.delete_group(&name).await.map_err(group_code);
            let result = DeletableGroupResult::default().with_group_id(name);
            response
                .results
                .push(result.with_error_code(code(&deleted)));
        }
        Ok(response)
    }
}

fn describe(group: Description) -> DescribedGroup {
    let described = DescribedGroup::default().with_group_state(state(&group).into());
    let round = group.round.unwrap_or_default();
    let is_stable = round.stage() == Stage::Stable;
    let members = group.classic_members.into_iter().map(|(id, member)| {
        let mut described = DescribedGroupMember::default().with_member_id(text(id));
        if is_stable {
            described.member_metadata = member
                .metadata(&round.protocol)
                .cloned()
                .unwrap_or_default();
            described.member_assignment = member.assignment;
        }
        described
            .with_group_instance_id(member.instance.map(text))
            .with_client_id(text(member.client_id))
            .with_client_host(text(member.host))
    });
    described
        .with_members(members.collect())
        .with_protocol_type(text(round.family))
        .with_protocol_data(text(if is_stable { &round.protocol } else { "" }))
}
