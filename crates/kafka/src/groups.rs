//! Lists, describes and deletes groups.

use std::collections::{BTreeSet, HashSet};
use std::hash::Hash;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::Resource;
use millrace_broker::groups::{
    Assignor, ClassicMember, Description, Listing, Phase, Protocol, Rebalance, Stage,
};

use crate::acls::authorized_operations;
use crate::call::Call;
use crate::codes::{Refused, code, fields, group_code, text};
use crate::fault::Fault;

/// How many entries of one request are answered although they repeat an earlier entry.
const MAX_REPEATS: usize = 16;

/// One entry's answer can be large, so without a bound a small request could cost much.
pub fn without_many_repeats<T, K: Hash + Eq>(mut entries: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = HashSet::new();
    let mut repeats = 0..MAX_REPEATS;
    entries.retain(|entry| seen.insert(key(entry)) || repeats.next().is_some());
    entries
}

/// Kafka's word for a group's state.
pub fn state(group: &Description) -> &'static str {
    let stage = group.rebalance.as_ref().map(Rebalance::stage);
    match (group.phase(), stage) {
        (Phase::Empty, _) => "Empty",
        (Phase::Stable, _) => "Stable",
        (Phase::Rebalancing, None) if group.stale_since.is_some() => "Assigning",
        (Phase::Rebalancing, None) => "Reconciling",
        (Phase::Rebalancing, Some(Stage::Syncing)) => "CompletingRebalance",
        (Phase::Rebalancing, Some(_)) => "PreparingRebalance",
    }
}

/// Clients ask every node, so each node lists the groups that it coordinates.
pub async fn list_groups(
    call: &Call,
    request: ListGroupsRequest,
) -> Result<ListGroupsResponse, Fault> {
    let groups = call.access.groups().list(Listing::LED_HERE).await;
    let groups = groups.map_err(group_code);
    let response = ListGroupsResponse::default().with_error_code(code(&groups));
    let passes = |filter: &[StrBytes], word| {
        filter.is_empty() || filter.iter().any(|it| it.trim().eq_ignore_ascii_case(word))
    };
    let listed = groups.unwrap_or_default().into_iter().filter_map(|group| {
        let classic = group.rebalance.as_ref();
        let (kind, family) = classic.map_or(("consumer", "consumer"), |it| ("classic", &it.family));
        let is_wanted =
            passes(&request.states_filter, state(&group)) && passes(&request.types_filter, kind);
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
    call: &Call,
    request: DescribeGroupsRequest,
) -> Result<DescribeGroupsResponse, Fault> {
    let mut response = DescribeGroupsResponse::default();
    for name in without_many_repeats(request.groups, GroupId::clone) {
        let dead = DescribedGroup::default().with_group_state("Dead".into());
        let group = match call.access.groups().group(&name).await {
            Ok(Some(group)) if group.rebalance.is_some() => describe(group),
            Ok(Some(group)) if is_of_streams(&group) => describe(as_classic(group)),
            Ok(_) if call.version() < 6 => dead,
            Ok(_) => {
                let message = format!("there is no classic group {:?}", name.as_str());
                dead.with_error_code(ResponseError::GroupIdNotFound.code())
                    .with_error_message(Some(text(message)))
            }
            Err(error) => DescribedGroup::default().with_error_code(group_code(error).code()),
        };
        let is_wanted = request.include_authorized_operations && group.error_code == 0;
        let operations = authorized_operations(call, is_wanted, Resource::Group, &name);
        let group = group.with_authorized_operations(operations);
        response.groups.push(group.with_group_id(name));
    }
    Ok(response)
}

pub async fn delete_groups(
    call: &Call,
    request: DeleteGroupsRequest,
) -> Result<DeleteGroupsResponse, Fault> {
    let mut response = DeleteGroupsResponse::default();
    for name in BTreeSet::from_iter(request.groups_names) {
        let deleted = call.access.groups().delete_group(&name).await;
        let deleted = deleted.map_err(|error| Refused::new(group_code(error.clone()), error));
        let (code, message) = fields(&deleted);
        let result = DeletableGroupResult::default()
            .with_group_id(name)
            .with_error_code(code)
            .with_error_message(message.filter(|_| call.version() >= 3));
        response.results.push(result);
    }
    Ok(response)
}

/// Whether the group has gRPC members, or had them last. Kafka describes the consumer protocol's groups elsewhere.
fn is_of_streams(group: &Description) -> bool {
    let mut members = group.members.values();
    members.any(|it| it.polling.is_none()) || group.members.is_empty() && !group.polled
}

/// A group that the coordinator assigns, as the tools that know only classic groups can show it.
fn as_classic(mut group: Description) -> Description {
    let protocol = match group.assignor() {
        Assignor::Sticky => "sticky",
        Assignor::Range => "range",
        Assignor::RoundRobin => "roundrobin",
    };
    for (id, member) in std::mem::take(&mut group.members) {
        let profile = member.profile.unwrap_or_default();
        let polling = member.polling;
        let owned = member.owned.into_iter().filter_map(|run| {
            let topic = group.topics.iter().find(|it| it.serial == run.topic)?;
            Some((topic.name.clone(), run.indexes))
        });
        let (instance, host) = polling.map_or((None, member.host), |it| (it.instance, it.host));
        let mut classic = ClassicMember {
            instance,
            host,
            client_id: profile.client_id,
            protocols: vec![Protocol {
                name: protocol.into(),
                ..Protocol::default()
            }],
            ..ClassicMember::default()
        };
        classic.set_topics(&profile.topics, &Vec::from_iter(owned));
        group.classic_members.insert(id, classic);
    }
    let stage = match group.phase() {
        Phase::Empty => Stage::Empty,
        Phase::Rebalancing => Stage::Syncing,
        Phase::Stable => Stage::Stable,
    };
    group.rebalance = Some(Rebalance {
        family: "consumer".into(),
        protocol: protocol.into(),
        stage: stage.into(),
        ..Rebalance::default()
    });
    group
}

fn describe(group: Description) -> DescribedGroup {
    let described = DescribedGroup::default().with_group_state(state(&group).into());
    let rebalance = group.rebalance.unwrap_or_default();
    let is_stable = rebalance.stage() == Stage::Stable;
    let members = group.classic_members.into_iter().map(|(id, member)| {
        let mut described = DescribedGroupMember::default().with_member_id(text(id));
        if is_stable {
            let metadata = member.metadata(&rebalance.protocol);
            described.member_metadata = metadata.cloned().unwrap_or_default();
        }
        if !rebalance.skipped_sync {
            described.member_assignment = member.assignment;
        }
        described
            .with_group_instance_id(member.instance.map(text))
            .with_client_id(text(member.client_id))
            .with_client_host(text(member.host))
    });
    described
        .with_members(members.collect())
        .with_protocol_type(text(rebalance.family))
        .with_protocol_data(text(if is_stable { &rebalance.protocol } else { "" }))
}
