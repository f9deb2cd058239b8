//! The rights that joining groups, committing and looking at them need.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use millrace_auth::Principal;
use millrace_budget::Caller;
use millrace_cluster::Right::{Delete, Describe, Read};
use millrace_cluster::{Resource, Right};
use millrace_error::Error;
use millrace_groups::{
    ClassicProtocol, ConsumerProtocol, GroupAdmin, Listing, OffsetStore, Shards, StreamProtocol,
};
use millrace_record::NodeId;
use tokio::sync::mpsc;

use crate::groups::{
    Claim, Description, Event, Failure, GroupDescription, GroupOffset, GroupOffsets, Heartbeat,
    HeartbeatReply, Join, JoinReply, JoinRequest, Rebalance, Refusal, Request,
};

/// What one caller can do with consumer groups.
#[derive(Clone, Copy)]
pub struct GroupsApi<'a> {
    pub(super) who: &'a Principal,
    pub(super) shards: &'a Shards,
    pub(super) offsets: &'a OffsetStore,
    pub(super) admin: &'a GroupAdmin,
    pub(super) streams: &'a Arc<StreamProtocol>,
    pub(super) consumers: &'a ConsumerProtocol,
    pub(super) classic: &'a ClassicProtocol,
}

impl GroupsApi<'_> {
    /// Serves a member until it leaves, is fenced, loses a right, or its requests end. Let it run to its end.
    pub async fn consume(
        self,
        join: Box<Join>,
        caller: Caller,
        requests: impl Stream<Item = Result<Request, Error>>,
        events: mpsc::Sender<Box<Event>>,
    ) -> Result<(), Error> {
        let (join, mut revocation) = (join.checked()?, self.who.revocation());
        let topics = join.topics.iter().map(|name| (Resource::Topic, name));
        for (resource, name) in [(Resource::Group, &join.group)].into_iter().chain(topics) {
            self.who.require(Right::Read, resource, name)?;
            revocation.add(Right::Read, resource, name);
        }
        self.streams
            .clone()
            .attend(self.who.clone(), join, caller, revocation, requests, events)
            .await
    }

    /// Takes in a polling member's heartbeat. Its pattern matches only topics that the caller has a right on.
    pub async fn heartbeat(
        self,
        group: &str,
        heartbeat: Heartbeat,
    ) -> Result<HeartbeatReply, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        heartbeat
            .names
            .iter()
            .flatten()
            .try_for_each(|name| self.who.require(Describe, Resource::Topic, name))?;
        self.consumers
            .heartbeat(group, heartbeat, |name| {
                self.who.sees(Resource::Topic, name)
            })
            .await
    }

    /// Gives a new classic member the id with which it is to enter, or `None` if it is to enter without one.
    pub async fn invite(
        self,
        group: &str,
        joiner: &JoinRequest,
    ) -> Result<Option<String>, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        self.classic.invite(group, joiner).await
    }

    /// Enters a classic group's round, and waits until all members have.
    pub async fn join_group(self, group: &str, joiner: &JoinRequest) -> Result<JoinReply, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        self.classic
            .join_group(group, joiner, |name| self.who.sees(Resource::Topic, name))
            .await
    }

    /// Hands in the assignments if the member leads, and waits for its own. Its generation must pass `is_meant`.
    pub async fn sync_group(
        self,
        group: &str,
        claim: Claim,
        is_meant: impl Fn(&Rebalance) -> bool,
        assignments: BTreeMap<String, Bytes>,
    ) -> Result<(Rebalance, Bytes), Failure> {
        self.who.require(Read, Resource::Group, group)?;
        self.classic
            .sync_group(group, claim, is_meant, assignments)
            .await
    }

    /// Notes that a classic member is alive, and returns how its generation stands.
    pub async fn rebalance(self, group: &str, claim: &Claim) -> Result<Rebalance, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        self.classic.rebalance(group, claim).await
    }

    /// Removes a polling or classic member. With `away`, a static polling member's place is kept for its successor.
    pub async fn quit(self, group: &str, claim: Claim, away: bool) -> Result<(), Failure> {
        self.who.require(Read, Resource::Group, group)?;
        self.consumers.quit(group, claim, away).await
    }

    /// Stores offsets for a group that has no members, all or none.
    pub async fn commit_offsets(self, group: &str, offsets: Vec<GroupOffset>) -> Result<(), Error> {
        may_commit(self.who, group, &offsets)?;
        self.offsets.commit_offsets(group, offsets).await
    }

    /// Stores offsets for a member without a stream, or from outside, and returns the outcome of each.
    pub async fn commit_as(
        self,
        group: &str,
        claim: Option<Claim>,
        offsets: &[GroupOffset],
    ) -> Result<Vec<Result<(), Refusal>>, Failure> {
        may_commit(self.who, group, offsets)?;
        self.offsets.commit_as(group, claim, offsets).await
    }

    /// Removes a group's offsets in some partitions of a topic that none of its members reads.
    pub async fn forget_offsets(
        self,
        group: &str,
        topic: &str,
        indexes: Vec<u32>,
    ) -> Result<(), Failure> {
        self.who.require(Delete, Resource::Group, group)?;
        self.who.require(Read, Resource::Topic, topic)?;
        self.offsets.forget_offsets(group, topic, indexes).await
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(self, group: &str) -> Result<(), Error> {
        self.who.require(Delete, Resource::Group, group)?;
        self.admin.delete_group(group).await
    }

    /// The node that leads a group's shard.
    pub async fn coordinator(self, group: &str) -> Result<NodeId, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        self.shards.coordinator(group).await
    }

    /// What the coordinator has of a group, if it exists. It names only topics that the caller has a right on.
    pub async fn group(self, group: &str) -> Result<Option<Description>, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        let mut found = self.shards.group(group).await?;
        if let Some(group) = &mut found {
            group
                .topics
                .retain(|topic| self.who.sees(Resource::Topic, &topic.name));
            for member in group.members.values_mut() {
                let streamed = member.profile.as_mut().map(|it| &mut it.topics);
                let polled = member.polling.as_mut().map(|it| &mut it.names);
                for names in streamed.into_iter().chain(polled) {
                    names.retain(|name| self.who.sees(Resource::Topic, name));
                }
                if let Some(classic) = member.polling.as_mut().and_then(|it| it.classic.as_mut()) {
                    classic.hide_topics(|name| self.who.sees(Resource::Topic, name));
                }
            }
            if group
                .rebalance
                .as_ref()
                .is_some_and(Rebalance::is_of_consumers)
            {
                for member in group.classic_members.values_mut() {
                    member.hide_topics(|name| self.who.sees(Resource::Topic, name));
                }
            }
        }
        Ok(found)
    }

    /// A group's offsets in the topics that the caller has a right on, in order.
    pub async fn group_offsets(self, group: &str) -> Result<GroupOffsets, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        let mut offsets = self.offsets.group_offsets(group).await?;
        for offsets in [
            &mut offsets.committed,
            &mut offsets.pending,
            &mut offsets.negative,
        ] {
            offsets.retain(|it| self.who.sees(Resource::Topic, &it.partition.topic.name));
        }
        Ok(offsets)
    }

    /// A group's members, with their partitions and its progress in the topics that the caller has a right on. Unless `confirmed`, the end
    /// offsets may be a moment old.
    pub async fn describe_group(
        self,
        group: &str,
        confirmed: bool,
    ) -> Result<GroupDescription, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        let mut described = self.admin.describe_group(group, confirmed).await?;
        described
            .progress
            .retain(|it| self.who.sees(Resource::Topic, &it.partition.topic.name));
        for member in &mut described.members {
            member
                .topics
                .retain(|name| self.who.sees(Resource::Topic, name));
            member
                .partitions
                .retain(|it| self.who.sees(Resource::Topic, &it.topic.name));
        }
        Ok(described)
    }

    /// A page of the groups that the caller has a right on, in order.
    pub async fn list(self, listing: Listing<'_>) -> Result<Vec<Description>, Error> {
        self.who.require_login()?;
        self.admin
            .list(listing, |name| self.who.sees(Resource::Group, name))
            .await
    }
}

pub(super) fn may_commit(
    who: &Principal,
    group: &str,
    offsets: &[GroupOffset],
) -> Result<(), Error> {
    who.require(Read, Resource::Group, group)?;
    let mut topics = offsets.iter().map(|it| &it.partition.topic.name);
    topics.try_for_each(|name| who.require(Read, Resource::Topic, name))
}
