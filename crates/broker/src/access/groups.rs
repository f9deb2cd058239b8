//! The rights needed to join groups, to commit offsets and to look at groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use millrace_auth::Principal;
use millrace_budget::Caller;
use millrace_cluster::Resource;
use millrace_cluster::Right::{Delete, Describe, Read};
use millrace_error::Error;
use millrace_groups::{
    ClassicProtocol, ConsumerProtocol, GroupAdmin, Listing, OffsetStore, Shards, StreamProtocol,
};
use millrace_record::NodeId;
use tokio::sync::mpsc;

use crate::groups::{
    Claim, Description, Event, Failure, GroupDescription, GroupOffset, GroupOffsets, Heartbeat,
    HeartbeatReply, Join, JoinReply, JoinRequest, Rebalance, Refusal, Request, TopicPartition,
};
use crate::produce::{Appender, NodeTransactor, TransactionalIds};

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
    pub(super) appender: &'a Arc<Appender>,
    pub(super) ids: &'a Arc<TransactionalIds>,
}

impl GroupsApi<'_> {
    /// Serves a member until the member leaves, is fenced, loses a right or stops sending. Do not cancel the future.
    pub async fn consume(
        self,
        join: Box<Join>,
        caller: Caller,
        requests: impl Stream<Item = Result<Request, Error>>,
        events: mpsc::Sender<Box<Event>>,
    ) -> Result<(), Error> {
        let join = join.checked()?;
        let mut revocation = self.who.revocation();
        let topics = join.topics.iter().map(|name| (Resource::Topic, name));
        for (resource, name) in [(Resource::Group, &join.group)].into_iter().chain(topics) {
            self.who.require(Read, resource, name)?;
            revocation.add(Read, resource, name);
        }
        let streams = self.streams.clone();
        let who = self.who.clone();
        let transactor = NodeTransactor::new(self.appender, self.ids, &who, &join);
        let rights = (revocation, Box::new(transactor) as _);
        let serving = streams.attend(who, join, caller, rights, requests, events);
        serving.await
    }

    /// Takes in a polling member's heartbeat. The member's pattern matches only topics that the caller has a right on.
    pub async fn heartbeat(
        self,
        group: &str,
        heartbeat: Heartbeat,
    ) -> Result<HeartbeatReply, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        for name in heartbeat.names.iter().flatten() {
            self.who.require(Describe, Resource::Topic, name)?;
        }
        let is_seen = |name: &str| self.sees_topic(name);
        self.consumers.heartbeat(group, heartbeat, is_seen).await
    }

    /// Gives a new classic member the id to join with, or `None` if the member is to join without an id.
    pub async fn invite(
        self,
        group: &str,
        joiner: &JoinRequest,
    ) -> Result<Option<String>, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        self.classic.invite(group, joiner).await
    }

    /// Joins a classic group's rebalance, and waits until all members have joined.
    pub async fn join_group(self, group: &str, joiner: &JoinRequest) -> Result<JoinReply, Failure> {
        self.who.require(Read, Resource::Group, group)?;
        let is_seen = |name: &str| self.sees_topic(name);
        self.classic.join_group(group, joiner, is_seen).await
    }

    /// Stores the leader's assignments, and waits for the member's own. The member's generation must pass `is_meant`.
    pub async fn sync_group(
        self,
        group: &str,
        claim: Claim,
        is_meant: impl Fn(&Rebalance) -> bool,
        assignments: BTreeMap<String, Bytes>,
    ) -> Result<(Rebalance, Bytes), Failure> {
        self.who.require(Read, Resource::Group, group)?;
        let syncing = self.classic.sync_group(group, claim, is_meant, assignments);
        syncing.await
    }

    /// Takes in a classic member's heartbeat, and returns the state of the member's generation.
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

    /// The coordinator's record of a group, if any. The record names only topics that the caller has a right on.
    pub async fn group(self, group: &str) -> Result<Option<Description>, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        let Some(mut group) = self.shards.group(group).await? else {
            return Ok(None);
        };
        group.topics.retain(|topic| self.sees_topic(&topic.name));
        for member in group.members.values_mut() {
            let streamed = member.profile.as_mut().map(|it| &mut it.topics);
            let polled = member.polling.as_mut().map(|it| &mut it.names);
            for names in streamed.into_iter().chain(polled) {
                names.retain(|name| self.sees_topic(name));
            }
            if let Some(classic) = member.polling.as_mut().and_then(|it| it.classic.as_mut()) {
                classic.hide_topics(|name| self.sees_topic(name));
            }
        }
        let rebalance = group.rebalance.as_ref();
        if rebalance.is_some_and(Rebalance::is_of_consumers) {
            for member in group.classic_members.values_mut() {
                member.hide_topics(|name| self.sees_topic(name));
            }
        }
        Ok(Some(group))
    }

    /// A group's offsets in the topics that the caller has a right on, in order.
    pub async fn group_offsets(self, group: &str) -> Result<GroupOffsets, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        let mut offsets = self.offsets.group_offsets(group).await?;
        let is_seen = |it: &GroupOffset| self.sees_topic(&it.partition.topic.name);
        offsets.committed.retain(is_seen);
        offsets.pending.retain(is_seen);
        offsets.negative.retain(is_seen);
        Ok(offsets)
    }

    /// A group's members, partitions and progress, in the topics that the caller has a right on. Unless `confirmed`,
    /// the end offsets may be a moment old.
    pub async fn describe_group(
        self,
        group: &str,
        confirmed: bool,
    ) -> Result<GroupDescription, Error> {
        self.who.require(Describe, Resource::Group, group)?;
        let mut described = self.admin.describe_group(group, confirmed).await?;
        let is_seen = |it: &TopicPartition| self.sees_topic(&it.topic.name);
        described.progress.retain(|it| is_seen(&it.partition));
        for member in &mut described.members {
            member.topics.retain(|name| self.sees_topic(name));
            member.partitions.retain(is_seen);
        }
        Ok(described)
    }

    /// A page of the groups that the caller has a right on, in order.
    pub async fn list(self, listing: Listing<'_>) -> Result<Vec<Description>, Error> {
        self.who.require_login()?;
        let is_seen = |name: &str| self.who.sees(Resource::Group, name);
        self.admin.list(listing, is_seen).await
    }

    fn sees_topic(self, name: &str) -> bool {
        self.who.sees(Resource::Topic, name)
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
