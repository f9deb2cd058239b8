//! `GroupService`. A member's stream goes on in `consume`.

use millrace_broker::groups::{Assignor, Description, Listing, Phase};
use millrace_broker::{Resource, Right};
use millrace_proto::v1::group_service_server::GroupService;
use millrace_proto::v1::{
    self, CommitOffsetsRequest, CommitOffsetsResponse, ConsumeRequest, ConsumeResponse,
    DeleteGroupRequest, DeleteGroupResponse, DescribeGroupRequest, DescribeGroupResponse,
    GetOffsetsRequest, GetOffsetsResponse, GroupState, ListGroupsRequest, ListGroupsResponse,
};
use tonic::{Request, Response, Streaming};

use crate::convert::{self, status};
use crate::pages::{Page, partition_key};
use crate::streams::{self, Messages};
use crate::{Front, Reply, consume, pages, wire};

const GROUPS_PER_PAGE: usize = 1000;

#[tonic::async_trait]
impl GroupService for Front {
    type ConsumeStream = Messages<ConsumeResponse>;

    async fn consume(
        &self,
        requests: Request<Streaming<ConsumeRequest>>,
    ) -> Reply<Self::ConsumeStream> {
        let access = wire::access(&requests)?;
        let caller = streams::caller(requests.extensions());
        let responses = consume::stream(access, caller, streams::sized_requests(requests));
        Ok(streams::respond(responses))
    }

    async fn commit_offsets(
        &self,
        request: Request<CommitOffsetsRequest>,
    ) -> Reply<CommitOffsetsResponse> {
        let access = wire::access(&request)?;
        let CommitOffsetsRequest { group, offsets } = request.into_inner();
        let offsets = convert::read_offsets(offsets).map_err(status)?;
        let committed = access.groups().commit_offsets(&group, offsets).await;
        committed.map_err(status)?;
        Ok(Response::new(CommitOffsetsResponse {}))
    }

    async fn get_offsets(&self, request: Request<GetOffsetsRequest>) -> Reply<GetOffsetsResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        let topic = asked.topic;
        if !topic.is_empty() {
            // "No offset" would make a consumer start over.
            let allowed = access.require(Right::Describe, Resource::Topic, &topic);
            allowed.map_err(status)?;
        }
        let found = access.groups().group_offsets(&asked.group).await;
        let found = found.map_err(status)?;
        let mut page = Page::after(asked.page_token);
        // Pending offsets come first, or an offset that commits between two pages would be on neither.
        let [pending, offsets] = [found.pending, found.committed].map(|mut offsets| {
            offsets.retain(|offset| offset.negative.is_none());
            offsets.retain(|offset| topic.is_empty() || offset.partition.topic.name == topic);
            let offsets = offsets.into_iter().map(convert::offset);
            page.take(offsets, |it| key(&it.partition))
        });
        Ok(Response::new(GetOffsetsResponse {
            offsets,
            pending,
            next_page_token: page.next_token(),
        }))
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> Reply<ListGroupsResponse> {
        let access = wire::access(&request)?;
        let listing = Listing::after(&request.get_ref().page_token, GROUPS_PER_PAGE + 1);
        let groups = access.groups().list(listing).await.map_err(status)?;
        let mut groups = Vec::from_iter(groups.into_iter().map(group));
        Ok(Response::new(ListGroupsResponse {
            next_page_token: pages::cut(&mut groups, GROUPS_PER_PAGE, |group| &group.name),
            groups,
        }))
    }

    async fn describe_group(
        &self,
        request: Request<DescribeGroupRequest>,
    ) -> Reply<DescribeGroupResponse> {
        let access = wire::access(&request)?;
        let name = &request.get_ref().group;
        let described = access.groups().describe_group(name, true).await;
        let described = described.map_err(status)?;
        let members = described.members.into_iter().map(|member| v1::GroupMember {
            id: member.id,
            client_id: member.client_id,
            topics: member.topics,
            partitions: convert::partitions(member.partitions),
            epoch: member.epoch,
        });
        let offsets = described.progress.into_iter().map(|it| v1::GroupProgress {
            partition: Some(convert::partition(it.partition)),
            committed: it.committed,
            end_offset: it.end,
            waiting_for: it.waiting_for,
            lag: it.lag.map(|lag| lag.records),
            removed_unread: it.lag.map_or(0, |lag| lag.removed_unread),
        });
        let mut page = Page::after(request.into_inner().page_token);
        Ok(Response::new(DescribeGroupResponse {
            group: Some(group(described.summary)),
            coordinator: described.coordinator.0,
            members: page.take(members, |it| it.id.clone()),
            offsets: page.take(offsets, |it| key(&it.partition)),
            next_page_token: page.next_token(),
        }))
    }

    async fn delete_group(
        &self,
        request: Request<DeleteGroupRequest>,
    ) -> Reply<DeleteGroupResponse> {
        let access = wire::access(&request)?;
        let deleted = access.groups().delete_group(&request.get_ref().group).await;
        deleted.map_err(status)?;
        Ok(Response::new(DeleteGroupResponse {}))
    }
}

fn key(partition: &Option<v1::TopicPartition>) -> String {
    let key = partition
        .as_ref()
        .map(|it| partition_key(&it.topic, it.partition));
    key.unwrap_or_default()
}

fn group(summary: Description) -> v1::Group {
    let state = match summary.phase() {
        Phase::Empty => GroupState::Empty,
        Phase::Rebalancing => GroupState::Rebalancing,
        Phase::Stable => GroupState::Stable,
    };
    let assignor = match summary.assignor() {
        Assignor::Sticky => v1::Assignor::Sticky,
        Assignor::Range => v1::Assignor::Range,
        Assignor::RoundRobin => v1::Assignor::RoundRobin,
    };
    v1::Group {
        name: summary.name,
        state: state.into(),
        member_count: summary.member_count,
        assignor: assignor.into(),
    }
}
